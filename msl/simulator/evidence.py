"""Decides whether a predicted speedup may be shown, and says what its two sides rest on."""

from math import inf
from typing import NamedTuple

from msl.simulator.results import Baseline
from msl.topology.timings import CALIBRATED, ROUGHLY_FITTED, UNCALIBRATED

MODEL_WORDS = {
    CALIBRATED: "a model calibrated on timings of such files on such a machine",
    ROUGHLY_FITTED: "a model roughly fitted to timings on such a machine",
    UNCALIBRATED: "an uncalibrated model",
}
PLAN_TIME_CAVEAT = (
    "a plan's time is that of a call in a CUDA graph, and leaves out its launch from Python"
)


class Comparison(NamedTuple):
    """A file's predicted time set against the baseline's."""

    speedup: float | None
    """None where a side has no time, or where the evidence cannot bear a ratio."""
    basis: str
    """What the two sides rest on, and why there is no speedup if that is the cause."""


def compare(time_us: float | None, status: str, baseline: Baseline) -> Comparison:
    """`status` is the calibration of the model that predicted `time_us`."""
    if baseline.time_us == inf:
        return Comparison(None, "there is no baseline")
    sides = f"the file's time is from {MODEL_WORDS[status]}; the baseline is {baseline.name}"
    if lack := missing_evidence(status, baseline):
        return Comparison(None, f"{sides}; no speedup is shown, as {lack}")
    return Comparison(baseline.time_us / time_us if time_us and time_us < inf else None, sides)


def missing_evidence(status: str, baseline: Baseline) -> str | None:
    """Why no speedup may be shown, and what would cure that; None if one may be."""
    if baseline.caveat:
        return f"{baseline.caveat} (`mslc calibrate --bundle` takes your timings)"
    if status == UNCALIBRATED and not baseline.is_measured:
        return "neither side rests on measurements (`mslc calibrate` takes yours)"
    if status == UNCALIBRATED:
        return "no such file was timed on such a machine (`mslc calibrate --bundle` takes yours)"
    if not baseline.is_measured:
        return "the baseline does not rest on measurements (`mslc calibrate` takes yours)"
    return None
