from msl import AllReduce, Buffer, Program, Topology, algorithm
from msl.library.machines import DEFAULT_LL, library_program, machine
from msl.library.patterns import on_each


@algorithm
def allreduce_one_shot(
    ranks: int | None = None,
    instances: int = 1,
    protocol: str = DEFAULT_LL,
    inplace: bool = True,
    topology: Topology | None = None,
) -> Program:
    """One-shot allreduce: a single hop, for the smallest messages among directly linked GPUs.

    Every rank gathers all inputs in scratch and sums them. All add in the same order, so that they
    round alike and end with the same bits.
    Cost for N ranks: 1 hop; each rank sends N-1 times the buffer, to N-1 peers at once.
    Its scratch is N times the buffer, so on many ranks admit only small calls, with --max-bytes.
    """
    topology = machine(topology, ranks)
    ranks = topology.ranks
    collective = AllReduce(ranks, 1, inplace)
    with library_program(
        "allreduce_one_shot", topology, collective, instances, protocol
    ) as program:
        data = on_each(range(ranks), Buffer.input, 0)
        gathered = [[data[peer].copy(rank, "inputs") for peer in data] for rank in data]
        for rank, (first, *others) in enumerate(gathered):
            total = first.copy(rank, Buffer.output, 0)
            for other in others:
                total.reduce(other)
    return program
