"""What the simulator needs of a back end's timing model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from msl.simulator.results import LinkLoad, Timeline
from msl.topology.topology import Wire


class Timing(NamedTuple):
    """The `time` and the `floor` at each size, as a TimingModel has them, of a file not built."""

    time: Callable[[int], float]
    floor: Callable[[int], float]


class TimingModel(ABC):
    """Predicts the calls of one file on one topology, without verifying the file.

    Sizes are in bytes, as nccl-tests reports them. Times are in microseconds.
    """

    wires: list[Wire]
    """The wires that the file's data crosses."""
    finds_every_hang = True
    """Whether a call that gets a time is sure not to deadlock, even in a file that can."""
    borrowing: str | None = None
    """Says whose constants stand in, on a machine that has none of its own."""

    @property
    @abstractmethod
    def calibration(self) -> str:
        """`calibrated`, `roughly fitted` or `uncalibrated`, for this file on this machine."""

    @abstractmethod
    def time(self, size: int) -> float:
        """The time of a call; infinite if the call hangs."""

    @abstractmethod
    def floor(self, size: int) -> float:
        """A time that `time` is never below, found without simulating."""

    @abstractmethod
    def copies(self) -> Callable[[int], Timing]:
        """Gives the timing of any number of instances, if each is a plain copy of this file.

        Copies keep time with each other, so each wire has more flows, of less data each. The
        function is small: it does not keep the file in memory.
        """

    @abstractmethod
    def limit(self, size: int) -> str:
        """What holds a call back, or why it hangs, in words."""

    @abstractmethod
    def timeline(self, size: int) -> Timeline:
        """When each operation runs, in a call that does not hang."""

    @abstractmethod
    def link_loads(self, size: int) -> tuple[LinkLoad, ...]:
        """The load on each of `wires`, the busiest first."""
