"""Topologies made from a few numbers, or from another topology."""

from collections.abc import Callable

from msl.diagnostics import bad_call
from msl.quantities import rank_count, whole_number
from msl.topology.links import Switch, Topology


def fully_connected(ranks: int) -> Topology:
    """A link between every pair of ranks."""
    links = _complete(ranks)
    return Topology(f"FullyConnected(n={ranks})", links)


def ring(ranks: int) -> Topology:
    """Links both ways between neighbours, the last rank being next to the first."""
    links = _links(ranks, lambda src, dst: (src - dst) % ranks in (1, ranks - 1))
    return Topology(f"Ring(n={ranks})", links)


def line(ranks: int) -> Topology:
    """Links both ways between neighbours, without wrapping round."""
    return Topology(f"Line(n={ranks})", _links(ranks, lambda src, dst: abs(src - dst) == 1))


def star(ranks: int, non_blocking: bool = True) -> Topology:
    """Links between rank 0 and each other rank; unless `non_blocking`, they share one port."""
    links = _links(ranks, lambda src, dst: 0 in (src, dst))
    switches = [] if non_blocking else _ports([0], list(range(1, ranks)), 1, "rank 0")
    return Topology(f"Star(n={ranks})", links, switches)


def hub_and_spoke(ranks: int) -> Topology:
    """Every pair linked through one switch, with one port for each rank."""
    links = _complete(ranks)
    switches = [
        port
        for rank in range(ranks)
        for port in _ports([rank], [r for r in range(ranks) if r != rank], 1, f"rank {rank}")
    ]
    return Topology(f"HubAndSpoke(n={ranks})", links, switches)


def distributed_fully_connected(
    local_topology: Topology, num_copies: int, remote_bw: float
) -> Topology:
    """Copies of a node, with a link of `remote_bw` between all ranks of different copies."""
    return _joined("DistributedFullyConnected", local_topology, num_copies, remote_bw)


def distributed_hub_and_spoke(
    local_topology: Topology, num_copies: int, remote_bw: float
) -> Topology:
    """Copies of a node, each with one network port of `remote_bw` that its ranks share."""
    joined = _joined("DistributedHubAndSpoke", local_topology, num_copies, remote_bw)
    size = local_topology.ranks
    switches = list(joined.switches)
    for copy in range(num_copies):
        inside = list(range(copy * size, (copy + 1) * size))
        outside = [rank for rank in range(joined.ranks) if rank // size != copy]
        switches += _ports(inside, outside, remote_bw, f"copy {copy}")
    return Topology(joined.name, joined.links, switches, node_count=joined.node_count)


def reverse_topology(topology: Topology) -> Topology:
    """Every link and switch turned round."""
    ranks = range(topology.ranks)
    links = [[topology.link(dst, src) for src in ranks] for dst in ranks]
    switches = [(dsts, srcs, bandwidth, name) for srcs, dsts, bandwidth, name in topology.switches]
    return Topology(f"Reverse{topology.name}", links, switches, node_count=topology.node_count)


def binarize_topology(topology: Topology) -> Topology:
    """Every link set to 1, and no switches."""
    links = _links(topology.ranks, lambda src, dst: bool(topology.link(src, dst)))
    return Topology(f"Binarized{topology.name}", links, node_count=topology.node_count)


def _complete(ranks: int) -> list[list[int]]:
    return [[1] * dst + [0] + [1] * (ranks - dst - 1) for dst in range(rank_count(ranks))]


def _links(ranks: int, linked: Callable[[int, int], bool]) -> list[list[int]]:
    every = range(rank_count(ranks))
    return [[int(src != dst and linked(src, dst)) for src in every] for dst in every]


def _ports(inside: list[int], outside: list[int], bandwidth: float, name: str) -> list[Switch]:
    return [
        Switch(inside, outside, bandwidth, f"{name} out"),
        Switch(outside, inside, bandwidth, f"{name} in"),
    ]


def _joined(kind: str, local: Topology, copies: int, remote_bw: float) -> Topology:
    size = local.ranks
    ranks = rank_count(size * whole_number(copies, "num_copies", least=1))
    if remote_bw < 0:
        raise bad_call("bad-argument", f"remote_bw must not be negative, but is {remote_bw}")
    rows = [[local.link(src, dst) for src in range(size)] for dst in range(size)]
    firsts = range(0, ranks, size)
    links = [
        [remote_bw] * first + row + [remote_bw] * (ranks - first - size)
        for first in firsts
        for row in rows
    ]
    switches = [
        ([first + r for r in srcs], [first + r for r in dsts], bandwidth, f"copy {copy} {name}")
        for copy, first in enumerate(firsts)
        for srcs, dsts, bandwidth, name in local.switches
    ]
    # A local topology that does not say how many hosts it spans is one host once it is copied.
    node_count = local.node_count if copies == 1 else copies * (local.node_count or 1)
    name = f"{kind}(local={local.name},copies={copies},bw={remote_bw})"
    return Topology(name, links, switches, node_count=node_count)
