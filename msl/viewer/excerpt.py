"""Chooses the ranks that a page shows, and gives them as the columns that its script draws."""

import linecache
import os
import re
from collections.abc import Hashable, Iterable, Sequence
from itertools import islice
from typing import Any, Generic, TypeVar

import numpy as np

from msl.backends.findings import Finding
from msl.diagnostics import Diagnostic, Site, bad_call, plural, spans, warning
from msl.ir import values
from msl.ir.columns import Ints, filled, totals
from msl.ir.schedule import NOBODY, Schedule
from msl.loader.sources import Loaded
from msl.support.units import MAX_RANKS, checked_integer
from msl.topology import Topology
from msl.viewer.layout import Flow, flow_of
from msl.viewer.markup import legal, shortened
from msl.viewer.provenance import Provenance, provenance_of
from msl.viewer.verdict import Verdict

MAX_RANKS_SHOWN_WHOLE = 32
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
    return sorted({checked_integer(rank, "a rank to show", minimum=0) for rank in ranks})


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
    elif count <= MAX_RANKS_SHOWN_WHOLE and cost.sum() <= COMFORTABLE_STEPS:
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
    return schedule.blocks.rank[blocks].tolist() or [rank for rank, _ in finding.places]


def _costs(schedule: Schedule) -> Ints:
    blocks = schedule.blocks
    counts = schedule.steps.count.clip(0, 1 << 25)
    chunks = totals(blocks.rank[schedule.block_of_steps()], schedule.ranks, counts)
    chunks += 2 * min(max(schedule.chunks_per_loop, 0), 1 << 25)
    return totals(blocks.rank, schedule.ranks, blocks.length + 1) + chunks // _CHUNKS_PER_STEP


ELSEWHERE = -2
"""In place of a row, for a step of a rank that is not shown."""

_CONTEXT_LINES, _LONGEST_LINE = 2, 240
_Key = TypeVar("_Key", bound=Hashable)
Json = dict[str, Any]


class Excerpt:
    """Some ranks of a file, and the verdict on all of it."""

    def __init__(self, loaded: Loaded, ranks: list[int], topology: Topology | None = None) -> None:
        self.loaded, self.ranks = loaded, ranks
        self.verdict = Verdict(loaded, topology)
        self.flow: Flow = flow_of(schedule := loaded.schedule)
        is_shown = np.isin(schedule.blocks.rank, ranks)
        self._blocks = np.flatnonzero(is_shown)
        self._steps = np.flatnonzero(is_shown[schedule.block_of_steps()])
        self.row: Ints = np.append(filled(len(schedule.steps), ELSEWHERE), NOBODY)
        """Each step's row in the excerpt; the last entry maps NOBODY to itself."""
        self.row[self._steps] = np.arange(len(self._steps))

    def as_json(self) -> Json:
        loaded, schedule = self.loaded, self.loaded.schedule
        sites: _Numbering[Site] = _Numbering()
        provenance = provenance_of(loaded, self.flow, self.ranks)
        is_xml = schedule.block_lines is not None
        steps = self._step_columns(sites, provenance)
        return {
            "name": legal(loaded.name),
            "program": legal(schedule.name),
            "shortName": legal(shortened(schedule.name)),
            "facts": _facts(loaded),
            "verdict": {
                "level": self.verdict.level,
                "headline": self.verdict.headline,
                "codes": self.verdict.codes,
            },
            "rankCount": schedule.ranks,
            "ranks": self.ranks,
            "blocks": {k: v.tolist() for k, v in vars(schedule.blocks.take(self._blocks)).items()},
            "steps": steps,
            "isXml": is_xml,
            **_places(list(sites), quote=not is_xml),
            "data": provenance and _data(provenance),
            "findings": [self._finding(finding) for finding in self.verdict.findings],
        }

    def _step_columns(self, sites: "_Numbering[Site]", provenance: Provenance | None) -> Json:
        schedule, flow, shown = self.loaded.schedule, self.flow, self._steps
        columns = {name: column[shown] for name, column in vars(schedule.steps).items()}
        step_of = np.append(flow.operations.first_step, NOBODY)
        sender, receiver = (filled(len(self.row), NOBODY) for _ in range(2))
        met = np.flatnonzero(flow.sender != NOBODY)
        sender[step_of[met]] = step_of[flow.sender[met]]
        receiver[step_of[flow.sender[met]]] = step_of[met]
        awaited = filled(len(self.row), NOBODY)
        last_steps = np.append(flow.operations.last_step, NOBODY)
        awaited[flow.operations.wait_carrier] = last_steps[flow.operations.wait_target]
        first_node = provenance.first_node if provenance else {}
        columns |= {
            "sender": self.row[sender[shown]],
            "receiver": self.row[receiver[shown]],
            "awaited": self.row[awaited[shown]],
            "column": np.unique(flow.column[shown], return_inverse=True)[1],
            "moved": np.append(flow.operations.count, 0)[flow.operations.of_step[shown]],
            "stuck": flow.stuck[shown],
        }
        lists = {name: column.astype(np.int64).tolist() for name, column in columns.items()}
        for name in "statement", "forwarding_statement":
            lists[name] = [sites.number(schedule.sites[statement]) for statement in lists[name]]
        return lists | {"node": [first_node.get(step, NOBODY) for step in shown.tolist()]}

    def _finding(self, finding: Finding) -> Json:
        diagnostic = finding.diagnostic
        return {
            "code": diagnostic.code,
            "level": "fault" if finding.is_fault else diagnostic.severity,
            "isCycle": diagnostic.code == "deadlock" and len(finding.steps) > 1,
            "message": legal(diagnostic.message),
            "site": diagnostic.site and _place_name(diagnostic.site),
            "details": list(map(legal, diagnostic.details)),
            "notes": [legal(text) for _, text in diagnostic.notes],
            "steps": self.row[list(finding.steps)].tolist(),
            "places": finding.places,
            "missingRanks": sorted(set(ranks_of(self.loaded.schedule, finding)) - set(self.ranks)),
        }


class _Numbering(dict[_Key, int], Generic[_Key]):
    def number(self, key: _Key | None) -> int:
        return NOBODY if key is None else self.setdefault(key, len(self))


def _facts(loaded: Loaded) -> list[str]:
    schedule: Schedule = loaded.schedule
    return [
        legal(schedule.coll),
        plural(schedule.ranks, "rank"),
        legal(schedule.protocol),
        plural(schedule.chunks_per_loop, "chunk"),
        plural(len(schedule.blocks), "threadblock"),
        plural(len(schedule.steps), "step"),
    ]


def _file_name(file: str) -> str:
    """A page gets passed around, so it does not tell where things lie on its maker's disk."""
    return legal(os.path.basename(file) if os.path.isabs(file) else file)


def _place_name(site: Site) -> str:
    return str(site._replace(file=_file_name(site.file)))


def _places(sites: list[Site], quote: bool) -> Json:
    """Each site as (file, line), and each file's name with its lines round those sites."""
    files: _Numbering[str] = _Numbering()
    places = [(files.number(site.file), site.line) for site in sites]
    quoted: list[dict[int, str]] = [{} for _ in files]
    for site, (file, line) in zip(sites if quote else (), places, strict=False):
        is_readable = site.file in linecache.cache or os.path.isfile(site.file)  # not a pipe
        lines = linecache.getlines(site.file) if is_readable else []
        for number in range(max(1, line - _CONTEXT_LINES), line + _CONTEXT_LINES + 1):
            if number <= len(lines):
                quoted[file][number] = legal(lines[number - 1].rstrip()[:_LONGEST_LINE])
    named = zip(map(_file_name, files), quoted, strict=True)
    return {"sites": places, "sources": [{"name": name, "lines": text} for name, text in named]}


def _data(provenance: Provenance) -> Json:
    """A value is a list of (set of ranks, input index, multiplicity), and a set is its runs."""
    numbers: _Numbering[values.Value] = _Numbering()
    rank_sets: _Numbering[int] = _Numbering()
    held = [numbers.number(value) for value, _ in provenance.nodes]
    buffers = [
        {
            "input": [buffer.input.start, len(buffer.input)],
            "output": [buffer.output.start, len(buffer.output)],
            "expected": list(map(numbers.number, buffer.expected)),
        }
        for buffer in provenance.buffers
    ]
    sums = [[(rank_sets.number(mask), *rest) for mask, *rest in _sums(value)] for value in numbers]
    return {
        "inplace": provenance.inplace,
        "held": held,
        "parents": [parents for _, parents in provenance.nodes],
        "buffers": buffers,
        "values": sums,
        "rankSets": list(map(_runs, rank_sets)),
    }


def _sums(value: values.Value) -> Iterable[tuple[int, int, int]]:
    if isinstance(value, int):
        return [(*divmod(value, 1 << values.INDEX_BITS), 1)]
    masks: dict[tuple[int, int], int] = {}
    for (rank, index), times in value:
        key = index, min(times, 1 << 53)
        masks[key] = masks.get(key, 0) | 1 << rank
    return [(mask, *key) for key, mask in sorted(masks.items())]


def _runs(mask: int) -> list[tuple[int, int]]:
    return [(run.start(), run.end() - 1) for run in re.finditer("1+", f"{mask:b}"[::-1])]
