"""The wires under a topology's links: which ones a transfer between two ranks crosses."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise, permutations
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from msl.topology.links import Topology

UNIT_BANDWIDTH = 25.0
"""GB/s for a relative bandwidth of 1, where a topology gives no figures: one NVLink of an A100."""

UNIT_LATENCY = 0.7
NETWORK_LATENCY = 2.6
SLOW_KINDS = "pcie", "network"


class Device(NamedTuple):
    """A vertex that only forwards. `kind` is `switch`, `cpu` or `nic`."""

    kind: str
    name: str
    node: int | None = None

    def __str__(self) -> str:
        return self.name if self.node is None else f"{self.name} of node {self.node}"


Vertex = int | Device


class Wire(NamedTuple):
    """One direction of a cable, or of `width` bonded ones; GB/s in all, and microseconds."""

    tail: Vertex
    head: Vertex
    kind: str
    bandwidth: float
    latency: float
    width: int = 1

    def turned(self) -> "Wire":
        return self._replace(tail=self.head, head=self.tail)


class Wiring:
    """Routes between `ranks` ranks."""

    ranks: int

    def path(self, src: int, dst: int) -> list[Wire]:
        """The wires from one rank to another, in order; none if there is no link."""
        raise NotImplementedError

    def wires(self) -> Iterable[Wire]:
        """Every wire that some route crosses."""
        pairs = permutations(range(self.ranks), 2)
        return dict.fromkeys(wire for pair in pairs for wire in self.path(*pair))


class TableWiring(Wiring):
    """A wire for each entry of a table of links, led through the caps that cover the pair."""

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
        return [
            Wire(tail, head, kind, size * UNIT_BANDWIDTH, latency * (tail == src), _width(size))
            for (tail, size), (head, _) in pairwise([*stops, (dst, 0)])
        ]

    @cached_property
    def _caps_from(self) -> list[list[tuple[int, frozenset[int]]]]:
        caps: list[list[tuple[int, frozenset[int]]]] = [[] for _ in range(self.ranks)]
        for number, switch in enumerate(self.table.switches):
            destinations = frozenset(switch.destinations)
            for src in set(switch.sources).intersection(range(self.ranks)):
                caps[src].append((number, destinations))
        return caps


class HubWiring(Wiring):
    """One port for each rank on one switch."""

    def __init__(self, ranks: int) -> None:
        self.ranks = ranks

    def path(self, src: int, dst: int) -> list[Wire]:
        return [self._port(src), self._port(dst).turned()]

    def wires(self) -> Iterable[Wire]:
        return both_ways(map(self._port, range(self.ranks))) if self.ranks > 1 else ()

    def _port(self, rank: int) -> Wire:
        return Wire(rank, Device("switch", "hub"), "link", UNIT_BANDWIDTH, UNIT_LATENCY / 2)


class ReversedWiring(Wiring):
    """Another wiring, turned round."""

    def __init__(self, forward: Wiring) -> None:
        self.forward = forward
        self.ranks = forward.ranks

    def path(self, src: int, dst: int) -> list[Wire]:
        return [wire.turned() for wire in reversed(self.forward.path(dst, src))]


class Uplink(NamedTuple):
    """A rank's way to the network: its NIC, and the GB/s to the NIC and beyond it."""

    nic: str
    to_nic: float
    to_network: float


class CopiesWiring(Wiring):
    """Copies of `local`, joined through `uplinks` to one switch that never blocks.

    Without uplinks, each pair of ranks in different copies has a wire of `pair_bandwidth`.
    """

    def __init__(
        self,
        local: Wiring,
        copies: int,
        uplinks: Sequence[Uplink] = (),
        pair_bandwidth: float = 0,
        latency: float = NETWORK_LATENCY,
    ) -> None:
        self.local = local
        self.copies = copies
        self.uplinks = uplinks
        self.pair_bandwidth = pair_bandwidth
        self.latency = latency
        self.ranks = local.ranks * copies

    def path(self, src: int, dst: int) -> list[Wire]:
        size = self.local.ranks
        if src // size == dst // size:
            inside = self.local.path(src % size, dst % size)
            return [self._in_copy(wire, src // size) for wire in inside]
        if self.uplinks:
            return self._way_out(src) + [wire.turned() for wire in reversed(self._way_out(dst))]
        direct = Wire(src, dst, "network", self.pair_bandwidth, self.latency)
        return [direct] if direct.bandwidth else []

    def wires(self) -> Iterable[Wire]:
        if not self.uplinks or self.copies == 1:
            return super().wires()
        local = list(self.local.wires())
        inside = [self._in_copy(wire, copy) for copy in range(self.copies) for wire in local]
        outside = (wire for rank in range(self.ranks) for wire in self._way_out(rank))
        return dict.fromkeys([*inside, *both_ways(outside)])

    def _way_out(self, rank: int) -> list[Wire]:
        copy, place = divmod(rank, self.local.ranks)
        name, to_nic, to_network = self.uplinks[place]
        nic = Device("nic", name, copy)
        return [
            Wire(rank, nic, "network", to_nic, 0.0),
            Wire(nic, Device("switch", "network"), "network", to_network, self.latency / 2),
        ]

    def _in_copy(self, wire: Wire, copy: int) -> Wire:
        def moved(vertex: Vertex) -> Vertex:
            if isinstance(vertex, int):
                return vertex + copy * self.local.ranks
            if isinstance(self.local, CopiesWiring):  # its devices keep apart from this level's
                return Device(vertex.kind, f"{vertex} of group {copy}")
            return vertex._replace(node=copy)

        return Wire(moved(wire.tail), moved(wire.head), *wire[2:])


def both_ways(wires: Iterable[Wire]) -> Iterator[Wire]:
    return (each for wire in wires for each in (wire, wire.turned()))


def is_fast_path(path: Sequence[Wire]) -> bool:
    return bool(path) and path[0].kind not in SLOW_KINDS


def _width(relative: float) -> int:
    return max(1, int(min(relative, 1 << 16)))
