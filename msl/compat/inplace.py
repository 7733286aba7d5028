"""Rewrites the moves of an in-place custom collective, so that input and output are one buffer.

Where a rank still needs a chunk of input after it has written that chunk of output, the output
waits in scratch:

    1:output[0] = 0:input[0]            1:scratch[0] = 0:input[0]
    2:output[0] = 1:input[0]     ->     2:input[0]   = 1:input[0]
                                        1:input[0]   = 1:scratch[0]
"""

from typing import NamedTuple

import numpy as np

from msl.ir.collectives import INPUT, OUTPUT, SCRATCH
from msl.ir.columns import Flags, Ints, expand, filled
from msl.ir.trace import UNSET, Moves


class ChunkUses(NamedTuple):
    """The first and last moves that use each chunk of one buffer, indexed by rank and chunk.

    Where there is none, a first move is the number of moves and a last move is -1.
    """

    first_read: Ints
    first_write: Ints
    last_use: Ints


def chunk_uses(moves: Moves, buffer: int, ranks: int, width: int) -> ChunkUses:
    first_read, first_write = (np.full((ranks, width), len(moves), np.int64) for _ in range(2))
    last_use = np.full((ranks, width), -1, np.int64)
    reduces_into = (moves.dst_buffer == buffer) & moves.reduces
    for first, rows, rank, offset in (
        (first_read, moves.src_buffer == buffer, moves.src_rank, moves.src_offset),
        (first_read, reduces_into, moves.dst_rank, moves.dst_offset),
        (first_write, moves.dst_buffer == buffer, moves.dst_rank, moves.dst_offset),
    ):
        owner, position = expand(moves.count[rows])
        move = np.flatnonzero(rows)[owner]
        slots = rank[move], offset[move] + position
        np.minimum.at(first, slots, move)
        np.maximum.at(last_use, slots, move)
    return ChunkUses(first_read, first_write, last_use)


def output_into_input(moves: Moves, ranks: int, width: int) -> Moves:
    """Returns moves that leave in the input what `moves` leave in the output."""
    first_write = chunk_uses(moves, OUTPUT, ranks, width).first_write
    still_used = chunk_uses(moves, INPUT, ranks, width).last_use >= first_write
    collides = np.count_nonzero(still_used, axis=1) > 0
    spare = moves.scratch_sizes(ranks)
    relocated = _relocated(moves, np.where(collides, SCRATCH, INPUT), np.where(collides, spare, 0))
    if not collides.any():
        return relocated
    waiting = (first_write < len(moves)) & collides[:, None]
    return relocated.followed_by(_copies_into_place(waiting, spare, int(moves.statement[-1])))


def output_into_scratch(moves: Moves, ranks: int) -> Moves:
    """Returns `moves` with scratch in place of an output that was only staging space."""
    return _relocated(moves, filled(ranks, SCRATCH), moves.scratch_sizes(ranks))


def input_renamed_output(moves: Moves) -> Moves:
    names = "src_buffer", "dst_buffer", "base_buffer"
    columns = {name: getattr(moves, name) for name in names}
    return moves.replace(**{name: np.where(c == INPUT, OUTPUT, c) for name, c in columns.items()})


def _relocated(moves: Moves, new_buffer: Ints, shift: Ints) -> Moves:
    """`moves` with each rank's output at `shift[rank]` in `new_buffer[rank]`."""

    def address(rank: Ints, buffer: Ints, offset: Ints) -> tuple[Ints, Ints]:
        moved = buffer == OUTPUT
        return np.where(moved, new_buffer[rank], buffer), np.where(
            moved, offset + shift[rank], offset
        )

    src = address(moves.src_rank, moves.src_buffer, moves.src_offset)
    dst = address(moves.dst_rank, moves.dst_buffer, moves.dst_offset)
    return moves.replace(
        src_buffer=src[0], src_offset=src[1],
        dst_buffer=dst[0], dst_offset=dst[1],
        base_buffer=dst[0], base_offset=dst[1],
    )  # fmt: skip


def _copies_into_place(waiting: Flags, spare: Ints, statement: int) -> Moves:
    """A local copy from scratch for each run of waiting chunks."""
    edges = np.diff(waiting.astype(np.int64), prepend=0, append=0)
    (rank, start), (_, end) = np.nonzero(edges > 0), np.nonzero(edges < 0)
    copies = len(rank)
    return Moves(
        reduces=np.zeros(copies, dtype=bool),
        src_rank=rank,
        src_buffer=filled(copies, SCRATCH),
        src_offset=spare[rank] + start,
        dst_rank=rank,
        dst_buffer=filled(copies, INPUT),
        dst_offset=start,
        base_buffer=filled(copies, INPUT),
        base_offset=start,
        count=end - start,
        send_label=filled(copies, UNSET),
        recv_label=filled(copies, UNSET),
        channel=filled(copies, UNSET),
        statement=filled(copies, statement),
    )
