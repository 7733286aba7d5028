from msl import AllToAll, Program, Topology, algorithm
from msl.library.machines import library_program, machine
from msl.library.patterns import blocks_within, deliver


@algorithm
def alltoall_direct(
    ranks: int | None = None,
    instances: int = 1,
    protocol: str = "Simple",
    inplace: bool = False,
    topology: Topology | None = None,
) -> Program:
    """Direct alltoall: one hop and the least data, among directly linked GPUs.

    Each rank sends every block straight to its owner. It needs a link between every pair of
    ranks, and a threadblock for each peer in each instance.
    Cost for N ranks: 1 hop; each rank sends (N-1)/N of the buffer, to N-1 peers at once.

    With `inplace`, blocks arrive in scratch and take one more local copy.
    """
    topology = machine(topology, ranks)
    collective = AllToAll(topology.ranks, inplace=inplace)
    with library_program("alltoall_direct", topology, collective, instances, protocol) as program:
        deliver(blocks_within(range(topology.ranks)), inplace)
    return program
