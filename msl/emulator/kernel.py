"""What each instruction does to memory. NumPy arrays and torch tensors both go through here."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from msl.backends.msccl.targets import MOST_FOLDED_OPERANDS
from msl.emulator.instructions import Instruction, Place
from msl.ir import schedule as steps

Chunks = Any
"""An array or a tensor with a row for each chunk."""

HALF_MAX = 65504.0


class Arithmetic(Protocol):
    def combine(self, a: Chunks, b: Chunks, out: Chunks | None = None) -> Chunks: ...

    def copy(self, values: Chunks) -> Chunks: ...


class Stretch(NamedTuple):
    """Elements `start` to `stop` of every chunk, which the runtime cuts into pieces alike."""

    start: int
    stop: int
    chunks_per_piece: int
    chunks_for_destination_last: int | None
    """The fewest chunks in a piece for which a run of `re` adds its destination last."""

    def destination_last(self, chunks: int) -> int:
        """For how many of an instruction's chunks, from the first, that is so."""
        least = self.chunks_for_destination_last
        if least is None or least > self.chunks_per_piece:
            return 0
        last_piece = chunks % self.chunks_per_piece
        return chunks if last_piece >= least else chunks - last_piece


def perform(
    instruction: Instruction,
    buffers: Sequence[Chunks],
    message: Chunks | None,
    stretch: Stretch,
    arithmetic: Arithmetic,
) -> Chunks | None:
    """Runs an instruction on one rank's buffers, and returns what it sends.

    A message belongs to whoever holds it, so `message` is overwritten and passed on.
    """

    def at(place: Place) -> Chunks:
        return buffers[place[0]][place[1] : place[1] + instruction.chunks]

    kind, sources = instruction.kind, [at(place) for place in instruction.sources]
    if kind == steps.SEND:
        return arithmetic.copy(sources[0])
    destination: Chunks = instruction.destination and at(instruction.destination)
    if kind == steps.COPY:
        destination[...] = sources[0]
    elif kind == steps.ADD:
        _reduce(destination, sources, stretch.destination_last(instruction.chunks), arithmetic)
    elif kind == steps.RECV_ADD:
        arithmetic.combine(sources[0], message, destination)
    else:
        if sources:
            arithmetic.combine(sources[0], message, message)
        if destination is not None:
            destination[...] = message
        return None if kind == steps.RECV else message
    return None


def _reduce(destination: Chunks, sources: list[Chunks], late: int, arithmetic: Arithmetic) -> None:
    """A run of `re`, in whose first `late` chunks the old destination is added last."""
    if late:
        operands = [operand[:late] for operand in (*sources, destination)]
        _fold(operands[:MOST_FOLDED_OPERANDS], destination[:late], arithmetic)
    if late < len(destination):
        _fold(
            [operand[late:] for operand in (destination, *sources)], destination[late:], arithmetic
        )


def _fold(operands: list[Chunks], out: Chunks, arithmetic: Arithmetic) -> None:
    total, spare = operands[0], None
    for operand in operands[1:-1]:
        total = spare = arithmetic.combine(total, operand, spare)
    arithmetic.combine(total, operands[-1], out)
