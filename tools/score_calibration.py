"""Calibrates on every second size of each published stock series, and scores the other sizes."""

import argparse
import csv
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from msl.calibration import calibrate
from msl.calibration.stock import stock_time
from msl.support.units import MAX_RANKS
from msl.topology import load_topology
from tools.benchmark_logs import log_text

MIN_SIZES = 5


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds stock.csv and machines/")
    pooled: list[float] = []
    medians: list[float] = []
    for series in read_series(parser.parse_args().folder):
        halves = [errors_left_out(series, first) for first in (0, 1)]
        print(f"{series.name:34}", *(f"{median(errors):6.1%}" for errors in halves), flush=True)
        pooled += halves[0] + halves[1]
        medians += map(median, halves)
    high = sorted(pooled)[len(pooled) * 9 // 10]
    print(f"{len(pooled):,} times: median {median(pooled):.1%}, 90th percentile {high:.1%}")
    print(f"{len(medians) // 2} series: the worst median is {max(medians):.1%}")


if __name__ == "__main__":
    main()
