"""Chooses the constants for a machine, and says how far they can be trusted."""

from functools import cache

from msl.topology import Topology
from msl.topology.builtin import built_in_machine
from msl.topology.machine import UNCALIBRATED, Calibration, MachineSpec
from msl.topology.physical import MachineTopology

_LENDERS = "dgx_a100", "dgx_h100", "mi300x"
"""The built-in machines that have constants. The first stands in where nothing is known."""


def costs_of(topology: Topology) -> Calibration:
    """The machine's own constants, or else those of the built-in machine that is most like it."""
    machine = topology.machine if isinstance(topology, MachineTopology) else None
    if machine and machine.calibration:
        own = machine.calibration
        return own if topology.node_count == 1 else own._replace(status=UNCALIBRATED)
    is_amd = machine is not None and machine.fabric == "xgmi"
    lenders = [each for each in _lenders() if (each.fabric == "xgmi") == is_amd]
    wanted = topology.multiprocessors or 0
    lender = min(lenders, key=lambda each: abs((each.multiprocessors or 0) - wanted))
    return _lent(lender)


def calibration_of(topology: Topology) -> str:
    """`calibrated`, `roughly fitted` or `uncalibrated`. Nothing across nodes has been fitted."""
    return costs_of(topology).status


def runtime_of(topology: Topology) -> str | None:
    """The target that the machine's GPUs leave no choice about, if there is one."""
    is_amd = isinstance(topology, MachineTopology) and topology.machine.fabric == "xgmi"
    return costs_of(topology).runtime if is_amd else None


def _lent(lender: MachineSpec) -> Calibration:
    costs = lender.calibration
    assert costs
    # One RCCL build takes 200 us to launch LL128, for no known cause; that is not passed on.
    usual = 2 * min(each.launch for each in costs.protocols.values())
    protocols = {
        name: each._replace(launch=min(each.launch, usual))
        for name, each in costs.protocols.items()
    }
    source = f"the constants of {lender.name}"
    return costs._replace(status=UNCALIBRATED, source=source, protocols=protocols, stock={})


@cache
def _lenders() -> list[MachineSpec]:
    return [built_in_machine(name) for name in _LENDERS]
