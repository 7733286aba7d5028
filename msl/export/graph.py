"""A Dataflow as sends, receives and sums, with dependencies that never leave a rank.

That is all that a network simulator knows. An access to another rank's memory becomes a message.
Signals between ranks move no data and are left out; instead, whatever reads some memory depends on
the receive or the sum that wrote it.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from enum import Enum, auto
from typing import NamedTuple

from msl.ir.dataflow import MESSAGE, Address, Dataflow, Instruction

_NodeIds = frozenset[int]
_NONE: _NodeIds = frozenset()


class Kind(Enum):
    """What a node does."""

    SEND = auto()
    RECEIVE = auto()
    SUM = auto()


class Node(NamedTuple):
    """One send, receive or sum. Its id is its position among the nodes of its rank."""

    kind: Kind
    size: int
    """The bytes that are sent or received, or that are added to a sum's first term."""
    dependencies: tuple[int, ...]
    """Earlier nodes of the same rank."""
    threadblock: int
    step: int
    peer: int = -1
    tag: int = -1
    """Between two ranks, the n-th send with a tag is for the n-th receive with it."""


def message_graph(dataflow: Dataflow, row_bytes: int) -> list[list[Node]]:
    """The nodes of each rank, for a dataflow that runs to its end."""
    return _GraphBuilder(dataflow, row_bytes).build()


class _LastWriters:
    """For each range of memory, the nodes of its own rank after which it has its present value."""

    def __init__(self, instructions: list[Instruction]) -> None:
        bounds: dict[tuple[int, int], set[int]] = defaultdict(set)
        for instruction in instructions:
            for rank, buffer, offset in instruction.sources + instruction.destinations:
                bounds[rank, buffer] |= {offset, offset + instruction.rows}
        # A buffer can have millions of rows, so it is cut only where some access begins or ends.
        self._bounds = {key: sorted(cuts) for key, cuts in bounds.items()}
        self._writers = {key: [_NONE] * len(cuts) for key, cuts in bounds.items()}

    def of(self, place: Address, rows: int) -> _NodeIds:
        return _NONE.union(*self._writers[place.rank, place.buffer][self._segments(place, rows)])

    def record(self, place: Address, rows: int, nodes: _NodeIds) -> None:
        segments = self._segments(place, rows)
        self._writers[place.rank, place.buffer][segments] = [nodes] * (
            segments.stop - segments.start
        )

    def _segments(self, place: Address, rows: int) -> slice:
        cuts = self._bounds[place.rank, place.buffer]
        return slice(bisect_left(cuts, place.offset), bisect_left(cuts, place.offset + rows))


class _GraphBuilder:
    """Makes the nodes of one operation after another, in an order in which they can run."""

    def __init__(self, dataflow: Dataflow, row_bytes: int) -> None:
        self._dataflow, self._row_bytes = dataflow, row_bytes
        self._instructions = {each.operation: each for each in dataflow.instructions()}
        self._nodes: list[list[Node]] = [[] for _ in dataflow.scratch_rows]
        self._messages_between: Counter[tuple[int, int]] = Counter()
        operations = dataflow.operations
        self._threadblock = dataflow.threadblocks.id[operations.threadblock].tolist()
        self._step = operations.step.tolist()
        # A format with connections orders all accesses by its waits and messages.
        peers = dataflow.peers
        self._channel = peers.channel[operations.threadblock].tolist() if peers else []
        self._writers = None if peers else _LastWriters(list(self._instructions.values()))

    def build(self) -> list[list[Node]]:
        rank, edges = self._dataflow.operations.rank, self._dataflow.edges
        local = edges.take(~edges.is_broken & (rank[edges.source] == rank[edges.target]))
        predecessors = defaultdict(list)
        for source, target in zip(local.source.tolist(), local.target.tolist(), strict=True):
            predecessors[target].append(source)
        ends: dict[int, _NodeIds] = {}
        for operation in self._dataflow.order.tolist():
            start = _NONE.union(*(ends[earlier] for earlier in predecessors[operation]))
            instruction = self._instructions.get(operation)
            ends[operation] = self._add_instruction(instruction, start) if instruction else start
        return self._nodes

    def _add_instruction(self, instruction: Instruction, start: _NodeIds) -> _NodeIds:
        """Adds the nodes of an operation that begins after `start`, and returns its last ones."""
        rank, size = instruction.rank, instruction.rows * self._row_bytes
        value = _NONE.union(*(self._read(instruction, each, start) for each in instruction.sources))
        if any(place.rank != rank for place in instruction.sources):
            value -= start  # a receive already follows those
        if len(instruction.sources) > 1:
            added = size * (len(instruction.sources) - 1)
            value = self._add_node(rank, instruction, Kind.SUM, added, value)
        sends = _NONE
        for place in instruction.destinations:
            if place.buffer == MESSAGE:
                sends |= self._add_end(instruction, Kind.SEND, place.rank, value)
                continue
            written = value
            if place.rank != rank:
                sent, written = self._add_message(instruction, rank, place.rank, value, _NONE)
                sends |= sent
            if self._writers:
                self._writers.record(place, instruction.rows, written)
        return sends or value

    def _read(self, instruction: Instruction, place: Address, start: _NodeIds) -> _NodeIds:
        """The nodes after which a source is at hand on the operation's own rank."""
        if place.buffer == MESSAGE:
            return self._add_end(instruction, Kind.RECEIVE, place.rank, start)
        written = self._writers.of(place, instruction.rows) if self._writers else _NONE
        if place.rank == instruction.rank:
            return start | written
        return self._add_message(instruction, place.rank, instruction.rank, written, start)[1]

    def _add_end(
        self, instruction: Instruction, kind: Kind, peer: int, after: _NodeIds
    ) -> _NodeIds:
        """One end of a message on a connection. Those are in order, so its channel is its tag."""
        size, tag = instruction.rows * self._row_bytes, self._channel[instruction.operation]
        return self._add_node(instruction.rank, instruction, kind, size, after, peer, max(tag, 0))

    def _add_message(
        self,
        instruction: Instruction,
        sender: int,
        receiver: int,
        send_after: _NodeIds,
        receive_after: _NodeIds,
    ) -> tuple[_NodeIds, _NodeIds]:
        """Both ends of a remote access. Those can overtake each other, so each has its own tag."""
        size, tag = instruction.rows * self._row_bytes, self._messages_between[sender, receiver]
        self._messages_between[sender, receiver] += 1
        return (
            self._add_node(sender, instruction, Kind.SEND, size, send_after, receiver, tag),
            self._add_node(receiver, instruction, Kind.RECEIVE, size, receive_after, sender, tag),
        )

    def _add_node(
        self,
        rank: int,
        instruction: Instruction,
        kind: Kind,
        size: int,
        after: _NodeIds,
        peer: int = -1,
        tag: int = -1,
    ) -> _NodeIds:
        nodes, operation = self._nodes[rank], instruction.operation
        position = self._threadblock[operation], self._step[operation]
        nodes.append(Node(kind, size, tuple(sorted(after)), *position, peer, tag))
        return frozenset([len(nodes) - 1])
