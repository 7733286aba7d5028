"""Fits the simulator's constants to programs that were timed on one node.

On MI300X the error is also cross-validated: each configuration, and then each algorithm family, is
predicted by a fit that starts from the prior and sees none of its times.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import combinations, pairwise
from operator import attrgetter
from pathlib import Path

import numpy as np
from scipy.optimize import nnls

from msl.calibration.fitting import fit_calibration, rounded
from msl.ir.collectives import bus_factor
from msl.topology import load_topology
from msl.topology.timings import CALIBRATED, ROUGHLY_FITTED, Calibration, ProtocolCosts, Segment
from tools.measured import MeasuredPoint, Programs, report, report_ranking

SIMPLE_NETWORK_HOP = 3.0
"""About what the programs on EFA and on Slingshot need beyond their networks' latencies."""
_SEGMENTS = 4

# Round guesses. LL128's extra network latency is that of NCCL's tuning model, minus LL's.
PRIOR = Calibration(
    status=ROUGHLY_FITTED,
    source="",
    runtime="",
    ranks=8,
    least_call=5.0,
    wait=1.0,
    local_overhead=1.0,
    local_rate=30.0,
    link_efficiency=0.8,
    network_efficiency=0.8,
    protocols={
        "Simple": ProtocolCosts(5.0, 1.5, 0.1, SIMPLE_NETWORK_HOP, 20.0, 20.0, 16384.0),
        "LL": ProtocolCosts(5.0, 0.2, 0.1, 0.0, 5.0, 5.0, 2048.0),
        "LL128": ProtocolCosts(5.0, 0.2, 0.1, 1.3, 15.0, 15.0, 16384.0),
    },
)
WEAK_PULL, FIRM_PULL = 0.02, 0.05
MI300X_NETWORK_EFFICIENCY = 44 / 50
"""A published bus bandwidth across nodes, over the NIC's."""


def of_programs(points: list[MeasuredPoint], prefix: str) -> list[MeasuredPoint]:
    """The points of the series that start with `prefix`, without the stock library's."""
    return [point for point in points if point.series.startswith(prefix) and point.program]


def fit_mi300x(folder: Path, points: list[MeasuredPoint]) -> Calibration:
    programs = Programs(folder, load_topology("mi300x"), "rccl")
    own = of_programs(points, "mi300x")
    prior = PRIOR._replace(
        status=CALIBRATED,
        source=f"{len(own)} timings of RCCL 2.21.5 published in rouge3877/ns3-msccl-data",
        runtime="rccl",
        network_efficiency=MI300X_NETWORK_EFFICIENCY,
    )
    stock = {
        collective: fit_segments([p for p in points if p.series == f"mi300x_rccl_{collective}"])
        for collective in ("allgather", "allreduce")
    }
    return fit_and_report("mi300x", programs, own, prior, WEAK_PULL)._replace(stock=stock)


def fit_h100(folder: Path, points: list[MeasuredPoint]) -> Calibration:
    own = of_programs(points, "h100_msccl")
    prior = PRIOR._replace(
        source=f"{len(own)} allgather timings in a CUDA graph published in Azure/msccl",
        runtime="azure",
        network_efficiency=efficiency(points, "a100x64_msccl_alltoall", 512, 25),
    )
    programs = Programs(folder, load_topology("dgx_h100"), "azure")
    return fit_and_report("dgx_h100", programs, own, prior, FIRM_PULL)


def fit_a100(folder: Path, points: list[MeasuredPoint], h100: Calibration) -> Calibration:
    """No program with protocol Simple was timed on it, so that keeps the H100's constants."""
    own = of_programs(points, "a100_msccl")
    prior = h100._replace(
        source=f"{len(own)} allreduce timings published in microsoft/msccl-leaderboard",
        runtime="msccl",
        link_efficiency=efficiency(points, "a100_80g_nccl_allreduce_mpi", 8, 300),
    )
    programs = Programs(folder, load_topology("dgx_a100"), "msccl")
    return fit_and_report("dgx_a100", programs, own, prior, FIRM_PULL, ("link_efficiency",))


def check_mi250(folder: Path, points: list[MeasuredPoint]) -> None:
    """The one known program that was timed across nodes, with borrowed constants."""
    own = of_programs(points, "mi250x2")
    predicted = Programs(folder, load_topology("mi250", 2), "rccl").predict(own)
    report("two mi250 nodes, not fitted", dict(zip(own, predicted, strict=True)))


def efficiency(points: list[MeasuredPoint], series: str, ranks: int, bandwidth: float) -> float:
    """The share of a port's `bandwidth` that a series reaches at its largest size."""
    point = max((point for point in points if point.series == series), key=attrgetter("size"))
    return rounded(
        point.size / point.time_us / 1e3 * bus_factor(point.collective, ranks) / bandwidth
    )


def fit_and_report(
    name: str,
    programs: Programs,
    points: list[MeasuredPoint],
    prior: Calibration,
    pull: float,
    held: tuple[str, ...] = (),
) -> Calibration:
    calibration = fit_calibration(
        partial(programs.predict, points), _times(points), prior, pull, held
    )
    report(
        f"{name}, fitted points",
        dict(zip(points, programs.predict(points, calibration), strict=True)),
    )
    return calibration


def cross_validate(folder: Path, points: list[MeasuredPoint], name: str) -> None:
    group_of: Callable[[MeasuredPoint], str] = attrgetter(name)
    groups = list(dict.fromkeys(map(group_of, points)))
    with ProcessPoolExecutor() as pool:
        folds = list(pool.map(partial(predict_left_out, folder, points, group_of), groups))
    for group, fold in zip(groups, folds, strict=True):
        report(f"  without {group}", fold)
    predicted = {point: time for fold in folds for point, time in fold.items()}
    report(f"mi300x, each {name} left out", predicted)
    report_ranking(predicted)


def predict_left_out(
    folder: Path, points: list[MeasuredPoint], group_of: Callable[[MeasuredPoint], str], group: str
) -> dict[MeasuredPoint, float]:
    programs = Programs(folder, load_topology("mi300x"), "rccl")
    seen = [point for point in points if group_of(point) != group]
    unseen = [point for point in points if group_of(point) == group]
    calibration = fit_calibration(partial(programs.predict, seen), _times(seen), PRIOR, WEAK_PULL)
    return dict(zip(unseen, programs.predict(unseen, calibration), strict=True))


def fit_segments(points: list[MeasuredPoint]) -> tuple[Segment, ...]:
    """The piecewise linear curve with minimum relative error. Libraries change method by size."""
    sizes, times = np.array(sorted((point.size, point.time_us) for point in points)).T

    @cache
    def line(first: int, end: int) -> tuple[float, Segment]:
        terms = np.stack([np.ones(end - first), sizes[first:end] / 1e3], 1) / times[first:end, None]
        (latency, per_byte), residual = nnls(terms, np.ones(end - first))
        start = int(sizes[first]) if first else 0
        return residual**2, Segment(start, rounded(latency), rounded(1 / max(per_byte, 1e-5)))

    def splits() -> Iterator[list[tuple[float, Segment]]]:
        for inner in combinations(range(len(sizes)), _SEGMENTS - 1):
            ranges = list(pairwise([0, *inner, len(sizes)]))
            if all(end - first >= 3 for first, end in ranges):
                yield [line(*each) for each in ranges]

    best = min(splits(), key=lambda lines: sum(residual for residual, _ in lines))
    return tuple(segment for _, segment in best)


def _times(points: list[MeasuredPoint]) -> list[float]:
    return [point.time_us for point in points]
