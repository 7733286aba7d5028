"""A topology as the methods see it: pairs of ranks, and the wires that their routes share."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components, shortest_path

from msl.ir.columns import Flags, Floats, Ints, ints
from msl.support.deadline import Deadline
from msl.topology import Topology
from msl.topology.topology import Wire, wiring_of

UNREACHABLE = 1 << 20
TOLERANCE = 1e-9


@dataclass(frozen=True, eq=False)
class Network:
    """The pairs of ranks that can communicate, and the wires that their routes cross.

    Pair p leads from `src[p]` to `dst[p]`. `routes[p, w]` is 1 if it crosses wire w. `bandwidth` is
    each wire's GB/s, and `unit` that of one cable of the slowest kind.
    """

    ranks: int
    src: Ints
    dst: Ints
    routes: Any
    bandwidth: Floats
    unit: float

    @classmethod
    def of(cls, topology: Topology, linked: Flags, deadline: Deadline | None = None) -> Self:
        """The pairs that are set in the matrix `linked`, on the topology's own routes."""
        src, dst = np.nonzero(linked)
        numbers: dict[Wire, int] = {}
        crossed, ends = [], [0]
        for pair in zip(src.tolist(), dst.tolist(), strict=True):
            if deadline:
                deadline.check()
            crossed += [
                numbers.setdefault(w, len(numbers)) for w in wiring_of(topology).path(*pair)
            ]
            ends.append(len(crossed))
        shape = len(src), len(numbers)
        routes = csr_array((np.ones(len(crossed)), ints(crossed), ints(ends)), shape=shape)
        bandwidth = np.array([wire.bandwidth for wire in numbers], dtype=np.float64)
        unit = min((wire.bandwidth / wire.width for wire in numbers), default=1.0)
        return cls(topology.ranks, src, dst, routes, bandwidth, unit)._without_slack_wires()

    def _without_slack_wires(self) -> Self:
        """Keeps only the narrowest of the wires that the same pairs cross, as it fills first."""
        users = self.routes.T.tocsr()
        narrowest: dict[bytes, int] = {}
        for wire in np.argsort(self.bandwidth, kind="stable").tolist():
            narrowest.setdefault(row_of(users, wire).tobytes(), wire)
        kept = ints(sorted(narrowest.values()))
        return replace(self, routes=users[kept].T.tocsr(), bandwidth=self.bandwidth[kept])

    @cached_property
    def pair(self) -> Ints:
        """The number of the pair from each rank to each other; -1 where there is none."""
        numbers = np.full((self.ranks, self.ranks), -1)
        numbers[self.src, self.dst] = np.arange(len(self.src))
        return numbers

    @cached_property
    def hops(self) -> Ints:
        """The fewest transfers from each rank to each other, or UNREACHABLE."""
        hops = shortest_path(csr_array(self.pair >= 0), unweighted=True)
        return np.where(np.isinf(hops), UNREACHABLE, hops).astype(np.int64)

    @cached_property
    def incidence(self) -> tuple[Any, Any]:
        """Matrices of ranks by pairs: where each pair ends, and where it starts."""
        ones, pairs = np.ones(len(self.src)), np.arange(len(self.src))
        shape = self.ranks, len(pairs)
        enters, leaves = (csr_array((ones, (end, pairs)), shape) for end in (self.dst, self.src))
        return enters, leaves

    @property
    def width(self) -> Floats:
        """The chunks that each wire carries in a round."""
        return self.bandwidth / self.unit

    @property
    def has_integer_widths(self) -> bool:
        return bool(np.abs(np.rint(self.width) - self.width).max() <= TOLERANCE)

    def load(self, src: Ints, dst: Ints) -> Floats:
        """The chunks on each wire, if one goes from each of `src` to its `dst`."""
        load: Floats = np.bincount(self.pair[src, dst], minlength=len(self.src)) @ self.routes
        return load

    def time(self, src: Ints, dst: Ints) -> float:
        """How long those chunks keep the busiest wire busy, in seconds for each GB of a chunk."""
        return float((self.load(src, dst) / self.bandwidth).max(initial=0))

    def minimum_on_route(self, of_wire: Floats) -> Floats:
        """For each pair, the minimum of `of_wire` over the wires of its route."""
        minimum: Floats = np.minimum.reduceat(of_wire[self.routes.indices], self.routes.indptr[:-1])
        return minimum


def row_of(matrix: Any, row: int) -> Ints:
    """The columns that are set in a row of a sparse matrix."""
    columns: Ints = matrix.indices[matrix.indptr[row] : matrix.indptr[row + 1]]
    return columns


def path_to(rank: int, before: list[int]) -> list[int]:
    """The ranks from the root of a tree of predecessors, where that is negative, to `rank`."""
    path = [rank]
    while before[path[-1]] >= 0:
        path.append(before[path[-1]])
    return path[::-1]


def busiest_wire_time(topology: Topology, src: Ints, dst: Ints) -> float:
    """`Network.time` for any transfers on a topology."""
    used = np.zeros((topology.ranks, topology.ranks), dtype=bool)
    used[src, dst] = True
    return Network.of(topology, used).time(src, dst)


def node_of_ranks(topology: Topology) -> Ints:
    """The node of each rank. All ranks are in one node if the topology does not say."""
    return np.arange(topology.ranks) * len(topology.node_ranks or [()]) // topology.ranks


def on_rails(topology: Topology, linked: Flags) -> Flags:
    """`linked` without the pairs that cross a network switch between different rails.

    A rail is the ranks that have the same position in their nodes.
    """
    node = node_of_ranks(topology)
    remote = node[:, None] != node
    last = topology.ranks - 1
    if not remote.any() or not linked[remote].all() or len(topology.route(0, last)) == 2:
        return linked
    place = np.arange(topology.ranks) % int((node == 0).sum())
    return _if_connected(linked & (~remote | (place[:, None] == place)), linked)


def with_few_peers(topology: Topology, linked: Flags, max_peers: int) -> Flags:
    """`linked` with at most `max_peers` peers of a rank in its node, and as many outside it."""
    node, ranks = node_of_ranks(topology), topology.ranks
    kept = linked.copy()
    for rank in range(ranks):
        around = (np.arange(1, ranks) + rank) % ranks
        around = around[linked[rank, around]]
        for peers in around[node[around] == node[rank]], around[node[around] != node[rank]]:
            if len(peers) > max_peers:
                kept[rank, np.delete(peers, _strides(len(peers), max_peers))] = False
    return _if_connected(kept, linked)


def _strides(peers: int, max_peers: int) -> list[int]:
    """Which peers to keep: near ones and evenly spaced ones, so that most are two hops away."""
    near = max_peers // 2
    far = np.linspace(near - 1, peers, max_peers - near + 1, endpoint=False)[1:]
    return [*range(near), *np.ceil(far).astype(int).clip(max=peers - 1).tolist()]


def _if_connected(thinned: Flags, original: Flags) -> Flags:
    return thinned if connected_components(thinned, connection="strong")[0] == 1 else original
