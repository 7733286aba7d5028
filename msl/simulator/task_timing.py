"""The time of a one-sided call: what its tasks cost, and a simulation of its lanes."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from math import inf
from typing import NamedTuple

import numpy as np

from msl.ir.columns import Floats
from msl.simulator.costs import BYTES_PER_MICROSECOND, usable_share
from msl.simulator.network import Thread, WireQueue
from msl.simulator.tasks import (
    COPY_ENGINE,
    IMMEDIATE,
    LOCAL_STORE,
    LOCAL_SYNC,
    NETWORK,
    PEER_STORE,
    Delay,
    LumpedGraph,
    TaskClass,
    Work,
)
from msl.topology.plan_costs import PlanCosts
from msl.topology.timings import NetworkCosts
from msl.topology.topology import Wire

NO_RUN = -1

_RATED_THREADS = 1024
_MAX_SIMULATED_RUNS = 30_000
_MIN_SIMULATED_PASSES, _MAX_SIMULATED_PASSES = 4, 16
_LARGE_CHUNK_BYTES = 1 << 20
"""A size at which bytes, rather than latencies, decide the longest path."""
_TANGENT_ROUNDING = 1e-8
"""The share of its time by which a tangent there may be off, as its slope is that of one byte."""
_NOT_CROSSED = -1.0

_Moment = tuple[float, int]
"""A time, and the run that brought it about."""


class PlanPrices(NamedTuple):
    """The costs of tasks and wires on one machine, for threadblocks of `threads` threads."""

    costs: PlanCosts
    network: NetworkCosts
    threads: int
    nodes: int

    def fixed_time(self, work: Work) -> float:
        """What a task takes before its first bytes leave."""
        costs = self.costs
        if work.requests:
            return costs.request
        round_trip = 2 * (work.read_latency + costs.hop) if work.remote_reads else 0.0
        return (
            (costs.operation if work.begins_operation else 0.0)
            + (costs.fence if work.is_fenced else 0.0)
            + work.entries * (work.local_reads * costs.load + round_trip)
        )

    def time_per_byte(self, work: Work) -> float:
        """For a port's connection, or for a threadblock, which stores while it loads more."""
        costs = self.costs
        if work.leaves_node:
            network = self.network
            rate = network.cross_rail_rate if work.changes_rail else network.connection_rate
            return wire_bytes_per_byte(work) / rate / BYTES_PER_MICROSECOND
        local_rate = costs.packet_rate if work.has_packets else costs.local_rate
        reading = work.local_reads / local_rate + work.remote_reads / costs.read_rate
        writing = work.remote_writes * wire_bytes_per_byte(work) / costs.write_rate
        slowdown = _RATED_THREADS / self.threads
        return work.entries * max(reading, writing) * slowdown / BYTES_PER_MICROSECOND

    def capacity_per_byte(self, work: Work) -> float:
        """The bytes of a wire's capacity that one byte of payload takes up."""
        costs = self.costs
        overhead = costs.link_efficiency / costs.switch_efficiency if work.uses_switch else 1.0
        return wire_bytes_per_byte(work) * overhead

    def with_wires_halved(self) -> "PlanPrices":
        """What is left for each of two instances that share every wire."""
        costs = self.costs._replace(
            link_efficiency=self.costs.link_efficiency / 2,
            switch_efficiency=self.costs.switch_efficiency / 2,
        )
        network = self.network._replace(efficiency=self.network.efficiency / 2)
        return self._replace(costs=costs, network=network)

    def with_infinite_rates(self) -> "PlanPrices":
        """Bytes then cost threadblocks and connections nothing."""
        network = self.network._replace(connection_rate=inf, cross_rail_rate=inf)
        instant = self.with_costs(local_rate=inf, packet_rate=inf, read_rate=inf, write_rate=inf)
        return instant._replace(network=network)

    def with_costs(self, **changes: float) -> "PlanPrices":
        return self._replace(costs=self.costs._replace(**changes))  # type: ignore[arg-type]

    def capacity(self, wire: Wire | None) -> float:
        """The bytes that a wire carries in a microsecond, or the requests that a proxy serves."""
        if wire is None:
            return 1 / self.costs.request if self.costs.request else inf
        efficiency = self.costs.link_efficiency
        if wire.kind == "network":
            efficiency = usable_share(self.network.efficiency, self.nodes)
        return wire.bandwidth * efficiency * BYTES_PER_MICROSECOND

    def latency(self, delay: Delay) -> float:
        costs = self.costs
        beyond_wires = {
            IMMEDIATE: 0.0,
            LOCAL_STORE: costs.load,
            LOCAL_SYNC: costs.barrier,
            PEER_STORE: costs.hop,
            NETWORK: max(0.0, self.network.latency - costs.port_saving),
            COPY_ENGINE: costs.copy_engine,
        }
        return delay.wire_latency + beyond_wires[delay.way]


def wire_bytes_per_byte(work: Work) -> int:
    """Half of a packet is flags."""
    return 2 if work.has_packets else 1


class Run(NamedTuple):
    """One pass of one task. `cause` is the run that decided when it ended, if another one did."""

    task: int
    pass_number: int
    start: float
    end: float
    cause: int


class _PricedTask:
    """A class of tasks with its costs. Counter c has the marks 2c and 2c + 1.

    The first is reached when a raise has arrived in full, and the second when it has begun to.
    """

    def __init__(self, task: TaskClass, prices: PlanPrices) -> None:
        work = self.work = task.work
        self.moves_or_asks = bool(work.chunks or work.requests)
        self.fixed_time = prices.fixed_time(work)
        self.time_per_byte = prices.time_per_byte(work)
        """For the threadblock, or for the busiest wire if the class had it to itself."""
        self.queueing = 0.0
        """How much longer the proxy takes for the requests of the whole class than for one."""
        self.capacity_per_byte = prices.capacity_per_byte(work)
        self.data_stream: int | None = None
        self.request_stream: int | None = None
        """The WireQueue's numbers for it, where it shares wires or a proxy with other lanes."""
        self.waits_to_start = [
            (2 * counter + 1 if streams else 2 * counter, amount)
            for counter, amount, streams in task.waits
        ]
        self.waits_to_end = [2 * counter for counter, _, streams in task.waits if streams]
        self.raises_at_start: list[tuple[int, int, float]] = []
        self.raises_at_end: list[tuple[int, int, float]] = []
        for counter, count, delay, streams in task.raises:
            latency = prices.latency(delay)
            self.raises_at_end.append((2 * counter, count, latency))
            if work.has_packets:
                raises = self.raises_at_start if streams else self.raises_at_end
                raises.append((2 * counter + 1, count, latency))


class CallTiming:
    """The time that a call's lanes take, without the launch.

    A pipeline of many passes is simulated at two smaller sizes, and is then extrapolated.
    `can_hang` is asked only if the lanes stall. Without `has_wires`, no wire limits any transfer.
    """

    def __init__(
        self,
        graph: LumpedGraph,
        prices: PlanPrices,
        can_hang: Callable[[], bool],
        has_wires: bool = True,
    ) -> None:
        self.graph, self.can_hang = graph, can_hang
        self.tasks = [_PricedTask(task, prices) for task in graph.tasks]
        self.capacities: list[float] = []
        self.routes: list[list[tuple[int, int]]] = [[] for _ in graph.lanes]
        self.lane_of_stream = list(range(len(graph.lanes)))
        self._shared: list[tuple[bool, tuple[tuple[int, int], ...]]] = []
        narrowest: dict[tuple[bool, tuple[tuple[int, int], ...]], float] = {}
        for wire, flows in graph.wires:
            if has_wires or wire is None:
                key = wire is None, flows
                narrowest[key] = min(narrowest.get(key, inf), prices.capacity(wire))
        for (is_proxy, flows), capacity in narrowest.items():
            if capacity < inf:
                self._add_wire(is_proxy, flows, capacity)

        pipelines = [task.work.pipeline for task in graph.tasks if task.work.pipeline]
        paces = (each.unit_bytes // each.chunks for each in pipelines if each.chunks)
        self.chunk_bytes_per_pass = max(1, min(paces, default=1 << 62))
        affordable = _MAX_SIMULATED_RUNS // (len(pipelines) + 1) // 2 * 2
        self.simulated_passes = max(_MIN_SIMULATED_PASSES, min(affordable, _MAX_SIMULATED_PASSES))
        self._times: dict[tuple[int, bool], float] = {}

    def time(self, chunk_bytes: int) -> float:
        return max(self.simulated_time(chunk_bytes), self.floor(chunk_bytes))

    def simulated_time(self, chunk_bytes: int) -> float:
        """Can be below the floor where it is extrapolated from a pipeline that is still filling."""
        passes, per_pass = self.simulated_passes, self.chunk_bytes_per_pass
        if chunk_bytes <= passes * per_pass:
            return self._simulated(chunk_bytes, True)
        return self._on_line(chunk_bytes, passes // 2 * per_pass, passes * per_pass, True)

    def floor(self, chunk_bytes: int) -> float:
        """The longest path with no lane in another's way, or the busiest lane's or wire's work.

        Each path's length is linear in the size, and in the passes. So the longest is convex, and
        the same few tangents bound it from below at every size.
        """
        per_pass = self.chunk_bytes_per_pass
        in_first_pass, large = min(chunk_bytes, per_pass), min(per_pass, _LARGE_CHUNK_BYTES)
        paths = [self._on_line(in_first_pass, at - 1, at, False) for at in (2, max(2, large))]
        if paths[1] < inf:
            paths[1] -= _TANGENT_ROUNDING * self._simulated(max(2, large), False)
        if chunk_bytes >= 2 * per_pass:
            paths.append(self._on_line(chunk_bytes, per_pass, 2 * per_pass, False))
        return max(*paths, self._busiest(chunk_bytes))

    def _add_wire(
        self, is_proxy: bool, flows: tuple[tuple[int, int], ...], capacity: float
    ) -> None:
        """Only a wire that several classes of lanes share needs simulating."""
        for number, count in flows:
            task = self.tasks[number]
            if is_proxy:
                task.queueing = max(task.queueing, (count - 1) / capacity)
            else:
                alone = count * task.capacity_per_byte / capacity
                task.time_per_byte = max(task.time_per_byte, alone)
        if len({self.graph.lane_of_task[number] for number, _ in flows}) == 1:
            return
        for number, count in flows:
            task = self.tasks[number]
            if is_proxy:
                stream = task.request_stream = task.request_stream or self._new_stream(number)
            else:
                stream = task.data_stream = task.data_stream or self._new_stream(number)
            self.routes[stream].append((len(self.capacities), count))
        self.capacities.append(capacity)
        self._shared.append((is_proxy, flows))

    def _new_stream(self, task: int) -> int:
        self.routes.append([])
        self.lane_of_stream.append(self.graph.lane_of_task[task])
        return len(self.routes) - 1

    def _busiest(self, chunk_bytes: int) -> float:
        """The busiest lane's own work, and the same for a shared wire from its first use on."""
        works, time_per_pass, time_per_byte, first_uses = self._workloads
        passes = [work.passes(chunk_bytes) for work in works]
        sizes = [work.bytes_in_call(chunk_bytes) for work in works]
        return float((first_uses + time_per_pass @ passes + time_per_byte @ sizes).max(initial=0))

    @cached_property
    def _workloads(self) -> tuple[list[Work], Floats, Floats, Floats]:
        """What each kind of work costs each lane and each shared wire, and when those can begin."""
        works = list(dict.fromkeys(task.work for task in self.tasks))
        column = {work: number for number, work in enumerate(works)}
        lanes = len(self.graph.lanes)
        per_pass, per_byte = np.zeros((2, lanes + len(self._shared), len(works)))
        first_uses = np.zeros(len(per_pass))
        for lane, task in zip(self.graph.lane_of_task, self.tasks, strict=True):
            per_pass[lane, column[task.work]] += task.fixed_time
            per_byte[lane, column[task.work]] += task.time_per_byte
        runs = SimulatedLanes(self, 1, False, keeps_runs=True).runs if self._shared else []
        starts = {run.task: run.start for run in reversed(runs)}
        for number, (is_proxy, flows) in enumerate(self._shared):
            first_uses[lanes + number] = min(starts.get(task, 0.0) for task, _ in flows)
            for task_number, count in flows:
                task, share = self.tasks[task_number], count / self.capacities[number]
                if is_proxy:
                    per_pass[lanes + number, column[task.work]] += share
                else:
                    per_byte[lanes + number, column[task.work]] += share * task.capacity_per_byte
        return works, per_pass, per_byte, first_uses

    def _on_line(self, chunk_bytes: int, small: int, large: int, shares_wires: bool) -> float:
        """The time on the straight line through those of two other sizes."""
        before, after = (self._simulated(each, shares_wires) for each in (small, large))
        if inf in (before, after):
            return inf
        return after + max(after - before, 0.0) / (large - small) * (chunk_bytes - large)

    def _simulated(self, chunk_bytes: int, shares_wires: bool) -> float:
        key = chunk_bytes, shares_wires and bool(self._shared)
        if key not in self._times:
            self._times[key] = SimulatedLanes(self, *key).time
        return self._times[key]


class SimulatedLanes:
    """One call with every pass of its pipelines. `time` is infinite if it hangs."""

    def __init__(
        self,
        timing: CallTiming,
        chunk_bytes: int,
        shares_wires: bool = True,
        keeps_runs: bool = False,
    ) -> None:
        self._timing, self._chunk_bytes = timing, chunk_bytes
        self._shares_wires, self._keeps_runs = shares_wires, keeps_runs
        self.runs: list[Run] = []
        self._arrivals: dict[int, list[_Moment]] = defaultdict(list)
        self._waiting: dict[int, list[int]] = defaultdict(list)
        self._released: dict[int, _Moment] = {}
        lanes = range(len(timing.graph.lanes))
        self._clocks = [0.0] * len(lanes)
        self._unfinished = set(lanes)
        routes = timing.routes if shares_wires else timing.routes[: len(lanes)]
        self._queue = WireQueue(timing.capacities if shares_wires else (), routes)
        threads = [self._lane(number) for number in lanes]
        resumed_by_stream = [threads[lane] for lane in timing.lane_of_stream]
        self._queue.run(resumed_by_stream)
        # Single threads can overtake a wait of their threadblock, so a sound plan can stall here.
        while self._unfinished and not timing.can_hang():
            lane = min(self._unfinished)
            self._released[lane] = max(*self._clocks, *self._queue.crossed_at), NO_RUN
            self._queue.runnable.append(lane)
            self._queue.run(resumed_by_stream)
        self.time = inf if self._unfinished else max(self._clocks, default=0.0)

    def critical_path(self) -> list[int]:
        """The chain of `runs` that decides when the call ends, in order of time."""
        path: dict[int, None] = {}
        run = max(range(len(self.runs)), key=lambda number: self.runs[number].end, default=NO_RUN)
        while run != NO_RUN and run not in path:
            path[run] = None
            run = self.runs[run].cause
        return list(reversed(path))

    def _lane(self, lane: int) -> Thread:
        chunk_bytes, tasks, runs = self._chunk_bytes, self._timing.tasks, self.runs
        keeps_runs = self._keeps_runs
        taken: dict[int, int] = {}
        end, run = 0.0, NO_RUN
        for pipeline, numbers in self._timing.graph.lanes[lane]:
            for pass_number in range(pipeline.passes(chunk_bytes) if pipeline else 1):
                for number in numbers:
                    task = tasks[number]
                    start, cause = end, run
                    for mark, amount in task.waits_to_start:
                        needed = self._needed(taken, mark, amount)
                        while (arrival := self._arrival(lane, mark, needed)) is None:
                            self._clocks[lane] = start
                            yield
                        if arrival[0] > start:
                            start, cause = arrival
                    sending = end = start + task.fixed_time
                    if keeps_runs:
                        run = len(runs)
                        runs.append(Run(number, pass_number, start, end, cause))
                    if task.moves_or_asks:
                        size = task.work.bytes_in_pass(chunk_bytes, pass_number)
                        end += max(size * task.time_per_byte, task.queueing)
                        self._raise(task.raises_at_start, sending, run)
                        for stream in self._send(task, start, sending, size):
                            while (crossed := self._queue.crossed_at[stream]) == _NOT_CROSSED:
                                yield
                            end = max(end, crossed)
                        for mark in task.waits_to_end:
                            while (arrival := self._arrival(lane, mark, 1)) is None:
                                yield
                            if arrival[0] + task.fixed_time > end:
                                end, cause = arrival[0] + task.fixed_time, arrival[1]
                        if keeps_runs:
                            runs[run] = Run(number, pass_number, start, end, cause)
                    if task.raises_at_end:
                        self._raise(task.raises_at_end, end, run)
        self._clocks[lane] = end
        self._unfinished.remove(lane)

    def _needed(self, taken: dict[int, int], mark: int, amount: int) -> int:
        """How many raises a lane's next wait needs, counted from the start of the call."""
        if not amount:
            return 1
        taken[mark] = taken.get(mark, -self._timing.graph.initial_counts[mark // 2]) + amount
        return taken[mark]

    def _arrival(self, lane: int, mark: int, needed: int) -> _Moment | None:
        """When `needed` raises have arrived. If that is not known yet, the lane will be woken."""
        if needed <= 0:
            return 0.0, NO_RUN
        if len(arrivals := self._arrivals[mark]) >= needed:
            return arrivals[needed - 1]
        self._waiting[mark].append(lane)
        return self._released.pop(lane, None)

    def _raise(self, raises: list[tuple[int, int, float]], time: float, run: int) -> None:
        for mark, count, latency in raises:
            arrivals, arrival = self._arrivals[mark], (time + latency, run)
            place = bisect(arrivals, arrival)
            arrivals[place:place] = [arrival] * count
            if mark in self._waiting:
                self._queue.runnable.extend(self._waiting.pop(mark))

    def _send(self, task: _PricedTask, start: float, sending: float, size: float) -> list[int]:
        """Hands the task's requests and its data to the shared wires, and returns their streams."""
        pieces = []
        if self._shares_wires and task.request_stream:
            pieces.append((start, task.request_stream, 1.0))
        if self._shares_wires and task.data_stream and size:
            pieces.append((sending, task.data_stream, size * task.capacity_per_byte))
        for piece in pieces:
            self._queue.crossed_at[piece[1]] = _NOT_CROSSED
            self._queue.send(piece)
        return [stream for _, stream, _ in pieces]
