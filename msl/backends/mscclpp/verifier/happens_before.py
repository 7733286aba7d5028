"""The happens-before order of one call, and through it the order between calls.

An event is a step or a gate. A gate is a moment: a kernel's start or end, a `nop`, a barrier, or a
point in one thread or in a port's queue. It comes after other gates, and after the steps that it
`finishes`. A step comes after its gate as a whole. It is also linked to earlier steps position by
position: the thread that takes a position of its spans took that position in the steps before it
with the same stride, and reads a packet only after the writer's thread has written it.

Order within a call is found by searching backwards, which nearly always ends within a few edges, at
the earlier gate's chain or at a known `_Path`, so no event carries a clock. Every call has the
same events, and calls meet only where a kernel's end precedes its rank's next start, or in a port's
queue. So order between calls needs only two bit sets for an event: the starts that precede it, and
the ends that follow it.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from enum import Enum
from functools import cached_property

from msl.backends.mscclpp.verifier.expand import DataStep


class EdgeKind(Enum):
    """The reason why one event happens before another."""

    PROGRAM_ORDER = "program order"
    SEMAPHORE = "semaphore"
    BARRIER = "barrier"
    RELAXED_SIGNAL = "relaxed signal"
    """Orders reads and a kernel's start, but does not publish stores."""
    SIGNAL = "signal"
    PACKET = "packet"


_PROGRAM_ORDER = EdgeKind.PROGRAM_ORDER
_RELAXED_SIGNAL = EdgeKind.RELAXED_SIGNAL

_LONG_SEARCH = 16
"""The gates after which the path that a search finds is worth keeping."""
_RECENT_PATHS = 6
"""Of those that leave a chain, the number that are kept."""

Interval = tuple[int, int]
_MarkedInterval = tuple[int, int, int]


class Gate:
    """A moment that follows all of `after`, and every position of the steps that it `finishes`."""

    __slots__ = "after", "chain", "finishes", "index"

    def __init__(
        self, index: int, after: "dict[Gate, EdgeKind]", finishes: "Sequence[StepEvent]", chain: int
    ) -> None:
        self.index = index
        self.after = after
        self.finishes = finishes
        self.chain = chain
        """Equal among gates that each follow the one before, and not by a relaxed signal."""


class StepEvent:
    """A step that is not empty. Its positions are the byte offsets from 0 to `length`."""

    __slots__ = "finished_by", "gate", "index", "length", "links", "step", "thread_mapping"

    def __init__(self, index: int, step: DataStep, gate: Gate, links: "list[Link]") -> None:
        self.index = index
        self.step = step
        self.length = step.length
        self.gate = gate
        self.links = links
        self.finished_by: Gate | None = None
        self.thread_mapping: Hashable = None
        """Equal among steps in which the same thread takes the same position."""


Link = tuple[StepEvent, int, int, int, EdgeKind]
"""(earlier, start, stop, shift, kind): position p in [start, stop) follows p + shift of earlier."""


_Path = dict[Gate, None]
"""Gates that each follow the one before, as long searches have found them.

Data goes round a ring on such a path, and each rank's search would follow it hop by hop again.
"""


class _Groups:
    """The groups of events that edges join, other than through a kernel's start, by union-find.

    To show that two events have no order takes a full search, unless their groups differ.
    """

    def __init__(self, events: list[Gate | StepEvent], starts: int) -> None:
        self._events, self._starts = events, starts
        self._parents = list(range(starts))

    def of(self, gate: Gate) -> int:
        """It takes in the events that are new since the last question."""
        parents = self._parents
        while len(parents) < len(self._events):
            event = self._events[len(parents)]
            root = event.index
            parents.append(root)
            sources: list[Gate | StepEvent]
            if isinstance(event, Gate):
                sources = [*event.after, *event.finishes]
            else:
                sources = [event.gate, *(link[0] for link in event.links)]
            for other in (self._root(s.index) for s in sources if s.index >= self._starts):
                root, joined = sorted((root, other))
                parents[joined] = root
        return self._root(gate.index)

    def _root(self, index: int) -> int:
        parents = self._parents
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index


class EventGraph:
    """The events of one call, in an order in which they can happen."""

    def __init__(self, ranks: int) -> None:
        self.events: list[Gate | StepEvent] = []
        self.steps: list[StepEvent] = []
        self.kernel_starts = [self.add_gate({}) for _ in range(ranks)]
        self.kernel_ends: list[Gate] = []
        self.port_queues: list[list[tuple[Gate, Gate]]] = []
        """For each port channel, when each of its requests begins and when it is complete."""
        self._groups = _Groups(self.events, ranks)
        self._reached: dict[tuple[Gate, Gate, bool], bool] = {}
        self._departures: tuple[dict[int, list[tuple[Gate, _Path]]], ...] = {}, {}
        """For each chain, the last paths to leave it, each with the gate at which it did.

        The first table's paths may have relaxed signals on them, and the second's publish stores.
        """

    def add_gate(
        self,
        after: dict[Gate, EdgeKind],
        finishes: Sequence[StepEvent] = (),
        chain: int | None = None,
    ) -> Gate:
        """A gate that continues `chain`, whose last gate it must follow, or else begins a chain."""
        index = len(self.events)
        gate = Gate(index, after, finishes, index if chain is None else chain)
        self.events.append(gate)
        for event in finishes:
            event.finished_by = gate
        return gate

    def add_step(self, step: DataStep, gate: Gate, links: list[Link]) -> StepEvent:
        event = StepEvent(len(self.events), step, gate, links)
        self.events.append(event)
        self.steps.append(event)
        return event

    def discard(self) -> None:
        """Breaks the graph's cycles, so that it is freed as soon as it is dropped."""
        for event in self.steps:
            event.finished_by = None

    def gate_precedes(self, earlier: Gate, later: Gate) -> bool:
        if self._reaches(earlier, later, False):
            return True
        return any(event is earlier for event, _, _ in self._ancestors(later, earlier.index, False))

    def gates_before(self, gates: Iterable[Gate], later: Gate) -> set[Gate]:
        """Those of `gates` that precede `later`, by one search. None may be a kernel's start."""
        group = self._groups.of(later)
        sought = {gate for gate in gates if self._groups.of(gate) == group}
        found = set()
        oldest = min((gate.index for gate in sought), default=later.index + 1)
        for event, _, _ in self._ancestors(later, oldest, False):
            if event in sought:
                found.add(event)
                if len(found) == len(sought):
                    break
        return found

    def step_precedes(
        self, earlier: StepEvent, later: StepEvent, start: int, stop: int, shift: int, stores: bool
    ) -> bool:
        """Whether each position p in [start, stop) of `later` follows p + shift of `earlier`.

        With `stores`, what `earlier` stored must be visible, so relaxed signals do not count.
        """
        if earlier is later:
            return shift == 0
        if shift == 0 and later.thread_mapping and later.thread_mapping == earlier.thread_mapping:
            return True
        finish = earlier.finished_by
        if finish and self._reaches(finish, later.gate, stores):
            return True
        unordered = [(start, stop)]
        visits = []
        for event, low, high, offset in _linked_positions(later, start, stop, earlier.index):
            if event is not earlier:
                visits.append((event, low, high))
            elif offset == shift:
                unordered = _without(unordered, low, high)
                if not unordered:
                    return True
        # What is left must be complete before a gate that those positions come after.
        complete: dict[Gate, list[Interval]] = {}
        for event, low, high in visits:
            if event.gate not in complete:
                complete[event.gate] = self._complete_at(earlier, event.gate, stores)
            for first, last in complete[event.gate]:
                unordered = _without(unordered, max(low, first - shift), min(high, last - shift))
            if not unordered:
                return True
        return False

    def publishes(self, earlier: StepEvent, later: StepEvent) -> bool:
        """Whether two ordered steps are ordered even without packets, which fence no store."""
        if later.thread_mapping and later.thread_mapping == earlier.thread_mapping:
            return True
        return bool(earlier.finished_by and self._reaches(earlier.finished_by, later.gate, True))

    def _reaches(self, earlier: Gate, later: Gate, stores: bool) -> bool:
        """Whether a path of gates alone leads from `earlier` to `later`."""
        if earlier.index >= later.index:
            return earlier is later
        chain, oldest = earlier.chain, earlier.index
        if later.chain == chain:
            return True
        for source, kind in later.after.items():
            if source.chain == chain and source.index >= oldest and kind is not _RELAXED_SIGNAL:
                return True
        key = earlier, later, stores
        if key not in self._reached:
            self._reached[key] = self._search_gates(earlier, later, stores)
        return self._reached[key]

    def _search_gates(self, earlier: Gate, later: Gate, stores: bool) -> bool:
        """Searches back from `later`, to the chain of `earlier` or to a path that leaves it."""
        ignored = _RELAXED_SIGNAL if stores else None
        chain, oldest = earlier.chain, earlier.index
        departures = [
            (gate.index, path)
            for gate, path in self._departures[stores].get(chain, ())
            if gate.index >= oldest and gate in path
        ]
        pending = [later]
        successor: dict[Gate, Gate | None] = {later: None}
        for gate in pending:
            for source, kind in gate.after.items():
                if source.index < oldest or kind is ignored or source in successor:
                    continue
                successor[source] = gate
                if source.chain == chain:
                    if len(pending) > _LONG_SEARCH:
                        self._continue_path({source: None}, source, successor, stores)
                    return True
                for index, path in departures:
                    if source in path and source.index >= index:
                        if len(pending) > _LONG_SEARCH or source is next(reversed(path)):
                            self._continue_path(path, source, successor, stores)
                        return True
                pending.append(source)
        return False

    def _continue_path(
        self, path: _Path, gate: Gate, successor: dict[Gate, Gate | None], stores: bool
    ) -> None:
        """Replaces what comes after `gate` in `path` by the way that a search has found from it."""
        while next(reversed(path)) is not gate:
            path.popitem()
        while following := successor[gate]:
            if following.chain != gate.chain:
                departures = self._departures[stores].setdefault(gate.chain, [])
                departures.append((gate, path))
                del departures[:-_RECENT_PATHS]
            path[following] = None
            gate = following

    def _complete_at(self, step: StepEvent, gate: Gate, stores: bool) -> list[Interval]:
        """The positions of `step` that are complete at `gate`."""
        if step.finished_by and self._reaches(step.finished_by, gate, stores):
            return [(0, step.length)]
        complete = []
        for event, start, stop in self._ancestors(gate, step.index, stores):
            if event is step:
                complete.append((start, stop))
                if stop - start == step.length:
                    break
        return complete

    def _ancestors(
        self, gate: Gate, oldest: int, stores: bool
    ) -> Iterator[tuple[Gate | StepEvent, int, int]]:
        """The gates and the positions of steps before `gate`, back to the index `oldest`."""
        pending: deque[tuple[Gate | StepEvent, int, int]] = deque([(gate, 0, 0)])
        seen = set()
        while pending:
            visit = event, start, stop = pending.popleft()
            if event.index < oldest or visit in seen:
                continue
            seen.add(visit)
            yield visit
            if isinstance(event, Gate):
                pending += ((step, 0, step.length) for step in event.finishes)
                for source, kind in event.after.items():
                    if not (stores and kind is EdgeKind.RELAXED_SIGNAL):
                        pending.append((source, 0, 0))
                continue
            pending.append((event.gate, 0, 0))
            for step, link_start, link_stop, shift, _ in event.links:
                first, last = max(start, link_start), min(stop, link_stop)
                if first < last:
                    pending.append((step, first + shift, last + shift))


def _linked_positions(
    step: StepEvent, start: int, stop: int, oldest: int
) -> Iterator[tuple[StepEvent, int, int, int]]:
    """Each (event, low, high, offset): p in [low, high) of `step` follows p + offset of the event.

    Packets are followed before program order, as the data's own path nearly always gives the order.
    """
    first_visit = step, start, stop, 0
    yield first_visit
    by_packet, by_thread = deque([first_visit]), deque[tuple[StepEvent, int, int, int]]()
    seen = set()
    while by_packet or by_thread:
        event, low, high, offset = (by_packet or by_thread).popleft()
        for source, link_start, link_stop, shift, kind in event.links:
            if source.index < oldest:
                continue
            first, last = max(low, link_start - offset), min(high, link_stop - offset)
            visit = source, first, last, offset + shift
            if first < last and visit not in seen:
                seen.add(visit)
                yield visit
                (by_packet if kind is EdgeKind.PACKET else by_thread).append(visit)


def _without(intervals: list[Interval], start: int, stop: int) -> list[Interval]:
    if start >= stop:
        return intervals
    remaining = []
    for low, high in intervals:
        if low < start:
            remaining.append((low, min(high, start)))
        if high > stop:
            remaining.append((max(low, stop), high))
    return remaining


class Marks:
    """A bit set for each event. Some positions of a step can have more bits than the whole has."""

    def __init__(self, events: int) -> None:
        self.whole = [0] * events
        self.parts: dict[int, list[_MarkedInterval]] = {}

    def throughout(self, event: StepEvent, start: int, stop: int) -> int:
        """The bits that every position in [start, stop) has."""
        if event.index not in self.parts:
            return self.whole[event.index]
        common = -1
        for low, high, bits in self.parts[event.index]:
            if low < stop and start < high:
                common &= bits
        return common

    def anywhere(self, event: StepEvent) -> int:
        """The bits that some position has."""
        bits = self.whole[event.index]
        for _, _, more in self.parts.get(event.index, ()):
            bits |= more
        return bits

    def carry(
        self, source: StepEvent, target: StepEvent, start: int, stop: int, shift: int
    ) -> None:
        """Gives position p + shift of `target` the bits of each p in [start, stop) of `source`."""
        if stop - start == target.length:
            self.whole[target.index] |= self.whole[source.index]
        elif self.whole[source.index] & ~self.whole[target.index]:
            part = start + shift, stop + shift, self.whole[source.index]
            self.parts.setdefault(target.index, []).append(part)
        for low, high, bits in self.parts.get(source.index, ()):
            if low < stop and start < high and bits & ~self.whole[target.index]:
                part = max(low, start) + shift, min(high, stop) + shift, bits
                self.parts.setdefault(target.index, []).append(part)

    def settle(self, event: StepEvent) -> None:
        """Turns the parts that `event` has been given into a partition of it, or into none."""
        parts = self.parts.pop(event.index)
        edges = sorted({0, event.length, *(p[0] for p in parts), *(p[1] for p in parts)})
        number_of = {edge: number for number, edge in enumerate(edges)}
        pieces = [self.whole[event.index]] * (len(edges) - 1)
        for low, high, bits in parts:
            for number in range(number_of[low], number_of[high]):
                pieces[number] |= bits
        common = -1
        merged: list[_MarkedInterval] = []
        for number, bits in enumerate(pieces):
            common &= bits
            low = merged.pop()[0] if merged and merged[-1][2] == bits else edges[number]
            merged.append((low, edges[number + 1], bits))
        self.whole[event.index] = common
        if len(merged) > 1:
            self.parts[event.index] = merged


class CallOrder:
    """The order between the events of a call that completes and those of other calls.

    Bit r stands for the kernel of rank r. With `ports`, higher bits stand for the port queues, each
    of which finishes one call's requests before it begins the next call's. They can only show more
    order, but a plan may have so many that the sets outweigh all else.
    """

    def __init__(self, order: EventGraph, ports: bool) -> None:
        self._order = order
        self._port_queues = order.port_queues if ports else []
        self._all_ranks = (1 << len(order.kernel_starts)) - 1
        self._earlier_starts: dict[int, int] = {}
        self.starts = self._mark_starts()
        """The starts that precede each event."""
        self.ends = self._mark_ends(stores=False)
        """The ends that follow each event."""

    @cached_property
    def store_ends(self) -> Marks:
        """The ends by which an event's stores are visible: relaxed signals do not count."""
        first_other = len(self._order.kernel_starts)
        announces_work = any(
            kind is _RELAXED_SIGNAL and source.index >= first_other
            for event in self._order.events
            if isinstance(event, Gate)
            for source, kind in event.after.items()
        )
        return self._mark_ends(stores=True) if announces_work else self.ends

    @property
    def synchronizes_all_ranks(self) -> bool:
        ranks = range(len(self._order.kernel_ends))
        return all(self.starts_before_end(r) & self._all_ranks == self._all_ranks for r in ranks)

    def starts_before_end(self, rank: int) -> int:
        return self.starts.whole[self._order.kernel_ends[rank].index]

    def starts_of_last_call(self, starts: int) -> int:
        """The starts of the call before that precede an event which follows `starts`."""
        if starts not in self._earlier_starts:
            earlier = starts
            for before_end, ranks in self._ranks_by_starts_before_end.items():
                if starts & ranks:
                    earlier |= before_end
            self._earlier_starts[starts] = earlier
        return self._earlier_starts[starts]

    @cached_property
    def _ranks_by_starts_before_end(self) -> dict[int, int]:
        """The ranks, as bit sets, grouped by the starts that precede their ends."""
        groups: dict[int, int] = defaultdict(int)
        for rank in range(len(self._order.kernel_ends)):
            groups[self.starts_before_end(rank)] |= 1 << rank
        return groups

    def _seeded(self, kernel_gates: list[Gate], side: int) -> Marks:
        marks = Marks(len(self._order.events))
        for rank, gate in enumerate(kernel_gates):
            marks.whole[gate.index] |= 1 << rank
        for bit, requests in enumerate(self._port_queues, len(kernel_gates)):
            for request in requests:
                marks.whole[request[side].index] |= 1 << bit
        return marks

    def _mark_starts(self) -> Marks:
        marks = self._seeded(self._order.kernel_starts, 0)
        whole, parts = marks.whole, marks.parts
        for event in self._order.events:
            if isinstance(event, Gate):
                bits = whole[event.index]
                for gate in event.after:
                    bits |= whole[gate.index]
                for step in event.finishes:
                    bits |= marks.anywhere(step) if parts else whole[step.index]
                whole[event.index] = bits
                continue
            whole[event.index] = whole[event.gate.index]
            for source, start, stop, shift, _ in event.links:
                marks.carry(source, event, start + shift, stop + shift, -shift)
            if event.index in parts:
                marks.settle(event)
        return marks

    def _mark_ends(self, stores: bool) -> Marks:
        marks = self._seeded(self._order.kernel_ends, 1)
        whole, parts = marks.whole, marks.parts
        ignored = EdgeKind.RELAXED_SIGNAL if stores else None
        for event in reversed(self._order.events):
            if isinstance(event, Gate):
                bits = whole[event.index]
                for gate, kind in event.after.items():
                    if kind is not ignored:
                        whole[gate.index] |= bits
                for step in event.finishes:
                    whole[step.index] |= bits
                continue
            if event.index in parts:
                marks.settle(event)
            whole[event.gate.index] |= marks.anywhere(event) if parts else whole[event.index]
            for source, start, stop, shift, _ in event.links:
                marks.carry(event, source, start, stop, shift)
        return marks
