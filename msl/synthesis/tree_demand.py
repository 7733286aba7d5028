"""What a graph must offer for each root to have some number of spanning trees."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from fractions import Fraction
from itertools import pairwise
from math import gcd

from msl.simulator.capacity import Arcs, CapacityGraph
from msl.simulator.cuts import cut_into, first_starved, slowest_cut
from msl.simulator.maxflow import Flow

Arc = tuple[int, int, int]
"""Tail, head and capacity."""


class Demand:
    """Each of `roots` sends to all ranks over `wires`.

    A scale turns a wire's capacity into the trees that may cross it, by multiplying and rounding
    down. With k trees a root, the rate of each root is k / scale.
    """

    def __init__(self, wires: CapacityGraph, roots: Sequence[int]) -> None:
        self.wires = wires
        self.roots = roots
        self.graph = _without_false_turns(wires)
        cut = slowest_cut(self.graph, roots, self.sinks(wires.block))
        self.best_rate = Fraction(cut.capacity, self._roots_outside(cut.ranks))

    def sinks(self, period: int) -> Sequence[int]:
        """The ranks to test, in a graph that stays the same when ranks shift by `period`."""
        if len(self.roots) == self.wires.ranks:
            return range(period)
        return [rank for rank in range(self.wires.ranks) if [rank] != list(self.roots)]

    def starved(self, arcs: Iterable[Arc], trees: int, period: int) -> Collection[int]:
        """Vertices into which too few trees can come; none if the trees exist (Edmonds)."""
        flow = Flow(self.graph.size, arcs)
        for root in self.roots:
            flow.supply[root] = trees
        failed = first_starved(flow, self.sinks(period), trees * len(self.roots))
        return () if failed is None else flow.sink_side

    def room(self, scale: Fraction) -> list[int]:
        times, over = scale.as_integer_ratio()
        return [capacity * times // over for capacity in self.graph.capacities]

    def least_scale(self, trees: int) -> Fraction:
        graph, scale = self.graph, trees / self.best_rate
        while True:
            arcs = zip(graph.tails, graph.heads, self.room(scale), strict=True)
            if not (inside := self.starved(arcs, trees, self.wires.block)):
                return scale
            cut = cut_into(graph, inside)
            counts = Counter(graph.capacities[arc] for arc in cut.arcs)
            needed = trees * self._roots_outside(cut.ranks)
            while sum(int(capacity * scale) * n for capacity, n in counts.items()) < needed:
                scale = next_scale(counts, scale)

    @property
    def exact_trees(self) -> int:
        """A number of trees at which no capacity is rounded, so that it reaches `best_rate`."""
        return (gcd(*self.graph.capacities) / self.best_rate).denominator

    def _roots_outside(self, ranks: Collection[int]) -> int:
        return len(set(self.roots).difference(ranks))


def next_scale(capacities: Iterable[int], scale: Fraction) -> Fraction:
    """The least scale above `scale` at which one of the capacities takes another tree."""
    return min(Fraction(int(capacity * scale) + 1, capacity) for capacity in capacities)


def _without_false_turns(wires: CapacityGraph) -> Arcs:
    """Parts each switch into the pieces that routes join, such as a NIC's two directions.

    Otherwise two GPUs that share a NIC would seem to have a link through it.
    """
    if wires.size == wires.ranks:
        return wires
    count, ranks = len(wires.wires), wires.ranks
    turns = dict.fromkeys(
        turn
        for src in range(ranks)
        for dst in _nearby(src, wires.block, ranks)
        for turn in pairwise(wires.route(src, dst) or ())
    )
    # Here the vertices are the ends of wires: first all the heads, then all the tails.
    before, after = [arc for arc, _ in turns], [count + arc for _, arc in turns]
    ends = Arcs(2 * count, 2 * count, before, after, [])
    vertices, size = wires.heads + wires.tails, ranks
    for piece in ends.groups(range(len(turns))):
        if vertices[piece[0]] >= ranks:
            for end in piece:
                vertices[end] = size
            size += 1
    return Arcs(ranks, size, vertices[count:], vertices[:count], wires.capacities)


def _nearby(src: int, block: int, ranks: int) -> list[int]:
    """Ranks whose routes join what all routes do: its node, the next, and one of the third."""
    first = src - src % block
    return [(first + place) % ranks for place in range(min(ranks, 2 * block + 1))]
