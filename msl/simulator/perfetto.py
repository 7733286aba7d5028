"""Writes timelines in the Trace Event format, which Perfetto and chrome://tracing open."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

from msl.ir.schedule import NOBODY, STEP_TYPES
from msl.loader.sources import Loaded
from msl.simulator.results import Timeline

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
