"""Lets one file serve in-place calls too, where the input and the output are one buffer."""

from dataclasses import replace

import numpy as np

from msl.ir import values
from msl.ir.collectives import INPUT, OUTPUT, SCRATCH, Collective
from msl.ir.columns import Ints, each_row, expand, grouped, offsets, sort_order
from msl.ir.custom import Tabulated
from msl.ir.trace import Trace
from msl.ir.values import Contents


def in_place_address(
    trace: Trace, rank: Ints, buffer: Ints, offset: Ints, scale: int = 1
) -> tuple[Ints, Ints]:
    """Returns where addresses lie in an in-place call, with each chunk cut into `scale`."""
    return stored_at(trace.collective.placed(True), rank, buffer, offset, scale)


def stored_at(
    collective: Collective, rank: Ints, buffer: Ints, offset: Ints, scale: int = 1
) -> tuple[Ints, Ints]:
    """The buffers and offsets that addresses stand for in a call of `collective`."""
    windows = np.array(
        [
            [collective.window(r, INPUT), collective.window(r, OUTPUT), (SCRATCH, 0)]
            for r in range(collective.ranks)
        ]
    )
    return windows[rank, buffer, 0], windows[rank, buffer, 1] * scale + offset


def for_inplace_too(trace: Trace) -> Trace:
    """Returns `trace`, marked to be scheduled for in-place calls as well.

    In place, copying a block to its own place in the output conflicts with every send of that
    block. Such copies are moved to the front, so that each send has one wait instead of the copy
    having many.
    """
    moves, width = trace.moves, trace.collective.largest_buffer
    src = in_place_address(trace, moves.src_rank, moves.src_buffer, moves.src_offset)
    dst = in_place_address(trace, moves.dst_rank, moves.dst_buffer, moves.dst_offset)
    goes_first = ~moves.remote & ~moves.reduces & (moves.src_buffer == INPUT) & (not trace.after)
    goes_first &= (src[0] == dst[0]) & (src[1] == dst[1])
    rows = np.flatnonzero(moves.dst_buffer == OUTPUT)
    owner, position = expand(moves.count[rows])
    writer = rows[owner]
    group, first = grouped(moves.dst_rank[writer] * width + moves.dst_offset[writer] + position)
    goes_first[writer[first[group] != np.arange(len(writer))]] = False
    return replace(trace, moves=moves.take(sort_order(~goes_first)), also_inplace=True)


def also_holds_in_place(trace: Trace) -> bool:
    """Whether an out-of-place trace also gives the right result when it runs in place."""
    collective, moves = trace.collective, trace.moves
    if collective.inplace or collective.name == "sendrecv" or isinstance(collective, Tabulated):
        return False
    width, ranks = collective.largest_buffer, range(collective.ranks)
    start = offsets(width + moves.scratch_sizes(collective.ranks))

    def slots(rank: Ints, buffer: Ints, offset: Ints) -> Ints:
        buffer, offset = in_place_address(trace, rank, buffer, offset)
        slot: Ints = start[rank] + np.where(buffer == SCRATCH, width, 0) + offset
        return slot

    src = slots(moves.src_rank, moves.src_buffer, moves.src_offset)
    dst = slots(moves.dst_rank, moves.dst_buffer, moves.dst_offset)
    base = slots(moves.dst_rank, moves.base_buffer, moves.base_offset)
    if any(((read != dst) & (abs(read - dst) < moves.count)).any() for read in (src, base)):
        return False

    def span(rank: int, buffer: int) -> slice:
        first = int(start[rank]) + collective.placed(True).window(rank, buffer)[1]
        return slice(first, first + collective.size(rank, buffer))

    memory: Contents = [None] * int(start[-1])
    for rank in ranks:
        memory[span(rank, INPUT)] = collective.starts_with(rank)
    columns = moves.reduces, src, base, dst, moves.count
    for reduces, read, addend, written, count in each_row(*columns):
        moved = memory[read : read + count]
        if reduces:
            moved = values.add_ranges(memory[addend : addend + count], moved)
        memory[written : written + count] = moved
    return not any(
        values.mismatches(collective.ends_with(r), memory[span(r, OUTPUT)]) for r in ranks
    )
