"""The calls behind `mslc simulate`."""

import os
from collections.abc import Iterable, Sequence

from msl.backends.msccl.hazards import default_target
from msl.diagnostics import bad_call
from msl.loader.sources import Loaded, Source, load_schedule
from msl.simulator.model import ELEMENT_BYTES, Simulator, default_sizes
from msl.simulator.perfetto import trace_text
from msl.simulator.results import Prediction
from msl.support.inputs import is_schedule
from msl.support.units import format_size, whole_number
from msl.topology import Topology
from msl.topology.load import MachineLike, as_topology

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
    element = whole_number(element_bytes, "element_bytes", least=1)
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
    if (number := whole_number(size, "a size", least=1)) > MAX_SIZE:
        raise bad_call("limit", f"{number:,} bytes are over the limit of {format_size(MAX_SIZE)}")
    return number
