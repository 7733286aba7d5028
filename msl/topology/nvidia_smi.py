"""The machine that the text of `nvidia-smi topo -m` describes."""

import re
from itertools import combinations

from msl.diagnostics import bad_call
from msl.topology.links import Topology
from msl.topology.machine import Machine, Nic, Status
from msl.topology.machines import without_pcie
from msl.topology.nic_choice import with_nics
from msl.topology.smi_table import AFFINITIES, NUMA_AFFINITY, Table, read_table

_SOURCE = "nvidia-smi topo -m"
_DISTANCES = {"PIX": 1, "PXB": 2, "PHB": 3, "NODE": 4, "SYS": 5}
_NVLINKS_OF_A_GPU = 18
_FEWEST_SWITCH_LINKS = 6  # a V100's, in a DGX-2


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
    return _with_nics(machine, table)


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
    could_be_switch = (len(links) > 1 or max(ports) >= _FEWEST_SWITCH_LINKS) and all(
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
    rows, titles = [row.trailing for row in table.rows], table.titles
    # An empty cell leaves no word, so only a full row says which word is in which column.
    is_full = all(len(words) >= len(titles or AFFINITIES) for words in rows)
    cpus = [words[0] if words else "" for words in rows]
    are_cpus = is_full or all(re.search("[-,]", word) for word in cpus)
    status: Status = "source" if is_full else "assumed"
    stated = []
    if titles is None and are_cpus:
        stated = [word for words in rows for word in words[1:2]]
    elif titles and NUMA_AFFINITY in titles and is_full:
        stated = [words[titles.index(NUMA_AFFINITY)] for words in rows]
    if len(stated) == machine.gpus and all(re.fullmatch(r"[0-9]{1,4}", word) for word in stated):
        reason = _SOURCE if is_full else "no header; the column after the CPU lists"
        return machine.noting("numa", status, reason, tuple(map(int, stated)))
    if any(re.match(r"\d+[-,]\d", word) for word in stated):
        return machine.noting("numa", "unknown", "NUMA Affinity gives a GPU several nodes")
    groups = list(dict.fromkeys(cpus))
    if are_cpus and len(groups) > 1 and all(group[:1].isdigit() for group in groups):
        reason = "one node for each list under CPU Affinity"
        return machine.noting("numa", "assumed", reason, tuple(map(groups.index, cpus)))
    if any(rows) and not are_cpus:
        return machine.noting(
            "numa", "unknown", "an affinity cell is empty, and it is unclear which"
        )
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


def _with_nics(machine: Machine, table: Table) -> Machine:
    first, numa = machine.gpus, machine.numa
    distances = [[_DISTANCES.get(cell, 0) for cell in row.cells[first:]] for row in table.rows]
    nics = []
    for name, column in zip(table.nics, zip(*distances, strict=True), strict=True):
        is_placed = numa and min(column) < _DISTANCES["SYS"]
        nics.append(Nic(name, (), numa=numa[column.index(min(column))] if is_placed else None))
    return with_nics(machine, nics, distances, _SOURCE)


def _ask_driver() -> str:
    import subprocess

    try:
        return subprocess.check_output(["nvidia-smi", "topo", "-m"], text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        problem = f"`nvidia-smi topo -m` failed ({error}); pass its text to nvlink_only()"
        raise bad_call("bad-topology", problem) from None
