"""What every method returns: which chunk crosses which pair of ranks in which step.

`build_program` turns these transfers into a Program.
"""

import heapq
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from msl.ir.collectives import INPUT, OUTPUT, SCRATCH, Collective
from msl.ir.columns import (
    Flags,
    Ints,
    changes,
    earliest,
    expand,
    filled,
    grouped,
    offsets,
    sort_order,
    totals,
)
from msl.lang import Buffer, Program, chunk
from msl.topology import Topology

Send = tuple[int, int, int, int, int]
"""One row of Transfers: origin, index, src, dst, step."""

_OUTGOING = "outgoing"
MIN_ADDENDS_VIA_SCRATCH = 3
"""When this many addends reach a chunk in one step, they are received into scratch first."""


@dataclass(frozen=True, eq=False)
class Transfers:
    """A table of the copies that make an allgather, a broadcast or an alltoall.

    In each row, chunk `index` of the input of rank `origin` goes from `src` to `dst` in `step`.
    Steps count from 0. `src` is the origin, or received the chunk in an earlier step, and no rank
    receives a chunk twice. The rows may be in any order. A reduction is a table played backwards.

    An input has `chunks` chunks. In an alltoall it has that many for each rank, so chunk `index` is
    bound for rank `index // chunks`.
    """

    chunks: int
    origin: Ints
    index: Ints
    src: Ints
    dst: Ints
    step: Ints

    @classmethod
    def of(cls, chunks: int, sends: Iterable[Send]) -> Self:
        return cls(chunks, *np.array(list(sends), dtype=np.int64).reshape(-1, 5).T)

    @property
    def steps(self) -> int:
        return int(self.step.max(initial=-1)) + 1

    def __len__(self) -> int:
        return len(self.step)

    def fan_out(self) -> Ints:
        """For each row, the number of ranks that its sender gives the chunk to in that step."""
        together = grouped(self.origin, self.index, self.src, self.step)[0]
        return totals(together, 0)[together]

    def refined(self, parts: int) -> Self:
        """The same transfers with each chunk cut into `parts`."""
        row, part = expand(filled(len(self), parts))
        ends = self.src[row], self.dst[row], self.step[row]
        index = self.index[row] * parts + part
        return type(self)(self.chunks * parts, self.origin[row], index, *ends)

    def with_images(self, images: Ints, *, is_alltoall: bool = False) -> Self:
        """These transfers under each of some permutations of the ranks.

        `images[g, r]` is where permutation g takes rank r. In an alltoall, the rank that a chunk
        is bound for is permuted too.
        """
        origin, src, dst = (images[:, ranks].ravel() for ranks in (self.origin, self.src, self.dst))
        index = np.tile(self.index, len(images))
        if is_alltoall:
            bound_for = images[:, self.index // self.chunks].ravel()
            index = bound_for * self.chunks + index % self.chunks
        return type(self)(self.chunks, origin, index, src, dst, np.tile(self.step, len(images)))

    def _chunk_numbers(self) -> Ints:
        return grouped(self.origin, self.index)[0]

    def by_depth(self) -> Self:
        """The same copies, each in the step after its chunk reached the sender."""
        order = sort_order(self.step)
        depth: dict[tuple[int, int], int] = {}
        columns = self._chunk_numbers(), self.src, self.dst
        for number, src, dst in zip(*(column[order].tolist() for column in columns), strict=True):
            depth[number, dst] = depth.get((number, src), -1) + 1
        step = filled(len(self), 0)
        step[order] = list(depth.values())
        return replace(self, step=step)

    def tidied(self) -> Self:
        """The same copies without idle steps, renumbered so that chunks on one route are adjacent.

        All the chunks of an origin must have the same destinations, so this is not for an alltoall.
        """
        step = grouped(self.step)[0]
        if self.chunks == 1:
            return replace(self, step=step)
        way, chunk = grouped(step, self.src, self.dst)[0], self._chunk_numbers()
        ways = way[sort_order(chunk, way)].reshape(int(chunk.max()) + 1, -1)
        order = np.lexsort([*ways.T[::-1], np.arange(len(ways)) // self.chunks])
        return replace(self, index=np.argsort(order)[chunk] % self.chunks, step=step)


_BUFFERS: dict[int, Hashable] = {INPUT: Buffer.input, OUTPUT: Buffer.output, SCRATCH: "landed"}


class Phases(NamedTuple):
    """The two halves of an algorithm, of which one may be absent.

    `sums` was found on the reversed topology, and is played backwards before `copies`.
    """

    sums: Transfers | None
    copies: Transfers | None

    @property
    def present(self) -> list[Transfers]:
        return [half for half in self if half is not None]

    def endpoints(self) -> tuple[Ints, Ints]:
        """The source and destination rank of every transfer, with `sums` turned round."""
        ends = [(self.sums.dst, self.sums.src)] if self.sums is not None else []
        ends += [(self.copies.src, self.copies.dst)] if self.copies is not None else []
        src, dst = zip(*ends, strict=True)
        return np.concatenate(src), np.concatenate(dst)


class _Locations(NamedTuple):
    """Where the chunk of each row of Transfers is stored, at one end of the transfer."""

    rank: Ints
    buffer: Ints
    offset: Ints

    def take(self, rows: Ints | Flags) -> "_Locations":
        return _Locations(self.rank[rows], self.buffer[rows], self.offset[rows])


def build_program(
    name: str,
    topology: Topology,
    collective: Collective,
    phases: Phases,
    instances: int,
    protocol: str,
) -> Program:
    """Writes the transfers of `phases` as copies and reductions of the language."""
    with Program(name, topology, collective, instances, protocol, stage_input=True) as program:
        if collective.name == "alltoall":
            assert phases.copies is not None
            _exchange(collective, phases.copies)
            return program
        chunks = phases.present[0].chunks
        for owner in range(collective.ranks) if collective.root is None else [collective.root]:
            start, end = (_own_offset(collective, b, owner, chunks) for b in (INPUT, OUTPUT))
            chunk(owner, Buffer.input, start, chunks).copy(owner, Buffer.output, end)
        if phases.sums is not None:
            _sum(collective, phases.sums)
        if phases.copies is not None:
            _spread(collective, phases.copies, from_input=phases.sums is None)
    return program


def _own_offset(collective: Collective, buffer: int, owner: int, chunks: int) -> int:
    """Where the owner's own block begins in one of its buffers."""
    return owner * chunks if collective.size(owner, buffer) > chunks else 0


def _locations(
    collective: Collective, transfers: Transfers, rank: Ints, at_owner: int, other: int
) -> _Locations:
    """A chunk lies in the buffer `at_owner` on the rank that owns it, and else in `other`."""
    if collective.inplace:
        at_owner = other = collective.storage
    buffer = np.where(rank == transfers.origin, at_owner, other)
    has_blocks = np.array([collective.size(0, b) > transfers.chunks for b in (INPUT, OUTPUT)])
    block_start = np.where(has_blocks[buffer], transfers.origin * transfers.chunks, 0)
    return _Locations(rank, buffer, block_start + transfers.index)


def _spread(collective: Collective, transfers: Transfers, from_input: bool) -> None:
    source = _locations(
        collective, transfers, transfers.src, INPUT if from_input else OUTPUT, OUTPUT
    )
    target = _locations(collective, transfers, transfers.dst, OUTPUT, OUTPUT)
    for _, src, buffer, offset, count, dst, into, start in _ranges(transfers.step, source, target):
        chunk(src, _BUFFERS[buffer], offset, count).copy(dst, _BUFFERS[into], start)


def _sum(collective: Collective, transfers: Transfers) -> None:
    """Plays the transfers backwards, adding each chunk to the one that it reaches.

    Addends that reach a chunk together land in scratch, or each would wait for the one before.
    """
    source = _locations(collective, transfers, transfers.dst, OUTPUT, INPUT)
    total = _locations(collective, transfers, transfers.src, OUTPUT, INPUT)
    lands = transfers.fan_out() >= MIN_ADDENDS_VIA_SCRATCH
    slot = _slots(transfers.src, np.flatnonzero(lands), transfers.step, transfers.dst, total.offset)
    turn = 2 * (transfers.steps - transfers.step)
    arrival = _Locations(
        transfers.src, np.where(lands, SCRATCH, total.buffer), np.where(lands, slot, total.offset)
    )
    # Summed chunk by chunk, a range is shared among threadblocks.
    local = _ranges(turn[lands] + 1, arrival.take(lands), total.take(lands), merged=False)
    moves = heapq.merge(_ranges(turn, source, arrival), local, key=lambda move: move[0])
    for _, src, buffer, offset, count, dst, into, start in moves:
        addend = chunk(src, _BUFFERS[buffer], offset, count)
        if into == SCRATCH:
            addend.copy(dst, _BUFFERS[into], start)
        else:
            chunk(dst, _BUFFERS[into], start, count).reduce(addend)


def _slots(rank: Ints, rows: Ints, *keys: Ints) -> Ints:
    """A place of its own in its rank's scratch for each of `rows`, in the order of `keys`."""
    rows = rows[sort_order(*(column[rows] for column in (rank, *keys)))]
    slot = filled(len(rank), 0)
    slot[rows] = np.arange(len(rows)) - offsets(totals(rank[rows], 0))[rank[rows]]
    return slot


def _exchange(collective: Collective, transfers: Transfers) -> None:
    """Writes an alltoall, in which a rank relays the chunks of others through scratch."""
    chunks, buffers = transfers.chunks, dict(_BUFFERS)
    if collective.inplace:  # a block must be saved before its place is filled
        buffers[INPUT] = _OUTGOING
    for rank in range(collective.ranks):
        for peer in range(collective.ranks) if collective.inplace else [rank]:
            into = Buffer.output if peer == rank else _OUTGOING
            chunk(rank, Buffer.input, peer * chunks, chunks).copy(rank, into, peer * chunks)
    for _, src, buffer, offset, count, dst, to, start in _ranges(*_relayed(transfers)):
        chunk(src, buffers[buffer], offset, count).copy(dst, _BUFFERS[to], start)


def _relayed(transfers: Transfers) -> tuple[Ints, _Locations, _Locations]:
    """The turn and both ends of each row of an alltoall.

    Within a step, the chunks with the most hops still to go are first. A relay keeps together
    what it sends on together.
    """
    along_path = sort_order(transfers.origin, transfers.index, transfers.step)
    before = filled(len(transfers), 0)
    before[along_path[1:]] = along_path[:-1]
    starts, arrives = (
        transfers.src == transfers.origin,
        transfers.dst == transfers.index // transfers.chunks,
    )
    to_go = filled(len(transfers), 0)
    to_go[along_path] = earliest(arrives[along_path]) - np.arange(len(transfers))
    turn = transfers.step * transfers.steps - to_go
    onward = np.flatnonzero(~starts)
    slot = _slots(transfers.src, onward, turn, transfers.dst, transfers.origin, transfers.index)
    read = np.where(starts, transfers.index, slot)
    written = transfers.origin * transfers.chunks + transfers.index % transfers.chunks
    written[before[onward]] = read[onward]
    return (
        turn,
        _Locations(transfers.src, np.where(starts, INPUT, SCRATCH), read),
        _Locations(transfers.dst, np.where(arrives, OUTPUT, SCRATCH), written),
    )


def _ranges(
    step: Ints, source: _Locations, target: _Locations, *, merged: bool = True
) -> Iterator[tuple[int, ...]]:
    """The moves in order, with the chunks that are adjacent at both ends as one range.

    A move is its step; the source's rank, buffer and offset; the count; and the target's rank,
    buffer and offset.
    """
    # Every rank starts with a different peer, so that no rank is everyone's first.
    distance = (target.rank - source.rank) % (int(source.rank.max(initial=0)) + 1)
    keys = step, distance, source.rank, target.rank, source.buffer, target.buffer
    order = sort_order(*keys, source.offset)
    position = np.arange(len(order))
    runs = source.offset[order] - position, target.offset[order] - position
    firsts = np.flatnonzero(changes(*(column[order] for column in keys), *runs) | (not merged))
    count, rows = np.diff(firsts, append=len(order)), order[firsts]
    columns = step[rows], *source.take(rows), count, *target.take(rows)
    return zip(*(column.tolist() for column in columns), strict=True)
