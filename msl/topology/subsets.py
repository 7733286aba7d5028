"""Finds the part of a topology that a group of ranks gets while other groups use it too."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby, permutations
from typing import NamedTuple

from msl.topology.machine import MachineSpec, Nic
from msl.topology.physical import MachineTopology
from msl.topology.topology import (
    Device,
    Taper,
    Topology,
    Vertex,
    Wire,
    Wiring,
    route_wires,
    share_hardware,
    tapered_network,
    wiring_of,
)

Group = Sequence[int]
Edge = tuple[Vertex, Vertex]

_MAX_RANKS_PAIRED = 32
"""A larger group is taken to use the routes between neighbours only."""


class Part(NamedTuple):
    """The topology that each of `groups` runs on. Its rank `i` is the `i`th member of a group."""

    topology: Topology
    groups: tuple[Group, ...]
    sharers: int
    """The maximum number of groups on one of its wires. They share its bandwidth equally."""


class _Tenant(NamedTuple):
    """One group's GPUs in a node."""

    gpus: tuple[int, ...]
    leaves_node: bool


class _NodePart(NamedTuple):
    """One tenant's share of a node, as a machine. `key` is equal for equal machines."""

    machine: MachineSpec
    key: str
    sharers: int


class _LeafPart(NamedTuple):
    """One group's share of a tapered network.

    It has `nodes` under each of its leaves, and `sharers` groups divide the busiest one's uplink.
    If it is not `is_even`, `nodes` is the minimum.
    """

    nodes: int
    sharers: int
    is_even: bool


class Parts:
    """A splitter of one topology into the Parts that groups of ranks run on.

    Equal parts of a machine are the same object, so that results for them can be cached. With
    `evened`, a group that is spread unevenly over the nodes gets an approximation of about its
    size, in which every node is like its smallest one. That is much quicker to simulate.
    """

    def __init__(self, whole: Topology, evened: bool = False) -> None:
        self.whole = whole
        self._evened = evened
        self._machines: dict[tuple[str, int, Taper | None], Topology] = {}

    def of(self, groups: Sequence[Group]) -> list[Part]:
        """The distinct parts of disjoint groups that run at once. Each group must be sorted."""
        # On a routed machine, a group's routes pass GPUs that a machine of its own would lack.
        if isinstance(self.whole, MachineTopology) and not self.whole.machine.routed:
            return self._of_machine(self.whole.machine, groups)
        users = _users(self.whole, groups)
        alike: dict[object, list[Group]] = {}
        for group in groups:
            shape = self._shape(group, users) if len(groups) > 1 else None
            alike.setdefault(shape, []).append(group)
        return [_subset(self.whole, same, users) for same in alike.values()]

    def _shape(self, group: Group, users: Mapping[Edge, int]) -> object:
        """A key that is equal for groups whose routes differ only in the names of vertices."""
        numbers: dict[Vertex, int] = {}
        return tuple(
            tuple(
                (numbers.setdefault(wire.head, len(numbers)), *wire[2:], users.get(wire[:2], 1))
                for wire in route_wires(self.whole, *pair)
            )
            for pair in _pairs(group)
        )

    def _of_machine(self, machine: MachineSpec, groups: Sequence[Group]) -> list[Part]:
        shares = [_node_shares(group, machine.gpus) for group in groups]
        tenants: dict[int, list[_Tenant]] = {}
        for share in shares:
            for node, gpus in share:
                tenants.setdefault(node, []).append(_Tenant(gpus, len(share) > 1))
        cuts: dict[tuple[_Tenant, ...], dict[tuple[int, ...], _NodePart]] = {}
        cuts_of = {}
        for node, present in tenants.items():
            if tuple(present) not in cuts:
                cuts[tuple(present)] = _split_node(self.whole, machine, present)
            cuts_of[node] = cuts[tuple(present)]
        leaf_parts = _split_leaves(machine, [[node for node, _ in share] for share in shares])
        alike: dict[tuple[tuple[str, ...], _LeafPart | None], list[int]] = {}
        for number, (share, leaves) in enumerate(zip(shares, leaf_parts, strict=True)):
            keys = tuple(cuts_of[node][gpus].key for node, gpus in share)
            alike.setdefault((keys, leaves), []).append(number)
        parts = []
        users = None
        for (keys, leaves), numbers in alike.items():
            same = tuple(groups[number] for number in numbers)
            is_even = len(set(keys)) == 1 and (leaves is None or leaves.is_even)
            if not is_even and not self._evened:  # a MachineSpec's nodes and leaves are all equal
                users = _users(self.whole, groups) if users is None else users
                parts.append(_subset(self.whole, same, users))
                continue
            node, gpus = min(shares[numbers[0]], key=lambda share: len(share[1]))
            cut, nodes = cuts_of[node][gpus], len(same[0]) // len(gpus)
            taper = _taper_of_part(self.whole, cut.machine, leaves) if leaves else None
            key = cut.key, nodes, taper
            if key not in self._machines:
                part = cut.machine._replace(nodes=nodes).with_taper(taper)
                self._machines[key] = MachineTopology(part)
            sharers = max(cut.sharers, leaves.sharers if leaves else 1)
            parts.append(Part(self._machines[key], same, sharers))
        return parts


def _split_leaves(machine: MachineSpec, nodes_of: Sequence[list[int]]) -> list[_LeafPart | None]:
    """The share of each group, given by its nodes; None for one that stays under a single leaf."""
    per_leaf = machine.nodes_per_leaf or machine.nodes
    spreads = [Counter(node // per_leaf for node in nodes) for nodes in nodes_of]
    leaving = Counter(leaf for spread in spreads if len(spread) > 1 for leaf in spread)

    def share(spread: Counter[int]) -> _LeafPart:
        *full, last = spread.values()  # as in any machine, the last leaf may have fewer nodes
        is_even = len(set(full)) == 1 and last <= full[0]
        return _LeafPart(min(full), max(leaving[leaf] for leaf in spread), is_even)

    return [share(spread) if len(spread) > 1 else None for spread in spreads]


def _taper_of_part(whole: Topology, node: MachineSpec, leaves: _LeafPart) -> Taper:
    """The taper that gives a group, whose share of a node is `node`, its share of each uplink."""
    network = tapered_network(whole)
    assert network
    nics = leaves.nodes * sum(nic.bandwidth or 0 for nic in node.nics)
    return Taper(leaves.nodes, max(1.0, nics * leaves.sharers / network.leaf_bandwidth))


def _node_shares(group: Group, size: int) -> list[tuple[int, tuple[int, ...]]]:
    """Each node that `group` touches, with the numbers of the group's GPUs within that node."""
    by_node = groupby(group, lambda rank: rank // size)
    return [(node, tuple(rank % size for rank in ranks)) for node, ranks in by_node]


def _split_node(
    whole: Topology, machine: MachineSpec, tenants: Sequence[_Tenant]
) -> dict[tuple[int, ...], _NodePart]:
    """Each tenant's share of a node, by its GPUs. Disjoint groups share only NICs and PCIe."""
    on_pcie = [
        {
            wire[:2]
            for pair in permutations(gpus, 2)
            for wire in route_wires(whole, *pair)
            if wire.kind == "pcie"
        }
        for gpus, _ in tenants
    ]
    pcie_users = Counter(edge for edges in on_pcie for edge in edges)
    nic_users = [
        sum(leaves and not set(gpus).isdisjoint(nic.gpus) for gpus, leaves in tenants)
        for nic in machine.nics
    ]
    cuts = {}
    for (gpus, leaves_node), edges in zip(tenants, on_pcie, strict=True):
        part = _with_gpus(machine, gpus)
        sharers = max((pcie_users[edge] for edge in edges), default=1)
        if part.pcie_bandwidth:
            part = part._replace(pcie_bandwidth=part.pcie_bandwidth / sharers)
        nics: list[Nic] = []
        for nic, users in zip(machine.nics, nic_users, strict=True):
            if leaves_node and (served := _renumbered(nic.gpus, gpus)):
                speed = (nic.bandwidth or machine.nic_bandwidth or 0) / users
                numa = nic.numa if nic.numa is None else _numa_numbers(machine, gpus).get(nic.numa)
                nics.append(Nic(f"NIC {len(nics)}", served, speed, numa, nic.pcie_bandwidth))
                sharers = max(sharers, users)
        part = part._replace(nics=tuple(nics))
        cuts[gpus] = _NodePart(part, repr(part), sharers)
    return cuts


def _with_gpus(machine: MachineSpec, gpus: tuple[int, ...]) -> MachineSpec:
    """One node of `machine` with only `gpus`, which are renumbered from 0."""
    place, numa = {gpu: at for at, gpu in enumerate(gpus)}, _numa_numbers(machine, gpus)
    return machine._replace(
        gpus=len(gpus),
        nodes=1,
        switch_links=tuple(machine.switch_links[gpu] for gpu in gpus)
        if machine.switch_links
        else (),
        links=tuple(
            (place[a], place[b], width) for a, b, width in machine.links if {a, b} <= place.keys()
        ),
        pcie_switches=tuple(filter(None, (_renumbered(s, gpus) for s in machine.pcie_switches))),
        numa=tuple(numa[machine.numa[gpu]] for gpu in gpus) if machine.numa else (),
    )


def _renumbered(some: Iterable[int], gpus: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(gpus.index(gpu) for gpu in some if gpu in gpus)


def _numa_numbers(machine: MachineSpec, gpus: tuple[int, ...]) -> dict[int, int]:
    used = dict.fromkeys(machine.numa[gpu] for gpu in gpus if machine.numa)
    return {numa: number for number, numa in enumerate(used)}


def _pairs(group: Group) -> Iterable[tuple[int, int]]:
    """The pairs of ranks whose routes a group is taken to use."""
    if len(group) <= _MAX_RANKS_PAIRED:
        return permutations(group, 2)
    onward = list(zip(group, [*group[1:], group[0]], strict=True))
    return [*onward, *((dst, src) for src, dst in onward)]


def _edges(whole: Topology, group: Group) -> set[Edge]:
    return {wire[:2] for pair in _pairs(group) for wire in route_wires(whole, *pair)}


def _users(whole: Topology, groups: Sequence[Group]) -> Counter[Edge]:
    """The number of groups that use each wire."""
    return Counter(edge for group in groups for edge in _edges(whole, group))


def _subset(whole: Topology, groups: Sequence[Group], users: Mapping[Edge, int]) -> Part:
    """The part for groups on any topology, which keeps the routes that the first has there."""
    group = groups[0]
    nodes = None
    if whole.node_ranks:
        sizes = [len(gpus) for _, gpus in _node_shares(group, len(whole.node_ranks[0]))]
        nodes = len(sizes) if len(set(sizes)) == 1 else None
    links = [[whole.link(src, dst) for src in group] for dst in group]
    part = Topology(f"{len(group)} ranks of {whole.name}", links, node_count=nodes)
    share_hardware(part, whole, _SubsetWiring(whole, group, users))
    sharers = max((users[edge] for edge in _edges(whole, group)), default=1)
    return Part(part, tuple(groups), sharers)


class _SubsetWiring(Wiring):
    """The wiring of one group, with each wire's bandwidth divided among the groups on it."""

    def __init__(self, whole: Topology, group: Group, users: Mapping[Edge, int]) -> None:
        self.whole = whole
        self.group = group
        self.users = users
        self.ranks = len(group)
        self.is_routed = wiring_of(whole).is_routed
        self._place = {rank: at for at, rank in enumerate(group)}

    def _renamed(self, vertex: Vertex) -> Vertex:
        """A GPU outside the group only forwards the group's data, as a switch does."""
        if not isinstance(vertex, int):
            return vertex
        return self._place.get(vertex, Device("switch", f"GPU {vertex} of another group"))

    def relays(self, src: int, dst: int) -> bool:
        return self.is_routed and any(isinstance(w.tail, int) for w in self.path(src, dst)[1:])

    def path(self, src: int, dst: int) -> list[Wire]:
        return [
            wire._replace(
                tail=self._renamed(wire.tail),
                head=self._renamed(wire.head),
                bandwidth=wire.bandwidth / self.users.get(wire[:2], 1),
            )
            for wire in route_wires(self.whole, self.group[src], self.group[dst])
        ]
