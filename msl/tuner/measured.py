"""Holds the tuner to the times that `mslc calibrate --bundle` has stored in a machine file.

Shared constants cannot always reproduce what one file took. So a file that was measured keeps its
measured time. Any other file is charged the same error of the model at those sizes, or else an
untried twin of a file that lost would take its place. A file that failed to run gets no time.
"""

from collections.abc import Callable
from functools import partial
from math import inf

import numpy as np

from msl.simulator.model import Timing
from msl.topology.physical import MachineTopology
from msl.topology.timings import MeasuredFile
from msl.tuner.calls import Calls, served


def corrected(timing: Timing, calls: Calls, algorithm: str) -> Timing:
    """The timing of a file, corrected by what was measured on such calls.

    `algorithm` is the file's name in a manifest, which for a recipe is its `str`.
    """
    files = measured_files(calls)
    has_failed = any(file.algorithm == algorithm and not file.times for file in files)

    def correct(predict: Callable[[int], float], size: int) -> float:
        if has_failed:
            return inf
        predicted = predict(size)
        serving = [f for f in files if f.times and f.min_bytes <= size <= f.max_bytes]
        if own := [file for file in serving if file.algorithm == algorithm]:
            return max(_own_time(file, size, predicted) for file in own)
        return predicted * max([1.0, *(_error(file, size) for file in serving)])

    return Timing(partial(correct, timing.time), partial(correct, timing.floor))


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
