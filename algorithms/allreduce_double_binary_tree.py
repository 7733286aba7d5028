from collections.abc import Iterator

from msl import AllReduce, Buffer, Program, Topology, algorithm, chunk
from msl.library.machines import DEFAULT_LL128, library_program, machine
from msl.library.patterns import dimensions


@algorithm
def allreduce_double_binary_tree(
    ranks: int | None = None,
    instances: int = 1,
    protocol: str = DEFAULT_LL128,
    inplace: bool = True,
    topology: Topology | None = None,
) -> Program:
    """Double binary tree allreduce: logarithmic hops and few peers, for many nodes.

    Each half of the buffer is summed up a binary tree and copied back down, on its own channel. A
    rank with children in one tree is a leaf of the other, which evens out the traffic.
    Cost for N ranks: 2 floor(log2 N) hops; a rank sends at most twice the buffer (N/2 times for 2
    or 3 ranks).
    """
    topology = machine(topology, ranks)
    ranks = topology.ranks
    collective = AllReduce(ranks, 2, inplace)
    with library_program(
        "allreduce_double_binary_tree", topology, collective, instances, protocol
    ) as program:
        for half in range(2):
            # Odd places are leaves, so moving every rank by one place swaps the roles.
            sums = {
                place: chunk((place - 1 + half) % ranks, Buffer.input, half)
                for place in range(1, ranks + 1)
            }
            root = 1 << dimensions(ranks)
            edges = list(_edges_below(root, ranks))
            for parent, child in reversed(edges):
                sums[parent].reduce(sums[child], ch=half)
            sums[root] = sums[root].copy(sums[root].rank, Buffer.output)
            for parent, child in edges:
                sums[child] = sums[parent].copy(sums[child].rank, ch=half)
    return program


def _edges_below(parent: int, places: int) -> Iterator[tuple[int, int]]:
    """The (parent, child) edges, parents first, of a search tree of the places from 1."""
    reach = (parent & -parent) // 2
    if not reach:
        return
    children = [parent - reach]
    while parent + reach > places:  # the last subtree may be short
        reach //= 2
    if reach:
        children.append(parent + reach)
    for child in children:
        yield parent, child
        yield from _edges_below(child, places)
