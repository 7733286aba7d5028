"""Decides the threadblock of each end of each move, by calling the other placers in turn."""

import numpy as np

from msl.backends.msccl.compiler import limits
from msl.backends.msccl.compiler.levels import Analysis
from msl.backends.msccl.compiler.placement.chains import ChainPlacer
from msl.backends.msccl.compiler.placement.connections import (
    ConnectionGraph,
    DraftThreadblock,
    Joiner,
)
from msl.backends.msccl.compiler.placement.local import LocalPlacer
from msl.backends.msccl.compiler.placement.manual import ManualPlacement, place_labelled
from msl.backends.msccl.compiler.placement.singles import place_singles
from msl.backends.msccl.compiler.strategy import Strategy
from msl.backends.msccl.targets import MscclTarget
from msl.diagnostics import Diagnostic, plural, warning
from msl.ir.columns import Flags, Ints, filled, grouped, ints, offsets, sort_order, totals
from msl.ir.schedule import NOBODY, Blocks
from msl.ir.trace import UNSET, Trace
from msl.support.records import Record


class Placement(Record):
    """The threadblocks of one instance, and the one that performs each end of each move."""

    blocks: Blocks
    """The threadblocks of one instance; their lengths are not known yet."""
    label: Ints
    """The label of each threadblock that the script placed, or UNSET."""
    block_of_end: Ints
    fused: Flags
    """Whether each move is sent by the step that receives the move it forwards."""
    warnings: list[Diagnostic]


def place(analysis: Analysis, strategy: Strategy, target: MscclTarget) -> Placement:
    """Places labelled transfers, then fused chains, then the other transfers, then local steps.

    Raises Unfit if a rank runs out of channels or threadblocks.
    """
    trace, moves, levels = analysis.trace, analysis.moves, analysis.levels
    graph = ConnectionGraph(trace.collective.ranks, strategy.channels)
    connection_of = filled(len(moves), UNSET)
    channel, warnings = _usable_hints(trace, strategy)
    manual = ManualPlacement(blocks={}, warnings=[])
    if strategy.keep_labels:
        manual = place_labelled(trace, strategy, channel, graph, connection_of)

    may_fuse = (levels.forwards != UNSET) & ~strategy.unfused & (strategy.fusion_channels > 0)
    chained = may_fuse & (connection_of == UNSET) & (connection_of[levels.forwards] == UNSET)
    if trace.spread and chained.any():
        chained &= ~_exchanges(analysis, channel)
    if chained.any():
        forwards = np.where(chained, levels.forwards, UNSET)
        ChainPlacer(analysis, forwards, channel, strategy, graph).place(connection_of)
    reserved = np.where(connection_of == UNSET, _reserved_steps(analysis, strategy), 0)
    place_singles(
        trace, levels.level, channel, strategy.cost[1::2] + reserved, strategy, graph, connection_of
    )
    transfers = np.flatnonzero(moves.remote)
    to_release = totals(connection_of[transfers], len(graph.connections), reserved[transfers])
    for number in np.flatnonzero(to_release).tolist():
        graph.connections[number].receiver.load -= int(to_release[number])

    connections = connection_of[transfers]
    blocks = _numbered_blocks(
        graph, strategy, connections, levels.level[transfers], moves.count[transfers]
    )
    block_of_end = filled(2 * len(moves), UNSET)
    block_of_end[2 * transfers] = ints(
        [connection.sender.number for connection in graph.connections]
    )[connections]
    block_of_end[2 * transfers + 1] = ints(
        [connection.receiver.number for connection in graph.connections]
    )[connections]
    if len(transfers) < len(moves):
        local = LocalPlacer(strategy, graph, block_of_end, blocks)
        if strategy.keep_labels:
            local.place_labelled(analysis, manual.blocks)
        local.place_rest(analysis)

    fused = may_fuse & (block_of_end[0::2] == block_of_end[2 * levels.forwards + 1])
    table, label, position = _sorted_table(blocks, trace.collective.ranks)
    limits.check_threadblocks(
        trace, target, strategy.copies, totals(table.rank, trace.collective.ranks)
    )
    block_of_end = np.append(position, UNSET)[block_of_end]
    return Placement(table, label, block_of_end, fused, warnings + manual.warnings)


def _usable_hints(trace: Trace, strategy: Strategy) -> tuple[Ints, list[Diagnostic]]:
    """Returns the `ch` hints, renumbered if one instance has too few channels for them."""
    channel = np.where(trace.moves.remote & strategy.keep_channels, trace.moves.channel, UNSET)
    if channel.max(initial=UNSET) < strategy.channels:
        return channel, []
    highest, hinted = int(channel.argmax()), np.flatnonzero(channel != UNSET)
    message = (
        f"channel {channel[highest]} does not fit: with {plural(trace.instances, 'instance')}, "
        f"each has {plural(strategy.channels, 'channel')}; the channels were renumbered"
    )
    channel[hinted] = grouped(channel[hinted])[0] % strategy.channels
    return channel, [warning("channels-renumbered", message, trace.site_of(highest))]


def _exchanges(analysis: Analysis, channel: Ints) -> Flags:
    """The transfers that go back to a peer, on a hinted channel where the two send to each other.

    Fused, both directions would take turns in one threadblock.
    """
    moves, levels = analysis.moves, analysis.levels
    rows = np.flatnonzero((levels.forwards != UNSET) & (channel != UNSET))
    rows = rows[moves.dst_rank[rows] == moves.src_rank[levels.forwards[rows]]]
    outward = levels.forwards[rows]
    low = np.minimum(moves.src_rank[rows], moves.dst_rank[rows])
    high = np.maximum(moves.src_rank[rows], moves.dst_rank[rows])
    group, first = grouped(low, high, channel[rows], levels.level[outward])
    upward = totals(group, len(first), moves.src_rank[rows] == low)
    is_mutual = (upward > 0) & (upward < totals(group, len(first)))
    return totals(rows[is_mutual[group]], len(moves)) > 0


def _reserved_steps(analysis: Analysis, strategy: Strategy) -> Ints:
    """For each transfer, the steps to keep free for a local reduce of what it delivers."""
    moves, writer = analysis.moves, analysis.dependencies.src_writer
    reserved = filled(len(moves), 0)
    if not strategy.one_at_a_time:
        reserved[writer[moves.reduces & ~moves.remote & (writer != UNSET)]] = 1
    return reserved


def _numbered_blocks(
    graph: ConnectionGraph, strategy: Strategy, connection: Ints, level: Ints, count: Ints
) -> list[DraftThreadblock]:
    """Joins threadblocks on each rank that is over its budget, and numbers them all."""
    by_rank = graph.blocks_by_rank()
    budget = min(strategy.blocks, strategy.resident_blocks)
    if crowded := [blocks for blocks in by_rank if len(blocks) > budget]:
        joiner = Joiner(strategy, connection, level, count)
        for blocks in crowded:
            joiner.join(blocks)
        by_rank = graph.blocks_by_rank()
    blocks = [block for blocks in by_rank for block in blocks]
    for number, block in enumerate(blocks):
        block.number = number
    return blocks


def _sorted_table(blocks: list[DraftThreadblock], ranks: int) -> tuple[Blocks, Ints, Ints]:
    """Returns the threadblocks by rank, peers and channel, their labels, and each one's row."""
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
