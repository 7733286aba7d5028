"""Predictions as the tables that `mslc simulate` prints."""

import os
from collections.abc import Sequence

from msl.simulator.predict import Simulator
from msl.simulator.results import Prediction
from msl.support.console import table_text
from msl.support.units import format_size, short_figure

_NOT_SELECTED = "*"


def report_text(simulators: Sequence[Simulator], columns: Sequence[list[Prediction]]) -> str:
    """A table for each file, and for several files a last one that sets them side by side."""
    parts = [_one_file(*each) for each in zip(simulators, columns, strict=True)]
    are_rivals = len({simulator.placed.collective for simulator in simulators}) == 1
    return "\n\n".join(parts + ([_side_by_side(columns, are_rivals)] if len(columns) > 1 else []))


def _one_file(simulator: Simulator, predictions: list[Prediction]) -> str:
    loaded, schedule = simulator.loaded, simulator.loaded.schedule
    title = (
        f"{loaded.name}: {schedule.coll}, {schedule.protocol}, on {loaded.target.name}; "
        f"predicted for {simulator.topology.name} ({simulator.calibration})"
    )
    rows = [
        [
            "size",
            "time us",
            "algbw",
            "busbw",
            "bound us",
            "x bound",
            "baseline us",
            "speedup",
            "limit",
        ]
    ]
    for each in predictions:
        time = each.time_us
        rows.append(
            [
                format_size(each.bytes),
                _marked_time(each),
                _figure(each.algbw),
                _figure(each.busbw),
                _figure(each.bound_us),
                _figure(time / each.bound_us if time and each.bound_us else None),
                _figure(each.baseline_us),
                _figure(each.baseline_us / time if time and each.baseline_us else None),
                each.limit,
            ]
        )
    names = dict.fromkeys(each.baseline for each in predictions if each.baseline)
    notes = [f"baseline: {'; '.join(names)}"] if names else []
    notes += [simulator.doubt] if simulator.doubt else []
    reasons = dict.fromkeys(each.not_selected for each in predictions if each.not_selected)
    if reasons:
        notes.append(f"{_NOT_SELECTED} not selected by the runtime: {'; '.join(reasons)}")
    return "\n".join([title, table_text(rows, ">" * 8 + "<"), *notes])


def _side_by_side(columns: Sequence[list[Prediction]], are_rivals: bool) -> str:
    baselines = {tuple(each.baseline_us for each in column) for column in columns}
    has_baseline = len(baselines) == 1 and columns[0][0].baseline is not None
    names = [os.path.basename(column[0].file) for column in columns]
    if len(set(names)) < len(names):
        names = [column[0].file for column in columns]
    rows = [["size", *names, *["baseline"] * has_baseline, "fastest"]]
    for row in zip(*columns, strict=True):
        rivals = [
            (each.time_us, name)
            for each, name in zip(row, names, strict=True)
            if each.time_us and not (each.not_selected or each.doubt)
        ]
        stock = [row[0].baseline_us] * has_baseline
        rivals += [(time, "baseline") for time in stock if time]
        fastest = min(rivals, key=lambda rival: rival[0])[1] if rivals and are_rivals else "-"
        rows.append(
            [format_size(row[0].bytes), *map(_marked_time, row), *map(_figure, stock), fastest]
        )
    return "predicted time, us\n" + table_text(rows, ">" * (len(rows[0]) - 1) + "<")


def _marked_time(prediction: Prediction) -> str:
    time = "hangs" if prediction.time_us is None else _figure(prediction.time_us)
    return time + (_NOT_SELECTED if prediction.not_selected else " ")


def _figure(value: float | None) -> str:
    return "-" if value is None else short_figure(value)
