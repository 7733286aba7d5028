"""One schedule on one machine: its predicted time, and all that is reported with it."""

from collections.abc import Sequence
from functools import cached_property
from math import inf, lcm

from msl.backends.msccl.targets import placements, why_not_selected
from msl.ir.collectives import COLLECTIVES, bus_factor
from msl.ir.schedule import NEEDS_FUSED_KERNEL
from msl.loader.sources import Loaded
from msl.simulator.baseline import baseline
from msl.simulator.bounds import Bound, lower_bound
from msl.simulator.limits import limiting_resource
from msl.simulator.placed import Placed
from msl.simulator.results import Prediction, Timeline
from msl.simulator.timeline import timeline_of
from msl.topology import Topology
from msl.topology.machine import CALIBRATED, ROUGHLY_FITTED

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
            not_selected=self._not_selected(size, element_bytes),
            doubt=self.doubt,
            calibration=self.calibration,
        )

    def timeline(self, size: int) -> Timeline | None:
        """None if the call hangs."""
        if self.time(size) == inf:
            return None
        return timeline_of(self.placed, self.loaded.execution().sender, size)

    def default_sizes(self) -> list[int]:
        return default_sizes([self], ELEMENT_BYTES)

    @cached_property
    def doubt(self) -> str | None:
        """Why the file may not run, or not compute its collective, whatever the size."""
        loaded = self.loaded
        for fault in loaded.faults:
            if fault.code != "deadlock":
                return f"faulty on {loaded.target.name}: {fault.diagnostic.message}"
        for hazard in loaded.hazards(self.topology):
            if hazard.diagnostic.code == "resident-threadblocks" and self.topology.multiprocessors:
                blocks, resident = self.placed.most_blocks, self.placed.resident_blocks
                crowd = f"{blocks} threadblocks on {resident} multiprocessors"
                return f"may hang: {crowd} may not all be resident"
        return None

    def _not_selected(self, size: int, element_bytes: int) -> str | None:
        schedule, target, blocks = (
            self.loaded.schedule,
            self.loaded.target,
            self.placed.blocks_in_size,
        )
        if schedule.coll in target.uncalled:
            return f"no {schedule.coll} call on {target.name} looks for a file"
        if size % blocks:
            return f"it does not divide among {blocks} ranks"
        return why_not_selected(schedule, target, size // blocks, element_bytes)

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


def default_sizes(simulators: Sequence[Simulator], element_bytes: int) -> list[int]:
    """Powers of two from 1 KiB to 1 GiB, each raised until it divides into every file's chunks."""
    unit = element_bytes * lcm(*(each.placed.chunks_in_size for each in simulators))
    return sorted({-(-(1 << power) // unit) * unit for power in range(10, 31)})
