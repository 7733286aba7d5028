"""The ranks' memory as cells: ranges of bytes with one symbolic content and one history."""

from bisect import bisect_right
from collections import defaultdict

from msl.backends.mscclpp.verifier.expand import Access
from msl.backends.mscclpp.verifier.happens_before import StepEvent
from msl.ir import values
from msl.ir.values import Value

MISALIGNED: Value = frozenset({((-1, 0), 1)})
"""A sum of bytes that lie at different offsets in their input chunks."""

Use = tuple[StepEvent, Access]
"""One access of one step."""

Piece = tuple[int, Value | None, int]
"""(stop, value, origin) of a step's positions from the piece before up to `stop`; see Cell."""


class Cell:
    """The bytes [start, stop) of a buffer, which all have the same accesses so far.

    Byte b holds byte b - `origin` of the chunk that `value` describes.
    """

    __slots__ = "first_writer", "origin", "readers", "start", "stop", "value", "writer"

    def __init__(self, start: int, stop: int) -> None:
        self.start = start
        self.stop = stop
        self.value: Value | None = None
        self.origin = 0
        self.first_writer: Use | None = None
        self.writer: Use | None = None
        self.readers: list[Use] = []
        """Since `writer`, with the stores of the value that is already there."""


class CellList:
    """The cells of one buffer, which are split as accesses need."""

    def __init__(self) -> None:
        self.cells = [Cell(0, 1 << 128)]
        self._starts = [0]

    def between(self, start: int, stop: int) -> list[Cell]:
        """The cells that make up exactly the bytes [start, stop)."""
        first = bisect_right(self._starts, start) - 1
        cell = self.cells[first]
        if cell.start != start:
            self._split(first, start)
            first += 1
        elif cell.stop == stop:
            return [cell]
        last = bisect_right(self._starts, stop - 1, first) - 1
        if self.cells[last].stop != stop:
            self._split(last, stop)
        return self.cells[first : last + 1]

    def _split(self, index: int, offset: int) -> None:
        lower = self.cells[index]
        upper = Cell(offset, lower.stop)
        lower.stop = offset
        upper.value, upper.origin = lower.value, lower.origin
        upper.first_writer, upper.writer = lower.first_writer, lower.writer
        upper.readers = lower.readers.copy()
        self.cells.insert(index + 1, upper)
        self._starts.insert(index + 1, offset)


CellMemory = defaultdict[tuple[int, int], CellList]
"""By rank and buffer."""


def add_pieces(left: list[Piece], right: list[Piece]) -> list[Piece]:
    """The sum of two operands of one length, position by position."""
    total: list[Piece] = []
    right_pieces = iter(right)
    done = right_stop = 0
    for left_stop, left_value, origin in left:
        while done < left_stop:
            if right_stop == done:
                right_stop, right_value, right_origin = next(right_pieces)
            value = values.add(left_value, right_value)
            is_misaligned = left_value is MISALIGNED or right_value is MISALIGNED
            if value is not None and (is_misaligned or origin != right_origin):
                value = MISALIGNED
            done = left_stop if left_stop < right_stop else right_stop
            total.append((done, value, origin))
    return total
