from msl import AllReduce, Buffer, Program, Topology, algorithm
from msl.library.machines import cluster, in_ring_order, library_program
from msl.library.patterns import on_each
from msl.parallel import NamedSharding
from msl.phases import allgather, allreduce, reduce_scatter


@algorithm
def allreduce_hierarchical(
    nodes: int | None = None,
    gpus_per_node: int | None = None,
    instances: int = 1,
    protocol: str = "Simple",
    within: str = "ring",
    across: str = "ring",
    inplace: bool = True,
    topology: Topology | None = None,
) -> Program:
    """Hierarchical allreduce: the least data between nodes, spread over every GPU's network link.

    Each node reduce-scatters, the GPUs that hold the same share allreduce it across the nodes, and
    each node gathers the shares again.
    Cost for M nodes of G GPUs, N in all: 2(G-1) + 2(M-1) hops; each rank sends 2(N-1)/N of the
    buffer, but only 2(M-1)/N to other nodes.

    `within` and `across` are the methods inside and between nodes: ring, halving, bruck or
    allpairs. The cost is for rings; another method takes its own hops on that level. `across`
    can also be one_shot, which with allpairs within gives 3 hops in all, for small messages.
    """
    topology, node_ranks = cluster(topology, nodes, gpus_per_node)
    if within == "ring":
        node_ranks = in_ring_order(topology, node_ranks)
    mesh = NamedSharding(node_ranks, ["node", "gpu"])
    ranks = topology.ranks
    collective = AllReduce(ranks, ranks, inplace)
    with library_program(
        "allreduce_hierarchical", topology, collective, instances, protocol
    ) as program:
        data = on_each(range(ranks), Buffer.input, 0, ranks)
        result = on_each(range(ranks), Buffer.output, 0, ranks)
        shares = reduce_scatter(data, mesh.groups("gpu"), method=within)
        shares = allreduce(shares, mesh.groups("node"), method=across)
        allgather(shares, mesh.groups("gpu"), method=within, into=result)
    return program
