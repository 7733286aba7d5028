"""The note on a compiled plan: which calls it accepts, and how to run it."""

import os
import shlex
from collections.abc import Iterator, Sequence

from msl.backends.executable import Signature
from msl.backends.findings import Finding
from msl.backends.mscclpp.kernel import TYPES
from msl.backends.mscclpp.limits import DIVIDED_SCRATCH_BYTES
from msl.backends.mscclpp.plan import PORT, ExecutionPlan
from msl.diagnostics import plural
from msl.ir.collectives import SCRATCH
from msl.support.units import format_size

_TIMED_COLLECTIVES = "allreduce", "allgather", "reducescatter", "alltoall"
"""Those that MSCCL++'s executor test and `PlanCommunicator` both know."""


def plan_note(
    plan: ExecutionPlan, signature: Signature, conditions: Sequence[Finding], path: str | None
) -> str:
    """Every condition is spelled out, because the executor checks little but the size."""
    blocks = max(len(gpu.threadblocks) for gpu in plan.gpus)
    longest = max(len(list(block.flattened())) for block in plan.threadblocks)
    sizes = f"{format_size(signature.min_bytes)} to {format_size(signature.max_bytes or 0)}"
    lines = [
        f"wrote {plan.name!r} for mscclpp, verified: {_form(plan)}, "
        f"up to {plural(longest, 'operation')} in a threadblock",
        f"needs {plural(blocks, 'free multiprocessor')} on a GPU, one for each threadblock",
        f"accepts {plan.collective} on {plural(plan.ranks, 'rank')} {_nodes(plan)}, "
        f"{'in' if plan.inplace else 'out of'} place, {sizes}, in multiples of "
        f"{signature.chunks * plan.alignment:,} bytes; the executor throws at any other size",
        *_how_to_go_larger(plan, signature),
        f"takes {', '.join(TYPES[:-1])} and {TYPES[-1]}, at addresses aligned to 16 bytes",
        *_conditions(plan, signature, conditions),
        *_how_to_run(plan, signature, path),
    ]
    return "\n  ".join(lines)


def _form(plan: ExecutionPlan) -> str:
    if plan.uses_packets:
        return "packets"
    form = "staged through scratch" if plan.reuse_resources else "zero copy"
    if any(gpu.switch_groups for gpu in plan.gpus):
        form += " on the switch"
    return f"{form}, in a pipeline" if plan.pipelines else form


def _nodes(plan: ExecutionPlan) -> str:
    if not any(operation.channel_type == PORT for operation in plan.operations):
        return "in one node"
    pairs = plan.memory_peers
    sizes = (size for size in range(1, plan.ranks + 1) if plan.ranks % size == 0)
    per_node = next(size for size in sizes if all(a // size == b // size for a, b in pairs))
    return f"in nodes of {per_node}"


def _how_to_go_larger(plan: ExecutionPlan, signature: Signature) -> Iterator[str]:
    """Advice for a staged plan whose bound, which is rounded to 1 MiB, comes from its scratch."""
    if plan.uses_packets or plan.pipelines or not plan.reuse_resources:
        return
    chunk_bytes = ((signature.max_bytes or 0) + (1 << 20)) // signature.chunks
    if chunk_bytes * plan.gpus[0].chunks[SCRATCH] > DIVIDED_SCRATCH_BYTES:
        yield "scratch holds no larger call; a larger --max-bytes gives a pipeline of more chunks"


def _conditions(
    plan: ExecutionPlan, signature: Signature, conditions: Sequence[Finding]
) -> Iterator[str]:
    if signature.collective in ("allreduce", "reduce_scatter", "custom"):
        yield "sum only: the executor ignores the operator, so a max or an average gets a sum"
        yield (
            "outside the switch, float16 sums stop at 65504, and a NaN turns into -65504 "
            "(-inf in bfloat16), which can hide an overflow from a loss scaler"
        )
    if plan.reuse_resources:
        yield "safe on any tensors: new buffers in each call, at any offset in their allocations"
        yield "the first call at each new size and offset is slow, as it parses the file again"
        others = "staged" if plan.uses_packets else "packet"
        yield f"must not share an Executor, and so its scratch, with {others} plans"
    for condition in conditions:
        if condition.code != "resident-threadblocks":
            yield condition.diagnostic.message
    if not any(condition.code == "cuda-graph" for condition in conditions):
        yield "a CUDA graph may hold any number of its calls, once each size has been called"


def _how_to_run(plan: ExecutionPlan, signature: Signature, path: str | None) -> Iterator[str]:
    file = os.path.abspath(path) if path else "FILE"
    if plan.collective not in _TIMED_COLLECTIVES:
        yield f"run with mscclpp.Executor.execute and mscclpp.ExecutionPlan({file!r}, rank)"
        return
    if plan.reuse_resources:
        yield f"run from PyTorch with msl.distributed.PlanCommunicator([{file!r}])"
        if plan.collective == "reducescatter" and plan.inplace:
            yield "that copies the input first; compile with --no-inplace to avoid the copy"
    else:
        yield f"run with mscclpp.Executor.execute and mscclpp.ExecutionPlan({file!r}, rank)"
    multiple = signature.chunks * plan.alignment
    size = max(signature.min_bytes, min(signature.max_bytes or 0, 1 << 20) // multiple * multiple)
    command = (
        f"mpirun -np {plan.ranks} python3 python/test/executor_test.py -path {shlex.quote(file)}"
    )
    command += f" --size {size} --in_place" if plan.inplace else f" --size {size}"
    yield f"time it, in MSCCL++'s checkout, with {command}"
