"""Places operations in threadblocks, and adds the signals, waits and `nop`s that order them.

Every threadblock runs its operations by rising level, so none can wait for another in a cycle.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, groupby
from math import ceil
from typing import NamedTuple

from msl.backends.mscclpp.compiler.dependencies import ENTRY, START, Dependencies
from msl.backends.mscclpp.compiler.graph import Component, RangeStart
from msl.backends.mscclpp.compiler.lowering import EVERY_RANK, DataOperation, batches
from msl.backends.mscclpp.limits import (
    CONTEXT_REGIONS,
    MAX_OPERATION_CHANNELS,
    MAX_OPERATION_SEMAPHORES,
    MAX_OPERATION_SPANS,
    MAX_OPERATIONS,
    MAX_PORT_CHANNELS,
    MAX_PROXY_REGIONS,
    MAX_THREADBLOCK_CHANNELS,
    MAX_THREADBLOCK_REMOTE_BUFFERS,
)
from msl.ir.collectives import SCRATCH

MAX_INITIAL_THREADBLOCKS = 64


class Channel(NamedTuple):
    """One end of a channel. Packets need no counters, so their ports have no `block`."""

    uses_port: bool
    peer: int
    block: "PlacedBlock | None"


class Partner(NamedTuple):
    """The other end of a semaphore. Without an `instance`, each instance has its counterpart."""

    block: "PlacedBlock"
    instance: int | None


class Control(NamedTuple):
    """An operation that moves no data."""

    name: str
    channels: tuple[Channel, ...] = ()
    partners: tuple[Partner, ...] = ()


_NOP = Control("nop")


@dataclass(eq=False, slots=True)
class PlacedBlock:
    """The operations that one threadblock of a rank is given, and the code that runs them."""

    rank: int
    operations: list[DataOperation]
    instances: int
    """The threadblocks that run it, each on a slice of every range."""
    code: list[DataOperation | Control] = field(default_factory=list)
    put_channels: dict[DataOperation, list[Channel]] = field(default_factory=dict)
    """For each operation that uses ports, the channel of each destination."""
    channels: list[Channel] = field(default_factory=list)
    """Those that its code uses."""
    remote_buffers: list[tuple[bool, int, int]] = field(init=False)
    """Whether it is through a port, the rank and the buffer of each that it reaches."""
    switched_buffers: list[int] = field(init=False)
    """Those that it reaches through the switch."""

    def __post_init__(self) -> None:
        reached = {
            (operation.uses_port, rank, buffer)
            for operation in self.operations
            if operation.name
            for rank, buffer, _ in operation.sources + operation.destinations
            if rank != self.rank
        }
        self.remote_buffers = sorted([each for each in reached if each[1] != EVERY_RANK])
        self.switched_buffers = sorted({b for _, rank, b in reached if rank == EVERY_RANK})

    def discard(self) -> None:
        """Breaks its cycles with other threadblocks, so that the verifier can use their memory."""
        self.code, self.put_channels, self.channels = [], {}, []

    def partners(self, other: "PlacedBlock") -> list[Partner]:
        """Whom an instance meets in `other`. Slices line up only if they are equally many."""
        if other.instances == self.instances:
            return [Partner(other, None)]
        return [Partner(other, instance) for instance in range(other.instances)]


class DoesNotFitError(Exception):
    """Some rank needs more than the executor or a GPU has."""


def schedule_operations(
    dependencies: Dependencies,
    node_of_rank: Sequence[int],
    resident: int,
    instances: int,
    is_pipelined: bool,
    shares_ports: bool,
) -> list[PlacedBlock]:
    """Raises DoesNotFitError if they need more than `resident` threadblocks, or than the proxy.

    With `shares_ports`, threadblocks without instances use the ports for all, if there is room.
    """
    roles = dependencies.port_roles() if shares_ports and instances > 1 else []
    every_group = _groups(dependencies)
    for apart in (roles, []) if roles else ([],):
        left_out = set(chain(*apart))
        kept = ([each for each in group if each not in left_out] for group in every_group)
        groups = list(filter(None, kept))
        for count in _threadblock_counts((resident - len(apart)) // instances, len(groups)):
            blocks = _initial_threadblocks(dependencies, groups, count, instances)
            blocks += (block for role in apart for block in _port_threadblocks(role, node_of_rank))
            blocks.sort(key=lambda block: block.rank)
            try:
                blocks = _fitted(blocks, dependencies, node_of_rank, resident, is_pipelined)
            except DoesNotFitError as error:
                failure = error
            else:
                _check_ports(blocks)
                return blocks
    raise failure


def _threadblock_counts(room: int, groups: int) -> Iterator[int]:
    """Ever fewer, which leaves more room to split the threadblocks that overflow."""
    # If only some threadblocks had two groups, those would hold up all the others.
    if MAX_INITIAL_THREADBLOCKS < groups <= room and groups % MAX_INITIAL_THREADBLOCKS:
        yield groups
    count = min(room, MAX_INITIAL_THREADBLOCKS)
    while count > 1:
        yield count
        count //= 3
    if room:
        yield 1


def _port_threadblocks(
    operations: list[DataOperation], node_of_rank: Sequence[int]
) -> Iterator[PlacedBlock]:
    """One for each rank. Each starts with a different peer, so that none gets all puts at once."""
    per_node, nodes = node_of_rank.count(0), node_of_rank[-1] + 1

    def rank_and_turn(operation: DataOperation) -> tuple[int, int, int]:
        rank = operation.rank
        peer = operation.destinations[0].rank if operation.uses_port else rank
        return rank, (peer - rank) % per_node, (node_of_rank[peer] - node_of_rank[rank]) % nodes

    for rank, own in groupby(sorted(operations, key=rank_and_turn), key=lambda each: each.rank):
        yield PlacedBlock(rank, list(own), instances=1)


def _check_ports(blocks: list[PlacedBlock]) -> None:
    """Raises DoesNotFitError if a rank needs more of the proxy than an executor has."""
    for rank, own in groupby(blocks, key=lambda block: block.rank):
        shared, private, regions = set[int](), 0, set[int]()
        for block in own:
            ports = [channel for channel in block.channels if channel.uses_port]
            shared.update(channel.peer for channel in ports if not channel.block)
            private += sum(1 for channel in ports if channel.block) * block.instances
            regions.update(peer for uses_port, peer, _ in block.remote_buffers if uses_port)
        for what, needed, limit in (
            ("port channels", len(shared) + private, MAX_PORT_CHANNELS),
            ("peers in other nodes", len(regions), MAX_PROXY_REGIONS - CONTEXT_REGIONS),
        ):
            if needed > limit:
                problem = f"rank {rank} needs {needed:,} {what}, but an executor has {limit:,}"
                raise DoesNotFitError(problem)


def _fitted(
    blocks: list[PlacedBlock],
    dependencies: Dependencies,
    node_of_rank: Sequence[int],
    resident: int,
    is_pipelined: bool,
) -> list[PlacedBlock]:
    """Synchronizes the threadblocks, and splits them until each is within the limits."""
    while True:
        _Synchronizer(blocks, dependencies, node_of_rank, is_pipelined).run()
        parts = [part for block in blocks for part in _split(block, dependencies, is_pipelined)]
        if len(parts) == len(blocks):
            return blocks
        needed = Counter[int]()
        for block in parts:
            needed[block.rank] += block.instances
        rank, count = needed.most_common(1)[0]
        if count > resident:
            raise DoesNotFitError(
                f"rank {rank} needs at least {count:,} threadblocks of {MAX_OPERATIONS} operations "
                f"and {MAX_THREADBLOCK_CHANNELS} channels, but only {resident} can be resident"
            )
        blocks = parts


def _initial_threadblocks(
    dependencies: Dependencies, groups: list[list[DataOperation]], count: int, instances: int
) -> list[PlacedBlock]:
    """Gives components that share memory the same number of threadblock on every rank.

    They then need no semaphore, and the channels of a threadblock go only to its counterparts.
    The data operations of each rank and level are spread evenly, and after that all others. Of
    equal threadblocks, a lone send takes one that reaches its peer already. Ranks that do the same
    work then get the same threadblocks, and the simulator can take one for all.
    """
    load: dict[int, list[int]] = defaultdict(lambda: [0] * count)
    moving: dict[tuple[int, int], list[int]] = defaultdict(lambda: [0] * count)
    placed: dict[tuple[int, int], list[DataOperation]] = defaultdict(list)
    reach: dict[tuple[int, int], set[int]] = defaultdict(set)
    for group in groups:
        ranks = [load[rank] for rank in {operation.rank for operation in group}]
        moves = Counter([(each.rank, dependencies.level[each]) for each in group if each.name])
        steps = [moving[step] for step in moves]
        busiest = list(zip(_greatest(steps or ranks), _greatest(ranks), strict=True))
        numbers: Iterable[int] = _numbers(group, dependencies, count)
        if len(group) == 1:
            reaching = reach[group[0].rank, group[0].destinations[-1].rank] if group[0].name else ()
            numbers = sorted(numbers, key=lambda number: number not in reaching)
        number = min(numbers, key=busiest.__getitem__)
        for step, added in zip(steps, moves.values(), strict=True):
            step[number] += added
        for operation in group:
            load[operation.rank][number] += 1
            placed[operation.rank, number].append(operation)
            for destination in operation.destinations:
                reach[operation.rank, destination.rank].add(number)

    blocks: list[PlacedBlock] = []
    for rank, keys in groupby(sorted(placed), key=lambda key: key[0]):
        own = [placed[key] for key in keys]
        # A threadblock that would only grant and acknowledge is not worth a multiprocessor.
        kept = [ops for ops in own if any(op.name or not op.component for op in ops)] or own[:1]
        kept_ids = set(map(id, kept))
        kept[0] += (op for ops in own if id(ops) not in kept_ids for op in ops)
        blocks += (PlacedBlock(rank, operations, instances) for operations in kept)
    return blocks


def _numbers(group: list[DataOperation], dependencies: Dependencies, count: int) -> range:
    """The threadblocks that may run a group. If puts take turns, each turn has half of them."""
    if not dependencies.turns or count == 1:
        return range(count)
    return range(any(operation in dependencies.turns for operation in group), count, 2)


def _greatest(loads: list[list[int]]) -> Iterable[int]:
    return map(max, zip(*loads, strict=True)) if len(loads) > 1 else loads[0]


def _groups(dependencies: Dependencies) -> Iterable[list[DataOperation]]:
    """The operations of each set of components that depend on each other, less parallel sends."""
    leader: dict[Component | None, Component | None] = {}

    def find(component: Component | None) -> Component | None:
        while (above := leader.setdefault(component, component)) is not component:
            leader[component] = leader[above]
            component = above
        return component

    for operation, earlier in dependencies.predecessors.items():
        for other in earlier:
            leader[find(other.component)] = find(operation.component)
    alone = _parallel_sends(dependencies)
    groups: dict[Component | DataOperation | None, list[DataOperation]] = defaultdict(list)
    for operation in dependencies.predecessors:
        groups[operation if operation in alone else find(operation.component)].append(operation)
    return groups.values()


def _parallel_sends(dependencies: Dependencies) -> set[DataOperation]:
    """The sends of one range to several peers or outputs, if nothing is ordered with them.

    In threadblocks of their own they need no semaphore, and no peer waits for its turn.
    """
    sends: dict[RangeStart, list[DataOperation]] = defaultdict(list)
    followed = {other for earlier in dependencies.predecessors.values() for other in earlier}
    for operation, earlier in dependencies.predecessors.items():
        is_send = operation.name in ("ppkt", "rppkt", "copy") and not operation.uses_port
        if is_send and not earlier and operation not in followed:
            sends[operation.sources[0]].append(operation)
    return {send for same in sends.values() if len(same) > 1 for send in same}


def _split(block: PlacedBlock, dependencies: Dependencies, is_pipelined: bool) -> list[PlacedBlock]:
    """`block` alone if it fits. Otherwise its parts: by peer if it has too many, else by time."""
    level = dependencies.level

    def peer_and_level(operation: DataOperation) -> tuple[int, int]:
        peers = operation.remote_ranks() or [dependencies.peer.get(operation, block.rank)]
        return peers[0], level[operation]

    channels, buffers = block.channels, block.remote_buffers
    ports, far = sum([c.uses_port for c in channels]), sum([b[0] for b in buffers])
    crowding = max(
        max(ports, len(channels) - ports) / MAX_THREADBLOCK_CHANNELS,
        max(far, len(buffers) - far) / MAX_THREADBLOCK_REMOTE_BUFFERS,
    )
    length = (len(block.code) + is_pipelined) / MAX_OPERATIONS
    if max(crowding, length) <= 1:
        return [block]
    if len(block.operations) == 1:
        raise DoesNotFitError(f"one operation of rank {block.rank} waits for too many others")
    ordered = sorted(block.operations, key=peer_and_level if crowding > 1 else level.__getitem__)
    size = ceil(len(ordered) / ceil(crowding if crowding > 1 else length))
    return [PlacedBlock(block.rank, part, block.instances) for part in batches(ordered, size)]


def _feeding_ports(blocks: list[PlacedBlock], dependencies: Dependencies) -> set[DataOperation]:
    """The local operations that a port in another threadblock waits for. They lead their level."""
    feeding = set()
    for block in blocks:
        puts = (operation for operation in block.operations if operation.uses_port)
        if awaited := {other for put in puts for other in dependencies.predecessors[put]}:
            feeding |= awaited.difference(block.operations)
    return {operation for operation in feeding if operation.name and not operation.remote_ranks()}


class _Step:
    """The operations of one level in one threadblock, which do not depend on each other."""

    __slots__ = "block", "clock", "level", "operations", "signals", "waits"

    def __init__(self, block: PlacedBlock, level: float) -> None:
        self.block, self.level = block, level
        self.operations: list[DataOperation] = []
        self.waits: list[_Step] = []
        self.signals: list[PlacedBlock] = []
        self.clock: dict[PlacedBlock, float] = {}
        """The last level of each threadblock that is known to have ended by this step's start."""


def _latest(
    one: dict[PlacedBlock, float], other: dict[PlacedBlock, float]
) -> dict[PlacedBlock, float]:
    """A new clock that knows what either does. Only the smaller is gone through."""
    smaller, larger = (one, other) if len(one) < len(other) else (other, one)
    clock = larger.copy()
    for block, level in smaller.items():
        if clock.get(block, -1) < level:
            clock[block] = level
    return clock


class _Synchronizer:
    """Writes each threadblock's `code`."""

    def __init__(
        self,
        blocks: list[PlacedBlock],
        dependencies: Dependencies,
        node_of_rank: Sequence[int],
        is_pipelined: bool,
    ) -> None:
        self._dependencies, self._node_of_rank = dependencies, node_of_rank
        self._is_pipelined = is_pipelined
        self._step_of: dict[DataOperation, _Step] = {}
        self._steps: dict[PlacedBlock, list[_Step]] = {}
        urgent = _feeding_ports(blocks, dependencies)
        for block in blocks:
            steps: dict[float, _Step] = {START: _Step(block, START)}
            for operation in block.operations:
                level = dependencies.level[operation] - (0.5 if operation in urgent else 0)
                if level not in steps:
                    steps[level] = _Step(block, level)
                steps[level].operations.append(operation)
                self._step_of[operation] = steps[level]
            self._steps[block] = [steps[level] for level in sorted(steps)]

    def run(self) -> None:
        self._add_waits()
        landing: dict[tuple[DataOperation, int], PlacedBlock] = {
            (put, acknowledgement.rank): self._step_of[acknowledgement].block
            for acknowledgement, put in self._dependencies.delivery.items()
        }
        for block in self._steps:
            block.put_channels = {
                put: [Channel(True, a.rank, landing.get((put, a.rank))) for a in put.destinations]
                for put in block.operations
                if put.uses_port
            }
            block.code = self._code(block)
            used = [c for line in block.code if isinstance(line, Control) for c in line.channels]
            block.channels = list(dict.fromkeys(chain(used, *block.put_channels.values())))

    def _add_waits(self) -> None:
        """Keeps the dependencies between threadblocks that earlier waits do not imply."""
        previous_pass = self._previous_pass() if self._is_pipelined else {}
        clocks: dict[PlacedBlock, dict[PlacedBlock, float]] = {block: {} for block in self._steps}
        awaited: dict[tuple[PlacedBlock, PlacedBlock], float] = {}
        steps = [step for own in self._steps.values() for step in own[1:]]
        for step in sorted(steps, key=lambda step: step.level):
            block, clock = step.block, clocks[step.block]
            needed: dict[_Step, bool] = {}
            for operation in step.operations:
                is_delivery = operation in self._dependencies.delivery
                sources = [self._step_of[e] for e in self._dependencies.predecessors[operation]]
                if before := self._dependencies.turns.get(operation):
                    sources.append(self._step_of[before])
                for source in *sources, *previous_pass.get(operation, ()):
                    if source.block is not block:
                        needed[source] = needed.get(source, False) or is_delivery
            for source in sorted(needed, key=lambda source: -source.level):
                # Only a signal on the same port shows that a put has landed.
                direct = awaited.get((source.block, block), -1)
                if (direct if needed[source] else clock.get(source.block, -1)) < source.level:
                    awaited[source.block, block] = source.level
                    step.waits.append(source)
                    source.signals.append(block)
                    clock = _latest(clock, source.clock)
                    clock[source.block] = max(clock.get(source.block, -1), source.level)
            step.clock = clocks[block] = clock

    def _previous_pass(self) -> dict[DataOperation, list[_Step]]:
        """A pipeline reuses scratch, so its first writer follows all who used it in the last pass.

        A threadblock has finished one pass when it starts the next.
        """
        starts: dict[DataOperation, list[_Step]] = defaultdict(list)
        for address, (first, *others) in self._dependencies.accesses.items():
            if address.buffer == SCRATCH:
                starts[first] += (self._steps[self._step_of[other].block][0] for other in others)
        return starts

    def _code(self, block: PlacedBlock) -> list[DataOperation | Control]:
        code = _Code()
        for step in self._steps[block]:
            if step.waits:
                self._write_waits(code, step)
            if data := [operation for operation in step.operations if operation.name]:
                code.move(data, self._dependencies.predecessors)
            if step.signals:
                self._write_signals(code, step)
        # A put may read its source after the kernel has ended, unless it is flushed.
        puts = [c for channels in block.put_channels.values() for c in channels if c.block]
        flushed = batches(list(dict.fromkeys(puts)), MAX_OPERATION_CHANNELS)
        code.flush([Control("flush", tuple(channels)) for channels in flushed])
        if self._is_pipelined:
            code.fence()
        return code.lines

    def _write_waits(self, code: "_Code", step: _Step) -> None:
        block = step.block
        sources: tuple[list[PlacedBlock], list[PlacedBlock]] = [], []
        for source in step.waits:
            sources[self._is_relaxed(source, block)].append(source.block)
        ordinary, relaxed = sources
        if relaxed:
            code.wait(self._controls("rlxwait", block, relaxed))
        if ordinary:
            code.wait(self._controls("wait", block, ordinary))

    def _write_signals(self, code: "_Code", step: _Step) -> None:
        targets: tuple[list[PlacedBlock], list[PlacedBlock]] = [], []
        for target in step.signals:
            targets[self._is_relaxed(step, target)].append(target)
        ordinary, relaxed = targets
        if relaxed:
            code.signal(self._controls("rlxsignal", step.block, relaxed))
        if ordinary:
            code.signal(self._controls("signal", step.block, ordinary))

    def _is_relaxed(self, source: _Step, target: PlacedBlock) -> bool:
        """Whether the signal says no more than that the source's kernel has started."""
        is_entry = source.level == ENTRY and not self._is_pipelined
        return (
            is_entry and source.block.rank != target.rank and not self._is_far(source.block, target)
        )

    def _is_far(self, one: PlacedBlock, other: PlacedBlock) -> bool:
        return self._node_of_rank[one.rank] != self._node_of_rank[other.rank]

    def _controls(self, name: str, block: PlacedBlock, others: list[PlacedBlock]) -> list[Control]:
        """Signals or waits for `others`: semaphores on this rank, and channels for the rest."""
        local: list[Partner] = []
        channels: tuple[list[Channel], list[Channel]] = [], []
        for other in others:
            if other.rank == block.rank:
                local += block.partners(other)
            else:
                uses_port = self._is_far(block, other)
                channels[uses_port].append(Channel(uses_port, other.rank, other))
        controls = []
        for partners in batches(local, MAX_OPERATION_SEMAPHORES):
            semaphore_name = "sem_acquire" if name == "wait" else "sem_release"
            controls.append(Control(semaphore_name, partners=tuple(partners)))
        for alike in channels:
            for batch in batches(alike, MAX_OPERATION_CHANNELS):
                controls.append(Control(name, tuple(batch)))
        return controls


class _Code:
    """A threadblock's operations, with a `nop` wherever its threads must meet.

    Data operations use every thread, and each entry of any other uses one. Two data operations with
    the same stride give each byte to the same thread, so they need no `nop` between them.
    """

    def __init__(self) -> None:
        self.lines: list[DataOperation | Control] = []
        self._moved: dict[DataOperation, str] = {}
        """The data operations since the last `nop`, each with its stride."""
        self._awaited: set[Channel | Partner] = set()
        self._signalled: set[Channel | Partner] = set()

    def fence(self) -> None:
        if self.lines and self.lines[-1] is not _NOP:
            self.lines.append(_NOP)
        self._moved, self._awaited, self._signalled = {}, set(), set()

    def wait(self, controls: list[Control]) -> None:
        counters = _counters(controls)
        if counters & self._awaited:  # two threads must not share a counter
            self.fence()
        self.lines += controls
        self._awaited |= counters

    def signal(self, controls: list[Control]) -> None:
        counters = _counters(controls)
        if controls and (self._moved or self._awaited or counters & self._signalled):
            self.fence()
        self.lines += controls
        self._signalled |= counters

    def flush(self, controls: list[Control]) -> None:
        if controls and (self._moved or self._signalled):
            self.fence()
        self.lines += controls

    def move(
        self, data: list[DataOperation], predecessors: dict[DataOperation, list[DataOperation]]
    ) -> None:
        strides = {operation: _stride(operation) for operation in data}
        if self._awaited or any(
            self._moved.get(earlier, stride) != stride
            for operation, stride in strides.items()
            for earlier in predecessors[operation]
        ):
            self.fence()
        self.lines += _merged(data)
        self._moved |= strides


def _counters(controls: list[Control]) -> set[Channel | Partner]:
    counters: set[Channel | Partner] = set()
    for control in controls:
        counters.update(control.channels, control.partners)
    return counters


def _stride(operation: DataOperation) -> str:
    """Equal for two operations only if they give each byte to the same thread."""
    if operation.uses_port:
        return "one thread"
    if operation.name in ("glres", "gstore"):
        return "switch"
    return "packet" if operation.name.endswith("pkt") else "plain"


def _merged(data: list[DataOperation]) -> list[DataOperation]:
    """`data` with sends first, and those from one buffer through memory channels joined."""
    if len(data) == len(data[0].destinations) == 1:
        return data
    sends: dict[tuple[str, int, int], list[tuple[RangeStart, RangeStart, DataOperation]]] = {}
    others = []
    for operation in data:
        if operation.can_be_joined:
            key = operation.name, operation.sources[0].buffer, operation.width
            pairs = zip(operation.sources, operation.destinations, strict=True)
            sends.setdefault(key, []).extend((*pair, operation) for pair in pairs)
        else:
            others.append(operation)
    joined = []
    for entries in sends.values():
        for batch in batches(entries, MAX_OPERATION_SPANS):
            sources, destinations, (first, *_) = map(list, zip(*batch, strict=True))
            joined.append(replace(first, sources=sources, destinations=destinations))
    return joined + sorted(others, key=lambda operation: not operation.remote_ranks())
