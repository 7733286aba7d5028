"""Fits the simulator's constants to measured times, and reports the error.

On MI300X the error is also cross-validated: each configuration, and then each algorithm family, is
predicted by a fit that starts from the prior and sees none of its times.
"""

import argparse
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from operator import attrgetter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from msl.ir.collectives import bus_factor
from msl.simulator.curves import curve_time
from msl.support.outputs import write_whole
from msl.topology import load_topology
from msl.topology.timings import CALIBRATED, ROUGHLY_FITTED, Calibration, ProtocolCosts, Timings
from msl.topology.writing import timings_text
from tools.fitting import fit_constants, fit_curve, rounded
from tools.measured import MeasuredPoint, Programs, errors, orderings, read_points

ROOT = Path(__file__).resolve().parents[1]
# Round guesses. The extra network latencies are those of NCCL's tuning model, minus LL's.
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
        "Simple": ProtocolCosts(5.0, 1.5, 0.1, 11.3, 20.0, 20.0, 16384.0),
        "LL": ProtocolCosts(5.0, 0.2, 0.1, 0.0, 5.0, 5.0, 2048.0),
        "LL128": ProtocolCosts(5.0, 0.2, 0.1, 1.3, 15.0, 15.0, 16384.0),
    },
)
WEAK_PULL, FIRM_PULL = 0.02, 0.05
MI300X_NETWORK_EFFICIENCY = 44 / 50
"""A published bus bandwidth across nodes, over the NIC's."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds series.csv, points.csv and programs/")
    parser.add_argument("--write", action="store_true", help="store the constants in topologies/")
    parser.add_argument("--quick", action="store_true", help="leave out the cross-validation")
    options = parser.parse_args()
    points = read_points(options.folder)
    h100 = fit_h100(options.folder, points)
    fitted = {
        "dgx_h100": h100,
        "dgx_a100": fit_a100(options.folder, points, h100),
        "mi300x": fit_mi300x(options.folder, points),
    }
    for machine, calibration in fitted.items():
        if options.write:
            store(ROOT / "topologies" / f"{machine}.toml", calibration)
        else:
            print(f"\n# {machine}{timings_text(Timings(calibration))}")
    check_mi250(options.folder, points)
    if not options.quick:
        for name in "configuration", "family":
            cross_validate(options.folder, of_programs(points, "mi300x"), name)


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
    stock = {}
    for collective in "allgather", "allreduce":
        series = [point for point in points if point.series == f"mi300x_rccl_{collective}"]
        stock[collective] = curve = fit_curve(series)
        report(f"mi300x, stock {collective}", {p: curve_time(curve, p.size) for p in series})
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
    calibration = fit_constants(programs, points, prior, pull, held)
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
    right, pairs = orderings(predicted)
    print(f"{'':44} {right:,} of {pairs:,} clearly different pairs in order ({right / pairs:.1%})")


def predict_left_out(
    folder: Path, points: list[MeasuredPoint], group_of: Callable[[MeasuredPoint], str], group: str
) -> dict[MeasuredPoint, float]:
    programs = Programs(folder, load_topology("mi300x"), "rccl")
    seen = [point for point in points if group_of(point) != group]
    unseen = [point for point in points if group_of(point) == group]
    calibration = fit_constants(programs, seen, PRIOR, WEAK_PULL)
    return dict(zip(unseen, programs.predict(unseen, calibration), strict=True))


def report(what: str, predicted: Mapping[MeasuredPoint, float]) -> None:
    median, high, worst = errors(predicted)
    text = f"median {median:5.1%}, 90th percentile {high:5.1%}, worst {worst:5.1%}"
    print(f"{what:44} {len(predicted):3} points, {text}", flush=True)


def store(path: Path, calibration: Calibration) -> None:
    text = path.read_text(encoding="utf-8").partition("\n[calibration]")[0]
    write_whole(str(path), f"{text}{timings_text(Timings(calibration))}")


if __name__ == "__main__":
    main()
