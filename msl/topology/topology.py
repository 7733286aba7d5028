"""A topology: which ranks are linked, and the wires that each pair's route crosses."""

import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import pairwise, permutations
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from msl.diagnostics import Diagnostic, bad_call, wrong_type
from msl.support.units import MAX_RANKS, checked_integer, rank_count

if TYPE_CHECKING:
    import networkx

UNIT_BANDWIDTH = 25.0
"""The GB/s of a relative bandwidth of 1, where a topology gives none: one NVLink of an A100."""

UNIT_LATENCY = 0.7
NETWORK_LATENCY = 2.6
"""The microseconds of a link and of a network hop, where a topology gives none."""

MAX_OVERSUBSCRIPTION = 1000

SLOW_KINDS = "pcie", "network"
_A100_MULTIPROCESSORS = 108

Row = Sequence[float] | Mapping[int, float]
_Result = TypeVar("_Result")


class Device(NamedTuple):
    """A vertex that is no GPU, and only forwards data. `kind` is `switch`, `cpu` or `nic`."""

    kind: str
    name: str
    node: int | None = None

    def __str__(self) -> str:
        return self.name if self.node is None else f"{self.name} of node {self.node}"


Vertex = int | Device

SPINE = Device("switch", "spine")
"""The switch that joins the leaf switches of a tapered network."""


class Wire(NamedTuple):
    """One direction of a cable, or of `width` bonded cables.

    `bandwidth` is that of all the cables together, in GB/s. `latency` is in microseconds.
    """

    tail: Vertex
    head: Vertex
    kind: str
    bandwidth: float
    latency: float
    width: int = 1

    def turned(self) -> "Wire":
        """The wire in the opposite direction."""
        return self._replace(tail=self.head, head=self.tail)


class Wiring:
    """The physical layer of a topology: the wires on the route between each pair of ranks."""

    ranks: int
    is_routed = False
    """Whether ranks forward data for pairs that have no link of their own."""

    def path(self, src: int, dst: int) -> list[Wire]:
        """The wires from one rank to another, in order; none if there is no link."""
        raise NotImplementedError

    def relays(self, src: int, dst: int) -> bool:
        """Whether the pair's route passes through another rank."""
        return False

    def wires(self) -> Iterable[Wire]:
        """Every wire that some route crosses."""
        pairs = permutations(range(self.ranks), 2)
        return dict.fromkeys(wire for pair in pairs for wire in self.path(*pair))


class _TableWiring(Wiring):
    """The default wiring: a wire for each link, led through each Switch that covers it."""

    def __init__(self, table: "Topology") -> None:
        self.table = table
        self.ranks = table.ranks

    def path(self, src: int, dst: int) -> list[Wire]:
        if not (relative := self.table.link(src, dst)):
            return []
        nodes = self.table.node_ranks
        remote = nodes is not None and src // len(nodes[0]) != dst // len(nodes[0])
        kind, latency = ("network", NETWORK_LATENCY) if remote else ("link", UNIT_LATENCY)
        stops: list[tuple[Vertex, float]] = [(src, relative)]
        for number, destinations in self._caps_from[src]:
            if dst in destinations:
                _, _, cap, name = self.table.switches[number]
                if len(stops) == 1:  # the pair keeps a wire of its own, for its own bandwidth
                    stops.append((Device("switch", f"link {src} to {dst}"), cap))
                stops.append((Device("switch", f"entry of cap {number} ({name})"), cap))
                stops.append((Device("switch", f"exit of cap {number} ({name})"), cap))
        wires = []
        for (tail, size), (head, _) in pairwise([*stops, (dst, 0)]):
            delay = latency if tail == src else 0.0
            wires.append(Wire(tail, head, kind, size * UNIT_BANDWIDTH, delay, _width(size)))
        return wires

    @cached_property
    def _caps_from(self) -> list[list[tuple[int, frozenset[int]]]]:
        """For each rank, the number and the destinations of each Switch that caps its sends."""
        caps: list[list[tuple[int, frozenset[int]]]] = [[] for _ in range(self.ranks)]
        for number, switch in enumerate(self.table.switches):
            destinations = frozenset(switch.destinations)
            for src in set(switch.sources).intersection(range(self.ranks)):
                caps[src].append((number, destinations))
        return caps


class HubWiring(Wiring):
    """A wiring in which each rank has one port on a single switch."""

    def __init__(self, ranks: int) -> None:
        self.ranks = ranks

    def path(self, src: int, dst: int) -> list[Wire]:
        return [self._port(src), self._port(dst).turned()]

    def wires(self) -> Iterable[Wire]:
        return _both_ways(map(self._port, range(self.ranks))) if self.ranks > 1 else ()

    def _port(self, rank: int) -> Wire:
        return Wire(rank, Device("switch", "hub"), "link", UNIT_BANDWIDTH, UNIT_LATENCY / 2)


class ReversedWiring(Wiring):
    """Another wiring, with the direction of every wire reversed."""

    def __init__(self, forward: Wiring) -> None:
        self.forward = forward
        self.ranks = forward.ranks
        self.is_routed = forward.is_routed

    def relays(self, src: int, dst: int) -> bool:
        return self.forward.relays(dst, src)

    def path(self, src: int, dst: int) -> list[Wire]:
        return [wire.turned() for wire in reversed(self.forward.path(dst, src))]


class Uplink(NamedTuple):
    """A rank's connection to the network: its NIC, and the GB/s to the NIC and beyond it."""

    nic: str
    to_nic: float
    to_network: float


class Taper(NamedTuple):
    """A network of two levels, with each run of `nodes_per_leaf` nodes under one leaf switch.

    A leaf's link to the spine has the bandwidth of that many nodes' NICs over `oversubscription`.
    """

    nodes_per_leaf: int
    oversubscription: float


class CopiesWiring(Wiring):
    """Copies of `local`, joined through `uplinks` to one switch, or to the leaves of `taper`.

    Without uplinks, each pair of ranks in different copies has a wire of `pair_bandwidth`. The
    attribute `taper` is None if all copies fit under one leaf.
    """

    def __init__(
        self,
        local: Wiring,
        copies: int,
        uplinks: Sequence[Uplink] = (),
        pair_bandwidth: float = 0,
        latency: float = NETWORK_LATENCY,
        taper: Taper | None = None,
    ) -> None:
        self.local = local
        self.copies = copies
        self.uplinks = uplinks
        self.pair_bandwidth = pair_bandwidth
        self.latency = latency
        self.taper = taper if taper and copies > taper.nodes_per_leaf else None
        self.ranks = local.ranks * copies
        self.is_routed = local.is_routed

    def changed(self, local: Wiring, taper: Taper | None) -> "CopiesWiring":
        """The same NICs or wires between copies of `local`, with `taper`."""
        return CopiesWiring(
            local, self.copies, self.uplinks, self.pair_bandwidth, self.latency, taper
        )

    @cached_property
    def leaf_bandwidth(self) -> float:
        """The GB/s from one leaf to the spine, on a tapered network."""
        assert self.taper
        of_node = sum({uplink.nic: uplink.to_network for uplink in self.uplinks}.values())
        return of_node * self.taper.nodes_per_leaf / self.taper.oversubscription

    @property
    def leaf_pairs(self) -> int:
        """The ordered pairs of ranks whose routes leave the first leaf, on a tapered network."""
        assert self.taper
        inside = self.local.ranks * self.taper.nodes_per_leaf
        return inside * (self.ranks - inside)

    def relays(self, src: int, dst: int) -> bool:
        size = self.local.ranks
        return src // size == dst // size and self.local.relays(src % size, dst % size)

    def path(self, src: int, dst: int) -> list[Wire]:
        size = self.local.ranks
        if src // size == dst // size:
            inside = self.local.path(src % size, dst % size)
            return [self._in_copy(wire, src // size) for wire in inside]
        if self.uplinks:
            up, down = self._route_to_network(src), self._route_to_network(dst)
            if self.taper and up[-1] == down[-1]:  # the two share a leaf
                up, down = up[:-1], down[:-1]
            return up + [wire.turned() for wire in reversed(down)]
        direct = Wire(src, dst, "network", self.pair_bandwidth, self.latency)
        return [direct] if direct.bandwidth else []

    def wires(self) -> Iterable[Wire]:
        if not self.uplinks or self.copies == 1:
            return super().wires()
        local = list(self.local.wires())
        inside = [self._in_copy(wire, copy) for copy in range(self.copies) for wire in local]
        outside = (wire for rank in range(self.ranks) for wire in self._route_to_network(rank))
        return dict.fromkeys([*inside, *_both_ways(outside)])

    def _route_to_network(self, rank: int) -> list[Wire]:
        copy, place = divmod(rank, self.local.ranks)
        name, to_nic, to_network = self.uplinks[place]
        nic = Device("nic", name, copy)
        switch_name = f"leaf {copy // self.taper.nodes_per_leaf}" if self.taper else "network"
        switch = Device("switch", switch_name)
        route = [
            Wire(rank, nic, "network", to_nic, 0.0),
            Wire(nic, switch, "network", to_network, self.latency / 2),
        ]
        if self.taper:
            route.append(Wire(switch, SPINE, "network", self.leaf_bandwidth, 0.0))
        return route

    def _in_copy(self, wire: Wire, copy: int) -> Wire:
        """A wire of `local`, with its ends renamed for copy number `copy`."""

        def moved(vertex: Vertex) -> Vertex:
            if isinstance(vertex, int):
                return vertex + copy * self.local.ranks
            if isinstance(self.local, CopiesWiring):  # its devices keep apart from this level's
                return Device(vertex.kind, f"{vertex} of group {copy}")
            return vertex._replace(node=copy)

        return Wire(moved(wire.tail), moved(wire.head), *wire[2:])


def _both_ways(wires: Iterable[Wire]) -> Iterator[Wire]:
    return (each for wire in wires for each in (wire, wire.turned()))


def is_fast_path(path: Sequence[Wire]) -> bool:
    """Whether a route exists, and uses neither PCIe nor the network."""
    return bool(path) and path[0].kind not in SLOW_KINDS


def _width(relative: float) -> int:
    """The number of cables that a relative bandwidth stands for."""
    return max(1, int(min(relative, 1 << 16)))


class Switch(NamedTuple):
    """A cap on all traffic from `sources` to `destinations` together."""

    sources: Sequence[int]
    destinations: Sequence[int]
    bandwidth: float
    name: str


class Topology:
    """Ranks and the links between them.

    `links[dst][src]` is a relative bandwidth, 0 or absent where there is no link; a row is a list
    or a dict. `node_count` is the number of hosts, or None if that is not known; ranks are numbered
    host by host. `warnings` says what had to be assumed about a machine read from a file.

    `has_multicast` says whether the switch of a node can multicast to, and reduce from, all of
    that node's GPUs. It is True if they are all on an NVSwitch and are of architecture sm_90 or
    later, and None if that is not known. Multicast never crosses the network between nodes.

    `taper` has the network's `nodes_per_leaf` and `oversubscription`, or is None if the network is
    one switch that never blocks.
    """

    def __init__(
        self,
        name: str,
        links: Sequence[Row],
        switches: Iterable[tuple[Sequence[int], Sequence[int], float, str]] = (),
        *,
        node_count: int | None = None,
    ) -> None:
        if not hasattr(links, "__len__"):
            raise wrong_type("links", "a list with a row for each rank", links)
        for dst in range(rank_count(len(links))):
            _check_row(links, dst)
        self.name = name
        self.links = links
        try:
            self.switches = [Switch(*switch) for switch in switches]
            closed = [switch for switch in self.switches if switch.bandwidth <= 0]
        except TypeError as error:
            form = "a list of (sources, destinations, bandwidth, name)"
            raise wrong_type("switches", form, switches) from error
        self.node_count = (
            None if node_count is None else checked_integer(node_count, "node_count", 1)
        )
        self.multiprocessors: int | None = None
        self.architecture: str | None = None
        self.has_multicast: bool | None = None
        self.taper: Taper | None = None
        self.warnings: tuple[Diagnostic, ...] = ()
        self._wiring: Wiring = _TableWiring(self)
        if closed:
            problem = f"switch {closed[0].name!r} has bandwidth {closed[0].bandwidth}"
            raise bad_call("bad-argument", f"{problem}; it must be above 0")

    @property
    def ranks(self) -> int:
        return len(self.links)

    @cached_property
    def _cache(self) -> dict[Hashable, Any]:
        return {}

    @cached_property
    def node_ranks(self) -> tuple[tuple[int, ...], ...] | None:
        """Each node's ranks, or None if they are not known."""
        if self.node_count is None or self.ranks % self.node_count:
            return None
        size = self.ranks // self.node_count
        return tuple(tuple(range(first, first + size)) for first in range(0, self.ranks, size))

    def link(self, src: int, dst: int) -> float:
        """The relative bandwidth from `src` to `dst`; 0 if there is no link."""
        try:
            return self.links[dst][src] if src >= 0 and dst >= 0 else 0
        except LookupError:
            return 0
        except TypeError:
            raise wrong_type("a link's ends", "two ranks", (src, dst)) from None

    def sources(self, dst: int) -> Iterator[int]:
        """The ranks that can send to `dst`."""
        return (src for src in range(self.ranks) if self.link(src, dst))

    def destinations(self, src: int) -> Iterator[int]:
        """The ranks that `src` can send to."""
        return (dst for dst in range(self.ranks) if self.link(src, dst))

    def is_fast(self, src: int, dst: int) -> bool:
        """Whether the pair has a link that is neither PCIe nor the network."""
        return is_fast_path(route_wires(self, src, dst))

    def route(self, src: int, dst: int) -> list[Vertex]:
        """The vertices of `graph` that a transfer passes, from `src` to `dst`."""
        if src == dst and 0 <= src < self.ranks:
            return [src]
        if not self.link(src, dst):
            problem = f"there is no link from rank {src} to rank {dst} in {self.name}"
            raise bad_call("no-link", problem)
        return [src, *(wire.head for wire in self._wiring.path(src, dst))]

    @cached_property
    def graph(self) -> "networkx.DiGraph[Vertex]":
        """The GPUs, which are their ranks, and the devices and wires that their routes cross.

        A vertex has `kind` and `node`. An edge has `kind`, `bandwidth` in GB/s, `latency` in
        microseconds and `width`, and is shared by all the routes that cross it.
        """
        import networkx

        graph: networkx.DiGraph[Vertex] = networkx.DiGraph(name=self.name)
        graph.add_nodes_from(range(self.ranks), kind="gpu", node=None)
        for node, ranks in enumerate(self.node_ranks or ()):
            graph.add_nodes_from(ranks, node=node)
        for tail, head, kind, bandwidth, latency, width in self._wiring.wires():
            if not isinstance(head, int):
                graph.add_node(head, kind=head.kind, node=head.node)
            graph.add_edge(tail, head, kind=kind, bandwidth=bandwidth, latency=latency, width=width)
        return graph

    def joined(self, nodes: int) -> "Topology":
        """`nodes` copies of this topology on a network."""
        rank_count(self.ranks * checked_integer(nodes, "nodes", minimum=1))
        return self if nodes == 1 else self._on_network(nodes)

    def _on_network(self, nodes: int) -> "Topology":
        uplinks = [Uplink(f"NIC {r}", UNIT_BANDWIDTH, UNIT_BANDWIDTH) for r in range(self.ranks)]
        if self.taper and self.node_count not in (None, 1):
            problem = f"{self.name} already has a tapered network, so its copies cannot be joined"
            raise bad_call("bad-argument", problem, "join all the nodes at once")
        wiring = CopiesWiring(self._wiring, nodes, uplinks, taper=self.taper)
        return copies_of(self, f"{nodes}x{self.name}", wiring, remote=1)

    def tapered(
        self, nodes_per_leaf: int | None = None, oversubscription: float | None = None
    ) -> "Topology":
        """This topology with its nodes under leaf switches, now and once it is `joined`.

        A value that is not given stays as it is.
        """
        if nodes_per_leaf is None and oversubscription is None:
            return self
        return self._with_taper(_checked_taper(nodes_per_leaf, oversubscription, self.taper))

    def _with_taper(self, taper: Taper) -> "Topology":
        wiring = self._wiring
        if isinstance(wiring, CopiesWiring) and wiring.uplinks:
            wiring = wiring.changed(wiring.local, taper)
        elif self.node_count not in (None, 1):
            problem = f"the nodes of {self.name} are not joined through a switch that can taper"
            raise bad_call("bad-argument", problem, "give one node, and the number of nodes")
        tapered = rewired(self, self.name, self.links, wiring)
        tapered.taper = taper
        return tapered

    def __repr__(self) -> str:
        return f"<Topology {self.name}: {self.ranks} ranks>"


MachineLike = Topology | str | os.PathLike[str]


def _checked_taper(nodes_per_leaf: object, oversubscription: object, known: Taper | None) -> Taper:
    if known:
        nodes_per_leaf = known.nodes_per_leaf if nodes_per_leaf is None else nodes_per_leaf
        oversubscription = known.oversubscription if oversubscription is None else oversubscription
    if nodes_per_leaf is None or oversubscription is None:
        missing = "nodes per leaf" if nodes_per_leaf is None else "oversubscription"
        problem = f"a tapered network also needs its {missing}"
        raise bad_call("bad-argument", problem, "give both --nodes-per-leaf and --oversubscription")
    if (nodes := checked_integer(nodes_per_leaf, "nodes_per_leaf", minimum=1)) > MAX_RANKS:
        raise bad_call("limit", f"a leaf has at most {MAX_RANKS:,} nodes, not {nodes:,}")
    if (
        isinstance(oversubscription, bool)
        or not isinstance(oversubscription, Real)
        or not 1 <= oversubscription <= MAX_OVERSUBSCRIPTION  # type: ignore[operator]
    ):
        wanted = f"a number from 1 to {MAX_OVERSUBSCRIPTION:,}, such as 2 for 2:1"
        problem = f"oversubscription must be {wanted}, not {oversubscription!r}"
        raise bad_call("bad-argument", problem)
    return Taper(nodes, float(oversubscription))


def resident_threadblocks(topology: Topology | None) -> int:
    """The threadblocks that are taken to fit on a GPU at once: one for each multiprocessor."""
    if topology is None or not topology.multiprocessors:
        return _A100_MULTIPROCESSORS
    return topology.multiprocessors


def wiring_of(topology: Topology) -> Wiring:
    """The devices and wires behind a topology's links."""
    return topology._wiring


def set_wiring(topology: Topology, wiring: Wiring) -> None:
    """Gives a new topology its own devices and wires, in place of a wire for each link."""
    topology._wiring = wiring


def route_wires(topology: Topology, src: int, dst: int) -> list[Wire]:
    """The wires of a pair's route; none if the pair has no link."""
    return topology._wiring.path(src, dst) if src != dst and topology.link(src, dst) else []


def routing_advice(topology: Topology) -> tuple[str, ...]:
    """The details of a `no-link` error that routing could cure."""
    if topology._wiring.is_routed:
        return ()
    return ("if ranks forward data for each other, put the topology in routed(...)",)


def cached(topology: Topology, key: Hashable, compute: Callable[[], _Result]) -> _Result:
    """The result of `compute`, kept under `key` for as long as the topology lives."""
    if key not in topology._cache:
        topology._cache[key] = compute()
    result: _Result = topology._cache[key]
    return result


def share_hardware(derived: Topology, original: Topology, wiring: Wiring) -> None:
    """Gives a topology that was made from another the same kind of GPUs, joined by `wiring`.

    `wiring` must keep the original's switches, as a copy, a subset or a reversal does.
    """
    derived.multiprocessors = original.multiprocessors
    derived.architecture = original.architecture
    derived.has_multicast = original.has_multicast
    derived.taper = original.taper
    derived._wiring = wiring


def rewired(original: Topology, name: str, links: Sequence[Row], wiring: Wiring) -> Topology:
    """The ranks and nodes of `original`, with other links and routes."""
    derived = Topology(name, links, original.switches, node_count=original.node_count)
    share_hardware(derived, original, wiring)
    derived.warnings = original.warnings
    return derived


def tapered_network(topology: Topology) -> CopiesWiring | None:
    """The wiring between the nodes, if they lie under several leaves."""
    wiring = topology._wiring
    while isinstance(wiring, ReversedWiring):
        wiring = wiring.forward
    return wiring if isinstance(wiring, CopiesWiring) and wiring.taper else None


def copies_of(local: Topology, name: str, wiring: CopiesWiring, remote: float) -> Topology:
    """Copies of `local`, with a link of `remote` between all ranks of different copies."""
    size, ranks, copies = local.ranks, wiring.ranks, wiring.copies
    rows = [[local.link(src, dst) for src in range(size)] for dst in range(size)]
    firsts = range(0, ranks, size)
    links = [
        [remote] * first + row + [remote] * (ranks - first - size)
        for first in firsts
        for row in rows
    ]
    switches = [
        ([first + r for r in srcs], [first + r for r in dsts], bandwidth, f"copy {copy} {label}")
        for copy, first in enumerate(firsts)
        for srcs, dsts, bandwidth, label in local.switches
    ]
    # A local topology that does not say how many hosts it spans is one host once it is copied.
    node_count = local.node_count if copies == 1 else copies * (local.node_count or 1)
    copied = Topology(name, links, switches, node_count=node_count)
    share_hardware(copied, local, wiring if copies > 1 else local._wiring)
    copied.warnings = local.warnings
    return copied


def _check_row(links: Sequence[Row], dst: int) -> None:
    try:
        row = links[dst]
        if min(row.values() if isinstance(row, Mapping) else row, default=0) >= 0:
            return
    except KeyError:  # a dict of rows may leave some out
        return
    except (TypeError, ValueError):
        pass
    raise bad_call("bad-argument", f"links[{dst}] must be a list or dict of bandwidths from 0 up")
