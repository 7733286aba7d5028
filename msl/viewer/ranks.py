"""Chooses the ranks that a page shows: those asked for, or as many as a browser draws quickly."""

import re
from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np

from msl.backends.executable import Executable
from msl.backends.findings import Finding
from msl.diagnostics import Diagnostic, Site, bad_call, plural, spans, warning
from msl.ir.columns import Ints, totals
from msl.ir.dataflow import Dataflow
from msl.support.units import MAX_MOVED_CHUNKS, MAX_RANKS, checked_integer

_MAX_RANKS_FOR_ALL = 32
"""By default, a file with more ranks is shown by a few of them."""
_FEW_RANKS = 8
_COMFORTABLE_STEPS = 12_000
MAX_STEPS = 150_000
"""A browser needs many seconds to draw more."""
_ROWS_PER_STEP = 8
"""A row is only data, while a step is also drawn, so this many rows cost as much as one step."""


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
    return sorted({checked_integer(rank, "a rank to show", minimum=0) for rank in ranks})


def check_ranks(files: Sequence[Executable], wanted: list[int] | None) -> None:
    """Raises MslError if no file has any of the ranks that are wanted."""
    if wanted == []:
        raise bad_call("bad-rank", "the list of ranks to show is empty")
    largest = max(files, key=lambda file: file.signature.ranks)
    if wanted and min(wanted) >= largest.signature.ranks:
        which = largest.name if len(files) == 1 else f"the largest file, {largest.name},"
        count = plural(largest.signature.ranks, "rank")
        problem = f"cannot show {_named(wanted)}: {which} has {count}, numbered from 0"
        raise bad_call("bad-rank", problem)


def absent_rank_warnings(
    executable: Executable, wanted: list[int] | None, shown: list[int]
) -> list[Diagnostic]:
    """One warning if the file lacks ranks that are wanted, and otherwise none."""
    count = executable.signature.ranks
    if not (absent := [rank for rank in wanted or () if rank >= count]):
        return []
    message = (
        f"a file of {plural(count, 'rank')} has no {_named(absent)}, "
        f"so its tab shows {_named(shown)}"
    )
    return [warning("absent-rank", message, Site(executable.name))]


def shown_ranks(executable: Executable, dataflow: Dataflow, wanted: list[int] | None) -> list[int]:
    """Those of `wanted` that the file has; or else all ranks, or a few with the faulty first."""
    count = executable.signature.ranks
    cost = _drawing_costs(executable, dataflow)
    if present := [rank for rank in wanted or () if rank < count]:
        ranks = present
    elif count <= _MAX_RANKS_FOR_ALL and cost.sum() <= _COMFORTABLE_STEPS:
        ranks = list(range(count))
    else:
        faulty = [rank for fault in executable.faults for rank in ranks_of(fault, dataflow)]
        first = list(dict.fromkeys([*faulty, *range(count)]))[:_FEW_RANKS]
        affordable = int(np.searchsorted(np.cumsum(cost[first]), _COMFORTABLE_STEPS // 2, "right"))
        ranks = sorted(first[: max(2, affordable)])
    if cost[ranks].sum() > MAX_STEPS:
        problem = f"ranks {spans(ranks)} of {executable.name} are too much for one page"
        amount = f"they come to {int(cost[ranks].sum()):,} steps, and the limit is {MAX_STEPS:,}"
        raise bad_call("limit", problem, amount, "choose fewer with --show")
    return ranks


def ranks_of(finding: Finding, dataflow: Dataflow) -> list[int]:
    """The ranks that a finding is about."""
    ranks: list[int] = dataflow.operations.rank[list(finding.steps)].tolist()
    return ranks or [place.rank for place in finding.places]


def _named(ranks: list[int]) -> str:
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {spans(ranks)}"


def _drawing_costs(executable: Executable, dataflow: Dataflow) -> Ints:
    """Each rank's cost to the browser, in steps. A faulty file's counts can be any integers."""
    signature, operations = executable.signature, dataflow.operations
    rows = totals(operations.rank, signature.ranks, operations.count.clip(0, MAX_MOVED_CHUNKS))
    rows += 2 * min(max(signature.chunks * dataflow.rows_per_chunk, 0), MAX_MOVED_CHUNKS)
    lanes = totals(dataflow.threadblocks.rank, signature.ranks)
    return totals(operations.rank, signature.ranks) + lanes + rows // _ROWS_PER_STEP
