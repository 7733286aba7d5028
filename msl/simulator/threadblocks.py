"""The event simulation of one call by threadblocks that pass pieces through bounded FIFOs."""

from collections.abc import Sequence
from functools import lru_cache
from math import inf
from typing import NamedTuple

from msl.ir.columns import ints, totals
from msl.ir.schedule import ADD, READS_SRC, RECEIVES, SENDS
from msl.simulator.costs import BYTES_PER_MICROSECOND, Prices
from msl.simulator.network import Crossing, Thread, WireQueue
from msl.simulator.symmetry import BlockClass, WireClass

_FIRST_SLICE_SHARE = {"Simple": 0.5, "LL": 0.0, "LL128": 0.0}
"""The share of a piece that a receiver must wait for before it can begin. Simple sends a piece as
two slices. The others flag each line, so one pass of the threads is enough."""


class Piece(NamedTuple):
    """The data that takes one slot of a FIFO, and the time that a threadblock spends on it."""

    bytes: float
    """Its load on the wires. Between nodes, that includes the NIC's time for a message."""
    busy: float
    """The threadblock's time for the whole piece, if nothing holds it up."""
    grain: float
    """The time for the first part that can be forwarded, and also for the last."""
    delay: float = 0.0
    """What it adds to its route's latency."""


class Task(NamedTuple):
    """What the operations of one shape do in one loop iteration."""

    receives: bool
    sends: bool
    pieces: tuple[Piece, ...]
    busy: float
    sent: float
    """The sums over its pieces."""


class _Shape(NamedTuple):
    """All that an operation's cost depends on, besides the size and the prices."""

    type: int
    chunks: int
    fused_steps: int
    crossing: Crossing | None


class Programs:
    """The operations of each class of threadblocks, sorted into the few shapes that need pricing.

    `operations[block]` has the waits and the number of the shape of each, and `counts[block]` how
    many of each shape there are.
    """

    def __init__(self, blocks: list[BlockClass]) -> None:
        self.blocks = blocks
        numbers: dict[tuple[int, int, int, Crossing | None], int] = {}
        self.operations = [
            [
                (waits, numbers.setdefault((kind, chunks, fused, block.crossing), len(numbers)))
                for kind, chunks, fused, waits in block.operations
            ]
            for block in blocks
        ]
        self._shapes = list(map(_Shape._make, numbers))
        cells = [
            block * len(numbers) + shape
            for block, own in enumerate(self.operations)
            for _, shape in own
        ]
        self.counts = totals(ints(cells), len(blocks) * len(numbers)).reshape(
            len(blocks), len(numbers)
        )
        self.chunks = int(self.counts.sum(axis=0) @ ints([each.chunks for each in self._shapes]))

    def tasks(self, prices: Prices, chunk_bytes: float, chunks_per_piece: int) -> list[Task]:
        """Each shape's task in a loop iteration that handles `chunk_bytes` of each chunk."""
        return [_task(shape, prices, chunk_bytes, chunks_per_piece) for shape in self._shapes]


@lru_cache(maxsize=4096)
def _task(shape: _Shape, prices: Prices, chunk_bytes: float, chunks_per_piece: int) -> Task:
    """Kept, as the tuner prices each number of instances at the same few sizes of chunk."""
    full_pieces, rest = divmod(shape.chunks, chunks_per_piece)
    pieces = (_piece(shape, prices, chunks_per_piece * chunk_bytes),) * full_pieces
    if rest:
        pieces += (_piece(shape, prices, rest * chunk_bytes),)
    busy, sends = sum(piece.busy for piece in pieces), bool(SENDS[shape.type])
    sent = sum(piece.bytes for piece in pieces) if sends else 0.0
    return Task(bool(RECEIVES[shape.type]), sends, pieces, busy, sent)


def _piece(operation: _Shape, prices: Prices, size: float) -> Piece:
    machine, costs, kind = prices.calibration, prices.costs, operation.type
    if not (SENDS[kind] or RECEIVES[kind]):
        operands = operation.fused_steps + 1 if kind == ADD else operation.fused_steps
        busy = operands * size / (machine.local_rate * BYTES_PER_MICROSECOND)
        return Piece(size, machine.local_overhead + busy, 0.0)
    # A fused step makes one pass over the data, at the pace of its slower half.
    sending = 1 / costs.send_rate if SENDS[kind] else 0.0
    receiving = 1 / costs.recv_rate if RECEIVES[kind] else 0.0
    adding = 1 / machine.local_rate / 2 if RECEIVES[kind] and READS_SRC[kind] else 0.0
    per_byte = (max(sending, receiving) + adding) / BYTES_PER_MICROSECOND
    whole = max(size, costs.least_bytes)
    grain = max(size * _FIRST_SLICE_SHARE[prices.protocol], costs.least_bytes)
    busy, first_part = costs.overhead + whole * per_byte, costs.overhead + grain * per_byte
    if not ((crossing := operation.crossing) and SENDS[kind]):
        return Piece(size, busy, first_part)
    network = prices.network
    load = size + network.message * prices.capacity(crossing.nic_bandwidth, is_network=True)
    busy = max(busy, prices.connection_time(size, crossing.changes_rail))
    return Piece(load, busy, first_part, network.rendezvous if size > network.eager_bytes else 0.0)


class _Fifo:
    """The history of a connection: when each piece began to arrive, arrived, and left its slot."""

    __slots__ = "freed", "heads", "tails"

    def __init__(self) -> None:
        self.heads: list[float] = []
        self.tails: list[float] = []
        self.freed: list[float] = []


class SimulatedCall:
    """The result of simulating one call, with a thread for each class of threadblocks.

    `iterations` has each shape's task for each loop iteration. `starts` and `ends` have each
    class's times for its operations, iteration after iteration. `time` is infinite on a hang.
    """

    def __init__(
        self,
        programs: Programs,
        wires: Sequence[WireClass],
        prices: Prices,
        fifo_slots: int,
        iterations: list[list[Task]],
    ) -> None:
        blocks, self._programs = programs.blocks, programs.operations
        self.iterations = iterations
        self.starts: list[list[float]] = [[] for _ in blocks]
        self.ends: list[list[float]] = [[] for _ in blocks]
        self._blocks, self._prices, self._fifo_slots = blocks, prices, fifo_slots
        self._latencies = [prices.latency(b.latency, b.crossing is not None) for b in blocks]
        self._connections = [_Fifo() for _ in blocks]  # indexed by the sender
        self._sleepers: list[list[int]] = [[] for _ in blocks]  # woken when an operation ends
        self._needs_peer = [False] * len(blocks)
        routes: list[list[tuple[int, int]]] = [[] for _ in blocks]
        for number, wire in enumerate(wires):
            for block, flows in wire.flows:
                routes[block].append((number, flows))
        self._queue = WireQueue([prices.capacity_of(w.example) for w in wires], routes)
        self._queue.run([self._thread(block) for block in range(len(blocks))])
        finished = all(
            len(ends) == len(block.operations) * len(iterations)
            for block, ends in zip(blocks, self.ends, strict=True)
        )
        self.time = max((ends[-1] for ends in self.ends if ends), default=0.0) if finished else inf

    def _thread(self, me: int) -> Thread:
        """Runs the tasks of class `me`. It is the hot loop, hence the local names."""
        block, prices = self._blocks[me], self._prices
        upstream, downstream = block.upstream, block.downstream
        inward, outward = self._connections[upstream], self._connections[me]
        heads, tails, freed = inward.heads, inward.tails, outward.freed
        latency, latency_back = self._latencies[me], self._latencies[upstream]
        programs = self._programs
        overhead, wait = prices.costs.overhead, prices.calibration.wait
        runnable, needs_peer, all_ends = self._queue.runnable, self._needs_peer, self.ends
        starts, ends, sleepers = self.starts[me], all_ends[me], self._sleepers[me]
        shares_wires = bool(self._queue.routes[me])
        send, crossed_at = self._queue.send, self._queue.crossed_at
        clock = 0.0
        received = 0
        needs_freed = -self._fifo_slots  # the piece whose slot the next send reuses
        for iteration, tasks in enumerate(self.iterations):
            for waits, shape in programs[me]:
                receives, sends, pieces, _, _ = tasks[shape]
                if waits:
                    for other, position in waits:
                        position += iteration * len(programs[other])
                        while len(all_ends[other]) <= position:
                            self._sleepers[other].append(me)
                            yield
                        if all_ends[other][position] > clock:
                            clock = all_ends[other][position]
                    clock += wait
                began = None
                for size, busy, grain, delay in pieces:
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
                        outward.heads.append(clock + grain + latency + delay)
                        if needs_peer[downstream]:
                            needs_peer[downstream] = False
                            runnable.append(downstream)
                    if began is None:
                        began = clock
                    if sends and shares_wires:
                        send((clock + overhead, me, size))
                        yield
                        clock += busy
                        if crossed_at[me] > clock:
                            clock = crossed_at[me]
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
                        outward.tails.append(clock + latency + delay)
                        if needs_peer[downstream]:
                            needs_peer[downstream] = False
                            runnable.append(downstream)
                starts.append(clock if began is None else began)
                ends.append(clock)
                if sleepers:
                    runnable += sleepers
                    sleepers.clear()
