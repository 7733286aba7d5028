"""Finds the Program in a script or in the library, running the script as Python would."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from importlib.util import decode_source
from types import ModuleType
from typing import Any, TypeVar

from msl import compat
from msl.backends.target import CompileOptions
from msl.diagnostics import (
    Diagnostic,
    MeshError,
    MslError,
    Site,
    bad_call,
    file_error,
    is_script,
    plural,
    register_script,
    unreadable,
    warning,
)
from msl.lang import Program
from msl.lang.algorithm import Algorithm, is_algorithm
from msl.lang.program import add_warning, collecting_programs, current_program, site_of
from msl.library.names import library_algorithm, library_names
from msl.loader.flags import (
    UsageError,
    YieldingFlags,
    flags_as_arguments,
    offered_topology,
    takes_flags,
    yielding_flags,
)
from msl.pipeline import script_options
from msl.support.arguments import Arguments, as_path, as_words, public_call
from msl.support.console import in_command
from msl.support.inputs import decode_text, is_data, is_wide_text
from msl.support.outputs import record_input, record_script_inputs
from msl.support.units import format_size
from msl.topology import Topology

MAX_SCRIPT_BYTES = 64 << 20
"""Python needs gigabytes to compile a script of this size."""

_PIECE = 1 << 20
_Item = TypeVar("_Item", bound=Program | Algorithm)


class _Arguments(list[str]):
    """A script's `sys.argv`, which notes whether anything looked at it."""

    was_read = False

    def __getitem__(self, index: Any) -> Any:
        self.was_read = True
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[str]:
        self.was_read = True
        return super().__iter__()

    def __len__(self) -> int:
        self.was_read = True
        return super().__len__()

    def __contains__(self, word: object) -> bool:
        self.was_read = True
        return super().__contains__(word)

    def __getattribute__(self, name: str) -> Any:
        if name != "was_read":  # a method, such as pop or index
            self.was_read = True
        return super().__getattribute__(name)


_LOADS_CODE = (
    r"(?m)(?:^|[;:])[ \t]*(?:import[ \t]+\w|from[ \t]+[\w.]+[ \t]+import\b)|\b(?:exec|__import__)\("
)
"""An import statement, or a call that stands in for one."""


@public_call
def load_program(
    source: str | os.PathLike[str] | Program,
    arguments: Arguments = (),
    program: str | int | None = None,
) -> Program:
    """Runs a script, or a library algorithm by name, with command-line `arguments`.

    `program` picks one of several by name or by number, from 1. An error in the script, or an
    exception from it, is raised as an MslError. A Program is returned as it is.
    """
    arguments = as_words(arguments)
    if isinstance(source, Program):
        if arguments:
            problem = f"a Program takes no arguments, but got {' '.join(arguments)}"
            raise bad_call("bad-argument", problem)
        return source
    source = as_path(source, "a script", "a path, a library name or a Program")
    try:
        return _load_script(source, arguments, program)
    except UsageError as stop:
        if in_command.get() or not stop.code:
            raise
        import shlex

        problem = f"{source} does not take the arguments {shlex.join(arguments)!r:.200}"
        raise bad_call("bad-argument", problem, *_parser_complaint(stop)) from None


def _parser_complaint(stop: UsageError) -> list[str]:
    """What argparse printed as it exited. It has no way to hand that to a caller."""
    from traceback import walk_tb

    frames = list(walk_tb(stop.__context__.__traceback__)) if stop.__context__ else []
    message = frames[-1][0].f_locals.get("message") if frames else None
    return [message.partition("error: ")[2].strip()] if isinstance(message, str) else []


def _load_script(source: str, arguments: list[str], program: str | int | None) -> Program:
    if source in library_names() and not os.path.isfile(source):
        return _call_algorithm(library_algorithm(source), source, arguments, program)
    code = _script_code(source)
    argv = _Arguments([source, *arguments])
    record_script_inputs()
    with _as_main(source, argv) as module:
        with _script_errors_located(source), collecting_programs() as built:
            exec(compile(code, source, "exec", dont_inherit=True), vars(module))
        algorithms = [f for f in vars(module).values() if is_algorithm(f)]
        own = [function for function in algorithms if function.__module__ == module.__name__]
        algorithms = list(dict.fromkeys(own or ([] if built else algorithms)))
        names_algorithm = any(program == function.__name__ for function in algorithms)
        # A script that calls its own @algorithm still gives way to flags for it.
        has_flags = bool(arguments) and any(takes_flags(f, arguments) for f in algorithms)
        if built and not (names_algorithm or has_flags):
            chosen = _pick([(p.name, p) for p in built], program, source)
            if not argv.was_read:
                offered = yielding_flags.get() or YieldingFlags()
                if unused := offered.offer(arguments, lambda flag: False):
                    add_warning(chosen, _unused_arguments_warning(unused, source))
            return chosen
        if len(algorithms) == 1 and not names_algorithm:
            return _call_algorithm(algorithms[0], source, arguments, program)
        function = _pick([(f.__name__, f) for f in algorithms], program, source)
        return _call_algorithm(function, source, arguments, None)


def load_for_compile(
    source: str,
    arguments: Sequence[str],
    options: Callable[[], CompileOptions],
    *,
    program: str | int | None = None,
    topology: Topology | None = None,
    flags: YieldingFlags | None = None,
) -> Program:
    """`load_program` on behalf of a command.

    A script that asks for its own XML gets it with what `options` returns by then. An algorithm
    that takes a topology, and is given none, gets `topology`. `flags` are the command's unless the
    algorithm has them.
    """
    context = copy_context()
    flags = flags or yielding_flags.get() or YieldingFlags()
    context.run(script_options.set, options)
    context.run(offered_topology.set, topology)
    context.run(yielding_flags.set, flags)
    with flags.offered_to_argparse():
        return context.run(load_program, source, arguments, program)


def _unused_arguments_warning(arguments: list[str], source: str) -> Diagnostic:
    message = f"these arguments are not mslc's, and the script ignores them: {' '.join(arguments)}"
    hint = "`mslc compile --help` lists mslc's flags, which must be spelled in full"
    return warning("unused-arguments", message, Site(source), hint)


def read_script(path: str) -> bytes:
    """A script's bytes, if it is within the limit."""
    record_input(path)
    code = bytearray()
    try:
        with open(path, "rb") as file:
            while len(code) <= MAX_SCRIPT_BYTES and (piece := file.read(_PIECE)):
                code += piece
    except OSError as error:
        if not isinstance(error, FileNotFoundError):
            raise unreadable(path, error) from None
        from difflib import get_close_matches

        stem = os.path.basename(path).removesuffix(".py")
        hints = [f"did you mean {name}?" for name in get_close_matches(stem, library_names(), 1)]
        message = f"{path} is neither a file nor a library algorithm (see `mslc list`)"
        raise MslError(Diagnostic("no-input", message, None, tuple(hints))) from None
    if len(code) > MAX_SCRIPT_BYTES:
        message = f"the script is over the limit of {format_size(MAX_SCRIPT_BYTES)}"
        raise file_error("limit", message, path)
    return bytes(code)


def _script_code(path: str) -> bytes | str:
    """What to compile for a script, whose text is also registered for diagnostics to quote."""
    code = read_script(path)
    # Every script must import the language. Other text may well parse as Python, but is not run.
    if not path.endswith(".py") and (
        is_data(code) or not re.search(_LOADS_CODE, decode_text(code))
    ):
        message = "this file is not a Python script, so it is not run"
        hint = "give a script that imports msl or msccl, or a compiled file by its own path"
        raise file_error("no-program", message, path, 0, hint)
    if is_wide_text(code):  # Python rejects UTF-16, which Windows shells write
        text = decode_text(code).replace("\r\n", "\n").replace("\r", "\n")
        register_script(path, text)
        return text
    try:
        register_script(path, decode_source(code))
    except (SyntaxError, UnicodeError, LookupError):  # compile() will say what is wrong, and where
        register_script(path, code.decode(errors="replace"))
    return code


def _call_algorithm(
    function: Algorithm, source: str, arguments: list[str], choice: str | int | None
) -> Program:
    """The program that an @algorithm function builds from command-line `arguments`."""
    positional, named = flags_as_arguments(function, f"mslc compile {source}", arguments)
    with _script_errors_located(source), collecting_programs() as built:
        returned = function(*positional, **named)
        built[:] = [returned] if isinstance(returned, Program) else built
    return _pick([(program.name, program) for program in built], choice, source)


def _pick(named: list[tuple[str, _Item]], choice: str | int | None, source: str) -> _Item:
    """The item that `choice` names or numbers, or the only item if `choice` is None."""
    if not named:
        hint = "it needs a `with Program(...)` block that runs, or an @algorithm function"
        raise MslError(
            Diagnostic("no-program", "the script builds no program", Site(source), (hint,))
        )
    matches = [item for name, item in named if choice is None or choice == name]
    matches = matches or [item for n, (_, item) in enumerate(named, 1) if str(choice) == str(n)]
    if len(matches) == 1:
        return matches[0]
    notes = tuple(
        (_definition_site(item), f"{n}: {name}") for n, (name, item) in enumerate(named[:20], 1)
    )
    if not matches:
        message = f"the script has no program {choice!r} among its {len(named)}"
        raise MslError(Diagnostic("no-program", message, Site(source), notes=notes))
    message = f"the script has {plural(len(matches), 'program')}"
    if choice:
        message += f" named {choice!r}"
    hint = f"pick one with --program {'NUMBER' if choice else 'NAME_OR_NUMBER'}"
    site = _definition_site(matches[1]) or Site(source)
    raise MslError(Diagnostic("several-programs", message, site, (hint,), notes))


def _definition_site(item: Program | Algorithm) -> Site | None:
    if isinstance(item, Program):
        return site_of(item)
    code = getattr(item, "__code__", None)
    return None if code is None else Site(code.co_filename, code.co_firstlineno)


@contextmanager
def _as_main(path: str, argv: list[str]) -> Iterator[ModuleType]:
    """Sets up the state that `python path ...` would start in, with `msccl` importable."""
    compat.install()
    module = ModuleType("__main__")
    module.__file__ = path
    saved = sys.argv, sys.path[:], sys.modules["__main__"]
    sys.argv, sys.modules["__main__"] = argv, module
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    try:
        yield module
    finally:
        sys.argv, sys.path[:], sys.modules["__main__"] = saved


@contextmanager
def _script_errors_located(source: str) -> Iterator[None]:
    """Turns an exception or a failing exit of a script into an error at the script's line."""
    token = current_program.set(None)
    try:
        yield
    except MeshError as error:  # it would print without the script's line
        raise _script_error(error, "script-exception", str(error), source) from error
    except (MslError, KeyboardInterrupt):
        raise
    except SystemExit as stop:
        if _is_argparse(stop):
            raise UsageError(stop.code) from None
        if stop.code:
            how = f"status {stop.code}" if isinstance(stop.code, int) else repr(stop.code)
            raise _script_error(
                stop, "script-exit", f"the script exited with {how}", source
            ) from stop
    except BaseException as error:
        # A syntax error in text given to eval() has no line of its own to show.
        if isinstance(error, SyntaxError) and (site := _syntax_site(error, source)):
            raise MslError(Diagnostic("syntax", error.msg, site)) from error
        raise _script_error(error, "script-exception", _described(error), source) from error
    finally:
        current_program.reset(token)


def _syntax_site(error: SyntaxError, source: str) -> Site | None:
    """The place of a syntax error in a file; None if it is in text that the script evaluated."""
    if error.filename and not error.filename.startswith("<"):
        return Site(error.filename, error.lineno or 0)
    return None if any(is_script(site.file) for site in _frames(error)) else Site(source)


def _described(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {error}".removesuffix(": ")
    except Exception:  # the script's own __str__ is broken
        return type(error).__name__


def _frames(error: BaseException) -> list[Site]:
    sites = []
    traceback = error.__traceback__
    while traceback:
        sites.append(Site(traceback.tb_frame.f_code.co_filename, traceback.tb_lineno))
        traceback = traceback.tb_next
    return sites


def _is_argparse(stop: SystemExit) -> bool:
    return os.path.basename(_frames(stop)[-1].file) == "argparse.py"


def _script_error(error: BaseException, code: str, message: str, source: str) -> MslError:
    sites = [site for site in _frames(error) if is_script(site.file)] or [Site(source)]
    callers = list(dict.fromkeys(reversed(sites[:-1])))[:3]
    notes = tuple((site, "called from here") for site in callers)
    return MslError(Diagnostic(code, message, sites[-1], notes=notes))
