"""The merge stage: joins moves of adjacent chunks into one move.

Before:  1:output[0] = 0:input[2]
         1:output[1] = 0:input[3]
After:   1:output[0:2] = 0:input[2:4]
"""

import numpy as np

from msl.backends.msccl.compiler.dependencies import named_in_after
from msl.backends.msccl.compiler.layout import cut_long_moves
from msl.backends.msccl.compiler.levels import Analysis
from msl.ir.columns import (
    Flags,
    Ints,
    changes,
    filled,
    shifted,
    sort_order,
)
from msl.ir.trace import UNSET, Moves

_MAX_ROUNDS = 8
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D


def merge(analysis: Analysis, eager: bool) -> Analysis:
    """Merges adjacent moves in rounds, since one merge can make another possible.

    Moves are merged only if they have the same producers and consumers and fuse with nothing, so
    that merging delays and unfuses no step. With `eager`, every correct merge is made.
    """
    for _ in range(_MAX_ROUNDS):
        merged = _merge_once(analysis, eager)
        if len(merged) >= len(analysis.moves):
            break
        analysis = analysis.with_moves(merged)
    return analysis


def _merge_once(analysis: Analysis, eager: bool) -> Moves:
    """Returns the moves with each run of mergeable neighbours replaced by one move."""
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
    """A hash of each move's dependencies. A collision could cost speed, but never correctness."""
    earlier, later = analysis.dependencies.earlier, analysis.dependencies.later
    digest = filled(len(analysis.moves), 0)
    for own, other in (earlier, later), (later, earlier):
        hashed = (other + 1) * _HASH_MULTIPLIER
        np.add.at(digest, own >> 1, hashed ^ hashed >> 29)
    return digest
