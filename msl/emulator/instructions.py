"""A schedule as plain instructions on each rank's memory, for one placement of the call."""

from typing import NamedTuple

import numpy as np

from msl.backends.msccl.targets import MOST_FOLDED_OPERANDS
from msl.backends.msccl.verifier.deadlock import Execution
from msl.backends.msccl.verifier.results import DataChecks
from msl.diagnostics import MslError
from msl.emulator.contract import Contract, contract_of
from msl.ir.collectives import INPUT, OUTPUT, SCRATCH
from msl.ir.schedule import NOBODY, READS_SRC, WRITES_DST
from msl.loader.sources import Loaded

Place = tuple[int, int]
"""A buffer, and a chunk in it. In place, input and output are named by the buffer that has both."""


class Instruction(NamedTuple):
    """An operation of the runtime. Only a run of `re` has several sources."""

    rank: int
    kind: int
    chunks: int
    sources: tuple[Place, ...]
    destination: Place | None
    sender: int
    """The instruction whose message this one receives, or NOBODY."""
    hops: int
    """The longest chain of messages that must have arrived before it can run."""


class Layout(NamedTuple):
    """One rank's memory."""

    chunks: tuple[int, int, int]
    """The size of each buffer."""
    input: Place
    output: Place
    keeps_input: bool
    """Whether the input is a buffer of its own that is only read."""


class Listing(NamedTuple):
    contract: Contract
    inplace: bool
    layouts: list[Layout]
    instructions: list[Instruction]
    """In an order in which they can run."""

    @property
    def chunks_held(self) -> int:
        """In all ranks' inputs and outputs together, where the inputs must be left as they are."""
        kept = sum(layout.chunks[INPUT] for layout in self.layouts if layout.keeps_input)
        buffers = sum(sum(layout.chunks[:SCRATCH]) for layout in self.layouts)
        return sum(self.contract.input_chunks) + buffers - kept


def list_instructions(loaded: Loaded, inplace: bool) -> Listing:
    """Raises MslError with the verifier's findings if such a call has no defined result."""
    execution, data = loaded.execution(), defined_data(loaded, inplace)
    collective = data.collective
    windows = [
        (collective.window(rank, INPUT), collective.window(rank, OUTPUT), (SCRATCH, 0))
        for rank in range(collective.ranks)
    ]
    instructions = _instructions(execution, windows)
    overwritten = {i.rank for i in instructions if i.destination and i.destination[0] == INPUT}
    layouts = []
    for rank, scratch in enumerate(loaded.schedule.gpus.scratch_chunks.tolist()):
        sizes = [0, 0, max(0, scratch)]
        for buffer in INPUT, OUTPUT:
            storage, offset = windows[rank][buffer]
            sizes[storage] = max(sizes[storage], offset + collective.size(rank, buffer))
        keeps_input = not inplace and rank not in overwritten
        layouts.append(Layout((sizes[0], sizes[1], sizes[2]), *windows[rank][:2], keeps_input))
    return Listing(contract_of(collective, data.outputs), inplace, layouts, instructions)


def defined_data(loaded: Loaded, inplace: bool) -> DataChecks:
    """What the verifier knows of a placement, if neither a race nor an overflow decides it."""
    protocol, target = loaded.schedule.protocol, loaded.target
    runs = loaded.execution().operations.fused_steps
    longest = target.longest_reduce_run[protocol]
    if protocol == target.destination_last_protocol:
        longest = max(longest, MOST_FOLDED_OPERANDS)
    data = loaded.verifier.data(inplace)
    if data is None or runs.max(initial=0) > longest:
        raise MslError(*(finding.diagnostic for finding in loaded.faults))
    if data.undefined:
        raise MslError(*(finding.diagnostic for finding in data.undefined))
    return data


def _instructions(
    execution: Execution, windows: list[tuple[Place, Place, Place]]
) -> list[Instruction]:
    schedule, operations = execution.schedule, execution.operations
    steps, order = schedule.steps, execution.order
    rank_of_step = schedule.blocks.rank[schedule.block_of_steps()]
    starts = np.array(windows)

    def places(buffer: np.ndarray, offset: np.ndarray) -> list[Place]:
        storage, start = starts[rank_of_step, buffer].T
        return list(zip(storage.tolist(), (start + offset).tolist(), strict=True))

    source = places(steps.src_buffer, steps.src_offset)
    destination = places(steps.dst_buffer, steps.dst_offset)
    reads, writes = READS_SRC[steps.type].tolist(), WRITES_DST[steps.type].tolist()
    moving = order[operations.count[order] > 0]
    position = np.full(len(order) + 1, NOBODY)  # the last entry is that of NOBODY
    position[moving] = np.arange(len(moving))
    columns = (
        rank_of_step[operations.first_step],
        operations.type,
        operations.count,
        operations.first_step,
        operations.last_step,
        position[execution.sender],
        np.array(_hops(execution)),
    )
    return [
        Instruction(
            rank,
            kind,
            count,
            tuple(source[step] for step in range(first, last + 1) if reads[step]),
            destination[last] if writes[last] else None,
            sender,
            hops,
        )
        for rank, kind, count, first, last, sender, hops in zip(
            *(column[moving].tolist() for column in columns), strict=True
        )
    ]


def _hops(execution: Execution) -> list[int]:
    operations = execution.operations
    block, sender = operations.block.tolist(), execution.sender.tolist()
    awaited = operations.wait_target.tolist()
    waits = np.searchsorted(operations.wait_owner, np.arange(len(operations) + 1)).tolist()
    hops, of_block = [0] * len(operations), [0] * len(execution.schedule.blocks)
    for op in execution.order.tolist():
        most = of_block[block[op]]
        if sender[op] != NOBODY:
            most = max(most, hops[sender[op]] + 1)
        for other in awaited[waits[op] : waits[op + 1]]:
            most = max(most, hops[other])
        hops[op] = of_block[block[op]] = most
    return hops
