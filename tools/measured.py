"""Reads a corpus of published collective times, and scores predictions against it.

The corpus has two folders: `measured`, mostly of programs on one node, and `timings`, of the stock
libraries and of programs across nodes.
"""

import csv
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np

from msl.loader.sources import load_executable
from msl.simulator.fifo import FifoModel, fifo_model
from msl.support.units import MAX_RANKS
from msl.topology import Topology, load_topology, machine_names
from msl.topology.machine import NETWORKS
from msl.topology.physical import MachineTopology
from msl.topology.timings import Calibration, NetworkCosts

CLEAR_DIFFERENCE = 1.2
"""The ratio from which two measured times count as different."""
_OLDER_STOCK = {
    "a100_80g_nccl_allreduce_mpi": "dgx_a100",
    "a100x64_nccl_alltoall": "dgx_a100",
    "h100_nccl_allgather": "dgx_h100",
    "h100_nccl_allreduce_nvls": "dgx_h100",
}
"""The series of stock NCCL in the folder `measured` that still stand for it, and their machines."""


class MeasuredPoint(NamedTuple):
    """One measured time. `program` is empty where the stock library chose its own algorithm."""

    series: str
    collective: str
    program: str
    size: int
    time_us: float

    @property
    def configuration(self) -> str:
        """The program without its protocol."""
        return self.program.rpartition("_")[0]

    @property
    def family(self) -> str:
        """The program without its protocol, instances and channels."""
        return re.sub(r"_[ci]\d+", "", self.configuration)


def read_points(folder: Path) -> list[MeasuredPoint]:
    """The points of the folder `measured`."""
    collective = {row["series"]: row["collective"] for row in _rows(folder / "series.csv")}
    return [
        MeasuredPoint(
            row["series"],
            collective[row["series"]],
            row["program"],
            int(row["size_bytes"]),
            float(row["time_us"]),
        )
        for row in _rows(folder / "points.csv")
    ]


class StockSeries(NamedTuple):
    """The stock library's times for one collective on one cluster, as (bytes, microseconds).

    `machine` is a built-in name or a path. `network` is one of NETWORKS, or None for any other.
    """

    name: str
    source: str
    collective: str
    machine: str
    nodes: int
    network: str | None
    is_host_bound: bool
    """Whether one thread drove all the GPUs, so that small sizes show the host."""
    times: list[tuple[int, float]]

    def topology(self) -> MachineTopology:
        """The cluster, on its own kind of network, with no more nodes than msl takes."""
        node = load_topology(self.machine)
        assert isinstance(node, MachineTopology)
        nodes = min(self.nodes, MAX_RANKS // node.ranks)
        return MachineTopology(node.machine._replace(nodes=nodes, network=self.network))


def read_stock(corpus: Path) -> list[StockSeries]:
    """The series of both folders, each size with the lesser time of its placements."""
    times: dict[str, dict[int, float]] = defaultdict(dict)
    rows = _rows(corpus / "timings" / "stock.csv")
    older = (point for point in read_points(corpus / "measured") if point.series in _OLDER_STOCK)
    for series, size, time in [
        *((row["series"], int(row["bytes"]), float(row["time_us"])) for row in rows),
        *((point.series, point.size, point.time_us) for point in older),
    ]:
        times[series][size] = min(time, times[series].get(size, time))

    def series_of(row: Mapping[str, str], machine: str, network: str) -> StockSeries:
        if machine.endswith(".toml"):
            is_built_in = (name := machine.removesuffix(".toml")) in machine_names()
            machine = name if is_built_in else str(corpus / "timings" / "machines" / machine)
        kind = next((each for each in NETWORKS if network.lower().startswith(each)), None)
        return StockSeries(
            row["series"],
            row["source"],
            row["collective"],
            machine,
            int(row["nodes"]),
            kind,
            row["launch"] == "one_thread",
            sorted(times[row["series"]].items()),
        )

    return [
        series_of(row, row["machine"], row["network"])
        for row in _rows(corpus / "timings" / "stock_series.csv")
    ] + [
        series_of(row, _OLDER_STOCK[row["series"]], "infiniband")
        for row in _rows(corpus / "measured" / "series.csv")
        if row["series"] in _OLDER_STOCK
    ]


def read_cluster_points(corpus: Path, site: str) -> dict[int, list[MeasuredPoint]]:
    """The times of the programs of `site` for each number of nodes, without the stalls."""
    points: dict[int, list[MeasuredPoint]] = defaultdict(list)
    for row in _rows(corpus / "timings" / "points.csv"):
        if row["program"].startswith(site) and row["stall"] == "0":
            series, size, time = f"{site}_n{row['nodes']}", int(row["bytes"]), float(row["time_us"])
            point = MeasuredPoint(series, row["collective"], row["program"], size, time)
            points[int(row["nodes"])].append(point)
    return dict(sorted(points.items()))


def _rows(path: Path) -> list[dict[str, str]]:
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


class Programs:
    """The measured programs on one machine, each loaded once and predicted with many constants."""

    def __init__(self, folder: Path, topology: Topology, target: str) -> None:
        self._folder, self._topology, self._target = folder, topology, target
        self._models: dict[str, FifoModel] = {}

    def predict(
        self,
        points: list[MeasuredPoint],
        calibration: Calibration | None = None,
        network: NetworkCosts | None = None,
    ) -> list[float]:
        for name in dict.fromkeys(point.program for point in points):
            if name not in self._models:
                path = self._folder / "programs" / f"{name}.xml.gz"
                model = fifo_model(load_executable(path, self._target), self._topology)
                assert model, "the measured programs are MSCCL XML"
                self._models[name] = model
            if calibration:
                self._models[name].price_with(calibration, network)
        return [self._models[point.program].time(point.size) for point in points]


def errors(predicted: Mapping[MeasuredPoint, float]) -> tuple[float, float, float]:
    """The median, the 90th percentile and the largest of the relative errors."""
    relative = [abs(time / point.time_us - 1) for point, time in predicted.items()]
    median, high, worst = np.percentile(relative, [50, 90, 100])
    return float(median), float(high), float(worst)


def orderings(predicted: Mapping[MeasuredPoint, float]) -> tuple[int, int]:
    """Of the pairs of programs whose times at a size clearly differ: those in order, and all."""
    is_in_order = [
        predicted[fast] < predicted[slow]
        for group in _rivals(predicted)
        for fast, slow in combinations(_by_time(group), 2)
        if slow.time_us > CLEAR_DIFFERENCE * fast.time_us
    ]
    return sum(is_in_order), len(is_in_order)


def good_choices(predicted: Mapping[MeasuredPoint, float]) -> tuple[int, int]:
    """Of the sizes: those at which the predicted best is not clearly slower than the best; all."""
    is_good = [
        min(group, key=predicted.__getitem__).time_us
        <= CLEAR_DIFFERENCE * _by_time(group)[0].time_us
        for group in _rivals(predicted)
    ]
    return sum(is_good), len(is_good)


def report(what: str, predicted: Mapping[MeasuredPoint, float]) -> None:
    median, high, worst = errors(predicted)
    text = f"median {median:5.1%}, 90th percentile {high:5.1%}, worst {worst:5.1%}"
    print(f"{what:50} {len(predicted):4} points, {text}", flush=True)


def report_ranking(predicted: Mapping[MeasuredPoint, float]) -> None:
    (right, pairs), (good, sizes) = orderings(predicted), good_choices(predicted)
    print(f"{'':50} {right / pairs:.1%} of {pairs:,} clearly different pairs in order")
    print(f"{'':50} the predicted best is near the best at {good / sizes:.1%} of {sizes} sizes")


def _rivals(points: Iterable[MeasuredPoint]) -> Iterable[list[MeasuredPoint]]:
    """The points of each machine, collective and size. A series' name begins with its machine."""
    groups: dict[tuple[str, str, int], list[MeasuredPoint]] = defaultdict(list)
    for point in points:
        machine = re.match(r"[^_]*(_n\d+)?", point.series)
        groups[machine[0] if machine else "", point.collective, point.size].append(point)
    return groups.values()


def _by_time(points: Iterable[MeasuredPoint]) -> list[MeasuredPoint]:
    return sorted(points, key=lambda point: point.time_us)
