"""Chooses the files of a job's bundle: those that save the most time in a step."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from msl.backends.msccl.targets import Target
from msl.diagnostics import plural
from msl.ir.columns import Floats
from msl.planner.job import Job
from msl.planner.lanes import Demand, Lane
from msl.planner.traffic import REPLICA_GROUPS, Call, stream_of
from msl.support.console import progress
from msl.support.units import rounded_size
from msl.tuner.bundle import Entry
from msl.tuner.ranges import MIN_GAIN, Span, best_spans
from msl.tuner.recipes import Recipe

_UNFIT = -1e18
"""Stands for an infinite loss, which sums could not hold."""
_MUCH_SLOWER = 1.25
_NO_LIMIT = 1 << 16


class Served(NamedTuple):
    entry: Entry
    time_us: float


class Choice(NamedTuple):
    """The files, and what becomes of each call that was tuned."""

    entries: list[Entry]
    served: dict[Call, Served]
    why_stock: dict[Call, str]
    notes: list[str]
    only_stream: str | None = None
    """The one stream that may run files, where several could corrupt each other."""


class _Options(NamedTuple):
    """A lane's candidates. Tables have a row for each, and microseconds in a step at each size."""

    lane: Lane
    recipes: list[Recipe]
    savings: Floats
    surplus: Floats
    """What is saved beyond the minimum gain."""

    def only_for(self, job: Job, stream: str) -> "_Options":
        """With the sizes barred at which a call on another stream would select the file."""
        others = {d.call.size for d in self.lane.demands if stream_of(job, d.call) != stream}
        is_barred = [size in others for size in self.lane.sizes]
        return self._replace(surplus=np.where(is_barred, _UNFIT, self.surplus))

    def time_us(self, span: Span) -> float:
        """Of all the calls in the span's range."""
        sizes = self.lane.sizes[span.first : span.last + 1]
        stock = sum(d.per_step * d.stock_us for size in sizes for d in self.lane.demands_at(size))
        return stock - _total(self.savings, span)


_Spans = list[list[Span]]
"""The files of each lane."""


def choose_files(
    job: Job, target: Target, lanes: Sequence[Lane], show_progress: bool, needs_file: bool = False
) -> Choice:
    """With `needs_file`, there is one to measure even if none gains, as from `mslc tune`."""
    options = []
    with progress("tuning", len(lanes), show_progress) as advance:
        for lane in lanes:
            options.append(_options(lane))
            advance(1)
    wanted = _best(options, _NO_LIMIT)
    crowded_out = "the runtime loads no more files"
    restriction = f"{target.name} loads at most {plural(target.most_files, 'file')}"
    allowed: dict[str | None, list[_Options]] = {None: options}
    streams = dict.fromkeys(stream_of(job, d.call) for lane in lanes for d in lane.demands)
    if target.shares_scratch and job.overlap and len(streams) > 1:
        allowed = {name: [each.only_for(job, name) for each in options] for name in streams}
        crowded_out = "a file could run at the same time as another stream's, and corrupt both"
        restriction = (
            f"only the calls of one stream may have files on {target.name}, "
            "unless the job sets overlap = false"
        )
    best = {name: _best(own, target.most_files) for name, own in allowed.items()}
    stream = max(best, key=lambda s: _saving(options, best[s]) + _shipped_saving(job, lanes, s))
    spans, notes = best[stream], []
    if (lost := _saving(options, wanted) - _saving(options, spans)) > 0:
        notes.append(
            f"{restriction}; {plural(sum(map(len, wanted)), 'file')} would save "
            f"a predicted {lost:,.1f} us more in a step"
        )
    if needs_file and not any(spans) and (nearest := _nearest_to_a_gain(allowed)):
        stream, number, span = nearest
        spans[number] = [span]
        notes.append(
            f"no file is predicted to gain {MIN_GAIN - 1:.0%} on any call; the bundle has the one "
            "that comes nearest, so measure it before you deploy it"
        )
    choice = Choice([], {}, {}, notes, stream)
    for each, own, ideal in zip(options, spans, wanted, strict=True):
        for row, first, last in own:
            _add_file(job, each.lane, each.recipes[row], first, last, choice)
        for demand in each.lane.demands:
            if demand.shipped_saving_us and stream not in (None, stream_of(job, demand.call)):
                choice.why_stock[demand.call] = crowded_out
            elif demand.call not in choice.served:
                choice.why_stock[demand.call] = _why_unserved(each, ideal, demand, crowded_out)
        notes.extend(_lookalikes(each.lane, choice))
    return choice


def _shipped_saving(job: Job, lanes: Sequence[Lane], stream: str | None) -> float:
    own = (d for lane in lanes for d in lane.demands if stream_of(job, d.call) == stream)
    return sum(demand.per_step * demand.shipped_saving_us for demand in own)


def _nearest_to_a_gain(
    allowed: Mapping[str | None, Sequence[_Options]],
) -> tuple[str | None, int, Span] | None:
    """The stream, the lane's number and the file that saves most, or loses least, at one size."""
    files = [
        (each.savings[row, column], (stream, number, Span(row, column, column)))
        for stream, options in allowed.items()
        for number, each in enumerate(options)
        for row, column in np.argwhere((each.surplus != 0) & (each.surplus > _UNFIT)).tolist()
    ]
    return max(files, key=lambda file: file[0])[1] if files else None


def _options(lane: Lane) -> _Options:
    recipes = lane.candidates()
    shape = len(recipes), len(lane.sizes)
    cells = [(recipe, size) for recipe in recipes for size in lane.sizes]
    savings = np.array([lane.saving(*cell) for cell in cells]).reshape(shape).clip(_UNFIT, None)
    replaced = np.array([lane.replaced_us(*cell) for cell in cells]).reshape(shape)
    return _Options(lane, recipes, savings, savings - replaced * (1 - 1 / MIN_GAIN))


def _best(options: Sequence[_Options], max_files: int) -> _Spans:
    """Files that each earn their place, over the stock library and over their neighbours."""
    spans: _Spans = []
    for limit in _NO_LIMIT, max_files:
        found = best_spans([each.surplus for each in options], limit)
        spans = [_merged(each, own) for each, own in zip(options, found, strict=True)]
        if sum(map(len, spans)) <= max_files:
            break
    return spans


def _merged(options: _Options, spans: list[Span]) -> list[Span]:
    """Gives a file's range to its neighbour wherever that is nearly as fast there."""
    for number, (lower, upper) in enumerate(pairwise(spans)):
        for kept, dropped in (lower, upper), (upper, lower):
            whole = Span(kept.row, lower.first, upper.last)
            instead = options.time_us(dropped._replace(row=kept.row))
            is_as_fast = instead < MIN_GAIN * options.time_us(dropped)
            if is_as_fast and _total(options.surplus, whole) > _total(options.surplus, kept):
                return _merged(options, [*spans[:number], whole, *spans[number + 2 :]])
    return spans


def _total(table: Floats, span: Span) -> float:
    return float(table[span.row, span.first : span.last + 1].sum())


def _saving(options: Sequence[_Options], spans: _Spans) -> float:
    each = zip(options, spans, strict=True)
    return sum(_total(option.savings, span) for option, own in each for span in own)


def _why_unserved(options: _Options, ideal: list[Span], demand: Demand, crowded_out: str) -> str:
    """`ideal` are the files that the lane would have, were it not for the runtime."""
    lane, column = options.lane, options.lane.sizes.index(demand.call.size)
    if demand.call.size in lane.barred:
        return "its file would also capture coalesced calls of the same size"
    covering = (options.recipes[row] for row, first, last in ideal if first <= column <= last)
    if any(lane.time(recipe, demand) is not None for recipe in covering):
        return crowded_out
    return f"no file is predicted to gain {MIN_GAIN - 1:.0%}"


def _add_file(job: Job, lane: Lane, recipe: Recipe, first: int, last: int, choice: Choice) -> None:
    least, most = lane.sizes[first], lane.sizes[last]
    covered = (demand for demand in lane.demands if least <= demand.call.size <= most)
    times = {d.call: time for d in covered if (time := lane.time(recipe, d)) is not None}
    # A real bucket ends where a parameter does, so it overshoots its planned size.
    largest = [d for d in lane.demands if d.call.size == most and d.call in times]
    has_buckets = job.zero < 3 and any(d.call.group in REPLICA_GROUPS for d in largest)
    doubled = (lane.slowdown(recipe, d.topologies, 2 * most, d.element_bytes) for d in largest)
    if has_buckets and not lane.rivals and max(doubled) * MIN_GAIN <= 1:
        most = min([2 * most, *(size - 1 for size in lane.sizes[last + 1 :])])
    uses = dict.fromkeys(f"for the {call.group} groups' {call.purpose}" for call in times)
    entry = Entry(recipe, least, most, tuple(uses))
    choice.entries.append(entry)
    choice.served.update({call: Served(entry, time) for call, time in times.items()})


def _lookalikes(lane: Lane, choice: Choice) -> Iterator[str]:
    """Says what became of groups that the runtime cannot tell apart."""
    groups = list(dict.fromkeys(demand.call.group for demand in lane.demands))
    by_entry: dict[Entry, list[Demand]] = {}
    for demand in lane.demands:
        if served := choice.served.get(demand.call):
            by_entry.setdefault(served.entry, []).append(demand)
    yield from _bystanders(lane, by_entry)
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
        call, ranks = lane.demands[0].call, lane.demands[0].topologies[0].ranks
        ranges = "; ".join(
            f"{demands[0].call.group} from {rounded_size(entry.min_bytes)} "
            f"to {rounded_size(entry.max_bytes)}"
            for entry, demands in by_entry.items()
        )
        yield (
            f"the {' and '.join(groups)} groups each call {call.collective} on {ranks} ranks, "
            f"so only size keeps their files apart: {ranges}"
        )


def _losses(demands: Sequence[Demand], choice: Choice) -> Iterator[str]:
    for demand in demands:
        call = demand.call
        if (ratio := choice.served[call].time_us / demand.stock_us) > 1:
            size = rounded_size(call.size)
            yield f"; {call.group}'s call of {size} takes {ratio:.2f} times its stock time"


def _bystanders(lane: Lane, served: Mapping[Entry, Sequence[Demand]]) -> Iterator[str]:
    """Groups that have no planned call for a file, but would suffer if they made one."""
    slowed: dict[str, float] = {}
    for entry, demands in served.items():
        largest = max(demands, key=lambda demand: demand.call.size)
        size, users = largest.call.size, {demand.call.group for demand in demands}
        for group, ways in lane.peers.items():
            if group not in users and set(ways) - set(largest.topologies):
                ratio = lane.slowdown(entry.recipe, ways, size, largest.element_bytes)
                if ratio > slowed.get(group, _MUCH_SLOWER):
                    slowed[group] = ratio
    if slowed:
        recipe = next(iter(served)).recipe
        yield (
            f"an unplanned {recipe.placement} {recipe.collective} by the {' or '.join(slowed)} "
            f"groups could select another group's file for {recipe.topology.ranks} ranks; it would "
            f"be sound, but take up to {max(slowed.values()):.1f} times the stock time"
        )
