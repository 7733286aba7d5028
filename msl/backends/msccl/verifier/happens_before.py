"""Whether one operation is certain to come before another of the same rank.

Only program order, waits and messages count. A full FIFO orders nothing, as it is not full at
every size.
"""

from functools import cached_property
from itertools import islice

import numpy as np

from msl.backends.msccl.verifier.deadlock import Execution
from msl.ir.columns import (
    Column,
    Flags,
    Ints,
    changes,
    each_row,
    grouped,
    latest,
    sort_order,
    totals,
)
from msl.ir.schedule import NOBODY

_CLOCK_ENTRIES = 1 << 26
"""Bounds the memory of the clocks that follow messages."""


class HappensBefore:
    """The happens-before relation of an execution, queried for many pairs at once."""

    def __init__(self, execution: Execution) -> None:
        self._execution = execution
        self._block = execution.operations.block

    def within_rank(self, first: Ints, second: Ints) -> Flags:
        """Whether each `first` precedes its `second` by program order and waits alone.

        That settles nearly every pair.
        What is known to have ended is a set, with a bit for each operation of the rank. Each wait
        gives a new set, and an operation starts with the last one of its threadblock.
        """
        execution, operations, block = self._execution, self._execution.operations, self._block
        holds: Flags = (block[first] == block[second]) & (first < second)
        rest = np.flatnonzero(block[first] != block[second])
        if len(rest):
            holds[rest] = self._by_one_wait(first[rest], second[rest])
            rest = rest[~holds[rest]]
        if not len(rest):
            return holds
        rank = execution.schedule.blocks.rank[block]
        block_start = latest(changes(block))
        bit = np.arange(len(rank)) - latest(changes(rank))
        owner, target = operations.wait_owner, operations.wait_target
        set_of = np.searchsorted(owner, np.arange(len(rank)), side="right")  # wait w gives w + 1
        set_of[np.append(NOBODY, owner)[set_of] < block_start] = 0
        wait = np.arange(len(owner))
        before = np.where(changes(block[owner]), 0, wait)
        is_asked = totals(rank[second[rest]], execution.schedule.ranks) > 0
        order = np.flatnonzero(is_asked[rank[owner]])
        order = order[sort_order(rank[owner[order]], execution.time[owner[order]])]
        columns = wait + 1, before, set_of[target], bit[block_start[target]], bit[target] + 1
        waits = each_row(*(column[order] for column in columns))
        rest = rest[sort_order(rank[second[rest]])]
        pairs = each_row(set_of[second[rest]], bit[first[rest]])

        answers = []
        ranks = execution.schedule.ranks
        for wait_count, pair_count in zip(
            totals(rank[owner[order]], ranks).tolist(),
            totals(rank[second[rest]], ranks).tolist(),
            strict=True,
        ):
            sets = {0: 0}
            for new, own, theirs, low, high in islice(waits, wait_count):
                sets[new] = sets[own] | sets[theirs] | (1 << high) - (1 << low)
            answers += [sets[known] >> index & 1 for known, index in islice(pairs, pair_count)]
        holds[rest] = answers
        return holds

    def _by_one_wait(self, first: Ints, second: Ints) -> Flags:
        """Whether each `second` follows a wait of its block for `first`, or for a later step."""
        operations, block = self._execution.operations, self._block
        if not len(operations.wait_owner):
            return np.zeros(len(first), dtype=bool)
        waits = block[operations.wait_target] * len(block) + operations.wait_owner
        order = sort_order(waits)
        asked = block[first] * len(block) + second
        wait = order[np.searchsorted(waits[order], asked, side="right") - 1]
        owner, target = operations.wait_owner[wait], operations.wait_target[wait]
        holds: Flags = (block[owner] == block[second]) & (owner <= second)
        holds &= (block[target] == block[first]) & (first <= target)
        return holds

    def through_messages(self, first: Ints, second: Ints) -> Flags:
        """Whether each `first`, on any rank, precedes its `second` by any path."""
        holds = np.zeros(len(first), dtype=bool)
        if len(first):
            column, watched = grouped(self._block[first])
            width = max(16, _CLOCK_ENTRIES // self._max_clocks())
            for low in range(0, len(watched), width):
                rows = np.flatnonzero((low <= column) & (column < low + width))
                holds[rows] = self._follow(first[rows], second[rows], column[rows] - low)
        return holds

    @cached_property
    def _edges(self) -> tuple[Ints, Ints]:
        """The happens-before edges of messages and waits, as (sources, targets).

        They are sorted by the target's position in the execution order.
        """
        execution, operations = self._execution, self._execution.operations
        receives = np.flatnonzero(execution.sender != NOBODY)
        sources = np.concatenate([execution.sender[receives], operations.wait_target])
        targets = np.concatenate([receives, operations.wait_owner])
        order = sort_order(execution.time[targets])
        return sources[order], targets[order]

    def _max_clocks(self) -> int:
        """A bound on the clocks alive at once: one for each block, and one for each open edge."""
        opens, closes = (totals(self._execution.time[end], len(self._block)) for end in self._edges)
        return len(self._execution.schedule.blocks) + int(np.cumsum(opens - closes).max())

    def _follow(self, first: Ints, second: Ints, column: Ints) -> list[bool]:
        """Answers by vector clocks, with an entry for each threadblock of `first`.

        An entry is the last operation of that threadblock that is known to have ended.
        """
        execution = self._execution
        edge_source, edge_target = self._edges
        column_of = dict(zip(self._block[first].tolist(), column.tolist(), strict=True))
        start, end = execution.time[first].min(), execution.time[second].max() + 1
        window = execution.order[start:end]
        inside = (execution.time[edge_source] >= start) & (execution.time[edge_target] < end)
        sources = iter(edge_source[inside].tolist())
        source_counts = totals(edge_target[inside], len(self._block))[window]
        open_edges = totals(edge_source[inside], len(self._block)).tolist()
        queries: dict[int, list[int]] = {}
        for row, op in enumerate(second.tolist()):
            queries.setdefault(op, []).append(row)

        blank = np.full(len(column_of), NOBODY, dtype=np.int32)
        of_block: dict[int, Column] = {}
        of_operation: dict[int, Column] = {}
        answers = [False] * len(first)
        columns = window, self._block[window], source_counts
        for op, block, source_count in each_row(*columns):
            clock = of_block.get(block, blank)
            for source in islice(sources, source_count):
                open_edges[source] -= 1
                theirs = of_operation[source] if open_edges[source] else of_operation.pop(source)
                if theirs is not blank:
                    clock = theirs if clock is blank else np.maximum(clock, theirs)
            of_block[block] = clock
            for row in queries.get(op, ()):
                answers[row] = clock[column[row]] >= first[row]
            if open_edges[op]:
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
