"""Turns an MSCCL++ plan on a topology into the lanes of tasks that are simulated."""

from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import groupby
from math import inf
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
from msl.ir.columns import Ints, expand, filled, ints
from msl.simulator.network import crossing_of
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
from msl.topology.topology import Wire, route_wires

_TRANSFERS_IN_TURN = PUTS | {"get", "ppkt"}
"""The operations that copy each source to its own destination, one pair after another."""


class _Route(NamedTuple):
    """The wires from a rank to a peer, as their numbers in the graph."""

    wires: list[int]
    latency: float
    leaves_node: bool
    changes_rail: bool = False


class PlanTasks:
    """The tasks of a plan. Slices of a span count as equal, so that one graph fits any size."""

    def __init__(self, executable: PlanExecutable, topology: Topology) -> None:
        self._executable, self._plan, self._topology = executable, executable.plan, topology
        self.operations: list[Operation | None] = []
        """The operation of each task; None for the proxy's."""
        self._lanes: list[int] = []
        self._work_of_task: list[int] = []
        self._works: dict[Work, int] = {}
        self._delays: dict[Delay, int] = {}
        self._counters: dict[Hashable, int] = {}
        self._wires: dict[Wire | int, int] = {}
        """A rank stands for its proxy."""
        self._routes: dict[tuple[int, int], _Route] = {}
        self._raises: list[tuple[int, int, int, bool]] = []
        self._waits: list[tuple[int, int, int, bool]] = []
        self._flow_tasks: list[int] = []
        self._flow_wires: list[int] = []
        # Each is (task, rank, start, stop), in chunks. A write adds `streams` and its delay.
        self._packet_reads: list[tuple[int, int, float, float]] = []
        self._packet_writes: list[tuple[int, int, float, float, bool, int]] = []
        self._lane, self._task = -1, -1
        for block in self._plan.threadblocks:
            self._add_threadblock(block)

    def graph(self) -> TaskGraph:
        initial = [
            self._plan.initial_count(key) if isinstance(key, SyncCounter) else 0
            for key in self._counters
        ]
        packet_raises, packet_waits, cells = self._packet_counters()
        return TaskGraph(
            lane=ints(self._lanes),
            work=ints(self._work_of_task),
            works=list(self._works),
            delays=list(self._delays),
            initial_counts=np.append(ints(initial), filled(cells, 0)),
            raises=Raises(*_columns(self._raises)).followed_by(packet_raises),
            waits=Waits(*_columns(self._waits)).followed_by(packet_waits),
            flows=Flows(ints(self._flow_tasks), ints(self._flow_wires)),
            wires=[None if isinstance(wire, int) else wire for wire in self._wires],
        )

    def _packet_counters(self) -> tuple[Raises, Waits, int]:
        """Cuts scratch into cells at the ends of every write of packets; each has a counter."""
        reads = np.array(self._packet_reads, np.float64).reshape(-1, 4)
        writes = np.array(self._packet_writes, np.float64).reshape(-1, 6)
        spacing = 1 + max(reads[:, 3].max(initial=0), writes[:, 3].max(initial=0))
        read_start, read_stop, write_start, write_stop = (
            rows[:, 1] * spacing + rows[:, end] for rows in (reads, writes) for end in (2, 3)
        )
        cuts = np.unique(np.concatenate([[-inf, inf], write_start, write_stop]))
        first_counter = len(self._counters)

        first, stop = np.searchsorted(cuts, write_start), np.searchsorted(cuts, write_stop)
        row, offset = expand(stop - first)
        task, streams, delay = (writes[row, column].astype(np.int64) for column in (0, 4, 5))
        raises = Raises(task, first_counter + first[row] + offset, delay, streams)

        first = np.searchsorted(cuts, read_start, "right") - 1
        row, offset = expand(np.searchsorted(cuts, read_stop) - first)
        cell = first[row] + offset
        # The reader of only a part of a write may have to wait until the very end of it.
        covers = (read_start[row] <= cuts[cell]) & (cuts[cell + 1] <= read_stop[row])
        task, streams = reads[row, 0].astype(np.int64), covers.astype(np.int64)
        waits = Waits(task, first_counter + cell, filled(len(cell), 0), streams)
        return raises, waits, len(cuts)

    def _add_threadblock(self, block: Threadblock) -> None:
        steps: list[tuple[Operation, Pipeline | None]] = []
        for operation in block.operations:
            steps.append((operation, None))
            if operation.body:
                loop = Pipeline(operation.position, operation.unit_size, operation.pipeline_chunks)
                steps += ((inner, loop) for inner in operation.body)
        if steps:
            self._lane += 1
        fences = _fences(block)
        for operation, pipeline in steps:
            self._add_operation(operation, pipeline, operation in fences)
        if requests := [step for step in steps if _makes_requests(step[0])]:
            self._lane += 1
            for operation, pipeline in requests:
                self._add_requests(operation, pipeline)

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
                for counter in operation.counters:
                    if counter.kind == SEMAPHORE:
                        self._raise(counter, Delay(LOCAL_SYNC))
                    else:
                        self._raise(counter, self._store_delay(operation, counter.receiver))
            elif name in WAITS:
                for counter, amount in Counter(operation.counters).items():
                    self._wait(counter, amount)
            elif name == "barrier" and operation.barrier_size > 1:
                barrier = "barrier", operation.rank, operation.barrier_id
                self._raise(barrier, Delay(LOCAL_SYNC))
                self._add_task(operation, Work(pipeline, begins_operation=False))
                self._wait(barrier, operation.barrier_size)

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
        self._raise(("asked", operation), Delay(IMMEDIATE))
        if operation.name in ("flush", "pwsf"):
            self._add_task(operation, Work(pipeline, begins_operation=False))
            self._wait(("flushed", operation), 1)

    def _add_requests(self, operation: Operation, pipeline: Pipeline | None) -> None:
        """The proxy's side of a port operation: a task for each run of equal requests."""
        name, rank = operation.name, operation.rank
        proxy = self._wires.setdefault(rank, len(self._wires))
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
            self._add_task(None, work)
            if number == 0:
                self._wait(("asked", operation), 1)
            for _, entry, route in run:
                self._cross([proxy, *route.wires] if chunks else [proxy])
                if has_packets:
                    span = operation.destinations[entry]
                    self._write_packets(operation, span, chunks, _port_delay(route), len(run) == 1)
                elif operation.raises_counters:
                    self._raise(operation.counters[entry], _port_delay(route))
        if name in ("flush", "pwsf"):
            # The data must arrive, and its acknowledgement come back.
            way, latency = max(map(_port_delay, routes))
            self._raise(("flushed", operation), Delay(way, 2 * latency))

    def _add_task(self, operation: Operation | None, work: Work) -> None:
        self._task += 1
        self.operations.append(operation)
        self._lanes.append(self._lane)
        self._work_of_task.append(self._works.setdefault(work, len(self._works)))

    def _raise(self, key: Hashable, delay: Delay) -> None:
        counter = self._counters.setdefault(key, len(self._counters))
        number = self._delays.setdefault(delay, len(self._delays))
        self._raises.append((self._task, counter, number, False))

    def _wait(self, key: Hashable, amount: int) -> None:
        counter = self._counters.setdefault(key, len(self._counters))
        self._waits.append((self._task, counter, amount, False))

    def _cross(self, wires: list[int]) -> None:
        self._flow_wires += wires
        self._flow_tasks += [self._task] * len(wires)

    def _read_packets(self, operation: Operation, span: Span, chunks: int) -> None:
        if chunks:
            start, stop = _slice_ends(operation, span, chunks)
            self._packet_reads.append((self._task, operation.rank, start, stop))

    def _write_packets(
        self, operation: Operation, span: Span, chunks: int, delay: Delay, streams: bool
    ) -> None:
        start, stop = _slice_ends(operation, span, chunks)
        number = self._delays.setdefault(delay, len(self._delays))
        for rank in span.ranks:
            self._packet_writes.append((self._task, rank, start, stop, streams, number))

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
            path = route_wires(self._topology, src, dst)
            if not path and src != dst:
                problem = f"{self._topology.name} has no link from rank {src} to rank {dst}"
                raise self._cannot_run("no-link", problem, operation)
            crossing = crossing_of(path)
            route = self._routes[src, dst] = _Route(
                [self._wires.setdefault(wire, len(self._wires)) for wire in path],
                sum(wire.latency for wire in path),
                any(wire.kind == "network" for wire in path),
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


def _slice_ends(operation: Operation, span: Span, chunks: int) -> tuple[float, float]:
    """Each end is one division of integers, so that equal ends are equal floats."""
    slices = operation.slice_count
    start = span.first_chunk * slices + chunks * operation.slice_index
    return start / slices, (start + chunks) / slices


def _columns(rows: Sequence[tuple[int, int, int, bool]]) -> Ints:
    return np.array(rows, np.int64).reshape(-1, 4).T
