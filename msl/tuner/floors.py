"""Lower bounds on a candidate's times, which spare it simulations."""

from collections.abc import Callable, Iterator, Mapping
from math import inf


def implied_floor(times: Mapping[int, float], size: int) -> float:
    """A lower bound on a file's time at `size`, given its `times` at other sizes.

    A call takes no less than a smaller one, and no less for each byte than a larger one. The
    simulator has rare exceptions to this rule, and times corrected by measurements do not obey it.
    """
    finite = ((known, time) for known, time in times.items() if time < inf)
    return max((time * min(1, size / known) for known, time in finite), default=0.0)


def needed_times(
    time_of: Callable[[int], float], floors: Mapping[int, float], to_beat: Mapping[int, float]
) -> Iterator[tuple[int, float]]:
    """The time at each size of `floors` where neither that nor another time rules out a win."""
    times: dict[int, float] = {}
    for size in _coarse_to_fine(sorted(floors)):
        if max(floors[size], implied_floor(times, size)) < to_beat[size]:
            times[size] = time_of(size)
            yield size, times[size]


def _coarse_to_fine(sizes: list[int]) -> Iterator[int]:
    """The sizes in the order that bounds the others soonest: both ends, then the midpoints."""
    yield from dict.fromkeys(sizes[:1] + sizes[-1:])
    spans = [(0, len(sizes) - 1)]
    for low, high in spans:
        if high - low > 1:
            middle = (low + high) // 2
            yield sizes[middle]
            spans += (low, middle), (middle, high)
