"""Turns anyone's XML back into a checked Trace, so that it can be compiled again.

Lifts a schedule back to a Trace, with its threadblocks and channels as hints.

A Trace moves data from rank to rank in one go, while a schedule's message can wait in a FIFO. So
each message first gets a mailbox in the receiver's scratch; then each send is joined with its
receive wherever the other moves can be ordered round the pair. A swap in place keeps one mailbox.
"""

import heapq
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from msl.backends.findings import Finding
from msl.backends.msccl.compiler.aliasing import stored_at
from msl.backends.msccl.compiler.dependencies import find_dependencies
from msl.backends.msccl.execution import connect, largest_size
from msl.backends.msccl.targets import MSCCL, TARGETS, MscclTarget, collective_name, placements
from msl.backends.msccl.verifier.results import MemoryAnalysis
from msl.backends.msccl.verifier.verify import Verifier
from msl.backends.msccl.xml.builder import Document
from msl.backends.target import CompileOptions
from msl.diagnostics import Diagnostic, MslError, warning
from msl.ir import schedule as types
from msl.ir.collectives import SCRATCH, Collective
from msl.ir.columns import Flags, Ints, changes, expand, filled, ints, offsets, sort_order, totals
from msl.ir.custom import Tabulated
from msl.ir.operations import Operations, fold
from msl.ir.schedule import NOBODY, NOP, READS_SRC, RECEIVES, SENDS, WRITES_DST, Schedule
from msl.ir.trace import UNSET, Moves, Trace
from msl.lang import checker
from msl.lang.staging import stage_borrowed_chunks
from msl.support.units import MAX_BUFFER_CHUNKS


def lift(
    schedule: Schedule,
    operations: Operations,
    order: Ints,
    sender: Ints,
    collective: Collective,
    also_inplace: bool,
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
        also_inplace=also_inplace,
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


def as_meant(schedule: Schedule) -> Schedule:
    for mend in _dense_ids, _only_used_peers, _enough_scratch, _awaited_steps_publish:
        schedule = mend(schedule)
    return schedule


def _dense_ids(schedule: Schedule) -> Schedule:
    blocks, steps = schedule.blocks, schedule.steps
    position = np.arange(len(blocks)) - schedule.first_blocks()[blocks.rank]
    if (blocks.id == position).all() or not changes(blocks.rank, blocks.id).all():
        return schedule
    known = (blocks.rank << 33) + blocks.id
    wanted = (blocks.rank[schedule.block_of_steps()] << 33) + steps.wait_id
    found = np.searchsorted(known, wanted).clip(max=len(blocks) - 1)
    wait_id = np.where(known[found] == wanted, position[found], len(blocks))
    wait_id = np.where(steps.wait_id < 0, steps.wait_id, wait_id)
    return replace(
        schedule, blocks=blocks.replace(id=position), steps=steps.replace(wait_id=wait_id)
    )


def _only_used_peers(schedule: Schedule) -> Schedule:
    """Drops idle ends, except one that a message is really bound for."""
    blocks, block = schedule.blocks, schedule.block_of_steps()
    sends, receives = (
        totals(block, len(blocks), does[schedule.steps.type]) > 0 for does in (SENDS, RECEIVES)
    )

    def with_ends(sending: Flags, receiving: Flags) -> Schedule:
        send_peer = np.where(sending, blocks.send_peer, NOBODY)
        recv_peer = np.where(receiving, blocks.recv_peer, NOBODY)
        return replace(schedule, blocks=blocks.replace(send_peer=send_peer, recv_peer=recv_peer))

    declared, used = connect(schedule), connect(with_ends(sends, receives))
    every = np.arange(len(blocks))
    return with_ends(
        sends | np.isin(every, declared.upstream[receives & (used.upstream == NOBODY)]),
        receives | np.isin(every, declared.downstream[sends & (used.downstream == NOBODY)]),
    )


def _enough_scratch(schedule: Schedule) -> Schedule:
    steps, rank = schedule.steps, schedule.blocks.rank[schedule.block_of_steps()]
    stores = WRITES_DST[steps.type] & (steps.dst_buffer == SCRATCH)
    used = filled(schedule.ranks, 0)
    np.maximum.at(used, rank[stores], (steps.dst_offset + steps.count)[stores])
    scratch = np.maximum(schedule.gpus.scratch_chunks, used.clip(max=MAX_BUFFER_CHUNKS))
    return replace(schedule, gpus=schedule.gpus.replace(scratch_chunks=scratch))


def _awaited_steps_publish(schedule: Schedule) -> Schedule:
    """A wait that nothing releases means the step that it names."""
    operations, steps, blocks = fold(schedule), schedule.steps, schedule.blocks
    waits = operations.wait_carrier[operations.wait_target == NOBODY]
    rank, first_blocks = blocks.rank[schedule.block_of_steps()[waits]], schedule.first_blocks()
    block, position = first_blocks[rank] + steps.wait_id[waits], steps.wait_step[waits]
    exists = block < first_blocks[rank + 1]
    block, position = block[exists], position[exists]
    awaited = (schedule.first_steps()[block] + position)[
        (position >= 0) & (position < blocks.length[block])
    ]
    publishes = steps.publishes | ((totals(awaited, len(steps)) > 0) & (steps.type != NOP))
    return replace(schedule, steps=steps.replace(publishes=publishes))


def lift_document(document: Document, options: CompileOptions) -> tuple[Trace, CompileOptions]:
    """The file's meaning, and `options` completed with the file's own sizes and placements."""
    verifier = Verifier(as_meant(document.schedule))
    schedule, origin = verifier.schedule, _written_for(document, verifier)
    # Another back end's target, like MSCCL itself, takes one kind of call in a file.
    target = TARGETS.get(options.target, MSCCL)
    admitted = placements(schedule, origin)
    if len(admitted) > 1 and (options.one_placement or not target.both_placements):
        has_call = collective_name(schedule.coll) in target.spellings
        admitted = placements(schedule, target)[:1] if has_call else [False]
    trace = _lifted(verifier, origin, admitted, options.check_result)
    largest = options.max_bytes or _largest_size(schedule, origin)
    options = options._replace(
        min_bytes=max(schedule.min_bytes, 0) if options.min_bytes is None else options.min_bytes,
        max_bytes=largest
        or (largest_size(schedule, target) if options.target in TARGETS else None),
        is_unbounded=largest is None,
        one_placement=len(admitted) == 1,
        recv_side=options.recv_side or (schedule.coll == "recv" and "recv" in target.colls),
    )
    return replace(trace, warnings=(*trace.warnings, *_changes(document, admitted))), options


def _lifted(
    verifier: Verifier, origin: MscclTarget, admitted: list[bool], check_result: bool
) -> Trace:
    """Faults that compiling cures are let through; the others are refused."""
    checks = [data for inplace in admitted if (data := verifier.data(inplace))]
    if not (verifier.execution and checks):
        faults = verifier.fatal or list(verifier.faults(origin))
        raise _refusal([finding for finding in faults if finding.code != "iterations"])
    if undefined := [finding for data in checks for finding in data.undefined]:
        raise _refusal(undefined)
    wrong = [f.diagnostic for data in checks for f in data.wrong if f.code == "wrong-result"]
    if wrong and check_result:
        raise MslError(*dict.fromkeys(wrong))

    collective = _promise(checks[0], bool(wrong))
    schedule, operations, sender, order, _ = verifier.execution
    trace = lift(schedule, operations, order, sender, collective, len(admitted) > 1)
    moves, warnings = stage_borrowed_chunks(trace.moves, trace.sites, collective)
    warnings += [checker.partial_warning(wrong)] if wrong else []
    return replace(trace, moves=moves, also_inplace=False, warnings=tuple(warnings))


def _written_for(document: Document, verifier: Verifier) -> MscclTarget:
    """The runtime whose reading of the header is most likely the author's."""

    def fit(target: MscclTarget) -> tuple[bool, ...]:
        complete = document.algo_attributes.issuperset(target.required_attributes)
        checks = map(verifier.data, placements(document.schedule, target))
        is_right = all(data and not data.undefined + data.wrong for data in checks)
        return document.schedule.coll in target.colls, complete, is_right, target.both_placements

    return max(TARGETS.values(), key=fit)


def _largest_size(schedule: Schedule, origin: MscclTarget) -> int | None:
    """None if the file has no bound, which is also what its author meant by a bound of 0."""
    bound, chunks = origin.largest_size(schedule.max_bytes), schedule.chunks_per_loop
    if bound is None or bound < 1:
        return None
    # One more than a round size is an exclusive bound; kept, it would grow with each repair.
    return bound - 1 if bound > 1 and bound % (chunks if chunks > 1 else 1024) == 1 else bound


def _changes(document: Document, admitted: list[bool]) -> Iterator[Diagnostic]:
    schedule = document.schedule
    yield from (r._replace(severity="warning") for r in document.remarks if r.severity == "note")
    if schedule.inplace and schedule.outofplace and len(admitted) == 1:
        call = "in-place" if admitted[0] else "out-of-place"
        message = f"the file claims both placements, but only its {call} calls are carried over"
        yield warning("one-placement", message, schedule.site)
    if schedule.threads:
        message = f"nthreads={schedule.threads} is left out, so the runtime's default applies"
        yield warning("attribute-dropped", message, schedule.site)


def _promise(data: MemoryAnalysis, is_partial: bool) -> Collective:
    """What the new file must compute. For a custom collective, that is what the old one did."""
    collective = data.collective
    if collective.name == "custom":
        starts = [collective.starts_with(rank) for rank in range(collective.ranks)]
        return Tabulated(starts, data.outputs, collective.inplace)
    return checker.partial(collective, data.outputs) if is_partial else collective


def _refusal(findings: list[Finding]) -> MslError:
    *first, last = dict.fromkeys(finding.diagnostic for finding in findings)
    note = None, "what this file computes is undefined, so it cannot be repaired"
    return MslError(*first, last._replace(notes=(*last.notes, note)))
