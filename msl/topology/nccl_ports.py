"""Finds the network ports in NCCL's topology XML.

A dump has a `net` element for each interface that NCCL found. Several of them can stand for one
port, and those of containers and bridges stand for none.
"""

import re
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from msl.diagnostics import plural, printable
from msl.support.safe_xml import Element
from msl.topology.machine import MAX_NICS, MachineSpec
from msl.topology.nccl_tree import (
    TWO_HOSTS,
    BadElement,
    PciTree,
    Position,
    attribute,
    hexadecimal,
    integer,
    path_between,
)
from msl.topology.nics import DEFAULT_PORT_BANDWIDTH, Path, Port, network_of_device, with_nics

_NETWORK_CLASS = "0x02"
_ETHERNET_CLASS = "0x0200"
_INFINIBAND_CLASS = "0x0207"
_AMAZON = 0x1D0F
_MELLANOX = 0x15B3
_CASSINI = 0x17DB, 0x0501

_UNKNOWN_SPEED = 1.25
"""The GB/s that NCCL takes for an interface that states none, and that a veth states."""
_TO_ANOTHER_HOST = Path(TWO_HOSTS, planned_bandwidth=0.0)
_MAX_MEGABITS = 10**7
_PORT_SHARE_OF_SLOT = 25 / 32  # 200 Gb/s on 16 lanes of 16 GT/s, and likewise in each generation

_INTERNAL_INTERFACE = re.compile(
    r"lo$|br-|docker|veth|virbr|vnet|vmnet|vboxnet|cni|cali|cilium|flannel|weave|kube|lxc|lxd"
    r"|podman|tun|tap|vxlan|genev|dummy|nodelocal|tailscale|wg\d|zt|usb\d|idrac|bmc"
)
_BONDED_INTERFACE = re.compile(r"bond|team")
_RDMA_DEVICE = re.compile(r"mlx\d_|hfi\d|irdma|cxi\d|rdmap|roce|bnxt_re|ionic_")


class _Interface(NamedTuple):
    """A `net` element, or in a hint file the `pci` element of a NIC."""

    element: Element
    name: str
    position: Position
    bandwidth: float | None

    @property
    def is_rdma(self) -> bool:
        """NCCL numbers an RDMA device's ports from 1, and gives a socket interface port 0."""
        port = integer(self.element, "port", 1 << 30)
        return bool(_RDMA_DEVICE.match(self.name)) if port is None else port > 0

    @property
    def parent(self) -> str:
        """The interface that a VLAN or an alias stands on, or else this one's own name."""
        return re.split("[.:@]", self.name)[0]

    @property
    def is_device(self) -> bool:
        """Whether it is hardware, and not something that the kernel may have built on hardware."""
        return bool(self.position.chain) or self.is_rdma

    @property
    def has_own_speed(self) -> bool:
        """Only an interface that stands on real ports reports more than a veth does."""
        return (self.bandwidth or 0) > _UNKNOWN_SPEED

    @property
    def identity(self) -> Hashable:
        """What the listings of one port have in common. For NCCL, it is the GUID and the port."""
        host, element = self.position.host, self.element
        if element.tag == "pci":
            return element
        if not self.is_device:
            return host, self.parent
        # A socket's GUID is only its number, and each rank numbers the interfaces that it sees.
        guid = hexadecimal(element, "guid")
        if guid and (self.is_rdma or str(guid) != attribute(element, "dev")):
            return host, guid, attribute(element, "port")
        return host, self.name, attribute(element, "dev"), attribute(element, "port")


def with_network(
    machine: MachineSpec, root: Element, tree: PciTree, gpus: Sequence[Position], source: str
) -> MachineSpec:
    """`machine` with the NICs of the file, for GPUs at the positions `gpus`."""
    nets = list(root.iter("net"))
    elements = nets or [pci for pci in root.iter("pci") if _is_nic(pci)]
    if len(elements) > MAX_NICS:
        raise BadElement(f"the file has more than {MAX_NICS:,} network ports", root)
    listed = _used_by_nccl([_interface(element, tree) for element in elements])
    interfaces, assumptions = _without_virtual(listed)
    if not interfaces:
        reason = "the file lists only virtual interfaces" if listed else "the file lists no NIC"
        return machine.with_origin("nics", "unknown", reason)
    listings: dict[Hashable, list[_Interface]] = {}
    for interface in interfaces:
        listings.setdefault(interface.identity, []).append(interface)
    if any(len({each.name for each in same}) > 1 for same in listings.values()):
        assumptions.append("interfaces with the same GUID and port, or parent, are one port")
    if any(_megabits(interface.element) >= _MAX_MEGABITS for interface in interfaces):
        assumptions.append("a speed of 10 Tb/s or more is read as kb/s")
    if {gpu.host for gpu in gpus} - {interface.position.host for interface in interfaces}:
        assumptions.append("hosts that list no port use those of the others")
    if unstated := [interface for interface in interfaces if interface.bandwidth is None]:
        machine = _with_assumed_speed(machine, unstated)
    ports = [_port(same, tree.host_count) for same in listings.values()]
    paths = [[_best_path(gpu, same) for same in listings.values()] for gpu in gpus]
    return with_nics(machine, ports, paths, source, assumptions)


def _is_nic(pci: Element) -> bool:
    if pci_class := attribute(pci, "class"):
        return pci_class.startswith(_NETWORK_CLASS)
    return hexadecimal(pci, "vendor") == _MELLANOX and pci.find("pci") is None


def _megabits(element: Element) -> int:
    return integer(element, "speed", 10**10) or 0


def _interface(element: Element, tree: PciTree) -> _Interface:
    position, megabits = tree.position(element), _megabits(element)
    if megabits >= _MAX_MEGABITS:  # some plugins for Slingshot report kb/s
        megabits //= 1000
    name = printable((element.get("name") or "").strip() or position.bus or "NIC")[:80]
    return _Interface(element, name, position, megabits / 8000 if megabits >= 8 else None)


def _used_by_nccl(interfaces: list[_Interface]) -> list[_Interface]:
    """The interfaces that carry collectives. A fused device such as `a+b` replaces its members."""
    has_numbers = any(attribute(each.element, "dev") for each in interfaces)
    used = [
        each
        for each in interfaces
        if "0" not in (attribute(each.element, "net"), attribute(each.element, "keep"))
        and (attribute(each.element, "dev") or not has_numbers)
    ]
    fused = {
        (each.position.host, member)
        for each in used
        if "+" in each.name
        for member in each.name.split("+")
    }
    return [each for each in used if (each.position.host, each.name) not in fused]


def _without_virtual(interfaces: list[_Interface]) -> tuple[list[_Interface], list[str]]:
    """The interfaces that are ports of their own, and what was assumed in picking them."""
    hosts: dict[int, list[_Interface]] = {}
    for each in interfaces:
        hosts.setdefault(each.position.host, []).append(each)
    kept = [port for listed in hosts.values() for port in _ports_of_host(listed)]
    assumptions = []
    if left_out := len(interfaces) - len(kept):
        assumptions.append(f"{plural(left_out, 'virtual interface')} left out")
    if not all(each.is_device for each in kept):
        assumptions.append("an interface on no PCI device has the speed that it reports")
    return kept, assumptions


def _ports_of_host(listed: list[_Interface]) -> list[_Interface]:
    """The devices and bonds, and any other interface that shows a port which is not listed."""
    names = {each.name for each in listed}
    listed = [each for each in listed if each.parent == each.name or each.parent not in names]

    def is_real(each: _Interface) -> bool:
        return each.is_device or bool(_BONDED_INTERFACE.match(each.name))

    def is_internal(each: _Interface) -> bool:
        return bool(_INTERNAL_INTERFACE.match(each.name))

    # A bridge or a VLAN, whatever it is called, reports the speed of the port under it.
    real_speeds = {each.bandwidth for each in listed if is_real(each)}
    if ports := [
        each
        for each in listed
        if is_real(each)
        or (each.has_own_speed and each.bandwidth not in real_speeds and not is_internal(each))
    ]:
        return ports
    stand_ins = [each for each in listed if each.has_own_speed or not is_internal(each)]
    if not stand_ins:
        return []
    fastest = max(stand_ins, key=lambda each: each.bandwidth or _UNKNOWN_SPEED)
    return [each for each in stand_ins if each.identity == fastest.identity]


def _with_assumed_speed(machine: MachineSpec, unstated: list[_Interface]) -> MachineSpec:
    slots = [each.position.chain[-1].bandwidth for each in unstated if each.position.chain]
    if all(attribute(each.element, "speed") for each in unstated):
        speed, reason = _UNKNOWN_SPEED, "a port reports no speed; 10 Gb/s, as NCCL takes it"
    elif any(slots):
        speed = max(slots) * _PORT_SHARE_OF_SLOT
        reason = f"the ports' speed is unknown; {speed * 8:g} Gb/s would suit their PCIe slots"
    else:
        speed, reason = DEFAULT_PORT_BANDWIDTH, "the ports' speed is unknown; as for 200 Gb/s"
    return machine.with_origin("nic_bandwidth", "assumed", reason, speed)


def _port(listings: list[_Interface], host_count: int) -> Port:
    first = listings[0]
    name = first.name if host_count == 1 else f"{first.name} of host {first.position.host}"
    is_on_one_node = len({each.position.numa for each in listings}) == 1
    numa = first.position.numa if is_on_one_node else None
    return Port(name, first.bandwidth, numa, _network(first))


def _best_path(gpu: Position, listings: list[_Interface]) -> Path:
    """The path to the listing of a port that is nearest to `gpu`."""
    if gpu.host != listings[0].position.host:
        return _TO_ANOTHER_HOST
    paths = (path_between(gpu, each.position) for each in listings)
    return min(paths, key=lambda path: (path.distance, -path.planned_bandwidth))


def _network(interface: _Interface) -> str | None:
    """The kind of network behind a port. It is None for sockets, whatever they run over."""
    is_hint = interface.element.tag == "pci"
    if not (is_hint or interface.is_rdma or network_of_device(interface.name) == "efa"):
        return None
    named = network_of_device(interface.name)
    if named in ("efa", "slingshot") or not interface.position.chain:
        return named
    card = interface.position.chain[-1].element
    vendor, device = hexadecimal(card, "vendor"), hexadecimal(card, "device") or 0
    if vendor == _AMAZON:
        return "efa" if device >> 4 == 0xEFA else None
    if (vendor, device) == _CASSINI:
        return "slingshot"
    pci_class = attribute(card, "class")
    if pci_class.startswith(_INFINIBAND_CLASS):
        return "infiniband"
    is_roce = pci_class.startswith(_ETHERNET_CLASS) and interface.name.startswith("mlx")
    return "roce" if is_roce else named
