"""Plans one layout of a job, or ranks the layouts that its file leaves open."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from msl.backends.registry import target_named
from msl.diagnostics import Diagnostic, MslError, bad_call, file_error, file_error_at, plural
from msl.planner.call_classes import why_ineligible
from msl.planner.checks import POSITIVE, RULES, failed, not_positive
from msl.planner.compute import compute_of, rate_note
from msl.planner.job import DEGREES, Job
from msl.planner.job_file import JobFile, JobSource, read_job, site_of
from msl.planner.memory import peak_memory
from msl.planner.remedies import Check, changes_text, layouts, nearest_layout, run_checks
from msl.planner.results import (
    Group,
    Layout,
    Plan,
    PlannedCall,
    Ranking,
    has_unproven_gain,
    stock_reasons,
)
from msl.planner.traffic import GroupCall, GroupTraffic, Pricer
from msl.planner.tuning import Folder, JobTuner, PlanOptions
from msl.simulator.evidence import compare
from msl.support.arguments import as_path, public_call
from msl.support.console import progress as progress_bar
from msl.support.toml import TomlFile
from msl.support.units import checked_integer
from msl.topology import Topology
from msl.topology.load import MachineLike
from msl.topology.subsets import Part
from msl.tuner.calls import no_runtime_error
from msl.tuner.plans import check_plan_options
from msl.tuner.storage import check_destination

_NOT_MODELLED = "overlap is not modelled: a real step hides part of its communication"

_MAX_RANKS_TUNED = 256

_SEARCH_IS_ROUGH = "the times of calls are rougher than those of a single plan"


class FailedChecks(MslError):
    """The error of a job that fails a check. It has a diagnostic for each failure in `checks`."""

    checks: Sequence[Check]


@public_call
def check_job(
    job: JobSource, *, topology: MachineLike | None = None, nodes: int | None = None
) -> list[Check]:
    """Every check of the job's layout. A failed one is false, and has values that pass."""
    return run_checks(read_job(job, None, topology, nodes).single_job())


@public_call
def plan_job(
    job: JobSource,
    *,
    output: Folder | None = None,
    target: str | None = None,
    against: Folder | None = None,
    max_channels: int | None = None,
    tune: bool = True,
    progress: bool = False,
    topology: MachineLike | None = None,
    nodes: int | None = None,
) -> Plan:
    """Plans a job file, or a dict of its tables; raises MslError if a check fails.

    With `output`, the job's bundle is written there. Without `tune`, only the stock library's
    times are predicted. `target`, `topology` and `nodes` replace the job's own. `against` is the
    folder of the files that the runtime ships, and `max_channels` the job's NCCL_MAX_NCHANNELS.
    """
    read = read_job(job, target, topology, nodes)
    options = PlanOptions(output, against, max_channels, tune, progress)
    return _plan_layout(read.single_job(), read, options)


@public_call
def search_layouts(
    job: JobSource,
    *,
    output: Folder | None = None,
    target: str | None = None,
    against: Folder | None = None,
    max_channels: int | None = None,
    progress: bool = False,
    topology: MachineLike | None = None,
    nodes: int | None = None,
) -> Ranking:
    """Tries the degrees that the job omits or lists; raises MslError if no layout passes.

    With `output`, the best layout is planned in full, and its bundle is written there.
    `against` and `max_channels` are for that plan, as in `plan_job`.
    """
    read = read_job(job, target, topology, nodes)
    if output is None and (against is not None or max_channels is not None):
        raise bad_call("bad-argument", "a search uses against and max_channels only for a bundle")
    options = PlanOptions(output, against, max_channels, show_progress=progress)
    _check_options(read.job, read.toml, options)
    ranking = _ranked(read, progress)
    if output is None:
        return ranking
    best = ranking.layouts[0]
    degrees = {key: value for key, value in best.degrees.items() if key in DEGREES}
    chosen = read.job.changed(degrees | {"zero": best.zero})
    return ranking._replace(plan=_plan_layout(chosen, read, options))


def _plan_layout(job: Job, read: JobFile, options: PlanOptions) -> Plan:
    checks = _passed_checks(job, read)
    _check_options(job, read.toml, options)
    pricer = Pricer(job)
    traffic = pricer.traffic(job)
    for each in traffic:
        for call in each.counts:
            pricer.slowest(job, call, each.parts)  # fails where links are lacking
    tuner = JobTuner(job, pricer, traffic, options)
    tuned: list[GroupTraffic] = []
    if options.tune:
        tuned = [g for g in traffic if options.output is not None or _is_quick_to_tune(job, g)]
        tuner.tune(tuned)
    groups = [_group(job, pricer, each, tuner, each in tuned) for each in traffic]
    notes = tuner.notes()
    notes += (
        f"the {each.name} groups were not tuned: above {_MAX_RANKS_TUNED} ranks that "
        "takes minutes, so it is done only for a bundle"
        for each in traffic
        if options.tune and each not in tuned
    )
    notes += _caveats(job, traffic, tuner.selections)
    if options.output is not None:
        reasons = tuple(stock_reasons(groups))
        if not tuner.has_bundle():
            cause = "none of its calls can have a file" if reasons else "it makes no call"
            problem = f"there is no bundle to write for this job, as {cause}"
            raise MslError(Diagnostic("nothing-to-tune", problem, None, reasons))
        left = [f"left to the stock library: {reason}" for reason in reasons]
        tuner.write(options.output, [*notes, *left])
    tuned_us = sum(group.tuned_us or group.stock_us for group in groups)
    plan = Plan(
        machine=pricer.machine.name,
        target=job.target,
        parameters=job.model.parameters,
        degrees=job.degrees,
        zero=job.zero,
        microbatches=job.microbatches,
        checks=tuple(checks),
        memory=peak_memory(job),
        groups=tuple(groups),
        stock_us=sum(group.stock_us for group in groups),
        tuned_us=tuned_us if options.tune else None,
        costliest=max(groups, key=lambda group: group.stock_us).name if groups else None,
        files=tuner.files(),
        notes=tuple(notes),
        warnings=(*read.warnings, *pricer.machine.warnings, *tuner.warnings()),
    )
    plan.baseline = tuner.baseline()
    plan.saving_us = _saving_us(traffic, groups) if options.tune else None
    plan.compute_us, plan.bubble_us = compute_of(job, {g.name: g.stock_us for g in groups})
    return plan


def _is_quick_to_tune(job: Job, group: GroupTraffic) -> bool:
    has_nothing_to_tune = all(why_ineligible(job, call) for call in group.counts)
    return group.ranks <= _MAX_RANKS_TUNED or has_nothing_to_tune


def _check_options(job: Job, toml: TomlFile, options: PlanOptions) -> None:
    for name, path in ("output", options.output), ("against", options.against):
        if path is not None:
            as_path(path, name, "the path of a folder")
    if options.output is not None and not options.tune:
        raise bad_call("bad-argument", "a bundle cannot be written without tuning")
    if options.max_channels is not None:
        checked_integer(options.max_channels, "max_channels", minimum=1)
    if job.target is None and (options.output is not None or options.against is not None):
        advice = "--target mscclpp writes plans; to write XML anyway, name another target"
        raise no_runtime_error(job.topology, advice, site_of(toml, "topology"))
    if job.target:
        check_plan_options(
            target_named(job.target), job.topology, False, None, options.max_channels
        )
    if job.target and options.output is not None:
        check_destination(options.output, target_named(job.target))


def _passed_checks(job: Job, read: JobFile) -> list[Check]:
    """The job's checks. Raises FailedChecks, at the line of a key to change, if one fails."""
    checks = run_checks(job)
    if all(checks):
        return checks
    keys = {rule.name: rule.keys for rule in (POSITIVE, *RULES)}
    diagnostics = []
    for check in (check for check in checks if not check):
        own = keys[check.name]
        repairing = (key for changes in check.nearest for key in changes if key in own)
        key = "memory" if check.name == "memory" else next(repairing, own[0])
        problem = f"{check.name}: {check.message}"
        failure = file_error_at("bad-layout", problem, site_of(read.toml, key), *_advice(check))
        diagnostics.append(failure.diagnostics[0])
    error = FailedChecks(*diagnostics, *read.warnings)  # a misread model may be the cause
    error.checks = checks
    raise error


def _advice(check: Check) -> tuple[str, ...]:
    nearest = "; ".join(map(changes_text, check.nearest))
    if check.is_enough:
        return (f"nearest that pass: {nearest}",)
    partly = [f"nearest that pass this check alone: {nearest}"] if nearest else []
    return *partly, "no degrees on this machine pass every check"


def _group(
    job: Job, pricer: Pricer, traffic: GroupTraffic, tuner: JobTuner, is_tuned: bool
) -> Group:
    calls = {}
    for call, counts in traffic.counts.items():
        library = pricer.slowest(job, call, traffic.parts)
        stock = tuner.shipped_prices.get(call, library)
        planned = PlannedCall(*call[1:6], tuple(counts), stock.name, stock.time_us, None, None)
        if own := tuner.selections.get(call):
            planned = planned._replace(tuned_us=own.time_us, file=own.path)
            if call in tuner.shipped_prices and own.time_us == stock.time_us:
                planned.speedup, planned.basis = (
                    1.0,
                    "a shipped file runs with or without the bundle",
                )
            else:
                planned.speedup, planned.basis = compare(own.time_us, own.calibration, stock)
        elif is_tuned:
            planned = planned._replace(tuned_us=library.time_us)
            planned.why_stock = tuner.why_stock(call)
        if call.possible:
            planned.byte_range = call.possible[0], call.possible[-1]
        calls[call] = planned
    tuned_us = traffic.total({call: each.tuned_us or 0.0 for call, each in calls.items()})
    return Group(
        traffic.name,
        traffic.ranks,
        tuple(sorted(tuple(group) for part in traffic.parts for group in part.groups)),
        _where_it_lies(pricer.machine, traffic.parts),
        tuple(calls.values()),
        round(traffic.total({call: call.bytes_sent(traffic.ranks) for call in calls})),
        traffic.total({call: each.stock_us for call, each in calls.items()}),
        tuned_us if is_tuned else None,
    )


def _saving_us(traffic: Sequence[GroupTraffic], groups: Sequence[Group]) -> float | None:
    """The time saved in a step, without the gains that the evidence cannot bear."""
    saving = 0.0
    for each, group in zip(traffic, groups, strict=True):
        times = (
            c.stock_us if has_unproven_gain(c) else c.tuned_us or c.stock_us for c in group.calls
        )
        saving += group.stock_us - each.total(dict(zip(each.counts, times, strict=True)))
    is_withheld = any(has_unproven_gain(call) for group in groups for call in group.calls)
    return None if is_withheld and saving <= 0 else saving


def _where_it_lies(machine: Topology, parts: Sequence[Part]) -> str:
    if not machine.node_ranks:
        return "on a topology that names no nodes"
    size = len(machine.node_ranks[0])
    spread = sorted({len({r // size for r in group}) for part in parts for group in part.groups})
    across = [count for count in spread if count > 1]
    ways = ["inside a node"] if spread[0] == 1 else []
    if across:
        ways.append(f"across {' or '.join(map(str, across))} nodes")
    return ", or ".join(ways)


def _caveats(
    job: Job, traffic: Sequence[GroupTraffic], served: Mapping[GroupCall, object]
) -> Iterator[str]:
    """The notes on what the plan's times assume and leave out."""
    if idle := job.gpus - job.ranks:
        yield f"the layout leaves {plural(idle, 'GPU')} idle"
    for group in traffic:
        if (sharers := max(part.sharers for part in group.parts)) > 1:
            yield f"up to {sharers} {group.name} groups share a NIC or link, in equal parts"
        if len(group.parts) > 1:
            has_file = any(call in served for call in group.counts)
            ways = f"the {group.name} groups lie in {len(group.parts)} ways; the slowest is shown"
            yield f"{ways}, and their files are sound on all" if has_file else ways
    calls = [call for group in traffic for call in group.counts]
    if any(call.group == "ep" for call in calls):
        has_file = any(call.group == "ep" for call in served)
        padding = "; its file runs only if experts are padded to equal splits" if has_file else ""
        yield f"ep's alltoall is sized for balanced routing{padding}"
    if job.cp > 1 and any(
        not m.is_attention for layer in job.model.layer_counts for m in layer.mixers
    ):
        yield "the calls of cp are counted for attention only, and not for recurrent layers"
    if job.zero == 3 and job.model.expert_layers and job.model.experts // job.ep % job.edp:
        yield (
            "experts are taken to be sharded by rows; FSDP2 pads a tensor that stacks "
            f"{plural(job.model.experts // job.ep, 'expert')} to a multiple of {job.edp}, "
            "unless its shard_placement_fn picks another dimension"
        )
    yield rate_note(job)
    yield _NOT_MODELLED


def _ranked(read: JobFile, show_progress: bool) -> Ranking:
    if not_positive(read.job):
        _passed_checks(read.job, read)
    every = list(layouts(read.job, read.choices))
    pricer = Pricer(read.job, quick=True)
    dropped = Counter[str]()
    found = []
    with progress_bar("searching", len(every), show_progress) as advance:
        for job in every:
            if rule := next(failed(job), None):
                dropped[rule.name] += 1
            elif layout := _priced(job, pricer):
                found.append(layout)
            else:
                dropped["links"] += 1
            advance(1)
    if not found:
        if len(every) <= 1:  # its own failures say the most
            _passed_checks(every[0] if every else read.job, read)
        raise _none_passes(read, dropped)
    found.sort(key=lambda layout: (round(layout.step_us, 3), layout.memory.total))
    counts = dict(dropped.most_common())
    notes = rate_note(read.job), _SEARCH_IS_ROUGH, _NOT_MODELLED
    warnings = *read.warnings, *pricer.machine.warnings
    return Ranking(pricer.machine.name, tuple(found), counts, None, notes, warnings)


def _priced(job: Job, pricer: Pricer) -> Layout | None:
    """The layout with its predicted times; None if a group lacks the links for its calls."""
    times = {}
    for group in pricer.traffic(job):
        try:
            each = {call: pricer.slowest(job, call, group.parts).time_us for call in group.counts}
        except MslError as error:
            if error.code != "no-link":
                raise
            return None
        times[group.name] = group.total(each)
    costliest = max(times, key=times.__getitem__, default=None)
    total = sum(times.values(), 0.0)
    memory = peak_memory(job)
    layout = Layout(job.degrees, job.zero, job.microbatches, memory, total, times, costliest)
    layout.compute_us, layout.bubble_us = compute_of(job, times)
    return layout


def _none_passes(read: JobFile, dropped: Counter[str]) -> MslError:
    details = [f"{count:,} fail {name}" for name, count in dropped.most_common()]
    details = details or [f"the degrees given do not fill the {read.job.gpus:,} GPUs"]
    if "links" not in dropped:
        details += (
            f"nearest that passes: {changes_text(c)}" for c in nearest_layout(read.job) if c
        )
    error = file_error("bad-layout", "no layout passes the checks", read.toml.file, 0, *details)
    return type(error)(*error.diagnostics, *read.warnings)
