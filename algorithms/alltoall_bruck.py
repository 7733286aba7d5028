from msl import AllToAll, Buffer, Program, Topology, algorithm, chunk
from msl.library.machines import DEFAULT_LL, library_program, machine
from msl.library.patterns import packed


@algorithm
def alltoall_bruck(
    ranks: int | None = None,
    instances: int = 1,
    protocol: str = DEFAULT_LL,
    inplace: bool = False,
    topology: Topology | None = None,
) -> Program:
    """Bruck alltoall: a logarithmic number of messages and peers, for small blocks on many ranks.

    A block that is bound d ranks ahead jumps once for each bit of d. In each round, a rank packs
    all blocks that make the same jump into one message. It needs links 1, 2, 4, ... ranks ahead.
    Cost for N ranks: ceil(log2 N) rounds, and ceil(log2(2N/3)) hops, as a short last round needs
    nothing from the one before. Each rank sends B/N of the buffer, where B counts the set bits of
    1 to N-1: that is k/2 times the buffer for N = 2^k.

    `inplace` costs nothing more.
    """
    topology = machine(topology, ranks)
    ranks = topology.ranks
    collective = AllToAll(ranks, inplace=inplace)
    with library_program("alltoall_bruck", topology, collective, instances, protocol) as program:
        # held[rank][d] is the block now on `rank` whose whole journey is d ranks long.
        held = [
            [chunk(rank, Buffer.input, (rank + d) % ranks) for d in range(ranks)]
            for rank in range(ranks)
        ]
        for jump in (1 << bit for bit in range((ranks - 1).bit_length())):
            moving = [d for d in range(ranks) if d & jump]
            messages = [packed((held[r][d] for d in moving), r, "outgoing") for r in range(ranks)]
            for sender, message in enumerate(messages):
                arrived = message.copy((sender + jump) % ranks, "incoming")
                for d, block in zip(moving, arrived.split(len(moving)), strict=True):
                    held[arrived.rank][d] = block
        for rank in range(ranks):
            for d, block in enumerate(held[rank]):
                block.copy(rank, Buffer.output, (rank - d) % ranks)
    return program
