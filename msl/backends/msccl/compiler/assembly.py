"""Writes ordered steps and their waits as a Schedule, and copies that for each instance."""

from dataclasses import replace

import numpy as np

from msl.backends.msccl.compiler.layout import Shares
from msl.backends.msccl.compiler.ordering import Ordered
from msl.backends.msccl.compiler.sync import Waits
from msl.backends.msccl.targets import MscclTarget
from msl.ir.collectives import OUTPUT, SCRATCH
from msl.ir.columns import Flags, Ints, expand, filled, offsets, sort_order, totals
from msl.ir.schedule import NOBODY, NOP, READS_SRC, WRITES_DST, Blocks, Schedule, Steps
from msl.ir.trace import UNSET, Moves


def step_costs(steps: Ordered, waits: Waits) -> Ints:
    """A step carries one wait itself; each further one needs a `nop` in front."""
    return np.maximum(totals(waits.waiter, len(steps)), 1)


def assemble(
    header: Schedule, moves: Moves, blocks: Blocks, steps: Ordered, waits: Waits
) -> Schedule:
    """The schedule of instance 0."""
    cost = step_costs(steps, waits)
    start = offsets(cost)
    row, rows = start[1:] - 1, int(start[-1])
    length = totals(steps.block, len(blocks), cost)

    def column(values: Ints, on_nop: int) -> Ints:
        result = filled(rows, on_nop)
        result[row] = values
        return result

    wait_id, wait_step = filled(rows, NOBODY), filled(rows, NOBODY)
    carrier = start[waits.waiter] + expand(totals(waits.waiter, len(steps)))[1]
    awaited_block = steps.block[waits.awaited]
    wait_id[carrier] = blocks.id[awaited_block]
    wait_step[carrier] = row[waits.awaited] - offsets(length)[awaited_block]
    publishes = np.zeros(rows, dtype=bool)
    publishes[row] = waits.publishes
    forwarding = np.where(steps.forwarded == UNSET, UNSET, moves.statement[steps.forwarded])
    table = Steps(
        type=column(steps.type, NOP),
        src_buffer=column(steps.src_buffer, 0),
        src_offset=column(steps.src_offset, -1),
        dst_buffer=column(steps.dst_buffer, OUTPUT),
        dst_offset=column(steps.dst_offset, -1),
        count=column(steps.count, 0),
        wait_id=wait_id,
        wait_step=wait_step,
        publishes=publishes,
        statement=np.repeat(moves.statement[steps.end >> 1], cost),
        forwarding_statement=column(forwarding, UNSET),
    )
    # An `rrs` stores nothing, so the scratch that the trace gave it may not be needed.
    stores = WRITES_DST[steps.type] & (steps.dst_buffer == SCRATCH)
    scratch = filled(header.ranks, 0)
    np.maximum.at(
        scratch, blocks.rank[steps.block[stores]], (steps.dst_offset + steps.count)[stores]
    )
    return replace(
        header,
        channels=int(blocks.channel.max(initial=0)) + 1,
        gpus=header.gpus.replace(scratch_chunks=scratch),
        blocks=blocks.replace(length=length),
        steps=table,
    )


def replicate(one: Schedule, shares: Shares, target: MscclTarget) -> Schedule:
    """Copies the threadblocks for each instance, on channels and chunks of its own."""
    blocks, instances = one.blocks, shares.instances
    crowded = totals(blocks.rank, one.ranks) * instances > target.awaitable_threadblocks
    if instances > 1 or crowded.any():
        one = _copied(one, shares, ~awaited_blocks(one) & crowded[blocks.rank])
    if target.fences_follow_operands:
        one = replace(one, steps=_with_strong_fences(one.steps))
    return _with_idle_ranks(one)


def awaited_blocks(schedule: Schedule) -> Flags:
    """Whether any step waits for each threadblock."""
    waits = np.flatnonzero(schedule.steps.wait_id != NOBODY)
    rank = schedule.blocks.rank[schedule.block_of_steps()[waits]]
    awaited = schedule.first_blocks()[rank] + schedule.steps.wait_id[waits]
    return totals(awaited, len(schedule.blocks)) > 0


def _copied(one: Schedule, shares: Shares, goes_last: Flags) -> Schedule:
    """`depid` is narrow, so blocks that nobody awaits may have to take the high ids."""
    size, instances = len(one.blocks), shares.instances
    instance, original = np.divmod(np.arange(size * instances), max(size, 1))
    order = sort_order(one.blocks.rank[original], goes_last[original])
    instance, original = instance[order], original[order]
    blocks = one.blocks.take(original)
    blocks = blocks.replace(
        id=expand(totals(blocks.rank, one.ranks))[1],
        channel=blocks.channel + instance * one.channels,
    )
    new_id = np.empty_like(order)
    new_id[order] = blocks.id

    block, position = expand(blocks.length)
    steps = one.steps.take(one.first_steps()[original][block] + position)
    instance, rank = instance[block], blocks.rank[block]
    awaited = instance * size + one.first_blocks()[rank] + steps.wait_id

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
        wait_id=np.where(steps.wait_id == NOBODY, NOBODY, new_id[awaited]),
    )
    gpus = one.gpus.replace(scratch_chunks=one.gpus.scratch_chunks * instances)
    return replace(one, channels=one.channels * instances, gpus=gpus, blocks=blocks, steps=steps)


def _with_strong_fences(steps: Steps) -> Steps:
    """Points ignored operands at the output, which makes flags release and polls acquire."""
    reads, writes = (
        READS_SRC[steps.type] | (steps.type == NOP),
        WRITES_DST[steps.type] | (steps.type == NOP),
    )
    return steps.replace(
        src_buffer=np.where(reads, steps.src_buffer, OUTPUT),
        src_offset=np.where(reads, steps.src_offset, 0),
        dst_buffer=np.where(writes, steps.dst_buffer, OUTPUT),
        dst_offset=np.where(writes, steps.dst_offset, 0),
    )


def _with_idle_ranks(schedule: Schedule) -> Schedule:
    """A rank without a threadblock would fail to launch, so it gets an empty one."""
    idle = np.flatnonzero(totals(schedule.blocks.rank, schedule.ranks) == 0)
    if not len(idle):
        return schedule
    zero, nobody = filled(len(idle), 0), filled(len(idle), NOBODY)
    blocks = schedule.blocks.followed_by(Blocks(idle, zero, nobody, nobody, zero, zero))
    return replace(schedule, blocks=blocks.take(sort_order(blocks.rank)))
