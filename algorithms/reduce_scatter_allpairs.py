from msl import Buffer, Program, ReduceScatter, Topology, algorithm
from msl.library.programs import library_program, machine
from msl.library.ranges import on_each
from msl.phases import reduce_scatter


@algorithm
def reduce_scatter_allpairs(
    ranks: int | None = None,
    instances: int = 1,
    protocol: str = "LL",
    inplace: bool = True,
    topology: Topology | None = None,
) -> Program:
    """All-pairs reduce-scatter: one hop, for directly linked GPUs.

    Rank r collects block r from every other rank in scratch, and sums the copies.
    Cost for N ranks: 1 hop; each rank sends (N-1)/N of the input, to N-1 peers at once.
    """
    topology = machine(topology, ranks)
    ranks = topology.ranks
    collective = ReduceScatter(ranks, 1, inplace)
    with library_program(
        "reduce_scatter_allpairs", topology, collective, instances, protocol
    ) as program:
        data = on_each(range(ranks), Buffer.input, 0, ranks)
        result = on_each(range(ranks), Buffer.output, 0)
        reduce_scatter(data, [range(ranks)], method="allpairs", into=result)
    return program
