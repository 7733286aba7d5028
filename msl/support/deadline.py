"""The time limit of a search, which synthesis, tree packing and the tuner share."""

import math
import time

from msl.diagnostics import Diagnostic, MslError

GRACE_SECONDS = 2.0
"""The time that a search gets for its first answer, however short its limit is."""


class OutOfTime(MslError):
    """The error that a deadline passed before a search had any answer."""

    def __init__(self) -> None:
        message = "the time limit passed before an answer was found; a schedule may still exist"
        super().__init__(Diagnostic("out-of-time", message, None, ("raise the time limit",)))


class Deadline:
    """The moment at which a search must stop: `seconds` from now, or never for None.

    A deadline of 0 seconds has passed at once. `cut_short` records that `has_passed` has returned
    True, which means that some search stopped early.
    """

    def __init__(self, seconds: float | None = None) -> None:
        self._start = time.monotonic()
        self._end = math.inf if seconds is None else self._start + seconds
        self.is_limited = seconds is not None
        self.cut_short = False

    @property
    def seconds_left(self) -> float:
        """The time that remains: infinite without a limit, and never negative."""
        return max(0.0, self._end - time.monotonic())

    def has_passed(self) -> bool:
        """Whether to stop. Ask only where work remains, as True is recorded in `cut_short`."""
        if self.seconds_left == 0:
            self.cut_short = True
        return self.cut_short

    def check(self) -> None:
        """Raises OutOfTime if the deadline has passed."""
        if self.has_passed():
            raise OutOfTime

    def for_first_answer(self) -> "Deadline":
        """A deadline with GRACE_SECONDS at least, so that a short limit still gives an answer."""
        if not self.is_limited:
            return self
        return Deadline(max(self._end, self._start + GRACE_SECONDS) - time.monotonic())
