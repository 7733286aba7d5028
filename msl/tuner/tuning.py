"""`tune`: checks its options, gathers candidates, searches, and writes the best as a bundle."""

import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import permutations, product
from typing import Any

import numpy as np

from msl.diagnostics import Diagnostic, MslError, bad_call, plural
from msl.ir.trace import PROTOCOLS
from msl.pipeline import Source
from msl.support.arguments import (
    Size,
    Sizes,
    as_list,
    as_path,
    as_size,
    as_sizes,
    check_iterable,
    public_call,
)
from msl.support.console import progress as progress_bar
from msl.support.deadline import Deadline
from msl.support.units import checked_integer, format_size
from msl.topology import Topology, load_topology
from msl.topology.groups import parts_for_groups
from msl.tuner.builds import forget_builds
from msl.tuner.bundle import BuiltFile, Entry, build_file, write_bundle
from msl.tuner.call_log import read_call_logs
from msl.tuner.calls import (
    MAX_BYTES,
    Calls,
    calls_to_tune,
    check_element_bytes,
    no_runtime_error,
    size_range,
    target_to_tune,
)
from msl.tuner.candidates import (
    QUICK,
    THOROUGH,
    CandidateRecipe,
    Effort,
    library_candidates,
    skipped_plans,
    synthesized_candidates,
)
from msl.tuner.carrying import carried_parts, outcomes, unordered_overlaps
from msl.tuner.evaluate import (
    Evaluator,
    has_evaluation,
    safe_protocols,
    why_protocol_unsafe,
)
from msl.tuner.measured import measured_files
from msl.tuner.plans import check_plan_options, proxy_share
from msl.tuner.ranges import MIN_GAIN, Assignment, choose, entries_for, least_bad_span
from msl.tuner.recipes import RebuildCommands
from msl.tuner.scripts import Script
from msl.tuner.search import Scores
from msl.tuner.shipped import Incumbents, read_shipped
from msl.tuner.storage import check_destination
from msl.tuner.time_limit import TimeLimit
from msl.tuner.workers import available_cores, evaluator_pool
from msl.tuner.workload import Workload

PathLike = str | os.PathLike[str]

_TRIED_FIRST = 12
"""The number of library candidates that come before the scripts."""
_LIBRARY_WINS = "the stock library is predicted to win at every size"
_NO_GAIN = f"no candidate is predicted to gain {MIN_GAIN - 1:.0%} at any size"


@public_call
def tune(
    collectives: str | Sequence[str],
    topology: Topology | PathLike,
    folder: PathLike,
    *,
    nodes: int | None = None,
    target: str | None = None,
    min_bytes: Size | None = None,
    max_bytes: Size | None = None,
    sizes: Sizes | None = None,
    placement: str | None = None,
    element_bytes: int = 4,
    root: int | None = None,
    scripts: Source | Sequence[Source] = (),
    protocols: Sequence[str] = PROTOCOLS,
    against: PathLike | None = None,
    max_files: int | None = None,
    max_channels: int | None = None,
    quick: bool = False,
    time_limit: float | None = None,
    workers: int | None = None,
    progress: bool = False,
    multiple_of: int | None = None,
    calls: PathLike | Sequence[PathLike] | None = None,
    ranks: int | None = None,
    zero_copy: bool = False,
    switch: bool | None = None,
) -> dict[str, Any]:
    """Writes the bundle of the files that are predicted fastest, and returns its manifest.

    The options are those of `mslc tune`. With `calls`, `collectives` may be empty. If this raises,
    an earlier bundle is as it was.
    """
    deadline = _deadline(time_limit)
    folder = os.path.abspath(as_path(folder, "the bundle's folder"))
    sizes = None if sizes is None else as_sizes(sizes)
    min_bytes = None if min_bytes is None else as_size(min_bytes, "min_bytes", minimum=0)
    max_bytes = None if max_bytes is None else as_size(max_bytes, "max_bytes")
    whole, flags = _machine(topology, nodes)
    machine, *other_parts = [whole] if ranks is None else parts_for_groups(whole, ranks)
    if (runtime := target_to_tune(target, machine)) is None:
        remedy = "--target mscclpp tunes plans; to write XML anyway, name another target"
        raise no_runtime_error(machine, remedy)
    check_plan_options(runtime, machine, zero_copy, switch, max_channels)
    if max_channels is not None:
        max_channels = checked_integer(max_channels, "max_channels", minimum=1)
    if multiple_of is not None:
        multiple_of = checked_integer(multiple_of, "multiple_of", minimum=1)
    names = as_list(collectives)
    workload = None
    if calls is None:
        bounds = size_range(sizes, min_bytes, max_bytes)
        kinds = calls_to_tune(
            names, machine, runtime, sizes, bounds, placement, element_bytes, root, multiple_of
        )
    elif sizes is not None or multiple_of is not None:
        raise bad_call(
            "bad-argument", "--calls gives the sizes, so --sizes and --multiple-of cannot"
        )
    else:
        bounds = size_range(None, min_bytes, MAX_BYTES if max_bytes is None else max_bytes)
        check_element_bytes(element_bytes)
        log = read_call_logs([as_path(path, "a log") for path in as_list(calls)], element_bytes)
        workload = Workload(log, names, machine, runtime, bounds, placement, element_bytes, root)
        kinds = iter(workload.calls_to_tune())
    all_calls = [
        each._replace(
            max_channels=max_channels,
            allows_zero_copy=bool(zero_copy),
            allows_switch=switch is None or bool(switch),
            group_of=None if machine is whole else whole.ranks,
            other_parts=tuple(other_parts),
        )
        for each in kinds
    ]
    file_limit = runtime.max_files
    if max_files is not None:
        file_limit = min(file_limit, checked_integer(max_files, "max_files", minimum=1))
    workers = (
        available_cores() if workers is None else checked_integer(workers, "workers", minimum=1)
    )
    _check_protocols(protocols, all_calls)
    check_destination(folder, runtime)
    user_scripts = [Script(source, runtime) for source in as_list(scripts)]
    suited = {script: script.suited_calls(all_calls) for script in user_scripts}
    shipped = None if against is None else read_shipped(against, all_calls[0])
    shipped_files = shipped.files if shipped else ()

    notes = list(workload.notes) if workload else []
    if other_parts:
        notes.append(
            f"the groups of {machine.ranks} ranks differ in their links; the files fit them all, "
            "and the times are those of the first"
        )
    effort = QUICK if quick else THOROUGH
    notes += _skipped_notes(all_calls, effort, protocols)
    searches = []
    for each in all_calls:
        incumbents = Incumbents(each, shipped_files, each.sizes[0] if workload else bounds[0])
        library = library_candidates(each, effort, protocols, incumbents)
        others: list[CandidateRecipe] = []
        for script in user_scripts:
            if each in suited[script]:
                others += script.candidates(each, protocols)
        has_twin = sum(other.collective == each.collective for other in all_calls) > 1
        candidates = _merged(library, others)
        searches.append(Scores(each, candidates, protocols, incumbents, has_twin=has_twin))
    deadline.searches = searches
    rebuild = RebuildCommands({whole: flags} if flags else {})
    built: dict[Entry, BuiltFile] = {}
    forget_builds()  # a script may have changed since an earlier call that failed
    with evaluator_pool([scores.calls for scores in searches], workers) as evaluator:
        # A time limit leaves no room to choose again, so with one each search stands alone.
        for scores, twin in () if deadline.is_limited else permutations(searches, 2):
            if scores.is_bounded_by(twin):
                _search([twin], evaluator, deadline, progress)
                scores.assume_times_of(twin)
        _search(searches, evaluator, deadline, progress)
        # Synthesized algorithms have little symmetry, so they are slow to simulate, and come last.
        for each, scores in zip(all_calls, searches, strict=True):
            if not (quick or scores.timed_out):
                scores.add_candidates(synthesized_candidates(each, protocols, deadline, notes))
        _search(searches, evaluator, deadline, progress)
        if quick:
            searches = [_deepened(scores, protocols, evaluator, deadline) for scores in searches]
        while True:
            chosen = _choose_within_proxy(searches, file_limit, evaluator, deadline)
            entries = entries_for(chosen, *bounds, evaluator)
            if _confirm_assumed_times(entries, searches, rebuild, built):
                break
        variants = [
            {
                script.name: script.best_variants(scores, evaluator)
                for script in user_scripts
                if each in suited[script]
            }
            for each, scores in zip(all_calls, searches, strict=True)
        ]
    notes += _time_limit_notes(searches)
    carried = carried_parts(shipped_files, entries, searches)
    # A file that cannot win is worth a trial only once. An empty bundle displaces no shipped file.
    may_be_empty = any(map(measured_files, all_calls)) and not shipped_files
    if not (entries or carried or may_be_empty):
        while True:
            entry, why = _least_bad(searches)
            entries = [entry]
            if _confirm_assumed_times(entries, searches, rebuild, built):
                break
        notes.append(why)
    notes += _unserved_notes(searches, entries, file_limit)
    notes += (note for script in user_scripts for note in script.outcome(searches, entries))
    notes += outcomes(shipped_files, carried, all_calls)
    warnings = list(workload.log.warnings) if workload else []
    warnings += [*shipped.warnings, *unordered_overlaps(carried)] if shipped else []
    return write_bundle(
        folder,
        entries,
        all_calls,
        notes=notes,
        warnings=warnings,
        shipped=shipped,
        carried=carried,
        rebuild=rebuild,
        show_progress=progress,
        scripts=variants,
        workload=workload,
        evaluations={r: each for scores in searches for r, each in scores.evaluations.items()},
        built=built,
    )


def _choose_within_proxy(
    searches: Sequence[Scores], file_limit: int, evaluator: Evaluator, deadline: Deadline
) -> list[Assignment]:
    """The chosen files, which are fewer if so many plans would overload the host proxy."""
    while True:
        chosen = choose(searches, file_limit, evaluator, deadline)
        launches = (file.scores.evaluations[file.recipe].launch for file in chosen)
        if proxy_share(filter(None, launches)) <= 1:
            return chosen
        file_limit = len(chosen) - 1


def _confirm_assumed_times(
    entries: Sequence[Entry],
    searches: Sequence[Scores],
    rebuild: RebuildCommands,
    built: dict[Entry, BuiltFile],
) -> bool:
    """Builds each file that was chosen by its twin's times, and adds it to `built` if it has them.

    If one has not, the choice must be made again.
    """
    for entry, scores in product(entries, searches):
        if entry.recipe in scores.assumed and entry not in built:
            with suppress(MslError):  # evaluating it will find the cause, or a range that suits it
                file = build_file(entry, rebuild)
                if has_evaluation(file.executable, scores.calls, scores.evaluations[entry.recipe]):
                    built[entry] = file
                file.executable.release()
            if entry not in built:
                scores.stop_assuming(entry.recipe)
                return False
    return True


def _deadline(time_limit: float | None) -> TimeLimit:
    if time_limit is not None and not (isinstance(time_limit, int | float) and time_limit > 0):
        raise bad_call(
            "bad-argument", f"time_limit must be a number of seconds above 0, not {time_limit!r}"
        )
    return TimeLimit(time_limit)


def _machine(topology: Topology | PathLike, nodes: int | None) -> tuple[Topology, list[str]]:
    """The topology, and the flags that name it from any folder, if there are any."""
    if isinstance(topology, Topology):
        return topology.joined(1 if nodes is None else nodes), []
    machine = load_topology(topology, nodes)
    name = os.fspath(topology)
    if getattr(machine, "file", None):
        return machine, []
    if nodes in (None, 1):
        return machine, ["--topology", name]
    return machine, ["--topology", name, "--nodes", str(nodes)]


def _check_protocols(protocols: Sequence[str], all_calls: Sequence[Calls]) -> None:
    check_iterable(protocols, "protocols")
    if isinstance(protocols, str) or not protocols or any(p not in PROTOCOLS for p in protocols):
        problem = f"protocols must list some of {', '.join(PROTOCOLS)}, not {protocols!r}"
        raise bad_call("bad-argument", problem)
    for calls in all_calls:
        hazards = [why_protocol_unsafe(protocol, calls) for protocol in protocols]
        if calls.for_plans and not safe_protocols(calls, protocols):
            raise bad_call("bad-argument", "plans are tuned with LL, for packets, and with Simple")
        if all(hazards):
            raise bad_call("unfit", f"no protocol is left for {calls}", *filter(None, hazards))


def _merged(library: list[CandidateRecipe], others: list[CandidateRecipe]) -> list[CandidateRecipe]:
    """All candidates in the order to try them.

    The library's best come first, because their times let most others be pruned.
    """
    ordered = [*library[:_TRIED_FIRST], *others, *library[_TRIED_FIRST:]]
    return list({candidate.recipe: candidate for candidate in ordered}.values())


def _search(
    searches: Sequence[Scores], evaluator: Evaluator, deadline: Deadline, shown: bool
) -> None:
    """Runs the searches a wave at a time in turn, so that a time limit cuts them all alike."""
    total = sum(len(scores.untried) for scores in searches)
    with progress_bar("tuning", total, shown and total > 0) as advance:
        running = {scores: scores.waves(evaluator, advance, deadline) for scores in searches}
        while running:
            running = {scores: waves for scores, waves in running.items() if next(waves, False)}


def _deepened(
    scores: Scores, protocols: Sequence[str], evaluator: Evaluator, deadline: Deadline
) -> Scores:
    """`scores`, or a thorough search of the library if all of its candidates were rejected."""
    evaluations = scores.evaluations.values()
    if not evaluations or not all(evaluation.rejection for evaluation in evaluations):
        return scores
    calls = scores.calls._replace(sizes=scores.samples)
    library = library_candidates(calls, THOROUGH, protocols, scores.incumbents)
    deeper = Scores(calls, _merged(library, scores.candidates), protocols, scores.incumbents)
    _search([deeper], evaluator, deadline, False)
    return deeper


def _skipped_notes(
    all_calls: Sequence[Calls], effort: Effort, protocols: Sequence[str]
) -> list[str]:
    skipped = (name for calls in all_calls for name in skipped_plans(calls, effort, protocols))
    if not (names := ", ".join(dict.fromkeys(skipped))):
        return []
    cause = f"plans with over {effort.plan_transfers:,} transfers of chunks are slow to try"
    return [f"{cause}, so these were skipped: {names}; to try one, give its file to --script"]


def _time_limit_notes(searches: Sequence[Scores]) -> list[str]:
    if not any(scores.timed_out for scores in searches):
        return []
    tried = [each.recipe in s.evaluations for s in searches for each in s.candidates]
    share = f"{sum(tried)} of {len(tried)} candidates"
    return [f"the time limit ended the search after {share}, so another run may choose others"]


def _least_bad(searches: Sequence[Scores]) -> tuple[Entry, str]:
    """The file that comes nearest to the stock library, for that one size, and a note on it."""
    fastest = [
        (ranked[0].time_us / scores.stock[size], size, ranked[0].recipe)
        for scores in searches
        for size in scores.samples
        if (ranked := scores.ranked(size))
    ]
    gains = np.array([[-ratio for ratio, _, _ in fastest]])
    if (nearest := least_bad_span([gains])) is None:
        problem = f"no candidate fits {searches[0].calls} at any of the sizes"
        raise MslError(Diagnostic("no-candidate", problem, None, searches[0].obstacles()))
    _, span = nearest
    ratio, size, recipe = fastest[span.first]
    outcome = _NO_GAIN if ratio < 1 else _LIBRARY_WINS
    note = f"{outcome}; the best file is written all the same, for {format_size(size)} alone"
    lowest_end = next(s.evaluations[recipe].lowest_end for s in searches if recipe in s.evaluations)
    return Entry(recipe, size, max(size, lowest_end)), note


def _unserved_notes(
    searches: Sequence[Scores], entries: Sequence[Entry], file_limit: int
) -> list[str]:
    """For each kind of call that gets no file, a note that says why."""
    notes = []
    for scores in searches:
        calls = scores.calls
        if any(entry.recipe in scores.evaluations for entry in entries):
            continue
        speedups = [
            scores.stock[size] / ranked[0].time_us
            for size in scores.samples
            if (ranked := scores.ranked(size))
        ]
        if not speedups and any(each.floors for each in scores.evaluations.values()):
            speedups = [0.0]
        if not speedups:
            reason = f"no candidate fits: {'; '.join(scores.obstacles())}"
        elif max(speedups) >= MIN_GAIN and len(entries) == file_limit:
            reason = f"others gain more from the {plural(file_limit, 'file')} allowed"
        elif max(speedups) >= MIN_GAIN:
            reason = "the faster ones would miss calls that a shipped file serves"
        elif max(speedups) > 1 or scores.incumbents.files:
            reason = _NO_GAIN
        else:
            reason = _LIBRARY_WINS
        kind = "tuned file" if scores.incumbents.files else "file"
        notes.append(f"{calls} has no {kind}, as {reason}")
    return notes
