from msl import Buffer, Gather, Program, Topology, algorithm, chunk
from msl.library.machines import library_program, machine


@algorithm
def gather_direct(
    ranks: int | None = None,
    instances: int = 1,
    protocol: str = "Simple",
    root: int = 0,
    inplace: bool = False,
    topology: Topology | None = None,
) -> Program:
    """Direct gather: every rank sends its block straight to the root.

    It needs a link from every rank to the root, which has a threadblock for each in each instance.
    Cost for N ranks: 1 hop; each other rank sends 1/N of the root's buffer.

    The runtime ignores the root, so the file is good only for calls with this `root`.
    With `inplace`, each input is the rank's own block of its output.
    """
    topology = machine(topology, ranks)
    collective = Gather(topology.ranks, inplace=inplace, root=root)
    with library_program("gather_direct", topology, collective, instances, protocol) as program:
        for rank in range(topology.ranks):
            chunk(rank, Buffer.input, 0).copy(root, Buffer.output, rank)
    return program
