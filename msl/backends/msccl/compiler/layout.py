"""Gives each instance its share of every buffer, in ranges that one step can hold.

Where each instance's share of the input and output lies.

A buffer falls into blocks that the collective moves as wholes. With n instances a block of b
chunks widens to n*b, and instance i owns chunks i*b to (i+1)*b of it. So a range inside one block
stays contiguous, and the instances' addresses differ by multiples of b. Scratch is one block.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from msl.backends.msccl.targets import MAX_COUNT
from msl.ir import values
from msl.ir.collectives import INPUT, OUTPUT, SCRATCH, Collective
from msl.ir.columns import Flags, Ints, distinct, expand, filled, ints, offsets, totals
from msl.ir.custom import Tabulated
from msl.ir.trace import UNSET, Moves, Trace


class Shares:
    def __init__(self, collective: Collective, instances: int) -> None:
        self.instances = instances
        self._width = collective.largest_buffer + 1
        ends = [0, self._width - 1]
        if instances > 1 and not isinstance(collective, Tabulated):
            ends = list(range(0, self._width, collective.chunk_factor))
        cuts = (np.arange(2 * collective.ranks)[:, None] * self._width + ints(ends)).ravel()
        if instances > 1 and isinstance(collective, Tabulated):
            cuts = np.concatenate([cuts, ints(_needed_cuts(collective, self._width))])
        self._cuts = cuts[distinct(cuts)]

    def block(self, rank: Ints, buffer: Ints, offset: Ints) -> tuple[Ints, Ints]:
        """The start and the length of the block at each address; meaningless for scratch."""
        first = (2 * rank + np.minimum(buffer, OUTPUT)) * self._width
        after = np.searchsorted(self._cuts, first + offset.clip(0, self._width - 2), side="right")
        return self._cuts[after - 1] - first, self._cuts[after] - self._cuts[after - 1]

    def stride(self, rank: Ints, buffer: Ints, offset: Ints) -> Ints:
        """For addresses of instance 0, the distance to the next instance's."""
        return self.block(rank, buffer, offset // self.instances)[1]


def _needed_cuts(collective: Collective, width: int) -> list[int]:
    """A block ends where neighbouring chunks are not made of neighbouring inputs. An output chunk
    and the inputs in it must have their cuts on the same sides, so each cut spreads."""
    linked: dict[Hashable, list[Hashable]] = defaultdict(list)
    cuts: list[Hashable] = []

    def link(first: Hashable, second: Hashable) -> None:
        linked[first].append(second)
        linked[second].append(first)

    for rank in range(collective.ranks):
        for buffer, row in (INPUT, collective.starts_with), (OUTPUT, collective.ends_with):
            storage, offset = collective.window(rank, buffer)
            first, contents = (2 * rank + storage) * width + offset, row(rank)
            cuts += [first, first + len(contents)]
            for index, value in enumerate(contents):
                if index and value != values.renumbered(contents[index - 1], 1, 1):
                    cuts.append(first + index)
                for side in range(2 if value else 0):
                    if value and ("value", value, side) not in linked:
                        for term in values.terms(value):
                            link(("value", value, side), ("input", term, side))
                    link(("value", value, side), first + index + side)

    reached = dict.fromkeys(cuts)
    while cuts:
        new = [other for other in linked.pop(cuts.pop(), ()) if other not in reached]
        reached.update(dict.fromkeys(new))
        cuts += new
    return [cut for cut in reached if isinstance(cut, int)]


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
