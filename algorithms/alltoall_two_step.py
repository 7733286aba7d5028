from msl import AllToAll, Buffer, Program, Topology, algorithm, chunk
from msl.library.machines import cluster, library_program
from msl.library.patterns import Delivery, blocks_within, deliver, node_pairs, packed


@algorithm
def alltoall_two_step(
    nodes: int | None = None,
    gpus_per_node: int | None = None,
    instances: int = 1,
    protocol: str = "Simple",
    inplace: bool = False,
    topology: Topology | None = None,
) -> Program:
    """Two-step alltoall: few, large messages between nodes.

    Inside a node, GPU g collects everything that is bound for GPU g of another node, and then
    sends it there as one message. Blocks for the same node go directly. It needs links between
    all GPUs of a node, and between the GPUs of one number in all nodes: M+G-2 peers a rank.
    Cost for M nodes of G GPUs: 2 hops (1 if M or G is 1); each rank sends (M-1)/M of the buffer
    over the network, in M-1 messages where a direct alltoall has (M-1)G, and (G-1)/G in its node.

    With `inplace`, blocks arrive in scratch and take one more local copy.
    """
    topology, groups = cluster(topology, nodes, gpus_per_node)
    collective = AllToAll(topology.ranks, inplace=inplace)
    with library_program("alltoall_two_step", topology, collective, instances, protocol) as program:
        program.will_send(groups[0][0], [*groups[0][1:], *(node[0] for node in groups[1:])])
        last_hops: list[Delivery] = [block for node in groups for block in blocks_within(node)]
        for _, home, away in node_pairs(groups):
            for relay, receiver in zip(home, away, strict=True):
                blocks = [chunk(sender, Buffer.input, receiver) for sender in home]
                last_hops.append((packed(blocks, relay, "outgoing"), receiver, home[0]))
        deliver(last_hops, inplace)
    return program
