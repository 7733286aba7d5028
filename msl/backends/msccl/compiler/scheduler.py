"""Runs the compiler's stages. `run_stages` is the whole pipeline."""

from contextlib import suppress
from dataclasses import replace
from math import ceil

import numpy as np

from msl.backends.msccl.compiler import limits
from msl.backends.msccl.compiler.assembly import Attempt, assemble
from msl.backends.msccl.compiler.fit import FitResult, fit
from msl.backends.msccl.compiler.header import Request, make_header, set_size_bound, size_bound
from msl.backends.msccl.compiler.layout import Shares, interleaved, lay_out
from msl.backends.msccl.compiler.levels import Analysis, level
from msl.backends.msccl.compiler.limits import Unfit
from msl.backends.msccl.compiler.lowering import lower, lower_local_reduces
from msl.backends.msccl.compiler.merging import merge
from msl.backends.msccl.compiler.ordering import order
from msl.backends.msccl.compiler.placement.manual import check_labels, is_labelled
from msl.backends.msccl.compiler.placement.place import place
from msl.backends.msccl.compiler.replication import replicate
from msl.backends.msccl.compiler.strategy import Strategy
from msl.backends.msccl.compiler.sync import synchronize
from msl.diagnostics import Diagnostic, warning
from msl.ir.schedule import Schedule
from msl.ir.trace import Trace
from msl.topology.topology import resident_threadblocks


def schedule_trace(trace: Trace, request: Request) -> tuple[Schedule, list[Diagnostic]]:
    """Returns the schedule of `trace` and any warnings. Raises MslError if it cannot fit."""
    request = request.replace(target=request.target.with_max_channels(request.max_channels))
    header, warnings = make_header(trace, request)
    max_bytes = size_bound(header, request, warnings)
    if is_labelled(trace):
        check_labels(trace)
    limits.check_hard_limits(trace, request.target)
    # Every target needs this part of lowering, so it is done once, before the stages.
    trace = replace(trace, moves=lower_local_reduces(trace.moves))
    result = _run_with_best_layout(trace, header, request, max_bytes)
    set_size_bound(result.schedule, request, result.max_bytes, warnings)
    return result.schedule, warnings + result.warnings


def run_stages(
    trace: Trace, header: Schedule, request: Request, max_bytes: int, copies: int | None = None
) -> FitResult:
    """Lay out, level, merge, lower, place, order, synchronize and replicate.

    By default the threadblocks get as many copies as there is room for.
    """
    target = request.target
    shares = Shares(trace.collective, trace.instances)
    first_instance = lay_out(trace, shares)
    copies = copies or limits.copies_with_room(trace, target)

    def prepare(trace: Trace, eager: bool) -> Analysis:
        analysis = level(trace)
        analysis = merge(analysis, eager)
        return lower(analysis, target)

    def build(analysis: Analysis, strategy: Strategy) -> Attempt:
        placement = place(analysis, strategy, target)
        steps = order(analysis, placement, strategy, target)
        waits = synchronize(analysis, placement, steps, strategy, target)
        return assemble(header, analysis.moves, placement, steps, waits)

    # `fit` calls `build` until an attempt fits, and `prepare` again if it drops the script's hints.
    result = fit(first_instance, copies, prepare, build, request, max_bytes)
    return result.replace(schedule=replicate(result.schedule, shares, copies, target))


def _run_with_best_layout(
    trace: Trace, header: Schedule, request: Request, max_bytes: int
) -> FitResult:
    """Makes the instances copies, unless interleaving them saves steps or is all that fits."""
    may_interleave = trace.instances > 1 and limits.has_room_for_steps(trace)
    try:
        copies = run_stages(trace, header, request, max_bytes)
    except Unfit as failure:
        if may_interleave:
            with suppress(Unfit):
                return _run_interleaved(trace, header, request, max_bytes, failure)
        return _run_in_more_turns(trace, header, request, max_bytes, failure)
    was_cut = copies.transfers > np.count_nonzero(trace.moves.remote)
    if may_interleave and was_cut and not is_labelled(trace):
        with suppress(Unfit):
            together = run_stages(interleaved(trace), header, request, max_bytes)
            if not together.warnings and len(together.schedule.steps) < len(copies.schedule.steps):
                return together
    return copies


def _run_interleaved(
    trace: Trace, header: Schedule, request: Request, max_bytes: int, failure: Unfit
) -> FitResult:
    """Places the instances together, after `failure` to fit them as copies."""
    together = run_stages(interleaved(trace), header, request, max_bytes)
    message = "the instances do not fit as copies, so msl placed them together, without hints"
    together.warnings = [w for w in together.warnings if w.code == "serialized"]
    together.warnings.append(warning("instances-joined", message, trace.site, failure.cause))
    return together


def _run_in_more_turns(
    trace: Trace, header: Schedule, request: Request, max_bytes: int, failure: Unfit
) -> FitResult:
    """Halves the copies of instances that take turns anyway, until they fit and can be resident.

    Raises `failure`, that of the most copies, if no number of them fits.
    """
    copies, result = limits.copies_with_room(trace, request.target), None
    may_fit = failure.steps_fit and copies < trace.instances
    while may_fit and copies > 1:
        copies = ceil(copies / 2)
        try:
            result = run_stages(trace, header, request, max_bytes, copies)
        except Unfit as later:
            may_fit = later.steps_fit
        else:
            if result.schedule.peak_threadblocks() <= resident_threadblocks(trace.topology):
                break
    if result is None:
        raise failure
    result.warnings = [
        each._replace(details=(failure.cause,)) if each.code == "instances-joined" else each
        for each in result.warnings
    ]
    return result
