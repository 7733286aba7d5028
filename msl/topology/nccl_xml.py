"""Imports a machine from NCCL's or RCCL's topology XML.

The file is either a dump, which has a `gpu` element for each GPU, or a cloud's hint file, which has
only the PCI tree.
"""

import re
from collections import Counter
from itertools import pairwise
from typing import NamedTuple

from msl.diagnostics import MslError, plural, printable
from msl.support.inputs import line_at
from msl.support.safe_xml import Element, line_of, parse_xml
from msl.support.units import MAX_RANKS
from msl.topology.machine import ERROR_CODE, MAX_NICS, MAX_WIDTH, MachineSpec, Nic, bad_topology
from msl.topology.nics import with_nics

_SOURCE = "the topology XML"
_GPU_CLASSES = "0x03", "0x1200"
_COMPUTE_CLASSES = "0x0302", "0x1200"
_VGA_CLASS = "0x0300"
_NIC_CLASSES = "0x0200", "0x0207"
_NVSWITCH_CLASS = "0x068000"
_XGMI_BANDWIDTHS = {"gfx90a": 50.0, "gfx942": 64.0}
_NVLINK_BANDWIDTHS = {"70": 25.0, "80": 25.0, "90": 25.0, "100": 50.0}


class _BadElement(Exception):
    """A problem with one element of the file."""

    def __init__(self, problem: str, element: Element) -> None:
        super().__init__(problem)
        self.problem = problem
        self.line = line_of(element)


class _PciPosition(NamedTuple):
    """A device's position: its NUMA node, and the `pci` elements from the CPU down to it."""

    numa: int | None
    chain: list[Element]

    def distance(self, other: "_PciPosition") -> int:
        """A number that is lower the more of the PCI tree the two devices share."""
        shared = sum(a is b for a, b in zip(self.chain, other.chain, strict=False))
        return -shared if shared else int(self.numa != other.numa)


def read_nccl_xml(text: str, file: str, name: str) -> MachineSpec:
    """The machine in `text`, called `name`."""
    root = _parsed(text, file)
    try:
        return _machine(root, name)
    except _BadElement as bad:
        raise bad_topology(bad.problem, file, bad.line) from None


def _parsed(text: str, file: str) -> Element:
    """The root element, without any shell prompt that was pasted above or below it."""
    if "<!ENTITY" in text:
        raise bad_topology("topology XML may not define entities", file)
    start = re.search(r"<(?:!--|system\b)" if "<system" in text else r"<\w", text)
    first = start.start() if start else 0
    last = text.rfind("</system>")
    body = text[first : last + len("</system>")] if last >= 0 else text[first:]
    blank_lines = "\n" * text.count("\n", 0, first)  # these keep the line numbers
    try:
        return parse_xml(blank_lines + body, file, ERROR_CODE)
    except MslError:
        end = text.find("</system>")
        if end >= 0 and (second := text.find("<system", end)) >= 0:
            problem = "a second topology dump starts here; keep that of one node"
            raise bad_topology(problem, file, line_at(text, second)) from None
        raise


def _machine(root: Element, name: str) -> MachineSpec:
    if root.tag != "system":
        raise _BadElement(f"topology XML has the root <system>, not <{root.tag[:40]}>", root)
    if len({cpu.get("host_hash") for cpu in root.iter("cpu")} - {None}) > 1:
        raise _BadElement("this dump covers several hosts; give that of one, and join copies", root)
    dumped = list(root.iter("gpu"))
    listed = dumped or _of_class(root, _GPU_CLASSES)
    gpus = listed
    if not dumped and _of_class(root, _COMPUTE_CLASSES):  # then VGA is the server's console
        gpus = [pci for pci in listed if not _attribute(pci, "class").startswith(_VGA_CLASS)]
    if not 0 < len(gpus) <= MAX_RANKS:
        raise _BadElement(f"the file has {len(gpus):,} GPUs; it needs 1 to {MAX_RANKS:,}", root)
    machine = _numbered(MachineSpec(name, len(gpus)), gpus)
    places = [_place(gpu) for gpu in gpus]
    if dumped:
        machine = _with_links(machine, gpus)
    else:
        machine = _with_class_assumptions(machine, listed, gpus)
        machine = machine.with_origin(
            "fabric", "unknown", "a hint file lists no NVLink or xGMI links"
        )
    # For an NVIDIA GPU, `sm` is the compute capability instead.
    counts = [_integer(gpu, "sm", 1 << 16) if gpu.get("gcn") else None for gpu in gpus]
    if all(counts):
        machine = machine.with_origin(
            "multiprocessors", "source", _SOURCE, min(filter(None, counts))
        )
    else:
        machine = machine.with_origin("multiprocessors", "unknown", "the file does not count them")
    if architecture := _architecture(gpus[0]):
        machine = machine.with_origin("architecture", "source", _SOURCE, architecture)
    return _with_nics(_with_pcie(machine, places), root, places)


def _architecture(gpu: Element) -> str | None:
    """Such as `sm_90` or `gfx942`. The bare number of an old RCCL dump shows only the maker."""
    if gcn := _attribute(gpu, "gcn").partition(":")[0].lower():
        return gcn if re.fullmatch(r"gfx[0-9a-f]+", gcn) else "gfx"
    capability = _attribute(gpu, "sm")
    return f"sm_{capability}" if re.fullmatch(r"\d{2,3}", capability) else None


def _with_class_assumptions(
    machine: MachineSpec, listed: list[Element], gpus: list[Element]
) -> MachineSpec:
    """Records what was assumed in picking a hint file's GPUs by their PCI classes."""
    assumptions = []
    if left_out := len(listed) - len(gpus):
        assumptions.append(f"{plural(left_out, 'VGA controller')} left out")
    if len({_attribute(gpu, "class")[:6] for gpu in gpus}) > 1:
        assumptions.append("their PCI classes differ, so some may not be GPUs")
    status, text = machine.origins["gpus"]
    return machine.with_origin(
        "gpus", "assumed" if assumptions else status, "; ".join([text, *assumptions])
    )


def _of_class(root: Element, classes: tuple[str, ...]) -> list[Element]:
    return [pci for pci in root.iter("pci") if _attribute(pci, "class").startswith(classes)]


def _attribute(element: Element, key: str) -> str:
    """An attribute's value in lower case; empty if it is absent."""
    return (element.get(key) or "").strip().lower()


def _integer(element: Element, key: str, maximum: int) -> int | None:
    """An attribute's value; None if it is absent or negative, which is how NCCL writes unknown."""
    word = _attribute(element, key)
    if not re.fullmatch(r"(-?[0-9]{1,12})?", word) or int(word or 0) > maximum:
        problem = f"{key}={word[:40]!r} of <{element.tag}> is not an integer up to {maximum:,}"
        raise _BadElement(problem, element)
    return int(word) if word and int(word) >= 0 else None


def _place(element: Element) -> _PciPosition:
    above = [element, *element.iterancestors()]
    numa = next((_integer(cpu, "numaid", 1 << 16) for cpu in above if cpu.tag == "cpu"), None)
    return _PciPosition(numa, [pci for pci in reversed(above) if pci.tag == "pci"])


def _bus(element: Element) -> str:
    chain = _place(element).chain
    return _attribute(chain[-1], "busid") if chain else ""


def _numbered(machine: MachineSpec, gpus: list[Element]) -> MachineSpec:
    """Sorts `gpus` in place by rank, and records in the machine how they were numbered."""
    ranks = {gpu: _integer(gpu, "rank", 1 << 30) for gpu in gpus}
    if None in ranks.values():
        gpus.sort(key=_bus)
        return machine.with_origin("gpus", "assumed", "their ranks are unknown; numbered by bus id")
    gpus.sort(key=lambda gpu: ranks[gpu] or 0)
    for before, gpu in pairwise(gpus):
        if ranks[before] == ranks[gpu]:
            raise _BadElement(f"two GPUs have rank {ranks[gpu]}", gpu)
    if ranks[gpus[-1]] != len(gpus) - 1:
        return machine.with_origin("gpus", "assumed", "the file's ranks are renumbered from 0")
    return machine.with_origin("gpus", "source", _SOURCE)


def _with_links(machine: MachineSpec, gpus: list[Element]) -> MachineSpec:
    rank_at = {_bus(gpu): rank for rank, gpu in enumerate(gpus)}
    ports = [0] * len(gpus)  # each GPU's links to an NVSwitch
    counts = Counter[tuple[int, int]]()  # the direct links from one GPU to another
    strays = 0  # links to any other device
    fabric = None
    for rank, gpu in enumerate(gpus):
        for link in gpu.iterchildren("nvlink", "xgmi"):
            count = _integer(link, "count", MAX_WIDTH)
            peer = rank_at.get(_attribute(link, "target"))
            if count is None:
                raise _BadElement(f"<{link.tag}> has no count", link)
            fabric = link.tag
            if _attribute(link, "tclass") == _NVSWITCH_CLASS:
                ports[rank] += count
            elif peer is None or peer == rank:
                strays += count
            elif count:
                counts[rank, peer] += count
            if max(ports[rank], counts[rank, peer or 0]) > MAX_WIDTH:
                raise _BadElement(f"this GPU has more than {MAX_WIDTH:,} links to one place", link)
    if strays:
        text = f"{strays} links to devices that are not among the file's GPUs are left out"
        machine = machine.with_origin("fabric", "assumed", text, fabric)
    if not (any(ports) or counts):
        return machine
    if any(ports):
        machine = machine.with_origin("switch_links", "source", _SOURCE, tuple(ports))
    widths = {(min(p), max(p)): min(n, counts[p[::-1]] or n) for p, n in counts.items()}
    links = tuple((*pair, width) for pair, width in sorted(widths.items()))
    if any(count != counts[pair[::-1]] for pair, count in counts.items()):
        machine = machine.with_origin(
            "links", "assumed", "ends disagree; the lesser count given", links
        )
    elif links:
        machine = machine.with_origin("links", "source", _SOURCE, links)
    model = _attribute(gpus[0], "gcn" if fabric == "xgmi" else "sm").partition(":")[0]
    if speed := (_XGMI_BANDWIDTHS | _NVLINK_BANDWIDTHS).get(model):
        reason = (
            f"not stated; the vendor's value for {model if fabric == 'xgmi' else 'sm_' + model}"
        )
        machine = machine.with_origin("link_bandwidth", "assumed", reason, speed)
    return machine._replace(fabric=fabric)


def _with_pcie(machine: MachineSpec, places: list[_PciPosition]) -> MachineSpec:
    numa = tuple(place.numa for place in places)
    if None in numa:
        machine = machine.with_origin("numa", "unknown", "the file gives no NUMA nodes")
    else:
        machine = machine.with_origin("numa", "source", _SOURCE, numa)
    under: dict[Element, list[int]] = {}
    for rank, place in enumerate(places):
        if place.chain:
            under.setdefault(place.chain[0], []).append(rank)
    if switches := tuple(tuple(ranks) for ranks in under.values() if len(ranks) > 1):
        machine = machine.with_origin("pcie_switches", "source", _SOURCE, switches)
    slowest = [min(filter(None, map(_pcie_speed, place.chain)), default=0) for place in places]
    speeds = sorted(set(slowest) - {0})
    if len(speeds) > 1:
        reason = f"the GPUs' links differ, from {speeds[0]:g} to {speeds[-1]:g} GB/s; the slowest"
        machine = machine.with_origin("pcie_bandwidth", "assumed", reason, speeds[0])
    elif speeds and 0 in slowest:
        reason = "stated for only some of the GPUs"
        machine = machine.with_origin("pcie_bandwidth", "assumed", reason, speeds[0])
    elif speeds:
        machine = machine.with_origin("pcie_bandwidth", "source", _SOURCE, speeds[0])
    return machine


def _pcie_speed(pci: Element) -> float:
    """GB/s, or 0 if the file does not say. The generations below 8 GT/s send 10 bits a byte."""
    match = re.match(r"([1-9]\d{0,2}(?:\.\d)?)\d*\s*gt/s", _attribute(pci, "link_speed"))
    rate = float(match[1]) if match else 0
    return rate * (_integer(pci, "link_width", 1024) or 0) / (8 if rate >= 8 else 10)


def _with_nics(machine: MachineSpec, root: Element, gpus: list[_PciPosition]) -> MachineSpec:
    ports = list(root.iter("net")) or _of_class(root, _NIC_CLASSES)
    if not ports:
        return machine.with_origin("nics", "unknown", "the file lists no NIC")
    if len(ports) > MAX_NICS:
        raise _BadElement(f"the file has more than {MAX_NICS:,} network ports", root)
    places = [_place(port) for port in ports]
    names = [printable(port.get("name") or _bus(port) or "NIC")[:100] for port in ports]
    if len(set(names)) < len(names):
        names = [f"{name} ({number})" for number, name in enumerate(names)]
    megabits = [_integer(port, "speed", 10**9) or 0 for port in ports]
    nics = [
        Nic(name, (), speed / 8000 if speed >= 8 else None, place.numa)
        for name, speed, place in zip(names, megabits, places, strict=True)
    ]
    if any(nic.bandwidth is None for nic in nics):
        reason = "the ports' speed is unknown; as for 200 Gb/s"
        machine = machine.with_origin("nic_bandwidth", "assumed", reason, 25.0)
    distances = [[gpu.distance(place) for place in places] for gpu in gpus]
    return with_nics(machine, nics, distances, _SOURCE)
