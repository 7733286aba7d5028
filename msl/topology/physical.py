"""Works out the links and routes of a real machine from its description."""

from itertools import pairwise
from typing import TYPE_CHECKING

from msl.diagnostics import Diagnostic, Site, plural, printable, warning
from msl.topology.topology import (
    UNIT_BANDWIDTH,
    CopiesWiring,
    Device,
    Taper,
    Topology,
    Uplink,
    Vertex,
    Wire,
    Wiring,
    copies_of,
    set_wiring,
    wiring_of,
)

if TYPE_CHECKING:  # every compile imports this module, and few have a machine
    from msl.topology.machine import MachineSpec

_NETWORK_KEYS = "nics", "nic_bandwidth", "network_latency", "network", *Taper._fields


class MachineTopology(Topology):
    """The topology of a real machine, with the MachineSpec and the file that it came from.

    `link` counts NVLinks or xGMI links, so PCIe and the network are usually fractions.
    """

    def __init__(self, machine: "MachineSpec", file: str | None = None) -> None:
        self.machine = machine = machine.completed()
        self.file = file
        node = _NodeWiring(machine)
        wiring, table = node.with_links()
        whole = Topology(machine.name, table, node_count=1)
        set_wiring(whole, wiring)
        if machine.nodes > 1:
            uplinks, latency = _uplinks(machine), machine.network_latency or 0
            network = CopiesWiring(
                wiring, machine.nodes, uplinks, latency=latency, taper=machine.taper
            )
            remote = min(uplink.to_nic for uplink in uplinks) / node.unit
            whole = copies_of(whole, f"{machine.nodes}x{machine.name}", network, remote)
        super().__init__(whole.name, whole.links, node_count=machine.nodes)
        set_wiring(self, wiring_of(whole))
        self.multiprocessors = machine.multiprocessors
        self.architecture = machine.known_architecture
        self.has_multicast = machine.has_multicast
        self.taper = machine.taper
        self.warnings = _assumption_warnings(machine, file) + _bypassed_switch_warnings(
            machine, file
        )

    def _on_network(self, nodes: int) -> Topology:
        return MachineTopology(self.machine._replace(nodes=self.machine.nodes * nodes), self.file)

    def _with_taper(self, taper: Taper) -> Topology:
        return MachineTopology(self.machine.with_taper(taper), self.file)


class _NodeWiring(Wiring):
    """The wiring of one node: a pair takes its own link, or else the switch, or else PCIe."""

    def __init__(self, machine: "MachineSpec") -> None:
        self.machine = machine
        self.ranks = machine.gpus
        self.unit = machine.link_bandwidth or UNIT_BANDWIDTH
        self._direct = {pair: width for a, b, width in machine.links for pair in ((a, b), (b, a))}
        self._ports = machine.switch_links or (0,) * machine.gpus
        self._switch_of = {
            gpu: Device("switch", f"PCIe switch {number}", 0)
            for number, gpus in enumerate(machine.pcie_switches)
            for gpu in gpus
        }

    def with_links(self) -> tuple[Wiring, list[list[float]]]:
        """This wiring, routed over the fabric if the machine is, and its table of links."""
        gpus = range(self.ranks)
        table = [[self._relative(src, dst) for src in gpus] for dst in gpus]
        if not self.machine.routed:
            return self, table
        from msl.topology.routing import RoutedWiring  # late, as it loads SciPy

        routed = RoutedWiring(self, [[self._width(src, dst) for src in gpus] for dst in gpus])
        return routed, routed.routed_links(table)

    def _width(self, src: int, dst: int) -> int:
        """The fabric's links on a pair's own connection, or on its route by the switch."""
        if src == dst:
            return 0
        return self._direct.get((src, dst)) or min(self._ports[src], self._ports[dst])

    def _relative(self, src: int, dst: int) -> float:
        """The bandwidth of a pair's route, as a multiple of one link's."""
        if src == dst:
            return 0
        pcie = self.machine.pcie_bandwidth
        return self._width(src, dst) or (pcie / self.unit if pcie else 0)

    def path(self, src: int, dst: int) -> list[Wire]:
        machine = self.machine
        kind, latency = machine.fabric or "link", machine.link_latency or 0
        if width := self._direct.get((src, dst)):
            return [Wire(src, dst, kind, width * self.unit, latency, width)]
        if (out := self._ports[src]) and (into := self._ports[dst]):
            switch = Device("switch", "NVSwitch" if kind == "nvlink" else "switch", 0)
            return [
                Wire(src, switch, kind, out * self.unit, latency / 2, out),
                Wire(switch, dst, kind, into * self.unit, latency / 2, into),
            ]
        if not machine.pcie_bandwidth:
            return []
        up, down = self._route_to_cpu(src), self._route_to_cpu(dst)
        if shared := [device for device in up if device in down]:
            up, down = up[: up.index(shared[0]) + 1], down[: down.index(shared[0])]
        return [
            Wire(tail, head, "pcie", machine.pcie_bandwidth, machine.pcie_latency or 0)
            for tail, head in pairwise(up + down[::-1])
        ]

    def _route_to_cpu(self, gpu: int) -> list[Vertex]:
        cpu = Device("cpu", f"CPU {self.machine.numa[gpu] if self.machine.numa else 0}", 0)
        return [gpu, self._switch_of[gpu], cpu] if gpu in self._switch_of else [gpu, cpu]


def _uplinks(machine: "MachineSpec") -> list[Uplink]:
    uplinks = {}
    for nic in machine.nics:
        speed = nic.bandwidth or machine.nic_bandwidth or 0
        to_nic = min(speed, nic.pcie_bandwidth or machine.pcie_bandwidth or speed)
        uplinks.update(dict.fromkeys(nic.gpus, Uplink(nic.name, to_nic, speed)))
    return [uplinks[gpu] for gpu in range(machine.gpus)]


def _bypassed_switch_warnings(machine: "MachineSpec", file: str | None) -> tuple[Diagnostic, ...]:
    """A warning if some pair has a direct link that is narrower than its route by the switch."""
    ports = machine.switch_links or (0,) * machine.gpus
    narrow = [(a, b, width) for a, b, width in machine.links if width < min(ports[a], ports[b])]
    if not narrow:
        return ()
    a, b, width = narrow[0]
    message = f"in {machine.name}, a direct link is assumed to be used in place of a wider switch"
    details = (
        f"GPUs {a} and {b} get a width of {width}, not the switch's {min(ports[a], ports[b])}",
        f"this affects {plural(len(narrow), 'pair')}; take a pair out of links to use the switch",
    )
    return (warning("assumed", message, Site(file) if file else None, *details),)


def _assumption_warnings(machine: "MachineSpec", file: str | None) -> tuple[Diagnostic, ...]:
    """A warning that lists the values in use that are assumed or unknown, if there are any."""
    details = []
    for key in machine._fields:
        status, text = machine.origins.get(key, ("source", ""))
        if status in ("assumed", "unknown") and (machine.nodes > 1 or key not in _NETWORK_KEYS):
            value = getattr(machine, key)
            to_be = f" to be {value:g}" if isinstance(value, int | float) else ""
            details.append(f"{key} is {status}{to_be}: {printable(text)}")
    if not details:
        return ()
    remedy = "to correct these, write a machine file with `mslc topo MACHINE -o FILE` and edit it"
    message = f"the description of {machine.name} leaves some values open"
    return (warning("assumed", message, Site(file) if file else None, *details, remedy),)
