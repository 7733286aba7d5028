"""The timing model of MSCCL++ plans, whose threadblocks read and write their peers' memory."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from itertools import groupby
from math import inf
from typing import NamedTuple

import numpy as np

from msl.backends.executable import Executable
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
from msl.backends.mscclpp.verifier.load_rules import load_faults
from msl.diagnostics import Diagnostic, MslError, plural
from msl.ir.collectives import OUTPUT
from msl.ir.columns import Ints, changes, distinct, expand, filled, ints, totals
from msl.ir.schedule import NOBODY
from msl.simulator.costs import network_of
from msl.simulator.model import TimingModel
from msl.simulator.network import check_rank_count, crossing_of, wire_name
from msl.simulator.plan_constants import borrowing, plan_costs_of, plan_status
from msl.simulator.results import LinkLoad, Timeline
from msl.simulator.task_timing import (
    CallTiming,
    PlanPrices,
    SimulatedLanes,
    wire_bytes_per_byte,
)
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
    lump,
    unlumped,
)
from msl.support.units import format_number
from msl.topology import Topology
from msl.topology.plan_costs import PlanCosts
from msl.topology.timings import NetworkCosts
from msl.topology.topology import Wire, resident_threadblocks, route_wires

_TRANSFERS_IN_TURN = PUTS | {"get", "ppkt"}
"""The operations that copy each source to its own destination, one pair after another."""

_HANGS = "deadlock", "unbalanced", "load"
"""The verifier's errors after which a call may never end."""

_MAX_TIMELINE_ROWS = 200_000
_MAX_TIMELINE_PASSES = 8

_LATENCY_BOUND_SHARE = 0.6
"""A call is latency-bound if it would take this share of its time with no bytes to move."""
_LINK_BOUND_SHARE = 0.8
"""A wire that is full for this share of the time is the limit, whatever else is slow."""
_PROXY_BOUND_SHARE = 0.3
"""A call is proxy-bound if a proxy that took no time would save this share of it."""
_WORTHWHILE_GAIN = 0.1
"""Advice is given only if it is predicted to save this share of the time."""


def one_sided_model(executable: Executable, topology: Topology) -> "OneSidedModel | None":
    """The model of an MSCCL++ plan; None for any other format.

    Raises MslError if the plan does not load, or needs links that the machine lacks.
    """
    if not isinstance(executable, PlanExecutable):
        return None
    plan = executable.plan
    if faults := plan.faults or load_faults(plan, executable.verifier.admitted):
        raise MslError(*(fault.diagnostic for fault in faults))
    check_rank_count(plan.ranks, topology, executable.site)
    return OneSidedModel(executable, topology)


class OneSidedModel(TimingModel):
    """Predicts the time of a plan on one topology, for calls that follow each other in a graph."""

    finds_every_hang = False

    def __init__(self, executable: PlanExecutable, topology: Topology) -> None:
        self._executable, self._plan, self._topology = executable, executable.plan, topology
        lowering = _Lowering(executable, topology)
        self.graph, self._operation_of_task = lowering.graph(), lowering.operations
        self.lumped = lump(self.graph)
        used = (self.graph.wires[number] for number in np.unique(self.graph.flows.wire).tolist())
        self.wires = [wire for wire in used if wire]
        self._chunks_in_size = max(self._plan.gpus[0].chunks[: OUTPUT + 1])
        self.borrowing = borrowing(topology)
        self.price_with(plan_costs_of(topology))

    def price_with(self, plan_costs: PlanCosts, network_costs: NetworkCosts | None = None) -> None:
        """Replaces the machine's constants, as fitting them does many times."""
        network = network_costs or network_of(self._topology)
        nodes = self._topology.node_count or 1
        self.prices = PlanPrices(plan_costs, network, self._plan.threads, nodes)
        self.timing = CallTiming(self.lumped, self.prices, self._can_hang)
        self._variants: dict[Hashable, CallTiming] = {}

    @property
    def calibration(self) -> str:
        """The executor's published times are of packets across nodes, and of sums in the switch."""
        works, ways = self.graph.works, {delay.way for delay in self.graph.delays}
        moving = [work for work in works if work.chunks]
        if NETWORK in ways:
            are_timed = [work.has_packets and not work.uses_switch for work in moving]
        else:
            are_timed = [w.uses_switch and w.remote_reads > 0 and not w.pipeline for w in moving]
        is_of_timed_kind = bool(moving) and all(are_timed) and COPY_ENGINE not in ways
        return plan_status(self.prices.costs, self._topology, NETWORK in ways, is_of_timed_kind)

    def time(self, size: int) -> float:
        return self.prices.costs.launch + self.timing.time(self._chunk_bytes(size))

    def floor(self, size: int) -> float:
        return self.prices.costs.launch + self.timing.floor(self._chunk_bytes(size))

    def link_loads(self, size: int) -> tuple[LinkLoad, ...]:
        graph, prices, time = self.graph, self.prices, self.time(size)
        flows, wire_count = graph.flows, len(graph.wires)
        payload = np.array([work.bytes_in_call(self._chunk_bytes(size)) for work in graph.works])

        def on_wires(factors: Iterable[float]) -> list[float]:
            weights = (payload * list(factors))[graph.work[flows.task]]
            sums: list[float] = np.bincount(flows.wire, weights, wire_count).tolist()
            return sums

        carried = on_wires(map(wire_bytes_per_byte, graph.works))
        taken_up = on_wires(map(prices.capacity_per_byte, graph.works))
        loads = [
            LinkLoad(wire.tail, wire.head, sent, used / prices.capacity(wire) / time, lanes)
            for wire, sent, used, lanes in zip(
                graph.wires, carried, taken_up, self._lanes_on_wires, strict=True
            )
            if wire and lanes
        ]
        return tuple(sorted(loads, key=lambda load: -load.busy))

    def limit(self, size: int) -> str:
        """Found by asking what the call would take if each resource were quicker."""
        time, prices = self.time(size), self.prices
        if time == inf:
            return "hangs: threadblocks wait for each other; `mslc verify` shows which"
        if (launch := prices.costs.launch) >= time / 2:
            return f"launch-bound: the executor takes {format_number(launch)} us to start"
        requests = self._peak_requests(size)
        free_proxy = prices.with_costs(request=0.0)
        if requests and self._time_with(free_proxy, size) <= (1 - _PROXY_BOUND_SHARE) * time:
            return f"proxy-bound: a rank's proxy serves {plural(requests, 'request')} in turn"
        empty = self._time_with(prices.with_infinite_rates(), size, has_wires=False)
        if empty >= _LATENCY_BOUND_SHARE * time:
            passes = self._passes(size)
            in_passes = f" for its {passes:,} passes" if passes > 1 else ""
            cause = f"with no bytes to move, the call would take {format_number(empty)} us"
            return f"latency-bound: {cause}{in_passes}"
        busiest = next(iter(self.link_loads(size)), None)
        worthwhile = (1 - _WORTHWHILE_GAIN) * time
        if busiest and busiest.busy >= _LINK_BOUND_SHARE:
            return self._link_limit(busiest, 1 - empty / time)
        # One of twice the instances moves half the data, and shares the wires and the proxy.
        halved = prices.with_wires_halved().with_costs(request=2 * prices.costs.request)
        if self._time_with(halved, size // 2) > worthwhile:
            if busiest and self._time_with(prices, size, has_wires=False) <= worthwhile:
                return self._link_limit(busiest, 1 - empty / time)
            return "threadblock-bound, but twice the instances would gain little"
        return f"threadblock-bound: {self._advice_on_instances()}"

    def timeline(self, size: int) -> Timeline:
        """An iteration is a pass of a pipeline. The proxy's work shows only as waiting."""
        chunk_bytes, per_pass = self._chunk_bytes(size), self.timing.chunk_bytes_per_pass
        passes = self._passes(size)
        affordable = max(1, _MAX_TIMELINE_ROWS // max(1, len(self._plan.operations)))
        shown = min(passes, _MAX_TIMELINE_PASSES, affordable)
        timing = CallTiming(unlumped(self.graph), self.prices, self._can_hang)
        call = SimulatedLanes(timing, min(chunk_bytes, shown * per_pass), keeps_runs=True)

        numbers = {operation: number for number, operation in enumerate(self._plan.operations)}
        rows: dict[tuple[int, int], int] = {}
        row_of_run, starts, ends = [], [], []
        for run in call.runs:
            if (operation := self._operation_of_task[run.task]) is None:
                row_of_run.append(NOBODY)
                continue
            row = rows.setdefault((numbers[operation], run.pass_number), len(rows))
            if row == len(starts):
                starts.append(run.start)
                ends.append(run.end)
            ends[row] = run.end
            row_of_run.append(row)
        critical = dict.fromkeys(row_of_run[run] for run in call.critical_path())
        statement, iteration = np.array(list(rows), np.int64).reshape(-1, 2).T
        first_row, last_row = self._dataflow_rows
        return Timeline(
            bytes=size,
            time_us=self.time(size),
            limit=self.limit(size),
            iterations=passes,
            shown_iterations=shown,
            operation=first_row[statement],
            last_operation=last_row[statement],
            iteration=iteration,
            start=np.array(starts) + self.prices.costs.launch,
            end=np.array(ends) + self.prices.costs.launch,
            critical=ints([row for row in critical if row != NOBODY]),
            links=self.link_loads(size),
        )

    def _advice_on_instances(self) -> str:
        """For a call that twice the threadblocks would make clearly faster."""
        from msl.backends.mscclpp.compiler.threadblocks import MAX_INITIAL_THREADBLOCKS

        doubled = 2 * self._executable.resources.threadblocks
        if doubled > resident_threadblocks(self._topology):
            return "there is no room for twice the instances"
        if not self._plan.pipelines:
            return "more instances would help"
        if doubled > MAX_INITIAL_THREADBLOCKS:
            return "further instances of a pipeline would share its threadblocks"
        return "more instances would help; compile with --max-bytes to keep it a pipeline"

    def _link_limit(self, busiest: LinkLoad, moving_share: float) -> str:
        wire, flows = wire_name(busiest.tail, busiest.head), plural(busiest.flows, "flow")
        cause = f"{wire} carries {flows}, and is full {busiest.busy:.0%} of the time"
        if busiest.busy < moving_share * _LINK_BOUND_SHARE:
            cause = f"wires fill one after another; {cause}"
        flags = "; packets' flags double the bytes" if self._plan.uses_packets else ""
        return f"link-bound: {cause}{flags}"

    def _chunk_bytes(self, size: int) -> int:
        return max(1, -(-size // self._chunks_in_size))

    def _can_hang(self) -> bool:
        return any(fault.code in _HANGS for fault in self._executable.faults)

    def _passes(self, size: int) -> int:
        return -(-self._chunk_bytes(size) // self.timing.chunk_bytes_per_pass)

    def _time_with(self, prices: PlanPrices, size: int, has_wires: bool = True) -> float:
        if (key := (prices, has_wires)) not in self._variants:
            self._variants[key] = CallTiming(self.lumped, prices, self._can_hang, has_wires)
        return prices.costs.launch + self._variants[key].simulated_time(self._chunk_bytes(size))

    def _peak_requests(self, size: int) -> int:
        tasks, chunk_bytes = self.lumped.tasks, self._chunk_bytes(size)
        of_proxies = (
            sum(count * tasks[task].work.passes(chunk_bytes) for task, count in flows)
            for wire, flows in self.lumped.wires
            if wire is None
        )
        return max(of_proxies, default=0)

    @cached_property
    def _lanes_on_wires(self) -> list[int]:
        flows = self.graph.flows
        pairs = distinct(flows.wire, self.graph.lane[flows.task])
        counts: list[int] = totals(flows.wire[pairs], len(self.graph.wires)).tolist()
        return counts

    @cached_property
    def _dataflow_rows(self) -> tuple[Ints, Ints]:
        """The first and the last row that each operation has in its first pass."""
        statement = self._executable.dataflow().operations.statement
        starts = np.flatnonzero(changes(statement))
        first_runs = distinct(statement[starts])
        return starts[first_runs], np.append(starts[1:], len(statement))[first_runs] - 1


class _Route(NamedTuple):
    """The wires from a rank to a peer, as their numbers in the graph."""

    wires: list[int]
    latency: float
    leaves_node: bool
    changes_rail: bool = False


class _Lowering:
    """Turns a plan into a TaskGraph. Slices of a span count as equal, so that it fits any size."""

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
