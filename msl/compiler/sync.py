"""The fewest waits that enforce the dependencies between threadblocks."""

from dataclasses import dataclass

import numpy as np

from msl.compiler.ordering import Ordered
from msl.ir.columns import Flags, Ints, changes, earliest, filled, latest, shifted, sort_order
from msl.ir.schedule import ADD
from msl.ir.targets import SAFE_REDUCE_RUN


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
