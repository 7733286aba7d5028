"""What the ranks of the tests do. The supervisor imports this module."""

import os
import signal
import time

import numpy as np
import torch
import torch.distributed as dist

from msl import MslError
from msl.distributed import ScheduledCollective, run
from msl.distributed.check import check_trials
from msl.distributed.executor import execute_rank
from msl.distributed.group import as_bytes
from msl.distributed.rounds import rounds_of
from msl.emulator.numerics import as_tensor


def raw_outputs(cases, link):
    """For each (trial, inputs), this rank's output bytes; then the rows of all the trials."""
    outputs = []
    for (listing, call), inputs in cases:
        given, rounds = as_bytes(as_tensor(inputs[link.rank])), rounds_of(listing, link.rank)
        outputs.append(execute_rank(link, listing, rounds, call, given).numpy().tobytes())
    return outputs, check_trials([trial for trial, _ in cases], 0, link)


def misbehave(how, trials, link):
    """Rank 2 does, once everyone has joined. Few of the others wait for it directly."""
    link.share([0])
    if link.rank == 2:
        {
            "is killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
            "is stopped": lambda: os.kill(os.getpid(), signal.SIGSTOP),
            "sleeps": lambda: time.sleep(600),
            "raises": lambda: 1 / 0,
        }[how]()
    return check_trials(trials, 0, link)


def rejection(function):
    try:
        function()
    except MslError as error:
        return error.diagnostics[0].message


def inside_a_group(link):
    """What a user's own script does, here with three ranks."""
    rank, three, found = link.rank, ["--ranks", "3"], {}
    allreduce = ScheduledCollective("allreduce_ring", arguments=three)
    tensor = (torch.arange(6).reshape(3, 2) + rank).bfloat16().T
    found["sum"] = allreduce(tensor).tolist(), allreduce(tensor).dtype, tensor.tolist()
    found["max"] = allreduce(as_tensor(np.uint32([1 << 31 | rank, rank, 7])), op="max").tolist()
    found["empty"] = allreduce(torch.zeros(0)).shape
    broadcast = ScheduledCollective("broadcast_chain", arguments=[*three, "--root", "1"])
    found["broadcast"] = broadcast(torch.arange(48 if rank == 1 else 0)).tolist()
    found["rejections"] = [
        rejection(lambda: allreduce(torch.zeros(3 if rank else 6))),
        rejection(lambda: allreduce(torch.zeros(3), op="min" if rank == 2 else "sum")),
        rejection(lambda: allreduce(torch.zeros(4))),
        rejection(lambda: ScheduledCollective("allreduce_ring")),
        rejection(lambda: run("allreduce_ring", arguments=three, seed=rank // 2)),
    ]
    pair = dist.new_group([0, 2])
    if rank != 1:
        options = {"arguments": ["--ranks", "2", "--root", "1"], "sizes": [4096], "group": pair}
        found["pair"] = run("reduce_chain", **options).ok
    found["world"] = run("alltoall_direct", arguments=three, sizes=[1200], target="rccl")

    add = torch.add  # as a device that rounds differently would
    torch.add = lambda a, b, out: add(a * (1 + 2**-23 * (a != a.round())), b, out=out)
    found["other rounding"] = run("allreduce_ring", arguments=three, sizes=[1200])
    torch.add = lambda a, b, out: torch.sub(a, b, out=out)
    found["broken"] = run("allreduce_ring", arguments=three, sizes=[1200])
    return found
