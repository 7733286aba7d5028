"""What the planner returns, as data and as the text that `mslc plan` prints."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeVar

from msl.diagnostics import Diagnostic, plural, spans
from msl.planner.memory import Memory
from msl.planner.remedies import Check
from msl.support.console import table_text
from msl.support.units import format_size, milliseconds

FORMAT_VERSION = 1

_Record = TypeVar("_Record")

LAYOUTS_SHOWN = 10
_MIN_GAIN = 0.01
"""A smaller share of the time is well within the error of the predictions."""


class _PlannedCallFields(NamedTuple):
    """The fields of PlannedCall. Callers may unpack them, so none can be added."""

    collective: str
    bytes: int
    precision: str
    inplace: bool
    purpose: str
    counts: tuple[int, ...]
    """How often a rank of each pipeline stage makes the call in a step."""
    baseline: str
    stock_us: float
    tuned_us: float | None
    file: str | None


class PlannedCall(_PlannedCallFields):
    """A call that a group makes. Times are for one call; without a `file`, the library runs it."""

    why_stock: str | None = None
    """Why a tuned plan has no file for it. This and the rest are attributes, and not fields."""
    byte_range: tuple[int, int] | None = None
    """The minimum and maximum size of the real call, if the job does not settle it."""
    speedup: float | None = None
    """That of its file; None without one, or where the evidence cannot bear a ratio."""
    basis: str | None = None
    """If it has a file, what its two times rest on."""

    def _replace(self, **changes: Any) -> Self:
        return _with_attributes_of(self, super()._replace(**changes))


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
    """A file of the bundle. `path` is relative to the bundle, and both bounds are inclusive."""

    path: str
    algorithm: str
    min_bytes: int
    max_bytes: int


class _PlanFields(NamedTuple):
    """The fields of Plan. Callers may unpack them, so none can be added."""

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
    """These include the runtime's hazards, of which some are only notes."""


class Plan(_PlanFields):
    """A job's groups and traffic. Times are predicted, for one step."""

    baseline: str = ""
    """What the stock times stand for. This and the rest are attributes, and not fields."""
    compute_us: float = 0.0
    bubble_us: float = 0.0
    saving_us: float | None = None
    """What tuning saves, counting every loss but only the gains of calls that have a `speedup`.

    It is None if the job was not tuned, or if all its gains lack the evidence.
    """

    def _replace(self, **changes: Any) -> Self:
        return _with_attributes_of(self, super()._replace(**changes))

    def as_dict(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, "passed": True, **as_json(self)}

    def __str__(self) -> str:
        return _plan_text(self)


class _LayoutFields(NamedTuple):
    """The fields of Layout. Callers may unpack them, so none can be added."""

    degrees: Mapping[str, int]
    zero: int
    microbatches: int
    memory: Memory
    stock_us: float
    group_us: Mapping[str, float]
    costliest: str | None


class Layout(_LayoutFields):
    """One result of a search. `group_us` is each group's part of `stock_us`."""

    compute_us: float = 0.0
    """This and the next are attributes, and not fields."""
    bubble_us: float = 0.0

    @property
    def step_us(self) -> float:
        """The time of a step in which nothing overlaps."""
        return self.compute_us + self.bubble_us + self.stock_us

    def _replace(self, **changes: Any) -> Self:
        return _with_attributes_of(self, super()._replace(**changes))


class Ranking(NamedTuple):
    """The layouts that pass, quickest first. `dropped` counts the rest by their first failure."""

    machine: str
    layouts: tuple[Layout, ...]
    dropped: Mapping[str, int]
    plan: Plan | None
    """The plan of the best layout, if its bundle was written."""
    notes: tuple[str, ...]
    warnings: tuple[Diagnostic, ...]

    def as_dict(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, **as_json(self)}

    def __str__(self) -> str:
        return ranking_text(self)


_ADDED_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    PlannedCall: ("why_stock", "byte_range", "speedup", "basis"),
    Plan: ("baseline", "compute_us", "bubble_us", "saving_us"),
    Layout: ("compute_us", "bubble_us", "step_us"),
}


def _with_attributes_of(original: _Record, copy: _Record) -> _Record:
    vars(copy).update(vars(original))
    return copy


def as_json(value: Any) -> Any:
    """Records as dicts and lists that JSON can hold."""
    if isinstance(value, Diagnostic):
        return str(value)
    if isinstance(value, Memory):
        return value._asdict() | {"total": value.total}
    if hasattr(value, "_asdict"):
        added = _ADDED_ATTRIBUTES.get(type(value), ())
        value = value._asdict() | {name: getattr(value, name) for name in added}
    if isinstance(value, Mapping):
        return {key: as_json(each) for key, each in value.items()}
    if isinstance(value, tuple | list):
        return list(map(as_json, value))
    return round(value, 3) if isinstance(value, float) else value


def _plan_text(plan: Plan) -> str:
    degrees = ", ".join(f"{name} {size}" for name, size in plan.degrees.items())
    microbatches = f"{plan.microbatches:,} microbatch{'es' if plan.microbatches > 1 else ''}"
    memory = plan.memory
    checks = [("check", "why it passes"), *((check.name, check.message) for check in plan.checks)]
    sections = [
        f"{_count(plan.parameters)} parameters on {plan.machine}: "
        f"{degrees}, ZeRO {plan.zero}, {microbatches}",
        table_text(checks, "<<"),
        f"memory of a GPU in stage {memory.stage}, in GiB: {memory.summary}",
        *(_traffic(plan) if plan.groups else ["one rank needs no communication"]),
    ]
    return "\n\n".join(sections)


def _traffic(plan: Plan) -> Iterator[str]:
    hidden = ["stages"] if plan.degrees["pp"] == 1 else []
    if plan.tuned_us is None:
        hidden += ["tuned ms", "tuned us", "file"]
    paths = {call.file for group in plan.groups for call in group.calls}
    used = [file for file in plan.files if file.path in paths]
    numbers = {file.path: str(number) for number, file in enumerate(used, 1)}
    groups = [["group", "ranks", "groups", "lies", "first group", "sent", "stock ms", "tuned ms"]]
    groups += map(_group_row, plan.groups)
    yield _table(groups, "<>><<>>>", hidden)
    heading = "group", "collective", "of", "size", "per step", "stages", "stock us", "tuned us"
    calls = [[*heading, "file"]]
    calls += (
        [group.name, *_call_row(call), numbers.get(call.file or "", "-")]
        for group in plan.groups
        for call in group.calls
    )
    yield _table(calls, "<<<>><>>>", hidden)
    if used:
        files = [(numbers[file.path], file.path, file.algorithm) for file in used]
        yield table_text([("file", f"for {plan.target}", "algorithm"), *files], "><<")
    if unused := len(plan.files) - len(used):
        yield f"the bundle also carries {plural(unused, 'shipped file')} for calls not in the plan"
    if reasons := list(stock_reasons(plan.groups)):
        yield "\n  ".join(["left to the stock library:", *reasons])
    yield "\n".join(_summary(plan))


def stock_reasons(groups: Sequence[Group]) -> Iterator[str]:
    """A line for each reason why calls have no file, which names those calls."""
    return _remarks(groups, lambda call: call.why_stock)


def _remarks(
    groups: Sequence[Group], remark_on: Callable[[PlannedCall], str | None]
) -> Iterator[str]:
    """A line for each different remark, which names the calls that it is about."""
    calls_of: dict[str, dict[str, list[PlannedCall]]] = {}
    for group in groups:
        for call in group.calls:
            if remark := remark_on(call):
                calls_of.setdefault(remark, {}).setdefault(group.name, []).append(call)
    by_name = {group.name: group for group in groups}
    for remark, calls in calls_of.items():
        named = (_calls_text(by_name[name], own) for name, own in calls.items())
        yield f"{'; '.join(named)}: {remark}"


def _calls_text(group: Group, calls: Sequence[PlannedCall]) -> str:
    """Gives sizes only where the group's other calls of that collective fare differently."""
    names = []
    for collective in dict.fromkeys(call.collective for call in calls):
        alike = [call for call in group.calls if call.collective == collective]
        sizes = [format_size(call.bytes, rounded=True) for call in alike if call in calls]
        is_all = len(sizes) == len(alike)
        names.append(collective if is_all else f"{collective} of {' and '.join(sizes)}")
    return f"{group.name} {', '.join(names)}"


def _summary(plan: Plan) -> Iterator[str]:
    tuned = "" if plan.tuned_us is None else f", {milliseconds(plan.tuned_us)} ms tuned"
    yield f"predicted communication per step: {milliseconds(plan.stock_us)} ms stock{tuned}"
    bubbles = f", and pipeline bubbles: {milliseconds(plan.bubble_us)} ms" if plan.bubble_us else ""
    yield f"predicted compute per step: {milliseconds(plan.compute_us)} ms{bubbles}"
    share = max(group.stock_us for group in plan.groups) / plan.stock_us
    yield f"{plan.costliest} costs most: {share:.0%} of the stock time"
    if plan.tuned_us is not None:
        left = ", ".join(group.name for group in plan.groups if group.tuned_us is None)
        yield f"the tuned time counts {left} at its stock time" if left else _conclusion(plan)
    baselines = dict.fromkeys(call.baseline for group in plan.groups for call in group.calls)
    yield f"stock is {plan.baseline}"
    yield f"stock times are from: {'; '.join(baselines)}"
    if bases := list(_remarks(plan.groups, lambda call: call.basis)):
        yield "\n  ".join(["what the times of calls with a file rest on:", *bases])


def _conclusion(plan: Plan) -> str:
    if plan.target is None:
        return "tuning cannot help here: no runtime that loads files runs on these GPUs"
    if any(warning.code == "wrong-gpu" for warning in plan.warnings):
        return f"tuning cannot help here: {plan.target} does not run on these GPUs"
    calls = (call for group in plan.groups for call in group.calls)
    is_partial = any(map(has_unproven_gain, calls))
    gain = (plan.saving_us or 0) / plan.stock_us
    if gain >= _MIN_GAIN:
        counted = ", counting only the gains that rest on measurements" if is_partial else ""
        return f"tuning is predicted to save {gain:.0%} of the stock time{counted}"
    gain = 1 - (plan.tuned_us or 0) / plan.stock_us
    if gain >= _MIN_GAIN:
        return "no saving is shown, as the predicted gains do not rest on measurements"
    saved = f"less than {_MIN_GAIN:.0%}" if gain > 0 else "none"
    return f"tuning does not help here: it is predicted to save {saved} of the stock time"


def has_unproven_gain(call: PlannedCall) -> bool:
    """Whether its file is predicted to be faster, on evidence that cannot bear the claim."""
    return call.speedup is None and call.tuned_us is not None and call.tuned_us < call.stock_us


def _table(rows: Sequence[Sequence[str]], alignment: str, hidden: Collection[str]) -> str:
    shown = [column for column, heading in enumerate(rows[0]) if heading not in hidden]
    cells = [[row[column] for column in shown] for row in rows]
    return table_text(cells, "".join(alignment[column] for column in shown))


def _group_row(group: Group) -> list[str]:
    first = list(map(str, group.members[0]))
    members = ", ".join(first if len(first) <= 4 else [*first[:3], "...", first[-1]])
    tuned = "-" if group.tuned_us is None else milliseconds(group.tuned_us)
    times = milliseconds(group.stock_us), tuned
    where = str(group.ranks), str(len(group.members)), group.placement, members
    return [group.name, *where, format_size(group.sent_bytes, rounded=True), *times]


def _call_row(call: PlannedCall) -> list[str]:
    made = {stage: count for stage, count in enumerate(call.counts) if count}
    minimum, maximum = min(made.values()), max(made.values())
    count = f"{maximum:,}" if minimum == maximum else f"{minimum:,} to {maximum:,}"
    stages = spans(made, 4) if len(made) < len(call.counts) else "all"
    times = f"{call.stock_us:,.1f}", "-" if call.tuned_us is None else f"{call.tuned_us:,.1f}"
    size = format_size(call.bytes, rounded=True)
    return [call.collective, call.purpose, size, count, stages, *times]


def _count(number: int) -> str:
    return f"{number / 1e9:,.1f} billion" if number >= 1e9 else f"{number / 1e6:,.1f} million"


def ranking_text(ranking: Ranking, top: int = LAYOUTS_SHOWN) -> str:
    passed, dropped = len(ranking.layouts), sum(ranking.dropped.values())
    causes = ", ".join(f"{count:,} by {name}" for name, count in ranking.dropped.items())
    times = "stock ms", "bubble ms", "step ms"
    rows = [[*ranking.layouts[0].degrees, "zero", "microbatches", "memory", *times, "costs most"]]
    for layout in ranking.layouts[:top]:
        values = *layout.degrees.values(), layout.zero, layout.microbatches
        memory = format_size(layout.memory.total, rounded=True)
        costs = map(milliseconds, (layout.stock_us, layout.bubble_us, layout.step_us))
        rows.append([*map(str, values), memory, *costs, layout.costliest or "-"])
    lines = [f"layouts that pass on {ranking.machine}: {passed:,} of {passed + dropped:,}"]
    if passed + dropped == 1:
        lines.append("omit a degree, or list its values, to search it")
    if dropped:
        lines.append(f"dropped: {causes}")
    lines += ["", table_text(rows, ">" * (len(rows[0]) - 1) + "<")]
    if passed > top:
        lines.append(f"and {passed - top:,} more")
    lines += ["", "ranked by the predicted step: compute, pipeline bubbles and stock communication"]
    lines += ranking.notes
    if ranking.plan:
        lines += ["", "the bundle is for the first layout", *_summary(ranking.plan)]
    return "\n".join(lines)
