"""Turns anyone's XML back into a checked Trace, so that it can be compiled again."""

from collections.abc import Iterator
from dataclasses import replace

from msl.compiler.header import Request
from msl.compiler.lifting import lift
from msl.compiler.mending import as_meant
from msl.diagnostics import Diagnostic, MslError, warning
from msl.ir.collectives import Collective
from msl.ir.custom import Tabulated
from msl.ir.execution import largest_size
from msl.ir.schedule import Schedule
from msl.ir.selection import collective_name, placements
from msl.ir.targets import TARGETS, Target
from msl.ir.trace import Trace
from msl.lang import checker
from msl.lang.staging import stage_borrowed_chunks
from msl.verifier import Finding, Verifier
from msl.verifier.data import DataChecks
from msl.xml.builder import Document


def lift_document(
    document: Document, request: Request, min_bytes: int | None, check_result: bool
) -> tuple[Trace, Request]:
    """The file's meaning, and the request completed with the file's own sizes and placements."""
    verifier = Verifier(as_meant(document.schedule))
    schedule, target, origin = verifier.schedule, request.target, _written_for(document, verifier)
    admitted = placements(schedule, origin)
    if len(admitted) > 1 and (request.one_placement or not target.both_placements):
        has_call = collective_name(schedule.coll) in target.spellings
        admitted = placements(schedule, target)[:1] if has_call else [False]
    trace = _lifted(verifier, origin, admitted, check_result)
    largest = request.max_bytes or _largest_size(schedule, origin)
    request = request._replace(
        min_bytes=max(schedule.min_bytes, 0) if min_bytes is None else min_bytes,
        max_bytes=largest or largest_size(schedule, target),
        is_unbounded=largest is None,
        one_placement=len(admitted) == 1,
        receiving=request.receiving or (schedule.coll == "recv" and "recv" in target.colls),
    )
    return replace(trace, warnings=(*trace.warnings, *_changes(document, admitted))), request


def _lifted(verifier: Verifier, origin: Target, admitted: list[bool], check_result: bool) -> Trace:
    """Faults that compiling cures are let through; the others are refused."""
    checks = [data for inplace in admitted if (data := verifier.data(inplace))]
    if not (verifier.execution and checks):
        faults = verifier.fatal or list(verifier.faults(origin))
        raise _refusal([finding for finding in faults if finding.code != "iterations"])
    if undefined := [finding for data in checks for finding in data.undefined]:
        raise _refusal(undefined)
    wrong = [f.diagnostic for data in checks for f in data.wrong if f.code == "wrong-result"]
    if wrong and check_result:
        raise MslError(*dict.fromkeys(wrong))

    collective = _promise(checks[0], bool(wrong))
    schedule, operations, sender, order, _ = verifier.execution
    trace = lift(schedule, operations, order, sender, collective, len(admitted) > 1)
    moves, warnings = stage_borrowed_chunks(trace.moves, trace.sites, collective)
    warnings += [checker.partial_warning(wrong)] if wrong else []
    return replace(trace, moves=moves, either_placement=False, warnings=tuple(warnings))


def _written_for(document: Document, verifier: Verifier) -> Target:
    """The runtime whose reading of the header is most likely the author's."""

    def fit(target: Target) -> tuple[bool, ...]:
        complete = document.algo_attributes.issuperset(target.required_attributes)
        checks = map(verifier.data, placements(document.schedule, target))
        is_right = all(data and not data.undefined + data.wrong for data in checks)
        return document.schedule.coll in target.colls, complete, is_right, target.both_placements

    return max(TARGETS.values(), key=fit)


def _largest_size(schedule: Schedule, origin: Target) -> int | None:
    """None if the file has no bound, which is also what its author meant by a bound of 0."""
    bound, chunks = origin.largest_size(schedule.max_bytes), schedule.chunks_per_loop
    if bound is None or bound < 1:
        return None
    # One more than a round size is an exclusive bound; kept, it would grow with each repair.
    return bound - 1 if bound > 1 and bound % (chunks if chunks > 1 else 1024) == 1 else bound


def _changes(document: Document, admitted: list[bool]) -> Iterator[Diagnostic]:
    schedule = document.schedule
    yield from (r._replace(severity="warning") for r in document.remarks if r.severity == "note")
    if schedule.inplace and schedule.outofplace and len(admitted) == 1:
        call = "in-place" if admitted[0] else "out-of-place"
        message = f"the file claims both placements, but only its {call} calls are carried over"
        yield warning("one-placement", message, schedule.site)
    if schedule.threads:
        message = f"nthreads={schedule.threads} is left out, so the runtime's default applies"
        yield warning("attribute-dropped", message, schedule.site)


def _promise(data: DataChecks, is_partial: bool) -> Collective:
    """What the new file must compute. For a custom collective, that is what the old one did."""
    collective = data.collective
    if collective.name == "custom":
        starts = [collective.starts_with(rank) for rank in range(collective.ranks)]
        return Tabulated(starts, data.outputs, collective.inplace)
    return checker.partial(collective, data.outputs) if is_partial else collective


def _refusal(findings: list[Finding]) -> MslError:
    *first, last = dict.fromkeys(finding.diagnostic for finding in findings)
    note = None, "what this file computes is undefined, so it cannot be repaired"
    return MslError(*first, last._replace(notes=(*last.notes, note)))
