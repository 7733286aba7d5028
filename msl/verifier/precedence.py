"""Whether one operation is certain to come before another of the same rank.

Only program order, waits and messages count. A full FIFO orders nothing, as it is not full at
every size.
"""

from functools import cached_property

import numpy as np

from msl.ir.columns import Flags, Ints, changes, grouped, ints, latest, sort_order
from msl.ir.schedule import NOBODY, SENDS
from msl.verifier.progress import Execution

_CLOCK_ENTRIES = 1 << 26
"""Bounds the memory of the clocks that follow messages."""


class Precedence:
    def __init__(self, execution: Execution) -> None:
        self._execution = execution
        self._block = execution.operations.block

    def within_rank(self, first: Ints, second: Ints) -> Flags:
        """By program order and waits alone, which settles nearly every pair."""
        holds = np.logical_and(self._block[first] == self._block[second], first < second)
        rest = np.flatnonzero(self._block[first] != self._block[second])
        if len(rest):
            bit, state_of, states = self._knowledge
            pairs = zip(state_of[second[rest]].tolist(), bit[first[rest]].tolist(), strict=True)
            holds[rest] = [states[state] >> index & 1 for state, index in pairs]
        return holds

    @cached_property
    def _knowledge(self) -> tuple[Ints, Ints, list[int]]:
        """Each operation's bit within its rank, and for each the set that has ended at its start."""
        execution, operations = self._execution, self._execution.operations
        rank = execution.schedule.blocks.rank[self._block]
        bit = np.arange(len(rank)) - latest(changes(rank))
        block_start = latest(changes(self._block))
        # Wait w, in step order, gives state w + 1; an operation starts in its block's last state.
        owner, target = operations.wait_owner, operations.wait_target
        state_of = np.searchsorted(owner, np.arange(len(rank)), side="right")
        state_of[np.append(NOBODY, owner)[state_of] < block_start] = 0
        wait = np.arange(len(owner))
        before = np.where(changes(self._block[owner]), 0, wait)
        order = sort_order(execution.time[owner])
        columns = wait + 1, before, state_of[target], bit[block_start[target]], bit[target] + 1
        states = [0] * (len(owner) + 1)
        for new, own, theirs, low, high in zip(*(c[order].tolist() for c in columns), strict=True):
            states[new] = states[own] | states[theirs] | (1 << high) - (1 << low)
        return bit, state_of, states

    def through_messages(self, first: Ints, second: Ints) -> Flags:
        """By any path. `first` may be on any rank."""
        holds = np.zeros(len(first), dtype=bool)
        if len(first):
            column, watched = grouped(self._block[first])
            width = max(16, _CLOCK_ENTRIES // len(self._block))
            for low in range(0, len(watched), width):
                rows = np.flatnonzero((low <= column) & (column < low + width))
                holds[rows] = self._follow(first[rows], second[rows], column[rows] - low)
        return holds

    def _follow(self, first: Ints, second: Ints, column: Ints) -> Flags:
        """Vector clocks over the blocks of `first`: the last operation of each that is behind us."""
        execution, operations = self._execution, self._execution.operations
        column_of = dict(zip(self._block[first].tolist(), column.tolist(), strict=True))
        window = execution.order[execution.time[first].min() : execution.time[second].max() + 1]
        waits: dict[int, list[int]] = {}
        for owner, target in zip(
            operations.wait_owner.tolist(), operations.wait_target.tolist(), strict=True
        ):
            waits.setdefault(owner, []).append(target)
        is_heard = SENDS[operations.type]
        is_heard[operations.wait_target] = is_heard[second] = True

        blank = np.full(len(column_of), NOBODY, dtype=np.int32)
        of_block: dict[int, np.ndarray] = {}
        of_operation: dict[int, np.ndarray] = {}
        columns = window, self._block[window], execution.sender[window], is_heard[window]
        for op, block, sender, heard in zip(*(c.tolist() for c in columns), strict=True):
            clock = of_block.get(block, blank)
            for source in (sender, *waits.get(op, ())):
                if (theirs := of_operation.get(source, blank)) is not blank:
                    clock = theirs if clock is blank else np.maximum(clock, theirs)
            of_block[block] = clock
            if heard and block in column_of:
                clock = clock.copy()
                clock[column_of[block]] = op
            if heard:
                of_operation[op] = clock
        pairs = zip(second.tolist(), column.tolist(), strict=True)
        return ints([of_operation.get(op, blank)[index] for op, index in pairs]) >= first

    def in_one_chain(self, first: Ints, second: Ints) -> Flags:
        """Whether both are hops of one fused chain, and so overlap in time, piece by piece."""
        sender = self._execution.sender
        head = np.where(sender == NOBODY, np.arange(len(sender)), sender)
        for _ in range(len(sender).bit_length()):
            head = head[head]
        return np.equal(head[first], head[second])
