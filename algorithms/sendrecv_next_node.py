from msl import Buffer, Program, SendRecv, Topology, algorithm, chunk
from msl.library.machines import cluster, library_program
from msl.library.patterns import Delivery, deliver


@algorithm
def sendrecv_next_node(
    nodes: int | None = None,
    gpus_per_node: int | None = None,
    instances: int = 1,
    protocol: str = "Simple",
    inplace: bool = False,
    topology: Topology | None = None,
) -> Program:
    """Send to the next rank, over all NICs where that is in another node; for pipeline stages.

    Every rank sends its buffer to the next, and the last to the first. A node's last GPU deals
    its buffer out to all GPUs of the node; each sends its share to the GPU of the same number in
    the next node, which passes it to that node's first GPU.
    Cost for several nodes of G GPUs: H = min(G, 3) hops; the busiest rank sends 1 + (H-1)/G of
    the buffer, and each GPU's NIC gets 1/G. In a single node: 1 hop, and the buffer once.

    With `inplace`, data arrives in scratch and takes one more local copy.
    The targets azure and rccl cannot run it, as their send and recv files serve one pair of ranks.
    On msccl it is a custom collective.
    """
    topology, groups = cluster(topology, nodes, gpus_per_node)
    order, shares = [rank for node in groups for rank in node], len(groups[0])
    pairs = list(zip(order, order[1:] + order[:1], strict=True))
    collective = SendRecv(topology.ranks, shares, inplace, pairs)
    next_node = dict(zip((node[-1] for node in groups), groups[1:] + groups[:1], strict=True))
    with library_program(
        "sendrecv_next_node", topology, collective, instances, protocol
    ) as program:
        last_hops: list[Delivery] = []
        for position, (sender, receiver) in enumerate(pairs):
            data, home = chunk(sender, Buffer.input, 0, shares), groups[position // shares]
            if receiver in home:
                last_hops.append((data, receiver, 0))
                continue
            routes = zip(data.split(shares), home, next_node[sender], strict=True)
            for index, (share, leaves_from, arrives_at) in enumerate(routes):
                for relay in leaves_from, arrives_at:
                    if relay not in (sender, receiver):
                        share = share.copy(relay, "relayed")
                last_hops.append((share, receiver, index))
        deliver(last_hops, inplace)
    return program
