"""Counts what any schedule of a trace must contain, however it is merged, fused and placed."""

from typing import NamedTuple

import numpy as np

from msl.backends.msccl.targets import MscclTarget
from msl.ir.collectives import SCRATCH
from msl.ir.columns import Ints, distinct, grouped, totals
from msl.ir.trace import Moves, Trace

_BUFFERS = SCRATCH + 1


class Minimum(NamedTuple):
    """For each rank, lower bounds on what one instance needs."""

    steps: Ints
    threadblocks: Ints


def peers(trace: Trace) -> Ints:
    """For each rank, how many ranks it sends to or receives from, whichever is more."""
    moves, ranks = trace.moves, trace.collective.ranks
    linked = np.zeros((ranks, ranks), dtype=bool)
    linked[moves.src_rank, moves.dst_rank] = True
    np.fill_diagonal(linked, False)
    most: Ints = np.maximum(linked.sum(axis=0), linked.sum(axis=1), dtype=np.int64)
    return most


def minimum(trace: Trace, target: MscclTarget, block_length: int, fuses: bool) -> Minimum:
    """What the moves need if none is merged, in threadblocks of `block_length` steps."""
    moves, ranks, remote = trace.moves, trace.collective.ranks, trace.moves.remote
    src, dst = moves.src_rank[remote], moves.dst_rank[remote]

    # A step can both receive and send only if it passes on what it puts in a buffer.
    sends = totals(src * _BUFFERS + moves.src_buffer[remote], ranks * _BUFFERS)
    receives = totals(dst * _BUFFERS + moves.dst_buffer[remote], ranks * _BUFFERS)
    fuses = fuses and target.runs_fused_steps
    by_buffer = np.maximum(sends, receives) if fuses else sends + receives
    local = ~remote if target.runs_fused_steps else ~remote | moves.reduces
    steps = by_buffer.reshape(ranks, _BUFFERS).sum(axis=1) + totals(moves.dst_rank[local], ranks)

    connections = -(-totals(src * ranks + dst, ranks**2).reshape(ranks, ranks) // block_length)
    threadblocks = np.maximum(connections.sum(axis=0), connections.sum(axis=1))
    return Minimum(steps, np.maximum(threadblocks, -(-steps // block_length)))


def unmergeable(moves: Moves) -> Moves:
    """The moves that continue no other one. However they are merged, each starts a step."""
    kind, _ = grouped(
        moves.src_rank,
        moves.dst_rank,
        moves.src_buffer,
        moves.dst_buffer,
        moves.dst_offset - moves.src_offset,
    )
    start = kind << 32 | moves.src_offset
    ends = start + moves.count
    ends = np.append(ends[distinct(ends)], -1)
    return moves.take(ends[np.searchsorted(ends[:-1], start)] != start)
