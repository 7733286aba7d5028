"""Predicts the time of a file on a machine: the calls behind `mslc simulate`."""

import os
from collections.abc import Sequence
from functools import cached_property
from math import inf, lcm

from msl.backends.executable import Executable, Launch
from msl.backends.registry import default_target
from msl.bounds.lower_bound import Bound, exchange_bound, lower_bound
from msl.diagnostics import bad_call, file_error_at
from msl.ir.alltoallv import Exchange
from msl.ir.collectives import COLLECTIVES, Rooted, blocks_in_size, bus_factor
from msl.loader.sources import Source, load_executable
from msl.simulator.baseline import baseline, exchange_baseline
from msl.simulator.curves import is_measured_here
from msl.simulator.evidence import Comparison, compare, missing_evidence
from msl.simulator.exchange import exchange_of
from msl.simulator.fifo import fifo_model
from msl.simulator.model import TimingModel
from msl.simulator.one_sided import one_sided_model
from msl.simulator.perfetto import trace_text
from msl.simulator.results import Baseline, Prediction, Timeline
from msl.support.arguments import Arguments, Size, Sizes, as_list, as_size, as_words, public_call
from msl.support.inputs import is_schedule
from msl.support.units import checked_integer, format_size
from msl.topology import Topology
from msl.topology.groups import first_part
from msl.topology.load import MachineLike, as_topology
from msl.topology.topology import resident_threadblocks

ELEMENT_BYTES = 4
MAX_SIZE = 1 << 50

_MODELS = fifo_model, one_sided_model
"""For each format that can be timed, a function that gives its model, or None for other formats."""
_FAULTS_THAT_LEAVE_DATA_RIGHT = "load", "deadlock"


def timing_model(executable: Executable, topology: Topology) -> TimingModel:
    """The model for the file's format. Raises MslError with code `unsupported` if there is none."""
    for model_of in _MODELS:
        if model := model_of(executable, topology):
            return model
    message = f"msl has no timing model for the target {executable.target.name}"
    detail = "the file can still be verified, emulated and drawn"
    raise file_error_at("unsupported", message, executable.site, detail)


class Simulator:
    """Predictions for one file on one topology, with its lower bound and its baseline.

    Sizes are in bytes, as nccl-tests reports them. Times are in microseconds. `time` and `floor`
    do not verify the file, so they are cheap enough for the tuner's candidates.
    """

    def __init__(self, executable: Executable, topology: Topology) -> None:
        self.executable, self.topology = executable, topology
        self.model = timing_model(executable, topology)
        signature = executable.signature
        self._blocks_in_size = blocks_in_size(signature.collective, signature.ranks)
        self.chunks_in_size = signature.chunks * self._blocks_in_size
        self._baselines: dict[int, Baseline] = {}

    def time(self, size: int) -> float:
        """The time of a call; infinite if the call hangs."""
        return self.model.time(size)

    def floor(self, size: int) -> float:
        """A time that `time` is never below, found without simulating."""
        return self.model.floor(size)

    def timeline(self, size: int) -> Timeline | None:
        """When each operation runs; None if the call hangs."""
        return None if self.time(size) == inf else self.model.timeline(size)

    def predict(self, size: int, element_bytes: int = ELEMENT_BYTES) -> Prediction:
        collective = self.executable.signature.collective
        time = self.time(size)
        algbw = size / time / 1e3 if time < inf else None
        stock = self.baseline(size)
        has_baseline = stock.time_us < inf
        prediction: Prediction = Prediction(
            file=self.executable.name,
            bytes=size,
            time_us=time if time < inf else None,
            algbw=algbw,
            busbw=None if algbw is None else algbw * bus_factor(collective, self.topology.ranks),
            bound_us=self.bound.time_us(size) if self.bound else None,
            baseline_us=stock.time_us if has_baseline else None,
            baseline=stock.name if has_baseline else None,
            limit=self.model.limit(size),
            not_selected=self._why_not_selected(size, element_bytes),
            doubt=self.warning,
            calibration=self.model.calibration,
            **self.compare(size)._asdict(),
        )
        return prediction

    def baseline(self, size: int) -> Baseline:
        """Kept, as a report asks for it several times at each size."""
        if size not in self._baselines:
            self._baselines[size] = self._find_baseline(size)
        return self._baselines[size]

    def _find_baseline(self, size: int) -> Baseline:
        executable = self.executable
        if self._exchange:
            return exchange_baseline(self._exchange, self.topology, size, executable.target)
        return baseline(executable.signature.collective, self.topology, size, executable.target)

    def compare(self, size: int) -> Comparison:
        """The speedup over the baseline, if one may be shown, and what its sides rest on."""
        if obstacle := self._why_never_compared:
            return Comparison(None, f"no speedup is shown: {obstacle}")
        return compare(self.time(size), self.model.calibration, self.baseline(size))

    def why_not_compared(self, size: int) -> str | None:
        """Why no speedup is shown at this size, although there is a baseline."""
        return self._why_never_compared or self.missing_evidence(size)

    @property
    def _why_never_compared(self) -> str | None:
        return "the file may hang or give wrong results" if self.warning else self.why_no_speedup

    def missing_evidence(self, size: int) -> str | None:
        """Why the time must not be set against the baseline's."""
        return missing_evidence(self.model.calibration, self.baseline(size))

    @cached_property
    def warning(self) -> str | None:
        """Why the file may not run, or not compute its collective, whatever the size."""
        executable = self.executable
        for fault in executable.faults:
            if fault.code != "deadlock" or not self.model.finds_every_hang:
                return f"faulty on {executable.target.name}: {fault.diagnostic.message}"
        codes = {hazard.diagnostic.code for hazard in executable.hazards(self.topology)}
        if "resident-threadblocks" in codes and self.topology.multiprocessors:
            return (
                f"may hang: {executable.resources.threadblocks} threadblocks on "
                f"{resident_threadblocks(self.topology)} multiprocessors may not all be resident"
            )
        return None

    @cached_property
    def bound(self) -> Bound | None:
        """None for a file that does not compute its collective, and for most custom ones."""
        executable, signature = self.executable, self.executable.signature
        pcie = any(wire.kind == "pcie" for wire in self.model.wires)
        if self._exchange:
            return exchange_bound(self._exchange, self.topology, pcie=pcie)
        is_wrong = any(f.code not in _FAULTS_THAT_LEAVE_DATA_RIGHT for f in executable.faults)
        if signature.collective not in COLLECTIVES or is_wrong or self.topology.ranks == 1:
            return None
        root = signature.root
        is_rooted = issubclass(COLLECTIVES[signature.collective], Rooted)
        if executable.faults or (is_rooted and root is None):
            # Only what the file does shows its root, and whether its result could be checked.
            dataflow = executable.dataflow()
            has_every_rank = len(set(dataflow.threadblocks.rank.tolist())) == signature.ranks
            if dataflow.collective is None or not has_every_rank:
                return None
            root = dataflow.collective.root
        multicast = self._launch is not None and self._launch.uses_switch
        return lower_bound(
            signature.collective, self.topology, root=root or 0, pcie=pcie, multicast=multicast
        )

    @cached_property
    def _exchange(self) -> Exchange | None:
        return exchange_of(self.executable)

    @property
    def baseline_caveat(self) -> str | None:
        """How the baseline differs from the library as users have it, if it does."""
        target, collective = self.executable.target, self.executable.signature.collective
        if not target.ships_files or is_measured_here(collective, self.topology):
            return None
        return (
            f"the baseline is the library with the files that {target.name} ships turned off, "
            "though they are on by default; `mslc tune --against DIR` compares with them"
        )

    @property
    def why_no_speedup(self) -> str | None:
        """Why a time below the baseline's would not make a framework's calls faster."""
        return self.executable.target.why_frameworks_skip(self.executable.signature.collective)

    def size_multiple(self, element_bytes: int) -> int:
        """What a size must be a multiple of, to divide into the file's chunks."""
        alignment = self._launch.size_multiple * self._blocks_in_size if self._launch else 1
        return lcm(element_bytes * self.chunks_in_size, alignment)

    @cached_property
    def _launch(self) -> Launch | None:
        return None if self.executable.faults else self.executable.launch()

    def _why_not_selected(self, size: int, element_bytes: int) -> str | None:
        signature, target = self.executable.signature, self.executable.target
        if not target.selects(signature.collective):
            call = signature.runtime_call or signature.collective
            return f"no {call} call on {target.name} looks for a file"
        if size % self._blocks_in_size:
            return f"it does not divide among {self._blocks_in_size} ranks"
        return self.executable.why_not_selected(size // self._blocks_in_size, element_bytes)


@public_call
def simulate(
    source: Source,
    topology: MachineLike,
    sizes: Sizes | None = None,
    *,
    nodes: int | None = None,
    ranks: int | None = None,
    target: str | None = None,
    arguments: Arguments = (),
    element_bytes: int = ELEMENT_BYTES,
) -> list[Prediction]:
    """Predicts the time of a file at each size, in bytes as nccl-tests prints them.

    `source` is XML, a plan, a script, a library name, a Program or a compiled file.
    `element_bytes` only decides which sizes divide into its chunks. `ranks` takes a part of the
    machine, as in `tune`.
    """
    simulator = _simulator(source, topology, nodes, ranks, target, arguments)
    element = checked_integer(element_bytes, "element_bytes", minimum=1)
    chosen = (
        default_sizes([simulator], element)
        if sizes is None
        else [checked_size(s) for s in as_list(sizes)]
    )
    return [simulator.predict(size, element) for size in chosen]


@public_call
def timeline_trace(
    source: Source,
    topology: MachineLike,
    size: Size,
    *,
    nodes: int | None = None,
    ranks: int | None = None,
    target: str | None = None,
    arguments: Arguments = (),
) -> str:
    """The predicted timeline of one call, as JSON that Perfetto opens."""
    simulator = _simulator(source, topology, nodes, ranks, target, arguments)
    return perfetto_trace([simulator], checked_size(size))


def load_all(
    sources: Sequence[Source],
    target: str | None,
    arguments: Arguments,
    machine: Topology | None,
) -> list[Executable]:
    """Loads each source. Only scripts and library algorithms get `arguments`.

    Without `target`, the runtime that the machine runs is tried first.
    """
    arguments = as_words(arguments)
    takes_arguments = [
        isinstance(s, str | os.PathLike) and not is_schedule(os.fspath(s)) for s in sources
    ]
    if arguments and not any(takes_arguments):
        problem = f"only scripts and library algorithms take arguments: {' '.join(arguments)}"
        raise bad_call("bad-argument", problem)
    runtime = default_target(machine) if machine else None
    preferred = runtime.name if runtime else None
    return [
        load_executable(
            source, target, arguments if takes else (), preferred=preferred, topology=machine
        )
        for source, takes in zip(sources, takes_arguments, strict=True)
    ]


def default_sizes(simulators: Sequence[Simulator], element_bytes: int = ELEMENT_BYTES) -> list[int]:
    """Powers of two from 1 KiB to 1 GiB, each raised until it divides into every file's chunks."""
    unit = lcm(*(each.size_multiple(element_bytes) for each in simulators))
    return sorted({-(-(1 << power) // unit) * unit for power in range(10, 31)})


def perfetto_trace(simulators: Sequence[Simulator], size: int) -> str:
    """One trace with a call of each file. Raises MslError if one of the calls hangs."""
    timelines = []
    for simulator in simulators:
        executable = simulator.executable
        if (timeline := simulator.timeline(size)) is None:
            problem = f"{executable.name} hangs at {format_size(size)}, so it has no timeline"
            raise bad_call("deadlock", problem)
        timelines.append((executable, timeline))
    return trace_text(timelines)


def checked_size(size: object) -> int:
    if (number := as_size(size)) > MAX_SIZE:
        raise bad_call("limit", f"{number:,} bytes are over the limit of {format_size(MAX_SIZE)}")
    return number


def _simulator(
    source: Source,
    topology: MachineLike,
    nodes: int | None,
    ranks: int | None,
    target: str | None,
    arguments: Arguments,
) -> Simulator:
    machine = first_part(as_topology(topology, nodes), ranks)
    return Simulator(load_all([source], target, arguments, machine)[0], machine)
