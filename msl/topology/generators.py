"""Topologies made from a few numbers, or from another topology."""

from collections.abc import Callable, Sequence
from math import prod
from numbers import Number

from msl.diagnostics import bad_call, wrong_type
from msl.support.arguments import public_call
from msl.support.units import MAX_RANKS, checked_integer, rank_count
from msl.topology.physical import MachineTopology
from msl.topology.topology import (
    UNIT_BANDWIDTH,
    CopiesWiring,
    HubWiring,
    ReversedWiring,
    Switch,
    Topology,
    Uplink,
    Wiring,
    copies_of,
    rewired,
    set_wiring,
    share_hardware,
    wiring_of,
)


@public_call
def fully_connected(ranks: int) -> Topology:
    """A link between every pair of ranks."""
    links = _complete(ranks)
    return Topology(f"FullyConnected(n={ranks})", links)


@public_call
def ring(ranks: int) -> Topology:
    """Links both ways between neighbours, the last rank being next to the first."""
    links = _links(ranks, lambda src, dst: (src - dst) % ranks in (1, ranks - 1))
    return Topology(f"Ring(n={ranks})", links)


@public_call
def line(ranks: int) -> Topology:
    """Links both ways between neighbours, without wrapping round."""
    return Topology(f"Line(n={ranks})", _links(ranks, lambda src, dst: abs(src - dst) == 1))


@public_call
def star(ranks: int, non_blocking: bool = True) -> Topology:
    """Links between rank 0 and each other rank; unless `non_blocking`, they share one port."""
    links = _links(ranks, lambda src, dst: 0 in (src, dst))
    switches = [] if non_blocking else _ports([0], list(range(1, ranks)), 1, "rank 0")
    return Topology(f"Star(n={ranks})", links, switches)


@public_call
def hub_and_spoke(ranks: int) -> Topology:
    """Every pair linked through one switch, with one port for each rank."""
    links = _complete(ranks)
    switches = [
        port
        for rank in range(ranks)
        for port in _ports([rank], [r for r in range(ranks) if r != rank], 1, f"rank {rank}")
    ]
    hub = Topology(f"HubAndSpoke(n={ranks})", links, switches)
    set_wiring(hub, HubWiring(ranks))
    return hub


@public_call
def torus(*sides: int) -> Topology:
    """A grid that wraps round in each dimension; ranks count fastest along the last side."""
    return _grid("Torus", sides, wraps=True)


@public_call
def mesh_2d(rows: int, columns: int) -> Topology:
    """A grid that does not wrap round, numbered row by row."""
    return _grid("Mesh", (rows, columns), wraps=False)


@public_call
def hypercube(dimensions: int) -> Topology:
    """2 to the power of `dimensions` ranks, linked where their numbers differ in one bit."""
    if checked_integer(dimensions, "dimensions", minimum=0) >= MAX_RANKS.bit_length():
        problem = f"a hypercube of {dimensions} dimensions has more than {MAX_RANKS:,} ranks"
        raise bad_call("limit", problem, "its argument is the number of dimensions, not of ranks")
    cube = _grid("Hypercube", [2] * dimensions or [1], wraps=False)
    return Topology(f"Hypercube(d={dimensions})", cube.links)


def distributed_fully_connected(
    local_topology: Topology, num_copies: int, remote_bw: float
) -> Topology:
    """Copies of a node, with a link of `remote_bw` between all ranks of different copies."""
    return _joined(
        "DistributedFullyConnected", local_topology, num_copies, remote_bw, shared_port=False
    )


def distributed_hub_and_spoke(
    local_topology: Topology, num_copies: int, remote_bw: float
) -> Topology:
    """Copies of a node, each with one network port of `remote_bw` that its ranks share."""
    if remote_bw == 0:
        raise bad_call("bad-argument", "remote_bw must be above 0")
    joined = _joined(
        "DistributedHubAndSpoke", local_topology, num_copies, remote_bw, shared_port=True
    )
    size = local_topology.ranks
    for copy in range(num_copies):
        inside = list(range(copy * size, (copy + 1) * size))
        outside = [rank for rank in range(joined.ranks) if rank // size != copy]
        joined.switches += _ports(inside, outside, remote_bw, f"copy {copy}")
    return joined


def reverse_topology(topology: Topology) -> Topology:
    """The topology with the direction of every link and switch reversed."""
    ranks = range(topology.ranks)
    links = [[topology.link(dst, src) for src in ranks] for dst in ranks]
    switches = [(dsts, srcs, bandwidth, name) for srcs, dsts, bandwidth, name in topology.switches]
    turned = Topology(f"Reverse{topology.name}", links, switches, node_count=topology.node_count)
    share_hardware(turned, topology, ReversedWiring(wiring_of(topology)))
    return turned


def binarize_topology(topology: Topology) -> Topology:
    """The topology with every link set to 1, and without switches."""
    links = _links(topology.ranks, lambda src, dst: bool(topology.link(src, dst)))
    return Topology(f"Binarized{topology.name}", links, node_count=topology.node_count)


def routed(topology: Topology) -> Topology:
    """The topology in which ranks forward data, so that any two can exchange it in one transfer.

    A route takes the fewest links. A tie goes to the next rank that is nearest in number, which on
    a grid is dimension order. On a real machine, such routes over the fabric replace PCIe.
    """
    if not isinstance(topology, Topology):
        raise bad_call("bad-argument", f"topology must be a Topology, not {topology!r}")
    if wiring_of(topology).is_routed:
        return topology
    if isinstance(topology, MachineTopology):
        return MachineTopology(topology.machine._replace(routed=True), topology.file)
    ranks = range(topology.ranks)
    links = [[topology.link(src, dst) for src in ranks] for dst in ranks]
    wiring, links = _with_routes(wiring_of(topology), links)
    return rewired(topology, f"Routed{topology.name}", links, wiring)


def _with_routes(wiring: Wiring, links: list[list[float]]) -> tuple[Wiring, list[list[float]]]:
    """The routed wiring and its links. A route within a node does not take the network."""
    from msl.topology.routing import RoutedWiring  # late, as it loads SciPy

    if not isinstance(wiring, CopiesWiring):
        forwarding = RoutedWiring(wiring, links)
        return forwarding, forwarding.routed_links(links)
    size = wiring.local.ranks
    local, local_links = _with_routes(wiring.local, [row[:size] for row in links[:size]])
    for dst, row in enumerate(links):
        first = dst - dst % size
        row[first : first + size] = local_links[dst % size]
    return wiring.changed(local, wiring.taper), links


def _complete(ranks: int) -> list[list[int]]:
    return [[1] * dst + [0] + [1] * (ranks - dst - 1) for dst in range(rank_count(ranks))]


def _links(ranks: int, linked: Callable[[int, int], bool]) -> list[list[int]]:
    every = range(rank_count(ranks))
    return [[int(src != dst and linked(src, dst)) for src in every] for dst in every]


def _ports(inside: list[int], outside: list[int], bandwidth: float, name: str) -> list[Switch]:
    """The two caps, outward and inward, of a port that the ranks `inside` share."""
    return [
        Switch(inside, outside, bandwidth, f"{name} out"),
        Switch(outside, inside, bandwidth, f"{name} in"),
    ]


def _grid(kind: str, sides: Sequence[int], wraps: bool) -> Topology:
    if not sides:
        raise bad_call("bad-argument", "a grid needs at least one side")
    ranks = rank_count(prod(checked_integer(side, "a side", minimum=1) for side in sides))
    links = [[0] * ranks for _ in range(ranks)]
    stride = ranks
    for side in sides:
        stride //= side
        for rank in range(ranks):
            place = rank // stride % side
            if place + 1 < side or (wraps and side > 2):
                after = rank + ((place + 1) % side - place) * stride
                links[rank][after] = links[after][rank] = 1
    return Topology(f"{kind}({'x'.join(map(str, sides))})", links)


def _joined(
    kind: str, local: Topology, copies: int, remote_bw: float, shared_port: bool
) -> Topology:
    rank_count(local.ranks * checked_integer(copies, "num_copies", minimum=1))
    if not isinstance(remote_bw, Number):
        raise wrong_type("remote_bw", "a number", remote_bw)
    if remote_bw < 0:
        raise bad_call("bad-argument", f"remote_bw must not be negative, but is {remote_bw}")
    bandwidth = remote_bw * UNIT_BANDWIDTH
    uplinks = [Uplink("NIC", bandwidth, bandwidth)] * local.ranks if shared_port else []
    name = f"{kind}(local={local.name},copies={copies},bw={remote_bw})"
    wiring = CopiesWiring(wiring_of(local), copies, uplinks, bandwidth)
    return copies_of(local, name, wiring, remote_bw)
