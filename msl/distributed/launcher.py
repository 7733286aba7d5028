"""Starts a process for each rank on this machine, and sees to it that none outlives the caller.

The caller may have threads or CUDA, and so cannot fork. It starts a supervisor, which imports torch
once and forks the ranks. All of them end when the pipe from the caller closes, as it does even
when the caller is killed.
"""

import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from msl.diagnostics import MslError, bad_call
from msl.distributed.settings import RunSettings, rank_failure

Result = TypeVar("Result")

MAX_LOCAL_RANKS = 128
_SECONDS_TO_END = 3


def launch(work: Callable[[Any], Result], ranks: int, settings: RunSettings) -> list[Result]:
    """What `work`, which must pickle, returns on each rank when it is given that rank's Link."""
    if ranks > MAX_LOCAL_RANKS:
        problem = (
            f"{ranks:,} ranks are more than the {MAX_LOCAL_RANKS} that are started on one host"
        )
        raise bad_call("limit", problem, "start them with torchrun, or use `mslc emulate`")
    supervisor = subprocess.Popen(
        [sys.executable, "-P", "-m", "msl.distributed.supervisor"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=_environment(),
        start_new_session=True,  # Ctrl-C is for the caller alone
    )
    assert supervisor.stdin and supervisor.stdout
    try:
        pickle.dump((pickle.dumps(work), ranks, settings), supervisor.stdin)
        supervisor.stdin.flush()
        outcome: list[Result] | MslError = pickle.load(supervisor.stdout)
    except (EOFError, BrokenPipeError, pickle.UnpicklingError):
        outcome = rank_failure("the process that supervises the ranks ended without a result")
    finally:
        _end(supervisor)
    if isinstance(outcome, MslError):
        raise outcome
    return outcome


def _environment() -> dict[str, str]:
    names = [name for _, name in socket.if_nameindex()]
    loopback = next((name for name in names if name in ("lo", "lo0")), "lo")
    return {
        **os.environ,
        **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback),
        **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),  # safe to fork
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
    }


def _end(supervisor: subprocess.Popen[bytes]) -> None:
    try:
        for pipe in filter(None, (supervisor.stdin, supervisor.stdout)):
            with suppress(OSError):
                pipe.close()
        with suppress(subprocess.TimeoutExpired):
            supervisor.wait(_SECONDS_TO_END)
    finally:
        if supervisor.returncode != 0:  # it has not ended its ranks itself
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(supervisor.pid, signal.SIGKILL)
            supervisor.wait()
