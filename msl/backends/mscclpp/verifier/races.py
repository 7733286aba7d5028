"""Replays a call on symbolic values, and requires happens-before between conflicting accesses.

Within the call, each access is compared with those next to it in the replay; the rest follows by
transitivity. Between calls, the caller owns the input and output, and the last accesses to each
cell of scratch must precede its first write in the next call that uses the same half.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate

from msl.backends.findings import Finding
from msl.backends.mscclpp.plan import Operation
from msl.backends.mscclpp.verifier.expand import FIRST_HALF, PACKETS, Access, DataStep, Expansion
from msl.backends.mscclpp.verifier.happens_before import CallOrder, EventGraph, StepEvent
from msl.backends.mscclpp.verifier.memory import Cell, CellMemory, Piece, Use, add_pieces
from msl.ir.collectives import SCRATCH

_MAX_RACES = 4
"""To show that there is no order takes a full search, so only the first races are looked for."""


def plain_data_among_packets(expansion: Expansion) -> list[Finding]:
    """An error if the same bytes of scratch hold both plain data and packets.

    No order makes that safe: scratch is never cleared, and a plain word can pass for a flag.
    """
    if not expansion.plan.uses_packets:
        return []
    plain: list[tuple[DataStep, Access]] = []
    for step in expansion.steps:
        for access in step.sources + step.destinations:
            if access.buffer == SCRATCH and step.length:
                plain.append((step, access))
    if not plain:
        return []
    packets: dict[int, list[tuple[Access, DataStep]]] = defaultdict(list)
    for step in expansion.steps:
        for access in step.sources + step.destinations:
            if access.buffer == PACKETS and step.length:
                packets[access.rank].append((access, step))
    farthest: dict[int, list[int]] = {}
    for rank, uses in packets.items():
        uses.sort(key=lambda use: use[0].start)
        farthest[rank] = list(accumulate((2 * access.stop for access, _ in uses), max))
    for step, access in plain:
        uses = packets[access.rank]
        below = bisect_left(uses, access.stop, key=lambda use: 2 * use[0].start)
        if below and farthest[access.rank][below - 1] > access.start:
            theirs, other = uses[bisect_right(farthest[access.rank], access.start)]
            message = (
                f"{step} keeps plain data in {access}, where packets lie; "
                "a plain word can pass for a packet's flag"
            )
            note = other.operation, f"{other} uses {theirs}, which lie at twice that offset"
            return [expansion.plan.error("race", message, step.operation, note)]
    return []


class Replay:
    """One call's steps, performed on `memory` in the order of their events."""

    def __init__(self, expansion: Expansion, order: EventGraph, memory: CellMemory) -> None:
        self._expansion = expansion
        self._plan = expansion.plan
        self._order = order
        self._memory = memory
        self._knows_ports = self._plan.double_scratch or not order.port_queues
        self.calls = CallOrder(order, self._knows_ports)
        self._races: dict[tuple[Operation, Operation | None], Finding] = {}
        self.unwritten_read: tuple[DataStep, Access] | None = None
        self.relaxed_store: DataStep | None = None
        """A store that the caller, or the next call, follows only by a relaxed signal."""
        self.unfenced_read: DataStep | None = None
        """A read of plain data that follows its store only by way of a packet."""
        self.drifting_step: DataStep | None = None
        """A step that can reach a rank's scratch while a call of another layout is using it."""
        for event in order.steps:
            self._perform(event)
        for event in order.steps:
            self._check_against_kernels(event)
        self._check_next_calls()

    @property
    def races(self) -> list[Finding]:
        return list(self._races.values())

    def _perform(self, event: StepEvent) -> None:
        step = event.step
        total = self._read(event, step.sources[0])
        for access in step.sources[1:]:
            total = add_pieces(total, self._read(event, access))
        for access in step.destinations:
            self._write(event, access, total)

    def _read(self, event: StepEvent, access: Access) -> list[Piece]:
        rank, buffer, start, stop = access
        use = event, access
        waits_for_packets = buffer == PACKETS and not event.step.by_proxy
        pieces: list[Piece] = []
        for cell in self._memory[rank, buffer].between(start, stop):
            writer = cell.writer
            if writer is None:
                if cell.value is None and not self.unwritten_read:
                    self.unwritten_read = event.step, Access(rank, buffer, cell.start, cell.stop)
            elif not (waits_for_packets and writer is cell.first_writer):
                self._require_order(writer, use, cell, stores=True)
                if buffer != PACKETS and not self._order.publishes(writer[0], event):
                    self.unfenced_read = self.unfenced_read or event.step
            cell.readers.append(use)
            origin = cell.origin - start
            if pieces and pieces[-1][2] == origin and pieces[-1][1] == cell.value:
                pieces.pop()
            pieces.append((cell.stop - start, cell.value, origin))
        return pieces

    def _write(self, event: StepEvent, access: Access, pieces: list[Piece]) -> None:
        use = event, access
        buffer = self._memory[access.rank, access.buffer]
        low = start = access.start
        for stop, value, origin in pieces:
            origin += start
            for cell in buffer.between(low, start + stop):
                changes_nothing = (
                    value is not None and cell.origin == origin and cell.value == value
                )
                if cell.writer and (changes_nothing or not cell.readers):
                    self._require_order(cell.writer, use, cell, stores=True)
                if changes_nothing:
                    cell.readers.append(use)
                    continue
                for reader in cell.readers:
                    self._require_order(reader, use, cell, stores=_is_write(reader))
                cell.value, cell.origin = value, origin
                cell.writer, cell.readers = use, []
                cell.first_writer = cell.first_writer or use
            low = start + stop

    def _require_order(self, earlier: Use, later: Use, cell: Cell, stores: bool) -> None:
        if len(self._races) >= _MAX_RACES:
            return
        base = later[1].start
        start, stop, shift = cell.start - base, cell.stop - base, base - earlier[1].start
        if self._order.step_precedes(earlier[0], later[0], start, stop, shift, stores):
            return
        cause = "nothing orders the two"
        if stores and self._order.step_precedes(earlier[0], later[0], start, stop, shift, False):
            cause = "only a relaxed signal orders the two, and it does not publish stores"
        self._report(earlier, later, cell, "", cause)

    def _report(self, earlier: Use, later: Use, cell: Cell, when: str, cause: str) -> None:
        first, second = earlier[0].step, later[0].step
        key = first.operation, second.operation
        if key in self._races or len(self._races) >= _MAX_RACES:
            return
        common = later[1]._replace(start=cell.start, stop=cell.stop)
        message = (
            f"{first} {_verb(earlier)} {common}, and{when} {second} {_verb(later)} them; {cause}"
        )
        note = second.operation, f"the other access is by {second}"
        self._races[key] = self._plan.error("race", message, first.operation, note)

    def _check_against_kernels(self, event: StepEvent) -> None:
        """Compares what a peer or a proxy does to a rank's memory with that rank's kernel."""
        step, calls = event.step, self.calls
        own_rank = None if step.by_proxy else step.operation.rank
        foreign = [access for access in step.sources + step.destinations if access.rank != own_rank]
        if not foreign:
            return
        starts = calls.starts.whole[event.index]
        ends = calls.ends.whole[event.index]
        for access in foreign:
            owner = 1 << access.rank
            if access.buffer >= SCRATCH:
                if not self.drifting_step and self._drifts(access, starts, ends):
                    self.drifting_step = step
            elif not starts & owner:
                self._report_caller(event, access, "before that rank's kernel has started")
            elif not ends & owner:
                self._report_caller(event, access, "after that rank's kernel has ended")
            elif _is_write((event, access)) and not calls.store_ends.whole[event.index] & owner:
                self.relaxed_store = self.relaxed_store or step

    def _drifts(self, access: Access, starts: int, ends: int) -> bool:
        """Whether an access can happen while its rank's scratch belongs to another call."""
        owner = 1 << access.rank
        if not self._plan.double_scratch or access in self._expansion.first_half_accesses:
            return not starts & ends & owner
        after_call_before_last = self.calls.starts_of_last_call(starts) & owner
        before_call_after_next = ends & self.calls.starts_before_end(access.rank)
        return not (after_call_before_last and before_call_after_next)

    def _report_caller(self, event: StepEvent, access: Access, when: str) -> None:
        step = event.step
        if len(self._races) < _MAX_RACES and (step.operation, None) not in self._races:
            verb = _verb((event, access)).removesuffix("s")
            message = f"{step} can {verb} {access} {when}, while the caller reads or refills them"
            finding = self._plan.error("race", message, step.operation)
            if step.by_proxy and access.rank == step.rank:
                finding = finding.with_detail(
                    "a port reads its source at any time up to a `flush`, "
                    "which counts its `dst_buff` entries and not its `channel_ids`"
                )
            self._races[step.operation, None] = finding

    def _scratch_cells(self) -> Iterator[tuple[Cell, int]]:
        """Each cell of scratch, and the number of calls after which it is used again."""
        pinned = {
            cell
            for rank, buffer, start, stop in self._expansion.first_half_accesses
            if start < stop
            for cell in self._memory[rank, buffer].between(start, stop)
        }
        for (_, buffer), contents in self._memory.items():
            if buffer >= SCRATCH:
                alternates = self._plan.double_scratch and buffer != FIRST_HALF
                for cell in contents.cells:
                    yield cell, 2 if alternates and cell not in pinned else 1

    def _check_next_calls(self) -> None:
        """Requires the last accesses to each cell to precede its first write in a later call."""
        for cell, distance in self._scratch_cells():
            if not (cell.first_writer and cell.writer):
                continue
            unordered = self._unordered_uses(cell, distance)
            if unordered and not self._knows_ports:
                self.calls, self._knows_ports = CallOrder(self._order, ports=True), True
                unordered = self._unordered_uses(cell, distance)
            for use, is_relaxed in unordered:
                if is_relaxed:
                    self.relaxed_store = self.relaxed_store or use[0].step
                else:
                    when = " in the next call" if distance == 1 else " two calls later"
                    self._report(use, cell.first_writer, cell, when, "nothing orders the two")
            if not cell.readers:
                self._check_unread(cell.writer)

    def _unordered_uses(self, cell: Cell, distance: int) -> list[tuple[Use, bool]]:
        """The last uses that a later call can overtake, and if a relaxed signal orders each."""
        assert cell.first_writer and cell.writer
        calls, (event, access) = self.calls, cell.first_writer
        starts = calls.starts.throughout(event, *_positions(cell, access))
        if distance == 2:
            starts = calls.starts_of_last_call(starts)
        unordered = []
        for use in cell.readers or [cell.writer]:
            event, access = use
            stores = _is_write(use)
            if not stores and calls.ends.whole[event.index] & starts:
                continue
            start, stop = _positions(cell, access)
            if not calls.ends.throughout(event, start, stop) & starts:
                unordered.append((use, False))
            elif stores and not calls.store_ends.throughout(event, start, stop) & starts:
                unordered.append((use, True))
        return unordered

    def _check_unread(self, writer: Use) -> None:
        """Checks whether packets that nobody reads can arrive during another call.

        The arrival of the same step's other packets says nothing of these.
        """
        event, access = writer
        if access.buffer == PACKETS and event.finished_by and not self.drifting_step:
            starts = self.calls.starts.whole[event.index]
            if self._drifts(access, starts, self.calls.ends.whole[event.finished_by.index]):
                self.drifting_step = event.step


def _positions(cell: Cell, access: Access) -> tuple[int, int]:
    return cell.start - access.start, cell.stop - access.start


def _is_write(use: Use) -> bool:
    event, access = use
    return any(access is destination for destination in event.step.destinations)


def _verb(use: Use) -> str:
    return "writes" if _is_write(use) else "reads"
