"""Sets a bundle's measured times beside the predicted ones, and fits the simulator to them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from math import inf
from statistics import median_low
from typing import Any

import numpy as np

from msl.calibration.bundles import Bundle, BundleFile, TimedCall
from msl.calibration.cleaning import clean_series
from msl.calibration.fitting import Unknowns, calibration_unknowns, field_unknowns, fit_tables
from msl.calibration.placing import PlacedRun, with_timings
from msl.calibration.results import Fit, Outcome, median_error, size_list
from msl.calibration.stock import StockAcrossNodes, measured_stock_time, stock_time
from msl.diagnostics import Diagnostic, bad_call, plural, printable, warning
from msl.simulator.costs import costs_of, network_of
from msl.simulator.fifo import NETWORK_FITTED, FifoModel
from msl.simulator.one_sided import OneSidedModel
from msl.simulator.plan_constants import plan_costs_of
from msl.simulator.predict import timing_model
from msl.support.console import progress
from msl.topology.physical import MachineTopology
from msl.topology.plan_costs import FITTED_PLAN_FIELDS
from msl.topology.timings import (
    CALIBRATED,
    ROUGHLY_FITTED,
    UNCALIBRATED,
    MeasuredFile,
    NetworkCosts,
    Timings,
)

_PULL = 0.05
_STEPS = 4
_MAX_FITTED_CALLS = 16
"""A fit simulates each call some hundred times. The error is still reported on all of them."""
_CALIBRATED_ERROR, _CALIBRATED_CALLS, _CALIBRATED_ALGORITHMS = 0.1, 20, 3
"""Constants become calibrated with a median error this low, on at least so much evidence."""
_SAME_TIME = 0.02
_DISPLACED_LOSS = 1.2
_MAX_NAME = 200

_Times = Mapping[TimedCall, float]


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
    models = _Models(of_files)
    before = dict(zip(of_files, models.predict(of_files), strict=True))
    if hung := next((call for call in of_files if before[call] == inf), None):
        problem = f"{hung.file and hung.file.path} is predicted to hang, so this log is not of it"
        raise bad_call("deadlock", problem)
    believed = {call: times[call] for call in of_files if call not in suspects}
    fitter = _Fitter(with_timings(whole, timings), bundle, models, believed)
    with progress("fitting", None, show_progress) as advance:
        costs, network = fitter.fit(advance)
    after = dict(zip(of_files, models.predict(of_files, costs, network), strict=True))
    errors = [
        median_error((predicted[call] for call in believed), believed.values())
        for predicted in (before, after)
    ]
    timings = fitter.timings_with(costs, network, errors[1] or 0.0)
    files = _measured_files(bundle, times, after)
    timings = timings._replace(measured=_with_files(timings.measured, files))
    fitted = {part: with_timings(part, timings) for part in {call.topology for call in times}}
    outcomes = [
        _outcome(call, time, before.get(call), bundle, fitted[call.topology])
        for call, time in times.items()
    ]
    found += _doubts(outcomes)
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


def _by_file(times: _Times) -> dict[tuple[BundleFile, MachineTopology, bool], list[TimedCall]]:
    """The calls of each file, for each part of the machine and each placement."""
    groups = defaultdict(list)
    for call in times:
        if call.file:
            groups[call.file, call.topology, call.inplace].append(call)
    return groups


class _Models:
    """The timing models of the measured files, each built once and priced many times."""

    def __init__(self, calls: Sequence[TimedCall]) -> None:
        self._models: dict[
            tuple[BundleFile | None, MachineTopology], FifoModel | OneSidedModel
        ] = {}
        for file, topology in dict.fromkeys((call.file, call.topology) for call in calls):
            assert file
            model = timing_model(file.executable, topology)
            assert isinstance(model, FifoModel | OneSidedModel)
            self._models[file, topology] = model

    def predict(
        self, calls: Sequence[TimedCall], costs: Any = None, network: NetworkCosts | None = None
    ) -> list[float]:
        """With `costs`, the models keep them from then on."""
        times = []
        for key, own in groupby(calls, key=lambda call: (call.file, call.topology)):
            model = self._models[key]
            if costs:
                model.price_with(costs, network)
            times += [model.time(call.size) for call in own]
        return times


class _Fitter:
    """Fits the constants of a bundle's format, and for files across nodes the network's too."""

    def __init__(
        self, machine: MachineTopology, bundle: Bundle, models: _Models, times: _Times
    ) -> None:
        self._machine, self._bundle, self._models, self._times = machine, bundle, models, times
        self._prior = plan_costs_of(machine) if bundle.holds_plans else costs_of(machine)
        self._network = network_of(machine)
        self._crosses_nodes = any(call.topology.machine.nodes > 1 for call in times)
        calls = list(times)
        spread = np.linspace(0, len(calls) - 1, min(len(calls), _MAX_FITTED_CALLS)).round()
        by_size = sorted(calls, key=lambda call: call.size)
        chosen = {by_size[int(index)] for index in spread}
        self._sample = [call for call in calls if call in chosen]

    def fit(self, advance: Callable[[int], object]) -> tuple[Any, NetworkCosts]:
        """The fitted tables, or the priors if those are no worse."""
        # The baseline shares the network's costs, so its times keep their say in them.
        stock = StockAcrossNodes(self._machine) if self._crosses_nodes else None
        measured = [self._times[call] for call in self._sample] + (stock.measured if stock else [])

        def predict(costs: Any, network: NetworkCosts) -> list[float]:
            advance(1)
            of_files = self._models.predict(self._sample, costs, network)
            return of_files + (stock.predict(network) if stock else [])

        def loss(tables: tuple[Any, NetworkCosts]) -> float:
            return float(np.abs(np.log(predict(*tables)) - np.log(measured)).sum())

        network_names = NETWORK_FITTED if self._crosses_nodes else ()
        unknowns = [self._unknowns(), field_unknowns(self._network, network_names)]
        costs, network = fit_tables(unknowns, predict, measured, _PULL, _STEPS)
        return min((self._prior, self._network), (costs, network), key=loss)

    def _unknowns(self) -> Unknowns:
        if self._bundle.holds_plans:
            return field_unknowns(self._prior, FITTED_PLAN_FIELDS)
        protocols = {call.file.executable.resources.protocol for call in self._times if call.file}
        return calibration_unknowns(costs_of(self._machine), None, protocols=protocols)

    def timings_with(self, costs: Any, network: NetworkCosts, error: float) -> Timings:
        """The machine's timings with these tables, which then say what they rest on."""
        algorithms = {call.file.algorithm for call in self._times if call.file}
        is_broad = (
            len(self._times) >= _CALIBRATED_CALLS and len(algorithms) >= _CALIBRATED_ALGORITHMS
        )

        def status(earlier: str) -> str:
            is_calibrated = error <= _CALIBRATED_ERROR and (is_broad or earlier == CALIBRATED)
            return CALIBRATED if is_calibrated else ROUGHLY_FITTED

        source = f"{plural(len(self._times), 'timing')} of files on this cluster"
        costs = costs._replace(status=status(costs.status), source=source)
        machine = self._machine.machine
        timings = machine.timings
        if self._bundle.holds_plans:
            known = 0 if self._prior.status == UNCALIBRATED else self._prior.ranks
            ranks = max(known, *(call.topology.ranks for call in self._times))
            timings = timings._replace(plan_costs=costs._replace(ranks=ranks))
        else:
            ranks = costs.ranks if timings.calibration else machine.gpus
            costs = costs._replace(runtime=self._bundle.target, ranks=ranks)
            timings = timings._replace(calibration=costs)
            network = network._replace(status=status(network.status))
        if self._crosses_nodes:
            timings = timings._replace(
                network_costs=network._replace(source="timings on this cluster")
            )
        return timings


def _measured_files(bundle: Bundle, times: _Times, predicted: _Times) -> Iterator[MeasuredFile]:
    for (file, topology, inplace), calls in _by_file(times).items():
        yield MeasuredFile(
            file.collective,
            topology.machine.nodes,
            topology.ranks,
            bundle.target,
            inplace,
            printable(file.algorithm)[:_MAX_NAME],
            file.min_bytes,
            file.max_bytes,
            tuple((call.size, times[call], float(f"{predicted[call]:.6g}")) for call in calls),
        )


def _with_files(
    earlier: Sequence[MeasuredFile], new: Iterator[MeasuredFile]
) -> tuple[MeasuredFile, ...]:
    """Adds `new`, which takes over the sizes that it measured from the same algorithm's entries."""
    files = list(earlier)
    for file in new:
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
    if not (predictions := bundle.prediction(call)):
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
