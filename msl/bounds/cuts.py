"""Minimum cuts and minimum-ratio cuts in a graph of GPUs and switches."""

from collections.abc import Collection, Iterable, Sequence
from fractions import Fraction
from typing import NamedTuple

from msl.bounds.graph import Arcs
from msl.bounds.maxflow import ENDLESS, Flow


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


def typical_sinks(ranks: int, period: int, sources: Sequence[int]) -> list[int]:
    """The only sinks that need checking, in a graph that is symmetric under a shift by `period`.

    The sources are one rank or every rank. If a single source can feed the ranks of its own period
    and of the next, it can feed every rank, because its image there can do the same in turn.
    """
    if len(sources) > 1:
        return list(range(period))
    first = sources[0] - sources[0] % period
    near = ((first + place) % ranks for place in range(min(2 * period, ranks)))
    return [rank for rank in near if rank != sources[0]]


def slowest_cut(graph: Arcs, sources: Collection[int], sinks: Sequence[int]) -> Cut:
    """The cut around one of `sinks` with the minimum capacity per source outside it.

    It is found by Dinkelbach's method: each rate that cannot be met gives a cut with a lower one.
    Every sink needs a source other than itself.
    """

    def rate(cut: Cut) -> Fraction:
        return Fraction(cut.capacity, len(senders.difference(cut.ranks)))

    senders = set(sources)
    passed = 0
    cut = min((cut_into(graph, {sink}) for sink in sinks), key=rate)
    while True:
        each, scale = rate(cut).as_integer_ratio()
        capacities = (capacity * scale for capacity in graph.capacities)
        flow = Flow(graph.size, zip(graph.tails, graph.heads, capacities, strict=True))
        starved = first_starved(flow, sources, each, sinks[passed:])
        if starved is None:
            return cut
        passed += starved
        cut = cut_into(graph, flow.sink_side)


def first_starved(
    flow: Flow, sources: Collection[int], each: int, sinks: Iterable[int]
) -> int | None:
    """The index of the first sink that cannot get `each` from every source; None if all can.

    As in Hao and Orlin's minimum-cut algorithm, a sink that has passed becomes an unlimited source,
    because no later cut needs to contain it. The next sink's flow is then found nearby.
    """
    for source in sources:
        flow.supply[source] = each
    for place, sink in enumerate(sinks):
        wanted = each * len(sources) - flow.supply[sink]
        if flow.pull([sink], wanted) < wanted:
            return place
        flow.supply[sink] = ENDLESS
    return None


class Deliveries:
    """A flow problem for the last hop of the data into each rank, from whichever GPU sent it.

    A plain cut assumes that a switch can serve many ranks with one copy, and this does not. `graph`
    runs backwards, from the `receivers` to one `sink` that stands for every sender. Each receiver
    needs the data of `each` sources. The `multicasting` switches count as senders too.
    """

    def __init__(
        self, graph: Arcs, sources: Collection[int], multicasting: Collection[int] = ()
    ) -> None:
        self.sink = graph.size
        senders = [
            self.sink if tail < graph.ranks or tail in multicasting else tail
            for tail in graph.tails
        ]
        self.graph = Arcs(graph.ranks, graph.size + 1, graph.heads, senders, graph.capacities)
        self.receivers = [r for r in range(graph.ranks) if len(sources) > 1 or r not in sources]
        self.each = max(1, len(sources) - 1)

    def slowest(self) -> Cut:
        """The cut with the minimum capacity per receiver. Its `ranks` are those receivers."""
        return self.served_by(slowest_cut(self.graph, self.receivers, [self.sink]))

    def served_by(self, cut: Cut) -> Cut:
        """A cut of the backward graph, with the receivers that depend on it as its `ranks`."""
        return cut._replace(ranks=tuple(sorted(set(self.receivers).difference(cut.ranks))))


class GroupCuts:
    """A solver for the minimum cut between a group of GPUs and all the others."""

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
