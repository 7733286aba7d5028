"""Holds the tuner to the times that `mslc calibrate --bundle` has stored in a machine file.

Shared constants cannot always reproduce what one file took. So a file that was measured keeps its
measured time. Any other file is charged the same error of the model at those sizes, or else an
untried twin of a file that lost would take its place. A file that failed to run gets no time.
"""

from math import inf

import numpy as np

from msl.backends.executable import Executable
from msl.simulator.predict import Simulator
from msl.topology.physical import MachineTopology
from msl.topology.timings import MeasuredFile
from msl.tuner.calls import Calls, served


class CorrectedSimulator(Simulator):
    """A Simulator whose times are corrected by what was measured on such calls.

    `algorithm` is the file's name in a manifest, which for a recipe is its `str`.
    """

    def __init__(self, executable: Executable, calls: Calls, algorithm: str) -> None:
        super().__init__(executable, calls.topology)
        self._algorithm = algorithm
        files = measured_files(calls)
        self.is_corrected = bool(files)
        self._measured = [file for file in files if file.times]
        self._has_failed = any(file.algorithm == algorithm and not file.times for file in files)

    def time(self, size: int) -> float:
        return self._corrected(size, super().time(size))

    def floor(self, size: int) -> float:
        return self._corrected(size, super().floor(size))

    def _corrected(self, size: int, predicted: float) -> float:
        if self._has_failed:
            return inf
        serving = [file for file in self._measured if file.min_bytes <= size <= file.max_bytes]
        if own := [file for file in serving if file.algorithm == self._algorithm]:
            return max(_own_time(file, size, predicted) for file in own)
        return predicted * max([1.0, *(_error(file, size) for file in serving)])


def measured_files(calls: Calls) -> list[MeasuredFile]:
    topology = calls.topology
    if not isinstance(topology, MachineTopology):
        return []
    wanted = calls.collective, topology.node_count, topology.ranks, calls.target.name
    return [
        file
        for file in topology.machine.timings.measured
        if (file.collective, file.nodes, file.ranks, file.target) == wanted
        and file.inplace in served(calls.placement)
    ]


def _error(file: MeasuredFile, size: int) -> float:
    """The measured time over the predicted one, interpolated between the measured sizes."""
    sizes, measured, predicted = np.transpose(file.times)
    return float(np.interp(size, sizes, measured / predicted))


def _own_time(file: MeasuredFile, size: int, predicted: float) -> float:
    """Never less than was measured, though the constants may have been fitted again since."""
    sizes, measured, _ = np.transpose(file.times)
    return max(predicted * _error(file, size), float(np.interp(size, sizes, measured, left=0)))
