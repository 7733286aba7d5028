"""Which steps must follow which, from the chunks that they share and from `after=`.

Move m has two ends: 2m sends and 2m+1 receives. A local move has only the second.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from msl.compiler.aliasing import in_place_address
from msl.ir.collectives import OUTPUT, Collective
from msl.ir.columns import (
    Flags,
    Ints,
    distinct,
    earliest,
    expand,
    filled,
    ints,
    latest,
    shifted,
    sort_order,
    totals,
)
from msl.ir.trace import UNSET, Moves, Trace

_SRC, _BASE, _DST = range(3)


@dataclass(eq=False, repr=False)
class Dependencies:
    """Edges between ends on one rank, sorted by their later end, and facts about each move."""

    earlier: Ints
    later: Ints
    src_writer: Ints
    """The move that wrote exactly this move's source range last, or UNSET."""
    base_writer: Ints
    """Likewise for the range that a reduce adds to."""
    read_once: Flags
    """Whether each chunk that the move writes is read just once, and is no part of the result."""
    writes_own_source: Flags
    """Whether a local move's source is its destination, if only in an in-place call."""
    sends_overwritten: Ints
    overwriters: Ints
    """For each of `sends_overwritten`, a move that is the first to overwrite some of its source."""


def find_dependencies(trace: Trace) -> Dependencies:
    moves = trace.moves
    operand, rank, buffer, offset = _accesses(trace)
    move, role = np.divmod(operand, 3)
    writes = role == _DST
    sending = (role == _SRC) & moves.remote[move]
    end = 2 * move + ~sending

    slot = np.append((rank * 3 + buffer) << 32 | offset, UNSET)
    previous = shifted(latest(writes), UNSET)
    previous[slot[previous] != slot[:-1]] = UNSET
    following = np.append(earliest(writes)[1:], len(move))[: len(move)]
    overwritten = slot[following] == slot[:-1]

    after_write = np.flatnonzero(previous != UNSET)
    before_write = np.flatnonzero(overwritten & ~writes)
    ordered_first, ordered_second = _ordered_ends(trace)
    earlier = np.concatenate([end[previous[after_write]], end[before_write], ordered_first])
    later = np.concatenate([end[after_write], end[following[before_write]], ordered_second])
    edges = distinct(later, earlier)
    edges = edges[earlier[edges] != later[edges]]

    reads = after_write[~writes[after_write]]
    writer = _exact_writers(moves, operand[reads], move[previous[reads]])
    collective = trace.collective.placed(True) if trace.either_placement else trace.collective
    low, high = _result_ranges(collective, trace.instances)
    is_result = (buffer == collective.window(0, OUTPUT)[0]) & ~overwritten
    is_result &= (low[rank] <= offset) & (offset < high[rank])
    needed = writes & (is_result | (totals(previous[reads], len(move)) != 1))
    hazards = np.flatnonzero(overwritten & sending)
    own = before_write[end[before_write] == end[following[before_write]]]
    return Dependencies(
        earlier=earlier[edges],
        later=later[edges],
        src_writer=writer[_SRC::3],
        base_writer=writer[_BASE::3],
        read_once=totals(move[needed], len(moves)) == 0,
        writes_own_source=totals(move[own[role[own] == _SRC]], len(moves)) > 0,
        sends_overwritten=move[hazards],
        overwriters=move[following[hazards]],
    )


def _accesses(trace: Trace) -> tuple[Ints, Ints, Ints, Ints]:
    """A row for each chunk that an operand (3 * move + role) touches, by chunk and then by time."""
    moves = trace.moves

    def by_operand(src: Ints, base: Ints, dst: Ints) -> Ints:
        return np.stack([src, base, dst], axis=1).ravel()

    operand, position = expand(by_operand(moves.count, moves.count * moves.reduces, moves.count))
    rank = by_operand(moves.src_rank, moves.dst_rank, moves.dst_rank)[operand]
    buffer = by_operand(moves.src_buffer, moves.base_buffer, moves.dst_buffer)[operand]
    offset = by_operand(moves.src_offset, moves.base_offset, moves.dst_offset)[operand] + position
    if trace.either_placement:
        buffer, offset = in_place_address(trace, rank, buffer, offset, trace.instances)
    order = sort_order(rank, buffer, offset)
    return operand[order], rank[order], buffer[order], offset[order]


def _exact_writers(moves: Moves, operand: Ints, writer: Ints) -> Ints:
    """For each operand, the move of equal count that wrote every one of its chunks."""
    some = filled(3 * len(moves), UNSET)
    some[operand] = writer
    count = np.repeat(moves.count, 3)
    whole = totals(operand[some[operand] == writer], len(some)) == count
    return np.where(whole & (moves.count[some] == count), some, UNSET)


def _result_ranges(collective: Collective, instances: int) -> tuple[Ints, Ints]:
    ranks = range(collective.ranks)
    low = ints([collective.window(rank, OUTPUT)[1] for rank in ranks])
    size = ints([collective.size(r, OUTPUT) * collective.provides(r, OUTPUT) for r in ranks])
    return low * instances, (low + size) * instances


def _ordered_ends(trace: Trace) -> tuple[Ints, Ints]:
    moves = trace.moves
    ends: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for move in np.flatnonzero(named_in_after(trace)).tolist():
        by_rank = ends[int(moves.statement[move])]
        by_rank[int(moves.dst_rank[move])].append(2 * move + 1)
        if moves.src_rank[move] != moves.dst_rank[move]:
            by_rank[int(moves.src_rank[move])].append(2 * move)
    pairs = [
        (first, second)
        for earlier, later in trace.after
        for rank, firsts in ends[earlier].items()
        for first in firsts
        for second in ends[later].get(rank, ())
    ]
    return ints([first for first, _ in pairs]), ints([second for _, second in pairs])


def named_in_after(trace: Trace) -> Flags:
    named = np.zeros(len(trace.sites.line_of_statement), dtype=bool)
    named[ints([statement for pair in trace.after for statement in pair])] = True
    return named[trace.moves.statement]
