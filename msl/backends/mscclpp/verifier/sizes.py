"""The few sizes that stand for all that a plan admits.

Every address is a multiple of the chunk size, so one size would do, but for three things:

- `tbg_info` cuts a span in alignment units. A slice can be empty, and the boundaries of two cuts
  can fall either way round (see `slices`).
- A pipeline makes more passes as the size grows.
- Under `reuse_resources`, a scratch chunk has a fixed share, in which a pipeline wraps round.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from fractions import Fraction
from itertools import combinations, islice, permutations
from typing import NamedTuple

from msl.backends.mscclpp import limits
from msl.backends.mscclpp.plan import WAITS, ExecutionPlan, Operation, SyncCounter
from msl.backends.mscclpp.verifier.slices import slicing_sizes
from msl.ir.collectives import SCRATCH


class ChunkRange(NamedTuple):
    """The smallest and the largest chunk, in bytes, of the calls that a plan admits."""

    smallest: int
    largest: int

    def clamp(self, chunk_bytes: int) -> int:
        return max(self.smallest, min(chunk_bytes, self.largest))


class Size(NamedTuple):
    """A call's size. With `share`, a model of a larger call, whose scratch wraps sooner."""

    chunk_bytes: int
    share: int | None = None
    is_conclusive: bool = True
    """Whether a fault at this size is a fault of the plan, and not only of a model too small."""


def pass_count(pipeline: Operation, chunk_bytes: int) -> int:
    return -(-pipeline.pipeline_chunks * chunk_bytes // pipeline.unit_size)


def scratch_share(plan: ExecutionPlan, rank: int) -> int:
    chunks = plan.gpus[rank].chunks[SCRATCH]
    return limits.scratch_share(chunks, plan.double_scratch, plan.alignment)


def scratch_capacity(plan: ExecutionPlan, rank: int, chunk_bytes: int) -> int:
    """The bytes of scratch that one call can count on; with double scratch, one half."""
    if plan.reuse_resources:
        return limits.SHARED_SCRATCH_BYTES // (2 if plan.double_scratch else 1)
    return plan.gpus[rank].chunks[SCRATCH] * chunk_bytes * (2 if plan.protocol == "LL" else 1)


def admitted_chunks(plan: ExecutionPlan) -> ChunkRange:
    """The calls in the plan's size range whose buffers, scratch too, are all below 4 GiB."""
    smallest, largest = 1, limits.ADDRESSABLE_BYTES
    for gpu in plan.gpus:
        multiple = max(plan.message_chunks(gpu.rank), 1) * plan.alignment
        chunks = max(*gpu.chunks[:SCRATCH], 1)
        if not plan.reuse_resources:
            halves = 2 if plan.double_scratch else 1
            chunks = max(chunks, halves * scratch_capacity(plan, gpu.rank, 1))
        addressable = (limits.ADDRESSABLE_BYTES - 1) // (chunks * plan.alignment)
        smallest = max(smallest, -(-plan.min_message_size // multiple))
        largest = min(largest, plan.max_message_size // multiple, addressable)
    return ChunkRange(smallest * plan.alignment, largest * plan.alignment)


def representative_sizes(plan: ExecutionPlan, admitted: ChunkRange) -> list[tuple[Size, ...]]:
    """The sizes to verify, beginning with the smallest.

    Each is a series of ever larger models that ends in a real size. If one has no fault, the rest
    have none: a larger share only puts more passes between two uses of the same bytes.
    """
    smallest, largest = (chunk_bytes // plan.alignment for chunk_bytes in admitted)
    sizes = [[Size(units * plan.alignment)] for units in slicing_sizes(plan, smallest, largest)]
    credits = _credits(plan, admitted) if plan.pipelines else []
    wrapping = _wrapping_sizes(plan, admitted, sum(credits))
    if plan.pipelines:
        passing = [
            *_pass_sizes(plan, admitted, max(credits, default=0), is_wrapped=bool(wrapping)),
            *_mismatch_sizes(plan, admitted),
        ]
        sizes += ([Size(admitted.clamp(chunk_bytes))] for chunk_bytes in passing)
    sizes += wrapping
    if plan.reuse_resources:
        sizes += ([Size(chunk_bytes)] for chunk_bytes in _overflowing_sizes(plan, admitted))
        sizes += ([Size(chunk_bytes)] for chunk_bytes in _drifting_sizes(plan, admitted))
    return list(dict.fromkeys(map(tuple, sizes)))


def _aligned(plan: ExecutionPlan, size: int) -> int:
    return -(-size // plan.alignment) * plan.alignment


def _pass_sizes(
    plan: ExecutionPlan, admitted: ChunkRange, credits: int, is_wrapped: bool
) -> Iterator[int]:
    """Sizes at which pipelines make several passes, the last of them short."""
    shapes = {(pipeline.unit_size, pipeline.pipeline_chunks) for pipeline in plan.pipelines}
    paces = {Fraction(unit, chunks) for unit, chunks in shapes if chunks}
    if len(paces) > 1:
        for pace in sorted(paces):
            yield from islice(_pass_starts(plan, pace, admitted), 1)
        # Nearly equal paces begin their first passes together, and part only later.
        for pace, other in permutations(sorted(paces), 2):
            alone = (
                size
                for size in _pass_starts(plan, pace, admitted)
                if math.ceil(size / other) == math.ceil((size - plan.alignment) / other)
            )
            yield from islice(alone, 1)
    if credits or not (is_wrapped and _pipelines_are_uniform(plan)):
        unit = max(pipeline.unit_size for pipeline in plan.pipelines)
        yield max(_aligned(plan, (credits + 2) * unit), admitted.smallest) + plan.alignment


def _pass_starts(plan: ExecutionPlan, pace: Fraction, admitted: ChunkRange) -> Iterator[int]:
    """The sizes at which a pipeline makes one more pass, if a pass covers `pace` of a chunk."""
    for passes in range(math.ceil(admitted.smallest / pace), math.ceil(admitted.largest / pace)):
        yield _aligned(plan, math.floor(passes * pace) + 1)


def _mismatch_sizes(plan: ExecutionPlan, admitted: ChunkRange) -> Iterator[int]:
    """Sizes that show a slice which is longer or shorter than its pipeline's passes allow for.

    A longer one loses its tail when the last pass is full. A shorter one ends before the last pass
    begins when that pass is nearly empty.
    """
    mismatches = {
        (pipeline.unit_size, pipeline.pipeline_chunks, Fraction(span.chunks, op.slice_count))
        for pipeline in plan.pipelines
        for op in pipeline.body
        for span, _ in op.operands
        if pipeline.pipeline_chunks and span.chunks != pipeline.pipeline_chunks * op.slice_count
    }
    for unit, chunks, length in sorted(mismatches):
        # Rounding to alignment units hides the difference until enough passes have added it up.
        rounding = (chunks + length + 2) * plan.alignment
        passes_to_show = math.ceil(rounding / (abs(length / chunks - 1) * unit))
        first, last = (-(-chunks * chunk_bytes // unit) for chunk_bytes in admitted)
        for passes in range(first, min(max(first, passes_to_show), last) + 1):
            full = passes * unit // (chunks * plan.alignment) * plan.alignment
            yield from (full, full + plan.alignment)


def _credits(plan: ExecutionPlan, admitted: ChunkRange) -> list[int]:
    """For each counter that a pipeline waits on, the count that comes from outside any pipeline."""
    raised = Counter(
        counter
        for block in plan.threadblocks
        for operation in block.operations
        if operation.raises_counters
        for counter in operation.counters
    )
    waits: dict[SyncCounter, int] = defaultdict(int)
    for pipeline in plan.pipelines:
        passes = pass_count(pipeline, admitted.largest)
        for operation in pipeline.body:
            if operation.name in WAITS:
                for counter in set(operation.counters):
                    waits[counter] += passes
    credits = ((plan.initial_count(c) + raised.get(c, 0), taken) for c, taken in waits.items())
    return [count for count, taken in credits if count < taken]  # the others never run out


def _pipelines_are_uniform(plan: ExecutionPlan) -> bool:
    """Whether all data moves in pipelines, in unsliced spans of one chunk."""
    if any(op.source_roles for block in plan.threadblocks for op in block.operations):
        return False
    return all(pipeline.pipeline_chunks == 1 for pipeline in plan.pipelines) and all(
        span.chunks == operation.slice_count == 1
        for operation in plan.unlike_data_operations
        for span, _ in operation.operands
    )


def _wrapping_sizes(plan: ExecutionPlan, admitted: ChunkRange, credits: int) -> list[list[Size]]:
    """Sizes at which a pipeline wraps round in its share of scratch."""
    pipelines = [
        pipeline
        for pipeline in plan.pipelines
        if any(span.buffer == SCRATCH for op in pipeline.body for span, _ in op.operands)
    ]
    if not plan.reuse_resources or not pipelines:
        return []
    shares = {scratch_share(plan, pipeline.rank) for pipeline in pipelines}
    unit = math.lcm(plan.alignment, *{pipeline.unit_size for pipeline in plan.pipelines})
    longest = max(pipeline.pipeline_chunks for pipeline in pipelines)
    overshoot = _aligned(plan, max(pipeline.unit_size for pipeline in pipelines)) + plan.alignment
    # A lead that is bounded at all is at most a pass for each credit and each threadblock.
    longest_lead = credits + len(plan.threadblocks)
    sizes = []
    for share in sorted(shares):
        model_shares = []
        if len(shares) == 1 and share % unit == 0:
            model = 2 * unit
            while model < share:
                model_shares.append(model)
                model *= 2
        # A span of several chunks wraps even while each chunk fits its share.
        extras = [0] if longest > 1 and longest * admitted.largest > share else []
        if admitted.largest > share:
            extras.append(overshoot)
        for extra in extras:
            models = [
                Size(model + extra, model, model > longest_lead * unit) for model in model_shares
            ]
            sizes.append([*models, Size(admitted.clamp(share + extra))])
    return sizes


def _overflowing_sizes(plan: ExecutionPlan, admitted: ChunkRange) -> Iterator[int]:
    """Sizes at which a span passes the end of the shared scratch, or outgrows its share."""
    farthest_chunk, is_outside_pipelines = [0] * plan.ranks, [False] * plan.ranks
    for operation in plan.unlike_data_operations:
        rank = operation.rank
        for span, role in operation.operands:
            if span.buffer == SCRATCH:
                end = (span.first_chunk + span.chunks) * (2 if role.holds_packets else 1)
                if end > farthest_chunk[rank]:
                    farthest_chunk[rank] = end
                if role.holds_packets or not operation.is_repeated:
                    is_outside_pipelines[rank] = True
    for rank in range(plan.ranks):
        share = scratch_share(plan, rank)
        filling = min(admitted.largest, share)
        if farthest_chunk[rank] * filling > scratch_capacity(plan, rank, filling):
            yield admitted.clamp(filling)
        if is_outside_pipelines[rank] and admitted.largest > share:
            yield admitted.largest


def _drifting_sizes(plan: ExecutionPlan, admitted: ChunkRange) -> Iterator[int]:
    """Sizes at which a pipeline's slice of scratch has drifted off the end, or onto another span.

    Once chunks outgrow their share, a span stays where it is, but the offset of a slice within it
    goes on growing.
    """
    if not any(op.slice_index for pipeline in plan.pipelines for op in pipeline.body):
        return
    slices = {
        (op.rank, span.first_chunk, span.chunks * op.slice_index, op.slice_count)
        for pipeline in plan.pipelines
        for op in pipeline.body
        for span, _ in op.operands
        if span.buffer == SCRATCH
    }
    places: dict[int, set[tuple[int, Fraction]]] = defaultdict(set)
    for rank, first, chunks_before, count in slices:
        places[scratch_share(plan, rank)].add((first, Fraction(chunks_before, count)))
    for share, spans in sorted(places.items()):
        if admitted.largest <= share or not any(drift for _, drift in spans):
            continue
        yield admitted.largest
        for (first, drift), (later, other_drift) in combinations(sorted(spans), 2):
            if drift > other_drift:
                meeting = math.ceil((later - first) * share / (drift - other_drift))
                yield admitted.clamp(_aligned(plan, max(meeting, share)))
