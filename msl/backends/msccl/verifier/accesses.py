"""Locates each step's operands in the slots of all ranks, and lists the accesses to each slot."""

import numpy as np

from msl.backends.findings import Finding
from msl.backends.msccl.verifier.deadlock import Execution
from msl.backends.msccl.verifier.findings import faulty_steps
from msl.diagnostics import plural
from msl.ir.collectives import BUFFER_NAMES
from msl.ir.columns import Flags, Ints, Table, changes, consecutive, latest, segments, sort_order
from msl.ir.schedule import ADD, READS_SRC, WRITES_DST, Schedule
from msl.ir.slots import Slots
from msl.ir.trace import range_name
from msl.support.records import Record


class OperandSlots(Record):
    """The operands of each step: its first source and destination slots, and its chunks."""

    src: Ints
    dst: Ints
    count: Ints


class Accesses(Table):
    """A table of the segments that steps read or write, sorted by slot and then by time.

    A segment is a run of slots that no step takes a part of, so its first slot stands for all.
    """

    slot: Ints
    length: Ints
    step: Ints
    position: Ints
    """The segment's place in the step's range."""
    writes: Flags
    last_write: Ints
    """The nearest write of the slot at or before this row; -1 if there is none."""

    def name(self, schedule: Schedule, row: int, within: int = 0) -> str:
        steps, step = schedule.steps, self.step[row]
        buffer, offset = (
            (steps.dst_buffer, steps.dst_offset)
            if self.writes[row]
            else (steps.src_buffer, steps.src_offset)
        )
        return range_name(buffer[step], offset[step] + self.position[row] + within)


def locate(execution: Execution, slots: Slots) -> tuple[OperandSlots, list[Finding]]:
    """The operands as slots, and findings if any lies outside its buffer."""
    schedule, operations = execution.schedule, execution.operations
    steps, rank = schedule.steps, schedule.blocks.rank[schedule.block_of_steps()]
    count = np.append(operations.count, 0)[operations.of_step]
    findings: list[Finding] = []

    def first_slot(verb: str, uses: Flags, buffer: Ints, offset: Ints) -> Ints:
        place = buffer * schedule.ranks + rank
        size = slots.size.take(place)
        outside = uses[steps.type] & (count > 0) & ((offset < 0) | (offset + count > size))
        findings.extend(
            faulty_steps(
                schedule,
                outside,
                lambda s: (
                    f"{verb} {range_name(buffer[s], offset[s], count[s])}, out of bounds: "
                    f"{BUFFER_NAMES[buffer[s]]} has {plural(int(size[s]), 'chunk')}"
                ),
            )
        )
        return np.add(slots.start.take(place), offset)

    src = first_slot("reads", READS_SRC, steps.src_buffer, steps.src_offset)
    dst = first_slot("writes", WRITES_DST, steps.dst_buffer, steps.dst_offset)
    return OperandSlots(src, dst, count), findings


def list_accesses(execution: Execution, operands: OperandSlots) -> Accesses:
    """All accesses. A fused run of `re` reads all its sources, and writes with its last step."""
    kind, operations, order = execution.schedule.steps.type, execution.operations, execution.order
    first_step, last_step = operations.first_step[order], operations.last_step[order]
    spans = last_step - first_step + 1
    in_time = consecutive(first_step, spans)
    # Each step that moves anything has a place for its read, and then one for its write.
    is_access = np.zeros((len(in_time), 2), dtype=bool)
    is_access[:, 0] = READS_SRC[kind[in_time]] & (operands.count[in_time] > 0)
    is_access[np.cumsum(spans) - 1, 1] = WRITES_DST[kind[last_step]] & (
        operands.count[last_step] > 0
    )
    place = np.flatnonzero(is_access)
    step, writes = in_time[place >> 1], place & 1 == 1
    start, count = np.where(writes, operands.dst[step], operands.src[step]), operands.count[step]
    del first_step, last_step, spans, in_time, place
    first_segment, widths, bounds = segments(start, count, int((start + count).max(initial=0)))
    segment = consecutive(first_segment, widths)
    by_slot = sort_order(segment)
    row, segment = np.repeat(np.arange(len(step)), widths)[by_slot], segment[by_slot]
    slot, writes = bounds[segment], writes[row]
    last_write = latest(writes)
    last_write[last_write < latest(changes(slot))] = -1
    return Accesses(
        slot, np.diff(bounds)[segment], step[row], slot - start[row], writes, last_write
    )


def reads_old_value(schedule: Schedule, accesses: Accesses) -> Flags:
    """Marks the reads, and the writes of `re`, which adds to what its destination holds."""
    adds: Flags = schedule.steps.type[accesses.step] == ADD
    return adds | ~accesses.writes
