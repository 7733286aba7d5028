"""A plan's operations as integer columns, which hold at every size."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np

from msl.backends.mscclpp.plan import (
    OPERATION_NAMES,
    PACKET_OPERATIONS,
    PORT,
    PUTS,
    SIGNALS,
    WAITS,
    ExecutionPlan,
    SyncCounter,
)
from msl.backends.mscclpp.verifier.expand import PACKETS, source_wraps
from msl.ir.collectives import SCRATCH
from msl.ir.columns import (
    Flags,
    Ints,
    Table,
    changes,
    expand,
    grouped,
    ints,
    latest,
    offsets,
    sort_order,
)

_NAMES = {name: number for number, name in enumerate(sorted(OPERATION_NAMES))}
_MAX_CHUNKS = 1 << 24
"""Of a span, and before it. More could overflow an address."""


class UnprovedError(Exception):
    """The call has a fault, a condition, or a feature that only the replay can judge."""


def require(holds: Flags | np.bool_ | bool, claim: str) -> None:
    if not np.all(holds):
        raise UnprovedError(claim)


@dataclass
class Entries(Table):
    """What single threads do: raise a counter, wait on one, or queue a request at a port."""

    operation: Ints
    thread: Ints
    counter: Ints
    raises: Flags
    waits: Flags
    is_request: Flags
    is_relaxed: Flags
    flushes: Flags


@dataclass
class Steps(Table):
    """The steps that `Expansion` makes of each operation, in the same order."""

    operation: Ints
    chunks: Ints
    """Of the span that gives the step its length."""
    request: Ints
    """The thread that asks a proxy for the step, or -1."""


@dataclass
class Operands(Table):
    """The spans of each step in turn, with a row for each member of a switch group."""

    step: Ints
    writes: Flags
    rank: Ints
    buffer: Ints
    """INPUT, OUTPUT, SCRATCH or PACKETS."""
    first_chunk: Ints
    chunks: Ints
    wraps: Flags


def _column(rows: Iterable[Any], field: str) -> Ints:
    return np.fromiter(map(attrgetter(field), rows), np.int64)


def _lengths(rows: Iterable[Any], field: str) -> Ints:
    return np.fromiter(map(len, map(attrgetter(field), rows)), np.int64)


class PlanTables:
    """The columns of a plan that loads. Its own attributes have a row for each operation."""

    def __init__(self, plan: ExecutionPlan) -> None:
        self.plan = plan
        operations = plan.operations
        self._name = ints([_NAMES[operation.name] for operation in operations])
        self._is_on_port = np.array([op.channel_type == PORT for op in operations], bool)
        self.rank_of_block = _column(plan.threadblocks, "rank")
        self.block = np.cumsum(_column(operations, "position") == 0) - 1
        self.block = np.flatnonzero(_lengths(plan.threadblocks, "operations"))[self.block]
        self.is_repeated = _column(operations, "is_repeated") > 0
        self.outer = latest(~self.is_repeated)
        """The pipeline that it is in, or else itself."""
        self.is_pipeline = self._is_named(["pipeline"])
        self.slice_index = _column(operations, "slice_index")
        self.slice_count = _column(operations, "slice_count")
        moves_packets = self._is_named(PACKET_OPERATIONS)
        self.stride = moves_packets + 2 * self._is_named(["glres"])
        self.forwards_by_port = self._is_on_port & self._is_named(["rppkt"])
        self.meets = self._is_named(["nop", "barrier"]) | self.forwards_by_port
        """Whether all threads of the block meet: after its own steps, and before its entries."""
        self.barriers = np.flatnonzero(self._is_named(["barrier"]))
        require(~self._is_named(["get"]), "no get")
        require(~(moves_packets & self.is_repeated), "no packets in a pipeline")
        self._list_entries()
        self._list_steps()

    def _is_named(self, names: Collection[str]) -> Flags:
        return np.array([name in names for name in _NAMES])[self._name]

    def _list_entries(self) -> None:
        plan = self.plan
        operation, thread = expand(_lengths(plan.operations, "counters"))
        numbers: dict[SyncCounter, int] = {}
        used = chain.from_iterable(map(attrgetter("counters"), plan.operations))
        counter = ints([numbers.setdefault(each, len(numbers)) for each in used])
        self.initial_counts = ints([plan.initial_count(each) for each in numbers])
        is_port = np.array([each.kind == PORT for each in numbers], bool)[counter]
        waits = self._is_named(WAITS)[operation]
        self.entries = Entries(
            operation,
            thread,
            counter,
            raises=self._is_named({*SIGNALS, "pws", "pwsf"})[operation],
            waits=waits,
            is_request=is_port & ~waits,
            is_relaxed=self._is_named(["rlxsignal", "rlxwait"])[operation] & ~is_port,
            flushes=self._is_named(["flush", "pwsf"])[operation],
        )

    def _list_steps(self) -> None:
        plan = self.plan
        of_operation = list(map(attrgetter("operands"), plan.operations))
        shared, firsts = grouped(np.fromiter(map(id, of_operation), np.int64))
        distinct = [of_operation[number] for number in firsts.tolist()]
        operands = list(chain.from_iterable(distinct))
        spans = [span for span, _ in operands]
        counts = ints(list(map(len, distinct)))
        operation, index = expand(counts[shared])
        listed = offsets(counts)[shared[operation]] + index
        buffer, first_chunk, chunks = (
            _column(spans, field)[listed] for field in ("buffer", "first_chunk", "chunks")
        )
        require((first_chunk | chunks) < _MAX_CHUNKS, "spans are small")
        sources = _lengths(plan.operations, "source_roles")[operation]
        writes, first = index >= sources, np.arange(len(index)) - index
        is_put, is_on_port = self._is_named(PUTS)[operation], self._is_on_port[operation]
        is_paired = is_put | self._is_named(["ppkt"])[operation]
        require(~is_paired | writes | (buffer == buffer[first]), "a put reads one buffer")
        require(~(is_paired & is_on_port) | writes | (buffer == SCRATCH), "a port reads scratch")
        wraps = buffer == SCRATCH
        misreads = self._is_named(["re", "res"]) & self.is_repeated
        for at in np.flatnonzero(misreads[operation] & ~writes).tolist():
            wraps[at] = source_wraps(plan.operations[operation[at]], index[at])
        buffer[np.array([role.holds_packets for _, role in operands], bool)[listed]] = PACKETS
        if plan.uses_packets or plan.double_scratch:
            require(buffer != SCRATCH, "no plain data among packets or in double scratch")

        # A port's `rppkt` reads its source once to wait for it, and again for each request.
        forwards = self.forwards_by_port[operation]
        span, again = expand(np.where(forwards & ~writes, counts[shared[operation]], 1))
        step = np.where(is_paired, index % np.maximum(sources, 1), forwards * index)[span] + again
        order = sort_order(operation[span], step)
        span, step = span[order], step[order]
        is_first = changes(operation[span], step)
        head = span[is_first]
        request = np.where(is_paired[head] & is_on_port[head], step[is_first], -1)
        request = np.where(forwards[head], step[is_first] - 1, request)
        self.steps = Steps(operation[head], chunks[head + is_put[head] * sources[head]], request)

        members = _lengths(spans, "ranks")
        ranks = np.fromiter(chain.from_iterable(map(attrgetter("ranks"), spans)), np.int64)
        row, member = expand(members[listed[span]])
        span = span[row]
        self.operands = Operands(
            (np.cumsum(is_first) - 1)[row],
            writes[span],
            ranks[offsets(members)[listed[span]] + member],
            buffer[span],
            first_chunk[span],
            chunks[span],
            wraps[span],
        )
