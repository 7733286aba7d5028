"""The compiler's stages, from a checked Trace to a Schedule with all its instances."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from msl.compiler import limits
from msl.compiler.assembly import replicate
from msl.compiler.fitting import Fitted
from msl.compiler.header import Request, make_header
from msl.compiler.layout import interleaved, lay_out
from msl.compiler.lowering import lower_local_reduces
from msl.compiler.manual import check_labels, is_labelled
from msl.compiler.plan import Unfit
from msl.compiler.shares import Shares
from msl.compiler.strategies import first_that_fits
from msl.diagnostics import Diagnostic, MslError, warning
from msl.ir.execution import largest_size
from msl.ir.schedule import Schedule
from msl.ir.targets import DEFAULT_MAX_BYTES
from msl.ir.trace import Trace
from msl.support.units import format_size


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
