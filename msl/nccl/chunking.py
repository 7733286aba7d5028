"""How a call's buffer is cut into chunks, and which channel carries each. Sizes are elements."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from msl.nccl.communicator import WARP, Communicator, Plan
from msl.nccl.trees import floor_log2

_STEPS = 8
"""Slots in a connection's buffer."""


class Chunk(NamedTuple):
    """In a ring allreduce, the sum ends at place `last` of the channel's ring."""

    start: int
    stop: int
    channel: int
    last: int = 0


def ring_chunks(
    communicator: Communicator, plan: Plan, count: int, element_bytes: int, per_channel: int
) -> Iterator[Chunk]:
    """`per_channel` is the number of ranks for an allreduce, and 1 for a reduce-scatter's block."""
    largest = _step_bytes(communicator, plan.protocol) // element_bytes
    is_simple, slots = plan.protocol == "Simple", plan.channels * per_channel
    if is_simple:
        largest, granule = 4 * largest, (plan.threads - WARP) * 8 // element_bytes
    elif plan.protocol == "LL":
        granule = plan.threads * (8 // element_bytes)
    else:
        granule = plan.threads * (60 // element_bytes) // 2
    for loop in range(0, count, slots * largest):
        share = -(-(count - loop) // slots)
        if is_simple:
            size = _round_up(min(largest, share), granule)
        elif plan.protocol == "LL" and per_channel == 1 and count - loop < slots * largest:
            size = _round_up(share, granule)
        else:
            size = min(largest, _round_up(share, granule))
        # Rounding up can overrun a loop of an odd buffer size; the next loop then writes last.
        end = min(count, loop + slots * largest)
        for slot, start in enumerate(range(loop, end, size)):
            if is_simple:
                channel, last = divmod(slot, per_channel)
            else:
                last, channel = divmod(slot, plan.channels)
            yield Chunk(start, min(start + size, end), channel, last)


def tree_chunks(
    communicator: Communicator, plan: Plan, count: int, element_bytes: int
) -> Iterator[Chunk]:
    if plan.protocol == "LL":
        size = _step_bytes(communicator, "LL") // element_bytes
        granule = plan.threads * (8 // element_bytes)
    elif plan.protocol == "LL128":
        step = _shrunk_step(communicator, plan, count * element_bytes)
        size = step * 15 // (16 * element_bytes)
        granule = plan.threads * (60 // element_bytes) // 8
    else:
        size = _shrunk_step(communicator, plan, count * element_bytes) // element_bytes
        granule = (plan.threads - 2 * WARP) * 8 * (8 // element_bytes)
    if plan.channels * size > count > 0:
        size = _round_up(-(-count // plan.channels), granule)
    for index, start in enumerate(range(0, count, size)):
        yield Chunk(start, min(start + size, count), index % plan.channels)


def _round_up(number: int, granule: int) -> int:
    return -(-number // granule) * granule


def _step_bytes(communicator: Communicator, protocol: str) -> int:
    """A slot's bytes, less the protocol's flags."""
    slot = communicator.settings.buffer_bytes[protocol] // _STEPS
    return {"LL": slot // 2, "LL128": slot * 15 // 16, "Simple": slot}[protocol]


def _shrunk_step(communicator: Communicator, plan: Plan, size: int) -> int:
    """A tree halves its step until there are enough steps to fill its pipeline."""
    machine = communicator.machine
    stages: list[tuple[float, int]]
    if plan.protocol == "Simple":
        depth = machine.tree_depth
        stages = [(8 * depth, 131072), (4 * depth, 65536), (depth, 32768)]
    else:  # in single precision, as a last bit here can change the chunk size
        per_node = np.float32(machine.ranks / machine.nodes)
        steps = np.float32(1 + floor_log2(machine.nodes) + 0.1 * float(per_node))
        stages = [
            (float(steps * np.float32(factor) / per_node), least)
            for factor, least in ((64, 131072), (16, 32768))
        ]
    step = communicator.settings.buffer_bytes[plan.protocol] // _STEPS
    for wanted, least in stages:
        while size // (plan.channels * step) < wanted and step > least:
            step //= 2
    return step
