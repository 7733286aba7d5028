"""What the verifier reports."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from msl.diagnostics import Diagnostic, Site, plural
from msl.ir.columns import Flags
from msl.ir.schedule import Schedule


class Finding(NamedTuple):
    """A fault, or with severity `note`, something that the verifier cannot know."""

    diagnostic: Diagnostic
    steps: tuple[int, ...] = ()
    """The steps concerned, as rows of the schedule's steps."""
    safe_bytes: int | None = None
    """For a deadlock, the largest size that does not hang; 0 if there is none."""

    @property
    def code(self) -> str:
        return self.diagnostic.code

    @property
    def is_fault(self) -> bool:
        return self.diagnostic.severity == "error"

    def repeated(self, times: int, what: str) -> "Finding":
        """This finding as the first of `times` alike."""
        if times <= 1:
            return self
        notes = *self.diagnostic.notes, (None, f"likewise for {plural(times - 1, f'more {what}')}")
        return self._replace(diagnostic=self.diagnostic._replace(notes=notes))

    def with_detail(self, detail: str) -> "Finding":
        details = *self.diagnostic.details, detail
        return self._replace(diagnostic=self.diagnostic._replace(details=details))

    def as_note(self) -> "Finding":
        return self._replace(diagnostic=self.diagnostic._replace(severity="note"))


def fault(code: str, message: str, site: Site | None, *details: str) -> Finding:
    return Finding(Diagnostic(code, message, site, details))


def first_of(broken: Flags, what: str, describe: Callable[[int], Finding]) -> list[Finding]:
    """One finding for all the marked rows, or none."""
    if not broken.any():
        return []
    return [describe(int(broken.argmax())).repeated(int(np.count_nonzero(broken)), what)]


def step_fault(schedule: Schedule, code: str, step: int, words: str, *details: str) -> Finding:
    message = f"{schedule.step_name(step)} {words}"
    return Finding(Diagnostic(code, message, schedule.site_of(step), details), (step,))


def faulty_steps(
    schedule: Schedule, broken: Flags, says: Callable[[int], str], code: str = "load"
) -> list[Finding]:
    return first_of(broken, "step", lambda step: step_fault(schedule, code, step, says(step)))


def faulty_blocks(schedule: Schedule, broken: Flags, says: Callable[[int], str]) -> list[Finding]:
    """A loading fault of the marked threadblocks."""
    name, site = schedule.block_name, schedule.site_of_block
    return first_of(broken, "threadblock", lambda b: fault("load", f"{name(b)} {says(b)}", site(b)))
