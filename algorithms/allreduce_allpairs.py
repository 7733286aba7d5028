from itertools import permutations

from msl import AllReduce, Buffer, Program, algorithm, chunk, fully_connected


@algorithm
def allreduce_allpairs(
    ranks: int = 8, instances: int = 1, protocol: str = "LL", inplace: bool = True
) -> Program:
    """All-pairs allreduce: two hops, for small messages among directly linked GPUs.

    Rank r collects chunk r from every other rank, sums the copies, and sends the sum to all.
    Cost for N ranks: 2 hops; each rank sends 2(N-1)/N of the buffer, to N-1 peers at once.
    """
    collective = AllReduce(ranks, chunk_factor=ranks, inplace=inplace)
    topology = fully_connected(ranks)
    with Program("allreduce_allpairs", topology, collective, instances, protocol) as program:
        sums = [chunk(rank, Buffer.input, rank).copy(rank, Buffer.output) for rank in range(ranks)]
        for owner, peer in permutations(range(ranks), 2):
            sums[owner].reduce(chunk(peer, Buffer.input, owner).copy(owner, "received"))
        for owner, peer in permutations(range(ranks), 2):
            sums[owner].copy(peer)
    return program
