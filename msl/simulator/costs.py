"""The constants of the timing models: which ones a machine gets, and what they make things cost."""

import tomllib
from functools import cache
from importlib.resources import files

from msl.support.protocols import PROTOCOLS
from msl.topology import Topology
from msl.topology.builtin import built_in_machine
from msl.topology.machine import MachineSpec
from msl.topology.physical import MachineTopology
from msl.topology.timings import STATUSES, UNCALIBRATED, Calibration, NetworkCosts
from msl.topology.topology import Wire

BYTES_PER_MICROSECOND = 1000.0
"""The bytes that move in a microsecond at 1 GB/s."""

_PAYLOAD_SHARE = {"Simple": 1.0, "LL": 0.5, "LL128": 120 / 128}
"""The share of the bytes on a wire that are data rather than flags."""
_NETWORK_TRIPS = {"Simple": 2, "LL": 1, "LL128": 1}
"""Simple pays a network's latency twice, as the receiver has to flush before it may read."""
_CONGESTION_EXPONENT = 0.04
"""Each doubling of the nodes costs about 3% of the bandwidth, from 2 to 540 nodes as published."""
_USUAL_NETWORK = "infiniband"
_GPUS_WITH_FIRST_EFA = "sm_70", "sm_80"
"""The instances that have these GPUs have the first generation of EFA, which is much slower."""
_FITTED_MACHINES = "dgx_a100", "dgx_h100", "mi300x"
"""The built-in machines that have constants. The first stands in where nothing is known."""


class Prices:
    """The costs of calls and wires on one machine with one protocol, in microseconds."""

    def __init__(
        self,
        calibration: Calibration,
        protocol: str,
        network: NetworkCosts | None = None,
        nodes: int = 2,
    ) -> None:
        self.calibration = calibration
        self.protocol = protocol
        self.costs = calibration.protocols[protocol]
        self.network = network or network_profile(_USUAL_NETWORK)
        # A file gets no more of a NIC than the baseline does.
        self._usable = usable_share(self.network.efficiency, nodes)
        self._network_efficiency = min(calibration.network_efficiency, self._usable)

    def call(self, kernel_time: float) -> float:
        """The time of a call whose threadblocks take `kernel_time`."""
        return max(self.calibration.least_call, self.costs.launch + kernel_time)

    def latency(self, wire_latency: float, leaves_node: bool) -> float:
        """The latency of a message over wires whose own latencies add up to `wire_latency`."""
        latency = wire_latency + self.costs.hop
        if leaves_node:
            latency += self.costs.network_hop + _NETWORK_TRIPS[self.protocol] * self.network.latency
        return latency

    def capacity(self, bandwidth: float, is_network: bool) -> float:
        """The bytes of data that a wire of `bandwidth` GB/s carries in a microsecond."""
        efficiency = self._network_efficiency if is_network else self.calibration.link_efficiency
        return bandwidth * efficiency * _PAYLOAD_SHARE[self.protocol] * BYTES_PER_MICROSECOND

    def capacity_of(self, wire: Wire) -> float:
        """As `capacity`. What a runtime loses at the NIC, it does not lose on the way there."""
        capacity = self.capacity(wire.bandwidth, wire.kind == "network")
        if leads_to_nic(wire):
            return capacity * self._usable / self._network_efficiency
        return capacity

    def connection_time(self, size: float, changes_rail: bool) -> float:
        """The time that `size` bytes of data need on one connection between nodes."""
        rate = self.network.cross_rail_rate if changes_rail else self.network.connection_rate
        return size / (rate * _PAYLOAD_SHARE[self.protocol] * BYTES_PER_MICROSECOND)


def leads_to_nic(wire: Wire) -> bool:
    """Whether the wire joins a GPU and its NIC, in either direction."""
    return wire.kind == "network" and isinstance(wire.tail, int) != isinstance(wire.head, int)


def prices_of(topology: Topology, protocol: str) -> Prices:
    return Prices(costs_of(topology), protocol, network_of(topology), topology.node_count or 1)


def usable_share(efficiency: float, nodes: int) -> float:
    """The usable share of a NIC's bandwidth among `nodes`, given the share between two."""
    return float(efficiency * (2 / max(2, nodes)) ** _CONGESTION_EXPONENT)


def costs_of(topology: Topology) -> Calibration:
    """The machine's own constants, or else those of the built-in machine that is most like it."""
    machine = topology.machine if isinstance(topology, MachineTopology) else None
    if machine and (own := machine.timings.calibration):
        return own
    is_amd = machine is not None and machine.fabric == "xgmi"
    similar = [each for each in _fitted_machines() if (each.fabric == "xgmi") == is_amd]
    wanted = topology.multiprocessors or 0
    nearest = min(similar, key=lambda each: abs((each.multiprocessors or 0) - wanted))
    return _borrowed(nearest)


def network_of(topology: Topology) -> NetworkCosts:
    """The machine's own network costs, or else the profile of its kind of network."""
    machine = topology.machine if isinstance(topology, MachineTopology) else None
    if machine and machine.timings.network_costs:
        return machine.timings.network_costs
    if machine and machine.network == "efa" and machine.known_architecture in _GPUS_WITH_FIRST_EFA:
        return network_profile("efa_first_generation")
    return network_profile((machine and machine.network) or _USUAL_NETWORK)


def calibration_of(topology: Topology, protocol: str | None = None) -> str:
    """How far to trust the time of MSCCL XML with `protocol`; without one, with every protocol."""
    tables: list[Calibration | NetworkCosts] = [costs_of(topology)]
    if (topology.node_count or 1) > 1:
        tables.append(network_of(topology))
    wanted = {protocol} if protocol else set(PROTOCOLS)
    if not all(wanted.issubset(table.timed_protocols) for table in tables):
        return UNCALIBRATED
    return max((table.status for table in tables), key=STATUSES.index)


def _borrowed(machine: MachineSpec) -> Calibration:
    """The constants of `machine`, marked as uncalibrated for use on another one."""
    costs = machine.timings.calibration
    assert costs
    # One RCCL build takes 200 us to launch LL128, for no known cause; that is not passed on.
    usual = 2 * min(each.launch for each in costs.protocols.values())
    protocols = {
        name: each._replace(launch=min(each.launch, usual))
        for name, each in costs.protocols.items()
    }
    source = f"the constants of {machine.name}"
    return costs._replace(status=UNCALIBRATED, source=source, protocols=protocols, stock={})


@cache
def _fitted_machines() -> list[MachineSpec]:
    return [built_in_machine(name) for name in _FITTED_MACHINES]


@cache
def network_profile(name: str) -> NetworkCosts:
    """The costs that were fitted to published timings on one of `NETWORKS`."""
    text = files("msl.simulator").joinpath("networks.toml").read_text(encoding="utf-8")
    return NetworkCosts(**tomllib.loads(text)[name])
