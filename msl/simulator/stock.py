"""Models of the stock library, for machines and node counts on which it was not measured."""

from functools import cache, partial
from math import inf, log2, sqrt

from msl.nccl.estimate import estimate
from msl.simulator.costs import BYTES_PER_MICROSECOND, network_of, usable_share
from msl.simulator.curves import from_curve, stock_curve
from msl.simulator.results import Baseline
from msl.simulator.textbook import estimated
from msl.topology import Topology
from msl.topology.builtin import built_in_machine
from msl.topology.machine import MachineSpec
from msl.topology.physical import MachineTopology
from msl.topology.timings import NetworkCosts, StockCurve
from msl.topology.topology import cached, route_wires, tapered_network

_MEASURED_MACHINES = "dgx_a100", "dgx_h100", "dgx_b200"
"""The built-in machines that lend their curves to others with the same GPUs."""
_RING_LAPS = {"allreduce": 2, "allgather": 1, "reduce_scatter": 1, "broadcast": 1, "reduce": 1}
_CHAINS = "broadcast", "reduce"
_LAUNCH_HOPS = 6
"""A launch takes as long as this many NVLink hops: 5.4 to 8 on the measured machines."""
_LONE_LAUNCH_US = 6.0
"""The launch of a call on nodes of one GPU, which have no time of their own to show it."""
_MAX_SCALING = 2
"""A curve has been checked on half its GPUs. Among two, the library works in another way."""
_FIFO_SLOTS = 8
_ALLTOALL_NETWORKS = "infiniband", "slingshot"
"""The profiles whose published times include an alltoall."""


def within_node(collective: str, topology: Topology, size: int) -> Baseline | None:
    """A curve from another number of the same GPUs, scaled; or else NCCL's own tuning model."""
    if lender := cached(topology, ("lender", collective), lambda: _lender(collective, topology)):
        return _scaled(collective, topology, size, lender)
    model = estimate(collective, topology, size)
    return Baseline(model.time_us, model.label) if model else None


def across_nodes(collective: str, topology: Topology, size: int) -> Baseline | None:
    """The time that StockModel gives; None where it does not apply."""
    if not isinstance(topology, MachineTopology) or collective not in StockModel.COLLECTIVES:
        return None
    model = cached(topology, "stock model", lambda: StockModel(topology))
    network, machine = network_of(topology), topology.machine
    time = model.time(collective, size, network)
    if time == inf:
        return None
    if not (machine.network or machine.timings.network_costs):
        return Baseline(time, "a model of the stock library, with the network taken for InfiniBand")
    if model.is_limited_by_taper(collective, network):
        return Baseline(time, "a model of the stock library, limited by the leaves' uplinks")
    is_measured = _was_timed(collective, machine) and model.knows_node(collective)
    return Baseline(time, f"a model of the stock library, fitted to {network.source}", is_measured)


def _was_timed(collective: str, machine: MachineSpec) -> bool:
    """Whether the network's costs were fitted to such a collective, or to one that moves alike."""
    if any(curve.collective == collective and curve.nodes > 1 for curve in machine.timings.stock):
        return True
    if collective == "alltoall":
        return machine.network in _ALLTOALL_NETWORKS
    return collective not in _CHAINS


class StockModel:
    """The stock library's time across nodes, from its time on one node and the network's costs.

    A call takes its latency, plus the time that its bytes need on the busiest of the node's
    links, its NICs and a leaf's uplink, plus a term for filling the pipeline, which matters where
    those two times are alike.
    `nodes` replaces the topology's own number.
    """

    COLLECTIVES = (*_RING_LAPS, "alltoall")
    FITTED = "latency", "efficiency", "ring_step", "ramp", "alltoall_peer", "alltoall_efficiency"
    """The fields of NetworkCosts that the stock library's times determine."""

    def __init__(self, topology: MachineTopology, nodes: int | None = None) -> None:
        machine = topology.machine
        self._node = MachineTopology(machine._replace(nodes=1))
        self._gpus, self._nodes = machine.gpus, nodes or machine.nodes
        self._ranks = self._gpus * self._nodes
        routes = [route_wires(topology, gpu, gpu + machine.gpus) for gpu in range(machine.gpus)]
        self._wire_latency = sum(wire.latency for wire in routes[0])
        to_nics, from_nics = ({route[hop] for route in routes} for hop in (0, 1))
        bandwidth = min(sum(wire.bandwidth for wire in wires) for wires in (to_nics, from_nics))
        self._nic_capacity = bandwidth * BYTES_PER_MICROSECOND
        self._gpus_per_nic = machine.gpus / len(from_nics)
        self._tapered = tapered_network(topology)

    def time(self, collective: str, size: int, network: NetworkCosts) -> float:
        """The time of a call of one of COLLECTIVES; infinite if the node has no baseline."""
        latency = self._latency(collective, network)
        paces = self._nic_pace(collective, network), self._uplink_pace(collective, network)
        transfer = size * max(self._node_pace(collective), *paces)
        if collective == "alltoall":  # its messages take one hop, so there is no pipeline
            return latency + transfer
        # A deeper tree takes longer to fill. A ring is always full, and only changes protocol.
        ramp = network.ramp * sqrt(log2(self._nodes)) if collective == "allreduce" else 1.0
        return latency + transfer + ramp * sqrt(latency * transfer)

    def knows_node(self, collective: str) -> bool:
        """Whether the time on one node rests on measurements, or there is none to know."""
        return self._gpus == 1 or self._on_node(collective, 1).is_measured

    def is_limited_by_taper(self, collective: str, network: NetworkCosts) -> bool:
        uplink = self._uplink_pace(collective, network)
        return uplink > max(self._node_pace(collective), self._nic_pace(collective, network))

    def _latency(self, collective: str, network: NetworkCosts) -> float:
        on_node = self._on_node(collective, 1).time_us
        crossing = self._wire_latency + network.latency
        remote_ranks = self._ranks - self._gpus
        if collective == "alltoall":
            per_peer = network.alltoall_peer + network.message * self._gpus_per_nic
            return on_node + crossing + remote_ranks * per_peer
        if collective == "allreduce":  # up and down a binary tree of nodes
            return on_node + 2 * log2(self._nodes) * crossing
        hop = on_node / (_LAUNCH_HOPS + self._gpus - 1)
        further_hops = (self._nodes - 1) * (self._gpus - 1)
        # Once a ring has filled its FIFOs, each step waits for a message to be completed.
        queued = 0 if collective in _CHAINS else max(0, self._ranks - 1 - _FIFO_SLOTS)
        hops = further_hops * hop + (self._nodes - 1) * crossing
        return on_node + hops + queued * network.ring_step

    def _node_pace(self, collective: str) -> float:
        """The microseconds that the links within a node need for each byte of the call."""
        if self._gpus == 1:
            return 0.0
        small, large = (self._on_node(collective, size).time_us for size in (1 << 30, 1 << 31))
        pace = (large - small) / (1 << 30)
        if collective == "alltoall":
            return pace / self._nodes
        if collective in _CHAINS or self._reduces_in_switch(collective):
            return pace
        return pace * _remote_share(self._ranks) / _remote_share(self._gpus)

    def _nic_pace(self, collective: str, network: NetworkCosts) -> float:
        """The microseconds that a node's NICs need for each byte of the call."""
        efficiency = network.efficiency
        if collective == "alltoall":
            sent = self._gpus * _remote_share(self._nodes)
            efficiency = network.alltoall_efficiency
        elif collective in _CHAINS:
            sent = 1.0
        elif self._reduces_in_switch(collective):
            sent = 2 * _remote_share(self._nodes)
        else:
            sent = _RING_LAPS[collective] * _remote_share(self._ranks)
        return sent / (self._nic_capacity * usable_share(efficiency, self._nodes))

    def _uplink_pace(self, collective: str, network: NetworkCosts) -> float:
        """As `_nic_pace`, for a leaf's uplink. A ring leaves a leaf once, as it does a node."""
        if not self._tapered:
            return 0.0
        node_loads = 1.0
        if collective == "alltoall":
            node_loads = self._tapered.leaf_pairs / (self._gpus * (self._ranks - self._gpus))
        narrowing = self._nic_capacity / (self._tapered.leaf_bandwidth * BYTES_PER_MICROSECOND)
        return self._nic_pace(collective, network) * node_loads * narrowing

    def _reduces_in_switch(self, collective: str) -> bool:
        return collective == "allreduce" and bool(self._node.has_multicast)

    def _on_node(self, collective: str, size: int) -> Baseline:
        if self._gpus == 1:
            return Baseline(_LONE_LAUNCH_US, "a launch")
        node = self._node
        return cached(node, ("stock", collective, size), lambda: _on_node(collective, node, size))


def _on_node(collective: str, node: Topology, size: int) -> Baseline:
    def modelled(size: int) -> Baseline:
        found = within_node(collective, node, size) or estimated(collective, node, size)
        return found or Baseline(inf, "none")

    curve = stock_curve(collective, node)
    return from_curve(curve, size, modelled) if curve else modelled(size)


def _remote_share(count: int) -> float:
    """The share of a buffer that belongs to the others, when `count` ranks or nodes divide it."""
    return (count - 1) / count


def _lender(collective: str, topology: Topology) -> tuple[StockCurve, float] | None:
    """A curve for one node of the same GPUs, and the ratio of that node's bandwidth to this one's.

    The machine's own curves come first, as a part of a machine keeps those of the whole. Among
    them, that of the next larger number of GPUs is the best.
    """
    if not isinstance(topology, MachineTopology) or not (own := _gpu_bandwidth(topology.machine)):
        return None
    if collective not in StockModel.COLLECTIVES:
        return None
    machine = topology.machine

    def distance(curve: StockCurve) -> tuple[bool, int]:
        return curve.ranks < machine.gpus, abs(curve.ranks - machine.gpus)

    alike = (m for m in measured_machines() if m.known_architecture == machine.known_architecture)
    for lender in machine, *alike:
        for curve in sorted(lender.timings.stock, key=distance):
            is_own_count = lender is machine and curve.ranks == machine.gpus
            if curve[:2] == (collective, 1) and curve.ranks > 1 and not is_own_count:
                return curve, _gpu_bandwidth(lender) / own
    return None


def _gpu_bandwidth(machine: MachineSpec) -> float:
    """The GB/s of each GPU's NVLinks; 0 unless every pair of GPUs has NVLinks between them."""
    if machine.fabric != "nvlink" or machine.gpus < 2 or not machine.link_bandwidth:
        return 0.0
    if machine.switch_links and all(machine.switch_links) and not machine.links:
        return min(machine.switch_links) * machine.link_bandwidth
    if len(machine.links) < machine.gpus * (machine.gpus - 1) // 2:
        return 0.0
    return min(width for _, _, width in machine.links) * (machine.gpus - 1) * machine.link_bandwidth


def _scaled(
    collective: str, topology: Topology, size: int, lender: tuple[StockCurve, float]
) -> Baseline:
    """Latency goes with the hops of a ring, and the rest with the bytes that each GPU sends."""
    curve, bandwidth_ratio = lender
    ranks, laps = topology.ranks, _RING_LAPS.get(collective, 0)
    measured = partial(from_curve, curve, modelled=partial(_tuning_model, collective, topology))
    # Among more GPUs than were measured, the library changes to trees and to the switch.
    hops = laps * (min(ranks, curve.ranks) - 1)
    latency_ratio = (_LAUNCH_HOPS + hops) / (_LAUNCH_HOPS + laps * (curve.ranks - 1))
    share_ratio = (
        1.0 if collective in _CHAINS else _remote_share(ranks) / _remote_share(curve.ranks)
    )
    like_size = measured(max(1, round(size * share_ratio * bandwidth_ratio)))
    if like_size.name != curve.source:
        return _tuning_model(collective, topology, size)
    time = like_size.time_us + measured(1).time_us * (latency_ratio - 1)
    is_same = ranks == curve.ranks and bandwidth_ratio == 1
    name = curve.source if is_same else f"{curve.source}, scaled from {curve.ranks} GPUs"
    return Baseline(time, name, is_measured=ranks <= curve.ranks <= _MAX_SCALING * ranks)


def _tuning_model(collective: str, topology: Topology, size: int) -> Baseline:
    if model := estimate(collective, topology, size):
        return Baseline(model.time_us, model.label)
    return estimated(collective, topology, size) or Baseline(inf, "none")


@cache
def measured_machines() -> list[MachineSpec]:
    return [built_in_machine(name) for name in _MEASURED_MACHINES]
