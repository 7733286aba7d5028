from msl import AllGather, Buffer, Program, Topology, algorithm
from msl.library.machines import DEFAULT_LL128, library_program, machine
from msl.library.patterns import on_each
from msl.phases import allgather


@algorithm
def allgather_recursive_doubling(
    ranks: int | None = None,
    instances: int = 1,
    protocol: str = DEFAULT_LL128,
    inplace: bool = True,
    topology: Topology | None = None,
) -> Program:
    """Recursive-doubling allgather: logarithmic hops, best on a power of two of ranks.

    The ranks form a hypercube. Along each dimension in turn, partners swap all that they hold.
    Cost for N = 2^k ranks: k hops; each rank sends (N-1)/N of the output.

    With N = 2^k + S ranks, S of them work through a neighbour. That adds 1 hop, or 2 if S > 2^k/2,
    and the busiest rank sends 2^t + min(2^t, S) further blocks for each t < k. Bruck does better.
    """
    topology = machine(topology, ranks)
    ranks = topology.ranks
    collective = AllGather(ranks, 1, inplace)
    with library_program(
        "allgather_recursive_doubling", topology, collective, instances, protocol
    ) as program:
        data = on_each(range(ranks), Buffer.input, 0)
        result = on_each(range(ranks), Buffer.output, 0, ranks)
        allgather(data, [range(ranks)], method="doubling", into=result)
    return program
