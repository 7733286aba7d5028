from msl import Buffer, Program, ReduceScatter, Topology, algorithm
from msl.library.machines import DEFAULT_LL128, library_program, machine
from msl.library.patterns import on_each
from msl.phases import reduce_scatter


@algorithm
def reduce_scatter_bruck(
    ranks: int | None = None,
    instances: int = 1,
    protocol: str = DEFAULT_LL128,
    inplace: bool = True,
    topology: Topology | None = None,
) -> Program:
    """Bruck reduce-scatter: a logarithmic number of hops for any rank count, for small messages.

    The Bruck allgather backwards: each rank passes partial sums to the rank 2^t after it, for
    falling t, until it holds only its own block.
    Cost for N ranks: ceil(log2 N) rounds, of which a short first one overlaps the next, which
    leaves ceil(log2(2N/3)) hops; each rank sends (N-1)/N of the input.
    """
    topology = machine(topology, ranks)
    ranks = topology.ranks
    collective = ReduceScatter(ranks, 1, inplace)
    with library_program(
        "reduce_scatter_bruck", topology, collective, instances, protocol
    ) as program:
        data = on_each(range(ranks), Buffer.input, 0, ranks)
        result = on_each(range(ranks), Buffer.output, 0)
        reduce_scatter(data, [range(ranks)], method="bruck", into=result)
    return program
