"""Moves the trace to instance 0's share of every buffer, in ranges that a step can hold."""

from dataclasses import replace

import numpy as np

from msl.compiler.shares import Shares
from msl.ir.collectives import SCRATCH
from msl.ir.columns import Flags, Ints, expand, filled, offsets, totals
from msl.ir.targets import MAX_COUNT
from msl.ir.trace import UNSET, Moves, Trace


def lay_out(moves: Moves, ranks: int, shares: Shares) -> Moves:
    moves = _without_scratch_holes(moves, ranks)
    if shares.instances == 1:
        return cut_long_moves(moves)
    move, position = expand(moves.count)
    starts = position == 0
    for rank, buffer, offset in _operands(moves):
        chunk = offset[move] + position
        starts |= (buffer[move] != SCRATCH) & (
            shares.block(rank[move], buffer[move], chunk)[0] == chunk
        )
    moves = _cut(moves, move, position, starts)
    src, dst, base = (
        offset
        + (buffer != SCRATCH) * shares.block(rank, buffer, offset)[0] * (shares.instances - 1)
        for rank, buffer, offset in _operands(moves)
    )
    return cut_long_moves(moves.replace(src_offset=src, dst_offset=dst, base_offset=base))


def interleaved(trace: Trace) -> Trace:
    """The trace as one instance, with each move cut into a contiguous part for each instance.

    This splits no range at a block's edge, but parts of different instances wait for each other.
    """
    instances, channels = trace.instances, int(trace.moves.channel.max(initial=0)) + 1
    move, part = expand(filled(len(trace.moves), instances))
    moves, unset = trace.moves.take(move), filled(len(move), UNSET)
    moves = moves.replace(
        src_offset=moves.src_offset * instances + part * moves.count,
        dst_offset=moves.dst_offset * instances + part * moves.count,
        base_offset=moves.base_offset * instances + part * moves.count,
        send_label=unset,
        recv_label=unset,
        channel=part * channels + np.maximum(moves.channel, 0),
    )
    return replace(
        trace, moves=moves, collective=trace.collective.replicated(instances), instances=1
    )


def cut_long_moves(moves: Moves) -> Moves:
    if moves.count.max(initial=0) <= MAX_COUNT:
        return moves
    return cut_moves(moves, filled(len(moves), MAX_COUNT))


def cut_moves(moves: Moves, longest: Ints) -> Moves:
    """Cuts each move into parts of at most its `longest` chunks."""
    move, position = expand(moves.count)
    return _cut(moves, move, position, position % longest[move] == 0)


def _operands(moves: Moves) -> list[tuple[Ints, Ints, Ints]]:
    return [
        (moves.src_rank, moves.src_buffer, moves.src_offset),
        (moves.dst_rank, moves.dst_buffer, moves.dst_offset),
        (moves.dst_rank, moves.base_buffer, moves.base_offset),
    ]


def _cut(moves: Moves, move: Ints, position: Ints, starts: Flags) -> Moves:
    """One move for each marked chunk, reaching up to the next."""
    firsts = np.flatnonzero(starts)
    parts, shift = moves.take(move[firsts]), position[firsts]
    return parts.replace(
        src_offset=parts.src_offset + shift,
        dst_offset=parts.dst_offset + shift,
        base_offset=parts.base_offset + shift,
        count=np.diff(firsts, append=len(move)),
    )


def _without_scratch_holes(moves: Moves, ranks: int) -> Moves:
    rows = np.flatnonzero(moves.dst_buffer == SCRATCH)
    if not len(rows):
        return moves
    start = offsets(moves.scratch_sizes(ranks))
    first = start[moves.dst_rank[rows]] + moves.dst_offset[rows]
    size = int(start[-1]) + 1
    written = np.cumsum(totals(first, size) - totals(first + moves.count[rows], size)) > 0
    if written[:-1].all():
        return moves
    packed = offsets(written.astype(np.int64))

    def moved(rank: Ints, buffer: Ints, offset: Ints) -> Ints:
        place = start[rank] + np.where(buffer == SCRATCH, offset, 0)
        return np.where(buffer == SCRATCH, packed[place] - packed[start[rank]], offset)

    return moves.replace(
        src_offset=moved(moves.src_rank, moves.src_buffer, moves.src_offset),
        dst_offset=moved(moves.dst_rank, moves.dst_buffer, moves.dst_offset),
        base_offset=moved(moves.dst_rank, moves.base_buffer, moves.base_offset),
    )
