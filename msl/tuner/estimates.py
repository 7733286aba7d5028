"""The table of the library's algorithms for the tuner, and rough estimates of their times.

The estimates only decide which candidates are simulated, and in what order. A new library algorithm
is tuned once `families` lists it.
"""

from collections.abc import Iterator
from itertools import islice, product
from math import ceil, log2
from typing import Any, NamedTuple

from msl.ir.trace import PROTOCOLS
from msl.library.machines import machine_and_rings
from msl.simulator.costs import BYTES_PER_MICROSECOND, costs_of, leads_to_nic, prices_of
from msl.simulator.plan_constants import plan_costs_of
from msl.topology import Topology
from msl.topology.topology import (
    NETWORK_LATENCY,
    UNIT_BANDWIDTH,
    UNIT_LATENCY,
    route_wires,
    wiring_of,
)

_MESSAGES_IN_A_BLOCK = 32
"""Half of the steps that every runtime allows in a threadblock."""
_MIN_GROUPED_NODES, _MAX_GROUP_NODES = 8, 4
"""Larger groups of nodes send little less, and make a plan longer."""


class Stage(NamedTuple):
    """A part of an algorithm, as its busiest rank sees it."""

    hops: int
    sent: float
    """The bytes sent, as a share of the call's size."""
    peers: int
    """The number of ranks that it sends to at once."""
    messages: int
    remote: bool
    """Whether it crosses the network."""
    partners: int = 1
    """The number of ranks that it talks to in all. Each takes a threadblock."""
    nics: int = 1
    """The number of NICs that share what one rank sends, as when several rings leave a node."""

    @property
    def is_fan_out(self) -> bool:
        return self.hops == 1 and self.peers > 1 and self.nics == 1 and self.partners == self.peers

    def times(self, sent: float = 1, messages: int = 1) -> "Stage":
        return self._replace(sent=self.sent * sent, messages=self.messages * messages)


class Family(NamedTuple):
    """An algorithm with all but its protocol, instances and placement settled."""

    name: str
    options: dict[str, Any]
    chunks: int
    stages: list[Stage]
    channels: int = 1
    summed: float = 0
    """What one threadblock reads for local sums, as a share of the call's size."""

    def __str__(self) -> str:
        return " ".join([self.name, *(f"{key}={value}" for key, value in self.options.items())])

    def transfers(self, ranks: int) -> int:
        """How often a chunk goes from one rank to another. A plan's cost to try grows with it."""
        return round(ranks * self.chunks * sum(stage.sent for stage in self.stages))


def families(collective: str, topology: Topology) -> list[Family]:
    """Every variant of the library's algorithms that may suit the collective and the machine."""
    if collective in ("allreduce", "allgather", "reduce_scatter"):
        found = [*_phased(collective, topology), *_hierarchical(collective, topology)]
        if collective == "allreduce":
            found += _unsplit_allreduces(topology)
        return found
    if collective == "alltoall":
        return list(_alltoalls(topology))
    return list(_rooted(collective, topology))


def plan_families(collective: str, topology: Topology) -> list[Family]:
    """As `families`, for plans: their compiler places the threadblocks, and sums many sources."""
    found = [each for each in families(collective, topology) if "shards" not in each.options]
    _, nodes, gpus = _shape(topology)
    if collective == "allreduce" and 1 not in (nodes, gpus):
        found.append(_one_shot_across(nodes, gpus, 1))
        if nodes >= _MIN_GROUPED_NODES:
            sizes = (size for size in range(_MAX_GROUP_NODES, 1, -1) if nodes % size == 0)
            found += (_one_shot_across(nodes, gpus, size) for size in islice(sizes, 1))
    # Each operation's sum is shared among the threadblocks, as its transfers are.
    return [family._replace(summed=0) for family in found]


def _one_shot_across(nodes: int, gpus: int, group_nodes: int) -> Family:
    """The hierarchical allreduce whose groups of nodes exchange their sums in one hop."""
    others, chunks = nodes // group_nodes - 1, gpus * group_nodes
    options: dict[str, Any] = {"within": "allpairs", "across": "one_shot"}
    splitting = [_phase("allpairs", gpus, False)]
    if group_nodes > 1:
        options["group_nodes"] = group_nodes
        splitting.append(_phase("allpairs", group_nodes, True).times(1 / gpus))
    across = Stage(1, others / chunks, others, others, True, others)
    return Family("allreduce_hierarchical", options, chunks, [*splitting, across, *splitting[::-1]])


def _phase(method: str, ranks: int, remote: bool) -> Stage:
    """The stage of one allgather or one reduce-scatter by `method`."""
    others = ranks - 1
    rounds = ceil(log2(ranks))
    if method == "allpairs":
        return Stage(1, others / ranks, others, others, remote, others)
    hops = others if method == "ring" else rounds
    return Stage(hops, others / ranks, 1, hops, remote, 1 if method == "ring" else rounds)


def _shape(topology: Topology) -> tuple[int, int, int]:
    """The ranks, the nodes, and the GPUs of a node."""
    nodes = len(topology.node_ranks or [()])
    return topology.ranks, nodes, topology.ranks // nodes


def _phased(collective: str, topology: Topology) -> Iterator[Family]:
    """The algorithms that are a reduce-scatter, an allgather or both, over all ranks at once."""
    ranks, nodes, _ = _shape(topology)

    def stages(method: str, ways: int = 1) -> list[Stage]:
        stage = _phase(method, ranks, nodes > 1)
        stage = stage.times(messages=ways)._replace(
            peers=stage.peers * ways,
            partners=stage.partners * ways,
            nics=ways if method == "ring" else 1,
        )
        return [stage] * (2 if collective == "allreduce" else 1)

    for rings in _ring_counts(topology):
        options = {"rings": rings}
        yield Family(f"{collective}_ring", options, ranks * rings, stages("ring", rings), rings)
    sums = collective != "allgather"
    yield Family(f"{collective}_allpairs", {}, ranks, stages("allpairs"), summed=1 if sums else 0)
    if sums and nodes == 1:
        for options in _spreads(ranks):
            name, shards = f"{collective}_allpairs", options["shards"]
            yield Family(name, options, ranks * shards, stages("allpairs"), summed=1 / shards)
    corners = 1 << ranks.bit_length() - 1
    if collective == "allreduce":
        for ways in range(1, min(4, ranks.bit_length() - 1) + 1):
            name, options = "allreduce_halving_doubling", {"ways": ways}
            yield Family(name, options, corners * ways, stages("halving", ways), ways)
        yield Family("allreduce_swing", {}, corners, stages("halving"))
        return
    name = "recursive_doubling" if collective == "allgather" else "recursive_halving"
    yield Family(f"{collective}_{name}", {}, ranks, stages("halving"))
    if corners < ranks:
        yield Family(f"{collective}_bruck", {}, ranks, stages("bruck"))


def _spreads(ranks: int) -> Iterator[dict[str, Any]]:
    """The ways to spread an all-pairs sum over threadblocks, but for the plain one."""
    for shards, paired in product((8, 4, 2, 1), (True, False)):
        if shards <= ranks and (shards > 1 or paired):
            yield {"shards": shards, "paired": paired}


def _ring_counts(topology: Topology) -> list[int]:
    """The numbers of rings to try.

    On many ranks it is one: the search for more is slow, and behind a switch one fills every link.
    """
    if topology.ranks > 64:
        return [1]
    available = len(machine_and_rings(topology, None, None, 1)[1])
    return sorted({count for count in (1, 2, 4, 8, available) if count <= available})


def _hierarchical(collective: str, topology: Topology) -> Iterator[Family]:
    """The algorithms with one phase within each node and one across the nodes."""
    ranks, nodes, gpus = _shape(topology)
    if 1 in (nodes, gpus):
        return
    logarithmic = "bruck" if nodes.bit_count() > 1 else "halving"
    methods = ("ring", logarithmic, "allpairs") if nodes > 2 else ("ring",)
    for within, across in product(("ring", "allpairs"), methods):
        local = _phase(within, gpus, False)
        stages = [local, _phase(across, nodes, True).times(1 / gpus)]
        if collective == "allreduce":
            stages *= 2
        else:
            stages[0] = local.times(messages=nodes)
        options = {"within": within, "across": across}
        summed = 0.0
        if collective != "allgather" and within == "allpairs":
            summed += 1
        if collective != "allgather" and across == "allpairs":
            summed += 1 / gpus
        yield Family(f"{collective}_hierarchical", options, ranks, stages, summed=summed)


def _unsplit_allreduces(topology: Topology) -> Iterator[Family]:
    """The allreduces that do not give each rank a share of the buffer to sum."""
    ranks, nodes, _ = _shape(topology)
    others = ranks - 1
    rounds = ceil(log2(ranks))
    remote = nodes > 1
    yield Family(
        "allreduce_one_shot",
        {},
        1,
        [Stage(1, others, others, others, remote, others)],
        summed=ranks,
    )
    yield Family(
        "allreduce_recursive_doubling",
        {},
        1,
        [Stage(rounds, rounds, 1, rounds, remote, rounds)],
        summed=2 * rounds,
    )
    yield Family("allreduce_double_binary_tree", {}, 2, [Stage(2 * rounds, 2, 2, 4, remote, 4)], 2)


def _alltoalls(topology: Topology) -> Iterator[Family]:
    ranks, nodes, gpus = _shape(topology)
    rounds = ceil(log2(ranks))
    remote = nodes > 1
    direct = _phase("allpairs", ranks, remote).times(1 - 1 / nodes if remote else 1)
    yield Family("alltoall_direct", {}, ranks, [direct])
    packing = Stage(rounds, rounds / 2, 1, rounds * ranks // 4 + 1, remote, rounds)
    yield Family("alltoall_bruck", {}, ranks, [packing])
    if 1 in (nodes, gpus):
        return
    local = _phase("allpairs", gpus, False).times(messages=nodes)
    yield Family("alltoall_two_step", {}, ranks, [local, _phase("allpairs", nodes, True)])
    served = ceil((nodes - 1) / gpus)
    gateway = Stage(1, served * gpus / nodes, served, served, True, served)
    yield Family("alltoall_three_step", {}, ranks, [local, gateway, local])


def _rooted(collective: str, topology: Topology) -> Iterator[Family]:
    ranks, nodes, _ = _shape(topology)
    rounds = ceil(log2(ranks))
    remote = nodes > 1
    if collective in ("gather", "scatter"):
        yield Family(
            f"{collective}_direct", {}, 1, [Stage(1, ranks - 1, ranks - 1, 1, remote, ranks - 1)]
        )
        return
    yield Family(f"{collective}_binomial_tree", {}, 1, [Stage(rounds, rounds, 1, 2, remote)])
    for chunks in 1, 4, 16:
        chain = Stage(ranks - 1, 1 + (ranks - 2) / chunks, 1, chunks, remote)
        yield Family(f"{collective}_chain", {"chunks": chunks}, chunks, [chain])


def _ranks_per_nic(topology: Topology, node_size: int) -> float:
    """The ranks that share each wire by which the first node reaches the second; 0 without one."""
    pairs = product(range(node_size), range(node_size, min(topology.ranks, 2 * node_size)))
    paths = (route_wires(topology, *pair) for pair in pairs)
    beyond_nics = (
        [w for w in path if w.kind == "network" and not leads_to_nic(w)] for path in paths
    )
    first_wires = {wires[0] for wires in beyond_nics if wires}
    return node_size / len(first_wires) if first_wires else 0.0


class Estimator:
    """A latency-bandwidth model of a machine, in which every rank has the links of rank 0."""

    def __init__(self, topology: Topology) -> None:
        self._costs = costs_of(topology)
        self._prices = {protocol: prices_of(topology, protocol) for protocol in PROTOCOLS}
        self._topology = topology
        node_size = self._node_size = topology.ranks // (topology.node_count or 1)
        self._ranks_per_nic = _ranks_per_nic(topology, node_size)
        ports: dict[object, float] = {}
        self._network = UNIT_BANDWIDTH
        for other in range(1, min(topology.ranks, node_size + 1)):
            if topology.link(0, other):
                path = wiring_of(topology).path(0, other)
                narrowest = min(wire.bandwidth for wire in path)
                if other < node_size:
                    ports[path[0].head] = narrowest
                else:
                    self._network = narrowest
        self._to_one = max(ports.values(), default=self._network)
        self._to_all = sum(ports.values()) or self._network

    def floor(self, family: Family, protocol: str, instances: int, size: int) -> float:
        """A time that the family's XML is never below, from the stages that reach many peers.

        It is the work of one connection in a node, or of the NICs. Other stages may be fused, and
        spread over any number of channels; these get further channels only as threadblocks fill up.
        """
        prices = self._prices[protocol]
        own = prices.costs
        busiest = 0.0
        for stage in family.stages:
            if stage.is_fan_out and not stage.remote:
                messages = stage.messages / stage.peers
                sending = size * stage.sent / stage.peers / instances / own.send_rate
                work = messages * own.overhead + sending / BYTES_PER_MICROSECOND
                busiest = max(busiest, work / ceil(messages / _MESSAGES_IN_A_BLOCK))
        messages, sent = self._leaving(family)
        crossing = messages * instances * prices.network.message
        crossing += size * sent / prices.capacity(self._network, is_network=True)
        latency = prices.latency(0.0, leaves_node=True) if messages else 0.0
        return own.launch + max(busiest, latency + crossing * self._ranks_per_nic)

    def plan_floor(self, family: Family, size: int) -> float:
        """As `floor`, for a plan in any form: the work of a rank's proxy, or of the NICs."""
        messages, sent = self._leaving(family)
        crossing = size * sent * self._ranks_per_nic / self._network / BYTES_PER_MICROSECOND
        return max(messages * plan_costs_of(self._topology).request, crossing)

    def _leaving(self, family: Family) -> tuple[int, float]:
        """The messages, and the share of the size, that each rank surely sends to other nodes."""
        messages, sent = 0, 0.0
        for stage in family.stages:
            if stage.is_fan_out and stage.remote and stage.messages > 1:
                is_flat = stage.peers == self._topology.ranks - 1
                away = stage.peers - (self._node_size - 1) * is_flat
                messages, sent = messages + away, sent + stage.sent * away / stage.peers
        return messages, sent

    def time(self, family: Family, protocol: str, instances: int, size: int) -> float:
        machine, prices = self._costs, self._prices[protocol]
        own = prices.costs
        block_rate = min(own.send_rate, own.recv_rate) * BYTES_PER_MICROSECOND
        time = family.summed * size / instances / machine.local_rate / BYTES_PER_MICROSECOND
        for hops, sent, peers, messages, remote, _, nics in family.stages:
            links = self._network * nics if remote else min(self._to_all, self._to_one * peers)
            wire_time = size * sent / prices.capacity(links, remote)
            block_time = size * sent / (block_rate * peers * instances)
            # The lesser of the two is mostly hidden, but it settles ties.
            time += max(wire_time, block_time) + 0.1 * min(wire_time, block_time)
            time += hops * prices.latency(NETWORK_LATENCY if remote else UNIT_LATENCY, remote)
            time += (hops + messages / peers) * own.overhead + machine.wait
        return own.launch + time
