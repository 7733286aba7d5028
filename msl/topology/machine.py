"""The description of a real machine: what a machine file holds, and what the importers find."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from msl.diagnostics import ArgumentError, bad_call, file_error
from msl.topology.timings import Timings
from msl.topology.topology import NETWORK_LATENCY, UNIT_BANDWIDTH, UNIT_LATENCY, Taper

ERROR_CODE = "bad-topology"
MAX_NICS = 1024
MAX_WIDTH = 1024
NETWORKS = "infiniband", "roce", "efa", "slingshot"
"""The kinds of network that have a profile of fitted costs."""

_NVIDIA_ARCHITECTURES = {80: "sm_70", 108: "sm_80", 114: "sm_90", 132: "sm_90"}
_NVIDIA_ARCHITECTURES |= {148: "sm_100", 152: "sm_100"}
"""The architectures of the GPUs that have NVLink, by their number of multiprocessors."""

_FIRST_MULTICAST_CAPABILITY = 90

Status = Literal["source", "unconfirmed", "assumed", "unknown"]


class Origin(NamedTuple):
    """The source of one value of a machine, or the reason that the value is missing."""

    status: Status
    text: str


class Nic(NamedTuple):
    """A network port, and the GPUs that send through it.

    `bandwidth` overrides the machine's `nic_bandwidth`. `pcie_bandwidth` is the GB/s from each of
    its GPUs to it, and overrides the machine's on that path.
    """

    name: str
    gpus: tuple[int, ...]
    bandwidth: float | None = None
    numa: int | None = None
    pcie_bandwidth: float | None = None


class MachineSpec(NamedTuple):
    """A machine of `nodes` equal nodes.

    The fields are a machine file's keys. Bandwidths are in GB/s, and latencies in microseconds.
    """

    name: str
    gpus: int
    summary: str = ""
    nodes: int = 1
    multiprocessors: int | None = None
    architecture: str | None = None
    multicast: bool | None = None
    fabric: str | None = None
    switch_links: tuple[int, ...] = ()
    links: tuple[tuple[int, int, int], ...] = ()
    routed: bool = False
    link_bandwidth: float | None = None
    link_latency: float | None = None
    pcie_bandwidth: float | None = None
    pcie_latency: float | None = None
    pcie_switches: tuple[tuple[int, ...], ...] = ()
    numa: tuple[int, ...] = ()
    nics: tuple[Nic, ...] = ()
    nic_bandwidth: float | None = None
    network_latency: float | None = None
    network: str | None = None
    nodes_per_leaf: int | None = None
    oversubscription: float | None = None
    timings: Timings = Timings()
    origins: Mapping[str, Origin] = {}

    def with_origin(self, key: str, status: Status, text: str, value: Any = None) -> "MachineSpec":
        """This machine with an origin for `key`, and with `value` for it if one is given."""
        changes: dict[str, Any] = {} if value is None else {key: value}
        return self._replace(origins={**self.origins, key: Origin(status, text)}, **changes)

    @property
    def known_architecture(self) -> str | None:
        """`architecture`, or as much of it as the fabric and the multiprocessors imply."""
        if self.architecture:
            return self.architecture
        if self.fabric == "nvlink":
            return _NVIDIA_ARCHITECTURES.get(self.multiprocessors or 0, "sm")
        return "gfx" if self.fabric == "xgmi" else None

    @property
    def has_multicast(self) -> bool | None:
        """`multicast`, or else whether all GPUs are on an NVSwitch and are sm_90 or later.

        It is None if that is not known.
        """
        if self.multicast is not None:
            return self.multicast
        architecture = self.known_architecture or ""
        capability = architecture.removeprefix("sm_")
        is_too_old = capability.isdigit() and int(capability) < _FIRST_MULTICAST_CAPABILITY
        if is_too_old or architecture.startswith("gfx"):
            return False
        if not any(self.switch_links):
            return None if self.links_are_unknown else False
        if not all(self.switch_links):
            return False
        return True if self.fabric == "nvlink" and capability.isdigit() else None

    @property
    def taper(self) -> Taper | None:
        if self.nodes_per_leaf is None or self.oversubscription is None:
            return None
        return Taper(self.nodes_per_leaf, self.oversubscription)

    def with_taper(self, taper: Taper | None) -> "MachineSpec":
        """This machine with another taper, to which the old one's origins do not apply."""
        nodes_per_leaf, oversubscription = taper or (None, None)
        origins = {key: each for key, each in self.origins.items() if key not in Taper._fields}
        return self._replace(
            nodes_per_leaf=nodes_per_leaf, oversubscription=oversubscription, origins=origins
        )

    @property
    def lists_links(self) -> bool:
        return bool(self.links) or any(self.switch_links)

    @property
    def links_are_unknown(self) -> bool:
        origins = (self.origins.get(key) for key in ("fabric", "switch_links", "links"))
        return any(origin and origin.status == "unknown" for origin in origins)

    def completed(self) -> "MachineSpec":
        """This machine with an assumed default for each missing value that routes need."""
        machine = self
        if not self.nics and self.nodes > 1:
            shared = (Nic("NIC", tuple(range(self.gpus))),)
            machine = machine.with_origin(
                "nics", "assumed", "none listed; one for all GPUs", shared
            )
        if self.fabric and self.gpus > 1 and not (self.lists_links or self.links_are_unknown):
            reason = (
                f"the fabric is {self.fabric}, but none of its links is given for routes to use"
            )
            machine = machine.with_origin("links", "unknown", reason)
        has_fabric = bool(self.links or self.switch_links)
        has_pcie = self.pcie_bandwidth != 0
        lacks_speed = any(nic.bandwidth is None for nic in machine.nics)
        for key, needed, value, like in (
            ("link_bandwidth", has_fabric, UNIT_BANDWIDTH, "an NVLink of a V100, A100 or H100"),
            ("link_latency", has_fabric, UNIT_LATENCY, "an NVLink of a V100"),
            ("pcie_bandwidth", has_pcie, 32.0, "PCIe 4.0 x16"),
            ("pcie_latency", has_pcie, 1.0, "a typical PCIe hop"),
            ("nic_bandwidth", lacks_speed, 25.0, "a 200 Gb/s port"),
            ("network_latency", bool(machine.nics), NETWORK_LATENCY, "InfiniBand between V100s"),
        ):
            if needed and getattr(machine, key) is None:
                machine = machine.with_origin(key, "assumed", f"not stated; as for {like}", value)
        return machine


def bad_topology(
    problem: str, file: str | None = None, line: int = 0, *details: str
) -> ArgumentError:
    """An error in a machine's description: in `file`, or without one, at the script's line."""
    if file is None:
        return bad_call(ERROR_CODE, problem, *details)
    return file_error(ERROR_CODE, problem, file, line, *details)
