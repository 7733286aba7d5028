from msl import AllGather, Buffer, Program, Topology, algorithm
from msl.library.machines import DEFAULT_LL, library_program, machine
from msl.library.patterns import on_each
from msl.phases import allgather


@algorithm
def allgather_allpairs(
    ranks: int | None = None,
    instances: int = 1,
    protocol: str = DEFAULT_LL,
    inplace: bool = True,
    topology: Topology | None = None,
) -> Program:
    """All-pairs allgather: one hop, for directly linked GPUs.

    Each rank sends its block straight to every other.
    Cost for N ranks: 1 hop; each rank sends (N-1)/N of the output, to N-1 peers at once.
    """
    topology = machine(topology, ranks)
    ranks = topology.ranks
    collective = AllGather(ranks, 1, inplace)
    with library_program(
        "allgather_allpairs", topology, collective, instances, protocol
    ) as program:
        data = on_each(range(ranks), Buffer.input, 0)
        result = on_each(range(ranks), Buffer.output, 0, ranks)
        allgather(data, [range(ranks)], method="allpairs", into=result)
    return program
