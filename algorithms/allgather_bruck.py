from msl import AllGather, Buffer, Program, Topology, algorithm
from msl.library.machines import DEFAULT_LL128, library_program, machine
from msl.library.patterns import on_each
from msl.phases import allgather


@algorithm
def allgather_bruck(
    ranks: int | None = None,
    instances: int = 1,
    protocol: str = DEFAULT_LL128,
    inplace: bool = True,
    topology: Topology | None = None,
) -> Program:
    """Bruck allgather: a logarithmic number of hops for any rank count, for small messages.

    In round t, each rank sends the blocks that it holds to the rank 2^t before it, less those which
    that rank has. Blocks land in their final places, so nothing is rotated afterwards.
    Cost for N ranks: ceil(log2 N) rounds, of which a short last one overlaps the one before, which
    leaves ceil(log2(2N/3)) hops; each rank sends (N-1)/N of the output.
    """
    topology = machine(topology, ranks)
    ranks = topology.ranks
    collective = AllGather(ranks, 1, inplace)
    with library_program("allgather_bruck", topology, collective, instances, protocol) as program:
        data = on_each(range(ranks), Buffer.input, 0)
        result = on_each(range(ranks), Buffer.output, 0, ranks)
        allgather(data, [range(ranks)], method="bruck", into=result)
    return program
