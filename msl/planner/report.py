"""A plan, or a search's ranking, as text."""

from collections.abc import Iterator, Sequence

from msl.planner.results import Group, Plan, PlannedCall, Ranking
from msl.planner.units import gibibytes, milliseconds, rounded_size
from msl.tables import table_text

LAYOUTS_SHOWN = 10


def plan_text(plan: Plan) -> str:
    degrees = ", ".join(f"{name} {size}" for name, size in plan.degrees.items())
    microbatches = f"{plan.microbatches:,} microbatch{'es' * (plan.microbatches > 1)}"
    memory = plan.memory
    checks = [("check", "passed"), *((check.name, check.message) for check in plan.checks)]
    sections = [
        f"{_count(plan.parameters)} parameters on {plan.machine}: "
        f"{degrees}, ZeRO {plan.zero}, {microbatches}",
        table_text(checks, "<<"),
        f"memory of a GPU in stage {memory.stage}, in GiB: {memory.summary}",
        *(_traffic(plan) if plan.groups else ["one rank needs no communication"]),
    ]
    return "\n\n".join(sections)


def _traffic(plan: Plan) -> Iterator[str]:
    has_tuned = plan.tuned_us is not None
    numbers = {file.path: str(number) for number, file in enumerate(plan.files, 1)}
    groups = [["group", "ranks", "groups", "lies", "first group", "sent", "stock ms", "tuned ms"]]
    groups += map(_group_row, plan.groups)
    yield _table(groups, "<>><<>>>", 0 if has_tuned else 1)
    calls = [["group", "collective", "of", "size", "per step", "stock us", "tuned us", "file"]]
    calls += (
        [group.name, *_call_row(call), numbers.get(call.file or "", "-")]
        for group in plan.groups
        for call in group.calls
    )
    yield _table(calls, "<<<>>>>>", 0 if has_tuned else 2)
    if plan.files:
        files = [(numbers[file.path], file.path, file.algorithm) for file in plan.files]
        yield table_text([("file", f"for {plan.target}", "algorithm"), *files], "><<")
    tuned = "" if plan.tuned_us is None else f", {milliseconds(plan.tuned_us)} ms tuned"
    share = max(group.stock_us for group in plan.groups) / plan.stock_us
    baselines = dict.fromkeys(call.baseline for group in plan.groups for call in group.calls)
    yield (
        f"predicted communication per step: {milliseconds(plan.stock_us)} ms stock{tuned}\n"
        f"{plan.costliest} costs most: {share:.0%} of the stock time\n"
        f"stock times are from: {'; '.join(baselines)}"
    )


def _table(rows: Sequence[Sequence[str]], alignment: str, left_out: int) -> str:
    width = len(alignment) - left_out
    return table_text([row[:width] for row in rows], alignment[:width])


def _group_row(group: Group) -> list[str]:
    first = list(map(str, group.members[0]))
    members = ", ".join(first if len(first) <= 4 else [*first[:3], "...", first[-1]])
    times = milliseconds(group.stock_us), milliseconds(group.tuned_us or 0)
    where = str(group.ranks), str(len(group.members)), group.placement, members
    return [group.name, *where, rounded_size(group.sent_bytes), *times]


def _call_row(call: PlannedCall) -> list[str]:
    least, most = min(call.counts), max(call.counts)
    count = f"{most:,}" if least == most else f"{least:,} to {most:,}"
    times = f"{call.stock_us:,.1f}", f"{call.tuned_us or 0:,.1f}"
    return [call.collective, call.purpose, rounded_size(call.bytes), count, *times]


def _count(number: int) -> str:
    return f"{number / 1e9:,.1f} billion" if number >= 1e9 else f"{number / 1e6:,.1f} million"


def ranking_text(ranking: Ranking, top: int = LAYOUTS_SHOWN) -> str:
    passed, dropped = len(ranking.layouts), sum(ranking.dropped.values())
    causes = ", ".join(f"{count:,} by {name}" for name, count in ranking.dropped.items())
    rows = [[*ranking.layouts[0].degrees, "zero", "microbatches", "memory", "stock ms", "most in"]]
    for layout in ranking.layouts[:top]:
        figures = *layout.degrees.values(), layout.zero, layout.microbatches
        costs = gibibytes(layout.memory.total), milliseconds(layout.stock_us)
        rows.append([*map(str, figures), *costs, layout.costliest or "-"])
    lines = [
        f"layouts that pass on {ranking.machine}: {passed:,} of {passed + dropped:,}",
        *(["omit a degree, or list its values, to search it"] if passed + dropped == 1 else []),
        *([f"dropped: {causes}"] if dropped else []),
        "",
        table_text(rows, ">" * (len(rows[0]) - 1) + "<"),
        *([f"and {passed - top:,} more"] if passed > top else []),
        "",
        "ranked by predicted communication per step; "
        "compute, overlap and pipeline bubbles are not modelled",
    ]
    return "\n".join(lines)
