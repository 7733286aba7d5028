"""Sets a bundle's measured times beside the predicted ones, and stores them in a machine."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import inf
from statistics import median_low

from msl.calibration.bundles import Bundle, BundleFile, TimedCall, placement_name
from msl.calibration.cleaning import clean_series
from msl.calibration.placing import PlacedRun, with_timings
from msl.calibration.results import LOST, Fit, Outcome, median_error, size_list
from msl.calibration.simulator_fit import FileModels, SimulatorFit, Times
from msl.calibration.stock import measured_stock_time, stock_time
from msl.diagnostics import Diagnostic, bad_call, printable, warning
from msl.support.console import progress
from msl.topology.physical import MachineTopology
from msl.topology.timings import (
    MeasuredFile,
    Timings,
)

_SAME_TIME = 0.02
_DISPLACED_LOSS = 1.2
_MAX_NAME = 200


def fit_bundle(
    whole: MachineTopology,
    timings: Timings,
    bundle: Bundle,
    runs: Sequence[PlacedRun],
    found: list[Diagnostic],
    show_progress: bool = False,
) -> tuple[Timings, list[Fit], list[Outcome]]:
    """`timings` with constants fitted to the runs, and with each file's measured times.

    `whole` and the runs' topologies are the machine as it was given, without these `timings`.
    """
    times, suspects = _measured_times(bundle, runs, found)
    of_files = [call for call in times if call.file]
    if not of_files:
        raise runs[0].run.error(f"no call in this log selects a file of {bundle.name}")
    models = FileModels(of_files)
    before = dict(zip(of_files, models.predict(of_files), strict=True))
    if hung := next((call for call in of_files if before[call] == inf), None):
        problem = f"{hung.file and hung.file.path} is predicted to hang, so this log is not of it"
        raise bad_call("deadlock", problem)
    believed = {call: times[call] for call in of_files if call not in suspects}
    fitter = SimulatorFit(with_timings(whole, timings), bundle, models, believed)
    with progress("fitting", None, show_progress) as advance:
        costs, network = fitter.fit(advance)
    after = dict(zip(of_files, models.predict(of_files, costs, network), strict=True))
    errors = [
        median_error((predicted[call] for call in believed), believed.values())
        for predicted in (before, after)
    ]
    timings = fitter.timings_with(costs, network, errors[1] or 0.0)
    fitted = {part: with_timings(part, timings) for part in {call.topology for call in times}}
    outcomes = [
        _outcome(call, time, before.get(call), bundle, fitted[call.topology])
        for call, time in times.items()
    ]
    # The tuner charges untried files a measured file's error. Constants that absorbed a loss would
    # hide it, and another protocol or more instances would step in; so the error stays as it was.
    for call, outcome in zip(times, outcomes, strict=True):
        if outcome.verdict == LOST:
            after[call] = min(after[call], before[call], outcome.predicted_us or inf)
    files = _measured_files(bundle, times, after)
    timings = timings._replace(measured=_with_files(timings.measured, files))
    found += _doubts(outcomes)
    if any(each.run.confirmation for each in runs):
        outcomes += _untimed(bundle, times)
        outcomes.sort(key=lambda each: each[:4])
    return timings, [Fit("the bundle's files", len(believed), errors[0], errors[1])], outcomes


def _measured_times(
    bundle: Bundle, runs: Sequence[PlacedRun], found: list[Diagnostic]
) -> tuple[dict[TimedCall, float], set[TimedCall]]:
    """The time of each call, without cold first rows; and the calls that may have stalled."""
    repeats: dict[TimedCall, list[float]] = defaultdict(list)
    first_in_run = set()
    for placed in runs:
        rows = [row for row in placed.run.rows if row.size]
        for call, row, time in bundle.calls_of(placed):
            repeats[call].append(time)
            if len(rows) > 1 and row is rows[0] and not placed.run.is_executor_test:
                first_in_run.add(call)
    calls = sorted(repeats, key=lambda c: (c.collective, c.topology.ranks, not c.inplace, c.size))
    times = {call: median_low(repeats[call]) for call in calls}
    suspects: set[TimedCall] = set()
    for file, own in _by_file(times).items():
        series = clean_series((call.size, time) for call in own for time in repeats[call])
        cold = [call for call in own if call.size in series.cold and call in first_in_run]
        slow = [c for c in own if c.size in (*series.cold, *series.stalled) and c not in cold]
        suspects.update(slow)
        for call in cold:
            del times[call]
        held = "a stall; it is not fitted, but counts against the file until it is measured again"
        for left_out, what in (cold, "a cold start, and is left out"), (slow, held):
            if left_out:
                sizes = size_list([call.size for call in left_out])
                message = f"{file[0].path} at {sizes} looks like {what}"
                found.append(Diagnostic("time-left-out", message, severity="note"))
    return times, suspects


def _by_file(times: Times) -> dict[tuple[BundleFile, MachineTopology, bool], list[TimedCall]]:
    """The calls of each file, for each part of the machine and each placement."""
    groups = defaultdict(list)
    for call in times:
        if call.file:
            groups[call.file, call.topology, call.inplace].append(call)
    return groups


def _measured_files(bundle: Bundle, times: Times, predicted: Times) -> Iterator[MeasuredFile]:
    for (file, topology, inplace), calls in _by_file(times).items():
        own = tuple((call.size, times[call], float(f"{predicted[call]:.6g}")) for call in calls)
        yield measured_file(bundle, file, topology, inplace, own)


def measured_file(
    bundle: Bundle,
    file: BundleFile,
    topology: MachineTopology,
    inplace: bool,
    times: tuple[tuple[int, float, float], ...],
) -> MeasuredFile:
    return MeasuredFile(
        file.collective,
        topology.machine.nodes,
        topology.ranks,
        bundle.target,
        inplace,
        printable(file.algorithm)[:_MAX_NAME],
        file.min_bytes,
        file.max_bytes,
        times,
    )


def _with_files(
    earlier: Sequence[MeasuredFile], new: Iterator[MeasuredFile]
) -> tuple[MeasuredFile, ...]:
    """Adds `new`, which takes over the sizes that it measured from the same algorithm's entries.

    It also clears an earlier failure of that algorithm.
    """
    files = list(earlier)
    for file in new:
        files = [old for old in files if old.times or old[:6] != file[:6]]
        same = [old for old in files if old[:6] == file[:6] and _overlap(old, file)]
        entries = {entry[0]: entry for each in (*same, file) for entry in each.times}
        merged = file._replace(
            min_bytes=min(each.min_bytes for each in (*same, file)),
            max_bytes=max(each.max_bytes for each in (*same, file)),
            times=tuple(entries[size] for size in sorted(entries)),
        )
        files = [*(old for old in files if old not in same), merged]
    return tuple(files)


def _overlap(one: MeasuredFile, other: MeasuredFile) -> bool:
    return one.min_bytes <= other.max_bytes and other.min_bytes <= one.max_bytes


def _outcome(
    call: TimedCall, time: float, modelled: float | None, bundle: Bundle, fitted: MachineTopology
) -> Outcome:
    if tuned := bundle.predictions.get(call.key):
        predictions = tuned.time_us, tuned.stock_us
    else:
        stock = stock_time(call.collective, call.topology, call.size)
        predictions = modelled or stock, stock
    predicted, stock_predicted = (each if each < inf else None for each in predictions)
    return Outcome(
        call.collective,
        call.topology.ranks,
        call.placement,
        call.size,
        call.file.path if call.file else None,
        call.file.algorithm if call.file else None,
        predicted,
        time,
        stock_predicted,
        measured_stock_time(call.collective, fitted, call.size),
    )


def _untimed(bundle: Bundle, times: Times) -> Iterator[Outcome]:
    """The calls that were tuned to select a file, and of which confirm.sh's logs have no time."""
    timed = {call.key for call in times}
    for key, (file, time, stock) in bundle.predictions.items():
        if file and key not in timed:
            collective, ranks, inplace, size = key
            call = collective, ranks, placement_name(inplace), size
            yield Outcome(*call, file.path, file.algorithm, time, None, stock, None)


def _doubts(outcomes: Sequence[Outcome]) -> Iterator[Diagnostic]:
    speedups = [each.speedup for each in outcomes if each.file and each.speedup]
    if not speedups:
        message = "the stock library was not measured on these calls, so no file can win or lose"
        yield warning("no-stock-times", message, None, "give its log with --stock")
    elif len(speedups) > 2 and all(abs(speedup - 1) < _SAME_TIME for speedup in speedups):
        message = "the bundle's times are the stock library's, so it may not have been loaded"
        yield warning("doubtful-log", message, None, "run with NCCL_DEBUG=INFO to see them load")
    slower = [e.bytes for e in outcomes if not e.file and (e.speedup or 1) < 1 / _DISPLACED_LOSS]
    if len(set(slower)) > 1:
        message = f"at {size_list(slower)} no file is selected, yet the bundle's run is slower"
        causes = "its runtime may be older than the stock library, or ship files that it displaces"
        yield warning("slower-without-file", message, None, causes, "--against keeps those files")
