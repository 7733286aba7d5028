"""Which constants a machine gets for MSCCL++ plans, and how far they hold for a given plan."""

from functools import cache

from msl.topology import Topology
from msl.topology.builtin import built_in_machine
from msl.topology.machine import MachineSpec
from msl.topology.physical import MachineTopology
from msl.topology.plan_costs import PlanCosts
from msl.topology.timings import ROUGHLY_FITTED, STATUSES, UNCALIBRATED

FITTED_MACHINES = "dgx_h100", "dgx_a100", "mi300x"
"""The built-in machines that have constants. The first stands in where nothing is known."""

_STATUS_ON_NETWORK = {"roce": ROUGHLY_FITTED, "efa": UNCALIBRATED, "slingshot": UNCALIBRATED}
"""The published timings are all from InfiniBand, whose verbs RoCE shares."""
_MAX_RANKS_BEYOND_FITTED = 4
"""A plan with more than this many times the ranks of any timing is uncalibrated."""


def plan_costs_of(topology: Topology) -> PlanCosts:
    """The machine's own constants, or else those of the built-in machine that is most like it."""
    machine = _machine_of(topology)
    if machine and machine.timings.plan_costs:
        return machine.timings.plan_costs
    is_amd = machine is not None and machine.fabric == "xgmi"
    similar = [each for each in _published() if (each[0].fabric == "xgmi") == is_amd]
    wanted = topology.multiprocessors or similar[0][0].multiprocessors or 0
    nearest, costs = min(similar, key=lambda each: abs((each[0].multiprocessors or 0) - wanted))
    return costs._replace(status=UNCALIBRATED, source=f"the constants of {nearest.name}")


def borrowing(topology: Topology) -> str | None:
    """Says whose constants stand in, if the machine has none of its own."""
    machine = _machine_of(topology)
    if machine and machine.timings.plan_costs:
        return None
    source = plan_costs_of(topology).source
    return f"{topology.name} has no constants for plans, and borrows {source} (built in)"


def plan_status(
    costs: PlanCosts, topology: Topology, crosses_nodes: bool, is_of_timed_kind: bool
) -> str:
    """The status of `costs`, lowered for whatever their timings did not cover.

    `is_of_timed_kind` says that the plan moves data only as those with published times do.
    """
    statuses = [costs.status]
    if topology.ranks > costs.ranks:
        is_far = topology.ranks > _MAX_RANKS_BEYOND_FITTED * costs.ranks
        statuses.append(UNCALIBRATED if is_far else ROUGHLY_FITTED)
    if crosses_nodes and costs.ranks <= topology.ranks // (topology.node_count or 1):
        statuses.append(UNCALIBRATED)
    if _is_published(costs):
        if not is_of_timed_kind:
            statuses.append(ROUGHLY_FITTED)
        if crosses_nodes and (machine := _machine_of(topology)):
            statuses.append(_STATUS_ON_NETWORK.get(machine.network or "", costs.status))
    return max(statuses, key=STATUSES.index)


def general_evidence(costs: PlanCosts, machine: MachineSpec) -> tuple[str, int]:
    """The status that holds for every kind of plan, and the most ranks timed on such a network.

    A fit to a cluster's own times starts from these, as it replaces the published source.
    """
    if costs.status == UNCALIBRATED:
        return UNCALIBRATED, 0
    if not _is_published(costs):
        return costs.status, costs.ranks
    is_other_network = _STATUS_ON_NETWORK.get(machine.network or "") == UNCALIBRATED
    return ROUGHLY_FITTED, min(costs.ranks, machine.gpus) if is_other_network else costs.ranks


def _is_published(costs: PlanCosts) -> bool:
    return any(costs.source == published.source for _, published in _published())


def _machine_of(topology: Topology) -> MachineSpec | None:
    return topology.machine if isinstance(topology, MachineTopology) else None


@cache
def _published() -> list[tuple[MachineSpec, PlanCosts]]:
    machines = map(built_in_machine, FITTED_MACHINES)
    return [(each, each.timings.plan_costs) for each in machines if each.timings.plan_costs]
