"""The fit loop: repeats place, order and synchronize until the schedule fits the target.

`fit` tries the strategies in turn. Under each, a `_Fitter` repairs what is wrong with an attempt
and builds again.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import ceil, inf

import numpy as np

from msl.backends.msccl.compiler import limits
from msl.backends.msccl.compiler.assembly import Attempt, step_costs
from msl.backends.msccl.compiler.counting import unmergeable
from msl.backends.msccl.compiler.header import Request
from msl.backends.msccl.compiler.layout import cut_moves
from msl.backends.msccl.compiler.levels import Analysis, chain_heads
from msl.backends.msccl.compiler.limits import Unfit
from msl.backends.msccl.compiler.lowering import send_from_copies
from msl.backends.msccl.compiler.placement.manual import is_labelled
from msl.backends.msccl.compiler.replication import awaited_blocks
from msl.backends.msccl.compiler.strategy import Crowded, Strategy
from msl.backends.msccl.compiler.sync import (
    sends_needing_barriers,
)
from msl.backends.msccl.execution import NEEDS_ROOM, Run, Stall, connect, first_hang
from msl.backends.msccl.targets import PIECES_IN_FLIGHT, MscclTarget
from msl.diagnostics import Diagnostic, warning
from msl.ir.columns import Ints, distinct, filled, ints, totals
from msl.ir.operations import Operations, fold
from msl.ir.schedule import NOBODY, Schedule
from msl.ir.trace import UNSET, Trace
from msl.support.records import Record
from msl.support.units import format_size
from msl.topology.topology import resident_threadblocks

_MAX_LENGTH_REPAIRS = 5
_MAX_DEADLOCK_REPAIRS = 5
_MAX_FENCE_REPAIRS = 2
_MANY_MOVES = 1 << 16
"""With this many, an attempt that is crowded is finished only if one channel does no better."""
_MANY_STUCK_STEPS = 2048
_MOST = 0.75
"""Unfusing many steps, and this share of all fused ones, would only get the rest stuck."""

Prepare = Callable[[Trace, bool], Analysis]
"""Runs level, merge and lower on a trace. The flag asks for eager merging."""
Build = Callable[[Analysis, Strategy], Attempt]
"""Runs place, order and synchronize once."""


class FitResult(Record):
    """A schedule that fits the target, the largest size that it may serve, and any warnings."""

    schedule: Schedule
    max_bytes: int
    warnings: list[Diagnostic]
    transfers: int = 0
    """The transfers of one instance after lay out, which may have cut some."""


def fit(
    trace: Trace, copies: int, prepare: Prepare, build: Build, request: Request, max_bytes: int
) -> FitResult:
    """Returns the schedule of the first strategy that fits. Raises Unfit if none does.

    The file will have `copies` copies of the threadblocks.
    """
    limits.check_counts(trace, request.target, copies)
    failures: list[Unfit] = []
    hang_warning = None
    for analysis, strategy in _strategies(trace, copies, prepare, request.target, failures):
        if strategy.keep_labels and strategy.serial and not hang_warning:
            continue  # serial order cures only a hang
        new_fitter = partial(_Fitter, analysis, build, request=request, max_bytes=max_bytes)
        may_stop = (
            strategy.moves >= _MANY_MOVES
            and strategy.fusion_channels > 1
            and not strategy.keep_labels
        )
        fitter = new_fitter(replace(strategy, stops_when_crowded=may_stop))
        try:
            try:
                result = fitter.run()
            except Crowded:
                result = _uncrowded(new_fitter, strategy) or new_fitter(replace(strategy)).run()
            else:
                if _fusion_may_crowd(result, analysis, strategy):
                    result = _uncrowded(new_fitter, strategy) or result
        except Unfit as failure:
            failures.append(failure)
            continue
        finally:
            hang_warning = hang_warning or fitter.hang_warning
        if hang_warning and strategy.keep_labels:
            result.warnings.append(hang_warning)
        result.warnings += _losses(trace, strategy, failures)
        if copies < trace.instances:
            result.warnings.append(limits.turns_warning(trace, request.target, copies))
        result.transfers = int(np.count_nonzero(trace.moves.remote))
        return result
    # Too many steps are the likely cause of whatever else was exceeded.
    raise min(reversed(failures), key=lambda failure: failure.elements or inf)


def _strategies(
    trace: Trace, copies: int, prepare: Prepare, target: MscclTarget, failures: list[Unfit]
) -> Iterator[tuple[Analysis, Strategy]]:
    """Yields the strategies, from the script's own placement down to the tightest packing.

    The caller appends to `failures` as it goes, which lets hopeless strategies be skipped.
    """
    channels = target.channels // copies
    fuses = trace.fuse and target.runs_fused_steps

    def strategy(
        analysis: Analysis,
        fusion_channels: int,
        keep_channels: bool = True,
        serial: bool = False,
        shares_waits: bool = False,
        one_at_a_time: bool = False,
    ) -> tuple[Analysis, Strategy]:
        return analysis, Strategy(
            moves=len(analysis.moves),
            copies=copies,
            channels=channels,
            blocks=target.max_threadblocks // copies,
            resident_blocks=resident_threadblocks(trace.topology) // copies,
            block_length=limits.block_length(trace, target, copies),
            pieces_in_flight=PIECES_IN_FLIGHT[trace.protocol],
            fusion_channels=fusion_channels if fuses else 0,
            keep_labels=is_labelled(analysis.trace),
            keep_channels=keep_channels,
            serial=serial,
            shares_waits=shares_waits,
            one_at_a_time=one_at_a_time,
        )

    # The script's own threadblocks.
    unset = filled(len(trace.moves), UNSET)
    unlabelled = trace.moves.replace(send_label=unset, recv_label=unset)
    if is_labelled(trace):
        manual = prepare(trace, False)
        yield strategy(manual, fusion_channels=channels)
        yield strategy(manual, fusion_channels=0, serial=True)
        trace = replace(trace, moves=unlabelled)

    # The compiler's threadblocks, on fewer and fewer channels.
    automatic = prepare(trace, False)
    is_hinted = bool((trace.moves.channel != UNSET).any())
    yield strategy(automatic, fusion_channels=channels)
    if failures[-1].elements is None:
        if fuses and channels > 1 and _has_chains(automatic):
            yield strategy(automatic, fusion_channels=1)
        if is_hinted:
            yield strategy(automatic, fusion_channels=1, keep_channels=False)

    # No hints and every possible merge, which gives up pipelining.
    plain = replace(
        trace, moves=unlabelled.replace(channel=unset), chain_reduces=False, spread=False
    )
    if _differs_when_tight(automatic, is_hinted):
        tight = prepare(plain, True)
        if fuses and channels > 1 and _has_chains(tight):
            yield strategy(tight, fusion_channels=channels, keep_channels=False)
        yield strategy(tight, fusion_channels=1, keep_channels=False)
    else:
        tight = automatic.replace(trace=replace(plain, moves=automatic.moves))

    # Fewer and fewer `nop`s.
    yield strategy(tight, fusion_channels=0, keep_channels=False, serial=True, shares_waits=True)
    yield strategy(tight, fusion_channels=0, keep_channels=False, serial=True, one_at_a_time=True)


def _has_chains(analysis: Analysis) -> bool:
    """Whether any transfer could be fused. If none can, `fusion_channels` changes nothing."""
    return bool((analysis.levels.forwards != UNSET).any())


def _differs_when_tight(analysis: Analysis, is_hinted: bool) -> bool:
    """Whether there is any hint, spreading, fusion or merge for the tight strategies to change."""
    moves = analysis.moves
    if is_hinted or analysis.trace.spread or moves.reduces.any() or _has_chains(analysis):
        return True
    return len(unmergeable(moves)) < len(moves)


def _fusion_may_crowd(result: FitResult, analysis: Analysis, strategy: Strategy) -> bool:
    """Whether channels opened for fusion may be why the blocks cannot all be resident."""
    if strategy.keep_labels or strategy.fusion_channels <= 1 or result.schedule.channels == 1:
        return False
    return _has_chains(analysis) and result.schedule.peak_threadblocks() > strategy.resident_blocks


def _uncrowded(new_fitter: Callable[[Strategy], "_Fitter"], strategy: Strategy) -> FitResult | None:
    """The schedule that opens no channel for fusion, if all its threadblocks can be resident."""
    with suppress(Unfit):
        result = new_fitter(replace(strategy, fusion_channels=1)).run()
        if result.schedule.peak_threadblocks() <= strategy.resident_blocks:
            return result
    return None


def _losses(trace: Trace, strategy: Strategy, failures: list[Unfit]) -> Iterator[Diagnostic]:
    """Warnings for what the program asked for and `strategy` gave up."""
    lost = []
    if is_labelled(trace) and not strategy.keep_labels:
        lost.append("threadblocks")
    if not strategy.keep_channels and (trace.moves.channel != UNSET).any():
        lost.append("channels")
    if lost:
        message = f"the program's own {' and '.join(lost)} do not fit, so msl chose others"
        yield warning("hints-ignored", message, trace.site, failures[0].cause)
    if strategy.one_at_a_time:
        message = "to fit, each rank runs its steps one at a time, which is slow"
        yield warning("serialized", message, trace.site, failures[-1].cause)


class _Fitter:
    """The state of the repairs under one strategy.

    Each `_repair_` method returns whether it changed the strategy or the moves, in which case the
    schedule must be built again.
    """

    def __init__(
        self, analysis: Analysis, build: Build, strategy: Strategy, request: Request, max_bytes: int
    ) -> None:
        self._analysis = analysis
        self._build = build
        self._strategy = strategy
        self._request = request
        self._target = request.target
        self._max_bytes = max_bytes
        self._length_repairs = self._deadlock_repairs = self._fence_repairs = 0
        self._has_halved = False
        self.hang_warning: Diagnostic | None = None
        """Set once the script's own placement has been changed because it would hang."""

    def run(self) -> FitResult:
        """Builds and repairs until an attempt needs no repair. Raises Unfit if none can fit."""
        copies, fuses = self._strategy.copies, self._strategy.fusion_channels > 0
        limits.check_moves(self._analysis.trace, self._target, copies, fuses)
        while True:
            trace = self._analysis.trace
            limits.check_scratch(trace, self._target)
            attempt = self._build(self._analysis, self._strategy)
            if (
                self._repair_unfenced_sends(attempt)
                or self._repair_long_blocks(attempt)
                or self._repair_high_ids(attempt)
            ):
                continue
            schedule = attempt.schedule
            rank, ranks = schedule.blocks.rank, schedule.ranks
            needs = totals(rank, ranks), totals(rank, ranks, schedule.blocks.length)
            limits.check_elements(trace, self._target, copies, *needs)
            result = FitResult(schedule, self._max_bytes, attempt.placement.warnings)
            if not (self._may_deadlock(schedule) and self._repair_deadlock(attempt, result)):
                return result

    def _may_deadlock(self, schedule: Schedule) -> bool:
        """Whether the search for a deadlock is needed, which it is not for one-way threadblocks."""
        if self._strategy.serial:
            return False
        two_way = (schedule.blocks.send_peer != NOBODY) & (schedule.blocks.recv_peer != NOBODY)
        sends, _ = sends_needing_barriers(self._analysis, self._target)
        return bool(two_way.any() or len(sends))

    def _repair_unfenced_sends(self, attempt: Attempt) -> bool:
        """Makes each send whose source is overwritten too early send a copy instead."""
        sends = attempt.waits.unfenced_sends
        if not len(sends):
            return False
        self._fence_repairs += 1
        if self._fence_repairs > _MAX_FENCE_REPAIRS:
            sends, _ = sends_needing_barriers(self._analysis, self._target)
            sends = sends[distinct(sends)]
        moves = send_from_copies(self._analysis.moves, attempt.schedule.ranks, sends)
        self._analysis = self._analysis.with_moves(moves)
        self._strategy = replace(self._strategy, moves=len(moves))
        return True

    def _repair_long_blocks(self, attempt: Attempt) -> bool:
        """If a threadblock has too many steps, records how many `nop`s each step needed."""
        blocks, strategy = attempt.schedule.blocks, self._strategy
        max_steps = limits.block_length(self._analysis.trace, self._target, strategy.copies)
        too_long = blocks.length > max_steps
        if not too_long.any():
            return False
        self._length_repairs += 1
        longest = int(blocks.length.argmax())
        is_labelled_block = (attempt.placement.label[too_long] != UNSET).any()
        if self._length_repairs > (1 if is_labelled_block else _MAX_LENGTH_REPAIRS):
            rank, length = int(blocks.rank[longest]), int(blocks.length[longest])
            length *= ceil(self._analysis.trace.instances / strategy.copies)
            raise limits.block_too_long(self._analysis.trace, self._target, rank, length)
        ends, costs = attempt.steps.end, step_costs(attempt.steps, attempt.waits)
        strategy.cost[ends] = np.maximum(strategy.cost[ends], costs)
        if self._length_repairs > 1:
            strategy.block_length -= max_steps // 16
        return True

    def _repair_high_ids(self, attempt: Attempt) -> bool:
        """Lowers the budget of threadblocks if `depid` cannot name all those that are awaited."""
        schedule, trace = attempt.schedule, self._analysis.trace
        budget = self._target.awaitable_threadblocks // self._strategy.copies
        if schedule.blocks.id.max(initial=0) < budget:
            return False
        awaited = totals(schedule.blocks.rank[awaited_blocks(schedule)], schedule.ranks)
        if awaited.max() > budget and self._strategy.blocks > budget:
            self._strategy.blocks = budget
            return True
        limits.check_awaited(trace, self._target, self._strategy.copies, awaited)
        return False

    def _repair_deadlock(self, attempt: Attempt, result: FitResult) -> bool:
        """Changes the strategy if the schedule can hang, or else lowers the result's size bound."""
        schedule, strategy = attempt.schedule, self._strategy
        operations, connections = fold(schedule), connect(schedule)
        cycles = Run(schedule, operations, connections).every_cycle()
        stalls = [stall for cycle in cycles for stall in cycle]
        if not stalls:
            return False
        blocks, label = schedule.blocks, attempt.placement.label
        stuck = np.zeros(len(blocks), dtype=bool)
        stuck[ints([stall.block for stall in stalls])] = True
        stuck &= (blocks.send_peer != NOBODY) & (blocks.recv_peer != NOBODY)
        self._deadlock_repairs += 1
        exhausted = self._deadlock_repairs > _MAX_DEADLOCK_REPAIRS
        forwarded = attempt.steps.forwarded[(stuck & (label == UNSET))[attempt.steps.block]]
        forwarded = forwarded[forwarded != UNSET]
        if len(forwarded) and not exhausted:
            self._spread_or_unfuse(forwarded, int(attempt.placement.fused.sum()), schedule.channels)
            return True
        labelled = np.flatnonzero(stuck & (label != UNSET))
        if len(labelled):
            sizes = schedule.min_bytes, self._max_bytes
            found = first_hang(schedule, operations, connections, self._target, sizes, set())
            if not found:
                return False
            safe_bytes, run = found
            if self._request.max_bytes is None and safe_bytes and not self.hang_warning:
                result.max_bytes = safe_bytes
                result.warnings.append(
                    self._warn_of_hang(
                        schedule, operations, run.cycles()[0], safe_bytes, is_kept=True
                    )
                )
                return False
            hang = self._warn_of_hang(
                schedule, operations, run.cycles()[0], safe_bytes, is_kept=False
            )
            self.hang_warning = self.hang_warning or hang
            strategy.split_blocks |= frozenset(
                zip(blocks.rank[labelled].tolist(), label[labelled].tolist(), strict=True)
            )
        elif strategy.resident_blocks < strategy.blocks and (
            self._analysis.trace.spread or schedule.peak_threadblocks() >= strategy.resident_blocks
        ):
            # Pairing threadblocks so that all are resident is not worth a serial schedule.
            strategy.resident_blocks = strategy.blocks
            return True
        if exhausted or not len(labelled):
            strategy.serial = True
            strategy.fusion_channels = 0
        return True

    def _spread_or_unfuse(self, forwarded: Ints, fused: int, channels_used: int) -> None:
        """Spreads chains over channels, halving those too wide for a FIFO, or unfuses them."""
        strategy, moves = self._strategy, self._analysis.moves
        widest = strategy.pieces_in_flight - 1  # a ring of fused steps needs one free slot
        narrow = moves.count[forwarded] <= widest
        halvable = forwarded[~narrow & (moves.count[forwarded] <= 2 * widest)]
        if len(halvable) and not self._has_halved and 2 * channels_used <= strategy.fusion_channels:
            self._has_halved = True
            head = chain_heads(self._analysis.levels.forwards)
            halved = totals(head[halvable], len(moves))[head] > 0
            moves = cut_moves(moves, np.where(halved, -(-moves.count // 2), moves.count))
            self._analysis = self._analysis.with_moves(moves)
            self._strategy = replace(strategy, moves=len(moves))
            self._strategy.crowded = np.repeat(halved, np.where(halved, 2, 1))
            return
        spread = narrow & ~strategy.crowded[forwarded] & (strategy.fusion_channels > 1)
        strategy.crowded[forwarded[spread]] = True
        strategy.unfused[forwarded[~spread]] = True
        if np.count_nonzero(~spread) >= max(_MANY_STUCK_STEPS, _MOST * fused):
            strategy.unfused[:] = True

    def _warn_of_hang(
        self,
        schedule: Schedule,
        operations: Operations,
        cycle: list[Stall],
        safe_bytes: int,
        is_kept: bool,
    ) -> Diagnostic:
        """Returns the warning for a script's placement that hangs above `safe_bytes`."""
        stall = next((stall for stall in cycle if stall.need == NEEDS_ROOM), cycle[0])
        rank, peer = schedule.blocks.rank[[stall.block, stall.blocker]]
        when = (
            f"above {format_size(safe_bytes)}" if safe_bytes else "at the smallest size asked for"
        )
        cause = f"rank {rank} sends more to rank {peer} here than the FIFO holds before it is read"
        site = schedule.site_of(int(operations.first_step[stall.operation]))
        if is_kept:
            message = f"this placement would hang {when}, so the file admits no larger size"
            remedy = "pass a larger --max-bytes to have the placement repaired instead"
            return warning("size-limited", message, site, cause, remedy)
        message = f"this placement would hang {when}, so it was changed"
        return warning("placement-repaired", message, site, cause)
