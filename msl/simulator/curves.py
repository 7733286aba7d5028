"""The stock library's measured times on a machine, as curves over the size of a call."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise

from msl.simulator.costs import BYTES_PER_MICROSECOND, costs_of
from msl.topology import Topology
from msl.topology.physical import MachineTopology
from msl.topology.timings import Segment, StockCurve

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


def curve_time(times: Sequence[tuple[int, float]], size: int) -> float:
    """The time at `size`: constant before the first entry, and in proportion after the last."""
    after = bisect_right(times, size, key=lambda entry: entry[0])
    if after == 0:
        return times[0][1]
    left_size, left_time = times[after - 1]
    if after == len(times):
        return left_time * size / left_size
    right_size, right_time = times[after]
    return left_time + (right_time - left_time) * (size - left_size) / (right_size - left_size)


def _corners(segments: Sequence[Segment]) -> tuple[tuple[int, float], ...]:
    """The first and the last size of each segment, with their times."""
    starts = [*(segment.start for segment in segments), _LAST_SEGMENT_END + segments[-1].start]
    return tuple(
        (size, segment.latency + size / segment.rate / BYTES_PER_MICROSECOND)
        for segment, (start, end) in zip(segments, pairwise(starts), strict=True)
        for size in sorted({start, end - 1})
    )
