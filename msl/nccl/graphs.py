"""The rings and trees that NCCL builds, within a node and between nodes."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from numbers import Integral, Real
from typing import Any, NamedTuple

from msl.nccl.settings import MAX_CHANNELS, check_size

PATH_TYPES = "LOC", "NVL", "NVB", "PIX", "PXB", "PXN", "PHB", "SYS"
"""NCCL's names for the kinds of path between two devices, from best to worst."""

_LATER_PATH_TYPES = {"C2C": "PIX", "P2C": "PXN", "NET": "SYS", "DIS": "SYS"}
"""The other kinds that logs and dumps name, each with the nearest of those that is no better."""

BALANCED_TREE, SPLIT_TREE, PLAIN_TREE, RING = 1, 2, 3, 4
"""NCCL's numbers for the patterns of a graph."""

DEFAULT_CC = 80
"""The compute capability that is assumed where none is given: an A100's."""

_HOOKS = {BALANCED_TREE: (1, 0), SPLIT_TREE: (1, 1), PLAIN_TREE: (0, 0)}
"""The places in a node's chain below which its first and its second child node hang."""

Ordering = tuple[int, ...]
"""A node's GPUs, numbered from 0, in the order in which one channel passes them."""

Nodes = tuple[tuple[int, ...], ...]
"""The ranks of each node."""


class NcclGraph(NamedTuple):
    """The result of NCCL's search for rings or for trees within one node.

    The fields are the attributes of a graph dump. Speeds are GB/s for one channel, within the node
    (intra) and between nodes (inter). There is one ordering for each channel.
    """

    pattern: int
    speedintra: float
    speedinter: float
    latencyinter: float
    typeintra: str
    typeinter: str
    samechannels: int
    orderings: tuple[Ordering, ...]


class NodeGraphs(NamedTuple):
    """The ring graph and the tree graph of one node."""

    ring: NcclGraph
    tree: NcclGraph


class Tree(NamedTuple):
    """A tree over all ranks. A rank adds `children[rank]` to its own value in that order."""

    root: int
    children: tuple[tuple[int, ...], ...]


class NcclChannel(NamedTuple):
    """One channel's ring and tree. The ring starts at rank 0, and each rank sends to the next."""

    ring: tuple[int, ...]
    tree: Tree


class BadField(Exception):
    """A problem with a field of a graph. The code that read the field adds its place."""


def no_worse(path_type: str, than: str) -> bool:
    return PATH_TYPES.index(path_type) <= PATH_TYPES.index(than)


def usual_tree(gpus: int) -> int:
    """The pattern of tree that NCCL usually picks for a node of `gpus` GPUs."""
    return BALANCED_TREE if gpus > 1 else PLAIN_TREE


def equal_nodes(nodes: int, size: int) -> Nodes:
    """`nodes` nodes of `size` consecutive ranks each."""
    check_size(nodes * size, size)
    firsts = range(0, nodes * size, size)
    return tuple(tuple(range(first, first + size)) for first in firsts)


def default_graphs(nodes: int, size: int) -> NodeGraphs:
    """The graphs of `nodes` nodes that each have `size` A100s on an NVSwitch."""
    if nodes == 1:
        firsts, speed = [0] * 12, 20
    else:
        firsts, speed = list(range(min(size, 8))), 24
    orderings = tuple((*range(first, size), *range(first)) for first in firsts)
    ring = NcclGraph(
        pattern=RING,
        speedintra=speed,
        speedinter=speed,
        latencyinter=0,
        typeintra="NVL" if size > 1 else "LOC",
        typeinter="PIX" if nodes == 1 else "PXB",
        samechannels=int(not any(firsts)),
        orderings=orderings,
    )
    return NodeGraphs(ring, ring._replace(pattern=usual_tree(size)))


def agreed(graphs: Sequence[NcclGraph]) -> NcclGraph:
    """The graph that nodes agree on: the minimum counts and speeds, and the worst paths."""
    return graphs[0]._replace(
        speedintra=min(graph.speedintra for graph in graphs),
        speedinter=min(graph.speedinter for graph in graphs),
        typeintra=max((graph.typeintra for graph in graphs), key=PATH_TYPES.index),
        typeinter=max((graph.typeinter for graph in graphs), key=PATH_TYPES.index),
        samechannels=min(graph.samechannels for graph in graphs),
        orderings=graphs[0].orderings[: min(len(graph.orderings) for graph in graphs)],
    )


def checked_graph(fields: Any, gpus: int, is_ring: bool) -> NcclGraph:
    """The graph that `fields` describe, for a node of `gpus` GPUs; raises BadField."""
    required = [name for name in NcclGraph._fields if name != "latencyinter"]
    check_keys(fields, required, ["latencyinter", "id", "nchannels", "crossnic"])
    patterns = [RING] if is_ring else [BALANCED_TREE, SPLIT_TREE, PLAIN_TREE]
    return NcclGraph(
        int(_one_of(fields, "pattern", patterns)),
        _number(fields["speedintra"], "speedintra", minimum=1e-3),
        _number(fields["speedinter"], "speedinter", minimum=1e-3),
        _number(fields.get("latencyinter", 0), "latencyinter", minimum=0),
        _one_of(fields, "typeintra", PATH_TYPES),
        _one_of(fields, "typeinter", PATH_TYPES),
        int(_one_of(fields, "samechannels", [0, 1])),
        _orderings(fields["orderings"], gpus),
    )


def with_known_paths(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A graph's fields, with each kind of path as one of `PATH_TYPES`."""
    paths = {key: fields[key] for key in ("typeintra", "typeinter") if key in fields}
    return {**fields, **{key: _LATER_PATH_TYPES.get(path, path) for key, path in paths.items()}}


def check_keys(fields: Any, required: Sequence[str], optional: Sequence[str]) -> None:
    if not isinstance(fields, Mapping):
        raise BadField(f"expected a dict with the keys {', '.join(required)}, not {fields!r:.60}")
    if unknown := [key for key in fields if key not in (*required, *optional)]:
        keys = ", ".join([*required, *optional])
        raise BadField(f"{unknown[0]!r:.60} is not a key; the keys are {keys}")
    if missing := [key for key in required if key not in fields]:
        raise BadField(f"{missing[0]} is missing")


def _one_of(fields: Mapping[str, Any], key: str, choices: Sequence[Any]) -> Any:
    if fields[key] not in choices:
        raise BadField(f"{key} is {fields[key]!r:.60}; it must be {' or '.join(map(str, choices))}")
    return fields[key]


def _number(value: Any, key: str, minimum: float) -> float:
    if not isinstance(value, Real) or not minimum <= float(value) < math.inf:
        raise BadField(f"{key} is {value!r:.60}; it must be a number of at least {minimum:g}")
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


def floor_log2(number: int) -> int:
    return max(0, number.bit_length() - 1)


def joined_ring(chains: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """The ring that passes each node's chain of ranks in turn, starting at rank 0."""
    ranks = [rank for chain in chains for rank in chain]
    first = ranks.index(0)
    return (*ranks[first:], *ranks[:first])


def joined_tree(chains: Sequence[Sequence[int]], patterns: Sequence[int], second: bool) -> Tree:
    """The first or the `second` tree of NCCL's double binary tree, each node being a chain."""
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
    """The two children of a node in NCCL's binary tree over nodes; None for an absent one."""
    if node == 0:
        return None, (1 << floor_log2(nodes - 1) if nodes > 1 else None)
    reach = (node & -node) // 2
    later = (node + (reach >> shift) for shift in range(reach.bit_length()))
    return (node - reach if reach else None), next((v for v in later if v < nodes), None)
