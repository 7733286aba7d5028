"""Predicts the time of a file on a machine: the calls behind `mslc simulate`."""

import os
from collections.abc import Iterable, Sequence
from functools import cached_property
from math import inf, lcm

from msl.backends.msccl.hazards import default_target
from msl.backends.msccl.targets import placements, why_not_selected
from msl.bounds.lower_bound import Bound, lower_bound
from msl.diagnostics import bad_call
from msl.ir.collectives import COLLECTIVES, bus_factor
from msl.ir.schedule import NEEDS_FUSED_KERNEL
from msl.loader.sources import Loaded, Source, load_schedule
from msl.simulator.baseline import baseline
from msl.simulator.fifo import Placed
from msl.simulator.results import Prediction, Timeline
from msl.simulator.timeline import limiting_resource, timeline_of, trace_text
from msl.support.inputs import is_schedule
from msl.support.units import checked_integer, format_size
from msl.topology import Topology
from msl.topology.load import MachineLike, as_topology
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
                blocks, resident = self.placed.peak_threadblocks, self.placed.resident_blocks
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


MAX_SIZE = 1 << 50


def simulate(
    source: Source,
    topology: MachineLike,
    sizes: Iterable[int] | None = None,
    *,
    target: str | None = None,
    arguments: Sequence[str] = (),
    element_bytes: int = ELEMENT_BYTES,
) -> list[Prediction]:
    """Predicts the time of a schedule at each size, in bytes as nccl-tests prints them.

    `source` is XML, a script, a library name, a Program or a compiled file. `element_bytes` only
    decides which sizes divide into its chunks.
    """
    simulator = _simulator(source, topology, target, arguments)
    element = checked_integer(element_bytes, "element_bytes", minimum=1)
    chosen = (
        default_sizes([simulator], element) if sizes is None else [checked_size(s) for s in sizes]
    )
    return [simulator.predict(size, element) for size in chosen]


def timeline_trace(
    source: Source,
    topology: MachineLike,
    size: int,
    *,
    target: str | None = None,
    arguments: Sequence[str] = (),
) -> str:
    """The predicted timeline of one call, as JSON that Perfetto opens."""
    return traced([_simulator(source, topology, target, arguments)], checked_size(size))


def load_all(
    sources: Sequence[Source],
    target: str | None,
    arguments: Sequence[str],
    machine: Topology | None,
) -> list[Loaded]:
    """`arguments` go to each script and library algorithm, so XML can stand beside those.

    Without `target`, the runtime that the machine runs is tried first.
    """
    runs = [isinstance(s, str | os.PathLike) and not is_schedule(os.fspath(s)) for s in sources]
    if arguments and not any(runs):
        problem = f"only scripts and library algorithms take arguments: {' '.join(arguments)}"
        raise bad_call("bad-argument", problem)
    runtime = default_target(machine) if machine else None
    usual = runtime.name if runtime else None
    return [
        load_schedule(source, target, arguments if takes else (), preferred=usual, topology=machine)
        for source, takes in zip(sources, runs, strict=True)
    ]


def _simulator(
    source: Source, topology: MachineLike, target: str | None, arguments: Sequence[str]
) -> Simulator:
    machine = as_topology(topology)
    return Simulator(load_all([source], target, arguments, machine)[0], machine)


def traced(simulators: Sequence[Simulator], size: int) -> str:
    timelines = []
    for simulator in simulators:
        if (timeline := simulator.timeline(size)) is None:
            problem = f"{simulator.loaded.name} hangs at {format_size(size)}, so it has no timeline"
            raise bad_call("deadlock", problem)
        timelines.append((simulator.loaded, timeline))
    return trace_text(timelines)


def checked_size(size: object) -> int:
    if (number := checked_integer(size, "a size", minimum=1)) > MAX_SIZE:
        raise bad_call("limit", f"{number:,} bytes are over the limit of {format_size(MAX_SIZE)}")
    return number
