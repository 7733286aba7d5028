"""The deadline of a search, which leaves time to write the files that it has found."""

from collections.abc import Sequence

from msl.support.deadline import Deadline
from msl.tuner.search import Scores


class TimeLimit(Deadline):
    """Passes when writing the best files of `searches` would take the rest of `seconds`."""

    def __init__(self, seconds: float | None = None) -> None:
        super().__init__(seconds)
        self.searches: Sequence[Scores] = ()

    @property
    def seconds_left(self) -> float:
        if not self.is_limited:
            return super().seconds_left
        writing = sum(map(_seconds_to_write, self.searches))
        return max(0.0, super().seconds_left - writing)


def _seconds_to_write(scores: Scores) -> float:
    winners = {
        ranked[0].recipe
        for size in scores.samples
        if (ranked := scores.ranked(size)) and ranked[0].time_us < scores.stock[size]
    }
    return sum(scores.evaluations[recipe].seconds_to_write for recipe in winners)
