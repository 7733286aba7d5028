"""Proves with arrays that the replay of a call would find no fault and no condition.

It knows only some of the order that the replay does, and asks more of it. So it fails for some
sound calls, and it never says why a call is unsound.
"""

from functools import cached_property

import numpy as np

from msl.backends.mscclpp.plan import ExecutionPlan
from msl.backends.mscclpp.verifier.expand import PACKETS
from msl.backends.mscclpp.verifier.results import Specification
from msl.backends.mscclpp.verifier.sizes import Size
from msl.backends.mscclpp.verifier.waves.call import CallTables, rank_and_buffer
from msl.backends.mscclpp.verifier.waves.order import FENCED, RELAXED, UNFENCED, WaveOrder, spread
from msl.backends.mscclpp.verifier.waves.tables import PlanTables, UnprovedError, require
from msl.ir import values
from msl.ir.collectives import INPUT, OUTPUT, SCRATCH
from msl.ir.columns import (
    Column,
    Flags,
    Ints,
    changes,
    consecutive,
    earliest,
    expand,
    filled,
    ints,
    latest,
    offsets,
    shifted,
    sort_order,
)


class WaveProver:
    """The prover of one plan's calls."""

    def __init__(self, plan: ExecutionPlan, specification: Specification) -> None:
        self._plan, self._specification = plan, specification
        self.doubt: str | None = None
        """What could not be shown. No call is tried after that, as it would likely fail too."""

    @cached_property
    def _tables(self) -> PlanTables:
        return PlanTables(self._plan)

    def proves(self, size: Size) -> bool:
        """Whether the call is sound, asks nothing of its caller, and synchronizes all ranks."""
        if self.doubt or self._specification.root_is_open:
            return False
        try:
            _Proof(CallTables(self._tables, self._specification.windows, size), self._specification)
        except UnprovedError as error:
            self.doubt = str(error)
        return not self.doubt


class _Proof:
    """The checks of one call. Its columns list the accesses to each segment in turn, in order."""

    def __init__(self, call: CallTables, specification: Specification) -> None:
        self._call, self._plan, self._specification = call, call.plan, specification
        require(len(call.parts) > 0, "data moves")
        self._order = order = WaveOrder(call)
        self._rank_bits = np.array([1 << rank for rank in range(call.plan.ranks)], object)
        self._level = order.level[order.part]
        rows = sort_order(call.segment, self._level[call.accesses.part])
        self._segment = segment = call.segment[rows]
        accesses = call.accesses.take(rows)
        self._part, self._stores = accesses.part, accesses.writes
        self._rank, self._buffer = rank_and_buffer(accesses.start)
        is_first = changes(segment)
        self._first, self._last = latest(is_first), earliest(np.append(is_first[1:], True))
        """The first and the last access to the same segment."""
        self._writes = self._check_values()
        """The stores that change a value. The others need no order with loads."""
        self._check_order_within_call()
        self._check_order_between_calls()

    def _previous(self, marked: Flags) -> Ints:
        """For each access, the nearest marked one to its segment before it; or -1."""
        rows = shifted(latest(marked), -1)
        return np.where(rows >= self._first, rows, -1)

    def _next(self, marked: Flags) -> Ints:
        rows = np.append(earliest(marked)[1:], len(marked))
        return np.where(rows <= self._last, rows, -1)

    def _check_values(self) -> Flags:
        """A value is a set of ranks, and the offset in their inputs of the bytes that it sums."""
        call, part, stores = self._call, self._part, self._stores
        require(self._plan.inplace | ~stores | (self._buffer != INPUT), "the input is kept")
        # Each part computes a value, and each segment starts with one.
        initial = len(call.parts) + np.arange(len(call.bounds))
        ranks, origin = np.zeros(initial[-1] + 1, object), filled(initial[-1] + 1, 0)
        segment, rank, offset = self._given_segments()
        ranks[initial[segment]], origin[initial[segment]] = self._rank_bits[rank], offset

        last_store = self._previous(stores)
        held = np.where(last_store < 0, initial[self._segment], part[last_store])
        reads = np.flatnonzero(~stores)
        reads = reads[sort_order(self._level[part[reads]], part[reads])]
        term, total = held[reads], part[reads]
        for column in ranks, origin:
            spread(column, term, total, self._level[total])
        require(ranks[term] != 0, "what is read has been written")
        require(origin[term] == origin[total], "sums are of the same bytes of the inputs")
        heads = np.flatnonzero(changes(total))
        require(np.add.reduceat(ranks[term], heads) == ranks[total[heads]], "no rank counts twice")

        final = initial.copy()
        is_final = stores & (self._next(stores) < 0)
        final[self._segment[is_final]] = part[is_final]
        self._check_outputs(ranks[final], origin[final])
        changes_value: Flags = (ranks[held] != ranks[part]) | (origin[held] != origin[part])
        return stores & changes_value

    def _given_segments(self) -> tuple[Ints, Ints, Ints]:
        """The segments that the callers fill, each with its rank and its offset in the input."""
        call, gpus = self._call, self._plan.gpus
        listed = [value for gpu in gpus for value in self._specification.starts_with(gpu.rank)]
        usual = [value for gpu in gpus for value in values.inputs(gpu.rank, 0, gpu.chunks[INPUT])]
        is_absent = np.array([value is None for value in listed])
        require(is_absent | (np.array(listed, object) == np.array(usual, object)), "usual inputs")
        start, stop = call.window(INPUT)
        first = np.searchsorted(call.bounds, start)
        rank, number = expand(np.searchsorted(call.bounds, stop) - first)
        segment = first[rank] + number
        low, high = call.bounds[segment] - start[rank], call.bounds[segment + 1] - start[rank]
        base, absent = offsets((stop - start) // call.chunk_bytes)[rank], offsets(1 * is_absent)
        is_given = (
            absent[base + low // call.chunk_bytes] == absent[base - high // -call.chunk_bytes]
        )
        return segment[is_given], rank[is_given], low[is_given]

    def _check_outputs(self, ranks: Column, origin: Ints) -> None:
        """Compares the last value of each segment with the chunks of the outputs that it meets."""
        call, collective = self._call, self._specification.collective
        if collective is None:
            return
        listed = [value for gpu in self._plan.gpus for value in collective.ends_with(gpu.rank)]
        require(frozenset not in set(map(type, listed)), "results are usual sums")
        expected = np.array([value or 0 for value in listed], object)
        rank, index = expand(ints([gpu.chunks[OUTPUT] for gpu in self._plan.gpus]))
        is_defined = expected != 0
        start = (call.window(OUTPUT)[0][rank] + index * call.chunk_bytes)[is_defined]
        expected = expected[is_defined]
        first = np.searchsorted(call.bounds, start, "right") - 1
        counts = np.searchsorted(call.bounds, start + call.chunk_bytes) - first
        segment, chunk = consecutive(first, counts), expand(counts)[0]
        require(ranks[segment] == (expected >> values.INDEX_BITS)[chunk], "outputs sum their ranks")
        source = (expected % (1 << values.INDEX_BITS)).astype(np.int64) * call.chunk_bytes
        found = origin[segment] + start[chunk] - call.bounds[segment]
        require(found == source[chunk], "outputs hold their chunks")

    def _check_order_within_call(self) -> None:
        """Each packet is written once, and threads wait for it. Only a proxy does not."""
        call, part, writes, order = self._call, self._part, self._writes, self._order
        is_plain = self._buffer != PACKETS
        last_write, next_write = self._previous(writes), self._next(writes)
        rows = np.flatnonzero(is_plain & ~writes & (last_write >= 0))
        require(order.precede(part[last_write[rows]], part[rows], FENCED), "loads are fenced")
        has_waited = call.tables.forwards_by_port[call.operation[call.parts.run]]
        rows = np.flatnonzero(~is_plain & ~writes & ((call.parts.request >= 0) & ~has_waited)[part])
        require(order.precede(part[last_write[rows]], part[rows], UNFENCED), "ports send in time")
        # A write that has other accesses before the next one precedes that one through them.
        is_overwritten = is_plain & (next_write >= 0) & (~writes | np.roll(writes, -1))
        for kind, weakest, claim in (
            (self._stores, UNFENCED, "stores are in turn"),
            (~self._stores, RELAXED, "stores follow loads"),
        ):
            rows = np.flatnonzero(is_overwritten & kind)
            require(order.precede(part[rows], part[next_write[rows]], weakest), claim)

    def _of_whole_steps(self, bits: Column) -> Column:
        """For each access, the bits that all parts of its step have."""
        step = self._call.parts.step
        common: Column = np.bitwise_and.reduceat(
            bits[self._order.part], np.flatnonzero(changes(step))
        )
        return common[step[self._part]]

    def _check_order_between_calls(self) -> None:
        call, order, bits, stores = self._call, self._order, self._rank_bits, self._stores
        starts = order.starts(bits)
        require(starts[order.end] == bits.sum(), "each kernel ends after all have started")
        starts = self._of_whole_steps(starts)
        ends = self._of_whole_steps(order.ends(bits, RELAXED))
        if order.has_relaxed_signals:
            ends[stores] = self._of_whole_steps(order.ends(bits, UNFENCED))[stores]
        is_scratch = self._buffer >= SCRATCH
        is_unread = self._writes & (self._last == np.arange(len(stores)))
        require(~is_unread | (self._buffer != PACKETS), "packets are read")

        own_rank = call.tables.rank_of_block[call.block[call.parts.run]]
        is_foreign = np.where(call.parts.request < 0, own_rank, -1)[self._part] != self._rank
        if self._plan.double_scratch:
            # Every rank's call before last has ended before any kernel of this call starts.
            require(ends[is_scratch] != 0, "scratch is used before some kernel ends")
            is_foreign &= ~is_scratch
        else:
            is_last_use = is_unread | (~self._writes & (self._next(self._writes) < 0))
            rows = np.flatnonzero(is_scratch & is_last_use)
            first_write = self._first[rows]
            require(ends[rows] & starts[first_write] != 0, "the next call waits for its scratch")
        rows = np.flatnonzero(is_foreign)
        is_within = starts[rows] & ends[rows] & bits[self._rank[rows]] != 0
        require(is_within, "a rank's memory is reached only during its kernel")
