"""Shares the wires among pairs by integer programming, where moving capacity bit by bit fails.

That happens when a switch's spare capacity lies along a way that no route takes.
"""

from collections.abc import Callable, Collection, Sequence

import numpy as np

from msl.synthesis.tree_demand import Demand, Pair

_MOST_CUTS_A_CALL = 40
_MOST_BRANCHES = 200
"""Limits count work and not time, so that results repeat."""


class Allotment:
    """A variable for each pair, which stands for its images; cuts are added as they are broken."""

    def __init__(self, demand: Demand, pairs: Sequence[Pair], period: int) -> None:
        self.demand = demand
        self.pairs = pairs
        self.period = period
        self._wires = np.zeros((len(demand.graph.tails), len(pairs)))
        for column, pair in enumerate(pairs):
            for arc, times in demand.crossings(pair, period).items():
                self._wires[arc, column] = times
        self._entries: list[list[int]] = []
        self._roots_outside: list[int] = []
        for sink in demand.sinks(period):
            self._add_cut({sink})

    def links(
        self, trees: int, room: Sequence[int], tick: Callable[[], object]
    ) -> dict[Pair, int] | None:
        from scipy.optimize import LinearConstraint, milp

        ones = np.ones(len(self.pairs))
        # More room than all the trees is of no use, and would strain the solver's precision.
        most = trees * len(self.demand.roots)
        limits = [
            min(each, int(most * row.sum())) for each, row in zip(room, self._wires, strict=True)
        ]
        for _ in range(_MOST_CUTS_A_CALL):
            tick()
            needs = trees * np.array(self._roots_outside)
            rules = LinearConstraint(self._wires, ub=limits), LinearConstraint(self._entries, needs)
            options = {"node_limit": _MOST_BRANCHES, "mip_rel_gap": 0.5}
            found = milp(
                -ones, integrality=ones, bounds=(0, most), constraints=rules, options=options
            )
            if found.x is None or (self._wires @ np.rint(found.x) > limits).any():
                return None
            links = {
                image: amount
                for pair, amount in zip(self.pairs, map(round, found.x.tolist()), strict=True)
                for image in self.demand.images(pair, self.period)
                if amount
            }
            arcs = ((src, dst, amount) for (src, dst), amount in links.items())
            if not (inside := self.demand.starved(arcs, trees, self.period)):
                return links
            self._add_cut(inside)
        return None

    def _add_cut(self, inside: Collection[int]) -> None:
        self._entries.append(
            [self.demand.entries(pair, self.period, inside) for pair in self.pairs]
        )
        self._roots_outside.append(self.demand.roots_outside(inside))
