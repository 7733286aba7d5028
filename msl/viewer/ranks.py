"""Which ranks a page holds."""

import re
from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np

from msl.backends.msccl.verifier.findings import Finding
from msl.diagnostics import Diagnostic, Site, bad_call, plural, spans, warning
from msl.ir.columns import Ints, totals
from msl.ir.schedule import Schedule
from msl.loader.sources import Loaded
from msl.support.units import MAX_RANKS, whole_number

MOST_RANKS_SHOWN_WHOLE = 32
RANKS_SHOWN_OF_MANY = 8
COMFORTABLE_STEPS = 12_000
MAX_STEPS = 150_000
"""A browser needs many seconds to draw more."""

_CHUNKS_PER_STEP = 8
"""A chunk is data and a step is also drawn, so this many chunks cost about as much as one step."""


def parse_ranks(text: str) -> list[int]:
    """The ranks in text such as `0-3,8`."""
    ranks: set[int] = set()
    for word in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?", word)
        if not match or int(match[1]) > (last := int(match[2] or match[1])):
            raise ValueError(f"{text!r} is not a list of ranks such as 0-3,8")
        if last >= MAX_RANKS:
            raise ValueError(f"no file has a rank {last}; the last possible is {MAX_RANKS - 1}")
        ranks.update(range(int(match[1]), last + 1))
    return sorted(ranks)


def wanted_ranks(show: str | Iterable[int]) -> list[int]:
    if isinstance(show, str):
        try:
            return parse_ranks(show)
        except ValueError as error:
            raise bad_call("bad-argument", str(error)) from None
    ranks = islice(show, MAX_RANKS + 1) if isinstance(show, Iterable) else [show]
    return sorted({whole_number(rank, "a rank to show", least=0) for rank in ranks})


def check_ranks(files: Sequence[Loaded], wanted: list[int] | None) -> None:
    """Raises MslError if no file has any of the ranks that are wanted."""
    if wanted == []:
        raise bad_call("bad-rank", "the list of ranks to show is empty")
    largest = max(files, key=lambda loaded: loaded.schedule.ranks)
    if wanted and min(wanted) >= largest.schedule.ranks:
        absent = _absent(largest, wanted)
        which = largest.name if len(files) == 1 else f"the largest file, {largest.name},"
        count = plural(largest.schedule.ranks, "rank")
        raise bad_call("bad-rank", f"cannot show {absent}: {which} has {count}, numbered from 0")


def absent_ranks(loaded: Loaded, wanted: list[int] | None) -> list[Diagnostic]:
    """A warning if the file lacks ranks that are wanted."""
    if not (absent := _absent(loaded, wanted)):
        return []
    count, shown = plural(loaded.schedule.ranks, "rank"), _named(shown_ranks(loaded, wanted))
    return [
        warning(
            "absent-rank",
            f"a file of {count} has no {absent}, so its tab shows {shown}",
            Site(loaded.name),
        )
    ]


def _absent(loaded: Loaded, wanted: list[int] | None) -> str:
    ranks = [rank for rank in wanted or () if rank >= loaded.schedule.ranks]
    return _named(ranks) if ranks else ""


def _named(ranks: list[int]) -> str:
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {spans(ranks)}"


def shown_ranks(loaded: Loaded, wanted: list[int] | None) -> list[int]:
    """Those of `wanted` that the file has; else all, or a few that begin with its findings'."""
    count, cost = loaded.schedule.ranks, _costs(loaded.schedule)
    if present := [rank for rank in wanted or () if rank < count]:
        ranks = present
    elif count <= MOST_RANKS_SHOWN_WHOLE and cost.sum() <= COMFORTABLE_STEPS:
        ranks = list(range(count))
    else:
        at_fault = [rank for f in loaded.faults for rank in ranks_of(loaded.schedule, f)]
        first = list(dict.fromkeys([*at_fault, *range(count)]))[:RANKS_SHOWN_OF_MANY]
        affordable = int(np.searchsorted(np.cumsum(cost[first]), COMFORTABLE_STEPS // 2, "right"))
        ranks = sorted(first[: max(2, affordable)])
    if cost[ranks].sum() > MAX_STEPS:
        problem = f"ranks {spans(ranks)} of {loaded.name} are too much for one page"
        amount = f"they come to {int(cost[ranks].sum()):,} steps, and the limit is {MAX_STEPS:,}"
        raise bad_call("limit", problem, amount, "choose fewer with --show")
    return ranks


def ranks_of(schedule: Schedule, finding: Finding) -> list[int]:
    blocks = np.searchsorted(schedule.first_steps(), finding.steps, side="right") - 1
    return schedule.blocks.rank[blocks].tolist() or [rank for rank, _ in named_places(finding)]


def named_places(finding: Finding) -> list[tuple[int, int | None]]:
    """The (rank, threadblock id) that a finding about no step is about; only its words say so."""
    message = finding.diagnostic.message
    if finding.steps or not (first := re.match(r"rank (\d+)", message)):
        return []
    blocks = re.findall(r"rank (\d+), threadblock (-?\d+)", message)
    return [(int(rank), int(block)) for rank, block in blocks] or [(int(first[1]), None)]


def _costs(schedule: Schedule) -> Ints:
    blocks = schedule.blocks
    counts = schedule.steps.count.clip(0, 1 << 25)
    chunks = totals(blocks.rank[schedule.block_of_steps()], schedule.ranks, counts)
    chunks += 2 * min(max(schedule.chunks_per_loop, 0), 1 << 25)
    return totals(blocks.rank, schedule.ranks, blocks.length + 1) + chunks // _CHUNKS_PER_STEP
