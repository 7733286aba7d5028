"""Findings about a schedule's threadblocks and steps."""

from collections.abc import Callable

import numpy as np

from msl.backends.findings import Finding
from msl.diagnostics import Diagnostic, Site
from msl.ir.columns import Flags
from msl.ir.schedule import Schedule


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
