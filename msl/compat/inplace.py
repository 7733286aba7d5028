"""Recognizes a script's own collective as a standard one, and its buffers as in place.

Where a rank still needs a chunk of input after it has written that chunk of output, the output
waits in scratch:

    1:output[0] = 0:input[0]            1:scratch[0] = 0:input[0]
    2:output[0] = 1:input[0]     ->     2:input[0]   = 1:input[0]
                                        1:input[0]   = 1:scratch[0]
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from msl.ir import collectives, values
from msl.ir.collectives import INPUT, OUTPUT, SCRATCH, Collective, Rooted
from msl.ir.columns import Flags, Ints, expand, filled
from msl.ir.trace import UNSET, Moves
from msl.ir.values import Value


class Uses(NamedTuple):
    """By rank and chunk of one buffer, numbers of moves; past either end if there is none."""

    first_read: Ints
    first_write: Ints
    last_use: Ints


def uses(moves: Moves, buffer: int, ranks: int, width: int) -> Uses:
    first_read, first_write = (np.full((ranks, width), len(moves), np.int64) for _ in range(2))
    last_use = np.full((ranks, width), -1, np.int64)
    for first, rows, rank, offset in (
        (first_read, moves.src_buffer == buffer, moves.src_rank, moves.src_offset),
        (
            first_read,
            (moves.dst_buffer == buffer) & moves.reduces,
            moves.dst_rank,
            moves.dst_offset,
        ),
        (first_write, moves.dst_buffer == buffer, moves.dst_rank, moves.dst_offset),
    ):
        owner, position = expand(moves.count[rows])
        move = np.flatnonzero(rows)[owner]
        slots = rank[move], offset[move] + position
        np.minimum.at(first, slots, move)
        np.maximum.at(last_use, slots, move)
    return Uses(first_read, first_write, last_use)


def output_into_input(moves: Moves, ranks: int, width: int) -> Moves:
    """Moves that leave in the input what `moves` leave in the output."""
    first_write = uses(moves, OUTPUT, ranks, width).first_write
    still_used = uses(moves, INPUT, ranks, width).last_use >= first_write
    collides = np.count_nonzero(still_used, axis=1) > 0
    spare = moves.scratch_sizes(ranks)
    relocated = _relocated(moves, np.where(collides, SCRATCH, INPUT), spare * collides)
    if not collides.any():
        return relocated
    waiting = (first_write < len(moves)) & collides[:, None]
    return relocated.followed_by(_copies_into_place(waiting, spare, int(moves.statement[-1])))


def output_into_scratch(moves: Moves, ranks: int) -> Moves:
    """Moves that leave the input as `moves` do, for which the output was only staging space."""
    return _relocated(moves, filled(ranks, SCRATCH), moves.scratch_sizes(ranks))


def input_renamed_output(moves: Moves) -> Moves:
    names = "src_buffer", "dst_buffer", "base_buffer"
    columns = {name: getattr(moves, name) for name in names}
    return moves.replace(**{name: np.where(c == INPUT, OUTPUT, c) for name, c in columns.items()})


def _relocated(moves: Moves, new_buffer: Ints, shift: Ints) -> Moves:
    """`moves` with each rank's output at `shift[rank]` in `new_buffer[rank]`."""

    def address(rank: Ints, buffer: Ints, offset: Ints) -> tuple[Ints, Ints]:
        moved = buffer == OUTPUT
        return np.where(moved, new_buffer[rank], buffer), offset + shift[rank] * moved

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


_KINDS: dict[str, type[Collective]] = {
    "allgather": collectives.AllGather,
    "allreduce": collectives.AllReduce,
    "alltoall": collectives.AllToAll,
    "broadcast": collectives.Broadcast,
    "gather": collectives.Gather,
    "reduce": collectives.Reduce,
    "reducescatter": collectives.ReduceScatter,
    "scatter": collectives.Scatter,
    "sendrecv": collectives.SendRecv,
}


def kind_named(name: object) -> type[Collective] | None:
    return _KINDS.get(str(name).lower().replace("_", "").replace("-", ""))


def recognize(
    kind: type[Collective], frozen: Collective, moves: Moves, likely_root: object
) -> Collective | None:
    """The collective of this kind that `moves`, whose result is `frozen`, compute, if any."""
    first_read, first_write, _ = uses(moves, INPUT, frozen.ranks, frozen.largest_buffer)
    needed = (first_read <= first_write) & (first_read < len(moves))
    needs = [np.flatnonzero(row).tolist() for row in needed]
    for candidate in _candidates(kind, frozen, likely_root):
        if all(_agrees(candidate, frozen, rank, needs[rank]) for rank in range(frozen.ranks)):
            return candidate
    return None


def _candidates(
    kind: type[Collective], frozen: Collective, likely_root: object
) -> Iterator[Collective]:
    ranks = frozen.ranks
    chunk_factor, rest = divmod(frozen.largest_buffer, kind(ranks).largest_buffer)
    if rest:
        return
    if not issubclass(kind, Rooted):
        yield kind(ranks, chunk_factor, frozen.inplace)
        return
    for root in sorted(range(ranks), key=lambda rank: rank != likely_root):
        yield kind(ranks, chunk_factor, frozen.inplace, root)


def _agrees(candidate: Collective, frozen: Collective, rank: int, needs: list[int]) -> bool:
    """Whether a caller on `rank` passes the chunks in `needs`, and gets the result it expects."""
    if not frozen.inplace and any(
        frozen.size(rank, buffer) > candidate.size(rank, buffer) for buffer in (INPUT, OUTPUT)
    ):
        return False
    start = candidate.window(rank, INPUT)[1]
    passed = {start + index for index, value in enumerate(candidate.starts_with(rank)) if value}
    found = dict(enumerate(frozen.ends_with(rank), -candidate.window(rank, OUTPUT)[1]))
    return passed.issuperset(needs) and all(
        found.get(index) == _by_position(candidate, expected)
        for index, expected in enumerate(candidate.ends_with(rank))
        if expected
    )


def _by_position(candidate: Collective, value: Value) -> Value | None:
    """An in-place gather's input starts part of the way into the buffer that was traced."""
    origin = values.origin(value)
    return values.renumbered(value, 1, candidate.window(origin[0], INPUT)[1]) if origin else value
