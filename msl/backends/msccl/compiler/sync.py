"""The fewest waits that enforce the dependencies between threadblocks.

Orders overwrites after sends that have no closing barrier.

Such a send may still be reading its source when it publishes or its next step starts. The source
is free once the peer has received it, or once a later step of the sending threadblock, which does
not touch the source, has ended.
"""

from dataclasses import dataclass

import numpy as np

from msl.backends.msccl.compiler.dependencies import Analysis
from msl.backends.msccl.compiler.ordering import Ordered
from msl.backends.msccl.targets import SAFE_REDUCE_RUN
from msl.ir.columns import (
    Flags,
    Ints,
    changes,
    distinct,
    earliest,
    filled,
    ints,
    latest,
    shifted,
    sort_order,
)
from msl.ir.schedule import ADD


@dataclass(eq=False, repr=False)
class Waits:
    """Each `waiter` step waits for its `awaited` step. They are sorted by waiter."""

    waiter: Ints
    awaited: Ints
    publishes: Flags
    """For each step, whether it sets `hasdep`."""


def synchronize(steps: Ordered, rank: Ints, earlier: Ints, later: Ints, hoist: bool) -> Waits:
    """`earlier` and `later` are the dependencies, as steps; `rank` is each step's rank.

    With `hoist`, the waits of a run of reduces go in front of it, so that the loader fuses it.
    """
    crossing = steps.block[earlier] != steps.block[later]
    awaited, waiter = earlier[crossing], later[crossing]
    loader_may_fuse, may_fuse = fusable_reduces(steps)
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
    return Waits(waiter, awaited, publishes)


def one_after_another(steps: Ordered, rank: Ints) -> tuple[Ints, Ints]:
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


def fusable_reduces(steps: Ordered) -> tuple[Flags, Flags]:
    """The steps that the loader could fuse with the one before, and those where that is right."""
    adds = steps.type == ADD
    if not adds.any():
        return adds, adds
    place = steps.block, steps.dst_buffer, steps.dst_offset, steps.src_buffer
    alike = adds & shifted(adds, False) & ~changes(*place)
    apart = ~steps.writes_own_source
    return alike, alike & ~changes(steps.count) & apart & shifted(apart, False)


def _without_implied(steps: Ordered, rank: Ints, waiter: Ints, awaited: Ints) -> tuple[Ints, Ints]:
    """Drops the waits that program order and the other waits imply.

    Each threadblock has a clock: a bit for every step of its rank that it knows to have ended.
    """
    if not len(waiter):
        return waiter, awaited
    order = sort_order(steps.moment[waiter], -steps.moment[awaited])
    waiter, awaited = waiter[order], awaited[order]
    block_start = latest(changes(steps.block))[awaited]
    rank_start = latest(changes(rank))[awaited]
    last_wait = filled(len(steps), 0)
    np.maximum.at(last_wait, waiter, np.arange(1, len(waiter) + 1))
    waited = latest(last_wait > 0)[awaited]
    their_clock = np.where(waited >= block_start, last_wait[waited], 0)

    clocks = [0] * (int(steps.block[-1]) + 1)
    history, implied = [0], []
    columns = steps.block[waiter], their_clock, awaited - rank_start, block_start - rank_start
    for block, theirs, bit, first_bit in zip(*(c.tolist() for c in columns), strict=True):
        clock = clocks[block]
        if clock >> bit & 1:
            implied.append(len(history) - 1)
        else:
            clock = clocks[block] = clock | history[theirs] | (2 << bit) - (1 << first_bit)
        history.append(clock)
    kept = np.ones(len(waiter), dtype=bool)
    kept[implied] = False
    waiter, awaited = waiter[kept], awaited[kept]
    order = sort_order(waiter, steps.moment[awaited])
    return waiter[order], awaited[order]


_SENDS_PER_PASS = 8192


def exposed_sends(analysis: Analysis) -> tuple[Ints, Ints]:
    """Pairs of a send and an overwrite of its source that does not follow from the receive."""
    dependencies, remote = analysis.dependencies, analysis.moves.remote
    pairs = distinct(dependencies.sends_overwritten, dependencies.overwriters)
    send, writer = dependencies.sends_overwritten[pairs], dependencies.overwriters[pairs]
    transfers = np.flatnonzero(remote)
    earlier = np.concatenate([dependencies.earlier, 2 * transfers])
    later = np.concatenate([dependencies.later, 2 * transfers + 1])
    order = sort_order(later)
    earlier, later = earlier[order], later[order]
    exposed = []
    for start in range(0, len(send), _SENDS_PER_PASS):
        receives = (2 * send[start : start + _SENDS_PER_PASS] + 1).tolist()
        overwrites = (2 * writer[start : start + _SENDS_PER_PASS] + 1).tolist()
        follows: dict[int, int] = {}  # for each end, a bit for each of these receives before it
        for bit, receive in enumerate(receives):
            follows[receive] = follows.get(receive, 0) | 1 << bit
        edges = slice(*np.searchsorted(later, [receives[0], max(overwrites) + 1]))
        for first, second in zip(earlier[edges].tolist(), later[edges].tolist(), strict=True):
            if first in follows:
                known = follows.get(second)
                follows[second] = known | follows[first] if known else follows[first]
        exposed += [
            start + bit for bit, end in enumerate(overwrites) if not follows.get(end, 0) >> bit & 1
        ]
    return send[ints(exposed)], writer[ints(exposed)]


def barrier_steps(steps: Ordered, send: Ints, writer: Ints) -> Ints:
    """For each pair of steps, the first that can stand between them as a barrier, or -1."""
    block, moment, count = steps.block.tolist(), steps.moment.tolist(), steps.count.tolist()
    operands = [
        (steps.src_buffer.tolist(), steps.src_offset.tolist()),
        (steps.dst_buffer.tolist(), steps.dst_offset.tolist()),
    ]
    src_buffer, src_offset = operands[0]
    # The loader may make one operation of a run of reduces, so all of it must leave the source be.
    run_end = (earliest(np.append(~fusable_reduces(steps)[0][1:], True)) + 1).tolist()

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

    return ints([barrier(*pair) for pair in zip(send.tolist(), writer.tolist(), strict=True)])
