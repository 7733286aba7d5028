"""Takes cold first rows and stalls out of a measured series, and keeps its real cliffs."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import median_low
from typing import NamedTuple

_AGREEMENT = 1.1
"""Times within this ratio of each other confirm each other."""
_STALL = 1.5
"""From this ratio, a time that nothing confirms is a stall."""
_CONFIRMED_STALL = 3.0
"""The same for a time that another confirms. Libraries do get twice as fast at a larger size."""
_PLATEAU = 4
"""So many agreeing times at neighbouring sizes are no accident, however slow they are."""

_Point = tuple[int, float]


class CleanSeries(NamedTuple):
    """One time for each size that can be believed, and the sizes that were left out."""

    times: tuple[_Point, ...]
    """(bytes, microseconds) by rising size."""
    cold: tuple[int, ...]
    stalled: tuple[int, ...]


def clean_series(timings: Iterable[_Point]) -> CleanSeries:
    """`timings` has (bytes, microseconds) of one program, in any order.

    A size may come several times, for both placements or from repeated runs. Its time is then the
    low median, which of two is the lesser: a disturbance only ever adds time.
    """
    repeats: dict[int, list[float]] = defaultdict(list)
    for size, time in timings:
        if size > 0 and time > 0:
            repeats[size].append(time)
    points = [(size, median_low(repeats[size])) for size in sorted(repeats)]
    kept: list[_Point] = []
    cold, stalled = [], []
    for index, (size, time) in enumerate(points):
        larger = points[index + 1 :]
        nearby = [
            each for near, _ in points[max(0, index - 1) : index + 2] for each in repeats[near]
        ]
        agreeing = sum(time / _AGREEMENT <= each <= time * _AGREEMENT for each in nearby)
        if not kept and larger and agreeing < _PLATEAU and _is_cold(time, larger):
            cold.append(size)
        elif kept and agreeing < _PLATEAU and _is_stall((size, time), kept[-1], larger, agreeing):
            stalled.append(size)
        else:
            kept.append((size, time))
    return CleanSeries(tuple(kept), tuple(cold), tuple(stalled))


def _is_cold(time: float, larger: Sequence[_Point]) -> bool:
    fastest = min(each for _, each in larger)
    return time > _AGREEMENT * larger[0][1] or time > _CONFIRMED_STALL * fastest


def _is_stall(point: _Point, previous: _Point, larger: Sequence[_Point], agreeing: int) -> bool:
    """Whether the time stands out on both sides. After a cliff, the larger sizes stay slow."""
    (size, time), (previous_size, previous_time) = point, previous
    limit = _CONFIRMED_STALL if agreeing > 1 else _STALL
    if not larger:
        return time > limit * previous_time * size / previous_size
    fastest_size, fastest_time = min(larger, key=lambda each: each[1])
    share = (size - previous_size) / (fastest_size - previous_size)
    expected = previous_time + share * max(0.0, fastest_time - previous_time)
    return time > _STALL * fastest_time and time > limit * expected
