"""Lower bounds on the time of a collective, each with the cut that proves it."""

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from msl.bounds.certificates import (
    Certificate,
    allreduce_bounds,
    alltoall_bounds,
    broadcast_bound,
    exchange_bounds,
    gather_bound,
    name_ranks,
)
from msl.bounds.graph import (
    Arcs,
    CapacityGraph,
    capacity_graph,
    farthest,
    hop_lengths,
    integer_multiples,
    pair_distances,
)
from msl.diagnostics import bad_call, plural
from msl.ir.alltoallv import AllToAllV, Exchange
from msl.ir.collectives import COLLECTIVES, Rooted, collective_called
from msl.support.arguments import Size, as_size, public_call
from msl.support.units import checked_integer
from msl.topology.load import MachineLike, as_topology
from msl.topology.topology import Topology, cached, wiring_of

_RUN_BACKWARDS = "reduce_scatter", "reduce", "gather"
"""Each of these is another collective on the reversed graph."""


class Bound(NamedTuple):
    """A lower bound on the time of any algorithm.

    `algbw` is in GB/s of the size that nccl-tests prints, and `certificate` proves it. Some data
    must travel for `latency_us`, and some must make `hops` trips from GPU to GPU.
    """

    collective: str
    algbw: Fraction
    latency_us: float
    hops: int
    certificate: Certificate

    def time_us(self, size: Size) -> float:
        """The minimum time for `size` bytes. Pipelining overlaps the bounds, so they do not add."""
        moved = size if isinstance(size, int | float) else as_size(size, minimum=0)
        return max(self.latency_us, moved / (float(self.algbw) * 1e3))

    def __str__(self) -> str:
        return (
            f"{self.collective}: at most {float(self.algbw):.5g} GB/s, "
            f"at least {self.latency_us:g} us and {plural(self.hops, 'hop')}\n{self.certificate}"
        )


@public_call
def lower_bound(
    collective: str | AllToAllV,
    topology: MachineLike,
    *,
    nodes: int | None = None,
    root: int = 0,
    pcie: bool = False,
    multicast: bool | None = None,
) -> Bound:
    """The bound for `collective`; only broadcast, reduce, gather and scatter have a `root`.

    The PCIe paths of a node that NVLink or xGMI connects count only with `pcie`. `multicast`
    says whether an algorithm may copy and add in the switch of a node; by default it may if the
    machine is known to have such a switch. An uneven all-to-all is given as an AllToAllV.
    """
    topology = as_topology(topology, nodes)
    if isinstance(collective, AllToAllV):
        exchange = Exchange(collective.counts, collective.chunks_per_loop)
        return exchange_bound(exchange, topology, pcie=pcie)
    kind = collective_called(collective) if isinstance(collective, str) else None
    if kind is None:
        problem = f"there is no bound for {collective!r}; use {', '.join(COLLECTIVES)}"
        raise bad_call("bad-argument", problem, "for an uneven all-to-all, give its AllToAllV")
    check_topology(topology)
    start = (
        kind(topology.ranks, root=checked_integer(root, "root")).root
        if issubclass(kind, Rooted)
        else None
    )
    in_switch = bool(topology.has_multicast if multicast is None else multicast)
    return cached(
        topology,
        ("bound", kind.name, start, bool(pcie), in_switch),
        lambda: _bound(kind.name, capacity_graph(topology, pcie=pcie, multicast=in_switch), start),
    )


def exchange_bound(exchange: Exchange, topology: Topology, *, pcie: bool = False) -> Bound:
    """The bound for an uneven all-to-all, in which multicast has nothing to copy."""
    check_topology(topology)
    if (ranks := len(exchange.counts)) != topology.ranks:
        problem = f"the counts are for {plural(ranks, 'rank')}, but {topology.name} has"
        raise bad_call("rank-mismatch", f"{problem} {topology.ranks:,}")
    if not (transfers := list(exchange.transfers())):
        raise bad_call("bad-argument", "every rank keeps all its data, so nothing crosses a link")
    graph = capacity_graph(topology, pcie=pcie)
    senders, receivers, _ = zip(*transfers, strict=True)
    hops = pair_distances(graph, hop_lengths(graph))[senders, receivers]
    if hops.min() < 0:
        src, dst, _ = transfers[hops.argmin()]
        problem = f"no links lead from rank {src} to rank {dst}"
        raise bad_call("no-link", f"this alltoallv is impossible on {topology.name}: {problem}")
    latencies, unit = integer_multiples([wire.latency for wire in graph.wires])
    latency = float(pair_distances(graph, latencies)[senders, receivers].max() * unit)
    certificate = min(exchange_bounds(graph, exchange), key=lambda each: each.algbw)
    max_hops = 1 if wiring_of(topology).is_routed else hops.max()
    return Bound("alltoallv", certificate.algbw, latency, max_hops, certificate)


def check_topology(topology: Topology) -> None:
    """Raises MslError unless `topology` has several ranks."""
    if topology.ranks == 1:
        raise bad_call("bad-argument", f"{topology.name} has one rank, so nothing crosses a link")


def _bound(name: str, graph: CapacityGraph, root: int | None) -> Bound:
    direction = graph.turned if name in _RUN_BACKWARDS else graph
    if root is None:
        _check_reach(name, graph, graph, 0)
        _check_reach(name, graph, graph.turned, 0)
    else:
        _check_reach(name, graph, direction, root)
    certificate = _certificate(name, graph, direction, root)
    starts: Sequence[int] = range(graph.block) if root is None else [root]
    latencies, unit = integer_multiples([wire.latency for wire in graph.wires])
    latency = float(farthest(direction, latencies, starts) * unit)
    is_routed = wiring_of(graph.topology).is_routed
    hops = 1 if is_routed else farthest(direction, hop_lengths(direction), starts)
    return Bound(name, certificate.algbw, latency, hops, certificate)


def _certificate(name: str, graph: CapacityGraph, direction: Arcs, root: int | None) -> Certificate:
    if name in ("allreduce", "alltoall"):
        search = allreduce_bounds if name == "allreduce" else alltoall_bounds
        return min(search(graph), key=lambda certificate: certificate.algbw)
    if root is None:
        return broadcast_bound(graph, direction, range(graph.ranks))
    if name in ("broadcast", "reduce"):
        return broadcast_bound(graph, direction, [root])
    return gather_bound(graph, graph if name == "gather" else graph.turned, root)


def _check_reach(name: str, graph: CapacityGraph, direction: Arcs, start: int) -> None:
    if missed := set(range(graph.ranks)) - direction.reached(start):
        ends = f"rank {start}", name_ranks(sorted(missed))
        source, destination = ends if direction is graph else ends[::-1]
        problem = f"no links lead from {source} to {destination}"
        raise bad_call("no-link", f"{name} is impossible on {graph.topology.name}: {problem}")
