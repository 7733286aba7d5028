from itertools import product

from msl import AllToAll, Buffer, Program, algorithm, chunk, fully_connected
from msl.quantities import whole_number


@algorithm
def alltoall_two_step(
    nodes: int = 2, gpus_per_node: int = 8, instances: int = 1, protocol: str = "Simple"
) -> Program:
    """Two-step alltoall: few, large messages between nodes.

    Inside a node, GPU g collects everything that is bound for GPU g of another node, and then
    sends it there as one message. Chunks for the same node go directly.
    Cost for M nodes of G GPUs: 2 hops; each rank sends M-1 network messages of G chunks, where a
    direct alltoall sends (M-1)G of one chunk.
    """
    ranks = whole_number(nodes, "nodes", 1) * whole_number(gpus_per_node, "gpus_per_node", 1)
    gpus, topology = range(gpus_per_node), fully_connected(ranks)
    with Program("alltoall_two_step", topology, AllToAll(ranks), instances, protocol) as program:
        for home, away in product(range(0, ranks, gpus_per_node), repeat=2):
            for gpu in gpus:
                relay, receiver = home + gpu, away + gpu
                parts = [chunk(home + sender, Buffer.input, receiver) for sender in gpus]
                if home == away:
                    for part in parts:
                        part.copy(receiver, Buffer.output, part.rank)
                else:
                    collected = [part.copy(relay, "outgoing") for part in parts]
                    collected[0].group(collected[-1]).copy(receiver, Buffer.output, home)
    return program
