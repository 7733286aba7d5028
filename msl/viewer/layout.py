"""The column in which each operation is drawn, even in a file that cannot run."""

import numpy as np

from msl.ir.columns import Ints, changes, ints, latest, offsets, shifted, sort_order, totals
from msl.ir.dataflow import PROGRAM_ORDER_EDGE, WAIT_EDGE, Dataflow, EdgeTable
from msl.ir.schedule import NOBODY


def columns_of(dataflow: Dataflow) -> Ints:
    """For each operation, a number above those of all that it waits for, except in a cycle."""
    operations = dataflow.operations
    edges = dataflow.edges.take(dataflow.edges.kind != PROGRAM_ORDER_EDGE)
    layering = _Layering(
        lengths=totals(operations.threadblock, len(dataflow.threadblocks)),
        sources=np.where(edges.is_broken, NOBODY, edges.source),
        targets=_first_of_group(dataflow, edges)[edges.target],
    )
    return ints(layering.run())


def _first_of_group(dataflow: Dataflow, edges: EdgeTable) -> Ints:
    """For each operation, the first of the pure waits that lead up to it, or else itself.

    Giving all their edges to that first one keeps the group in adjacent columns.
    """
    operations = dataflow.operations
    only_waits = totals(dataflow.operands.operation, len(operations)) == 0
    only_waits[edges.source[edges.source != NOBODY]] = False
    only_waits[edges.target[edges.kind != WAIT_EDGE]] = False
    return latest(changes(operations.threadblock) | ~shifted(only_waits, False))


class _Layering:
    """A longest-path layering of operations, in which each threadblock keeps its own order.

    `lengths` has each threadblock's number of operations. A source of NOBODY is never placed.
    """

    def __init__(self, lengths: Ints, sources: Ints, targets: Ints) -> None:
        bounds = offsets(lengths).tolist()
        # Columns count from 1, so 0 means not placed. NOBODY indexes the extra last entry.
        self._column = [0] * (bounds[-1] + 1)
        self._sources: list[int] = sources[sort_order(targets)].tolist()
        self._first_source: list[int] = offsets(totals(targets, bounds[-1])).tolist()
        self._start: list[int] = bounds[:-1]
        self._stop: list[int] = bounds[1:]
        self._next = self._start[:]

    def run(self) -> list[int]:
        """Each operation's column."""
        blocked = self._advance(list(range(len(self._next))))
        while blocked:
            # All blocked threadblocks move at once, so that a symmetric deadlock looks symmetric.
            for block, column in [(block, self._next_column(block)) for block in blocked]:
                self._column[self._next[block]] = column
                self._next[block] += 1
            blocked = self._advance(blocked)
        return self._column[:-1]

    def _advance(self, blocks: list[int]) -> list[int]:
        """Places every operation whose sources are placed; returns the unfinished threadblocks."""
        ready, column = blocks[:], self._column
        sleepers: dict[int, list[int]] = {}
        while ready:
            block = ready.pop()
            while (operation := self._next[block]) < self._stop[block]:
                if missing := [each for each in self._sources_of(operation) if not column[each]]:
                    sleepers.setdefault(missing[0], []).append(block)
                    break
                column[operation] = self._next_column(block)
                self._next[block] += 1
                ready += sleepers.pop(operation, ())
        return [block for block in blocks if self._next[block] < self._stop[block]]

    def _next_column(self, block: int) -> int:
        operation = self._next[block]
        after = self._column[operation - 1] if operation > self._start[block] else 0
        for source in self._sources_of(operation):
            after = max(after, self._column[source])
        return after + 1

    def _sources_of(self, operation: int) -> list[int]:
        return self._sources[self._first_source[operation] : self._first_source[operation + 1]]
