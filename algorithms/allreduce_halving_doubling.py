from msl import AllReduce, Buffer, Program, algorithm, chunk, fully_connected
from msl.quantities import whole_number


@algorithm
def allreduce_halving_doubling(
    ranks: int = 4,
    instances: int = 1,
    protocol: str = "Simple",
    ways: int = 1,
    inplace: bool = True,
) -> Program:
    """Halving-doubling allreduce: the ring's traffic in a logarithmic number of hops.

    The ranks form a hypercube. Along each dimension in turn, partners split the range that they
    hold and each sums one half; then the halves are copied back in reverse order.
    Cost for N = 2^k ranks: 2k hops; each rank sends 2(N-1)/N of the buffer. Ranks beyond the
    largest power of two hand their data to a partner and get the result back: 2 more hops.

    `ways` trees run in parallel, each on its own share of the chunks and channel, and each
    visiting the dimensions in another order, so that up to k links of a rank are busy at once.
    """
    topology = fully_connected(ranks)
    dimensions = topology.ranks.bit_length() - 1
    cube = 1 << dimensions
    collective = AllReduce(ranks, cube * whole_number(ways, "ways", least=1), inplace)
    with Program(
        "allreduce_halving_doubling", topology, collective, instances, protocol
    ) as program:
        for way in range(ways):
            turn = -1 if dimensions and way // dimensions % 2 else 1  # k more orders, backwards
            order = [1 << (way + turn * step) % dimensions for step in range(dimensions)]
            _one_tree(ranks, cube, order, first_chunk=way * cube, channel=way)
    return program


def _one_tree(ranks: int, cube: int, order: list[int], first_chunk: int, channel: int) -> None:
    held = [chunk(rank, Buffer.input, first_chunk, cube) for rank in range(ranks)]
    for rank in range(cube):
        held[rank] = held[rank].copy(rank, Buffer.output)
    for extra in range(cube, ranks):
        held[extra - cube].reduce(held[extra], ch=channel)

    for distance in order:
        halves = [held[rank].split(2) for rank in range(cube)]
        for rank in range(cube):
            side = 1 if rank & distance else 0
            held[rank] = halves[rank][side].reduce(halves[rank ^ distance][side], ch=channel)

    for distance in reversed(order):
        arrived = [held[rank ^ distance].copy(rank, ch=channel) for rank in range(cube)]
        held[:cube] = [held[rank].group(arrived[rank]) for rank in range(cube)]

    for extra in range(cube, ranks):
        held[extra - cube].copy(extra, ch=channel)
