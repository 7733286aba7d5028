"""Which of the library's recipes are worth compiling for some calls, most promising first."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from msl.backends.msccl.targets import MAX_ELEMENTS, PROTOCOLS
from msl.tuner.calls import IN_PLACE, Calls
from msl.tuner.deployment import resident_threadblocks, safe_protocols
from msl.tuner.estimates import Estimator
from msl.tuner.families import Family, families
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
