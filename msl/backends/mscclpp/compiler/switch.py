"""Whether NVSwitch can run a program: the machine must have one, and the program must suit it."""

from collections.abc import Sequence

from msl.backends.mscclpp.compiler.graph import Component, Graph
from msl.topology import Topology


def why_not_switched(graph: Graph, topology: Topology | None, nodes: Sequence[int]) -> str | None:
    """None if `SwitchLowering` applies."""
    if topology is None or topology.has_multicast is None:
        return "the machine is not known to have an NVSwitch; name it, as in --topology dgx_h100"
    if not topology.has_multicast:
        return f"{topology.name} has no NVSwitch with multicast, which needs an H100 or later"
    if any(nodes):
        return f"the switch joins the GPUs of one node, and the program spans {nodes[-1] + 1}"
    collective = graph.collective
    if collective.ranks == 1:
        return "there is only one rank"
    if collective.name == "allreduce":
        if not all(_is_all_pairs_sum(c, collective.ranks) for c in graph.components):
            return (
                "the switch runs an allreduce only if one rank sums each chunk straight from "
                "all others and sends it straight back, as allreduce_allpairs does"
            )
    elif collective.name == "allgather":
        if not all(_is_multicast(c, collective.ranks) for c in graph.components):
            return (
                "the switch runs an allgather only if each rank sends its block straight to "
                "all others, as allgather_allpairs does"
            )
    else:
        return f"the switch can run an allreduce or an allgather, not {collective.name}"
    return None


def _is_all_pairs_sum(component: Component, ranks: int) -> bool:
    sums = [value for value in component.values if value.is_sum]
    if len(sums) != 1 or len(sums[0].operands) != ranks or not _fills_one_offset(component, ranks):
        return False
    senders = (value.operands[0] for value in component.values if value.is_arrival)
    return all(sender.origin or sender.is_sum for sender in senders)


def _is_multicast(component: Component, ranks: int) -> bool:
    source, *arrivals = component.values
    is_direct = all(arrival.operands == [source] for arrival in arrivals)
    return is_direct and _fills_one_offset(component, ranks)


def _fills_one_offset(component: Component, ranks: int) -> bool:
    outputs = [output for value in component.values for output in value.outputs]
    return len(outputs) == ranks and len({output.offset for output in outputs}) == 1
