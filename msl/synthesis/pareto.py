"""The trade between latency and bandwidth: for each count of steps, the fewest rounds a chunk."""

from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from itertools import count
from math import ceil, gcd
from typing import NamedTuple

from msl.synthesis.exact import EFFORT, Exact
from msl.synthesis.network import Network
from msl.synthesis.plan import Plan
from msl.synthesis.problem import Problem

_HASTY_EFFORT = 6


class _Point(NamedTuple):
    steps: int
    cost: Fraction
    """Rounds for each chunk."""
    plan: Plan


def pareto_plans(
    problem: Problem, most_chunks: int, most_steps: int | None
) -> tuple[list[Plan], bool]:
    """Plans with ever more steps and more bandwidth, and whether it is proved that none is better.

    Each chunk count is asked only whether it beats the best so far. A hasty pass comes first, so
    that one hard question does not use up the time for all the rest.
    """
    exact = Exact(problem, _in_widest_unit(problem.network))
    first = exact.best(1, exact.least_steps)
    found = [_Point(first.steps, Fraction(exact.rounds_of(first)), first)]
    for effort in _HASTY_EFFORT, EFFORT:
        exact.proved = True
        for chunks, steps, most_rounds in _questions(exact, found, most_chunks, most_steps):
            if problem.clock.is_up():
                return _unbeaten(found), False
            if (plan := exact.within(chunks, steps, most_rounds, effort)) is not None:
                found.append(_Point(plan.steps, Fraction(exact.rounds_of(plan), chunks), plan))
        if exact.proved:
            break
    return _unbeaten(found), exact.proved


def _questions(
    exact: Exact, found: list[_Point], most_chunks: int, most_steps: int | None
) -> Iterator[tuple[int, int, int]]:
    """The chunks, steps and rounds that would beat `found`, which grows meanwhile."""
    counts = range(1, most_chunks + 1)
    for steps in count(exact.least_steps):
        hopeful = False
        for chunks in counts if steps <= (most_steps or steps) else ():
            cost = min(point.cost for point in found if point.steps <= steps)
            if (most_rounds := ceil(cost * chunks) - 1) >= max(steps, exact.least_rounds(chunks)):
                hopeful = True
                yield chunks, steps, most_rounds
        if not hopeful:
            return


def _unbeaten(found: list[_Point]) -> list[Plan]:
    kept: list[_Point] = []
    for point in sorted(found, key=lambda point: (point.steps, point.cost, point.plan.chunks)):
        if not kept or point.cost < kept[-1].cost:
            kept.append(point)
    return [point.plan for point in kept]


def _in_widest_unit(network: Network) -> Network:
    """Where all links are bundles of cables, shorter rounds need no more chunks to fill them."""
    if not network.has_whole_widths:
        return network
    return replace(network, unit=network.unit * gcd(*map(round, network.width.tolist())))
