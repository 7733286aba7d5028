"""Edmonds' branching condition: what a graph needs for each root to have k spanning trees."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import chain, pairwise

from msl.bounds.cuts import Deliveries, cut_into, first_starved, slowest_cut, typical_sinks
from msl.bounds.graph import Arcs, CapacityGraph, farthest, hop_lengths
from msl.bounds.maxflow import Flow

Pair = tuple[int, int]
Arc = tuple[int, int, int]
"""Tail, head and capacity."""


class TreeDemand:
    """The spanning trees that are wanted: from each of `roots` to all ranks, over `wires`.

    The roots are one rank or all. A scale turns a wire's capacity into the trees that may cross it,
    by multiplying and rounding down. With k trees a root, the rate of each root is k / scale.
    """

    def __init__(self, wires: CapacityGraph, roots: Sequence[int]) -> None:
        self.wires = wires
        self.roots = roots
        self._routes: dict[Pair, tuple[int, ...]] = {}
        self._crossings: dict[tuple[Pair, int], Counter[int]] = {}
        typical = roots[: wires.block] if len(roots) == wires.ranks else roots
        self.graph = _with_switches_split(wires)
        self.hops = farthest(self.graph, hop_lengths(self.graph), typical)
        cut = slowest_cut(self.graph, roots, self.sinks(wires.block))
        self._deliveries = Deliveries(self.graph, roots)
        served = self._deliveries.slowest()
        self.best_rate = min(
            Fraction(cut.capacity, self.roots_outside(cut.ranks)),
            Fraction(served.capacity, self._deliveries.each * len(served.ranks)),
        )

    def route(self, pair: Pair) -> tuple[int, ...]:
        if pair not in self._routes:
            self._routes[pair] = self.wires.route(*pair) or ()
        return self._routes[pair]

    def images(self, pair: Pair, period: int) -> Iterator[Pair]:
        """The pair, moved on by each multiple of `period`. Its source lies below `period`."""
        ranks, (src, dst) = self.wires.ranks, pair
        return ((src + shift, (dst + shift) % ranks) for shift in range(0, ranks, period))

    def crossings(self, pair: Pair, period: int) -> Counter[int]:
        """How often the pair's images cross each wire."""
        if (pair, period) not in self._crossings:
            routes = map(self.route, self.images(pair, period))
            self._crossings[pair, period] = Counter(chain(*routes))
        return self._crossings[pair, period]

    def entries(self, pair: Pair, period: int, ranks: Collection[int]) -> int:
        """How many of the pair's images lead into `ranks`."""
        return sum(dst in ranks and src not in ranks for src, dst in self.images(pair, period))

    def sinks(self, period: int) -> Sequence[int]:
        return typical_sinks(self.wires.ranks, period, self.roots)

    def violated_cut(self, arcs: Iterable[Arc], trees: int, period: int) -> Collection[int]:
        """A vertex set that violates Edmonds' branching condition, or () if there is none."""
        flow = Flow(self.graph.size, arcs)
        failed = first_starved(flow, self.roots, trees, self.sinks(period))
        return () if failed is None else flow.sink_side

    def room(self, scale: Fraction) -> list[int]:
        """The number of trees that may cross each wire."""
        numerator, denominator = scale.as_integer_ratio()
        return [capacity * numerator // denominator for capacity in self.graph.capacities]

    def min_scale(self, trees: int) -> Fraction:
        """The minimum scale at which no cut of the wires is too narrow for `trees`."""
        scale = trees / self.best_rate
        while narrow := self._too_narrow(trees, self.room(scale)):
            arcs, needed = narrow
            counts = Counter(self.graph.capacities[arc] for arc in arcs)
            while sum(int(capacity * scale) * n for capacity, n in counts.items()) < needed:
                scale = next_scale(counts, scale)
        return scale

    def _too_narrow(self, trees: int, room: list[int]) -> tuple[Sequence[int], int] | None:
        """Some wires that lack room, and the trees that must cross them."""
        graph, deliveries = self.graph, self._deliveries
        arcs = zip(graph.tails, graph.heads, room, strict=True)
        if inside := self.violated_cut(arcs, trees, self.wires.block):
            cut = cut_into(graph, inside)
            return cut.arcs, trees * self.roots_outside(cut.ranks)
        graph, each = deliveries.graph, trees * deliveries.each
        flow = Flow(graph.size, zip(graph.tails, graph.heads, room, strict=True))
        if first_starved(flow, deliveries.receivers, each, [deliveries.sink]) is None:
            return None
        cut = deliveries.served_by(cut_into(graph, flow.sink_side))
        return cut.arcs, each * len(cut.ranks)

    def roots_outside(self, ranks: Collection[int]) -> int:
        return len(set(self.roots).difference(ranks))


def next_scale(capacities: Iterable[int], scale: Fraction) -> Fraction:
    """The smallest scale above `scale` at which one of the capacities takes another tree."""
    return min(Fraction(int(capacity * scale) + 1, capacity) for capacity in capacities)


def _with_switches_split(wires: CapacityGraph) -> Arcs:
    """Splits each switch into the pieces that routes join, such as a NIC's two directions.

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
