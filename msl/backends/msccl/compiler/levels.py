"""The level stage: gives each move a level, and finds neighbours that can be fused.

A move of level L sends, or runs locally, at time L and is received at time L+1. Every dependency
takes one unit of time, except along a *link*: from a receive to the send that forwards it, or from
a local reduce to the next one into the same chunks. Linked transfers form a *chain*, and linked
reduces a *run*.

Sorting each threadblock by time makes rings pipeline, and makes both ends of a connection agree on
the order of its messages.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from msl.backends.msccl.compiler.dependencies import (
    DependencyGraph,
    find_dependencies,
    find_exposed_sends,
)
from msl.backends.msccl.targets import SAFE_REDUCE_RUN
from msl.ir.columns import (
    Flags,
    Ints,
    distinct,
    each_row,
    entries,
    filled,
    ints,
    sort_order,
    totals,
)
from msl.ir.trace import UNSET, Moves, Trace
from msl.support.records import Record


class Levels(Record):
    """The level of each move, and its link to an earlier move."""

    level: Ints
    forwards: Ints
    """For a transfer, the one whose receive it could be fused with; otherwise UNSET."""
    continues: Ints
    """For a local reduce, the one before it in its run; otherwise UNSET."""


class Analysis(Record):
    """A trace with its dependencies and levels, which is what the later stages work on."""

    trace: Trace
    dependencies: DependencyGraph
    levels: Levels

    @property
    def moves(self) -> Moves:
        return self.trace.moves

    @cached_property
    def exposed_sends(self) -> tuple[Ints, Ints]:
        return find_exposed_sends(self.moves, self.dependencies)

    def with_moves(self, moves: Moves) -> "Analysis":
        """The analysis of the same trace with other moves."""
        return self if moves is self.moves else level(replace(self.trace, moves=moves))


def level(trace: Trace) -> Analysis:
    """Finds the dependencies of `trace` and the level of each move."""
    dependencies = find_dependencies(trace)
    levels = _assign_levels(trace.moves, dependencies, trace.chain_reduces)
    return Analysis(trace, dependencies, levels)


def _assign_levels(moves: Moves, dependencies: DependencyGraph, chain_reduces: bool) -> Levels:
    forwards = _forwarding_links(moves, dependencies)
    continues = _reduce_links(moves, dependencies) if chain_reduces else filled(len(moves), UNSET)
    link, remote = np.maximum(forwards, continues), moves.remote
    first, second, gap = _edges(dependencies, link, remote, step_time=1)
    start = _depths(len(moves), first, second, gap)
    if ((link != UNSET) & (start != start[link] + remote)).any():
        depth = start.tolist()
        _close_slack(depth, link, remote.astype(np.int64), first, second, gap)
        start = ints(depth)
    tight = start == start[link] + remote
    return Levels(start, np.where(tight, forwards, UNSET), np.where(tight, continues, UNSET))


def times_left(moves: Moves, dependencies: DependencyGraph, levels: Levels) -> Ints:
    """For each move, the length of the longest path from it to the end of the program.

    A link counts half as much as any other dependency, because a fused step forwards the first half
    of its data while it works on the second.
    """
    link = np.maximum(levels.forwards, levels.continues)
    first, second, gap = _edges(dependencies, link, moves.remote, step_time=2)
    return _depths(len(moves), second[::-1], first[::-1], np.maximum(gap, 1)[::-1])


def chain_heads(predecessor: Ints) -> Ints:
    """For each move, the first of the chain that `predecessor` links it into."""
    head = np.where(predecessor == UNSET, np.arange(len(predecessor)), predecessor)
    while not np.array_equal(further := head[head], head):
        head = further
    return head


def _edges(
    dependencies: DependencyGraph, link: Ints, remote: Flags, step_time: int
) -> tuple[Ints, Ints, Ints]:
    """For each dependency, its two moves and the minimum time between their starts."""
    first, second = dependencies.earlier >> 1, dependencies.later >> 1
    first_lag = dependencies.earlier & 1 & remote[first]
    second_lag = dependencies.later & 1 & remote[second]
    is_link = (link[second] == first) & (second_lag == 0) & (dependencies.earlier & 1 == 1)
    return first, second, first_lag - second_lag + step_time * ~is_link


def _depths(moves: int, first: Ints, second: Ints, gap: Ints) -> Ints:
    """The longest path to each move, given the edges in topological order."""
    # Only a path through a move needs the loop.
    through = (totals(second, moves) > 0) & (totals(first, moves) > 0)
    looped = np.flatnonzero(through[first] & through[second])
    depth = filled(moves, 0)
    np.maximum.at(depth, second, gap)
    if len(looped):
        found: list[int] = depth.tolist()
        for before, move, minimum in each_row(first[looped], second[looped], gap[looped]):
            if found[before] + minimum > found[move]:
                found[move] = found[before] + minimum
        depth = ints(found)
    np.maximum.at(depth, second, depth[first] + gap)
    return depth


def _forwarding_links(moves: Moves, dependencies: DependencyGraph) -> Ints:
    """For each transfer, the transfer whose received data it sends on unchanged, or UNSET."""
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


def _reduce_links(moves: Moves, dependencies: DependencyGraph) -> Ints:
    """For each local reduce, the previous one of its run, or UNSET."""
    previous = dependencies.base_writer
    adds = moves.reduces & ~moves.remote & ~dependencies.writes_own_source
    able = adds & (previous != UNSET) & adds[previous] & dependencies.read_once[previous]
    able &= moves.src_buffer[previous] == moves.src_buffer
    able &= moves.send_label[previous] == moves.send_label
    rows = np.flatnonzero(able)
    place_in_run: dict[int, int] = {}
    for move, before in each_row(rows, previous[rows]):
        place_in_run[move] = (place_in_run.get(before, 0) + 1) % SAFE_REDUCE_RUN
    able[rows] = ints(list(place_in_run.values())) > 0
    return np.where(able, previous, UNSET)


def _close_slack(
    depth: list[int], link: Ints, link_gap: Ints, first: Ints, second: Ints, gap: Ints
) -> None:
    """Delays each move until just before the move linked to it, if no other needs it sooner."""
    order = sort_order(first)
    bounds = entries(np.searchsorted(first[order], np.arange(len(depth) + 1)))
    successor, minimum = entries(second[order]), entries(gap[order])
    rows = np.flatnonzero(link != UNSET)[::-1]
    for move, before, lag in each_row(rows, link[rows], link_gap[rows]):
        wanted, edges = depth[move] - lag, range(bounds[before], bounds[before + 1])
        if depth[before] < wanted and all(
            depth[successor[e]] - minimum[e] >= wanted for e in edges
        ):
            depth[before] = wanted
