"""Makes this process a rank of a new process group."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from msl.diagnostics import bad_call
from msl.distributed.links import Link, device_named, linked
from msl.distributed.settings import Settings, first_line, launcher_number, rank_failure
from msl.distributed.watch import Watch

_NCCL_GRACE = 60
"""NCCL's watchdog ends the process at the group's timeout, so ours must come well before."""


@contextmanager
def joined_locally(store: Any, rank: int, ranks: int, settings: Settings) -> Iterator[Link]:
    """`store` makes a new client of the job's store; a busy client would hold up heartbeats."""
    device = _claim_device(settings, rank, ranks)
    with Watch(store(), list(range(ranks)), rank, settings.timeout) as watch:
        with watch.waiting():
            _initialize(settings, store=store(), rank=rank, world_size=ranks)
        yield Link(dist.group.WORLD, device, settings.timeout, watch)


@contextmanager
def joined_from_environment(settings: Settings) -> Iterator[Link]:
    """Joins the job that torchrun's variables describe."""
    rank, ranks = launcher_number("RANK"), launcher_number("WORLD_SIZE")
    if rank >= ranks:
        raise bad_call("bad-argument", f"RANK is {rank}, but WORLD_SIZE is only {ranks}")
    local = launcher_number("LOCAL_RANK"), launcher_number("LOCAL_WORLD_SIZE", 1)
    device = _claim_device(settings, *local)
    try:
        _initialize(settings, init_method="env://")
    except (RuntimeError, ValueError) as error:
        words = f"rank {rank} could not join the job; has every rank started?"
        raise rank_failure(words, first_line(error)) from error
    with linked(dist.group.WORLD, device, settings.timeout) as link:
        yield link
    dist.destroy_process_group()  # not after a failure, as it may wait for the lost rank


def _initialize(settings: Settings, **rendezvous: Any) -> None:
    seconds = settings.timeout + (_NCCL_GRACE if settings.backend == "nccl" else 0)
    dist.init_process_group(settings.backend, timeout=timedelta(seconds=seconds), **rendezvous)


def _claim_device(settings: Settings, local_rank: int, local_ranks: int) -> Any:
    """Local ranks take the GPUs in turn, unless the device names one."""
    backend, name = settings.backend, settings.device
    if backend not in dist.Backend.backend_list or not dist.is_backend_available(backend):
        raise bad_call("bad-argument", f"torch {torch.__version__} has no backend {backend!r}")
    gpus = torch.cuda.device_count() if backend == "nccl" or name == "cuda" else 0
    usable = min(gpus, 1) if name.startswith("cuda:") else gpus
    if backend == "nccl" and usable < local_ranks:
        problem = f"nccl needs a GPU for each of the {local_ranks} ranks here, but has {usable}"
        raise bad_call("bad-argument", problem, "with gloo, ranks can share a GPU")
    if gpus:
        torch.cuda.set_device(local_rank % gpus)
    if (device := device_named(name)).type == "cuda":
        torch.cuda.set_device(device)
    return device
