"""Predictions as the tables that `mslc simulate` prints."""

import os
from collections.abc import Iterator, Sequence

from msl.activation import PLAN_TARGET
from msl.simulator.evidence import MODEL_WORDS, PLAN_TIME_CAVEAT
from msl.simulator.predict import Simulator
from msl.simulator.results import Prediction
from msl.support.console import table_text
from msl.support.units import format_number, format_size

_NOT_SELECTED = "*"
_COLUMNS = "size", "time us", "algbw", "busbw", "bound us", "x bound", "baseline us", "speedup"


def report_text(simulators: Sequence[Simulator], predictions: Sequence[list[Prediction]]) -> str:
    """A table for each file, and for several files a last one that sets them side by side."""
    tables = [_one_file(*each) for each in zip(simulators, predictions, strict=True)]
    if len(simulators) > 1:
        collectives = {simulator.executable.signature.collective for simulator in simulators}
        tables.append(_side_by_side(simulators, predictions, are_comparable=len(collectives) == 1))
    return "\n\n".join(tables)


def _one_file(simulator: Simulator, predictions: list[Prediction]) -> str:
    executable, signature = simulator.executable, simulator.executable.signature
    title = (
        f"{executable.name}: {signature.runtime_call or signature.collective}, "
        f"{executable.resources.protocol}, on {executable.target.name}; "
        f"predicted for {simulator.topology.name} ({simulator.model.calibration})"
    )
    rows = [[*_COLUMNS, "limit"]]
    for each in predictions:
        rows.append(
            [
                format_size(each.bytes),
                _marked_time(each),
                _number(each.algbw),
                _number(each.busbw),
                _number(each.bound_us),
                _ratio(each.time_us, each.bound_us),
                _number(each.baseline_us),
                _number(each.speedup),
                each.limit,
            ]
        )
    table = table_text(rows, ">" * len(_COLUMNS) + "<")
    return "\n".join([title, table, *_footer(simulator, predictions)])


def _footer(simulator: Simulator, predictions: list[Prediction]) -> Iterator[str]:
    with_baseline = [each for each in predictions if each.baseline]
    if with_baseline:
        yield f"baseline: {'; '.join(dict.fromkeys(str(each.baseline) for each in with_baseline))}"
        if simulator.baseline_caveat:
            yield simulator.baseline_caveat
    if any(each.speedup for each in predictions):
        yield f"time: from {MODEL_WORDS[simulator.model.calibration]}"
        if simulator.executable.target.name == PLAN_TARGET:
            yield PLAN_TIME_CAVEAT
    for lack in dict.fromkeys(simulator.why_not_compared(each.bytes) for each in with_baseline):
        if lack:
            yield f"no speedup is shown: {lack}"
    if simulator.model.borrowing:
        yield simulator.model.borrowing
    if simulator.warning:
        yield simulator.warning
    if reasons := dict.fromkeys(each.not_selected for each in predictions if each.not_selected):
        yield f"{_NOT_SELECTED} not selected by the runtime: {'; '.join(reasons)}"


def _side_by_side(
    simulators: Sequence[Simulator], by_file: Sequence[list[Prediction]], are_comparable: bool
) -> str:
    """The files' times in columns. The fastest is named only if they compute one collective.

    The baseline takes part in that where the evidence bears a speedup for every file.
    """
    baselines = {tuple(each.baseline_us for each in predictions) for predictions in by_file}
    has_baseline = len(baselines) == 1 and by_file[0][0].baseline is not None
    names = [os.path.basename(predictions[0].file) for predictions in by_file]
    if len(set(names)) < len(names):
        names = [predictions[0].file for predictions in by_file]
    rows = [["size", *names, *(["baseline"] if has_baseline else []), "fastest"]]
    for at_size in zip(*by_file, strict=True):
        cells = [format_size(at_size[0].bytes), *map(_marked_time, at_size)]
        usable = [
            (each.time_us, name)
            for each, name in zip(at_size, names, strict=True)
            if each.time_us and not (each.not_selected or each.doubt)
        ]
        if has_baseline:
            cells.append(_number(baseline_us := at_size[0].baseline_us))
            size = at_size[0].bytes
            if baseline_us and not any(each.missing_evidence(size) for each in simulators):
                usable.append((baseline_us, "baseline"))
        fastest = min(usable, key=lambda pair: pair[0])[1] if usable and are_comparable else "-"
        rows.append([*cells, fastest])
    table = table_text(rows, ">" * (len(rows[0]) - 1) + "<")
    sizes = [each.bytes for each in by_file[0]]
    if has_baseline and any(each.missing_evidence(size) for each in simulators for size in sizes):
        table += "\nwhere no speedup is shown above, `fastest` is among the files alone"
    return f"predicted time, us\n{table}"


def _marked_time(prediction: Prediction) -> str:
    time = "hangs" if prediction.time_us is None else _number(prediction.time_us)
    return time + (_NOT_SELECTED if prediction.not_selected else " ")


def _number(value: float | None) -> str:
    return "-" if value is None else format_number(value)


def _ratio(numerator: float | None, denominator: float | None) -> str:
    return _number(numerator / denominator if numerator and denominator else None)
