"""What a bundle is predicted to do, worked out from its files as they are written."""

from collections.abc import Mapping, Sequence
from math import inf
from typing import Any, NamedTuple

from msl.backends.executable import Executable
from msl.backends.target import Target
from msl.bounds.lower_bound import lower_bound
from msl.diagnostics import plural
from msl.simulator.baseline import baseline
from msl.simulator.costs import calibration_of
from msl.simulator.curves import is_measured_here
from msl.simulator.evidence import PLAN_TIME_CAVEAT, Comparison, compare
from msl.simulator.model import Timing, TimingModel
from msl.simulator.predict import timing_model
from msl.simulator.results import Baseline
from msl.topology.timings import CALIBRATED, ROUGHLY_FITTED, UNCALIBRATED
from msl.tuner.calls import Calls, loads_plans, served
from msl.tuner.evaluate import Evaluation
from msl.tuner.measured import corrected
from msl.tuner.recipes import Recipe
from msl.tuner.shipped import ShippedFolder

ScriptScores = Mapping[str, Mapping[int, tuple[Recipe, float]]]
"""For each of the user's scripts and each size, its fastest variant and that one's time."""


class _Choice(NamedTuple):
    """The file that serves a call, with its predicted time and its model's calibration."""

    time_us: float
    name: str
    calibration: str


def predictions(
    calls: Calls,
    files: Mapping[str, Executable],
    shipped: ShippedFolder | None = None,
    scripts: ScriptScores | None = None,
    algorithms: Mapping[str, str] | None = None,
    simulated: Mapping[str, Evaluation] | None = None,
) -> dict[str, Any]:
    """For each size, what the runtime would select with the bundle, and what without it.

    `algorithms` name the tuned files, so that each is held to what was measured of it.
    `simulated` has the times that some of them are known to take on these calls.
    """
    topology, target = calls.topology, calls.target
    bound = lower_bound(calls.collective, topology, root=calls.root or 0)
    bundle = _Selector(calls, dict(sorted(files.items())), algorithms, simulated)
    displaced = _Selector(calls, {f.name: f.executable for f in shipped.files} if shipped else {})
    unreachable = target.why_frameworks_skip(calls.collective)
    rows, statuses = [], []
    for size in calls.sizes:
        printed = calls.printed(size)
        library = baseline(calls.collective, topology, printed, target)
        chosen, rival = bundle.select(size), displaced.select(size)
        before = library
        if rival:
            name = f"the files that {target.name} ships"
            is_measured = rival.calibration != UNCALIBRATED
            before = Baseline(rival.time_us, name, is_measured)._replace(caveat=library.caveat)
        comparison = _comparison(chosen, rival, library, before)
        if unreachable:
            comparison = Comparison(None, f"no speedup is shown: {unreachable}")
        row: dict[str, Any] = {
            "bytes": size,
            "file": chosen.name if chosen else None,
            "time_us": _rounded((chosen or library).time_us),
            "baseline_us": _rounded(before.time_us),
            "baseline": before.name,
            "baseline_file": rival.name if rival else None,
            "speedup": comparison.speedup and _rounded(comparison.speedup),
            "basis": comparison.basis,
            "bound_us": _rounded(bound.time_us(printed)),
        }
        if calls.demands:
            row["calls"] = sum(each.calls for each in calls.demands if each.sample == size)
        if scripts:
            row["scripts"] = [
                _script_record(name, best.get(size)) for name, best in scripts.items()
            ]
        rows.append(row)
        statuses += [chosen.calibration] if chosen else []
    weakest = (
        status for status in (UNCALIBRATED, ROUGHLY_FITTED, CALIBRATED) if status in statuses
    )
    return {
        "title": str(calls),
        "collective": calls.collective,
        "ranks": topology.ranks,
        "placement": calls.placement,
        "machine": topology.name,
        "calibration": next(weakest, calibration_of(topology)),
        **({"unreachable": unreachable} if unreachable else {}),
        "sizes": rows,
    }


def _comparison(
    chosen: _Choice | None, rival: _Choice | None, library: Baseline, before: Baseline
) -> Comparison:
    """A call with the bundle against the same call `before` it, which `rival` may serve."""
    if chosen and rival and chosen.time_us == rival.time_us:
        return Comparison(1.0, "the shipped file serves the call with or without the bundle")
    if chosen:
        return compare(chosen.time_us, chosen.calibration, before)
    if not rival:
        unchanged = "the stock library serves the call with or without the bundle"
        return Comparison(1.0 if library.time_us < inf else None, unchanged)
    speedup, basis = compare(rival.time_us, rival.calibration, library)
    return Comparison(speedup and 1 / speedup, f"the library replaces a shipped file; {basis}")


def _script_record(name: str, best: tuple[Recipe, float] | None) -> dict[str, Any]:
    algorithm, time = (str(best[0]), _rounded(best[1])) if best else (None, None)
    return {"script": name, "algorithm": algorithm, "time_us": time}


def baseline_sentence(target: Target, shipped: ShippedFolder | None, calls: Sequence[Calls]) -> str:
    """The sentence that says what the speedups are relative to."""
    if shipped and shipped.files:
        return (
            f"Speedups are over {target.name} as it ships: the {plural(len(shipped.files), 'file')}"
            " given with --against, and the library for calls that select none."
        )
    if shipped:
        return (
            f"Speedups are over the library with the files that {target.name} ships turned off, "
            "as none of those given with --against is usable."
        )
    is_local = [is_measured_here(each.collective, each.topology) for each in calls]
    if target.ships_files and is_local and all(is_local):
        return (
            "Speedups are over the stock library as it was measured on this cluster. The bundle "
            f"displaces the files that {target.name} ships; --against DIR keeps those that win."
        )
    if target.ships_files:
        return (
            f"Speedups are over the library with the files that {target.name} ships turned off, "
            "though they are on by default; --against DIR compares with them."
        )
    if loads_plans(target):
        return f"Speedups are over the stock library; {PLAN_TIME_CAVEAT}."
    return "Speedups are over the stock library, with no file loaded."


class _Selector:
    """A runtime's choice among some files, which are given in the order of their names."""

    def __init__(
        self,
        calls: Calls,
        files: Mapping[str, Executable],
        algorithms: Mapping[str, str] | None = None,
        simulated: Mapping[str, Evaluation] | None = None,
    ) -> None:
        self._simulated = simulated or {}
        self._calls, self._files, self._algorithms = calls, files, algorithms or {}
        self._models: dict[str, TimingModel] = {}

    def select(self, size: int) -> _Choice | None:
        """The file that a call selects. If the runtime's order is not known, it is the fastest."""
        names = [name for name, file in self._files.items() if self._matches(size, file)]
        if self._calls.target.has_file_order:
            names = names[:1]
        return min((self._choice(name, size) for name in names), default=None)

    def _matches(self, size: int, file: Executable) -> bool:
        calls = self._calls
        kind = file.signature.collective, file.signature.ranks
        if kind != (calls.collective, calls.topology.ranks):
            return False
        inplace = served(calls.placement)[0]
        return not file.why_not_selected(size, calls.element_bytes_at(size), inplace)

    def _choice(self, name: str, size: int) -> _Choice:
        if (known := self._simulated.get(name)) and size in known.times:
            return _Choice(known.times[size], name, known.calibration)
        if name not in self._models:
            self._models[name] = timing_model(self._files[name], self._calls.topology)
        model = self._models[name]
        timing = Timing(model.time, model.floor)
        if algorithm := self._algorithms.get(name):
            timing = corrected(timing, self._calls, algorithm)
        return _Choice(timing.time(self._calls.printed(size)), name, model.calibration)


def _rounded(value: float) -> float | None:
    return round(value, 3) if value < inf else None
