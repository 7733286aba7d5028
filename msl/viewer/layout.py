"""What waits for what, even in a schedule that cannot run, and so where each step is drawn."""

from typing import NamedTuple

import numpy as np

from msl.backends.msccl.execution import connect
from msl.ir.columns import Flags, Ints, changes, filled, ints, offsets, shifted, sort_order, totals
from msl.ir.operations import Operations, fold
from msl.ir.schedule import NOBODY, RECEIVES, SENDS, Schedule


class Flow(NamedTuple):
    operations: Operations
    sender: Ints
    """For each operation that receives, the one that sends its message; otherwise NOBODY."""
    order: Ints
    """The operations that can end if FIFOs are unbounded, in an order in which they can."""
    column: Ints
    """For each step, a number above those of all it waits for, except in a cycle."""
    stuck: Flags
    """The steps that never run."""


def flow_of(schedule: Schedule) -> Flow:
    operations = fold(schedule)
    sender = _senders(schedule, operations)
    starts = schedule.first_steps()[operations.block]
    follows = np.where(changes(operations.block), starts, shifted(operations.last_step, 0) + 1)
    walk = _Walk(schedule, operations, sender, operations.last_step + 1 - follows)
    order = ints(walk.run())
    walk.break_cycles()

    # A `nop` stands just before the operation that it hands its wait to, or after the last one.
    block, step = schedule.block_of_steps(), np.arange(len(schedule.steps))
    owners = np.append(operations.block, NOBODY)
    owner = np.searchsorted(operations.last_step, step)
    owner -= owners[owner] != block
    owned = owners[owner] == block
    column = ints(walk.end)[owner] - 1 + step - np.append(operations.last_step, 0)[owner]
    runs = np.zeros(len(operations) + 1, dtype=bool)
    runs[order] = True
    column = np.where(owned, column, step - schedule.first_steps()[block])
    return Flow(operations, sender, order, column, owned & ~runs[owner])


def _senders(schedule: Schedule, operations: Operations) -> Ints:
    """The n-th send of a connection meets its n-th receive, as far as both go."""
    upstream, downstream = connect(schedule)
    sends = np.flatnonzero(SENDS[operations.type] & (operations.count > 0))
    receives = np.flatnonzero(RECEIVES[operations.type] & (operations.count > 0))
    first_send, first_receive = (
        offsets(totals(operations.block[rows], len(schedule.blocks))) for rows in (sends, receives)
    )
    own = operations.block[receives]
    source = upstream[own]
    nth = first_send[source] + np.arange(len(receives)) - first_receive[own]
    met = (source != NOBODY) & (downstream[source] == own) & (nth < first_send[source + 1])
    sender = filled(len(operations), NOBODY)
    sender[receives[met]] = sends[nth[met]]
    return sender


class _Walk:
    """Gives each operation `width` columns after those of everything that it needs."""

    def __init__(self, schedule: Schedule, operations: Operations, sender: Ints, width: Ints):
        count = operations.count
        receives = np.flatnonzero(RECEIVES[operations.type] & (count > 0))
        source = sender[receives]
        source = np.where(count[source] == count[receives], source, NOBODY)
        owner = np.concatenate([operations.wait_owner, receives])
        needs = np.concatenate([operations.wait_target, source])
        bounds = np.searchsorted(operations.block, np.arange(len(schedule.blocks) + 1))
        self.end = [0] * (len(operations) + 1)
        """The column after each operation; 0 until it is placed, and always for NOBODY."""
        self._needs: list[int] = needs[sort_order(owner)].tolist()
        self._first_need: list[int] = offsets(totals(owner, len(operations))).tolist()
        self._width: list[int] = width.tolist()
        self._start: list[int] = bounds[:-1].tolist()
        self._stop: list[int] = bounds[1:].tolist()
        self._next = self._start[:]
        self._ready = list(range(len(self._next)))

    def run(self) -> list[int]:
        """Places what can be placed, and returns those operations in order."""
        order, ready, end = [], self._ready[:], self.end
        sleepers: dict[int, list[int]] = {}
        while ready:
            block = ready.pop()
            while (op := self._next[block]) < self._stop[block]:
                needs = self._needs[self._first_need[op] : self._first_need[op + 1]]
                if missing := [need for need in needs if not end[need]]:
                    sleepers.setdefault(missing[0], []).append(block)
                    break
                end[op] = self._end_of_next(block)
                self._next[block] += 1
                order.append(op)
                ready += sleepers.pop(op, ())
        self._ready = [block for block in self._ready if self._next[block] < self._stop[block]]
        return order

    def break_cycles(self) -> None:
        """Moves all stuck threadblocks on at once, so that a symmetric deadlock is drawn so."""
        while self._ready:
            for block, end in [(block, self._end_of_next(block)) for block in self._ready]:
                self.end[self._next[block]] = end
                self._next[block] += 1
            self.run()

    def _end_of_next(self, block: int) -> int:
        op: int = self._next[block]
        begin = self.end[op - 1] if op > self._start[block] else 0
        for need in self._needs[self._first_need[op] : self._first_need[op + 1]]:
            begin = max(begin, self.end[need])
        return begin + self._width[op]
