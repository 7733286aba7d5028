"""Decides the threadblock of each end of each move, and with that what is fused."""

from dataclasses import dataclass

import numpy as np

from msl.compiler.analysis import Analysis
from msl.compiler.chains import ChainPlacer
from msl.compiler.joining import Joiner
from msl.compiler.local_steps import LocalPlacer
from msl.compiler.manual import ManualPlacement, place_labelled
from msl.compiler.plan import Plan
from msl.compiler.singles import place_singles
from msl.compiler.wiring import Block, Wiring
from msl.diagnostics import Diagnostic, plural, warning
from msl.ir.columns import Flags, Ints, filled, grouped, ints, offsets, sort_order, totals
from msl.ir.schedule import NOBODY, Blocks
from msl.ir.trace import UNSET, Trace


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
