"""The graphs that NCCL's search would plausibly find on a machine, from the machine's description.

Like NCCL, it tries a ladder of speeds for a channel, and keeps the one that carries most in all.
Its rings are of msl's choosing, so NCCL's own may pass the GPUs in another order.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

from msl.diagnostics import MslError
from msl.nccl.graphs import (
    DEFAULT_CC,
    PATH_TYPES,
    RING,
    NcclGraph,
    NodeGraphs,
    Nodes,
    Ordering,
    equal_nodes,
    usual_tree,
)
from msl.topology import Device, Topology, disjoint_rings
from msl.topology.machine import MachineSpec
from msl.topology.physical import MachineTopology
from msl.topology.topology import Wire, wiring_of

_MAX_CHANNELS = 16
_SPEEDS: dict[tuple[bool, bool], tuple[float, ...]] = {
    (False, False): (40, 30, 20, 18, 15, 12, 10, 9, 7, 6, 5, 4, 3),
    (False, True): (48, 30, 28, 24, 20, 18, 15, 12, 10, 9, 7, 6, 5, 4, 3, 2.4, 1.2, 0.24, 0.12),
    (True, False): (60, 40, 30, 24, 20, 15, 12, 6, 3),
    (True, True): (48, 45, 42, 40, 30, 24, 20, 17.5, 15, 12, 6, 3, 2.4, 1.2, 0.24, 0.12),
}
"""GB/s for a channel, by whether the GPUs are H100s or later and whether there is a network."""
_FALLBACK_SPEED = 0.1
_PCIE_SHARE = 0.75
_SPEED_BETWEEN_CPUS = 10.0
_LATEST_CC = 90
"""NCCL 2.19.3 knows nothing later than the H100, so later GPUs are treated as H100s."""
_CC_BY_MULTIPROCESSORS = {80: 70, 108: 80, **dict.fromkeys((114, 132, 148, 152), _LATEST_CC)}
_AMD_COMPUTE_UNITS = 104, 110, 120, 228, 304
_SEARCHED_FIELDS = (
    *("name", "gpus", "nodes", "multiprocessors", "fabric", "switch_links", "links"),
    *("link_bandwidth", "pcie_bandwidth", "pcie_switches", "numa", "nics", "nic_bandwidth"),
    "architecture",
)
"""The fields that the search depends on, and under which its result is cached."""

_Load = Counter[Wire]
"""The number of channels on each wire."""


class SearchResult(NamedTuple):
    """What the search found for a machine: the fields of the same names of a Machine."""

    node_ranks: Nodes
    cc: int
    cpu: str
    graphs: NodeGraphs
    source: str


def search_graphs(topology: Topology) -> SearchResult | None:
    """The result for a machine of NVIDIA GPUs with a ring through them all; otherwise None."""
    if not isinstance(topology, MachineTopology):
        return None
    return _searched(tuple(getattr(topology.machine, name) for name in _SEARCHED_FIELDS))


@lru_cache(maxsize=256)
def _searched(values: tuple[Any, ...]) -> SearchResult | None:
    hardware = MachineSpec(**dict(zip(_SEARCHED_FIELDS, values, strict=True)))
    if _is_amd(hardware) or hardware.fabric not in ("nvlink", None):
        return None
    sample = MachineTopology(hardware._replace(nodes=min(2, hardware.nodes)))
    try:
        rings = _through_each_nic(sample.machine) or disjoint_rings(sample, _MAX_CHANNELS)
    except MslError:
        return None
    cc = _compute_capability(hardware)
    cpu = "amd" if cc == 80 and hardware.fabric else "intel"  # as in the DGX of each generation
    graphs = _Search(sample, cc).graphs(rings)
    source = f"the description of {hardware.name}, with rings of msl's choosing"
    if cc >= 90:
        source += " and NVLS off"
    return SearchResult(equal_nodes(hardware.nodes, hardware.gpus), cc, cpu, graphs, source)


def _through_each_nic(hardware: MachineSpec) -> list[list[int]]:
    """Rings through two nodes, where a switch lets them pass the GPUs in any order."""
    gpus = hardware.gpus
    if hardware.nodes == 1 or hardware.links or not all(hardware.switch_links or [0]):
        return []
    firsts = [nic.gpus[0] for nic in hardware.nics if nic.gpus][:_MAX_CHANNELS]
    return [
        [node + (first + i) % gpus for node in (0, gpus) for i in range(gpus)] for first in firsts
    ]


def _is_amd(hardware: MachineSpec) -> bool:
    if hardware.architecture:
        return hardware.architecture.startswith("gfx")
    return hardware.fabric is None and hardware.multiprocessors in _AMD_COMPUTE_UNITS


def _compute_capability(hardware: MachineSpec) -> int:
    """That of the architecture, or else what the multiprocessors or the PCIe and NVLinks imply."""
    if stated := re.match(r"sm_(\d+)", hardware.architecture or ""):
        return min(int(stated[1]), _LATEST_CC)
    if hardware.multiprocessors in _CC_BY_MULTIPROCESSORS:
        return _CC_BY_MULTIPROCESSORS[hardware.multiprocessors]
    direct = sum(width for *pair, width in hardware.links if 0 in pair)
    links = max((direct, *hardware.switch_links))
    pcie = hardware.pcie_bandwidth or 32
    if links > 12 or (links < 12 and pcie > 32):
        return 90
    return 70 if links <= 6 and (pcie <= 16 or links == 6) else DEFAULT_CC


class _Search:
    """A search for channels on one node, or on two that stand for any number."""

    def __init__(self, sample: MachineTopology, cc: int) -> None:
        self.hardware = sample.machine
        self.path = wiring_of(sample).path
        self.cc = cc
        self.is_networked = self.hardware.nodes > 1
        self.speeds = _SPEEDS[cc >= 90, self.is_networked]

    def graphs(self, rings: Sequence[list[int]]) -> NodeGraphs:
        gpus = self.hardware.gpus
        loads = {self._first_node(ring): self._load([*ring, ring[0]]) for ring in rings}
        fitted = [(speed, self._fit_channels(loads, speed)) for speed in self.speeds]
        # A slower speed is worth trying only while it is about half of the fastest that fits.
        fastest = next((speed for speed, orderings in fitted if orderings), 0)
        worthwhile = [each for each in fitted if each[0] > 0.49 * fastest]
        speed, orderings = max(worthwhile, key=lambda each: round(each[0] * len(each[1]), 6))
        if not orderings:
            speed, orderings = _FALLBACK_SPEED, list(loads)[:1]
        is_enough = self.cc > 80 and speed < 50 and len(orderings) > 4
        if speed >= 25 and not is_enough and 2 * len(orderings) <= _MAX_CHANNELS:
            speed, orderings = speed / 2, orderings * 2  # one threadblock cannot go that fast
        hops = [self.path(*hop) for ring in rings for hop in pairwise([*ring, ring[0]]) if gpus > 1]
        inside = max(map(_path_type, hops), key=PATH_TYPES.index, default="LOC")
        is_alike = int(len(set(orderings)) == 1)
        ring = NcclGraph(
            RING, speed, speed, 0, inside, self._nic_type(), is_alike, tuple(orderings)
        )
        tree = ring._replace(pattern=usual_tree(gpus), speedintra=self._tree_speed(ring))
        return NodeGraphs(ring, tree)

    def _first_node(self, ring: list[int]) -> Ordering:
        return tuple(rank for rank in ring if rank < self.hardware.gpus)

    def _load(self, ranks: Iterable[int]) -> _Load:
        hops = (hop for hop in pairwise(ranks) if hop[0] != hop[1])
        return Counter(wire for hop in hops for wire in self.path(*hop))

    def _fit_channels(self, loads: Mapping[Ordering, _Load], speed: float) -> list[Ordering]:
        """Gives the rings a channel each in turn, while their wires have room."""
        used: _Load = Counter()
        channels: list[Ordering] = []
        open_rings = list(loads)
        while open_rings and len(channels) < _MAX_CHANNELS:
            ring = open_rings.pop(0)
            if self._has_room(more := used + loads[ring], speed):
                used = more
                channels.append(ring)
                open_rings.append(ring)
        return channels

    def _has_room(self, load: _Load, speed: float) -> bool:
        return all(
            times * speed <= self._usable_bandwidth(wire) + 1e-6 for wire, times in load.items()
        )

    def _usable_bandwidth(self, wire: Wire) -> float:
        """The GB/s that NCCL counts on, which is less than the vendor's value."""
        if wire.kind == "nvlink":
            is_hopper = self.cc >= 90 and wire.bandwidth <= 25 * wire.width
            return wire.bandwidth * (20.6 / 25 if is_hopper else 0.8)
        if _cpus([wire]) == 2:
            return min(_SPEED_BETWEEN_CPUS, wire.bandwidth * _PCIE_SHARE)
        pcie = self.hardware.pcie_bandwidth
        touches_gpu = isinstance(wire.tail, int) or isinstance(wire.head, int)
        if pcie and (wire.kind == "pcie" or touches_gpu):
            return min(wire.bandwidth, pcie * _PCIE_SHARE)
        return wire.bandwidth

    def _tree_speed(self, ring: NcclGraph) -> float:
        """Across nodes, a tree's chains may run up to twice as fast as its network hops."""
        chains: _Load = Counter()
        for ordering in ring.orderings:
            chains += self._load(ordering)
        faster = (s for s in self.speeds if ring.speedinter < s <= 2 * ring.speedinter)
        fitting = (speed for speed in faster if self.is_networked and self._has_room(chains, speed))
        return max(fitting, default=ring.speedintra)

    def _nic_type(self) -> str:
        """A NIC is taken to share a PCIe switch with its GPUs if it serves no more than two."""
        if not self.is_networked:
            return "PIX"
        return "PXB" if all(len(nic.gpus) <= 2 for nic in self.hardware.nics) else "PHB"


def _cpus(path: Sequence[Wire]) -> int:
    """The number of CPUs that a route passes."""
    ends = {end for wire in path for end in (wire.tail, wire.head)}
    return sum(isinstance(end, Device) and end.kind == "cpu" for end in ends)


def _path_type(path: Sequence[Wire]) -> str:
    kinds = {"network": "LOC", "nvlink": "NVL"}
    return kinds.get(path[0].kind) or ("PIX", "PHB", "SYS")[_cpus(path)]
