"""The PCI tree of NCCL's topology XML: where a device is, and the path from one to another."""

import re
from math import inf
from typing import NamedTuple

from msl.support.safe_xml import Element, line_of
from msl.topology.machine import MAX_WIDTH
from msl.topology.nics import Link, Path

CPU_CLASS = "0x068001"

ONE_SWITCH, SEVERAL_SWITCHES, ONE_CPU, TWO_CPUS, TWO_HOSTS = range(5)
"""The distances between two devices, by what lies between them."""

_PLANNED_PCIE_SHARE = 0.75  # NCCL plans 12 GB/s for 16 lanes of 8 GT/s
_POWER9_NVLINK_BANDWIDTH = 25.0
_BROADCOM = 0x1000


class BadElement(Exception):
    """A problem with one element of the file."""

    def __init__(self, problem: str, element: Element) -> None:
        super().__init__(problem)
        self.problem = problem
        self.line = line_of(element)


def attribute(element: Element, key: str) -> str:
    """An attribute's value in lower case; empty if it is absent."""
    return (element.get(key) or "").strip().lower()


def integer(element: Element, key: str, maximum: int) -> int | None:
    """An attribute's value; None if it is absent or negative, which is how NCCL writes unknown."""
    word = attribute(element, key)
    if not re.fullmatch(r"(-?[0-9]{1,12})?", word) or int(word or 0) > maximum:
        problem = f"{key}={word[:40]!r} of <{element.tag}> is not an integer up to {maximum:,}"
        raise BadElement(problem, element)
    return int(word) if word and int(word) >= 0 else None


def hexadecimal(element: Element, key: str) -> int | None:
    """The value of an identifier such as `vendor`; None if it is absent or is no number."""
    word = attribute(element, key)
    return int(word, 16) if re.fullmatch(r"(0x)?[0-9a-f]{1,32}", word) else None


class PciNode(NamedTuple):
    """A `pci` element: a switch or a device, with its link towards the CPU."""

    element: Element
    bus: str
    slot: tuple[Element | None, str | Element]
    """What identifies that link. The functions of one card share it."""
    bandwidth: float
    """The GB/s of that link, or 0 if the file does not say."""
    is_inner: bool
    """Whether it is only a part of the switch above it."""
    linked_switches: frozenset[str]
    """The bus ids of the switches to which a `pcilink` leads."""


class Position(NamedTuple):
    """A device's place: its CPU, and the PCI nodes from there down to the device itself."""

    host: int
    numa: int | None
    chain: tuple[PciNode, ...]
    between_cpus: float
    """The GB/s that NCCL plans from this CPU to another."""
    cpu_link: Link | None
    """A GPU's C2C link or NVLinks to the CPU, which it uses in place of PCIe."""

    @property
    def bus(self) -> str:
        return self.chain[-1].bus if self.chain else ""

    @property
    def own_bandwidth(self) -> float:
        """The GB/s of the link at the device itself, or 0 if the file does not say."""
        if self.cpu_link:
            return self.cpu_link.bandwidth
        return self.chain[-1].bandwidth if self.chain else 0


class PciTree:
    """The positions of the devices in one file. Hosts are numbered in order of appearance."""

    def __init__(self, root: Element) -> None:
        hashes = (attribute(cpu, "host_hash") for cpu in root.iter("cpu"))
        self._hosts = {key: host for host, key in enumerate(dict.fromkeys(filter(None, hashes)))}
        self._nodes = {pci: _pci_node(pci) for pci in root.iter("pci")}
        self.host_count = max(1, len(self._hosts))
        self._numa_stride = 1 + max(
            (integer(cpu, "numaid", 1 << 16) or 0 for cpu in root.iter("cpu")), default=0
        )
        if self.host_count * self._numa_stride > 1 + (1 << 16):
            raise BadElement("the hosts have too many NUMA nodes between them", root)

    def position(self, element: Element) -> Position:
        above = [element, *element.iterancestors()]
        chain = tuple(self._nodes[pci] for pci in reversed(above) if pci.tag == "pci")
        cpu = next(element.iterancestors("cpu"), None)
        if cpu is None:
            return Position(0, None, chain, inf, _cpu_link(element))
        host = self._hosts.get(attribute(cpu, "host_hash"), 0)
        numa = integer(cpu, "numaid", 1 << 16)
        if numa is not None:
            numa += host * self._numa_stride  # every host has a node 0
        return Position(host, numa, chain, _bandwidth_between_cpus(cpu), _cpu_link(element))


def shared_nodes(first: Position, second: Position) -> int:
    """The number of PCI nodes that are above both devices."""
    shared = 0
    for mine, theirs in zip(first.chain, second.chain, strict=False):
        if mine is not theirs:
            break
        shared += 1
    return shared


def path_between(gpu: Position, device: Position) -> Path:
    """The path from a GPU up the tree, only as far as it must, and down to a device of its host."""
    shared = shared_nodes(gpu, device)
    climbed, descended = gpu.chain[shared:], device.chain[shared:]
    if shared:
        switches = [node for node in climbed[:-1] + descended[:-1] if not node.is_inner]
        distance = SEVERAL_SWITCHES if switches else ONE_SWITCH
    elif shortcut := _below_linked_switches(gpu, device):
        distance, (climbed, descended) = SEVERAL_SWITCHES, shortcut
    else:
        distance = ONE_CPU if gpu.numa == device.numa else TWO_CPUS
    up, down = _links(climbed, "up"), _links(descended, "down")
    if distance >= ONE_CPU and gpu.cpu_link:
        up = (gpu.cpu_link,)
    planned = _PLANNED_PCIE_SHARE * min((link.bandwidth for link in up + down), default=inf)
    if distance == TWO_CPUS:
        planned = min(planned, gpu.between_cpus)
    return Path(distance, planned, shared, up, down)


def _links(nodes: tuple[PciNode, ...], direction: str) -> tuple[Link, ...]:
    known = (node for node in nodes if node.bandwidth and not node.is_inner)
    return tuple(Link((node.slot, direction), node.bandwidth) for node in known)


def _below_linked_switches(
    gpu: Position, device: Position
) -> tuple[tuple[PciNode, ...], tuple[PciNode, ...]] | None:
    """The parts of the two chains below a pair of switches that a `pcilink` joins, if any."""
    for depth, switch in enumerate(gpu.chain, 1):
        if switch.linked_switches:
            for other_depth, other in enumerate(device.chain, 1):
                if other.bus in switch.linked_switches:
                    return gpu.chain[depth:], device.chain[other_depth:]
    return None


def _pci_node(pci: Element) -> PciNode:
    bus, parent = attribute(pci, "busid"), pci.getparent()
    is_card = bus and pci.find("pci") is None and pci.find("gpu") is None
    slot = parent, bus.partition(".")[0] if is_card else pci
    linked = frozenset(attribute(link, "target") for link in pci.iterchildren("pcilink"))
    is_inner = parent is not None and _is_inner_switch(pci, parent)
    return PciNode(pci, bus, slot, _pcie_bandwidth(pci), is_inner, linked)


def _pcie_bandwidth(pci: Element) -> float:
    """GB/s, or 0 if the file does not say. The generations below 8 GT/s send 10 bits a byte."""
    match = re.match(r"([1-9]\d{0,2}(?:\.\d)?)\d*\s*gt/s", attribute(pci, "link_speed"))
    rate = float(match[1]) if match else 0
    lanes = integer(pci, "link_width", 1024)
    if lanes == 0:  # the kernel did not know, and NCCL takes the usual width
        lanes = 16
    return rate * (lanes or 0) / (8 if rate >= 8 else 10)


def _is_inner_switch(pci: Element, parent: Element) -> bool:
    """Whether both are one Broadcom PEX switch, which shows itself as two levels."""
    makers = {
        hexadecimal(each, key) for each in (pci, parent) for key in ("vendor", "subsystem_vendor")
    }
    if makers != {_BROADCOM}:
        return False
    levels = [
        (hexadecimal(each, "device"), (hexadecimal(each, "subsystem_device") or 0) >> 12)
        for each in (parent, pci)
    ]
    return levels in ([(0xC010, 0xA), (0xC010, 0xA)], [(0xC030, 0), (0xC030, 1)])


def _cpu_link(gpu: Element) -> Link | None:
    bandwidth = 0.0
    for link in gpu.iterchildren("c2c", "nvlink"):
        count = integer(link, "count", MAX_WIDTH) or 0
        if link.tag == "c2c":
            bandwidth += count * (integer(link, "bw", 10**6) or 0) / 1000
        elif attribute(link, "tclass") == CPU_CLASS:
            bandwidth += count * _POWER9_NVLINK_BANDWIDTH
    return Link(gpu, bandwidth) if bandwidth else None


def _bandwidth_between_cpus(cpu: Element) -> float:
    """The GB/s that NCCL plans between two sockets of this kind of CPU."""
    vendor, architecture = attribute(cpu, "vendor"), attribute(cpu, "arch")
    if vendor == "genuineintel":
        model = integer(cpu, "modelid", 1 << 16) if attribute(cpu, "familyid") == "6" else 0
        generations = (0xCF, 40.0), (0x8F, 22.0), (0x55, 10.0), (0, 6.0)
        return next(bandwidth for first, bandwidth in generations if (model or 0) >= first)
    if vendor == "authenticamd":
        return 16.0
    return {"arm64": 6.0, "ppc64": 32.0}.get(architecture, inf)
