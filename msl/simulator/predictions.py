"""The calls behind `mslc simulate`."""

import os
from collections.abc import Iterable, Sequence

from msl.diagnostics import bad_call
from msl.quantities import format_size, whole_number
from msl.simulator.costs import runtime_of
from msl.simulator.model import ELEMENT_BYTES, Simulator
from msl.simulator.perfetto import trace_text
from msl.simulator.results import Prediction
from msl.sources import Source, load_schedule
from msl.topology import Topology, load_topology

MAX_SIZE = 1 << 50

MachineLike = Topology | str | os.PathLike[str]


def simulate(
    source: Source,
    topology: MachineLike,
    sizes: Iterable[int] | None = None,
    *,
    target: str | None = None,
    element_bytes: int = ELEMENT_BYTES,
) -> list[Prediction]:
    """Predicts the time of a schedule at each size, in bytes as nccl-tests prints them.

    `source` is XML, a script, a library name, a Program or a compiled file. `element_bytes` only
    decides which sizes divide into its chunks.
    """
    simulator = simulator_for(source, topology, target)
    element = whole_number(element_bytes, "element_bytes", least=1)
    chosen = simulator.default_sizes() if sizes is None else [checked_size(s) for s in sizes]
    return [simulator.predict(size, element) for size in chosen]


def timeline_trace(
    source: Source, topology: MachineLike, size: int, *, target: str | None = None
) -> str:
    """The predicted timeline of one call, as JSON that Perfetto opens."""
    return traced([simulator_for(source, topology, target)], checked_size(size))


def simulator_for(
    source: Source, topology: MachineLike, target: str | None, arguments: Sequence[str] = ()
) -> Simulator:
    """Without `target`, the runtime that the machine runs is tried first."""
    machine = topology if isinstance(topology, Topology) else load_topology(topology)
    loaded = load_schedule(
        source, target, arguments, preferred=runtime_of(machine), topology=machine
    )
    return Simulator(loaded, machine)


def traced(simulators: Sequence[Simulator], size: int) -> str:
    timelines = []
    for simulator in simulators:
        if (timeline := simulator.timeline(size)) is None:
            problem = f"{simulator.loaded.name} hangs at {format_size(size)}, so it has no timeline"
            raise bad_call("deadlock", problem)
        timelines.append((simulator.loaded, timeline))
    return trace_text(timelines)


def checked_size(size: object) -> int:
    if (number := whole_number(size, "a size", least=1)) > MAX_SIZE:
        raise bad_call("limit", f"{number:,} bytes are over the limit of {format_size(MAX_SIZE)}")
    return number
