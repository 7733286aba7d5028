from msl import AllReduce, Buffer, Program, Topology, algorithm
from msl.library.programs import library_program, machine
from msl.library.ranges import on_each
from msl.phases import allreduce


@algorithm
def allreduce_allpairs(
    ranks: int | None = None,
    instances: int = 1,
    protocol: str = "LL",
    inplace: bool = True,
    topology: Topology | None = None,
) -> Program:
    """All-pairs allreduce: two hops, for small messages among directly linked GPUs.

    Also called two-shot. Rank r collects chunk r from every other rank, sums the copies, and sends
    the sum to all.
    Cost for N ranks: 2 hops; each rank sends 2(N-1)/N of the buffer, to N-1 peers at once.
    """
    topology = machine(topology, ranks)
    ranks = topology.ranks
    collective = AllReduce(ranks, ranks, inplace)
    with library_program(
        "allreduce_allpairs", topology, collective, instances, protocol
    ) as program:
        data = on_each(range(ranks), Buffer.input, 0, ranks)
        result = on_each(range(ranks), Buffer.output, 0, ranks)
        allreduce(data, [range(ranks)], method="allpairs", into=result)
    return program
