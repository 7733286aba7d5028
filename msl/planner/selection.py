"""Chooses the files of a job's bundle: those that save the most time in a step."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice, pairwise
from math import inf
from typing import NamedTuple

import numpy as np

from msl.backends.msccl.hazards import why_frameworks_skip
from msl.backends.msccl.targets import MscclTarget, target_named
from msl.diagnostics import plural
from msl.ir.columns import Floats
from msl.planner.job import PRECISIONS, Job
from msl.planner.traffic import REPLICA_GROUPS, SEND, Call, Pricer, Traffic, stream_of
from msl.simulator.baseline import baseline
from msl.simulator.results import Baseline
from msl.support.console import progress
from msl.support.units import rounded_size
from msl.topology import Topology
from msl.tuner.bundle import Entry
from msl.tuner.calls import IN_PLACE, OUT_OF_PLACE, Calls
from msl.tuner.candidates import Effort
from msl.tuner.evaluate import Evaluation, evaluate, score
from msl.tuner.ranges import MIN_GAIN, Span, best_spans
from msl.tuner.recipes import Recipe
from msl.tuner.search import Scores, search
from msl.tuner.shipped import Incumbents, ShippedFile


def why_ineligible(job: Job, call: Call) -> str | None:
    """Why the call stays with the stock library; None if a file may serve it."""
    if reason := why_never_selects(job, call):
        return reason
    if job.coalesced and call.group in REPLICA_GROUPS:
        return "the job coalesces these calls, and a group of several cannot rely on a file"
    return None


def why_never_selects(job: Job, call: Call) -> str | None:
    """As `why_ineligible`, for the calls that would not select another group's file either."""
    if job.target is None:
        return "no runtime that loads files runs on these GPUs"
    if call.collective == SEND:
        return "a file for sends would capture those to every peer"
    if reason := why_frameworks_skip(call.collective, target_named(job.target)):
        return reason
    reduces = call.collective in ("allreduce", "reduce_scatter")
    if reduces and call.group in REPLICA_GROUPS and job.averages_gradients:
        if job.reduction:
            return "an average selects no file"
        return 'FSDP2 averages, which selects no file; if your job sums, set reduction = "sum"'
    return None


_EFFORT = Effort(recipes=20, messages=100_000)
_KEPT_FOR_EACH_SIZE = 2

_Where = tuple[Topology, int]
"""A part of the machine, and the bytes of an element."""


class _Selector(NamedTuple):
    """What a runtime looks at in a call, besides its size."""

    ranks: int
    collective: str
    inplace: bool


class Demand(NamedTuple):
    call: Call
    per_step: int
    topologies: tuple[Topology, ...]
    """Each way in which its groups lie on the machine."""
    stock_us: float
    shipped_saving_us: float = 0.0
    """What a shipped file, if `stock_us` is its time, saves over the library."""

    @property
    def element_bytes(self) -> int:
        return PRECISIONS[self.call.precision]


class Lane:
    """The planned calls of one collective, rank count and placement, whatever their group.

    `peers` has the ways in which each kind of group of that many ranks lies. Any of them selects a
    file by a call that the plan did not foresee, so a file must be sound on all. `barred` are the
    sizes of calls that would select a file, but must get none.
    """

    def __init__(
        self,
        demands: Sequence[Demand],
        target: MscclTarget,
        peers: Mapping[str, Sequence[Topology]],
        barred: Collection[int] = (),
        shipped: Sequence[ShippedFile] = (),
        max_channels: int | None = None,
    ) -> None:
        self.demands, self.peers, self.barred = demands, peers, barred
        self.sizes = sorted({*barred, *(demand.call.size for demand in demands)})
        first, sizes = demands[0].call, dict[_Where, set[int]]()
        for demand in demands:
            for topology in demand.topologies:
                sizes.setdefault((topology, demand.element_bytes), set()).add(demand.call.size)
        placement = IN_PLACE if first.inplace else OUT_OF_PLACE
        self.calls = {
            (on, element): Calls(
                first.collective, on, target, placement, (*sorted(own),), element
            )._replace(max_channels=max_channels)
            for (on, element), own in sizes.items()
        }
        self.rivals = [file for file in shipped if any(map(file.serves, self.calls.values()))]
        self.searches: list[Scores] = []
        self._verdicts: dict[tuple[Recipe, _Where], Evaluation] = {}
        self._soundness: dict[Recipe, bool] = {}

    def candidates(self) -> list[Recipe]:
        """The best few for each group's own part of the machine."""
        recipes: list[Recipe] = []
        for where, calls in self.calls.items():
            scores = search(calls, effort=_EFFORT)
            self.searches.append(scores)
            self._verdicts |= {(recipe, where): each for recipe, each in scores.evaluations.items()}
            for size in calls.sizes:
                sound = filter(self._is_sound, _best_first(scores, size))
                recipes += islice(sound, _KEPT_FOR_EACH_SIZE)
        return list(dict.fromkeys(recipes))

    def time(self, recipe: Recipe, demand: Demand) -> float | None:
        """On the group that lies worst: infinite if unfit for one, and None if not selected."""
        size, times = demand.call.size, []
        for topology in demand.topologies:
            where = topology, demand.element_bytes
            verdict = self._verdict(recipe, where, size)
            if not verdict.rejection and not self.calls[where].divides(size, verdict.chunks):
                return None
            may_replace = Incumbents(self.calls[where], self.rivals).admits(verdict.chunks, size)
            times.append(verdict.times.get(size, inf) if may_replace else inf)
        return max(times)

    def saving(self, recipe: Recipe, size: int) -> float:
        """Microseconds in a step, if the recipe's file covers `size`."""
        if size in self.barred:
            return -inf
        timed = ((demand, self.time(recipe, demand)) for demand in self.demands_at(size))
        return sum(d.per_step * (d.stock_us - time) for d, time in timed if time is not None)

    def replaced_us(self, recipe: Recipe, size: int) -> float:
        """The stock time in a step of the calls of `size` that select the recipe's file."""
        selecting = (d for d in self.demands_at(size) if self.time(recipe, d) is not None)
        return sum(demand.per_step * demand.stock_us for demand in selecting)

    def demands_at(self, size: int) -> list[Demand]:
        return [demand for demand in self.demands if demand.call.size == size]

    def slowdown(self, recipe: Recipe, on: Sequence[Topology], size: int, element: int) -> float:
        """The recipe's time over the stock library's for a call, where that is greatest."""
        ratios = []
        for topology in on:
            calls = self._calls_on(topology)._replace(sizes=(size,), element_bytes=element)
            stock = baseline(calls.collective, topology, size, calls.target).time_us
            ratios.append(score(recipe, calls)[0] / stock if stock < inf else 0.0)
        return max(ratios)

    def _calls_on(self, topology: Topology) -> Calls:
        return next(iter(self.calls.values()))._replace(topology=topology, sizes=(*self.sizes,))

    def _is_sound(self, recipe: Recipe) -> bool:
        if recipe not in self._soundness:
            others = (on for ways in self.peers.values() for on in ways if on != recipe.topology)
            verdicts = (evaluate(recipe, self._calls_on(on), {}) for on in others)
            self._soundness[recipe] = not any(verdict.rejection for verdict in verdicts)
        return self._soundness[recipe]

    def _verdict(self, recipe: Recipe, where: _Where, size: int) -> Evaluation:
        calls, known = self.calls[where], self._verdicts.get((recipe, where))
        if known is None or (
            size <= known.largest and size not in known.times and calls.divides(size, known.chunks)
        ):
            further = evaluate(recipe, calls, {size: inf})
            known = further._replace(times=(known.times if known else {}) | further.times)
            self._verdicts[recipe, where] = known
        return known


def _best_first(scores: Scores, size: int) -> Iterator[Recipe]:
    """Those that were only bounded come last, in case the faster ones are unsound elsewhere."""
    yield from (each.recipe for each in scores.ranked(size))
    floors = {r: each.floors[size] for r, each in scores.evaluations.items() if size in each.floors}
    yield from sorted(floors, key=floors.__getitem__)


def lanes_of(
    job: Job,
    traffic: Sequence[Traffic],
    pricer: Pricer,
    target: MscclTarget,
    shipped: Sequence[ShippedFile],
    shipped_prices: Mapping[Call, Baseline],
    max_channels: int | None,
) -> list[Lane]:
    demands: dict[_Selector, list[Demand]] = {}
    barred: dict[_Selector, set[int]] = {}
    peers: dict[int, dict[str, tuple[Topology, ...]]] = {}
    for group in traffic:
        topologies = tuple(part.topology for part in group.parts)
        peers.setdefault(group.ranks, {})[group.name] = topologies
        for call, counts in group.counts.items():
            selector = _Selector(group.ranks, call.collective, call.inplace)
            if not why_ineligible(job, call):
                library = max(pricer.price(topology, call).time_us for topology in topologies)
                stock = shipped_prices[call].time_us if call in shipped_prices else library
                demand = Demand(call, max(counts), topologies, stock, library - stock)
                demands.setdefault(selector, []).append(demand)
            elif not why_never_selects(job, call):
                barred.setdefault(selector, set()).add(call.size)
    return [
        Lane(each, target, peers[selector.ranks], barred.get(selector, ()), shipped, max_channels)
        for selector, each in demands.items()
    ]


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
    job: Job,
    target: MscclTarget,
    lanes: Sequence[Lane],
    show_progress: bool,
    needs_file: bool = False,
) -> Choice:
    """With `needs_file`, there is one to measure even if none gains, as from `mslc tune`."""
    options = []
    with progress("tuning", len(lanes), show_progress) as advance:
        for lane in lanes:
            options.append(_options(lane))
            advance(1)
    wanted = _best(options, _NO_LIMIT)
    crowded_out = "the runtime loads no more files"
    restriction = f"{target.name} loads at most {plural(target.max_files, 'file')}"
    allowed: dict[str | None, list[_Options]] = {None: options}
    streams = dict.fromkeys(stream_of(job, d.call) for lane in lanes for d in lane.demands)
    if target.shares_scratch and job.overlap and len(streams) > 1:
        allowed = {name: [each.only_for(job, name) for each in options] for name in streams}
        crowded_out = "a file could run at the same time as another stream's, and corrupt both"
        restriction = (
            f"only the calls of one stream may have files on {target.name}, "
            "unless the job sets overlap = false"
        )
    best = {name: _best(own, target.max_files) for name, own in allowed.items()}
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
