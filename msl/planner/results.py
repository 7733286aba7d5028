"""What the planner returns. `as_dict` gives what `--json` prints, and `str` the report."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from msl.diagnostics import Diagnostic
from msl.planner.memory import Memory
from msl.planner.remedies import Check

FORMAT_VERSION = 1


class PlannedCall(NamedTuple):
    """Times are for one call. Without a `file`, the stock library runs it."""

    collective: str
    bytes: int
    precision: str
    inplace: bool
    purpose: str
    counts: tuple[int, ...]
    """In a step, by a rank of each pipeline stage."""
    baseline: str
    stock_us: float
    tuned_us: float | None
    file: str | None
    why_stock: str | None = None
    """Why a tuned plan has no file for it."""


class Group(NamedTuple):
    """All the process groups of one kind. Bytes and times are the busiest rank's, in a step."""

    name: str
    ranks: int
    members: tuple[tuple[int, ...], ...]
    placement: str
    calls: tuple[PlannedCall, ...]
    sent_bytes: int
    stock_us: float
    tuned_us: float | None


class File(NamedTuple):
    """`path` is relative to the bundle, and both bounds are inclusive."""

    path: str
    algorithm: str
    min_bytes: int
    max_bytes: int


class Plan(NamedTuple):
    """A job's groups and traffic. Times are predicted, for one step."""

    machine: str
    target: str | None
    """None if the job names no runtime, and none runs on its GPUs."""
    parameters: int
    degrees: Mapping[str, int]
    zero: int
    microbatches: int
    checks: tuple[Check, ...]
    memory: Memory
    groups: tuple[Group, ...]
    stock_us: float
    tuned_us: float | None
    costliest: str | None
    files: tuple[File, ...]
    notes: tuple[str, ...]
    warnings: tuple[Diagnostic, ...]
    """With the runtime's hazards, of which some are notes."""
    baseline: str = ""
    """What the stock times stand for."""

    def as_dict(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, "passed": True, **plain(self)}

    def __str__(self) -> str:
        from msl.planner.report import plan_text

        return plan_text(self)


class Layout(NamedTuple):
    """One result of a search. `group_us` is each group's part of `stock_us`."""

    degrees: Mapping[str, int]
    zero: int
    microbatches: int
    memory: Memory
    stock_us: float
    group_us: Mapping[str, float]
    costliest: str | None


class Ranking(NamedTuple):
    """The layouts that pass, quickest first. `dropped` counts the rest by their first failure."""

    machine: str
    layouts: tuple[Layout, ...]
    dropped: Mapping[str, int]
    plan: Plan | None
    """The best layout's, if its bundle was written."""
    notes: tuple[str, ...]
    warnings: tuple[Diagnostic, ...]

    def as_dict(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, **plain(self)}

    def __str__(self) -> str:
        from msl.planner.report import ranking_text

        return ranking_text(self)


def plain(value: Any) -> Any:
    """Records as dicts and lists that JSON can hold."""
    if isinstance(value, Diagnostic):
        return str(value)
    if isinstance(value, Memory):
        return value._asdict() | {"total": value.total}
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, tuple | list):
        return list(map(plain, value))
    return round(value, 3) if isinstance(value, float) else value
