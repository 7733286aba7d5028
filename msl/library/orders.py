"""The order of the ranks in a rooted algorithm, with the root first."""

from msl import MslError, Topology
from msl.topology import disjoint_rings


def chain_from(topology: Topology, root: int, inwards: bool = False) -> list[int]:
    """All ranks along links that lead away from `root`, or, if `inwards`, towards it."""
    try:
        ring = disjoint_rings(topology, 1)[0]
    except MslError as error:
        if error.code != "no-link":
            raise
        return _walk(topology, root, inwards)
    return _starting_at(ring[::-1] if inwards else ring, root)


def tree_order(topology: Topology, root: int) -> list[int]:
    """For 2^k ranks, an order in which a binomial tree joins ranks that differ in one bit."""
    ranks = range(topology.ranks)
    if topology.ranks.bit_count() == 1:
        return [rank ^ root for rank in ranks]
    return _starting_at(list(ranks), root)


def _starting_at(ring: list[int], first: int) -> list[int]:
    start = ring.index(first)
    return ring[start:] + ring[:start]


def _walk(topology: Topology, root: int, inwards: bool) -> list[int]:
    """A line or an odd mesh has a chain but no ring. Where stuck, this leaves a link missing."""
    neighbours = topology.sources if inwards else topology.destinations
    chain, left = [root], set(range(topology.ranks)) - {root}
    while left:
        chain.append(min(left.intersection(neighbours(chain[-1])) or left))
        left.remove(chain[-1])
    return chain
