"""Evaluates candidates on all cores: compiles them, rejects unsafe ones, and predicts times."""

import io
import multiprocessing
import os
import signal
import threading
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import lru_cache
from math import inf
from typing import Any, NamedTuple

from msl.backends.executable import Executable, Launch, Resources
from msl.backends.findings import Hazard
from msl.backends.registry import backend_of, protocol_hazards
from msl.backends.target import MAX_SHARED_PACKET_BYTES
from msl.diagnostics import Diagnostic, MslError
from msl.topology.timings import UNCALIBRATED
from msl.topology.topology import resident_threadblocks
from msl.tuner.builds import Build, build_of
from msl.tuner.calls import Calls, served
from msl.tuner.floors import implied_floor, needed_times
from msl.tuner.plans import max_characters, proxy_share
from msl.tuner.recipes import Recipe
from msl.tuner.stand_ins import stand_in

_MAX_WORKERS_PER_CORE = 4
_MAX_PROXY_SHARE = 0.25
"""For one plan, so that the host proxy has room for the others of its bundle."""

_inherited: Sequence[Calls] = ()
"""In a worker process, the calls that its tasks refer to by number."""


class Evaluation(NamedTuple):
    """What is known of one candidate on one kind of call.

    A size that is in neither `times` nor `floors` was not tried, or would not select its file.
    """

    times: dict[int, float]
    """The predicted time at each size that was simulated."""
    floors: dict[int, float]
    """A lower bound on the time at each size that was not simulated."""
    protocol: str = ""
    chunks: int = 1
    largest: int = 0
    """The largest size that its range may reach."""
    rejection: str | None = None
    """Why the candidate cannot be used, if it cannot."""
    too_large: bool = False
    """Whether it was rejected for a limit of the target or the GPU."""
    intact_up_to: int | None = None
    """If the compiler repaired its threadblocks to avoid a hang, the largest size without that."""
    smallest: int = 0
    """The smallest size that its range may reach."""
    can_widen: bool = False
    """Whether it is a plan that has room for twice the instances."""
    launch: Launch | None = None
    wire_us_per_byte: float = 0.0
    """For a plan, the time that its busiest wire takes, whatever the instances."""
    calibration: str = UNCALIBRATED
    """How far to trust the model that gave `times`."""
    is_built: bool = True
    """If not, it has only `floors`, and may yet be rejected or have a shorter range."""
    resources: Resources | None = None
    seconds_to_write: float = 0.0


class EvaluationTask(NamedTuple):
    """The arguments of one call of `evaluate`."""

    recipe: Recipe
    calls: Calls
    to_beat: dict[int, float]
    explore: bool = False
    stand_in_for: str | None = None


Evaluator = Callable[[Sequence[EvaluationTask]], Iterator[Evaluation]]
"""A function that evaluates some tasks, and yields the results in their order."""


def safe_protocols(calls: Calls, wanted: Sequence[str]) -> list[str]:
    """Those of `wanted` that some file for these calls may use."""
    tuned = backend_of(calls.target.name).tuned_protocols
    return [p for p in tuned if p in wanted and not why_protocol_unsafe(p, calls)]


def why_protocol_unsafe(protocol: str, calls: Calls) -> str | None:
    return _first_unsafe(protocol_hazards(protocol, calls.collective, calls.target, calls.topology))


def why_unsafe(file: Executable, calls: Calls) -> str | None:
    """Why the file could hang or corrupt data on this machine; None if it is fit for it."""
    for topology in calls.topology, *calls.other_parts:
        if hazard := _first_unsafe(file.hazards(topology)):
            return hazard
        for src, dst in file.rank_pairs():
            if not topology.link(src, dst):
                return f"{topology.name} has no link from rank {src} to rank {dst}"
    return None


def _first_unsafe(hazards: Iterable[Hazard]) -> str | None:
    return next((hazard.diagnostic.message for hazard in hazards if hazard.is_unsafe), None)


def score(recipe: Recipe, calls: Calls) -> list[float]:
    """The time of the recipe's file at each size of `calls`, whose topology may be another."""
    times = evaluate(recipe, calls, dict.fromkeys(calls.sizes, inf)).times
    return [times.get(size, inf) for size in calls.sizes]


def evaluate(
    recipe: Recipe,
    calls: Calls,
    to_beat: Mapping[int, float],
    explore: bool = False,
    stand_in_for: str | None = None,
) -> Evaluation:
    """Simulates each size of `to_beat`, unless a bound shows that it cannot beat that time.

    `explore` asks for `intact_up_to`, which takes a few more builds. With `stand_in_for`, the
    recipe is built only if copies of its first instance, in that placement, may beat one of those
    times. A plan that is built is simulated at every size, as its times guide the search.
    """
    max_bytes = max(*calls.sizes, calls.reach)
    max_bytes = min(max_bytes, recipe.limit or max_bytes)
    known: Mapping[int, float] = {}
    try:
        if stand_in_for and (unbuilt := _unbuilt(recipe, calls, stand_in_for, max_bytes, to_beat)):
            if all(floor >= to_beat[size] for size, floor in unbuilt.floors.items()):
                return unbuilt
            known = unbuilt.floors
        smallest, max_bytes = _range_of_form(recipe, max_bytes)
        build = build_of(recipe, max_bytes)
        file = build.file
        _check_fit(file, calls)
        if launch := file.launch():
            _check_plan(file, launch, recipe)
            smallest = max(smallest, launch.min_bytes)
        simulator = build.simulator(calls)
    except MslError as error:
        reason = error.diagnostics[0].message
        return Evaluation({}, {}, rejection=reason, too_large=error.code == "limit")
    chunks = file.signature.chunks
    largest = file.largest_safe_size()
    own_bound = file.signature.max_bytes or 0
    if recipe.limit or launch or own_bound < max_bytes:
        largest = min(largest, own_bound)
    sizes = [s for s in to_beat if smallest <= s <= largest and calls.divides(s, chunks)]
    intact = _largest_intact(recipe, sorted(sizes)) if build.was_repaired and explore else None
    sizes = [size for size in sizes if size > (intact or 0)]  # the others are another file's
    floors = {s: max(simulator.floor(calls.printed(s)), known.get(s, 0.0)) for s in sizes}
    if launch:
        to_beat = dict.fromkeys(to_beat, inf)
    if simulator.is_corrected:  # what was measured at one size says nothing of another
        times = {s: simulator.time(calls.printed(s)) for s in sizes if floors[s] < to_beat[s]}
        floors = {s: floors[s] for s in sizes if s not in times}
    else:
        times = dict(needed_times(lambda s: simulator.time(calls.printed(s)), floors, to_beat))
        floors = {s: max(floors[s], implied_floor(times, s)) for s in sizes if s not in times}
    return Evaluation(
        times,
        floors,
        file.resources.protocol,
        chunks,
        largest,
        intact_up_to=intact,
        smallest=smallest,
        can_widen=launch is not None and _can_widen(file, recipe, calls),
        launch=launch,
        resources=file.resources,
        seconds_to_write=build.seconds_to_write,
        calibration=simulator.model.calibration,
        wire_us_per_byte=build.wire_us_per_byte(calls, max(times)) if launch and times else 0.0,
    )


def _unbuilt(
    recipe: Recipe, calls: Calls, placement: str, max_bytes: int, to_beat: Mapping[int, float]
) -> Evaluation | None:
    """What the recipe's stand-in in that placement says of it; None if it has none."""
    twin = recipe.placed(placement)
    smallest, max_bytes = _range_of_form(twin, max_bytes)
    first = twin.with_instances(1)
    if first.form and not first.form.is_pipelined:
        one = stand_in(first._replace(form=first.form._replace(is_shared=False)), None)
    else:
        one = stand_in(first, max_bytes)
    if one is None:
        return None
    instances, chunks = recipe.instances or 1, one.chunks_of(recipe)
    resident, longest = resident_threadblocks(calls.topology), max_characters(calls.topology.ranks)
    # Pairing halves the threadblocks. Beyond that, fitting them is slow, and so is the file.
    if (
        recipe.kind == "synthesized"
        and instances > 1
        and instances * one.threadblocks > 2 * resident
    ):
        return Evaluation({}, {}, rejection="its instances do not fit", too_large=True)
    usable = {
        size: time
        for size, time in to_beat.items()
        if smallest <= size <= max_bytes and calls.divides(size, chunks)
    }
    blocks = chunks if recipe.form and recipe.form.is_pipelined else instances
    is_short = 2 * instances * one.characters <= longest
    return Evaluation(
        {},
        one.floors(recipe, calls, usable),
        one.protocol,
        chunks,
        smallest=smallest,
        largest=max_bytes,
        can_widen=calls.for_plans and is_short and 2 * blocks <= resident,
        wire_us_per_byte=one.wire_us_per_byte,
        is_built=False,
    )


def _range_of_form(recipe: Recipe, max_bytes: int) -> tuple[int, int]:
    """The sizes up to `max_bytes` at which a range can end, for the file to have its form.

    The compiler makes a staged plan a pipeline exactly if its range ends above what scratch holds,
    and lets instances share their requests for packets exactly if it ends low enough.
    """
    if recipe.form is None:
        return 0, max_bytes
    plain = recipe.form._replace(is_pipelined=False, is_shared=False)
    in_one_pass, shared = _bounds_of_forms(recipe.with_instances(1)._replace(form=plain))
    if not recipe.form.packets or recipe.instances == 1:
        shared = 0
    if recipe.form.is_shared:
        if not shared:
            raise MslError(Diagnostic("unfit", "it has no requests to share"))
        return 0, min(max_bytes, in_one_pass, shared)
    if not recipe.form.is_pipelined:
        if shared and min(max_bytes, in_one_pass) <= shared:
            raise MslError(Diagnostic("unfit", "at these sizes its packets are shared"))
        return shared + 1 if shared else 0, min(max_bytes, in_one_pass)
    if max_bytes <= in_one_pass:
        raise MslError(Diagnostic("unfit", "these sizes need no pipeline"))
    return in_one_pass + 1, max_bytes


@lru_cache(maxsize=256)
def _bounds_of_forms(recipe: Recipe) -> tuple[int, int]:
    """The largest size in one pass, and the largest whose packets can share requests (or 0)."""
    build = build_of(recipe, None)
    plan, launch = build.file, build.file.launch()
    can_share = launch and launch.proxy_channels and (recipe.instances or build.instances > 1)
    shared = plan.signature.chunks * MAX_SHARED_PACKET_BYTES if can_share else 0
    return plan.largest_safe_size(), shared


def _check_plan(plan: Executable, launch: Launch, recipe: Recipe) -> None:
    """Raises MslError if the plan is not what the recipe asks for, or is too large for a bundle."""
    for warning in plan.warnings:
        if warning.code == "instances-joined" and recipe.instances:
            raise MslError(Diagnostic("limit", warning.message))
    if len(plan.text()) > max_characters(plan.signature.ranks) and recipe.instances != 1:
        raise MslError(Diagnostic("limit", "the plan is too long"))
    if proxy_share([launch]) > (1 if recipe.instances == 1 else _MAX_PROXY_SHARE):
        raise MslError(Diagnostic("limit", "the plan takes too much of the host proxy"))


def _can_widen(plan: Executable, recipe: Recipe, calls: Calls) -> bool:
    is_pipelined = recipe.form is not None and recipe.form.is_pipelined
    blocks = plan.signature.chunks if is_pipelined else recipe.instances or 1
    is_short = 2 * len(plan.text()) <= max_characters(plan.signature.ranks)
    return is_short and 2 * blocks <= resident_threadblocks(calls.topology)


def _is_intact(recipe: Recipe, max_bytes: int) -> bool:
    try:
        return not Build(recipe, max_bytes).was_repaired
    except MslError:
        return False


def _largest_intact(recipe: Recipe, sizes: list[int]) -> int | None:
    """The largest of the rising `sizes` up to which the file needs no repair, by bisection."""
    count = bisect_left(sizes, True, key=lambda size: not _is_intact(recipe, size))
    return sizes[count - 1] if count else None


def _check_fit(file: Executable, calls: Calls) -> None:
    """Raises MslError unless the file serves `calls`, and is safe on their machine."""
    signature = file.signature
    if (signature.collective, signature.ranks) != (calls.collective, calls.topology.ranks):
        problem: str | None = f"it is {signature.collective} on {signature.ranks} ranks"
    elif not set(served(calls.placement)) <= set(signature.inplace):
        problem = "it serves calls of another placement"
    elif signature.root != calls.root:
        problem = f"its root is rank {signature.root}"
    else:
        problem = why_unsafe(file, calls)
    if problem:
        is_crowded = file.resources.threadblocks > resident_threadblocks(calls.topology)
        raise MslError(Diagnostic("limit" if is_crowded else "unfit", problem))


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def silenced() -> Iterator[None]:
    """Hides what a script prints, which it would repeat for each variant."""
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        yield


@contextmanager
def evaluator_pool(all_calls: Sequence[Calls], workers: int) -> Iterator[Evaluator]:
    """An Evaluator that runs on `workers` processes, for tasks on any of `all_calls`.

    Workers are forked, so that they inherit the calls and what has been synthesized, and the
    caller's script is not run again.
    """
    can_fork = "fork" in multiprocessing.get_all_start_methods()
    if workers < 2 or not can_fork or multiprocessing.current_process().daemon:
        yield lambda tasks: map(_evaluate_quietly, tasks)
        return
    workers = min(workers, _MAX_WORKERS_PER_CORE * available_cores())  # all are forked at once
    lifeline = os.pipe()
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(workers, context, _start_worker, (all_calls, *lifeline))

    def on_all_cores(tasks: Sequence[EvaluationTask]) -> Iterator[Evaluation]:
        futures = [
            pool.submit(
                _evaluate_in_worker,
                recipe._asdict() | {"topology": None},
                all_calls.index(calls),
                *rest,
            )
            for recipe, calls, *rest in tasks
        ]
        try:
            yield from (future.result() for future in futures)
        finally:
            for future in futures:
                future.cancel()

    try:
        yield on_all_cores
        pool.shutdown()
    except BrokenProcessPool:
        problem = "a worker process died, most likely for lack of memory"
        raise MslError(Diagnostic("limit", problem, None, ("use fewer --workers",))) from None
    finally:
        for end in lifeline:
            os.close(end)
        pool.shutdown()


def _start_worker(all_calls: Sequence[Calls], watched: int, held_by_parent: int) -> None:
    """Makes a worker end as soon as its parent gives up or dies, and leave Ctrl-C to the parent."""
    global _inherited
    _inherited = all_calls
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.close(held_by_parent)

    def watch() -> None:
        os.read(watched, 1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _evaluate_in_worker(fields: dict[str, Any], number: int, *rest: Any) -> Evaluation:
    calls = _inherited[number]
    fields["topology"] = calls.topology
    return _evaluate_quietly(EvaluationTask(Recipe(**fields), calls, *rest))


def _evaluate_quietly(task: EvaluationTask) -> Evaluation:
    with silenced():
        return evaluate(*task)
