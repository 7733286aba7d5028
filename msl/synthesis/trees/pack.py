"""Spanning trees that together reach the best throughput of an allgather or a broadcast."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from fractions import Fraction

from msl.backends.target import Target
from msl.bounds.graph import capacity_graph
from msl.diagnostics import bad_call
from msl.support.deadline import Deadline, OutOfTime
from msl.synthesis.problem import NEAR_ENOUGH, WORTH_A_POWER_OF_TWO
from msl.synthesis.transfers import Transfers
from msl.synthesis.trees.feasibility import Pair, TreeDemand
from msl.synthesis.trees.forest import Forest, min_period
from msl.synthesis.trees.grow import flatten, grow, grow_hastily
from msl.synthesis.trees.switch_removal import RankGraph, SwitchRemoval
from msl.topology import Topology
from msl.topology.topology import cached

_MAX_TREES = 32
_BUSHY_TREES = 8
_STEPS_FOR_A_CHUNK = 8
"""An allreduce sends and receives each chunk twice on the average rank; as much again is spare."""

MAX_SENDS = 1 << 22
_DEEP = 4
"""Trees this many times deeper than the farthest rank is away are worth a second try."""


def pack_trees(
    topology: Topology,
    roots: Sequence[int],
    target: Target,
    *,
    trees: int | None = None,
    pcie: bool = False,
    deadline: Deadline | None = None,
    advance: Callable[[int], object] | None = None,
) -> Transfers:
    """Spreads the input of each of `roots` to all ranks, each chunk along a tree of its own.

    The roots are one rank or all, and routes must lead to every rank. A root has `trees` trees;
    by default few, that come near the bound and fit `target`. Once `deadline` passes, the trees are
    finished with no more search. `advance` is called with 1 for each step of the search.
    """

    def tick() -> None:
        if advance is not None:
            advance(1)
        if deadline is not None:
            deadline.check()

    if trees is not None:
        _check_size(trees, len(roots), topology.ranks)
    demand = _demand(topology, tuple(roots), pcie)
    removal = SwitchRemoval(demand, target.max_threadblocks // 2, tick)
    counts = _TreeCounts(removal)
    try:
        count = trees or counts.choose(target)
        links = counts.graph(count).links
    except OutOfTime:
        removal.tick = lambda: None  # without one rank graph there is nothing to return
        count, links = counts.best_so_far() or (trees or 1, counts.graph(trees or 1).links)
    forest = _grown(demand, links, count, tick)
    with suppress(OutOfTime):
        tick()
        is_deep = forest.height > _DEEP * demand.hops
        if trees is None and is_deep and (more := counts.bushier(count, target)):
            bushy = _grown(demand, counts.graph(more).links, more, tick)
            tick()
            forest = bushy if 2 * bushy.height <= forest.height else forest
    return forest.transfers()


class _TreeCounts:
    """The search for a number of trees for each root.

    A count's rate is first bounded by what the wires allow, and then found for the routes.
    """

    def __init__(self, removal: SwitchRemoval) -> None:
        self.removal = removal
        self._scales: dict[int, Fraction] = {}
        self._graphs: dict[int, RankGraph] = {}

    def choose(self, target: Target) -> int:
        """The fewest trees that come near the best rate, a power of two if that costs little."""
        demand = self.removal.demand
        counts = range(1, self._max_trees(target) + 1)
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
        if (more := max(_BUSHY_TREES, 2 * count)) > self._max_trees(target):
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

    def _max_trees(self, target: Target) -> int:
        demand = self.removal.demand
        steps = min(
            target.max_elements - demand.wires.ranks, target.max_steps * target.max_threadblocks
        )
        return max(1, min(_MAX_TREES, steps // (_STEPS_FOR_A_CHUNK * len(demand.roots))))

    def _scale(self, count: int) -> Fraction:
        if count not in self._scales:
            self.removal.tick()
            self._scales[count] = self.removal.demand.min_scale(count)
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
        """The rate of the count that the wires favour, or of the largest if that does better.

        The largest is tried only if the routes fall short of the wires.
        """
        favourite = max(counts, key=lambda count: count / self._scale(count))
        hoped = favourite / self._scale(favourite)
        rate = favourite / self.graph(favourite).scale
        return rate if rate == hoped else max(rate, counts[-1] / self.graph(counts[-1]).scale)


def _grown(
    demand: TreeDemand, links: dict[Pair, int], trees: int, tick: Callable[[], None]
) -> Forest:
    ranks, roots = demand.wires.ranks, demand.roots
    period = min_period(ranks, links) if len(roots) == ranks else ranks
    forest = Forest(ranks, links, roots, trees, period)
    try:
        grow(forest, tick)
        flatten(forest, tick)
    except OutOfTime:
        grow_hastily(forest)
    return forest


def _demand(topology: Topology, roots: tuple[int, ...], pcie: bool) -> TreeDemand:
    return cached(
        topology,
        ("demand", roots, bool(pcie)),
        lambda: TreeDemand(capacity_graph(topology, pcie=pcie), roots),
    )


def _check_size(trees: int, roots: int, ranks: int) -> None:
    if (sends := trees * roots * (ranks - 1)) > MAX_SENDS:
        problem = f"{trees:,} trees a root make {sends:,} transfers, over msl's {MAX_SENDS:,}"
        raise bad_call("limit", problem, "use fewer chunks")
