"""The uneven all-to-all: declaring one, and recognizing one by what its outputs hold."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple, Self

from msl.diagnostics import bad_call, plural
from msl.ir import values
from msl.ir.collectives import Collective, check_buffer_size
from msl.ir.custom import Tabulated, require_list
from msl.ir.values import Contents
from msl.support.units import checked_integer, rank_count

Counts = tuple[tuple[int, ...], ...]
"""`counts[src][dst]` chunks go from rank `src` to rank `dst`."""


class AllToAllV(Tabulated):
    """An all-to-all in which rank `src` has `counts[src][dst]` chunks for rank `dst`.

    An input holds its blocks in order of destination, and an output in order of source, without
    gaps.
    """

    def __init__(self, counts: Sequence[Sequence[int]], inplace: bool = False) -> None:
        self.counts = _checked_counts(counts)
        received = list(zip(*self.counts, strict=True))
        check_buffer_size(len(received), max(map(sum, [*self.counts, *received])))
        offsets = [[0, *accumulate(row)] for row in self.counts]
        starts = [values.inputs(src, 0, sum(row)) for src, row in enumerate(self.counts)]
        ends = [
            [
                value
                for src, count in enumerate(column)
                for value in values.inputs(src, offsets[src][dst], count)
            ]
            for dst, column in enumerate(received)
        ]
        super().__init__(starts, ends, inplace)
        self.name = "alltoallv"

    def send_offset(self, src: int, dst: int) -> int:
        """Where the block from `src` to `dst` begins in the input of `src`."""
        return sum(self.counts[self._rank(src, "src")][: self._rank(dst, "dst")])

    def recv_offset(self, src: int, dst: int) -> int:
        """Where the block from `src` to `dst` begins in the output of `dst`."""
        column = self._rank(dst, "dst")
        return sum(row[column] for row in self.counts[: self._rank(src, "src")])

    def replicated(self, instances: int) -> Self:
        result = super().replicated(instances)
        result.counts = tuple(tuple(count * instances for count in row) for row in self.counts)
        return result


def _checked_counts(counts: Sequence[Sequence[int]]) -> Counts:
    require_list(counts, "counts")
    ranks = rank_count(len(counts))
    rows = []
    for src, row in enumerate(counts):
        require_list(row, f"counts[{src}]")
        if len(row) != ranks:
            problem = f"`counts[{src}]` has {plural(len(row), 'count')} for {plural(ranks, 'rank')}"
            raise bad_call("bad-argument", problem, "give one for each rank, with 0 for no data")
        rows.append(
            tuple(
                checked_integer(count, f"counts[{src}][{dst}]", minimum=0)
                for dst, count in enumerate(row)
            )
        )
    if not any(map(any, rows)):
        raise bad_call("bad-argument", "every count is 0, so there is no data")
    return tuple(rows)


class Exchange(NamedTuple):
    """The traffic of an uneven all-to-all, in a call whose size is cut into `chunks`."""

    counts: Counts
    chunks: int

    def transfers(self) -> Iterator[tuple[int, int, int]]:
        """Yields (src, dst, chunks) for each block that leaves its rank."""
        for src, row in enumerate(self.counts):
            yield from ((src, dst, count) for dst, count in enumerate(row) if count and src != dst)


def declared_outputs(collective: Collective) -> list[Contents]:
    return [collective.ends_with(rank) for rank in range(collective.ranks)]


def alltoallv_counts(outputs: Sequence[Contents], inplace: bool) -> Counts | None:
    """The counts of the uneven all-to-all that leaves these outputs; None if there is none.

    As with displacements in MPI, the blocks may lie in any order and with gaps. Each is contiguous
    at both ends, and no chunk goes to two places. In place, a chunk that stays put is in no block.
    """
    counts = [[0] * len(outputs) for _ in outputs]
    seen: set[values.Term] = set()
    for dst, output in enumerate(outputs):
        previous = None
        for position, value in enumerate(output):
            origin = values.origin(value)
            if value is None or (inplace and origin == (dst, position)):
                previous = None
                continue
            if origin is None or origin in seen:
                return None
            src, index = origin
            if counts[src][dst] and previous != (src, index - 1):
                return None
            counts[src][dst] += 1
            seen.add(origin)
            previous = origin
    return tuple(map(tuple, counts)) if seen else None
