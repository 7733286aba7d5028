"""A channel's ring and tree over ranks, joined from each node's ordering."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from msl.nccl.graphs import BALANCED_TREE, PLAIN_TREE, SPLIT_TREE

_HOOKS = {BALANCED_TREE: (1, 0), SPLIT_TREE: (1, 1), PLAIN_TREE: (0, 0)}
"""The places in a node's chain below which its first and its second child node hang."""


class Tree(NamedTuple):
    """`children[rank]` are in the order in which the rank adds them to its own value."""

    root: int
    children: tuple[tuple[int, ...], ...]


class Channel(NamedTuple):
    """Data flows from each rank of `ring` to the next; rank 0 is first."""

    ring: tuple[int, ...]
    tree: Tree


def floor_log2(number: int) -> int:
    return max(0, number.bit_length() - 1)


def joined_ring(chains: Sequence[Sequence[int]]) -> tuple[int, ...]:
    ranks = [rank for chain in chains for rank in chain]
    first = ranks.index(0)
    return (*ranks[first:], *ranks[:first])


def joined_tree(chains: Sequence[Sequence[int]], patterns: Sequence[int], second: bool) -> Tree:
    """The first or the `second` of the two trees over nodes, with each node a chain of ranks."""
    nodes = len(chains)
    children: list[list[int]] = [[] for chain in chains for _ in chain]
    for chain in chains:
        for parent, child in pairwise(chain):
            children[parent].append(child)
    named = list(range(nodes))
    if second:
        named = named[1:] + named[:1] if nodes % 2 else named[::-1]
    for place, node in enumerate(named):
        chain = chains[node]
        for hook, below in zip(_HOOKS[patterns[node]], _child_nodes(place, nodes), strict=True):
            if below is not None:
                children[chain[min(hook, len(chain) - 1)]].append(chains[named[below]][0])
    return Tree(chains[named[0]][0], tuple(map(tuple, children)))


def _child_nodes(node: int, nodes: int) -> tuple[int | None, int | None]:
    if node == 0:
        return None, (1 << floor_log2(nodes - 1) if nodes > 1 else None)
    reach = (node & -node) // 2
    later = (node + (reach >> shift) for shift in range(reach.bit_length()))
    return (node - reach if reach else None), next((v for v in later if v < nodes), None)
