"""Verifies that a plan loads, cannot hang, has no race and computes its collective.

Each representative size is verified in stages, and a stage runs only if those before it found
nothing, as their faults would make its own meaningless: loading, then progress, then races, then
the data. Verification ends at the first size that has a fault.
"""

from functools import cached_property
from typing import TYPE_CHECKING

from msl.backends.findings import Finding
from msl.backends.mscclpp.plan import ExecutionPlan
from msl.backends.mscclpp.verifier.conditions import condition, static_conditions
from msl.backends.mscclpp.verifier.execution import OrderedCall, ordered_call
from msl.backends.mscclpp.verifier.expand import Expansion, instruction_count
from msl.backends.mscclpp.verifier.load_rules import load_faults
from msl.backends.mscclpp.verifier.progress import CallRun, run_call, unbalanced_counters
from msl.backends.mscclpp.verifier.races import Replay, plain_data_among_packets
from msl.backends.mscclpp.verifier.results import Specification
from msl.backends.mscclpp.verifier.sizes import (
    ChunkRange,
    Size,
    admitted_chunks,
    representative_sizes,
)
from msl.backends.mscclpp.verifier.slices import TooManyCutsError
from msl.diagnostics import ArgumentError, Diagnostic, MslError, Site
from msl.ir.collectives import Collective
from msl.support.garbage import collector_paused
from msl.support.units import format_size

if TYPE_CHECKING:
    from msl.backends.mscclpp.verifier.waves.proof import WaveProver

MAX_INSTRUCTIONS = 1 << 19
"""In one call, with pipelines unrolled; it bounds the verifier's time."""

_QUICK_INSTRUCTIONS = 1 << 14
"""In a call up to this long, a fault that a model shows is found again at the real size."""

_MIN_WAVE_INSTRUCTIONS = 400
"""A shorter call is replayed faster than it is proved with arrays."""


class PlanVerifier:
    """The verifier of one plan, against `collective` or else the one that its header names."""

    def __init__(self, plan: ExecutionPlan, collective: Collective | None = None) -> None:
        self.plan = plan
        self._given_collective = collective
        self._order_conditions: dict[str, Finding] = {}
        self._all_ranks_meet = True

    def findings(self) -> list[Finding]:
        """The errors, and then the conditions as notes."""
        if self._load_faults:
            return list(self._errors)
        return self._errors + self._conditions()

    @property
    def synchronizes_all_ranks(self) -> bool:
        """Whether the plan is sound and each kernel ends after all have started, at every size."""
        return not self._errors and self._all_ranks_meet

    @property
    def collective(self) -> Collective | None:
        """What the plan is verified against, in its own chunks, with the root of a broadcast."""
        _ = self._errors  # the root is found from the data
        return None if self.plan.faults else self._specification.collective

    @cached_property
    def admitted(self) -> ChunkRange:
        """The chunk sizes that are verified: those in range with all buffers below 4 GiB."""
        return admitted_chunks(self.plan)

    def execution(self, chunk_bytes: int, second_half: bool = False) -> OrderedCall:
        """One call with chunks of `chunk_bytes`. With double scratch, calls alternate halves."""
        plan = self.plan
        if self._load_faults:
            raise MslError(*(finding.diagnostic for finding in self._load_faults))
        if chunk_bytes % plan.alignment or self.admitted.clamp(chunk_bytes) != chunk_bytes:
            smallest, largest = map(format_size, self.admitted)
            message = (
                f"the plan takes chunks of {smallest} to {largest} in multiples of "
                f"{format_size(plan.alignment)}, not of {chunk_bytes:,} bytes"
            )
            raise ArgumentError(Diagnostic("bad-argument", message, Site(plan.file)))
        size = Size(chunk_bytes)
        if too_long := self._too_long(size):
            raise MslError(too_long[0].diagnostic)
        expansion = self._expand(size, second_half and plan.double_scratch)
        if stray := _stray_access(expansion):
            raise MslError(stray[0].diagnostic)
        call = run_call(expansion, marks_requests=True)
        ordered = ordered_call(call.order, expansion, not call.hangs)
        call.order.discard()
        return ordered

    @cached_property
    def _specification(self) -> Specification:
        return Specification(self.plan, self._given_collective)

    @cached_property
    def wave_prover(self) -> "WaveProver":
        from msl.backends.mscclpp.verifier.waves.proof import WaveProver  # small plans need none

        return WaveProver(self.plan, self._specification)

    @cached_property
    def _load_faults(self) -> list[Finding]:
        if self.plan.faults:
            return self.plan.faults
        return load_faults(self.plan, self.admitted) + self._specification.faults

    @cached_property
    def _errors(self) -> list[Finding]:
        if self.plan.faults:
            return self.plan.faults
        if self._load_faults:
            size = Size(self.admitted.smallest)
            if self._too_long(size):
                return self._load_faults
            expansion = self._expand(size)
            others = unbalanced_counters(expansion) + plain_data_among_packets(expansion)
            return self._load_faults + others
        try:
            sizes = representative_sizes(self.plan, self.admitted)
        except TooManyCutsError:
            message = (
                "`tbg_info` cuts the same bytes in too many ways for msl to try each size at "
                "which their boundaries pass each other; use fewer values of `tbg_size`"
            )
            return [self.plan.error("limit", message, ("gpus",))]
        for models in sizes:
            if errors := self._verify_models(models):
                return errors
        return []

    def _conditions(self) -> list[Finding]:
        notes = static_conditions(self.plan, self.admitted)
        if not self._errors:
            notes += self._order_conditions.values()
        if self._specification.collective is None:
            name = self.plan.collective[:40]
            message = f"the file does not say what {name!r} must compute, so no result is checked"
            notes.append(condition(self.plan, "unknown-result", message))
        return notes

    def _verify_models(self, models: tuple[Size, ...]) -> list[Finding]:
        """Verifies one size through its series of models; see `representative_sizes`.

        It stops at the first model that has no fault, or whose fault must be the plan's own.
        """
        errors: list[Finding] = []
        for size in models:
            if too_long := self._too_long(size):
                return errors or too_long
            with collector_paused():
                errors = self._verify_size(size)
            if not errors:
                return []
            if size.share:
                where = f"found in a model whose scratch wraps round at {format_size(size.share)}"
            else:
                where = f"found at a size of {self._message_size(size)}"
            errors = [error.with_detail(where) for error in errors]
            real_count = instruction_count(self.plan, models[-1].chunk_bytes)
            if size.is_conclusive and real_count > _QUICK_INSTRUCTIONS:
                break
        return errors

    def _message_size(self, size: Size) -> str:
        return format_size(size.chunk_bytes * self.plan.message_chunks())

    def _too_long(self, size: Size) -> list[Finding]:
        count = instruction_count(self.plan, size.chunk_bytes)
        if count <= MAX_INSTRUCTIONS:
            return []
        message = (
            f"a call of {self._message_size(size)} runs {count:,} operations, "
            f"over the {MAX_INSTRUCTIONS:,} that msl follows"
        )
        return [self.plan.error("limit", message, next(iter(self.plan.pipelines), ("gpus",)))]

    def _expand(self, size: Size, second_half: bool = False) -> Expansion:
        return Expansion(self.plan, self._specification.windows, size, second_half)

    def _verify_size(self, size: Size) -> list[Finding]:
        is_long = instruction_count(self.plan, size.chunk_bytes) >= _MIN_WAVE_INSTRUCTIONS
        if is_long and self.wave_prover.proves(size):
            return []
        expansion = self._expand(size)
        errors = self._verify_call(expansion)
        if not errors and expansion.first_half_accesses:  # or else the halves behave alike
            errors = self._verify_call(self._expand(size, second_half=True))
            cause = "in every second call: plain remote accesses ignore the half of double scratch"
            errors = [error.with_detail(cause) for error in errors]
        return errors

    def _verify_call(self, expansion: Expansion) -> list[Finding]:
        if stray := _stray_access(expansion):
            return stray
        call = run_call(expansion)
        errors = self._verify_run(call, expansion)
        call.order.discard()
        return errors

    def _verify_run(self, call: CallRun, expansion: Expansion) -> list[Finding]:
        plan = self.plan
        errors = [call.deadlock()] if call.hangs else []
        if not call.is_balanced:
            errors += unbalanced_counters(expansion)
        errors += plain_data_among_packets(expansion)
        if call.competing_waits:
            counter, first, second = call.competing_waits
            message = (
                f"{first} and {second} wait on {counter}, and either can take the other's turn"
            )
            errors.append(plan.error("race", message, first, (second, "the other wait is here")))
        if errors:
            return errors
        memory = self._specification.initial_memory(expansion.chunk_bytes)
        replay = Replay(expansion, call.order, memory)
        if replay.races:
            return replay.races
        if replay.unwritten_read:
            step, access = replay.unwritten_read
            message = f"{step} reads {access}, which nothing has written in this call"
            errors.append(plan.error("unwritten", message, step.operation))
        errors += self._specification.wrong_results(memory, expansion.chunk_bytes)
        if not errors:
            self._record_order(replay)
        return errors

    def _record_order(self, replay: Replay) -> None:
        """Keeps the conditions that follow from the order of events in a sound call."""
        self._all_ranks_meet &= replay.calls.synchronizes_all_ranks
        relaxed = "its last stores are announced only by a relaxed signal, which promises no order"
        unfenced = (
            "it reads plain data whose store is announced only by a packet, "
            "which has no fence before it"
        )
        drifting = (
            "consecutive calls that share this scratch must have the same size and plan, or a "
            "barrier between them: a rank can reach a peer's scratch during another of its calls"
        )
        for code, message, step in (
            ("relaxed-exit", relaxed, replay.relaxed_store),
            ("unfenced-store", unfenced, replay.unfenced_read),
            ("same-size", drifting, replay.drifting_step),
        ):
            if step and code not in self._order_conditions:
                self._order_conditions[code] = condition(self.plan, code, message, step)


def _stray_access(expansion: Expansion) -> list[Finding]:
    stray = expansion.stray
    return [expansion.plan.error("load", str(stray), stray.operation)] if stray else []
