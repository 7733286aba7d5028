"""Chooses the number of trees for each root. More trees round the wires' capacities less."""

from collections.abc import Sequence
from fractions import Fraction

from msl.backends.msccl.targets import MAX_ELEMENTS, Target
from msl.synthesis.problem import NEAR_ENOUGH, WORTH_A_POWER_OF_TWO
from msl.synthesis.tree_demand import Pair
from msl.synthesis.tree_switches import RankGraph, SwitchRemoval

_MOST_TREES = 32
_BUSHY_TREES = 8
_STEPS_FOR_A_CHUNK = 8
"""An allreduce sends and receives each chunk twice on the average rank; as much again is spare."""


class TreeCounts:
    """The rate at each count: first what the wires allow, and then what the routes really give."""

    def __init__(self, removal: SwitchRemoval) -> None:
        self.removal = removal
        self._scales: dict[int, Fraction] = {}
        self._graphs: dict[int, RankGraph] = {}

    def choose(self, target: Target) -> int:
        """The fewest trees that come near the best rate, a power of two if that costs little."""
        demand = self.removal.demand
        counts = range(1, self._most(target) + 1)
        powers = [count for count in counts if count.bit_count() == 1]
        if found := self._first(powers, demand.best_rate * NEAR_ENOUGH):
            return found
        best = self._best_rate(counts)
        found = (
            self._first(powers, best * NEAR_ENOUGH)
            or self._first(powers, best * WORTH_A_POWER_OF_TWO)
            or self._first(counts, best * NEAR_ENOUGH)
        )
        assert found
        return found

    def bushier(self, count: int, target: Target) -> int | None:
        """A count that is as fast and lets trees branch: one tree on a switch is a chain."""
        if (more := max(_BUSHY_TREES, 2 * count)) > self._most(target):
            return None
        return self._first([more], count / self._graphs[count].scale)

    def graph(self, count: int) -> RankGraph:
        """The best rank graph for `count` trees."""
        known = self._graphs.get(count)
        self._graphs[count] = self.removal.best_graph(count, self._scale(count), known)
        self._scales[count] = self._graphs[count].scale
        return self._graphs[count]

    def best_so_far(self) -> tuple[int, dict[Pair, int]] | None:
        count = max(self._graphs, key=lambda n: n / self._graphs[n].scale, default=None)
        return None if count is None else (count, self._graphs[count].links)

    def _most(self, target: Target) -> int:
        demand = self.removal.demand
        steps = min(MAX_ELEMENTS - demand.wires.ranks, target.max_steps * target.max_threadblocks)
        return max(1, min(_MOST_TREES, steps // (_STEPS_FOR_A_CHUNK * len(demand.roots))))

    def _scale(self, count: int) -> Fraction:
        if count not in self._scales:
            self.removal.tick()
            self._scales[count] = self.removal.demand.least_scale(count)
        return self._scales[count]

    def _first(self, counts: Sequence[int], rate: Fraction) -> int | None:
        return next((count for count in counts if self._reaches(count, rate)), None)

    def _reaches(self, count: int, rate: Fraction) -> bool:
        if count / self._scale(count) < rate:
            return False
        if count in self._graphs and count / self._graphs[count].scale >= rate:
            return True
        if graph := self.removal.graph_at(count, count / rate):
            self._graphs[count] = graph
        return graph is not None

    def _best_rate(self, counts: Sequence[int]) -> Fraction:
        """Of the count that the wires favour; if the routes fall short, also of the largest."""
        favourite = max(counts, key=lambda count: count / self._scale(count))
        hoped = favourite / self._scale(favourite)
        rate = favourite / self.graph(favourite).scale
        return rate if rate == hoped else max(rate, counts[-1] / self.graph(counts[-1]).scale)
