"""NCCL's tuning model: a latency and a bandwidth for each algorithm and protocol.

Times are in microseconds, and bandwidths in GB/s.
"""

from typing import NamedTuple

from msl.nccl.graphs import PLAIN_TREE, NcclGraph, floor_log2, no_worse
from msl.nccl.machine import Machine
from msl.nccl.settings import ALGORITHMS, PROTOCOL_ORDER, Settings

MODELLED = "allreduce", "reduce_scatter", "allgather", "broadcast", "reduce"

# Latencies by algorithm, then in PROTOCOL_ORDER: of a call, and of a hop on each kind of link.
_BASE = {"Tree": (6.8, 14.0, 0.0), "Ring": (6.6, 14.0, 8.4)}
_NVLINK = {"Tree": (0.6, 1.25, 28.0), "Ring": (0.6, 1.9, 3.4)}
_PCI = {"Tree": (1.0, 1.9, 28.0), "Ring": (1.0, 2.5, 5.7)}
_PCI_ON_POWER = _PCI | {"Tree": (1.0, 1.9, 5.7)}
_NETWORK = {"Tree": (5.0, 8.5, 28.0), "Ring": (2.7, 4.0, 14.0)}

# Caps on bandwidth, by generation (Volta, Ampere, Hopper), then for one, two or more nodes.
_LL_CAP = (39.0, 39.0, 20.4), (87.7, 22.5, 19.0), (87.7, 22.5, 19.0)
_RING_LL128_CAP = (20.0, 20.0, 20.0), (20.0, 20.0, 20.0), (36.7, 36.7, 36.7)
_TREE_LL128_CAP = (20.0, 20.0, 20.0), (20.0, 20.0, 20.0), (36.7, 36.7, 29.0)
_TREE_CAP = (26.5, 18.5, 10.0), (24.0, 23.6, 17.8), (38.7, 41.4, 36.0)

_TREE_TENTHS = {
    "LL": (10, 10, 10, 10, 9, 8, 7, 7, 7, 7, 6, 5, 4, 4, 5, 6, 7, 8, 9),
    "LL128": (10, 10, 10, 10, 10, 9, 8, 8, 8, 7, 6, 6, 6, 6, 6, 6, 8, 9, 9, 9, 9),
    "Simple": (9, 9, 9, 9, 9, 9, 9, 8, 7, 6, 6, 5, 5, 5, 5, 6, 7, 8, 7, 7, 8, 9, 9),
}
"""The tenths of its bandwidth that a tree reaches at 64 bytes, 128 and so on; beyond, all ten."""


class Candidate(NamedTuple):
    """An algorithm and a protocol that NCCL may choose, with the constants of its time.

    From `plateau_bytes` up, the latency is `plateau_latency`.
    """

    algorithm: str
    protocol: str
    latency: float
    bandwidth: float
    plateau_bytes: int
    plateau_latency: float

    def time_us(self, size: int) -> float:
        bandwidth = self.bandwidth
        if self.algorithm == "Tree":
            tenths, index = _TREE_TENTHS[self.protocol], floor_log2(size // 64)
            bandwidth *= tenths[index] / 10 if index < len(tenths) else 1
        latency = self.plateau_latency if size >= self.plateau_bytes else self.latency
        return latency + size / (1000 * bandwidth)


def candidates(
    machine: Machine, settings: Settings, collective: str, channels: int
) -> list[Candidate]:
    """What NCCL may choose from, on two ranks or more; the earliest wins a tie."""
    enabled = [
        (algorithm, protocol)
        for algorithm in ALGORITHMS
        if algorithm == "Ring" or collective == "allreduce"
        if settings.algorithms is None or algorithm in settings.algorithms
        for protocol in PROTOCOL_ORDER
        if protocol_is_enabled(machine, settings, collective, algorithm, protocol)
    ]
    found = []
    for algorithm, protocol in enabled or [("Ring", protocol) for protocol in PROTOCOL_ORDER]:
        latency = plateau_latency = _latency(
            machine, collective, algorithm, PROTOCOL_ORDER.index(protocol)
        )
        if (collective, algorithm, protocol) == ("allreduce", "Ring", "Simple"):
            plateau_latency *= _plateau_factor(machine)
        bandwidth = _bandwidth(machine, collective, algorithm, protocol)
        plateau = 64 * channels * machine.ranks
        found.append(Candidate(algorithm, protocol, latency, bandwidth, plateau, plateau_latency))
    return found


def protocol_is_enabled(
    machine: Machine, settings: Settings, collective: str, algorithm: str, protocol: str
) -> bool:
    """Whether NCCL may use `protocol`. Unless NCCL_PROTO is set, LL128 needs suitable hardware."""
    if settings.protocols is not None:
        return protocol in settings.protocols
    if protocol != "LL128":
        return True
    graph, is_hopper = _graph(machine, algorithm), machine.cc == 90
    is_pair = (collective, algorithm, machine.ranks) == ("allreduce", "Ring", 2)
    return (
        machine.cc in (70, 80, 90)
        and no_worse(graph.typeintra, "NVB")
        and no_worse(graph.typeinter, "PXN" if is_hopper else "PXB")
        and not (is_hopper and is_pair and machine.cuda == "11.8")
    )


def _plateau_factor(machine: Machine) -> float:
    """The factor by which the latency of a large Simple ring allreduce rises across nodes."""
    if machine.nodes == 1:
        return 1
    return 1.9 if machine.cc < 80 else 1.4


def _graph(machine: Machine, algorithm: str) -> NcclGraph:
    return machine.ring_graph if algorithm == "Ring" else machine.tree_graph


def _steps(collective: str, ranks: int) -> int:
    if collective in ("broadcast", "reduce"):
        return ranks
    return (ranks - 1) * (2 if collective == "allreduce" else 1)


def _bandwidth(machine: Machine, collective: str, algorithm: str, protocol: str) -> float:
    graph, nodes, channels = _graph(machine, algorithm), machine.nodes, machine.search_channels
    generation = 2 if machine.cc >= 90 else 1 if machine.cc >= 80 else 0
    spread = min(nodes, 3) - 1
    # Across nodes, NCCL picks the row of LL's cap by the maker of the CPU instead.
    cpu_row = 1 if machine.cpu == "amd" else 0
    ll_cap = _LL_CAP[generation if nodes == 1 else cpu_row][spread]
    bus = channels * (graph.speedintra if nodes <= 2 else graph.speedinter)
    if algorithm == "Ring":
        if protocol == "LL":
            bus = min(ll_cap, bus / (4 if nodes > 1 or collective.endswith("reduce") else 3))
        elif protocol == "LL128":
            share = 0.7 if machine.ranks < 2 * nodes else 0.92
            bus = min(bus * share, channels * _RING_LL128_CAP[generation][spread])
        return bus * machine.ranks / _steps(collective, machine.ranks)
    bus = min(0.92 * bus, channels * _TREE_CAP[generation][spread])
    if protocol == "LL":
        bus = min(bus / 3.8, ll_cap)
    elif protocol == "LL128":
        share = 7 / 9 if nodes == 1 else 120 / 128
        bus = min(bus * share, channels * _TREE_LL128_CAP[generation][spread])
    return bus * (0.85 if graph.pattern == PLAIN_TREE else 1) / 2


def _latency(machine: Machine, collective: str, algorithm: str, protocol: int) -> float:
    graph, ranks, nodes = _graph(machine, algorithm), machine.ranks, machine.nodes
    is_simple = PROTOCOL_ORDER[protocol] == "Simple"
    base = _BASE[algorithm][protocol]
    pci = _PCI_ON_POWER if machine.cpu == "power" else _PCI
    inside = _NVLINK if graph.typeintra == "NVL" else pci
    intra = inside[algorithm][protocol]
    inter = _NETWORK[algorithm][protocol] + graph.latencyinter * (2 if is_simple else 1)
    if algorithm == "Tree":
        return base + 2 * ((ranks // nodes - 1) * intra + floor_log2(nodes) * inter)
    if collective in ("broadcast", "reduce"):
        slowest = _NETWORK if nodes > 1 else inside
        if graph.samechannels:
            return base + slowest["Ring"][protocol]
        return base + ranks * slowest["Tree" if is_simple else "Ring"][protocol]
    crossings = 0
    if nodes > 1:
        crossings = 2 * nodes if collective == "allreduce" else nodes - 1
        intra = max(intra, (2 if machine.cpu == "amd" else 1) * (3 if is_simple else 1))
    return base + (_steps(collective, ranks) - crossings) * intra + crossings * inter
