"""Writes a topology as a machine file."""

import json
from itertools import combinations
from typing import Any

from msl.diagnostics import bad_call
from msl.support.inputs import MAX_TEXT_BYTES
from msl.support.protocols import PROTOCOLS
from msl.topology.machine import ERROR_CODE, MAX_WIDTH, MachineSpec, Nic, bad_topology
from msl.topology.machine_file import VERSION
from msl.topology.physical import MachineTopology
from msl.topology.timings import Timings
from msl.topology.topology import (
    NETWORK_LATENCY,
    UNIT_BANDWIDTH,
    UNIT_LATENCY,
    CopiesWiring,
    HubWiring,
    Topology,
    Wiring,
    wiring_of,
)

_LINE_WIDTH = 88


def machine_file_text(topology: Topology) -> str:
    """The machine file that `load_topology` reads back with the same links and values."""
    machine = topology.machine if isinstance(topology, MachineTopology) else _as_machine(topology)
    lines = ["# Bandwidths are GB/s in each direction, and latencies are microseconds."]
    lines.append(f"version = {VERSION}")
    for key in MachineSpec._fields[: MachineSpec._fields.index("timings")]:
        value, origin = getattr(machine, key), machine.origins.get(key)
        if key == "switch_links" and len(set(value)) == 1:
            value = value[0]
        if origin and origin.status == "unknown":
            lines.append(f"{key} = {{ unknown = {_toml(origin.text)} }}")
        elif origin:
            lines.append(
                f"{key} = {{ value = {_toml(value)}, {origin.status} = {_toml(origin.text)} }}"
            )
        elif key not in MachineSpec._field_defaults or value != MachineSpec._field_defaults[key]:
            lines.append(f"{key} = {_toml(value)}")
    text = "\n".join(lines) + "\n" + timings_text(machine.timings)
    if len(text.encode()) > MAX_TEXT_BYTES:
        raise bad_topology(f"{topology.name} has too many links for a machine file")
    return text


def timings_text(timings: Timings) -> str:
    """The tables that end a machine file, each after an empty line."""
    given = timings.as_tables()
    calibration = given["calibration"] or {}
    inner = {key: calibration.pop(key, None) for key in (*PROTOCOLS, "stock")}
    tables = [
        ("[calibration]", calibration),
        *((f"[calibration.{key}]", table) for key, table in inner.items()),
        *((f"[{key}]", given[key]) for key in ("plan_costs", "network_costs")),
        *(("[[stock]]", curve) for curve in given["stock"]),
        *(("[[measured]]", file) for file in given["measured"]),
    ]
    return "".join(
        f"\n{title}\n" + "".join(f"{key} = {_toml(value)}\n" for key, value in table.items())
        for title, table in tables
        if table
    )


def _toml(value: Any) -> str:
    """A value as TOML, with a long list wrapped to several items on each line."""
    if isinstance(value, Nic):
        given = [(key, each) for key, each in value._asdict().items() if each is not None]
        return "{ " + ", ".join(f"{key} = {_toml(each)}" for key, each in given) + " }"
    if isinstance(value, str | bool):
        return json.dumps(value, ensure_ascii=False)  # without control characters, TOML agrees
    if not isinstance(value, tuple):
        return repr(value).removesuffix(".0")
    items = [_toml(item) for item in value]
    if len(short := ", ".join(items)) < _LINE_WIDTH // 2:
        return f"[{short}]"
    per_line = max(1, _LINE_WIDTH // (max(map(len, items)) + 2))
    rows = (", ".join(items[n : n + per_line]) for n in range(0, len(items), per_line))
    return "[\n" + "".join(f"    {row},\n" for row in rows) + "]"


def _as_machine(topology: Topology) -> MachineSpec:
    """A generated topology, with the nominal values that its graph has."""
    wiring = wiring_of(topology)
    machine = MachineSpec(topology.name[:200], topology.ranks, fabric="link", pcie_bandwidth=0.0)
    machine = machine._replace(link_bandwidth=UNIT_BANDWIDTH, link_latency=UNIT_LATENCY)
    if isinstance(wiring, CopiesWiring) and wiring.uplinks:
        uplinks = wiring.uplinks
        nics = tuple(
            Nic(each.nic, tuple(g for g, u in enumerate(uplinks) if u == each), each.to_network)
            for each in dict.fromkeys(uplinks)
        )
        machine = machine._replace(
            name=machine.name.removeprefix(f"{wiring.copies}x"),
            gpus=wiring.local.ranks,
            nodes=wiring.copies,
            nics=nics,
            network_latency=NETWORK_LATENCY,
        )
        wiring = wiring.local
    machine = machine.with_taper(topology.taper)._replace(routed=wiring.is_routed)
    if isinstance(wiring, HubWiring):
        return machine._replace(switch_links=(1,) * machine.gpus)
    return machine._replace(links=_direct_links(wiring, topology.name))


def _direct_links(wiring: Wiring, name: str) -> tuple[tuple[int, int, int], ...]:
    links = []
    for first, second in combinations(range(wiring.ranks), 2):
        if wiring.relays(first, second) and wiring.relays(second, first):
            continue
        there, back = wiring.path(first, second), wiring.path(second, first)
        if not there and not back:
            continue
        width = min(there[0].width, MAX_WIDTH) if there else 0
        plain = [("link", width * UNIT_BANDWIDTH)]
        if any([(wire.kind, wire.bandwidth) for wire in way] != plain for way in (there, back)):
            problem = f"a machine file cannot describe the link {first}-{second} of {name}"
            advice = "convert the node alone, and edit its nodes and nics"
            raise bad_call(ERROR_CODE, problem, advice)
        links.append((first, second, width))
    return tuple(links)
