from msl import Buffer, Program, Scatter, Topology, algorithm, chunk
from msl.library.machines import library_program, machine


@algorithm
def scatter_direct(
    ranks: int | None = None,
    instances: int = 1,
    protocol: str = "Simple",
    root: int = 0,
    inplace: bool = False,
    topology: Topology | None = None,
) -> Program:
    """Direct scatter: the root sends every block straight to its owner.

    It needs a link to every rank from the root, which has a threadblock for each in each instance.
    Cost for N ranks: 1 hop; the root sends (N-1)/N of its buffer, to N-1 peers at once.

    The runtime ignores the root, so the file is good only for calls with this `root`.
    With `inplace`, each output is the rank's own block of its input.
    """
    topology = machine(topology, ranks)
    collective = Scatter(topology.ranks, inplace=inplace, root=root)
    with library_program("scatter_direct", topology, collective, instances, protocol) as program:
        for rank in range(topology.ranks):
            chunk(root, Buffer.input, rank).copy(rank, Buffer.output, 0)
    return program
