"""Which chunk crosses which pair of ranks at which step, and the Program that says so."""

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
"""One row of a plan: origin, index, src, dst, step."""


@dataclass(frozen=True, eq=False)
class Plan:
    """Copies only: an allgather, a broadcast or an alltoall. Sums are plans played backwards.

    In each row, chunk `index` of the input of rank `origin` goes from `src` to `dst` in `step`.
    Steps count from 0. `src` is the origin, or received the chunk in an earlier step, and no rank
    receives a chunk twice. The rows may be in any order.

    An input has `chunks` chunks. In an alltoall it has that many for each rank, so chunk `index`
    is bound for rank `index // chunks`.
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
        """For each row, the ranks that its sender gives the chunk to in that step."""
        together = grouped(self.origin, self.index, self.src, self.step)[0]
        return totals(together, 0)[together]

    def refined(self, parts: int) -> Self:
        """The same plan with each chunk cut into `parts`."""
        row, part = expand(filled(len(self), parts))
        ends = self.src[row], self.dst[row], self.step[row]
        index = self.index[row] * parts + part
        return type(self)(self.chunks * parts, self.origin[row], index, *ends)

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
        """Without idle steps, and with chunks that go the same ways side by side.

        Only for plans in which an origin's chunks all have the same destinations.
        """
        step = grouped(self.step)[0]
        if self.chunks == 1:
            return replace(self, step=step)
        way, chunk = grouped(step, self.src, self.dst)[0], self._chunk_numbers()
        ways = way[sort_order(chunk, way)].reshape(int(chunk.max()) + 1, -1)
        order = np.lexsort([*ways.T[::-1], np.arange(len(ways)) // self.chunks])
        return replace(self, index=np.argsort(order)[chunk] % self.chunks, step=step)


_BUFFERS: dict[int, Hashable] = {INPUT: Buffer.input, OUTPUT: Buffer.output, SCRATCH: "landed"}
_OUTGOING = "outgoing"
LEAST_TO_LAND_APART = 3


class Phases(NamedTuple):
    """`sums` is a plan for the reversed topology, which is played backwards before `copies`."""

    sums: Plan | None
    copies: Plan | None

    @property
    def plans(self) -> list[Plan]:
        return [plan for plan in self if plan is not None]

    def transfers(self) -> tuple[Ints, Ints]:
        """The ranks that each chunk really leaves and reaches."""
        ends = [(self.sums.dst, self.sums.src)] if self.sums is not None else []
        ends += [(self.copies.src, self.copies.dst)] if self.copies is not None else []
        src, dst = zip(*ends, strict=True)
        return np.concatenate(src), np.concatenate(dst)


class Places(NamedTuple):
    """For each row of a plan, where its chunk lies at one end."""

    rank: Ints
    buffer: Ints
    offset: Ints

    def take(self, rows: Ints | Flags) -> "Places":
        return Places(self.rank[rows], self.buffer[rows], self.offset[rows])


def build_program(
    name: str,
    topology: Topology,
    collective: Collective,
    phases: Phases,
    instances: int,
    protocol: str,
) -> Program:
    with Program(name, topology, collective, instances, protocol, stage_input=True) as program:
        if collective.name == "alltoall":
            assert phases.copies is not None
            _exchange(collective, phases.copies)
            return program
        chunks = phases.plans[0].chunks
        for owner in range(collective.ranks) if collective.root is None else [collective.root]:
            start, end = (_own_offset(collective, b, owner, chunks) for b in (INPUT, OUTPUT))
            chunk(owner, Buffer.input, start, chunks).copy(owner, Buffer.output, end)
        if phases.sums is not None:
            _sum(collective, phases.sums)
        if phases.copies is not None:
            _spread(collective, phases.copies, from_input=phases.sums is None)
    return program


def _own_offset(collective: Collective, buffer: int, owner: int, chunks: int) -> int:
    return owner * chunks if collective.size(owner, buffer) > chunks else 0


def _places(collective: Collective, plan: Plan, rank: Ints, at_owner: int, other: int) -> Places:
    """A chunk lies in the buffer `at_owner` on the rank that owns it, and else in `other`."""
    if collective.inplace:
        at_owner = other = collective.storage
    buffer = np.where(rank == plan.origin, at_owner, other)
    has_blocks = np.array([collective.size(0, b) > plan.chunks for b in (INPUT, OUTPUT)])
    return Places(rank, buffer, has_blocks[buffer] * plan.origin * plan.chunks + plan.index)


def _spread(collective: Collective, plan: Plan, from_input: bool) -> None:
    source = _places(collective, plan, plan.src, INPUT if from_input else OUTPUT, OUTPUT)
    target = _places(collective, plan, plan.dst, OUTPUT, OUTPUT)
    for _, src, buffer, offset, count, dst, into, start in ranges(plan.step, source, target):
        chunk(src, _BUFFERS[buffer], offset, count).copy(dst, _BUFFERS[into], start)


def _sum(collective: Collective, plan: Plan) -> None:
    """Addends that reach a chunk together land in scratch, or each would wait for the last."""
    source = _places(collective, plan, plan.dst, OUTPUT, INPUT)
    total = _places(collective, plan, plan.src, OUTPUT, INPUT)
    lands = plan.fan_out() >= LEAST_TO_LAND_APART
    slot = _slots(plan.src, np.flatnonzero(lands), plan.step, plan.dst, total.offset)
    turn = 2 * (plan.steps - plan.step)
    arrival = Places(
        plan.src, np.where(lands, SCRATCH, total.buffer), np.where(lands, slot, total.offset)
    )
    # Summed chunk by chunk, a range is shared among threadblocks.
    local = ranges(turn[lands] + 1, arrival.take(lands), total.take(lands), merged=False)
    moves = heapq.merge(ranges(turn, source, arrival), local, key=lambda move: move[0])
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


def _exchange(collective: Collective, plan: Plan) -> None:
    chunks, buffers = plan.chunks, dict(_BUFFERS)
    if collective.inplace:  # a block must be saved before its place is filled
        buffers[INPUT] = _OUTGOING
    for rank in range(collective.ranks):
        for peer in range(collective.ranks) if collective.inplace else [rank]:
            into = Buffer.output if peer == rank else _OUTGOING
            chunk(rank, Buffer.input, peer * chunks, chunks).copy(rank, into, peer * chunks)
    for _, src, buffer, offset, count, dst, to, start in ranges(*_relayed(plan)):
        chunk(src, buffers[buffer], offset, count).copy(dst, _BUFFERS[to], start)


def _relayed(plan: Plan) -> tuple[Ints, Places, Places]:
    """The turn and both ends of each row of an alltoall.

    Within a step, the chunks with the most hops still to go are first. A relay keeps together
    what it sends on together.
    """
    along_path = sort_order(plan.origin, plan.index, plan.step)
    before = filled(len(plan), 0)
    before[along_path[1:]] = along_path[:-1]
    starts, arrives = plan.src == plan.origin, plan.dst == plan.index // plan.chunks
    to_go = filled(len(plan), 0)
    to_go[along_path] = earliest(arrives[along_path]) - np.arange(len(plan))
    turn = plan.step * plan.steps - to_go
    onward = np.flatnonzero(~starts)
    slot = _slots(plan.src, onward, turn, plan.dst, plan.origin, plan.index)
    read = np.where(starts, plan.index, slot)
    written = plan.origin * plan.chunks + plan.index % plan.chunks
    written[before[onward]] = read[onward]
    return (
        turn,
        Places(plan.src, np.where(starts, INPUT, SCRATCH), read),
        Places(plan.dst, np.where(arrives, OUTPUT, SCRATCH), written),
    )


def ranges(
    step: Ints, source: Places, target: Places, *, merged: bool = True
) -> Iterator[tuple[int, ...]]:
    """The moves in order, with the chunks that are adjacent at both ends as one range.

    Each is its step, the source's rank, buffer and offset, the count, and the target's three.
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
