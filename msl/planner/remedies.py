"""Runs the checks, and finds for each failure the nearest values that pass."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import permutations
from typing import Any, NamedTuple

from msl.planner.checks import (
    MEMORY_RULES,
    POSITIVE,
    RULES,
    SHAPE_RULES,
    Rule,
    failed,
    not_positive,
    passes,
)
from msl.planner.job import DEFAULT_ORDER, DEGREES, RECOMPUTATIONS, Job
from msl.planner.layouts import layouts
from msl.quantities import MAX_RANKS

Changes = Mapping[str, Any]


class Check(NamedTuple):
    """Each of `nearest` is a dict of job keys whose new values together make the check pass."""

    name: str
    passed: bool
    message: str
    nearest: tuple[Changes, ...] = ()

    def __bool__(self) -> bool:
        return self.passed


def run_checks(job: Job) -> list[Check]:
    if low := not_positive(job):
        return [Check(POSITIVE.name, *POSITIVE.judge(job), (_least_positive(job, low),))]
    checks = []
    for rule in POSITIVE, *RULES:
        passed, message = rule.judge(job)
        nearest = () if passed else tuple(map(_as_written, _nearest(job, rule)))
        checks.append(Check(rule.name, passed, message, nearest))
    return checks


def changes_text(changes: Changes) -> str:
    settings = ", ".join(f"{key} = {json.dumps(value)}" for key, value in changes.items())
    return settings.replace(", ", " with ", 1)


def _as_written(changes: Changes) -> Changes:
    return {key: "-".join(value) if key == "order" else value for key, value in changes.items()}


def _least_positive(job: Job, low: Iterable[str]) -> Changes:
    ones = dict.fromkeys(low, 1)
    return ones | ({"dp": job.changed(ones | {"dp": None}).data_ranks} if "dp" in ones else {})


def _nearest(job: Job, rule: Rule) -> list[Changes]:
    """Changes of one key that leave no fault of shape; failing that, the best that there is."""
    if found := _one_key_changes(job, rule, SHAPE_RULES):
        return found
    others = set(failed(job, SHAPE_RULES)) - {rule}
    if rule in MEMORY_RULES:  # any large degree saves memory, but few can run
        sound = tuple(each for each in SHAPE_RULES if each not in others)
        return _one_key_changes(job, rule, sound) or nearest_layout(job)
    alone = _one_key_changes(job, rule, ())
    return alone if alone and others else nearest_layout(job) or alone


def _one_key_changes(job: Job, rule: Rule, kept: tuple[Rule, ...]) -> list[Changes]:
    def is_good(changes: Changes) -> bool:
        return passes(job.changed(changes), (*kept, rule))

    return [
        changes
        for key in rule.keys
        for values in _directions(job, key)
        if (changes := _first(job, key, values, is_good))
    ]


def _first(
    job: Job, key: str, values: Iterable[Any], is_good: Callable[[Changes], bool]
) -> Changes | None:
    """A stated dp follows another degree, if the job had GPUs enough."""
    follows = key in ("tp", "cp", "pp", "nodes") and job.dp is not None and job.ranks <= job.gpus
    for value in values:
        changes = {key: value}
        if follows and (dp := job.changed(changes | {"dp": None}).data_ranks) != job.dp:
            refitted = changes | {"dp": dp}
            if job.changed(refitted).ranks == job.changed(refitted).gpus and is_good(refitted):
                return refitted
        elif is_good(changes):
            return changes
    return None


def _directions(job: Job, key: str) -> Iterator[Iterable[Any]]:
    """The other values of a key, nearest first, on each side of the present one."""
    value = job.degrees.get(key, getattr(job, key))
    if key in ("ep", "etp") and not job.model.experts:
        yield [1] if key == "ep" else []
    elif isinstance(value, bool):
        yield [not value]
    elif key == "recompute":
        yield RECOMPUTATIONS[RECOMPUTATIONS.index(value) + 1 :]
    elif key == "order":
        yield sorted(permutations(DEFAULT_ORDER), key=lambda order: _swaps(order, job.order))
    elif key in ("batch", "sequence"):
        batch = job.data_ranks * job.micro_batch, job.pp
        unit, period = batch if key == "batch" else (job.cp, 2 * job.tp)
        yield range((value - 1) // unit * unit, 0, -unit)[:period]
        yield [(value // unit + step) * unit for step in range(1, period + 1)]
    else:
        most = {"zero": 3, "nodes": MAX_RANKS // job.topology.ranks}.get(key, job.gpus)
        yield range(min(value - 1, MAX_RANKS), 0, -1)
        yield range(value + 1, most + 1)


def _swaps(order: tuple[str, ...], given: tuple[str, ...]) -> int:
    places = [given.index(axis) for axis in order if axis in given]
    return sum(a > b for at, a in enumerate(places) for b in places[at:])


def nearest_layout(job: Job) -> list[Changes]:
    """Other degrees that pass every check; failing that, with all the ways to save memory too."""
    now = {key: value for key, value in job.degrees.items() if key in DEGREES}

    def distance(other: Job) -> float:
        return sum(abs(math.log(other.degrees[key] / now[key])) for key in now)

    thrifty = {"recompute": "full", "micro_batch": 1}
    for extra in {}, thrifty, thrifty | {"zero": 3}:
        if found := list(filter(passes, layouts(job.changed(extra), {}))):
            best = min(found, key=distance).degrees
            follows_tp = job.etp is None and best.get("etp") != best["tp"]
            changes = {k: best[k] for k in now if best[k] != now[k] or (k == "etp" and follows_tp)}
            return [changes | {k: v for k, v in extra.items() if v != getattr(job, k)}]
    return []
