"""How the runtime's loader folds steps into operations, and what each wait really waits for."""

import numpy as np

from msl.ir.columns import Ints, changes, earliest, filled, latest, offsets, shifted, totals
from msl.ir.schedule import ADD, NOBODY, NOP, Schedule
from msl.support.records import Record

_ONE_TIME_CUT = 16
"""The loader ends a run of `re` when its threadblock has had exactly this many."""


class Operations(Record):
    """The operations that the kernel runs, in the order of their steps.

    A `nop` hands its wait to the next operation, and a run of `re` into one place is a single
    operation with the count of its last step. The `wait_` columns have a row for each wait.
    """

    block: Ints
    type: Ints
    count: Ints
    first_step: Ints
    last_step: Ints
    fused_steps: Ints
    of_step: Ints
    """Each step's operation; NOBODY for a `nop`."""
    wait_owner: Ints
    wait_carrier: Ints
    """The step that the wait is written on."""
    wait_target: Ints
    """The operation whose end releases the wait; NOBODY if none ever does."""

    def __len__(self) -> int:
        return len(self.block)


def fold(schedule: Schedule) -> Operations:
    """Groups the schedule's steps into the operations that the loader makes of them."""
    steps, block_of_step = schedule.steps, schedule.block_of_steps()
    real = np.flatnonzero(steps.type != NOP)
    block = block_of_step[real]
    adds = steps.type[real] == ADD
    begins = np.ones(len(real), dtype=bool)
    if adds.any():
        adds_before = np.cumsum(adds) - adds
        adds_before -= adds_before[latest(changes(block))]
        place = steps.dst_buffer[real], steps.dst_offset[real], steps.src_buffer[real]
        continues = adds & shifted(adds & ~steps.publishes[real], False) & ~changes(block, *place)
        begins = ~continues | (steps.wait_id[real] != NOBODY) | (adds_before == _ONE_TIME_CUT)
    of_step = filled(len(steps), NOBODY)
    of_step[real] = np.cumsum(begins) - 1
    firsts = np.flatnonzero(begins)
    fused_steps = np.diff(firsts, append=len(real))
    first_step, last_step = real[firsts], real[firsts + fused_steps - 1]
    block, count = block[firsts], steps.count[last_step]

    carrier = np.flatnonzero(steps.wait_id >= 0)
    owner = np.searchsorted(first_step, carrier)
    attached = np.append(block, NOBODY)[owner] == block_of_step[carrier]
    carrier, owner = carrier[attached], owner[attached]

    advance = np.maximum(totals(owner, len(block)), 1) + np.where(count > 0, fused_steps - 1, 0)
    total = offsets(advance)
    counter = total[1:] - total[latest(changes(block))] - 1
    target = _released_by(schedule, block, counter, last_step, block[owner], carrier)
    return Operations(
        block=block,
        type=steps.type[first_step],
        count=count,
        first_step=first_step,
        last_step=last_step,
        fused_steps=fused_steps,
        of_step=of_step,
        wait_owner=owner,
        wait_carrier=carrier,
        wait_target=target,
    )


def _released_by(
    schedule: Schedule, block: Ints, counter: Ints, last_step: Ints, waiter: Ints, carrier: Ints
) -> Ints:
    """For each wait, the first operation of the awaited threadblock that publishes enough.

    `counter` is the step number that each operation would publish.
    """
    if not len(carrier):
        return carrier
    steps, first_blocks = schedule.steps, schedule.first_blocks()
    rank = schedule.blocks.rank[waiter]
    awaited = first_blocks[rank] + steps.wait_id[carrier]
    span = len(steps) + 1
    wanted = awaited * span + np.clip(steps.wait_step[carrier], 0, span - 1)
    reaches = np.searchsorted(block * span + counter, wanted)
    target = np.append(earliest(steps.publishes[last_step]), len(block))[reaches]
    exists = (np.append(block, NOBODY)[target] == awaited) & (awaited < first_blocks[rank + 1])
    return np.where(exists, target, NOBODY)
