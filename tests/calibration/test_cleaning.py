import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from msl.calibration.cleaning import clean_series


def cleaned(*rows):
    """The indices of the cold and the stalled rows. A row is a time, or one per placement."""
    series = clean_series(
        (1 << index, time)
        for index, row in enumerate(rows)
        for time in (row if isinstance(row, tuple) else (row,))
    )
    assert len(series.times) + len(series.cold) + len(series.stalled) == len(rows)
    return tuple([size.bit_length() - 1 for size in sizes] for sizes in series[1:])


@pytest.mark.parametrize(
    ("rows", "cold", "stalled"),
    [
        ([(60, 58), (40, 41), (40, 40), (42, 41)], [0], []),
        ([900, 880, 35, 35, 36], [0, 1], []),
        ([(900, 35), (35, 35), (36, 4000), (37, 37)], [], []),
        ([30, 31, 5000, 9000, 40, 60], [], [2, 3]),
        ([100, 200, (1700, 1690), 800, 1600], [], [2]),
        ([100, 200, 400, 9000], [], [3]),
        ([30, 40, (260, 270), (340, 300), (210, 280), 320], [], []),
        ([100, 101, 99, 100, 50, 51, 60], [], []),
        ([30, (300, 301), (305, 310), 100, 200], [], []),
        ([30, 31, (64, 65), 33, 40], [], []),
        ([500], [], []),
    ],
)
def test_disturbances_go_and_cliffs_stay(rows, cold, stalled):
    assert cleaned(*rows) == (cold, stalled)


def test_a_size_takes_the_lesser_of_two_times_and_the_median_of_more():
    timings = [(0, 0.1), (8, 11.0), (8, 10.0), (16, 9.0), (16, 12.0), (16, 500.0), (32, 0.0)]
    assert clean_series(timings).times == ((8, 10.0), (16, 12.0))


@settings(max_examples=40, derandomize=True)
@given(st.floats(5, 500), st.floats(1, 400), st.integers(0, 25), st.floats(4, 1000))
def test_one_slow_row_is_all_that_a_smooth_series_loses(latency, rate, index, factor):
    rows = [latency + (64 << power) / rate / 1e3 for power in range(26)]
    assert cleaned(*rows) == ([], [])
    rows[index] *= factor
    assert cleaned(*rows) == (([], [index]) if index else ([0], []))
