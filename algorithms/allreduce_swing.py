from msl import AllReduce, Buffer, Program, Topology, algorithm
from msl.library.machines import library_program, machine
from msl.library.patterns import dimensions, on_each, surplus_folded
from msl.phases import allgather, reduce_scatter


@algorithm
def allreduce_swing(
    ranks: int | None = None,
    instances: int = 1,
    protocol: str = "Simple",
    inplace: bool = True,
    topology: Topology | None = None,
) -> Program:
    """Swing allreduce: halving-doubling between near ranks, for routed and tapered networks.

    In round t, even ranks pair with the rank 1, -1, 3, -5, 11, ... places on (the powers of -2,
    summed up to t), and odd ranks as far the other way. No partner is much more than N/3 places
    away, where halving-doubling reaches N/2, and the largest messages go to neighbours. Nothing is
    relayed, so the network must route those pairs, as routed(ring(64)) does and ring(64) does not.
    Cost for N = 2^k ranks: 2k hops; each rank sends 2(N-1)/N of the buffer.

    With other counts, ranks beyond the first 2^k hand their data to a partner and get the result
    back. That adds 2 hops, and the partner sends one buffer more than among 2^k ranks.
    """
    topology = machine(topology, ranks)
    k = dimensions(topology.ranks)
    corners, rounds = 1 << k, _pairs_by_round(k)
    collective = AllReduce(topology.ranks, corners, inplace)
    with (
        library_program("allreduce_swing", topology, collective, instances, protocol) as program,
        surplus_folded(topology.ranks, 0, corners),
    ):
        held = on_each(range(corners), Buffer.input, 0, corners)
        for pairs in rounds:
            held = reduce_scatter(held, pairs)
        held = {rank: share.copy(rank, Buffer.output) for rank, share in held.items()}
        for pairs in reversed(rounds):
            held = allgather(held, pairs)
    return program


def _pairs_by_round(k: int) -> list[list[list[int]]]:
    """Each round's pairs. The first of a pair keeps the lower half of their range."""
    corners = 1 << k
    # Ranks that later rounds connect must keep the same half, so the lowest of them decides.
    lowest = list(range(corners))
    rounds = []
    for t in reversed(range(k)):
        swing = sum((-2) ** power for power in range(t + 1))
        pairs = [[even, (even + swing) % corners] for even in range(0, corners, 2)]
        for pair in pairs:
            pair.sort(key=lowest.__getitem__)
            lowest[pair[1]] = lowest[pair[0]]
        rounds.append(pairs)
    return rounds[::-1]
