"""Fits the constants for MSCCL++ plans to published times, and reports the error.

The error is also cross-validated: each series, each source and each shape of plan in turn is
predicted by a fit that starts from the prior and sees none of its times.
"""

import argparse
import re
import sys
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np

from msl.calibration.fitting import fit_fields
from msl.simulator.plan_constants import FITTED_MACHINES
from msl.topology.plan_costs import FITTED_PLAN_FIELDS, PlanCosts
from msl.topology.timings import CALIBRATED, ROUGHLY_FITTED, Timings
from msl.topology.writing import timings_text
from tools.timed_plans import CHECKED, FITTED, GPUS, TimedCall, timed_calls

ROOT = Path(__file__).resolve().parents[1]
PRIOR = PlanCosts(
    status=CALIBRATED,
    source="",
    ranks=4 * GPUS,
    launch=2.0,
    operation=0.1,
    load=0.2,
    hop=0.45,
    fence=1.3,
    barrier=1.0,
    port_saving=1.0,
    request=1.0,
    copy_engine=17.0,
    local_rate=30.0,
    packet_rate=25.0,
    read_rate=10.0,
    write_rate=30.0,
    link_efficiency=0.77,
    switch_efficiency=0.8,
)
"""Round guesses, apart from those in FROM_PRIMITIVES."""
FROM_PRIMITIVES = "hop", "fence", "copy_engine", "read_rate", "link_efficiency"
"""Worked out from published times of single transfers, as docs/plan-timing.md shows."""
ASSUMED = ("local_rate",)
FITTED_ON_OTHERS = "launch", "hop", "packet_rate", "link_efficiency"
"""What the few times of hand-written kernels in one node can tell; the rest stay the H100's."""
PULL = 0.1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds timings.csv and the vendor's plans")
    parser.add_argument("--write", action="store_true", help="store the constants in topologies/")
    parser.add_argument("--quick", action="store_true", help="leave out the cross-validation")
    options = parser.parse_args()
    prior = PRIOR
    names = [name for name in FITTED_PLAN_FIELDS if name not in (*FROM_PRIMITIVES, *ASSUMED)]
    for machine in FITTED_MACHINES:
        fitted = timed_calls(options.folder, machine, FITTED)
        costs = fit(fitted, prior, names)._replace(source=source_of(machine, fitted))
        print(f"\n{machine}")
        report_each("fitted", fitted, costs)
        report_each("never fitted", timed_calls(options.folder, machine, CHECKED), costs)
        if not options.quick:
            cross_validate(fitted, prior, names)
        if options.write:
            store(ROOT / "topologies" / f"{machine}.toml", costs)
        else:
            print(timings_text(Timings(plan_costs=costs)))
        if prior is PRIOR:
            prior = costs._replace(status=ROUGHLY_FITTED, ranks=GPUS)
            names = list(FITTED_ON_OTHERS)
    for machine in dict.fromkeys(s.machine for s in CHECKED if s.machine not in FITTED_MACHINES):
        calls = timed_calls(options.folder, machine, CHECKED)
        print(f"\n{machine}")
        report_each("borrowed", calls, calls[0].model.prices.costs)


def fit(calls: Sequence[TimedCall], prior: PlanCosts, names: Sequence[str]) -> PlanCosts:
    measured = [call.time_us for call in calls]
    return fit_fields(lambda costs: predict(calls, costs), measured, prior, names, PULL)


def predict(calls: Sequence[TimedCall], costs: PlanCosts) -> list[float]:
    for model in {call.model for call in calls}:
        model.price_with(costs)
    return [call.model.time(call.size) for call in calls]


def errors(calls: Sequence[TimedCall], costs: PlanCosts) -> list[float]:
    pairs = zip(predict(calls, costs), calls, strict=True)
    return [predicted / call.time_us - 1 for predicted, call in pairs]


def cross_validate(calls: Sequence[TimedCall], prior: PlanCosts, names: Sequence[str]) -> None:
    for key in "series", "source", "shape":
        if len(by_key(calls, key)) == 1:
            continue
        found = left_out_errors(calls, key, prior, names)
        for group, unseen in by_key(calls, key).items():
            print_errors(f"{key} left out: {group}", [found[call] for call in unseen])
        if of_executor := [found[call] for call in calls if call.is_executor]:
            print_errors(f"the executor's times, each {key} left out", of_executor)
    if prior is not PRIOR:
        return
    # The guesses were not made blind to the times, so this shows how much they matter.
    for factor in 0.5, 2:
        scaled = {name: factor * getattr(prior, name) for name in names if "efficiency" not in name}
        found = left_out_errors(calls, "series", prior._replace(**scaled), names)
        what = f"the executor's times, each series left out, with the guesses times {factor}"
        print_errors(what, [found[call] for call in calls if call.is_executor])


def left_out_errors(
    calls: Sequence[TimedCall], key: str, prior: PlanCosts, names: Sequence[str]
) -> dict[TimedCall, float]:
    """Each call's error under a fit to the calls that differ from it in the field `key`."""
    found: dict[TimedCall, float] = {}
    for unseen in by_key(calls, key).values():
        costs = fit([call for call in calls if call not in unseen], prior, names)
        found.update(zip(unseen, errors(unseen, costs), strict=True))
    return found


def by_key(calls: Sequence[TimedCall], key: str) -> dict[str, list[TimedCall]]:
    names = dict.fromkeys(map(attrgetter(key), calls))
    return {name: [call for call in calls if getattr(call, key) == name] for name in names}


def source_of(machine: str, calls: Sequence[TimedCall]) -> str:
    plans = sum(call.is_executor for call in calls)
    kernels = f"{len(calls) - plans} timings of hand-written kernels"
    timings = f"{plans} timings of plans and {kernels}" if plans else kernels
    return f"{timings} on {machine}, published in microsoft/mscclpp"


def report_each(what: str, calls: Sequence[TimedCall], costs: PlanCosts) -> None:
    for series, own in by_key(calls, "series").items():
        print_errors(f"{what}: {series}", errors(own, costs))


def print_errors(what: str, found: Sequence[float]) -> None:
    median, high, worst = np.percentile(np.abs(found), [50, 90, 100])
    text = f"median {median:5.1%}, 90th percentile {high:5.1%}, worst {worst:5.1%}"
    print(f"  {what:90} {len(found):3} points, {text}, bias {np.median(found):+4.0%}", flush=True)


def store(path: Path, costs: PlanCosts) -> None:
    """Replaces the file's `[plan_costs]` table, which ends at the first empty line."""
    table = timings_text(Timings(plan_costs=costs))
    text = path.read_text(encoding="utf-8")
    replaced, count = re.subn(r"\n\[plan_costs\]\n(.+\n)*", lambda _: table, text)
    path.write_text(replaced if count else text + table, encoding="utf-8")


if __name__ == "__main__":
    main()
