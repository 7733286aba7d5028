"""Scores `mslc calibrate` on published times that it was not given.

Stock series: it gets every second size. Programs: it gets a bundle of the fastest program at each
size on a site's fewest nodes, starting from a machine that knows nothing of the site.
"""

import argparse
import csv
import gzip
import json
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from statistics import median
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from msl.activation import FORMAT, MANIFEST, SCHEDULES, VERSION, file_checksum
from msl.calibration import calibrate
from msl.calibration.stock import stock_time
from msl.support.units import MAX_RANKS
from msl.topology import load_topology
from msl.topology.builtin import built_in_machine
from msl.topology.physical import MachineTopology
from tools.benchmark_logs import log_text
from tools.fit_clusters import SITES, Site
from tools.measured import MeasuredPoint, Programs, read_cluster_points, report

MIN_SIZES = 5
DEFAULT_MAX_BYTES = 128 << 20
"""Where the range of a file ends if it states none, as the published programs do not."""


class Series(NamedTuple):
    """The published times of one collective on one machine. A size has one for each placement."""

    name: str
    machine: str
    nodes: int
    ranks: int
    collective: str
    times: dict[int, list[float]]


def read_series(folder: Path) -> Iterator[Series]:
    """Those with enough sizes, on machines that msl can describe."""
    by_name = defaultdict(list)
    with open(folder / "stock.csv", newline="") as file:
        for row in csv.DictReader(file):
            by_name[row["series"]].append(row)
    for name, rows in by_name.items():
        times = defaultdict(list)
        for row in rows:
            times[int(row["bytes"])].append(float(row["time_us"]))
        machine, nodes, ranks = rows[0]["machine"], int(rows[0]["nodes"]), int(rows[0]["ranks"])
        machine = str(folder / "machines" / machine) if machine.endswith(".toml") else machine
        if len(times) >= MIN_SIZES and ranks <= MAX_RANKS:
            yield Series(name, machine, nodes, ranks, rows[0]["collective"], dict(times))


def errors_left_out(series: Series, first: int) -> list[float]:
    """The relative errors at the other sizes, after calibrating on every second from `first`."""
    sizes = sorted(series.times)
    seen = {size: (series.times[size][0], series.times[size][-1]) for size in sizes[first::2]}
    with tempfile.TemporaryDirectory() as folder:
        log, output = Path(folder, "stock.log"), Path(folder, "site.toml")
        log.write_text(log_text(series.collective, seen, series.ranks, series.nodes))
        calibrate(log, series.machine, output, nodes=series.nodes)
        site = load_topology(output, series.nodes)
    return [
        abs(stock_time(series.collective, site, size) / time - 1)
        for size in sizes[1 - first :: 2]
        for time in series.times[size]
    ]


def score_stock(folder: Path) -> None:
    pooled: list[float] = []
    medians: list[float] = []
    for series in read_series(folder):
        halves = [errors_left_out(series, first) for first in (0, 1)]
        print(f"{series.name:34}", *(f"{median(errors):6.1%}" for errors in halves), flush=True)
        pooled += halves[0] + halves[1]
        medians += map(median, halves)
    high = sorted(pooled)[len(pooled) * 9 // 10]
    print(f"{len(pooled):,} times: median {median(pooled):.1%}, 90th percentile {high:.1%}")
    print(f"{len(medians) // 2} series: the worst median is {max(medians):.1%}")


def score_programs(folder: Path, site: Site, scratch: Path) -> None:
    """Reports the error on the site's other times, before and after each kind of log."""
    points = read_cluster_points(folder.parent, site.prefix)
    fewest = min(points)
    slowest_first = sorted(points[fewest], key=lambda point: -point.time_us)
    best = {point.size: point for point in slowest_first if point.size < DEFAULT_MAX_BYTES}
    bundled = sorted(best.values(), key=lambda point: point.size)

    def score(what: str, machine: MachineTopology) -> None:
        predicted: dict[MeasuredPoint, float] = {}
        for nodes, own in points.items():
            others = [point for point in own if point not in bundled]
            programs = Programs(folder, machine.joined(nodes), "msccl")
            predicted |= zip(others, programs.predict(others), strict=True)
        report(f"{site.machine}, {what}", predicted)

    def calibrated(
        machine: MachineTopology, times: dict[int, float], nodes: int, bundle: Path | None = None
    ) -> MachineTopology:
        log = scratch / "run.log"
        log.write_text(log_text("allreduce", times, nodes * machine.ranks, nodes))
        fitted = calibrate(log, machine, nodes=nodes, bundle=bundle).topology
        assert isinstance(fitted, MachineTopology)
        return MachineTopology(fitted.machine._replace(nodes=1))

    spec, like = built_in_machine(site.machine), built_in_machine(site.like)
    machine = MachineTopology(spec._replace(network=None, timings=like.timings))
    score("with no log", machine)
    if not site.caveat:  # or else the stock library was timed under other conditions
        name = f"{site.machine}_n{fewest}_allreduce"
        stock = next(series for series in read_series(folder) if series.name == name)
        machine = calibrated(machine, {size: min(t) for size, t in stock.times.items()}, fewest)
        score("with a stock log", machine)
    write_bundle(scratch, folder / "programs", bundled, fewest * machine.ranks)
    times = {point.size: point.time_us for point in bundled}
    score(f"with {len(times)} times of a bundle", calibrated(machine, times, fewest, scratch))


def write_bundle(folder: Path, programs: Path, points: Sequence[MeasuredPoint], ranks: int) -> None:
    """As much of a bundle as calibration reads, in which each point's size selects its program."""
    (folder / SCHEDULES).mkdir()
    files, checksums = [], {}
    for number, (program, group) in enumerate(groupby(points, key=lambda point: point.program)):
        sizes, path = [point.size for point in group], f"{SCHEDULES}/{number}.xml"
        (folder / path).write_bytes(gzip.decompress((programs / f"{program}.xml.gz").read_bytes()))
        checksums[path] = file_checksum(folder / path)
        record = {"path": path, "algorithm": program, "collective": "allreduce", "ranks": ranks}
        files.append(record | {"min_bytes": sizes[0], "max_bytes": sizes[-1]})
    manifest = {"format": FORMAT, "version": VERSION, "target": "msccl"}
    (folder / MANIFEST).write_text(json.dumps(manifest | {"files": files, "checksums": checksums}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the corpus's folder timings/")
    parser.add_argument("--only", choices=("stock", "programs"), help="default: both")
    options = parser.parse_args()
    if options.only != "programs":
        score_stock(options.folder)
    if options.only != "stock":
        for site in SITES:
            with tempfile.TemporaryDirectory() as scratch:
                score_programs(options.folder.resolve(), site, Path(scratch))


if __name__ == "__main__":
    main()
