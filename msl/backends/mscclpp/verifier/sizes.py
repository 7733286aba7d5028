"""The few sizes that stand for all that a plan admits.

Every address is a multiple of the chunk size, so one size would do, but for three things:

- `tbg_info` cuts a span in alignment units. A slice can be empty, and two cuts that coincide when
  everything divides can fall either way round when it does not.
- A pipeline makes more passes as the size grows.
- Under `reuse_resources`, a scratch chunk has a fixed share, in which a pipeline wraps round.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import NamedTuple

from msl.backends.mscclpp import limits
from msl.backends.mscclpp.plan import WAITS, ExecutionPlan, Operation, SyncCounter
from msl.ir.collectives import SCRATCH

_REMAINDERS_TRIED = 128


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


class _Cut(NamedTuple):
    """Where slice `number` of `slices` begins, in a span of `chunks` chunks."""

    chunks: int
    number: int
    slices: int


def slice_start(units: int, number: int, slices: int) -> int:
    """The first unit of a slice; the first slices take the remainder."""
    quotient, remainder = divmod(units, slices)
    return number * quotient + min(number, remainder)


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
    sizes = [[Size(chunk_bytes)] for chunk_bytes in _slicing_sizes(plan, admitted)]
    wrapping = _wrapping_sizes(plan, admitted)
    if plan.pipelines:
        passing = _pass_sizes(plan, admitted, is_wrapped=bool(wrapping))
        sizes += ([Size(admitted.clamp(chunk_bytes))] for chunk_bytes in passing)
    sizes += wrapping
    if plan.reuse_resources:
        sizes += ([Size(chunk_bytes)] for chunk_bytes in _overflowing_sizes(plan, admitted))
    return list(dict.fromkeys(map(tuple, sizes)))


def _aligned(plan: ExecutionPlan, size: int) -> int:
    return -(-size // plan.alignment) * plan.alignment


def _slicing_sizes(plan: ExecutionPlan, admitted: ChunkRange) -> list[int]:
    """The smallest size, and enough others to show each way in which two cuts can fall."""
    if all(operation.slice_count == 1 for operation in plan.operations):
        return [admitted.smallest]
    shapes = {
        (span.first_chunk, span.chunks, operation.slice_index, operation.slice_count)
        for operation in plan.operations
        for span, _ in operation.operands
    }
    # Chunks that no span ever separates count as one here.
    counts = {count for gpu in plan.gpus for count in gpu.chunks[:SCRATCH]}
    grain = math.gcd(*counts, *{number for shape in shapes for number in shape[:2]})
    cuts = {
        _Cut(chunks // grain, number, slices)
        for _, chunks, index, slices in shapes
        for number in (index, index + 1)
        if chunks // grain % slices
    }
    smallest, largest = (size // plan.alignment for size in admitted)
    filled = max([smallest, *(-(-cut.slices // (cut.chunks * grain)) for cut in cuts)])
    period = math.lcm(*{cut.slices for cut in cuts})
    even = -(-filled // period) * period
    nearby = range(filled, filled + min(period, _REMAINDERS_TRIED))
    candidates = [units for units in (even, *nearby) if units <= largest] or [largest]
    pairs = _coinciding_cuts(cuts)
    outcomes = {units: _cut_orders(pairs, units * grain) for units in candidates}
    chosen = [smallest]
    seen = outcomes.get(smallest, set())
    while True:
        best = max(candidates, key=lambda units: len(outcomes[units] - seen))
        if outcomes[best] <= seen and chosen[-1] >= min(filled, largest):
            return sorted(units * plan.alignment for units in chosen)
        chosen.append(best)
        seen = seen | outcomes[best]


def _coinciding_cuts(cuts: Iterable[_Cut]) -> list[tuple[_Cut, _Cut]]:
    """Pairs of cuts that fall at the same place in their chunks when everything divides."""
    groups: dict[Fraction, list[_Cut]] = defaultdict(list)
    groups[Fraction(0)].append(_Cut(1, 0, 1))
    for cut in sorted(cuts):
        if 0 < cut.number < cut.slices:
            groups[Fraction(cut.chunks * cut.number, cut.slices) % 1].append(cut)
    nearest = 8  # keeps the work linear in a plan with very many kinds of slice
    return [
        (other, cut)
        for group in groups.values()
        for index, cut in enumerate(group)
        for other in group[max(index - nearest, 0) : index]
    ]


def _cut_orders(pairs: list[tuple[_Cut, _Cut]], units: int) -> set[tuple[int, bool, bool]]:
    """For each pair, which cut comes first when a chunk has `units` alignment units."""

    def within_chunk(cut: _Cut) -> int:
        whole_chunks = cut.chunks * cut.number // cut.slices
        return slice_start(cut.chunks * units, cut.number, cut.slices) - whole_chunks * units

    gaps = (within_chunk(first) - within_chunk(second) for first, second in pairs)
    return {(index, gap < 0, gap > 0) for index, gap in enumerate(gaps)}


def _pass_sizes(plan: ExecutionPlan, admitted: ChunkRange, is_wrapped: bool) -> Iterator[int]:
    """Sizes at which pipelines make several passes, the last of them short."""
    paces = {Fraction(p.unit_size, p.pipeline_chunks) for p in plan.pipelines if p.pipeline_chunks}
    if len(paces) > 1:  # one pipeline then begins a pass before another does
        for pace in sorted(paces):
            boundary = math.floor(math.ceil(admitted.smallest / pace) * pace)
            yield _aligned(plan, boundary + 1)
    credits = max(_credits(plan, admitted), default=0)
    if credits or not (is_wrapped and _pipelines_are_uniform(plan)):
        unit = max(pipeline.unit_size for pipeline in plan.pipelines)
        yield max(_aligned(plan, (credits + 2) * unit), admitted.smallest) + plan.alignment


def _credits(plan: ExecutionPlan, admitted: ChunkRange) -> list[int]:
    """For each counter that a pipeline waits on, the count that comes from outside any pipeline."""
    raised: Counter[SyncCounter] = Counter()
    for block in plan.threadblocks:
        for operation in block.operations:
            if operation.raises_counters:
                raised.update(operation.counters)
    waits: Counter[SyncCounter] = Counter()
    for pipeline in plan.pipelines:
        for operation in pipeline.body:
            if operation.name in WAITS:
                waits.update(
                    dict.fromkeys(operation.counters, pass_count(pipeline, admitted.largest))
                )
    credits = ((plan.initial_count(counter) + raised[counter], waits[counter]) for counter in waits)
    return [count for count, taken in credits if count < taken]  # the others never run out


def _pipelines_are_uniform(plan: ExecutionPlan) -> bool:
    """Whether all data moves in pipelines, in unsliced spans of one chunk."""
    if any(op.source_roles for block in plan.threadblocks for op in block.operations):
        return False
    return all(pipeline.pipeline_chunks == 1 for pipeline in plan.pipelines) and all(
        span.chunks == operation.slice_count == 1
        for operation in plan.operations
        for span, _ in operation.operands
    )


def _wrapping_sizes(plan: ExecutionPlan, admitted: ChunkRange) -> list[list[Size]]:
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
    longest_lead = sum(_credits(plan, admitted)) + len(plan.threadblocks)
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
    for gpu in plan.gpus:
        share = scratch_share(plan, gpu.rank)
        filling = min(admitted.largest, share)
        farthest_chunk = 0
        is_outside_pipelines = False
        for block in gpu.threadblocks:
            for operation in block.flattened():
                for span, role in operation.operands:
                    if span.buffer == SCRATCH:
                        end = (span.first_chunk + span.chunks) * (2 if role.holds_packets else 1)
                        farthest_chunk = max(farthest_chunk, end)
                        is_outside_pipelines |= role.holds_packets or not operation.is_repeated
        if farthest_chunk * filling > scratch_capacity(plan, gpu.rank, filling):
            yield admitted.clamp(filling)
        if is_outside_pipelines and admitted.largest > share:
            yield admitted.largest
