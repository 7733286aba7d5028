"""Ranks the layouts that a job file leaves open."""

from collections import Counter

from msl.diagnostics import Diagnostic, MslError, Site, bad_call
from msl.planner.checks import failed, not_positive
from msl.planner.job import DEGREES, Job
from msl.planner.job_file import JobFile, JobSource, read_job
from msl.planner.layouts import layouts
from msl.planner.memory import peak_memory
from msl.planner.planning import NOT_MODELLED, check_settings, passed_checks, plan_layout
from msl.planner.pricing import Pricer
from msl.planner.remedies import changes_text, nearest_layout
from msl.planner.results import Layout, Ranking
from msl.planner.tuning import Folder, Settings
from msl.support.console import progress as progress_bar

_NOTES = (
    "times are predicted for the stock library, and are rougher than those of a single plan",
    NOT_MODELLED,
)


def search_layouts(
    job: JobSource,
    *,
    output: Folder | None = None,
    target: str | None = None,
    against: Folder | None = None,
    max_channels: int | None = None,
    progress: bool = False,
) -> Ranking:
    """Tries the degrees that the job omits or lists; raises MslError if no layout passes.

    With `output`, the best layout is planned in full, and its bundle is written there.
    `against` and `max_channels` are for that plan, as in `plan_job`.
    """
    read = read_job(job, target)
    if output is None and (against is not None or max_channels is not None):
        raise bad_call("bad-argument", "a search uses against and max_channels only for a bundle")
    settings = Settings(output, against, max_channels, show_progress=progress)
    check_settings(read.job, read.places, settings)
    ranking = _ranked(read, progress)
    if output is None:
        return ranking
    best = ranking.layouts[0]
    degrees = {key: value for key, value in best.degrees.items() if key in DEGREES}
    chosen = read.job.changed(degrees | {"zero": best.zero})
    return ranking._replace(plan=plan_layout(chosen, read.places, settings))


def _ranked(read: JobFile, show_progress: bool) -> Ranking:
    if not_positive(read.job):
        passed_checks(read.job, read.places)
    every = list(layouts(read.job, read.choices))
    pricer, dropped, found = Pricer(read.job, quick=True), Counter[str](), []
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
            passed_checks(every[0] if every else read.job, read.places)
        raise _none_passes(read, dropped)
    found.sort(key=lambda layout: (round(layout.stock_us, 3), layout.memory.total))
    counts = dict(dropped.most_common())
    return Ranking(pricer.whole.name, tuple(found), counts, None, _NOTES, pricer.whole.warnings)


def _priced(job: Job, pricer: Pricer) -> Layout | None:
    """None if a group lacks the links for its calls."""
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
    total, memory = sum(times.values(), 0.0), peak_memory(job)
    return Layout(job.degrees, job.zero, job.microbatches, memory, total, times, costliest)


def _none_passes(read: JobFile, dropped: Counter[str]) -> MslError:
    details = [f"{count:,} fail {name}" for name, count in dropped.most_common()]
    details = details or [f"the degrees given do not fill the {read.job.gpus:,} GPUs"]
    if "links" not in dropped:
        details += (
            f"nearest that passes: {changes_text(c)}" for c in nearest_layout(read.job) if c
        )
    site = Site(read.places.file) if read.places.file else None
    return MslError(Diagnostic("bad-layout", "no layout passes the checks", site, tuple(details)))
