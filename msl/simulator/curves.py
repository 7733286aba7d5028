"""The stock library's measured times on a machine, as curves over the size of a call."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from math import inf

from msl.simulator.costs import BYTES_PER_MICROSECOND, costs_of
from msl.simulator.results import Baseline
from msl.topology import Topology
from msl.topology.physical import MachineTopology
from msl.topology.timings import Segment, StockCurve

_LATENCY_BOUND_BYTES = 16 << 10
"""Up to this size, a smaller call takes about as long."""
_BANDWIDTH_BOUND_BYTES = 64 << 20
"""From this size up, time grows at a steady rate."""
_MIN_SHARE_OF_MEAN_PACE = 0.75
_LAST_SEGMENT_END = 1 << 40


def stock_curves(topology: Topology) -> Iterator[StockCurve]:
    """The machine's curves for any number of GPUs. Of two for the same calls, the first counts."""
    if isinstance(topology, MachineTopology):
        yield from topology.machine.timings.stock
    costs = costs_of(topology)
    source = f"stock {costs.runtime.upper()}, fitted to measured times"
    for collective, segments in costs.stock.items():
        yield StockCurve(collective, 1, costs.ranks, source, False, _corners(segments))


def stock_curve(collective: str, topology: Topology) -> StockCurve | None:
    """The curve that was measured on as many nodes and GPUs as the topology has."""
    wanted = collective, topology.node_count, topology.ranks
    return next((curve for curve in stock_curves(topology) if curve[:3] == wanted), None)


def is_measured_here(collective: str, topology: Topology) -> bool:
    """Whether the baseline is the user's own log, and so the library as it is installed there."""
    curve = stock_curve(collective, topology)
    return curve is not None and curve.is_local


def from_curve(curve: StockCurve, size: int, modelled: Callable[[int], Baseline]) -> Baseline:
    """The curve's time, which `modelled` continues to sizes that the curve says nothing about."""
    (first, first_time), (last, last_time) = curve.times[0], curve.times[-1]
    if size < first and first > _LATENCY_BOUND_BYTES:
        edge, edge_time = first, first_time
    elif size > last and last < _BANDWIDTH_BOUND_BYTES:
        edge, edge_time = last, last_time
    else:
        return Baseline(curve_time(curve.times, size), curve.source, is_measured=True)
    model, at_edge = modelled(size), modelled(edge).time_us
    if model.time_us == inf:
        return Baseline(curve_time(curve.times, size), f"{curve.source}, extrapolated")
    if size > edge:
        return model._replace(time_us=max(edge_time, model.time_us + edge_time - at_edge))
    # What the model gets wrong at a large size is bandwidth, which matters less and less below.
    time = model.time_us * (edge_time / at_edge) ** (size / edge)
    return model._replace(time_us=min(time, edge_time))


def curve_time(times: Sequence[tuple[int, float]], size: int) -> float:
    """The time at `size`: constant before the first entry, and at the last rate after the last."""
    after = bisect_right(times, size, key=lambda entry: entry[0])
    if after == 0:
        return times[0][1]
    left_size, left_time = times[after - 1]
    if after == len(times):
        return left_time + (size - left_size) * _last_pace(times)
    right_size, right_time = times[after]
    return left_time + (right_time - left_time) * (size - left_size) / (right_size - left_size)


def _last_pace(times: Sequence[tuple[int, float]]) -> float:
    """The time that a byte adds at the curve's end, kept near the mean against noise."""
    size, time = times[-1]
    earlier_size, earlier_time = times[-2] if len(times) > 1 else (0, 0.0)
    pace = (time - earlier_time) / (size - earlier_size)
    return min(max(pace, _MIN_SHARE_OF_MEAN_PACE * time / size), time / size)


def _corners(segments: Sequence[Segment]) -> tuple[tuple[int, float], ...]:
    """The first and the last size of each segment, with their times."""
    starts = [*(segment.start for segment in segments), _LAST_SEGMENT_END + segments[-1].start]
    return tuple(
        (size, segment.latency + size / segment.rate / BYTES_PER_MICROSECOND)
        for segment, (start, end) in zip(segments, pairwise(starts), strict=True)
        for size in sorted({start, end - 1})
    )
