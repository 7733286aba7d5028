"""The deadline of a search, which leaves time to write the files that it has found."""

from collections.abc import Sequence

from msl.support.deadline import Deadline
from msl.tuner.search import Scores

_OVERTIME = 0.2
"""The share of the limit by which writing is planned to run over it."""


class TimeLimit(Deadline):
    """Passes after `seconds`, or sooner if the best files of `searches` take long to write."""

    def __init__(self, seconds: float | None = None) -> None:
        super().__init__(seconds)
        self.searches: Sequence[Scores] = ()
        self._overtime = _OVERTIME * (seconds or 0.0)

    @property
    def seconds_left(self) -> float:
        if not self.is_limited:
            return super().seconds_left
        writing = sum(map(_seconds_to_write, self.searches))
        return max(0.0, super().seconds_left - max(0.0, writing - self._overtime))


def _seconds_to_write(scores: Scores) -> float:
    winners = {
        ranked[0].recipe
        for size in scores.samples
        if (ranked := scores.ranked(size)) and ranked[0].time_us < scores.stock[size]
    }
    return sum(scores.evaluations[recipe].seconds_to_write for recipe in winners)
