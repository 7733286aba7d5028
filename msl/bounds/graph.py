"""A topology's wires as a graph with exact capacities, and the distances in it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction
from functools import cache, cached_property
from heapq import heappop, heappush
from math import lcm
from typing import Any

import numpy as np
from numpy.typing import NDArray

from msl.topology.topology import (
    SLOW_KINDS,
    CopiesWiring,
    ReversedWiring,
    Topology,
    Vertex,
    Wire,
    Wiring,
    cached,
    wiring_of,
)

_MAX_VALUE = 1e18


class Arcs:
    """A directed graph with integer capacities, whose first `ranks` vertices are GPUs."""

    def __init__(
        self, ranks: int, size: int, tails: list[int], heads: list[int], capacities: list[int]
    ) -> None:
        self.ranks = ranks
        self.size = size
        self.tails = tails
        self.heads = heads
        self.capacities = capacities

    @cached_property
    def turned(self) -> "Arcs":
        """The reversed graph, in which every arc keeps its number."""
        return Arcs(self.ranks, self.size, self.heads, self.tails, self.capacities)

    @cached_property
    def leaving(self) -> list[list[int]]:
        """The arcs out of each vertex."""
        arcs: list[list[int]] = [[] for _ in range(self.size)]
        for arc, tail in enumerate(self.tails):
            arcs[tail].append(arc)
        return arcs

    @cached_property
    def is_two_way(self) -> bool:
        """Whether the graph equals its reverse."""
        forward = set(zip(self.tails, self.heads, self.capacities, strict=True))
        return forward.issuperset(zip(self.heads, self.tails, self.capacities, strict=True))

    def reached(self, start: int, usable: Callable[[int], bool] = lambda arc: True) -> set[int]:
        """The vertices that `start` can reach over `usable` arcs."""
        found, waiting = {start}, [start]
        while waiting:
            for arc in self.leaving[waiting.pop()]:
                if self.heads[arc] not in found and usable(arc):
                    found.add(self.heads[arc])
                    waiting.append(self.heads[arc])
        return found

    def groups(self, joining: Iterable[int]) -> list[list[int]]:
        """The GPUs of each weakly connected component of the arcs `joining`, by union-find."""
        parent = list(range(self.size))

        def root_of(vertex: int) -> int:
            while parent[vertex] != vertex:
                parent[vertex] = parent[parent[vertex]]
                vertex = parent[vertex]
            return vertex

        for arc in joining:
            parent[root_of(self.tails[arc])] = root_of(self.heads[arc])
        groups: dict[int, list[int]] = {}
        for rank in range(self.ranks):
            groups.setdefault(root_of(rank), []).append(rank)
        return list(groups.values())


class CapacityGraph(Arcs):
    """The graph of a topology's wires. Arc i is `wires[i]`, and a capacity of 1 is `unit` GB/s.

    The ranks come in interchangeable blocks of `block`: the nodes, or on a tapered network the
    leaves, if they are identical.
    `multicasting` holds the switches that can copy and add. With `multicast` they are those of the
    nodes' own fabrics, and otherwise there are none.
    """

    def __init__(self, topology: Topology, wires: Sequence[Wire], multicast: bool = False) -> None:
        self.topology = topology
        self.wires = wires
        number: dict[Vertex, int] = {rank: rank for rank in range(topology.ranks)}
        tails = [number.setdefault(wire.tail, len(number)) for wire in wires]
        heads = [number.setdefault(wire.head, len(number)) for wire in wires]
        capacities, self.unit = integer_multiples([wire.bandwidth for wire in wires])
        super().__init__(topology.ranks, len(number), tails, heads, capacities)
        self.block = _symmetry_period(wiring_of(topology))
        self.multicasting = frozenset(
            head
            for head, wire in zip(heads, wires, strict=True)
            if multicast and head >= self.ranks and wire.kind not in SLOW_KINDS
        )

    def route(self, src: int, dst: int) -> tuple[int, ...] | None:
        """The arcs of the pair's one route; None if it has no link or its route is left out."""
        if src == dst or not self.topology.link(src, dst):
            return None
        path = wiring_of(self.topology).path(src, dst)
        arcs = tuple(self._arc_between.get((wire.tail, wire.head), -1) for wire in path)
        return arcs if arcs and -1 not in arcs else None

    @cached_property
    def _arc_between(self) -> dict[tuple[Vertex, Vertex], int]:
        return {(wire.tail, wire.head): arc for arc, wire in enumerate(self.wires)}


def capacity_graph(
    topology: Topology, *, pcie: bool = False, multicast: bool = False
) -> CapacityGraph:
    """The topology's graph. Without `pcie`, nodes that faster links connect lose their PCIe."""

    def build() -> CapacityGraph:
        if multicast:
            return CapacityGraph(topology, capacity_graph(topology, pcie=pcie).wires, multicast)
        if pcie:
            return CapacityGraph(topology, _wires(wiring_of(topology)))
        complete = capacity_graph(topology, pcie=True)
        unneeded = _needless_pcie(complete)
        kept = [wire for arc, wire in enumerate(complete.wires) if arc not in unneeded]
        return CapacityGraph(topology, kept) if unneeded else complete

    return cached(topology, ("capacity graph", bool(pcie), multicast), build)


@cache
def exact(value: float) -> Fraction:
    """The simple fraction that a float stands for."""
    precise = Fraction(min(value, _MAX_VALUE))
    simple = precise.limit_denominator(10**6)
    return simple if abs(simple - precise) <= precise / 10**14 else precise


def integer_multiples(values: Sequence[float]) -> tuple[list[int], Fraction]:
    """The values as integer multiples of one unit, and that unit."""
    scale = lcm(*(exact(value).denominator for value in set(values)))
    multiple = {value: int(exact(value) * scale) for value in set(values)}
    return [multiple[value] for value in values], Fraction(1, scale)


def _symmetry_period(wiring: Wiring) -> int:
    if isinstance(wiring, ReversedWiring):
        return _symmetry_period(wiring.forward)
    if not isinstance(wiring, CopiesWiring):
        return wiring.ranks
    nodes = wiring.taper.nodes_per_leaf if wiring.taper else 1
    return wiring.ranks if wiring.copies % nodes else wiring.local.ranks * nodes


def _wires(wiring: Wiring) -> list[Wire]:
    if isinstance(wiring, ReversedWiring):  # its own list would walk every route
        return [wire.turned() for wire in _wires(wiring.forward)]
    return list(wiring.wires())


def _needless_pcie(graph: CapacityGraph) -> set[int]:
    def is_pcie(arc: int) -> bool:
        return graph.wires[arc].kind == "pcie"

    def is_fast(arc: int) -> bool:
        return graph.wires[arc].kind not in SLOW_KINDS

    unneeded: set[int] = set()
    for ranks in graph.groups(filter(is_pcie, range(len(graph.wires)))):
        ways = graph, graph.turned
        if len(ranks) > 1 and all(w.reached(ranks[0], is_fast).issuperset(ranks) for w in ways):
            tree = graph.reached(ranks[0], is_pcie).union(ranks)
            unneeded.update(arc for vertex in tree for arc in graph.leaving[vertex] if is_pcie(arc))
    return unneeded


def arrivals(
    graph: Arcs, lengths: Sequence[int], sources: Iterable[int]
) -> Iterator[tuple[int, int, int]]:
    """Dijkstra's algorithm from many sources at once.

    Yields (distance, GPU, a bit for each source at that distance from it), nearest first.
    Sources that reach a vertex together travel on together, so a regular graph costs little more
    than it would for one source.
    """
    known = [0] * graph.size
    due = {0: {source: 1 << source for source in sources}}
    distances = [0]
    while distances:
        distance = heappop(distances)
        for vertex, bits in due.pop(distance).items():
            if not (bits := bits & ~known[vertex]):
                continue
            known[vertex] |= bits
            if vertex < graph.ranks:
                yield distance, vertex, bits
            for arc in graph.leaving[vertex]:
                head, later = graph.heads[arc], distance + lengths[arc]
                if bits & ~known[head]:
                    if later not in due:
                        due[later] = {}
                        heappush(distances, later)
                    due[later][head] = due[later].get(head, 0) | bits


def farthest(graph: Arcs, lengths: Sequence[int], sources: Iterable[int]) -> int:
    """The maximum distance from a source to a GPU."""
    return max(distance for distance, _, _ in arrivals(graph, lengths, sources))


def pair_distances(graph: Arcs, lengths: Sequence[int]) -> NDArray[Any]:
    """The distance from each GPU to each, as exact integers; -1 where there is no path."""
    distances = np.full((graph.ranks, graph.ranks), -1, dtype=object)
    for distance, rank, bits in arrivals(graph, lengths, range(graph.ranks)):
        packed = np.frombuffer(bits.to_bytes(graph.ranks // 8 + 1, "little"), np.uint8)
        distances[np.flatnonzero(np.unpackbits(packed, bitorder="little")), rank] = distance
    return distances


def hop_lengths(graph: Arcs) -> list[int]:
    """Arc lengths that make each hop from GPU to GPU count 1, however many switches it passes."""
    return [int(tail < graph.ranks) for tail in graph.tails]
