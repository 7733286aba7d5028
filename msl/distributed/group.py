"""Joins a process group and exchanges tensors in it. No wait outlasts the timeout."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from msl.diagnostics import bad_call
from msl.distributed.heartbeat import Watch
from msl.distributed.settings import RunSettings, first_line, launcher_number, rank_failure

Tensor = Any

_NCCL_GRACE = 60
"""NCCL's watchdog ends the process at the group's timeout, so ours must come well before."""


class Link:
    """One rank's connection to its process group.

    Buffers are on `device`, and messages pass through `wire`, a device that the backend can reach.
    """

    def __init__(self, group: Any, device: Any, timeout: float, watch: Watch) -> None:
        self.group, self.device, self._watch = group, device, watch
        self.rank: int = dist.get_rank(group)
        self.members: list[int] = dist.get_process_group_ranks(group)
        self.backend = str(dist.get_backend(group))
        self.wire = torch.device("cpu") if self.backend == "gloo" else device
        if self.backend == "nccl" and device.type == "cpu":
            self.wire = torch.device("cuda", torch.cuda.current_device())
        self._timeout = timedelta(seconds=timeout)

    def exchange(
        self, outgoing: Mapping[int, Tensor], sizes: Mapping[int, int]
    ) -> dict[int, Tensor]:
        """Sends each tensor to its peer, and receives `sizes` bytes from each of those peers.

        One batch with at most a message each way for a pair needs no tags, and cannot block itself
        on a backend that runs a pair's messages in turn.
        """
        sent = {peer: as_bytes(tensor).to(self.wire) for peer, tensor in outgoing.items()}
        received = {peer: self.empty(size) for peer, size in sizes.items()}
        batch = [
            dist.P2POp(action, tensors[peer], self.members[peer], self.group)
            for action, tensors in ((dist.irecv, received), (dist.isend, sent))
            for peer in sorted(tensors)
        ]
        if batch:
            self._finish(lambda: dist.batch_isend_irecv(batch), [*sent, *received])
        return {peer: tensor.to(self.device) for peer, tensor in received.items()}

    def collective(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> None:
        """Calls one of the backend's own collectives, on tensors that are on the wire."""
        self._finish(lambda: [function(*arguments, **options, group=self.group, async_op=True)], ())

    def share(self, numbers: list[int]) -> list[list[int]]:
        """Every rank's numbers, of which each must give equally many.

        They go through rank 0. An allgather that we gave up on would go on waiting for the group's
        own timeout, and keep the process from exiting.
        """
        own, ranks = as_bytes(torch.tensor(numbers, dtype=torch.int64)), len(self.members)
        if self.rank:
            self.exchange({0: own}, {})
            table = self.exchange({}, {0: ranks * len(own)})[0]
        else:
            theirs = self.exchange({}, dict.fromkeys(range(1, ranks), len(own)))
            table = torch.cat([own.to(self.device), *theirs.values()])
            self.exchange(dict.fromkeys(theirs, table), {})
        return list(table.view(torch.int64).view(ranks, -1).tolist())

    def empty(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.wire)

    def _finish(self, start: Callable[[], list[Any]], peers: Iterable[int]) -> None:
        with self._watch.waiting(peers):
            for work in start():
                if work.wait(self._timeout) is False:
                    raise RuntimeError("the operation was aborted")


def as_bytes(tensor: Tensor) -> Tensor:
    return retyped(tensor.contiguous().view(-1), torch.uint8)


def retyped(flat: Tensor, dtype: Any) -> Tensor:
    """A view as another type, which torch refuses for some empty tensors."""
    return flat.view(dtype) if flat.numel() else flat.new_empty(0, dtype=dtype)


@contextmanager
def linked(group: Any, device: Any, timeout: float) -> Iterator[Link]:
    """A link to a group that exists already."""
    rank, members = dist.get_rank(group), dist.get_process_group_ranks(group)
    with Watch(dist.distributed_c10d._get_default_store(), members, rank, timeout) as watch:
        yield Link(group, device, timeout, watch)


def own_group(group: Any) -> Any:
    """`group`, or by default the world, if this process is in it."""
    if not dist.is_initialized():
        raise bad_call("bad-argument", "call torch.distributed.init_process_group first")
    if dist.get_rank(group) < 0:
        raise bad_call("bad-argument", "this process is not a member of the group")
    return dist.group.WORLD if group is None else group


def device_named(name: object) -> Any:
    """The device, if it is there. Plain `cuda` is the current GPU."""
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError) as error:
        raise bad_call("bad-argument", f"no device {name!r}: {first_line(error)}") from None
    if device.type != "cuda":
        return device
    if (device.index or 0) >= (gpus := torch.cuda.device_count()):
        raise bad_call(
            "bad-argument", f"no device {name}: torch {torch.__version__} sees {gpus} GPUs"
        )
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())


@contextmanager
def joined_locally(store: Any, rank: int, ranks: int, settings: RunSettings) -> Iterator[Link]:
    """Joins the job that `launch` started.

    `store` makes a new client of the job's store, as a busy client would hold up heartbeats.
    """
    device = _claim_device(settings, rank, ranks)
    with Watch(store(), list(range(ranks)), rank, settings.timeout) as watch:
        with watch.waiting():
            _initialize(settings, store=store(), rank=rank, world_size=ranks)
        yield Link(dist.group.WORLD, device, settings.timeout, watch)


@contextmanager
def joined_from_environment(settings: RunSettings) -> Iterator[Link]:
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


def _initialize(settings: RunSettings, **rendezvous: Any) -> None:
    seconds = settings.timeout + (_NCCL_GRACE if settings.backend == "nccl" else 0)
    dist.init_process_group(settings.backend, timeout=timedelta(seconds=seconds), **rendezvous)


def _claim_device(settings: RunSettings, local_rank: int, local_ranks: int) -> Any:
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
