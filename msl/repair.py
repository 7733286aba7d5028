"""Turns anyone's XML back into a checked Trace, so that it can be compiled again."""

from dataclasses import replace

from msl.compiler.header import Request
from msl.compiler.lifting import lift
from msl.diagnostics import Diagnostic, MslError, warning
from msl.ir.collectives import Collective
from msl.ir.custom import Tabulated
from msl.ir.execution import largest_size
from msl.ir.schedule import Schedule
from msl.ir.targets import DEFAULT_MAX_BYTES, TARGETS, Target
from msl.ir.trace import Trace
from msl.lang import checker
from msl.lang.staging import stage_borrowed_chunks
from msl.quantities import format_size
from msl.verifier import Finding, Verifier
from msl.verifier.data import DataChecks
from msl.verifier.specification import collective_name, placements
from msl.xml.builder import Document


def lift_document(
    document: Document, request: Request, min_bytes: int | None, check_result: bool
) -> tuple[Trace, Request]:
    """The file's meaning, and the request with the file's own bounds where the user gave none."""
    verifier = Verifier(document.schedule)
    origin = _written_for(document, verifier)
    trace = _lifted(verifier, origin, request.target, check_result)
    request, warnings = _with_size_range(document.schedule, origin, trace, request, min_bytes)
    warnings += [r._replace(severity="warning") for r in document.remarks if r.severity == "note"]
    return replace(trace, warnings=(*trace.warnings, *warnings)), request


def _lifted(verifier: Verifier, origin: Target, target: Target, check_result: bool) -> Trace:
    """Faults that compiling cures are let through; the others are refused."""
    schedule = verifier.schedule
    admitted = placements(schedule, origin)
    if not target.both_placements and len(admitted) > 1:
        has_call = collective_name(schedule.coll) in target.spellings
        admitted = placements(schedule, target) if has_call else [False]
    checks = [data for inplace in admitted if (data := verifier.data(inplace))]
    if not (verifier.execution and checks):
        faults = verifier.fatal or list(verifier.faults(origin))
        raise _refusal([f for f in faults if f.code != "iterations"])
    if undefined := [finding for data in checks for finding in data.undefined]:
        raise _refusal(undefined)
    wrong = [f.diagnostic for data in checks for f in data.wrong if f.code == "wrong-result"]
    if wrong and check_result:
        raise MslError(*dict.fromkeys(wrong))

    collective = _promise(checks[0], bool(wrong))
    _, operations, sender, order, _ = verifier.execution
    trace = lift(schedule, operations, order, sender, collective, len(admitted) > 1)
    moves, warnings = stage_borrowed_chunks(trace.moves, trace.sites, collective)
    warnings += [checker.partial_warning(wrong)] if wrong else []
    if schedule.inplace and schedule.outofplace and len(admitted) == 1:
        call = "in-place" if collective.inplace else "out-of-place"
        message = f"the file claims both placements, but only its {call} calls are carried over"
        warnings.append(warning("one-placement", message, schedule.site))
    return replace(trace, moves=moves, either_placement=False, warnings=tuple(warnings))


def _with_size_range(
    schedule: Schedule, origin: Target, trace: Trace, request: Request, min_bytes: int | None
) -> tuple[Request, list[Diagnostic]]:
    target, warnings = request.target, []
    low = max(schedule.min_bytes, 0) if min_bytes is None else min_bytes
    high = request.max_bytes or origin.largest_size(schedule.max_bytes)
    if high is not None and high < 1:  # a bound of 0 was meant as "none"
        high = None
    if high is None and target.scratch_follows_max_bytes and _may_need_scratch(schedule, trace):
        high = max(DEFAULT_MAX_BYTES, 2 * low)
        message = (
            f"the file has no size bound, but {target.name} allocates scratch by it; "
            f"it is now {format_size(high)}, which --max-bytes changes"
        )
        warnings.append(warning("size-limited", message, schedule.site))
    elif request.max_bytes is None:
        high = min(high or 1 << 63, largest_size(schedule, target))
        high = high // schedule.chunks_per_loop * schedule.chunks_per_loop or high
    receiving = request.receiving or (schedule.coll == "recv" and "recv" in target.other_spellings)
    return request._replace(min_bytes=low, max_bytes=high, receiving=receiving), warnings


def _may_need_scratch(schedule: Schedule, trace: Trace) -> bool:
    return bool(trace.moves.scratch_sizes(schedule.ranks).any())


def _written_for(document: Document, verifier: Verifier) -> Target:
    """The runtime whose reading of the header is most likely the author's."""

    def fit(target: Target) -> tuple[bool, ...]:
        known = document.schedule.coll in (*target.spellings.values(), *target.other_spellings)
        complete = document.algo_attributes.issuperset(target.required_attributes)
        checks = map(verifier.data, placements(document.schedule, target))
        is_right = all(data and not data.undefined + data.wrong for data in checks)
        return known, complete, is_right, target.both_placements

    return max(TARGETS.values(), key=fit)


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
