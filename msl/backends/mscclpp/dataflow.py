"""Lowers one call of a plan, sound or not, to a Dataflow.

An operation of the plan gets a row for each pass of its pipeline and each of its transfers, or one
row if it moves no data. Packets count by their payload.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from itertools import groupby, pairwise
from math import gcd, lcm
from typing import NamedTuple

import numpy as np

from msl.backends.mscclpp.plan import LOCAL, WAITS, Operation, Threadblock
from msl.backends.mscclpp.verifier.execution import OrderedCall
from msl.backends.mscclpp.verifier.expand import PACKETS, Access, DataStep
from msl.backends.mscclpp.verifier.happens_before import EdgeKind
from msl.backends.mscclpp.verifier.verify import PlanVerifier
from msl.diagnostics import MslError, Site, spans
from msl.ir import dataflow as flow
from msl.ir import values
from msl.ir.collectives import INPUT, OUTPUT, SCRATCH, Collective
from msl.ir.columns import Ints, filled, ints
from msl.ir.custom import Tabulated
from msl.ir.dataflow import Dataflow, EdgeTable, OperandTable, OperationTable, ThreadblockTable
from msl.ir.schedule import NOBODY
from msl.ir.trace import Sites

_MAX_EVEN_UNITS = 1024
"""The default size is one that all slices divide, unless it would be larger than this."""

_Edge = tuple[int, int, int]
"""The source, the target and the kind."""


class _Row(NamedTuple):
    """A row of the Dataflow: one transfer of an operation, or an operation that moves no data."""

    operation: Operation
    step: DataStep | None
    is_first: bool
    """Whether it is the first row of this run of its operation, and likewise the last."""
    is_last: bool


class _OperationSites(Sites):
    """The site of each operation, found on request, as that parses part of the file again."""

    def __init__(
        self, operations: list[Operation], site_of: Callable[[Operation], Site | None]
    ) -> None:
        super().__init__([], np.arange(len(operations)))
        self._operations, self._site_of = operations, site_of

    def __getitem__(self, statement: int | np.integer) -> Site | None:
        return self._site_of(self._operations[statement]) if statement >= 0 else None


class PlanCall:
    """The rows of one call with chunks of `chunk_bytes`, by default a small size."""

    def __init__(self, verifier: PlanVerifier, chunk_bytes: int | None) -> None:
        self._verifier, self._plan = verifier, verifier.plan
        self._execution: OrderedCall | None = None
        try:
            self._execution = verifier.execution(chunk_bytes or self._default_chunk_bytes())
        except MslError as error:  # a plan that does not load can still be drawn
            if error.code == "bad-argument":
                raise
        self._rows = [row for block in self._plan.threadblocks for row in self._rows_of(block)]

    def first_rows(self) -> list[int]:
        """The first row of each of the plan's operations."""
        first = {row.operation: number for number, row in reversed(list(enumerate(self._rows)))}
        return [first[operation] for operation in self._plan.operations]

    def dataflow(self, site_of: Callable[[Operation], Site | None], is_script: bool) -> Dataflow:
        plan, rows = self._plan, self._rows
        steps = [row.step for row in rows if row.step]
        chunk_bytes = self._execution.chunk_bytes if self._execution else 1
        bounds = (b for step in steps for a in _accesses(step) for b in (a.start, a.stop))
        row_bytes = gcd(chunk_bytes, *bounds)
        labels = {name: n for n, name in enumerate(sorted({op.name for op in plan.operations}))}
        blocks = {(block.rank, block.id): n for n, block in enumerate(plan.threadblocks)}
        statements = {operation: number for number, operation in enumerate(plan.operations)}
        operations = OperationTable(
            rank=ints([row.operation.rank for row in rows]),
            threadblock=ints([blocks[r.operation.rank, r.operation.threadblock] for r in rows]),
            step=ints([row.operation.position for row in rows]),
            label=ints([labels[row.operation.name] for row in rows]),
            count=ints([row.step.length // row_bytes if row.step else 0 for row in rows]),
            summation=ints([_summation(row.step) for row in rows]),
            statement=ints([statements[row.operation] for row in rows]),
            forwarding_statement=filled(len(rows), NOBODY),
        )
        operands, scratch_rows = self._operands(row_bytes)
        edges, order = self._ordering()
        return Dataflow(
            name=plan.name,
            collective_label=plan.collective,
            threadblocks=ThreadblockTable(*(ints([key[n] for key in blocks]) for n in range(2))),
            descriptions=list(map(_description, plan.threadblocks)),
            operations=operations,
            operands=operands,
            edges=edges,
            order=order,
            labels=tuple(labels),
            sites=_OperationSites(plan.operations, site_of),
            has_script_sites=is_script,
            collective=self._collective(),
            scratch_rows=scratch_rows,
            rows_per_chunk=chunk_bytes // row_bytes,
        )

    def _default_chunk_bytes(self) -> int:
        units = lcm(*{operation.slice_count for operation in self._plan.operations})
        even = min(units, _MAX_EVEN_UNITS) * self._plan.alignment
        if self._plan.faults:
            return even
        admitted = self._verifier.admitted
        return admitted.clamp(-(-admitted.smallest // even) * even)

    def _rows_of(self, block: Threadblock) -> Iterator[_Row]:
        runs = iter(self._execution.instructions[block] if self._execution else ())
        pipelines = (operation for operation in block.operations if operation.name == "pipeline")
        headers = {(pipeline.body or [pipeline])[0]: pipeline for pipeline in pipelines}
        ran = set()
        for operation, steps in runs:
            if operation in headers:
                yield _Row(headers[operation], None, True, True)
                ran.add(headers.pop(operation))
            ran.add(operation)
            moving: list[DataStep | None] = [s for s in steps if s.length and s.destinations]
            for number, step in enumerate(moving or [None]):
                yield _Row(operation, step, number == 0, number >= len(moving) - 1)
        yield from (_Row(op, None, True, True) for op in block.flattened() if op not in ran)

    def _operands(self, row_bytes: int) -> tuple[OperandTable, Ints]:
        """Plain scratch is numbered after the packets, as the two never share a byte."""
        accesses = [access for row in self._rows if row.step for access in _accesses(row.step)]
        packet_bytes = max((a.stop for a in accesses if a.buffer == PACKETS), default=0)
        scratch_bytes = [0] * self._plan.ranks
        columns: list[tuple[int, bool, int, int, int]] = []
        for number, row in enumerate(self._rows):
            sources, destinations = (
                (row.step.sources, row.step.destinations) if row.step else ((), ())
            )
            for writes, listed in (False, sources), (True, destinations):
                for rank, buffer, start, stop in listed:
                    shift = 0 if buffer in (INPUT, OUTPUT, PACKETS) else packet_bytes
                    if buffer not in (INPUT, OUTPUT):
                        buffer, scratch_bytes[rank] = (
                            SCRATCH,
                            max(scratch_bytes[rank], stop + shift),
                        )
                    columns.append((number, writes, rank, buffer, (start + shift) // row_bytes))
        operation, writing, *place = np.array(columns, dtype=np.int64).reshape(-1, 5).T
        return OperandTable(operation, writing == 1, *place), ints(scratch_bytes) // row_bytes

    def _ordering(self) -> tuple[EdgeTable, Ints]:
        """The verifier's order of the data, with the operations that bring it about.

        Threads of one block can overtake each other, so in rare sound plans the latter form a
        cycle, and are then left out.
        """
        data_edges, control_edges = self._data_edges(), self._control_edges()
        edges = _edge_table([*control_edges, *(e for e in data_edges if e[2] == flow.PACKET_EDGE)])
        complete = _edge_table([*control_edges, *data_edges])
        order = flow.topological_order(len(self._rows), complete)
        if len(order) < len(self._rows) and self._execution and self._execution.is_complete:
            edges = _edge_table(data_edges)
            order = flow.topological_order(len(self._rows), edges)
        return edges, order

    def _data_edges(self) -> list[_Edge]:
        if self._execution is None:
            return []
        # A step that only awaits packets for a port stands for the requests that follow it.
        row_of = {row.step: number for number, row in enumerate(self._rows) if row.step}
        for runs in self._execution.instructions.values():
            for _, steps in runs:
                if len(steps) > 1 and not steps[0].destinations and steps[1] in row_of:
                    row_of[steps[0]] = row_of[steps[1]]
        ran = [row_of.get(step, NOBODY) for step in self._execution.steps]
        edges = [
            (
                ran[earlier],
                ran[later],
                flow.PACKET_EDGE if kind is EdgeKind.PACKET else flow.SIGNAL_EDGE,
            )
            for earlier, later, kind in self._execution.edges
            if NOBODY not in (ran[earlier], ran[later]) and ran[earlier] != ran[later]
        ]
        starved = {row for step, row in row_of.items() if _reads_packets(step)} - set(ran)
        return edges + [(NOBODY, row, flow.PACKET_EDGE) for row in sorted(starved)]

    def _control_edges(self) -> list[_Edge]:
        """Program order, the n-th signal of each counter with its n-th wait, and the barriers."""
        edges: list[_Edge] = []
        signals: dict[Hashable, list[int]] = defaultdict(list)
        waits: list[tuple[int, Hashable, int]] = []
        arrivals: dict[Hashable, list[int]] = defaultdict(list)
        passed: dict[Hashable, int] = defaultdict(int)
        numbered = enumerate(self._rows)
        for block, group in groupby(
            numbered, lambda n: (n[1].operation.rank, n[1].operation.threadblock)
        ):
            rows = list(group)
            edges += ((a, b, flow.PROGRAM_ORDER_EDGE) for (a, _), (b, _) in pairwise(rows))
            for number, (operation, _, is_first, is_last) in rows:
                if operation.name == "barrier":
                    turn = passed[block, operation.barrier_id]
                    passed[block, operation.barrier_id] += 1
                    arrivals[operation.rank, operation.barrier_id, turn].append(number)
                for counter in operation.counters:
                    if operation.raises_counters and is_last:
                        signals[counter].append(number)
                    elif operation.name in WAITS and is_first:
                        waits.append(
                            (number, counter, passed[counter] - self._plan.initial_count(counter))
                        )
                        passed[counter] += 1
        for number, key, turn in waits:
            if turn >= 0:
                source = signals[key][turn] if turn < len(signals[key]) else NOBODY
                is_local = self._rows[number].operation.name == "sem_acquire"
                edges.append(
                    (source, number, flow.SEMAPHORE_EDGE if is_local else flow.SIGNAL_EDGE)
                )
        for first, *others in arrivals.values():
            # The first threadblock stands for the barrier: all arrive at it, and it releases them.
            edges += (
                (other - 1, first, flow.BARRIER_EDGE)
                for other in others
                if self._has_earlier(other)
            )
            edges += ((first, other, flow.BARRIER_EDGE) for other in others)
        return edges

    def _has_earlier(self, number: int) -> bool:
        return self._rows[number].operation.position > 0

    def _collective(self) -> Collective | None:
        """A plan for a collective that is not known must compute nothing in particular."""
        if self._execution is None:
            return None
        gpus = self._plan.gpus
        return self._verifier.collective or Tabulated(
            [values.inputs(gpu.rank, 0, gpu.chunks[INPUT]) for gpu in gpus],
            [[None] * gpu.chunks[OUTPUT] for gpu in gpus],
            self._plan.inplace,
        )


def _accesses(step: DataStep) -> list[Access]:
    return step.sources + step.destinations


def _reads_packets(step: DataStep) -> bool:
    return any(access.buffer == PACKETS for access in step.sources)


def _summation(step: DataStep | None) -> int:
    if step and step.starts_from_zero:
        return flow.FROM_ZERO
    return flow.UNCLAMPED if step and step.name == "glres" else flow.IN_ORDER


def _edge_table(edges: list[_Edge]) -> EdgeTable:
    source, target, kind = np.array(list(dict.fromkeys(edges)), dtype=np.int64).reshape(-1, 3).T
    return EdgeTable(source, target, kind, source == NOBODY)


def _description(block: Threadblock) -> str:
    peers: set[int] = set()
    for operation in block.flattened():
        peers.update(
            r for counter in operation.counters for r in (counter.sender, counter.receiver)
        )
        peers.update(r for span, _ in operation.operands if span.place != LOCAL for r in span.ranks)
    peers.discard(block.rank)
    return f"with {spans(peers)}" if peers else "local"
