"""Turns an MSCCL++ plan on a topology into the lanes of tasks that are simulated."""

from collections.abc import Hashable, Sequence
from itertools import accumulate, chain, groupby, repeat
from math import inf
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from msl.backends.mscclpp.executable import PlanExecutable
from msl.backends.mscclpp.plan import (
    LOCAL,
    PACKET_OPERATIONS,
    PORT,
    PUTS,
    REMOTE,
    SEMAPHORE,
    SIGNALS,
    WAITS,
    Operation,
    Span,
    SyncCounter,
    Threadblock,
)
from msl.diagnostics import Diagnostic, MslError
from msl.ir.columns import Floats, Ints, consecutive, expand, filled, ints, offsets, totals
from msl.ir.schedule import NOBODY
from msl.simulator.network import Router
from msl.simulator.tasks import (
    COPY_ENGINE,
    IMMEDIATE,
    LOCAL_STORE,
    LOCAL_SYNC,
    NETWORK,
    PEER_STORE,
    Delay,
    Flows,
    Pipeline,
    Raises,
    TaskGraph,
    Waits,
    Work,
)
from msl.topology import Topology
from msl.topology.topology import Wire

_TRANSFERS_IN_TURN = PUTS | {"get", "ppkt"}
"""The operations that copy each source to its own destination, one pair after another."""
_ASKED, _FLUSHED = range(2)
"""The slots of a port operation that follow its counters. They join it to the proxy's tasks."""
_SHAPING_FIELDS = attrgetter(
    *("name", "rank", "channel_type", "sources", "destinations", "slice_count"),
    *("barrier_size", "unit_size", "pipeline_chunks", "is_repeated"),
)


class _Route(NamedTuple):
    """The wires from a rank to a peer, as their numbers in the graph."""

    wires: list[int]
    latency: float
    leaves_node: bool
    changes_rail: bool = False


class _Pattern(NamedTuple):
    """Where the tasks of a threadblock lie in the tables of `_Patterns`."""

    first_task: int
    tasks: int
    lanes: int


def plan_tasks(executable: PlanExecutable, topology: Topology) -> tuple[TaskGraph, Ints]:
    """The graph, and each task's position in the plan's operations, or NOBODY for the proxy's.

    Slices of a span count as equal, so that one graph fits any size. The instances of a
    threadblock differ only in their slices and their counters, so its tasks are worked out once.
    """
    plan, patterns = executable.plan, _Patterns(executable, topology)
    numbers: dict[Hashable, int] = {}
    counter_of_slot: list[int] = []
    rows = []
    shape, pattern, operations = None, _Pattern(0, 0, 0), 0
    for block in plan.threadblocks:
        own = list(block.flattened())
        if shape != (shape := list(map(_shape, own))):
            pattern = patterns.add(block)
        rows.append((*pattern, operations, len(counter_of_slot)))
        counter_of_slot += [numbers.setdefault(k, len(numbers)) for op in own for k in _slots(op)]
        operations += len(own)
    first_task, tasks, lanes, first_operation, first_slot = _columns(rows, 5)
    block_of_task, source = expand(tasks)[0], consecutive(first_task, tasks)
    position, is_request, work = _columns(patterns.tasks, 3)[:, source]
    operation = first_operation[block_of_task] + position

    def of_all_tasks(table: Sequence[tuple[int, ...]], width: int) -> Ints:
        """The columns of a table whose rows begin with a task, with rows for its copies."""
        columns = _columns(table, width)
        counts = totals(columns[0], len(patterns.tasks))
        columns = columns[:, consecutive(offsets(counts)[source], counts[source])]
        columns[0] = expand(counts[source])[0]
        return columns

    raises, waits = of_all_tasks(patterns.raises, 4), of_all_tasks(patterns.waits, 4)
    for task, slot in (raises[:2], waits[:2]):
        slot[:] = ints(counter_of_slot)[first_slot[block_of_task[task]] + slot]
    packet_raises, packet_waits, cells = _packet_counters(
        of_all_tasks(patterns.packet_reads, 5),
        of_all_tasks(patterns.packet_writes, 7),
        ints([each.slice_index for each in plan.operations])[operation],
        len(numbers),
    )
    initial = [plan.initial_count(key) if isinstance(key, SyncCounter) else 0 for key in numbers]
    graph = TaskGraph(
        lane=offsets(lanes)[block_of_task] + is_request,
        work=work,
        works=list(patterns.works),
        delays=list(patterns.delays),
        initial_counts=np.append(ints(initial), filled(cells, 0)),
        raises=Raises(*raises).followed_by(packet_raises),
        waits=Waits(*waits).followed_by(packet_waits),
        flows=Flows(*of_all_tasks(patterns.flows, 2)),
        wires=patterns.wires(),
    )
    return graph, np.where(is_request, NOBODY, operation)


def _shape(operation: Operation) -> object:
    """All that its tasks depend on, apart from its slice and from which counters it uses."""
    counters = operation.counters
    return (
        _SHAPING_FIELDS(operation),
        counters and [counter[:3] for counter in counters],
        len(counters) > 1 and len(set(counters)) < len(counters) and counters,
    )


def _slots(operation: Operation) -> tuple[Hashable, ...]:
    """A key for each counter that its tasks may raise or wait for."""
    if operation.channel_type == PORT and operation.name != "barrier":
        return *operation.counters, (_ASKED, operation), (_FLUSHED, operation)
    return (_barrier(operation),) if operation.name == "barrier" else operation.counters


def _barrier(operation: Operation) -> Hashable:
    return "barrier", operation.rank, operation.barrier_id


def _packet_counters(
    reads: Ints, writes: Ints, slice_of_task: Ints, first_counter: int
) -> tuple[Raises, Waits, int]:
    """Cuts scratch into cells at the ends of every write of packets; each has a counter."""
    spacing = 1 + max((table[2] + table[3]).max(initial=0) for table in (reads, writes))

    def ends(table: Ints) -> tuple[Floats, Floats]:
        """Each is one division of integers, so that equal ends are equal floats."""
        task, rank, first_chunk, chunks, slices = table[:5]
        start = first_chunk * slices + chunks * slice_of_task[task]
        return rank * spacing + start / slices, rank * spacing + (start + chunks) / slices

    (read_start, read_stop), (write_start, write_stop) = ends(reads), ends(writes)
    cuts = np.unique(np.concatenate([[-inf, inf], write_start, write_stop]))

    first, stop = np.searchsorted(cuts, write_start), np.searchsorted(cuts, write_stop)
    row, offset = expand(stop - first)
    task, *_, streams, delay = writes[:, row]
    raises = Raises(task, first_counter + first[row] + offset, delay, streams)

    first = np.searchsorted(cuts, read_start, "right") - 1
    row, offset = expand(np.searchsorted(cuts, read_stop) - first)
    cell = first[row] + offset
    # The reader of only a part of a write may have to wait until the very end of it.
    covers = (read_start[row] <= cuts[cell]) & (cuts[cell + 1] <= read_stop[row])
    streams = covers.astype(np.int64)
    waits = Waits(reads[0, row], first_counter + cell, filled(len(cell), 0), streams)
    return raises, waits, len(cuts)


class _Patterns:
    """The tasks of some threadblocks, as tables in which a counter is one of a block's `_slots`."""

    def __init__(self, executable: PlanExecutable, topology: Topology) -> None:
        self._executable, self._topology, self._router = executable, topology, Router.of(topology)
        self.works: dict[Work, int] = {}
        self.delays: dict[Delay, int] = {}
        self.tasks: list[tuple[int, bool, int]] = []
        """The operation's position, whether the proxy does it, and the work."""
        self.raises: list[tuple[int, int, int, bool]] = []
        self.waits: list[tuple[int, int, int, bool]] = []
        self.flows: list[tuple[int, int]] = []
        self.packet_reads: list[tuple[int, int, int, int, int]] = []
        """The task, the rank, the first chunk, the chunks, and the slices that they are cut in."""
        self.packet_writes: list[tuple[int, int, int, int, int, bool, int]] = []
        """The same, and then `streams` and the delay."""
        self._wires: dict[int, int] = {}
        """By the Router's numbers; ~rank stands for a rank's proxy."""
        self._routes: dict[tuple[int, int], _Route] = {}
        self._task = -1
        self._first_slot: list[int] = []
        """For each operation of the threadblock that is being added."""

    def wires(self) -> list[Wire | None]:
        found = iter(self._router.wires(number for number in self._wires if number >= 0))
        return [next(found) if number >= 0 else None for number in self._wires]

    def add(self, block: Threadblock) -> _Pattern:
        steps: list[tuple[Operation, Pipeline | None]] = []
        for operation in block.operations:
            steps.append((operation, None))
            if operation.body:
                loop = Pipeline(operation.position, operation.unit_size, operation.pipeline_chunks)
                steps += ((inner, loop) for inner in operation.body)
        self._first_slot = [0, *accumulate([len(_slots(operation)) for operation, _ in steps])]
        first_task, fences = len(self.tasks), _fences(block)
        for operation, pipeline in steps:
            self._add_operation(operation, pipeline, operation in fences)
        requests = [step for step in steps if _makes_requests(step[0])]
        for operation, pipeline in requests:
            self._add_requests(operation, pipeline)
        return _Pattern(first_task, len(self.tasks) - first_task, bool(steps) + bool(requests))

    def _add_operation(
        self, operation: Operation, pipeline: Pipeline | None, is_fenced: bool
    ) -> None:
        name = operation.name
        if _makes_requests(operation):
            self._add_asking(operation, pipeline)
        elif name in _TRANSFERS_IN_TURN:
            self._add_transfers(operation, pipeline)
        elif operation.operands:
            self._add_sum(operation, pipeline)
        else:
            self._add_task(operation, Work(pipeline, is_fenced=is_fenced))
            if name in SIGNALS:
                for slot, counter in enumerate(operation.counters):
                    if counter.kind == SEMAPHORE:
                        self._raise(operation, slot, Delay(LOCAL_SYNC))
                    else:
                        self._raise(operation, slot, self._store_delay(operation, counter.receiver))
            elif name in WAITS:
                counters = operation.counters
                for counter in dict.fromkeys(counters):
                    self._wait(operation, counters.index(counter), counters.count(counter))
            elif name == "barrier" and operation.barrier_size > 1:
                self._raise(operation, 0, Delay(LOCAL_SYNC))
                self._add_task(operation, Work(pipeline, begins_operation=False))
                self._wait(operation, 0, operation.barrier_size)

    def _add_transfers(self, operation: Operation, pipeline: Pipeline | None) -> None:
        """A task for each run of equal transfers that take the same wire of this GPU."""
        is_get, has_packets = operation.name == "get", operation.name == "ppkt"

        def likeness(pair: tuple[Span, Span]) -> tuple[int, list[int]]:
            source, destination = pair
            wires = self._memory_route(operation, source.ranks[0], destination.ranks[0]).wires
            sized = source if is_get or has_packets else destination
            return sized.chunks, wires[-1:] if is_get else wires[:1]

        pairs = zip(operation.sources, operation.destinations, strict=False)
        runs = [(chunks, list(run)) for (chunks, _), run in groupby(pairs, likeness)]
        for number, (chunks, run) in enumerate(runs):
            routes = [self._memory_route(operation, a.ranks[0], b.ranks[0]) for a, b in run]
            work = Work(
                pipeline,
                begins_operation=number == 0,
                chunks=chunks / operation.slice_count,
                entries=len(run),
                local_reads=0 if is_get else 1,
                remote_reads=1 if is_get else 0,
                remote_writes=0 if is_get else 1,
                read_latency=max(route.latency for route in routes) if is_get else 0.0,
                has_packets=has_packets,
            )
            self._add_task(operation, work)
            for (_, destination), route in zip(run, routes, strict=True):
                self._cross(route.wires)
                if has_packets:
                    delay = Delay(PEER_STORE, route.latency)
                    self._write_packets(operation, destination, chunks, delay, len(run) == 1)

    def _add_sum(self, operation: Operation, pipeline: Pipeline | None) -> None:
        """An operation that stores the sum of its sources, or its one source, everywhere."""
        chunks = operation.sources[0].chunks
        source_count = len(operation.source_roles)
        sources, destinations = operation.operands[:source_count], operation.operands[source_count:]
        reads = [self._span_route(operation, s, True) for s, _ in sources if s.place != LOCAL]
        writes = [self._span_route(operation, span, False) for span, _ in destinations]
        work = Work(
            pipeline,
            chunks=chunks / operation.slice_count,
            local_reads=source_count - len(reads),
            remote_reads=len(reads),
            remote_writes=sum(span.place != LOCAL for span, _ in destinations),
            read_latency=max((route.latency for route in reads), default=0.0),
            has_packets=operation.name in PACKET_OPERATIONS,
            uses_switch=destinations[0][0].place not in (LOCAL, REMOTE),
        )
        self._add_task(operation, work)
        for route in *reads, *writes:
            self._cross(route.wires)
        if not work.has_packets:
            return
        for span, role in sources:
            if role.holds_packets:
                self._read_packets(operation, span, chunks)
        for (span, role), route in zip(destinations, writes, strict=True):
            if role.holds_packets:
                delay = Delay(LOCAL_STORE if span.place == LOCAL else PEER_STORE, route.latency)
                self._write_packets(operation, span, chunks, delay, True)

    def _add_asking(self, operation: Operation, pipeline: Pipeline | None) -> None:
        """The threadblock's side of a port operation."""
        if operation.name == "rppkt":
            chunks = operation.sources[0].chunks
            share = chunks / operation.slice_count
            self._add_task(operation, Work(pipeline, chunks=share, local_reads=1, has_packets=True))
            self._read_packets(operation, operation.sources[0], chunks)
        else:
            self._add_task(operation, Work(pipeline))
        self._raise(operation, len(operation.counters) + _ASKED, Delay(IMMEDIATE))
        if operation.name in ("flush", "pwsf"):
            self._add_task(operation, Work(pipeline, begins_operation=False))
            self._wait(operation, len(operation.counters) + _FLUSHED, 1)

    def _add_requests(self, operation: Operation, pipeline: Pipeline | None) -> None:
        """The proxy's side of a port operation: a task for each run of equal requests."""
        name, rank = operation.name, operation.rank
        proxy = self._wires.setdefault(~rank, len(self._wires))
        has_packets = name in PACKET_OPERATIONS
        routes = [self._route(operation, rank, each.receiver) for each in operation.counters]
        lengths = _request_chunks(operation)
        requests = zip(lengths, range(len(lengths)), routes, strict=False)
        runs = [(chunks, list(run)) for chunks, run in groupby(requests, lambda each: each[0])]
        for number, (chunks, run) in enumerate(runs):
            share = chunks / operation.slice_count
            work = Work(
                pipeline,
                requests=len(run),
                chunks=share,
                has_packets=has_packets,
                leaves_node=any(route.leaves_node for _, _, route in run),
                changes_rail=any(route.changes_rail for _, _, route in run),
            )
            self._add_task(operation, work)
            if number == 0:
                self._wait(operation, len(operation.counters) + _ASKED, 1)
            for _, entry, route in run:
                self._cross([proxy, *route.wires] if chunks else [proxy])
                if has_packets:
                    span = operation.destinations[entry]
                    self._write_packets(operation, span, chunks, _port_delay(route), len(run) == 1)
                elif operation.raises_counters:
                    self._raise(operation, entry, _port_delay(route))
        if name in ("flush", "pwsf"):
            # The data must arrive, and its acknowledgement come back.
            way, latency = max(map(_port_delay, routes))
            self._raise(operation, len(operation.counters) + _FLUSHED, Delay(way, 2 * latency))

    def _add_task(self, operation: Operation, work: Work) -> None:
        self._task += 1
        number = self.works.setdefault(work, len(self.works))
        self.tasks.append((operation.position, work.requests > 0, number))

    def _raise(self, operation: Operation, slot: int, delay: Delay) -> None:
        number = self.delays.setdefault(delay, len(self.delays))
        self.raises.append((self._task, self._first_slot[operation.position] + slot, number, False))

    def _wait(self, operation: Operation, slot: int, amount: int) -> None:
        self.waits.append((self._task, self._first_slot[operation.position] + slot, amount, False))

    def _cross(self, wires: list[int]) -> None:
        self.flows += zip(repeat(self._task), wires)

    def _read_packets(self, operation: Operation, span: Span, chunks: int) -> None:
        if chunks:
            row = self._task, operation.rank, span.first_chunk, chunks, operation.slice_count
            self.packet_reads.append(row)

    def _write_packets(
        self, operation: Operation, span: Span, chunks: int, delay: Delay, streams: bool
    ) -> None:
        number = self.delays.setdefault(delay, len(self.delays))
        for rank in span.ranks:
            self.packet_writes.append(
                (self._task, rank, span.first_chunk, chunks, operation.slice_count, streams, number)
            )

    def _store_delay(self, operation: Operation, peer: int) -> Delay:
        return Delay(PEER_STORE, self._memory_route(operation, operation.rank, peer).latency)

    def _span_route(self, operation: Operation, span: Span, is_read: bool) -> _Route:
        """The switch reads or writes every member, and exchanges one copy with this GPU."""
        rank, members = operation.rank, span.ranks
        if span.place in (LOCAL, REMOTE):
            src, dst = (members[0], rank) if is_read else (rank, members[0])
            return self._memory_route(operation, src, dst)
        if self._topology.has_multicast is False:
            problem = f"the plan needs NVSwitch multicast, which {self._topology.name} lacks"
            raise self._cannot_run("wrong-gpu", problem, operation)
        others = [*members[1:], members[0]]
        ring = [self._memory_route(operation, *pair) for pair in zip(members, others, strict=True)]
        own = members.index(rank) if rank in members else 0
        senders, receivers = (ring, [ring[own - 1]]) if is_read else ([ring[own]], ring)
        wires = [wire for route in senders for wire in route.wires[:1]]
        wires += (wire for route in receivers for wire in route.wires[1:])
        return _Route(wires, max(route.latency for route in ring), False)

    def _memory_route(self, operation: Operation, src: int, dst: int) -> _Route:
        route = self._route(operation, src, dst)
        if route.leaves_node:
            problem = (
                f"on {self._topology.name}, ranks {src} and {dst} are in different nodes, "
                "which only ports join"
            )
            raise self._cannot_run("hangs-across-nodes", problem, operation)
        return route

    def _route(self, operation: Operation, src: int, dst: int) -> _Route:
        if (route := self._routes.get((src, dst))) is None:
            wires, latency, leaves_node, crossing = self._router.route(src, dst)
            if not wires and src != dst:
                problem = f"{self._topology.name} has no link from rank {src} to rank {dst}"
                raise self._cannot_run("no-link", problem, operation)
            route = self._routes[src, dst] = _Route(
                [self._wires.setdefault(wire, len(self._wires)) for wire in wires],
                latency,
                leaves_node,
                crossing is not None and crossing.changes_rail,
            )
        return route

    def _cannot_run(self, code: str, problem: str, operation: Operation) -> MslError:
        site = self._executable.site_of(operation)
        return MslError(Diagnostic(code, problem, site, (f"{operation} needs that",)))


def _fences(block: Threadblock) -> set[Operation]:
    """The signals that must first wait for stores. A pipeline's pass follows its own stores."""
    fences, has_stored = set(), False
    for outer in block.operations:
        for operation in [*outer.body, *outer.body] or [outer]:
            if operation.channel_type == PORT:
                continue
            if operation.operands:
                has_stored = True
            elif operation.name == "signal" and has_stored:
                fences.add(operation)
                has_stored = False
    return fences


def _makes_requests(operation: Operation) -> bool:
    is_on_port = operation.channel_type == PORT and operation.name not in WAITS
    return is_on_port and bool(operation.counters and _request_chunks(operation))


def _request_chunks(operation: Operation) -> list[int]:
    """The length of each request of a port operation. A `flush` has one for each destination."""
    if operation.name == "rppkt":
        return [operation.sources[0].chunks] * len(operation.destinations)
    if operation.is_port_transfer:
        pairs = zip(operation.sources, operation.destinations, strict=False)
        return [(src if operation.name == "ppkt" else dst).chunks for src, dst in pairs]
    if operation.name == "flush":
        return [0] * len(operation.destinations)
    return [0] * len(operation.counters) if operation.name in SIGNALS else []


def _port_delay(route: _Route) -> Delay:
    return Delay(NETWORK if route.leaves_node else COPY_ENGINE, route.latency)


def _columns(rows: Sequence[tuple[int, ...]], width: int) -> Ints:
    return np.fromiter(chain.from_iterable(rows), np.int64).reshape(-1, width).T
