"""Lower bounds on the time of a collective on a topology."""

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from msl.diagnostics import bad_call, plural, spans
from msl.ir.collectives import COLLECTIVES, Rooted, collective_called
from msl.simulator import bottlenecks
from msl.simulator.capacity import Arcs, CapacityGraph, capacity_graph, remembered, whole_multiples
from msl.simulator.certificate import Certificate
from msl.simulator.distances import farthest, hop_lengths
from msl.support.units import whole_number
from msl.topology.topology import Topology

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
        kind(topology.ranks, root=whole_number(root, "root")).root
        if issubclass(kind, Rooted)
        else None
    )
    return remembered(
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
        search = bottlenecks.allreduce if name == "allreduce" else bottlenecks.alltoall
        return min(search(graph), key=lambda certificate: certificate.algbw)
    if root is None:
        return bottlenecks.spreading(graph, way, range(graph.ranks))
    if name in ("broadcast", "reduce"):
        return bottlenecks.spreading(graph, way, [root])
    return bottlenecks.collecting(graph, graph if name == "gather" else graph.turned, root)


def _check_reach(name: str, graph: CapacityGraph, way: Arcs, start: int) -> None:
    if missed := set(range(graph.ranks)) - way.reached(start):
        ends = f"rank {start}", f"rank{'s' * (len(missed) > 1)} {spans(missed)}"
        source, destination = ends if way is graph else ends[::-1]
        problem = f"no links lead from {source} to {destination}"
        raise bad_call("no-link", f"{name} is impossible on {graph.topology.name}: {problem}")
