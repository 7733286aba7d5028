"""The lay out stage: gives each instance its share of every buffer.

A buffer falls into blocks that the collective moves as wholes. With n instances, a block of b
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
    """The division of every input and output into blocks, of which each instance owns a share."""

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
    """Returns the edges of the blocks of a collective that is given as a table.

    A block ends where neighbouring chunks are not made of neighbouring inputs. An output chunk and
    the inputs in it must be cut on the same sides, so each cut is propagated between them.
    """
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
                if not value:
                    continue
                for side in range(2):
                    if ("value", value, side) not in linked:
                        for term in values.terms(value):
                            link(("value", value, side), ("input", term, side))
                    link(("value", value, side), first + index + side)

    reached = dict.fromkeys(cuts)
    while cuts:
        new = [other for other in linked.pop(cuts.pop(), ()) if other not in reached]
        reached.update(dict.fromkeys(new))
        cuts += new
    return [cut for cut in reached if isinstance(cut, int)]


def lay_out(trace: Trace, shares: Shares) -> Trace:
    """Returns the trace of instance 0, with its scratch packed and no move too long for a step."""
    moves = _without_scratch_holes(trace.moves, trace.collective.ranks)
    if shares.instances > 1:
        moves = _in_first_share(moves, shares)
    return replace(trace, moves=cut_long_moves(moves))


def _in_first_share(moves: Moves, shares: Shares) -> Moves:
    """Cuts the moves at the edges of blocks, and points them at the chunks of instance 0."""
    move, position = expand(moves.count)
    starts = position == 0
    for rank, buffer, offset in _operands(moves):
        chunk = offset[move] + position
        block_start, _ = shares.block(rank[move], buffer[move], chunk)
        starts |= (buffer[move] != SCRATCH) & (block_start == chunk)
    moves = _cut(moves, move, position, starts)

    def widened(rank: Ints, buffer: Ints, offset: Ints) -> Ints:
        block_start, _ = shares.block(rank, buffer, offset)
        return np.where(buffer == SCRATCH, offset, offset + block_start * (shares.instances - 1))

    src, dst, base = (widened(*operand) for operand in _operands(moves))
    return moves.replace(src_offset=src, dst_offset=dst, base_offset=base)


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
    """Cuts each move that has more chunks than one step can hold."""
    if moves.count.max(initial=0) <= MAX_COUNT:
        return moves
    return cut_moves(moves, filled(len(moves), MAX_COUNT))


def cut_moves(moves: Moves, max_count: Ints) -> Moves:
    """Cuts each move into parts of at most its `max_count` chunks."""
    move, position = expand(moves.count)
    return _cut(moves, move, position, position % max_count[move] == 0)


def _operands(moves: Moves) -> list[tuple[Ints, Ints, Ints]]:
    return [
        (moves.src_rank, moves.src_buffer, moves.src_offset),
        (moves.dst_rank, moves.dst_buffer, moves.dst_offset),
        (moves.dst_rank, moves.base_buffer, moves.base_offset),
    ]


def _cut(moves: Moves, move: Ints, position: Ints, starts: Flags) -> Moves:
    """Returns a move for each chunk that `starts` marks, reaching up to the next such chunk."""
    firsts = np.flatnonzero(starts)
    parts, shift = moves.take(move[firsts]), position[firsts]
    return parts.replace(
        src_offset=parts.src_offset + shift,
        dst_offset=parts.dst_offset + shift,
        base_offset=parts.base_offset + shift,
        count=np.diff(firsts, append=len(move)),
    )


def _without_scratch_holes(moves: Moves, ranks: int) -> Moves:
    """Renumbers each rank's scratch to leave out the chunks that are never written."""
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
