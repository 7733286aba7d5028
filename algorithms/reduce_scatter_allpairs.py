from msl import Buffer, Program, ReduceScatter, Topology, algorithm
from msl.library.machines import DEFAULT_LL, library_program, machine
from msl.library.patterns import on_each, sum_at_owners
from msl.phases import reduce_scatter
from msl.support.units import checked_integer


@algorithm
def reduce_scatter_allpairs(
    ranks: int | None = None,
    instances: int = 1,
    protocol: str = DEFAULT_LL,
    inplace: bool = True,
    topology: Topology | None = None,
    shards: int = 1,
    paired: bool = False,
) -> Program:
    """All-pairs reduce-scatter: one hop, for directly linked GPUs.

    Rank r collects block r from every other rank in scratch, and sums the copies.
    Cost for N ranks: 1 hop; each rank sends (N-1)/N of the input, to N-1 peers at once.

    `shards` cuts each rank's share into that many chunks, which different threadblocks sum; a
    call's count must divide by `shards`. With `paired`, one threadblock both sends to a peer
    and receives from it, which leaves room for more instances.
    """
    topology = machine(topology, ranks)
    ranks = topology.ranks
    collective = ReduceScatter(ranks, checked_integer(shards, "shards", minimum=1), inplace)
    with library_program(
        "reduce_scatter_allpairs", topology, collective, instances, protocol
    ) as program:
        data = on_each(range(ranks), Buffer.input, 0, ranks * shards)
        result = on_each(range(ranks), Buffer.output, 0, shards)
        if shards == 1 and not paired:
            reduce_scatter(data, [range(ranks)], method="allpairs", into=result)
        else:
            sum_at_owners(data, result, paired)
    return program
