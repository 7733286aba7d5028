"""A Schedule on one of the runtimes that load MSCCL XML."""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

from msl.backends.executable import DefinedResult, Executable, Resources, Signature
from msl.backends.findings import Finding, Hazard
from msl.backends.msccl.hazards import file_hazards, largest_safe_size
from msl.backends.msccl.note import selection_note
from msl.backends.msccl.targets import (
    MAX_FOLDED_OPERANDS,
    TARGETS,
    MscclTarget,
    collective_name,
    placements,
    why_not_selected,
)
from msl.backends.msccl.verifier.deadlock import Execution
from msl.backends.msccl.verifier.verify import Verifier
from msl.backends.msccl.xml.writer import to_xml, xml_parts
from msl.diagnostics import Diagnostic, MslError, Site
from msl.ir.schedule import NOBODY
from msl.topology import Topology

if TYPE_CHECKING:
    from msl.backends.msccl.kernel import MscclKernel
    from msl.backends.msccl.xml.builder import Document
    from msl.ir.dataflow import Dataflow

_NOTES_IN_OTHERS_FILES = "iterations", "unfenced-send", "fused-count"
"""msl's own files avoid these hazards, but a file that has them can still work."""


class MscclExecutable(Executable):
    """A schedule that msl compiled, or with `document`, one that was read from a file."""

    target: MscclTarget

    def __init__(
        self,
        name: str,
        target: MscclTarget,
        verifier: Verifier,
        warnings: tuple[Diagnostic, ...] = (),
        *,
        document: "Document | None" = None,
        max_bytes: int | None = None,
    ) -> None:
        super().__init__(name, target, warnings)
        self.verifier, self.schedule = verifier, verifier.schedule
        self._document, self._max_bytes = document, max_bytes

    @cached_property
    def signature(self) -> Signature:
        schedule = self.schedule
        return Signature(
            collective=collective_name(schedule.coll),
            ranks=schedule.ranks,
            inplace=tuple(placements(schedule, self.target)),
            min_bytes=schedule.min_bytes,
            max_bytes=self.target.largest_size(schedule.max_bytes),
            chunks=schedule.chunks_per_loop,
            root=schedule.collective.root if schedule.collective else None,
            runtime_call=schedule.coll,
        )

    @cached_property
    def resources(self) -> Resources:
        schedule = self.schedule
        scratch = int(schedule.gpus.scratch_chunks.max())
        return Resources(
            schedule.protocol, schedule.peak_threadblocks(), schedule.channels, scratch
        )

    @property
    def site(self) -> Site | None:
        return self.schedule.site

    def text(self) -> str:
        return to_xml(self.schedule)

    def text_parts(self) -> Iterator[str]:
        return xml_parts(self.schedule)

    def listing(self) -> Iterator[str]:
        return self.schedule.lines()

    def note(self, path: str | None) -> str:
        return selection_note(self.schedule, self.target, self._accepting_targets, path)

    def verify(self) -> tuple[Finding, ...]:
        if self._document is None:
            return tuple(self.verifier.faults(self.target))
        from msl.backends.msccl.xml.reader import text_faults

        found = list(map(Finding, text_faults(self._document, self.target)))
        found += self.verifier.faults(self.target, self._max_bytes)
        found = [f.as_note() if f.code in _NOTES_IN_OTHERS_FILES else f for f in found]
        if any(finding.is_fault for finding in found):
            return tuple(found)
        # The machine and the calls are unknown, so only what is unsafe regardless is a warning.
        for hazard in self.hazards(None):
            finding = Finding(hazard.diagnostic._replace(quotes_source=False), places=hazard.places)
            found.append(finding if hazard.is_unsafe else finding.as_note())
        return tuple(found)

    def hazards(self, topology: Topology | None) -> list[Hazard]:
        if self.verifier.fatal:
            return []
        collective = self.verifier.collective(self.target)
        return file_hazards(self.schedule, collective, self.target, topology)

    def accepted_by(self) -> tuple[str, ...]:
        return self._accepting_targets

    @cached_property
    def _accepting_targets(self) -> tuple[str, ...]:
        return tuple(
            name
            for name, other in TARGETS.items()
            if self.schedule.protocol != other.alignment_bound_protocol
            and (other is self.target or not any(self.verifier.faults(other)))
        )

    def on_target(self, target: str) -> Executable:
        return MscclExecutable(
            self.name, TARGETS[target], self.verifier, self.warnings, document=self._document
        )

    def on_other_targets(self) -> list[Executable]:
        if self._document is None:
            return []
        return [self.on_target(name) for name in TARGETS if name != self.target.name]

    def why_not_selected(
        self, size: int, element_bytes: int, inplace: bool | None = None
    ) -> str | None:
        return why_not_selected(self.schedule, self.target, size, element_bytes, inplace)

    def rank_pairs(self) -> list[tuple[int, int]]:
        blocks = self.schedule.blocks
        sends = blocks.send_peer != NOBODY
        senders, receivers = blocks.rank[sends].tolist(), blocks.send_peer[sends].tolist()
        return sorted(set(zip(senders, receivers, strict=True)))

    def largest_safe_size(self) -> int:
        return largest_safe_size(self.schedule, self.target)

    def dataflow(self, inplace: bool | None = None, chunk_bytes: int | None = None) -> "Dataflow":
        """The steps of MSCCL XML are the same at every size."""
        from msl.backends.msccl.dataflow import lower_schedule  # late, as `compile` needs none

        inplace = self.signature.inplace[0] if inplace is None else inplace
        return lower_schedule(self.verifier, inplace)

    @cached_property
    def kernel(self) -> "MscclKernel":
        from msl.backends.msccl.kernel import MscclKernel

        return MscclKernel(self.verifier, self.target, self.faults)

    def defined_result(self, inplace: bool) -> DefinedResult:
        """The result is undefined after a race, or a run of `re` that overflows the kernel."""
        protocol, target = self.schedule.protocol, self.target
        longest_run = self.execution().operations.fused_steps.max(initial=0)
        longest_defined = target.longest_reduce_run[protocol]
        if protocol == target.destination_last_protocol:
            longest_defined = max(longest_defined, MAX_FOLDED_OPERANDS)
        analysis = self.verifier.data(inplace)
        if analysis is None or longest_run > longest_defined:
            raise MslError(*(finding.diagnostic for finding in self.faults))
        if analysis.undefined:
            raise MslError(*(finding.diagnostic for finding in analysis.undefined))
        return DefinedResult(analysis.outputs, tuple(analysis.wrong))

    def execution(self) -> Execution:
        """One way in which the schedule runs to its end; raises MslError if there is none."""
        if self.verifier.execution is None:
            raise MslError(*(finding.diagnostic for finding in self.faults))
        return self.verifier.execution
