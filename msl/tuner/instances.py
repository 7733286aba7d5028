"""Chooses the instance counts at which plans are tried next.

A wide plan is slow to build. So at each size only the form that promises most is widened, and the
time that it reaches then rules out most of the others.
"""

from collections.abc import Container, Iterator, Mapping
from math import inf

from msl.tuner.evaluate import Evaluation
from msl.tuner.recipes import Recipe

_NEAR_THE_BEST = 1.1
"""The factor within which a plan is also tried with half the instances."""
_LEADER_GAIN, _RIVAL_GAIN = 1.005, 1.03
"""The gain that more instances must promise, for the fastest form at a size and for any other."""

_Ladder = dict[int, Evaluation]
"""One form of one algorithm, by its instances."""


def next_instances(
    tried: Mapping[Recipe, Evaluation],
    known: Container[Recipe],
    max_instances: int,
    stock: Mapping[int, float],
) -> list[Recipe]:
    """Wider plans that may beat both `tried` and `stock`; failing those, narrower ones."""
    ladders: dict[Recipe, _Ladder] = {}
    best: dict[int, float] = {}
    for recipe, evaluation in tried.items():
        if recipe.instances:
            ladders.setdefault(recipe.with_instances(1), {})[recipe.instances] = evaluation
        for size, time in evaluation.times.items():
            best[size] = min(time, best.get(size, inf))

    leaders: dict[int, tuple[tuple[float, float], Recipe]] = {}
    for first, ladder in ladders.items():
        widest = ladder[max(ladder)]
        if not widest.can_widen or (wider := first.with_instances(2 * max(ladder))) in known:
            continue
        for size, hoped in _hoped_times(ladder, max_instances):
            times = hoped, _guides(widest)[size]
            gain = _LEADER_GAIN if widest.times.get(size) == best.get(size, inf) else _RIVAL_GAIN
            promises = gain * hoped < min(best.get(size, inf), stock.get(size, inf))
            if promises and (size not in leaders or times < leaders[size][0]):
                leaders[size] = times, wider
    if leaders:
        return [recipe for _, recipe in leaders.values()]
    narrower = (
        first.with_instances(instances // 2)
        for first, ladder in ladders.items()
        for instances, evaluation in ladder.items()
        if instances > 1
        and any(time <= _NEAR_THE_BEST * best.get(s, 0) for s, time in _guides(evaluation).items())
    )
    return [recipe for recipe in narrower if recipe not in known]


def _guides(evaluation: Evaluation) -> dict[int, float]:
    """A plan's times, or its stand-in's if it was not built."""
    return evaluation.times if evaluation.is_built else evaluation.floors


def _hoped_times(ladder: _Ladder, max_instances: int) -> Iterator[tuple[int, float]]:
    """At each size, the least time that more instances may give.

    The time is taken to be a + b / instances, through the two widest, until a wire is full.
    """
    *narrower, widest = sorted(ladder)
    fewer = narrower[-1] if narrower else 0
    for size, time in _guides(ladder[widest]).items():
        divisible = time
        if fewer:
            divisible = (_guides(ladder[fewer]).get(size, time) - time) * fewer / (widest - fewer)
        hoped = time - divisible * (1 - widest / max_instances)
        yield size, max(hoped, size * ladder[widest].wire_us_per_byte)
