"""Describes a topology for `mslc topo`, in words or as plain data."""

from collections.abc import Iterator
from itertools import permutations
from math import ceil
from typing import Any

from msl.diagnostics import plural, spans
from msl.topology.machine import MachineSpec
from msl.topology.physical import MachineTopology
from msl.topology.timings import UNCALIBRATED
from msl.topology.topology import Topology, route_wires, tapered_network, wiring_of

_FABRICS = {"nvlink": "NVLink", "xgmi": "xGMI link"}
_MULTICAST = {True: "yes, the switch can add and copy", False: "no", None: "unknown"}
_ROUTED = "through other GPUs, over the fewest links"
_MAX_TABLE_RANKS = 16


def summary_data(topology: Topology) -> dict[str, Any]:
    """The topology as plain data, for JSON.

    `links[dst][src]` is as in `Topology`. `machine` has a machine file's keys, or is None for a
    generated topology.
    """
    data: dict[str, Any] = {
        "name": topology.name,
        "ranks": topology.ranks,
        "nodes": topology.node_count,
        "node_ranks": topology.node_ranks,
        "multiprocessors": topology.multiprocessors,
        "has_multicast": topology.has_multicast,
        "routed": wiring_of(topology).is_routed,
        "taper": topology.taper._asdict() if topology.taper else None,
        "links": topology.links,
        "machine": None,
    }
    if isinstance(topology, MachineTopology):
        machine = topology.machine
        fields = {key: value for key, value in machine._asdict().items() if key != "timings"}
        data["machine"] = (
            fields
            | machine.timings.as_tables()
            | {
                "nics": [nic._asdict() for nic in machine.nics],
                "origins": {key: origin._asdict() for key, origin in machine.origins.items()},
            }
        )
    return data


def summary_text(topology: Topology) -> str:
    """The topology as lines of facts, and a table of its links where that is useful."""
    nodes = f" in {plural(topology.node_count, 'node')}" if topology.node_count else ""
    lines = [f"{topology.name}: {plural(topology.ranks, 'GPU')}{nodes}"]
    if isinstance(topology, MachineTopology):
        facts = list(_machine_facts(topology))
    else:
        facts = list(_generated_facts(topology))
    lines += (f"  {title:16} {text}" for title, text in facts)
    return "\n".join([*lines, *_link_table(topology)]) + "\n"


def _generated_facts(topology: Topology) -> Iterator[tuple[str, str]]:
    wiring = wiring_of(topology)
    peers = [
        sum(not wiring.relays(src, dst) for dst in topology.destinations(src))
        for src in range(topology.ranks)
    ]
    yield "links", f"{sum(peers):,} one-way; a GPU has {spans(set(peers))}"
    if wiring.is_routed:
        yield "routes", _ROUTED
    if topology.switches:
        yield "shared ports", f"{len(topology.switches):,}"
    yield from _taper_facts(topology)
    yield "speeds", "nominal, from relative bandwidths"


def _taper_facts(topology: Topology) -> Iterator[tuple[str, str]]:
    if not topology.taper:
        return
    nodes_per_leaf, oversubscription = topology.taper
    yield "taper", f"{plural(nodes_per_leaf, 'node')} a leaf, oversubscribed {oversubscription:g}:1"
    if network := tapered_network(topology):
        leaves = ceil(network.copies / nodes_per_leaf)
        yield "leaves", f"{leaves}, each with {network.leaf_bandwidth:g} GB/s to the spine"
    else:
        yield "leaves", "1, so the taper has no effect"


def _machine_facts(topology: MachineTopology) -> Iterator[tuple[str, str]]:
    machine = topology.machine
    if machine.summary:
        yield "machine", machine.summary
    yield "multiprocessors", str(machine.multiprocessors or "unknown")
    if machine.architecture:
        yield "architecture", machine.architecture
    yield from _fabric_facts(machine)
    if machine.routed:
        yield "routes", _ROUTED
    yield "multicast", _MULTICAST[machine.has_multicast]
    if machine.pcie_bandwidth:
        shared = "; ".join(map(spans, machine.pcie_switches))
        switches = f", with switches over GPUs {shared}" if shared else ""
        yield (
            "PCIe",
            f"{machine.pcie_bandwidth:g} GB/s, {machine.pcie_latency:g} us a hop{switches}",
        )
    for numa in sorted(set(machine.numa)):
        yield f"NUMA node {numa}", _gpus([g for g, n in enumerate(machine.numa) if n == numa])
    network = [machine.network] if machine.network else []
    if machine.nics:
        network += [f"{plural(len(machine.nics), 'NIC')} a node", f"{machine.network_latency:g} us"]
    yield "network", ", ".join(network) or "unknown"
    for nic in machine.nics:
        place = "" if nic.numa is None else f", on NUMA node {nic.numa}"
        if nic.pcie_bandwidth:
            place += f", over {nic.pcie_bandwidth:g} GB/s of PCIe"
        users = f"for {_gpus(list(nic.gpus))}" if nic.gpus else "unused"
        yield f"  {nic.name}", f"{nic.bandwidth or machine.nic_bandwidth:g} GB/s{place}, {users}"
    yield from _taper_facts(topology)
    calibration = machine.timings.calibration
    yield "predictions", calibration.status if calibration else UNCALIBRATED
    for status in "unconfirmed", "assumed", "unknown":
        marked = {key for key, origin in machine.origins.items() if origin.status == status}
        if marked:
            yield status, ", ".join(key for key in MachineSpec._fields if key in marked)


def _fabric_facts(machine: MachineSpec) -> Iterator[tuple[str, str]]:
    link = _FABRICS.get(machine.fabric or "", "link")
    if any(machine.switch_links):
        switch = "NVSwitch" if machine.fabric == "nvlink" else "a switch"
        yield "fabric", f"{spans(set(machine.switch_links))} {link}s from each GPU into {switch}"
    if machine.links:
        widths = spans({width for _, _, width in machine.links})
        yield "fabric", f"{plural(len(machine.links), 'pair')} with direct {link}s, {widths} a pair"
    if machine.lists_links:
        yield f"one {link}", f"{machine.link_bandwidth:g} GB/s, {machine.link_latency:g} us"
    else:
        yield "fabric", "unknown" if machine.links_are_unknown else "no NVLink or xGMI"


def _gpus(gpus: list[int]) -> str:
    return f"GPUs {spans(gpus)}" if len(gpus) > 1 else f"GPU {spans(gpus)}"


def _link_table(topology: Topology) -> list[str]:
    """The first node's links, unless they are all alike or too many to read."""
    ranks = topology.node_ranks[0] if topology.node_ranks else range(topology.ranks)
    if len(ranks) > _MAX_TABLE_RANKS:
        return []
    cells = {pair: _cell(topology, *pair) for pair in permutations(ranks, 2)}
    if len(set(cells.values())) < 2:
        return []
    rows = [["", *map(str, ranks)]]
    rows += ([str(src), *(cells.get((src, dst), "-") for dst in ranks)] for src in ranks)
    relayed = "R: through other GPUs, " if "R" in cells.values() else ""
    legend = f"Links from row to column ({relayed}P: by PCIe, N: by the network, .: none)"
    return ["", legend, *("".join(f" {cell:>3}" for cell in row) for row in rows)]


def _cell(topology: Topology, src: int, dst: int) -> str:
    if not topology.link(src, dst):
        return "."
    if wiring_of(topology).relays(src, dst):
        return "R"
    kind = route_wires(topology, src, dst)[0].kind
    return {"pcie": "P", "network": "N"}.get(kind, f"{topology.link(src, dst):g}")
