from msl import Buffer, Program, ReduceScatter, Topology, algorithm, chunk
from msl.library.machines import cluster, in_ring_order, library_program
from msl.library.patterns import blocks_of, on_each
from msl.parallel import NamedSharding
from msl.phases import reduce_scatter


@algorithm
def reduce_scatter_hierarchical(
    nodes: int | None = None,
    gpus_per_node: int | None = None,
    instances: int = 1,
    protocol: str = "Simple",
    within: str = "ring",
    across: str = "ring",
    inplace: bool = True,
    topology: Topology | None = None,
) -> Program:
    """Hierarchical reduce-scatter: each block leaves a node once, over every GPU's network link.

    Each node sums every block on the GPU with the same place as the block's owner, one node's
    blocks at a time. The GPUs with the same place then reduce-scatter across the network.
    Cost for M nodes of G GPUs, N in all: (G-1) + (M-1) hops; each rank sends (N-1)/N of the input,
    but only (M-1)/N to other nodes.

    `within` and `across` are the methods inside and between nodes: ring, halving, bruck or
    allpairs. The cost is for rings; another method takes its own hops on that level.
    """
    topology, node_ranks = cluster(topology, nodes, gpus_per_node)
    if within == "ring":
        node_ranks = in_ring_order(topology, node_ranks)
    mesh = NamedSharding(node_ranks, ["node", "gpu"])
    ranks = topology.ranks
    collective = ReduceScatter(ranks, 1, inplace)
    with library_program(
        "reduce_scatter_hierarchical", topology, collective, instances, protocol
    ) as program:
        for owners in node_ranks:
            data = [[chunk(rank, Buffer.input, owner) for owner in owners] for rank in range(ranks)]
            reduce_scatter(data, node_ranks, method=within)
        rails = mesh.groups("node")
        result = on_each(range(ranks), Buffer.output, 0)
        reduce_scatter(blocks_of(rails, Buffer.input), rails, method=across, into=result)
    return program
