"""A naive interpreter of MSCCL XML text: the oracle for the compiler and the verifier.

It imports nothing from msl, so that a misreading of the runtimes there is not repeated here.

The kinds of fault:

- load: refused, never selected, past a silent limit, outside a buffer or badly connected
- deadlock: hangs at some size, or the two ends of a connection disagree on its messages
- race: unordered accesses to a chunk, or a step whose operands overlap
- unwritten: reads a chunk that holds nothing yet
- input-overwritten: writes to the input of an out-of-place call
- result: ends with the wrong output

What a racing file computes is luck, so it gets neither "unwritten" nor "result". That makes the
kinds independent of the seed.
"""

import random
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from tools.oracle.xml_loader import (
    MAX_COUNT,
    RECEIVES,
    SENDS,
    Algorithm,
    ChunkAddress,
    Unloadable,
    XmlOperation,
    XmlThreadblock,
)

Fault = tuple[str, str]
Expected = dict[tuple[int, int], list[tuple[int, int]]]
Value = dict[tuple[int, int], int]  # How many times each (rank, input index) is in the sum.

PIECES_IN_FLIGHT = {"Simple": 2, "LL": 8, "LL128": 8}
MAX_ITERATIONS = 65536
GARBAGE: Value = {(-1, -1): 1}


def faults(xml_text: str, target: str = "msccl", **options: Any) -> set[str]:
    """The kinds of fault that `explain` finds, given the same arguments."""
    return {kind for kind, _ in explain(xml_text, target, **options)}


def explain(
    xml_text: str,
    target: str = "msccl",
    *,
    root: int = 0,
    expected: Expected | None = None,
    seed: int = 0,
    runs: int = 2,
    every_size: bool = False,
    check_result: bool = True,
    ll_send_rule: bool = False,
) -> list[Fault]:
    """Run the file in every placement that it admits, and list its faults as (kind, detail).

    `expected` maps (rank, output index) to the (rank, input index) terms of its sum. It is read
    for "custom" and "alltoallv", whose results go unchecked without it, and for "send" and "recv".
    `every_size` ignores the file's upper bound and moves one chunk per piece. `ll_send_rule`
    lets an LL send on rccl go on reading its source after the step has ended.
    """
    try:
        algorithm = Algorithm(xml_text, target)
    except Unloadable as error:
        return [("load", str(error))]
    found = [("load", detail) for detail in algorithm.breaches]
    mismatches = list(_mismatched_messages(algorithm))
    if mismatches:
        return found + mismatches
    found += _too_many_iterations(algorithm)
    found += _missing_buffers(algorithm, root)

    rng = random.Random(seed)
    piece_chunks = 1 if every_size else _piece_chunks_at_largest_size(algorithm)
    sends_linger = ll_send_rule and target == "rccl" and algorithm.protocol == "LL"
    wanted = _postcondition(algorithm, root, expected) if check_result else {}
    for placement in algorithm.placements:
        for _ in range(runs):
            call = XmlCall(algorithm, placement == "in place", root, piece_chunks, sends_linger)
            found += [(kind, f"{placement}: {detail}") for kind, detail in call.run(rng, wanted)]
    return list(dict.fromkeys(found))


def _mismatched_messages(algorithm: Algorithm) -> Iterator[Fault]:
    sent, received = defaultdict(list), defaultdict(list)
    for block in algorithm.threadblocks:
        for operation in block.operations:
            if operation.count and operation.type in SENDS:
                sent[block.outgoing].append(operation.count)
            if operation.count and operation.type in RECEIVES:
                received[block.incoming].append(operation.count)
    for connection in sent | received:
        if sent[connection] != received[connection]:
            counts = f"sends {sent[connection]} meet receives {received[connection]}"
            yield "deadlock", f"(sender, receiver, channel) {connection}: {counts}"


def _piece_bytes(algorithm: Algorithm) -> int:
    return algorithm.runtime.piece_bytes[algorithm.protocol]


def _piece_chunks_at_largest_size(algorithm: Algorithm) -> int:
    if algorithm.largest_bytes is None:
        return 1
    room = _piece_bytes(algorithm)
    if algorithm.protocol == "Simple" and algorithm.collective in ("broadcast", "reduce"):
        room //= 4
    chunk_bytes = max(1, algorithm.largest_bytes // algorithm.chunks_per_loop)
    return min(MAX_COUNT, max(1, room // chunk_bytes))


def _too_many_iterations(algorithm: Algorithm) -> Iterator[Fault]:
    # An unbounded file is taken to admit only the sizes that the iteration counter can hold.
    chunk_bytes = (algorithm.largest_bytes or 0) // algorithm.chunks_per_loop
    has_waits = any(op.waits for block in algorithm.threadblocks for op in block.operations)
    if has_waits and chunk_bytes > MAX_ITERATIONS * _piece_bytes(algorithm):
        yield "deadlock", f"maxBytes admits more than {MAX_ITERATIONS} iterations"


def _ranks_using(algorithm: Algorithm, buffer: str) -> set[int]:
    return {
        block.rank
        for block in algorithm.threadblocks
        for operation in block.operations
        if operation.count and any(address.buffer == buffer for address in operation.operands)
    }


def _root_only_buffer(algorithm: Algorithm) -> str | None:
    return {"broadcast": "i", "scatter": "i", "reduce": "o", "gather": "o"}.get(
        algorithm.collective
    )


def _missing_buffers(algorithm: Algorithm, root: int) -> Iterator[Fault]:
    buffer = _root_only_buffer(algorithm)
    if buffer and "out of place" in algorithm.placements:
        for rank in sorted(_ranks_using(algorithm, buffer) - {root}):
            yield "load", f"out of place: rank {rank} uses {buffer}, which only the root has"
    if algorithm.collective in ("send", "recv"):
        senders, receivers = _ranks_using(algorithm, "i"), _ranks_using(algorithm, "o")
        for rank in sorted(senders & receivers):
            yield "load", f"rank {rank} uses i and o, but a send or recv call has only one"
        for rank in sorted(_ranks_using(algorithm, "s") - senders - receivers):
            yield "deadlock", f"rank {rank} has work but makes no send or recv call"


def _postcondition(algorithm: Algorithm, root: int, expected: Expected | None) -> Expected:
    name, ranks = algorithm.collective, range(algorithm.ranks)
    if name in ("custom", "alltoallv"):
        return expected or {}
    if name in ("send", "recv"):
        sender = min(_ranks_using(algorithm, "i"), default=0)
        receiver = min(_ranks_using(algorithm, "o"), default=0)
        return expected or {(receiver, j): [(sender, j)] for j in range(algorithm.output_chunks)}

    k = min(algorithm.input_chunks, algorithm.output_chunks)
    if name == "alltoall":
        k //= algorithm.ranks
    terms_by_collective: dict[str, Callable[[int, int], list[tuple[int, int]]]] = {
        "allreduce": lambda rank, j: [(peer, j) for peer in ranks],
        "reduce": lambda rank, j: [(peer, j) for peer in ranks],
        "reducescatter": lambda rank, j: [(peer, rank * k + j) for peer in ranks],
        "allgather": lambda rank, j: [(j // k, j % k)],
        "gather": lambda rank, j: [(j // k, j % k)],
        "alltoall": lambda rank, j: [(j // k, rank * k + j % k)],
        "broadcast": lambda rank, j: [(root, j)],
        "scatter": lambda rank, j: [(root, rank * k + j)],
    }
    terms = terms_by_collective[name]
    owners = [root] if _root_only_buffer(algorithm) == "o" else ranks
    return {(rank, j): terms(rank, j) for rank in owners for j in range(algorithm.output_chunks)}


def _add(values: list[Value]) -> Value:
    if len(values) == 1:
        return values[0]
    total: Value = {}
    for value in values:
        for term, times in value.items():
            total[term] = total.get(term, 0) + times
    return total


def _has_reached(flag: list[tuple[int, np.ndarray]], counter: int) -> bool:
    return bool(flag) and flag[-1][0] >= counter


@dataclass(slots=True)
class Event:
    """One piece of one operation: the `time`-th thing that a threadblock does."""

    thread: int
    time: int
    where: str

    def precedes(self, clock: np.ndarray) -> bool:
        return bool(clock[self.thread] >= self.time)


@dataclass(slots=True, eq=False)
class ChunkCell:
    """One chunk of memory, with the accesses that the next one must be ordered after."""

    name: tuple[str, int]
    value: Value | None = None
    last_write: Event | None = None
    reads: dict[int, Event] = field(default_factory=dict)
    lingering_reads: list["LingeringRead"] = field(default_factory=list)


@dataclass(slots=True)
class LingeringRead:
    """An LL send's read, which is only known to be over after one of `ended_by`."""

    cell: ChunkCell
    where: str
    ended_by: list[Event] = field(default_factory=list)


@dataclass(slots=True)
class FifoMessage:
    """One piece in a FIFO, with its sender's vector clock at the time of sending."""

    values: list[Value]
    clock: np.ndarray
    lingering_reads: list[LingeringRead]


class XmlCall:
    """One iteration of one call, on all ranks. Each threadblock is a generator."""

    def __init__(
        self, algorithm: Algorithm, in_place: bool, root: int, piece_chunks: int, sends_linger: bool
    ) -> None:
        self.algorithm = algorithm
        self.in_place = in_place
        self.piece_chunks = piece_chunks
        self.sends_linger = sends_linger
        self.found: list[Fault] = []
        self.memory: dict[tuple[int, str, int], ChunkCell] = {}
        self.fifos: dict[tuple[int, int, int], deque[FifoMessage]] = defaultdict(deque)
        self.publications: dict[tuple[int, int], list[tuple[int, np.ndarray]]] = defaultdict(list)
        for rank in [root] if _root_only_buffer(algorithm) == "i" else range(algorithm.ranks):
            for index in range(algorithm.input_chunks):
                self.cell(rank, ChunkAddress("i", 0), index).value = {(rank, index): 1}

    def locate(self, rank: int, address: ChunkAddress) -> ChunkAddress:
        """In place, the smaller of i and o is the rank's own block of the larger."""
        if not self.in_place or address.buffer == "s":
            return address
        inputs, outputs = self.algorithm.input_chunks, self.algorithm.output_chunks
        own, other = (inputs, outputs) if address.buffer == "i" else (outputs, inputs)
        return ChunkAddress("i/o", address.offset + (rank * own if own < other else 0))

    def cell(self, rank: int, address: ChunkAddress, index: int) -> ChunkCell:
        buffer, offset = self.locate(rank, address)
        key = (rank, buffer, offset + index)
        if key not in self.memory:
            self.memory[key] = ChunkCell(key[1:])
        return self.memory[key]

    def run(self, rng: random.Random, wanted: Expected) -> list[Fault]:
        stuck = self.interleave(rng)
        self.found += [("deadlock", f"{where} never runs") for where in stuck]
        if any(kind == "race" for kind, _ in self.found):
            return [fault for fault in self.found if fault[0] != "unwritten"]
        for (rank, index), terms in {} if stuck else wanted.items():
            value = self.cell(rank, ChunkAddress("o", 0), index).value
            if value != dict(Counter(terms)):
                self.found.append(("result", f"rank {rank} o[{index}] is {value}, not {terms}"))
        return self.found

    def interleave(self, rng: random.Random) -> list[str]:
        """Advance random threadblocks until none can move; say where the unfinished ones are."""
        blocks = self.algorithm.threadblocks
        ready = [self.execute(thread, block) for thread, block in enumerate(blocks)]
        blocked = []
        while ready:
            generator = ready.pop(rng.randrange(len(ready)))
            pause = next(generator, None)
            if pause:
                blocked.append((generator, *pause))
            # Polling now and then is enough, as nothing that is enabled is ever disabled.
            if not ready or rng.random() * len(blocked) < 2:
                polled, blocked = blocked, []
                for entry in polled:
                    generator, _, can_go_on = entry
                    if can_go_on():
                        ready.append(generator)
                    else:
                        blocked.append(entry)
        return sorted(where for _, where, _ in blocked)

    def execute(
        self, thread: int, block: XmlThreadblock
    ) -> Iterator[tuple[str, Callable[[], bool]]]:
        """Run a threadblock, yielding the condition that each wait and each piece needs."""
        clock = np.zeros(len(self.algorithm.threadblocks), dtype=np.int32)
        incoming, outgoing = self.fifos[block.incoming], self.fifos[block.outgoing]
        capacity = PIECES_IN_FLIGHT[self.algorithm.protocol]
        unfenced: list[LingeringRead] = []
        time = 0
        for operation in block.operations:
            where = operation.where
            receives, sends = operation.type in RECEIVES, operation.type in SENDS
            for depid, deps in operation.waits:
                flag = self.publications[block.rank, depid]
                yield where, partial(_has_reached, flag, deps)
                # Only the first sufficient publication orders; having seen a later one is luck.
                np.maximum(clock, next(at for counter, at in flag if counter >= deps), out=clock)

            def can_move(receives: bool = receives, sends: bool = sends) -> bool:
                return not (receives and not incoming) and not (sends and len(outgoing) >= capacity)

            self.check_operands(block.rank, operation)
            for start in range(0, operation.count, self.piece_chunks):
                yield where, can_move
                clock[thread] = time = time + 1
                event = Event(thread, time, where)
                indices = range(start, min(start + self.piece_chunks, operation.count))
                arrived = []
                if receives:
                    message = incoming.popleft()
                    np.maximum(clock, message.clock, out=clock)
                    arrived = message.values
                    for read in message.lingering_reads:
                        read.ended_by.append(event)
                values = self.move(block.rank, operation, indices, arrived, event, clock)
                if sends:
                    lingering = self.linger(block.rank, operation, indices)
                    unfenced += lingering
                    outgoing.append(FifoMessage(values, clock.copy(), lingering))

            if unfenced and operation.count:
                unfenced = self.fence(block.rank, operation, event, unfenced)
            if operation.publishes:
                self.publications[block.rank, block.id].append((operation.counter, clock.copy()))

    def check_operands(self, rank: int, operation: XmlOperation) -> None:
        if not operation.destination or not operation.count:
            return
        if operation.destination.buffer == "i" and not self.in_place:
            self.found.append(("input-overwritten", f"{operation.where} writes i"))
        destination = self.locate(rank, operation.destination)
        for address in operation.sources:
            source = self.locate(rank, address)
            distance = abs(source.offset - destination.offset)
            overlaps = source.buffer == destination.buffer and distance < operation.count
            if overlaps and (distance or len(operation.sources) > 1):
                self.found.append(("race", f"{operation.where}: a source overlaps dst"))

    def move(
        self,
        rank: int,
        operation: XmlOperation,
        indices: range,
        arrived: list[Value],
        event: Event,
        clock: np.ndarray,
    ) -> list[Value]:
        """Every type of step adds up whatever it reads and receives."""
        addends = operation.operands if operation.type == "re" else operation.sources
        values = []
        for position, index in enumerate(indices):
            local = [self.read(self.cell(rank, addend, index), event, clock) for addend in addends]
            values.append(_add(local + arrived[position : position + 1]))
            if operation.destination:
                self.write(self.cell(rank, operation.destination, index), values[-1], event, clock)
        return values

    def read(self, cell: ChunkCell, event: Event, clock: np.ndarray) -> Value:
        self.require_order(cell.last_write, cell, event, clock)
        cell.reads[event.thread] = event
        if cell.value is None:
            self.found.append(("unwritten", f"{event.where} reads {cell.name}"))
        return cell.value or GARBAGE

    def write(self, cell: ChunkCell, value: Value, event: Event, clock: np.ndarray) -> None:
        for earlier in [cell.last_write, *cell.reads.values()]:
            self.require_order(earlier, cell, event, clock)
        for read in cell.lingering_reads:
            if not any(end.precedes(clock) for end in read.ended_by):
                detail = f"{event.where} overwrites {cell.name} under the LL send at {read.where}"
                self.found.append(("race", detail))
        cell.value, cell.last_write, cell.reads, cell.lingering_reads = value, event, {}, []

    def require_order(
        self, earlier: Event | None, cell: ChunkCell, event: Event, clock: np.ndarray
    ) -> None:
        if earlier and not earlier.precedes(clock):
            first, second = sorted((earlier.where, event.where))
            self.found.append(("race", f"{first} and {second} are unordered on {cell.name}"))

    def linger(self, rank: int, operation: XmlOperation, indices: range) -> list[LingeringRead]:
        if not self.sends_linger or operation.type != "s":
            return []
        cells = [self.cell(rank, operation.sources[0], index) for index in indices]
        reads = [LingeringRead(cell, operation.where) for cell in cells]
        for read in reads:
            read.cell.lingering_reads.append(read)
        return reads

    def fence(
        self, rank: int, operation: XmlOperation, last_piece: Event, reads: list[LingeringRead]
    ) -> list[LingeringRead]:
        """End the block's lingering reads of chunks that `operation` left alone; give the rest."""
        touched = {
            self.cell(rank, address, index)
            for address in operation.operands
            for index in range(operation.count)
        }
        for read in reads:
            if read.cell not in touched:
                read.ended_by.append(last_piece)
        return [read for read in reads if read.cell in touched]
