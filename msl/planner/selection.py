"""Chooses the files of a job's bundle: those that save the most time in a step."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from math import inf
from typing import NamedTuple

import numpy as np

from msl.backends.executable import Launch
from msl.backends.target import Target
from msl.diagnostics import plural
from msl.ir.columns import Floats
from msl.planner.call_classes import CallClass, Demand
from msl.planner.job import Job
from msl.planner.traffic import GroupCall, stream_of
from msl.support.console import progress
from msl.support.units import format_size
from msl.topology.timings import STATUSES
from msl.tuner.bundle import Entry
from msl.tuner.ranges import MIN_GAIN, RowSpan, best_spans, least_bad_span
from msl.tuner.recipes import Recipe

_UNFIT = -1e18
"""Stands for an infinite loss, which sums could not hold."""
_MUCH_SLOWER = 1.25
_NEAR_MISS = 2.0
"""Once there is a file to measure, a better one is sought only within this factor of stock."""
_NO_LIMIT = 1 << 16

_Spans = list[list[RowSpan]]
"""The files of each call class."""


class ServedCall(NamedTuple):
    """The file that a call selects, and the call's predicted time with it."""

    entry: Entry
    time_us: float
    calibration: str
    """How far to trust that time."""
    launch: Launch | None


class BundleChoice(NamedTuple):
    """The files, and what becomes of each call that was tuned."""

    entries: list[Entry]
    served: dict[GroupCall, ServedCall]
    why_stock: dict[GroupCall, str]
    notes: list[str]
    only_stream: str | None = None
    """The one stream that may run files, where several could corrupt each other."""
    saving_us: float = 0.0
    """What the files are predicted to save in a step, which is for ranking choices."""


class _Candidates(NamedTuple):
    """The candidates of a call class, with what each would save.

    The tables have a row for each recipe and a column for each band, in microseconds a step.
    """

    call_class: CallClass
    recipes: list[Recipe]
    savings: Floats
    surplus: Floats
    """What is saved beyond the minimum gain."""

    def only_for(self, job: Job, stream: str) -> "_Candidates":
        """The same, but unfit at the sizes where a call on another stream would select the file."""
        is_barred = [
            any(stream_of(job, d.call) != stream for d in self.call_class.demands_at(size))
            for size in self.call_class.sizes
        ]
        return self._replace(surplus=np.where(is_barred, _UNFIT, self.surplus))

    def time_us(self, span: RowSpan) -> float:
        """The time in a step of all the calls in the span's range, if it has the span's file."""
        sizes = self.call_class.sizes[span.first : span.last + 1]
        stock = sum(
            d.per_step * d.stock_us for size in sizes for d in self.call_class.demands_at(size)
        )
        return stock - _total(self.savings, span)


def choose_files(
    job: Job,
    target: Target,
    call_classes: Sequence[CallClass],
    show_progress: bool,
    needs_file: bool = False,
    max_files: int | None = None,
) -> BundleChoice:
    """The files that save the most time, within the runtime's limits on files and streams.

    With `needs_file`, one file is chosen even if none gains, so that there is one to measure.
    `max_files` is a limit below the runtime's own.
    """
    max_files = target.max_files if max_files is None else max_files
    candidates: list[_Candidates] = []
    with progress("tuning", len(call_classes), show_progress) as advance:
        for call_class in call_classes:
            max_loss = 1.0
            if needs_file:
                max_loss = (
                    _NEAR_MISS if _least_bad_file(_for_streams(job, target, candidates)) else inf
                )
            candidates.append(_candidates_of(call_class, max_loss))
            advance(1)
    wanted = _best(candidates, _NO_LIMIT)
    crowded_out = "the runtime loads no more files"
    restriction = f"{target.name} loads at most {plural(max_files, 'file')}"
    allowed = _for_streams(job, target, candidates)
    if None not in allowed:
        crowded_out = "a file could run at the same time as another stream's, and corrupt both"
        restriction = (
            f"only the calls of one stream may have files on {target.name}, "
            "unless the job sets overlap = false"
        )
    best = {name: _best(own, max_files) for name, own in allowed.items()}
    stream = max(
        best, key=lambda s: _saving(candidates, best[s]) + _shipped_saving(job, call_classes, s)
    )
    spans, notes = best[stream], []
    if _saving(candidates, wanted) > _saving(candidates, spans):
        ideal_files = plural(sum(map(len, wanted)), "file")
        notes.append(f"{restriction}; otherwise {ideal_files} would be chosen")
    if needs_file and not any(spans) and (nearest := _least_bad_file(allowed)):
        stream, number, span = nearest
        spans[number] = [span]
        notes.append(
            f"no file is predicted to gain {MIN_GAIN - 1:.0%} on any call; the bundle has the one "
            "that comes nearest, so measure it before you deploy it"
        )
    choice = BundleChoice([], {}, {}, notes, stream, _saving(candidates, spans))
    for each, own, ideal in zip(candidates, spans, wanted, strict=True):
        for row, first, last in own:
            _add_file(each.call_class, each.recipes[row], first, last, choice)
        for demand in each.call_class.demands:
            if demand.shipped_saving_us and stream not in (None, stream_of(job, demand.call)):
                choice.why_stock[demand.call] = crowded_out
            elif demand.call not in choice.served:
                choice.why_stock[demand.call] = _why_unserved(each, ideal, demand, crowded_out)
        notes.extend(_sharing_notes(each.call_class, choice))
    return choice


def _for_streams(
    job: Job, target: Target, candidates: list[_Candidates]
) -> dict[str | None, list[_Candidates]]:
    """The candidates under None; or, if only one stream may have files, those of each stream."""
    streams = dict.fromkeys(
        stream_of(job, d.call) for each in candidates for d in each.call_class.demands
    )
    if target.shares_scratch and job.overlap and len(streams) > 1:
        return {name: [each.only_for(job, name) for each in candidates] for name in streams}
    return {None: candidates}


def _shipped_saving(job: Job, call_classes: Sequence[CallClass], stream: str | None) -> float:
    own = (
        d
        for call_class in call_classes
        for d in call_class.demands
        if stream_of(job, d.call) == stream
    )
    return sum(demand.per_step * demand.shipped_saving_us for demand in own)


def _least_bad_file(
    allowed: Mapping[str | None, Sequence[_Candidates]],
) -> tuple[str | None, int, RowSpan] | None:
    """The file for one size that saves most or loses least, with its stream and class number."""
    owners, tables = [], []
    for stream, candidates in allowed.items():
        for number, each in enumerate(candidates):
            is_usable = (each.surplus != 0) & (each.surplus > _UNFIT)  # 0: no call selects it
            owners.append((stream, number))
            tables.append(np.where(is_usable, each.savings, -np.inf))
    if (found := least_bad_span(tables)) is None:
        return None
    table, span = found
    return *owners[table], span


def _candidates_of(call_class: CallClass, max_loss: float) -> _Candidates:
    recipes = call_class.candidates(max_loss)
    shape = len(recipes), len(call_class.sizes)
    cells = [(recipe, size) for recipe in recipes for size in call_class.sizes]
    savings = (
        np.array([call_class.saving(*cell) for cell in cells]).reshape(shape).clip(_UNFIT, None)
    )
    replaced = np.array([call_class.replaced_us(*cell) for cell in cells]).reshape(shape)
    return _Candidates(call_class, recipes, savings, savings - replaced * (1 - 1 / MIN_GAIN))


def _best(candidates: Sequence[_Candidates], max_files: int) -> _Spans:
    """The best files, each of which gains enough over the stock library and its neighbours."""
    spans: _Spans = []
    for limit in _NO_LIMIT, max_files:
        found = best_spans([each.surplus for each in candidates], limit)
        spans = [_merged(each, own) for each, own in zip(candidates, found, strict=True)]
        if sum(map(len, spans)) <= max_files:
            break
    return spans


def _merged(candidates: _Candidates, spans: list[RowSpan]) -> list[RowSpan]:
    """Gives a file's range to its neighbour wherever that is nearly as fast there."""
    for number, (lower, upper) in enumerate(pairwise(spans)):
        for kept, dropped in (lower, upper), (upper, lower):
            joined = RowSpan(kept.row, lower.first, upper.last)
            instead = candidates.time_us(dropped._replace(row=kept.row))
            is_as_fast = instead < MIN_GAIN * candidates.time_us(dropped)
            if is_as_fast and _total(candidates.surplus, joined) > _total(candidates.surplus, kept):
                return _merged(candidates, [*spans[:number], joined, *spans[number + 2 :]])
    return spans


def _total(table: Floats, span: RowSpan) -> float:
    return float(table[span.row, span.first : span.last + 1].sum())


def _saving(candidates: Sequence[_Candidates], spans: _Spans) -> float:
    classes = zip(candidates, spans, strict=True)
    return sum(_total(each.savings, span) for each, own in classes for span in own)


def _why_unserved(
    candidates: _Candidates, ideal: list[RowSpan], demand: Demand, crowded_out: str
) -> str:
    """Why a call has no file. `ideal` are the files that it would have without any limit."""
    call_class = candidates.call_class
    column = call_class.band_of(demand.call)
    if call_class.is_barred(call_class.sizes[column]):
        return "its file would also capture coalesced calls of the same size"
    covering = (candidates.recipes[row] for row, first, last in ideal if first <= column <= last)
    if any(call_class.time(recipe, demand) is not None for recipe in covering):
        return crowded_out
    if reason := call_class.why_indivisible(demand):
        return reason
    times = (call_class.time(recipe, demand) for recipe in candidates.recipes)
    has_file = any(time is not None and time < np.inf for time in times)
    if not (has_file or call_class.has_slower_file(demand)):
        sizes = "every size that it could have" if len(demand.call.sizes) > 1 else "its size"
        return f"no file was found that fits its groups and {sizes}"
    return f"no file is predicted to gain {MIN_GAIN - 1:.0%}"


def _add_file(
    call_class: CallClass, recipe: Recipe, first: int, last: int, choice: BundleChoice
) -> None:
    """Adds to `choice` the recipe's file for the bands numbered `first` to `last`."""
    min_bytes, max_bytes = call_class.sizes[first], call_class.last_size[call_class.sizes[last]]
    covered = (
        demand for demand in call_class.demands if min_bytes <= demand.call.size <= max_bytes
    )
    times = {d: time for d in covered if (time := call_class.time(recipe, d)) is not None}
    uses = dict.fromkeys(f"for the {d.call.group} groups' {d.call.purpose}" for d in times)
    # A plan's form can need a range that is a byte longer, which admits no further call.
    ends = (each.lowest_end for d in times for each in call_class.evaluations(recipe, d))
    entry = Entry(recipe, min_bytes, max([max_bytes, *ends]), tuple(uses))
    choice.entries.append(entry)
    for demand, time in times.items():
        evaluations = call_class.evaluations(recipe, demand)
        weakest = max((each.calibration for each in evaluations), key=STATUSES.index)
        choice.served[demand.call] = ServedCall(entry, time, weakest, evaluations[0].launch)


def _sharing_notes(call_class: CallClass, choice: BundleChoice) -> Iterator[str]:
    """Notes on process groups whose calls the runtime can tell apart only by their size.

    They say which groups share a file, and which would be slowed by another group's file.
    """
    groups = list(dict.fromkeys(demand.call.group for demand in call_class.demands))
    by_entry: dict[Entry, list[Demand]] = {}
    for demand in call_class.demands:
        if served := choice.served.get(demand.call):
            by_entry.setdefault(served.entry, []).append(demand)
    yield from _unplanned_call_notes(call_class, by_entry)
    is_shared = False
    for entry, demands in by_entry.items():
        own = list(dict.fromkeys(demand.call.group for demand in demands))
        if len(own) > 1:
            is_shared = True
            yield (
                f"the runtime cannot tell {' from '.join(own)} groups, so {entry.path} serves "
                f"{'both' if len(own) == 2 else 'all'}; it is sound on each, and was chosen for "
                f"their total time{''.join(_losses(demands, choice))}"
            )
    if len(groups) > 1 and by_entry and not is_shared:
        call, ranks = call_class.demands[0].call, call_class.demands[0].topologies[0].ranks
        ranges = "; ".join(
            f"{demands[0].call.group} from {format_size(entry.min_bytes, rounded=True)} "
            f"to {format_size(entry.max_bytes, rounded=True)}"
            for entry, demands in by_entry.items()
        )
        yield (
            f"the {' and '.join(groups)} groups each call {call.collective} on {ranks} ranks, "
            f"so only size keeps their files apart: {ranges}"
        )


def _losses(demands: Sequence[Demand], choice: BundleChoice) -> Iterator[str]:
    for demand in demands:
        call = demand.call
        if choice.served[call].time_us > demand.stock_us:
            size = format_size(call.size, rounded=True)
            yield f"; {call.group}'s call of {size} is predicted to take longer than its stock time"


def _unplanned_call_notes(
    call_class: CallClass, served: Mapping[Entry, Sequence[Demand]]
) -> Iterator[str]:
    """A note on groups that have no planned call for a file, but would be slowed by it."""
    slowed: list[str] = []
    for entry, demands in served.items():
        largest = max(demands, key=lambda demand: demand.call.size)
        size, users = largest.call.size, {demand.call.group for demand in demands}
        for group, ways in call_class.peers.items():
            if group not in (*users, *slowed) and set(ways) - set(largest.topologies):
                ratio = call_class.slowdown(entry.recipe, ways, size, largest.element_bytes)
                if ratio > _MUCH_SLOWER:
                    slowed.append(group)
    if slowed:
        recipe = next(iter(served)).recipe
        yield (
            f"an unplanned {recipe.placement} {recipe.collective} by the {' or '.join(slowed)} "
            f"groups could select another group's file for {recipe.topology.ranks} ranks; it would "
            "be sound, but is predicted to be much slower than the stock library"
        )
