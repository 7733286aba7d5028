"""The narrowest cuts of a graph of GPUs and switches."""

from collections.abc import Collection, Iterable, Sequence
from fractions import Fraction
from typing import NamedTuple

from msl.simulator.capacity import Arcs
from msl.simulator.maxflow import ENDLESS, Flow


class Cut(NamedTuple):
    """The arcs into a set of vertices, whose GPUs are `ranks`."""

    ranks: tuple[int, ...]
    arcs: tuple[int, ...]
    capacity: int


def cut_into(graph: Arcs, inside: Collection[int]) -> Cut:
    entering = graph.turned.leaving
    arcs = sorted(a for vertex in inside for a in entering[vertex] if graph.tails[a] not in inside)
    ranks = tuple(sorted(vertex for vertex in inside if vertex < graph.ranks))
    return Cut(ranks, tuple(arcs), sum(graph.capacities[arc] for arc in arcs))


def slowest_cut(graph: Arcs, sources: Collection[int], sinks: Sequence[int]) -> Cut:
    """The cut round one of `sinks` that has least capacity for each of the `sources` outside it.

    Every sink needs a source other than itself.
    """

    def rate(cut: Cut) -> Fraction:
        return Fraction(cut.capacity, len(senders.difference(cut.ranks)))

    senders, passed = set(sources), 0
    cut = min((cut_into(graph, {sink}) for sink in sinks), key=rate)
    while True:
        each, scale = rate(cut).as_integer_ratio()
        capacities = (capacity * scale for capacity in graph.capacities)
        flow = Flow(graph.size, zip(graph.tails, graph.heads, capacities, strict=True))
        for source in sources:
            flow.supply[source] = each
        starved = first_starved(flow, sinks[passed:], each * len(sources))
        if starved is None:
            return cut
        passed += starved
        cut = cut_into(graph, flow.sink_side)


def first_starved(flow: Flow, sinks: Iterable[int], total: int) -> int | None:
    """The place of the first sink that cannot get all the supplies, which add up to `total`.

    No later cut needs to hold a sink that has passed, so that one becomes an endless source. The
    flow to its neighbour is then found close by (Hao and Orlin's way with least cuts).
    """
    for place, sink in enumerate(sinks):
        wanted = total - flow.supply[sink]
        if flow.pull([sink], wanted) < wanted:
            return place
        flow.supply[sink] = ENDLESS
    return None


class Enclosures:
    """Finds the least cut between a group of GPUs and all the others."""

    def __init__(self, graph: Arcs) -> None:
        self.graph = graph
        self._flow = None
        if graph.size > graph.ranks:
            arcs = zip(graph.tails, graph.heads, graph.capacities, strict=True)
            self._flow = Flow(graph.size, arcs)
            self._flow.supply[: graph.ranks] = [ENDLESS] * graph.ranks

    def around(self, group: Collection[int]) -> Cut:
        if self._flow is None:
            return cut_into(self.graph, set(group))
        self._flow.clear()
        self._flow.pull(group)
        return cut_into(self.graph, self._flow.sink_side)
