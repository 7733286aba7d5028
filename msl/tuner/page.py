"""A bundle's manifest as a page, and as the tables that the command prints."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from math import isqrt
from typing import Any

from msl.activation import LIBRARY_VARIABLE, NO_FILES, channels_needed, holds_plans
from msl.backends.registry import target_named
from msl.backends.target import Target
from msl.diagnostics import plural
from msl.support.shared_libraries import RUNTIMES
from msl.support.units import format_size
from msl.tuner.calls import EITHER, served
from msl.tuner.plans import needs_own_buffers
from msl.viewer.chart import Section, Series, SizeRange, chart_page

Json = dict[str, Any]

SIZE_COLUMNS = "Size", "File's algorithm", "Predicted us", "Stock us", "Speedup"
_VARIANT_COLUMN = "Your best variant"
TEXT_COLUMNS = SIZE_COLUMNS[1], _VARIANT_COLUMN
_SELECTION_COLUMNS = "Size", "File", "Range", "Condition"
_FILE_COLUMNS = "File", "Algorithm", "Condition", "Threadblocks", "Channels", "Scratch, MiB"
_NO_FILE = "(left to the stock library)"
_BAND = 1.15
"""The factor by which the shaded band of a single size reaches to either side of it."""


def page(manifest: Json) -> str:
    target = target_named(manifest["target"])
    files = manifest["files"]
    conditions = [condition["text"] for condition in manifest.get("conditions", ())]
    logged = coverage(manifest["calls"]) if "calls" in manifest else []
    sections = [
        *_listing("Warnings", "Before you deploy", manifest["hazards"]),
        _deployment(manifest, target),
        *_listing("Conditions", "What the plans ask of their caller", conditions),
        *_listing("The job's calls", "From its log", logged),
        *_listing("Notes", "On this bundle", manifest["notes"]),
        *(_chart(calls, files, target) for calls in manifest["predictions"]),
        _files(files, target),
        _measuring(manifest),
    ]
    caveat = "Every time on this page is predicted by a simulator, and none is measured."
    title = f"Tuned schedules for {target.name}"
    return chart_page(title, sections, notes=[caveat, manifest["baseline"]])


def size_columns(calls: Json) -> list[str]:
    """The headings for one of a manifest's `predictions`."""
    first = calls["sizes"][0]
    columns = [*SIZE_COLUMNS, *(["Calls"] if "calls" in first else [])]
    for _ in first.get("scripts", ()):
        columns += _VARIANT_COLUMN, "Its us"
    return columns


def size_rows(calls: Json, files: Sequence[Json]) -> list[list[str]]:
    """The cells under `size_columns`."""
    algorithms = {file["path"]: file["algorithm"] for file in files}
    rows = []
    for row in calls["sizes"]:
        speedup = f"{row['speedup']:.2f}" if _is_changed(row) and row["speedup"] else "-"
        times = _time(row["time_us"]), _time(row["baseline_us"])
        cells = [format_size(row["bytes"]), algorithms.get(row["file"], _NO_FILE), *times, speedup]
        if "calls" in row:
            cells.append(f"{row['calls']:,}")
        for script in row.get("scripts", ()):
            cells += script["algorithm"] or "(none serves this size)", _time(script["time_us"])
        rows.append(cells)
    return rows


def _time(microseconds: float | None) -> str:
    return f"{microseconds:,.1f}" if microseconds else "-"


def _is_changed(row: Json) -> bool:
    """A size without a file has a speedup only where the bundle drops a shipped one."""
    return bool(row["file"] or row["baseline_file"])


def basis(calls: Json) -> list[str]:
    """Sentences that say what the two sides of each speedup rest on, or why there is none."""
    if reason := calls.get("unreachable"):
        return [f"No speedup is shown: {reason}."]
    changed = [row for row in calls["sizes"] if _is_changed(row)]
    sizes: dict[str, list[str]] = {}
    for text, run in groupby(changed, lambda row: row["basis"]):
        first, *others = (format_size(row["bytes"]) for row in run)
        sizes.setdefault(text, []).append(f"{first} to {others[-1]}" if others else first)
    if len(sizes) == 1:
        return [f"Predicted: {text}." for text in sizes]
    names = dict.fromkeys(row["baseline"] for row in calls["sizes"] if row["baseline_us"])
    sentences = [f"Predicted at {', '.join(spans)}: {text}." for text, spans in sizes.items()]
    return sentences or [f"Predicted: the baseline is {', '.join(names) or 'unknown'}."]


def coverage(calls: Json) -> list[str]:
    """A sentence on the share of the logged calls that select a file, then one for each reason."""

    def share(count: int) -> str:
        percent = 100 * count / calls["logged"]
        if 0 < count < calls["logged"]:  # so that neither reads as none or all
            percent = min(max(percent, 0.1), 99.9)
        return f"{percent:.1f}%"

    served = f"{calls['served']:,} of the {plural(calls['logged'], 'logged call')}"
    return [
        f"The bundle serves {served} ({share(calls['served'])}).",
        *(
            f"Not served, {each['calls']:,} ({share(each['calls'])}): {each['reason']}."
            for each in calls["unserved"]
        ),
    ]


def csv_rows(manifest: Json) -> Iterator[Json]:
    """A row for each size of each of the manifest's `predictions`."""
    algorithms = {file["path"]: file["algorithm"] for file in manifest["files"]}
    for calls in manifest["predictions"]:
        kind = {key: calls[key] for key in ("collective", "ranks", "placement", "machine")}
        for row in calls["sizes"]:
            cells = kind | {"target": manifest["target"], "algorithm": algorithms.get(row["file"])}
            cells |= {key: value for key, value in row.items() if key != "scripts"}
            for number, script in enumerate(row.get("scripts", ()), 1):
                prefix = f"script{number}"
                cells[prefix] = script["script"]
                cells |= {f"{prefix}_{key}": script[key] for key in ("algorithm", "time_us")}
            yield cells


def _listing(heading: str, column: str, sentences: Sequence[str]) -> Iterator[Section]:
    if sentences:
        yield Section(heading, columns=[column], rows=[[sentence] for sentence in sentences])


def _deployment(manifest: Json, target: Target) -> Section:
    if not manifest["files"]:
        return Section("Deploy it", notes=[f"There is nothing to deploy: {NO_FILES}."])
    if holds_plans(manifest):
        return _plan_deployment(manifest)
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


def _plan_deployment(manifest: Json) -> Section:
    rows = [
        ("In a job script", "source BUNDLE/env.sh"),
        ("Or in Python", 'msl.activate("BUNDLE")'),
        ("Then, after init_process_group", "communicator = msl.distributed.PlanCommunicator()"),
    ]
    if needs_own_buffers(manifest["conditions"]):
        rows = [("For each file, on each rank", "plan = mscclpp.ExecutionPlan(FILE, rank)")]
    notes = [
        "The bundle needs MSCCL++ 0.9 or later, beside stock NCCL or RCCL. BUNDLE is the folder of "
        "this page. torch.distributed's own calls never select a plan."
    ]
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
    notes = basis(calls)
    shades = list(_served_ranges(calls["sizes"], files))
    columns = *_SELECTION_COLUMNS, *size_columns(calls)[2:]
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
    if "multiple_bytes" in file:
        return f"a multiple of {plural(file['multiple_bytes'], 'byte')}"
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
