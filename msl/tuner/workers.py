"""Evaluates candidates on all cores, with the variants of an algorithm in one process.

They share a trace and a stand-in, which another process would have to build again.
"""

import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection, wait
from typing import NamedTuple

from msl.diagnostics import Diagnostic, MslError
from msl.tuner.calls import IN_PLACE, Calls
from msl.tuner.evaluate import Evaluation, EvaluationTask, Evaluator, evaluate, silenced
from msl.tuner.recipes import Recipe

_MAX_WORKERS_PER_CORE = 4


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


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
    pool = _Pool(all_calls, min(workers, _MAX_WORKERS_PER_CORE * available_cores()))
    try:
        yield pool.evaluate
    finally:
        pool.close()


class _Batch(NamedTuple):
    """The tasks of one call of an Evaluator, by their positions."""

    waiting: dict[int, EvaluationTask]
    done: dict[int, Evaluation | BaseException]


class _Pool:
    """Processes that are forked as they are needed. Each keeps the relatives of its first tasks.

    Synthesized recipes come last, and have workers of their own, forked once all are found.
    """

    def __init__(self, all_calls: Sequence[Calls], max_workers: int) -> None:
        self._all_calls, self._max_workers = all_calls, max_workers
        self._lifeline = os.pipe()
        self._workers: dict[Connection, multiprocessing.process.BaseProcess] = {}
        self._by_kind: tuple[list[Connection], list[Connection]] = [], []
        self._owner: dict[Hashable, Connection] = {}
        self._running: dict[Connection, tuple[_Batch, int]] = {}

    def evaluate(self, tasks: Sequence[EvaluationTask]) -> Iterator[Evaluation]:
        batch = _Batch(dict(enumerate(tasks)), {})
        for position in range(len(tasks)):
            while position not in batch.done:
                try:
                    self._hand_out(batch)
                    self._collect()
                except (EOFError, ConnectionError):
                    problem = "a worker process died, most likely for lack of memory"
                    remedy = "use fewer --workers"
                    raise MslError(Diagnostic("limit", problem, None, (remedy,))) from None
            if isinstance(result := batch.done.pop(position), BaseException):
                raise result
            yield result

    def close(self) -> None:
        for end in self._lifeline:
            os.close(end)
        for connection, process in self._workers.items():
            process.kill()
            process.join()
            connection.close()

    def _hand_out(self, batch: _Batch) -> None:
        for position, (recipe, calls, *rest) in list(batch.waiting.items()):
            if len(self._running) == self._max_workers:
                return
            worker = self._owner.get(family := _family(recipe)) or self._idle_worker(recipe)
            if worker and worker not in self._running:
                del batch.waiting[position]
                self._owner[family], self._running[worker] = worker, (batch, position)
                fields = recipe._asdict() | {"topology": None}
                worker.send((fields, self._all_calls.index(calls), rest))

    def _collect(self) -> None:
        """Waits for a result. It may be for an earlier batch, which was given up."""
        ready = wait(self._running)
        for worker in [each for each in self._running if each in ready]:
            batch, position = self._running.pop(worker)
            batch.done[position] = worker.recv()

    def _idle_worker(self, recipe: Recipe) -> Connection | None:
        """A new one while more may be forked, and then the one with the fewest families."""
        workers = self._by_kind[recipe.kind == "synthesized"]
        if len(workers) < self._max_workers:
            workers.append(self._fork())
        idle = (worker for worker in workers if worker not in self._running)
        return min(idle, key=list(self._owner.values()).count, default=None)

    def _fork(self) -> Connection:
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe()
        process = context.Process(target=_work, args=(theirs, self._all_calls, *self._lifeline))
        process.start()
        theirs.close()
        self._workers[ours] = process
        return ours


def _family(recipe: Recipe) -> Hashable:
    """What the recipes have in common that can share a stand-in."""
    if not recipe.is_own:
        return recipe
    form = recipe.form and recipe.form._replace(is_shared=False)
    return recipe.with_instances(1).placed(IN_PLACE)._replace(form=form, limit=None)


def _work(tasks: Connection, all_calls: Sequence[Calls], watched: int, held_by_parent: int) -> None:
    """A worker ends as soon as its parent dies, and leaves Ctrl-C to the parent."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.close(held_by_parent)

    def watch() -> None:
        os.read(watched, 1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    while True:
        fields, number, rest = tasks.recv()
        calls = all_calls[number]
        recipe = Recipe(**fields | {"topology": calls.topology})
        try:
            tasks.send(_evaluate_quietly(EvaluationTask(recipe, calls, *rest)))
        except (Exception, SystemExit) as error:
            error.add_note(traceback.format_exc())
            tasks.send(error)


def _evaluate_quietly(task: EvaluationTask) -> Evaluation:
    with silenced():
        return evaluate(*task)
