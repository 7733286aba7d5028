from msl import Buffer, Program, ReduceScatter, Topology, algorithm
from msl.library.machines import DEFAULT_LL128, library_program, machine
from msl.library.patterns import on_each
from msl.phases import reduce_scatter


@algorithm
def reduce_scatter_recursive_halving(
    ranks: int | None = None,
    instances: int = 1,
    protocol: str = DEFAULT_LL128,
    inplace: bool = True,
    topology: Topology | None = None,
) -> Program:
    """Recursive-halving reduce-scatter: logarithmic hops, best on a power of two of ranks.

    The ranks form a hypercube. Along each dimension in turn, partners split the range that they
    hold and each sums one half.
    Cost for N = 2^k ranks: k hops; each rank sends (N-1)/N of the input.

    With N = 2^k + S ranks, S of them work through a neighbour. That adds 1 hop, or 2 if S > 2^k/2,
    and no rank sends more.
    """
    topology = machine(topology, ranks)
    ranks = topology.ranks
    collective = ReduceScatter(ranks, 1, inplace)
    with library_program(
        "reduce_scatter_recursive_halving", topology, collective, instances, protocol
    ) as program:
        data = on_each(range(ranks), Buffer.input, 0, ranks)
        result = on_each(range(ranks), Buffer.output, 0)
        reduce_scatter(data, [range(ranks)], method="halving", into=result)
    return program
