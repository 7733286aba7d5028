"""Findings about a schedule's threadblocks and steps."""

from collections.abc import Callable

import numpy as np

from msl.backends.findings import Finding, Place
from msl.diagnostics import Diagnostic, Site
from msl.ir.columns import Flags
from msl.ir.schedule import Schedule


def fault(code: str, message: str, site: Site | None, *details: str) -> Finding:
    return Finding(Diagnostic(code, message, site, details))


def rank_fault(schedule: Schedule, code: str, rank: int, words: str, *details: str) -> Finding:
    diagnostic = Diagnostic(code, f"rank {rank} {words}", schedule.site_of_rank(rank), details)
    return Finding(diagnostic, places=(Place(rank),))


def block_fault(schedule: Schedule, code: str, block: int, words: str, *others: int) -> Finding:
    """A fault of one threadblock. `others` are the further threadblocks that `words` name."""
    message, blocks = f"{schedule.block_name(block)} {words}", schedule.blocks
    places = tuple(Place(int(blocks.rank[b]), int(blocks.id[b])) for b in (block, *others))
    return Finding(Diagnostic(code, message, schedule.site_of_block(block)), places=places)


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
    return first_of(broken, "threadblock", lambda b: block_fault(schedule, "load", b, says(b)))
