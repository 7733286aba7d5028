"""The one driver: the stages that compile a program, verify a file and repair a file."""

import os
from collections.abc import Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from msl.backends.msccl.compiler.aliasing import also_holds_in_place, for_either_placement
from msl.backends.msccl.compiler.header import Request
from msl.backends.msccl.compiler.limits import Unfit
from msl.backends.msccl.compiler.scheduler import schedule_trace
from msl.backends.msccl.hazards import file_hazards, network_hang, protocol_hazards
from msl.backends.msccl.note import custom_call_warnings, selection_note
from msl.backends.msccl.targets import MSCCL, TARGETS, Target, target_named
from msl.backends.msccl.verifier.findings import Finding
from msl.backends.msccl.verifier.verify import Verifier
from msl.backends.msccl.xml.writer import to_xml
from msl.diagnostics import Diagnostic, MslError, bad_call, warning
from msl.ir import Schedule, Trace
from msl.lang import Program
from msl.lang.program import trace_of
from msl.support.units import checked_integer

if TYPE_CHECKING:
    from msl.backends.msccl.xml.builder import Document

_NOTES_IN_OTHERS_FILES = "iterations", "unfenced-send", "fused-count"
"""msl's own files avoid these hazards, but a file that has them can still work."""
_MAX_LL_BYTES = 1 << 20
"""Up to this bound LL stands in for a protocol that cannot be used; above it Simple does."""

command_options = ContextVar("command_options", default=(Request(MSCCL), True))
"""The request and `check_result` for scripts that ask for their own XML; mslc sets its flags."""


class Compiled:
    """A verified file for `target`. `accepted_by` are the targets on which it is sound."""

    def __init__(
        self,
        schedule: Schedule,
        target: str,
        warnings: tuple[Diagnostic, ...],
        accepted_by: tuple[str, ...],
    ) -> None:
        self._schedule = schedule
        self.target = target
        self.warnings = warnings
        self.accepted_by = accepted_by

    @cached_property
    def xml(self) -> str:
        return to_xml(self._schedule)

    @property
    def note(self) -> str:
        """What was written, and when the runtime will select it."""
        return self._note(None)

    def _note(self, path: str | None) -> str:
        return selection_note(self._schedule, TARGETS[self.target], self.accepted_by, path)


class Report(NamedTuple):
    """For each target asked about, the faults of a file and the notes on it."""

    file: str
    findings: Mapping[str, tuple[Finding, ...]]

    @property
    def sound_on(self) -> tuple[str, ...]:
        faulty = [name for name, found in self.findings.items() if any(f.is_fault for f in found)]
        return tuple(name for name in self.findings if name not in faulty)


def compile_program(
    program: Program,
    *,
    target: str = "msccl",
    min_bytes: int = 0,
    max_bytes: int | None = None,
    check_result: bool = True,
    one_placement: bool = False,
    recv_side: bool = False,
    max_channels: int | None = None,
    keep_protocol: bool = False,
) -> Compiled:
    """Checks, schedules and verifies `program`; raises MslError if any of that fails.

    Both size bounds are inclusive. `max_bytes` defaults to 128 MiB, or to less if a manual
    placement would hang before that. `check_result=False` lets a partial program through.
    `one_placement` keeps an out-of-place program from also serving in-place calls. `recv_side`
    gives the `recv` file of a send/recv instead of its `send` file. `max_channels` is for a job
    that lowers NCCL_MAX_NCHANNELS. `keep_protocol` keeps LL128 on `rccl`, where it is wrong at
    some sizes.
    """
    if not isinstance(program, Program):
        raise bad_call("bad-argument", f"compile_program takes a Program, not {program!r}")
    request = make_request(
        target, min_bytes, max_bytes, one_placement, recv_side, max_channels, keep_protocol
    )
    return compile_trace(trace_of(program, check_result), request)


def repair_file(
    path: str | os.PathLike[str],
    *,
    target: str = "msccl",
    min_bytes: int | None = None,
    max_bytes: int | None = None,
    check_result: bool = True,
    one_placement: bool = False,
    recv_side: bool = False,
    max_channels: int | None = None,
    keep_protocol: bool = False,
) -> Compiled:
    """Compiles an XML file again. The size bounds default to the file's own."""
    request = make_request(
        target, min_bytes or 0, max_bytes, one_placement, recv_side, max_channels, keep_protocol
    )
    return compile_trace(*lift_file(os.fspath(path), request, min_bytes, check_result))


def verify_file(
    path: str | os.PathLike[str], *, target: str | None = None, max_bytes: int | None = None
) -> Report:
    """Judges an XML file on one target or on all. `max_bytes` replaces the file's own bound.

    Raises MslError if the file cannot be read as XML at all.
    """
    from msl.backends.msccl.xml.reader import read_file
    from msl.support.inputs import display_name

    targets = list(TARGETS.values()) if target is None else [target_named(target)]
    bound = None if max_bytes is None else checked_integer(max_bytes, "max_bytes", minimum=1)
    file = display_name(os.fspath(path))
    try:
        document = read_file(os.fspath(path))
    except MslError as error:
        if error.code != "load":
            raise
        return Report(file, {t.name: tuple(map(Finding, error.diagnostics)) for t in targets})
    verifier = Verifier(document.schedule)
    return Report(file, {t.name: judge_document(document, verifier, t, bound) for t in targets})


def judge_document(
    document: "Document", verifier: Verifier, target: Target, max_bytes: int | None
) -> tuple[Finding, ...]:
    from msl.backends.msccl.xml.reader import text_faults

    found = [*map(Finding, text_faults(document, target)), *verifier.faults(target, max_bytes)]
    found = [f.as_note() if f.code in _NOTES_IN_OTHERS_FILES else f for f in found]
    if any(finding.is_fault for finding in found):
        return tuple(found)
    # Nothing is known of the machine or the calls, so only what is unsafe regardless is a warning.
    for hazard in file_hazards(verifier.schedule, verifier.collective(target), target, None):
        finding = Finding(hazard.diagnostic._replace(quotes_source=False))
        found.append(finding if hazard.is_unsafe else finding.as_note())
    return tuple(found)


def make_request(
    target: str,
    min_bytes: int,
    max_bytes: int | None,
    one_placement: bool,
    recv_side: bool,
    max_channels: int | None = None,
    keep_protocol: bool = False,
) -> Request:
    low = checked_integer(min_bytes, "min_bytes", minimum=0)
    high = None if max_bytes is None else checked_integer(max_bytes, "max_bytes", minimum=1)
    channels = (
        None if max_channels is None else checked_integer(max_channels, "max_channels", minimum=1)
    )
    request = Request(target_named(target), low, high, one_placement, recv_side)
    return request._replace(max_channels=channels, keep_protocol=bool(keep_protocol))


def lift_file(
    path: str, request: Request, min_bytes: int | None, check_result: bool
) -> tuple[Trace, Request]:
    from msl.backends.msccl.repair import lift_document
    from msl.backends.msccl.xml.reader import read_file

    return lift_document(read_file(path), request, min_bytes, check_result)


def compile_trace(trace: Trace, request: Request) -> Compiled:
    target = request.target
    check_network_hang(trace, target)
    schedule, scheduling_warnings = unverified_schedule(trace, request)
    verifier = Verifier(schedule)
    if findings := list(verifier.faults(target)):
        raise _compiler_bug(trace, findings)
    accepted_by = tuple(
        name
        for name, other in TARGETS.items()
        if schedule.protocol != other.alignment_bound_protocol
        and (other is target or not any(verifier.faults(other)))
    )
    hazards = file_hazards(schedule, trace.collective, target, trace.topology)
    warnings = (
        *trace.warnings,
        *scheduling_warnings,
        *custom_call_warnings(trace, schedule, target),
        *(hazard.diagnostic for hazard in hazards if hazard.diagnostic.severity == "warning"),
    )
    return Compiled(schedule, target.name, warnings, accepted_by)


def check_network_hang(trace: Trace, target: Target) -> None:
    """Raises MslError if the topology has several nodes, and the protocol hangs across them."""
    if trace.topology and (trace.topology.node_count or 1) > 1:
        name = trace.collective.name
        for hazard in protocol_hazards(trace.protocol, name, target, trace.topology):
            if hazard.diagnostic.code == "hangs-across-nodes":
                raise MslError(hazard.diagnostic._replace(severity="error", site=trace.site))


def unverified_schedule(trace: Trace, request: Request) -> tuple[Schedule, list[Diagnostic]]:
    """Schedules `trace`, with another protocol if the target gets its own wrong."""
    if trace.protocol != request.target.alignment_bound_protocol or request.keep_protocol:
        return _schedule_placements(trace, request)
    *preferred, last = _other_protocols(trace, request)
    for protocol in preferred:
        with suppress(Unfit):
            return _schedule_with(protocol, trace, request)
    return _schedule_with(last, trace, request)


def _other_protocols(trace: Trace, request: Request) -> list[str]:
    """The protocols that may stand in for the trace's, best first."""
    is_one_node = trace.topology is not None and trace.topology.node_count == 1
    if network_hang("Simple", trace.collective.name) and not is_one_node:
        return ["LL"]
    if request.max_bytes is not None and request.max_bytes <= _MAX_LL_BYTES:
        return ["LL", "Simple"]
    return ["Simple", "LL"]


def _schedule_with(
    protocol: str, trace: Trace, request: Request
) -> tuple[Schedule, list[Diagnostic]]:
    schedule, warnings = _schedule_placements(replace(trace, protocol=protocol), request)
    if trace.protocol_is_default:
        return schedule, warnings
    message = (
        f"{request.target.name} returns wrong data with {trace.protocol} at some sizes, "
        f"so the file uses {protocol}"
    )
    remedy = "--keep-protocol keeps it, for jobs whose chunks are all a multiple of 16 bytes"
    return schedule, [warning("protocol-changed", message, trace.site, remedy), *warnings]


def _schedule_placements(trace: Trace, request: Request) -> tuple[Schedule, list[Diagnostic]]:
    """Schedules `trace` for calls of both placements where it can serve them, or else for one."""
    if request.target.both_placements and not request.one_placement and also_holds_in_place(trace):
        try:
            return schedule_trace(for_either_placement(trace), request)
        except Unfit as failure:
            schedule, warnings = schedule_trace(trace, request)
            message = "the program is also right in place, but the file cannot serve such calls"
            return schedule, [
                *warnings,
                warning("one-placement", message, trace.site, failure.cause),
            ]
    return schedule_trace(trace, request)


def _compiler_bug(trace: Trace, findings: list[Finding]) -> MslError:
    message = "the verifier rejected the schedule that msl made, so nothing was written"
    advise = "this is a bug in the compiler, not in the program; please report it with the script"
    bug = Diagnostic("compiler-bug", message, trace.site, (advise,))
    return MslError(bug, *(finding.diagnostic for finding in findings))
