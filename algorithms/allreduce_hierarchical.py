from msl import AllReduce, Buffer, Program, Topology, algorithm
from msl.diagnostics import bad_call
from msl.library.machines import cluster, in_ring_order, library_program
from msl.library.patterns import on_each
from msl.parallel import NamedSharding
from msl.phases import allgather, allreduce, reduce_scatter
from msl.support.units import checked_integer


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
    group_nodes: int = 1,
) -> Program:
    """Hierarchical allreduce: the least data between nodes, spread over every GPU's network link.

    Each node reduce-scatters, the GPUs that hold the same share allreduce it across the nodes, and
    each node gathers the shares again.
    Cost for M nodes of G GPUs, N in all: 2(G-1) + 2(M-1) hops; each rank sends 2(N-1)/N of the
    buffer, but only 2(M-1)/N to other nodes.

    `within` and `across` are the methods inside and between nodes: ring, halving, bruck or
    allpairs. The cost is for rings; another method takes its own hops on that level. `across`
    can also be one_shot, which with allpairs within gives 3 hops in all, for small messages.

    `group_nodes` adds a level: groups of that many nodes split each share among them, by allpairs,
    and `across` joins the groups. With one_shot across, a plan then has G chunks for each node of
    a group instead of N, and a rank has fewer peers.
    """
    topology, node_ranks = cluster(topology, nodes, gpus_per_node)
    if within == "ring":
        node_ranks = in_ring_order(topology, node_ranks)
    if len(node_ranks) % checked_integer(group_nodes, "group_nodes", minimum=1):
        problem = f"group_nodes must divide the number of nodes, {len(node_ranks)}"
        raise bad_call("bad-argument", f"{problem}, but is {group_nodes}")
    groups = [node_ranks[n : n + group_nodes] for n in range(0, len(node_ranks), group_nodes)]
    mesh = NamedSharding(groups, ["group", "node", "gpu"])
    ranks = topology.ranks
    collective = AllReduce(ranks, ranks, inplace)
    with library_program(
        "allreduce_hierarchical", topology, collective, instances, protocol
    ) as program:
        data = on_each(range(ranks), Buffer.input, 0, ranks)
        result = on_each(range(ranks), Buffer.output, 0, ranks)
        shares = reduce_scatter(data, mesh.groups("gpu"), method=within)
        parts = reduce_scatter(shares, mesh.groups("node"), method="allpairs")
        parts = allreduce(parts, mesh.groups("group"), method=across)
        shares = allgather(parts, mesh.groups("node"), method="allpairs", into=shares)
        allgather(shares, mesh.groups("gpu"), method=within, into=result)
    return program
