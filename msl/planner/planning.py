"""From one layout to its plan and its bundle."""

import os
from collections.abc import Iterator, Mapping, Sequence

from msl.diagnostics import Diagnostic, MslError, bad_call, plural
from msl.ir.targets import target_named
from msl.planner.checks import POSITIVE, RULES
from msl.planner.choosing import Choice, Served, choose_files
from msl.planner.job import Job
from msl.planner.job_file import JobSource, Places, read_job
from msl.planner.lanes import lanes_of
from msl.planner.memory import peak_memory
from msl.planner.pricing import Pricer, Traffic
from msl.planner.remedies import Check, changes_text, run_checks
from msl.planner.results import File, Group, Plan, PlannedCall
from msl.planner.traffic import SEND, Call
from msl.simulator.costs import calibration_of, runtime_of
from msl.topology import Topology
from msl.topology.parts import Part
from msl.tuner.bundle import write_bundle
from msl.tuner.storage import check_destination

NOT_MODELLED = "compute, overlap and pipeline bubbles are not modelled: this is not the step's time"

_MOST_RANKS_TUNED = 256

Folder = str | os.PathLike[str]


class FailedChecks(MslError):
    """Has a diagnostic for each of `checks` that failed."""

    checks: Sequence[Check]


def check_job(job: JobSource) -> list[Check]:
    """Every check of the job's layout. A failed one is false, and has values that pass."""
    return run_checks(read_job(job).single_job())


def plan_job(
    job: JobSource,
    *,
    output: Folder | None = None,
    target: str | None = None,
    tune: bool = True,
    progress: bool = False,
) -> Plan:
    """Plans a job file, or a dict of its tables; raises MslError if a check fails.

    With `output`, the job's bundle is written there. Without `tune`, only the stock library's
    times are predicted. `target` replaces the job's own.
    """
    read = read_job(job, target)
    return plan_layout(read.single_job(), read.places, output, tune, progress)


def plan_layout(job: Job, places: Places, output: Folder | None, tune: bool, shown: bool) -> Plan:
    if output is not None and not tune:
        raise bad_call("bad-argument", "a bundle cannot be written without tuning")
    checks = passed_checks(job, places)
    if output is not None:
        check_destination(output, target_named(job.target))
    pricer = Pricer(job)
    traffic = pricer.traffic(job)
    groups = [_group(job, pricer, each, None) for each in traffic]  # fails where links are lacking
    choice, lanes = Choice([], {}, []), []
    if tune:
        tuned = [each for each in traffic if output is not None or each.ranks <= _MOST_RANKS_TUNED]
        lanes = list(lanes_of(tuned, pricer, target_named(job.target)))
        choice = choose_files(job, lanes, shown)
        for number, each in enumerate(traffic):
            if each in tuned:
                groups[number] = _group(job, pricer, each, choice.served)
            else:
                choice.notes.append(
                    f"the {each.name} groups were not tuned: above {_MOST_RANKS_TUNED} ranks that "
                    "takes minutes, so it is done only for a bundle"
                )
    notes = [*choice.notes, *_caveats(job, traffic, choice.served, tune)]
    if output is not None:
        if not choice.entries:
            cause = "no schedule fits its calls" if lanes else "it calls no collective"
            problem = f"there is no bundle to write for this job, as {cause}"
            raise MslError(Diagnostic("nothing-to-tune", problem))
        calls = [each for lane in lanes for each in lane.calls.values()]
        write_bundle(output, choice.entries, calls, notes=notes)
    return Plan(
        machine=pricer.whole.name,
        target=job.target,
        parameters=job.model.parameters,
        degrees=job.degrees,
        zero=job.zero,
        microbatches=job.microbatches,
        checks=tuple(checks),
        memory=peak_memory(job),
        groups=tuple(groups),
        stock_us=sum(group.stock_us for group in groups),
        tuned_us=sum(group.tuned_us or group.stock_us for group in groups) if tune else None,
        costliest=max(groups, key=lambda group: group.stock_us).name if groups else None,
        files=tuple(File(e.path, str(e.recipe), e.min_bytes, e.max_bytes) for e in choice.entries),
        notes=tuple(notes),
        warnings=pricer.whole.warnings,
    )


def passed_checks(job: Job, places: Places) -> list[Check]:
    checks = run_checks(job)
    if all(checks):
        return checks
    keys = {rule.name: rule.keys for rule in (POSITIVE, *RULES)}
    diagnostics = []
    for check in (check for check in checks if not check):
        own = keys[check.name]
        mending = (key for changes in check.nearest for key in changes if key in own)
        key = "memory" if check.name == "memory" else next(mending, own[0])
        problem = f"{check.name}: {check.message}"
        site = places.site(key)
        diagnostics.append(
            Diagnostic("bad-layout", problem, site, _advice(check), quotes_source=False)
        )
    error = FailedChecks(*diagnostics)
    error.checks = checks
    raise error


def _advice(check: Check) -> tuple[str, ...]:
    nearest = "; ".join(map(changes_text, check.nearest))
    if check.is_enough:
        return (f"nearest that pass: {nearest}",)
    partly = [f"nearest that pass this check alone: {nearest}"] if nearest else []
    return *partly, "no degrees on this machine pass every check"


def _group(
    job: Job, pricer: Pricer, traffic: Traffic, served: Mapping[Call, Served] | None
) -> Group:
    calls = {}
    for call, counts in traffic.counts.items():
        stock, own = pricer.slowest(job, call, traffic.parts), (served or {}).get(call)
        tuned = None if served is None else own.time_us if own else stock.time_us
        path = own.entry.path if own else None
        calls[call] = PlannedCall(*call[1:], tuple(counts), stock.name, stock.time_us, tuned, path)
    tuned_us = traffic.total({call: each.tuned_us or 0.0 for call, each in calls.items()})
    return Group(
        traffic.name,
        traffic.ranks,
        tuple(sorted(tuple(group) for part in traffic.parts for group in part.groups)),
        _placement(pricer.whole, traffic.parts),
        tuple(calls.values()),
        round(traffic.total({call: call.bytes_sent(traffic.ranks) for call in calls})),
        traffic.total({call: each.stock_us for call, each in calls.items()}),
        None if served is None else tuned_us,
    )


def _placement(whole: Topology, parts: Sequence[Part]) -> str:
    if not whole.node_ranks:
        return "on a topology that names no nodes"
    size = len(whole.node_ranks[0])
    spread = sorted({len({r // size for r in group}) for part in parts for group in part.groups})
    across = [count for count in spread if count > 1]
    ways = ["inside a node"] * (spread[0] == 1)
    ways += [f"across {' or '.join(map(str, across))} nodes"] * bool(across)
    return ", or ".join(ways)


def _caveats(
    job: Job, traffic: Sequence[Traffic], served: Mapping[Call, object], tune: bool
) -> Iterator[str]:
    if idle := job.gpus - job.ranks:
        yield f"the layout leaves {plural(idle, 'GPU')} idle"
    if tune and (usual := runtime_of(job.topology)) not in (None, job.target):
        yield f'this machine runs {usual}, not {job.target}: set target = "{usual}"'
    for group in traffic:
        if (sharers := max(part.sharers for part in group.parts)) > 1:
            yield f"up to {sharers} {group.name} groups share a NIC or link, in equal parts"
        if len(group.parts) > 1:
            has_file = any(call in served for call in group.counts)
            ways = f"the {group.name} groups lie in {len(group.parts)} ways; the slowest is shown"
            yield ways + ", and their files are sound on all" * has_file
    calls = [call for group in traffic for call in group.counts]
    if tune and any(call.collective == SEND for call in calls):
        yield "sends stay with the stock library, as a file for them would capture every peer"
    if any(call.group == "ep" for call in calls):
        has_file = any(call.group == "ep" for call in served)
        padding = "; its file runs only if experts are padded to equal splits" * has_file
        yield f"ep's alltoall is sized for balanced routing{padding}"
    trust: dict[str, list[str]] = {}
    for group in traffic:
        for status in dict.fromkeys(calibration_of(part.topology) for part in group.parts):
            trust.setdefault(status, []).append(group.name)
    if trust:
        each = (f"{status} for {', '.join(names)}" for status, names in trust.items())
        yield f"times are predicted, and the simulator is {'; '.join(each)}"
    yield NOT_MODELLED
