"""Lets the allreduces that need a power of two of ranks serve any number."""

from collections.abc import Iterator
from contextlib import contextmanager

from msl import Buffer, chunk


def dimensions(ranks: int) -> int:
    """Those of the largest hypercube that `ranks` ranks fill."""
    return ranks.bit_length() - 1


@contextmanager
def surplus_folded(ranks: int, index: int, size: int, ch: int | None = None) -> Iterator[None]:
    """Lets the block allreduce a range among the largest power of two of the ranks.

    Each rank beyond those adds its input to a partner's before, and gets its output from it after.
    """
    corners = 1 << dimensions(ranks)
    pairs = list(enumerate(range(corners, ranks)))
    for partner, surplus in pairs:
        addend = chunk(surplus, Buffer.input, index, size)
        chunk(partner, Buffer.input, index, size).reduce(addend, ch=ch)
    yield
    for partner, surplus in pairs:
        chunk(partner, Buffer.output, index, size).copy(surplus, ch=ch)
