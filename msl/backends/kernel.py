"""What a runtime's kernel does to a call beyond the file's Dataflow: its arithmetic and sizes."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from msl.backends.target import UNLIMITED
from msl.diagnostics import Diagnostic

LARGEST_FLOAT16 = 65504.0


class Stretch(NamedTuple):
    """Elements `start` to `stop` of every row, in all of which a kernel groups its sums alike.

    The kernel works through an operation's rows a piece at a time. In a large piece, it adds the
    old value of a run's destination last instead of first.
    """

    start: int
    stop: int
    rows_per_piece: int = 1
    min_rows_in_large_piece: int = UNLIMITED
    max_operands_in_large_piece: int = UNLIMITED
    """Operands past this number are left out of the sum."""

    def rows_in_large_pieces(self, rows: int) -> int:
        """How many of an operation's `rows` lie in large pieces. They are its first ones."""
        if self.min_rows_in_large_piece > self.rows_per_piece:
            return 0
        last_piece = rows % self.rows_per_piece
        return rows if last_piece >= self.min_rows_in_large_piece else rows - last_piece


class Kernel:
    """The kernel that runs one file on one target. The defaults describe one with no quirks."""

    types: tuple[str, ...] | None = None
    """The element types that it runs, by NumPy's names; None for all of them."""
    operators: tuple[str, ...] | None = None
    """The reduction operators that it runs; None for all of them."""
    clamp_limits: Mapping[str, float] = MappingProxyType({})
    """For each type whose sums are clamped, the magnitude at which they stop.

    A clamp turns a NaN into minus its limit, even if that limit is infinite.
    """
    counts_bytes: bool = False
    """Whether it moves this file's data as bytes, so that a chunk may end inside an element."""
    chunk_alignment: int = 1
    """The number of bytes that a chunk must be a multiple of."""
    depends_on_size: bool = False
    """Whether `Executable.dataflow` gives different operations for different sizes."""

    def stretches(
        self, row_bytes: int, element_bytes: int, threads: int | None
    ) -> tuple[Stretch, ...]:
        """Stretches that cover a row. `threads` replaces a threadblock's default number."""
        return (Stretch(0, row_bytes // element_bytes),) if row_bytes else ()

    def check_finishes(self, chunk_bytes: int) -> None:
        """Raises MslError if a call with chunks of this size hangs."""

    def corruption_warnings(self, chunk_bytes: int) -> list[Diagnostic]:
        """Warnings of wrong data at this size, from defects that emulation does not imitate."""
        return []
