"""The choice of files is held to an exhaustive search."""

from itertools import groupby, product
from math import inf, log
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from msl.backends.msccl.targets import AZURE
from msl.simulator.results import Baseline
from msl.tuner.calls import IN_PLACE, Calls, common_sizes
from msl.tuner.evaluate import Evaluation
from msl.tuner.ranges import MIN_GAIN, RowSpan, best_spans, choose, crossing, fewest_spans
from msl.tuner.search import Scores
from tests.tuner.conftest import PAIR, recipe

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


def runs_of(owners):
    """The (row, columns) of each file, given each column's row or None."""
    runs = groupby(range(len(owners)), key=owners.__getitem__)
    return [(row, list(columns)) for row, columns in runs if row is not None]


@given(st.lists(st.sampled_from([0.9, 1.01, 1.02, 1.045, 1.06, 1.2]), min_size=12, max_size=12))
def test_the_fewest_files_each_gain_enough_and_lose_little_to_the_best(speedups):
    speedups = np.array(speedups).reshape(3, 4)
    table = np.where(speedups > 1, np.log(speedups), LOSS)
    [best] = best_spans([table], 4, [speedups >= MIN_GAIN])

    def owners_of(spans):
        return [next((s.row for s in spans if s.first <= c <= s.last), None) for c in range(4)]

    def achieved(owners):
        return np.array([1 if row is None else speedups[row, c] for c, row in enumerate(owners)])

    def is_allowed(owners):
        earns = all(speedups[row, columns].max() >= MIN_GAIN for row, columns in runs_of(owners))
        is_near = (achieved(owners) * MIN_GAIN > achieved(owners_of(best))).all()
        return earns and is_near and achieved(owners).min() >= 1

    chosen = fewest_spans(table, best, np.ones(4, bool), np.ones(4, bool))

    allowed = filter(is_allowed, product([None, 0, 1, 2], repeat=4))
    assert is_allowed(owners_of(chosen))
    assert len(chosen) == min(len(runs_of(owners)) for owners in allowed)


@pytest.mark.parametrize(("gain", "files"), [(1.029, 1), (1.031, 2)])
def test_a_second_file_must_gain_three_percent_over_the_first(gain, files):
    table = np.array([[log(2), log(2)], [LOSS, log(2 * gain)]])
    [best] = best_spans([table], 4)
    both = np.ones(2, bool)
    assert (len(best), len(fewest_spans(table, best, both, both))) == (2, files)


@pytest.mark.parametrize(("chunks", "files"), [(4, 1), (16, 2)])
def test_no_file_is_saved_by_giving_up_the_round_sizes_beside_a_sample(chunks, files):
    """A call of 80 bytes divides into 4 chunks, but not into 16."""
    curves = [{64: 10.0, 4096: 50.0}, {64: 10.1, 4096: 20.0}]
    assert len(chosen_among((64, 4096), curves, [2, chunks])) == files


@pytest.mark.parametrize(("between", "files"), [(20.0, 3), (22.5, 2)])
def test_a_file_is_kept_for_what_it_gains_between_two_samples(between, files):
    """The second candidate gains only 1% at 2048. At 1536, the other two take 23."""
    curves = [
        {1024: 18.0, 1536: 23.0, 2048: 28.0, 4096: 48.0},
        {1024: 19.0, 1536: between, 2048: 24.0, 4096: 40.0},
        {1024: 22.0, 1536: 23.0, 2048: 24.2, 4096: 30.0},
    ]
    chosen = chosen_among((1024, 2048, 4096), curves, [2, 2, 2])
    assert len(chosen) == files
    [at_1536] = [file.recipe for file in chosen if 1536 in file.sizes]
    assert (at_1536 == recipe(instances=2)) == (files == 3)


def chosen_among(samples, curves, chunks):
    """The files, if the candidates' times run straight between the points of `curves`."""
    scores = Scores(Calls("allreduce", PAIR, AZURE, IN_PLACE, samples), [])
    curve_of = {recipe(instances=number): curve for number, curve in enumerate(curves, 1)}

    def times(each, sizes):
        curve = curve_of[each]
        return {size: np.interp(size, list(curve), list(curve.values())) for size in sizes}

    def evaluator(tasks):
        return (Evaluation(times(task.recipe, task.to_beat), {}) for task in tasks)

    for each, own in zip(curve_of, chunks, strict=True):
        scores.evaluations[each] = Evaluation(times(each, samples), {}, "LL", own, samples[-1])
    with patch("msl.tuner.search.baseline", return_value=Baseline(100.0, "made up")):
        return choose([scores], 4, evaluator)


def test_a_lone_file_can_be_one_that_is_the_fastest_nowhere():
    table = np.array([[5, LOSS], [LOSS, 5], [4, 4]])
    assert best_spans([table], 1) == [[RowSpan(2, 0, 1)]]
    assert best_spans([table], 2) == [[RowSpan(0, 0, 0), RowSpan(1, 1, 1)]]


def test_no_file_spans_a_size_at_which_it_loses():
    assert best_spans([np.array([[5, LOSS, 4]])], 1) == [[RowSpan(0, 0, 0)]]


def test_calls_without_candidates_get_no_file():
    assert best_spans([np.zeros((0, 3)), np.ones((1, 1))], 4) == [[], [RowSpan(0, 0, 0)]]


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
