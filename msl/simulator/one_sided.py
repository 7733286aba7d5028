"""The timing model of MSCCL++ plans, whose threadblocks read and write their peers' memory."""

from collections.abc import Callable, Hashable, Iterable
from functools import cache, cached_property, partial
from math import inf

import numpy as np

from msl.backends.executable import Executable
from msl.backends.mscclpp.executable import PlanExecutable
from msl.backends.mscclpp.verifier.load_rules import load_faults
from msl.backends.target import MAX_SHARED_PACKET_BYTES
from msl.diagnostics import MslError, plural
from msl.ir.collectives import OUTPUT
from msl.ir.columns import Ints, changes, distinct, ints, totals
from msl.ir.schedule import NOBODY
from msl.simulator.costs import network_of
from msl.simulator.model import Timing, TimingModel
from msl.simulator.network import check_rank_count, wire_name
from msl.simulator.plan_constants import borrowing, plan_costs_of, plan_status
from msl.simulator.plan_tasks import plan_tasks
from msl.simulator.results import LinkLoad, Timeline
from msl.simulator.task_timing import (
    CallTiming,
    PlanPrices,
    SimulatedLanes,
    wire_bytes_per_byte,
)
from msl.simulator.tasks import (
    COPY_ENGINE,
    NETWORK,
    SharedWire,
    lump,
    unlumped,
)
from msl.support.garbage import collector_paused
from msl.support.units import format_number
from msl.topology import Topology
from msl.topology.plan_costs import PlanCosts
from msl.topology.timings import NetworkCosts
from msl.topology.topology import resident_threadblocks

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


@collector_paused()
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


def _can_hang(executable: PlanExecutable) -> bool:
    return any(fault.code in _HANGS for fault in executable.faults)


class OneSidedModel(TimingModel):
    """Predicts the time of a plan on one topology, for calls that follow each other in a graph."""

    finds_every_hang = False

    def __init__(self, executable: PlanExecutable, topology: Topology) -> None:
        self._executable, self._plan, self._topology = executable, executable.plan, topology
        # Not a method, which would tie the plan into a cycle that only the collector frees.
        self._can_hang = partial(_can_hang, executable)
        self.graph, self._operation_of_task = plan_tasks(executable, topology)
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

    def copies(self) -> Callable[[int], Timing]:
        """They share each request to the proxy where msl's instances do."""
        lumped, prices, chunks = self.lumped, self.prices, self._chunks_in_size
        largest_shared = chunks * MAX_SHARED_PACKET_BYTES if self._plan.uses_packets else inf

        def timing_of(copies: int) -> Timing:
            @cache
            def crowded(requests: int) -> CallTiming:
                wires = [
                    SharedWire(
                        wire, tuple((t, n * (copies if wire else requests)) for t, n in flows)
                    )
                    for wire, flows in lumped.wires
                ]
                return CallTiming(lumped._replace(wires=wires), prices, can_hang=lambda: False)

            def priced(price: Callable[[CallTiming, int], float], size: int) -> float:
                timing = crowded(1 if size <= largest_shared else copies)
                return prices.costs.launch + price(timing, max(1, -(-size // (chunks * copies))))

            return Timing(partial(priced, CallTiming.time), partial(priced, CallTiming.floor))

        return timing_of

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

        operation_of_task = self._operation_of_task.tolist()
        rows: dict[tuple[int, int], int] = {}
        row_of_run: list[int] = []
        starts: list[float] = []
        ends: list[float] = []
        for run in call.runs:
            if (operation := operation_of_task[run.task]) == NOBODY:
                row_of_run.append(NOBODY)
                continue
            row = rows.setdefault((operation, run.pass_number), len(rows))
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
        if doubled > MAX_INITIAL_THREADBLOCKS and not doubled % MAX_INITIAL_THREADBLOCKS:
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
