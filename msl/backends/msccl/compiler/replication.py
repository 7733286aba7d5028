"""The replicate stage: copies one instance's threadblocks for each of the others."""

from dataclasses import replace

import numpy as np

from msl.backends.msccl.compiler.layout import Shares
from msl.backends.msccl.targets import MscclTarget
from msl.ir.collectives import OUTPUT, SCRATCH
from msl.ir.columns import Flags, Ints, expand, filled, sort_order, totals
from msl.ir.schedule import NOBODY, NOP, READS_SRC, WRITES_DST, Blocks, Schedule, Steps


def replicate(one: Schedule, shares: Shares, copies: int, target: MscclTarget) -> Schedule:
    """Copies the threadblocks, on channels of their own, and their steps for each instance.

    With fewer `copies` than instances, a threadblock runs the steps of several, one after another.
    That adds no deadlock, as an instance never waits for a later one.
    """
    blocks = one.blocks
    crowded = totals(blocks.rank, one.ranks) * copies > target.awaitable_threadblocks
    if shares.instances > 1 or crowded.any():
        one = _copied(one, shares, copies, ~awaited_blocks(one) & crowded[blocks.rank])
    if target.fences_follow_operands:
        one = replace(one, steps=_with_strong_fences(one.steps))
    return _with_idle_ranks(one)


def awaited_blocks(schedule: Schedule) -> Flags:
    """Whether any step waits for each threadblock."""
    waits = np.flatnonzero(schedule.steps.wait_id != NOBODY)
    rank = schedule.blocks.rank[schedule.block_of_steps()[waits]]
    awaited = schedule.first_blocks()[rank] + schedule.steps.wait_id[waits]
    return totals(awaited, len(schedule.blocks)) > 0


def _copied(one: Schedule, shares: Shares, copies: int, goes_last: Flags) -> Schedule:
    """Returns the schedule with `copies` of every threadblock; instance i runs in i % copies.

    `depid` can name only low ids, so the threadblocks in `goes_last`, for which no step waits, take
    the high ones.
    """
    size, instances = len(one.blocks), shares.instances
    copy, original = np.divmod(np.arange(size * copies), max(size, 1))
    order = sort_order(one.blocks.rank[original], goes_last[original])
    copy, original = copy[order], original[order]
    blocks = one.blocks.take(original)
    blocks = blocks.replace(
        id=expand(totals(blocks.rank, one.ranks))[1],
        channel=blocks.channel + copy * one.channels,
        length=blocks.length * -((copy - instances) // copies),
    )
    new_id = np.empty_like(order)
    new_id[order] = blocks.id

    block, position = expand(blocks.length)
    turn, position = np.divmod(position, one.blocks.length[original][block])
    steps = one.steps.take(one.first_steps()[original][block] + position)
    instance, rank = copy[block] + turn * copies, blocks.rank[block]
    waits = steps.wait_id != NOBODY
    awaited = one.first_blocks()[rank] + steps.wait_id

    def moved(buffer: Ints, offset: Ints) -> Ints:
        if instances == 1:
            return offset
        stride = np.where(
            buffer == SCRATCH, one.gpus.scratch_chunks[rank], shares.stride(rank, buffer, offset)
        )
        return np.where(steps.type == NOP, offset, offset + instance * stride)

    steps = steps.replace(
        src_offset=moved(steps.src_buffer, steps.src_offset),
        dst_offset=moved(steps.dst_buffer, steps.dst_offset),
        wait_id=np.where(waits, new_id[copy[block] * size + awaited], NOBODY),
        wait_step=steps.wait_step + waits * turn * one.blocks.length[awaited],
    )
    gpus = one.gpus.replace(scratch_chunks=one.gpus.scratch_chunks * instances)
    return replace(one, channels=one.channels * copies, gpus=gpus, blocks=blocks, steps=steps)


def _with_strong_fences(steps: Steps) -> Steps:
    """Points each operand that a step ignores at the output.

    The target then sets the step's flag with release semantics and polls with acquire semantics.
    """
    reads = READS_SRC[steps.type] | (steps.type == NOP)
    writes = WRITES_DST[steps.type] | (steps.type == NOP)
    return steps.replace(
        src_buffer=np.where(reads, steps.src_buffer, OUTPUT),
        src_offset=np.where(reads, steps.src_offset, 0),
        dst_buffer=np.where(writes, steps.dst_buffer, OUTPUT),
        dst_offset=np.where(writes, steps.dst_offset, 0),
    )


def _with_idle_ranks(schedule: Schedule) -> Schedule:
    """Adds an empty threadblock to each rank that has none, as it would fail to launch."""
    idle = np.flatnonzero(totals(schedule.blocks.rank, schedule.ranks) == 0)
    if not len(idle):
        return schedule
    zero, nobody = filled(len(idle), 0), filled(len(idle), NOBODY)
    blocks = schedule.blocks.followed_by(Blocks(idle, zero, nobody, nobody, zero, zero))
    return replace(schedule, blocks=blocks.take(sort_order(blocks.rank)))
