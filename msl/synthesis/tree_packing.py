"""Spanning trees that together reach the best throughput of an allgather or a broadcast."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from msl.backends.msccl.targets import Target
from msl.bounds.graph import capacity_graph, remembered
from msl.diagnostics import bad_call
from msl.synthesis.plan import Plan
from msl.synthesis.tree_counts import TreeCounts
from msl.synthesis.tree_demand import Demand, Pair
from msl.synthesis.tree_flattening import flatten
from msl.synthesis.tree_forest import Forest, least_period
from msl.synthesis.tree_growth import grow, grow_hastily
from msl.synthesis.tree_switches import SwitchRemoval
from msl.topology import Topology

MAX_SENDS = 1 << 22

_DEEP = 4
"""Trees this many times deeper than the farthest rank is away are worth a second try."""


class _TimeIsUp(Exception):
    pass


def pack_trees(
    topology: Topology,
    roots: Sequence[int],
    target: Target,
    *,
    trees: int | None = None,
    pcie: bool = False,
    deadline: float | None = None,
    advance: Callable[[int], object] | None = None,
) -> Plan:
    """Spreads the input of each of `roots` to all ranks, each chunk along a tree of its own.

    The roots are one rank or all, and routes must lead to every rank. A root has `trees` trees;
    by default few, that come near the bound and fit `target`. Once `time.monotonic` passes
    `deadline`, the trees are finished with no more search. `advance` is called with 1 for each
    step of the search.
    """

    def tick() -> None:
        if advance is not None:
            advance(1)
        if deadline is not None and time.monotonic() >= deadline:
            raise _TimeIsUp

    if trees is not None:
        _check_size(trees, len(roots), topology.ranks)
    demand = _demand(topology, tuple(roots), pcie)
    removal = SwitchRemoval(demand, target.max_threadblocks // 2, tick)
    counts = TreeCounts(removal)
    try:
        count = trees or counts.choose(target)
        links = counts.graph(count).links
    except _TimeIsUp:
        removal.tick = lambda: None  # without one rank graph there is nothing to return
        count, links = counts.best_so_far() or (trees or 1, counts.graph(trees or 1).links)
    forest = _grown(demand, links, count, tick)
    with suppress(_TimeIsUp):
        tick()
        is_deep = forest.height > _DEEP * demand.hops
        if trees is None and is_deep and (more := counts.bushier(count, target)):
            bushy = _grown(demand, counts.graph(more).links, more, tick)
            tick()
            forest = bushy if 2 * bushy.height <= forest.height else forest
    return forest.plan()


def _grown(demand: Demand, links: dict[Pair, int], trees: int, tick: Callable[[], None]) -> Forest:
    ranks, roots = demand.wires.ranks, demand.roots
    period = least_period(ranks, links) if len(roots) == ranks else ranks
    forest = Forest(ranks, links, roots, trees, period)
    try:
        grow(forest, tick)
        flatten(forest, tick)
    except _TimeIsUp:
        grow_hastily(forest)
    return forest


def _demand(topology: Topology, roots: tuple[int, ...], pcie: bool) -> Demand:
    return remembered(
        topology,
        ("demand", roots, bool(pcie)),
        lambda: Demand(capacity_graph(topology, pcie=pcie), roots),
    )


def _check_size(trees: int, roots: int, ranks: int) -> None:
    if (sends := trees * roots * (ranks - 1)) > MAX_SENDS:
        problem = f"{trees:,} trees a root make {sends:,} transfers, over msl's {MAX_SENDS:,}"
        raise bad_call("limit", problem, "use fewer chunks")
