"""Builds candidates on all cores, rules out unsafe ones, and predicts the others' times."""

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

from msl.backends.executable import Executable
from msl.backends.findings import Hazard
from msl.backends.msccl.hazards import largest_safe_size, protocol_hazards
from msl.backends.msccl.targets import collective_name, placements
from msl.backends.registry import backend_of
from msl.diagnostics import Diagnostic, MslError
from msl.ir.schedule import Schedule
from msl.ir.trace import PROTOCOLS
from msl.loader.sources import Loaded
from msl.simulator.predict import Simulator
from msl.topology.topology import resident_threadblocks
from msl.tuner.calls import Calls, served
from msl.tuner.recipes import Recipe

__all__ = [
    "largest_admissible",
    "protocol_hazard",
    "resident_threadblocks",
    "safe_protocols",
    "scratch_bytes",
    "why_unsafe",
]

largest_admissible = largest_safe_size


def safe_protocols(calls: Calls, wanted: Sequence[str]) -> list[str]:
    """Those of `wanted` that some file for these calls may use."""
    return [p for p in PROTOCOLS if p in wanted and not protocol_hazard(p, calls)]


def protocol_hazard(protocol: str, calls: Calls) -> str | None:
    return _first_unsafe(protocol_hazards(protocol, calls.collective, calls.target, calls.topology))


def why_unsafe(file: Executable, calls: Calls) -> str | None:
    """Why the file could hang or corrupt data on this machine; None if it is fit for it."""
    topology = calls.topology
    if hazard := _first_unsafe(file.hazards(topology)):
        return hazard
    for src, dst in file.rank_pairs():
        if not topology.link(src, dst):
            return f"{topology.name} has no link from rank {src} to rank {dst}"
    return None


def scratch_bytes(schedule: Schedule, size: int) -> int:
    return -(-size // schedule.chunks_per_loop) * int(schedule.gpus.scratch_chunks.max())


def _first_unsafe(hazards: Iterable[Hazard]) -> str | None:
    return next((hazard.diagnostic.message for hazard in hazards if hazard.is_unsafe), None)


class Evaluation(NamedTuple):
    """What is known of a candidate. A size in neither table would not select its file."""

    times: dict[int, float]
    floors: dict[int, float]
    """Lower bounds, for the sizes that were not simulated."""
    protocol: str = ""
    chunks: int = 1
    largest: int = 0
    """The size that its range may reach."""
    rejection: str | None = None
    too_large: bool = False
    """Whether the refusal is for a limit of the target or the GPU."""
    intact_up_to: int | None = None
    """If its threadblocks were changed so as not to hang: the sizes that can do without that."""


def score(recipe: Recipe, calls: Calls) -> list[float]:
    """The time of the recipe's file at each size of `calls`, whose topology may be another."""
    times = evaluate(recipe, calls, dict.fromkeys(calls.sizes, inf)).times
    return [times.get(size, inf) for size in calls.sizes]


def evaluate(
    recipe: Recipe, calls: Calls, to_beat: Mapping[int, float], explore: bool = False
) -> Evaluation:
    """Simulates each size of `to_beat`, unless a bound shows that it cannot beat that time.

    `explore` asks for `intact_up_to`, which takes a few more builds.
    """
    try:
        most = max(*calls.sizes, calls.reach)
        most = min(most, recipe.limit or most)
        loaded, was_repaired = _built(recipe, most)
        _check_fit(loaded, calls)
        simulator = Simulator(loaded, calls.topology)
    except MslError as error:
        return Evaluation(
            {}, {}, rejection=error.diagnostics[0].message, too_large=error.code == "limit"
        )
    schedule = loaded.schedule
    bound = calls.target.largest_size(schedule.max_bytes) or 0
    largest = largest_admissible(schedule, calls.target)
    largest = min(largest, bound) if recipe.limit or bound < most else largest
    sizes = [s for s in to_beat if s <= largest and calls.divides(s, schedule.chunks_per_loop)]
    intact = _largest_intact(recipe, sorted(sizes)) if was_repaired and explore else None
    sizes = [size for size in sizes if size > (intact or 0)]  # the others are another file's
    times: dict[int, float] = {}
    floors = {size: simulator.floor(calls.printed(size)) for size in sizes}
    for size in _coarse_to_fine(sorted(sizes)):
        if max(floors[size], implied_floor(times, size)) < to_beat[size]:
            times[size] = simulator.time(calls.printed(size))
    floors = {s: max(floors[s], implied_floor(times, s)) for s in sizes if s not in times}
    chunks = schedule.chunks_per_loop
    return Evaluation(times, floors, schedule.protocol, chunks, largest, intact_up_to=intact)


@lru_cache(maxsize=4)
def _built(recipe: Recipe, max_bytes: int) -> tuple[Loaded, bool]:
    """Verifying is left to the few files that are written."""
    return _scheduled(recipe, max_bytes)


def _scheduled(recipe: Recipe, max_bytes: int) -> tuple[Loaded, bool]:
    built = backend_of(recipe.target_name).compile(*recipe.traced(0, max_bytes))
    assert isinstance(built, Loaded)
    return built, any(warning.code == "placement-repaired" for warning in built.warnings)


def _is_intact(recipe: Recipe, max_bytes: int) -> bool:
    try:
        return not _scheduled(recipe, max_bytes)[1]
    except MslError:
        return False


def _largest_intact(recipe: Recipe, sizes: list[int]) -> int | None:
    count = bisect_left(sizes, True, key=lambda size: not _is_intact(recipe, size))
    return sizes[count - 1] if count else None


def implied_floor(times: Mapping[int, float], size: int) -> float:
    """A call takes no less than a smaller one, and no less for each byte than a larger one."""
    finite = ((known, time) for known, time in times.items() if time < inf)
    return max((time * min(1, size / known) for known, time in finite), default=0.0)


def _check_fit(loaded: Loaded, calls: Calls) -> None:
    schedule, ranks = loaded.schedule, calls.topology.ranks
    name, root = collective_name(schedule.coll), schedule.collective and schedule.collective.root
    if (name, schedule.ranks) != (calls.collective, ranks):
        problem: str | None = f"it is {name} on {schedule.ranks} ranks"
    elif not set(served(calls.placement)) <= set(placements(schedule, calls.target)):
        problem = "it serves calls of another placement"
    elif root != calls.root:
        problem = f"its root is rank {root}"
    else:
        problem = why_unsafe(loaded, calls)
    if problem:
        is_crowded = schedule.peak_threadblocks() > resident_threadblocks(calls.topology)
        raise MslError(Diagnostic("limit" if is_crowded else "unfit", problem))


def _coarse_to_fine(sizes: list[int]) -> Iterator[int]:
    """Both ends, and then the middles of ever shorter spans."""
    yield from dict.fromkeys(sizes[:1] + sizes[-1:])
    spans = [(0, len(sizes) - 1)]
    for low, high in spans:
        if high - low > 1:
            middle = (low + high) // 2
            yield sizes[middle]
            spans += (low, middle), (middle, high)


_MAX_ON_A_CORE = 4

Task = tuple[Recipe, Calls, dict[int, float], bool]
"""A candidate, its calls, the time for it to beat at each size, and whether it is new."""
Judge = Callable[[Sequence[Task]], Iterator[Evaluation]]

_inherited: Sequence[Calls] = ()


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def silenced() -> Iterator[None]:
    """A script runs once for each variant, and would print the same each time."""
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        yield


@contextmanager
def judges(every: Sequence[Calls], workers: int) -> Iterator[Judge]:
    """Gives a function that yields the evaluations on some tasks, in their order.

    Workers are forked, so that they inherit the calls and what has been synthesized, and the
    caller's script is not run again.
    """
    can_fork = "fork" in multiprocessing.get_all_start_methods()
    if workers < 2 or not can_fork or multiprocessing.current_process().daemon:
        yield lambda tasks: (_judge(*task) for task in tasks)
        return
    workers = min(workers, _MAX_ON_A_CORE * available_cores())  # all are forked at once
    lifeline = os.pipe()
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(workers, context, _start, (every, *lifeline))

    def on_all_cores(tasks: Sequence[Task]) -> Iterator[Evaluation]:
        futures = [
            pool.submit(
                _work, recipe._asdict() | {"topology": None}, every.index(calls), to_beat, is_new
            )
            for recipe, calls, to_beat, is_new in tasks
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


def _start(every: Sequence[Calls], watched: int, held_by_parent: int) -> None:
    """A worker ends as soon as its parent gives up or dies, and leaves Ctrl-C to it."""
    global _inherited
    _inherited = every
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.close(held_by_parent)

    def watch() -> None:
        os.read(watched, 1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _work(
    fields: dict[str, Any], number: int, to_beat: dict[int, float], is_new: bool
) -> Evaluation:
    calls = _inherited[number]
    fields["topology"] = calls.topology
    return _judge(Recipe(**fields), calls, to_beat, is_new)


def _judge(recipe: Recipe, calls: Calls, to_beat: dict[int, float], is_new: bool) -> Evaluation:
    with silenced():
        return evaluate(recipe, calls, to_beat, explore=is_new)
