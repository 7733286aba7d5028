"""A bundle's manifest as a page, and as the tables that the command prints."""

from collections.abc import Sequence
from typing import Any

from msl.quantities import format_size
from msl.viewer.chart import Section, Series, SizeRange, chart_page

Json = dict[str, Any]

SIZE_COLUMNS = "Size", "File's algorithm", "Predicted us", "Stock us", "Speedup"
_FILE_COLUMNS = "File", "Algorithm", "Threadblocks", "Chunks", "Scratch, MiB"


def page(manifest: Json) -> str:
    files = manifest["files"]
    rows = [
        (f["path"], f["algorithm"], f["threadblocks"], f["chunks"], -(-f["scratch_bytes"] >> 20))
        for f in files
    ]
    notes = [f"{file['path']}: {note}" for file in files for note in file["notes"]]
    sections = [
        *(_chart(calls, files) for calls in manifest["predictions"]),
        Section("Files", columns=_FILE_COLUMNS, rows=rows, notes=notes),
        Section(
            "Measure it",
            notes=["confirm.sh sources env.sh and then runs:", *manifest["confirm"]],
        ),
    ]
    caveat = "Every time on this page is predicted by a simulator, and none is measured."
    notes = [caveat, *manifest["hazards"], *manifest["notes"]]
    return chart_page(f"Tuned schedules for {manifest['target']}", sections, notes=notes)


def size_rows(calls: Json, files: Sequence[Json]) -> list[list[str]]:
    algorithms = {file["path"]: file["algorithm"] for file in files}
    rows = []
    for row in calls["sizes"]:
        times = row["time_us"], row["baseline_us"]
        speedup = f"{times[1] / times[0]:.2f}" if row["file"] and all(times) else "-"
        cells = [f"{time:,.1f}" if time else "-" for time in times]
        algorithm = algorithms.get(row["file"], "(left to the stock library)")
        rows.append([format_size(row["bytes"]), algorithm, *cells, speedup])
    return rows


def basis(calls: Json) -> str:
    """What the predictions rest on."""
    names = dict.fromkeys(row["baseline"] for row in calls["sizes"] if row["baseline_us"])
    baseline = ", ".join(names) or "none is known, so any file that fits is taken"
    status = calls["calibration"]
    return f"Predicted: the simulator is {status} for this machine. Baseline: {baseline}."


def _chart(calls: Json, files: Sequence[Json]) -> Section:
    def line(key: str) -> list[tuple[int, float | None]]:
        return [(row["bytes"], row[key]) for row in calls["sizes"]]

    used = {row["file"] for row in calls["sizes"]}
    return Section(
        calls["title"],
        [
            Series("With the bundle", line("time_us")),
            Series("Stock library", line("baseline_us"), "baseline"),
            Series("Lower bound", line("bound_us"), "bound"),
        ],
        [
            SizeRange(f["min_bytes"], f["max_bytes"], f["algorithm"])
            for f in files
            if f["path"] in used
        ],
        SIZE_COLUMNS,
        size_rows(calls, files),
        [basis(calls)],
    )
