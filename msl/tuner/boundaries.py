"""Widens each chosen file's range into the gaps between the sampled sizes."""

from collections.abc import Sequence
from math import inf

from msl.tuner.bundle import Entry
from msl.tuner.evaluate import Judge
from msl.tuner.ranges import Choice, simulate_missing

Line = tuple[float, float]
"""The times at both ends of a gap."""


def entries_for(chosen: Sequence[Choice], least: int, most: int, judge: Judge) -> list[Entry]:
    """A range ends where its time crosses the next file's or the stock library's.

    The first and the last sample stand for all sizes down to `least` and up to `most`.
    """
    around = [_with_neighbours(choice) for choice in chosen]
    simulate_missing(around, judge)
    entries = []
    for choice, wider in zip(chosen, around, strict=True):
        first, last = choice.sizes[0], choice.sizes[-1]
        below, above = wider.sizes[0], wider.sizes[-1]
        low, high = least, most
        if below < first:
            rivals = _rivals(choice, chosen, below, (below, first))
            low = max(
                crossing(below, first, rival, _line(choice, below, first)) for rival in rivals
            )
        if above > last:
            rivals = _rivals(choice, chosen, above, (last, above))
            own = _line(choice, last, above)
            high = min(crossing(last, above, own, rival) for rival in rivals) - 1
        largest = choice.scores.evaluations[choice.recipe].largest
        entries.append(Entry(choice.recipe, low, min(high, largest)))
    return entries


def crossing(low: int, high: int, left: Line, right: Line) -> int:
    """The round size, above `low` and up to `high`, from which `right` is the faster."""
    if right[1] >= left[1] or right[0] == inf:
        return high if right[0] > left[0] else low + 1
    if right[0] <= left[0] or left[1] == inf:
        return low + 1
    behind, ahead = right[0] - left[0], left[1] - right[1]
    size = low + int((high - low) * behind / (behind + ahead))
    grain = 1 << max(0, size.bit_length() - 5)
    return min(high, (size // grain + 1) * grain)


def _with_neighbours(choice: Choice) -> Choice:
    sizes = choice.scores.calls.sizes
    first, last = sizes.index(choice.sizes[0]), sizes.index(choice.sizes[-1])
    return choice._replace(sizes=sizes[max(0, first - 1) : last + 2])


def _rivals(
    choice: Choice, chosen: Sequence[Choice], size: int, gap: tuple[int, int]
) -> list[Line]:
    """The stock library, and the file that has `size`, if one has."""
    stock = choice.scores.stock
    owners = (other for other in chosen if other.scores is choice.scores and size in other.sizes)
    return [(stock[gap[0]], stock[gap[1]]), *(_line(owner, *gap) for owner in owners)]


def _line(choice: Choice, low: int, high: int) -> Line:
    """At an end that would not select the file, its time is taken at the worst that it can be."""
    times = choice.scores.evaluations[choice.recipe].times
    if low not in times:
        return times[high], times[high]
    return times[low], times.get(high, times[low] * high / low)
