"""Rules over a whole plan that hold at every size, and that the executor leaves unchecked.

The reader checks each field on its own, and `expand` checks addresses, which depend on the size.
"""

from collections import defaultdict
from collections.abc import Iterator

from msl.backends.findings import Finding
from msl.backends.mscclpp import limits
from msl.backends.mscclpp.plan import LOCAL, ExecutionPlan, Operation, SwitchGroup
from msl.backends.mscclpp.verifier.sizes import ChunkRange, pass_count
from msl.diagnostics import plural
from msl.ir.collectives import INPUT, OUTPUT, SCRATCH
from msl.support.units import format_size


def load_faults(plan: ExecutionPlan, admitted: ChunkRange) -> list[Finding]:
    """The first breach of each rule."""
    rules = (
        _empty_buffers(plan),
        _alignment(plan),
        _size_range(plan, admitted),
        _pipelines(plan, admitted),
        _too_few_threads(plan),
        _barriers(plan),
        _switch_groups(plan),
        _scratch_layouts(plan),
    )
    return [finding for rule in rules if (finding := next(rule, None))]


def _empty_buffers(plan: ExecutionPlan) -> Iterator[Finding]:
    for gpu in plan.gpus:
        for buffer, key in (INPUT, "input_chunks"), (OUTPUT, "output_chunks"):
            if gpu.chunks[buffer] == 0:
                message = (
                    f"`{key}` of rank {gpu.rank} is 0; the loader divides by it, even in place"
                )
                yield plan.error("load", message, ("gpus", gpu.rank, key))


def _alignment(plan: ExecutionPlan) -> Iterator[Finding]:
    rule = f"must be a multiple of {limits.VECTOR_BYTES}: the kernel misplaces a shorter tail"
    if plan.alignment % limits.VECTOR_BYTES:
        message = f"`buffer_alignment` is {plan.alignment}, but {rule}"
        yield plan.error("load", message, ("buffer_alignment",))
    for pipeline in plan.pipelines:
        if pipeline.unit_size % limits.VECTOR_BYTES:
            message = f"`unit_size` of {pipeline} is {pipeline.unit_size}, but {rule}"
            yield plan.error("load", message, pipeline)


def _size_range(plan: ExecutionPlan, admitted: ChunkRange) -> Iterator[Finding]:
    if admitted.smallest > admitted.largest:
        multiple = format_size(plan.alignment * plan.message_chunks())
        message = (
            f"the plan admits no call: no multiple of {multiple} lies in its size range "
            "and keeps every buffer within 32-bit offsets"
        )
        yield plan.error("load", message, ("max_message_size",))


def _pipelines(plan: ExecutionPlan, admitted: ChunkRange) -> Iterator[Finding]:
    for pipeline in plan.pipelines:
        if pass_count(pipeline, admitted.largest) > limits.MAX_PIPELINE_PASSES:
            size = format_size(admitted.largest * plan.message_chunks())
            message = (
                f"{pipeline} needs more than {limits.MAX_PIPELINE_PASSES:,} passes at {size}; "
                "raise its `unit_size` or lower `max_message_size`"
            )
            yield plan.error("load", message, pipeline)


def _too_few_threads(plan: ExecutionPlan) -> Iterator[Finding]:
    if plan.threads >= limits.MAX_OPERATION_SEMAPHORES:
        return
    for operation in plan.operations:
        if len(operation.counters) > plan.threads:
            message = (
                f"{operation} needs a thread for each of its {len(operation.counters)} entries, "
                f"but a threadblock has {plan.threads}"
            )
            yield plan.error("load", message, operation)


def _barriers(plan: ExecutionPlan) -> Iterator[Finding]:
    uses: dict[tuple[int, int], list[Operation]] = defaultdict(list)
    for operation in plan.operations:
        if operation.barrier_size > 1:
            uses[operation.rank, operation.barrier_id].append(operation)
    for operations in uses.values():
        members = len({operation.threadblock for operation in operations})
        first = operations[0]
        for operation in operations:
            if operation.barrier_size < members or operation.barrier_size != first.barrier_size:
                message = (
                    f"{operation} counts {operation.barrier_size} threadblocks, but barrier "
                    f"{operation.barrier_id} is used by {members}; an id serves one set of "
                    "threadblocks, with one count"
                )
                yield plan.error("load", message, operation)


def _switch_groups(plan: ExecutionPlan) -> Iterator[Finding]:
    def shared_with(rank: int, peer: int) -> list[SwitchGroup]:
        return [group for group in plan.gpus[rank].switch_groups if peer in group.ranks]

    for gpu in plan.gpus:
        path = "gpus", gpu.rank, "channels"
        peers: set[int] = set()
        for group in dict.fromkeys(gpu.switch_groups):
            peers.update(group.ranks)
            if gpu.rank not in group.ranks or len(set(group.ranks)) < len(group.ranks):
                message = f"a switch group of rank {gpu.rank} must list it, and each member once"
                yield plan.error("load", message, path)
        for peer in sorted(peers):
            if gpu.switch_groups == plan.gpus[peer].switch_groups:
                continue
            if shared_with(gpu.rank, peer) != shared_with(peer, gpu.rank):
                message = (
                    f"ranks {gpu.rank} and {peer} must list the switch groups that they share "
                    "alike and in the same order, or set-up hangs"
                )
                yield plan.error("load", message, path)


def _scratch_layouts(plan: ExecutionPlan) -> Iterator[Finding]:
    counts = [gpu.chunks[SCRATCH] for gpu in plan.gpus]
    if min(counts) == max(counts) > 0:
        return
    halves_differ = plan.double_scratch and not plan.reuse_resources
    for operation in plan.operations:
        own = counts[operation.rank]
        for span, _ in operation.operands:
            if span.buffer != SCRATCH:
                continue
            if own == 0 and plan.reuse_resources:
                message = f"{operation} uses scratch, but its rank's `scratch_chunks` is 0"
                yield plan.error("load", message, operation)
            for peer in span.ranks:
                if halves_differ and span.place != LOCAL and counts[peer] != own:
                    message = (
                        f"{operation} takes the double scratch of rank {peer} to be halved like "
                        f"its own, of {plural(own, 'chunk')}, but it has {counts[peer]:,}"
                    )
                    yield plan.error("load", message, operation)
