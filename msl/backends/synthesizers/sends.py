"""Turns a list of sends between ranks into a checked Trace.

A synthesizer names data by an *address* that is the same on every rank, and says nothing of
buffers. Here each address gets a chunk of the input, the output or scratch on each rank that it
visits, and the copies that never leave a rank are added. The routes are the file's; the compiler
then starts each send as soon as its data is there.
"""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from msl.backends.synthesizers.document import Node
from msl.diagnostics import Diagnostic, MslError, Site, plural, warning
from msl.ir import values
from msl.ir.collectives import INPUT, OUTPUT, SCRATCH, Collective
from msl.ir.columns import changes
from msl.ir.trace import UNSET, Moves, Sites, Trace
from msl.ir.values import Contents, Value
from msl.lang import checker


class Send(NamedTuple):
    """The transfer of what one rank holds at an address to another rank."""

    address: int
    source: int
    destination: int
    node: Node
    """Where the file has it."""
    reduces: bool | None = None
    """None if the file leaves that to the data: a sum is made where each end has other terms."""
    channel: int = UNSET


class SendSchedule(NamedTuple):
    """What a synthesizer's file says."""

    name: str
    collective: Collective
    inputs: list[list[int]]
    """For each rank, the address of each chunk of its input."""
    outputs: list[list[int]]
    steps: list[list[Send]]
    """The sends of a step all read what the ranks held before it."""
    node: Node
    """The list of steps or sends."""
    chunk_name: Callable[[int], str]
    """What the file calls the data at an address."""
    gpus_per_node: int | None = None
    warnings: tuple[Diagnostic, ...] = ()


class _Held(NamedTuple):
    """What a rank holds at an address, where it keeps that, and the send that brought it."""

    value: Value
    chunk: tuple[int, int]
    """The buffer and the offset."""
    send: Send | None = None


class _NodeSites(Sites):
    """The lines of the sends, each of which is found only when it is asked for."""

    def __init__(self, nodes: list[Node]) -> None:
        super().__init__([], np.arange(len(nodes)))
        self._nodes = nodes

    def __getitem__(self, statement: int | np.integer) -> Site | None:
        return self._nodes[statement].site if statement >= 0 else None


def trace_of_sends(schedule: SendSchedule, check_result: bool) -> Trace:
    """Raises MslError if a send has no data, or the sends do not compute the collective."""
    replay = _Replay(schedule)
    for step in schedule.steps:
        replay.run_step(step)
    outputs = replay.fill_outputs()
    collective, warnings = schedule.collective, list(schedule.warnings)
    if wrong := replay.wrong_result(outputs):
        if check_result:
            raise MslError(wrong)
        collective = checker.partial(collective, outputs)
        warnings.append(checker.partial_warning([wrong]))
    if replay.idle_sends:
        node = replay.idle_sends[0].node
        message = f"{node.place} brings nothing that its destination lacks"
        count = f"{plural(len(replay.idle_sends), 'such send')} left out"
        warnings.append(
            warning("idle-send", message, node.site, count)._replace(quotes_source=False)
        )
    return Trace(
        name=schedule.name,
        collective=collective,
        moves=replay.moves(),
        sites=_NodeSites(replay.statements),
        protocol_is_default=True,
        site=Site(schedule.node.file),
        warnings=tuple(warnings),
    )


class _Replay:
    """Runs the sends on symbolic values, and records the moves that carry them out."""

    def __init__(self, schedule: SendSchedule) -> None:
        self._schedule, collective = schedule, schedule.collective
        self.statements: list[Node] = []
        self.idle_sends: list[Send] = []
        self._rows: list[tuple[int, ...]] = []
        """A move of one chunk in each, with the fields of `Moves`."""
        self._scratch_used = [0] * collective.ranks
        self._held: dict[tuple[int, int], _Held] = {}
        self._home: dict[tuple[int, int], tuple[int, int]] = {}
        """The chunk in which a rank receives an address: that of its output, or else scratch."""
        for rank in range(collective.ranks):
            buffer, start = collective.window(rank, INPUT)
            contents = collective.starts_with(rank)
            for index, address in enumerate(schedule.inputs[rank]):
                if value := contents[index]:
                    self._held[rank, address] = _Held(value, (buffer, start + index))
            buffer, start = collective.window(rank, OUTPUT)
            for index, address in enumerate(schedule.outputs[rank]):
                self._home[rank, address] = buffer, start + index
        self._input = {key: held.chunk for key, held in self._held.items()}

    def run_step(self, sends: list[Send]) -> None:
        sent = [self._sent_by(send) for send in sends]
        readers = Counter((send.source, held.chunk) for send, held in zip(sends, sent, strict=True))
        for send, incoming in zip(sends, sent, strict=True):
            readers[send.source, incoming.chunk] -= 1
            key = send.destination, send.address
            present = self._held.get(key)
            value = self._result(send, incoming.value, present.value) if present else incoming.value
            assert value, "both terms of a sum are written"
            if present and value == present.value:
                self.idle_sends.append(send)
                continue
            if key not in self._home:
                self._home[key] = self._new_scratch(send.destination)
            chunk = self._home[key]
            # A later send of this step may need the old value. In place, that includes the input.
            if any(readers[send.destination, old] for old in (chunk, self._input.get(key, chunk))):
                chunk = self._new_scratch(send.destination)
            base = present.chunk if present and value != incoming.value else None
            statement = self._statement(send.node)
            source, destination = (send.source, *incoming.chunk), (send.destination, *chunk)
            self._record(source, destination, base, send.channel, statement)
            self._held[key] = _Held(value, chunk, send)

    def fill_outputs(self) -> list[Contents]:
        """Copies to the outputs what lies elsewhere on their ranks, and returns what they hold."""
        collective, outputs = self._schedule.collective, []
        for rank, addresses in enumerate(self._schedule.outputs):
            contents: Contents = [None] * collective.size(rank, OUTPUT)
            for index, address in enumerate(addresses):
                if held := self._held.get((rank, address)):
                    contents[index] = held.value
                    if held.chunk != (home := self._home[rank, address]):
                        statement = self._statement(self._schedule.node)
                        self._record((rank, *held.chunk), (rank, *home), None, UNSET, statement)
            outputs.append(contents)
        return outputs

    def wrong_result(self, outputs: list[Contents]) -> Diagnostic | None:
        """An error for the first wrong chunk, at the last send to it. It counts the others."""
        schedule = self._schedule
        wrong = [
            (rank, *mismatch)
            for rank, output in enumerate(outputs)
            for mismatch in values.mismatches(schedule.collective.ends_with(rank), output)
        ]
        if not wrong:
            return None
        rank, index, want, got = wrong[0]
        address = schedule.outputs[rank][index]
        held = self._held.get((rank, address))
        last = held.send.node if held and held.send else None
        name = schedule.chunk_name(address)
        details = (
            f"expected: {values.describe(want)}",
            f"found:    {values.describe(got)}",
            f"{last.place} brings {name} there last" if last else f"no send brings {name} there",
        )
        others = (
            [(None, f"likewise for {plural(len(wrong) - 1, 'more chunk')}")] if wrong[1:] else []
        )
        return Diagnostic(
            "wrong-result",
            f"rank {rank} output[{index}] {values.fault(want, got)[1]}",
            (last or schedule.node).site,
            details,
            tuple(others),
            quotes_source=False,
        )

    def moves(self) -> Moves:
        """The recorded moves, in which those of one statement on adjacent chunks are joined."""
        reduces, *columns = np.array(self._rows, dtype=np.int64).reshape(-1, len(Moves.fields)).T
        moves = Moves(reduces == 1, *columns)
        row = np.arange(len(moves))
        shifts = (moves.src_offset - row, moves.dst_offset - row, moves.base_offset - row)
        ends = moves.src_rank, moves.src_buffer, moves.dst_rank, moves.dst_buffer, moves.base_buffer
        starts = np.flatnonzero(changes(reduces, moves.statement, *ends, *shifts))
        return moves.take(starts).replace(count=np.diff(starts, append=len(moves)))

    def _sent_by(self, send: Send) -> _Held:
        if held := self._held.get((send.source, send.address)):
            return held
        name = self._schedule.chunk_name(send.address)
        words = f"sends {name} from rank {send.source}, which does not have it before this step"
        raise send.node.error(words, code="unwritten")

    def _result(self, send: Send, incoming: Value, present: Value) -> Value | None:
        """What the destination holds after `send`, given what it held before."""
        if send.reduces is not None:
            return values.add(present, incoming) if send.reduces else incoming
        brought, there = values.terms(incoming).keys(), values.terms(present).keys()
        if brought <= there:
            return present
        if brought >= there:
            return incoming
        if brought.isdisjoint(there):
            return values.add(present, incoming)
        raise send.node.error(
            f"joins two partial sums of {self._schedule.chunk_name(send.address)} that overlap, so "
            "that an input would count twice",
            f"rank {send.source} sends: {values.describe(incoming)}",
            f"rank {send.destination} holds: {values.describe(present)}",
            code="wrong-result",
        )

    def _new_scratch(self, rank: int) -> tuple[int, int]:
        self._scratch_used[rank] += 1
        return SCRATCH, self._scratch_used[rank] - 1

    def _statement(self, node: Node) -> int:
        """The parts of a split chunk that one entry of the file sends are one statement."""
        if not self.statements or self.statements[-1] is not node:
            self.statements.append(node)
        return len(self.statements) - 1

    def _record(
        self,
        source: tuple[int, int, int],
        destination: tuple[int, int, int],
        base: tuple[int, int] | None,
        channel: int,
        statement: int,
    ) -> None:
        """Records a copy of one chunk, or with the `base` that it is added to, a reduce."""
        addend = base or destination[1:]
        row = base is not None, *source, *destination, *addend, 1, UNSET, UNSET, channel, statement
        self._rows.append(row)
