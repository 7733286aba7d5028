"""Whether an out-of-place program is also right when its input and output are one buffer."""

import numpy as np

from msl.ir import values
from msl.ir.collectives import INPUT, OUTPUT, SCRATCH
from msl.ir.columns import Ints, offsets
from msl.ir.custom import Tabulated
from msl.ir.trace import Trace
from msl.ir.values import Contents


def in_place_address(
    trace: Trace, rank: Ints, buffer: Ints, offset: Ints, scale: int = 1
) -> tuple[Ints, Ints]:
    """Where addresses lie in an in-place call, with each chunk cut into `scale`."""
    collective = trace.collective.placed(True)
    windows = np.array(
        [
            [collective.window(r, INPUT), collective.window(r, OUTPUT), (SCRATCH, 0)]
            for r in range(collective.ranks)
        ]
    )
    return windows[rank, buffer, 0], windows[rank, buffer, 1] * scale + offset


def also_holds_in_place(trace: Trace) -> bool:
    collective, moves = trace.collective, trace.moves
    if collective.inplace or collective.name == "sendrecv" or isinstance(collective, Tabulated):
        return False
    width, ranks = collective.largest_buffer, range(collective.ranks)
    start = offsets(width + moves.scratch_sizes(collective.ranks))

    def slots(rank: Ints, buffer: Ints, offset: Ints) -> Ints:
        buffer, offset = in_place_address(trace, rank, buffer, offset)
        slot: Ints = start[rank] + width * (buffer == SCRATCH) + offset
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
    for reduces, read, addend, written, count in zip(*(c.tolist() for c in columns), strict=True):
        moved = memory[read : read + count]
        if reduces:
            moved = values.add_ranges(memory[addend : addend + count], moved)
        memory[written : written + count] = moved
    return all(
        want is None or want == got
        for rank in ranks
        for want, got in zip(collective.ends_with(rank), memory[span(rank, OUTPUT)], strict=True)
    )
