"""What a machine adds to a page: timelines, link loads, and time against size."""

import math
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from msl.activation import PLAN_TARGET
from msl.diagnostics import MslError, plural
from msl.simulator.evidence import PLAN_TIME_CAVEAT
from msl.simulator.network import vertex_name
from msl.simulator.predict import Simulator, default_sizes
from msl.simulator.results import LinkLoad, Prediction, Timeline
from msl.support.console import progress
from msl.support.units import format_size
from msl.topology import Topology
from msl.viewer.chart import Series, format_time, table, time_chart
from msl.viewer.excerpt import Excerpt, Json
from msl.viewer.link_map import link_map
from msl.viewer.markup import element, escaped, legal, shortened

_USUAL_SIZE = 1 << 20
_MAX_STEPS_SWEPT_FINELY = 100_000
_COARSE_STRIDE = 5
_MAX_BARS = 20_000
_BUSIEST_LINKS = 8
_SIZE_COLUMNS = (
    *("Size", "Predicted time", "Predicted baseline", "Bound"),
    *("Predicted speedup", "Predicted busbw", "Limit"),
)


class PredictedViews(NamedTuple):
    """One file's predictions: data for the page's script, and the views that need no script."""

    json: Json
    views: dict[str, str]


def predicted_views(
    excerpts: Sequence[Excerpt], topology: Topology, size: int | None, sizes: Sequence[int] | None
) -> list[PredictedViews]:
    """Each file's call of `size` bytes in detail, and its times at `sizes`."""
    simulators: dict[Excerpt, Simulator] = {}
    obstacles: dict[Excerpt, str] = {}
    for excerpt in excerpts:
        try:
            simulators[excerpt] = Simulator(excerpt.executable, topology)
        except MslError as error:
            obstacles[excerpt] = _why_not_simulated(excerpt, topology, error)
    sweeps = {each: _sweep(simulator, each, sizes) for each, simulator in simulators.items()}
    results = []
    for excerpt in excerpts:
        if excerpt in obstacles:
            words = f"No time is predicted on {topology.name}: {obstacles[excerpt]}."
            results.append(PredictedViews({"summary": legal(words)}, {}))
            continue
        compared = [n for n, other in enumerate(excerpts) if _is_same_call(other, excerpt)]
        lines = [_series(excerpts[n], sweeps.get(excerpts[n], [])) for n in compared]
        simulator, sweep = simulators[excerpt], sweeps[excerpt]
        prediction = simulator.predict(size or _typical_size(sweep))
        machine = f"{topology.name} ({prediction.calibration})"
        summary = _summary(prediction, machine)
        if simulator.model.borrowing:
            summary += f" {simulator.model.borrowing}."
        if simulator.why_no_speedup:
            summary += f" Expect no speedup over the baseline: {simulator.why_no_speedup}."
        if excerpt.status.faults:
            summary = f"This file is faulty, so do not rely on its times. {summary}"
        json: Json = {"summary": legal(summary), "compared": compared}
        views = {"sizes": _sizes_view(simulator, sweep, lines, machine)}
        if timeline := simulator.timeline(prediction.bytes):
            call = f"{_rounded(timeline.bytes)} on {machine}"
            json["timeline"] = _bars(timeline, excerpt) | {"call": legal(call)}
            views["links"] = _links_view(timeline, topology, excerpt, call)
        results.append(PredictedViews(json, views))
    return results


def _why_not_simulated(excerpt: Excerpt, topology: Topology, error: MslError) -> str:
    """Raises `error` again if the cause is the machine, which the user must then correct."""
    if error.code in {fault.code for fault in excerpt.status.faults}:
        return "this file cannot run to its end"
    hazards = {hazard.diagnostic.code for hazard in excerpt.executable.hazards(topology)}
    if error.code == "unsupported" or error.code in hazards:
        return error.diagnostics[0].message
    raise error


def _sweep(simulator: Simulator, excerpt: Excerpt, sizes: Sequence[int] | None) -> list[Prediction]:
    if not sizes:
        sizes = default_sizes([simulator])
        if len(excerpt.dataflow.operations) > _MAX_STEPS_SWEPT_FINELY:
            sizes = sorted(sizes[::-_COARSE_STRIDE])
    predictions = []
    with progress("predicting", len(sizes)) as advance:
        for size in sizes:
            predictions.append(simulator.predict(size))
            advance(1)
    return predictions


def _is_same_call(one: Excerpt, other: Excerpt) -> bool:
    first, second = one.executable.signature, other.executable.signature
    return (first.collective, first.ranks) == (second.collective, second.ranks)


def _typical_size(sweep: list[Prediction]) -> int:
    """The size nearest to 1 MiB, preferring those that run and that the runtime selects."""

    def unsuitability(row: Prediction) -> tuple[bool, bool, float]:
        return row.time_us is None, bool(row.not_selected), abs(math.log(row.bytes / _USUAL_SIZE))

    return min(sweep, key=unsuitability).bytes


def _rounded(size: int) -> str:
    rounded = format_size(size, rounded=True)
    return rounded if rounded == format_size(size) else f"about {rounded}"


def _summary(prediction: Prediction, machine: str) -> str:
    size = _rounded(prediction.bytes)
    if prediction.time_us is None:
        return f"A call of {size} hangs, so no time is predicted for it on {machine}."
    words = f"Predicted {format_time(prediction.time_us)} for {size} on {machine}"
    unselected = f" Not selected: {prediction.not_selected}." if prediction.not_selected else ""
    return f"{words}; {prediction.limit}.{unselected}"


def _bars(timeline: Timeline, excerpt: Excerpt) -> Json:
    """The operations of the shown ranks and of the critical path, in as many iterations as fit."""
    step = excerpt.row[timeline.last_operation]
    wanted = step >= 0
    wanted[timeline.critical] = True
    so_far = np.cumsum(np.bincount(timeline.iteration[wanted], minlength=1))
    iterations = max(1, int(np.searchsorted(so_far, _MAX_BARS, side="right")))
    wanted &= timeline.iteration < iterations
    rows = np.flatnonzero(wanted)
    rank = excerpt.dataflow.operations.rank[timeline.operation[rows]]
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
        load = format_size(link.bytes, rounded=True), link.flows, f"{link.busy:.1%}"
        alike.setdefault(load, []).append(link)
    rows = [
        (*load, len(links), f"{vertex_name(links[0].tail)} to {vertex_name(links[0].head)}")
        for load, links in islice(alike.items(), _BUSIEST_LINKS)
    ]
    title = f"{shortened(excerpt.dataflow.name)}, {call}"
    heading = f"The busiest of {plural(len(used), 'link')} in use"
    columns = "Carries", "Connections", "Predicted busy", "Links", "Such as"
    busiest = element("div", element("h2", escaped(heading)) + table(columns, rows))
    return link_map(topology, timeline.links, excerpt.ranks, title, excerpt.status) + busiest


def _series(excerpt: Excerpt, sweep: list[Prediction]) -> Series:
    """A file without predictions has no points, but keeps its place in the legend."""
    status = excerpt.status
    caveats = [status.codes] if sweep else [status.codes, "no time is predicted"]
    return Series(
        excerpt.name,
        [(row.bytes, row.time_us) for row in sweep],
        hollow=[row.bytes for row in sweep if row.not_selected],
        caveat="; ".join(filter(None, caveats)),
        is_faulty=bool(status.faults),
    )


def _sizes_view(
    simulator: Simulator, own: list[Prediction], alike: list[Series], machine: str
) -> str:
    """The chart has every file of the same collective and ranks; the table has this one."""
    series = list(alike)
    for name in dict.fromkeys(row.baseline for row in own if row.baseline):
        points = [(row.bytes, row.baseline_us) for row in own if row.baseline == name]
        caveat = simulator.baseline_caveat or ""
        series.append(Series(f"baseline: {name}", points, "baseline", caveat=caveat))
    if any(row.bound_us for row in own):
        series.append(Series("lower bound", [(row.bytes, row.bound_us) for row in own], "bound"))
    rows = [
        (
            f"{row.bytes:,} B" if row.bytes % 1024 else format_size(row.bytes),
            "hangs" if row.time_us is None else format_time(row.time_us),
            *(format_time(time) if time else "" for time in (row.baseline_us, row.bound_us)),
            f"{row.speedup:.2f}x" if row.speedup and not row.not_selected else "",
            f"{row.busbw:.3g} GB/s" if row.busbw else "",
            row.limit + (f"; not selected: {row.not_selected}" if row.not_selected else ""),
        )
        for row in own
    ]
    bases = list(dict.fromkeys(row.basis for row in own))
    if simulator.executable.target.name == PLAN_TARGET and any(row.speedup for row in own):
        bases.append(PLAN_TIME_CAVEAT)
    notes = "".join(element("p", escaped(f"Speedup: {basis}.")) for basis in bases)
    chart = time_chart(series, title=f"Predicted on {machine}")
    return chart + element("div", notes + table(_SIZE_COLUMNS, rows))
