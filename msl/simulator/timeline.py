"""The time of every operation in a call, what limits the call, and the trace for Perfetto."""

import itertools
import json
from collections.abc import Iterator, Sequence
from math import inf
from typing import Any

import numpy as np

from msl.diagnostics import plural
from msl.ir.columns import Floats, Ints, expand, ints, offsets, totals
from msl.ir.schedule import NOBODY, SENDS, STEP_TYPES
from msl.loader.sources import Loaded
from msl.simulator.fifo import Placed, Task
from msl.simulator.results import LinkLoad, Timeline
from msl.support.units import short_figure
from msl.topology.topology import Device, Vertex

_FULL = 0.8
"""The share of the time from which a wire counts as the limit, whatever else is slow."""


def link_loads(placed: Placed, size: int) -> tuple[LinkLoad, ...]:
    """Every wire that carries data, the busiest first."""
    routes, operations = placed.routes, placed.operations
    sent = totals(operations.block, len(routes.latency), operations.count * SENDS[operations.type])
    chunks = totals(routes.wire, len(routes.wires), sent[routes.block]).tolist()
    flows = totals(routes.wire, len(routes.wires)).tolist()
    chunk_bytes, time = size / placed.chunks_in_size, placed.time(size)
    loads = [
        LinkLoad(
            wire.tail,
            wire.head,
            count * chunk_bytes,
            count
            * chunk_bytes
            / placed.prices.capacity(wire.bandwidth, wire.kind == "network")
            / time,
            crossing,
        )
        for wire, count, crossing in zip(routes.wires, chunks, flows, strict=True)
    ]
    return tuple(sorted(loads, key=lambda load: -load.busy))


def limiting_resource(placed: Placed, size: int) -> str:
    """Found by asking what the call would take without each resource's cost."""
    if (time := placed.time(size)) == inf:
        cause = (
            placed.other_hang(size) or "threadblocks wait for each other; `mslc verify` shows which"
        )
        return f"hangs: {cause}"
    prices = placed.prices
    if time <= prices.calibration.least_call:
        return f"launch-bound: the host issues a call every {short_figure(time)} us"
    if prices.costs.launch >= time / 2:
        launch = f"{prices.protocol} takes {short_figure(prices.costs.launch)} us to start"
        least = min(each.launch for each in prices.calibration.protocols.values())
        return f"launch-bound: {launch}" + "; use another protocol" * (
            least < prices.costs.launch / 2
        )
    empty = placed.time(1)
    if empty >= 0.6 * time:
        advice = "fewer hops" if placed.schedule.protocol == "LL" else "LL or fewer hops"
        return f"latency-bound: an empty call takes {short_figure(empty)} us; {advice} would help"
    busiest = next(iter(link_loads(placed, size)), None)
    if busiest and (busiest.busy >= _FULL or _is_mostly_sharing(placed, size)):
        load = f"{plural(busiest.flows, 'flow')}, and is full {busiest.busy:.0%} of the time"
        return f"link-bound: {wire_name(busiest.tail, busiest.head)} carries {load}"
    has_room = (
        2 * placed.peak_threadblocks <= min(placed.resident_blocks, placed.target.max_threadblocks)
        and 2 * placed.schedule.channels <= placed.target.channels
    )
    if has_room:
        return "threadblock-bound: more instances would help"
    remedy = "" if placed.schedule.protocol == "Simple" else "; Simple moves more in each"
    return f"threadblock-bound: there is no room for twice the instances{remedy}"


def _is_mostly_sharing(placed: Placed, size: int) -> bool:
    """Whether sharing wires adds more than the threadblocks' own work. It takes a second run."""
    unshared = placed.prices.call(placed.unshared.time(placed.cut(size)))
    return placed.time(size) - unshared >= unshared - placed.time(1)


def wire_name(tail: Vertex, head: Vertex) -> str:
    for end in tail, head:
        if isinstance(end, Device) and end.kind == "nic":
            return str(end)
    start, finish = (f"GPU {end}" if isinstance(end, int) else str(end) for end in (tail, head))
    return f"the link from {start} to {finish}"


_MAX_ROWS = 200_000
_MAX_ITERATIONS = 8
_SLACK = 1e-6


def timeline_of(placed: Placed, sender: Ints, size: int) -> Timeline:
    """For a call that does not hang."""
    operations, whole, time_us = placed.operations, placed.cut(size), placed.time(size)
    room = max(1, _MAX_ROWS // max(1, len(operations)))
    shown = min(whole.iterations, placed.timing.simulated_iterations, _MAX_ITERATIONS, room)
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


_Event = dict[str, Any]


def trace_text(timelines: Sequence[tuple[Loaded, Timeline]]) -> str:
    """A process for each rank of each file, and a thread for each threadblock."""
    events: list[_Event] = []
    first_process = 1
    flow_ids = itertools.count(1)  # Perfetto drops an arrow whose id is not a number
    for loaded, timeline in timelines:
        prefix = f"{loaded.name}: " * (len(timelines) > 1)
        events += _names(loaded, first_process, prefix)
        events += _slices(loaded, timeline, first_process, flow_ids)
        first_process += loaded.schedule.ranks
    about = [
        {"file": loaded.name, "bytes": t.bytes, "predicted_us": t.time_us, "limit": t.limit}
        | {"iterations": t.iterations, "shown_iterations": t.shown_iterations}
        for loaded, t in timelines
    ]
    trace = {
        "displayTimeUnit": "ns",
        "otherData": {"version": 1, "calls": about},
        "traceEvents": events,
    }
    return json.dumps(trace, separators=(",", ":")) + "\n"


def _names(loaded: Loaded, first_process: int, prefix: str) -> Iterator[_Event]:
    def named(kind: str, process: int, thread: int, name: str) -> _Event:
        return {
            "ph": "M",
            "name": f"{kind}_name",
            "pid": process,
            "tid": thread,
            "args": {"name": name},
        }

    for rank in range(loaded.schedule.ranks):
        yield named("process", first_process + rank, 0, f"{prefix}rank {rank}")
    blocks = loaded.schedule.blocks
    columns = blocks.rank, blocks.id, blocks.recv_peer, blocks.send_peer, blocks.channel
    for rank, number, recv, send, channel in zip(*(c.tolist() for c in columns), strict=True):
        peers = [f"{way} {peer}" for way, peer in (("from", recv), ("to", send)) if peer != NOBODY]
        name = ", ".join([f"threadblock {number}", f"channel {channel}", *peers])
        yield named("thread", first_process + rank, _thread(first_process + rank, number), name)


def _slices(
    loaded: Loaded, timeline: Timeline, first_process: int, flow_ids: Iterator[int]
) -> Iterator[_Event]:
    schedule, execution = loaded.schedule, loaded.execution()
    operations, critical = execution.operations, set(timeline.critical.tolist())
    process = (schedule.blocks.rank[operations.block] + first_process).tolist()
    thread = list(map(_thread, process, schedule.blocks.id[operations.block].tolist()))
    position = (operations.first_step - schedule.first_steps()[operations.block]).tolist()
    kind, count, sender = (
        operations.type.tolist(),
        operations.count.tolist(),
        execution.sender.tolist(),
    )
    sites = [str(schedule.site_of(step) or "") for step in operations.first_step.tolist()]
    # Whole nanoseconds, which is what Perfetto keeps, so that neighbours never overlap.
    start, end = (
        (times * 1000).round().astype(int).tolist() for times in (timeline.start, timeline.end)
    )

    def at(op: int, nanoseconds: int) -> _Event:
        return {"pid": process[op], "tid": thread[op], "ts": nanoseconds / 1000}

    rows = zip(timeline.operation.tolist(), timeline.iteration.tolist(), strict=True)
    for row, (op, iteration) in enumerate(rows):
        details = {
            "step": position[op],
            "iteration": iteration,
            "chunks": count[op],
            "line": sites[op],
        }
        yield at(op, start[row]) | {
            "ph": "X",
            "name": STEP_TYPES[kind[op]],
            "cat": "critical" if row in critical else "step",
            "dur": (end[row] - start[row]) / 1000,
            "args": details,
        }
        if sender[op] != NOBODY:
            message = {"name": "message", "cat": "message", "id": next(flow_ids)}
            yield at(sender[op], start[row - op + sender[op]]) | message | {"ph": "s"}
            yield at(op, start[row]) | message | {"ph": "f", "bp": "e"}


def _thread(process: int, threadblock: int) -> int:
    """Perfetto takes thread ids to be unique across processes."""
    return process * 10_000 + threadblock
