"""What one call reads, writes and leaves in memory, and whether that is its collective."""

from functools import cached_property

import numpy as np

from msl.backends.findings import Finding
from msl.backends.msccl.verifier.accesses import (
    Accesses,
    OperandSlots,
    list_accesses,
    locate,
    reads_old_value,
)
from msl.backends.msccl.verifier.deadlock import Execution
from msl.backends.msccl.verifier.findings import rank_fault, step_fault
from msl.backends.msccl.verifier.happens_before import HappensBefore
from msl.backends.msccl.verifier.races import Races
from msl.backends.msccl.verifier.wave_results import proves_result
from msl.ir import schedule as types
from msl.ir import values
from msl.ir.collectives import INPUT, OUTPUT, Collective
from msl.ir.columns import (
    Flags,
    Ints,
    changes,
    consecutive,
    each_row,
    expand,
    filled,
    offsets,
    shifted,
)
from msl.ir.slots import Slots
from msl.ir.values import Contents


def _forbidden_accesses(execution: Execution, slots: Slots, accesses: Accesses) -> list[Finding]:
    """Accesses to buffers that are not there, and writes to an out-of-place input."""
    collective = slots.collective
    protected = np.zeros(slots.total, dtype=bool)
    if not collective.inplace:
        for rank in range(collective.ranks):
            protected[slots.span(rank, INPUT)] = True
    words = "uses {}, which this rank's call does not pass"
    missing = _faulty(execution, accesses, np.True_, ~slots.provided, "load", words)
    words, protected = "writes {} of an out-of-place call", protected & slots.provided
    return missing + _faulty(
        execution, accesses, accesses.writes, protected, "input-overwritten", words
    )


def _unwritten_reads(execution: Execution, accesses: Accesses, initial: Contents) -> list[Finding]:
    """Reads of slots that hold nothing when the call begins, before any write to them."""
    never_written = changes(accesses.slot) | (shifted(accesses.last_write, -1) < 0)
    too_early = never_written & reads_old_value(execution.schedule, accesses)
    read = consecutive(accesses.slot[too_early], accesses.length[too_early])
    is_empty = np.zeros(len(initial), dtype=bool)
    is_empty[read] = [initial[slot] is None for slot in read.tolist()]
    words = "reads {} before anything is written there"
    return _faulty(execution, accesses, too_early, is_empty, "unwritten", words)


def run_symbolically(execution: Execution, operands: OperandSlots, memory: Contents) -> None:
    """Executes every step on `memory`, with the same result as `interpret` on the file's Dataflow.

    Every compile runs this, so it reads the schedule's columns directly: going through a Dataflow
    would make a large compile take about half as long again.
    """
    operations, order = execution.operations, execution.order
    span = operations.last_step - operations.first_step + 1
    owner, position = expand(span[order])
    op = order[owner]
    step = operations.first_step[op] + position
    moving = operands.count[step] > 0
    op, step = op[moving], step[moving]
    kinds = execution.schedule.steps.type[step]
    columns = (
        kinds,
        op,
        execution.sender[op],
        operands.src[step],
        operands.dst[step],
        operands.count[step],
    )
    sent: dict[int, Contents] = {}
    for kind, own, sender, src, dst, count in each_row(*columns):
        if kind == types.SEND:
            sent[own] = memory[src : src + count]
        elif kind == types.RECV:
            memory[dst : dst + count] = sent.pop(sender)
        elif kind == types.RECV_SEND:
            memory[dst : dst + count] = sent[own] = sent.pop(sender)
        elif kind == types.COPY:
            memory[dst : dst + count] = memory[src : src + count]
        elif kind == types.ADD and count == 1:
            memory[dst] = values.add(memory[src], memory[dst])
        else:
            other = memory[dst : dst + count] if kind == types.ADD else sent.pop(sender)
            total = values.add_ranges(memory[src : src + count], other)
            if kind != types.RECV_ADD_SEND:
                memory[dst : dst + count] = total
            if kind in (types.RECV_ADD_SEND, types.RECV_ADD_KEEP_SEND):
                sent[own] = total


def _wrong_results(
    execution: Execution, slots: Slots, accesses: Accesses, outputs: list[Contents]
) -> list[Finding]:
    """A fault that names the first wrong chunk of `outputs`, and counts the others."""
    schedule, collective = execution.schedule, slots.collective
    wrong = [
        len(values.mismatches(collective.ends_with(r), found)) for r, found in enumerate(outputs)
    ]
    if not any(wrong):
        return []
    rank = next(rank for rank, count in enumerate(wrong) if count)
    index, want, got = values.mismatches(collective.ends_with(rank), outputs[rank])[0]
    finding = rank_fault(
        schedule,
        "wrong-result",
        rank,
        f"output[{index}] {values.fault(want, got)[1]}",
        f"expected: {values.describe(want)}",
        f"found:    {values.describe(got)}",
    )
    within = slots.start[OUTPUT, rank] + index - accesses.slot
    writers = accesses.step[(within >= 0) & (within < accesses.length) & accesses.writes]
    if len(writers):
        step = int(writers[-1])
        details = *finding.diagnostic.details, f"last written by {schedule.step_name(step)}"
        placed = finding.diagnostic._replace(site=schedule.site_of(step), details=details)
        finding = Finding(placed, (step,))
    return [finding.repeated(sum(wrong), "chunk")]


def _faulty(
    execution: Execution,
    accesses: Accesses,
    concerned: Flags | np.bool_,
    is_bad_slot: Flags,
    code: str,
    words: str,
) -> list[Finding]:
    """A fault that names the first bad slot of the `concerned` accesses, and counts the others."""
    if not is_bad_slot.any():
        return []
    bad_before = offsets(is_bad_slot.astype(np.int64))
    bad = (bad_before[accesses.slot + accesses.length] - bad_before[accesses.slot]) * concerned
    if not bad.any():
        return []
    schedule, row = execution.schedule, int((bad > 0).argmax())
    name = accesses.name(schedule, row, int(is_bad_slot[accesses.slot[row] :].argmax()))
    finding = step_fault(schedule, code, int(accesses.step[row]), words.format(name))
    return [finding.repeated(int(bad.sum()), "chunk")]


class MemoryAnalysis:
    """The bounds, race and result checks for one call, in place or out of place.

    `undefined` has the faults that leave the result undefined, and `wrong` has the others.
    `ignored_steps` are taken to move nothing.
    """

    def __init__(
        self, execution: Execution, collective: Collective, ignored_steps: Ints | None = None
    ) -> None:
        self.collective = collective
        self.ignored_steps = filled(0, 0) if ignored_steps is None else ignored_steps
        self.wrong: list[Finding] = []
        self._execution, self._is_race_free = execution, False
        self._slots = slots = Slots(collective, execution.schedule.gpus.scratch_chunks)
        self._operands, self.undefined = locate(execution, slots)
        if self.undefined:
            return
        self._operands.count[self.ignored_steps] = 0
        accesses = list_accesses(execution, self._operands)
        self.wrong += _forbidden_accesses(execution, slots, accesses)
        self.undefined = Races(execution, accesses, HappensBefore(execution)).find()
        if self.undefined:
            return
        self._is_race_free = True
        if not proves_result(execution, self._operands, slots):
            memory = slots.initial_contents()
            self.undefined = _unwritten_reads(execution, accesses, memory)
            self.outputs = self._outputs_from(memory)
            self.wrong += _wrong_results(execution, slots, accesses, self.outputs)

    @cached_property
    def outputs(self) -> list[Contents]:
        """What each rank's output holds after the call; no ranks if a race or a bound hides it."""
        return self._outputs_from(self._slots.initial_contents()) if self._is_race_free else []

    def _outputs_from(self, memory: Contents) -> list[Contents]:
        run_symbolically(self._execution, self._operands, memory)
        return [memory[self._slots.span(rank, OUTPUT)] for rank in range(self.collective.ranks)]

    @cached_property
    def unfenced(self) -> list[Finding]:
        """The further races there are if sends end without a barrier."""
        if not self._is_race_free:
            return []
        execution = self._execution
        accesses = list_accesses(execution, self._operands)  # again, as they are large to keep
        races = Races(execution, accesses, HappensBefore(execution))
        return races.find_after_unfenced_sends(self._operands)

    def self_copies(self, schedule: types.Schedule) -> Ints:
        """The `cpy` steps whose source is their destination in this call."""
        operands, copies = self._operands, schedule.steps.type == types.COPY
        return np.flatnonzero(copies & (operands.src == operands.dst) & (operands.count > 0))


def analysis_as_meant(execution: Execution, collective: Collective) -> MemoryAnalysis:
    """The analysis of a call, without its copies onto themselves if they leave it undefined."""
    analysis = MemoryAnalysis(execution, collective)
    if analysis.undefined and len(copies := analysis.self_copies(execution.schedule)):
        return MemoryAnalysis(execution, collective, ignored_steps=copies)
    return analysis
