"""Gives each move a level, and finds the neighbours that can run as one step or one run.

A move of level L sends, or runs locally, at time L and is received at time L+1. Every dependency
takes a unit of time, except along a link: from a receive to the send that forwards it, or from a
local reduce to the next one into the same chunks. Sorting each threadblock by time makes rings
pipeline, and both ends of a connection agree on the order of its messages.
"""

from dataclasses import dataclass

import numpy as np

from msl.compiler.dependencies import Dependencies
from msl.ir.columns import Flags, Ints, distinct, filled, ints, sort_order
from msl.ir.targets import SAFE_REDUCE_RUN
from msl.ir.trace import UNSET, Moves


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
