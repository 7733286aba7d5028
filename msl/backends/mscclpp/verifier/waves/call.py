"""One call at one size, as columns: what `expand` finds, with the steps cut into parts.

A *segment* is a range of bytes that every access covers wholly or not at all. A *part* is a range
of a step's positions at which each of its accesses is one segment.
"""

from dataclasses import dataclass

import numpy as np

from msl.backends.mscclpp.limits import MAX_CALLER_CHUNKS, SHARED_SCRATCH_BYTES
from msl.backends.mscclpp.verifier.expand import PACKETS, Windows, capacities
from msl.backends.mscclpp.verifier.sizes import Size, pass_count, scratch_share
from msl.backends.mscclpp.verifier.waves.tables import PlanTables, UnprovedError, require
from msl.ir.collectives import INPUT, OUTPUT, SCRATCH
from msl.ir.columns import (
    Flags,
    Ints,
    Table,
    changes,
    consecutive,
    distinct,
    expand,
    filled,
    ints,
    offsets,
    sort_order,
    totals,
)

_OFFSET_BITS = (MAX_CALLER_CHUNKS * SHARED_SCRATCH_BYTES).bit_length()
"""A model of a wrapping pipeline can have chunks far larger than any real call's."""
_MAX_CUTTING_ROUNDS = 6
_MAX_CUTS_PER_ACCESS = 4
"""On average. Beyond these two, the cuts of unlike slices are spreading through the plan."""


def address(rank: Ints, buffer: Ints | int, offset: Ints | int) -> Ints:
    """One number for each byte of all ranks' buffers."""
    return (rank * (PACKETS + 1) + buffer << _OFFSET_BITS) + offset


def rank_and_buffer(addresses: Ints) -> tuple[Ints, Ints]:
    return np.divmod(addresses >> _OFFSET_BITS, PACKETS + 1)


def rows_of(owners: Ints, wanted: Ints) -> tuple[Ints, Ints]:
    """Each (i, row) for which `owners[row]` is `wanted[i]`, in order. `owners` is sorted."""
    counts = totals(owners, int(wanted.max(initial=0)) + 1)
    taken = counts[wanted]
    return np.repeat(np.arange(len(wanted)), taken), consecutive(offsets(counts)[wanted], taken)


@dataclass
class Parts(Table):
    """The parts of the steps that are not empty, in the order of their threadblocks' programs."""

    step: Ints
    """Equal among the parts of one step in one run."""
    run: Ints
    request: Ints
    offset: Ints
    length: Ints


@dataclass
class Accesses(Table):
    """What each part in turn reads, and then what it writes."""

    part: Ints
    writes: Flags
    start: Ints


class CallTables:
    """The runs of a call's operations, in program order, and the segments that they access."""

    def __init__(self, tables: PlanTables, windows: Windows, size: Size) -> None:
        self.tables, self.plan, self.chunk_bytes = tables, tables.plan, size.chunk_bytes
        self._size, self._windows = size, windows
        self.storage, first_chunk = np.array(windows).transpose(2, 0, 1)
        self._window_starts = first_chunk * size.chunk_bytes
        self._unroll()
        self._locate()
        self._cut()

    def window(self, buffer: int) -> tuple[Ints, Ints]:
        """The addresses at which each rank's input, or its output, begins and ends."""
        ranks = np.arange(self.plan.ranks)
        start = address(ranks, self.storage[:, buffer], self._window_starts[:, buffer])
        return start, start + ints([g.chunks[buffer] for g in self.plan.gpus]) * self.chunk_bytes

    def _unroll(self) -> None:
        tables, pipelines = self.tables, self.plan.pipelines
        passes, units = filled(len(tables.outer), 1), filled(len(tables.outer), 0)
        passes[tables.is_pipeline] = [pass_count(each, self.chunk_bytes) for each in pipelines]
        units[tables.is_pipeline] = [each.unit_size for each in pipelines]
        operation, number = expand(passes[tables.outer] * ~tables.is_pipeline)
        order = sort_order(tables.outer[operation], number)
        order = np.repeat(order, 1 + np.isin(operation[order], tables.barriers))
        self.operation = operation[order]
        """Of each run. A barrier runs twice: its threadblock arrives, and it departs."""
        self.block = tables.block[self.operation]
        self._unit = units[tables.outer[self.operation]]
        self._pass_start = number[order] * self._unit

    def _slice_start(self, operation: Ints, chunks: Ints, later: int = 0) -> Ints:
        number, alignment = self.tables.slice_index[operation] + later, self.plan.alignment
        units = chunks * (self.chunk_bytes // alignment)
        quotient, remainder = np.divmod(units, self.tables.slice_count[operation])
        start: Ints = (number * quotient + np.minimum(number, remainder)) * alignment
        return start

    def _locate(self) -> None:
        """Makes each step one part, and finds the address of each of its accesses."""
        plan, tables, steps = self.plan, self.tables, self.tables.steps
        run, step = rows_of(steps.operation, self.operation)
        start, stop = (self._slice_start(steps.operation, steps.chunks, end) for end in (0, 1))
        length, unit = (stop - start)[step] - self._pass_start[run], self._unit[run]
        require(length >= 0, "no length underflows")
        length = np.where(unit > 0, np.minimum(length, unit), length)
        run, step, length = run[length > 0], step[length > 0], length[length > 0]
        self.parts = Parts(np.arange(len(run)), run, steps.request[step], 0 * length, length)

        operands = tables.operands
        operation = steps.operation[operands.step]
        rank = tables.rank_of_block[tables.block[operation]]
        shares = ints([self._size.share or scratch_share(plan, g.rank) for g in plan.gpus])
        share = shares[rank] * plan.reuse_resources
        is_scratch = operands.buffer >= SCRATCH
        is_packed = is_scratch & (share > 0) & (share < self.chunk_bytes)
        start = operands.first_chunk * np.where(is_packed, share, self.chunk_bytes)
        start += self._slice_start(operation, operands.chunks)
        named = np.minimum(operands.buffer, OUTPUT)
        start += np.where(is_scratch, 0, self._window_starts[rank, named])
        buffer = np.where(is_scratch, operands.buffer, self.storage[rank, named])
        period = np.where(operands.wraps & (share > 0), share, 1 << 62)
        room = np.array([capacities(plan, self._windows, g.rank, self._size) for g in plan.gpus])

        part, operand = rows_of(operands.step, step)
        offset = start[operand] + self._pass_start[run[part]] % period[operand]
        require(offset + length[part] <= room[operands.rank, buffer][operand], "no stray access")
        bases = address(operands.rank, buffer, 0)
        self.accesses = Accesses(part, operands.writes[operand], bases[operand] + offset)

    def _cut(self) -> None:
        """Cuts the parts until no access begins or ends within another."""
        windows = [*self.window(INPUT), *self.window(OUTPUT)]
        room = _MAX_CUTS_PER_ACCESS * len(self.accesses)
        for _ in range(_MAX_CUTTING_ROUNDS):
            start = self.accesses.start
            stop = start + self.parts.length[self.accesses.part]
            bounds = np.sort(np.concatenate([start, stop, *windows]))
            self.bounds = bounds[changes(bounds)]
            """Segment s is the addresses from `bounds[s]` to `bounds[s + 1]`."""
            self.segment = np.searchsorted(self.bounds, start)
            """Of each access."""
            crossing = np.flatnonzero(self.bounds[self.segment + 1] != stop)
            if not len(crossing):
                return
            inner = np.searchsorted(self.bounds, stop[crossing]) - self.segment[crossing] - 1
            if (room := room - inner.sum()) < 0:
                break
            access = np.repeat(crossing, inner)
            cuts = self.bounds[consecutive(self.segment[crossing] + 1, inner)] - start[access]
            self._cut_at(self.accesses.part[access], cuts)
        raise UnprovedError("few cuts make the accesses equal or disjoint")

    def _cut_at(self, part: Ints, position: Ints) -> None:
        parts = self.parts
        part = np.concatenate([np.arange(len(parts)), part])
        position = np.concatenate([filled(len(parts), 0), position])
        rows = distinct(part, position)
        part, position = part[rows], position[rows]
        following = np.append(position[1:], 0)
        stop = np.where(following > 0, following, parts.length[part])
        self.parts = parts.take(part).replace(
            offset=parts.offset[part] + position, length=stop - position
        )
        new, access = rows_of(self.accesses.part, part)
        accesses = self.accesses.take(access)
        self.accesses = Accesses(new, accesses.writes, accesses.start + position[new])
