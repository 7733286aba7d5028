"""The verifier's checks, in the order in which each makes the next one possible."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from msl.backends.findings import Finding
from msl.backends.msccl.execution import (
    Connections,
    Run,
    connect,
    first_hang,
    largest_size,
    match_messages,
)
from msl.backends.msccl.targets import MAX_ITERATIONS, MscclTarget, placements
from msl.backends.msccl.verifier import deadlock
from msl.backends.msccl.verifier.claims import claim_fault, claimed_collective
from msl.backends.msccl.verifier.deadlock import Execution
from msl.backends.msccl.verifier.findings import fault
from msl.backends.msccl.verifier.load_rules import (
    LoadingRules,
    faulty_connections,
    faulty_structure,
)
from msl.backends.msccl.verifier.results import MemoryAnalysis
from msl.ir.collectives import Collective
from msl.ir.operations import Operations, fold
from msl.ir.schedule import Schedule
from msl.support.units import format_size

if TYPE_CHECKING:
    from msl.backends.msccl.verifier.recognition import Recognized

MEANT_AS_NO_BOUND = (1 << 40) - 1
"""Authors write a `maxBytes` this large when they mean that there is no bound."""


class Verifier:
    """The checks of one schedule. What does not depend on the target is worked out once."""

    def __init__(
        self,
        schedule: Schedule,
        analyse: Callable[[Execution, Collective], MemoryAnalysis] = MemoryAnalysis,
    ) -> None:
        self.schedule, self._analyse = schedule, analyse
        self._recognized: dict[bool, Recognized | None] = {}
        self.execution: Execution | None = None
        """One way in which the schedule runs to its end, if need be with unbounded FIFOs."""
        self.fatal = list(faulty_structure(schedule))
        """Faults that leave the schedule without a meaning."""
        self._never_hangs = False
        self._finishing: set[tuple[int, ...]] = set()
        self._data: dict[bool, MemoryAnalysis] = {}
        self._is_foldable = not self.fatal
        self.fatal = self.fatal or list(faulty_connections(schedule, self._connections))
        if self.fatal:
            return
        sender = match_messages(schedule, self._operations, self._connections)
        unmatched = deadlock.unmatched_messages(
            schedule, self._operations, self._connections, sender
        )
        self.fatal = unmatched + deadlock.unreleased_waits(schedule, self._operations)
        if not self.fatal:
            run = Run(schedule, self._operations, self._connections)
            self._never_hangs = run.finished
            self.execution = deadlock.finish(schedule, self._operations, sender, run)

    def faults(self, target: MscclTarget, max_bytes: int | None = None) -> Iterator[Finding]:
        """Every fault on `target`, cheapest check first. `max_bytes` replaces the file's bound."""
        schedule = self.schedule
        bound = target.largest_size(schedule.max_bytes) if max_bytes is None else max_bytes
        rules = LoadingRules(schedule, target)
        for finding in rules.collective():
            yield self.with_advice(finding, target, placements(schedule, target)[0])
        yield from rules.header(bound)
        yield from rules.ranks()
        yield from rules.threadblocks()
        yield from rules.steps()
        if self._is_foldable:
            yield from rules.operations(self._operations)
        yield from self.fatal
        if self.fatal:
            return
        countable = largest_size(schedule, target)
        if bound is None or bound > countable:
            yield self._too_many_iterations(countable, bound)
        largest = countable if bound is None else min(bound, countable)
        if hang := self._first_hang(target, schedule.min_bytes, largest):
            safe, run = hang
            yield deadlock.hang_in_range(schedule, self._operations, run, safe)
        yield from self._data_faults(target)

    def hang_at(self, target: MscclTarget, size: int, safe_sizes: list[int]) -> Finding | None:
        """The fault of a call of `size` bytes, if it hangs. It names `safe_sizes` as advice."""
        schedule, operations = self.schedule, self._operations
        if size > largest_size(schedule, target) and len(operations.wait_owner):
            reason = f"it needs over {MAX_ITERATIONS:,} loop iterations"
            return fault(
                "deadlock", f"a call of {format_size(size)} hangs: {reason}", schedule.site
            )
        if hang := self._first_hang(target, size, size):
            return deadlock.hang_of_call(schedule, operations, hang[1], size, safe_sizes)
        return None

    def collective(self, target: MscclTarget) -> Collective | None:
        """What the schedule is to compute: as its program declared, or as its header claims."""
        if self.schedule.collective and self.schedule.coll != "custom":
            return self.schedule.collective
        data = self.data(placements(self.schedule, target)[0])
        return data.collective if data else None

    def data(self, inplace: bool) -> MemoryAnalysis | None:
        """The analysis of such a call; None if the schedule cannot run as its collective."""
        has_every_rank = np.diff(self.schedule.first_blocks()).all()
        if not (self.execution and has_every_rank) or claim_fault(self.schedule):
            return None
        if inplace not in self._data:
            collective = claimed_collective(self.execution, inplace)
            self._data[inplace] = self._analyse(self.execution, collective)
        return self._data[inplace]

    def recognized(self, inplace: bool) -> "Recognized | None":
        """The standard collective that such a call computes, whatever the header claims."""
        from msl.backends.msccl.verifier.recognition import recognize  # late, for start-up

        if inplace not in self._recognized:
            self._recognized[inplace] = (
                recognize(self.execution, inplace) if self.execution else None
            )
        return self._recognized[inplace]

    def with_advice(self, finding: Finding, target: MscclTarget, inplace: bool) -> Finding:
        """A fault of such a call, with what the file does compute if that explains the fault."""
        if self.schedule.collective:  # msl compiled it, so its header is not in doubt
            return finding
        from msl.backends.msccl.verifier.recognition import advice

        recognized = self.recognized(inplace) or self.recognized(not inplace)
        words = recognized and advice(recognized, self.schedule, inplace, target)
        return finding.with_detail(words) if words else finding

    def _first_hang(
        self, target: MscclTarget, min_bytes: int, max_bytes: int
    ) -> tuple[int, Run] | None:
        if self._never_hangs:
            return None
        sizes = min_bytes, max_bytes
        return first_hang(
            self.schedule, self._operations, self._connections, target, sizes, self._finishing
        )

    def _too_many_iterations(self, countable: int, bound: int | None) -> Finding:
        """The fault of admitting calls above `countable` bytes.

        It is a hang only if a step waits, and the author really meant such calls.
        """
        message = (
            f"calls above {format_size(countable)} need over {MAX_ITERATIONS:,} loop iterations, "
            "past which a wait is never released"
        )
        is_meant = bound is not None and (
            bound < MEANT_AS_NO_BOUND or self.schedule.min_bytes > countable
        )
        code = "deadlock" if is_meant and len(self._operations.wait_owner) else "iterations"
        return fault(code, message, self.schedule.site)._replace(safe_bytes=countable)

    def _data_faults(self, target: MscclTarget) -> Iterator[Finding]:
        admitted = placements(self.schedule, target)
        seen: list[Finding] = []
        for inplace in admitted:
            if not (data := self.data(inplace)):
                return
            unfenced = data.unfenced if self.schedule.protocol == target.unfenced_protocol else []
            faults = data.undefined + data.wrong
            for finding in faults + unfenced:
                if finding not in seen:
                    seen.append(finding)
                    if faults and finding is faults[0]:
                        finding = self.with_advice(finding, target, inplace)
                    call = f"when called {'in' if inplace else 'out of'} place"
                    is_only_kind = admitted == [self.schedule.inplace]
                    yield finding if is_only_kind else finding.with_detail(call)

    @cached_property
    def _operations(self) -> Operations:
        return fold(self.schedule)

    @cached_property
    def _connections(self) -> Connections:
        return connect(self.schedule)
