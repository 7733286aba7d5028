"""The trade between latency and bandwidth: for each count of steps, the fewest rounds a chunk."""

from dataclasses import replace
from fractions import Fraction
from itertools import count
from math import ceil, gcd

import numpy as np

from msl.synthesis.exact import Exact
from msl.synthesis.network import TOLERANCE, Network
from msl.synthesis.plan import Plan
from msl.synthesis.problem import Problem


def pareto_plans(
    problem: Problem, most_chunks: int, most_steps: int | None
) -> tuple[list[Plan], bool]:
    """Plans with ever more steps and more bandwidth, and whether it is proved that none is better.

    Each chunk count is asked only whether it beats the best so far.
    """
    exact = Exact(problem, _in_widest_unit(problem.network))
    counts = range(1, most_chunks + 1)
    plans: list[Plan] = []
    cost: Fraction | None = None
    for steps in count(exact.least_steps):
        least = min(Fraction(max(steps, exact.least_rounds(c)), c) for c in counts)
        if cost is not None and (least >= cost or steps > (most_steps or steps)):
            break
        best = None
        for chunks in counts:
            most = None if cost is None else ceil(cost * chunks) - 1
            if most is not None and most < max(steps, exact.least_rounds(chunks)):
                continue
            if most is not None and problem.clock.is_up():
                return plans + ([] if best is None else [best]), False
            plan = exact.best(chunks, steps) if most is None else exact.within(chunks, steps, most)
            if plan is not None:
                best, cost = plan, Fraction(exact.rounds_of(plan), chunks)
        if best is not None:
            plans = [*(plan for plan in plans if plan.steps < best.steps), best]
    return plans, exact.proved


def _in_widest_unit(network: Network) -> Network:
    """Where all links are bundles of cables, shorter rounds need no more chunks to fill them."""
    widths = np.rint(network.width)
    if np.abs(widths - network.width).max() > TOLERANCE:
        return network
    return replace(network, unit=network.unit * gcd(*map(int, widths)))
