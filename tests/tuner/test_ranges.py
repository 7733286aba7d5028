"""The choice of files is held to an exhaustive search."""

from itertools import product
from math import inf

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from msl.tuner.boundaries import crossing
from msl.tuner.calls import common_sizes
from msl.tuner.ranges import Span, best_spans

LOSS = -1e6


def tables(rows, columns):
    cell = st.sampled_from([LOSS, 0, 1, 2, 3, 5])
    cells = st.lists(cell, min_size=rows * columns, max_size=rows * columns)
    return cells.map(lambda values: np.array(values, float).reshape(rows, columns))


def every_outcome(table):
    """The (files, gain) of each way to give every column to a row or to none."""
    for owners in product([None, *range(len(table))], repeat=table.shape[1]):
        files = sum(o is not None and (c == 0 or owners[c - 1] != o) for c, o in enumerate(owners))
        yield files, sum(table[o, c] for c, o in enumerate(owners) if o is not None)


@given(tables(2, 4), tables(3, 3), st.integers(1, 5))
def test_the_spans_are_the_best_that_the_limit_allows_and_the_fewest_such(one, other, most):
    outcomes = product(set(every_outcome(one)), set(every_outcome(other)))
    best = max((a[1] + b[1], -a[0] - b[0]) for a, b in outcomes if a[0] + b[0] <= most)

    chosen = best_spans([one, other], most)

    cells = [(n, s.row, c) for n in (0, 1) for s in chosen[n] for c in range(s.first, s.last + 1)]
    assert len({(n, column) for n, _, column in cells}) == len(cells)
    gain = sum((one, other)[n][row, column] for n, row, column in cells)
    assert (gain, -sum(map(len, chosen))) == best


def test_a_lone_file_can_be_one_that_is_the_fastest_nowhere():
    table = np.array([[5, LOSS], [LOSS, 5], [4, 4]])
    assert best_spans([table], 1) == [[Span(2, 0, 1)]]
    assert best_spans([table], 2) == [[Span(0, 0, 0), Span(1, 1, 1)]]


def test_no_file_spans_a_size_at_which_it_loses():
    assert best_spans([np.array([[5, LOSS, 4]])], 1) == [[Span(0, 0, 0)]]


def test_calls_without_candidates_get_no_file():
    assert best_spans([np.zeros((0, 3)), np.ones((1, 1))], 4) == [[], [Span(0, 0, 0)]]


@pytest.mark.parametrize(
    ("left", "right", "size"),
    [
        ((10, 20), (14, 14), 1472),  # they meet at 1433.6
        ((10, 20), (30, 25), 2048),
        ((10, 20), (9, 12), 1025),
        ((10, 20), (inf, inf), 2048),
        ((inf, inf), (10, 20), 1025),
    ],
)
def test_a_range_ends_where_the_times_cross(left, right, size):
    assert crossing(1024, 2048, left, right) == size


@given(st.integers(1, 1 << 30), st.integers(1, 1 << 30), st.tuples(*[st.floats(0.1, 1e6)] * 4))
def test_a_crossing_leaves_each_sample_to_its_own_file(low, gap, times):
    assert low < crossing(low, low + gap, times[:2], times[2:]) <= low + gap


def test_the_sampled_sizes_are_those_that_calls_can_have():
    assert common_sizes(4, 0, 100) == (4, 8, 16, 32, 64)
    assert common_sizes(24, 40, 200) == (48, 96, 192)
    assert common_sizes(4, 1030, 1999) == (1996,)
    assert common_sizes(4, 5, 7) == ()
