"""The process that forks the ranks and waits for them. `launcher` runs it as a script."""

import gc
import multiprocessing
import os
import pickle
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from msl.diagnostics import MslError, spans
from msl.distributed.settings import RunSettings, first_line, rank_failure

_LOOPBACK = "127.0.0.1"
_MIN_SECONDS_TO_START = 30


def main() -> None:
    lifeline, replies = os.dup(0), os.dup(1)
    os.dup2(2, 1)  # backends log to standard output
    gc.disable()  # until torch is imported, which makes many objects and no garbage
    _take_turns()
    try:
        with os.fdopen(os.dup(lifeline), "rb") as requests:
            work, ranks, settings = pickle.load(requests)
        outcome = _supervise(pickle.loads(work), ranks, settings, lifeline, replies)
    except EOFError:  # the caller has gone
        outcome = []
    except Exception as error:
        outcome = rank_failure(f"the ranks could not be started: {first_line(error)}")
    with suppress(BrokenPipeError), os.fdopen(replies, "wb") as file:
        pickle.dump(outcome, file)
    os._exit(0)  # torch takes long to shut down, and has nothing to save


def _take_turns() -> None:
    """With more ranks than cores, gloo's thread would preempt one and then spin on its lock."""
    with suppress(AttributeError, OSError):  # only Linux has this policy
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _supervise(
    work: Callable[[Any], object],
    ranks: int,
    settings: RunSettings,
    lifeline: int,
    replies: int,
) -> list[object] | MslError:
    import torch.distributed as dist

    from msl.distributed.group import joined_locally

    gc.freeze()  # or each rank's collections would copy all the pages that it shares
    gc.enable()
    # Left to itself, the store would listen on every interface.
    listener = socket.create_server((_LOOPBACK, 0), backlog=4 * ranks)
    timeout = timedelta(seconds=max(settings.timeout, _MIN_SECONDS_TO_START))
    store = partial(dist.TCPStore, _LOOPBACK, listener.getsockname()[1], timeout=timeout)

    def run_rank(rank: int, results: Connection) -> None:
        os.close(replies)
        listener.close()
        guard = threading.Thread(target=_exit_when_closed, args=(lifeline,))
        guard.start()
        try:
            with joined_locally(store, rank, ranks, settings) as link:
                outcome = work(link)
        except MslError as error:
            outcome = error
        except Exception as error:
            outcome = rank_failure(f"rank {rank} failed: {first_line(error)}", type(error).__name__)
        results.send(outcome)
        guard.join()  # to leave now would close connections that others are still reading

    context, pipes = multiprocessing.get_context("fork"), {}
    processes: list[BaseProcess] = []
    try:
        for rank in range(ranks):
            reader, writer = context.Pipe(duplex=False)
            process = context.Process(target=run_rank, args=(rank, writer))
            process.start()
            processes.append(process)
            writer.close()
            pipes[reader] = rank
        # It has threads, so it comes after the forks; it serves for as long as it has a name.
        _server = store(is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
        return _collect(pipes, processes, lifeline, settings.timeout)
    finally:
        for child in processes:
            child.kill()
        for child in processes:
            child.join()


def _exit_when_closed(lifeline: int) -> None:
    os.read(lifeline, 1)
    os._exit(1)


def _collect(
    pipes: dict[Connection, int], processes: list[BaseProcess], lifeline: int, timeout: float
) -> list[object] | MslError:
    """Ranks time each other out while they communicate, so only stragglers are timed here."""
    results: dict[int, object] = {}
    while pipes:
        if not (ready := wait([lifeline, *pipes], timeout if results else None)):
            late = spans(pipes.values())
            return rank_failure(f"rank {late} got stuck after the others had finished")
        if lifeline in ready:
            raise EOFError
        for pipe in [pipe for pipe in pipes if pipe in ready]:
            rank = pipes.pop(pipe)
            try:
                results[rank] = outcome = pipe.recv()
            except (EOFError, OSError):
                return rank_failure(f"rank {rank} died: {_how_it_ended(processes[rank])}")
            if isinstance(outcome, MslError):
                return outcome
    return [results[rank] for rank in sorted(results)]


def _how_it_ended(process: BaseProcess) -> str:
    process.join(1)
    status = process.exitcode or 0
    if status >= 0:
        return f"it exited with status {status}"
    hint = ", as happens when memory runs out" if -status == signal.SIGKILL else ""
    return f"it was ended by signal {-status} ({signal.strsignal(-status)}){hint}"


if __name__ == "__main__":
    main()
