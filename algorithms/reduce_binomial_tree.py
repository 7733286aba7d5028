from msl import Buffer, Program, Reduce, Topology, algorithm, chunk
from msl.library.machines import DEFAULT_LL, library_program, machine, tree_order
from msl.phases import reduce


@algorithm
def reduce_binomial_tree(
    ranks: int | None = None,
    instances: int = 1,
    protocol: str = DEFAULT_LL,
    root: int = 0,
    inplace: bool = True,
    topology: Topology | None = None,
) -> Program:
    """Binomial tree reduce: a logarithmic number of hops, for small messages.

    The root adds up the ranks 1, 2, 4, ... places after it, each of which has first summed a
    smaller such tree. For N = 2^k, the links of a hypercube suffice.
    Cost for N ranks: floor(log2 N) hops; each other rank sends the buffer once, and the root
    receives it ceil(log2 N) times.

    The runtime ignores the root, so the file is good only for calls with this `root`.
    With `inplace`, the sum replaces the root's input; ranks that pass a sum on work in a copy.
    Protocol Simple is an error on a topology of several nodes, where it would hang.
    """
    topology = machine(topology, ranks)
    collective = Reduce(topology.ranks, 1, inplace, root)
    order = tree_order(topology, root)
    with library_program(
        "reduce_binomial_tree", topology, collective, instances, protocol
    ) as program:
        inputs = {rank: chunk(rank, Buffer.input, 0) for rank in order}
        output = {root: chunk(root, Buffer.output, 0)}
        reduce(inputs, [order], method="binomial", into=output, keep=inplace)
    return program
