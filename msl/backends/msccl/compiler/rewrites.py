"""Rewrites of moves: merging adjacent ones, and lowering those that a target has no step for.

1:output[0] = 0:input[2]
1:output[1] = 0:input[3]     ->     1:output[0:2] = 0:input[2:4]
"""

import numpy as np

from msl.backends.msccl.compiler.dependencies import Analysis, named_in_after
from msl.backends.msccl.compiler.layout import cut_long_moves
from msl.ir.collectives import SCRATCH
from msl.ir.columns import (
    Flags,
    Ints,
    changes,
    filled,
    grouped,
    latest,
    offsets,
    shifted,
    sort_order,
)
from msl.ir.trace import UNSET, Moves

_SCRAMBLE = 0x2545F4914F6CDD1D


def merge_adjacent(analysis: Analysis, eager: bool = False) -> Moves:
    """Merges moves that have the same producers and consumers and fuse with nothing, so that
    nothing runs later or unfused for it. `eager` merges all that is right to merge."""
    moves, level = analysis.moves, analysis.levels.level
    rows = np.flatnonzero(_mergeable(analysis, eager))
    place = moves.src_rank, moves.dst_rank, level, moves.src_buffer, moves.src_offset
    rows = rows[sort_order(*(column[rows] for column in place))]
    offset = moves.src_offset[rows]
    joins = offset == shifted(offset + moves.count[rows], UNSET)
    joins &= ~changes(*(c[rows] for c in place[:-1]), moves.dst_offset[rows] - offset)
    if not joins.any():
        return moves
    alike = [moves.dst_buffer, moves.base_buffer, moves.base_offset - moves.src_offset]
    alike += [moves.reduces.astype(np.int64), moves.channel, moves.send_label, moves.recv_label]
    if not eager:
        alike.append(_neighbourhood(analysis))
    joins &= ~changes(*(column[rows] for column in alike))
    if not joins.any():
        return moves
    firsts = np.flatnonzero(~joins)
    count = moves.count.copy()
    count[rows] = 0
    count[rows[firsts]] = np.add.reduceat(moves.count[rows], firsts)
    # In order of level, a merged move comes after the producers of all its parts.
    order = sort_order(level)
    return cut_long_moves(moves.replace(count=count).take(order[count[order] > 0]))


def _mergeable(analysis: Analysis, eager: bool) -> Flags:
    moves, levels, dependencies = analysis.moves, analysis.levels, analysis.dependencies
    able = ~named_in_after(analysis.trace)
    if analysis.trace.pinned:
        able &= (moves.send_label == UNSET) & (moves.recv_label == UNSET)
    first, second = dependencies.earlier >> 1, dependencies.later >> 1
    same_level = levels.level[first] == levels.level[second]
    able[first[same_level]] = able[second[same_level]] = False
    if not eager:
        linked = np.flatnonzero(levels.forwards != UNSET)
        able[linked] = able[levels.forwards[linked]] = False
        able &= moves.remote | ~moves.reduces
    return able


def _neighbourhood(analysis: Analysis) -> Ints:
    """A digest of each move's edges. A collision could cost speed, never correctness."""
    earlier, later = analysis.dependencies.earlier, analysis.dependencies.later
    digest = filled(len(analysis.moves), 0)
    for own, other in (earlier, later), (later, earlier):
        scrambled = (other + 1) * _SCRAMBLE
        np.add.at(digest, own >> 1, scrambled ^ scrambled >> 29)
    return digest


def lower_local_reduces(moves: Moves) -> Moves:
    """`re` adds in place only:  c = a + b  ->  c = a; c += b"""
    rows = np.flatnonzero(~moves.remote & _has_separate_base(moves))
    if not len(rows):
        return moves
    adds = moves.take(rows)
    copies = _as_copies(adds.replace(src_buffer=adds.base_buffer, src_offset=adds.base_offset))
    return _replaced(moves, rows, copies, _in_place(adds))


def lower_remote_reduces(analysis: Analysis) -> Moves:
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
    np.maximum.at(size, user, remote.count * ~direct)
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


def send_from_copies(moves: Moves, ranks: int, sends: Ints) -> Moves:
    """Sends from scratch that is never overwritten:  1:b = a  ->  t = a; 1:b = t"""
    rows = sends[sort_order(moves.src_rank[sends])]
    remote = moves.take(rows)
    spare, scratch = (
        _allocate(moves, ranks, remote.src_rank, remote.count),
        filled(len(rows), SCRATCH),
    )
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
    """Offsets of new scratch ranges, which must be sorted by rank."""
    start = offsets(size)[:-1]
    return moves.scratch_sizes(ranks)[rank] + start - start[latest(changes(rank))]


def _replaced(moves: Moves, rows: Ints, first: Moves, second: Moves) -> Moves:
    """`moves` with each of `rows` replaced by two."""
    place = np.concatenate([np.arange(len(moves)), rows, rows])
    kept = np.ones(len(place), dtype=bool)
    kept[rows] = False
    order = sort_order(place)
    return moves.followed_by(first).followed_by(second).take(order[kept[order]])
