"""Reads a folder of measured collective times, and scores predictions against it."""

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
from msl.topology import Topology
from msl.topology.timings import Calibration

CLEAR_DIFFERENCE = 1.2
"""The ratio from which two measured times count as different."""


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
    with open(folder / "series.csv", newline="") as file:
        collective = {row["series"]: row["collective"] for row in csv.DictReader(file)}
    with open(folder / "points.csv", newline="") as file:
        return [
            MeasuredPoint(
                r["series"],
                collective[r["series"]],
                r["program"],
                int(r["size_bytes"]),
                float(r["time_us"]),
            )
            for r in csv.DictReader(file)
        ]


class Programs:
    """The measured programs on one machine, each loaded once and predicted with many constants."""

    def __init__(self, folder: Path, topology: Topology, target: str) -> None:
        self._folder, self._topology, self._target = folder, topology, target
        self._models: dict[str, FifoModel] = {}

    def predict(
        self, points: list[MeasuredPoint], calibration: Calibration | None = None
    ) -> list[float]:
        for name in dict.fromkeys(point.program for point in points):
            if name not in self._models:
                path = self._folder / "programs" / f"{name}.xml.gz"
                model = fifo_model(load_executable(path, self._target), self._topology)
                assert model, "the measured programs are MSCCL XML"
                self._models[name] = model
            if calibration:
                self._models[name].price_with(calibration)
        return [self._models[point.program].time(point.size) for point in points]


def errors(predicted: Mapping[MeasuredPoint, float]) -> tuple[float, float, float]:
    """The median, the 90th percentile and the largest of the relative errors."""
    relative = [abs(time / point.time_us - 1) for point, time in predicted.items()]
    median, high, worst = np.percentile(relative, [50, 90, 100])
    return float(median), float(high), float(worst)


def orderings(predicted: Mapping[MeasuredPoint, float]) -> tuple[int, int]:
    """Of the pairs of programs whose times at a size clearly differ: those in order, and all."""
    groups: dict[tuple[str, int], list[MeasuredPoint]] = defaultdict(list)
    for point in predicted:
        groups[point.collective, point.size].append(point)
    is_in_order = [
        predicted[fast] < predicted[slow]
        for group in groups.values()
        for fast, slow in combinations(_by_time(group), 2)
        if slow.time_us > CLEAR_DIFFERENCE * fast.time_us
    ]
    return sum(is_in_order), len(is_in_order)


def _by_time(points: Iterable[MeasuredPoint]) -> list[MeasuredPoint]:
    return sorted(points, key=lambda point: point.time_us)
