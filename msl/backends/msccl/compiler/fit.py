"""Builds a schedule under one strategy, and repairs it until it fits or cannot."""

from dataclasses import dataclass, field, replace

import numpy as np

from msl.backends.msccl.compiler import limits
from msl.backends.msccl.compiler.assembly import assemble, awaited_blocks, step_costs
from msl.backends.msccl.compiler.dependencies import Analysis, chain_heads
from msl.backends.msccl.compiler.header import Request
from msl.backends.msccl.compiler.layout import cut_moves
from msl.backends.msccl.compiler.limits import Plan
from msl.backends.msccl.compiler.ordering import Ordered, order_steps
from msl.backends.msccl.compiler.placement.place import Placement, place
from msl.backends.msccl.compiler.rewrites import send_from_copies
from msl.backends.msccl.compiler.sync import (
    barrier_steps,
    exposed_sends,
    one_after_another,
    synchronize,
)
from msl.backends.msccl.execution import NEEDS_ROOM, Run, Stall, connect, first_hang
from msl.backends.msccl.targets import MscclTarget
from msl.diagnostics import Diagnostic, warning
from msl.ir.columns import Ints, distinct, filled, ints, totals
from msl.ir.operations import Operations, fold
from msl.ir.schedule import NOBODY, Schedule
from msl.ir.trace import UNSET
from msl.support.units import format_size


@dataclass(eq=False, repr=False)
class Attempt:
    schedule: Schedule
    placement: Placement
    steps: Ordered
    step_costs: Ints
    unfenced_sends: Ints
    """Moves whose source is overwritten too early on this target, and so must be copied first."""
    may_deadlock: bool


def build(
    analysis: Analysis,
    exposed: tuple[Ints, Ints],
    header: Schedule,
    plan: Plan,
    target: MscclTarget,
) -> Attempt:
    """`exposed` pairs sends that need a barrier with the moves that overwrite their source."""
    trace, moves = analysis.trace, analysis.moves
    placement = place(analysis, plan)
    blocks = placement.blocks
    blocks_per_rank = totals(blocks.rank, header.ranks)
    limits.check_threadblocks(trace, target, blocks_per_rank)
    steps = order_steps(analysis, placement, plan.serial)
    rank = blocks.rank[steps.block]
    limits.check_elements(trace, target, blocks_per_rank + totals(rank, header.ranks))

    step_of = steps.step_of_ends(len(moves))
    if plan.one_at_a_time:
        earlier, later = one_after_another(steps, rank)
    else:
        earlier, later = (
            step_of[analysis.dependencies.earlier],
            step_of[analysis.dependencies.later],
        )
    unfenced = exposed[0]
    if len(unfenced):
        overwrite = step_of[2 * exposed[1] + 1]
        barrier = barrier_steps(steps, step_of[2 * exposed[0]], overwrite)
        earlier = np.concatenate([earlier, barrier[barrier >= 0]])
        later = np.concatenate([later, overwrite[barrier >= 0]])
        unfenced = unfenced[barrier < 0]
    waits = synchronize(steps, rank, earlier, later, hoist=trace.chain_reduces)

    two_way = (blocks.send_peer != NOBODY) & (blocks.recv_peer != NOBODY)
    return Attempt(
        schedule=assemble(header, moves, blocks, steps, waits),
        placement=placement,
        steps=steps,
        step_costs=step_costs(steps, waits),
        unfenced_sends=unfenced[distinct(unfenced)],
        may_deadlock=not plan.serial and bool(two_way.any() or len(exposed[0])),
    )


_MAX_LENGTH_REPAIRS = 5
_MAX_DEADLOCK_REPAIRS = 5
_MAX_FENCE_REPAIRS = 2


@dataclass
class Fitted:
    """The schedule of one instance, and the largest size that it may be used for."""

    schedule: Schedule
    max_bytes: int
    warnings: list[Diagnostic] = field(default_factory=list)


class Fitter:
    def __init__(
        self, analysis: Analysis, header: Schedule, plan: Plan, request: Request, max_bytes: int
    ) -> None:
        self._header, self._plan, self._request = header, plan, request
        self._target, self._max_bytes = request.target, max_bytes
        self._length_repairs = self._deadlock_repairs = self._fence_repairs = 0
        self._has_halved = False
        self.hang_warning: Diagnostic | None = None
        """Set once the script's own placement has been changed because it would hang."""
        self._adopt(analysis)

    def fit(self) -> Fitted:
        """Raises Unfit if a limit cannot be met."""
        while True:
            limits.check_scratch(self._analysis.trace, self._target)
            attempt = build(self._analysis, self._exposed, self._header, self._plan, self._target)
            if self._fence(attempt) or self._shorten(attempt) or self._renumber(attempt):
                continue
            blocks = attempt.schedule.blocks
            elements = totals(blocks.rank, self._header.ranks, blocks.length + 1)
            limits.check_elements(self._analysis.trace, self._target, elements)
            fitted = Fitted(attempt.schedule, self._max_bytes, attempt.placement.warnings)
            if not (attempt.may_deadlock and self._unblock(attempt, fitted)):
                return fitted

    def _adopt(self, analysis: Analysis) -> None:
        self._analysis, self._exposed = analysis, (filled(0, 0), filled(0, 0))
        if analysis.trace.protocol == self._target.unfenced_protocol:
            self._exposed = exposed_sends(analysis)

    def _fence(self, attempt: Attempt) -> bool:
        sends = attempt.unfenced_sends
        if not len(sends):
            return False
        self._fence_repairs += 1
        if self._fence_repairs > _MAX_FENCE_REPAIRS:
            sends = self._exposed[0][distinct(self._exposed[0])]
        moves = send_from_copies(self._analysis.moves, self._header.ranks, sends)
        self._adopt(self._analysis.with_moves(moves))
        self._plan = replace(self._plan, moves=len(moves))
        return True

    def _shorten(self, attempt: Attempt) -> bool:
        """Places again, now knowing how many `nop`s the steps need."""
        blocks, plan, most = attempt.schedule.blocks, self._plan, self._target.max_steps
        too_long = blocks.length > most
        if not too_long.any():
            return False
        self._length_repairs += 1
        longest = int(blocks.length.argmax())
        is_scripts = (attempt.placement.label[too_long] != UNSET).any()
        if self._length_repairs > (1 if is_scripts else _MAX_LENGTH_REPAIRS):
            rank, length = int(blocks.rank[longest]), int(blocks.length[longest])
            raise limits.block_too_long(self._analysis.trace, self._target, rank, length)
        plan.cost[attempt.steps.end] = np.maximum(plan.cost[attempt.steps.end], attempt.step_costs)
        if self._length_repairs > 1:
            plan.block_length -= most // 16
        return True

    def _renumber(self, attempt: Attempt) -> bool:
        """Joins more threadblocks if the awaited ones cannot all get ids that `depid` can hold."""
        schedule, trace = attempt.schedule, self._analysis.trace
        budget = self._target.awaitable_threadblocks // trace.instances
        if schedule.blocks.id.max(initial=0) < budget:
            return False
        awaited = totals(schedule.blocks.rank[awaited_blocks(schedule)], schedule.ranks)
        if awaited.max() > budget and self._plan.blocks > budget:
            self._plan.blocks = budget
            return True
        limits.check_awaited(trace, self._target, awaited)
        return False

    def _unblock(self, attempt: Attempt, fitted: Fitted) -> bool:
        """Changes the plan if the schedule can hang, unless bounding its size is the answer."""
        schedule, plan = attempt.schedule, self._plan
        operations, connections = fold(schedule), connect(schedule)
        stalls = [s for c in Run(schedule, operations, connections).every_cycle() for s in c]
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
            self._loosen(forwarded, schedule.channels)
            return True
        scripts = np.flatnonzero(stuck & (label != UNSET))
        if len(scripts):
            sizes = schedule.min_bytes, self._max_bytes
            found = first_hang(schedule, operations, connections, self._target, sizes, set())
            if not found:
                return False
            safe, run = found
            if self._request.max_bytes is None and safe and not self.hang_warning:
                fitted.max_bytes = safe
                fitted.warnings.append(
                    self._hang(schedule, operations, run.cycles()[0], safe, True)
                )
                return False
            hang = self._hang(schedule, operations, run.cycles()[0], safe, False)
            self.hang_warning = self.hang_warning or hang
            plan.parted |= frozenset(
                zip(blocks.rank[scripts].tolist(), label[scripts].tolist(), strict=True)
            )
        elif plan.resident_blocks < plan.blocks:
            plan.resident_blocks = plan.blocks  # joining for residency is not worth taking turns
            return True
        if exhausted or not len(scripts):
            plan.serial, plan.fusion_channels = True, 0
        return True

    def _loosen(self, forwarded: Ints, channels_used: int) -> None:
        """Spreads chains over channels, halved if too wide for a FIFO; or else unfuses them."""
        plan, moves = self._plan, self._analysis.moves
        widest = plan.pieces_in_flight - 1  # a ring of fused steps needs one free slot
        narrow = moves.count[forwarded] <= widest
        halvable = forwarded[~narrow & (moves.count[forwarded] <= 2 * widest)]
        if len(halvable) and not self._has_halved and 2 * channels_used <= plan.fusion_channels:
            self._has_halved = True
            head = chain_heads(self._analysis.levels.forwards)
            halved = totals(head[halvable], len(moves))[head] > 0
            moves = cut_moves(moves, np.where(halved, -(-moves.count // 2), moves.count))
            self._adopt(self._analysis.with_moves(moves))
            self._plan = replace(plan, moves=len(moves))
            self._plan.crowded = np.repeat(halved, halved + 1)
            return
        spread = narrow & ~plan.crowded[forwarded] & (plan.fusion_channels > 1)
        plan.crowded[forwarded[spread]] = True
        plan.unfused[forwarded[~spread]] = True

    def _hang(
        self, schedule: Schedule, operations: Operations, cycle: list[Stall], safe: int, kept: bool
    ) -> Diagnostic:
        stall = next((stall for stall in cycle if stall.need == NEEDS_ROOM), cycle[0])
        rank, peer = schedule.blocks.rank[[stall.block, stall.blocker]]
        when = f"above {format_size(safe)}" if safe else "at the smallest size asked for"
        cause = f"rank {rank} sends more to rank {peer} here than the FIFO holds before it is read"
        site = schedule.site_of(int(operations.first_step[stall.operation]))
        if kept:
            message = f"this placement would hang {when}, so the file admits no larger size"
            remedy = "pass a larger --max-bytes to have the placement repaired instead"
            return warning("size-limited", message, site, cause, remedy)
        message = f"this placement would hang {when}, so it was changed"
        return warning("placement-repaired", message, site, cause)
