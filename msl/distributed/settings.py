"""Where and how ranks talk. Nothing here imports torch."""

import math
import os
from importlib.util import find_spec
from typing import NamedTuple

from msl.diagnostics import Diagnostic, MslError, bad_call

DEFAULT_TIMEOUT = 60.0
_LONGEST_TIMEOUT = 1e6


class RunSettings(NamedTuple):
    """The backend, device and timeout of a run."""

    backend: str
    device: str
    timeout: float


def make_settings(backend: str | None, device: object, timeout: float) -> RunSettings:
    """gloo goes with the CPU and nccl with CUDA, where only one of the two is given."""
    device = str(device or ("cuda" if backend == "nccl" else "cpu"))
    backend = backend or ("nccl" if device.startswith("cuda") else "gloo")
    return RunSettings(backend, device, checked_timeout(timeout))


def checked_timeout(timeout: object) -> float:
    if not isinstance(timeout, int | float) or math.isnan(timeout) or timeout <= 0:
        raise bad_call(
            "bad-argument", f"the timeout must be a number of seconds above 0, not {timeout!r}"
        )
    return min(max(float(timeout), 0.001), _LONGEST_TIMEOUT)  # torch takes 0 ms for no limit


def under_launcher() -> bool:
    """Whether torchrun, or anything that sets its variables, started this process."""
    return all(map(os.environ.get, ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")))


def launcher_number(name: str, default: int = 0) -> int:
    """The value of one of torchrun's variables."""
    if not (text := os.environ.get(name, "").strip() or str(default)).isdecimal():
        raise bad_call("bad-argument", f"{name} must be an integer, not {text!r:.60}")
    return int(text)


def require_torch() -> None:
    if find_spec("torch") is None:
        remedy = "in msl's checkout: pip install '.[torch]'; or: pip install torch"
        advice = remedy, "`mslc emulate` needs no torch"
        raise MslError(
            Diagnostic("missing-extra", "running on processes needs torch", None, advice)
        )


def require_ranks(name: str, ranks: int, processes: int) -> None:
    if ranks != processes:
        raise bad_call("bad-argument", f"{name} is for {ranks} ranks, but the job has {processes}")


def rank_failure(message: str, *details: str) -> MslError:
    return MslError(Diagnostic("rank-failed", message, None, details))


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__
