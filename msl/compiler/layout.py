"""Gives each instance its share of every buffer, and cuts moves into ranges that a step can hold.

A collective moves aligned blocks of b chunks as wholes. With n instances, instance i owns chunks
i*b to (i+1)*b of each widened block, so a range inside a block stays contiguous. Scratch is one
block. The compiler works on instance 0; the others differ from it by a constant offset.
"""

import numpy as np

from msl.ir.collectives import SCRATCH
from msl.ir.columns import Flags, Ints, expand, offsets, totals
from msl.ir.targets import MAX_COUNT
from msl.ir.trace import Moves


def lay_out(moves: Moves, ranks: int, block: int, instances: int) -> Moves:
    moves = _without_scratch_holes(moves, ranks)
    if instances == 1:
        return cut_long_moves(moves)
    move, position = expand(moves.count)
    starts = position == 0
    for buffer, offset in _operands(moves):
        starts |= (buffer[move] != SCRATCH) & ((offset[move] + position) % block == 0)
    moves = _cut(moves, move, position, starts)
    src, dst, base = (
        np.where(buffer == SCRATCH, offset, offset + offset // block * block * (instances - 1))
        for buffer, offset in _operands(moves)
    )
    return cut_long_moves(moves.replace(src_offset=src, dst_offset=dst, base_offset=base))


def cut_long_moves(moves: Moves) -> Moves:
    if moves.count.max(initial=0) <= MAX_COUNT:
        return moves
    move, position = expand(moves.count)
    return _cut(moves, move, position, position % MAX_COUNT == 0)


def _operands(moves: Moves) -> list[tuple[Ints, Ints]]:
    return [
        (moves.src_buffer, moves.src_offset),
        (moves.dst_buffer, moves.dst_offset),
        (moves.base_buffer, moves.base_offset),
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
