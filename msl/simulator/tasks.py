"""A one-sided call as lanes of tasks, and its reduction to the lanes that keep different times.

A lane runs its tasks in order: it is a threadblock, or the requests that one makes of the proxy.
Tasks affect each other only through counters, which they raise and wait for, and through the wires
that they share. Signals, semaphores, barriers and ranges of packets are all counters.
"""

from collections import Counter
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np

from msl.ir.columns import Ints, Table, expand, grouped, ints, offsets, totals
from msl.simulator.symmetry import _hash_groups, _hash_rows, _numbered
from msl.topology.topology import Wire

IMMEDIATE, LOCAL_STORE, LOCAL_SYNC, PEER_STORE, NETWORK, COPY_ENGINE = range(6)
"""The ways in which a counter's raise reaches those that wait for it."""

_Hashes = np.ndarray[Any, np.dtype[np.uint64]]


class Delay(NamedTuple):
    """How a raise travels, and the latency of the wires on its way."""

    way: int
    wire_latency: float = 0.0


class Pipeline(NamedTuple):
    """A loop that moves `unit_bytes` in each pass, until it has moved `chunks` chunks."""

    position: int
    unit_bytes: int
    chunks: int

    def passes(self, chunk_bytes: int) -> int:
        return -(-self.chunks * chunk_bytes // self.unit_bytes)


class Work(NamedTuple):
    """What a task does, at any size: `entries` transfers in turn, each of `chunks` chunks.

    The reads and the writes are those of one transfer.
    """

    pipeline: Pipeline | None = None
    begins_operation: bool = True
    is_fenced: bool = False
    requests: int = 0
    """What it asks of the proxy; only a task in a lane of requests has any."""
    chunks: float = 0.0
    entries: int = 1
    local_reads: int = 0
    remote_reads: int = 0
    remote_writes: int = 0
    read_latency: float = 0.0
    """That of the wires to the farthest peer that it reads."""
    has_packets: bool = False
    uses_switch: bool = False
    leaves_node: bool = False
    changes_rail: bool = False
    """Whether any of its requests goes to a NIC that has another place in its node."""

    def bytes_in_pass(self, chunk_bytes: int, number: int) -> float:
        """The payload of one transfer. Packet operations do everything in each pass."""
        whole = self.chunks * chunk_bytes
        if self.pipeline is None or self.has_packets:
            return whole
        unit = self.pipeline.unit_bytes
        return max(0.0, min(whole - number * unit, unit))

    def passes(self, chunk_bytes: int) -> int:
        return self.pipeline.passes(chunk_bytes) if self.pipeline else 1

    def bytes_in_call(self, chunk_bytes: int) -> float:
        whole, passes = self.chunks * chunk_bytes, self.passes(chunk_bytes)
        if self.pipeline is None or self.has_packets:
            return whole * passes
        return min(whole, passes * self.pipeline.unit_bytes)


@dataclass
class Raises(Table):
    """Each raise of a counter by a task. `delay` indexes the graph's delays.

    If it `streams`, the first packets leave when the task begins.
    """

    task: Ints
    counter: Ints
    delay: Ints
    streams: Ints


@dataclass
class Waits(Table):
    """Each wait of a task for `amount` more raises of a counter; 0 is for the first raise.

    If it `streams`, the task begins with the first packets, and only its end awaits the last.
    """

    task: Ints
    counter: Ints
    amount: Ints
    streams: Ints


@dataclass
class Flows(Table):
    """A row for each wire that each of a task's transfers crosses."""

    task: Ints
    wire: Ints


class TaskGraph(NamedTuple):
    """One call, at any size. The tasks of a lane are consecutive."""

    lane: Ints
    work: Ints
    """For each task, an index of `works`."""
    works: list[Work]
    delays: list[Delay]
    initial_counts: Ints
    raises: Raises
    waits: Waits
    flows: Flows
    wires: list[Wire | None]
    """None is a rank's proxy, which requests share as transfers share a wire."""


class TaskClass(NamedTuple):
    """A task that every lane of a class runs. Its counters are classes too."""

    work: Work
    raises: list[tuple[int, int, Delay, bool]]
    """The counter, how many tasks of the class raise it, the delay, and whether it streams."""
    waits: list[tuple[int, int, bool]]
    """The counter, the amount, and whether it streams."""


class SharedWire(NamedTuple):
    """Wires that carry the same traffic at the same times."""

    example: Wire | None
    flows: tuple[tuple[int, int], ...]
    """Each class of tasks that crosses one such wire, and how many of its transfers do."""


class LumpedGraph(NamedTuple):
    """A TaskGraph reduced to its classes of lanes, counters and wires."""

    tasks: list[TaskClass]
    lanes: list[list[tuple[Pipeline | None, list[int]]]]
    """Each lane's tasks, in runs that are in one pipeline or in none."""
    lane_of_task: list[int]
    initial_counts: list[int]
    wires: list[SharedWire]


def lump(graph: TaskGraph) -> LumpedGraph:
    """Finds the lanes that keep exact time with each other, by colour refinement."""
    return _quotient(graph, *_refine(graph))


def unlumped(graph: TaskGraph) -> LumpedGraph:
    """The graph with a class for each lane, so that tasks keep their numbers."""
    counts = _lane_count(graph), len(graph.initial_counts), len(graph.wires)
    return _quotient(graph, *map(np.arange, counts))


def _lane_count(graph: TaskGraph) -> int:
    return int(graph.lane.max(initial=-1)) + 1


def _refine(graph: TaskGraph) -> tuple[Ints, Ints, Ints]:
    """The class of each lane, of each counter and of each wire."""
    lane, raises, flows, lanes = graph.lane, graph.raises, graph.flows, _lane_count(graph)
    waits, counters = graph.waits, len(graph.initial_counts)
    position = expand(totals(lane, lanes))[1]
    lane_colour = _hash_groups(lane, lanes, _hash_rows(position, graph.work))
    counter_colour = _hash_rows(graph.initial_counts)
    speeds: dict[object, int] = {}
    kinds = (wire and (wire.bandwidth, wire.kind) for wire in graph.wires)
    wire_colour = _hash_rows(ints([speeds.setdefault(kind, len(speeds)) for kind in kinds]))
    raise_label = _hash_rows(raises.delay, raises.streams)
    wait_label = _hash_rows(position[waits.task], waits.amount, waits.streams)
    # A wait that takes nothing from its counter does not affect it.
    taking = waits.take(waits.amount > 0)
    class_count = 0
    while True:
        colours = lane_colour, counter_colour, wire_colour
        if (refined := sum(len(np.unique(each)) for each in colours)) == class_count:
            return _numbered(lane_colour), _numbered(counter_colour), _numbered(wire_colour)
        class_count = refined
        task_colour = _hash_rows(lane_colour[lane], position)
        wire_colour = _hash_rows(
            wire_colour, _hash_groups(flows.wire, len(graph.wires), task_colour[flows.task])
        )
        counter_colour = _hash_rows(
            counter_colour,
            _hash_groups(
                raises.counter, counters, _hash_rows(task_colour[raises.task] + raise_label)
            ),
            _hash_groups(taking.counter, counters, task_colour[taking.task]),
        )
        # A task ends with the last of its counters and wires, so their numbers do not matter.
        lane_colour = _hash_rows(
            lane_colour,
            _hash_sets(lane[waits.task], lanes, counter_colour[waits.counter] + wait_label),
            _hash_sets(lane[flows.task], lanes, wire_colour[flows.wire], position[flows.task]),
        )


def _hash_sets(groups: Ints, size: int, *columns: _Hashes | Ints) -> _Hashes:
    """A hash of each group's distinct rows."""
    hashes = _hash_rows(*columns)
    firsts = np.unique(hashes + groups.astype(np.uint64), return_index=True)[1]
    return _hash_groups(groups[firsts], size, hashes[firsts])


def _quotient(
    graph: TaskGraph, lane_class: Ints, counter_class: Ints, wire_class: Ints
) -> LumpedGraph:
    """The graph reduced to the given classes, each described by its first member."""
    lane_examples, counter_examples, wire_examples = (
        grouped(classes)[1] for classes in (lane_class, counter_class, wire_class)
    )
    lengths = totals(graph.lane, len(lane_class))
    firsts = offsets(lengths[lane_examples])
    task_class = firsts[lane_class[graph.lane]] + expand(lengths)[1]
    is_example = np.isin(graph.lane, lane_examples)
    tasks = [TaskClass(graph.works[work], [], []) for work in graph.work[is_example].tolist()]

    raises = graph.raises.take(np.isin(graph.raises.counter, counter_examples))
    columns = task_class[raises.task], counter_class[raises.counter], raises.delay, raises.streams
    for (task, counter, delay, streams), count in _counted(*columns).items():
        tasks[task].raises.append((counter, count, graph.delays[delay], bool(streams)))

    waits = graph.waits.take(is_example[graph.waits.task])
    columns = task_class[waits.task], counter_class[waits.counter], waits.amount, waits.streams
    for task, counter, amount, streams in _counted(*columns):
        tasks[task].waits.append((counter, amount, bool(streams)))

    flows = graph.flows.take(np.isin(graph.flows.wire, wire_examples))
    crossing: dict[int, list[tuple[int, int]]] = {}
    for (wire, task), count in sorted(_counted(flows.wire, task_class[flows.task]).items()):
        crossing.setdefault(wire, []).append((task, count))

    def runs(numbers: range) -> list[tuple[Pipeline | None, list[int]]]:
        groups = groupby(numbers, lambda number: tasks[number].work.pipeline)
        return [(pipeline, list(run)) for pipeline, run in groups]

    return LumpedGraph(
        tasks=tasks,
        lanes=[runs(range(first, stop)) for first, stop in pairwise(firsts.tolist())],
        lane_of_task=expand(lengths[lane_examples])[0].tolist(),
        initial_counts=graph.initial_counts[counter_examples].tolist(),
        wires=[SharedWire(graph.wires[wire], tuple(each)) for wire, each in crossing.items()],
    )


def _counted(*columns: Ints) -> Counter[tuple[int, ...]]:
    return Counter(zip(*(column.tolist() for column in columns), strict=True))
