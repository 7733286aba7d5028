from msl import AllReduce, Buffer, Program, Topology, algorithm
from msl.library.machines import (
    DEFAULT_LL128,
    channel_of,
    library_program,
    machine_and_rings,
    warn_of_dropped_rings,
)
from msl.library.patterns import on_each
from msl.phases import allgather, reduce_scatter


@algorithm
def allreduce_ring(
    ranks: int | None = None,
    instances: int = 1,
    protocol: str = DEFAULT_LL128,
    rings: int | None = None,
    inplace: bool = True,
    topology: Topology | None = None,
) -> Program:
    """Ring allreduce: the least data on the fewest links, for large messages.

    Each chunk is summed once round the ring and then passed round again.
    Cost for N ranks: 2(N-1) hops; each rank sends 2(N-1)/N of the buffer.

    `rings` rings that share no link each carry an equal share, on a channel of their own. The
    default is one, or with a topology as many as it holds and every target has channels and steps
    for. Asking for more than it holds is an error. A call's count must divide by N x `rings`, so
    ask for a power of two of rings if your sizes are powers of two.
    """
    is_default = rings is None and topology is not None
    topology, orders = machine_and_rings(topology, ranks, rings, instances)
    ranks = topology.ranks
    collective = AllReduce(ranks, ranks * len(orders), inplace)
    with library_program("allreduce_ring", topology, collective, instances, protocol) as program:
        if is_default:
            warn_of_dropped_rings(program, len(orders))
        for number, ring in enumerate(orders):
            data = on_each(ring, Buffer.input, number * ranks, ranks)
            result = on_each(ring, Buffer.output, number * ranks, ranks)
            group = [ring[-1], *ring[:-1]]  # so that chunk i sets out from the ring's rank i
            channel = channel_of(number, orders)
            shares = reduce_scatter(data, [group], method="ring", ch=channel)
            allgather(shares, [group], method="ring", into=result, ch=channel)
    return program
