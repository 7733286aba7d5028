"""What a compiled file does to memory, in one form for every format, and its one interpreter.

Each operation means "every destination = the sum of the sources". A message is a temporary buffer
that one operation writes and one reads. Offsets and counts are in rows, which are equal parts of a
chunk; MSCCL XML has one row in each chunk.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Generic, NamedTuple, Protocol, TypeVar

from msl.ir.collectives import SCRATCH, Collective
from msl.ir.columns import Column, Flags, Ints, Table, expand, ints, offsets, sort_order, totals
from msl.ir.slots import Slots
from msl.ir.trace import Sites

MESSAGE = SCRATCH + 1
"""The buffer of an operand that is a message."""

EDGE_KINDS = "program order", "wait", "message", "signal", "packet", "semaphore", "barrier"
PROGRAM_ORDER_EDGE, WAIT_EDGE, MESSAGE_EDGE, SIGNAL_EDGE, PACKET_EDGE = range(5)
SEMAPHORE_EDGE, BARRIER_EDGE = range(5, len(EDGE_KINDS))

# How an operation adds its sources. That changes the bits of a sum, but not its meaning.
IN_ORDER = 0
"""From the first source to the last."""
FROM_ZERO = 1
"""In order, but starting from zero, which turns a sum of negative zeros into a positive one."""
UNCLAMPED = 2
"""In order, and without the kernel's clamp, as a switch does."""
STARTS_RUN = 3
"""The first source is the destination, and the kernel may add it last (see `Stretch`)."""
CONTINUES_RUN = 4
"""Like STARTS_RUN, but part of the same sum as the last operation with this destination."""


class ThreadblockTable(Table):
    """A row for each threadblock, sorted by rank and then by id."""

    rank: Ints
    id: Ints


class PeerTable(Table):
    """A row for each threadblock, with its one channel and its peers (NOBODY for none)."""

    channel: Ints
    recv_peer: Ints
    send_peer: Ints


class OperationTable(Table):
    """A row for each operation, by threadblock and then as the file lists them.

    Operations that move no data have rows too. `Finding.steps` are rows of this table.
    """

    rank: Ints
    threadblock: Ints
    """A row of the threadblocks."""
    step: Ints
    """The position in its threadblock by which messages name it. Operations may share a step."""
    label: Ints
    """The format's name for it, as an index into the dataflow's `labels`."""
    count: Ints
    """The rows in each of its operands; 0 if it moves no data."""
    summation: Ints
    """IN_ORDER, FROM_ZERO, UNCLAMPED, STARTS_RUN or CONTINUES_RUN."""
    statement: Ints
    """What it came from, as an index into the dataflow's `sites`; NOBODY if that is not known."""
    forwarding_statement: Ints
    """For an operation fused from two statements, the one that sends; otherwise NOBODY."""


class OperandTable(Table):
    """A row for each operand, by operation: the sources as they are summed, then destinations.

    An operation that moves data has a source and a destination at least. It sends one message at
    most, and that is its last destination.
    """

    operation: Ints
    writes: Flags
    rank: Ints
    """The rank that owns the buffer, or for a message, the rank at its other end."""
    buffer: Ints
    """INPUT, OUTPUT or SCRATCH as the file names it, even in place; or MESSAGE."""
    offset: Ints
    """The first row, or for a message, a number that only its ends share (NOBODY if unmatched)."""


class EdgeTable(Table):
    """A row for each happens-before edge: `target` cannot end before `source` has."""

    source: Ints
    """NOBODY if the target needs something that no operation provides."""
    target: Ints
    kind: Ints
    """An index into EDGE_KINDS."""
    is_broken: Flags
    """Whether the target stays blocked: the source is missing, or does not match it."""


class Address(NamedTuple):
    """Where an operand begins. The fields mean what they do in `OperandTable`."""

    rank: int
    buffer: int
    offset: int


class Instruction(NamedTuple):
    """An operation that moves data, with its operands, as `interpret` takes it."""

    operation: int
    rank: int
    rows: int
    summation: int
    sources: tuple[Address, ...]
    destinations: tuple[Address, ...]


@dataclass(eq=False, repr=False, kw_only=True)
class Dataflow:
    """The operations of one call of a file, which may hang or be malformed."""

    name: str
    """The name that the file gives itself."""
    collective_label: str
    """The collective as the file spells it."""
    threadblocks: ThreadblockTable
    descriptions: list[str]
    """For each threadblock, what it is connected to, such as `channel 0, from 3, to 1`."""
    operations: OperationTable
    operands: OperandTable
    edges: EdgeTable
    order: Ints
    """The operations that can end, in an order in which they can. The others never run."""
    labels: tuple[str, ...]
    sites: Sites
    has_script_sites: bool
    """Whether `sites` are lines of a script, rather than of the file itself."""
    collective: Collective | None
    """What the call must compute, in chunks. None if the file's buffers make no sense or an
    operand lies outside them; such a dataflow can be drawn, but not interpreted."""
    scratch_rows: Ints
    """The size of each rank's scratch."""
    rows_per_chunk: int = 1
    peers: PeerTable | None = None
    """None in a format whose threadblocks can have several channels and peers."""
    attributes: Mapping[str, Column] = field(default_factory=dict)
    """The operations as the file writes them, for a reader: a column for each attribute."""

    def collective_in_rows(self) -> Collective:
        """The collective with each row as a chunk of its own."""
        assert self.collective, "the buffers of a malformed file have no layout"
        return self.collective.replicated(self.rows_per_chunk)

    def slots(self) -> Slots:
        """The layout of this call's memory, with a slot for each row."""
        return Slots(self.collective_in_rows(), self.scratch_rows)

    def instructions(self) -> Iterator[Instruction]:
        """The operations of `order` that move data, in that order."""
        operations, operands = self.operations, self.operands
        moving = self.order[operations.count[self.order] > 0]
        operand_counts = totals(operands.operation, len(operations))
        writes = totals(operands.operation, len(operations), operands.writes)[moving]
        owner, position = expand(operand_counts[moving])
        used = offsets(operand_counts)[moving][owner] + position
        fields = operands.rank, operands.buffer, operands.offset
        places = map(Address, *(column[used].tolist() for column in fields))
        columns = (
            moving,
            operations.rank[moving],
            operations.count[moving],
            operations.summation[moving],
            operand_counts[moving] - writes,
            writes,
        )
        for operation, rank, rows, summation, source_count, destination_count in zip(
            *(column.tolist() for column in columns), strict=True
        ):
            sources = tuple(islice(places, source_count))
            destinations = tuple(islice(places, destination_count))
            yield Instruction(operation, rank, rows, summation, sources, destinations)


def topological_order(operations: int, edges: EdgeTable) -> Ints:
    """Kahn's algorithm. It leaves out whatever depends on a cycle or on a broken edge."""
    blockers = totals(edges.target, operations).tolist()
    sound = edges.take(~edges.is_broken)
    successors = sound.target[sort_order(sound.source)].tolist()
    bounds = offsets(totals(sound.source, operations)).tolist()
    order = [operation for operation, count in enumerate(blockers) if not count]
    for operation in order:  # the list grows as operations become ready
        for successor in successors[bounds[operation] : bounds[operation + 1]]:
            blockers[successor] -= 1
            if not blockers[successor]:
                order.append(successor)
    return ints(order)


Rows = TypeVar("Rows")
Cell = TypeVar("Cell")


class RowMemory(Protocol[Rows]):
    """The buffers that `interpret` works on, and the meaning of a sum of their rows."""

    def read(self, place: Address, rows: int) -> Rows: ...

    def total(self, instruction: Instruction, terms: list[Rows]) -> Rows:
        """The sum of one or more terms. If it is sent, later writes must not change it."""

    def write(self, place: Address, rows: int, values: Rows) -> None: ...


def interpret(
    instructions: Iterable[Instruction], memory: RowMemory[Rows], messages: dict[int, Rows]
) -> None:
    """Runs `instructions` on `memory`. `messages` holds those that are sent but not yet read."""
    for instruction in instructions:
        rows = instruction.rows
        terms = [
            messages.pop(place.offset) if place.buffer == MESSAGE else memory.read(place, rows)
            for place in instruction.sources
        ]
        total = memory.total(instruction, terms)
        for place in instruction.destinations:
            if place.buffer == MESSAGE:
                messages[place.offset] = total
            else:
                memory.write(place, rows, total)


class SymbolicMemory(Generic[Cell]):
    """A RowMemory that is one list, with a cell for each slot. `add` sums two cells."""

    def __init__(self, slots: Slots, cells: list[Cell], add: Callable[[Cell, Cell], Cell]) -> None:
        self.cells = cells
        self._start: list[list[int]] = slots.start.tolist()
        self._add = add

    def read(self, place: Address, rows: int) -> list[Cell]:
        first = self._start[place.buffer][place.rank] + place.offset
        return self.cells[first : first + rows]

    def total(self, instruction: Instruction, terms: list[list[Cell]]) -> list[Cell]:
        total = terms[0]
        for term in terms[1:]:
            total = list(map(self._add, total, term))
        return total

    def write(self, place: Address, rows: int, values: list[Cell]) -> None:
        first = self._start[place.buffer][place.rank] + place.offset
        self.cells[first : first + rows] = values
