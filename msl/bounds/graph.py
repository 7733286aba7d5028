"""A topology's wires as a graph with exact capacities, and the distances in it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction
from functools import cache, cached_property
from heapq import heappop, heappush
from math import lcm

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

_LARGEST_FIGURE = 1e18


class Arcs:
    """A directed graph with whole capacities, whose first `ranks` vertices are GPUs."""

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
        """Every arc the other way round, under the same number."""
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
        """Whether the graph is the same when turned."""
        forward = set(zip(self.tails, self.heads, self.capacities, strict=True))
        return forward.issuperset(zip(self.heads, self.tails, self.capacities, strict=True))

    def reached(self, start: int, usable: Callable[[int], bool] = lambda arc: True) -> set[int]:
        found, waiting = {start}, [start]
        while waiting:
            for arc in self.leaving[waiting.pop()]:
                if self.heads[arc] not in found and usable(arc):
                    found.add(self.heads[arc])
                    waiting.append(self.heads[arc])
        return found

    def groups(self, joining: Iterable[int]) -> list[list[int]]:
        """The GPUs, grouped by what the arcs `joining` connect in either direction."""
        leader = list(range(self.size))

        def leader_of(vertex: int) -> int:
            while leader[vertex] != vertex:
                leader[vertex] = leader[leader[vertex]]
                vertex = leader[vertex]
            return vertex

        for arc in joining:
            leader[leader_of(self.tails[arc])] = leader_of(self.heads[arc])
        groups: dict[int, list[int]] = {}
        for rank in range(self.ranks):
            groups.setdefault(leader_of(rank), []).append(rank)
        return list(groups.values())


class CapacityGraph(Arcs):
    """Arc i is `wires[i]`, and a capacity of 1 is `unit` GB/s.

    The ranks come in interchangeable blocks of `block`: the nodes, if they are identical.
    """

    def __init__(self, topology: Topology, wires: Sequence[Wire]) -> None:
        self.topology = topology
        self.wires = wires
        number: dict[Vertex, int] = {rank: rank for rank in range(topology.ranks)}
        tails = [number.setdefault(wire.tail, len(number)) for wire in wires]
        heads = [number.setdefault(wire.head, len(number)) for wire in wires]
        capacities, self.unit = whole_multiples([wire.bandwidth for wire in wires])
        super().__init__(topology.ranks, len(number), tails, heads, capacities)
        self.block = _block(wiring_of(topology))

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


def capacity_graph(topology: Topology, *, pcie: bool = False) -> CapacityGraph:
    """Unless `pcie`, it leaves out the PCIe paths of each node that faster links connect."""

    def build() -> CapacityGraph:
        if pcie:
            return CapacityGraph(topology, _wires(wiring_of(topology)))
        whole = capacity_graph(topology, pcie=True)
        spare = _needless_pcie(whole)
        kept = [wire for arc, wire in enumerate(whole.wires) if arc not in spare]
        return CapacityGraph(topology, kept) if spare else whole

    return cached(topology, ("capacity graph", bool(pcie)), build)


@cache
def exact(figure: float) -> Fraction:
    """The simple fraction that a float stands for."""
    precise = Fraction(min(figure, _LARGEST_FIGURE))
    simple = precise.limit_denominator(10**6)
    return simple if abs(simple - precise) <= precise / 10**14 else precise


def whole_multiples(figures: Sequence[float]) -> tuple[list[int], Fraction]:
    """The figures as whole multiples of one unit, and that unit."""
    scale = lcm(*(exact(figure).denominator for figure in set(figures)))
    multiple = {figure: int(exact(figure) * scale) for figure in set(figures)}
    return [multiple[figure] for figure in figures], Fraction(1, scale)


def _block(wiring: Wiring) -> int:
    if isinstance(wiring, ReversedWiring):
        return _block(wiring.forward)
    return wiring.local.ranks if isinstance(wiring, CopiesWiring) else wiring.ranks


def _wires(wiring: Wiring) -> list[Wire]:
    if isinstance(wiring, ReversedWiring):  # its own list would walk every route
        return [wire.turned() for wire in _wires(wiring.forward)]
    return list(wiring.wires())


def _needless_pcie(graph: CapacityGraph) -> set[int]:
    def is_pcie(arc: int) -> bool:
        return graph.wires[arc].kind == "pcie"

    def is_fast(arc: int) -> bool:
        return graph.wires[arc].kind not in SLOW_KINDS

    spare: set[int] = set()
    for ranks in graph.groups(filter(is_pcie, range(len(graph.wires)))):
        ways = graph, graph.turned
        if len(ranks) > 1 and all(w.reached(ranks[0], is_fast).issuperset(ranks) for w in ways):
            tree = graph.reached(ranks[0], is_pcie).union(ranks)
            spare.update(arc for vertex in tree for arc in graph.leaving[vertex] if is_pcie(arc))
    return spare


def arrivals(
    graph: Arcs, lengths: Sequence[int], sources: Iterable[int]
) -> Iterator[tuple[int, int, int]]:
    """(distance, GPU, a bit for each source at that distance from it), nearest first.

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
    """The greatest distance from a source to a GPU."""
    return max(distance for distance, _, _ in arrivals(graph, lengths, sources))


def hop_lengths(graph: Arcs) -> list[int]:
    """Lengths by which a trip from GPU to GPU is 1, however many switches it passes."""
    return [int(tail < graph.ranks) for tail in graph.tails]
