"""Which steps must follow which, and the level of each move.

Move m has two ends: 2m sends and 2m+1 receives. A local move has only the second.

Gives each move a level, and finds the neighbours that can run as one step or one run.

A move of level L sends, or runs locally, at time L and is received at time L+1. Every dependency
takes a unit of time, except along a link: from a receive to the send that forwards it, or from a
local reduce to the next one into the same chunks. Sorting each threadblock by time makes rings
pipeline, and both ends of a connection agree on the order of its messages.
"""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from msl.backends.msccl.compiler.aliasing import in_place_address
from msl.backends.msccl.targets import SAFE_REDUCE_RUN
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
    collective = trace.collective.with_inplace(True) if trace.also_inplace else trace.collective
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
    if trace.also_inplace:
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


@dataclass(eq=False, repr=False)
class Levels:
    level: Ints
    forwards: Ints
    """For a transfer, the one whose receive it could be fused with; otherwise UNSET."""
    continues: Ints
    """For a local reduce, the one before it in its run; otherwise UNSET."""


def assign_levels(moves: Moves, dependencies: Dependencies, chain_reduces: bool) -> Levels:
    forwards = _forwarding_links(moves, dependencies)
    continues = _reduce_links(moves, dependencies) if chain_reduces else filled(len(moves), UNSET)
    link, remote = np.maximum(forwards, continues), moves.remote
    first, second, gap = _edges(dependencies, link, remote, step_time=1)
    depth = _depths(len(moves), first, second, gap)
    level = ints(depth)
    if ((link != UNSET) & (level != level[link] + remote)).any():
        _close_slack(depth, link, remote.astype(np.int64), first, second, gap)
        level = ints(depth)
    tight = level == level[link] + remote
    return Levels(level, np.where(tight, forwards, UNSET), np.where(tight, continues, UNSET))


def times_left(moves: Moves, dependencies: Dependencies, levels: Levels) -> Ints:
    """For each move, the longest path from it to the end. A hop of a chain counts half as much as
    a whole step, which hands on its first half while it works on the second."""
    link = np.maximum(levels.forwards, levels.continues)
    first, second, gap = _edges(dependencies, link, moves.remote, step_time=2)
    return ints(_depths(len(moves), second[::-1], first[::-1], np.maximum(gap, 1)[::-1]))


def _edges(
    dependencies: Dependencies, link: Ints, remote: Flags, step_time: int
) -> tuple[Ints, Ints, Ints]:
    """For each dependency its two moves, and the least time between their starts."""
    first, second = dependencies.earlier >> 1, dependencies.later >> 1
    first_lag = dependencies.earlier & 1 & remote[first]
    second_lag = dependencies.later & 1 & remote[second]
    is_link = (link[second] == first) & (second_lag == 0) & (dependencies.earlier & 1 == 1)
    return first, second, first_lag - second_lag + step_time * ~is_link


def _depths(moves: int, first: Ints, second: Ints, gap: Ints) -> list[int]:
    depth = [0] * moves
    for before, move, least in zip(first.tolist(), second.tolist(), gap.tolist(), strict=True):
        if depth[before] + least > depth[move]:
            depth[move] = depth[before] + least
    return depth


def chain_heads(predecessor: Ints) -> Ints:
    """For each move, the first of the chain that `predecessor` links it into."""
    head = np.where(predecessor == UNSET, np.arange(len(predecessor)), predecessor)
    while not np.array_equal(further := head[head], head):
        head = further
    return head


def _forwarding_links(moves: Moves, dependencies: Dependencies) -> Ints:
    received = dependencies.src_writer
    able = moves.remote & (received != UNSET) & moves.remote[received]
    able &= moves.dst_buffer[received] == moves.src_buffer  # not merely its alias in place
    able &= moves.recv_label[received] == moves.send_label
    able &= moves.channel[received] == moves.channel
    senders = np.flatnonzero(able)
    senders = senders[distinct(received[senders])]
    forwards = filled(len(moves), UNSET)
    forwards[senders] = received[senders]
    return forwards


def _reduce_links(moves: Moves, dependencies: Dependencies) -> Ints:
    previous = dependencies.base_writer
    adds = moves.reduces & ~moves.remote & ~dependencies.writes_own_source
    able = adds & (previous != UNSET) & adds[previous] & dependencies.read_once[previous]
    able &= moves.src_buffer[previous] == moves.src_buffer
    able &= moves.send_label[previous] == moves.send_label
    rows = np.flatnonzero(able)
    place_in_run: dict[int, int] = {}
    for move, before in zip(rows.tolist(), previous[rows].tolist(), strict=True):
        place_in_run[move] = (place_in_run.get(before, 0) + 1) % SAFE_REDUCE_RUN
    able[rows] = ints(list(place_in_run.values())) > 0
    return np.where(able, previous, UNSET)


def _close_slack(
    depth: list[int], link: Ints, link_gap: Ints, first: Ints, second: Ints, gap: Ints
) -> None:
    """Delays a move until just before its link's other end, where nothing else needs it sooner."""
    order = sort_order(first)
    bounds = np.searchsorted(first[order], np.arange(len(depth) + 1)).tolist()
    successor, least = second[order].tolist(), gap[order].tolist()
    rows = np.flatnonzero(link != UNSET)[::-1]
    for move, before, lag in zip(
        *(c.tolist() for c in (rows, link[rows], link_gap[rows])), strict=True
    ):
        wanted, edges = depth[move] - lag, range(bounds[before], bounds[before + 1])
        if depth[before] < wanted and all(depth[successor[e]] - least[e] >= wanted for e in edges):
            depth[before] = wanted


@dataclass(eq=False, repr=False)
class Analysis:
    trace: Trace
    dependencies: Dependencies
    levels: Levels

    @property
    def moves(self) -> Moves:
        return self.trace.moves

    def with_moves(self, moves: Moves) -> "Analysis":
        return self if moves is self.moves else analyse(replace(self.trace, moves=moves))


def analyse(trace: Trace) -> Analysis:
    dependencies = find_dependencies(trace)
    levels = assign_levels(trace.moves, dependencies, trace.chain_reduces)
    return Analysis(trace, dependencies, levels)
