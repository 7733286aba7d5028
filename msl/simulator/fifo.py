"""The timing model of a two-sided schedule: threadblocks that pass pieces through bounded FIFOs.

Each threadblock is a generator with a clock of its own. It runs ahead until it needs a time that
is not known yet. Only the wires need events in global order, because what one gives a piece
depends on the pieces that arrive later.
"""

from collections.abc import Iterator, Sequence
from heapq import heappop, heappush
from math import inf, isclose
from typing import NamedTuple

from msl.backends.msccl.execution import connect
from msl.backends.msccl.hazards import network_hang
from msl.backends.msccl.targets import (
    MAX_ITERATIONS,
    PIECES_IN_FLIGHT,
    MscclTarget,
    Pieces,
    collective_name,
    cut_into_pieces,
)
from msl.ir.collectives import blocks_in_size
from msl.ir.operations import Operations
from msl.ir.schedule import ADD, READS_SRC, RECEIVES, SENDS, Schedule
from msl.simulator.costs import BYTES_PER_MICROSECOND, Prices, costs_of
from msl.simulator.network import find_routes
from msl.simulator.symmetry import BlockClass, Lumped, Operation, WireClass, lump
from msl.topology import Topology
from msl.topology.machine import Calibration
from msl.topology.topology import resident_threadblocks

_HANDED_ON = {"Simple": 0.5, "LL": 0.0, "LL128": 0.0}
"""The share of a piece that a receiver must wait for. Simple has two slices; the others flag each
line, so one pass of the threads is enough."""


class Piece(NamedTuple):
    bytes: float
    busy: float
    """The threadblock's time for it, if nothing holds it up."""
    grain: float
    """The time for the first part that can be handed on, and also for the last."""


class Task(NamedTuple):
    """An operation in one iteration."""

    waits: tuple[tuple[int, int], ...]
    receives: bool
    sends: bool
    pieces: tuple[Piece, ...]


class FifoPrices(Prices):
    def can_fill(self, wire: WireClass) -> bool:
        demand = sum(flows for _, flows in wire.flows) * self.costs.send_rate
        return demand * BYTES_PER_MICROSECOND > self.capacity(wire.bandwidth, wire.is_network)

    def tasks(self, blocks: list[BlockClass], chunk: float, per_piece: int) -> list[list[Task]]:
        """One iteration of every class, on `chunk` bytes of each chunk."""
        known: dict[tuple[int, ...], tuple[bool, bool, tuple[Piece, ...]]] = {}

        def task(operation: Operation) -> Task:
            if (shape := operation[:3]) not in known:
                whole, rest = divmod(operation.chunks, per_piece)
                pieces = (self._piece(operation, per_piece * chunk),) * whole
                pieces += (self._piece(operation, rest * chunk),) * bool(rest)
                known[shape] = bool(RECEIVES[operation.type]), bool(SENDS[operation.type]), pieces
            return Task(operation.waits, *known[shape])

        return [[task(operation) for operation in block.operations] for block in blocks]

    def _piece(self, operation: Operation, size: float) -> Piece:
        machine, costs, kind = self.calibration, self.costs, operation.type
        if not (SENDS[kind] or RECEIVES[kind]):
            operands = operation.fused_steps + (kind == ADD)
            busy = operands * size / (machine.local_rate * BYTES_PER_MICROSECOND)
            return Piece(size, machine.local_overhead + busy, 0.0)
        # A fused step makes one pass over the data, at the pace of its slower half.
        per_byte = max(int(SENDS[kind]) / costs.send_rate, int(RECEIVES[kind]) / costs.recv_rate)
        per_byte += int(RECEIVES[kind] and READS_SRC[kind]) / machine.local_rate / 2
        per_byte /= BYTES_PER_MICROSECOND
        whole, grain = (max(n, costs.least_bytes) for n in (size, size * _HANDED_ON[self.protocol]))
        return Piece(size, costs.overhead + whole * per_byte, costs.overhead + grain * per_byte)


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
        prices: FifoPrices,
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


_PIECES_IN_A_RUN = 24_000
_USUAL_ITERATIONS, _MAX_ITERATIONS = 16, 128
_STEADY = 0.01


class Timing:
    """Times are those of the threadblocks, without the launch.

    A call of more than `simulated_iterations` is simulated until its pace is steady, and goes on
    at that pace.
    """

    def __init__(self, lumped: Lumped, prices: FifoPrices, shares_wires: bool = True) -> None:
        self.lumped, self.prices = lumped, prices
        self._wires = self._limiting_wires() if shares_wires else []
        pieces = sum(op.chunks for block in lumped.blocks for op in block.operations)
        self._affordable = max(2, _PIECES_IN_A_RUN // (pieces + 1))
        self.simulated_iterations = min(_USUAL_ITERATIONS, self._affordable)
        self._times: dict[Pieces, float] = {}

    def time(self, cut: Pieces) -> float:
        if cut.iterations <= self.simulated_iterations:
            return self._simulated(cut)
        if self._full(self.simulated_iterations, cut.chunk_bytes) == inf:
            return inf
        known = self._settled(cut)
        if cut.iterations <= known:
            return self._simulated(cut)
        rest = cut.iterations - 1 - known + cut.last_chunk_bytes / cut.chunk_bytes
        return self._full(known, cut.chunk_bytes) + rest * self._pace(known, cut.chunk_bytes)

    def _settled(self, cut: Pieces) -> int:
        """Doubles the iterations while the pace still changes; FIFOs can take long to fill."""
        known, most = self.simulated_iterations, min(self._affordable, _MAX_ITERATIONS)
        while known < cut.iterations and 2 * known <= most:
            before, now = (self._pace(n, cut.chunk_bytes) for n in (known // 2, known))
            if isclose(before, now, rel_tol=_STEADY):
                break
            known *= 2
        return known

    def _pace(self, iterations: int, chunk_bytes: int) -> float:
        """The time that each of the second half of `iterations` adds."""
        half = iterations // 2
        added = self._full(iterations, chunk_bytes) - self._full(half, chunk_bytes)
        least = self.least_time(Pieces(1, chunk_bytes, chunk_bytes, 1))
        return max(added / (iterations - half), least)

    def _full(self, iterations: int, chunk_bytes: int) -> float:
        return self._simulated(Pieces(iterations, chunk_bytes, chunk_bytes, 1))

    def call(self, cut: Pieces) -> Call:
        full = [self.tasks(cut.chunk_bytes, 1)] * (cut.iterations - 1) if cut.iterations > 1 else []
        last = self.tasks(cut.last_chunk_bytes, cut.chunks_per_piece)
        return Call(self.lumped.blocks, self._wires, self.prices, [*full, last])

    def tasks(self, chunk_bytes: int, chunks_per_piece: int) -> list[list[Task]]:
        return self.prices.tasks(self.lumped.blocks, chunk_bytes, chunks_per_piece)

    def least_time(self, cut: Pieces) -> float:
        """The work of the busiest threadblock or wire, which no simulation can undercut."""
        loops = cut.iterations - 1 + cut.last_chunk_bytes / max(1, cut.chunk_bytes)
        busiest = max(
            (
                sum(piece.busy for task in tasks for piece in task.pieces)
                for tasks in self.tasks(cut.chunk_bytes, cut.chunks_per_piece)
            ),
            default=0.0,
        )
        sent = [
            sum(op.chunks for op in block.operations if SENDS[op.type]) * cut.chunk_bytes
            for block in self.lumped.blocks
        ]
        crossings = (
            sum(sent[block] * flows for block, flows in wire.flows) / self._capacity(wire)
            for wire in self._wires
        )
        return loops * max([busiest, *crossings])

    def _simulated(self, cut: Pieces) -> float:
        if cut not in self._times:
            self._times[cut] = self.call(cut).time
        return self._times[cut]

    def _limiting_wires(self) -> list[WireClass]:
        """Of the wires that carry the same flows, the narrowest; and only if they can fill it."""
        narrowest: dict[tuple[tuple[int, int], ...], WireClass] = {}
        for wire in sorted(filter(self.prices.can_fill, self.lumped.wires), key=self._capacity):
            narrowest.setdefault(wire.flows, wire)
        return list(narrowest.values())

    def _capacity(self, wire: WireClass) -> float:
        return self.prices.capacity(wire.bandwidth, wire.is_network)


class Placed:
    """Sizes are bytes as nccl-tests prints them."""

    def __init__(
        self, schedule: Schedule, operations: Operations, target: MscclTarget, topology: Topology
    ) -> None:
        self.schedule, self.operations, self.target = schedule, operations, target
        self.collective = collective_name(schedule.coll)
        self.resident_blocks = resident_threadblocks(topology)
        self.connections = connect(schedule)
        self.routes = find_routes(schedule, operations, topology)
        self.lumped = lump(operations, self.connections, self.routes)
        self.blocks_in_size = blocks_in_size(self.collective, schedule.ranks)
        self.chunks_in_size = schedule.chunks_per_loop * self.blocks_in_size
        self.peak_threadblocks = schedule.peak_threadblocks()
        crosses_nodes = bool(self.routes.leaves_node.any())
        self._network_hang = crosses_nodes and network_hang(schedule.protocol, schedule.coll)
        self.price_with(costs_of(topology))

    def price_with(self, calibration: Calibration) -> None:
        self.prices = FifoPrices(calibration, self.schedule.protocol)
        self.timing = Timing(self.lumped, self.prices)
        self.unshared = Timing(self.lumped, self.prices, shares_wires=False)
        """As if every connection had wires of its own, and of any width."""

    def cut(self, size: int) -> Pieces:
        return cut_into_pieces(self.schedule, self.target, max(1, -(-size // self.chunks_in_size)))

    def other_hang(self, size: int) -> str | None:
        """Why the call hangs, if for a cause that the simulation does not see."""
        if self.cut(size).iterations > MAX_ITERATIONS and len(self.operations.wait_owner):
            return f"it needs over {MAX_ITERATIONS:,} loop iterations"
        return self._network_hang or None

    def time(self, size: int) -> float:
        return inf if self.other_hang(size) else self.prices.call(self.timing.time(self.cut(size)))

    def floor(self, size: int) -> float:
        return self.prices.call(self.timing.least_time(self.cut(size)))
