"""The event loop: threadblocks that pass pieces through bounded FIFOs over shared wires.

Each threadblock is a generator with a clock of its own. It runs ahead until it needs a time that
is not known yet. Only the wires need events in global order, because what one gives a piece
depends on the pieces that arrive later.
"""

from collections.abc import Iterator, Sequence
from heapq import heappop, heappush
from math import inf

from msl.backends.msccl.targets import PIECES_IN_FLIGHT
from msl.simulator.lumping import BlockClass, WireClass
from msl.simulator.work import Prices, Task

_Thread = Iterator[None]


class _SharedWire:
    """Shares its capacity equally among the pieces on it.

    `served` is what a piece that had been there from the start would have been given, so a piece
    is through when `served` has grown by its size.
    """

    __slots__ = "capacity", "due", "flows", "pieces", "served", "updated"

    def __init__(self, capacity: float) -> None:
        self.capacity = capacity
        self.pieces: list[tuple[float, int, int]] = []
        self.flows = 0
        self.served = self.updated = 0.0
        self.due = inf


class _Connection:
    """For each piece so far: when it begins to arrive, has arrived, and has freed its place."""

    __slots__ = "freed", "heads", "tails"

    def __init__(self) -> None:
        self.heads: list[float] = []
        self.tails: list[float] = []
        self.freed: list[float] = []


class Call:
    """Simulates `iterations`, each a list of tasks for each class. `time` is infinite for a hang.

    `starts` and `ends` have, for each class, the times of its operations in all iterations.
    """

    def __init__(
        self,
        blocks: list[BlockClass],
        wires: Sequence[WireClass],
        prices: Prices,
        iterations: list[list[list[Task]]],
    ) -> None:
        self.starts: list[list[float]] = [[] for _ in blocks]
        self.ends: list[list[float]] = [[] for _ in blocks]
        self._blocks, self._prices, self.iterations = blocks, prices, iterations
        self._connections = [_Connection() for _ in blocks]  # indexed by the sender
        self._sleepers: list[list[int]] = [[] for _ in blocks]  # woken when an operation ends
        self._needs_peer = [False] * len(blocks)
        self._wires = [_SharedWire(prices.capacity(w.bandwidth, w.is_network)) for w in wires]
        self._crossed: list[list[tuple[int, int]]] = [[] for _ in blocks]
        for number, wire in enumerate(wires):
            for block, flows in wire.flows:
                self._crossed[block].append((number, flows))
        self._wires_left = [0] * len(blocks)
        self._through = [0.0] * len(blocks)
        self._events: list[tuple[float, int, float]] = []  # a piece of a class, or ~wire
        self._runnable = list(range(len(blocks)))
        self._run([self._thread(block) for block in range(len(blocks))])
        finished = all(
            len(ends) == len(block.operations) * len(iterations)
            for block, ends in zip(blocks, self.ends, strict=True)
        )
        self.time = max((ends[-1] for ends in self.ends if ends), default=0.0) if finished else inf

    def _run(self, threads: list[_Thread]) -> None:
        runnable, events, wires = self._runnable, self._events, self._wires
        crossed, wires_left, through = self._crossed, self._wires_left, self._through
        while True:
            while runnable:
                next(threads[runnable.pop()], None)
            if not events:
                return
            now, who, size = heappop(events)
            if who >= 0:
                for number, flows in crossed[who]:
                    wire = wires[number]
                    if wire.flows:
                        wire.served += (now - wire.updated) * wire.capacity / wire.flows
                    wire.updated = now
                    wire.flows += flows
                    heappush(wire.pieces, (wire.served + size, who, flows))
                    due = now + (wire.pieces[0][0] - wire.served) * wire.flows / wire.capacity
                    if due < wire.due:  # if it is later, the pending event finds that out
                        wire.due = due
                        heappush(events, (due, ~number, 0.0))
                continue
            wire = wires[~who]
            if now != wire.due:
                continue
            pieces, wire.due = wire.pieces, inf
            wire.served += (now - wire.updated) * wire.capacity / wire.flows
            wire.updated = now
            while pieces:
                due = now + (pieces[0][0] - wire.served) * wire.flows / wire.capacity
                if due > now * (1 + 1e-12):
                    wire.due = due
                    heappush(events, (due, who, 0.0))
                    break
                _, block, flows = heappop(pieces)
                wire.flows -= flows
                wires_left[block] -= 1
                if not wires_left[block]:
                    through[block] = now
                    runnable.append(block)

    def _thread(self, me: int) -> _Thread:
        block, prices = self._blocks[me], self._prices
        upstream, downstream = block.upstream, block.downstream
        inward, outward = self._connections[upstream], self._connections[me]
        heads, tails, freed = inward.heads, inward.tails, outward.freed
        latency, latency_back = (
            prices.latency(each.latency, each.leaves_node)
            for each in (block, self._blocks[upstream])
        )
        overhead, wait = prices.costs.overhead, prices.calibration.wait
        runnable, needs_peer, all_ends = self._runnable, self._needs_peer, self.ends
        starts, ends, sleepers = self.starts[me], all_ends[me], self._sleepers[me]
        wires = len(self._crossed[me])
        clock, received, needs_freed = 0.0, 0, -PIECES_IN_FLIGHT[prices.protocol]
        for iteration, tasks in enumerate(self.iterations):
            for waits, receives, sends, pieces in tasks[me]:
                if waits:
                    for other, position in waits:
                        position += iteration * len(tasks[other])
                        while len(all_ends[other]) <= position:
                            self._sleepers[other].append(me)
                            yield
                        if all_ends[other][position] > clock:
                            clock = all_ends[other][position]
                    clock += wait
                began = None
                for size, busy, grain in pieces:
                    if receives:
                        while len(heads) <= received:
                            needs_peer[me] = True
                            yield
                        if heads[received] > clock:
                            clock = heads[received]
                    if sends:
                        if needs_freed >= 0:
                            while len(freed) <= needs_freed:
                                needs_peer[me] = True
                                yield
                            if freed[needs_freed] > clock:
                                clock = freed[needs_freed]
                        needs_freed += 1
                        outward.heads.append(clock + grain + latency)
                        if needs_peer[downstream]:
                            needs_peer[downstream] = False
                            runnable.append(downstream)
                    if began is None:
                        began = clock
                    if sends and wires:
                        self._wires_left[me] = wires
                        heappush(self._events, (clock + overhead, me, size))
                        yield
                        clock = max(clock + busy, self._through[me])
                    else:
                        clock += busy
                    if receives:
                        while len(tails) <= received:
                            needs_peer[me] = True
                            yield
                        if tails[received] + grain > clock:
                            clock = tails[received] + grain
                        received += 1
                        inward.freed.append(clock + latency_back)
                        if needs_peer[upstream]:
                            needs_peer[upstream] = False
                            runnable.append(upstream)
                    if sends:
                        outward.tails.append(clock + latency)
                        if needs_peer[downstream]:
                            needs_peer[downstream] = False
                            runnable.append(downstream)
                starts.append(clock if began is None else began)
                ends.append(clock)
                if sleepers:
                    runnable += sleepers
                    sleepers.clear()
