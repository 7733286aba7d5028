"""Lifts a schedule back to a Trace, with its threadblocks and channels as hints.

A Trace moves data from rank to rank in one go, while a schedule's message can wait in a FIFO. So
each message first gets a mailbox in the receiver's scratch; then each send is joined with its
receive wherever the other moves can be ordered round the pair. A swap in place keeps one mailbox.
"""

import heapq
from dataclasses import replace

import numpy as np

from msl.compiler.aliasing import stored_at
from msl.compiler.dependencies import find_dependencies
from msl.ir import schedule as types
from msl.ir.collectives import SCRATCH, Collective
from msl.ir.columns import Flags, Ints, expand, filled, ints, offsets, sort_order, totals
from msl.ir.operations import Operations
from msl.ir.schedule import READS_SRC, RECEIVES, SENDS, Schedule
from msl.ir.trace import UNSET, Moves, Trace


def lift(
    schedule: Schedule,
    operations: Operations,
    order: Ints,
    sender: Ints,
    collective: Collective,
    either_placement: bool,
) -> Trace:
    """`order` is one execution of the race-free schedule, and `sender` matches its messages."""
    moves, posted_by = _with_mailboxes(schedule, operations, order, sender, collective)
    trace = Trace(
        name=schedule.name,
        collective=collective,
        moves=moves,
        sites=schedule.sites,
        protocol=schedule.protocol,
        label_names=tuple(range(int(schedule.blocks.id.max(initial=0)) + 1)),
        chain_reduces=bool((operations.fused_steps > 1).any()),
        either_placement=either_placement,
        site=schedule.site,
    )
    rows, joined = _joining_order(trace, posted_by)
    own, send = moves.take(rows), moves.take(np.where(joined, posted_by[rows], rows))
    moves = own.replace(
        src_rank=send.src_rank,
        src_buffer=send.src_buffer,
        src_offset=send.src_offset,
        send_label=send.send_label,
        channel=send.channel,
    )
    is_identity = ~moves.reduces & ~moves.remote & (moves.src_buffer == moves.dst_buffer)
    return replace(trace, moves=moves.take(~is_identity | (moves.src_offset != moves.dst_offset)))


def _with_mailboxes(
    schedule: Schedule, operations: Operations, order: Ints, sender: Ints, collective: Collective
) -> tuple[Moves, Ints]:
    """The steps as moves, and for each move that empties a mailbox, the one that fills it."""
    steps, blocks = schedule.steps, schedule.blocks
    owner, position = expand((operations.last_step - operations.first_step + 1)[order])
    op = order[owner]
    step = operations.first_step[op] + position
    real = (steps.type[step] != types.NOP) & (operations.count[op] > 0)
    op, step = op[real], step[real]
    kind, count, block = steps.type[step], operations.count[op], operations.block[op]
    rank, label = blocks.rank[block], blocks.id[block]

    def address(buffer: Ints, offset: Ints) -> tuple[Ints, Ints]:
        return stored_at(collective, rank, buffer[step], offset[step])

    # Each receive gets a mailbox; an `rrs`, which stores nothing, leaves its sum there too.
    by_rank = sort_order(rank)
    sizes = (count * RECEIVES[kind])[by_rank]
    mailbox = np.empty_like(count)
    mailbox[by_rank] = offsets(sizes)[:-1]
    mailbox += (
        schedule.gpus.scratch_chunks - offsets(totals(rank[by_rank], schedule.ranks, sizes))[:-1]
    )[rank]
    scratch = filled(len(op), SCRATCH), mailbox
    src = address(steps.src_buffer, steps.src_offset)
    dst = _choose(kind == types.RECV_ADD_SEND, scratch, address(steps.dst_buffer, steps.dst_offset))
    reduces = (RECEIVES & READS_SRC)[kind] | (kind == types.ADD)
    base = _choose(RECEIVES[kind] & reduces, src, dst)
    unset = filled(len(op), UNSET)
    taking = Moves(
        reduces, rank, *_choose(RECEIVES[kind], scratch, src), rank, *dst, *base,
        count, label, label, unset, step,
    )  # fmt: skip

    row_of_op = filled(len(operations), UNSET)
    row_of_op[op] = np.arange(len(op))
    receives = np.flatnonzero(RECEIVES[kind])
    reader = filled(len(op), 0)
    reader[row_of_op[sender[op[receives]]]] = receives
    box = scratch[0], mailbox[reader]
    posting = Moves(
        np.zeros_like(reduces), rank, *_choose(RECEIVES[kind], dst, src), rank[reader], *box, *box,
        count, label, label[reader], np.maximum(blocks.channel[block], UNSET), step,
    )  # fmt: skip

    # Row 2i is what step i takes in or does locally, and row 2i+1 what it sends.
    exists = np.stack([kind != types.SEND, SENDS[kind]], axis=1).ravel()
    row, sends = np.divmod(np.flatnonzero(exists), 2)
    number = np.cumsum(exists) - 1
    posted_by = filled(len(row), UNSET)
    posted_by[number[2 * receives]] = number[2 * row_of_op[sender[op[receives]]] + 1]
    return taking.followed_by(posting).take(row + sends * len(op)), posted_by


def _choose(which: Flags, yes: tuple[Ints, Ints], no: tuple[Ints, Ints]) -> tuple[Ints, Ints]:
    return np.where(which, yes[0], no[0]), np.where(which, yes[1], no[1])


def _joining_order(trace: Trace, posted_by: Ints) -> tuple[Ints, Flags]:
    """The moves in an order that keeps every dependency, less the sends that join their receive;
    and whether each is such a receive."""
    dependencies, moves = find_dependencies(trace), len(posted_by)
    earlier, later = dependencies.earlier >> 1, dependencies.later >> 1
    kept = posted_by[later] != earlier
    earlier, later = earlier[kept], later[kept]
    successors = later[sort_order(earlier)].tolist()
    bounds = offsets(totals(earlier, moves)).tolist()
    blocked_by = totals(later, moves).tolist()
    mate_of = np.where(posted_by == UNSET, np.arange(moves), posted_by)
    mate_of[posted_by[posted_by != UNSET]] = np.flatnonzero(posted_by != UNSET)
    mate = mate_of.tolist()

    ready = [m for m in range(moves) if mate[m] >= m and not blocked_by[m] + blocked_by[mate[m]]]
    done, rows, joined, first_open = [False] * moves, [], [], 0
    while first_open < moves:
        if done[first_open]:
            first_open += 1
            continue
        if not ready:
            # Nothing earlier is left, so this send can go; its receive cannot yet.
            receive = mate[first_open]
            mate[first_open], mate[receive] = first_open, receive
            ready.append(first_open)
        move = heapq.heappop(ready)
        rows.append(mate[move])
        joined.append(mate[move] != move)
        for part in {move, mate[move]}:
            done[part] = True
            for successor in successors[bounds[part] : bounds[part + 1]]:
                blocked_by[successor] -= 1
                if not blocked_by[successor] + blocked_by[mate[successor]]:
                    heapq.heappush(ready, min(successor, mate[successor]))
    return ints(rows), np.array(joined, dtype=bool)
