"""The compiler's stages, and the strategies that it tries in turn to fit a target."""

from collections.abc import Iterator
from dataclasses import replace

from msl.compiler import limits
from msl.compiler.analysis import Analysis, analyse
from msl.compiler.assembly import replicate
from msl.compiler.fitting import Fitted, Fitter
from msl.compiler.header import Request, make_header
from msl.compiler.layout import interleaved, lay_out
from msl.compiler.lowering import lower_local_reduces, lower_remote_reduces
from msl.compiler.manual import check_labels
from msl.compiler.merging import merge_adjacent
from msl.compiler.plan import Plan, Unfit
from msl.compiler.shares import Shares
from msl.diagnostics import Diagnostic, MslError, warning
from msl.ir.columns import filled
from msl.ir.execution import largest_size
from msl.ir.schedule import Schedule
from msl.ir.targets import DEFAULT_MAX_BYTES, PIECES_IN_FLIGHT, Target
from msl.ir.trace import UNSET, Trace
from msl.quantities import format_size

_MOST_MERGE_ROUNDS = 8


def schedule_trace(trace: Trace, request: Request) -> tuple[Schedule, list[Diagnostic]]:
    """Places `trace` on the target, or raises MslError if it cannot fit."""
    target = request.target
    header, warnings = make_header(trace, request)
    max_bytes = _size_bound(header, request, warnings)
    if _is_labelled(trace):
        check_labels(trace)
    limits.check_hard_limits(trace, target)
    trace = replace(trace, moves=lower_local_reduces(trace.moves))
    try:
        fitted = _replicated(trace, header, request, max_bytes)
    except Unfit as failure:
        if trace.instances == 1 or not limits.has_room_for_steps(trace):
            raise
        try:
            fitted = _replicated(interleaved(trace), header, request, max_bytes)
        except Unfit:
            raise failure from None
        message = "the instances do not fit as separate copies, so they were scheduled together"
        fitted.warnings = [w for w in fitted.warnings if w.code == "serialized"]
        fitted.warnings.append(warning("instances-joined", message, trace.site, _cause(failure)))
    fitted.schedule.max_bytes = target.max_bytes_attribute(fitted.max_bytes)
    return fitted.schedule, warnings + fitted.warnings


def _replicated(trace: Trace, header: Schedule, request: Request, max_bytes: int) -> Fitted:
    shares = Shares(trace.collective, trace.instances)
    moves = lay_out(trace.moves, header.ranks, shares)
    fitted = _first_that_fits(replace(trace, moves=moves), header, request, max_bytes)
    return replace(fitted, schedule=replicate(fitted.schedule, shares, request.target))


def _size_bound(header: Schedule, request: Request, warnings: list[Diagnostic]) -> int:
    bound = DEFAULT_MAX_BYTES if request.max_bytes is None else request.max_bytes
    if bound > (most := largest_size(header, request.target)):
        message = f"the runtime cannot loop over more than {format_size(most)}; that is the bound"
        warnings.append(warning("size-limited", message, header.site))
        bound = most
    per_loop = header.chunks_per_loop
    if bound // per_loop * per_loop < max(1, request.min_bytes):
        sizes = f"{format_size(request.min_bytes)} to {format_size(bound)}"
        message = f"no size from {sizes} divides into {per_loop} chunks, so no call could match"
        raise MslError(Diagnostic("bad-size-range", message, None, ("raise --max-bytes",)))
    return bound


def _first_that_fits(trace: Trace, header: Schedule, request: Request, max_bytes: int) -> Fitted:
    failures: list[Unfit] = []
    labelled = _is_labelled(trace)
    hang_warning = None
    for analysis, plan in _strategies(trace, request.target, failures):
        if plan.keep_labels and plan.serial and not hang_warning:
            continue
        fitter = Fitter(analysis, header, plan, request, max_bytes)
        try:
            found = fitter.fit()
        except Unfit as failure:
            failures.append(failure)
            continue
        finally:
            hang_warning = hang_warning or fitter.hang_warning
        if labelled and not plan.keep_labels:
            found.warnings.append(_ignored_hints(trace, "`sendtb` and `recvtb`", failures[0]))
        if not plan.keep_channels and failures and (trace.moves.channel != UNSET).any():
            found.warnings.append(_ignored_hints(trace, "`ch`", failures[0]))
        if hang_warning and plan.keep_labels:
            found.warnings.append(hang_warning)
        if plan.one_at_a_time:
            message = "to fit, each rank runs its steps one at a time, which is slow"
            found.warnings.append(warning("serialized", message, trace.site, _cause(failures[-1])))
        return found
    raise failures[-1]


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
            block_length=target.max_steps,
            pieces_in_flight=PIECES_IN_FLIGHT[trace.protocol],
            fusion_channels=fusion_channels if fuses else 0,
            keep_labels=_is_labelled(analysis.trace),
            keep_channels=choices.get("keep_channels", True),
            serial=choices.get("serial", False),
            one_at_a_time=choices.get("one_at_a_time", False),
        )

    if _is_labelled(trace):
        manual = _prepared(trace, target)
        yield plan(manual, channels)
        yield plan(manual, 0, serial=True)
        unset = filled(len(trace.moves), UNSET)
        trace = replace(trace, moves=trace.moves.replace(send_label=unset, recv_label=unset))
    automatic = _prepared(trace, target)
    yield plan(automatic, channels)
    if not failures[-1].fewer_steps_help:
        if fuses and channels > 1:
            yield plan(automatic, 1)
        if (trace.moves.channel != UNSET).any():
            yield plan(automatic, 1, keep_channels=False)
    unset = filled(len(trace.moves), UNSET)
    bare = trace.moves.replace(send_label=unset, recv_label=unset, channel=unset)
    tight = _prepared(replace(trace, moves=bare, chain_reduces=False), target, eager=True)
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


def _is_labelled(trace: Trace) -> bool:
    moves = trace.moves
    return trace.pinned and bool(((moves.send_label != UNSET) | (moves.recv_label != UNSET)).any())


def _ignored_hints(trace: Trace, hints: str, failure: Unfit) -> Diagnostic:
    message = f"the {hints} hints do not fit the target, so the steps were placed without them"
    return warning("hints-ignored", message, trace.site, _cause(failure))


def _cause(failure: Unfit) -> str:
    return "otherwise " + failure.diagnostics[0].message.partition(", and no ")[0]
