from msl import AllGather, Buffer, Program, Topology, algorithm, chunk
from msl.library.machines import cluster, in_ring_order, library_program
from msl.library.patterns import blocks_of, on_each
from msl.parallel import NamedSharding
from msl.phases import allgather


@algorithm
def allgather_hierarchical(
    nodes: int | None = None,
    gpus_per_node: int | None = None,
    instances: int = 1,
    protocol: str = "Simple",
    within: str = "ring",
    across: str = "ring",
    inplace: bool = True,
    topology: Topology | None = None,
) -> Program:
    """Hierarchical allgather: each block enters a node once, over every GPU's network link.

    The GPUs with the same place in their nodes gather their blocks across the network. Each node
    then shares out what its GPUs got, one node's blocks at a time.
    Cost for M nodes of G GPUs, N in all: (M-1) + (G-1) hops; each rank sends (N-1)/N of the output,
    but only (M-1)/N to other nodes.

    `within` and `across` are the methods inside and between nodes: ring, doubling, bruck or
    allpairs. The cost is for rings; another method takes its own hops on that level.
    """
    topology, node_ranks = cluster(topology, nodes, gpus_per_node)
    if within == "ring":
        node_ranks = in_ring_order(topology, node_ranks)
    mesh = NamedSharding(node_ranks, ["node", "gpu"])
    ranks = topology.ranks
    collective = AllGather(ranks, 1, inplace)
    with library_program(
        "allgather_hierarchical", topology, collective, instances, protocol
    ) as program:
        rails = mesh.groups("node")
        places = blocks_of(rails, Buffer.output)
        allgather(on_each(range(ranks), Buffer.input, 0), rails, method=across, into=places)
        for origin, owners in enumerate(node_ranks):
            shares = {rank: places[rank][origin] for rank in range(ranks)}
            result = [
                [chunk(rank, Buffer.output, owner) for owner in owners] for rank in range(ranks)
            ]
            allgather(shares, node_ranks, method=within, into=result)
    return program
