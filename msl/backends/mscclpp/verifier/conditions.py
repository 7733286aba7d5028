"""What a plan asks of its caller and its machine, as notes. A note quotes no line."""

from collections.abc import Iterator

from msl.backends.findings import Finding
from msl.backends.mscclpp import limits
from msl.backends.mscclpp.launch import proxy_use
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
from msl.diagnostics import Diagnostic, Site, plural, spans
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
        self.named = {(op.name, op.channel_type == PORT): op for op in reversed(plan.operations)}
        """By name, and whether it is on a port."""
        smallest = admitted.smallest // plan.alignment
        for operation in reversed(plan.unlike_data_operations):
            name, on_port = operation.name, operation.channel_type == PORT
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

    def any_of(self, *names: str) -> Operation | None:
        return next((op for (name, _), op in self.named.items() if name in names), None)


def static_conditions(plan: ExecutionPlan, admitted: ChunkRange) -> list[Finding]:
    """The conditions that follow from what a plan does, whatever the order in which it does it."""
    usage = _Usage(plan, admitted)
    found = (
        *_on_sizes(plan, admitted),
        *_on_buffers(plan, usage),
        *_on_proxy(plan),
        *_on_scratch(plan, usage),
        *_on_releases(plan, usage),
        *_on_launches(plan, usage),
    )
    return [condition(plan, code, message, cause) for code, message, cause in found]


_Conditions = Iterator[tuple[str, str, Operation | None]]


def _on_sizes(plan: ExecutionPlan, admitted: ChunkRange) -> _Conditions:
    chunks = max(plan.message_chunks(), 1)
    if (admitted.largest + plan.alignment) * chunks <= plan.max_message_size:
        message = (
            f"no call may be larger than {admitted.largest * chunks:,} bytes, although "
            "`max_message_size` allows it: the executor's 32-bit offsets would overflow"
        )
        yield "size-limited", message, None


def _on_proxy(plan: ExecutionPlan) -> _Conditions:
    channels, regions = proxy_use(plan)
    if not channels:
        return
    message = (
        f"takes {channels:,} of the {limits.MAX_PORT_CHANNELS:,} port channels and {regions:,} of "
        f"the {limits.MAX_PROXY_REGIONS} memory regions that all plans on an Executor share"
    )
    if not plan.reuse_resources:
        contexts = min(limits.MAX_PORT_CHANNELS // channels, limits.MAX_PROXY_REGIONS // regions)
        message += (
            ", again for each new pair of allocations; "
            f"so an Executor can run it on at most {plural(contexts, 'pair')}"
        )
    yield "proxy-capacity", message, None


def _on_buffers(plan: ExecutionPlan, usage: _Usage) -> _Conditions:
    if usage.peer_buffers:
        buffers = "the buffer that holds the input and output" if plan.inplace else "each buffer"
        message = (
            f"{buffers} must lie at the same offset in its allocation on all ranks, "
            "and end within the allocation's first 4 GiB"
        )
        yield "equal-offsets", message, usage.peer_buffers
    if usage.allocation_start:
        message = "the input and output must each begin their allocation"
        yield "zero-offset", message, usage.allocation_start
    bound = usage.peer_buffers or usage.allocation_start
    if not plan.reuse_resources:
        message = (
            "without `reuse_resources`, all ranks must pass a new allocation in the same call; "
            "each costs a set-up, and must not be freed until the executor is reset"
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
    if packets or (plan.double_scratch and (usage.plain_scratch or usage.peer_scratch)):
        yield from _on_flag(plan, has_packets=bool(packets))


def _on_flag(plan: ExecutionPlan, has_packets: bool) -> _Conditions:
    """The flag counts a process's launches. It marks packets, and its parity picks the half."""
    message = "all ranks must launch the same number of plans, counting every Executor of a process"
    if plan.double_scratch:
        message += (
            "; each launch swaps the halves of scratch, so where a plan for other ranks runs "
            "between two calls, this plan's ranks need a barrier"
        )
    yield "launch-count", message, None
    if not has_packets:
        calls = "an even number of calls"
    elif plan.double_scratch:
        calls = "an even number of packet calls, at least four, and write each packet twice or more"
    else:
        calls = "at least two packet calls, and write each packet twice or more"
    message = f"a CUDA graph replays its launch counts, so it must hold {calls}"
    if plan.double_scratch:
        message += "; the ranks need a barrier between a replay and any call outside that graph"
    yield "cuda-graph", message, None


def _on_releases(plan: ExecutionPlan, usage: _Usage) -> _Conditions:
    if multicast := usage.any_of("gstore", "gstorepkt"):
        yield "release", f"needs MSCCL++ 0.10, which added `{multicast.name}`", multicast
    if flushing := usage.named.get(("pwsf", True)):
        yield "release", "needs MSCCL++ 0.10: before it, `pwsf` does not flush", flushing
    if usage.empty_slice:
        size = format_size(plan.units_to_fill_slices * plan.alignment * plan.message_chunks())
        message = (
            f"calls below {size} leave a `tbg_info` slice empty, which releases up to 0.10.0 cut "
            "wrongly; raise `min_message_size` to that"
        )
        yield "release", message, usage.empty_slice


def _on_launches(plan: ExecutionPlan, usage: _Usage) -> _Conditions:
    if buffers := {group.buffer for gpu in plan.gpus for group in gpu.switch_groups}:
        message = "needs NVSwitch multicast, and a kernel built for compute capability 9.0 or later"
        if buffers != {SCRATCH}:
            message += "; the buffers must come from `cuMemMap`, which a PyTorch tensor does not"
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
