"""Writes the results of place, order and synchronize as the Schedule of one instance."""

from dataclasses import replace

import numpy as np

from msl.backends.msccl.compiler.ordering import StepOrder
from msl.backends.msccl.compiler.placement.place import Placement
from msl.backends.msccl.compiler.sync import Waits
from msl.ir.collectives import OUTPUT, SCRATCH
from msl.ir.columns import Ints, expand, filled, offsets, totals
from msl.ir.schedule import NOBODY, NOP, WRITES_DST, Schedule, Steps
from msl.ir.trace import UNSET, Moves
from msl.support.records import Record


class Attempt(Record):
    """The schedule of one instance, with the results of the stages that led to it."""

    schedule: Schedule
    placement: Placement
    steps: StepOrder
    waits: Waits


def step_costs(steps: StepOrder, waits: Waits) -> Ints:
    """The XML steps that each step takes: it carries one wait, and a `nop` carries each other."""
    return np.maximum(totals(waits.waiter, len(steps)), 1)


def assemble(
    header: Schedule, moves: Moves, placement: Placement, steps: StepOrder, waits: Waits
) -> Attempt:
    """Fills `header` with the threadblocks and steps of instance 0, `nop`s included."""
    blocks = placement.blocks
    cost = step_costs(steps, waits)
    start = offsets(cost)
    row, rows = start[1:] - 1, int(start[-1])
    length = totals(steps.block, len(blocks), cost)

    def column(values: Ints, on_nop: int) -> Ints:
        if rows == len(steps):  # there is no `nop`
            return values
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
    schedule = replace(
        header,
        channels=int(blocks.channel.max(initial=0)) + 1,
        gpus=header.gpus.replace(scratch_chunks=scratch),
        blocks=blocks.replace(length=length),
        steps=table,
    )
    return Attempt(schedule, placement, steps, waits)
