"""Runs one call's threadblocks until all have ended or none can go on, and records its events.

A threadblock goes on only when its whole operation is complete. Counters only rise and packets stay
once written, so what can complete does not depend on the order, and one run decides a deadlock.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Generator, Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from msl.backends.findings import Finding
from msl.backends.mscclpp.plan import (
    PACKET_OPERATIONS,
    PORT,
    SEMAPHORE,
    SIGNALS,
    WAITS,
    ExecutionPlan,
    Operation,
    SyncCounter,
    Threadblock,
)
from msl.backends.mscclpp.verifier.expand import PACKETS, Access, DataStep, Expansion
from msl.backends.mscclpp.verifier.happens_before import (
    EdgeKind,
    EventGraph,
    Gate,
    Link,
    StepEvent,
)
from msl.diagnostics import plural

# Looking up a member of an Enum is slow, and these are needed for every event.
_PROGRAM_ORDER = EdgeKind.PROGRAM_ORDER
_PACKET = EdgeKind.PACKET
_SIGNAL = EdgeKind.SIGNAL
_RELAXED_SIGNAL = EdgeKind.RELAXED_SIGNAL


def unbalanced_counters(expansion: Expansion) -> list[Finding]:
    """An error if a call does not wait on each counter exactly as often as it raises it.

    Counters keep their values from one call to the next.
    """
    signals: list[SyncCounter] = []
    waits: list[SyncCounter] = []
    operations = [op for runs in expansion.instructions.values() for op, _ in runs if op.counters]
    for operation in operations:
        if operation.name in WAITS:
            waits += operation.counters
        elif operation.raises_counters:
            signals += operation.counters
    raised, taken = Counter(signals), Counter(waits)
    if raised.items() == taken.items():
        return []
    last_user = {
        counter: operation
        for operation in operations
        if operation.name in WAITS or operation.raises_counters
        for counter in operation.counters
    }
    broken = [counter for counter in last_user if raised[counter] != taken[counter]]
    counter = broken[0]
    adds, takes = ("release", "acquire") if counter.kind == SEMAPHORE else ("signal", "wait")
    message = (
        f"each call makes {plural(raised[counter], adds)} and {plural(taken[counter], takes)} on "
        f"{counter}, whose count carries over to the next call"
    )
    finding = expansion.plan.error("unbalanced", message, last_user[counter])
    return [finding.repeated(len(broken), "counter")]


class _Slot(NamedTuple):
    """A range of one rank's packets, of which every access reaches either all or none."""

    rank: int
    number: int


class _Barrier(NamedTuple):
    """One meeting of the threadblocks that use a barrier id."""

    rank: int
    id: int
    meeting: int


_Wait = tuple[Operation, int, int, Gate | None]
"""(operation, thread, epoch, end) of a wait's entry. Only one on a shared counter has an end."""


@dataclass(slots=True)
class _CounterState:
    """The signals and waits on one counter so far."""

    initial: int
    is_shared: bool
    """Whether several threadblocks wait on it."""
    signals: list[tuple[Gate, EdgeKind]] = field(default_factory=list)
    is_awaited: bool = False
    waits: int = 0
    delivered: int = 0
    last_wait: _Wait | None = None


class _CounterStates(dict[SyncCounter, _CounterState]):
    """The state of each counter that a call has used."""

    def __init__(self, plan: ExecutionPlan) -> None:
        self._plan = plan

    def __missing__(self, counter: SyncCounter) -> _CounterState:
        plan = self._plan
        state = _CounterState(plan.initial_count(counter), counter in plan.shared_counters)
        self[counter] = state
        return state


class _Threads:
    """The state of a running threadblock: what its threads have done since they last met."""

    __slots__ = (
        "block",
        "chain",
        "completed",
        "epoch",
        "gate",
        "learned",
        "steps",
        "strides",
        "threads",
    )

    def __init__(self, block: Threadblock, start: Gate) -> None:
        self.block = block
        self.completed = 0
        """The instructions behind the block."""
        self.gate = start
        self.chain: int | None = None
        """That of the gates at which all of its threads have met."""
        self.epoch = 0
        self.steps: list[StepEvent] = []
        self.strides: dict[str, list[StepEvent]] = defaultdict(list)
        """For each stride, the steps that were last at some position; the longest is first."""
        self.threads: dict[int, dict[Gate, EdgeKind]] = {}
        """What thread j alone comes after, by its waits and port requests."""
        self.learned: dict[Gate, EdgeKind] = {}
        """What some thread comes after, though not a known one."""


_Run = Generator[Hashable, None, None]
"""Yields whatever it has to wait for."""


class _QueueTail(NamedTuple):
    """A request to a port that no other is known to follow."""

    threads: _Threads
    thread: int
    epoch: int
    queued: Gate
    complete: Gate


class _UnknownOrderError(Exception):
    """Program order does not tell which of two requests to a port is queued first."""


def run_call(expansion: Expansion, marks_requests: bool = False) -> "CallRun":
    """Runs a call, ordering each wait after only those signals that it must have counted.

    A run assumes that signals arrive in the order in which it made them. Where nothing ensures
    that, the call is run again without the assumption. So it is if requests prove to need marks.
    """
    unordered: set[tuple[SyncCounter, int]] = set()
    while True:
        try:
            call = CallRun(expansion, unordered, marks_requests)
        except _UnknownOrderError:
            marks_requests = True
            continue
        more = set(call.overtaken_signals())
        if not more:
            return call
        unordered |= more


class CallRun:
    """One run of all threadblocks.

    The n-th wait on a counter comes after its first n signals, unless (counter, n) is among
    `unordered`: then a later signal can overtake one of them, and only a later wait is sure of it.

    With `marks_requests`, the moment at which a request is queued at a port has a gate of its own.
    Only two requests that program order leaves open need that.
    """

    def __init__(
        self, expansion: Expansion, unordered: set[tuple[SyncCounter, int]], marks_requests: bool
    ) -> None:
        self._expansion = expansion
        self._plan = plan = expansion.plan
        self._unordered = unordered
        self._marks_requests = marks_requests
        self.order = EventGraph(plan.ranks)
        self.competing_waits: tuple[SyncCounter, Operation, Operation] | None = None
        """Two waits on one counter, either of which can take the other's signal."""
        self._counters = _CounterStates(plan)
        self._queues: dict[SyncCounter, list[tuple[Gate, Gate]]] = defaultdict(list)
        self._queue_tails: dict[SyncCounter, list[_QueueTail]] = defaultdict(list)
        self._arrivals: dict[_Barrier, dict[Threadblock, Gate]] = defaultdict(dict)
        self._departures: dict[_Barrier, Gate] = {}
        self._divide_packets()
        self._waiting: dict[Hashable, list[_Threads]] = defaultdict(list)
        self._blocked: dict[Threadblock, tuple[_Threads, Hashable]] = {}
        self._ready: deque[_Threads] = deque()
        self._run_all()

    @property
    def hangs(self) -> bool:
        return bool(self._blocked)

    @property
    def is_balanced(self) -> bool:
        """Whether the call ends, and has then waited on each counter as often as it raised it."""
        states = self._counters.values()
        return not self.hangs and all(state.waits == len(state.signals) for state in states)

    def _divide_packets(self) -> None:
        """Cuts each rank's packets into slots, wherever an access begins or ends."""
        edges: list[set[int]] = [set() for _ in self._plan.gpus]
        for step in self._expansion.steps if self._plan.uses_packets else ():
            for rank, buffer, start, stop in step.sources + step.destinations:
                if buffer == PACKETS:
                    edges[rank].add(start)
                    edges[rank].add(stop)
        self._slot_edges = [sorted(offsets) for offsets in edges]
        self._slot_at = [{edge: n for n, edge in enumerate(row)} for row in self._slot_edges]
        self._slot_writers: list[list[tuple[StepEvent, Access] | None]] = [
            [None] * len(row) for row in edges
        ]

    def _run_all(self) -> None:
        order = self.order
        blocks = [_Threads(b, order.kernel_starts[b.rank]) for b in self._plan.threadblocks]
        runs = {threads: self._run(threads) for threads in blocks}
        self._ready.extend(blocks)
        while self._ready:
            threads = self._ready.popleft()
            awaited = next(runs[threads], None)
            if awaited is None:
                self._blocked.pop(threads.block, None)
            else:
                self._blocked[threads.block] = threads, awaited
                self._waiting[awaited].append(threads)
        ends = [{start: _PROGRAM_ORDER} for start in order.kernel_starts]
        for threads in blocks:
            ends[threads.block.rank][threads.gate] = _PROGRAM_ORDER
        order.kernel_ends = [order.add_gate(after) for after in ends]
        order.port_queues = list(self._queues.values())

    def _wake(self, awaited: Hashable) -> None:
        if awaited in self._waiting:
            self._ready.extend(self._waiting.pop(awaited))

    def _run(self, threads: _Threads) -> _Run:
        meetings: dict[int, int] = defaultdict(int)
        for operation, steps in self._expansion.instructions[threads.block]:
            name = operation.name
            if steps:
                for step in steps:
                    if step.length and not step.by_proxy:
                        links: list[Link] = []
                        for access in step.sources:
                            if access.buffer == PACKETS:
                                while slot := self._link_packets(access, links):
                                    yield slot
                        self._perform(threads, step, links)
                if operation.is_port_transfer:
                    self._request_transfers(threads, operation, steps)
            elif name == "nop":
                self._meet(threads)
            elif name in WAITS:
                for thread, counter in enumerate(operation.counters):
                    state = self._counters[counter]
                    began = self._moment(threads, thread) if state.is_shared else None
                    while state.waits >= state.initial + len(state.signals):
                        state.is_awaited = True
                        yield counter
                    self._end_wait(threads, operation, thread, state, began)
            elif name in SIGNALS or name == "flush":
                self._signal_or_flush(threads, operation)
            elif name == "barrier":
                self._meet(threads)
                if operation.barrier_size > 1:
                    meetings[operation.barrier_id] += 1
                    yield from self._barrier(threads, operation, meetings[operation.barrier_id])
            threads.completed += 1
        self._meet(threads)

    def _link_packets(self, access: Access, links: list[Link]) -> _Slot | None:
        """Links a read to the first writers of its packets, or returns a slot that has none yet."""
        rank, _, start, stop = access
        writers, edges = self._slot_writers[rank], self._slot_edges[rank]
        found: list[Link] = []
        previous = None
        for number in range(self._slot_at[rank][start], self._slot_at[rank][stop]):
            writer = writers[number]
            if writer is None:
                return _Slot(rank, number)
            low = found.pop()[1] if writer is previous else edges[number] - start
            shift = start - writer[1].start
            found.append((writer[0], low, edges[number + 1] - start, shift, _PACKET))
            previous = writer
        links += found
        return None

    def _perform(self, threads: _Threads, step: DataStep, links: list[Link]) -> None:
        name = step.operation.name
        if name in PACKET_OPERATIONS:
            stride = "payload"
        else:
            stride = "element" if name == "glres" else "vector"
        latest = threads.strides[stride]
        linked = 0
        while latest and linked < step.length:
            earlier = latest[-1]
            links.append((earlier, linked, min(earlier.length, step.length), 0, _PROGRAM_ORDER))
            linked = earlier.length
            if earlier.length <= step.length:
                latest.pop()
        event = self._add_step(step, threads.gate, links)
        event.thread_mapping = threads.block, stride
        latest.append(event)
        threads.steps.append(event)

    def _add_step(self, step: DataStep, gate: Gate, links: list[Link]) -> StepEvent:
        event = self.order.add_step(step, gate, links)
        for access in step.destinations:
            rank, buffer, start, stop = access
            if buffer == PACKETS:
                writers, writer = self._slot_writers[rank], (event, access)
                for number in range(self._slot_at[rank][start], self._slot_at[rank][stop]):
                    if writers[number] is None:
                        writers[number] = writer
                        self._wake((rank, number))
        return event

    def _meet(self, threads: _Threads) -> None:
        """Synchronizes all threads of the block, as a `nop` does."""
        threads.epoch += 1
        if not (threads.steps or threads.threads or threads.learned):
            return
        after = {threads.gate: _PROGRAM_ORDER}
        for known in *threads.threads.values(), threads.learned:
            for gate, kind in known.items():
                if after.setdefault(gate, kind) is _RELAXED_SIGNAL:
                    after[gate] = kind
        threads.gate = self.order.add_gate(after, threads.steps or (), threads.chain)
        threads.chain = threads.gate.chain
        if threads.steps:
            threads.steps = []
            threads.strides.clear()
        threads.threads.clear()
        threads.learned.clear()

    def _barrier(self, threads: _Threads, operation: Operation, meeting: int) -> _Run:
        barrier = _Barrier(operation.rank, operation.barrier_id, meeting)
        arrivals = self._arrivals[barrier]
        arrivals[threads.block] = threads.gate
        if len(arrivals) == operation.barrier_size:
            after = dict.fromkeys(arrivals.values(), EdgeKind.BARRIER)
            self._departures[barrier] = self.order.add_gate(after)
            self._wake(barrier)
        while barrier not in self._departures:
            yield barrier
        threads.gate = self._departures[barrier]

    def _moment(self, threads: _Threads, thread: int, distinct: bool = False) -> Gate:
        """A gate for where one thread is now; unless `distinct`, the block's gate may serve."""
        known = threads.threads.get(thread)
        if known is None and not distinct:
            return threads.gate
        gate = self.order.add_gate((known or {}) | {threads.gate: _PROGRAM_ORDER})
        threads.threads[thread] = {gate: _PROGRAM_ORDER}
        return gate

    def _raise(self, counter: SyncCounter, gate: Gate, kind: EdgeKind) -> None:
        state = self._counters[counter]
        state.signals.append((gate, kind))
        if state.is_awaited:
            state.is_awaited = False
            self._wake(counter)

    def _signal_or_flush(self, threads: _Threads, operation: Operation) -> None:
        kind = _SIGNAL
        if operation.name == "sem_release":
            kind = EdgeKind.SEMAPHORE
        elif operation.name == "rlxsignal":
            kind = _RELAXED_SIGNAL
        for thread, counter in enumerate(operation.counters):
            if counter.kind == PORT:
                self._request(threads, operation, thread, None)
            else:
                self._raise(counter, self._moment(threads, thread), kind)

    def _request_transfers(
        self, threads: _Threads, operation: Operation, steps: list[DataStep]
    ) -> None:
        if operation.name == "rppkt":
            self._meet(threads)
        for thread, step in enumerate(step for step in steps if step.by_proxy):
            self._request(threads, operation, thread, step)

    def _request(
        self, threads: _Threads, operation: Operation, thread: int, step: DataStep | None
    ) -> None:
        """Queues a request, which the proxy performs after those surely queued before it."""
        channel = operation.counters[thread]
        queued = self._moment(threads, thread, distinct=self._marks_requests)
        after = {queued: _PROGRAM_ORDER}
        unordered = {
            tail.queued
            for tail in self._queue_tails[channel]
            if tail.threads is not threads
            or (tail.thread != thread and tail.epoch == threads.epoch)
        }
        if unordered:
            if not self._marks_requests:
                raise _UnknownOrderError
            unordered -= self.order.gates_before(unordered, queued)
        tails = []
        chain = None
        for tail in self._queue_tails[channel]:
            if tail.queued in unordered:
                tails.append(tail)
            else:
                after[tail.complete] = _PROGRAM_ORDER
                chain = tail.complete.chain  # it is a tail no more, so no other continues it
        begun = complete = self.order.add_gate(after, (), chain)
        if step and step.length:
            event = self._add_step(step, begun, [])
            complete = self.order.add_gate({begun: _PROGRAM_ORDER}, [event], begun.chain)
        tails.append(_QueueTail(threads, thread, threads.epoch, queued, complete))
        self._queue_tails[channel] = tails
        self._queues[channel].append((begun, complete))
        if operation.raises_counters:
            self._raise(channel, complete, _SIGNAL)
        if operation.name in ("flush", "pwsf"):
            threads.threads.setdefault(thread, {})[complete] = _PROGRAM_ORDER

    def _end_wait(
        self,
        threads: _Threads,
        operation: Operation,
        thread: int,
        state: _CounterState,
        began: Gate | None,
    ) -> None:
        """Orders a thread after the signals that its wait has counted."""
        counter = operation.counters[thread]
        state.waits += 1
        last = state.last_wait
        in_same_operation = thread and operation.counters.index(counter) < thread
        if last and not in_same_operation and not self._follows(last, threads, thread, began):
            self.competing_waits = self.competing_waits or (counter, last[0], operation)
        counted = state.waits - state.initial
        if counted > 0 and not (self._unordered and (counter, counted) in self._unordered):
            known = threads.learned
            if not in_same_operation:
                known = threads.threads.setdefault(thread, {})
            is_relaxed = operation.name == "rlxwait" and counter.kind != PORT
            for gate, kind in state.signals[state.delivered : counted]:
                if known.get(gate, _RELAXED_SIGNAL) is _RELAXED_SIGNAL:
                    known[gate] = _RELAXED_SIGNAL if is_relaxed else kind
            state.delivered = counted
        ended = self._moment(threads, thread, distinct=True) if state.is_shared else None
        state.last_wait = operation, thread, threads.epoch, ended

    def _follows(self, last: _Wait, threads: _Threads, thread: int, began: Gate | None) -> bool:
        """Whether a wait begins only after the last on its counter has ended."""
        operation, last_thread, epoch, ended = last
        if operation.threadblock == threads.block.id:
            return last_thread == thread or epoch < threads.epoch
        return bool(ended and began and self.order.gate_precedes(ended, began))

    def overtaken_signals(self) -> Iterator[tuple[SyncCounter, int]]:
        """Each (counter, n) for which this run wrongly took the first n signals to come first."""
        for counter, state in self._counters.items():
            if len(state.signals) < 2:
                continue
            earlier: list[Gate] = []
            current: list[Gate] = []
            boundary = 0
            for number, (gate, _) in enumerate(state.signals):
                if not (self._unordered and (counter, number) in self._unordered):
                    earlier, current, boundary = current, [], number
                current.append(gate)
                for other in earlier:
                    if not self.order.gate_precedes(other, gate):
                        yield counter, boundary
                        break

    def deadlock(self) -> Finding:
        """The cycle of waits, or a wait for what never comes, of a call that hangs."""
        chain: dict[Threadblock, tuple[Operation, str]] = {}
        block: Threadblock | None = next(iter(self._blocked))
        while block and block not in chain:
            threads, awaited = self._blocked[block]
            operation, _ = self._expansion.instructions[block][threads.completed]
            what, provider = self._provider(awaited)
            chain[block] = operation, f"{operation} waits for {what}"
            block = provider
        waits = list(chain.values())
        if block is None:
            operation, text = waits[-1]
            return self._plan.error("deadlock", f"{text}, which never comes", operation)
        cycle = waits[list(chain).index(block) :]
        message = f"{plural(len(cycle), 'threadblock')} wait in a cycle, each for the next"
        if len(cycle) == 1:
            message = "a threadblock waits for what only a later operation of its own provides"
        return self._plan.error("deadlock", message, cycle[0][0], *cycle)

    def _provider(self, awaited: Hashable) -> tuple[str, Threadblock | None]:
        """What is awaited, in words, and a blocked threadblock that has yet to provide it."""
        instructions = self._expansion.instructions
        if isinstance(awaited, _Slot):
            start, stop = self._slot_edges[awaited.rank][awaited.number : awaited.number + 2]
            writers = (
                block
                for block in self._blocked
                for _, steps in instructions[block]
                for step in steps
                for rank, buffer, low, high in step.destinations
                if (rank, buffer) == (awaited.rank, PACKETS) and low <= start < high
            )
            return f"a write to {Access(awaited.rank, PACKETS, start, stop)}", next(writers, None)
        if isinstance(awaited, _Barrier):
            absent = (
                block
                for block in self._plan.gpus[awaited.rank].threadblocks
                if block not in self._arrivals[awaited]
                and awaited.meeting
                <= sum(
                    op.barrier_size > 1 and op.barrier_id == awaited.id
                    for op, _ in instructions[block]
                )
            )
            return f"another threadblock at barrier {awaited.id}", next(absent, None)
        assert isinstance(awaited, SyncCounter)
        senders = (
            block
            for block in self._plan.gpus[awaited.sender].threadblocks
            if block in self._blocked
            for operation, _ in instructions[block][self._blocked[block][0].completed :]
            if operation.raises_counters and awaited in operation.counters
        )
        what = "a release of" if awaited.kind == SEMAPHORE else "a signal on"
        return f"{what} {awaited}", next(senders, None)
