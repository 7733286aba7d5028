"""What every method finds: which chunk is copied across which pair of ranks at which step."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from msl.ir.columns import Ints, expand, filled, grouped, sort_order, totals

Send = tuple[int, int, int, int, int]
"""One row of a plan: origin, index, src, dst, step."""


@dataclass(frozen=True, eq=False)
class Plan:
    """Copies only: an allgather, a broadcast or an alltoall. Sums are plans played backwards.

    In each row, chunk `index` of the input of rank `origin` goes from `src` to `dst` in `step`.
    Steps count from 0. `src` is the origin, or received the chunk in an earlier step, and no rank
    receives a chunk twice. The rows may be in any order.

    An input has `chunks` chunks. In an alltoall it has that many for each rank, so chunk `index`
    is bound for rank `index // chunks`.
    """

    chunks: int
    origin: Ints
    index: Ints
    src: Ints
    dst: Ints
    step: Ints

    @classmethod
    def of(cls, chunks: int, sends: Iterable[Send]) -> Self:
        return cls(chunks, *np.array(list(sends), dtype=np.int64).reshape(-1, 5).T)

    @property
    def steps(self) -> int:
        return int(self.step.max(initial=-1)) + 1

    def __len__(self) -> int:
        return len(self.step)

    def fan_out(self) -> Ints:
        """For each row, the ranks that its sender gives the chunk to in that step."""
        together = grouped(self.origin, self.index, self.src, self.step)[0]
        return totals(together, 0)[together]

    def refined(self, parts: int) -> Self:
        """The same plan with each chunk cut into `parts`."""
        row, part = expand(filled(len(self), parts))
        ends = self.src[row], self.dst[row], self.step[row]
        index = self.index[row] * parts + part
        return type(self)(self.chunks * parts, self.origin[row], index, *ends)

    def _chunk_numbers(self) -> Ints:
        return grouped(self.origin, self.index)[0]

    def by_depth(self) -> Self:
        """The same copies, each in the step after its chunk reached the sender."""
        order = sort_order(self.step)
        depth: dict[tuple[int, int], int] = {}
        columns = self._chunk_numbers(), self.src, self.dst
        for chunk, src, dst in zip(*(column[order].tolist() for column in columns), strict=True):
            depth[chunk, dst] = depth.get((chunk, src), -1) + 1
        step = filled(len(self), 0)
        step[order] = list(depth.values())
        return replace(self, step=step)

    def tidied(self) -> Self:
        """Without idle steps, and with chunks that go the same ways side by side.

        Only for plans in which an origin's chunks all have the same destinations.
        """
        step = grouped(self.step)[0]
        if self.chunks == 1:
            return replace(self, step=step)
        way, chunk = grouped(step, self.src, self.dst)[0], self._chunk_numbers()
        ways = way[sort_order(chunk, way)].reshape(int(chunk.max()) + 1, -1)
        order = np.lexsort([*ways.T[::-1], np.arange(len(ways)) // self.chunks])
        return replace(self, index=np.argsort(order)[chunk] % self.chunks, step=step)
