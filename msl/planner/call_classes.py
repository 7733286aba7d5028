"""Sorts a job's calls into the classes that a runtime can tell apart, and times files on each."""

from bisect import bisect_right
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import count, islice
from math import gcd, inf
from typing import NamedTuple

from msl.backends.registry import target_named
from msl.backends.target import Target
from msl.ir.collectives import COUNTED_FOR_ALL_RANKS
from msl.planner.job import PRECISIONS, Job
from msl.planner.traffic import REPLICA_GROUPS, SEND, GroupCall, GroupTraffic, Pricer
from msl.simulator.baseline import baseline
from msl.simulator.results import Baseline
from msl.topology import Topology
from msl.tuner.calls import IN_PLACE, OUT_OF_PLACE, PLAN_ALIGNMENT, Calls, loads_plans
from msl.tuner.candidates import Effort
from msl.tuner.evaluate import Evaluation, evaluate, score
from msl.tuner.plans import MAX_RANGE_START
from msl.tuner.ranges import MIN_GAIN
from msl.tuner.recipes import Recipe
from msl.tuner.search import Score, Scores, search
from msl.tuner.shipped import Incumbents, ShippedFile

_EFFORT = Effort(recipes=20, messages=100_000)
_KEPT_FOR_EACH_SIZE = 2
_SMALL_PRIMES = 2 * 3 * 5 * 7
_WIDE_RANGE = 1.25
"""A file is timed at both ends of a call's sizes, if they differ by more than this factor."""

_COPY_LAUNCH_US = 4.0
_COPY_BYTES_PER_US = 500_000
"""These two are assumed for a copy within a GPU. The rate is below that of an A100's memory."""

_Where = tuple[Topology, int]
"""A part of the machine, and the bytes of an element."""


def why_ineligible(job: Job, call: GroupCall) -> str | None:
    """Why the call stays with the stock library; None if a file may serve it."""
    if reason := why_never_selects(job, call):
        return reason
    if job.coalesced and call.group in REPLICA_GROUPS:
        return "the job coalesces these calls, and a group of several cannot rely on a file"
    return None


def why_never_selects(job: Job, call: GroupCall) -> str | None:
    """As `why_ineligible`, for the calls that would not select another group's file either."""
    if job.target is None:
        return "no runtime that loads files runs on these GPUs"
    if loads_plans(target_named(job.target)) and (reason := _why_no_plan(job, call)):
        return reason
    if call.collective == SEND:
        return "a file for sends would capture those to every peer"
    if reason := target_named(job.target).why_frameworks_skip(call.collective):
        return reason
    if call.sums and call.group in REPLICA_GROUPS and job.averages_gradients:
        if job.reduction:
            return "an average selects no file"
        return 'FSDP2 averages, which selects no file; if your job sums, set reduction = "sum"'
    return None


def _why_no_plan(job: Job, call: GroupCall) -> str | None:
    if call.collective == SEND:
        return "PlanCommunicator makes no sends"
    if job.coalesced and call.group in REPLICA_GROUPS:
        return "the job coalesces these calls, which only torch can do"
    if call.sizes[0] > MAX_RANGE_START:
        return "a plan's range cannot start at 2 GiB or above"
    return None


class _CallKey(NamedTuple):
    """What a runtime looks at in a call, besides its size."""

    ranks: int
    collective: str
    inplace: bool | None
    """None for plans: a PlanCommunicator goes by size alone, and copies to fit the placement."""


class Demand(NamedTuple):
    """A planned call that a file could serve, with its count and its stock time."""

    call: GroupCall
    per_step: int
    topologies: tuple[Topology, ...]
    """Each way in which its groups lie on the machine."""
    stock_us: float
    shipped_saving_us: float = 0.0
    """What a shipped file, if `stock_us` is its time, saves over the library."""
    largest_stock_us: float = inf
    """The library's time at the largest size that the call could have, if that is far larger."""

    @property
    def element_bytes(self) -> int:
        return PRECISIONS[self.call.precision]


class CallClass:
    """The planned calls that a runtime can tell apart only by size, whatever their group.

    They have one collective and one rank count. Unless the files are plans, they are also all in
    place or all out of place.

    `peers` has the topologies of each kind of group with that many ranks. Any of them can select a
    file by a call that the plan did not foresee, so a file must be sound on all. `barred` are the
    sizes of calls that would select a file, but must get none.

    Calls whose possible sizes overlap cannot be kept apart, so they form one band. `sizes` has
    each band's first size, and `last_size` maps that to its last.

    `known_searches` lets classes with the same calls share the work of searching.
    """

    def __init__(
        self,
        demands: Sequence[Demand],
        target: Target,
        peers: Mapping[str, Sequence[Topology]],
        barred: Collection[int] = (),
        shipped: Sequence[ShippedFile] = (),
        max_channels: int | None = None,
        allows_packets: bool = True,
        known_searches: dict[Hashable, Scores] | None = None,
    ) -> None:
        self._allows_packets = allows_packets
        self._known_searches = {} if known_searches is None else known_searches
        self.demands = demands
        self.peers = peers
        self.barred = barred
        spans = [(size, size) for size in barred]
        spans += ((demand.call.sizes[0], demand.call.sizes[-1]) for demand in demands)
        self.last_size = _bands(spans)
        self.sizes = list(self.last_size)
        first = demands[0].call
        sizes: dict[_Where, set[int]] = {}
        for demand in demands:
            for topology in demand.topologies:
                sizes.setdefault((topology, demand.element_bytes), set()).add(demand.call.size)
        reach = max(demand.call.sizes[-1] for demand in demands)
        # For a reduce-scatter in place, a PlanCommunicator would copy the whole input.
        is_spoilt = loads_plans(target) and first.collective == "reduce_scatter"
        self._inplace = any(demand.call.inplace for demand in demands) and not is_spoilt
        placement = IN_PLACE if self._inplace else OUT_OF_PLACE
        self.calls = {
            (on, element): Calls(
                first.collective, on, target, placement, (*sorted(own),), element
            )._replace(max_channels=max_channels, reach=reach)
            for (on, element), own in sizes.items()
        }
        self.rivals = [file for file in shipped if any(map(file.serves, self.calls.values()))]
        self.searches: dict[_Where, Scores] = {}
        self._evaluations: dict[tuple[Recipe, _Where], Evaluation] = {}
        self._soundness: dict[Recipe, bool] = {}

    def candidates(self, max_loss: float = 1.0) -> list[Recipe]:
        """The best few recipes for each group's own part of the machine, if they may gain.

        The one that loses least is among them too, if it takes under `max_loss` times as long.
        """
        recipes: list[Recipe] = []
        for where, calls in self.calls.items():
            ceilings = self._ceilings(where)
            key = calls.collective, calls.placement, where, calls.reach, max_loss
            if (key, *ceilings.items()) not in self._known_searches:
                sampled = calls._replace(sizes=tuple(ceilings))
                found = search(sampled, effort=_EFFORT, ceilings=ceilings, max_loss=max_loss)
                self._known_searches[key, *ceilings.items()] = found
            scores = self.searches[where] = self._known_searches[key, *ceilings.items()]
            for recipe, evaluation in scores.evaluations.items():
                if evaluation.is_built:
                    self._evaluations.setdefault((recipe, where), evaluation)
            for size, ceiling in ceilings.items():
                gaining = (each for each in _best_first(scores, size) if each.time_us < ceiling)
                recipes += islice(self._usable(gaining, where), _KEPT_FOR_EACH_SIZE)
            if max_loss > 1:
                ratios = (
                    each._replace(time_us=each.time_us / ceiling)
                    for size, ceiling in ceilings.items()
                    for each in _best_first(scores, size)
                )
                nearest = sorted(
                    (r for r in ratios if r.time_us < max_loss), key=lambda r: r.time_us
                )
                recipes += islice(self._usable(nearest, where), 1)
        return list(dict.fromkeys(recipes))

    def has_slower_file(self, demand: Demand) -> bool:
        """Whether a file for the call was left out of the candidates, as it cannot gain."""
        size = _least_divisible(demand.call)
        for where in ((topology, demand.element_bytes) for topology in demand.topologies):
            ceiling = self._ceilings(where)[size]
            if any(each.time_us >= ceiling for each in _best_first(self.searches[where], size)):
                return True
        return False

    def why_indivisible(self, demand: Demand) -> str | None:
        """The cause and its cures, if the call does not divide into the fewest chunks of a plan."""
        call, topology = demand.call, demand.topologies[0]
        calls = self.calls[topology, demand.element_bytes]
        is_shared_out = call.collective in COUNTED_FOR_ALL_RANKS
        chunks = topology.ranks if is_shared_out else 1
        if not calls.for_plans or calls.divides(call.sizes.step, chunks):
            return None
        elements = chunks * PLAN_ALIGNMENT // demand.element_bytes
        whose = f" for each of the {chunks:,} ranks" if is_shared_out else ""
        found = "is sure only to be a multiple of" if len(call.sizes) > 1 else "has"
        return (
            f"a plan needs a multiple of {PLAN_ALIGNMENT} bytes{whose}, or {elements:,} elements "
            f"in all, but the call {found} {call.sizes.step // demand.element_bytes:,}; choose a "
            "target that loads XML, or pad the calls in your job and run `mslc tune --target "
            f"mscclpp --multiple-of {elements} --element-bytes {demand.element_bytes}`"
        )

    def _ceilings(self, where: _Where) -> dict[int, float]:
        """The sizes to search at, each with the time from which no call near it earns a file.

        A call takes no less for each byte than a larger one.
        """
        ceilings: dict[int, float] = {}
        for demand in self.demands:
            if demand.element_bytes == where[1] and where[0] in demand.topologies:
                size = _least_divisible(demand.call)
                own = demand.stock_us / MIN_GAIN * max(1, size / demand.call.size)
                ceilings[size] = max(ceilings.get(size, 0.0), own)
        return dict(sorted(ceilings.items()))

    def _usable(self, scores: Iterable[Score], where: _Where) -> Iterator[Recipe]:
        """Those of the recipes that the job's communicators allow, and are sound on its groups."""
        for recipe, _ in scores:
            if (recipe, where) not in self._evaluations:
                self._evaluations[recipe, where] = evaluate(recipe, self.calls[where], {})
            evaluation = self._evaluations[recipe, where]
            if not evaluation.rejection and self._allows(evaluation) and self._is_sound(recipe):
                yield recipe

    def time(self, recipe: Recipe, demand: Demand) -> float | None:
        """The call's time on its slowest group.

        It is infinite if the file is unfit for one of them, and None if the call would not select
        it. A file that the call selects at only some of its possible sizes is unfit.
        """
        size, possible = demand.call.size, demand.call.sizes
        times = []
        for topology in demand.topologies:
            where = topology, demand.element_bytes
            evaluation = self._evaluation(recipe, where, size)
            if evaluation.rejection or not self._allows(evaluation):
                return inf
            can_end = evaluation.lowest_end - 1 <= possible[-1] <= evaluation.largest
            if possible[0] < evaluation.smallest or not can_end:
                return inf
            if not self.calls[where].divides(possible.step, evaluation.chunks):
                return None if len(possible) == 1 else inf
            may_replace = Incumbents(self.calls[where], self.rivals).admits(evaluation.chunks, size)
            times.append(evaluation.times.get(size, inf) if may_replace else inf)
        return max(times) + self._copy_us(demand, size)

    def evaluations(self, recipe: Recipe, demand: Demand) -> list[Evaluation]:
        """The recipe's evaluation on each way in which the call's groups lie."""
        where = ((topology, demand.element_bytes) for topology in demand.topologies)
        return [self._evaluation(recipe, each, demand.call.size) for each in where]

    def saving(self, recipe: Recipe, size: int) -> float:
        """The microseconds saved in a step, if the recipe's file covers the band at `size`."""
        if self.is_barred(size):
            return -inf
        timed = ((demand, self.time(recipe, demand)) for demand in self.demands_at(size))
        return sum(
            demand.per_step * min(demand.stock_us - time, self._saving_at_largest(recipe, demand))
            for demand, time in timed
            if time is not None
        )

    def replaced_us(self, recipe: Recipe, size: int) -> float:
        """The stock time in a step of the calls of `size` that select the recipe's file."""
        selecting = (d for d in self.demands_at(size) if self.time(recipe, d) is not None)
        return sum(demand.per_step * demand.stock_us for demand in selecting)

    def demands_at(self, size: int) -> list[Demand]:
        """The calls in the band that starts at `size`."""
        return [d for d in self.demands if size <= d.call.size <= self.last_size[size]]

    def is_barred(self, size: int) -> bool:
        return any(size <= barred <= self.last_size[size] for barred in self.barred)

    def band_of(self, call: GroupCall) -> int:
        """The number of the band that holds the call."""
        return bisect_right(self.sizes, call.size) - 1

    def slowdown(self, recipe: Recipe, on: Sequence[Topology], size: int, element: int) -> float:
        """The recipe's time over the stock library's for a call, where that is greatest."""
        ratios = []
        for topology in on:
            calls = self._calls_on(topology)._replace(sizes=(size,), element_bytes=element)
            stock = baseline(calls.collective, topology, size, calls.target.name).time_us
            ratios.append(score(recipe, calls)[0] / stock if stock < inf else 0.0)
        return max(ratios)

    def _saving_at_largest(self, recipe: Recipe, demand: Demand) -> float:
        """What one call saves at the largest size that it could have; infinite if not timed."""
        if demand.largest_stock_us == inf:
            return inf
        size = demand.call.sizes[-1]
        where = ((topology, demand.element_bytes) for topology in demand.topologies)
        times = (self._evaluation(recipe, each, size).times.get(size, inf) for each in where)
        return demand.largest_stock_us - max(times) - self._copy_us(demand, size)

    def _copy_us(self, demand: Demand, size: int) -> float:
        """The time to copy a rank's block, which a call needs if its plan has another placement."""
        if demand.call.inplace == self._inplace:
            return 0.0
        return _COPY_LAUNCH_US + size / demand.topologies[0].ranks / _COPY_BYTES_PER_US

    def _allows(self, evaluation: Evaluation) -> bool:
        launch = evaluation.launch
        counts_launches = launch is not None and (launch.uses_packets or launch.double_scratch)
        return self._allows_packets or not counts_launches

    def _calls_on(self, topology: Topology) -> Calls:
        sizes = tuple(sorted({demand.call.size for demand in self.demands}))
        return next(iter(self.calls.values()))._replace(topology=topology, sizes=sizes)

    def _is_sound(self, recipe: Recipe) -> bool:
        if recipe not in self._soundness:
            others = (on for ways in self.peers.values() for on in ways if on != recipe.topology)
            evaluations = (evaluate(recipe, self._calls_on(on), {}) for on in others)
            self._soundness[recipe] = not any(evaluation.rejection for evaluation in evaluations)
        return self._soundness[recipe]

    def _evaluation(self, recipe: Recipe, where: _Where, size: int) -> Evaluation:
        calls, known = self.calls[where], self._evaluations.get((recipe, where))
        if known is None or (
            known.smallest <= size <= known.largest
            and size not in known.times
            and calls.divides(size, known.chunks)
        ):
            further = evaluate(recipe, calls, {size: inf})
            known = further._replace(times=(known.times if known else {}) | further.times)
            self._evaluations[recipe, where] = known
        return known


def _bands(spans: Sequence[tuple[int, int]]) -> dict[int, int]:
    """The first and last size of each run of overlapping spans, in rising order."""
    bands: dict[int, int] = {}
    start = 0
    for first, last in sorted(spans):
        if not bands or first > bands[start]:
            start = first
        bands[start] = max(bands.get(start, last), last)
    return bands


def _least_divisible(call: GroupCall) -> int:
    """A size near the planned one, which selects only the files that every possible size does."""
    step = call.sizes.step
    return step * next(n for n in count(call.size // step) if gcd(n, _SMALL_PRIMES) == 1)


def _best_first(scores: Scores, size: int) -> list[Score]:
    """The recipes by their time at `size`, followed by those that have only a lower bound.

    The latter are needed if the faster ones are unsound on another group.
    """
    evaluations = scores.evaluations.items()
    bounded = [Score(r, each.floors[size]) for r, each in evaluations if size in each.floors]
    return scores.ranked(size) + sorted(bounded, key=lambda each: each.time_us)


def call_classes_of(
    job: Job,
    traffic: Sequence[GroupTraffic],
    pricer: Pricer,
    target: Target,
    shipped: Sequence[ShippedFile],
    shipped_prices: Mapping[GroupCall, Baseline],
    max_channels: int | None,
    allows_packets: bool = True,
    known_searches: dict[Hashable, Scores] | None = None,
) -> list[CallClass]:
    """The classes of all the calls in `traffic` that a file may serve."""
    demands: dict[_CallKey, list[Demand]] = {}
    barred: dict[_CallKey, set[int]] = {}
    peers: dict[int, dict[str, tuple[Topology, ...]]] = {}
    for group in traffic:
        topologies = tuple(part.topology for part in group.parts)
        peers.setdefault(group.ranks, {})[group.name] = topologies
        for call, counts in group.counts.items():
            key = _CallKey(
                group.ranks, call.collective, None if loads_plans(target) else call.inplace
            )
            if not why_ineligible(job, call):
                library = max(pricer.price(topology, call).time_us for topology in topologies)
                stock = shipped_prices[call].time_us if call in shipped_prices else library
                demand = Demand(call, max(counts), topologies, stock, library - stock)
                if (largest := call.sizes[-1]) > _WIDE_RANGE * call.size:
                    prices = (pricer.price(on, call._replace(size=largest)) for on in topologies)
                    demand = demand._replace(largest_stock_us=max(p.time_us for p in prices))
                demands.setdefault(key, []).append(demand)
            elif not why_never_selects(job, call):
                barred.setdefault(key, set()).add(call.size)
    options = shipped, max_channels, allows_packets, known_searches
    return [
        CallClass(each, target, peers[key.ranks], barred.get(key, ()), *options)
        for key, each in demands.items()
    ]
