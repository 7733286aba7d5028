"""The time of every operation in a call, and its critical path."""

import numpy as np

from msl.ir.columns import Floats, Ints, expand, ints, offsets, totals
from msl.ir.schedule import NOBODY, SENDS
from msl.simulator.limits import limiting_resource, link_loads
from msl.simulator.placed import Placed
from msl.simulator.results import Timeline
from msl.simulator.work import Task

_MOST_ROWS = 200_000
_MOST_ITERATIONS = 8
_SLACK = 1e-6


def timeline_of(placed: Placed, sender: Ints, size: int) -> Timeline:
    """For a call that does not hang."""
    operations, whole, time_us = placed.operations, placed.cut(size), placed.time(size)
    room = max(1, _MOST_ROWS // max(1, len(operations)))
    shown = min(whole.iterations, placed.timing.simulated_iterations, _MOST_ITERATIONS, room)
    cut = whole
    if shown < whole.iterations:
        cut = whole._replace(iterations=shown, last_chunk_bytes=whole.chunk_bytes)
    call, classes = placed.timing.call(cut), placed.lumped.class_of_block[operations.block]
    lengths = totals(operations.block, len(placed.schedule.blocks))
    position = expand(lengths)[1]
    iteration, operation = np.divmod(np.arange(shown * len(operations)), max(1, len(operations)))
    firsts = offsets(ints([len(times) for times in call.ends]))
    place = (firsts[classes] + position)[operation] + iteration * lengths[operations.block][
        operation
    ]
    launch = time_us - placed.timing.time(whole)
    start, end = (
        np.array([time for times in each for time in times])[place] + launch
        for each in (call.starts, call.ends)
    )
    return Timeline(
        bytes=size,
        time_us=time_us,
        limit=limiting_resource(placed, size),
        iterations=whole.iterations,
        shown_iterations=shown,
        operation=operation,
        iteration=iteration,
        start=start,
        end=end,
        critical=_CriticalPath(placed, sender, start, end, call.iterations).rows(),
        links=link_loads(placed, size),
    )


class _CriticalPath:
    """Walks back from the last operation to end, each time to what held the operation up."""

    def __init__(
        self,
        placed: Placed,
        sender: Ints,
        start: Floats,
        end: Floats,
        tasks: list[list[list[Task]]],
    ) -> None:
        self._placed, self._sender, self._start, self._end = placed, sender, start, end
        self._tasks = tasks
        self._firsts = offsets(totals(placed.operations.block, len(placed.schedule.blocks)))

    def rows(self) -> Ints:
        path: dict[int, None] = {}
        row = int(self._end.argmax()) if len(self._end) else NOBODY
        while row != NOBODY:
            path[row] = None
            row = next((cause for cause in self._causes(row) if cause not in path), NOBODY)
        return ints(list(reversed(path)))

    def _causes(self, row: int) -> list[int]:
        """The rows that may have held this one up, the likeliest first."""
        placed, operations, start, end = (
            self._placed,
            self._placed.operations,
            self._start,
            self._end,
        )
        iteration, op = divmod(row, len(operations))
        base, block = row - op, operations.block[op]
        first, last = self._firsts[block], self._firsts[block + 1] - 1
        waits = slice(*np.searchsorted(operations.wait_owner, [op, op + 1]))
        local: list[int] = (base + operations.wait_target[waits]).tolist()
        wait = placed.prices.calibration.wait * bool(local)
        if op > first or iteration:
            local.append(row - 1 if op > first else int(base - len(operations) + last))
        local.sort(key=lambda cause: -end[cause])
        ready = end[local[0]] + wait if local else start.min()
        task = self._tasks[iteration][placed.lumped.class_of_block[block]][op - first]
        if end[row] <= ready + sum(piece.busy for piece in task.pieces) + _SLACK:
            return local
        if self._sender[op] != NOBODY:
            return [int(base + self._sender[op]), *local]
        if SENDS[operations.type[op]] and start[row] > ready + _SLACK:
            return [*self._made_room(block, start[row]), *local]
        return local

    def _made_room(self, block: int, time: float) -> list[int]:
        """The receiver's last operation to begin before a blocked send could go on."""
        operations, receiver = self._placed.operations, self._placed.connections.downstream[block]
        own = np.arange(self._firsts[receiver], self._firsts[receiver + 1])
        rows = (np.arange(len(self._tasks))[:, None] * len(operations) + own).ravel()
        earlier: list[int] = rows[self._start[rows] < time][-1:].tolist()
        return earlier
