"""What is known of a machine's speed: the simulator's constants, and the stock library's times."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from msl.support.protocols import PROTOCOLS
from msl.topology.plan_costs import PlanCosts

CALIBRATED, ROUGHLY_FITTED, UNCALIBRATED = "calibrated", "roughly fitted", "uncalibrated"
STATUSES = CALIBRATED, ROUGHLY_FITTED, UNCALIBRATED
"""How far constants can be trusted, from the most to the least."""


class ProtocolCosts(NamedTuple):
    """The simulator's constants for one protocol.

    Times are in microseconds. Rates are those of one threadblock, in GB/s of payload.
    """

    launch: float
    """The time to start each call."""
    overhead: float
    """The time for each piece that a threadblock sends, receives or forwards."""
    hop: float
    """The time that is added to a route's own latency."""
    network_hop: float
    """The time that is also added if the route leaves the node."""
    send_rate: float
    recv_rate: float
    least_bytes: float
    """The bytes that the threads move in one pass; fewer bytes take just as long."""


class Segment(NamedTuple):
    """One piece of a curve that gives the time of a call by its size.

    From `start` bytes up, a call takes `latency` microseconds plus its size over `rate` GB/s.
    """

    start: int
    latency: float
    rate: float


class Calibration(NamedTuple):
    """The simulator's constants for a machine, and the timings that they were fitted to."""

    status: str
    source: str
    runtime: str
    """The target that the timings were taken on."""
    ranks: int
    """The GPUs of one node that they were taken on."""
    least_call: float
    """The shortest interval at which the host can issue calls."""
    wait: float
    """The extra time of an operation that waits for other threadblocks."""
    local_overhead: float
    local_rate: float
    """The GB/s at which a local copy or reduce reads its operands."""
    link_efficiency: float
    network_efficiency: float
    protocols: Mapping[str, ProtocolCosts]
    stock: Mapping[str, tuple[Segment, ...]] = {}
    """For each collective, a curve fitted to the stock library's times on those GPUs."""
    caveat: str = ""
    """Why the times that these constants give must not be set against the stock library's."""
    timed_protocols: tuple[str, ...] = tuple(PROTOCOLS)
    """Those for which `status` holds. Any other is uncalibrated."""

    def as_table(self) -> dict[str, Any]:
        """The keys and values of a machine file."""
        table = _without_defaults(self)
        del table["protocols"]
        table.pop("stock", None)
        table |= {name: costs._asdict() for name, costs in self.protocols.items()}
        if self.stock:
            table["stock"] = dict(self.stock)
        return table


class NetworkCosts(NamedTuple):
    """What a network adds to its wires' own figures, for the baseline and the simulator alike."""

    status: str
    """How far the simulator's times of MSCCL XML on this network can be trusted."""
    source: str
    latency: float
    """The microseconds that the host's software and the NICs add to a message's way."""
    message: float
    """The microseconds for which each message keeps its NIC busy, whatever its size."""
    efficiency: float
    """The share of a NIC's bandwidth that is usable between two nodes."""
    connection_rate: float
    """The GB/s that a single connection reaches."""
    cross_rail_rate: float
    """The same, if the two NICs have different places in their nodes."""
    eager_bytes: float
    rendezvous: float
    """The further latency of a message of more than `eager_bytes`."""
    ring_step: float
    """The microseconds between the steps of the stock library's ring, once its FIFOs are full."""
    ramp: float
    """How slowly the stock library's allreduce nears its full bandwidth as the size grows."""
    alltoall_peer: float
    """The microseconds that the stock library's alltoall spends on each peer in another node."""
    alltoall_efficiency: float
    """The share of a NIC's bandwidth that it uses."""
    timed_protocols: tuple[str, ...] = ("Simple",)
    """Those for which `status` holds. All programs with published times across nodes use Simple."""


def _without_defaults(costs: Calibration | NetworkCosts) -> dict[str, Any]:
    defaults = costs._field_defaults.items()
    return {key: value for key, value in costs._asdict().items() if (key, value) not in defaults}


def protocols_with_evidence(costs: Calibration | NetworkCosts) -> tuple[str, ...]:
    return () if costs.status == UNCALIBRATED else costs.timed_protocols


class StockCurve(NamedTuple):
    """The stock library's times for one collective on `ranks` GPUs, in `nodes` nodes together.

    `times` has (bytes, microseconds) by rising size, with straight lines in between. `is_local`
    says that they were measured on this very cluster, and not on another of its kind.
    """

    collective: str
    nodes: int
    ranks: int
    source: str
    is_local: bool
    times: tuple[tuple[int, float], ...]


class MeasuredFile(NamedTuple):
    """The times that one file of a bundle took on this cluster, which the tuner holds it to.

    Sizes are bytes as nccl-tests prints them, and the file served `min_bytes` to `max_bytes`.
    `times` has (bytes, measured microseconds, predicted ones) by rising size. It is empty for a
    file that was left without a time by a run that failed.
    """

    collective: str
    nodes: int
    ranks: int
    target: str
    inplace: bool
    algorithm: str
    """The name that a bundle's manifest gives it."""
    min_bytes: int
    max_bytes: int
    times: tuple[tuple[int, float, float], ...]


class Timings(NamedTuple):
    """The tables of a machine file that hold fitted or measured times. Each may be missing."""

    calibration: Calibration | None = None
    plan_costs: PlanCosts | None = None
    network_costs: NetworkCosts | None = None
    stock: tuple[StockCurve, ...] = ()
    measured: tuple[MeasuredFile, ...] = ()

    def as_tables(self) -> dict[str, Any]:
        """The keys and values of a machine file."""
        return {
            "calibration": self.calibration.as_table() if self.calibration else None,
            "plan_costs": self.plan_costs._asdict() if self.plan_costs else None,
            "network_costs": _without_defaults(self.network_costs) if self.network_costs else None,
            "stock": [curve._asdict() for curve in self.stock],
            "measured": [file._asdict() for file in self.measured],
        }
