"""The rings and trees that NCCL builds, within a node and between nodes."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from numbers import Integral, Real
from typing import Any, NamedTuple

from msl.nccl.settings import MAX_CHANNELS

PATH_TYPES = "LOC", "NVL", "NVB", "PIX", "PXB", "PXN", "PHB", "SYS"
"""From best to worst."""
BALANCED_TREE, SPLIT_TREE, PLAIN_TREE, RING = 1, 2, 3, 4

Ordering = tuple[int, ...]


class Graph(NamedTuple):
    """The fields are a graph dump's attributes. An ordering lists a node's GPUs, from 0 up."""

    pattern: int
    speedintra: float
    speedinter: float
    latencyinter: float
    typeintra: str
    typeinter: str
    samechannels: int
    orderings: tuple[Ordering, ...]


class NodeGraphs(NamedTuple):
    ring: Graph
    tree: Graph


class BadField(Exception):
    """What is wrong with a field; whoever read it adds the place."""


def no_worse(path_type: str, than: str) -> bool:
    return PATH_TYPES.index(path_type) <= PATH_TYPES.index(than)


def usual_tree(gpus: int) -> int:
    return BALANCED_TREE if gpus > 1 else PLAIN_TREE


def agreed(graphs: Sequence[Graph]) -> Graph:
    """The figures that nodes settle on: the least counts and speeds, and the worst paths."""
    return graphs[0]._replace(
        speedintra=min(graph.speedintra for graph in graphs),
        speedinter=min(graph.speedinter for graph in graphs),
        typeintra=max((graph.typeintra for graph in graphs), key=PATH_TYPES.index),
        typeinter=max((graph.typeinter for graph in graphs), key=PATH_TYPES.index),
        samechannels=min(graph.samechannels for graph in graphs),
        orderings=graphs[0].orderings[: min(len(graph.orderings) for graph in graphs)],
    )


def checked_graph(fields: Any, gpus: int, is_ring: bool) -> Graph:
    """The graph that `fields` describe, for a node of `gpus` GPUs; raises BadField."""
    required = [name for name in Graph._fields if name != "latencyinter"]
    check_keys(fields, required, ["latencyinter", "id", "nchannels", "crossnic"])
    patterns = [RING] if is_ring else [BALANCED_TREE, SPLIT_TREE, PLAIN_TREE]
    return Graph(
        int(one_of(fields, "pattern", patterns)),
        _figure(fields["speedintra"], "speedintra", least=1e-3),
        _figure(fields["speedinter"], "speedinter", least=1e-3),
        _figure(fields.get("latencyinter", 0), "latencyinter", least=0),
        one_of(fields, "typeintra", PATH_TYPES),
        one_of(fields, "typeinter", PATH_TYPES),
        int(one_of(fields, "samechannels", [0, 1])),
        _orderings(fields["orderings"], gpus),
    )


def check_keys(fields: Any, required: Sequence[str], optional: Sequence[str]) -> None:
    if not isinstance(fields, Mapping):
        raise BadField(f"expected a dict with the keys {', '.join(required)}, not {fields!r:.60}")
    if unknown := [key for key in fields if key not in (*required, *optional)]:
        keys = ", ".join([*required, *optional])
        raise BadField(f"{unknown[0]!r:.60} is not a key; the keys are {keys}")
    if missing := [key for key in required if key not in fields]:
        raise BadField(f"{missing[0]} is missing")


def one_of(fields: Mapping[str, Any], key: str, choices: Sequence[Any]) -> Any:
    if fields[key] not in choices:
        raise BadField(f"{key} is {fields[key]!r:.60}; it must be {' or '.join(map(str, choices))}")
    return fields[key]


def _figure(value: Any, key: str, least: float) -> float:
    if not isinstance(value, Real) or not least <= float(value) < math.inf:
        raise BadField(f"{key} is {value!r:.60}; it must be a number of at least {least:g}")
    return float(value)


def _orderings(orderings: Any, gpus: int) -> tuple[Ordering, ...]:
    if not isinstance(orderings, list | tuple) or not 1 <= len(orderings) <= MAX_CHANNELS:
        raise BadField(f"there must be a list of 1 to {MAX_CHANNELS} orderings, one a channel")
    for channel, order in enumerate(orderings):
        is_list = isinstance(order, Sequence) and all(isinstance(gpu, Integral) for gpu in order)
        if not is_list or sorted(order) != list(range(gpus)):
            wanted = f"each of the node's {gpus} GPUs once"
            raise BadField(f"channel {channel} must list {wanted}, not {order!r:.100}")
    return tuple(tuple(map(int, order)) for order in orderings)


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
