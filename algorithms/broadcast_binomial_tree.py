from msl import Broadcast, Buffer, Program, Topology, algorithm, chunk
from msl.library.machines import DEFAULT_LL, library_program, machine, tree_order
from msl.phases import broadcast


@algorithm
def broadcast_binomial_tree(
    ranks: int | None = None,
    instances: int = 1,
    protocol: str = DEFAULT_LL,
    root: int = 0,
    inplace: bool = True,
    topology: Topology | None = None,
) -> Program:
    """Binomial tree broadcast: a logarithmic number of hops, for small messages.

    The root serves the ranks 1, 2, 4, ... places after it, and each of those is the root of a
    smaller such tree. For N = 2^k, the links of a hypercube suffice.
    Cost for N ranks: floor(log2 N) hops; the root sends the buffer ceil(log2 N) times.

    The runtime ignores the root, so the file is good only for calls with this `root`.
    With `inplace`, the root's input is its output.
    Protocol Simple is an error on a topology of several nodes, where it would hang.
    """
    topology = machine(topology, ranks)
    collective = Broadcast(topology.ranks, 1, inplace, root)
    order = tree_order(topology, root)
    with library_program(
        "broadcast_binomial_tree", topology, collective, instances, protocol
    ) as program:
        source = {root: chunk(root, Buffer.input, 0)}
        outputs = {rank: chunk(rank, Buffer.output, 0) for rank in order}
        broadcast(source, [order], method="binomial", into=outputs)
    return program
