"""Divides a listing among processes, as rounds of local work that each end in one exchange.

An instruction runs in the earliest round in which its operands are ready, and what it sends leaves
at the end of that round. Both ends of a message therefore post it in the same round, and no round
waits for a later one.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from msl.emulator.interpreter import Listing
from msl.ir.collectives import SCRATCH
from msl.ir.dataflow import IN_ORDER, MESSAGE, Address, Instruction


class Message(NamedTuple):
    """A message between two processes, by the number that its operands give it."""

    number: int
    rows: int


@dataclass
class Round:
    """One rank's instructions, and then the messages to and from each of its peers."""

    work: list[Instruction] = field(default_factory=list)
    outgoing: dict[int, list[Message]] = field(default_factory=lambda: defaultdict(list))
    incoming: dict[int, list[Message]] = field(default_factory=lambda: defaultdict(list))


def rounds_of(listing: Listing, rank: int) -> list[Round]:
    """The rounds in which `rank` has anything to do, in order."""
    rounds: dict[int, Round] = defaultdict(Round)
    clock = _RoundClock(listing)
    for instruction in _with_local_operands(listing.instructions):
        number = clock.schedule(instruction)
        if instruction.rank == rank:
            rounds[number].work.append(instruction)
        for place in instruction.destinations:
            if place.buffer != MESSAGE:
                continue
            message = Message(place.offset, instruction.rows)
            if instruction.rank == rank:
                rounds[number].outgoing[place.rank].append(message)
            elif place.rank == rank:
                rounds[number].incoming[instruction.rank].append(message)
    return [rounds[number] for number in sorted(rounds)]


def _with_local_operands(instructions: Iterable[Instruction]) -> Iterator[Instruction]:
    """Replaces each operand on another rank by a message, which that rank sends or stores."""
    numbers = count(-2, -1)  # a file's own messages are numbered from 0, and -1 is NOBODY

    def is_remote(place: Address, rank: int) -> bool:
        return place.buffer != MESSAGE and place.rank != rank

    for instruction in instructions:
        operation, rank, rows = instruction.operation, instruction.rank, instruction.rows
        sources, stored, sent, stores = [], [], [], []
        for place in instruction.sources:
            if is_remote(place, rank):
                message = Address(rank, MESSAGE, next(numbers))
                yield Instruction(operation, place.rank, rows, IN_ORDER, (place,), (message,))
                sources.append(message._replace(rank=place.rank))
            else:
                sources.append(place)
        for place in instruction.destinations:
            if is_remote(place, rank):
                message = Address(rank, MESSAGE, next(numbers))
                sent.append(message._replace(rank=place.rank))
                stores.append(
                    Instruction(operation, place.rank, rows, IN_ORDER, (message,), (place,))
                )
            elif place.buffer == MESSAGE:
                sent.append(place)
            else:
                stored.append(place)
        yield instruction._replace(sources=tuple(sources), destinations=(*stored, *sent))
        yield from stores


class _RoundClock:
    """The rounds in which each row was last written and last used, and each message was sent.

    A rank runs the instructions of a round in the listing's order, so an access may share a round
    with the earlier ones that it conflicts with. Only a message needs a new round.
    """

    def __init__(self, listing: Listing) -> None:
        self._layouts = listing.layouts
        self._written = [[[0] * size for size in layout.sizes] for layout in listing.layouts]
        self._used = [[[0] * size for size in layout.sizes] for layout in listing.layouts]
        self._sent: dict[int, int] = {}

    def schedule(self, instruction: Instruction) -> int:
        """Records the listing's next instruction, and returns its round."""
        written, used = self._written[instruction.rank], self._used[instruction.rank]
        reads = self._spans(instruction, instruction.sources)
        writes = self._spans(instruction, instruction.destinations)
        received = (place.offset for place in instruction.sources if place.buffer == MESSAGE)
        number = max(
            0,
            *(self._sent.pop(message) + 1 for message in received),
            *(max(written[buffer][span]) for buffer, span in reads),
            *(max(used[buffer][span]) for buffer, span in writes),
        )
        for buffer, span in reads:
            used[buffer][span] = [max(number, earlier) for earlier in used[buffer][span]]
        for buffer, span in writes:
            used[buffer][span] = written[buffer][span] = [number] * instruction.rows
        for place in instruction.destinations:
            if place.buffer == MESSAGE:
                self._sent[place.offset] = number
        return number

    def _spans(
        self, instruction: Instruction, places: Iterable[Address]
    ) -> list[tuple[int, slice]]:
        """The allocated buffer and the rows of each of `places` other than messages."""
        layout = self._layouts[instruction.rank]
        windows = layout.input, layout.output, (SCRATCH, 0)
        spans = []
        for place in places:
            if place.buffer != MESSAGE:
                buffer, first = windows[place.buffer]
                first += place.offset
                spans.append((buffer, slice(first, first + instruction.rows)))
        return spans
