"""Runs the checks, and finds for each failure the nearest values that pass."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import permutations, product
from typing import Any, NamedTuple

from msl.planner.checks import POSITIVE, RULES, SHAPE_RULES, Rule, failed, not_positive, passes
from msl.planner.job import DEFAULT_ORDER, DEGREES, RECOMPUTATIONS, Job
from msl.support.units import MAX_RANKS

_MAX_COMBINED = 2
"""How many remedies are shown when each needs several keys."""

Changes = Mapping[str, Any]


class Check(NamedTuple):
    """The result of one check of a job, which is true if it passed.

    Each of `nearest` is a dict of job keys whose new values together pass every check. If none was
    found, they are values that repair this check alone, and `is_enough` is false.
    """

    name: str
    passed: bool
    message: str
    nearest: tuple[Changes, ...] = ()
    is_enough: bool = True

    def __bool__(self) -> bool:
        return self.passed


def run_checks(job: Job) -> list[Check]:
    if low := not_positive(job):
        raised = _raised_to_one(job, low)
        return [_failure(job, POSITIVE, [raised], lambda: _any_remedy(job, raised))]
    last_resort = cache(lambda: _any_remedy(job, {}))
    checks = []
    for rule in POSITIVE, *RULES:
        passed, message = rule.evaluate(job)
        if passed:
            checks.append(Check(rule.name, True, message))
        else:
            checks.append(_failure(job, rule, _repairs(job, rule), last_resort))
    return checks


def _failure(
    job: Job, rule: Rule, starts: list[Changes], last_resort: Callable[[], list[Changes]]
) -> Check:
    """A failed check, with its remedies.

    Each of `starts` repairs the rule, but may need further changes to pass the other rules.
    """
    enough = [start for start in starts if passes(job.changed(start))]
    if not enough:
        ends = (end for start in starts if passes(job.changed(end := _continued(job, start))))
        enough = sorted(ends, key=partial(_distance, job))[:_MAX_COMBINED] or last_resort()
    distinct = {frozenset(each.items()): _as_written(each) for each in enough or starts}
    return Check(rule.name, *rule.evaluate(job), tuple(distinct.values()), bool(enough))


def changes_text(changes: Changes) -> str:
    settings = ", ".join(f"{key} = {json.dumps(value)}" for key, value in changes.items())
    return settings.replace(", ", " with ", 1)


def _as_written(changes: Changes) -> Changes:
    return {key: "-".join(value) if key == "order" else value for key, value in changes.items()}


def _raised_to_one(job: Job, low: Iterable[str]) -> Changes:
    ones = dict.fromkeys(low, 1)
    return ones | ({"dp": job.changed(ones | {"dp": None}).data_ranks} if "dp" in ones else {})


def _repairs(job: Job, rule: Rule) -> list[Changes]:
    """Changes of one key that pass every check, or else that break no rule of shape."""
    failing = set(failed(job, SHAPE_RULES))
    holding = tuple(each for each in SHAPE_RULES if each not in failing)
    return _one_key_changes(job, rule, RULES) or _one_key_changes(job, rule, holding)


def _continued(job: Job, changes: Changes) -> Changes:
    """Adds a change for each other failure, for as long as one key repairs it."""
    for rule in RULES:
        now = job.changed(changes)
        if not passes(now, (rule,)) and (further := _repairs(now, rule)):
            changes = _merged(job, changes, min(further, key=partial(_distance, now)))
    return changes


def _any_remedy(job: Job, start: Changes) -> list[Changes]:
    """Other degrees that pass, if need be after a repair of something else, such as the order."""
    for changes in start, _continued(job, start):
        if found := nearest_layout(job.changed(changes)):
            return [_merged(job, changes, found[0])]
    return []


def _distance(job: Job, changes: Changes) -> float:
    """The size of the changes in doublings. Any but that of a positive number counts as one."""
    derived = {"dp": job.data_ranks, "etp": job.expert_split} if not not_positive(job) else {}
    pairs = ((derived.get(key, getattr(job, key)), new) for key, new in changes.items())
    return sum(
        abs(math.log2(new / old)) if type(old) is int and old > 0 else 1 for old, new in pairs
    )


def _merged(job: Job, first: Changes, second: Changes) -> Changes:
    return {key: value for key, value in {**first, **second}.items() if value != getattr(job, key)}


def _one_key_changes(job: Job, rule: Rule, kept: tuple[Rule, ...]) -> list[Changes]:
    """The nearest values of each of the rule's keys that pass it and the `kept` rules."""
    others = tuple(each for each in kept if each is not rule)
    rules = (
        (rule, *others) if rule in SHAPE_RULES else (*others, rule)
    )  # memory is slow to evaluate

    def is_good(changes: Changes) -> bool:
        return passes(job.changed(changes), rules)

    return [
        changes
        for key in rule.keys
        for values in _directions(job, key)
        if (changes := _first(job, key, values, is_good))
    ]


def _first(
    job: Job, key: str, values: Iterable[Any], is_good: Callable[[Changes], bool]
) -> Changes | None:
    """The first of `values` that is good for `key`.

    If the job states dp and had enough GPUs, dp changes too, so that all the GPUs stay in use.
    """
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
        maximum = {"zero": 3, "nodes": MAX_RANKS // job.topology.ranks}.get(key, job.gpus)
        yield range(min(value - 1, MAX_RANKS), 0, -1)
        yield range(value + 1, maximum + 1)


def _swaps(order: tuple[str, ...], given: tuple[str, ...]) -> int:
    """The number of pairs of axes that the two orders put differently."""
    places = [given.index(axis) for axis in order if axis in given]
    return sum(a > b for at, a in enumerate(places) for b in places[at:])


def layouts(job: Job, choices: Mapping[str, Sequence[int]]) -> Iterator[Job]:
    """Every layout of the job with the degrees that `choices` allows.

    A degree that `choices` lacks takes each value that divides what is left. All GPUs are used,
    unless the choices leave no dense degree open.
    """
    dense = "tp", "cp", "pp", "dp"
    is_fixed = all(len(choices.get(key, ())) == 1 for key in dense)
    ranks = math.prod(choices[key][0] for key in dense) if is_fixed else job.gpus

    def options(key: str, left: int) -> list[int]:
        if key in ("ep", "etp") and not job.model.experts and key not in choices:
            return [1]
        return [n for n in choices.get(key, range(1, left + 1)) if n > 0 and left % n == 0]

    for pp in options("pp", ranks):
        stage = ranks // pp
        experts = [(ep, etp) for ep in options("ep", stage) for etp in options("etp", stage // ep)]
        for tp in options("tp", stage):
            for cp in options("cp", stage // tp):
                if (dp := stage // tp // cp) not in choices.get("dp", [dp]):
                    continue
                for (ep, etp), zero in product(experts, choices.get("zero", [job.zero])):
                    yield job._replace(tp=tp, cp=cp, pp=pp, dp=dp, ep=ep, etp=etp, zero=zero)


def _chosen(job: Job) -> dict[str, int]:
    """The job's degrees. A dense model's ep is among them, as it may have been given wrongly."""
    return {key: value for key, value in job.degrees.items() if key in DEGREES} | {"ep": job.ep}


def nearest_layout(job: Job) -> list[Changes]:
    """Other degrees that pass every check; failing that, with all the ways to save memory too."""
    now = _chosen(job)

    def distance(other: Job) -> float:
        return _distance(job, _chosen(other))

    thrifty = {"recompute": "full", "micro_batch": 1}
    for extra in {}, thrifty, thrifty | {"zero": 3}:
        if found := next(
            filter(passes, sorted(layouts(job.changed(extra), {}), key=distance)), None
        ):
            best = _chosen(found)
            follows_tp = job.etp is None and best.get("etp") != best["tp"]
            changes = {k: best[k] for k in now if best[k] != now[k] or (k == "etp" and follows_tp)}
            return [changes | {k: v for k, v in extra.items() if v != getattr(job, k)}]
    return []
