"""What a machine adds to a page: timelines, link loads, and time against size."""

import math
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from msl.backends.msccl.targets import collective_name
from msl.diagnostics import plural
from msl.loader.sources import Loaded
from msl.simulator.predict import Simulator, default_sizes
from msl.simulator.results import LinkLoad, Prediction, Timeline
from msl.support.console import progress
from msl.support.units import format_size
from msl.topology import Topology
from msl.viewer.chart import Series, format_time, table, time_chart
from msl.viewer.excerpt import Excerpt, Json
from msl.viewer.link_map import format_bytes, link_map, vertex_name
from msl.viewer.markup import element, escaped, legal, shortened

_USUAL_SIZE = 1 << 20
_MAX_STEPS_SWEPT_FINELY = 100_000
_MAX_BARS, _BUSIEST_LINKS = 20_000, 8


class Predicted(NamedTuple):
    """For one file, the script's data and the markup of the views that need no script."""

    json: Json
    views: dict[str, str]


def predicted(
    excerpts: Sequence[Excerpt], topology: Topology, size: int | None, sizes: Sequence[int] | None
) -> list[Predicted]:
    files = [excerpt.loaded for excerpt in excerpts]
    simulators = {n: Simulator(f, topology) for n, f in enumerate(files) if f.verifier.execution}
    sweeps = {number: _sweep(simulator, sizes) for number, simulator in simulators.items()}
    results = []
    for number, excerpt in enumerate(excerpts):
        if number not in simulators:
            words = f"No time is predicted on {topology.name}: this file cannot run to its end."
            results.append(Predicted({"summary": legal(words)}, {}))
            continue
        alike = [n for n, other in enumerate(files) if _is_same_call(other, files[number])]
        lines = [_series(excerpts[n], sweeps.get(n, [])) for n in alike]
        simulator, sweep = simulators[number], sweeps[number]
        prediction = simulator.predict(size or _typical_size(sweep))
        machine = f"{topology.name} ({prediction.calibration})"
        summary = _summary(prediction, machine)
        if excerpt.verdict.faults:
            summary = f"This file is faulty, so do not rely on its times. {summary}"
        json = {"summary": legal(summary), "compared": alike}
        result = Predicted(json, {"sizes": _sizes_view(sweep, lines, machine)})
        if timeline := simulator.timeline(prediction.bytes):
            call = f"{_rounded(timeline.bytes)} on {machine}"
            result.json["timeline"] = _bars(timeline, excerpt) | {"call": legal(call)}
            result.views["links"] = _links_view(timeline, topology, excerpt, call)
        results.append(result)
    return results


def _sweep(simulator: Simulator, sizes: Sequence[int] | None) -> list[Prediction]:
    is_slow = len(simulator.executable.schedule.steps) > _MAX_STEPS_SWEPT_FINELY
    chosen, rows = sizes or sorted(default_sizes([simulator])[:: -5 if is_slow else 1]), []
    with progress("predicting", len(chosen)) as advance:
        for size in chosen:
            rows.append(simulator.predict(size))
            advance(1)
    return rows


def _is_same_call(one: Loaded, other: Loaded) -> bool:
    calls = {(collective_name(f.schedule.coll), f.schedule.ranks) for f in (one, other)}
    return len(calls) == 1


def _typical_size(sweep: list[Prediction]) -> int:
    def unsuitability(row: Prediction) -> tuple[bool, bool, float]:
        return row.time_us is None, bool(row.not_selected), abs(math.log(row.bytes / _USUAL_SIZE))

    return min(sweep, key=unsuitability).bytes


def _rounded(size: int) -> str:
    is_round = format_bytes(size) == format_size(size)
    return format_bytes(size) if is_round else f"about {format_bytes(size)}"


def _summary(prediction: Prediction, machine: str) -> str:
    size = _rounded(prediction.bytes)
    if prediction.time_us is None:
        return f"A call of {size} hangs, so no time is predicted for it on {machine}."
    words = f"Predicted {format_time(prediction.time_us)} for {size} on {machine}"
    unselected = prediction.not_selected and f" Not selected: {prediction.not_selected}."
    return f"{words}; {prediction.limit}.{unselected or ''}"


def _bars(timeline: Timeline, excerpt: Excerpt) -> Json:
    """The operations of the shown ranks and of the critical path, in as many iterations as fit."""
    step = excerpt.row[timeline.last_operation]
    wanted = step >= 0
    wanted[timeline.critical] = True
    so_far = np.cumsum(np.bincount(timeline.iteration[wanted], minlength=1))
    iterations = max(1, int(np.searchsorted(so_far, _MAX_BARS, side="right")))
    wanted &= timeline.iteration < iterations
    rows = np.flatnonzero(wanted)
    rank = excerpt.loaded.schedule.blocks.rank[
        excerpt.loaded.schedule.block_of_steps()[timeline.operation[rows]]
    ]
    return {
        "time": round(timeline.time_us, 3),
        "iterations": timeline.iterations,
        "shownIterations": min(iterations, timeline.shown_iterations),
        "step": step[rows].tolist(),
        "rank": rank.tolist(),
        "iteration": timeline.iteration[rows].tolist(),
        "start": timeline.start[rows].round(3).tolist(),
        "end": timeline.end[rows].round(3).tolist(),
        "critical": np.searchsorted(rows, timeline.critical[wanted[timeline.critical]]).tolist(),
    }


def _links_view(timeline: Timeline, topology: Topology, excerpt: Excerpt, call: str) -> str:
    used = sorted((link for link in timeline.links if link.bytes), key=lambda link: -link.busy)
    alike: dict[tuple[str, int, str], list[LinkLoad]] = {}
    for link in used:
        alike.setdefault((format_bytes(link.bytes), link.flows, f"{link.busy:.1%}"), []).append(
            link
        )
    rows = [
        (*load, len(links), f"{vertex_name(links[0].tail)} to {vertex_name(links[0].head)}")
        for load, links in islice(alike.items(), _BUSIEST_LINKS)
    ]
    title = f"{shortened(excerpt.loaded.schedule.name)}, {call}"
    heading = f"The busiest of {plural(len(used), 'link')} in use"
    columns = "Carries", "Connections", "Predicted busy", "Links", "Such as"
    busiest = element("div", element("h2", escaped(heading)) + table(columns, rows))
    return link_map(topology, timeline.links, excerpt.ranks, title, excerpt.verdict) + busiest


def _series(excerpt: Excerpt, sweep: list[Prediction]) -> Series:
    """A file that cannot run has no points, but keeps its place in the legend."""
    verdict = excerpt.verdict
    return Series(
        excerpt.loaded.name,
        [(row.bytes, row.time_us) for row in sweep],
        hollow=[row.bytes for row in sweep if row.not_selected],
        caveat=verdict.codes if sweep else f"{verdict.codes}; no time is predicted",
        is_faulty=bool(verdict.faults),
    )


def _sizes_view(own: list[Prediction], alike: list[Series], machine: str) -> str:
    """The chart has every file of the same collective and ranks; the table has this one."""
    series = list(alike)
    for name in dict.fromkeys(row.baseline for row in own if row.baseline):
        points = [(row.bytes, row.baseline_us) for row in own if row.baseline == name]
        series.append(Series(f"baseline: {name}", points, "baseline"))
    if any(row.bound_us for row in own):
        series.append(Series("lower bound", [(row.bytes, row.bound_us) for row in own], "bound"))
    rows = [
        (
            f"{row.bytes:,} B" if row.bytes % 1024 else format_size(row.bytes),
            "hangs" if row.time_us is None else format_time(row.time_us),
            *(format_time(time) if time else "" for time in (row.baseline_us, row.bound_us)),
            f"{row.busbw:.3g} GB/s" if row.busbw else "",
            row.limit + (f"; not selected: {row.not_selected}" if row.not_selected else ""),
        )
        for row in own
    ]
    columns = "Size", "Predicted time", "Predicted baseline", "Bound", "Predicted busbw", "Limit"
    return time_chart(series, title=f"Predicted on {machine}") + table(columns, rows)
