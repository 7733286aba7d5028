"""An execution plan on MSCCL++'s executor."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from msl.backends.executable import DefinedResult, Executable, Launch, Resources, Signature
from msl.backends.findings import Finding, Hazard
from msl.backends.kernel import Kernel
from msl.backends.mscclpp.dataflow import PlanCall
from msl.backends.mscclpp.hazards import plan_hazards
from msl.backends.mscclpp.kernel import PlanKernel
from msl.backends.mscclpp.launch import plan_launch
from msl.backends.mscclpp.note import plan_note
from msl.backends.mscclpp.plan import LOCAL, REMOTE, ExecutionPlan, Operation, Span
from msl.backends.mscclpp.reader import read_plan
from msl.backends.mscclpp.verifier.verify import PlanVerifier
from msl.backends.target import Target
from msl.diagnostics import Diagnostic, MslError, Site, bad_call, plural, spans
from msl.ir.collectives import OUTPUT, SCRATCH, Collective
from msl.ir.dataflow import Dataflow
from msl.ir.trace import Trace, range_name
from msl.support.garbage import collector_paused
from msl.support.units import format_size
from msl.topology import Topology

_CONDITIONS_OF_OTHERS = {
    *("zero-offset", "equal-allocations", "first-context", "relaxed-exit", "empty-launch"),
    *("same-buffers", "same-size", "shared-scratch", "unfenced-store"),
}
"""What another tool's plan may ask of its caller, but msl's own never do."""


class PlanOrigin(NamedTuple):
    """What the compiler knows of a plan, beyond its text."""

    trace: Trace
    collective: Collective
    statements: dict[int, int]
    """For each line that has a data operation, the script's statement that it came from."""
    largest_size: int


class PlanExecutable(Executable):
    """A plan as read from its JSON. Even one that msl compiled is known only through its text."""

    def __init__(
        self,
        name: str,
        target: Target,
        data: bytes,
        *,
        origin: PlanOrigin | None = None,
        max_bytes: int | None = None,
    ) -> None:
        super().__init__(name, target)
        self._data, self._origin, self._max_bytes = data, origin, max_bytes
        self._alignment = self.plan.alignment

    @cached_property
    def plan(self) -> ExecutionPlan:
        plan = read_plan(self._data, self.name)
        if self._max_bytes is not None:
            plan.max_message_size = self._max_bytes
        return plan

    @cached_property
    def verifier(self) -> PlanVerifier:
        return PlanVerifier(self.plan, self._origin and self._origin.collective)

    def release(self) -> None:
        for name in "plan", "verifier":
            vars(self).pop(name, None)

    @property
    def _collective(self) -> Collective | None:
        """What it computes. Only verifying shows that, unless the compiler has said."""
        if self.plan.faults:
            return None
        return self._origin.collective if self._origin else self.verifier.collective

    @cached_property
    def signature(self) -> Signature:
        plan, collective = self.plan, self._collective
        chunks = max(*plan.gpus[0].chunks[: OUTPUT + 1], 1) if plan.gpus else 1
        smallest, largest = (0, 0) if plan.faults else self.verifier.admitted
        return Signature(
            collective=collective.name if collective else "custom",
            ranks=plan.ranks,
            inplace=(plan.inplace,),
            min_bytes=smallest * chunks,
            max_bytes=largest * chunks,
            chunks=chunks,
            root=collective.root if collective else None,
            runtime_call=plan.collective,
        )

    @cached_property
    def resources(self) -> Resources:
        plan = self.plan
        return Resources(
            protocol=plan.protocol,
            threadblocks=max((len(gpu.threadblocks) for gpu in plan.gpus), default=0),
            channels=0,
            scratch_chunks=max((gpu.chunks[SCRATCH] for gpu in plan.gpus), default=0),
        )

    @cached_property
    def kernel(self) -> Kernel:
        return PlanKernel(self._alignment)

    @property
    def site(self) -> Site | None:
        return self._origin.trace.site if self._origin else Site(self.plan.file)

    def site_of(self, operation: Operation) -> Site | None:
        """The script's line if the plan was compiled here, or else the file's."""
        in_file = self.plan.site(operation)
        if self._origin is None:
            return in_file
        return self._origin.trace.sites[self._origin.statements.get(in_file.line, -1)]

    def text(self) -> str:
        return self._data.decode("utf-8-sig")

    def listing(self) -> Iterator[str]:
        plan, chunks = self.plan, plural(self.signature.chunks, "chunk")
        yield f"plan {plan.name!r}: {plan.collective}, {plan.protocol}, {chunks}"
        for block in plan.threadblocks:
            yield f"rank {block.rank}, threadblock {block.id}"
            for operation in block.flattened():
                site = self.site_of(operation) if operation.sources else None
                words = [f"{operation.position:5}", f"{operation.name:11}", describe(operation)]
                yield " ".join([*words, f" # {site}"] if site else words).rstrip()

    def note(self, path: str | None) -> str:
        return plan_note(self.plan, self.signature, self.findings, path)

    def verify(self) -> tuple[Finding, ...]:
        findings = self.verifier.findings()
        if faults := [finding for finding in findings if finding.is_fault]:
            # A compiled plan's `limit` is the verifier's own, and so no fault of the compiler.
            if self._origin and (limits := [f.diagnostic for f in faults if f.code == "limit"]):
                raise MslError(limits[0]._replace(site=self.site))
            rows = (
                PlanCall(self.verifier, None).first_rows() if any(f.steps for f in faults) else []
            )
            return tuple(f._replace(steps=tuple(rows[step] for step in f.steps)) for f in faults)
        if self._origin:
            return (*self._broken_promises(findings), *findings)
        return (*findings, *(Finding(hazard.diagnostic).as_note() for hazard in self.hazards(None)))

    def _broken_promises(self, conditions: list[Finding]) -> Iterator[Finding]:
        """Faults for whatever would keep a compiled plan from being mixed freely with others."""
        for condition in conditions:
            if condition.code in _CONDITIONS_OF_OTHERS:
                yield Finding(condition.diagnostic._replace(severity="error"))
        if not self.verifier.synchronizes_all_ranks:
            message = "a rank can finish a call before another has started it"
            yield Finding(Diagnostic("race", message, self.site))

    def hazards(self, topology: Topology | None) -> list[Hazard]:
        if self.plan.faults:
            return []
        return plan_hazards(self.plan, self._collective, topology, self.site)

    def launch(self) -> Launch:
        return self._launch

    @cached_property
    def _launch(self) -> Launch:
        return plan_launch(self.plan, self.signature)

    def rank_pairs(self) -> list[tuple[int, int]]:
        pairs: set[tuple[int, int]] = set()
        for operation in self.plan.operations:
            for span in operation.sources:
                if span.place == REMOTE:
                    pairs.add((span.ranks[0], operation.rank))
            for span in operation.destinations:
                if span.place == REMOTE:
                    pairs.add((operation.rank, span.ranks[0]))
        return sorted(pairs)

    def largest_safe_size(self) -> int:
        return self._origin.largest_size if self._origin else self.signature.max_bytes or 0

    def accepted_by(self) -> tuple[str, ...]:
        return (self.target.name,)

    def on_target(self, target: str) -> Executable:
        return self

    def why_not_selected(
        self, size: int, element_bytes: int, inplace: bool | None = None
    ) -> str | None:
        signature = self.signature
        multiple = signature.chunks * self._alignment
        if size % multiple:
            return f"it is not a multiple of {multiple:,} bytes"
        if size < signature.min_bytes:
            return f"it is below the plan's smallest size, {format_size(signature.min_bytes)}"
        if signature.max_bytes is not None and size > signature.max_bytes:
            return f"it is above the plan's largest size, {format_size(signature.max_bytes)}"
        if inplace is not None and inplace not in signature.inplace:
            return f"the plan does not serve calls {'in' if inplace else 'out of'} place"
        return None

    def dataflow(self, inplace: bool | None = None, chunk_bytes: int | None = None) -> Dataflow:
        if inplace is not None and inplace != self.plan.inplace:
            kind = "in place" if self.plan.inplace else "out of place"
            raise bad_call("bad-argument", f"{self.name} is a plan for calls {kind} only")
        if chunk_bytes is not None and not self.plan.faults:
            size = chunk_bytes * self.signature.chunks
            if reason := self.why_not_selected(size, element_bytes=1):
                problem = f"the executor throws for a call of {format_size(size)}: {reason}"
                raise bad_call("bad-size", problem)
        with collector_paused():
            call = PlanCall(self.verifier, chunk_bytes)
            return call.dataflow(self.site_of, is_script=self._origin is not None)

    def defined_result(self, inplace: bool) -> DefinedResult:
        unchecked = (f.diagnostic for f in self.findings if f.code == "unknown-result")
        warnings = tuple(note._replace(severity="warning") for note in unchecked)
        return super().defined_result(inplace)._replace(warnings=warnings)


def describe(operation: Operation) -> str:
    """An operation's operands, or the peers or semaphores that it synchronizes with."""
    if operation.source_roles:
        sources = operation.sources[: len(operation.source_roles)]
        destinations = operation.destinations[: len(operation.destination_roles)]
        joint = ", " if operation.name in ("put", "pws", "pwsf", "ppkt", "get") else " + "
        words = (
            f"{joint.join(map(_span_name, sources))} -> {', '.join(map(_span_name, destinations))}"
        )
        if operation.slice_count > 1:
            words += f" (slice {operation.slice_index} of {operation.slice_count})"
        return words
    if operation.name == "pipeline":
        return f"{len(operation.body)} operations, in passes of {format_size(operation.unit_size)}"
    if operation.name.startswith("sem_"):
        return f"semaphore {spans(counter.number for counter in operation.counters)}"
    peers = {rank for counter in operation.counters for rank in (counter.sender, counter.receiver)}
    return f"rank {spans(peers - {operation.rank})}" if peers else ""


def _span_name(span: Span) -> str:
    name = range_name(span.buffer, span.first_chunk, span.chunks)
    return name if span.place == LOCAL else f"{spans(span.ranks)}:{name}"
