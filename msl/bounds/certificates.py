"""The proofs of the bandwidth bounds, and the search for each collective's tightest one."""

from collections import Counter
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from msl.bounds.cuts import Cut, Deliveries, GroupCuts, slowest_cut, typical_sinks
from msl.bounds.graph import (
    Arcs,
    CapacityGraph,
    arrivals,
    exact,
    hop_lengths,
    pair_distances,
)
from msl.diagnostics import plural, spans
from msl.ir.alltoallv import Exchange
from msl.ir.columns import Ints
from msl.support.console import table_text
from msl.topology.topology import SPINE, Vertex, Wire

_MAX_LINKS_SHOWN = 32
_MAX_THRESHOLDS = 6
_MAX_RANKS_FOR_EVERY_CUT = 16
_MAX_LINKS_TO_CUT = 64


class Certificate(NamedTuple):
    """A proof that any algorithm moves at least `traffic` times the size over `links` together.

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


def broadcast_bound(graph: CapacityGraph, direction: Arcs, sources: Sequence[int]) -> Certificate:
    """Each source's share of the size must reach every rank, along the arcs of `direction`."""
    cut = slowest_cut(direction, sources, typical_sinks(graph.ranks, graph.block, sources))
    outside = len(set(sources).difference(cut.ranks))
    found = _of_cut(graph, direction, cut, Fraction(outside, len(sources)))
    if graph.size == graph.ranks:
        return found
    deliveries = Deliveries(direction, sources, graph.multicasting)
    ranks, arcs, capacity = deliveries.slowest()
    traffic = Fraction(deliveries.each * len(ranks), len(sources))
    if capacity * graph.unit / traffic >= found.algbw:
        return found
    verb, action = ("receive", "copy") if direction is graph else ("send", "add")
    passive = "NICs and PCIe" if graph.multicasting else "switches"
    reason = (
        f"{passive} do not {action}, so {name_ranks(ranks)} must {verb} {_amount(traffic)} in all"
    )
    return Certificate("delivery", reason, (ranks,), tuple(graph.wires[a] for a in arcs), traffic)


def gather_bound(graph: CapacityGraph, direction: Arcs, root: int) -> Certificate:
    """Each rank's block must reach the root, along the arcs of `direction`."""
    cut = slowest_cut(direction, range(graph.ranks), [root])
    return _of_cut(graph, direction, cut, Fraction(graph.ranks - len(cut.ranks), graph.ranks))


def allreduce_bounds(graph: CapacityGraph) -> Iterator[Certificate]:
    """Every element must cross each cut, and go between g groups at least 2(g-1) times.

    A switch that adds and multicasts serves g groups with only g deliveries, so the count holds
    only for groups that share no such switch.
    """
    on_switch = [
        arc
        for arc, ends in enumerate(zip(graph.tails, graph.heads, strict=True))
        if not graph.multicasting.isdisjoint(ends)
    ]
    partitions = _partitions(graph, on_switch)
    for direction in _directions(graph):
        if partitions:
            yield _partition_bound(graph, direction, partitions)
        yield broadcast_bound(graph, direction, [0])


def _partition_bound(
    graph: CapacityGraph, direction: Arcs, partitions: Sequence[list[list[int]]]
) -> Certificate:
    group_cuts = GroupCuts(direction)
    groups = min(partitions, key=partial(_partition_rate, graph, group_cuts))
    arcs = [arc for group in groups for arc in group_cuts.around(group).arcs]
    crossings = 2 * (len(groups) - 1)
    parts = "ranks" if len(groups) == graph.ranks else f"groups ({_listed(groups)})"
    reason = f"each byte must pass between the {len(groups)} {parts} {crossings} times"
    splits_nodes = len(groups) > (graph.topology.node_count or 1)
    if graph.topology.has_multicast and splits_nodes and not graph.multicasting:
        reason = f"unless the switch's multicast is used, {reason}"
    links, members = tuple(graph.wires[arc] for arc in arcs), tuple(map(tuple, groups))
    return Certificate("partition", reason, members, links, Fraction(crossings))


def alltoall_bounds(graph: CapacityGraph) -> Iterator[Certificate]:
    """Each pair's block must cross every cut between the pair, and go at least their distance."""
    sides = list(dict.fromkeys(map(tuple, _candidate_sides(graph, graph.block))))
    for direction in _directions(graph):
        group_cuts = GroupCuts(direction)
        cuts = (group_cuts.around(side) for side in sides if 0 < len(side) < graph.ranks)
        cut = min(cuts, key=lambda cut: Fraction(cut.capacity, _separated_pairs(graph, cut)))
        yield _of_cut(graph, direction, cut, Fraction(_separated_pairs(graph, cut), graph.ranks))
    for widest in _thresholds(graph):
        lengths = [int(capacity <= widest) for capacity in graph.capacities]
        found = arrivals(graph, lengths, range(graph.block))
        if crossings := sum(distance * bits.bit_count() for distance, _, bits in found):
            yield _of_distance(graph, lengths, Fraction(crossings, graph.block))


def exchange_bounds(graph: CapacityGraph, exchange: Exchange) -> Iterator[Certificate]:
    """As `alltoall_bounds`, where the blocks differ and so no two ranks are alike."""
    counts = np.array(exchange.counts, np.int64)
    np.fill_diagonal(counts, 0)
    sides = list(dict.fromkeys(map(tuple, _candidate_sides(graph, graph.ranks, counts))))
    for direction, sent in (graph, counts), (graph.turned, counts.T):
        group_cuts = GroupCuts(direction)
        for cut in (group_cuts.around(side) for side in sides if 0 < len(side) < graph.ranks):
            arriving = sent[:, cut.ranks]
            if chunks := int(arriving.sum() - arriving[cut.ranks, :].sum()):
                yield _of_cut(graph, direction, cut, Fraction(chunks, exchange.chunks))
    for widest in _thresholds(graph):
        lengths = [int(capacity <= widest) for capacity in graph.capacities]
        distances = pair_distances(graph, lengths)
        if crossings := int((distances * counts).sum()):
            yield _of_distance(graph, lengths, Fraction(crossings, exchange.chunks))


def _of_distance(graph: CapacityGraph, lengths: Sequence[int], traffic: Fraction) -> Certificate:
    reason = f"even by the shortest ways, {_amount(traffic)} must travel"
    links = tuple(wire for wire, used in zip(graph.wires, lengths, strict=True) if used)
    return Certificate("distance", reason, (), links, traffic)


def _of_cut(graph: CapacityGraph, direction: Arcs, cut: Cut, traffic: Fraction) -> Certificate:
    ranks = cut.ranks
    enters = direction is graph
    if 2 * len(ranks) > graph.ranks:
        ranks = tuple(sorted(set(range(graph.ranks)).difference(ranks)))
        enters = not enters
    reason = f"{_amount(traffic)} must {'enter' if enters else 'leave'} {name_ranks(ranks)}"
    return Certificate("cut", reason, (ranks,), tuple(graph.wires[a] for a in cut.arcs), traffic)


def name_ranks(ranks: Sequence[int]) -> str:
    return f"{'ranks' if len(ranks) > 1 else 'rank'} {spans(ranks)}"


def _amount(traffic: Fraction) -> str:
    if traffic == 1:
        return "the whole size"
    return f"{traffic} {'of' if traffic < 1 else 'times'} the size"


def _listed(groups: Sequence[Sequence[int]]) -> str:
    listed = "; ".join(map(spans, groups[:8]))
    return f"{listed}; ..." if len(groups) > 8 else listed


def _partition_rate(
    graph: CapacityGraph, group_cuts: GroupCuts, groups: list[list[int]]
) -> Fraction:
    """The capacity per crossing, estimated from the groups that begin in the first block."""
    typical = [group for group in groups if group[0] < graph.block]
    capacity = sum(group_cuts.around(group).capacity for group in typical)
    return Fraction(capacity * graph.ranks, sum(map(len, typical)) * (len(groups) - 1))


def _separated_pairs(graph: Arcs, cut: Cut) -> int:
    return len(cut.ranks) * (graph.ranks - len(cut.ranks))


def _directions(graph: Arcs) -> list[Arcs]:
    return [graph] if graph.is_two_way else [graph, graph.turned]


def _thresholds(graph: Arcs) -> list[int]:
    """The capacities that occur, or an even choice of them, largest first."""
    every = sorted(set(graph.capacities), reverse=True)
    return every[:: -(-len(every) // _MAX_THRESHOLDS)]


def _partitions(graph: CapacityGraph, uncut: Sequence[int] = ()) -> list[list[list[int]]]:
    """Single ranks, the groups that the wider links join, the nodes and the leaves.

    The arcs `uncut` join their ends in every partition.
    """
    joinings = [
        [arc for arc, capacity in enumerate(graph.capacities) if capacity > widest]
        for widest in _thresholds(graph)
    ]
    joinings.append([arc for arc, wire in enumerate(graph.wires) if wire.kind != "network"])
    joinings.append([arc for arc, wire in enumerate(graph.wires) if SPINE not in wire[:2]])
    found = [graph.groups([*joining, *uncut]) for joining in joinings]
    return [groups for i, groups in enumerate(found) if len(groups) > 1 and groups not in found[:i]]


def _candidate_sides(
    graph: CapacityGraph, period: int, counts: Ints | None = None
) -> Iterator[Sequence[int]]:
    """Candidates for the sparsest cut, which is NP-hard. They include it on machines and grids.

    The graph and the traffic repeat every `period` ranks. Without `counts`, the traffic is even.
    """
    for groups in _partitions(graph):
        yield from (group for group in groups if group[0] < period)
    yield range(graph.ranks // 2)
    direct = [
        arc for arc, head in enumerate(graph.heads) if max(head, graph.tails[arc]) < graph.ranks
    ]
    if not direct:
        return
    if graph.ranks <= _MAX_RANKS_FOR_EVERY_CUT:
        side = _sparsest_side(graph, direct, counts)
        yield side
        yield [rank for rank in range(graph.ranks) if rank not in side]
        return
    lengths = hop_lengths(graph)
    path = _longest_shortest_path(graph, lengths)
    for arc in path[:: len(path) // _MAX_LINKS_TO_CUT + 1]:
        yield _nearer(graph, lengths, graph.tails[arc], graph.heads[arc])


def _longest_shortest_path(graph: Arcs, lengths: Sequence[int]) -> list[int]:
    """The direct links that end a shortest path from rank 0 to a rank farthest from it."""
    hops = {rank: distance for distance, rank, _ in arrivals(graph, lengths, [0])}
    rank = next(reversed(hops))
    path: list[int] = []
    while back := [
        a for a in graph.turned.leaving[rank] if hops.get(graph.tails[a]) == hops[rank] - 1
    ]:
        path.append(back[0])
        rank = graph.tails[back[0]]
    return path


def _sparsest_side(graph: Arcs, arcs: Sequence[int], counts: Ints | None) -> list[int]:
    """The set of ranks into which `arcs` have minimum capacity for each chunk that must enter."""
    inside = np.arange(1, (1 << graph.ranks) - 1)[:, None] >> np.arange(graph.ranks) & 1
    table, widest = np.zeros((graph.ranks, graph.ranks), np.int64), max(graph.capacities)
    for arc in arcs:
        table[graph.tails[arc], graph.heads[arc]] = (graph.capacities[arc] << 40) // widest
    entering = ((1 - inside) @ table * inside).sum(axis=1)
    if counts is None:
        sizes = inside.sum(axis=1)
        best = np.argmin(entering // (sizes * (graph.ranks - sizes)))
    else:
        best = np.argmax(((1 - inside) @ counts * inside).sum(axis=1) / np.maximum(entering, 1))
    return [int(rank) for rank in np.flatnonzero(inside[best])]


def _nearer(graph: Arcs, lengths: Sequence[int], one: int, other: int) -> list[int]:
    """The ranks that `one` reaches before `other` does."""
    first: dict[int, int] = {}
    for _, rank, bits in arrivals(graph, lengths, [one, other]):
        first.setdefault(rank, bits)
    return sorted(rank for rank, bits in first.items() if bits == 1 << one)
