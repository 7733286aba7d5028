from msl import Broadcast, Buffer, Program, Topology, algorithm, chunk
from msl.library.machines import DEFAULT_LL128, chain_from, library_program, machine
from msl.phases import broadcast
from msl.support.units import checked_integer


@algorithm
def broadcast_chain(
    ranks: int | None = None,
    instances: int = 1,
    protocol: str = DEFAULT_LL128,
    root: int = 0,
    chunks: int = 4,
    inplace: bool = True,
    topology: Topology | None = None,
) -> Program:
    """Chain broadcast: each rank sends the buffer once, for large messages.

    The ranks form a chain along links that exist, and each passes a chunk on while the next
    arrives. Cost for N ranks: N-1 hops; each rank but the last sends the buffer once.

    `chunks` is the number of messages that the buffer is cut into; a call's count must be a
    multiple of `chunks` x `instances`.
    The runtime ignores the root, so the file is good only for calls with this `root`.
    With `inplace`, the root's input is its output.
    Protocol Simple is an error on a topology of several nodes, where it would hang.
    """
    topology = machine(topology, ranks)
    collective = Broadcast(
        topology.ranks, checked_integer(chunks, "chunks", minimum=1), inplace, root
    )
    order = chain_from(topology, root)
    with library_program("broadcast_chain", topology, collective, instances, protocol) as program:
        source = {root: chunk(root, Buffer.input, 0, chunks)}
        outputs = {rank: chunk(rank, Buffer.output, 0, chunks) for rank in order}
        broadcast(source, [order], method="chain", into=outputs)
    return program
