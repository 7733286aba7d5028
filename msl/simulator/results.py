"""What the simulator reports."""

from functools import wraps
from typing import Any, NamedTuple, Self

from msl.ir.columns import Floats, Ints
from msl.topology.topology import Vertex


class LinkLoad(NamedTuple):
    """The traffic on one wire. `busy` is the share of the call for which the wire is full."""

    tail: Vertex
    head: Vertex
    bytes: float
    busy: float
    flows: int
    """The connections that cross it."""


class Timeline(NamedTuple):
    """The predicted course of one call, with a row for each operation in each loop iteration.

    A long call is shown by its first `shown_iterations`, so the rows can end before `time_us`.
    """

    bytes: int
    time_us: float
    limit: str
    iterations: int
    shown_iterations: int
    operation: Ints
    """A row of the operations of the file's Dataflow."""
    last_operation: Ints
    """The same, unless the runtime fuses several operations into this row: then their last."""
    iteration: Ints
    start: Floats
    """When the operation began to move data; before that its threadblock was waiting."""
    end: Floats
    critical: Ints
    """The rows on the critical path, in order of time."""
    links: tuple[LinkLoad, ...]


class Baseline(NamedTuple):
    """What the stock library is predicted to take, and the name of that prediction's source."""

    time_us: float
    name: str
    is_measured: bool = False
    """Whether it rests on times that were measured at such a size, on such a machine."""
    caveat: str = ""
    """Why a file's time on this machine must not be set against it, whatever either rests on."""


class _PredictionFields(NamedTuple):
    """The items of a Prediction."""

    file: str
    bytes: int
    time_us: float | None
    """None if the call hangs."""
    algbw: float | None
    busbw: float | None
    bound_us: float | None
    baseline_us: float | None
    baseline: str | None
    limit: str
    """What holds the call back, in words."""
    not_selected: str | None
    """Why the runtime would leave this size to the stock library."""
    doubt: str | None
    """Why the file may not run, or not compute its collective."""
    calibration: str
    """`calibrated`, `roughly fitted` or `uncalibrated`."""


class Prediction(_PredictionFields):
    """The prediction for one file at one size, in microseconds and GB/s as in nccl-tests.

    `speedup` and `basis` are attributes but not items, so that a program may unpack the tuple.
    """

    speedup: float | None = None
    """Over the baseline; None where a side has no time, or the evidence cannot bear a ratio."""
    basis: str = ""
    """What the two sides rest on, and why there is no speedup if there is none."""

    @wraps(_PredictionFields.__new__)  # type: ignore[misc]  # help() then names the items
    def __new__(
        cls, *items: Any, speedup: float | None = None, basis: str = "", **named: Any
    ) -> Self:
        prediction = super().__new__(cls, *items, **named)
        prediction.speedup, prediction.basis = speedup, basis
        return prediction

    def _asdict(self) -> dict[str, Any]:
        return super()._asdict() | {"speedup": self.speedup, "basis": self.basis}
