"""What every method finds: which chunk is copied across which pair of ranks at which step."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from msl.ir.columns import Ints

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
