from itertools import product

from msl import AllToAll, Buffer, Program, Topology, algorithm, chunk
from msl.library.machines import cluster, library_program
from msl.library.patterns import Delivery, blocks_within, deliver, node_pairs, packed


@algorithm
def alltoall_three_step(
    nodes: int | None = None,
    gpus_per_node: int | None = None,
    instances: int = 1,
    protocol: str = "Simple",
    inplace: bool = False,
    topology: Topology | None = None,
) -> Program:
    """Three-step alltoall: one message for each pair of nodes, for small blocks on many nodes.

    For each other node, one GPU is the gateway: it collects all that its node has for that one,
    and sends it to the GPU of the same number there, which hands the blocks out. The GPUs take
    turns as gateways, so some NICs idle unless there are more nodes than GPUs in a node.
    It needs links between all GPUs of a node, and between the GPUs of one number in all nodes.
    Cost for N ranks in M nodes of G GPUs: 3 hops (1 if M or G is 1). The busiest rank is the
    gateway to K = ceil((M-1)/G) nodes, and sends (N-1 + 2KG(G-1))/N of the buffer, of which
    KG/M crosses the network in K messages.

    With `inplace`, blocks arrive in scratch and take one more local copy.
    """
    topology, groups = cluster(topology, nodes, gpus_per_node)
    collective = AllToAll(topology.ranks, inplace=inplace)
    with library_program(
        "alltoall_three_step", topology, collective, instances, protocol
    ) as program:
        last_hops: list[Delivery] = [block for node in groups for block in blocks_within(node)]
        # By distance, so that every node also hands out its arrivals in the same order.
        for distance, home, away in sorted(node_pairs(groups)):
            gateway = (distance - 1) % len(home)
            blocks = [chunk(sender, Buffer.input, away[0], len(away)) for sender in home]
            arrived = packed(blocks, home[gateway], "outgoing").copy(away[gateway], "incoming")
            for block, (sender, receiver) in zip(
                arrived.split(arrived.size), product(home, away), strict=True
            ):
                last_hops.append((block, receiver, sender))
        deliver(last_hops, inplace)
    return program
