"""Whether one operation is certain to come before another of the same rank.

Only program order, waits and messages count. A full FIFO orders nothing, as it is not full at
every size.
"""

from functools import cached_property
from itertools import islice

import numpy as np

from msl.backends.msccl.verifier.deadlock import Execution
from msl.ir.columns import Column, Flags, Ints, changes, grouped, latest, sort_order, totals
from msl.ir.schedule import NOBODY

_CLOCK_ENTRIES = 1 << 26
"""Bounds the memory of the clocks that follow messages."""


class HappensBefore:
    def __init__(self, execution: Execution) -> None:
        self._execution = execution
        self._block = execution.operations.block

    def within_rank(self, first: Ints, second: Ints) -> Flags:
        """By program order and waits alone, which settles nearly every pair.

        What is known to have ended is a set, with a bit for each operation of the rank. Each wait
        gives a new set, and an operation starts with the last one of its threadblock.
        """
        execution, operations, block = self._execution, self._execution.operations, self._block
        holds: Flags = (block[first] == block[second]) & (first < second)
        rest = np.flatnonzero(block[first] != block[second])
        if not len(rest):
            return holds
        rank, block_start = execution.schedule.blocks.rank[block], latest(changes(block))
        bit = np.arange(len(rank)) - latest(changes(rank))
        owner, target = operations.wait_owner, operations.wait_target
        set_of = np.searchsorted(owner, np.arange(len(rank)), side="right")  # wait w gives w + 1
        set_of[np.append(NOBODY, owner)[set_of] < block_start] = 0
        wait = np.arange(len(owner))
        before = np.where(changes(block[owner]), 0, wait)
        order = sort_order(rank[owner], execution.time[owner])
        columns = wait + 1, before, set_of[target], bit[block_start[target]], bit[target] + 1
        waits = zip(*(column[order].tolist() for column in columns), strict=True)
        rest = rest[sort_order(rank[second[rest]])]
        pairs = zip(set_of[second[rest]].tolist(), bit[first[rest]].tolist(), strict=True)

        answers = []
        ranks = execution.schedule.ranks
        for wait_count, pair_count in zip(
            totals(rank[owner], ranks).tolist(),
            totals(rank[second[rest]], ranks).tolist(),
            strict=True,
        ):
            sets = {0: 0}
            for new, own, theirs, low, high in islice(waits, wait_count):
                sets[new] = sets[own] | sets[theirs] | (1 << high) - (1 << low)
            answers += [sets[known] >> index & 1 for known, index in islice(pairs, pair_count)]
        holds[rest] = answers
        return holds

    def through_messages(self, first: Ints, second: Ints) -> Flags:
        """By any path. `first` may be on any rank."""
        holds = np.zeros(len(first), dtype=bool)
        if len(first):
            column, watched = grouped(self._block[first])
            width = max(16, _CLOCK_ENTRIES // self._most_clocks())
            for low in range(0, len(watched), width):
                rows = np.flatnonzero((low <= column) & (column < low + width))
                holds[rows] = self._follow(first[rows], second[rows], column[rows] - low)
        return holds

    @cached_property
    def _edges(self) -> tuple[Ints, Ints]:
        """Each message and wait, as the operation heard and its hearer, in the hearer's time."""
        execution, operations = self._execution, self._execution.operations
        receives = np.flatnonzero(execution.sender != NOBODY)
        heard = np.concatenate([execution.sender[receives], operations.wait_target])
        hearer = np.concatenate([receives, operations.wait_owner])
        order = sort_order(execution.time[hearer])
        return heard[order], hearer[order]

    def _most_clocks(self) -> int:
        """A bound on the clocks alive at once: one for each block, and one for each open edge."""
        opens, closes = (totals(self._execution.time[end], len(self._block)) for end in self._edges)
        return len(self._execution.schedule.blocks) + int(np.cumsum(opens - closes).max())

    def _follow(self, first: Ints, second: Ints, column: Ints) -> list[bool]:
        """Vector clocks over the blocks of `first`: the last finished operation of each."""
        execution, (heard, hearer) = self._execution, self._edges
        column_of = dict(zip(self._block[first].tolist(), column.tolist(), strict=True))
        start, end = execution.time[first].min(), execution.time[second].max() + 1
        window = execution.order[start:end]
        inside = (execution.time[heard] >= start) & (execution.time[hearer] < end)
        sources = iter(heard[inside].tolist())
        source_counts = totals(hearer[inside], len(self._block))[window]
        listeners = totals(heard[inside], len(self._block)).tolist()
        questions: dict[int, list[int]] = {}
        for row, op in enumerate(second.tolist()):
            questions.setdefault(op, []).append(row)

        blank = np.full(len(column_of), NOBODY, dtype=np.int32)
        of_block: dict[int, Column] = {}
        of_operation: dict[int, Column] = {}
        answers, columns = [False] * len(first), (window, self._block[window], source_counts)
        for op, block, source_count in zip(*(c.tolist() for c in columns), strict=True):
            clock = of_block.get(block, blank)
            for source in islice(sources, source_count):
                listeners[source] -= 1
                theirs = of_operation[source] if listeners[source] else of_operation.pop(source)
                if theirs is not blank:
                    clock = theirs if clock is blank else np.maximum(clock, theirs)
            of_block[block] = clock
            for row in questions.get(op, ()):
                answers[row] = clock[column[row]] >= first[row]
            if listeners[op]:
                if block in column_of:
                    clock = clock.copy()
                    clock[column_of[block]] = op
                of_operation[op] = clock
        return answers

    def in_one_chain(self, first: Ints, second: Ints) -> Flags:
        """Whether both are hops of one fused chain, and so overlap in time, piece by piece."""
        sender = self._execution.sender
        head = np.where(sender == NOBODY, np.arange(len(sender)), sender)
        for _ in range(len(sender).bit_length()):
            head = head[head]
        return np.equal(head[first], head[second])
