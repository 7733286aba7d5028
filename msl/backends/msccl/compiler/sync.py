"""The synchronize stage: adds the waits that enforce dependencies between threadblocks.

On some targets a send does not end with a barrier, so it may still be reading its source when it
publishes or when its next step starts. The source is free once the peer has received it, or once a
later step of the sending threadblock, which does not touch the source, has ended. A step that
overwrites the source is made to wait for such a later step.
"""

import numpy as np

from msl.backends.msccl.compiler.levels import Analysis
from msl.backends.msccl.compiler.ordering import StepOrder
from msl.backends.msccl.compiler.placement.place import Placement
from msl.backends.msccl.compiler.shared_waits import share_waits
from msl.backends.msccl.compiler.strategy import Strategy
from msl.backends.msccl.targets import SAFE_REDUCE_RUN, MscclTarget
from msl.ir.columns import (
    Flags,
    Ints,
    changes,
    distinct,
    each_row,
    earliest,
    entries,
    filled,
    ints,
    latest,
    shifted,
    sort_order,
)
from msl.ir.schedule import ADD
from msl.support.records import Record


class Waits(Record):
    """The waits of a schedule: step `waiter[i]` waits for step `awaited[i]`. Sorted by waiter."""

    waiter: Ints
    awaited: Ints
    publishes: Flags
    """For each step, whether it sets `hasdep`."""
    unfenced_sends: Ints
    """The moves whose source no wait can protect, and which must therefore send a copy."""


def synchronize(
    analysis: Analysis,
    placement: Placement,
    steps: StepOrder,
    strategy: Strategy,
    target: MscclTarget,
) -> Waits:
    """Returns the fewest waits that enforce the dependencies between threadblocks."""
    rank = placement.blocks.rank[steps.block]
    step_of = steps.step_of_ends(len(analysis.moves))
    if strategy.one_at_a_time:
        earlier, later = _one_after_another(steps, rank)
    else:
        earlier = step_of[analysis.dependencies.earlier]
        later = step_of[analysis.dependencies.later]
    if strategy.shares_waits:
        level = analysis.levels.level[steps.end >> 1]
        earlier, later = share_waits(earlier, later, steps.block, steps.moment, rank, level)
    sends, overwriters = sends_needing_barriers(analysis, target)
    if len(sends):
        overwrite = step_of[2 * overwriters + 1]
        barrier = _barrier_steps(steps, step_of[2 * sends], overwrite)
        earlier = np.concatenate([earlier, barrier[barrier >= 0]])
        later = np.concatenate([later, overwrite[barrier >= 0]])
        sends = sends[barrier < 0]
    hoist = analysis.trace.chain_reduces
    waiter, awaited, publishes = _minimal_waits(steps, rank, earlier, later, hoist)
    return Waits(waiter, awaited, publishes, unfenced_sends=sends[distinct(sends)])


def sends_needing_barriers(analysis: Analysis, target: MscclTarget) -> tuple[Ints, Ints]:
    """Returns the sends that could race with an overwrite on `target`, and the overwriters."""
    if analysis.trace.protocol == target.unfenced_protocol:
        return analysis.exposed_sends
    return filled(0, 0), filled(0, 0)


def _minimal_waits(
    steps: StepOrder, rank: Ints, earlier: Ints, later: Ints, hoist: bool
) -> tuple[Ints, Ints, Flags]:
    """Returns the waiting steps, the awaited steps, and whether each step publishes.

    `earlier` and `later` are the dependencies between steps, and `rank` is each step's rank. With
    `hoist`, the waits of a run of reduces go in front of it, so that the loader fuses the run.
    """
    crossing = steps.block[earlier] != steps.block[later]
    awaited, waiter = earlier[crossing], later[crossing]
    loader_may_fuse, may_fuse = _fusable_reduces(steps)
    if hoist and may_fuse.any():
        joins = may_fuse & ~shifted(_marked(awaited, len(steps)), False)
        starts = ~joins | _overlong(joins)
        waiter = latest(starts)[waiter]
        # A run now starts only when its last step could have.
        steps = steps.replace(moment=steps.moment[earliest(np.append(starts[1:], True))])
    order = sort_order(waiter, -awaited)
    waiter, awaited = waiter[order], awaited[order]
    last_of_block = changes(waiter, steps.block[awaited])
    waiter, awaited = _without_implied(steps, rank, waiter[last_of_block], awaited[last_of_block])

    publishes = _marked(awaited, len(steps))
    # The loader fuses reduces whether or not that is right; publishing is what stops it.
    fuses = loader_may_fuse & ~_marked(waiter, len(steps)) & ~shifted(publishes, False)
    cut_before = fuses & (~may_fuse | _overlong(fuses & may_fuse))
    publishes[:-1] |= cut_before[1:]
    return waiter, awaited, publishes


def _one_after_another(steps: StepOrder, rank: Ints) -> tuple[Ints, Ints]:
    """Dependencies that make each rank run a single step at a time, which implies all others."""
    order = sort_order(rank, steps.moment)
    same_rank = rank[order[1:]] == rank[order[:-1]]
    return order[:-1][same_rank], order[1:][same_rank]


def _marked(rows: Ints, length: int) -> Flags:
    marks = np.zeros(length, dtype=bool)
    marks[rows] = True
    return marks


def _overlong(joins: Flags) -> Flags:
    """The steps that must start a new run, for the runs to stay within the safe length."""
    return np.equal((np.arange(len(joins)) - latest(~joins)) % SAFE_REDUCE_RUN, 0)


def _fusable_reduces(steps: StepOrder) -> tuple[Flags, Flags]:
    """The steps that the loader could fuse with the one before, and those where that is right."""
    adds = steps.type == ADD
    if not adds.any():
        return adds, adds
    place = steps.block, steps.dst_buffer, steps.dst_offset, steps.src_buffer
    alike = adds & shifted(adds, False) & ~changes(*place)
    apart = ~steps.writes_own_source
    return alike, alike & ~changes(steps.count) & apart & shifted(apart, False)


def _without_implied(
    steps: StepOrder, rank: Ints, waiter: Ints, awaited: Ints
) -> tuple[Ints, Ints]:
    """Drops the waits that program order and the other waits imply (a transitive reduction).

    Each threadblock has a vector clock, with a bit for every step of its rank that it knows to have
    ended.
    """
    if not len(waiter):
        return waiter, awaited
    order = sort_order(steps.moment[waiter], -steps.moment[awaited])
    waiter, awaited = waiter[order], awaited[order]

    # Most are implied by an earlier wait between the same two threadblocks.
    blocks = steps.block[waiter], steps.block[awaited]
    order = sort_order(*blocks)
    reach = np.cumsum(changes(*(block[order] for block in blocks))) * len(steps) + awaited[order]
    kept = _marked(order[changes(np.maximum.accumulate(reach))], len(order))
    waiter, awaited = waiter[kept], awaited[kept]

    block_start = latest(changes(steps.block))[awaited]
    last_wait = filled(len(steps), 0)
    np.maximum.at(last_wait, waiter, np.arange(1, len(waiter) + 1))
    waited = latest(last_wait > 0)[awaited]
    their_clock = np.where(waited >= block_start, last_wait[waited], 0)

    # Any other needs a wait for a threadblock that has waited itself.
    rows = np.flatnonzero(_marked(rank[waiter[their_clock > 0]], int(rank[-1]) + 1)[rank[waiter]])
    rank_start = latest(changes(rank))[awaited[rows]]
    their_clock = np.searchsorted(rows, their_clock[rows])
    clocks = [0] * (int(steps.block[-1]) + 1)
    history, implied = [0], []
    bits = awaited[rows] - rank_start, block_start[rows] - rank_start
    columns = steps.block[waiter[rows]], their_clock, *bits
    for block, theirs, bit, first_bit in each_row(*columns):
        clock = clocks[block]
        if clock >> bit & 1:
            implied.append(len(history) - 1)
        else:
            clock = clocks[block] = clock | history[theirs] | (2 << bit) - (1 << first_bit)
        history.append(clock)
    kept = np.ones(len(waiter), dtype=bool)
    kept[rows[implied]] = False
    waiter, awaited = waiter[kept], awaited[kept]
    order = sort_order(waiter, steps.moment[awaited])
    return waiter[order], awaited[order]


def _barrier_steps(steps: StepOrder, send: Ints, writer: Ints) -> Ints:
    """For each send and overwrite, the first step that can be a barrier between them, or -1."""
    block, moment, count = map(entries, (steps.block, steps.moment, steps.count))
    operands = [
        (entries(steps.src_buffer), entries(steps.src_offset)),
        (entries(steps.dst_buffer), entries(steps.dst_offset)),
    ]
    src_buffer, src_offset = operands[0]
    # The loader may make one operation of a run of reduces, so none may touch the source.
    run_end = entries(earliest(np.append(~_fusable_reduces(steps)[0][1:], True)) + 1)

    def barrier(sender: int, overwriter: int) -> int:
        low, high = src_offset[sender], src_offset[sender] + count[sender]
        step = sender + 1
        while (
            step < len(block) and block[step] == block[sender] and moment[step] < moment[overwriter]
        ):
            if not any(
                buffer[each] == src_buffer[sender] and low - count[each] < offset[each] < high
                for each in range(step, run_end[step])
                for buffer, offset in operands
            ):
                return step
            step = run_end[step]
        return -1

    return ints([barrier(*pair) for pair in each_row(send, writer)])
