from msl import AllReduce, Buffer, Program, Topology, algorithm, chunk
from msl.library.machines import DEFAULT_LL, library_program, machine
from msl.library.patterns import dimensions, surplus_folded


@algorithm
def allreduce_recursive_doubling(
    ranks: int | None = None,
    instances: int = 1,
    protocol: str = DEFAULT_LL,
    inplace: bool = True,
    topology: Topology | None = None,
) -> Program:
    """Recursive-doubling allreduce: half the hops of halving-doubling, for the smallest messages.

    The ranks form a hypercube. Along each dimension in turn, partners swap their whole sums so far,
    and both add them.
    Cost for N = 2^k ranks: k hops; each rank sends k times the buffer.

    With N = 2^k + S ranks, S of them hand their data to a partner and get the result back. That
    adds 1 hop, or 2 if S > 2^k/2, and the partner sends one buffer more than among 2^k ranks.
    """
    topology = machine(topology, ranks)
    ranks, k = topology.ranks, dimensions(topology.ranks)
    cube = range(1 << k)
    collective = AllReduce(ranks, 1, inplace)
    with (
        library_program(
            "allreduce_recursive_doubling", topology, collective, instances, protocol
        ) as program,
        surplus_folded(ranks, 0, 1),
    ):
        sums = [chunk(rank, Buffer.input, 0) for rank in cube]
        for dimension in range(k):
            # Out of place, the last sum is formed in the output, which spares a copy.
            in_output = dimension == k - 1 and not inplace
            landing = Buffer.output if in_output else "received"
            theirs = [
                sums[rank ^ (1 << dimension)].copy(rank, landing, 0 if in_output else dimension)
                for rank in cube
            ]
            totals, addends = (theirs, sums) if in_output else (sums, theirs)
            sums = [totals[rank].reduce(addends[rank]) for rank in cube]
        for rank in cube:
            sums[rank].copy(rank, Buffer.output)
    return program
