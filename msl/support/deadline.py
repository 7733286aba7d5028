"""The time limit."""

import time

from msl.diagnostics import Diagnostic, MslError

GRACE_SECONDS = 2.0


class OutOfTime(MslError):
    """The time limit came before any answer."""

    def __init__(self) -> None:
        message = "the time limit passed before an answer was found; a schedule may still exist"
        super().__init__(Diagnostic("out-of-time", message, None, ("raise the time limit",)))


class Clock:
    """`deadline` is on `time.monotonic`. `cut_short` says that it has stopped some search."""

    def __init__(self, seconds: float | None = None) -> None:
        self._start = time.monotonic()
        self.deadline = None if seconds is None else self._start + seconds
        self.cut_short = False

    @property
    def left(self) -> float:
        return float("inf") if self.deadline is None else max(0, self.deadline - time.monotonic())

    def for_first_answer(self) -> "Clock":
        """A very short limit should give a poor answer rather than none."""
        if self.deadline is None:
            return self
        return Clock(max(self.deadline, self._start + GRACE_SECONDS) - time.monotonic())

    def is_up(self) -> bool:
        """To be asked only where work remains."""
        self.cut_short |= not self.left
        return self.cut_short

    def check(self) -> None:
        if self.is_up():
            raise OutOfTime
