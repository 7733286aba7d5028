"""Turns anyone's XML back into a checked Trace, so that it can be compiled again.

The file is read as it was meant (`corrections`), and its Dataflow is lifted to moves that keep
its threadblocks and channels as hints. A move takes data from rank to rank in one go, while a
message can wait in a FIFO. So each message first gets a mailbox in the receiver's scratch; then
each send is joined with its receive wherever the other moves can be ordered round the pair. A swap
in place keeps one mailbox.
"""

import heapq
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from msl.backends.findings import Finding
from msl.backends.msccl.compiler.aliasing import stored_at
from msl.backends.msccl.compiler.dependencies import find_dependencies
from msl.backends.msccl.corrections import as_meant, with_standard_label
from msl.backends.msccl.dataflow import lower_schedule
from msl.backends.msccl.execution import largest_size
from msl.backends.msccl.targets import MSCCL, TARGETS, MscclTarget, collective_name, placements
from msl.backends.msccl.verifier.recognition import OwnBlock, uncopied_blocks
from msl.backends.msccl.verifier.results import MemoryAnalysis
from msl.backends.msccl.verifier.verify import MEANT_AS_NO_BOUND, Verifier
from msl.backends.msccl.xml.builder import Document
from msl.backends.target import CompileOptions
from msl.diagnostics import Diagnostic, MslError, plural, warning
from msl.ir.collectives import INPUT, OUTPUT, SCRATCH, Collective
from msl.ir.columns import Flags, Ints, entries, filled, ints, offsets, sort_order, totals
from msl.ir.custom import Tabulated
from msl.ir.dataflow import CONTINUES_RUN, MESSAGE, Dataflow
from msl.ir.schedule import Schedule
from msl.ir.trace import UNSET, Moves, Trace
from msl.lang import checker
from msl.lang.staging import stage_borrowed_chunks


def lift_document(document: Document, options: CompileOptions) -> tuple[Trace, CompileOptions]:
    """The file's meaning, and `options` completed with the file's own sizes and placements."""
    reading = as_meant(document)
    origin = _written_for(document, reading.verifier)
    # Another back end's target, like MSCCL itself, takes one kind of call in a file.
    target = TARGETS.get(options.target, MSCCL)
    admitted = reading.placements or placements(reading.verifier.schedule, origin)
    if reading.verifier.schedule.coll == "custom":
        reading = with_standard_label(reading, admitted[0], options.target)
    verifier, schedule = reading.verifier, reading.verifier.schedule
    if len(admitted) > 1 and (options.one_placement or not target.both_placements):
        has_call = collective_name(schedule.coll) in target.spellings
        admitted = placements(schedule, target)[:1] if has_call else [False]
    trace = _checked_trace(verifier, origin, admitted, options.check_result)
    largest = options.max_bytes or _largest_size(schedule, origin)
    options = options._replace(
        min_bytes=max(schedule.min_bytes, 0) if options.min_bytes is None else options.min_bytes,
        max_bytes=largest
        or (largest_size(schedule, target) if options.target in TARGETS else None),
        is_unbounded=largest is None or (largest >= MEANT_AS_NO_BOUND and not options.max_bytes),
        # A file that states no placement serves both, if it is right for both.
        one_placement=options.one_placement if reading.placements else len(admitted) == 1,
        recv_side=options.recv_side or (schedule.coll == "recv" and "recv" in target.colls),
    )
    warnings = *reading.warnings, *trace.warnings, *_changes(document, admitted)
    return replace(trace, warnings=warnings), options


def _checked_trace(
    verifier: Verifier, origin: MscclTarget, admitted: list[bool], check_result: bool
) -> Trace:
    """Lifts the file. Raises MslError for the faults that compiling it again would not cure."""
    analyses = [data for inplace in admitted if (data := verifier.data(inplace))]
    if not (verifier.execution and analyses):
        faults = verifier.fatal or list(verifier.faults(origin))
        raise _cannot_repair([finding for finding in faults if finding.code != "iterations"])

    def explained(data: MemoryAnalysis, faults: list[Finding]) -> list[Finding]:
        inplace = data.collective.inplace
        return [
            *(verifier.with_advice(first, origin, inplace) for first in faults[:1]),
            *faults[1:],
        ]

    if undefined := [finding for data in analyses for finding in explained(data, data.undefined)]:
        raise _cannot_repair(undefined)
    first = analyses[0]
    uncopied = uncopied_blocks(first.collective, first.outputs) if check_result else []
    wrong = [
        finding.diagnostic
        for data in (analyses[1:] if uncopied else analyses)
        for finding in explained(data, [f for f in data.wrong if f.code == "wrong-result"])
    ]
    if wrong and check_result:
        raise MslError(*dict.fromkeys(wrong))

    schedule, collective = verifier.schedule, _postcondition(first, bool(wrong))
    dataflow = lower_schedule(verifier, admitted[0])
    trace = _lift(schedule, dataflow, collective, also_inplace=len(admitted) > 1)
    moves = _copies(uncopied).followed_by(trace.moves)
    moves, warnings = stage_borrowed_chunks(moves, trace.sites, collective)
    if wrong:
        warnings.append(checker.partial_warning(wrong))
    if uncopied:
        message = "no rank copies its own block to its output, so those copies are added"
        warnings.append(warning("repaired", message, schedule.site))
    if len(self_copies := analyses[-1].ignored_steps):
        warnings.append(_self_copy_warning(schedule, self_copies, analyses[-1].collective.inplace))
    return replace(trace, moves=moves, also_inplace=False, warnings=tuple(warnings))


def _self_copy_warning(schedule: Schedule, steps: Ints, inplace: bool) -> Diagnostic:
    step, call = int(steps[0]), "in place" if inplace else "out of place"
    message = f"{call}, {schedule.step_name(step)} copies chunks onto themselves"
    detail = f"{plural(len(steps), 'such step')} taken to do nothing in that call"
    return warning("repaired", message, schedule.site_of(step), detail)


def _copies(blocks: list[OwnBlock]) -> Moves:
    """The moves that take each of `blocks` from the input to the output."""
    rank, source, destination, count = np.array(blocks, dtype=np.int64).reshape(-1, 4).T
    inputs, outputs, unset = (filled(len(blocks), value) for value in (INPUT, OUTPUT, UNSET))
    return Moves(
        np.zeros(len(blocks), dtype=bool), rank, inputs, source, rank, outputs, destination,
        outputs, destination, count, unset, unset, unset, unset,
    )  # fmt: skip


def _written_for(document: Document, verifier: Verifier) -> MscclTarget:
    """The runtime whose reading of the header is most likely the author's."""
    schedule = verifier.schedule

    def fit(target: MscclTarget) -> tuple[bool, ...]:
        complete = document.algo_attributes.issuperset(target.required_attributes)
        analyses = map(verifier.data, placements(schedule, target))
        is_right = all(data and _is_right(data) for data in analyses)
        return schedule.coll in target.colls, complete, is_right, target.both_placements

    return max(TARGETS.values(), key=fit)


def _is_right(data: MemoryAnalysis) -> bool:
    """Whether a call computes its collective, at least once each rank copies its own block."""
    if data.undefined:
        return False
    return not data.wrong or bool(uncopied_blocks(data.collective, data.outputs))


def _largest_size(schedule: Schedule, origin: MscclTarget) -> int | None:
    """None if the file has no bound, which is also what its author meant by a bound of 0."""
    bound, chunks = origin.largest_size(schedule.max_bytes), schedule.chunks_per_loop
    if bound is None or bound < 1:
        return None
    # One more than a round size is an exclusive bound; kept, it would grow with each repair.
    return bound - 1 if bound > 1 and bound % (chunks if chunks > 1 else 1024) == 1 else bound


def _changes(document: Document, admitted: list[bool]) -> Iterator[Diagnostic]:
    """Warnings of what the repaired file does not carry over."""
    schedule = document.schedule
    yield from (r._replace(severity="warning") for r in document.remarks if r.severity != "error")
    if schedule.inplace and schedule.outofplace and len(admitted) == 1:
        call = "in-place" if admitted[0] else "out-of-place"
        message = f"the file claims both placements, but only its {call} calls are carried over"
        yield warning("one-placement", message, schedule.site)
    if schedule.threads:
        message = f"nthreads={schedule.threads} is left out, so the runtime's default applies"
        yield warning("attribute-dropped", message, schedule.site)


def _postcondition(data: MemoryAnalysis, is_partial: bool) -> Collective:
    """What the new file must compute. For a custom collective, that is what the old one did."""
    collective = data.collective
    if collective.name == "custom":
        starts = [collective.starts_with(rank) for rank in range(collective.ranks)]
        return Tabulated(starts, data.outputs, collective.inplace)
    return checker.partial(collective, data.outputs) if is_partial else collective


def _cannot_repair(findings: list[Finding]) -> MslError:
    *first, last = dict.fromkeys(finding.diagnostic for finding in findings)
    note = None, "what this file computes is undefined, so it cannot be repaired"
    return MslError(*first, last._replace(notes=(*last.notes, note)))


def _lift(
    schedule: Schedule, dataflow: Dataflow, collective: Collective, also_inplace: bool
) -> Trace:
    """The trace of a race-free schedule, whose `dataflow` runs to its end."""
    moves, posted_by = _with_mailboxes(schedule, dataflow, collective)
    trace = Trace(
        name=schedule.name,
        collective=collective,
        moves=moves,
        sites=schedule.sites,
        protocol=schedule.protocol,
        label_names=tuple(range(int(schedule.blocks.id.max(initial=0)) + 1)),
        chain_reduces=bool((dataflow.operations.summation == CONTINUES_RUN).any()),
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
    schedule: Schedule, dataflow: Dataflow, collective: Collective
) -> tuple[Moves, Ints]:
    """The operations as moves, and for each move that empties a mailbox, the one that fills it.

    An operation of MSCCL XML has one or two sources, of which only the last can be a message.
    """
    operands = dataflow.operands
    step = dataflow.order[dataflow.operations.count[dataflow.order] > 0]
    operations = dataflow.operations.take(step)
    rank, count = operations.rank, operations.count
    label = schedule.blocks.id[operations.threadblock]
    channel = np.maximum(schedule.blocks.channel[operations.threadblock], UNSET)

    first_source = np.searchsorted(operands.operation, step)
    reduces = ~operands.writes[first_source + 1]
    last_source = first_source + reduces
    first_destination = last_source + 1
    last_destination = np.searchsorted(operands.operation, step, side="right") - 1
    receives = operands.buffer[last_source] == MESSAGE
    stores = operands.buffer[first_destination] != MESSAGE
    sends = operands.buffer[last_destination] == MESSAGE
    mailbox = _mailboxes(rank, count * receives, schedule.gpus.scratch_chunks)

    def address(operand: Ints) -> tuple[Ints, Ints]:
        """A message stands for the operation's mailbox, where an `rrs` also leaves its sum."""
        is_message = operands.buffer[operand] == MESSAGE
        buffer = np.where(is_message, SCRATCH, operands.buffer[operand])
        offset = np.where(is_message, mailbox, operands.offset[operand])
        return stored_at(collective, rank, buffer, offset)

    source, destination = address(last_source), address(first_destination)
    base = address(np.where(reduces, first_source, first_destination))
    taking = Moves(
        reduces, rank, *source, rank, *destination, *base,
        count, label, label, filled(len(step), UNSET), step,
    )  # fmt: skip

    position = filled(len(dataflow.operations), UNSET)
    position[step] = np.arange(len(step))
    receiving = np.flatnonzero(receives)
    sending = position[operands.offset[last_source[receiving]]]
    receiver = filled(len(step), 0)
    receiver[sending] = receiving
    sent = address(np.where(receives, first_destination, first_source))
    box = filled(len(step), SCRATCH), mailbox[receiver]
    posting = Moves(
        np.zeros_like(reduces), rank, *sent, rank[receiver], *box, *box,
        count, label, label[receiver], channel, step,
    )  # fmt: skip

    # Candidate 2i is what operation i takes in or does locally, and 2i+1 is what it sends.
    exists = np.stack([receives | stores, sends], axis=1).ravel()
    row, is_posting = np.divmod(np.flatnonzero(exists), 2)
    number = np.cumsum(exists) - 1
    posted_by = filled(len(row), UNSET)
    posted_by[number[2 * receiving]] = number[2 * sending + 1]
    return taking.followed_by(posting).take(row + is_posting * len(step)), posted_by


def _mailboxes(rank: Ints, sizes: Ints, scratch_chunks: Ints) -> Ints:
    """The offsets of mailboxes of `sizes` that lie end to end after each rank's own scratch."""
    by_rank = sort_order(rank)
    offset = np.empty_like(sizes)
    offset[by_rank] = offsets(sizes[by_rank])[:-1]
    first_of_rank = offsets(totals(rank, len(scratch_chunks), sizes))
    offset += scratch_chunks[rank] - first_of_rank[rank]
    return offset


def _joining_order(trace: Trace, posted_by: Ints) -> tuple[Ints, Flags]:
    """A topological order of the moves, in which a send joins its receive wherever it can.

    Returns the moves without the joined sends, and whether each is a receive that one has joined.
    """
    dependencies, moves = find_dependencies(trace), len(posted_by)
    earlier, later = dependencies.earlier >> 1, dependencies.later >> 1
    kept = posted_by[later] != earlier
    earlier, later = earlier[kept], later[kept]
    successors = entries(later[sort_order(earlier)])
    bounds = entries(offsets(totals(earlier, moves)))
    blocked_by = totals(later, moves).tolist()
    mate_of = np.where(posted_by == UNSET, np.arange(moves), posted_by)
    mate_of[posted_by[posted_by != UNSET]] = np.flatnonzero(posted_by != UNSET)
    mate = mate_of.tolist()

    ready = [m for m in range(moves) if mate[m] >= m and not blocked_by[m] + blocked_by[mate[m]]]
    done = [False] * moves
    rows, joined = [], []
    first_open = 0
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
