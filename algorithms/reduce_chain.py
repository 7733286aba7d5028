from msl import Buffer, Program, Reduce, Topology, algorithm, chunk
from msl.library.machines import DEFAULT_LL128, chain_from, library_program, machine
from msl.phases import reduce
from msl.support.units import checked_integer


@algorithm
def reduce_chain(
    ranks: int | None = None,
    instances: int = 1,
    protocol: str = DEFAULT_LL128,
    root: int = 0,
    chunks: int = 4,
    inplace: bool = True,
    topology: Topology | None = None,
) -> Program:
    """Chain reduce: each rank sends and receives the buffer once, for large messages.

    The ranks form a chain to the root along links that exist. Each adds its own data to a chunk
    and passes it on while the next arrives.
    Cost for N ranks: N-1 hops; each rank but the root sends the buffer once.

    `chunks` is the number of messages that the buffer is cut into; a call's count must be a
    multiple of `chunks` x `instances`.
    The runtime ignores the root, so the file is good only for calls with this `root`.
    With `inplace`, the sum replaces the root's input; ranks that pass a sum on work in a copy.
    Protocol Simple is an error on a topology of several nodes, where it would hang.
    """
    topology = machine(topology, ranks)
    collective = Reduce(topology.ranks, checked_integer(chunks, "chunks", minimum=1), inplace, root)
    order = chain_from(topology, root, inwards=True)
    with library_program("reduce_chain", topology, collective, instances, protocol) as program:
        inputs = {rank: chunk(rank, Buffer.input, 0, chunks) for rank in order}
        output = {root: chunk(root, Buffer.output, 0, chunks)}
        reduce(inputs, [order], method="chain", into=output, keep=inplace)
    return program
