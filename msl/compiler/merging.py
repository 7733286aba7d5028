"""Merges moves of adjacent chunks between the same ranks.

1:output[0] = 0:input[2]
1:output[1] = 0:input[3]     ->     1:output[0:2] = 0:input[2:4]
"""

import numpy as np

from msl.compiler.analysis import Analysis
from msl.compiler.dependencies import named_in_after
from msl.compiler.layout import cut_long_moves
from msl.ir.columns import Flags, Ints, changes, filled, shifted, sort_order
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
