from msl import AllReduce, Buffer, Program, algorithm, chunk, fully_connected


@algorithm
def allreduce_ring(
    ranks: int = 8, instances: int = 1, protocol: str = "LL128", inplace: bool = True
) -> Program:
    """Ring allreduce: the least data on the fewest links, for large messages.

    Each chunk is summed once round the ring and then passed round again.
    Cost for N ranks: 2(N-1) hops; each rank sends 2(N-1)/N of the buffer.
    """
    collective = AllReduce(ranks, chunk_factor=ranks, inplace=inplace)
    with Program(
        "allreduce_ring", fully_connected(ranks), collective, instances, protocol
    ) as program:
        for rank in range(ranks):
            chunk(rank, Buffer.input, 0, ranks).copy(rank, Buffer.output)
        for index in range(ranks):
            c = chunk(index, Buffer.output, index)
            for hop in range(1, ranks):
                c = chunk((index + hop) % ranks, Buffer.output, index).reduce(c)
            for hop in range(ranks - 1):
                c = c.copy((index + hop) % ranks)
    return program
