"""The compiler's stages, and the strategies that are tried in turn to fit a Trace to a target."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from msl.backends.msccl.compiler import limits
from msl.backends.msccl.compiler.assembly import replicate
from msl.backends.msccl.compiler.dependencies import Analysis, analyse
from msl.backends.msccl.compiler.fit import Fitted, Fitter
from msl.backends.msccl.compiler.header import Request, make_header
from msl.backends.msccl.compiler.layout import Shares, interleaved, lay_out
from msl.backends.msccl.compiler.limits import Plan, Unfit
from msl.backends.msccl.compiler.placement.manual import check_labels, is_labelled
from msl.backends.msccl.compiler.rewrites import (
    lower_local_reduces,
    lower_remote_reduces,
    merge_adjacent,
)
from msl.backends.msccl.execution import largest_size
from msl.backends.msccl.targets import PIECES_IN_FLIGHT, MscclTarget
from msl.backends.target import DEFAULT_MAX_BYTES
from msl.diagnostics import Diagnostic, MslError, warning
from msl.ir.columns import filled
from msl.ir.schedule import Schedule
from msl.ir.trace import UNSET, Trace
from msl.support.units import format_size
from msl.topology.topology import resident_threadblocks

_MAX_MERGE_ROUNDS = 8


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
                found = (
                    other if other.schedule.peak_threadblocks() <= plan.resident_blocks else found
                )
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
    return fuses and found.schedule.peak_threadblocks() > plan.resident_blocks


def _strategies(
    trace: Trace, target: MscclTarget, failures: list[Unfit]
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


def _prepared(trace: Trace, target: MscclTarget, eager: bool = False) -> Analysis:
    analysis = analyse(trace)
    for _ in range(_MAX_MERGE_ROUNDS):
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


def schedule_trace(trace: Trace, request: Request) -> tuple[Schedule, list[Diagnostic]]:
    """Places `trace` on the target, or raises MslError if it cannot fit."""
    request = request._replace(target=request.target.with_max_channels(request.max_channels))
    header, warnings = make_header(trace, request)
    max_bytes = _size_bound(header, request, warnings)
    if is_labelled(trace):
        check_labels(trace)
    limits.check_hard_limits(trace, request.target)
    trace = replace(trace, moves=lower_local_reduces(trace.moves))
    fitted = _best_layout(trace, header, request, max_bytes)
    allocates = (
        request.target.scratch_follows_max_bytes and fitted.schedule.gpus.scratch_chunks.any()
    )
    if request.is_unbounded and allocates:
        fitted.max_bytes = min(fitted.max_bytes, max(DEFAULT_MAX_BYTES, 2 * request.min_bytes))
        message = (
            f"the file has no size bound, but {request.target.name} allocates scratch by it; "
            f"it is now {format_size(fitted.max_bytes)}, which --max-bytes changes"
        )
        warnings.append(warning("size-limited", message, trace.site))
    fitted.schedule.max_bytes = request.target.max_bytes_attribute(fitted.max_bytes)
    return fitted.schedule, warnings + fitted.warnings


def _best_layout(trace: Trace, header: Schedule, request: Request, max_bytes: int) -> Fitted:
    """Instances are separate copies, unless interleaving them saves steps or is all that fits."""

    def fit(trace: Trace) -> tuple[Fitted, bool]:
        shares = Shares(trace.collective, trace.instances)
        moves = lay_out(trace.moves, header.ranks, shares)
        one = first_that_fits(replace(trace, moves=moves), header, request, max_bytes)
        was_cut = np.count_nonzero(moves.remote) > np.count_nonzero(trace.moves.remote)
        return replace(one, schedule=replicate(one.schedule, shares, request.target)), bool(was_cut)

    may_interleave = trace.instances > 1 and limits.has_room_for_steps(trace)
    try:
        copies, was_cut = fit(trace)
    except Unfit as failure:
        if not may_interleave:
            raise
        try:
            together, _ = fit(interleaved(trace))
        except Unfit:
            raise failure from None
        message = "the instances do not fit as copies, so msl placed them together, without hints"
        together.warnings = [w for w in together.warnings if w.code == "serialized"]
        together.warnings.append(warning("instances-joined", message, trace.site, failure.cause))
        return together
    if may_interleave and was_cut and not is_labelled(trace):
        with suppress(Unfit):
            together, _ = fit(interleaved(trace))
            if not together.warnings and len(together.schedule.steps) < len(copies.schedule.steps):
                return together
    return copies


def _size_bound(header: Schedule, request: Request, warnings: list[Diagnostic]) -> int:
    asked = DEFAULT_MAX_BYTES if request.max_bytes is None else request.max_bytes
    most, per_loop = largest_size(header, request.target), header.chunks_per_loop
    too_many_loops = f"the runtime cannot loop over more than {format_size(most)}"
    bound, least = min(asked, most), format_size(request.min_bytes)
    if bound // per_loop * per_loop < max(1, request.min_bytes):
        cause = f"no size from {least} to {format_size(bound)} divides into {per_loop} chunks"
        remedy = "raise --max-bytes"
        if request.min_bytes > most:
            cause = f"the smallest size is {least}, but {too_many_loops}"
            remedy = "use more chunks or instances, or another protocol"
        elif request.min_bytes > bound:
            cause = f"the smallest size, {least}, is above the largest, {format_size(bound)}"
        raise MslError(
            Diagnostic("bad-size-range", f"no call could match: {cause}", None, (remedy,))
        )
    if asked > most:
        warnings.append(
            warning("size-limited", f"{too_many_loops}; that is the bound", header.site)
        )
    return bound
