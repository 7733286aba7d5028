"""What each chunk that the shown ranks handle holds, and which others it was made from."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from msl.backends.msccl.targets import placements
from msl.backends.msccl.verifier.accesses import Operands, locate
from msl.backends.msccl.verifier.claims import claim_fault, claimed_collective
from msl.backends.msccl.verifier.deadlock import Execution
from msl.diagnostics import MslError
from msl.ir import schedule as types
from msl.ir import values
from msl.ir.collectives import INPUT, OUTPUT
from msl.ir.columns import expand, filled
from msl.ir.dataflow import Slots
from msl.ir.values import Value
from msl.loader.sources import Loaded
from msl.viewer.layout import Flow

Cell = tuple[Value | None, tuple[int, ...]]
"""A value, and the nearest nodes that it came from."""

_ADDS = types.ADD, types.RECV_ADD, types.RECV_ADD_SEND, types.RECV_ADD_KEEP_SEND


class Buffers(NamedTuple):
    """The nodes of a rank's input and output, and what the output should be."""

    input: range
    output: range
    expected: values.Contents


class Provenance:
    """A node for each chunk of each input, step and output of the shown ranks.

    A node's parents skip over the other ranks, so the graph is small however many those are.
    """

    def __init__(
        self, execution: Execution, slots: Slots, operands: Operands, ranks: Sequence[int]
    ) -> None:
        self.inplace = slots.collective.inplace
        self.nodes: list[Cell] = []
        self.first_node: dict[int, int] = {}
        """For each shown step that runs and moves data, the first of its nodes."""
        memory: list[Cell] = [(value, ()) for value in slots.initial_contents()]
        inputs = [self._add_span(memory, slots.span(rank, INPUT)) for rank in ranks]
        self._execute(execution, operands, memory, ranks)
        outputs = [self._add_span(memory, slots.span(rank, OUTPUT), keep=False) for rank in ranks]
        expected = map(slots.collective.ends_with, ranks)
        self.buffers = list(map(Buffers, inputs, outputs, expected))

    def _add_span(self, memory: list[Cell], span: slice, keep: bool = True) -> range:
        first = len(self.nodes)
        cells = self._add(memory[span])
        if keep:
            memory[span] = cells
        return range(first, len(self.nodes))

    def _add(self, cells: list[Cell]) -> list[Cell]:
        first = len(self.nodes)
        self.nodes += cells
        return [(value, (node,)) for node, (value, _) in enumerate(cells, first)]

    def _execute(
        self, execution: Execution, operands: Operands, memory: list[Cell], ranks: Sequence[int]
    ) -> None:
        schedule, operations = execution.schedule, execution.operations
        owner, position = expand(
            (operations.last_step - operations.first_step + 1)[execution.order]
        )
        ops = execution.order[owner]
        steps = operations.first_step[ops] + position
        moving = operands.count[steps] > 0
        ops, steps = ops[moving], steps[moving]
        columns = (
            steps,
            schedule.steps.type[steps],
            np.isin(schedule.blocks.rank[operations.block[ops]], ranks),
            ops,
            execution.sender[ops],
            *(column[steps] for column in (operands.src, operands.dst, operands.count)),
        )
        receives, sends, writes = (
            flags.tolist() for flags in (types.RECEIVES, types.SENDS, types.WRITES_DST)
        )
        sent: dict[int, list[Cell]] = {}
        rows = zip(*(column.tolist() for column in columns), strict=True)
        for step, kind, is_shown, op, sender, src, dst, count in rows:
            cells = sent.pop(sender) if receives[kind] else memory[src : src + count]
            if kind in _ADDS:
                other = dst if kind == types.ADD else src
                cells = list(map(_sum, cells, memory[other : other + count]))
            if is_shown:
                self.first_node[step] = len(self.nodes)
                cells = self._add(cells)
            if writes[kind]:
                memory[dst : dst + count] = cells
            if sends[kind]:
                sent[op] = cells


def provenance_of(loaded: Loaded, flow: Flow, ranks: Sequence[int]) -> Provenance | None:
    """Follows the data as far as the schedule runs; None if its buffers make no sense."""
    schedule = loaded.schedule
    if schedule.chunks_per_loop < 1 or claim_fault(schedule):
        return None
    time = filled(len(flow.operations), types.NOBODY)
    time[flow.order] = np.arange(len(flow.order))
    execution = Execution(schedule, flow.operations, flow.sender, flow.order, time)
    try:
        collective = claimed_collective(execution, placements(schedule, loaded.target)[0])
    except MslError:  # a file that cannot run may also claim a collective past the limits
        return None
    slots = Slots(collective, schedule.gpus.scratch_chunks)
    operands, outside = locate(execution, slots)
    return None if outside else Provenance(execution, slots, operands, ranks)


def _sum(left: Cell, right: Cell) -> Cell:
    if left[1] and right[1]:
        return values.add(left[0], right[0]), tuple(dict.fromkeys(left[1] + right[1]))
    return values.add(left[0], right[0]), left[1] or right[1]
