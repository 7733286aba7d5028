"""A call's happens-before order as columns of edges, each of which `progress` would also find.

A node is a kernel's start or end, a gate at which a block's threads meet, the beginning or the
completion of a request to a port, an entry, or a part. An edge between two parts joins equal
positions, so a path between two parts on one segment orders their accesses byte by byte.
"""

from functools import cached_property
from itertools import pairwise

import numpy as np

from msl.backends.mscclpp.limits import MAX_OPERATION_SPANS
from msl.backends.mscclpp.verifier.expand import PACKETS
from msl.backends.mscclpp.verifier.waves.call import CallTables, rank_and_buffer, rows_of
from msl.backends.mscclpp.verifier.waves.tables import require
from msl.ir.columns import (
    Column,
    Flags,
    Ints,
    changes,
    consecutive,
    earliest,
    filled,
    grouped,
    ints,
    latest,
    offsets,
    sort_order,
    totals,
)

FENCED, UNFENCED, RELAXED = range(3)
"""The strength of an edge: between gates, to or from a part, or by a relaxed signal."""

_GATE, _ENTRY, _BEGUN, _PROXY_PART, _COMPLETE, _STAGES = MAX_OPERATION_SPANS + np.arange(6)
"""The nodes of one run of an operation happen in this order, after a stage for each own step."""

_BITS_PER_PASS = 2048
"""In a search for paths. It bounds the memory of each node's set."""

_MIN_RUNS_PER_WAVE = 8
"""With fewer on average, the replay is quicker."""


def spread(bits: Column, source: Ints, target: Ints, level: Ints) -> None:
    """Adds to the bits of each target those of its sources. Edges come by level and target."""
    first = np.flatnonzero(changes(target))
    targets, bounds = target[first], np.append(first, len(target))
    own = bits[targets]
    has_own = own.astype(bool)  # the others can share an integer with their one source
    for low, high in pairwise([*np.flatnonzero(changes(level[first])).tolist(), len(first)]):
        start, stop = bounds[low], bounds[high]
        union = np.bitwise_or.reduceat(bits[source[start:stop]], first[low:high] - start)
        np.bitwise_or(union, own[low:high], out=union, where=has_own[low:high])
        bits[targets[low:high]] = union


def _neighbours(order: Ints, *keys: Ints) -> tuple[Ints, Ints]:
    """The rows that are next to each other in `order` and have the same keys."""
    continues = np.flatnonzero(~changes(*(key[order] for key in keys)))
    return order[continues - 1], order[continues]


def _components(nodes: int, one: Ints, other: Ints) -> Ints:
    """For each node, the lowest that undirected edges join it to. SciPy takes longer to import."""
    lowest = np.arange(nodes)
    while (is_apart := lowest[one] != lowest[other]).any():
        one, other = lowest[one[is_apart]], lowest[other[is_apart]]
        np.minimum.at(lowest, np.maximum(one, other), np.minimum(one, other))
        while (lowest[lowest] != lowest).any():
            lowest = lowest[lowest]
    return lowest


class WaveOrder:
    """The order of a call that is balanced, cannot hang, and leaves no wait's signal in doubt."""

    def __init__(self, call: CallTables) -> None:
        self._call, tables = call, call.tables
        self._edges: list[tuple[Ints, Ints, int]] = []
        self._blockers: list[tuple[Ints, Ints]] = [
            _neighbours(np.arange(len(call.block)), call.block)
        ]
        """Pairs of runs, of which the second cannot end before the first."""
        self._hops: list[tuple[Ints, Ints]] = []
        """Fenced ways from a node of one chain to a node of another."""
        self._run, entry = rows_of(tables.entries.operation, call.operation)
        self._entries = tables.entries.take(entry)
        self._add_gates()
        self._add_barriers()
        self._add_entries()
        self._add_queues()
        self._add_signals()
        self._add_parts()
        self._sort_edges()

    def _add_gates(self) -> None:
        """Each threadblock is a chain of gates, numbered consecutively."""
        call, ranks = self._call, self._call.plan.ranks
        rank = call.tables.rank_of_block
        self._meets = call.tables.meets[call.operation]
        bounds = offsets(totals(call.block, len(rank), self._meets) + 2)
        self._chain = np.repeat(np.arange(len(rank)), np.diff(bounds))
        """Of each gate, and then of each request's two nodes."""
        self._gate = np.cumsum(self._meets) + 2 * call.block
        """The last gate before each run's entries."""
        self._first_gates, self._last_gates = bounds[:-1], bounds[1:] - 1
        self._first_entry = bounds[-1] + 2 * self._entries.is_request.sum()
        first_part = self._first_entry + len(self._entries)
        self.part = first_part + np.arange(len(call.parts))
        """The node of each part, and likewise of each kernel's start and end."""
        self.start = first_part + len(call.parts) + np.arange(ranks)
        self.end = self.start + ranks
        self._edges += [
            (self.start, self.end, FENCED),
            (self.start[rank], self._first_gates, FENCED),
            (self._last_gates, self.end[rank], FENCED),
        ]

    def _add_barriers(self) -> None:
        """The first threadblock of a meeting departs after all arrive, and the others after it."""
        call = self._call
        arrivals = np.flatnonzero(np.isin(call.operation, call.tables.barriers))[::2]
        barriers = [call.plan.operations[number] for number in call.operation[arrivals].tolist()]
        rank = ints([barrier.rank for barrier in barriers])
        number = ints([barrier.barrier_id for barrier in barriers])
        size = ints([barrier.barrier_size for barrier in barriers])
        order = np.flatnonzero(size > 1)
        order = order[sort_order(number[order], call.block[arrivals[order]])]
        arrivals, rank, number, size = (each[order] for each in (arrivals, rank, number, size))
        turn = np.arange(len(order)) - latest(changes(number, call.block[arrivals]))
        meeting, first = grouped(rank, number, turn)
        require(np.bincount(meeting)[meeting] == size, "barriers are complete")
        leader = arrivals[first[meeting]] + 1
        follows = leader != arrivals + 1
        for earlier, later in (arrivals, leader), (leader[follows], arrivals[follows] + 1):
            self._blockers.append((earlier, later))
            self._edges.append((self._gate[earlier], self._gate[later], FENCED))

    def _add_entries(self) -> None:
        """An entry needs a node only from a wait to a later signal or request of its thread.

        One before any wait is as good as at the gate before, and a last wait at the gate after.
        """
        gate, thread, waits = self._gate[self._run], self._entries.thread, self._entries.waits
        order = sort_order(gate, thread)
        is_first = changes(gate[order], thread[order])
        follows_wait, precedes_other = np.empty((2, len(order)), bool)
        follows_wait[order] = latest(waits[order]) >= latest(is_first)
        precedes_other[order] = earliest(~waits[order]) <= earliest(np.roll(is_first, -1))
        self._own_entries = own = np.flatnonzero(follows_wait & precedes_other)
        self._entry = gate + follows_wait
        """The node of each entry."""
        self._entry[own] = self._first_entry + own
        self._add_lanes(self._entry[own], gate[own], FENCED, thread[own])

    def _in_program_order(self, earlier: Ints, later: Ints) -> Flags:
        """Whether one entry surely comes after another that is listed before it."""
        one, other, thread = self._run[earlier], self._run[later], self._entries.thread
        is_after = (self._gate[one] < self._gate[other]) | (thread[earlier] == thread[later])
        result: Flags = is_after & (self._call.block[one] == self._call.block[other])
        return result

    def _add_queues(self) -> None:
        """Requests that one threadblock surely queues in turn, on its own channel, are a chain."""
        entries = self._entries
        requests = np.flatnonzero(entries.is_request)
        self._requests = requests = requests[sort_order(entries.counter[requests])]
        channel, block = entries.counter[requests], self._call.block[self._run[requests]]
        is_new = changes(channel)
        is_shared = np.isin(channel, channel[~is_new & changes(block)])
        is_new[1:] |= is_shared[1:] | ~self._in_program_order(requests[:-1], requests[1:])
        begun = len(self._chain) + 2 * np.arange(len(requests))
        self._begun = filled(len(entries), -1)
        self._begun[requests] = begun
        chains = len(self._first_gates) + np.cumsum(is_new) - 1
        self._chain = np.append(self._chain, np.repeat(chains, 2))
        gate, flushes = self._gate[self._run[requests]], entries.flushes[requests]
        flushed = begun[flushes] + 1, gate[flushes] + 1
        self._hops += [(gate, begun), flushed]
        self._edges += [
            (*_neighbours(np.arange(len(self._chain)), self._chain), FENCED),
            (self._entry[requests], begun, FENCED),
            (*flushed, FENCED),
        ]

    def _add_lanes(self, node: Ints, gate: Ints, strength: int, *lane: Ints) -> None:
        """Puts each node after its gate, before the next gate, and in order within its lane."""
        earlier, later = _neighbours(sort_order(gate, *lane), gate, *lane)
        is_first, is_last = np.ones((2, len(node)), bool)
        is_first[later] = is_last[earlier] = False
        self._edges += [
            (gate[is_first], node[is_first], strength),
            (node[earlier], node[later], strength),
            (node[is_last], gate[is_last] + 1, strength),
        ]

    def _add_signals(self) -> None:
        """The n-th wait on a counter follows its n-th signal, as both are in one order."""
        entries, gate = self._entries, self._gate[self._run]
        signals, waits = (
            rows[sort_order(entries.counter[rows])]
            for rows in (np.flatnonzero(entries.raises), np.flatnonzero(entries.waits))
        )
        counter = entries.counter[waits]
        require(np.array_equal(entries.counter[signals], counter), "counters are balanced")
        require(self._in_program_order(*_neighbours(waits, entries.counter)), "waits are in turn")
        on_chain = np.where(entries.is_request, self._begun + 1, gate)
        earlier, later = _neighbours(signals, entries.counter)
        is_chained = self._chain[on_chain[earlier]] == self._chain[on_chain[later]]
        is_in_turn = entries.is_request[later] | self._in_program_order(earlier, later)
        require(is_chained & is_in_turn, "signals are in turn")

        counted = np.arange(len(waits)) - self._call.tables.initial_counts[counter]
        is_awaited = counted >= np.searchsorted(counter, counter)
        signals, waits = signals[counted[is_awaited]], waits[is_awaited]
        self._blockers.append((self._run[signals], self._run[waits]))
        node = np.where(entries.is_request, on_chain, self._entry)
        is_relaxed = entries.is_relaxed[signals] | entries.is_relaxed[waits]
        for strength, taken in (FENCED, ~is_relaxed), (RELAXED, is_relaxed):
            self._edges.append((node[signals[taken]], self._entry[waits[taken]], strength))
        self._hops.append((on_chain[signals[~is_relaxed]], gate[waits[~is_relaxed]] + 1))

    def _add_parts(self) -> None:
        call, parts, accesses = self._call, self._call.parts, self._call.accesses
        by_proxy = parts.request >= 0
        own, asked = np.flatnonzero(~by_proxy), np.flatnonzero(by_proxy)
        self._before = (self._gate - self._meets)[parts.run]
        """The node on a chain that each part follows. The next one follows the part."""
        entry = np.searchsorted(self._run, parts.run[asked]) + parts.request[asked]
        self._before[asked] = begun = self._begun[entry]
        self._edges += [
            (begun, self.part[asked], UNFENCED),
            (self.part[asked], begun + 1, UNFENCED),
        ]
        self._stride = call.tables.stride[call.operation[parts.run]]
        lane = self._stride[own], parts.offset[own], parts.length[own]
        self._add_lanes(self.part[own], self._before[own], UNFENCED, *lane)

        is_packet = rank_and_buffer(accesses.start)[1] == PACKETS
        stores = is_packet & accesses.writes
        require(np.bincount(call.segment[stores]) <= 1, "packets are written once")
        writer_of = filled(len(call.bounds), -1)
        writer_of[call.segment[stores]] = accesses.part[stores]
        loads = is_packet & ~accesses.writes & ~by_proxy[accesses.part]
        writer, reader = writer_of[call.segment[loads]], accesses.part[loads]
        require(writer >= 0, "awaited packets are written")
        self._blockers.append((parts.run[writer], parts.run[reader]))
        self._edges.append((self.part[writer], self.part[reader], UNFENCED))

    def _waves(self) -> Ints:
        """For each run, the length of the longest series of runs that it has to wait for."""
        runs = len(self._call.operation)
        source, target = map(np.concatenate, zip(*self._blockers, strict=True))
        successors, counts = target[sort_order(source)], totals(source, runs)
        first, blockers, wave = offsets(counts), totals(target, runs), filled(runs, 0)
        ready = np.flatnonzero(blockers == 0)
        for number in range(1, 1 + runs // _MIN_RUNS_PER_WAVE):
            if not len(ready):
                break
            wave[ready] = number
            reached = successors[consecutive(first[ready], counts[ready])]
            np.subtract.at(blockers, reached, 1)
            ready = np.sort(reached[blockers[reached] == 0])
            ready = ready[changes(ready)]
        require(wave > 0, "the call ends, in few waves")
        return wave

    def _sort_edges(self) -> None:
        parts, requests = self._call.parts, self._requests
        base = _STAGES * self._waves()
        self.level = level = filled(self.end[-1] + 1, 0)
        """Of each node. Every edge leads to a higher one."""
        level[self._first_gates] = 1
        level[self._gate[self._meets]] = base[self._meets] + _GATE
        level[self._entry[self._own_entries]] = base[self._run[self._own_entries]] + _ENTRY
        level[self._begun[requests]] = base[self._run[requests]] + _BEGUN
        level[self._begun[requests] + 1] = base[self._run[requests]] + _COMPLETE
        turn = parts.step - parts.step[latest(changes(parts.run))]
        level[self.part] = base[parts.run] + np.where(parts.request < 0, turn, _PROXY_PART)
        level[self._last_gates] = base.max(initial=0) + _STAGES
        level[self.end] = base.max(initial=0) + _STAGES + 1
        sources, targets, strengths = zip(*self._edges, strict=True)
        source, target = np.concatenate(sources), np.concatenate(targets)
        strength = np.repeat(np.array(strengths, np.int8), [len(each) for each in sources])
        self._edges.clear()
        order = sort_order(level[target], target)
        self._source, self._target, self._strength = source[order], target[order], strength[order]

    @property
    def has_relaxed_signals(self) -> bool:
        return bool((self._strength == RELAXED).any())

    def starts(self, rank_bits: Column) -> Column:
        """For each node, the ranks whose kernels start before it."""
        bits = np.zeros(len(self.level), rank_bits.dtype)
        bits[self.start] = rank_bits
        spread(bits, self._source, self._target, self.level[self._target])
        return bits

    def ends(self, rank_bits: Column, weakest: int) -> Column:
        """For each node, the ranks whose kernels end after it."""
        bits = np.zeros(len(self.level), rank_bits.dtype)
        bits[self.end] = rank_bits
        source, target = self._edges_up_to(weakest)
        order = sort_order(-self.level[source], source)
        spread(bits, target[order], source[order], self.level[source[order]])
        return bits

    def _edges_up_to(self, weakest: int) -> tuple[Ints, Ints]:
        is_taken = self._strength <= weakest
        return self._source[is_taken], self._target[is_taken]

    def precede(self, earlier: Ints, later: Ints, weakest: int) -> bool:
        """Whether each part precedes the other on its segment, by no edge below `weakest`."""
        parts, chain = self._call.parts, self._chain
        first, second = self._before[earlier] + 1, self._before[later]
        in_one_thread = (self._stride[earlier] == self._stride[later]) & (parts.request[later] < 0)
        in_one_thread &= parts.offset[earlier] == parts.offset[later]
        holds = (chain[first] == chain[second]) & ((first <= second) | in_one_thread)
        holds |= earlier == later
        rest = np.flatnonzero(~holds)
        rest = rest[~self._is_one_hop(first[rest], second[rest])]
        if not len(rest):
            return True
        if weakest != FENCED:
            first, second = self.part[earlier], self.part[later]
        return self._have_paths(first[rest], second[rest], weakest)

    def _is_one_hop(self, first: Ints, second: Ints) -> Flags:
        """Whether the next hop from the chain of `first` to that of `second` comes in time."""
        source, target = map(np.concatenate, zip(*self._hops, strict=True))
        if not len(source):
            return np.zeros(len(first), bool)
        chain = self._chain
        keys = chain[target] * len(chain) + source
        order = np.argsort(keys)
        found = np.searchsorted(keys[order], chain[second] * len(chain) + first)
        hop = order[np.minimum(found, len(order) - 1)]
        leaves = (chain[source[hop]] == chain[first]) & (first <= source[hop])
        result: Flags = leaves & (chain[target[hop]] == chain[second]) & (target[hop] <= second)
        return result

    @cached_property
    def _component(self) -> Ints:
        """Equal among nodes that a path joins. Only the kernels' starts and ends have none."""
        chain = np.concatenate(
            [self._chain, self._call.block[self._run], self._chain[self._before]]
        )
        is_inner = np.maximum(self._source, self._target) < len(chain)
        one, other = chain[self._source[is_inner]], chain[self._target[is_inner]]
        component: Ints = _components(int(chain.max()) + 1, one, other)[chain]
        return component

    def _have_paths(self, first: Ints, second: Ints, weakest: int) -> bool:
        """Gives each `first` a bit, and spreads it. Different components use the same bits."""
        component = self._component[first]
        if (component != self._component[second]).any():
            return False
        origin, rows = grouped(component, self.level[first], first)
        number = (np.arange(len(rows)) - latest(changes(component[rows])))[origin]
        source, target = self._edges_up_to(weakest)
        level = self.level[target]
        for lowest in range(0, number.max() + 1, _BITS_PER_PASS):
            taken = np.flatnonzero((lowest <= number) & (number < lowest + _BITS_PER_PASS))
            bits = np.zeros(len(self.level), object)
            bits[first[taken]] = own = 1 << (number[taken] - lowest).astype(object)
            levels = self.level[first[taken]].min(), self.level[second[taken]].max()
            edges = slice(*np.searchsorted(level, levels, "right"))
            spread(bits, source[edges], target[edges], level[edges])
            if not (bits[second[taken]] & own).all():
                return False
        return True
