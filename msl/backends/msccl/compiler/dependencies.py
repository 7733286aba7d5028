"""Finds which steps must follow which, from the chunks that the moves read and write.

Move m has two *ends*: end 2m sends and end 2m+1 receives. A local move has only the second. Each
end becomes a step, or half of a fused step.
"""

from collections import defaultdict

import numpy as np

from msl.backends.msccl.compiler.aliasing import in_place_address
from msl.ir.collectives import OUTPUT, Collective
from msl.ir.columns import (
    Flags,
    Ints,
    consecutive,
    distinct,
    earliest,
    filled,
    ints,
    latest,
    offsets,
    segments,
    shifted,
    sort_order,
    totals,
)
from msl.ir.reachability import reaches
from msl.ir.trace import UNSET, Moves, Trace
from msl.support.records import Record

_SRC, _BASE, _DST = range(3)


class DependencyGraph(Record):
    """The dependency graph of a trace, with some facts about each move.

    End `earlier[i]` must finish before end `later[i]` starts. Both are on one rank, and the edges
    are sorted by their later end.
    """

    earlier: Ints
    later: Ints
    carries_data: Flags
    """Whether the later end reads what the earlier one wrote."""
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


def find_dependencies(trace: Trace) -> DependencyGraph:
    """Finds the read-after-write, write-after-read, write-after-write and `after=` edges."""
    moves = trace.moves
    accesses = _accesses(trace)
    operand, segment = accesses.operand, accesses.segment
    move = operand // 3
    role = (operand - 3 * move).astype(np.int8)
    writes = role == _DST
    sending = (role == _SRC) & moves.remote[move]
    end = 2 * move + ~sending

    slot = np.append(segment, UNSET)
    previous = shifted(latest(writes), UNSET)
    previous[slot[previous] != segment] = UNSET
    following = np.append(earliest(writes)[1:], len(move))[: len(move)]
    overwritten = slot[following] == segment

    after_write = np.flatnonzero(previous != UNSET)
    before_write = np.flatnonzero(overwritten & ~writes)
    ordered_first, ordered_second = _ordered_ends(trace)
    earlier = np.concatenate([end[previous[after_write]], end[before_write], ordered_first])
    later = np.concatenate([end[after_write], end[following[before_write]], ordered_second])
    edges = distinct(later, earlier)
    edges = edges[earlier[edges] != later[edges]]

    reads = after_write[~writes[after_write]]
    writer = _exact_writers(moves, accesses.widths, operand[reads], move[previous[reads]])
    is_result = accesses.holds_result[segment] & ~overwritten
    needed = writes & (is_result | (totals(previous[reads], len(move)) != 1))
    hazards = np.flatnonzero(overwritten & sending)
    own = before_write[end[before_write] == end[following[before_write]]]
    return DependencyGraph(
        earlier=earlier[edges],
        later=later[edges],
        carries_data=np.append(~writes[after_write], False)[np.minimum(edges, len(after_write))],
        src_writer=writer[_SRC::3],
        base_writer=writer[_BASE::3],
        read_once=totals(move[needed], len(moves)) == 0,
        writes_own_source=totals(move[own[role[own] == _SRC]], len(moves)) > 0,
        sends_overwritten=move[hazards],
        overwriters=move[following[hazards]],
    )


class _Accesses(Record):
    """The accesses to each segment, which is a run of chunks that no operand takes a part of.

    `operand` and `segment` are sorted by segment, then in program order. An operand is numbered
    3 * move + role.
    """

    operand: Ints
    segment: Ints
    widths: Ints
    """The number of segments in each operand."""
    holds_result: Flags
    """Whether any chunk of each segment belongs to the collective's result."""


def _accesses(trace: Trace) -> _Accesses:
    moves, ranks = trace.moves, trace.collective.ranks
    collective = trace.collective.placed(True) if trace.also_inplace else trace.collective

    # A copy has no base, which is taken to be an empty range at the start of all.
    reduces = np.flatnonzero(moves.reduces)
    every = slice(None)
    roles = (
        (every, moves.src_rank, moves.src_buffer, moves.src_offset),
        (reduces, moves.dst_rank, moves.base_buffer, moves.base_offset),
        (every, moves.dst_rank, moves.dst_buffer, moves.dst_offset),
    )
    sizes, addresses = filled(3 * ranks, 0), []
    for rows, *columns in roles:
        rank, buffer, offset = (column[rows] for column in columns)
        if trace.also_inplace:
            buffer, offset = in_place_address(trace, rank, buffer, offset, trace.instances)
        store = 3 * rank + buffer
        np.maximum.at(sizes, store, offset + moves.count[rows])
        addresses.append((rows, store, offset))
    start = offsets(sizes)
    begin, count = np.zeros((2, len(moves), 3), dtype=np.int64)
    for role, (rows, store, offset) in enumerate(addresses):
        begin[rows, role], count[rows, role] = start[store] + offset, moves.count[rows]
    first, widths, bounds = segments(begin.ravel(), count.ravel(), int(start[-1]))
    segment = consecutive(first, widths)
    order = sort_order(segment)
    operand = np.repeat(np.arange(len(widths)), widths)[order]

    result = 3 * np.arange(ranks) + collective.window(0, OUTPUT)[0]
    low, high = (
        start[result] + np.minimum(edge, sizes[result])
        for edge in _result_ranges(collective, trace.instances)
    )
    # The results lie in rank order, so the first that ends after a segment's start decides.
    low, high = np.append(low[low < high], start[-1]), high[low < high]
    holds_result = low[np.searchsorted(high, bounds[:-1], side="right")] < bounds[1:]
    return _Accesses(operand, segment[order], widths, holds_result)


def _exact_writers(moves: Moves, widths: Ints, operand: Ints, writer: Ints) -> Ints:
    """For each operand, the move of equal count that wrote all of its chunks, or UNSET."""
    some = filled(3 * len(moves), UNSET)
    some[operand] = writer
    whole = totals(operand[some[operand] == writer], len(some)) == widths
    return np.where(whole & (moves.count[some] == np.repeat(moves.count, 3)), some, UNSET)


def _result_ranges(collective: Collective, instances: int) -> tuple[Ints, Ints]:
    """For each rank, the first chunk of its result and the chunk after the last."""
    ranks = range(collective.ranks)
    low = ints([collective.window(rank, OUTPUT)[1] for rank in ranks])
    size = ints(
        [collective.size(r, OUTPUT) if collective.provides(r, OUTPUT) else 0 for r in ranks]
    )
    return low * instances, (low + size) * instances


def _ordered_ends(trace: Trace) -> tuple[Ints, Ints]:
    """Returns the edges that `after=` asks for, as (earlier ends, later ends)."""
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
    """Whether each move is on either side of an `after=`."""
    named = np.zeros(len(trace.sites.line_of_statement), dtype=bool)
    named[ints([statement for pair in trace.after for statement in pair])] = True
    return named[trace.moves.statement]


def find_exposed_sends(moves: Moves, dependencies: DependencyGraph) -> tuple[Ints, Ints]:
    """Returns the sends whose source may be overwritten before the peer has received it.

    The result is (sends, the moves that overwrite them). A pair is left out if the overwrite
    depends, however indirectly, on the receive.
    """
    pairs = distinct(dependencies.sends_overwritten, dependencies.overwriters)
    send, writer = dependencies.sends_overwritten[pairs], dependencies.overwriters[pairs]
    # The flow of data alone settles most pairs, and quickly, as its paths seldom meet.
    flows = dependencies.carries_data
    sources, targets = dependencies.earlier[flows] >> 1, dependencies.later[flows] >> 1
    exposed = ~reaches(len(moves), sources, targets, send, writer)
    send, writer = send[exposed], writer[exposed]

    transfers = np.flatnonzero(moves.remote)
    earlier = np.concatenate([dependencies.earlier, 2 * transfers])
    later = np.concatenate([dependencies.later, 2 * transfers + 1])
    order = sort_order(later)
    exposed = ~reaches(2 * len(moves), earlier[order], later[order], 2 * send + 1, 2 * writer + 1)
    return send[exposed], writer[exposed]
