"""Works out which GPUs of the machine a run used, and refuses a run from another machine."""

import re
from collections import Counter
from math import ceil, floor, inf
from typing import NamedTuple

from msl.calibration.collectives import bus_ratio, share_ranks
from msl.calibration.runs import Run
from msl.diagnostics import ArgumentError, Diagnostic, file_error_at, plural, printable
from msl.topology.physical import MachineTopology
from msl.topology.subsets import Parts
from msl.topology.timings import Timings

ERROR_CODE = "wrong-machine"

_ARCHITECTURES = {
    r"\bV100": "sm_70",
    r"\bA[18]00\b": "sm_80",
    r"\bG?H([128]00|20)\b": "sm_90",
    r"\bG?B[123]00\b": "sm_10",
    r"\bMI2\d0": "gfx90a",
    r"\bMI3[0-2]\d": "gfx942",
    r"\bMI35\d": "gfx950",
    r"\bNVIDIA\b": "sm",
    r"\bAMD\b": "gfx",
}
"""How the name of an architecture starts, for each pattern in the name of a GPU."""
_MAX_GPUS_IN_HOST = 16
"""A node with more GPUs is a rack, which has several hosts."""
_LAPS = {
    "allreduce": 2,
    "allgather": 1,
    "reduce_scatter": 1,
    "alltoall": 1,
    "gather": 1,
    "scatter": 1,
}
"""For these collectives, busbw is algbw times this, times (ranks - 1) / ranks."""


class PlacedRun(NamedTuple):
    """A run, with what it timed and the part of the machine that it was on."""

    run: Run
    collective: str
    topology: MachineTopology


def with_timings(topology: MachineTopology, timings: Timings) -> MachineTopology:
    return MachineTopology(topology.machine._replace(timings=timings), topology.file)


class Placer:
    """Gives each run the machine, or the part of it, that the run was on.

    `expected` are the rank counts that the user has named. A run on fewer GPUs than that is taken
    only beside one that has such a count, so that a wrong log or a wrong --nodes is an error.
    """

    def __init__(
        self, whole: MachineTopology, expected: list[int], found: list[Diagnostic]
    ) -> None:
        self._whole, self._expected, self._found = whole, expected, found
        self._parts: dict[tuple[int, int], MachineTopology] = {
            (whole.machine.nodes, whole.ranks): whole
        }
        self._placed: list[tuple[Run, int, int]] = []

    def place(self, run: Run, collective: str) -> PlacedRun:
        self._check_gpus(run)
        ranks = self._ranks(run, collective)
        nodes = self._nodes(run, ranks)
        if ranks < 2:
            raise _mismatch(run, "this run has one rank, so it says nothing of the machine's links")
        if nodes > self._whole.machine.nodes or ranks > nodes * self._whole.machine.gpus:
            raise self._other_shape(run, nodes, ranks)
        self._placed.append((run, nodes, ranks))
        if (nodes, ranks) not in self._parts:
            gpus = self._whole.machine.gpus
            group = [node * gpus + gpu for node in range(nodes) for gpu in range(ranks // nodes)]
            part = Parts(self._whole).of([group])[0].topology
            if not isinstance(part, MachineTopology):
                problem = f"these {ranks:,} ranks of {self._whole.name} are no machine of their own"
                raise _mismatch(run, problem, "give only logs of the whole machine")
            self._parts[nodes, ranks] = part
        return PlacedRun(run, collective, self._parts[nodes, ranks])

    def check_expected(self) -> None:
        """Raises MslError unless some run had one of the expected rank counts.

        It must fill its nodes, unless confirm.sh has spread it.
        """
        gpus = self._whole.machine.gpus
        if self._placed and not any(
            ranks in self._expected and nodes == ceil(ranks / (_ranks_in_node(run) or gpus))
            for run, nodes, ranks in self._placed
        ):
            raise self._other_shape(*max(self._placed, key=lambda placed: placed[2]))

    def _other_shape(self, run: Run, nodes: int, ranks: int) -> ArgumentError:
        whole, gpus = self._whole, self._whole.machine.gpus
        problem = (
            f"this run has {ranks:,} ranks on {plural(nodes, 'node')}, but {whole.name} has "
            f"{whole.ranks:,} on {plural(whole.machine.nodes, 'node')}"
        )
        if ranks == nodes * gpus:
            remedy = f"for {plural(nodes, 'node')}, give --nodes {nodes} with a machine of one node"
        elif nodes == 1 and ranks < gpus:
            remedy = f"for a part of a node, give --ranks {ranks}"
        else:
            remedy = f"name a machine that has {ranks // nodes} GPUs in a node, not {gpus}"
        return _mismatch(run, problem, remedy)

    def _check_gpus(self, run: Run) -> None:
        if len({gpu.group for gpu in run.gpus.values()}) > 1:
            problem = "this run timed several groups of ranks at once, which share the network"
            raise run.error(problem, "measure without NCCL_TESTS_SPLIT")
        own = self._whole.architecture or ""
        names = sorted({printable(gpu.name[:80]) for gpu in run.gpus.values()})
        if (run.library or "").startswith("RCCL"):
            names.append("AMD GPUs")
        for name in names:
            kinds = (kind for pattern, kind in _ARCHITECTURES.items() if re.search(pattern, name))
            kind = next(kinds, "")
            if not (own.startswith(kind) or kind.startswith(own)):
                problem = f"this run was on {name}, but the GPUs of {self._whole.name} are {own}"
                raise _mismatch(run, problem, "name the machine that the log is from")

    def _ranks(self, run: Run, collective: str) -> int:
        listed = max(run.gpus, default=-1) + 1
        if shares := share_ranks(run):
            if listed > shares:
                raise run.error(f"this run lists {listed:,} ranks, but its counts show {shares:,}")
            return shares
        minimum, maximum = _ranks_by_bandwidth(run, collective)
        # The executor test prints a line on each rank, of which people keep the first.
        if len(run.gpus) == listed >= max(minimum, 1 + run.is_executor_test):
            return listed
        minimum = max(minimum, listed)
        if minimum >= maximum:
            return minimum
        if not (fitting := [ranks for ranks in self._expected if minimum <= ranks <= maximum]):
            shown = f"{minimum:,} or more" if maximum == inf else f"{minimum:,} to {maximum:,}"
            whole = self._whole
            problem = f"this run has {shown} ranks, but {whole.name} has {whole.ranks:,}"
            raise _mismatch(run, problem, "give the number of nodes with --nodes")
        if len(fitting) > 1:
            choices = " or ".join(map(str, fitting))
            raise run.error(f"the log does not say whether this run has {choices} ranks")
        message = f"the log does not list every rank; this run is taken to have {fitting[0]:,}"
        self._found.append(Diagnostic("inferred", message, run.site, severity="note"))
        return fitting[0]

    def _nodes(self, run: Run, ranks: int) -> int:
        gpus = self._whole.machine.gpus
        nodes = ceil(ranks / (_ranks_in_node(run) or gpus))
        hosts = Counter(gpu.host for gpu in run.gpus.values() if gpu.host)
        devices = {(gpu.host, gpu.device) for gpu in run.gpus.values() if gpu.device}
        if len(hosts) == 1 and 0 < len(devices) <= gpus < hosts.total():
            message = f"the log has one name for all hosts; it is taken to be of {nodes:,} nodes"
            self._found.append(Diagnostic("inferred", message, run.site, severity="note"))
            hosts.clear()
        is_complete = hosts.total() == ranks
        if gpus <= _MAX_GPUS_IN_HOST:
            nodes = len(hosts) if is_complete else max(nodes, len(hosts))
        if ranks % nodes or (is_complete and len(set(hosts.values())) > 1):
            problem = f"this run's {ranks:,} ranks are not spread evenly over {nodes:,} nodes"
            raise _mismatch(run, problem, f"{self._whole.name} has {gpus} GPUs in a node")
        return nodes


def _ranks_in_node(run: Run) -> int | None:
    return run.confirmation.ranks_in_node if run.confirmation else None


def _ranks_by_bandwidth(run: Run, collective: str) -> tuple[int, float]:
    """The minimum and the maximum number of ranks that busbw over algbw allows."""
    if collective not in _LAPS:
        return 1, inf
    low, high = (ratio / _LAPS[collective] for ratio in bus_ratio(run))
    if low >= 1:
        return 1, inf
    return max(1, ceil(1 / (1 - low))), floor(1 / (1 - high)) if high < 1 else inf


def _mismatch(run: Run, problem: str, *details: str) -> ArgumentError:
    return file_error_at(ERROR_CODE, problem, run.site, *details)
