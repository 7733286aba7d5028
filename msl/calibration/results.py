"""What a calibration found, as values, as text and as JSON."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from math import inf, isfinite
from statistics import median
from typing import Any, NamedTuple

from msl.calibration.runs import Run
from msl.diagnostics import Diagnostic, plural, printable
from msl.support.console import table_text
from msl.support.units import format_number, format_size
from msl.topology import Topology
from msl.tuner.ranges import MIN_GAIN

WON, EVEN, LOST, UNTIMED = "won", "even", "lost", "untimed"

_MAX_LISTED = 6


class Fit(NamedTuple):
    """The median relative error on some measured times, before and after; None without a time."""

    subject: str
    times: int
    before: float | None
    after: float | None
    between: float | None = None
    """For a curve, which holds its own times: the error of each as its neighbours predict it."""


class Outcome(NamedTuple):
    """One call under the bundle: what was predicted, and what was measured. Times are in us."""

    collective: str
    ranks: int
    placement: str
    bytes: int
    file: str | None
    """None if the call selects no file."""
    algorithm: str | None
    predicted_us: float | None
    measured_us: float | None
    stock_predicted_us: float | None
    stock_measured_us: float | None

    @property
    def speedup(self) -> float | None:
        """The measured speedup over the stock library."""
        stock, own = self.stock_measured_us, self.measured_us
        return stock / own if stock and own else None

    @property
    def verdict(self) -> str | None:
        """`won`, `even` or `lost`; `untimed` if a side has no time; None without a file."""
        if not self.file:
            return None
        if not self.speedup:
            return UNTIMED
        return WON if self.speedup >= MIN_GAIN else EVEN if self.speedup > 1 else LOST


class Calibrated(NamedTuple):
    """The result of `calibrate`."""

    topology: Topology
    """The fitted machine, with as many nodes as were asked for."""
    text: str
    """Its machine file."""
    fits: tuple[Fit, ...]
    outcomes: tuple[Outcome, ...]
    diagnostics: tuple[Diagnostic, ...]
    """Warnings, and notes on whatever was inferred or left out."""
    runs: tuple[Run, ...]

    def report(self) -> str:
        tables = [*_outcome_tables(self.outcomes), *_summary(self.outcomes), _fit_table(self.fits)]
        return "\n\n".join(tables)

    def as_data(self) -> dict[str, Any]:
        """What `--json` prints, apart from the diagnostics."""
        return {
            "machine": self.topology.name,
            "fits": [fit._asdict() for fit in self.fits],
            "outcomes": [
                each._asdict() | {"speedup": each.speedup, "verdict": each.verdict}
                for each in self.outcomes
            ],
            "runs": [_run_data(run) for run in self.runs],
        }


def median_error(predicted: Iterable[float], measured: Iterable[float]) -> float | None:
    pairs = zip(predicted, measured, strict=True)
    errors = [abs(guess / time - 1) for guess, time in pairs if guess < inf]
    return median(errors) if errors else None


def size_list(sizes: Iterable[int]) -> str:
    """The first few of the distinct sizes, as text."""
    names = [format_size(size) for size in sorted(set(sizes))]
    return ", ".join([*names[:_MAX_LISTED], "..."] if len(names) > _MAX_LISTED else names)


def _run_data(run: Run) -> dict[str, Any]:
    def number(value: float | None) -> float | None:
        return value if value is not None and isfinite(value) else None

    rows = []
    for row in run.rows:
        data: dict[str, Any] = {"bytes": row.size, "count": row.elements, "type": row.type}
        data |= {"op": row.op, "root": row.root}
        for name, timing in ("out_of_place", row.out_of_place), ("in_place", row.in_place):
            data[f"{name}_us"] = number(timing.time_us) if timing else None
            data[f"{name}_wrong"] = number(timing.wrong) if timing else None
        rows.append(data)
    return {
        "file": run.site.file,
        "line": run.site.line or None,
        "test": run.test,
        "library": run.library,
        "ranks_listed": len(run.gpus),
        "hosts_listed": len({gpu.host for gpu in run.gpus.values() if gpu.host}),
        "device": next((gpu.name for gpu in run.gpus.values() if gpu.name), None),
        "rows": rows,
    }


def _fit_table(fits: Sequence[Fit]) -> str:
    def percent(error: float | None) -> str:
        return "-" if error is None else f"{error:.1%}"

    rows = [[fit.subject, f"{fit.times:,}", *map(percent, fit[2:])] for fit in fits]
    return table_text([["median error", "times", "before", "after", "between"], *rows], "<>>>>")


def _outcome_tables(outcomes: Sequence[Outcome]) -> Iterator[str]:
    def time(value: float | None) -> str:
        return "-" if value is None else format_number(value)

    header = ["size", "file", "predicted", "measured", "stock predicted", "stock measured"]
    for (collective, ranks, placement), group in groupby(outcomes, key=lambda each: each[:3]):
        own = list(group)
        if not any(each.file for each in own):
            continue
        rows = [
            [
                format_size(each.bytes),
                printable(each.algorithm or "none"),
                *map(time, (each.predicted_us, each.measured_us)),
                *map(time, (each.stock_predicted_us, each.stock_measured_us)),
                f"{each.speedup:.2f}x" if each.speedup else "-",
                each.verdict or "",
            ]
            for each in own
        ]
        title = f"{collective} on {ranks} ranks, {placement.replace('-', ' ')}; times in us"
        yield f"{title}\n{table_text([[*header, 'speedup', ''], *rows], '><>>>>><')}"


def _summary(outcomes: Sequence[Outcome]) -> Iterator[str]:
    if verdicts := [each.verdict for each in outcomes if each.verdict]:
        won, even, lost, untimed = map(verdicts.count, (WON, EVEN, LOST, UNTIMED))
        parts = [f"Of {plural(len(verdicts), 'call')} with a file, {won} won and {lost} lost"]
        if even:
            parts.append(f"{even} gained less than {MIN_GAIN - 1:.0%}")
        if untimed:
            parts.append(f"{untimed} cannot be judged, for lack of a time")
        yield f"{'; '.join(parts)}."
