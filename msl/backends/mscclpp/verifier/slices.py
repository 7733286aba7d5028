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

from msl.backends.mscclpp.plan import PACKET_OPERATIONS, ExecutionPlan
from msl.ir.collectives import INPUT, OUTPUT, SCRATCH
from msl.ir.columns import Ints, ints

_MAX_COMPARISONS = 50_000_000
"""Sizes times pairs of boundaries or slices. It bounds the time and the memory of the search."""
_MAX_SIZES_WITH_EMPTY_SLICES = 256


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
    """Sizes that show every two boundaries in each order, and every two slices that can overlap.

    Each size at which a slice is empty is among them, and so are those that `_shortening_sizes`
    asks for. Sizes are a chunk's, in alignment units.
    """
    if all(operation.slice_count == 1 for operation in plan.operations):
        return [smallest]
    sizes = _boundary_sizes(plan, smallest, largest)
    for slices in _slices_that_share_threads(plan):
        sizes += _shortening_sizes(slices, sizes, smallest, largest)
    return sorted(sizes)


def _slices_that_share_threads(plan: ExecutionPlan) -> list[list[_Boundary]]:
    """The groups of unlike slices that threadblocks join, by moving packets in several of them."""
    of_blocks = (
        {
            (span.chunks, operation.slice_index, operation.slice_count)
            for operation in block.flattened()
            if operation.name in PACKET_OPERATIONS
            for span, _ in operation.operands
        }
        for block in (plan.threadblocks if plan.uses_packets else ())
    )
    groups: list[frozenset[tuple[int, int, int]]] = []
    for joined in dict.fromkeys(frozenset(own) for own in of_blocks if len(own) > 1):
        met = [group for group in groups if group & joined]
        groups = [*(group for group in groups if not group & joined), joined.union(*met)]
    return [sorted(map(_Boundary._make, group)) for group in groups]


def _shortening_sizes(
    slices: Sequence[_Boundary], chosen: Sequence[int], smallest: int, largest: int
) -> list[int]:
    """Further sizes, until each slice has been shorter than each other one, if it ever is.

    A packet orders only the thread that writes it, so the packets of one slice vouch for all of
    another only while they are as many. Two slices differ within twice their period, or never.
    """
    last = min(largest, smallest + 2 * _longest_period(slices))
    if (len(chosen) + last - smallest) * len(slices) ** 2 > _MAX_COMPARISONS:
        raise TooManyCutsError
    sizes = [*chosen, *range(smallest, last + 1)]
    chunks, number, count = np.array(slices).T
    quotient, remainder = np.divmod(np.outer(sizes, chunks), count)
    lengths = quotient + (number < remainder)
    is_new = (lengths[:, :, None] < lengths[:, None, :]).reshape(len(sizes), -1)
    is_new &= ~is_new[: len(chosen)].any(axis=0)
    further = []
    while is_new.any():
        row = int(is_new.sum(axis=1).argmax())
        further.append(sizes[row])
        is_new &= ~is_new[row]
    return further


def _boundary_sizes(plan: ExecutionPlan, smallest: int, largest: int) -> list[int]:
    filled = max(smallest, plan.units_to_fill_slices)
    with_empty_slices = range(smallest, min(filled, largest + 1))
    if len(with_empty_slices) > _MAX_SIZES_WITH_EMPTY_SLICES:
        raise TooManyCutsError
    if filled > largest:
        return list(with_empty_slices)
    if _is_cut_alike_everywhere(plan):
        return [*with_empty_slices, filled]

    shapes = {
        (span.first_chunk, span.chunks, operation.slice_index, operation.slice_count)
        for operation in plan.operations
        for span, _ in operation.operands
        if span.chunks
    }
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
    slices = sorted(
        {_Boundary(chunks // grain, index, count) for _, chunks, index, count in shapes}
    )
    last = min(largest, max(filled, _settled_size(cuts) // grain + 1) + _longest_period(cuts))
    if (last - filled + 1) * (len(cuts) ** 2 + len(slices) ** 2) > _MAX_COMPARISONS:
        raise TooManyCutsError
    candidates = range(filled, last + 1)
    chosen = _covering(np.array([_orders(cuts, slices, units * grain) for units in candidates]))
    return sorted({smallest, *with_empty_slices, *(candidates[index] for index in chosen)})


def _is_cut_alike_everywhere(plan: ExecutionPlan) -> bool:
    """Whether spans that share a byte, or an operation, always have the same length and slices.

    Boundaries of different cuts then never meet, whatever the size. An uncut span has no boundary
    of its own, unless a pipeline cuts it into passes. But it carries those in its source to its
    destination, so it may share bytes with a cut one only if the plan has a single way to cut.
    """
    ranges: dict[tuple[int, int], set[tuple[int, int, int, bool]]] = defaultdict(set)
    for operation in plan.unlike_data_operations:
        if operation.name == "get":  # it is misread, as is a put from several buffers
            return False
        if operation.name in ("put", "pws", "pwsf", "ppkt"):
            sources = operation.sources[: len(operation.source_roles)]
            if len({span.buffer for span in sources}) > 1:
                return False
        chunks = operation.operands[0][0].chunks
        for span, role in operation.operands:
            if span.chunks != chunks:
                return False
            scale = 2 if role.holds_packets else 1
            start, stop = scale * span.first_chunk, scale * (span.first_chunk + span.chunks)
            for rank in span.ranks:
                ranges[rank, span.buffer].add((start, stop, operation.slice_count, scale == 2))
    if plan.inplace and {INPUT, OUTPUT} <= {buffer for _, buffer in ranges}:
        return False  # the two overlap
    slice_counts = {operation.slice_count for operation in plan.operations} - {1}
    admits_uncut = len(slice_counts) == 1 and not plan.pipelines
    return all(
        earlier[1] <= later[0] or (admits_uncut and earlier == (*later[:2], 1, later[3]))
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


def _orders(cuts: Sequence[_Boundary], slices: Sequence[_Boundary], units: int) -> Ints:
    """A number for how each two boundaries fall, and one for how each two slices overlap.

    A slice is given by its first boundary. Spans may begin any number of chunks apart, so each
    number describes all such shifts at once.
    """
    places = ints([slice_start(cut.chunks * units, cut.number, cut.slices) for cut in cuts])
    one, other = np.triu_indices(len(cuts), 1)
    whole_chunks, rest = np.divmod(places[one] - places[other], units)

    starts, stops = (
        ints([slice_start(chunks * units, index + end, count) for chunks, index, count in slices])
        for end in (0, 1)
    )
    one, other = np.triu_indices(len(slices), 1)
    first_shift = (starts[one] - stops[other]) // units + 1
    shifts = np.maximum((stops[one] - starts[other] - 1) // units + 1 - first_shift, 0)
    overlaps = np.where(shifts > 0, (first_shift << 32) + shifts, 0)
    return np.concatenate([2 * whole_chunks + (rest > 0), overlaps])


def _covering(orders: Ints) -> list[int]:
    """Rows that together hold each value of each column: a greedy set cover."""
    chosen: list[int] = []
    is_new = np.ones(orders.shape, dtype=bool)
    while not chosen or is_new.any():
        chosen.append(int(is_new.sum(axis=1).argmax()))
        is_new &= orders != orders[chosen[-1]]
    return chosen
