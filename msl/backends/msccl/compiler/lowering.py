"""The lower stage: rewrites a move that the target cannot run as two that it can."""

import numpy as np

from msl.backends.msccl.compiler.levels import Analysis
from msl.backends.msccl.targets import MscclTarget
from msl.ir.collectives import SCRATCH
from msl.ir.columns import (
    Flags,
    Ints,
    changes,
    filled,
    grouped,
    latest,
    offsets,
    sort_order,
)
from msl.ir.trace import UNSET, Moves


def lower(analysis: Analysis, target: MscclTarget) -> Analysis:
    """Rewrites the moves for which `target` has no kernel."""
    if target.runs_fused_steps:
        return analysis
    return analysis.with_moves(_lower_remote_reduces(analysis))


def _lower_remote_reduces(analysis: Analysis) -> Moves:
    """For a target without `rrc`:  a += 1:b  ->  t = 1:b; a += t

    Each connection reuses one temporary. The moves are first put in order of level, so that the
    reuse makes a receive wait only for reduces that come before it anyway.
    """
    if not (analysis.moves.reduces & analysis.moves.remote).any():
        return analysis.moves
    moves = analysis.moves.take(sort_order(analysis.levels.level))
    rows = np.flatnonzero(moves.reduces & moves.remote)
    remote = moves.take(rows)
    # Where the sum goes to a third place, the message can land right there.
    direct = _has_separate_base(remote)
    if analysis.trace.also_inplace:  # in place, the third place may be the base itself
        direct &= (remote.base_buffer == SCRATCH) | (remote.dst_buffer == SCRATCH)
    user, first = grouped(remote.dst_rank, remote.src_rank, remote.recv_label, remote.channel)
    size = filled(len(first), 0)
    np.maximum.at(size, user, np.where(direct, 0, remote.count))
    spare = _allocate(moves, analysis.trace.collective.ranks, remote.dst_rank[first], size)[user]
    receives = remote.replace(
        dst_buffer=np.where(direct, remote.dst_buffer, SCRATCH),
        dst_offset=np.where(direct, remote.dst_offset, spare),
    )
    adds = remote.replace(
        src_rank=remote.dst_rank,
        src_buffer=np.where(direct, remote.base_buffer, SCRATCH),
        src_offset=np.where(direct, remote.base_offset, spare),
        base_buffer=np.where(direct, remote.dst_buffer, remote.base_buffer),
        base_offset=np.where(direct, remote.dst_offset, remote.base_offset),
        send_label=remote.recv_label,
        channel=filled(len(rows), UNSET),
    )
    return lower_local_reduces(_replaced(moves, rows, _as_copies(receives), adds))


def lower_local_reduces(moves: Moves) -> Moves:
    """Rewrites `c = a + b` as `c = a; c += b`, because the step `re` adds only in place."""
    rows = np.flatnonzero(~moves.remote & _has_separate_base(moves))
    if not len(rows):
        return moves
    adds = moves.take(rows)
    copies = _as_copies(adds.replace(src_buffer=adds.base_buffer, src_offset=adds.base_offset))
    return _replaced(moves, rows, copies, _in_place(adds))


def send_from_copies(moves: Moves, ranks: int, sends: Ints) -> Moves:
    """Sends from scratch that is never overwritten:  1:b = a  ->  t = a; 1:b = t"""
    rows = sends[sort_order(moves.src_rank[sends])]
    remote = moves.take(rows)
    spare = _allocate(moves, ranks, remote.src_rank, remote.count)
    scratch = filled(len(rows), SCRATCH)
    copies = remote.replace(
        dst_rank=remote.src_rank,
        dst_buffer=scratch,
        dst_offset=spare,
        recv_label=remote.send_label,
        channel=filled(len(rows), UNSET),
    )
    sent = remote.replace(src_buffer=scratch, src_offset=spare)
    return _replaced(moves, rows, _as_copies(copies), sent)


def _has_separate_base(moves: Moves) -> Flags:
    apart: Flags = (moves.base_buffer != moves.dst_buffer) | (moves.base_offset != moves.dst_offset)
    return moves.reduces & apart


def _in_place(moves: Moves) -> Moves:
    return moves.replace(base_buffer=moves.dst_buffer, base_offset=moves.dst_offset)


def _as_copies(moves: Moves) -> Moves:
    return _in_place(moves).replace(reduces=np.zeros(len(moves), dtype=bool))


def _allocate(moves: Moves, ranks: int, rank: Ints, size: Ints) -> Ints:
    """Returns the offsets of new scratch ranges, given their sizes and their sorted ranks."""
    start = offsets(size)[:-1]
    return moves.scratch_sizes(ranks)[rank] + start - start[latest(changes(rank))]


def _replaced(moves: Moves, rows: Ints, first: Moves, second: Moves) -> Moves:
    """Returns `moves` with each of `rows` replaced by its row of `first` and then of `second`."""
    place = np.concatenate([np.arange(len(moves)), rows, rows])
    kept = np.ones(len(place), dtype=bool)
    kept[rows] = False
    order = sort_order(place)
    return moves.followed_by(first).followed_by(second).take(order[kept[order]])
