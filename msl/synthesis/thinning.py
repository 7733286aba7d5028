"""Fewer peers for each rank, where a switch offers more than a file has threadblocks for."""

import numpy as np
from scipy.sparse.csgraph import connected_components

from msl.ir.columns import Flags, Ints
from msl.topology import Topology


def node_of_ranks(topology: Topology) -> Ints:
    """All ranks count as one node if the topology does not say."""
    return np.arange(topology.ranks) * len(topology.node_ranks or [()]) // topology.ranks


def on_rails(topology: Topology, linked: Flags) -> Flags:
    """Across a network switch, only the pairs that have the same place in their nodes."""
    node = node_of_ranks(topology)
    remote = node[:, None] != node
    last = topology.ranks - 1
    if not remote.any() or not linked[remote].all() or len(topology.route(0, last)) == 2:
        return linked
    place = np.arange(topology.ranks) % int((node == 0).sum())
    return _if_connected(linked & (~remote | (place[:, None] == place)), linked)


def with_few_peers(topology: Topology, linked: Flags, most: int) -> Flags:
    """At most `most` peers of a rank in its node, and as many outside it."""
    node, ranks = node_of_ranks(topology), topology.ranks
    kept = linked.copy()
    for rank in range(ranks):
        around = (np.arange(1, ranks) + rank) % ranks
        around = around[linked[rank, around]]
        for peers in around[node[around] == node[rank]], around[node[around] != node[rank]]:
            if len(peers) > most:
                kept[rank, np.delete(peers, _strides(len(peers), most))] = False
    return _if_connected(kept, linked)


def _strides(peers: int, most: int) -> list[int]:
    """Near neighbours and even strides, so that any peer is two hops away where that can be."""
    near = most // 2
    far = np.linspace(near - 1, peers, most - near + 1, endpoint=False)[1:]
    return [*range(near), *np.ceil(far).astype(int).clip(max=peers - 1).tolist()]


def _if_connected(thinned: Flags, whole: Flags) -> Flags:
    return thinned if connected_components(thinned, connection="strong")[0] == 1 else whole
