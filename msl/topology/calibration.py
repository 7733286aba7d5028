"""The constants that the simulator needs beyond a machine's wires: a machine file's last table."""

from collections.abc import Mapping
from typing import Any, NamedTuple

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
