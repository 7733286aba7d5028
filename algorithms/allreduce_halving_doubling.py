from msl import AllReduce, Buffer, Program, Topology, algorithm
from msl.library.machines import library_program, machine
from msl.library.patterns import dimensions, on_each, surplus_folded
from msl.phases import allgather, reduce_scatter
from msl.support.units import checked_integer


@algorithm
def allreduce_halving_doubling(
    ranks: int | None = None,
    instances: int = 1,
    protocol: str = "Simple",
    ways: int = 1,
    inplace: bool = True,
    topology: Topology | None = None,
) -> Program:
    """Halving-doubling allreduce: the ring's traffic in a logarithmic number of hops.

    The ranks form a hypercube. Along each dimension in turn, partners split the range that they
    hold and each sums one half; then the halves are copied back in reverse order.
    Cost for N = 2^k ranks: 2k hops; each rank sends 2(N-1)/N of the buffer.

    With other counts, ranks beyond the first 2^k hand their data to a partner and get the result
    back. That adds 2 hops, and the partner sends one buffer more than among 2^k ranks.

    `ways` trees run in parallel, each on its own share of the chunks and channel, and each
    visiting the dimensions in another order, so that up to k links of a rank are busy at once.
    """
    topology = machine(topology, ranks, default_ranks=4)
    ranks, k = topology.ranks, dimensions(topology.ranks)
    corners = 1 << k
    collective = AllReduce(ranks, corners * checked_integer(ways, "ways", minimum=1), inplace)
    with library_program(
        "allreduce_halving_doubling", topology, collective, instances, protocol
    ) as program:
        for way in range(ways):
            cube, first = _hypercube(k, way), way * corners
            data = on_each(cube, Buffer.input, first, corners)
            result = on_each(cube, Buffer.output, first, corners)
            with surplus_folded(ranks, first, corners, ch=way):
                shares = reduce_scatter(data, [cube], method="halving", ch=way)
                allgather(shares, [cube], method="doubling", into=result, ch=way)
    return program


def _hypercube(k: int, way: int) -> list[int]:
    """The 2^k ranks, listed so that halving the list cuts the dimensions in this way's order."""
    turn = -1 if k and way // k % 2 else 1  # k more orders, backwards
    cube = [0]
    for step in range(k):
        distance = 1 << ((way + turn * step) % k)
        cube = [rank + side for rank in cube for side in (0, distance)]
    return cube
