"""The driver: compiles a program, repairs a file or verifies one, through its back end."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

from msl.backends.executable import Executable
from msl.backends.findings import Finding
from msl.backends.registry import TARGETS, backend_for, backend_of, target_named
from msl.backends.synthesizers.formats import is_synthesized, lift_synthesized, with_settings
from msl.backends.target import CompileOptions
from msl.diagnostics import Diagnostic, MslError, Site, bad_call, plural, wrong_type
from msl.ir import Trace
from msl.lang.program import Program, trace_of
from msl.support.arguments import Size, as_path, as_size, public_call
from msl.support.inputs import display_name, read_bytes
from msl.support.units import checked_integer
from msl.topology import Topology
from msl.topology.topology import routing_advice

Tracer = Callable[[CompileOptions], tuple[Trace, CompileOptions]]
"""Gives the trace for a compile with these options, and the options as it completes them."""

_HOW_TO_GET_A_PROGRAM = (
    "load_program gives one for a script or a library name, and .program() for a result of "
    "synthesize; repair_file compiles a file again"
)

script_options: ContextVar[Callable[[], CompileOptions]] = ContextVar(
    "script_options", default=CompileOptions
)
"""Gives the command's options, for an MSCCLang script that asks for its own XML while it runs."""


class Compiled:
    """A verified file for `target`. `accepted_by` are the targets on which it is sound."""

    def __init__(
        self,
        schedule: Executable,
        target: str,
        warnings: tuple[Diagnostic, ...],
        accepted_by: tuple[str, ...],
    ) -> None:
        self._executable = schedule
        self.target = target
        self.warnings = warnings
        self.accepted_by = accepted_by

    @cached_property
    def text(self) -> str:
        """The file, in the format of its target."""
        return self._executable.text()

    @cached_property
    def xml(self) -> str:
        """The file, for a target that loads MSCCL XML."""
        if backend_of(self.target).suffix != ".xml":
            raise bad_call("unsupported", f"a file for {self.target} is not XML; use `text`")
        return self.text

    @property
    def note(self) -> str:
        """What was written, and when the runtime will select it."""
        return self._executable.note(None)


Source = str | os.PathLike[str] | Program | Compiled
"""What a call takes in place of a file."""


def executable_of(compiled: Compiled) -> Executable:
    return compiled._executable


class Report(NamedTuple):
    """The result of verifying a file: its faults and notes on each target that was asked for."""

    file: str
    findings: Mapping[str, tuple[Finding, ...]]

    @property
    def sound_on(self) -> tuple[str, ...]:
        faulty = [name for name, found in self.findings.items() if any(f.is_fault for f in found)]
        return tuple(name for name in self.findings if name not in faulty)


@public_call
def compile_program(
    program: Program,
    *,
    target: str = "msccl",
    min_bytes: Size = 0,
    max_bytes: Size | None = None,
    check_result: bool = True,
    one_placement: bool = False,
    recv_side: bool = False,
    max_channels: int | None = None,
    keep_protocol: bool = False,
    zero_copy: bool = False,
    switch: bool = False,
    gpus_per_node: int | None = None,
) -> Compiled:
    """Checks, schedules and verifies `program`; raises MslError if any of that fails.

    Both size bounds are inclusive. `max_bytes` defaults to 128 MiB, or to less if a manual
    placement would hang before that. `check_result=False` lets a partial program through.
    `one_placement` keeps an out-of-place program from also serving in-place calls. `recv_side`
    gives the `recv` file of a send/recv instead of its `send` file. `max_channels` is for a job
    that lowers NCCL_MAX_NCHANNELS. `keep_protocol` keeps LL128 on `rccl`, where it is wrong at
    some sizes.

    For `mscclpp`, `zero_copy` reaches peers' buffers directly, `switch` uses NVSwitch, and
    `gpus_per_node` says where the ranks are if the topology does not.
    """
    if not isinstance(program, Program):
        raise wrong_type("what compile_program takes", "a Program", program, _HOW_TO_GET_A_PROGRAM)
    options = CompileOptions(
        target,
        *_size_bounds(min_bytes, max_bytes),
        check_result,
        one_placement,
        recv_side,
        max_channels,
        keep_protocol,
        zero_copy,
        switch,
        gpus_per_node,
    )
    options = _checked_options(options)
    return compile_trace(trace_of(program, check_result), options)


@public_call
def repair_file(
    path: Source,
    *,
    target: str = "msccl",
    min_bytes: Size | None = None,
    max_bytes: Size | None = None,
    check_result: bool = True,
    one_placement: bool = False,
    recv_side: bool = False,
    max_channels: int | None = None,
    keep_protocol: bool = False,
    zero_copy: bool = False,
    switch: bool = False,
    gpus_per_node: int | None = None,
    protocol: str | None = None,
    instances: int | None = None,
) -> Compiled:
    """Compiles an XML file again, or a schedule of SCCL, TACCL or TE-CCL.

    The size bounds default to the file's own. A Program is compiled as by `compile_program`.
    `protocol` and `instances` are for a synthesizer's schedule, which has neither.
    """
    options = CompileOptions(
        target,
        *_size_bounds(min_bytes, max_bytes),
        check_result,
        one_placement,
        recv_side,
        max_channels,
        keep_protocol,
        zero_copy,
        switch,
        gpus_per_node,
    )
    options = _checked_options(options)
    if isinstance(path, Program):
        _refuse_settings(path.name, protocol, instances)
        return compile_trace(trace_of(path, check_result), options)
    return compile_trace(*lift_content(*_content(path), options, protocol, instances))


@public_call
def verify_file(
    path: Source, *, target: str | None = None, max_bytes: Size | None = None
) -> Report:
    """Verifies a file on one target, or on all of its format. `max_bytes` replaces its own bound.

    A Program or a synthesizer's schedule is sound on the targets for which it compiles. Raises
    MslError if the file cannot be read at all.
    """
    asked = None if target is None else [target_named(target).name]
    _, bound = _size_bounds(None, max_bytes)
    all_options = [CompileOptions(name, max_bytes=bound) for name in asked or TARGETS]
    if isinstance(path, Program):
        return _compile_report(path.name, lambda options: (trace_of(path), options), all_options)
    data, file = _content(path)
    if is_synthesized(data):
        report = _compile_report(file, partial(lift_content, data, file), all_options)
        message = (
            "no runtime loads a synthesizer's schedule; `mslc compile` writes the file for one"
        )
        note = Finding(Diagnostic("not-compiled", message, Site(file), severity="note"))
        return Report(file, {name: (*found, note) for name, found in report.findings.items()})
    names = asked or list(backend_for(data).targets)
    try:
        executables = list(read_executables(data, file, names, bound))
    except MslError as error:
        if error.code != "load":
            raise
        return Report(file, dict.fromkeys(names, tuple(map(Finding, error.diagnostics))))
    return Report(file, {each.target.name: each.findings for each in executables})


def _content(source: str | os.PathLike[str] | Compiled) -> tuple[bytes, str]:
    """A file's bytes, and what messages call it."""
    if isinstance(source, Compiled):
        return source.text.encode(), executable_of(source).name
    path = as_path(source, "a file", "a path, a Program or a Compiled")
    return read_bytes(path), display_name(path)


def _compile_report(name: str, traced: Tracer, all_options: Sequence[CompileOptions]) -> Report:
    return Report(name, {each.target: _compile_findings(traced, each) for each in all_options})


def _compile_findings(traced: Tracer, options: CompileOptions) -> tuple[Finding, ...]:
    """The errors of compiling, or if there are none, the warnings."""
    try:
        diagnostics = compile_trace(*traced(options)).warnings
    except MslError as error:
        if error.code in ("not-json", "bad-schedule"):
            raise
        diagnostics = error.diagnostics
    return tuple(map(Finding, diagnostics))


def read_executables(
    data: bytes, file: str, targets: Sequence[str], max_bytes: int | None = None
) -> Iterator[Executable]:
    """The file on each of `targets`. It is a `load` error if one of them reads another format."""
    backend = backend_for(data)
    if others := [name for name in targets if backend_of(name) is not backend]:
        message = f"{others[0]} does not load this format; it is for {', '.join(backend.targets)}"
        raise MslError(Diagnostic("load", message, Site(file)))
    return backend.read(data, file, targets, max_bytes)


def _size_bounds(min_bytes: Size | None, max_bytes: Size | None) -> tuple[int | None, int | None]:
    return (
        None if min_bytes is None else as_size(min_bytes, "min_bytes", minimum=0),
        None if max_bytes is None else as_size(max_bytes, "max_bytes"),
    )


def _checked_options(options: CompileOptions) -> CompileOptions:
    """`options`, if its target exists and its counts are integers in their ranges."""

    def checked(value: int | None, name: str, minimum: int) -> int | None:
        return None if value is None else checked_integer(value, name, minimum)

    return options._replace(
        max_channels=checked(options.max_channels, "max_channels", 1),
        gpus_per_node=checked(options.gpus_per_node, "gpus_per_node", 1),
        target=target_named(options.target).name,
    )


def on_machine(trace: Trace, topology: Topology) -> Trace:
    """`trace` for another topology, which must have its ranks and a link for each transfer."""
    ranks, moves = trace.collective.ranks, trace.moves
    if topology.ranks != ranks:
        message = (
            f"the program has {plural(ranks, 'rank')}, but {topology.name} has {topology.ranks}"
        )
        raise MslError(Diagnostic("rank-mismatch", message, trace.site))
    for sender, receiver in dict.fromkeys(
        zip(moves.src_rank.tolist(), moves.dst_rank.tolist(), strict=True)
    ):
        if sender != receiver and not topology.link(sender, receiver):
            message = f"there is no link from rank {sender} to rank {receiver} in {topology.name}"
            raise MslError(Diagnostic("no-link", message, trace.site, routing_advice(topology)))
    return replace(trace, topology=topology)


def lift_file(path: str, options: CompileOptions) -> tuple[Trace, CompileOptions]:
    """What a file computes, and `options` completed with its own sizes and placements."""
    return lift_content(read_bytes(path), display_name(path), options)


def lift_content(
    data: bytes,
    file: str,
    options: CompileOptions,
    protocol: str | None = None,
    instances: int | None = None,
) -> tuple[Trace, CompileOptions]:
    """`lift_file`, for a file that has been read."""
    if is_synthesized(data):
        trace, options = lift_synthesized(data, file, target_named(options.target), options)
        return with_settings(trace, protocol, instances), options
    _refuse_settings(file, protocol, instances)
    return backend_for(data).lift(data, file, options)


def _refuse_settings(name: str, protocol: str | None, instances: int | None) -> None:
    if protocol is not None or instances is not None:
        problem = f"{name} has its own protocol and instances"
        raise bad_call("bad-argument", problem, "only a synthesizer's schedule can be given them")


def compile_trace(trace: Trace, options: CompileOptions) -> Compiled:
    """Compiles `trace` and verifies the result. Nothing is written without passing through here."""
    executable = backend_of(options.target).compile(trace, options)
    if executable.faults:
        raise _compiler_bug(trace, executable.faults)
    return Compiled(executable, options.target, executable.warnings, executable.accepted_by())


def _compiler_bug(trace: Trace, findings: Sequence[Finding]) -> MslError:
    message = "the verifier rejected the schedule that msl made, so nothing was written"
    advice = "this is a bug in the compiler, not in the program; please report it with the script"
    bug = Diagnostic("compiler-bug", message, trace.site, (advice,))
    return MslError(bug, *(finding.diagnostic for finding in findings))
