from itertools import permutations

from msl import AllReduce, Buffer, Program, Topology, algorithm
from msl.library.machines import DEFAULT_LL, library_program, machine
from msl.library.patterns import on_each, sent, sum_at_owners
from msl.phases import allreduce
from msl.support.units import checked_integer


@algorithm
def allreduce_allpairs(
    ranks: int | None = None,
    instances: int = 1,
    protocol: str = DEFAULT_LL,
    inplace: bool = True,
    topology: Topology | None = None,
    shards: int = 1,
    paired: bool = False,
) -> Program:
    """All-pairs allreduce: two hops, for small messages among directly linked GPUs.

    Also called two-shot. Rank r collects chunk r from every other rank, sums the copies, and sends
    the sum to all.
    Cost for N ranks: 2 hops; each rank sends 2(N-1)/N of the buffer, to N-1 peers at once.

    `shards` cuts each rank's share into that many chunks, which different threadblocks sum; a
    call's count must divide by N x `shards`. With `paired`, one threadblock both sends to a peer
    and receives from it, which leaves room for more instances.
    """
    topology = machine(topology, ranks)
    ranks = topology.ranks
    collective = AllReduce(ranks, ranks * checked_integer(shards, "shards", minimum=1), inplace)
    with library_program(
        "allreduce_allpairs", topology, collective, instances, protocol
    ) as program:
        data = on_each(range(ranks), Buffer.input, 0, ranks * shards)
        result = on_each(range(ranks), Buffer.output, 0, ranks * shards)
        if shards == 1 and not paired:
            allreduce(data, [range(ranks)], method="allpairs", into=result)
        else:
            places = {rank: whole.split(ranks) for rank, whole in result.items()}
            sum_at_owners(data, {rank: places[rank][rank] for rank in places}, paired)
            for owner, peer in permutations(places, 2):
                sent(places[owner][owner], places[peer][owner], paired)
    return program
