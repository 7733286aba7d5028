"""Corrects the slips in a schedule whose author's meaning is plain, before it is lifted."""

from dataclasses import replace

import numpy as np

from msl.ir.collectives import SCRATCH
from msl.ir.columns import Flags, changes, filled, totals
from msl.ir.execution import connect
from msl.ir.operations import fold
from msl.ir.schedule import NOBODY, NOP, RECEIVES, SENDS, WRITES_DST, Schedule
from msl.support.units import MAX_BUFFER_CHUNKS


def as_meant(schedule: Schedule) -> Schedule:
    for mend in _dense_ids, _only_used_peers, _enough_scratch, _awaited_steps_publish:
        schedule = mend(schedule)
    return schedule


def _dense_ids(schedule: Schedule) -> Schedule:
    blocks, steps = schedule.blocks, schedule.steps
    position = np.arange(len(blocks)) - schedule.first_blocks()[blocks.rank]
    if (blocks.id == position).all() or not changes(blocks.rank, blocks.id).all():
        return schedule
    known = (blocks.rank << 33) + blocks.id
    wanted = (blocks.rank[schedule.block_of_steps()] << 33) + steps.wait_id
    found = np.searchsorted(known, wanted).clip(max=len(blocks) - 1)
    wait_id = np.where(known[found] == wanted, position[found], len(blocks))
    wait_id = np.where(steps.wait_id < 0, steps.wait_id, wait_id)
    return replace(
        schedule, blocks=blocks.replace(id=position), steps=steps.replace(wait_id=wait_id)
    )


def _only_used_peers(schedule: Schedule) -> Schedule:
    """Drops idle ends, except one that a message is really bound for."""
    blocks, block = schedule.blocks, schedule.block_of_steps()
    sends, receives = (
        totals(block, len(blocks), does[schedule.steps.type]) > 0 for does in (SENDS, RECEIVES)
    )

    def with_ends(sending: Flags, receiving: Flags) -> Schedule:
        send_peer = np.where(sending, blocks.send_peer, NOBODY)
        recv_peer = np.where(receiving, blocks.recv_peer, NOBODY)
        return replace(schedule, blocks=blocks.replace(send_peer=send_peer, recv_peer=recv_peer))

    declared, used = connect(schedule), connect(with_ends(sends, receives))
    every = np.arange(len(blocks))
    return with_ends(
        sends | np.isin(every, declared.upstream[receives & (used.upstream == NOBODY)]),
        receives | np.isin(every, declared.downstream[sends & (used.downstream == NOBODY)]),
    )


def _enough_scratch(schedule: Schedule) -> Schedule:
    steps, rank = schedule.steps, schedule.blocks.rank[schedule.block_of_steps()]
    stores = WRITES_DST[steps.type] & (steps.dst_buffer == SCRATCH)
    used = filled(schedule.ranks, 0)
    np.maximum.at(used, rank[stores], (steps.dst_offset + steps.count)[stores])
    scratch = np.maximum(schedule.gpus.scratch_chunks, used.clip(max=MAX_BUFFER_CHUNKS))
    return replace(schedule, gpus=schedule.gpus.replace(scratch_chunks=scratch))


def _awaited_steps_publish(schedule: Schedule) -> Schedule:
    """A wait that nothing releases means the step that it names."""
    operations, steps, blocks = fold(schedule), schedule.steps, schedule.blocks
    waits = operations.wait_carrier[operations.wait_target == NOBODY]
    rank, first_blocks = blocks.rank[schedule.block_of_steps()[waits]], schedule.first_blocks()
    block, position = first_blocks[rank] + steps.wait_id[waits], steps.wait_step[waits]
    exists = block < first_blocks[rank + 1]
    block, position = block[exists], position[exists]
    awaited = (schedule.first_steps()[block] + position)[
        (position >= 0) & (position < blocks.length[block])
    ]
    publishes = steps.publishes | ((totals(awaited, len(steps)) > 0) & (steps.type != NOP))
    return replace(schedule, steps=steps.replace(publishes=publishes))
