"""Moves writes that the caller would not allow into scratch.

Scripts use an out-of-place input, or a buffer that only the root passes, as staging space:

    0:input[0] += 1:input[0]            0:scratch[0] = 0:input[0] + 1:input[0]
    0:output[0] = 0:input[0]     ->     0:output[0] = 0:scratch[0]
"""

import numpy as np

from msl.diagnostics import Diagnostic, plural, warning
from msl.ir.collectives import INPUT, OUTPUT, SCRATCH, Collective
from msl.ir.columns import Flags, Ints, changes, expand, filled
from msl.ir.trace import Moves, Sites, range_name


def stage_borrowed_chunks(
    moves: Moves, sites: Sites, collective: Collective
) -> tuple[Moves, list[Diagnostic]]:
    """Redirects each write that the caller would not allow, and the later reads of that chunk.

    Returns the new moves, and a warning if there was any such write.
    """
    low, high = _writable_ranges(collective)
    buffer_of_rank = moves.dst_buffer, moves.dst_rank
    borrows = (moves.dst_offset < low[buffer_of_rank]) | (
        moves.dst_offset + moves.count > high[buffer_of_rank]
    )
    if not borrows.any():
        return moves, []

    move, position = expand(moves.count)
    each = moves.take(move)
    width = collective.largest_buffer
    shadow_start = moves.scratch_sizes(collective.ranks)

    def slot(rank: Ints, buffer: Ints, offset: Ints) -> Ints:
        return np.where(buffer == SCRATCH, -1, (rank * 2 + buffer) * width + offset + position)

    written = each.dst_offset + position
    buffer_of_rank = each.dst_buffer, each.dst_rank
    dst_moved = (written < low[buffer_of_rank]) | (written >= high[buffer_of_rank])
    moved_after = filled(collective.ranks * 2 * width + 1, len(moves))
    dst_slot = slot(each.dst_rank, each.dst_buffer, each.dst_offset)
    np.minimum.at(moved_after, dst_slot[dst_moved], move[dst_moved])
    src_moved = moved_after[slot(each.src_rank, each.src_buffer, each.src_offset)] < move
    base_slot = slot(each.dst_rank, each.base_buffer, each.base_offset)
    base_moved = np.where(each.reduces, moved_after[base_slot] < move, dst_moved)

    def address(moved: Flags, rank: Ints, buffer: Ints, offset: Ints) -> tuple[Ints, Ints]:
        shift = np.where(moved, shadow_start[rank] + buffer * width, 0)
        return np.where(moved, SCRATCH, buffer), offset + position + shift

    src = address(src_moved, each.src_rank, each.src_buffer, each.src_offset)
    dst = address(dst_moved, each.dst_rank, each.dst_buffer, each.dst_offset)
    base = address(base_moved, each.dst_rank, each.base_buffer, each.base_offset)
    starts = np.flatnonzero(changes(move, src[0], dst[0], base[0]))
    staged = each.replace(
        src_buffer=src[0], src_offset=src[1],
        dst_buffer=dst[0], dst_offset=dst[1],
        base_buffer=base[0], base_offset=base[1],
    ).take(starts)  # fmt: skip
    staged = staged.replace(count=np.diff(starts, append=len(move)))
    return staged, [_staging_warning(moves, sites, collective, np.flatnonzero(borrows))]


def _writable_ranges(collective: Collective) -> tuple[Ints, Ints]:
    """By buffer and rank, the first chunk that may be written and the one after the last."""
    low = np.zeros((3, collective.ranks), dtype=np.int64)
    high = np.zeros_like(low)
    high[SCRATCH] = np.iinfo(np.int64).max
    for rank in range(collective.ranks):
        for buffer in (INPUT, OUTPUT) if collective.inplace else (OUTPUT,):
            storage, offset = collective.window(rank, buffer)
            size = collective.size(rank, buffer) if collective.provides(rank, buffer) else 0
            if size > high[storage, rank] - low[storage, rank]:
                low[storage, rank], high[storage, rank] = offset, offset + size
    return low, high


def _staging_warning(moves: Moves, sites: Sites, collective: Collective, rows: Ints) -> Diagnostic:
    first = rows[0]
    rank, buffer = int(moves.dst_rank[first]), int(moves.dst_buffer[first])
    place = range_name(buffer, int(moves.dst_offset[first]), int(moves.count[first]))
    reason = "an out-of-place call must leave its input alone"
    if not collective.provides(rank, buffer):
        reason = "the caller passes no such buffer on this rank"
    return warning(
        "staged-write",
        f"rank {rank} {place} is written, but {reason}",
        sites[moves.statement[first]],
        f"{plural(len(rows), 'such write')} moved to scratch; the result is the same",
    )
