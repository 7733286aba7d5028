"""Chooses the files of a job's bundle: those that save the most time in a step."""

from collections.abc import Iterator, Mapping, Sequence
from math import inf
from typing import NamedTuple

import numpy as np

from msl.diagnostics import plural
from msl.ir.columns import Floats
from msl.ir.targets import target_named
from msl.planner.job import Job
from msl.planner.lanes import Demand, Lane
from msl.planner.traffic import Call
from msl.planner.units import rounded_size
from msl.progress import progress
from msl.tuner.bundle import Entry
from msl.tuner.ranges import Span, best_spans
from msl.tuner.recipes import Recipe

_UNFIT = -1e18
"""Stands for an infinite loss, which sums could not hold."""
_MUCH_SLOWER = 1.25


class Served(NamedTuple):
    entry: Entry
    time_us: float


class Choice(NamedTuple):
    entries: list[Entry]
    served: dict[Call, Served]
    notes: list[str]


def choose_files(job: Job, lanes: Sequence[Lane], show_progress: bool) -> Choice:
    recipes, tables = [], []
    with progress("tuning", len(lanes), show_progress) as advance:
        for lane in lanes:
            recipes.append(lane.candidates())
            savings = [[lane.saving(recipe, size) for size in lane.sizes] for recipe in recipes[-1]]
            tables.append(np.array(savings).reshape(-1, len(lane.sizes)).clip(_UNFIT, None))
            advance(1)
    choice = Choice([], {}, [])
    spans = _spans(job, lanes, tables, choice.notes)
    for lane, own, rows in zip(lanes, spans, recipes, strict=True):
        for row, first, last in own:
            _add_file(job, lane, rows[row], first, last, choice)
        choice.notes.extend(_lookalikes(lane, choice))
    return choice


def _spans(
    job: Job, lanes: Sequence[Lane], tables: Sequence[Floats], notes: list[str]
) -> list[list[Span]]:
    if not lanes:
        return []
    most = target_named(job.target).most_files
    spans, unlimited = best_spans(tables, most), best_spans(tables, 1 << 16)
    if (wanted := sum(map(len, unlimited))) > most:
        lost = _saving(tables, unlimited) - _saving(tables, spans)
        notes.append(
            f"{job.target} loads at most {plural(most, 'file')}; "
            f"{wanted} would save a predicted {lost:,.1f} us more in a step"
        )
    if not any(spans):  # as `mslc tune` does, it still gives something to measure
        losses = [np.where(table == 0, -inf, table) for table in tables]
        best = max(range(len(lanes)), key=lambda lane: losses[lane].max(initial=-inf))
        if losses[best].max(initial=-inf) > _UNFIT:
            row, column = divmod(int(losses[best].argmax()), len(lanes[best].sizes))
            spans[best] = [Span(row, column, column)]
            notes.append(
                "the stock library is predicted to win every call; "
                "the one file is that which loses least, so measure it before you deploy it"
            )
    return spans


def _saving(tables: Sequence[Floats], spans: Sequence[Sequence[Span]]) -> float:
    each = zip(tables, spans, strict=True)
    return sum(float(t[row, first : last + 1].sum()) for t, own in each for row, first, last in own)


def _add_file(job: Job, lane: Lane, recipe: Recipe, first: int, last: int, choice: Choice) -> None:
    least, most = lane.sizes[first], lane.sizes[last]
    covered = (demand for demand in lane.demands if least <= demand.call.size <= most)
    times = {d.call: time for d in covered if (time := lane.time(recipe, d)) is not None}
    # A real bucket ends where a parameter does, so it overshoots its planned size.
    largest = [d for d in lane.demands if d.call.size == most and d.call in times]
    has_buckets = job.zero < 3 and any(d.call.group in ("dp", "dp-cp", "edp") for d in largest)
    doubled = (lane.slowdown(recipe, d.topologies, 2 * most, d.element_bytes) for d in largest)
    if has_buckets and max(doubled) < 1:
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
    for call, _, _, stock_us in demands:
        if (ratio := choice.served[call].time_us / stock_us) > 1:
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
