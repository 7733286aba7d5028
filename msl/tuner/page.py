"""A bundle's manifest as a page, and as the tables that the command prints."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from math import isqrt
from typing import Any

from msl.activation import LIBRARY_VARIABLE, channels_needed
from msl.backends.registry import target_named
from msl.backends.target import Target
from msl.diagnostics import plural
from msl.support.shared_libraries import RUNTIMES
from msl.support.units import format_size
from msl.tuner.calls import EITHER, served
from msl.viewer.chart import Section, Series, SizeRange, chart_page

Json = dict[str, Any]

SIZE_COLUMNS = "Size", "File's algorithm", "Predicted us", "Stock us", "Speedup"
_SELECTION_COLUMNS = "Size", "File", "Range", "Condition"
_FILE_COLUMNS = "File", "Algorithm", "Condition", "Threadblocks", "Channels", "Scratch, MiB"
_NO_FILE = "(left to the stock library)"
_BAND = 1.15
"""The factor by which the shaded band of a single size reaches to either side of it."""


def page(manifest: Json) -> str:
    target = target_named(manifest["target"])
    files = manifest["files"]
    sections = [
        *_listing("Warnings", "Before you deploy", manifest["hazards"]),
        _deployment(manifest, target),
        *_listing("Notes", "On this bundle", manifest["notes"]),
        *(_chart(calls, files, target) for calls in manifest["predictions"]),
        _files(files, target),
        _measuring(manifest),
    ]
    caveat = "Every time on this page is predicted by a simulator, and none is measured."
    title = f"Tuned schedules for {target.name}"
    return chart_page(title, sections, notes=[caveat, manifest["baseline"]])


def size_rows(calls: Json, files: Sequence[Json]) -> list[list[str]]:
    """The cells under SIZE_COLUMNS, for one of a manifest's `predictions`."""
    algorithms = {file["path"]: file["algorithm"] for file in files}
    rows = []
    for row in calls["sizes"]:
        # A size without a file has a speedup only where the bundle changes its time.
        is_changed = row["file"] or row["time_us"] != row["baseline_us"]
        speedup = f"{row['speedup']:.2f}" if is_changed and row["speedup"] else "-"
        cells = [f"{time:,.1f}" if time else "-" for time in (row["time_us"], row["baseline_us"])]
        algorithm = algorithms.get(row["file"], _NO_FILE)
        rows.append([format_size(row["bytes"]), algorithm, *cells, speedup])
    return rows


def basis(calls: Json) -> str:
    """The sentences that name the simulator's calibration and the baseline."""
    names = dict.fromkeys(row["baseline"] for row in calls["sizes"] if row["baseline_us"])
    baseline = ", ".join(names) or "none is known, so any file that fits is taken"
    status = calls["calibration"]
    return f"Predicted: the simulator is {status} for this machine. Baseline: {baseline}."


def _listing(heading: str, column: str, sentences: Sequence[str]) -> Iterator[Section]:
    if sentences:
        yield Section(heading, columns=[column], rows=[[sentence] for sentence in sentences])


def _deployment(manifest: Json, target: Target) -> Section:
    runtime = RUNTIMES[target.name]
    library = f"/path/to/{runtime.soname}"
    rows = [
        ("In a job script", f"export {LIBRARY_VARIABLE}={library}; source BUNDLE/env.sh"),
        ("Or in Python, before importing torch", f'msl.activate("BUNDLE", library="{library}")'),
    ]
    ranks = " or ".join(map(str, sorted({file["ranks"] for file in manifest["files"]})))
    notes = [
        f"The bundle needs {runtime.description}; no other library loads it. BUNDLE is the folder "
        "of this page. Both ways check the library and load it.",
        f"Every group of {ranks} ranks selects these files, wherever its ranks lie.",
    ]
    if (channels := channels_needed(manifest)) > 1:
        notes.append(f"NCCL_MAX_NCHANNELS, if it is set, must be at least {channels}.")
    if target.reads_folder:
        notes.append(
            "The runtime loads every file in xml/, so put nothing else there. It then loads none "
            "from its own folder of files."
        )
    return Section("Deploy it", columns=("Where", "What to write"), rows=rows, notes=notes)


def _chart(calls: Json, files: Sequence[Json], target: Target) -> Section:
    def line(key: str) -> list[tuple[int, float | None]]:
        return [(row["bytes"], row[key]) for row in calls["sizes"]]

    series = [
        Series("With the bundle", line("time_us")),
        Series("Stock library", line("baseline_us"), "baseline"),
        Series("Lower bound", line("bound_us"), "bound"),
    ]
    rows = [
        [size, *_selection(row, calls, files, target), *values]
        for (size, _, *values), row in zip(size_rows(calls, files), calls["sizes"], strict=True)
    ]
    notes = [basis(calls)]
    if reason := calls.get("unreachable"):
        notes.insert(0, f"No speedup is given: {reason}")
    shades = list(_served_ranges(calls["sizes"], files))
    columns = *_SELECTION_COLUMNS, *SIZE_COLUMNS[2:]
    return Section(calls["title"], series, shades, columns, rows, notes)


def _served_ranges(rows: Sequence[Json], files: Sequence[Json]) -> Iterator[SizeRange]:
    """Each file's range, kept clear of the sizes that do not select a file."""
    by_path = {file["path"]: file for file in files}
    unserved = [row["bytes"] for row in rows if not row["file"]]
    for path, run in groupby(rows, lambda row: row["file"]):
        if not path:
            continue
        file, sizes = by_path[path], [row["bytes"] for row in run]
        spans = [(sizes[0], sizes[-1], file["min_bytes"], file["max_bytes"])]
        if file["chunks"].bit_count() > 1:  # no power of two on the axis divides into them
            spans = [(size, size, round(size / _BAND), round(size * _BAND)) for size in sizes]
        for first, last, low, high in spans:
            below = [isqrt(size * first) + 1 for size in unserved if size < first]
            above = [isqrt(size * last) for size in unserved if size > last]
            low, high = max(low, file["min_bytes"], *below), min(high, file["max_bytes"], *above)
            yield SizeRange(low, high, file["algorithm"])


def _selection(row: Json, calls: Json, files: Sequence[Json], target: Target) -> list[str]:
    """The size's file, range and condition; or the condition that keeps it from a file."""
    for file in files:
        if file["path"] == row["file"]:
            return [file["path"], _range(file), _divisibility(file, target)]
    for file in files:
        is_same_call = (file["collective"], file["ranks"]) == (calls["collective"], calls["ranks"])
        is_placed = served(calls["placement"])[0] in served(file["placement"])
        if is_same_call and is_placed and file["min_bytes"] <= row["bytes"] <= file["max_bytes"]:
            return [_NO_FILE, "-", f"not {_divisibility(file, target)}"]
    return [_NO_FILE, "-", "in no file's range"]


def _range(file: Json) -> str:
    return f"{format_size(file['min_bytes'])} to {format_size(file['max_bytes'])}"


def _divisibility(file: Json, target: Target) -> str:
    if file["chunks"] == 1:
        return "any count"
    unit = "byte" if file["collective"] in target.counted_in_bytes else "element"
    return f"a multiple of {plural(file['chunks'], unit)}"


def _files(files: Sequence[Json], target: Target) -> Section:
    rows, notes = [], []
    for file in files:
        placement = "in or out of place" if file["placement"] == EITHER else file["placement"]
        condition = f"{placement.replace('-', ' ')}, {_range(file)}, {_divisibility(file, target)}"
        needs = file["threadblocks"], file["channels"], -(-file["scratch_bytes"] >> 20)
        rows.append((file["path"], file["algorithm"], condition, *needs))
        if origin := file.get("carried_from"):
            notes.append(f"{file['path']} is carried over from the runtime's own {origin}.")
        notes += [f"{file['path']}: {note}" for note in file["notes"]]
    rule = (
        "A call selects a file only if it meets the file's condition. The size "
        "of an allgather, reduce-scatter or alltoall counts the shares of all ranks."
    )
    return Section("Files", columns=_FILE_COLUMNS, rows=rows, notes=[rule, *notes])


def _measuring(manifest: Json) -> Section:
    columns = ["confirm.sh sources env.sh and then runs"] if manifest["confirm"] else []
    rows = [[command] for command in manifest["confirm"]]
    notes = [f"{sentence}." for sentence in manifest["unmeasured"]]
    if not rows:
        notes.append("confirm.sh has nothing to run.")
    return Section("Measure it", columns=columns, rows=rows, notes=notes)
