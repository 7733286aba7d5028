"""The strategies that are tried in turn to fit one instance to a target."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from msl.compiler.analysis import Analysis, analyse
from msl.compiler.fitting import Fitted, Fitter
from msl.compiler.header import Request
from msl.compiler.lowering import lower_remote_reduces
from msl.compiler.manual import is_labelled
from msl.compiler.merging import merge_adjacent
from msl.compiler.plan import Plan, Unfit
from msl.diagnostics import Diagnostic, warning
from msl.ir.columns import filled
from msl.ir.schedule import Schedule
from msl.ir.targets import PIECES_IN_FLIGHT, Target, resident_threadblocks
from msl.ir.trace import UNSET, Trace

_MOST_MERGE_ROUNDS = 8


def first_that_fits(trace: Trace, header: Schedule, request: Request, max_bytes: int) -> Fitted:
    """Raises Unfit if no strategy does."""
    failures: list[Unfit] = []
    hang_warning = None
    for analysis, plan in _strategies(trace, request.target, failures):
        if plan.keep_labels and plan.serial and not hang_warning:
            continue
        fitter = Fitter(analysis, header, replace(plan), request, max_bytes)
        try:
            found = fitter.fit()
        except Unfit as failure:
            failures.append(failure)
            continue
        finally:
            hang_warning = hang_warning or fitter.hang_warning
        if _fusion_may_crowd(found, analysis, plan):
            with suppress(Unfit):
                frugal = replace(plan, fusion_channels=1)
                other = Fitter(analysis, header, frugal, request, max_bytes).fit()
                found = other if other.schedule.most_blocks() <= plan.resident_blocks else found
        if hang_warning and plan.keep_labels:
            found.warnings.append(hang_warning)
        found.warnings += _losses(trace, plan, failures)
        return found
    # Too many steps are the likely cause of whatever else was exceeded.
    raise max(reversed(failures), key=lambda failure: failure.is_step_count)


def _fusion_may_crowd(found: Fitted, analysis: Analysis, plan: Plan) -> bool:
    """Whether channels opened for fusion may be why the blocks cannot all be resident."""
    if plan.keep_labels or plan.fusion_channels <= 1 or found.schedule.channels == 1:
        return False
    fuses = bool((analysis.levels.forwards != UNSET).any())
    return fuses and found.schedule.most_blocks() > plan.resident_blocks


def _strategies(
    trace: Trace, target: Target, failures: list[Unfit]
) -> Iterator[tuple[Analysis, Plan]]:
    """From the script's own wishes down to the tightest packing."""
    channels = target.channels // trace.instances
    fuses = trace.fuse and target.runs_fused_steps

    def plan(analysis: Analysis, fusion_channels: int, **choices: bool) -> tuple[Analysis, Plan]:
        return analysis, Plan(
            moves=len(analysis.moves),
            channels=channels,
            blocks=target.max_threadblocks // trace.instances,
            resident_blocks=resident_threadblocks(trace.topology) // trace.instances,
            block_length=target.max_steps,
            pieces_in_flight=PIECES_IN_FLIGHT[trace.protocol],
            fusion_channels=fusion_channels if fuses else 0,
            keep_labels=is_labelled(analysis.trace),
            keep_channels=choices.get("keep_channels", True),
            serial=choices.get("serial", False),
            one_at_a_time=choices.get("one_at_a_time", False),
        )

    unset = filled(len(trace.moves), UNSET)
    unlabelled = trace.moves.replace(send_label=unset, recv_label=unset)
    if is_labelled(trace):
        manual = _prepared(trace, target)
        yield plan(manual, channels)
        yield plan(manual, 0, serial=True)
        trace = replace(trace, moves=unlabelled)
    automatic = _prepared(trace, target)
    yield plan(automatic, channels)
    if not failures[-1].is_step_count:
        if fuses and channels > 1:
            yield plan(automatic, 1)
        if (trace.moves.channel != UNSET).any():
            yield plan(automatic, 1, keep_channels=False)
    bare = replace(
        trace, moves=unlabelled.replace(channel=unset), chain_reduces=False, spread=False
    )
    tight = _prepared(bare, target, eager=True)
    if fuses and channels > 1:
        yield plan(tight, channels, keep_channels=False)
    yield plan(tight, 1, keep_channels=False)
    yield plan(tight, 0, keep_channels=False, serial=True, one_at_a_time=True)


def _prepared(trace: Trace, target: Target, eager: bool = False) -> Analysis:
    analysis = analyse(trace)
    for _ in range(_MOST_MERGE_ROUNDS):
        merged = merge_adjacent(analysis, eager)
        if len(merged) >= len(analysis.moves):
            break
        analysis = analysis.with_moves(merged)
    if not target.runs_fused_steps:
        analysis = analysis.with_moves(lower_remote_reduces(analysis))
    return analysis


def _losses(trace: Trace, plan: Plan, failures: list[Unfit]) -> Iterator[Diagnostic]:
    """Warnings for what the program asked for and `plan` gave up."""
    lost = ["threadblocks"] * (is_labelled(trace) and not plan.keep_labels)
    lost += ["channels"] * (not plan.keep_channels and bool((trace.moves.channel != UNSET).any()))
    if lost:
        message = f"the program's own {' and '.join(lost)} do not fit, so msl chose others"
        yield warning("hints-ignored", message, trace.site, failures[0].cause)
    if plan.one_at_a_time:
        message = "to fit, each rank runs its steps one at a time, which is slow"
        yield warning("serialized", message, trace.site, failures[-1].cause)
