"""The sizes at which the boundaries of `tbg_info` slices fall in each order that they can.

A span is cut in alignment units, and its first slices take the remainder. That moves a boundary by
up to a quarter as many units as there are slices, so at some sizes it passes one of another cut.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from msl.backends.mscclpp.plan import ExecutionPlan
from msl.ir.collectives import INPUT, OUTPUT, SCRATCH

_MAX_COMPARISONS = 50_000_000
"""Sizes times pairs of boundaries. It bounds the time and the memory of the search."""


class TooManyCutsError(Exception):
    """A plan cuts the same bytes in so many ways that their orders cannot all be listed."""


class _Boundary(NamedTuple):
    """Where slice `number` of `slices` begins, in a span of `chunks` chunks."""

    chunks: int
    number: int
    slices: int


def slice_start(units: int, number: int, slices: int) -> int:
    """The first unit of a slice; the first slices take the remainder."""
    quotient, remainder = divmod(units, slices)
    return number * quotient + min(number, remainder)


def slicing_sizes(plan: ExecutionPlan, smallest: int, largest: int) -> list[int]:
    """The smallest size, and enough others to show every two boundaries in each of their orders.

    All sizes are those of a chunk, in alignment units.
    """
    if all(operation.slice_count == 1 for operation in plan.operations):
        return [smallest]
    shapes = {
        (span.first_chunk, span.chunks, operation.slice_index, operation.slice_count)
        for operation in plan.operations
        for span, _ in operation.operands
        if span.chunks
    }
    filled = max([smallest, *(-(-slices // chunks) for _, chunks, _, slices in shapes)])
    if filled >= largest or _is_cut_alike_everywhere(plan):
        return sorted({smallest, min(filled, largest)})

    # Chunks that no span ever separates count as one here.
    counts = {count for gpu in plan.gpus for count in gpu.chunks[:SCRATCH]}
    grain = math.gcd(*counts, *{number for shape in shapes for number in shape[:2]})
    cuts = [_Boundary(1, 0, 1)]  # stands for every boundary between chunks
    cuts += sorted(
        {
            _Boundary(chunks // grain, number, slices)
            for _, chunks, index, slices in shapes
            for number in (index, index + 1)
            if 0 < number < slices and chunks // grain % slices
        }
    )
    last = min(largest, max(filled, _settled_size(cuts) // grain + 1) + _longest_period(cuts))
    if (last - filled + 1) * len(cuts) ** 2 > _MAX_COMPARISONS:
        raise TooManyCutsError
    candidates = range(filled, last + 1)
    chosen = _covering(cuts, [units * grain for units in candidates])
    return sorted({smallest, *(candidates[index] for index in chosen)})


def _is_cut_alike_everywhere(plan: ExecutionPlan) -> bool:
    """Whether spans that share a byte, or an operation, always have the same length and slices.

    Boundaries of different cuts then never meet, whatever the size.
    """
    ranges: dict[tuple[int, int], set[tuple[int, int, int, bool]]] = defaultdict(set)
    for operation in plan.operations:
        sources = operation.sources[: len(operation.source_roles)]
        is_misread = operation.name == "get" or (
            operation.name in ("put", "pws", "pwsf", "ppkt")
            and len({s.buffer for s in sources}) > 1
        )
        if is_misread or len({span.chunks for span, _ in operation.operands}) > 1:
            return False
        for span, role in operation.operands:
            scale = 2 if role.holds_packets else 1
            start, stop = scale * span.first_chunk, scale * (span.first_chunk + span.chunks)
            for rank in span.ranks:
                ranges[rank, span.buffer].add((start, stop, operation.slice_count, scale == 2))
    if plan.inplace and {INPUT, OUTPUT} <= {buffer for _, buffer in ranges}:
        return False  # the two overlap
    return all(
        earlier[1] <= later[0]
        for own in ranges.values()
        for earlier, later in pairwise(sorted(own))
    )


def _settled_size(cuts: Sequence[_Boundary]) -> int:
    """The units in a chunk from which no remainder closes the gap between two boundaries."""
    places = sorted({Fraction(cut.chunks * cut.number, cut.slices) % 1 for cut in cuts} | {1})
    smallest_gap = min(later - earlier for earlier, later in pairwise(places))
    return math.ceil(Fraction(max(cut.slices for cut in cuts), 4) / smallest_gap)


def _longest_period(cuts: Sequence[_Boundary]) -> int:
    """The sizes after which the remainders of any two cuts repeat."""
    counts = {cut.slices for cut in cuts}
    return max(math.lcm(one, other) for one in counts for other in counts)


def _covering(cuts: Sequence[_Boundary], sizes: Sequence[int]) -> list[int]:
    """Positions in `sizes` that together show each order of each pair: a greedy set cover."""
    units = np.array(sizes)[:, None]
    chunks, number, slices = np.array(cuts).T
    quotient, remainder = np.divmod(chunks * units, slices)
    starts = number * quotient + np.minimum(number, remainder)
    first, second = np.triu_indices(len(cuts), 1)
    # Spans may begin any number of chunks apart. Twice the gap in chunks is rounded to an odd
    # number unless the gap is whole, which gives the order for all of those at once.
    orders = np.empty((len(sizes), len(first)), dtype=np.int32)
    for row, (size, start) in enumerate(zip(sizes, starts, strict=True)):
        whole, rest = np.divmod(start[first] - start[second], size)
        orders[row] = 2 * whole + (rest > 0)
    chosen: list[int] = []
    is_new = np.ones(orders.shape, dtype=bool)
    while not chosen or is_new.any():
        chosen.append(int(is_new.sum(axis=1).argmax()))
        is_new &= orders != orders[chosen[-1]]
    return chosen
