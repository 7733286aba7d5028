"""Lowers a Schedule, sound or not, to a Dataflow with one operation for each step."""

import numpy as np

from msl.backends.msccl.execution import connect, match_messages
from msl.backends.msccl.verifier.accesses import locate
from msl.backends.msccl.verifier.claims import claim_fault, claimed_collective
from msl.backends.msccl.verifier.deadlock import Execution
from msl.backends.msccl.verifier.verify import Verifier
from msl.diagnostics import MslError
from msl.ir import dataflow as flow
from msl.ir.collectives import Collective
from msl.ir.columns import Column, Ints, changes, filled, sort_order
from msl.ir.dataflow import Dataflow, EdgeTable, OperandTable, OperationTable, ThreadblockTable
from msl.ir.operations import Operations, fold
from msl.ir.schedule import (
    ADD,
    NOBODY,
    READS_SRC,
    RECEIVES,
    SENDS,
    STEP_TYPES,
    WRITES_DST,
    Schedule,
)
from msl.ir.slots import Slots


def lower_schedule(verifier: Verifier, inplace: bool) -> Dataflow:
    """The dataflow of a call of the verifier's schedule."""
    schedule, execution = verifier.schedule, verifier.execution
    if execution:
        folded, sender = execution.operations, execution.sender
    else:
        folded = fold(schedule)
        sender = match_messages(schedule, folded, connect(schedule))
    operations = _operations(schedule, folded)
    owner = _owners(folded, operations.threadblock)
    in_program_order = sort_order(operations.threadblock, owner, folded.of_step != NOBODY)
    edges = _edges(folded, sender, operations.threadblock, in_program_order)
    if execution:
        time = np.append(execution.time, len(folded))[owner]
        order = in_program_order[sort_order(time[in_program_order])]
    else:
        order = flow.topological_order(len(operations), edges)
        execution = _partial_execution(schedule, folded, sender, order)
    blocks = schedule.blocks
    return Dataflow(
        name=schedule.name,
        collective_label=schedule.coll,
        threadblocks=ThreadblockTable(blocks.rank, blocks.id),
        descriptions=_descriptions(schedule),
        operations=operations,
        operands=_operands(schedule, folded, sender, operations),
        edges=edges,
        order=order,
        labels=STEP_TYPES,
        sites=schedule.sites,
        has_script_sites=schedule.block_lines is None,
        collective=_collective(execution, inplace),
        scratch_rows=np.maximum(schedule.gpus.scratch_chunks, 0),
        peers=flow.PeerTable(blocks.channel, blocks.recv_peer, blocks.send_peer),
        attributes=_attributes(schedule),
    )


def _attributes(schedule: Schedule) -> dict[str, Column]:
    steps, buffers = schedule.steps, np.array(["i", "o", "s"])
    return {
        "type": np.array(STEP_TYPES)[steps.type],
        "srcbuf": buffers[steps.src_buffer],
        "srcoff": steps.src_offset,
        "dstbuf": buffers[steps.dst_buffer],
        "dstoff": steps.dst_offset,
        "cnt": steps.count,
        "depid": steps.wait_id,
        "deps": steps.wait_step,
        "hasdep": steps.publishes.astype(np.int8),
    }


def _descriptions(schedule: Schedule) -> list[str]:
    def describe(channel: int, recv_peer: int, send_peer: int) -> str:
        ends = ("from", recv_peer), ("to", send_peer)
        peers = [f"{way} {peer}" for way, peer in ends if peer != NOBODY]
        return ", ".join([f"channel {channel}", *peers])

    blocks = schedule.blocks
    columns = blocks.channel, blocks.recv_peer, blocks.send_peer
    return list(map(describe, *(column.tolist() for column in columns)))


def _operations(schedule: Schedule, folded: Operations) -> OperationTable:
    steps, block = schedule.steps, schedule.block_of_steps()
    summation = np.where(steps.type == ADD, flow.CONTINUES_RUN, flow.IN_ORDER)
    summation[folded.first_step[folded.type == ADD]] = flow.STARTS_RUN
    return OperationTable(
        rank=schedule.blocks.rank[block],
        threadblock=block,
        step=np.arange(len(steps)) - schedule.first_steps()[block],
        label=steps.type,
        count=np.append(np.maximum(folded.count, 0), 0)[folded.of_step],
        summation=summation,
        statement=steps.statement,
        forwarding_statement=steps.forwarding_statement,
    )


def _owners(folded: Operations, block: Ints) -> Ints:
    """The folded operation that each step is part of, or that a `nop` hands its wait to.

    A `nop` with no operation after it in its threadblock gets the number of operations.
    """
    following = np.searchsorted(folded.first_step, np.arange(len(block)))
    following[np.append(folded.block, NOBODY)[following] != block] = len(folded)
    return np.where(folded.of_step == NOBODY, following, folded.of_step)


def _operands(
    schedule: Schedule, folded: Operations, sender: Ints, operations: OperationTable
) -> OperandTable:
    """A message is numbered by the step that sends it."""
    steps, blocks, rank = schedule.steps, schedule.blocks, operations.rank
    kind, block = steps.type, operations.threadblock
    message = filled(len(steps), flow.MESSAGE)
    sending_step = np.append(folded.first_step, NOBODY)[np.append(sender, NOBODY)[folded.of_step]]
    # The five operands that a step can have, in order: whether it has each, and where that lies.
    candidates = (
        (kind == ADD, rank, steps.dst_buffer, steps.dst_offset),
        (READS_SRC[kind], rank, steps.src_buffer, steps.src_offset),
        (RECEIVES[kind], blocks.recv_peer[block], message, sending_step),
        (WRITES_DST[kind], rank, steps.dst_buffer, steps.dst_offset),
        (SENDS[kind], blocks.send_peer[block], message, np.arange(len(steps))),
    )
    is_used, *place = (np.stack(columns, axis=1) for columns in zip(*candidates, strict=True))
    step, candidate = np.nonzero(is_used)
    is_destination = np.array([False, False, False, True, True])
    return OperandTable(step, is_destination[candidate], *(column[is_used] for column in place))


def _edges(folded: Operations, sender: Ints, block: Ints, in_program_order: Ints) -> EdgeTable:
    def edges(kind: int, source: Ints, target: Ints) -> EdgeTable:
        return EdgeTable(source, target, filled(len(target), kind), source == NOBODY)

    later = np.flatnonzero(~changes(block[in_program_order]))
    program = edges(flow.PROGRAM_ORDER_EDGE, in_program_order[later - 1], in_program_order[later])
    last_step = np.append(folded.last_step, NOBODY)
    waits = edges(flow.WAIT_EDGE, last_step[folded.wait_target], folded.wait_carrier)
    receives = np.flatnonzero(RECEIVES[folded.type] & (folded.count > 0))
    messages = edges(flow.MESSAGE_EDGE, last_step[sender[receives]], folded.first_step[receives])
    messages.is_broken |= folded.count[sender[receives]] != folded.count[receives]
    return program.followed_by(waits).followed_by(messages)


def _partial_execution(
    schedule: Schedule, folded: Operations, sender: Ints, steps_run: Ints
) -> Execution:
    """The execution of a schedule that gets no further than `steps_run`."""
    order = folded.of_step[steps_run[np.isin(steps_run, folded.last_step)]]
    time = filled(len(folded), NOBODY)
    time[order] = np.arange(len(order))
    return Execution(schedule, folded, sender, order, time)


def _collective(execution: Execution, inplace: bool) -> Collective | None:
    """The collective that the file claims, if it can be that and every operand is in bounds."""
    schedule = execution.schedule
    if schedule.chunks_per_loop < 1 or claim_fault(schedule):
        return None
    try:
        collective = claimed_collective(execution, inplace)
    except MslError:  # a file that cannot run may also claim a collective past the limits
        return None
    _, outside = locate(execution, Slots(collective, schedule.gpus.scratch_chunks))
    return None if outside else collective
