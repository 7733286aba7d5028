"""Predicted timelines in the Trace Event format, which Perfetto opens."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from msl.backends.executable import Executable
from msl.ir.dataflow import EDGE_KINDS, Dataflow
from msl.simulator.results import Timeline

_Event = dict[str, Any]


def trace_text(timelines: Sequence[tuple[Executable, Timeline]]) -> str:
    """A trace with a process for each rank of each file, and a thread for each threadblock."""
    events: list[_Event] = []
    calls = []
    first_process = 1
    flow_ids = itertools.count(1)  # Perfetto drops an arrow whose id is not a number
    for executable, timeline in timelines:
        signature = executable.signature
        dataflow = executable.dataflow()
        prefix = f"{executable.name}: " if len(timelines) > 1 else ""
        for rank in range(signature.ranks):
            events.append(_name_event("process", first_process + rank, 0, f"{prefix}rank {rank}"))
        events += _thread_names(dataflow, first_process)
        events += _slices(executable, dataflow, timeline, first_process, flow_ids)
        first_process += signature.ranks
        calls.append(
            {
                "file": executable.name,
                "bytes": timeline.bytes,
                "predicted_us": timeline.time_us,
                "limit": timeline.limit,
                "iterations": timeline.iterations,
                "shown_iterations": timeline.shown_iterations,
            }
        )
    trace = {
        "displayTimeUnit": "ns",
        "otherData": {"version": 1, "calls": calls},
        "traceEvents": events,
    }
    return json.dumps(trace, separators=(",", ":")) + "\n"


def _name_event(kind: str, process: int, thread: int, name: str) -> _Event:
    return {
        "ph": "M",
        "name": f"{kind}_name",
        "pid": process,
        "tid": thread,
        "args": {"name": name},
    }


def _thread_id(process: int, threadblock: int) -> int:
    """Perfetto takes thread ids to be unique across processes."""
    return process * 10_000 + threadblock


def _thread_names(dataflow: Dataflow, first_process: int) -> Iterator[_Event]:
    blocks = dataflow.threadblocks
    rows = zip(blocks.rank.tolist(), blocks.id.tolist(), dataflow.descriptions, strict=True)
    for rank, number, description in rows:
        process = first_process + rank
        name = f"threadblock {number}, {description}" if description else f"threadblock {number}"
        yield _name_event("thread", process, _thread_id(process, number), name)


def _slices(
    executable: Executable,
    dataflow: Dataflow,
    timeline: Timeline,
    first_process: int,
    flow_ids: Iterator[int],
) -> Iterator[_Event]:
    """A slice for each row of the timeline, and an arrow for each message that it receives."""
    operations = dataflow.operations
    process = (operations.rank + first_process).tolist()
    block_ids = dataflow.threadblocks.id[operations.threadblock].tolist()
    thread = list(map(_thread_id, process, block_ids))
    step, label, count = (c.tolist() for c in (operations.step, operations.label, operations.count))
    statements = operations.statement.tolist()
    lines = {each: str(dataflow.sites[each] or executable.site or "") for each in set(statements)}
    # Perfetto keeps whole nanoseconds. Rounding to those first means that neighbours never overlap.
    start, end = (
        (times * 1000).round().astype(int).tolist() for times in (timeline.start, timeline.end)
    )
    rows = list(zip(timeline.operation.tolist(), timeline.iteration.tolist(), strict=True))
    start_of = dict(zip(rows, start, strict=True))
    arriving = _edges_between_ranks(dataflow, timeline)
    critical = set(timeline.critical.tolist())

    def at(operation: int, nanoseconds: int) -> _Event:
        return {"pid": process[operation], "tid": thread[operation], "ts": nanoseconds / 1000}

    for row, (operation, iteration) in enumerate(rows):
        yield at(operation, start[row]) | {
            "ph": "X",
            "name": dataflow.labels[label[operation]],
            "cat": "critical" if row in critical else "step",
            "dur": (end[row] - start[row]) / 1000,
            "args": {
                "step": step[operation],
                "iteration": iteration,
                "chunks": count[operation],
                "line": lines[statements[operation]],
            },
        }
        for source, kind in arriving.get(operation, ()):
            if (source, iteration) not in start_of:  # it is outside the pipeline
                continue
            arrow = {"name": kind, "cat": kind, "id": next(flow_ids)}
            yield at(source, start_of[source, iteration]) | arrow | {"ph": "s"}
            yield at(operation, start[row]) | arrow | {"ph": "f", "bp": "e"}


def _edges_between_ranks(
    dataflow: Dataflow, timeline: Timeline
) -> dict[int, dict[tuple[int, str], None]]:
    """For each operation, the source and the kind of each edge that reaches it from a peer.

    Where the timeline shows several of the Dataflow's rows as one, the first stands for them all.
    """
    ranges = set(zip(timeline.operation.tolist(), timeline.last_operation.tolist(), strict=True))
    shown_as = {row: first for first, last in ranges for row in range(first, last + 1)}
    edges, rank = dataflow.edges, dataflow.operations.rank
    edges = edges.take(rank[edges.source] != rank[edges.target])
    arriving: dict[int, dict[tuple[int, str], None]] = defaultdict(dict)
    columns = edges.source.tolist(), edges.target.tolist(), edges.kind.tolist()
    for source, target, kind in zip(*columns, strict=True):
        if source in shown_as and target in shown_as:
            arriving[shown_as[target]][shown_as[source], EDGE_KINDS[kind]] = None
    return arriving
