"""The machine that the text of `nvidia-smi topo -m` describes."""

import re
from itertools import combinations

from msl.diagnostics import bad_call
from msl.topology.links import Topology
from msl.topology.machine import Machine, Nic
from msl.topology.machines import without_pcie
from msl.topology.nic_choice import assigned
from msl.topology.smi_table import Table, read_table

_SOURCE = "nvidia-smi topo -m"
_DISTANCES = {"PIX": 1, "PXB": 2, "PHB": 3, "NODE": 4, "SYS": 5}
_NVLINKS_OF_A_GPU = 18


def nvlink_only(nvidia_smi_topo: str | None = None) -> Topology:
    """A link of k wherever the text has `NVk`. Without text, it runs `nvidia-smi topo -m`."""
    text = _ask_driver() if nvidia_smi_topo is None else nvidia_smi_topo
    return without_pcie(read_nvidia_smi(text, None, "NVLinkOnly"))


def read_nvidia_smi(text: str, file: str | None, name: str) -> Machine:
    table = read_table(text, file)
    machine = Machine(name, len(table.rows)).noting("gpus", "source", _SOURCE)
    machine = machine.noting("multiprocessors", "unknown", "the text does not name the GPU")
    machine = _with_numa(_with_nvlinks(machine, table), table)
    if switches := _pcie_switches(table, machine.numa):
        machine = machine.noting("pcie_switches", "source", _SOURCE, switches)
    if not table.nics:
        return machine.noting("nics", "unknown", "the text lists no NIC")
    return machine.noting("nics", "source", _SOURCE, _nics(table, machine.numa))


def _with_nvlinks(machine: Machine, table: Table) -> Machine:
    gpus = range(machine.gpus)
    widths = [
        [int(cell[2:]) if cell.startswith("NV") else 0 for cell in row.cells[: machine.gpus]]
        for row in table.rows
    ]
    links = tuple((a, b, widths[a][b]) for a, b in combinations(gpus, 2) if widths[a][b])
    if not links:
        return machine
    machine = machine._replace(fabric="nvlink")
    ports = tuple(map(max, widths))
    could_be_switch = sum(map(bool, ports)) > 2 and all(
        widths[a][b] == min(ports[a], ports[b]) for a, b in combinations(gpus, 2)
    )
    most = max(map(sum, widths))
    if could_be_switch and most > _NVLINKS_OF_A_GPU:
        reason = f"{_SOURCE}; a switch, as direct wiring would take {most} NVLinks a GPU"
        return machine.noting("switch_links", "source", reason, ports)
    if could_be_switch or most > _NVLINKS_OF_A_GPU:
        doubt = f"direct wiring, {most} NVLinks a GPU; a switch would print the same"
        return machine.noting("links", "assumed", doubt, links)
    return machine.noting("links", "source", _SOURCE, links)


def _with_numa(machine: Machine, table: Table) -> Machine:
    cpus, stated = zip(*([*row.trailing, "", ""][:2] for row in table.rows), strict=True)
    numbers = [match for word in stated if (match := re.match(r"\d{1,4}\b", word))]
    if table.has_numa and len(numbers) == machine.gpus:
        return machine.noting("numa", "source", _SOURCE, tuple(int(n[0]) for n in numbers))
    groups = list(dict.fromkeys(cpus))
    if len(groups) > 1 and all(group[:1].isdigit() for group in groups):
        reason = "one node for each list under CPU Affinity"
        return machine.noting("numa", "assumed", reason, tuple(map(groups.index, cpus)))
    return machine.noting("numa", "unknown", "the text gives no NUMA nodes")


def _pcie_switches(table: Table, numa: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    """GPUs near each other, or near one NIC, which shows even where NVLink hides the rest."""
    groups: list[tuple[list[int], set[int]]] = []
    for gpu, row in enumerate(table.rows):
        near = {column for column, cell in enumerate(row.cells) if cell in ("X", "PIX", "PXB")}
        for gpus, devices in groups:
            if near & devices and (not numa or numa[gpu] == numa[gpus[0]]):
                gpus.append(gpu)
                devices |= near
                break
        else:
            groups.append(([gpu], near))
    return tuple(tuple(gpus) for gpus, _ in groups if len(gpus) > 1)


def _nics(table: Table, numa: tuple[int, ...]) -> tuple[Nic, ...]:
    first = len(table.rows)
    distances = [[_DISTANCES.get(cell, 0) for cell in row.cells[first:]] for row in table.rows]
    nics = []
    for name, column in zip(table.nics, zip(*distances, strict=True), strict=True):
        is_placed = numa and min(column) < _DISTANCES["SYS"]
        nics.append(Nic(name, (), numa=numa[column.index(min(column))] if is_placed else None))
    return assigned(nics, distances)


def _ask_driver() -> str:
    import subprocess

    try:
        return subprocess.check_output(["nvidia-smi", "topo", "-m"], text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        problem = f"`nvidia-smi topo -m` failed ({error}); pass its text to nvlink_only()"
        raise bad_call("bad-topology", problem) from None
