"""Tables as flat integer columns, and the few array idioms that every pass needs."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

# Spelled out, because importing numpy.typing would add to every start-up.
Ints = np.ndarray[Any, np.dtype[np.int64]]
Floats = np.ndarray[Any, np.dtype[np.float64]]
Flags = np.ndarray[Any, np.dtype[np.bool_]]
Column = np.ndarray[Any, np.dtype[Any]]


class Table:
    """The base of dataclasses whose fields are all columns of one length."""

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def take(self, rows: Ints | Flags | slice) -> Self:
        return type(self)(**{name: column[rows] for name, column in vars(self).items()})

    def replace(self, **columns: Column) -> Self:
        return type(self)(**(vars(self) | columns))

    def followed_by(self, other: Self) -> Self:
        return type(self)(
            **{name: np.concatenate([mine, vars(other)[name]]) for name, mine in vars(self).items()}
        )


def ints(values: Sequence[int]) -> Ints:
    return np.array(values, dtype=np.int64)


def filled(length: int, value: int) -> Ints:
    return np.full(length, value, dtype=np.int64)


def totals(groups: Ints, size: int, weights: Ints | Flags | None = None) -> Ints:
    """For each of `size` groups, its number of rows or the sum of their weights."""
    return np.bincount(groups, weights, size).astype(np.int64, copy=False)


def offsets(counts: Ints) -> Ints:
    """Where each run starts when runs of `counts` lie end to end; the last entry is the total."""
    result = filled(len(counts) + 1, 0)
    np.cumsum(counts, out=result[1:])
    return result


def expand(counts: Ints) -> tuple[Ints, Ints]:
    """Makes `counts[i]` rows for each i, and returns each row's i and its position among them."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - offsets(counts)[owner]


def changes(*columns: Ints) -> Flags:
    """Marks the first row, and each row that differs from the one before it."""
    result = np.zeros(len(columns[0]), dtype=bool)
    result[:1] = True
    for column in columns:
        result[1:] |= column[1:] != column[:-1]
    return result


def latest(marked: Flags) -> Ints:
    """For each row, the nearest marked row at or before it; -1 if there is none."""
    return np.maximum.accumulate(np.where(marked, np.arange(len(marked)), -1))


def earliest(marked: Flags) -> Ints:
    """For each row, the nearest marked row at or after it; the length if there is none."""
    return len(marked) - 1 - latest(marked[::-1])[::-1]


def shifted(column: Column, first: int) -> Column:
    """For each row, the value of the row before it."""
    result = np.empty_like(column)
    result[:1] = first
    result[1:] = column[:-1]
    return result


def sort_order(*columns: Ints | Flags) -> Ints:
    """The stable order of rows by `columns`, most significant first."""
    length = len(columns[0])
    if length == 0:
        return filled(0, 0)
    lows = [int(column.min()) for column in columns]
    widths = [(int(c.max()) - low).bit_length() for c, low in zip(columns, lows, strict=True)]
    row_bits = length.bit_length()
    if sum(widths) + row_bits > 63:
        return np.lexsort(columns[::-1])
    # Sorting one packed key is several times faster than lexsort or a stable argsort.
    key = filled(length, 0)
    for column, low, width in zip(columns, lows, widths, strict=True):
        if width:
            key <<= width
            key += column.astype(np.int64, copy=False) - low
    key <<= row_bits
    key |= np.arange(length)
    key.sort()
    return key & ((1 << row_bits) - 1)


def distinct(*columns: Ints) -> Ints:
    """The first row of each distinct combination of values, in sorted order of the values."""
    order = sort_order(*columns)
    return order[changes(*(column[order] for column in columns))]


def grouped(*columns: Ints) -> tuple[Ints, Ints]:
    """Groups equal rows. Returns each row's group, in sorted order, and each group's first row."""
    order = sort_order(*columns)
    new = changes(*(column[order] for column in columns))
    group = filled(len(order), 0)
    group[order] = np.cumsum(new) - 1
    return group, order[new]
