"""The constants of the timing models: which ones a machine gets, and what they make things cost."""

import tomllib
from functools import cache
from importlib.resources import files

from msl.topology import Topology
from msl.topology.builtin import built_in_machine
from msl.topology.machine import MachineSpec
from msl.topology.physical import MachineTopology
from msl.topology.timings import UNCALIBRATED, Calibration, NetworkCosts

BYTES_PER_MICROSECOND = 1000.0
"""The bytes that move in a microsecond at 1 GB/s."""

_PAYLOAD_SHARE = {"Simple": 1.0, "LL": 0.5, "LL128": 120 / 128}
"""The share of the bytes on a wire that are data rather than flags."""
_FITTED_MACHINES = "dgx_a100", "dgx_h100", "mi300x"
"""The built-in machines that have constants. The first stands in where nothing is known."""


class Prices:
    """The costs of calls and wires on one machine with one protocol, in microseconds."""

    def __init__(self, calibration: Calibration, protocol: str) -> None:
        self.calibration = calibration
        self.protocol = protocol
        self.costs = calibration.protocols[protocol]

    def call(self, kernel_time: float) -> float:
        """The time of a call whose threadblocks take `kernel_time`."""
        return max(self.calibration.least_call, self.costs.launch + kernel_time)

    def latency(self, wire_latency: float, leaves_node: bool) -> float:
        """The latency of a message over wires whose own latencies add up to `wire_latency`."""
        return wire_latency + self.costs.hop + (self.costs.network_hop if leaves_node else 0.0)

    def capacity(self, bandwidth: float, is_network: bool) -> float:
        """The bytes of data that a wire of `bandwidth` GB/s carries in a microsecond."""
        machine = self.calibration
        efficiency = machine.network_efficiency if is_network else machine.link_efficiency
        return bandwidth * efficiency * _PAYLOAD_SHARE[self.protocol] * BYTES_PER_MICROSECOND


def costs_of(topology: Topology) -> Calibration:
    """The machine's own constants, or else those of the built-in machine that is most like it."""
    machine = topology.machine if isinstance(topology, MachineTopology) else None
    if machine and (own := machine.timings.calibration):
        return own if topology.node_count == 1 else own._replace(status=UNCALIBRATED)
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
    return network_profile((machine and machine.network) or "infiniband")


def calibration_of(topology: Topology) -> str:
    """`calibrated`, `roughly fitted` or `uncalibrated`. Nothing across nodes has been fitted."""
    return costs_of(topology).status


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
