"""The least and the greatest sum over every order of addition, for a few terms."""

from functools import cache

import numpy as np

from msl.emulator.arithmetic import Array
from msl.emulator.floats import Grid

MOST_TERMS = 8


def extreme_sums(terms: Array, grid: Grid) -> tuple[Array, Array]:
    """For each column of finite float64 `terms` in which no partial sum overflows.

    Rounding never reverses an inequality, so the least sum of a set of terms comes from the least
    sums of two parts of it. Any partial sum may also be kept in float32 or float64.
    """
    both = np.concatenate([terms, -terms], axis=1)  # the greatest is the least of the negated
    least = {1 << rank: row for rank, row in enumerate(both)}
    spare = np.empty(both.shape[1])
    for whole, parts in _splits(len(terms)):
        wide = np.full(both.shape[1], np.inf)
        for part in parts:
            np.minimum(wide, np.add(least[part], least[whole ^ part], out=spare), out=wide)
        if grid.precision < 24:
            wide = np.minimum(wide, wide.astype(np.float32))
        least[whole] = np.minimum(wide, grid.round(wide).astype(np.float64))
    low, negated = np.split(grid.round(least[(1 << len(terms)) - 1]).astype(np.float64), 2)
    return low, -negated


@cache
def _splits(terms: int) -> list[tuple[int, list[int]]]:
    """Each set of several terms as a bit mask, after its subsets, with one side of each split."""
    return [
        (whole, [part for part in range(1, whole) if part & whole == part < whole ^ part])
        for whole in range(1, 1 << terms)
        if whole.bit_count() > 1
    ]
