"""Turns a file, a script, a library name, a Program or a compiled file into an Executable."""

from copy import copy
from functools import cache, partial
from typing import TypeVar

from msl.backends.executable import Executable
from msl.backends.registry import DEFAULT_TARGETS, backend_for, backend_of, target_named
from msl.backends.synthesizers.formats import is_synthesized
from msl.backends.target import CompileOptions
from msl.diagnostics import MslError, bad_call
from msl.lang.program import Program, trace_of
from msl.loader.scripts import load_for_compile
from msl.pipeline import (
    Compiled,
    Tracer,
    compile_trace,
    executable_of,
    lift_content,
    read_executables,
)
from msl.pipeline import Source as Source
from msl.support.arguments import Arguments, as_path, as_words
from msl.support.inputs import display_name, is_schedule, read_bytes
from msl.topology import Topology

_File = TypeVar("_File", bound=Executable)


def load_executable(
    source: Source,
    target: str | None = None,
    arguments: Arguments = (),
    *,
    preferred: str | None = None,
    topology: Topology | None = None,
) -> Executable:
    """Reads a file, or compiles a program or a synthesizer's schedule.

    Without `target`, a file is taken for the first runtime on which it has the fewest faults, and
    `preferred` comes first. A script or library name is given `arguments`, and an algorithm that
    takes a topology is given `topology`.
    """
    if target is not None:
        target = target_named(target).name
    arguments = as_words(arguments)
    if isinstance(source, Compiled):
        return _on_target(executable_of(source), target)
    if isinstance(source, Program):
        return _compile(source.name, _tracer(source), target, preferred)
    path = as_path(source, "a schedule", "a path, a library name, a Program or a compiled file")
    if is_schedule(path):
        if arguments:
            problem = f"a compiled file takes no arguments, but got {' '.join(arguments)}"
            raise bad_call("bad-argument", problem)
        return _read(path, target, preferred)
    options = CompileOptions(target or preferred or CompileOptions().target)
    program = load_for_compile(path, arguments, lambda: options, topology=topology)
    return _compile(path, _tracer(program), target, preferred)


def renamed(executable: _File, name: str) -> _File:
    """The same file under another name."""
    result = copy(executable)
    result.name = name
    return result


def _on_target(executable: Executable, target: str | None) -> Executable:
    own = executable.target.name
    if target is None or target == own:
        return executable
    if backend_of(target) is not backend_of(own):
        raise bad_call("bad-argument", f"{target} does not load a file that was compiled for {own}")
    return executable.on_target(target)


def _tracer(program: Program) -> Tracer:
    trace = trace_of(program)
    return lambda options: (trace, options)


def _compile(name: str, traced: Tracer, target: str | None, preferred: str | None) -> Executable:
    """For `target` or `preferred`; without `target`, for the default if only that one can."""
    default = CompileOptions()
    chosen = target_named(target or preferred or default.target)
    try:
        compiled = compile_trace(*traced(CompileOptions(chosen.name)))
    except MslError as error:
        family = target_named(default.target).architecture_family
        is_replaceable = not target and chosen.name != default.target
        if error.code not in ("limit", "unsupported") or not (
            is_replaceable and chosen.architecture_family == family
        ):
            raise
        compiled = compile_trace(*traced(default))
    return renamed(executable_of(compiled), name)


def _read(path: str, target: str | None, preferred: str | None) -> Executable:
    data = read_bytes(path)
    if is_synthesized(data):
        traced = cache(partial(lift_content, data, display_name(path)))
        if not (target or preferred):  # a runtime that has the collective knows it by its name
            name = traced(CompileOptions())[0].collective.name
            preferred = next((t.name for t in DEFAULT_TARGETS.values() if t.selects(name)), None)
        return _compile(display_name(path), traced, target, preferred)
    names = [target] if target else sorted(backend_for(data).targets, key=lambda t: t != preferred)
    faulty = []
    for executable in read_executables(data, display_name(path), names):
        if not executable.faults:
            return executable
        faulty.append(executable)
    return min(faulty, key=_faultiness)


def _faultiness(executable: Executable) -> tuple[int, int]:
    return sum(fault.code == "load" for fault in executable.faults), len(executable.faults)
