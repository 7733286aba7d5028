"""Builds one candidate and predicts its time, at the sizes where it could win."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from functools import lru_cache
from math import inf
from typing import NamedTuple

from msl.backends.msccl.targets import collective_name, placements
from msl.backends.msccl.verifier.verify import Verifier
from msl.diagnostics import Diagnostic, MslError
from msl.ir.schedule import Schedule
from msl.loader.sources import Loaded
from msl.pipeline import unverified_schedule
from msl.simulator.predict import Simulator
from msl.tuner.calls import Calls, served
from msl.tuner.deployment import largest_admissible, resident_threadblocks, why_unsafe
from msl.tuner.recipes import Recipe


class Verdict(NamedTuple):
    """What is known of a candidate. A size in neither table would not select its file."""

    times: dict[int, float]
    floors: dict[int, float]
    """Lower bounds, for the sizes that were not simulated."""
    protocol: str = ""
    chunks: int = 1
    largest: int = 0
    """The size that its range may reach."""
    refusal: str | None = None
    too_large: bool = False
    """Whether the refusal is for a limit of the target or the GPU."""
    intact_up_to: int | None = None
    """If its threadblocks were changed so as not to hang: the sizes that can do without that."""


def score(recipe: Recipe, calls: Calls) -> list[float]:
    """The time of the recipe's file at each size of `calls`, whose topology may be another."""
    times = judge(recipe, calls, dict.fromkeys(calls.sizes, inf)).times
    return [times.get(size, inf) for size in calls.sizes]


def judge(
    recipe: Recipe, calls: Calls, to_beat: Mapping[int, float], explore: bool = False
) -> Verdict:
    """Simulates each size of `to_beat`, unless a bound shows that it cannot beat that time.

    `explore` asks for `intact_up_to`, which takes a few more builds.
    """
    try:
        most = max(*calls.sizes, calls.reach)
        most = min(most, recipe.limit or most)
        loaded, was_repaired = _built(recipe, most)
        _check_fit(loaded, calls)
        simulator = Simulator(loaded, calls.topology)
    except MslError as error:
        return Verdict(
            {}, {}, refusal=error.diagnostics[0].message, too_large=error.code == "limit"
        )
    schedule = loaded.schedule
    bound = calls.target.largest_size(schedule.max_bytes) or 0
    largest = largest_admissible(schedule, calls.target)
    largest = min(largest, bound) if recipe.limit or bound < most else largest
    sizes = [s for s in to_beat if s <= largest and calls.divides(s, schedule.chunks_per_loop)]
    intact = _largest_intact(recipe, sorted(sizes)) if was_repaired and explore else None
    sizes = [size for size in sizes if size > (intact or 0)]  # the others are another file's
    times: dict[int, float] = {}
    floors = {size: simulator.floor(calls.printed(size)) for size in sizes}
    for size in _coarse_to_fine(sorted(sizes)):
        if max(floors[size], implied_floor(times, size)) < to_beat[size]:
            times[size] = simulator.time(calls.printed(size))
    floors = {s: max(floors[s], implied_floor(times, s)) for s in sizes if s not in times}
    chunks = schedule.chunks_per_loop
    return Verdict(times, floors, schedule.protocol, chunks, largest, intact_up_to=intact)


@lru_cache(maxsize=4)
def _built(recipe: Recipe, max_bytes: int) -> tuple[Loaded, bool]:
    """Verifying is left to the few files that are written."""
    schedule, was_repaired = _scheduled(recipe, max_bytes)
    return Loaded(str(recipe), schedule, recipe.target, Verifier(schedule), ()), was_repaired


def _scheduled(recipe: Recipe, max_bytes: int) -> tuple[Schedule, bool]:
    schedule, warnings = unverified_schedule(*recipe.traced(0, max_bytes))
    return schedule, any(warning.code == "placement-repaired" for warning in warnings)


def _is_intact(recipe: Recipe, max_bytes: int) -> bool:
    try:
        return not _scheduled(recipe, max_bytes)[1]
    except MslError:
        return False


def _largest_intact(recipe: Recipe, sizes: list[int]) -> int | None:
    count = bisect_left(sizes, True, key=lambda size: not _is_intact(recipe, size))
    return sizes[count - 1] if count else None


def implied_floor(times: Mapping[int, float], size: int) -> float:
    """A call takes no less than a smaller one, and no less for each byte than a larger one."""
    finite = ((known, time) for known, time in times.items() if time < inf)
    return max((time * min(1, size / known) for known, time in finite), default=0.0)


def _check_fit(loaded: Loaded, calls: Calls) -> None:
    schedule, ranks = loaded.schedule, calls.topology.ranks
    name, root = collective_name(schedule.coll), schedule.collective and schedule.collective.root
    if (name, schedule.ranks) != (calls.collective, ranks):
        problem: str | None = f"it is {name} on {schedule.ranks} ranks"
    elif not set(served(calls.placement)) <= set(placements(schedule, calls.target)):
        problem = "it serves calls of another placement"
    elif root != calls.root:
        problem = f"its root is rank {root}"
    else:
        problem = why_unsafe(schedule, calls)
    if problem:
        is_crowded = schedule.most_blocks() > resident_threadblocks(calls.topology)
        raise MslError(Diagnostic("limit" if is_crowded else "unfit", problem))


def _coarse_to_fine(sizes: list[int]) -> Iterator[int]:
    """Both ends, and then the middles of ever shorter spans."""
    yield from dict.fromkeys(sizes[:1] + sizes[-1:])
    spans = [(0, len(sizes) - 1)]
    for low, high in spans:
        if high - low > 1:
            middle = (low + high) // 2
            yield sizes[middle]
            spans += (low, middle), (middle, high)
