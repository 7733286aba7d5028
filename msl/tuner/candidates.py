"""The library's and the synthesizer's candidates for some calls, most promising first."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import inf
from time import monotonic
from typing import NamedTuple

from msl.backends.msccl.targets import MAX_ELEMENTS
from msl.diagnostics import MslError
from msl.ir.collectives import COUNTED_FOR_ALL_RANKS
from msl.ir.trace import PROTOCOLS
from msl.synthesis import Synthesized
from msl.synthesis.arguments import COPIES_OF
from msl.tuner.calls import IN_PLACE, Calls
from msl.tuner.estimates import Estimator, Family, families
from msl.tuner.evaluate import resident_threadblocks, safe_protocols
from msl.tuner.recipes import Options, Recipe
from msl.tuner.shipped import Incumbents

INSTANCES = 1, 2, 3, 4, 6, 8, 12, 16, 24, 32


class Effort(NamedTuple):
    """For each size, the most promising recipes are tried until either limit is reached."""

    recipes: int
    messages: int
    """In all the schedules together, which is what compiling and simulating cost."""


QUICK = Effort(6, 40_000)
THOROUGH = Effort(1000, 500_000)


class Candidate(NamedTuple):
    recipe: Recipe
    sizes: tuple[int, ...]
    """Those at which it is tried."""


class _Outline(NamedTuple):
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
) -> list[Candidate]:
    incumbents = incumbents or Incumbents(calls)
    safe = safe_protocols(calls, protocols)
    every = product(families(calls.collective, calls.topology), safe, INSTANCES)
    outlines = [outline for outline in map(_Outline._make, every) if _may_fit(outline, calls)]
    estimator = Estimator(calls.topology)
    sizes: dict[int, list[int]] = {}
    standing: dict[int, int] = {}
    for size in calls.sizes:
        usable = {
            number: outline
            for number, outline in enumerate(outlines)
            if calls.divides(size, outline.chunks) and incumbents.admits(outline.chunks, size)
        }
        for place, number in enumerate(_shortlist(usable, calls, size, estimator, effort)):
            sizes.setdefault(number, []).append(size)
            standing[number] = min(place, standing.get(number, place))
    return [
        Candidate(_recipe(outlines[number], calls), tuple(sizes[number]))
        for number in sorted(sizes, key=standing.__getitem__)
    ]


def call_options(calls: Calls) -> Options:
    """The parameters by which an algorithm is told the calls that it is for."""
    root: Options = () if calls.root is None else (("root", calls.root),)
    return ("topology", None), ("inplace", calls.placement == IN_PLACE), *root


def _recipe(outline: _Outline, calls: Calls) -> Recipe:
    family, protocol, instances = outline
    tuned = *family.options.items(), ("protocol", protocol), ("instances", instances)
    return Recipe.for_calls(calls, "library", family.name, (*call_options(calls), *tuned))


def _may_fit(outline: _Outline, calls: Calls) -> bool:
    family, instances, target = outline.family, outline.instances, calls.target
    blocks = instances * sum(stage.partners for stage in set(family.stages))
    return (
        family.channels * instances <= min(target.channels, calls.max_channels or target.channels)
        and blocks <= min(target.max_threadblocks, resident_threadblocks(calls.topology))
        and outline.messages(1) < MAX_ELEMENTS
    )


def _shortlist(
    outlines: dict[int, _Outline], calls: Calls, size: int, estimator: Estimator, effort: Effort
) -> Iterator[int]:
    """A family's further variants give way to other families, as the estimates are rough."""
    times = {number: estimator.time(*outline, size) for number, outline in outlines.items()}
    cost = {number: outlines[number].messages(calls.topology.ranks) for number in times}
    # One that is over the whole budget is tried alone, and only if no cheaper one is near it.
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
            spent, taken = spent + cost[number], taken + 1
            yield number


_SHARE_OF_THE_TIME = 0.2
_MAX_MESSAGES = THOROUGH.messages // 10


def synthesized_candidates(
    calls: Calls, protocols: Sequence[str], deadline: float, notes: list[str]
) -> Iterator[Candidate]:
    """What cannot be synthesized is explained in `notes`."""
    if calls.collective not in COPIES_OF:
        return
    ranks = calls.topology.ranks
    messages_for_each_chunk = ranks * (2 if calls.collective == "allreduce" else 1)
    if calls.root is None and ranks * messages_for_each_chunk > _MAX_MESSAGES:
        notes.append(f"nothing was synthesized, as such files are too long on {ranks} ranks")
        return
    for method in "flow" if calls.collective == "alltoall" else "trees", "greedy":
        for recipe, found in _plans(calls, method, deadline, notes):
            chunks = found.chunks * (ranks if calls.collective in COUNTED_FOR_ALL_RANKS else 1)
            for protocol, instances in product(safe_protocols(calls, protocols), INSTANCES):
                sizes = tuple(s for s in calls.sizes if calls.divides(s, chunks * instances))
                if sizes and chunks * instances * messages_for_each_chunk <= _MAX_MESSAGES:
                    tuned: Options = ("protocol", protocol), ("instances", instances)
                    yield Candidate(recipe._replace(options=recipe.options + tuned), sizes)


def _plans(
    calls: Calls, method: str, deadline: float, notes: list[str]
) -> Iterator[tuple[Recipe, Synthesized]]:
    """The method's own choice, its fewest chunks, and the powers of two beside an odd choice."""
    unit = calls.topology.ranks if calls.collective == "allreduce" else 1
    wanted: list[int | None] = [None]
    for chunks in wanted:
        given: Options = () if chunks is None else (("chunks", chunks * unit),)
        recipe = Recipe.for_calls(calls, "synthesized", method, call_options(calls) + given)
        seconds = None if deadline == inf else max(0, deadline - monotonic()) * _SHARE_OF_THE_TIME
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
            wanted += sorted({1, *((below, 2 * below) if below < own else ())} - {own})
        yield recipe, found
