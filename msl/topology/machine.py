"""A real machine as figures: what a machine file holds, and what the importers find."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from msl.diagnostics import ArgumentError, Diagnostic, Site, plural, script_site
from msl.topology.topology import NETWORK_LATENCY, UNIT_BANDWIDTH, UNIT_LATENCY

CALIBRATED, ROUGHLY_FITTED, UNCALIBRATED = "calibrated", "roughly fitted", "uncalibrated"
PROTOCOLS = "Simple", "LL", "LL128"


class ProtocolCosts(NamedTuple):
    """Times are in microseconds, and rates are one threadblock's, in GB/s of payload."""

    launch: float
    """For each call."""
    overhead: float
    """For each piece that a threadblock sends, receives or forwards."""
    hop: float
    """Added to a route's own latency."""
    network_hop: float
    """Added again if the route leaves the node."""
    send_rate: float
    recv_rate: float
    least_bytes: float
    """What the threads move in one pass; fewer bytes take just as long."""


class Segment(NamedTuple):
    """From `start` bytes up, a call takes `latency` plus its size over `rate`."""

    start: int
    latency: float
    rate: float


class Calibration(NamedTuple):
    status: str
    source: str
    runtime: str
    """The target that the timings were taken on."""
    ranks: int
    """The GPUs of one node that they were taken on."""
    least_call: float
    """The interval at which the host can issue calls."""
    wait: float
    """For an operation that waits for other threadblocks."""
    local_overhead: float
    local_rate: float
    """Of operands read, in a local copy or reduce."""
    link_efficiency: float
    network_efficiency: float
    protocols: Mapping[str, ProtocolCosts]
    stock: Mapping[str, tuple[Segment, ...]] = {}
    """For each collective, a curve fitted to the stock library's times on those GPUs."""

    def as_table(self) -> dict[str, Any]:
        """The keys and values of a machine file."""
        table = self._asdict()
        del table["protocols"], table["stock"]
        table |= {name: costs._asdict() for name, costs in self.protocols.items()}
        return table | ({"stock": dict(self.stock)} if self.stock else {})


MAX_NICS = 1024
MAX_WIDTH = 1024
NETWORK_KEYS = "nics", "nic_bandwidth", "network_latency"

_NVIDIA_ARCHITECTURES = {80: "sm_70", 108: "sm_80", 114: "sm_90", 132: "sm_90"}
_NVIDIA_ARCHITECTURES |= {148: "sm_100", 152: "sm_100"}
"""By the number of multiprocessors, for the GPUs that have NVLink."""

_FIRST_MULTICAST_CAPABILITY = 90

Status = Literal["source", "unconfirmed", "assumed", "unknown"]


class Origin(NamedTuple):
    """Where a figure comes from, or why it is missing."""

    status: Status
    text: str


class Nic(NamedTuple):
    """A network port, and the GPUs that send through it. `bandwidth` overrides the machine's."""

    name: str
    gpus: tuple[int, ...]
    bandwidth: float | None = None
    numa: int | None = None


class MachineSpec(NamedTuple):
    """`nodes` equal nodes. The fields are a machine file's keys, in GB/s and microseconds."""

    name: str
    gpus: int
    summary: str = ""
    nodes: int = 1
    multiprocessors: int | None = None
    architecture: str | None = None
    fabric: str | None = None
    switch_links: tuple[int, ...] = ()
    links: tuple[tuple[int, int, int], ...] = ()
    link_bandwidth: float | None = None
    link_latency: float | None = None
    pcie_bandwidth: float | None = None
    pcie_latency: float | None = None
    pcie_switches: tuple[tuple[int, ...], ...] = ()
    numa: tuple[int, ...] = ()
    nics: tuple[Nic, ...] = ()
    nic_bandwidth: float | None = None
    network_latency: float | None = None
    calibration: Calibration | None = None
    origins: Mapping[str, Origin] = {}

    def noting(self, key: str, status: Status, text: str, value: Any = None) -> "MachineSpec":
        """This machine with an origin for `key`, and with `value` for it if one is given."""
        changes: dict[str, Any] = {} if value is None else {key: value}
        return self._replace(origins={**self.origins, key: Origin(status, text)}, **changes)

    @property
    def known_architecture(self) -> str | None:
        """`architecture`, or as much of it as the fabric and the multiprocessors give away."""
        if self.architecture:
            return self.architecture
        if self.fabric == "nvlink":
            return _NVIDIA_ARCHITECTURES.get(self.multiprocessors or 0, "sm")
        return "gfx" if self.fabric == "xgmi" else None

    @property
    def has_multicast(self) -> bool | None:
        """Whether all GPUs are on an NVSwitch and are sm_90 or later; None if that is not known."""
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
    def lists_links(self) -> bool:
        return bool(self.links) or any(self.switch_links)

    @property
    def links_are_unknown(self) -> bool:
        origins = (self.origins.get(key) for key in ("fabric", "switch_links", "links"))
        return any(origin and origin.status == "unknown" for origin in origins)

    def completed(self) -> "MachineSpec":
        """This machine with each missing figure that routes need filled in, and marked assumed."""
        machine = self
        if not self.nics and self.nodes > 1:
            shared = (Nic("NIC", tuple(range(self.gpus))),)
            machine = machine.noting("nics", "assumed", "none listed; one for all GPUs", shared)
        if self.fabric and self.gpus > 1 and not (self.lists_links or self.links_are_unknown):
            reason = (
                f"the fabric is {self.fabric}, but none of its links is given for routes to use"
            )
            machine = machine.noting("links", "unknown", reason)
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
                machine = machine.noting(key, "assumed", f"not stated; as for {like}", value)
        return machine


def bad_topology(problem: str, site: Site | None, *details: str) -> ArgumentError:
    """An error in a machine's description. Its line is not quoted, as it may be in any encoding."""
    where = site or script_site()
    return ArgumentError(
        Diagnostic("bad-topology", problem, where, details, quotes_source=not site)
    )


def printable(text: str) -> str:
    """`text` without what a terminal would act on."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


def with_nics(
    machine: MachineSpec, nics: Sequence[Nic], distances: Sequence[Sequence[int]], source: str
) -> MachineSpec:
    """The choice is the source's only if each GPU has one nearest NIC."""
    chosen = _assigned(nics, distances)
    if tied := sum(row.count(min(row)) > 1 for row in distances):
        reason = f"several NICs are equally near {plural(tied, 'GPU')}; shared out by bandwidth"
        return machine.noting("nics", "assumed", reason, chosen)
    return machine.noting("nics", "source", source, chosen)


def _assigned(nics: Sequence[Nic], distances: Sequence[Sequence[int]]) -> tuple[Nic, ...]:
    """Gives each GPU, of its nearest NICs by `distances[gpu][nic]`, that with most to spare."""
    users: list[list[int]] = [[] for _ in nics]
    for gpu in sorted(range(len(distances)), key=lambda gpu: min(distances[gpu])):
        costs = [
            (distance, (len(gpus) + 1) / (nic.bandwidth or 1))
            for distance, gpus, nic in zip(distances[gpu], users, nics, strict=True)
        ]
        users[costs.index(min(costs))].append(gpu)
    return tuple(nic._replace(gpus=tuple(sorted(g))) for nic, g in zip(nics, users, strict=True))
