"""Answers for many pairs of nodes whether a path leads from one to the other."""

import numpy as np

from msl.ir.columns import Flags, Ints, each_row, filled, grouped

_ORIGINS_PER_PASS = 8192


def reaches(nodes: int, sources: Ints, targets: Ints, first: Ints, second: Ints) -> Flags:
    """Whether each `first` is its `second`, or has a path to it.

    An edge into a node must be listed before any edge out of it. The time is close to linear where
    all but some thousands of pairs lie on longest paths, as they do in a graph of data flow.
    """
    holds = np.zeros(len(first), dtype=bool)
    if len(first) > _ORIGINS_PER_PASS // 8:  # fewer are followed as fast
        holds = _on_longest_path(nodes, sources, targets, first, second)
    rest = np.flatnonzero(~holds)
    origin, origins = grouped(first[rest])
    for low in range(0, len(origins), _ORIGINS_PER_PASS):
        is_taken = (low <= origin) & (origin < low + _ORIGINS_PER_PASS)
        rows = rest[is_taken]
        bits = origin[is_taken] - low
        holds[rows] = _follow(nodes, sources, targets, first[rows], second[rows], bits)
    return holds


def _on_longest_path(nodes: int, sources: Ints, targets: Ints, first: Ints, second: Ints) -> Flags:
    """Whether each `first` is on one chosen longest path to its `second`."""
    depth, ancestor = filled(nodes, 0), np.arange(nodes)
    depths, parents = depth.data, ancestor.data
    for source, target in each_row(sources, targets):
        if (reach := depths[source]) >= depths[target]:
            depths[target], parents[target] = reach + 1, source
    distance = np.maximum(depth[second] - depth[first], 0)
    reached = second
    for bit in range(int(distance.max()).bit_length()):
        reached = np.where(distance >> bit & 1, ancestor[reached], reached)
        ancestor = ancestor[ancestor]
    return np.equal(reached, first)


def _follow(
    nodes: int, sources: Ints, targets: Ints, first: Ints, second: Ints, bits: Ints
) -> list[int]:
    """Gives each node a set, with a bit for each `first` that reaches it."""
    is_first, is_asked = np.zeros((2, nodes), dtype=bool)
    is_first[first] = is_asked[second] = True
    start = int(is_first[sources].argmax()) if len(sources) else 0
    stop = int(np.flatnonzero(is_asked[targets]).max(initial=-1)) + 1
    sources, targets = sources[start:stop], targets[start:stop]
    last_edge = filled(nodes, 0)
    np.maximum.at(last_edge, sources, np.arange(len(sources)))
    frees = (last_edge[sources] == np.arange(len(sources))) & ~is_asked[sources]

    sets = {node: 1 << bit for node, bit in each_row(first, bits)}
    for source, target, is_last in each_row(sources, targets, frees):
        if source in sets:
            theirs = sets.pop(source) if is_last else sets[source]
            sets[target] = sets[target] | theirs if target in sets else theirs
    return [sets.get(node, 0) >> bit & 1 for node, bit in each_row(second, bits)]
