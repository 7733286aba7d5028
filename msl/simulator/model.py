"""One schedule on one machine: its predicted time, and all that is reported with it."""

from functools import cached_property
from math import inf

from msl.ir.collectives import COLLECTIVES
from msl.ir.schedule import NEEDS_FUSED_KERNEL
from msl.ir.selection import placements, why_not_selected
from msl.simulator.baseline import baseline
from msl.simulator.bounds import Bound, lower_bound
from msl.simulator.limits import limiting_resource, link_loads
from msl.simulator.placed import Placed
from msl.simulator.results import Prediction, Timeline
from msl.simulator.timeline import timed_operations
from msl.sources import Loaded
from msl.topology import Topology
from msl.topology.calibration import CALIBRATED, ROUGHLY_FITTED

ELEMENT_BYTES = 4
_HARMLESS_TO_DATA = "load", "deadlock"


class Simulator:
    """Sizes are bytes as nccl-tests prints them, and times are microseconds."""

    def __init__(self, loaded: Loaded, topology: Topology) -> None:
        self.loaded, self.topology = loaded, topology
        self.placed = Placed(
            loaded.schedule, loaded.execution().operations, loaded.target, topology
        )

    def time(self, size: int) -> float:
        """Infinite if the call hangs."""
        return self.placed.time(size)

    def floor(self, size: int) -> float:
        """A time that `time` is never below, found without simulating."""
        return self.placed.floor(size)

    def predict(self, size: int, element_bytes: int = ELEMENT_BYTES) -> Prediction:
        loaded, name = self.loaded, self.placed.collective
        time = self.time(size)
        algbw = size / time / 1e3 if time < inf else None
        stock = baseline(name, self.topology, size, loaded.target)
        has_stock = stock.time_us < inf
        call = self.placed.call_bytes(size)
        return Prediction(
            file=loaded.name,
            bytes=size,
            time_us=time if time < inf else None,
            algbw=algbw,
            busbw=algbw and algbw * bus_factor(name, self.topology.ranks),
            bound_us=self.bound and self.bound.time_us(size),
            baseline_us=stock.time_us if has_stock else None,
            baseline=stock.name if has_stock else None,
            limit=limiting_resource(self.placed, size),
            not_selected=why_not_selected(loaded.schedule, loaded.target, call, element_bytes),
            calibration=self.calibration,
        )

    def timeline(self, size: int) -> Timeline | None:
        """None if the call hangs."""
        if (time := self.time(size)) == inf:
            return None
        return Timeline(
            size,
            time,
            limiting_resource(self.placed, size),
            self.placed.cut(size).iterations,
            *timed_operations(self.placed, self.loaded.execution().sender, size),
            link_loads(self.placed, size),
        )

    def default_sizes(self) -> list[int]:
        """Powers of two from 1 KiB to 1 GiB, each raised to a size that divides into the chunks."""
        unit = ELEMENT_BYTES * self.placed.chunks_in_size
        return sorted({-(-(1 << power) // unit) * unit for power in range(10, 31)})

    @cached_property
    def bound(self) -> Bound | None:
        """None for a custom collective, and for a file that does not compute its own."""
        loaded, name = self.loaded, self.placed.collective
        is_wrong = any(fault.code not in _HARMLESS_TO_DATA for fault in loaded.faults)
        if name not in COLLECTIVES or is_wrong or self.topology.ranks == 1:
            return None
        collective = loaded.schedule.collective
        if collective is None:
            data = loaded.verifier.data(placements(loaded.schedule, loaded.target)[0])
            if data is None:
                return None
            collective = data.collective
        pcie = any(wire.kind == "pcie" for wire in self.placed.routes.wires)
        return lower_bound(name, self.topology, root=collective.root or 0, pcie=pcie)

    @cached_property
    def calibration(self) -> str:
        """The machine's status, lowered for what its timings did not cover."""
        costs, target = self.placed.prices.calibration, self.loaded.target
        cannot_run = (
            not target.runs_fused_steps and NEEDS_FUSED_KERNEL[self.placed.operations.type].any()
        )
        if costs.status == CALIBRATED and (target.name != costs.runtime or cannot_run):
            return ROUGHLY_FITTED
        return costs.status


def bus_factor(collective: str, ranks: int) -> float:
    """Bus bandwidth over algorithm bandwidth, as nccl-tests defines it."""
    if collective in ("broadcast", "reduce") or collective not in COLLECTIVES:
        return 1.0
    return (ranks - 1) / ranks * (2 if collective == "allreduce" else 1)
