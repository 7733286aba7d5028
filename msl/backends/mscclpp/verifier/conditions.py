"""What a plan asks of its caller and its machine, as notes. A note quotes no line."""

from collections.abc import Iterator

from msl.backends.findings import Finding
from msl.backends.mscclpp.plan import (
    LOCAL,
    PACKET_OPERATIONS,
    PORT,
    PUTS,
    WAITS,
    ExecutionPlan,
    Operation,
)
from msl.backends.mscclpp.verifier.sizes import ChunkRange
from msl.diagnostics import Diagnostic, Site, spans
from msl.ir.collectives import SCRATCH
from msl.support.units import format_size


def condition(plan: ExecutionPlan, code: str, message: str, cause: object = None) -> Finding:
    """A note; `cause` is an operation or a step that gives rise to it."""
    details = (f"for example because of {cause}",) if cause else ()
    return Finding(Diagnostic(code, message, Site(plan.file), details, severity="note"))


class _Usage:
    """The features of a plan that give rise to conditions, each with its first operation."""

    def __init__(self, plan: ExecutionPlan, admitted: ChunkRange) -> None:
        self.peer_buffers: Operation | None = None
        self.allocation_start: Operation | None = None
        self.plain_scratch: Operation | None = None
        self.peer_scratch: Operation | None = None
        self.empty_slice: Operation | None = None
        self.named: dict[tuple[str, bool], Operation] = {}
        """By name, and whether it is on a port."""
        self.units_to_fill_slices = 0
        smallest = admitted.smallest // plan.alignment
        for operation in reversed(plan.operations):
            name, on_port = operation.name, operation.channel_type == PORT
            self.named[name, on_port] = operation
            if not operation.source_roles:
                continue
            for span, role in operation.operands:
                if span.buffer == SCRATCH:
                    if not role.holds_packets:
                        self.plain_scratch = operation
                    if span.place != LOCAL:
                        self.peer_scratch = operation
                elif span.place != LOCAL:
                    self.peer_buffers = operation
                    if name == "get":
                        self.allocation_start = operation
                elif on_port and name in PUTS:
                    self.allocation_start = operation
                if 0 < span.chunks * smallest < operation.slice_count:
                    self.empty_slice = operation
                    needed = -(-operation.slice_count // span.chunks)
                    self.units_to_fill_slices = max(self.units_to_fill_slices, needed)

    def any_of(self, *names: str) -> Operation | None:
        return next((op for (name, _), op in self.named.items() if name in names), None)


def static_conditions(plan: ExecutionPlan, admitted: ChunkRange) -> list[Finding]:
    """The conditions that follow from what a plan does, whatever the order in which it does it."""
    usage = _Usage(plan, admitted)
    found = (
        *_on_buffers(plan, usage),
        *_on_scratch(plan, usage),
        *_on_releases(plan, usage),
        *_on_launches(plan, usage),
    )
    return [condition(plan, code, message, cause) for code, message, cause in found]


_Conditions = Iterator[tuple[str, str, Operation | None]]


def _on_buffers(plan: ExecutionPlan, usage: _Usage) -> _Conditions:
    if usage.peer_buffers:
        message = (
            "the input and output must lie at the same offset in their allocations on all ranks"
        )
        yield "equal-offsets", message, usage.peer_buffers
    if usage.allocation_start:
        message = "the input and output must each begin their allocation"
        yield "zero-offset", message, usage.allocation_start
    bound = usage.peer_buffers or usage.allocation_start
    if not plan.reuse_resources:
        message = (
            "without `reuse_resources`, all ranks must pass a new allocation in the same call; "
            "each costs a set-up whose resources are kept until the executor is reset"
        )
        yield "new-allocations", message, None
    elif bound:
        message = "every call must pass the first call's allocations, to which the plan stays bound"
        yield "same-buffers", message, bound


def _on_scratch(plan: ExecutionPlan, usage: _Usage) -> _Conditions:
    if plan.double_scratch and not plan.reuse_resources and usage.peer_scratch:
        message = (
            "the input's allocation must have the same size on all ranks, or be at least "
            "`max_message_size`: it decides where the second half of scratch begins"
        )
        yield "equal-allocations", message, usage.peer_scratch
    if port_packets := usage.named.get(("ppkt", True)):
        message = (
            "this must be the executor's first context: a port `ppkt` reads that one's scratch"
        )
        if plan.reuse_resources:
            message = (
                "the first plan that the executor runs must have `reuse_resources`: "
                "a port `ppkt` reads the scratch of its first context"
            )
        yield "first-context", message, port_packets
    packets = usage.any_of(*PACKET_OPERATIONS)
    if packets and usage.plain_scratch:
        message = (
            "no call of another size, or of a plan that shares this scratch, may read packets "
            "where this plan keeps plain data"
        )
        yield "shared-scratch", message, usage.plain_scratch
    if packets:
        calls = "an even number of packet calls, at least four"
        if not plan.double_scratch:
            calls = "at least two packet calls"
        message = (
            f"a CUDA graph replays its flags, so it must hold {calls}, "
            "and write each packet that it reads at least twice"
        )
        yield "cuda-graph", message, None
    elif plan.double_scratch and (usage.plain_scratch or usage.peer_scratch):
        message = (
            "a CUDA graph replays its halves of scratch, so it must hold an even number of calls"
        )
        yield "cuda-graph", message, None


def _on_releases(plan: ExecutionPlan, usage: _Usage) -> _Conditions:
    if multicast := usage.any_of("gstore", "gstorepkt"):
        yield "release", f"needs MSCCL++ 0.10, which added `{multicast.name}`", multicast
    if flushing := usage.named.get(("pwsf", True)):
        yield "release", "needs MSCCL++ 0.10: before it, `pwsf` does not flush", flushing
    if usage.empty_slice:
        size = format_size(usage.units_to_fill_slices * plan.alignment * plan.message_chunks())
        message = (
            f"calls below {size} leave a `tbg_info` slice empty, which releases up to 0.10.0 cut "
            "wrongly; raise `min_message_size` to that"
        )
        yield "release", message, usage.empty_slice


def _on_launches(plan: ExecutionPlan, usage: _Usage) -> _Conditions:
    if any(gpu.switch_groups for gpu in plan.gpus):
        message = (
            "needs NVSwitch multicast, a kernel built for compute capability 9.0 or later, and "
            "the switch's buffers allocated by `cuMemMap`, which a PyTorch tensor is not"
        )
        yield "switch-hardware", message, None
    if idle := [gpu.rank for gpu in plan.gpus if not gpu.threadblocks]:
        message = f"ranks without threadblocks must not launch, as CUDA refuses it: {spans(idle)}"
        yield "empty-launch", message, None
    widest = max(len(gpu.threadblocks) for gpu in plan.gpus)
    if widest > 1 and usage.any_of("barrier", *WAITS, *PACKET_OPERATIONS):
        message = (
            f"a GPU must hold all {widest:,} threadblocks at once, so it needs that many free SMs"
        )
        yield "resident-threadblocks", message, None
