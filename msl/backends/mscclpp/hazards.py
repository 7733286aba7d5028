"""What can go wrong with a sound plan, depending on its machine and its callers."""

from collections.abc import Iterator

from msl.backends.findings import Hazard
from msl.backends.mscclpp.plan import ExecutionPlan
from msl.diagnostics import Diagnostic, Site, warning
from msl.ir.collectives import Collective
from msl.topology import Topology


def plan_hazards(
    plan: ExecutionPlan, collective: Collective | None, topology: Topology | None, site: Site | None
) -> list[Hazard]:
    """The conditions that follow from the plan alone are among the verifier's findings instead."""
    hazards = []
    if collective and collective.root is not None:
        message = (
            f"the executor takes no root: this plan is good only for {collective.name} calls "
            f"with root {collective.root}"
        )
        detail = "MSCCL++'s NCCL library would give it a call with another root, and wrong data"
        hazards.append(Hazard(warning("fixed-root", message, site, detail)))
    if topology and topology.ranks == plan.ranks:
        hazards += (Hazard(found._replace(site=site), True) for found in _on(topology, plan))
    return hazards


def _on(topology: Topology, plan: ExecutionPlan) -> Iterator[Diagnostic]:
    widest = max(len(gpu.threadblocks) for gpu in plan.gpus)
    if topology.multiprocessors and widest > topology.multiprocessors:
        message = (
            f"a rank has {widest} threadblocks, which must all be resident, so the plan may hang "
            f"on {topology.multiprocessors} multiprocessors"
        )
        yield warning("resident-threadblocks", message)
    if topology.has_multicast is False and any(gpu.switch_groups for gpu in plan.gpus):
        yield warning(
            "wrong-gpu", f"the plan needs NVSwitch multicast, which {topology.name} lacks"
        )
    if topology.node_ranks and len(topology.node_ranks) > 1:
        per_node = len(topology.node_ranks[0])
        if apart := sorted(p for p in plan.memory_peers if p[0] // per_node != p[1] // per_node):
            message = (
                f"rank {apart[0][0]} reaches rank {apart[0][1]} through a memory channel, "
                f"but on {topology.name} they are in different nodes, which only ports join"
            )
            yield warning("hangs-across-nodes", message)
