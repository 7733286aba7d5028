"""Checks that every message meets its receive, and that every threadblock finishes."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from msl.backends.findings import Finding
from msl.backends.msccl.execution import NEEDS_DATA, NEEDS_ROOM, Connections, Run, Stall
from msl.backends.msccl.targets import PIECES_IN_FLIGHT
from msl.backends.msccl.verifier.findings import block_fault, first_of, step_fault
from msl.diagnostics import Diagnostic, plural
from msl.ir.columns import Ints, sort_order, totals
from msl.ir.operations import Operations
from msl.ir.schedule import NOBODY, RECEIVES, SENDS, STEP_TYPES, Schedule
from msl.support.records import Record
from msl.support.units import format_size

_MAX_STALLS_SHOWN = 12


class Execution(Record):
    """One way in which a schedule runs to its end."""

    schedule: Schedule
    operations: Operations
    sender: Ints
    """For each operation that receives, the one that sends its message; otherwise NOBODY."""
    order: Ints
    time: Ints
    """Each operation's place in `order`."""
    waves: Sequence[Ints] = ()
    """The start of `order`, in groups of operations of which none must follow another."""


def unmatched_messages(
    schedule: Schedule, operations: Operations, connections: Connections, sender: Ints
) -> list[Finding]:
    """Each connection needs as many sends as receives, and each message equal counts."""
    blocks, count = schedule.blocks, operations.count
    sends = np.flatnonzero(SENDS[operations.type] & (count > 0))
    receives = np.flatnonzero(RECEIVES[operations.type] & (count > 0))
    source = connections.upstream[operations.block[receives]]
    sent, received = totals(operations.block[sends], len(blocks)), totals(source, len(blocks))

    def unequal_number(block: int) -> Finding:
        receiver = int(connections.downstream[block])
        words = (
            f"sends {plural(int(sent[block]), 'message')}, but "
            f"{schedule.block_name(receiver)} receives {received[block]}: "
            "this call hangs, or a later one gets wrong data"
        )
        return block_fault(schedule, "unmatched", block, words, receiver)

    def unequal_count(row: int) -> Finding:
        send, receive = operations.first_step[[sends[row], receives[row]]].tolist()
        words = (
            f"sends cnt={count[sends[row]]}, but {schedule.step_name(receive)} receives "
            f"cnt={count[receives[row]]}: at small sizes that hangs or gives wrong data"
        )
        return step_fault(schedule, "unmatched", send, words)._replace(steps=(send, receive))

    if findings := first_of(sent != received, "connection", unequal_number):
        return findings
    receives = receives[sort_order(sender[receives])]
    return first_of(count[sends] != count[receives], "message", unequal_count)


def unreleased_waits(schedule: Schedule, operations: Operations) -> list[Finding]:
    """A fault for the waits that no step ever releases."""

    def unreleased(wait: int) -> Finding:
        step, steps = int(operations.wait_carrier[wait]), schedule.steps
        words = (
            f"waits for step {steps.wait_step[step]} of threadblock {steps.wait_id[step]}, "
            "which never publishes that it has got so far: every call hangs"
        )
        hint = "a step publishes only with hasdep=1; a `nop` without a wait is not counted"
        return step_fault(schedule, "deadlock", step, words, hint)._replace(safe_bytes=0)

    return first_of(operations.wait_target == NOBODY, "wait", unreleased)


def finish(schedule: Schedule, operations: Operations, sender: Ints, run: Run) -> Execution | None:
    """Takes `run` to its end, lifting the bound of FIFOs where it must; None if that is no help."""
    deque(run.every_cycle(), maxlen=0)
    if not run.finished:
        return None
    order = run.order
    time = np.empty_like(order)
    time[order] = np.arange(len(order))
    return Execution(schedule, operations, sender, order, time, run.waves)


def hang_in_range(schedule: Schedule, operations: Operations, run: Run, safe: int) -> Finding:
    """The fault of a file whose calls get stuck as `run` is, above `safe` bytes (0 for all)."""
    cycle = min(run.cycles(), key=len)
    when = f"above {format_size(safe)}" if safe else "at the smallest size that the file admits"
    message = f"calls hang {when}, in a cycle of {plural(len(cycle), 'threadblock')}"
    finding = _cycle_fault(schedule, operations, cycle, message, [safe])
    return finding._replace(safe_bytes=safe)


def hang_of_call(
    schedule: Schedule, operations: Operations, run: Run, size: int, safe_sizes: list[int]
) -> Finding:
    """The fault of one call of `size` bytes that gets stuck as `run` is."""
    message = f"a call of {format_size(size)} hangs"
    return _cycle_fault(schedule, operations, min(run.cycles(), key=len), message, safe_sizes)


def _cycle_fault(
    schedule: Schedule,
    operations: Operations,
    cycle: list[Stall],
    message: str,
    safe_sizes: list[int],
) -> Finding:
    steps = [int(operations.first_step[stall.operation]) for stall in cycle]
    notes = []
    for stall, step in zip(cycle[:_MAX_STALLS_SHOWN], steps, strict=False):
        other = schedule.block_name(stall.blocker)
        if stall.need == NEEDS_DATA:
            reason = f"waits for data from {other}"
        elif stall.need == NEEDS_ROOM:
            reason = f"waits for room in the FIFO to {other}"
        else:
            reason = f"waits for {schedule.step_name(int(operations.last_step[stall.awaited]))}"
        kind, count = operations.type[stall.operation], operations.count[stall.operation]
        what = f"{STEP_TYPES[kind]}, cnt={count}"
        notes.append((schedule.site_of(step), f"{schedule.step_name(step)} ({what}) {reason}"))
    if len(cycle) > _MAX_STALLS_SHOWN:
        notes.append(
            (None, f"and so on for {len(cycle) - _MAX_STALLS_SHOWN} more, back to the first")
        )
    details = [f"largest safe size: {f'{safe} bytes' if safe else 'none'}" for safe in safe_sizes]
    if any(stall.need == NEEDS_ROOM for stall in cycle):
        slots = PIECES_IN_FLIGHT[schedule.protocol]
        details.append(f"with {schedule.protocol}, a connection holds {slots} pieces")
    diagnostic = Diagnostic("deadlock", message, notes[0][0], tuple(details), tuple(notes))
    return Finding(diagnostic, tuple(steps))
