"""Tables as flat integer columns, and the few array idioms that every pass needs."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from msl.support.records import Record

# Spelled out, because importing numpy.typing would add to every start-up.
Ints = np.ndarray[Any, np.dtype[np.int64]]
Floats = np.ndarray[Any, np.dtype[np.float64]]
Flags = np.ndarray[Any, np.dtype[np.bool_]]
Column = np.ndarray[Any, np.dtype[Any]]


class Table(Record):
    """The base of records whose fields are all columns of one length."""

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def take(self, rows: Ints | Flags | slice) -> Self:
        return type(self)(**{name: column[rows] for name, column in vars(self).items()})

    def followed_by(self, other: Self) -> Self:
        return type(self)(
            **{name: np.concatenate([mine, vars(other)[name]]) for name, mine in vars(self).items()}
        )


def ints(values: Sequence[int]) -> Ints:
    return np.array(values, dtype=np.int64)


def filled(length: int, value: int) -> Ints:
    return np.full(length, value, dtype=np.int64)


def entries(column: Column) -> Sequence[int]:
    """A column for Python to index. Unlike a list, it takes no time or memory to make."""
    return column.data


def each_row(*columns: Column) -> Iterator[tuple[int, ...]]:
    """The rows as Python's integers. Lists of them would outgrow the processor's caches."""
    return zip(*(column.data for column in columns), strict=True)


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
    return owner, consecutive(0, counts)


def consecutive(starts: Ints | int, counts: Ints) -> Ints:
    """`counts[i]` consecutive numbers from `starts[i]` for each i, end to end."""
    result = np.repeat(starts - offsets(counts)[:-1], counts)
    result += np.arange(len(result))
    return result


def segments(starts: Ints, counts: Ints, size: int) -> tuple[Ints, Ints, Ints]:
    """Cuts 0 to `size` at both ends of every range, so that each range is some whole segments.

    Returns each range's first segment, its number of segments, and the bounds of all segments.
    """
    is_bound = np.zeros(size + 1, dtype=bool)
    is_bound[starts] = is_bound[starts + counts] = True
    bounds = np.flatnonzero(is_bound)
    number = np.empty(size + 1, dtype=np.int64)
    number[bounds] = np.arange(len(bounds))
    first = number[starts]
    return first, number[starts + counts] - first, bounds


def changes(*columns: Ints) -> Flags:
    """Marks the first row, and each row that differs from the one before it."""
    result = np.zeros(len(columns[0]), dtype=bool)
    result[:1] = True
    for column in columns:
        result[1:] |= column[1:] != column[:-1]
    return result


def latest(marked: Flags) -> Ints:
    """For each row, the nearest marked row at or before it; -1 if there is none."""
    rows = np.arange(1, len(marked) + 1)
    rows *= marked
    rows -= 1
    return np.maximum.accumulate(rows, out=rows)


def earliest(marked: Flags) -> Ints:
    """For each row, the nearest marked row at or after it; the length if there is none."""
    rows = np.arange(-len(marked), 0)
    rows *= marked
    rows += len(marked)
    np.minimum.accumulate(rows[::-1], out=rows[::-1])
    return rows


def shifted(column: Column, first: int) -> Column:
    """For each row, the value of the row before it."""
    result = np.empty_like(column)
    result[:1] = first
    result[1:] = column[:-1]
    return result


def _packed(columns: Sequence[Ints | Flags], spare_bits: int) -> tuple[Ints, int] | None:
    """One key that sorts as `columns` do, and its bits; None if `spare_bits` would not be left."""
    lows = [int(column.min()) for column in columns]
    widths = [(int(c.max()) - low).bit_length() for c, low in zip(columns, lows, strict=True)]
    if sum(widths) + spare_bits > 63:
        return None
    key = np.subtract(columns[0], lows[0], dtype=np.int64)
    for column, low, width in zip(columns[1:], lows[1:], widths[1:], strict=True):
        if width:
            key <<= width
            key += column
            if low:
                key -= low
    return key, sum(widths)


def _sort_with_rows(key: Ints) -> Ints:
    """Sorts `key` in place, and returns the row that each entry came from."""
    # Sorting one packed key is several times faster than lexsort or a stable argsort.
    rows, row_bits = np.arange(len(key)), len(key).bit_length()
    if (key[1:] < key[:-1]).any():
        key <<= row_bits
        key |= rows
        key.sort()
        np.bitwise_and(key, (1 << row_bits) - 1, out=rows)
        key >>= row_bits
    return rows


def sort_order(*columns: Ints | Flags) -> Ints:
    """The stable order of rows by `columns`, most significant first."""
    length = len(columns[0])
    if length and (packed := _packed(columns, length.bit_length())):
        return _sort_with_rows(packed[0])
    return np.lexsort(columns[::-1])


def distinct(*columns: Ints) -> Ints:
    """The first row of each distinct combination of values, in sorted order of the values."""
    length = len(columns[0])
    if length and (packed := _packed(columns, length.bit_length())):
        order = _sort_with_rows(packed[0])
        return order[changes(packed[0])]
    return grouped(*columns)[1]


def grouped(*columns: Ints) -> tuple[Ints, Ints]:
    """Groups equal rows. Returns each row's group, in sorted order, and each group's first row."""
    length = len(columns[0])
    if length and (packed := _packed(columns, length.bit_length())):
        key, bits = packed
        if 1 << bits <= length:  # a table of all keys is quicker than a sort
            first = filled(1 << bits, length)
            np.minimum.at(first, key, np.arange(length))
            is_used = first < length
            return (np.cumsum(is_used) - 1)[key], first[is_used]
        order = _sort_with_rows(key)
        new = changes(key)
    else:
        order = np.lexsort(columns[::-1])
        new = changes(*(column[order] for column in columns))
    group = np.empty_like(order)
    group[order] = np.cumsum(new) - 1
    return group, order[new]
