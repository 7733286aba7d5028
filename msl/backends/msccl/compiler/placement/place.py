"""Decides the threadblock of each end of each move."""

from dataclasses import dataclass

import numpy as np

from msl.backends.msccl.compiler.dependencies import Analysis, chain_heads
from msl.backends.msccl.compiler.limits import Plan, out_of_channels
from msl.backends.msccl.compiler.placement.chains import ChainPlacer
from msl.backends.msccl.compiler.placement.connections import Block, Joiner, Lane, Pair, Wiring
from msl.backends.msccl.compiler.placement.manual import Label, ManualPlacement, place_labelled
from msl.diagnostics import Diagnostic, plural, warning
from msl.ir.columns import Flags, Ints, changes, filled, grouped, ints, offsets, sort_order, totals
from msl.ir.schedule import NOBODY, Blocks
from msl.ir.trace import UNSET, Trace


def place_singles(
    trace: Trace,
    level: Ints,
    channel: Ints,
    recv_cost: Ints,
    plan: Plan,
    wiring: Wiring,
    lane_of: Ints,
) -> None:
    """Gives a lane to each transfer without one. Those of one pair share a lane if they fit."""
    moves = trace.moves
    rows = np.flatnonzero(moves.remote & (lane_of == UNSET))
    if not len(rows):
        return
    src, dst, hint = moves.src_rank[rows], moves.dst_rank[rows], channel[rows]
    # Taking the pairs by distance fills every rank's channels evenly.
    distance = (dst - src) % trace.collective.ranks
    order = sort_order(hint == UNSET, distance, src, hint, level[rows])
    rows, src, dst, hint = rows[order], src[order], dst[order], hint[order]
    firsts = np.flatnonzero(changes(src, dst, hint))
    sizes = np.diff(firsts, append=len(rows))
    send_costs, recv_costs = plan.cost[2 * rows], recv_cost[rows]
    groups = zip(
        zip(src[firsts].tolist(), dst[firsts].tolist(), strict=True),
        hint[firsts].tolist(),
        np.add.reduceat(send_costs, firsts).tolist(),
        np.add.reduceat(recv_costs, firsts).tolist(),
        strict=True,
    )
    most, lanes, long_groups = plan.block_length, [], []
    for number, (pair, wanted, sends, receives) in enumerate(groups):
        fits_one = sends <= most >= receives
        lane = _lane_for(pair, wanted, sends, receives, plan, wiring) if fits_one else None
        if lane:
            lane.sender.load += sends
            lane.receiver.load += receives
        else:
            long_groups.append((number, pair, wanted, max(sends, receives)))
        lanes.append(lane.number if lane else UNSET)
    lane_of[rows] = np.repeat(ints(lanes), sizes)

    for number, pair, wanted, total in long_groups:
        share = -(-total // -(-total // most))
        lane, taken = None, 0
        for row in range(firsts[number], firsts[number] + sizes[number]):
            sends, receives = int(send_costs[row]), int(recv_costs[row])
            if lane is None or taken >= share or not _has_room(lane, sends, receives, most):
                full: Lane | None = lane if taken >= share else None
                lane, taken = _lane_for(pair, wanted, sends, receives, plan, wiring, full), 0
            lane = lane or min(_shareable(pair, wiring), key=_load, default=None)
            if lane is None:
                raise out_of_channels(trace, plan, int(rows[row]))
            lane.sender.load += sends
            lane.receiver.load += receives
            lane_of[rows[row]] = lane.number
            taken += max(sends, receives)


def _lane_for(
    pair: Pair,
    hint: int,
    sends: int,
    receives: int,
    plan: Plan,
    wiring: Wiring,
    full: Lane | None = None,
) -> Lane | None:
    """The hinted lane, or else the least loaded one with room, or else a new one."""
    if hint != UNSET and wiring.is_free(pair, hint):
        return wiring.open(pair, hint)
    if pair in wiring.between:
        roomy = [
            lane
            for lane in _shareable(pair, wiring)
            if _has_room(lane, sends, receives, plan.block_length)
            and (full is None or _load(lane) < _load(full) // 2)
        ]
        if roomy:
            return min(roomy, key=lambda lane: (lane.sender.channel != hint, _load(lane)))
    for channel in range(plan.channels):
        if wiring.is_free(pair, channel):
            return wiring.open(pair, channel)
    return None


def _shareable(pair: Pair, wiring: Wiring) -> list[Lane]:
    return [lane for lane in wiring.between[pair] if not lane.pinned]


def _has_room(lane: Lane, sends: int, receives: int, most: int) -> bool:
    return lane.sender.load + sends <= most and lane.receiver.load + receives <= most


def _load(lane: Lane) -> int:
    return max(lane.sender.load, lane.receiver.load)


_FEW_BLOCKS = 8


class LocalPlacer:
    """Puts a local step next to a step that it depends on or that depends on it, which saves a
    wait; but steps of one level go to different threadblocks, so that they run in parallel."""

    def __init__(self, plan: Plan, wiring: Wiring, block_of_end: Ints, blocks: list[Block]) -> None:
        self._plan, self._wiring = plan, wiring
        self._block_of_end, self._blocks = block_of_end, blocks
        self._on_rank: dict[int, list[Block]] = {}
        for block in blocks:
            self._on_rank.setdefault(block.rank, []).append(block)
        self._busy_level: dict[int, int] = {}
        self._turn: dict[int, int] = {}

    def place_labelled(self, analysis: Analysis, labelled: dict[Label, Block]) -> None:
        moves = analysis.moves
        rows = np.flatnonzero(~moves.remote & (moves.send_label != UNSET))
        group, first = grouped(moves.dst_rank[rows], moves.send_label[rows])
        costs = totals(group, len(first), self._plan.cost[2 * rows + 1]).tolist()
        numbers = []
        for move, cost in zip(rows[first].tolist(), costs, strict=True):
            rank, label = int(moves.dst_rank[move]), int(moves.send_label[move])
            block = labelled.get((rank, label)) or self._open(rank)
            block.label = label
            block.load += cost
            numbers.append(block.number)
        self._block_of_end[2 * rows + 1] = ints(numbers)[group]

    def place_rest(self, analysis: Analysis) -> None:
        """Places each run of reduces, and each other local step, as a whole."""
        moves, level, block_of_end = analysis.moves, analysis.levels.level, self._block_of_end
        rows = np.flatnonzero(~moves.remote & (block_of_end[1::2] == UNSET))
        if not len(rows):
            return
        head = chain_heads(analysis.levels.continues)
        runs = rows[head[rows] == rows]
        runs = runs[sort_order(level[runs])]
        run_of = filled(len(moves), UNSET)
        run_of[runs] = np.arange(len(runs))
        run_of = run_of[head]
        costs = totals(run_of[rows], len(runs), self._plan.cost[2 * rows + 1]).tolist()
        bounds, neighbour_blocks, neighbour_runs = self._neighbours(analysis, run_of, len(runs))

        chosen: list[int] = []
        ranks, levels = moves.dst_rank[runs].tolist(), level[runs].tolist()
        for run, (rank, run_level, cost) in enumerate(zip(ranks, levels, costs, strict=True)):
            room = self._plan.block_length - cost
            for edge in range(bounds[run], bounds[run + 1]):
                other = neighbour_runs[edge]
                block = self._blocks[neighbour_blocks[edge] if other == UNSET else chosen[other]]
                if block.load <= room and self._busy_level.get(block.number) != run_level:
                    break
            else:
                block = self._any_block(rank, room)
            if analysis.trace.spread and not run_level and block.load and self._has_spare(rank):
                block = self._open(rank)  # it needs no data, so it can run ahead of the others
            block.load += cost
            self._busy_level[block.number] = run_level
            chosen.append(block.number)
        block_of_end[2 * rows + 1] = ints(chosen)[run_of[rows]]

    def _neighbours(
        self, analysis: Analysis, run_of: Ints, runs: int
    ) -> tuple[list[int], list[int], list[int]]:
        """For each run, the blocks or earlier runs that it has edges with: the writer of its source
        first, then other producers from the latest, then consumers from the earliest."""
        dependencies, level = analysis.dependencies, analysis.levels.level
        own = np.concatenate([dependencies.later, dependencies.earlier]) >> 1
        other = np.concatenate([dependencies.earlier, dependencies.later])
        is_consumer = np.arange(len(own)) >= len(dependencies.later)
        run, other_run = run_of[own], run_of[other >> 1]
        kept = np.flatnonzero((run != UNSET) & (other_run < run))
        own, other, is_consumer, run = own[kept], other[kept], is_consumer[kept], run[kept]
        is_source = other == 2 * dependencies.src_writer[own] + 1
        distance = np.abs(level[other >> 1] - level[own])
        order = sort_order(run, is_consumer, ~is_source, distance)
        bounds = np.searchsorted(run[order], np.arange(runs + 1))
        other = other[order]
        return bounds.tolist(), self._block_of_end[other].tolist(), run_of[other >> 1].tolist()

    def _has_spare(self, rank: int) -> bool:
        plan = self._plan
        return len(self._on_rank.get(rank, ())) < min(
            _FEW_BLOCKS, plan.blocks, plan.resident_blocks
        )

    def _any_block(self, rank: int, room: int) -> Block:
        """The rank's blocks take turns. Those that only receive, and so start idle, go first."""
        blocks = self._on_rank.setdefault(rank, [])
        if rank not in self._turn:
            blocks.sort(key=lambda block: block.outgoing is not None)
        turn = self._turn.setdefault(rank, 0)
        for tried in range(turn, turn + len(blocks)):
            if blocks[tried % len(blocks)].load <= room:
                self._turn[rank] = tried + 1
                return blocks[tried % len(blocks)]
        if len(blocks) < self._plan.blocks or not blocks:
            return self._open(rank)
        return min(blocks, key=lambda block: block.load)

    def _open(self, rank: int) -> Block:
        block = self._wiring.open_local(rank)
        block.number = len(self._blocks)
        self._blocks.append(block)
        self._on_rank.setdefault(rank, []).append(block)
        return block


@dataclass(eq=False, repr=False)
class Placement:
    blocks: Blocks
    """The threadblocks of one instance; their lengths are not known yet."""
    label: Ints
    """The label of each threadblock that the script placed, or UNSET."""
    block_of_end: Ints
    fused: Flags
    """Whether each move is sent by the step that receives the move it forwards."""
    warnings: list[Diagnostic]


def place(analysis: Analysis, plan: Plan) -> Placement:
    trace, moves, levels = analysis.trace, analysis.moves, analysis.levels
    wiring = Wiring(trace.collective.ranks, plan.channels)
    lane_of = filled(len(moves), UNSET)
    channel, warnings = _usable_hints(trace, plan)
    manual = ManualPlacement()
    if plan.keep_labels:
        manual = place_labelled(trace, plan, channel, wiring, lane_of)

    may_fuse = (levels.forwards != UNSET) & ~plan.unfused & (plan.fusion_channels > 0)
    chained = may_fuse & (lane_of == UNSET) & (lane_of[levels.forwards] == UNSET)
    if chained.any():
        placer = ChainPlacer(analysis, channel, plan, wiring)
        placer.place(np.where(chained, levels.forwards, UNSET))
        lane_of[ints(list(placer.lane_of))] = ints(list(placer.lane_of.values()))
    reserved = _reserved_steps(analysis, plan) * (lane_of == UNSET)
    place_singles(trace, levels.level, channel, plan.cost[1::2] + reserved, plan, wiring, lane_of)
    transfers = np.flatnonzero(moves.remote)
    to_release = totals(lane_of[transfers], len(wiring.lanes), reserved[transfers])
    for number in np.flatnonzero(to_release).tolist():
        wiring.lanes[number].receiver.load -= int(to_release[number])

    lanes = lane_of[transfers]
    blocks = _numbered_blocks(wiring, plan, lanes, levels.level[transfers], moves.count[transfers])
    block_of_end = filled(2 * len(moves), UNSET)
    block_of_end[2 * transfers] = ints([lane.sender.number for lane in wiring.lanes])[lanes]
    block_of_end[2 * transfers + 1] = ints([lane.receiver.number for lane in wiring.lanes])[lanes]
    if len(transfers) < len(moves):
        local = LocalPlacer(plan, wiring, block_of_end, blocks)
        if plan.keep_labels:
            local.place_labelled(analysis, manual.blocks)
        local.place_rest(analysis)

    fused = may_fuse & (block_of_end[0::2] == block_of_end[2 * levels.forwards + 1])
    table, label, position = _sorted_table(blocks, trace.collective.ranks)
    block_of_end = np.append(position, UNSET)[block_of_end]
    return Placement(table, label, block_of_end, fused, warnings + manual.warnings)


def _usable_hints(trace: Trace, plan: Plan) -> tuple[Ints, list[Diagnostic]]:
    """The `ch` hints, folded into the channels that one instance may use."""
    channel = np.where(trace.moves.remote & plan.keep_channels, trace.moves.channel, UNSET)
    if channel.max(initial=UNSET) < plan.channels:
        return channel, []
    highest, hinted = int(channel.argmax()), np.flatnonzero(channel != UNSET)
    message = (
        f"channel {channel[highest]} does not fit: with {plural(trace.instances, 'instance')}, "
        f"each has {plural(plan.channels, 'channel')}; the channels were renumbered"
    )
    channel[hinted] = grouped(channel[hinted])[0] % plan.channels
    return channel, [warning("channels-renumbered", message, trace.site_of(highest))]


def _reserved_steps(analysis: Analysis, plan: Plan) -> Ints:
    """Room to keep behind a receive for the local reduce that consumes it."""
    moves, writer = analysis.moves, analysis.dependencies.src_writer
    reserved = filled(len(moves), 0)
    if not plan.one_at_a_time:
        reserved[writer[moves.reduces & ~moves.remote & (writer != UNSET)]] = 1
    return reserved


def _numbered_blocks(
    wiring: Wiring, plan: Plan, lane: Ints, level: Ints, count: Ints
) -> list[Block]:
    by_rank, budget = wiring.blocks_by_rank(), min(plan.blocks, plan.resident_blocks)
    if crowded := [blocks for blocks in by_rank if len(blocks) > budget]:
        joiner = Joiner(plan, lane, level, count)
        for blocks in crowded:
            joiner.join(blocks)
        by_rank = wiring.blocks_by_rank()
    blocks = [block for blocks in by_rank for block in blocks]
    for number, block in enumerate(blocks):
        block.number = number
    return blocks


def _sorted_table(blocks: list[Block], ranks: int) -> tuple[Blocks, Ints, Ints]:
    """The blocks by rank, peers and channel; their labels; and each block's row."""
    rank = ints([block.rank for block in blocks])
    send = ints([b.outgoing.receiver.rank if b.outgoing else NOBODY for b in blocks])
    recv = ints([b.incoming.sender.rank if b.incoming else NOBODY for b in blocks])
    channel = ints([block.channel for block in blocks])
    label = ints([UNSET if block.label is None else block.label for block in blocks])
    order = sort_order(rank, send, recv, channel)
    position = np.empty_like(order)
    position[order] = np.arange(len(order))
    ids = position - offsets(totals(rank, ranks))[rank]
    table = Blocks(rank, ids, send, recv, channel, length=filled(len(blocks), 0))
    return table.take(order), label[order], position
