"""The library's and the synthesizer's candidates for some calls, most promising first."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from math import inf, log2
from typing import NamedTuple

from msl.diagnostics import MslError
from msl.ir.collectives import COUNTED_FOR_ALL_RANKS
from msl.ir.trace import PROTOCOLS
from msl.support.deadline import Deadline
from msl.synthesis import Synthesized
from msl.synthesis.arguments import COPIES_OF
from msl.topology.topology import resident_threadblocks
from msl.tuner.calls import IN_PLACE, Calls, lacks_links
from msl.tuner.estimates import Estimator, Family, families, plan_families
from msl.tuner.evaluate import safe_protocols
from msl.tuner.plans import first_instances, forms, max_characters
from msl.tuner.recipes import Options, Recipe
from msl.tuner.shipped import Incumbents

INSTANCES = 1, 2, 3, 4, 6, 8, 12, 16, 24, 32


class Effort(NamedTuple):
    """The limits of a search. At each size, recipes are tried until either is reached."""

    recipes: int
    messages: int
    """The messages of all their schedules together, which measure the cost of trying them."""
    plan_transfers: float = inf
    """A plan with more transfers of chunks is skipped, if a compact algorithm can stand for it."""


MAX_PLAN_TRANSFERS = 10_000
QUICK = Effort(6, 40_000, MAX_PLAN_TRANSFERS)
THOROUGH = Effort(1000, 500_000, MAX_PLAN_TRANSFERS)

_FEW_MESSAGES = 1000
_HOPED_SHARE = 0.5
_SHARE_OF_THE_TIME = 0.2
"""The share of the remaining time that one run of the synthesizer may take."""
_MAX_SYNTHESIZED_MESSAGES = THOROUGH.messages // 10
_MAX_PLAN_FAMILIES = 3
"""At one size and with one protocol. Each is tried in many forms."""
_ESTIMATED_PLAN_INSTANCES = 4
_LEAST_MESSAGE_CHARACTERS = 300
"""What a message adds to the text of a plan."""
_MAX_FIRST_PLAN_MESSAGES = 2000
"""A plan gets instances beyond this only once a narrower one shows that they may win."""


class CandidateRecipe(NamedTuple):
    """A recipe, and the sizes at which it is tried."""

    recipe: Recipe
    sizes: tuple[int, ...]
    chunks: int = 1
    floor: Callable[[int], float] | None = None
    """With `chunks`, what is known of a library algorithm before it is even traced."""
    hope: Callable[[int], float] | None = None
    """Of one that is over the budget, a time far below its estimate. It is built only to gain."""
    transfers: int = 0
    """Of a plan from the library; see `Family.transfers`."""


class _Outline(NamedTuple):
    """A library candidate before it is built, which is enough to estimate its time."""

    family: Family
    protocol: str
    instances: int

    @property
    def chunks(self) -> int:
        return self.family.chunks * self.instances

    def messages(self, ranks: int) -> int:
        return ranks * self.instances * sum(stage.messages for stage in self.family.stages)


def library_candidates(
    calls: Calls,
    effort: Effort,
    protocols: Sequence[str] = PROTOCOLS,
    incumbents: Incumbents | None = None,
) -> list[CandidateRecipe]:
    """The library's recipes that are estimated to be among the fastest at some size."""
    safe = safe_protocols(calls, protocols)
    if calls.for_plans:
        return _plan_candidates(calls, effort, safe)
    incumbents = incumbents or Incumbents(calls)
    every = product(families(calls.collective, calls.topology), safe, INSTANCES)
    outlines = [outline for outline in map(_Outline._make, every) if _may_fit(outline, calls)]
    ranks, estimator = calls.topology.ranks, Estimator(calls.topology)
    sizes: dict[int, list[int]] = {}
    best_place: dict[int, int] = {}
    for size in calls.sizes:
        usable = {
            number: outline
            for number, outline in enumerate(outlines)
            if calls.divides(size, outline.chunks) and incumbents.admits(outline.chunks, size)
        }
        for place, number in enumerate(_shortlist(usable, calls, size, estimator, effort)):
            sizes.setdefault(number, []).append(size)
            best_place[number] = min(place, best_place.get(number, place))

    def candidate(number: int) -> CandidateRecipe:
        outline = outlines[number]

        def hope(size: int) -> float:
            return _HOPED_SHARE * estimator.time(*outline, size)

        return CandidateRecipe(
            _recipe(outline, calls),
            tuple(sizes[number]),
            outline.chunks,
            partial(estimator.floor, *outline),
            hope if outline.messages(ranks) > effort.messages else None,
        )

    order = sorted(sizes, key=lambda n: best_place[n] + _delay(outlines[n].family, ranks))
    return list(map(candidate, order))


def _delay(family: Family, ranks: int) -> float:
    """The places by which a long algorithm is put back, so that short ones may rule it out."""
    return max(0.0, log2(_Outline(family, "", 1).messages(ranks) / _FEW_MESSAGES))


def _plan_candidates(
    calls: Calls, effort: Effort, protocols: Sequence[str]
) -> list[CandidateRecipe]:
    """Every form of the algorithms that are estimated to be among the fastest at some size."""
    ranks, estimator = calls.topology.ranks, Estimator(calls.topology)
    every = plan_families(calls.collective, calls.topology)
    best_place = _plan_places(every, calls, effort, protocols, estimator)
    # The estimates are XML's. They miss that one operation reaches all peers, and miss the switch.
    if (calls.topology.node_count or 1) == 1 and not lacks_links(calls.topology):
        for (number, family), protocol in product(enumerate(every), protocols):
            if _is_all_pairs(family) and any(calls.divides(s, family.chunks) for s in calls.sizes):
                best_place[number, protocol] = -1
    candidates = []
    order = sorted(best_place, key=lambda key: best_place[key] + _delay(every[key[0]], ranks))
    for number, protocol in order:
        floor = partial(estimator.plan_floor, every[number])
        outline = _Outline(every[number], protocol, 1)
        transfers = outline.family.transfers(ranks)
        affordable = _MAX_FIRST_PLAN_MESSAGES // outline.messages(ranks)
        for form in forms(calls, protocol, _is_all_pairs(outline.family)):
            for instances in first_instances(form, affordable):
                recipe = _recipe(outline._replace(instances=instances), calls)
                recipe = recipe._replace(form=form)
                candidates.append(
                    CandidateRecipe(recipe, calls.sizes, outline.chunks, floor, transfers=transfers)
                )
    return candidates


def _plan_places(
    every: Sequence[Family],
    calls: Calls,
    effort: Effort,
    protocols: Sequence[str],
    estimator: Estimator,
) -> dict[tuple[int, str], int]:
    """For the number and the protocol of each family to try, its best place at any size."""
    ranks = calls.topology.ranks
    for_each_size = effort._replace(recipes=min(effort.recipes // 3, _MAX_PLAN_FAMILIES))
    compact = [each.transfers(ranks) for each in every if each.options.get("across") == "one_shot"]
    has_compact = compact and not lacks_links(calls.topology)
    longest = max(effort.plan_transfers, *compact) if has_compact else inf
    best_place: dict[tuple[int, str], int] = {}
    for size, protocol in product(calls.sizes, protocols):
        usable = {
            number: _plan_outline(family, protocol, ranks)
            for number, family in enumerate(every)
            if calls.divides(size, family.chunks)
        }
        listed = list(_shortlist(usable, calls, size, estimator, for_each_size))
        if short := {n: usable[n] for n in usable if every[n].transfers(ranks) <= longest}:
            kept = [number for number in listed if number in short]
            listed = kept or [next(_shortlist(short, calls, size, estimator, for_each_size))]
        for place, number in enumerate(listed):
            best_place[number, protocol] = min(place, best_place.get((number, protocol), place))
    return best_place


def skipped_plans(calls: Calls, effort: Effort, protocols: Sequence[str]) -> list[str]:
    """The algorithms that `library_candidates` leaves out only for `effort.plan_transfers`."""
    if not calls.for_plans:
        return []
    every, estimator = plan_families(calls.collective, calls.topology), Estimator(calls.topology)
    safe = safe_protocols(calls, protocols)
    tried, wanted = (
        {number for number, _ in _plan_places(every, calls, each, safe, estimator)}
        for each in (effort, effort._replace(plan_transfers=inf))
    )
    return [str(every[number]) for number in sorted(wanted - tried)]


def _plan_outline(family: Family, protocol: str, ranks: int) -> _Outline:
    """The outline to estimate: with a few instances, unless such a plan would be too long."""
    one = _Outline(family, protocol, 1)
    room = max_characters(ranks) // (_LEAST_MESSAGE_CHARACTERS * one.messages(ranks))
    return one._replace(instances=max(1, min(_ESTIMATED_PLAN_INSTANCES, room)))


def _is_all_pairs(family: Family) -> bool:
    return family.name.endswith("_allpairs")


def plan_variants(recipe: Recipe, calls: Calls, protocol: str) -> Iterator[CandidateRecipe]:
    """The forms and first instance counts of a recipe that is not from the library."""
    for form in forms(calls, protocol, recipe.kind != "synthesized"):
        for instances in first_instances(form) if recipe.instances else [1]:
            yield CandidateRecipe(recipe.with_instances(instances)._replace(form=form), calls.sizes)


def call_options(calls: Calls) -> Options:
    """The parameters by which an algorithm is told the calls that it is for."""
    root: Options = () if calls.root is None else (("root", calls.root),)
    return ("topology", None), ("inplace", calls.placement == IN_PLACE), *root


def _recipe(outline: _Outline, calls: Calls) -> Recipe:
    family, protocol, instances = outline
    tuned = *family.options.items(), ("protocol", protocol), ("instances", instances)
    return Recipe.for_calls(calls, "library", family.name, (*call_options(calls), *tuned))


def _may_fit(outline: _Outline, calls: Calls) -> bool:
    family, _, instances = outline
    target = calls.target
    blocks = instances * sum(stage.partners for stage in set(family.stages))
    return (
        family.channels * instances <= min(target.channels, calls.max_channels or target.channels)
        and blocks <= min(target.max_threadblocks, resident_threadblocks(calls.topology))
        and outline.messages(1) < target.max_elements
    )


def _shortlist(
    outlines: dict[int, _Outline], calls: Calls, size: int, estimator: Estimator, effort: Effort
) -> Iterator[int]:
    """The numbers of the outlines to try at `size`, most promising first.

    The estimates are rough, so each further variant of a family counts as 10% slower, and gives way
    to other families.
    """
    times = {number: estimator.time(*outline, size) for number, outline in outlines.items()}
    cost = {number: outlines[number].messages(calls.topology.ranks) for number in times}
    # One that is over the whole budget is listed only if no cheaper one is near it.
    for number in times:
        times[number] *= max(1, cost[number] / effort.messages) ** 0.5
    seen: dict[int, int] = {}
    for number in sorted(times, key=times.__getitem__):
        family = id(outlines[number].family)
        times[number] *= 1.1 ** seen.setdefault(family, 0)
        seen[family] += 1
    spent = taken = 0
    for number in sorted(times, key=times.__getitem__):
        if not taken or (taken < effort.recipes and spent + cost[number] <= effort.messages):
            spent += cost[number] if cost[number] <= effort.messages else 0
            taken += 1
            yield number


def synthesized_candidates(
    calls: Calls, protocols: Sequence[str], deadline: Deadline, notes: list[str]
) -> Iterator[CandidateRecipe]:
    """Synthesized algorithms with each protocol and instance count. Failures go to `notes`."""
    if calls.collective not in COPIES_OF:
        return
    if calls.for_plans and not lacks_links(calls.topology):
        return  # an operation of a plan reaches all peers at once, which no route improves on
    ranks = calls.topology.ranks
    messages_for_each_chunk = ranks * (2 if calls.collective == "allreduce" else 1)
    if calls.root is None and ranks * messages_for_each_chunk > _MAX_SYNTHESIZED_MESSAGES:
        notes.append(f"nothing was synthesized, as such files are too long on {ranks} ranks")
        return
    for method in "flow" if calls.collective == "alltoall" else "trees", "greedy":
        for recipe, found in _synthesized_algorithms(calls, method, deadline, notes):
            chunks = found.chunks * (ranks if calls.collective in COUNTED_FOR_ALL_RANKS else 1)
            counts = (1,) if calls.for_plans else INSTANCES
            for protocol, instances in product(safe_protocols(calls, protocols), counts):
                sizes = tuple(s for s in calls.sizes if calls.divides(s, chunks * instances))
                if (
                    sizes
                    and chunks * instances * messages_for_each_chunk <= _MAX_SYNTHESIZED_MESSAGES
                ):
                    tuned: Options = ("protocol", protocol), ("instances", instances)
                    variant = recipe._replace(options=recipe.options + tuned)
                    if calls.for_plans:
                        yield from plan_variants(variant, calls, protocol)
                    else:
                        yield CandidateRecipe(variant, sizes)


def _synthesized_algorithms(
    calls: Calls, method: str, deadline: Deadline, notes: list[str]
) -> Iterator[tuple[Recipe, Synthesized]]:
    """What `method` finds with its own chunk count, with one, and with nearby powers of two."""
    unit = calls.topology.ranks if calls.collective == "allreduce" else 1
    wanted: list[int | None] = [None]
    for chunks in wanted:
        given: Options = () if chunks is None else (("chunks", chunks * unit),)
        recipe = Recipe.for_calls(calls, "synthesized", method, call_options(calls) + given)
        seconds = deadline.seconds_left * _SHARE_OF_THE_TIME if deadline.is_limited else None
        try:
            found = recipe.synthesized(seconds) if seconds != 0 else None
        except MslError as error:
            if error.code == "missing-extra":
                problem = error.diagnostics[0]
                notes.append(
                    "; ".join([f"nothing was synthesized: {problem.message}", *problem.details])
                )
            if error.code != "out-of-time":
                continue  # the other candidates may do without what this method lacks
            found = None
        if found is None or found.timed_out:  # no command would find the same again
            notes.append(f"the time limit ended synthesis by {method}")
            return
        if chunks is None:
            own = found.chunks // unit
            below = 1 << own.bit_length() - 1
            others = {1, below, 2 * below} if below < own else {1}
            wanted += sorted(others - {own})
        yield recipe, found
