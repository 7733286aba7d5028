"""A topology as a table of links between ranks."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from msl.diagnostics import Diagnostic, bad_call
from msl.support.units import rank_count, whole_number
from msl.topology.wiring import (
    UNIT_BANDWIDTH,
    CopiesWiring,
    TableWiring,
    Uplink,
    Vertex,
    Wire,
    Wiring,
    is_fast_path,
)

if TYPE_CHECKING:
    import networkx

Row = Sequence[float] | Mapping[int, float]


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
    """

    def __init__(
        self,
        name: str,
        links: Sequence[Row],
        switches: Iterable[tuple[Sequence[int], Sequence[int], float, str]] = (),
        *,
        node_count: int | None = None,
    ) -> None:
        for dst in range(rank_count(len(links))):
            _check_row(links, dst)
        self.name = name
        self.links = links
        self.switches = [Switch(*switch) for switch in switches]
        self.node_count = None if node_count is None else whole_number(node_count, "node_count", 1)
        self.multiprocessors: int | None = None
        self.architecture: str | None = None
        self.warnings: tuple[Diagnostic, ...] = ()
        self._wiring: Wiring = TableWiring(self)
        for switch in self.switches:
            if switch.bandwidth <= 0:
                problem = f"switch {switch.name!r} has bandwidth {switch.bandwidth}"
                raise bad_call("bad-argument", f"{problem}; it must be above 0")

    @property
    def ranks(self) -> int:
        return len(self.links)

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

    def sources(self, dst: int) -> Iterator[int]:
        """The ranks that can send to `dst`."""
        return (src for src in range(self.ranks) if self.link(src, dst))

    def destinations(self, src: int) -> Iterator[int]:
        """The ranks that `src` can send to."""
        return (dst for dst in range(self.ranks) if self.link(src, dst))

    def is_fast(self, src: int, dst: int) -> bool:
        """Whether the pair has a link that is neither PCIe nor the network."""
        linked = src != dst and self.link(src, dst)
        return bool(linked) and is_fast_path(self._wiring.path(src, dst))

    def route(self, src: int, dst: int) -> list[Vertex]:
        """The vertices of `graph` that a transfer passes, from `src` to `dst`."""
        if src == dst and 0 <= src < self.ranks:
            return [src]
        if not self.link(src, dst):
            problem = f"there is no link from rank {src} to rank {dst} in {self.name}"
            raise bad_call("no-link", problem)
        return [src, *(wire.head for wire in self._wiring.path(src, dst))]

    def _wires(self, src: int, dst: int) -> list[Wire]:
        """The wires of the pair's route; none if it has no link."""
        return self._wiring.path(src, dst) if src != dst and self.link(src, dst) else []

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
        rank_count(self.ranks * whole_number(nodes, "nodes", least=1))
        return self if nodes == 1 else self._on_network(nodes)

    def _on_network(self, nodes: int) -> "Topology":
        uplinks = [Uplink(f"NIC {r}", UNIT_BANDWIDTH, UNIT_BANDWIDTH) for r in range(self.ranks)]
        wiring = CopiesWiring(self._wiring, nodes, uplinks)
        return copies_of(self, f"{nodes}x{self.name}", wiring, remote=1)

    def __repr__(self) -> str:
        return f"<Topology {self.name}: {self.ranks} ranks>"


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
    copied.multiprocessors, copied.warnings = local.multiprocessors, local.warnings
    copied.architecture = local.architecture
    copied._wiring = wiring if copies > 1 else local._wiring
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
