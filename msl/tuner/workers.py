"""Judges candidates on all cores."""

import io
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

from msl.diagnostics import Diagnostic, MslError
from msl.tuner.calls import Calls
from msl.tuner.judging import Verdict, judge
from msl.tuner.recipes import Recipe

_MOST_ON_A_CORE = 4

Task = tuple[Recipe, Calls, dict[int, float], bool]
"""A candidate, its calls, the time for it to beat at each size, and whether it is new."""
Judge = Callable[[Sequence[Task]], Iterator[Verdict]]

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
    """Gives a function that yields the verdicts on some tasks, in their order.

    Workers are forked, so that they inherit the calls and what has been synthesized, and the
    caller's script is not run again.
    """
    can_fork = "fork" in multiprocessing.get_all_start_methods()
    if workers < 2 or not can_fork or multiprocessing.current_process().daemon:
        yield lambda tasks: (_judge(*task) for task in tasks)
        return
    workers = min(workers, _MOST_ON_A_CORE * available_cores())  # all are forked at once
    lifeline = os.pipe()
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(workers, context, _start, (every, *lifeline))

    def on_all_cores(tasks: Sequence[Task]) -> Iterator[Verdict]:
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


def _work(fields: dict[str, Any], number: int, to_beat: dict[int, float], is_new: bool) -> Verdict:
    calls = _inherited[number]
    fields["topology"] = calls.topology
    return _judge(Recipe(**fields), calls, to_beat, is_new)


def _judge(recipe: Recipe, calls: Calls, to_beat: dict[int, float], is_new: bool) -> Verdict:
    with silenced():
        return judge(recipe, calls, to_beat, explore=is_new)
