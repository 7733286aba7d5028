"""The timing model of MSCCL XML, whose threadblocks pass pieces through bounded FIFOs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from math import inf, isclose

import numpy as np

from msl.backends.executable import Executable
from msl.backends.msccl.executable import MscclExecutable
from msl.backends.msccl.execution import connect, match_messages
from msl.backends.msccl.hazards import network_hang
from msl.backends.msccl.targets import (
    MAX_ITERATIONS,
    PIECES_IN_FLIGHT,
    MscclTarget,
    Pieces,
    collective_name,
    cut_into_pieces,
)
from msl.backends.room import copies_that_fit
from msl.diagnostics import Site, plural
from msl.ir.collectives import blocks_in_size
from msl.ir.columns import Floats, Ints, expand, ints, offsets, totals
from msl.ir.operations import Operations
from msl.ir.schedule import NEEDS_FUSED_KERNEL, NOBODY, SENDS, Schedule
from msl.simulator.costs import BYTES_PER_MICROSECOND, Prices, calibration_of, costs_of, network_of
from msl.simulator.model import Timing, TimingModel
from msl.simulator.network import check_rank_count, find_routes, link_loads, wire_name
from msl.simulator.results import LinkLoad, Timeline
from msl.simulator.symmetry import WireClass, lump
from msl.simulator.threadblocks import Programs, SimulatedCall, Task
from msl.support.units import format_number
from msl.topology import Topology
from msl.topology.timings import CALIBRATED, ROUGHLY_FITTED, Calibration, NetworkCosts
from msl.topology.topology import resident_threadblocks

NETWORK_FITTED = "latency", "message", "connection_rate", "cross_rail_rate", "rendezvous"
"""The fields of NetworkCosts that the times of files determine."""

_MAX_SIMULATED_PIECES = 24_000
_USUAL_SIMULATED_ITERATIONS = 16
_MAX_SIMULATED_ITERATIONS = 128
_STEADY_TOLERANCE = 0.01

_MAX_TIMELINE_ROWS = 200_000
_MAX_TIMELINE_ITERATIONS = 8
_ROUNDING_SLACK_US = 1e-6

_LATENCY_BOUND_SHARE = 0.6
"""A call is latency-bound if an empty call takes this share of its time."""
_LINK_BOUND_SHARE = 0.8
"""A wire that is full for this share of the time is the limit, whatever else is slow."""
_WORTHWHILE_SHARE = 0.9
"""Advice is given only if following it leaves at most this share of the time."""
_MORE_INSTANCES = "more instances would help"


def fifo_model(executable: Executable, topology: Topology) -> "FifoModel | None":
    """The model of a file of MSCCL XML; None for any other format.

    Raises MslError if the file cannot run to its end at any size.
    """
    if not isinstance(executable, MscclExecutable):
        return None
    operations = executable.execution().operations
    return FifoModel(executable.schedule, operations, executable.target, topology)


def _pieces_of_call(schedule: Schedule, target: MscclTarget, chunks: int, size: int) -> Pieces:
    """The pieces of a call whose `size` bytes are divided into `chunks`."""
    return cut_into_pieces(schedule, target, max(1, -(-size // chunks)))


class FifoModel(TimingModel):
    """Predicts the time of a two-sided schedule on one topology."""

    def __init__(
        self, schedule: Schedule, operations: Operations, target: MscclTarget, topology: Topology
    ) -> None:
        def locate(block: int) -> tuple[str, Site | None]:
            return schedule.block_name(block), schedule.site_of_block(block)

        check_rank_count(schedule.ranks, topology, schedule.site)
        self.schedule, self.operations = schedule, operations
        self._target, self._topology = target, topology
        blocks = schedule.blocks
        sent = np.where(SENDS[operations.type], operations.count, 0)
        self._chunks_sent = totals(operations.block, len(blocks), sent)
        self.connections = connect(schedule)
        is_sender = self._chunks_sent > 0
        self.routes = find_routes(topology, blocks.rank, blocks.send_peer, is_sender, locate)
        self.wires = self.routes.wires
        self.lumped = lump(operations, *self.connections, self.routes)
        self.programs = Programs(self.lumped.blocks)
        blocks_per_size = blocks_in_size(collective_name(schedule.coll), schedule.ranks)
        self._chunks_in_size = schedule.chunks_per_loop * blocks_per_size
        crosses_nodes = self.routes.leaves_node.any()
        self._network_hang = (
            network_hang(schedule.protocol, schedule.coll) if crosses_nodes else None
        )
        self.price_with(costs_of(topology))

    def price_with(self, calibration: Calibration, network: NetworkCosts | None = None) -> None:
        """Replaces the machine's constants, as fitting them does many times."""
        topology = self._topology
        network = network or network_of(topology)
        self.prices = Prices(calibration, self.schedule.protocol, network, topology.node_count or 1)
        self.timing = KernelTiming(self.programs, self.lumped.wires, self.prices)
        self._timing_without_wires = KernelTiming(self.programs, (), self.prices)

    @property
    def calibration(self) -> str:
        """The machine's status, lowered for a runtime or for steps that were not measured."""
        status, target = calibration_of(self._topology, self.schedule.protocol), self._target
        cannot_run = not target.runs_fused_steps and NEEDS_FUSED_KERNEL[self.operations.type].any()
        if status == CALIBRATED and (target.name != self.prices.calibration.runtime or cannot_run):
            return ROUGHLY_FITTED
        return status

    def pieces(self, size: int) -> Pieces:
        """How the runtime cuts a call into loop iterations and pieces."""
        return _pieces_of_call(self.schedule, self._target, self._chunks_in_size, size)

    def time(self, size: int) -> float:
        if self._unsimulated_hang(size):
            return inf
        return self.prices.call(self.timing.time(self.pieces(size)))

    def floor(self, size: int) -> float:
        return self.prices.call(self.timing.floor(self.pieces(size)))

    def copies(self) -> Callable[[int], Timing]:
        programs, wires, prices, own = self.programs, self.lumped.wires, self.prices, self.timing
        schedule, target, chunks = self.schedule, self._target, self._chunks_in_size
        header = replace(schedule, steps=schedule.steps.take(ints([])))

        def timing_of(copies: int) -> Timing:
            def pieces(size: int) -> Pieces:
                return _pieces_of_call(header, target, chunks, size // copies)

            crowded = [
                wire._replace(flows=tuple((block, copies * flows) for block, flows in wire.flows))
                for wire in wires
            ]
            timing = own if copies == 1 else KernelTiming(programs, crowded, prices)
            return Timing(
                time=lambda size: prices.call(timing.time(pieces(size))),
                floor=lambda size: prices.call(timing.floor(pieces(size))),
            )

        return timing_of

    def link_loads(self, size: int) -> tuple[LinkLoad, ...]:
        chunk_bytes = size / self._chunks_in_size
        return link_loads(self.routes, self._chunks_sent, chunk_bytes, self.prices, self.time(size))

    def limit(self, size: int) -> str:
        """Found by asking what the call would take without each resource's cost."""
        time, prices = self.time(size), self.prices
        if time == inf:
            deadlock = "threadblocks wait for each other; `mslc verify` shows which"
            return f"hangs: {self._unsimulated_hang(size) or deadlock}"
        if time <= prices.calibration.least_call:
            return f"launch-bound: the host issues a call every {format_number(time)} us"
        if (launch := prices.costs.launch) >= time / 2:
            quickest = min(each.launch for each in prices.calibration.protocols.values())
            advice = "; use another protocol" if quickest < launch / 2 else ""
            cause = f"{prices.protocol} takes {format_number(launch)} us to start"
            return f"launch-bound: {cause}{advice}"
        if (empty := self.time(1)) >= _LATENCY_BOUND_SHARE * time:
            advice = "LL or fewer hops" if self._is_faster_with("LL", size) else "fewer hops"
            cause = f"an empty call takes {format_number(empty)} us"
            return f"latency-bound: {cause}; {advice} would help"
        busiest = next(iter(self.link_loads(size)), None)
        if busiest and (busiest.busy >= _LINK_BOUND_SHARE or self._wires_cost_most(size)):
            load = f"{plural(busiest.flows, 'flow')}, and is full {busiest.busy:.0%} of the time"
            return f"link-bound: {wire_name(busiest.tail, busiest.head)} carries {load}"
        advice = self._advice_on_instances(size)
        if advice != _MORE_INSTANCES and self._is_faster_with("Simple", size):
            advice += "; Simple would help"
        return f"threadblock-bound: {advice}"

    def timeline(self, size: int) -> Timeline:
        operations, whole, time = self.operations, self.pieces(size), self.time(size)
        per_iteration = max(1, len(operations))
        shown = min(
            whole.iterations,
            self.timing.simulated_iterations,
            _MAX_TIMELINE_ITERATIONS,
            max(1, _MAX_TIMELINE_ROWS // per_iteration),
        )
        pieces = whole
        if shown < whole.iterations:
            pieces = whole._replace(iterations=shown, last_chunk_bytes=whole.chunk_bytes)
        call = self.timing.call(pieces)

        # The call has times for each class, so find each row's place among those.
        iteration, operation = np.divmod(np.arange(shown * len(operations)), per_iteration)
        lengths = totals(operations.block, len(self.schedule.blocks))
        first_of_class = offsets(ints([len(times) for times in call.ends]))
        block = operations.block[operation]
        position = iteration * lengths[block] + expand(lengths)[1][operation]
        place = first_of_class[self.lumped.class_of_block[block]] + position
        launch = time - self.timing.time(whole)
        start, end = (
            np.array([moment for times in by_class for moment in times])[place] + launch
            for by_class in (call.starts, call.ends)
        )
        return Timeline(
            bytes=size,
            time_us=time,
            limit=self.limit(size),
            iterations=whole.iterations,
            shown_iterations=shown,
            operation=operations.first_step[operation],
            last_operation=operations.last_step[operation],
            iteration=iteration,
            start=start,
            end=end,
            critical=_CriticalPath(self, start, end, call.iterations).rows(),
            links=self.link_loads(size),
        )

    def _unsimulated_hang(self, size: int) -> str | None:
        """Why a call hangs, if it does so for a cause that the simulation does not see."""
        if self.pieces(size).iterations > MAX_ITERATIONS and len(self.operations.wait_owner):
            return f"it needs over {MAX_ITERATIONS:,} loop iterations"
        return self._network_hang

    def _wires_cost_most(self, size: int) -> bool:
        """Whether the wires add more time than the threadblocks' own work does."""
        without_wires = self.prices.call(self._timing_without_wires.time(self.pieces(size)))
        return self.time(size) - without_wires >= without_wires - self.time(1)

    def _advice_on_instances(self, size: int) -> str:
        """Recommends more only if twice as many fit, and are predicted to be clearly faster."""
        schedule, target = self.schedule, self._target
        max_threadblocks = min(resident_threadblocks(self._topology), target.max_threadblocks)
        if (
            2 * schedule.peak_threadblocks() > max_threadblocks
            or 2 * schedule.channels > target.channels
        ):
            return "there is no room for twice the instances"
        if self._copies_that_fit() < 2:
            return "twice the instances may not fit"
        if self.copies()(2).time(size) > _WORTHWHILE_SHARE * self.time(size):
            return "twice the instances would gain little"
        return _MORE_INSTANCES

    def _is_faster_with(self, protocol: str, size: int) -> bool:
        """Whether the same schedule is clearly faster with another protocol."""
        schedule, own = replace(self.schedule, protocol=protocol), self.prices
        hangs = self.routes.leaves_node.any() and network_hang(protocol, schedule.coll)
        if protocol == own.protocol or hangs:
            return False
        prices = Prices(own.calibration, protocol, own.network, self._topology.node_count or 1)
        pieces = _pieces_of_call(schedule, self._target, self._chunks_in_size, size)
        timing = KernelTiming(self.programs, self.lumped.wires, prices)
        wanted = _WORTHWHILE_SHARE * self.time(size)
        return all(prices.call(price(pieces)) <= wanted for price in (timing.floor, timing.time))

    def _copies_that_fit(self) -> int:
        schedule, operations = self.schedule, self.operations
        sends = totals(operations.block[SENDS[operations.type]], len(schedule.blocks))
        busiest = int(totals(schedule.blocks.rank, schedule.ranks, sends).max())
        return copies_that_fit(schedule.ranks, busiest, schedule.channels, int(sends.max()))


class KernelTiming:
    """The time that a schedule's threadblocks take, without the launch.

    A call of more than `simulated_iterations` is simulated until its pace is steady, and is then
    extrapolated at that pace.
    """

    def __init__(self, programs: Programs, wires: Sequence[WireClass], prices: Prices) -> None:
        self._programs, self._prices = programs, prices
        self._wires = self._limiting_wires(wires)
        self._affordable_iterations = max(2, _MAX_SIMULATED_PIECES // (programs.chunks + 1))
        self.simulated_iterations = min(_USUAL_SIMULATED_ITERATIONS, self._affordable_iterations)
        self._times: dict[Pieces, float] = {}

    def time(self, pieces: Pieces) -> float:
        chunk_bytes = pieces.chunk_bytes
        if pieces.iterations <= self.simulated_iterations:
            return self._simulated_time(pieces)
        if self._time_of_full(self.simulated_iterations, chunk_bytes) == inf:
            return inf
        known = self._iterations_until_steady(pieces)
        if pieces.iterations <= known:
            return self._simulated_time(pieces)
        rest = pieces.iterations - 1 - known + pieces.last_chunk_bytes / chunk_bytes
        return self._time_of_full(known, chunk_bytes) + rest * self._pace(known, chunk_bytes)

    def floor(self, pieces: Pieces) -> float:
        """The work of the busiest threadblock or wire, which no simulation can undercut."""
        iterations = pieces.iterations - 1 + pieces.last_chunk_bytes / max(1, pieces.chunk_bytes)
        tasks = self._tasks(pieces.chunk_bytes, pieces.chunks_per_piece)
        busy, sent = [task.busy for task in tasks], [task.sent for task in tasks]
        block_times, wire_times = self._programs.counts @ busy, self._time_per_byte @ sent
        return iterations * float(max(block_times.max(initial=0), wire_times.max(initial=0)))

    def call(self, pieces: Pieces) -> SimulatedCall:
        """Simulates every iteration, however many there are."""
        iterations = []
        if pieces.iterations > 1:
            iterations = [self._tasks(pieces.chunk_bytes, 1)] * (pieces.iterations - 1)
        iterations.append(self._tasks(pieces.last_chunk_bytes, pieces.chunks_per_piece))
        slots = PIECES_IN_FLIGHT[self._prices.protocol]
        return SimulatedCall(self._programs, self._wires, self._prices, slots, iterations)

    def _iterations_until_steady(self, pieces: Pieces) -> int:
        """Doubles the iterations while the pace still changes, as FIFOs can take long to fill."""
        known = self.simulated_iterations
        maximum = min(self._affordable_iterations, _MAX_SIMULATED_ITERATIONS)
        while known < pieces.iterations and 2 * known <= maximum:
            before, now = (self._pace(n, pieces.chunk_bytes) for n in (known // 2, known))
            if isclose(before, now, rel_tol=_STEADY_TOLERANCE):
                break
            known *= 2
        return known

    def _pace(self, iterations: int, chunk_bytes: int) -> float:
        """The time that one iteration adds, averaged over the second half of `iterations`."""
        half = iterations // 2
        added = self._time_of_full(iterations, chunk_bytes) - self._time_of_full(half, chunk_bytes)
        return max(added / (iterations - half), self.floor(Pieces(1, chunk_bytes, chunk_bytes, 1)))

    def _time_of_full(self, iterations: int, chunk_bytes: int) -> float:
        """The time of a call whose last iteration is as large as the others."""
        return self._simulated_time(Pieces(iterations, chunk_bytes, chunk_bytes, 1))

    def _simulated_time(self, pieces: Pieces) -> float:
        if pieces not in self._times:
            self._times[pieces] = self.call(pieces).time
        return self._times[pieces]

    def _tasks(self, chunk_bytes: int, chunks_per_piece: int) -> list[Task]:
        return self._programs.tasks(self._prices, chunk_bytes, chunks_per_piece)

    @cached_property
    def _time_per_byte(self) -> Floats:
        """For each wire and shape, the wire's time if each operation of that shape sends a byte."""
        counts, wires = self._programs.counts, self._wires
        table = np.zeros((len(wires), counts.shape[1]))
        if rows := [(number, *flow) for number, wire in enumerate(wires) for flow in wire.flows]:
            numbers, blocks, flows = np.transpose(rows)
            np.add.at(table, numbers, flows[:, None] * counts[blocks])
        table /= np.array([self._capacity(wire) for wire in wires])[:, None]
        return table

    def _limiting_wires(self, wires: Sequence[WireClass]) -> list[WireClass]:
        """The wires that their senders can fill; of those with the same flows, the narrowest."""
        narrowest: dict[tuple[tuple[int, int], ...], WireClass] = {}
        for wire in sorted(filter(self._can_fill, wires), key=self._capacity):
            narrowest.setdefault(wire.flows, wire)
        return list(narrowest.values())

    def _can_fill(self, wire: WireClass) -> bool:
        if wire.example.kind == "network":  # messages fill a NIC however small they are
            return True
        demand = sum(flows for _, flows in wire.flows) * self._prices.costs.send_rate
        return demand * BYTES_PER_MICROSECOND > self._capacity(wire)

    def _capacity(self, wire: WireClass) -> float:
        return self._prices.capacity_of(wire.example)


class _CriticalPath:
    """The chain of a timeline's rows that decides when the call ends.

    It is found by walking back from the last row to end, each time to what held that row up.
    """

    def __init__(
        self, model: FifoModel, start: Floats, end: Floats, tasks: list[list[Task]]
    ) -> None:
        self._model, self._start, self._end, self._tasks = model, start, end, tasks
        self._sender = match_messages(model.schedule, model.operations, model.connections)
        self._first_operation = offsets(totals(model.operations.block, len(model.schedule.blocks)))

    def rows(self) -> Ints:
        path: dict[int, None] = {}
        row = int(self._end.argmax()) if len(self._end) else NOBODY
        while row != NOBODY:
            path[row] = None
            row = next((cause for cause in self._causes(row) if cause not in path), NOBODY)
        return ints(list(reversed(path)))

    def _causes(self, row: int) -> list[int]:
        """The rows that may have held this one up, the likeliest first."""
        model, operations = self._model, self._model.operations
        start, end = self._start, self._end
        iteration, op = divmod(row, len(operations))
        iteration_row = row - op
        block = operations.block[op]
        first, last = self._first_operation[block], self._first_operation[block + 1] - 1
        waits = slice(*np.searchsorted(operations.wait_owner, [op, op + 1]))
        on_rank: list[int] = (iteration_row + operations.wait_target[waits]).tolist()
        wait = model.prices.calibration.wait if on_rank else 0.0
        if op > first:
            on_rank.append(row - 1)
        elif iteration:
            on_rank.append(int(iteration_row - len(operations) + last))
        on_rank.sort(key=lambda cause: -end[cause])
        ready = end[on_rank[0]] + wait if on_rank else start.min()
        _, shape = model.programs.operations[model.lumped.class_of_block[block]][op - first]
        task = self._tasks[iteration][shape]
        if end[row] <= ready + task.busy + _ROUNDING_SLACK_US:
            return on_rank
        if self._sender[op] != NOBODY:
            return [int(iteration_row + self._sender[op]), *on_rank]
        if SENDS[operations.type[op]] and start[row] > ready + _ROUNDING_SLACK_US:
            return [*self._freed_slot(block, start[row]), *on_rank]
        return on_rank

    def _freed_slot(self, block: int, time: float) -> list[int]:
        """The receiver's last row to begin before `time`, when `block` could send again."""
        receiver = self._model.connections.downstream[block]
        own = np.arange(self._first_operation[receiver], self._first_operation[receiver + 1])
        rows = (np.arange(len(self._tasks))[:, None] * len(self._model.operations) + own).ravel()
        earlier: list[int] = rows[self._start[rows] < time][-1:].tolist()
        return earlier
