from msl import Buffer, Program, ReduceScatter, Topology, algorithm
from msl.library.machines import (
    DEFAULT_LL128,
    channel_of,
    library_program,
    machine_and_rings,
    warn_of_dropped_rings,
)
from msl.library.patterns import blocks_of, on_each
from msl.phases import reduce_scatter


@algorithm
def reduce_scatter_ring(
    ranks: int | None = None,
    instances: int = 1,
    protocol: str = DEFAULT_LL128,
    rings: int | None = None,
    inplace: bool = True,
    topology: Topology | None = None,
) -> Program:
    """Ring reduce-scatter: the fewest links, for large messages.

    Each block is summed once round the ring, and ends at the rank that keeps it.
    Cost for N ranks: N-1 hops; each rank sends (N-1)/N of the input.

    `rings` rings that share no link each carry an equal share, on a channel of their own. The
    default is one, or with a topology as many as it holds and every target has channels and steps
    for. Asking for more than it holds is an error.
    """
    is_default = rings is None and topology is not None
    topology, orders = machine_and_rings(topology, ranks, rings, instances, laps=1)
    collective = ReduceScatter(topology.ranks, len(orders), inplace)
    with library_program(
        "reduce_scatter_ring", topology, collective, instances, protocol
    ) as program:
        if is_default:
            warn_of_dropped_rings(program, len(orders), laps=1)
        for number, ring in enumerate(orders):
            data = blocks_of([ring], Buffer.input, len(orders), number)
            result = on_each(ring, Buffer.output, number)
            reduce_scatter(data, [ring], method="ring", into=result, ch=channel_of(number, orders))
    return program
