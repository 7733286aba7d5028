from msl import AllGather, Buffer, Program, Topology, algorithm
from msl.library.machines import (
    DEFAULT_LL128,
    channel_of,
    library_program,
    machine_and_rings,
    warn_of_dropped_rings,
)
from msl.library.patterns import blocks_of, on_each
from msl.phases import allgather


@algorithm
def allgather_ring(
    ranks: int | None = None,
    instances: int = 1,
    protocol: str = DEFAULT_LL128,
    rings: int | None = None,
    inplace: bool = True,
    topology: Topology | None = None,
) -> Program:
    """Ring allgather: the fewest links, for large messages.

    Each rank's block is passed once round the ring.
    Cost for N ranks: N-1 hops; each rank sends (N-1)/N of the output.

    `rings` rings that share no link each carry an equal share, on a channel of their own. The
    default is one, or with a topology as many as it holds and every target has channels and steps
    for. Asking for more than it holds is an error.
    """
    is_default = rings is None and topology is not None
    topology, orders = machine_and_rings(topology, ranks, rings, instances, laps=1)
    collective = AllGather(topology.ranks, len(orders), inplace)
    with library_program("allgather_ring", topology, collective, instances, protocol) as program:
        if is_default:
            warn_of_dropped_rings(program, len(orders), laps=1)
        for number, ring in enumerate(orders):
            shares = on_each(ring, Buffer.input, number)
            places = blocks_of([ring], Buffer.output, len(orders), number)
            allgather(shares, [ring], method="ring", into=places, ch=channel_of(number, orders))
    return program
