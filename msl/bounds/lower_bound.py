"""Lower bounds on the time of a collective, each with the cut that proves it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from msl.bounds.cuts import Cut, Deliveries, Enclosures, slowest_cut, typical_sinks
from msl.bounds.graph import (
    Arcs,
    CapacityGraph,
    arrivals,
    capacity_graph,
    exact,
    farthest,
    hop_lengths,
    whole_multiples,
)
from msl.diagnostics import bad_call, plural, spans
from msl.ir.collectives import COLLECTIVES, Rooted, collective_called
from msl.support.console import table_text
from msl.support.units import checked_integer
from msl.topology.topology import Topology, Vertex, Wire, cached

_MAX_LINKS_SHOWN = 32


class Certificate(NamedTuple):
    """Any algorithm moves at least `traffic` times the size over `links` together.

    `groups` holds the ranks on the smaller side of a cut, those that a delivery serves, or each
    part of a partition.
    """

    kind: Literal["cut", "delivery", "partition", "distance"]
    reason: str
    groups: tuple[tuple[int, ...], ...]
    links: tuple[Wire, ...]
    traffic: Fraction

    @property
    def bandwidth(self) -> Fraction:
        """The GB/s of all the links."""
        counts = Counter(link.bandwidth for link in self.links)
        return sum((exact(bandwidth) * count for bandwidth, count in counts.items()), Fraction())

    @property
    def algbw(self) -> Fraction:
        return self.bandwidth / self.traffic

    def as_json(self) -> dict[str, Any]:
        links = [
            {"from": _name(tail), "to": _name(head), "kind": kind, "bandwidth": bandwidth}
            for tail, head, kind, bandwidth, _, _ in self.links
        ]
        return self._asdict() | {
            "groups": [list(group) for group in self.groups],
            "links": links,
            "traffic": str(self.traffic),
            "bandwidth": float(self.bandwidth),
        }

    def __str__(self) -> str:
        if len(self.links) <= _MAX_LINKS_SHOWN:
            rows = [(f"{_name(w.tail)} -> {_name(w.head)}", w.bandwidth) for w in self.links]
        else:
            counts = Counter((link.kind, link.bandwidth) for link in self.links)
            rows = [
                (f"{plural(count, 'link')} of {bandwidth:g} GB/s ({kind})", count * bandwidth)
                for (kind, bandwidth), count in counts.items()
            ]
        total = float(self.bandwidth)
        table = [(f"  {what}", f"{speed:g} GB/s") for what, speed in [*rows, ("in all", total)]]
        divisor = self.traffic if self.traffic.denominator == 1 else f"({self.traffic})"
        conclusion = f"so algbw is at most {total:g} / {divisor} = {float(self.algbw):.5g} GB/s"
        return "\n".join([f"{self.reason}, over:", table_text(table, "<>"), conclusion])


def _name(vertex: Vertex) -> str:
    return f"rank {vertex}" if isinstance(vertex, int) else str(vertex)


_MAX_THRESHOLDS = 6
_MAX_RANKS_FOR_EVERY_CUT = 16
_MAX_LINKS_TO_PART = 64


def spreading(graph: CapacityGraph, way: Arcs, sources: Sequence[int]) -> Certificate:
    """Each source's share of the size must reach every rank, along the arcs of `way`."""
    cut = slowest_cut(way, sources, typical_sinks(graph.ranks, graph.block, sources))
    outside = len(set(sources).difference(cut.ranks))
    found = _of_cut(graph, way, cut, Fraction(outside, len(sources)))
    if graph.size == graph.ranks:
        return found
    deliveries = Deliveries(way, sources)
    ranks, arcs, capacity = deliveries.slowest()
    traffic = Fraction(deliveries.each * len(ranks), len(sources))
    if capacity * graph.unit / traffic >= found.algbw:
        return found
    verb, deed = ("receive", "copy") if way is graph else ("send", "add")
    reason = f"switches do not {deed}, so {_ranks(ranks)} must {verb} {_amount(traffic)} in all"
    return Certificate("delivery", reason, (ranks,), tuple(graph.wires[a] for a in arcs), traffic)


def collecting(graph: CapacityGraph, way: Arcs, root: int) -> Certificate:
    """Each rank's block must reach the root, along the arcs of `way`."""
    cut = slowest_cut(way, range(graph.ranks), [root])
    return _of_cut(graph, way, cut, Fraction(graph.ranks - len(cut.ranks), graph.ranks))


def allreduce(graph: CapacityGraph) -> Iterator[Certificate]:
    """Every element must cross each cut, and go between g groups at least 2(g-1) times."""
    partitions = _partitions(graph)
    for way in _ways(graph):
        enclosures = Enclosures(way)
        groups = min(partitions, key=partial(_partition_rate, graph, enclosures))
        arcs = [arc for group in groups for arc in enclosures.around(group).arcs]
        crossings = 2 * (len(groups) - 1)
        parts = "ranks" if len(groups) == graph.ranks else f"groups ({_listed(groups)})"
        reason = f"each byte must pass between the {len(groups)} {parts} {crossings} times"
        links, members = tuple(graph.wires[arc] for arc in arcs), tuple(map(tuple, groups))
        yield Certificate("partition", reason, members, links, Fraction(crossings))
        yield spreading(graph, way, [0])


def alltoall(graph: CapacityGraph) -> Iterator[Certificate]:
    """Each pair's block must cross every cut that parts the pair, and go at least its distance."""
    sides = list(dict.fromkeys(map(tuple, _promising_sides(graph))))
    for way in _ways(graph):
        enclosures = Enclosures(way)
        cuts = (enclosures.around(side) for side in sides if 0 < len(side) < graph.ranks)
        cut = min(cuts, key=lambda cut: Fraction(cut.capacity, _parted_pairs(graph, cut)))
        yield _of_cut(graph, way, cut, Fraction(_parted_pairs(graph, cut), graph.ranks))
    for widest in _thresholds(graph):
        lengths = [int(capacity <= widest) for capacity in graph.capacities]
        found = arrivals(graph, lengths, range(graph.block))
        if crossings := sum(distance * bits.bit_count() for distance, _, bits in found):
            traffic = Fraction(crossings, graph.block)
            reason = f"even by the shortest ways, {_amount(traffic)} must travel"
            links = tuple(wire for wire, used in zip(graph.wires, lengths, strict=True) if used)
            yield Certificate("distance", reason, (), links, traffic)


def _of_cut(graph: CapacityGraph, way: Arcs, cut: Cut, traffic: Fraction) -> Certificate:
    ranks, enters = cut.ranks, way is graph
    if 2 * len(ranks) > graph.ranks:
        ranks, enters = tuple(sorted(set(range(graph.ranks)).difference(ranks))), not enters
    reason = f"{_amount(traffic)} must {'enter' if enters else 'leave'} {_ranks(ranks)}"
    return Certificate("cut", reason, (ranks,), tuple(graph.wires[a] for a in cut.arcs), traffic)


def _ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {spans(ranks)}"


def _amount(traffic: Fraction) -> str:
    if traffic == 1:
        return "the whole size"
    return f"{traffic} {'of' if traffic < 1 else 'times'} the size"


def _listed(groups: Sequence[Sequence[int]]) -> str:
    return "; ".join([*map(spans, groups[:8]), *["..."] * (len(groups) > 8)])


def _partition_rate(
    graph: CapacityGraph, enclosures: Enclosures, groups: list[list[int]]
) -> Fraction:
    """Judged by the groups that begin in the first block, as the other blocks are alike."""
    typical = [group for group in groups if group[0] < graph.block]
    capacity = sum(enclosures.around(group).capacity for group in typical)
    return Fraction(capacity * graph.ranks, sum(map(len, typical)) * (len(groups) - 1))


def _parted_pairs(graph: Arcs, cut: Cut) -> int:
    return len(cut.ranks) * (graph.ranks - len(cut.ranks))


def _ways(graph: Arcs) -> list[Arcs]:
    return [graph] if graph.is_two_way else [graph, graph.turned]


def _thresholds(graph: Arcs) -> list[int]:
    """The capacities that occur, or an even choice of them, largest first."""
    every = sorted(set(graph.capacities), reverse=True)
    return every[:: -(-len(every) // _MAX_THRESHOLDS)]


def _partitions(graph: CapacityGraph) -> list[list[list[int]]]:
    """Single ranks, the groups that the wider links join, and the nodes."""
    found = [
        graph.groups(arc for arc, capacity in enumerate(graph.capacities) if capacity > widest)
        for widest in _thresholds(graph)
    ]
    found.append(graph.groups(a for a, wire in enumerate(graph.wires) if wire.kind != "network"))
    return [groups for i, groups in enumerate(found) if len(groups) > 1 and groups not in found[:i]]


def _promising_sides(graph: CapacityGraph) -> Iterator[Sequence[int]]:
    """The sparsest cut is hard to find in general; these hold it in machines, grids and cubes."""
    for groups in _partitions(graph):
        yield from (group for group in groups if group[0] < graph.block)
    yield range(graph.ranks // 2)
    direct = [
        arc for arc, head in enumerate(graph.heads) if max(head, graph.tails[arc]) < graph.ranks
    ]
    if not direct:
        return
    if graph.ranks <= _MAX_RANKS_FOR_EVERY_CUT:
        side = _sparsest_side(graph, direct)
        yield side
        yield [rank for rank in range(graph.ranks) if rank not in side]
        return
    lengths = hop_lengths(graph)
    way = _way_across(graph, lengths)
    for arc in way[:: len(way) // _MAX_LINKS_TO_PART + 1]:
        yield _nearer(graph, lengths, graph.tails[arc], graph.heads[arc])


def _way_across(graph: Arcs, lengths: Sequence[int]) -> list[int]:
    """The direct links that end a shortest way from rank 0 to a rank farthest from it."""
    hops = {rank: distance for distance, rank, _ in arrivals(graph, lengths, [0])}
    rank, way = next(reversed(hops)), list[int]()
    while back := [
        a for a in graph.turned.leaving[rank] if hops.get(graph.tails[a]) == hops[rank] - 1
    ]:
        way.append(back[0])
        rank = graph.tails[back[0]]
    return way


def _sparsest_side(graph: Arcs, arcs: Sequence[int]) -> list[int]:
    """The set of ranks into which `arcs` have least capacity for each pair that it parts."""
    inside = np.arange(1, (1 << graph.ranks) - 1)[:, None] >> np.arange(graph.ranks) & 1
    table, widest = np.zeros((graph.ranks, graph.ranks), np.int64), max(graph.capacities)
    for arc in arcs:
        table[graph.tails[arc], graph.heads[arc]] = (graph.capacities[arc] << 40) // widest
    sizes = inside.sum(axis=1)
    entering = ((1 - inside) @ table * inside).sum(axis=1)
    best = np.argmin(entering // (sizes * (graph.ranks - sizes)))
    return [int(rank) for rank in np.flatnonzero(inside[best])]


def _nearer(graph: Arcs, lengths: Sequence[int], one: int, other: int) -> list[int]:
    """The ranks that `one` reaches before `other` does."""
    first: dict[int, int] = {}
    for _, rank, bits in arrivals(graph, lengths, [one, other]):
        first.setdefault(rank, bits)
    return sorted(rank for rank, bits in first.items() if bits == 1 << one)


_RUN_BACKWARDS = "reduce_scatter", "reduce", "gather"
"""Each of these is another collective on the turned graph."""


class Bound(NamedTuple):
    """What no algorithm can beat, if switches only forward.

    `algbw` is in GB/s of the size that nccl-tests prints, and `certificate` proves it. Some data
    must travel for `latency_us`, and some must make `hops` trips from GPU to GPU.
    """

    collective: str
    algbw: Fraction
    latency_us: float
    hops: int
    certificate: Certificate

    def time_us(self, size: int) -> float:
        """The least time for `size` bytes. Pipelining overlaps the bounds, so they do not add."""
        return max(self.latency_us, size / (float(self.algbw) * 1e3))

    def __str__(self) -> str:
        return (
            f"{self.collective}: at most {float(self.algbw):.5g} GB/s, "
            f"at least {self.latency_us:g} us and {plural(self.hops, 'hop')}\n{self.certificate}"
        )


def lower_bound(collective: str, topology: Topology, *, root: int = 0, pcie: bool = False) -> Bound:
    """The bound for `collective`; only broadcast, reduce, gather and scatter have a `root`.

    The PCIe paths of a node that NVLink or xGMI connects count only with `pcie`.
    """
    kind = collective_called(collective) if isinstance(collective, str) else None
    if kind is None:
        problem = f"there is no bound for {collective!r}; use {', '.join(COLLECTIVES)}"
        raise bad_call("bad-argument", problem)
    check_topology(topology)
    start = (
        kind(topology.ranks, root=checked_integer(root, "root")).root
        if issubclass(kind, Rooted)
        else None
    )
    return cached(
        topology,
        ("bound", kind.name, start, bool(pcie)),
        lambda: _bound(kind.name, capacity_graph(topology, pcie=pcie), start),
    )


def check_topology(topology: object) -> None:
    """Bounds and synthesis both need links to reason about."""
    if not isinstance(topology, Topology):
        problem = f"topology must be a Topology, not {topology!r}"
        raise bad_call("bad-argument", problem, "load_topology makes one from a name or a file")
    if topology.ranks == 1:
        raise bad_call("bad-argument", f"{topology.name} has one rank, so nothing crosses a link")


def _bound(name: str, graph: CapacityGraph, root: int | None) -> Bound:
    way = graph.turned if name in _RUN_BACKWARDS else graph
    if root is None:
        _check_reach(name, graph, graph, 0)
        _check_reach(name, graph, graph.turned, 0)
    else:
        _check_reach(name, graph, way, root)
    certificate = _certificate(name, graph, way, root)
    starts: Sequence[int] = range(graph.block) if root is None else [root]
    latencies, unit = whole_multiples([wire.latency for wire in graph.wires])
    latency = float(farthest(way, latencies, starts) * unit)
    hops = farthest(way, hop_lengths(way), starts)
    return Bound(name, certificate.algbw, latency, hops, certificate)


def _certificate(name: str, graph: CapacityGraph, way: Arcs, root: int | None) -> Certificate:
    if name in ("allreduce", "alltoall"):
        search = allreduce if name == "allreduce" else alltoall
        return min(search(graph), key=lambda certificate: certificate.algbw)
    if root is None:
        return spreading(graph, way, range(graph.ranks))
    if name in ("broadcast", "reduce"):
        return spreading(graph, way, [root])
    return collecting(graph, graph if name == "gather" else graph.turned, root)


def _check_reach(name: str, graph: CapacityGraph, way: Arcs, start: int) -> None:
    if missed := set(range(graph.ranks)) - way.reached(start):
        ends = f"rank {start}", f"rank{'s' * (len(missed) > 1)} {spans(missed)}"
        source, destination = ends if way is graph else ends[::-1]
        problem = f"no links lead from {source} to {destination}"
        raise bad_call("no-link", f"{name} is impossible on {graph.topology.name}: {problem}")
