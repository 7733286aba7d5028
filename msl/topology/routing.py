"""Routes between ranks that have no link of their own, through the ranks in between."""

from collections.abc import Iterable, Sequence
from itertools import permutations

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.sparse.csgraph import shortest_path

from msl.topology.topology import Wire, Wiring

_NO_RANK = -1


class RoutedWiring(Wiring):
    """The wiring `direct`, in which ranks also forward data over the `links` between them.

    `links[dst][src]` is a relative bandwidth, as in Topology. A pair that no such links connect
    keeps its route in `direct`, if it has one.
    """

    is_routed = True

    def __init__(self, direct: Wiring, links: Sequence[Sequence[float]]) -> None:
        self.direct = direct
        self.ranks = direct.ranks
        self._links = links
        linked = np.array(links).T > 0
        hops = shortest_path(csr_array(linked), unweighted=True)
        self._next: list[list[int]] = [
            _next_ranks(src, linked[src], hops).tolist() for src in range(self.ranks)
        ]
        self._nearest_first: list[list[int]] = np.argsort(hops.T, kind="stable").tolist()

    def relays(self, src: int, dst: int) -> bool:
        return self._next[src][dst] not in (dst, _NO_RANK)

    def path(self, src: int, dst: int) -> list[Wire]:
        wires = []
        while self.relays(src, dst):
            following = self._next[src][dst]
            wires += self.direct.path(src, following)
            src = following
        return wires + self.direct.path(src, dst)

    def wires(self) -> Iterable[Wire]:
        pairs = (pair for pair in permutations(range(self.ranks), 2) if not self.relays(*pair))
        return dict.fromkeys(wire for pair in pairs for wire in self.direct.path(*pair))

    def routed_links(self, unrouted: Sequence[Sequence[float]]) -> list[list[float]]:
        """The table `unrouted`, in which each relayed pair gets its route's narrowest link."""
        table = [list(row) for row in unrouted]
        for dst, row in enumerate(table):
            for src in self._nearest_first[dst]:
                if self.relays(src, dst):
                    following = self._next[src][dst]
                    row[src] = min(self._links[following][src], row[following])
        return table


def _next_ranks(
    src: int, is_neighbour: NDArray[np.bool_], hops: NDArray[np.float64]
) -> NDArray[np.int64]:
    """For each destination, the neighbour to which `src` passes the data, or _NO_RANK."""
    following = np.where(is_neighbour, np.arange(len(hops)), _NO_RANK)
    far = np.flatnonzero((hops[src] > 1) & np.isfinite(hops[src]))
    if len(far):
        neighbours = np.flatnonzero(is_neighbour).tolist()
        ranked = np.array(sorted(neighbours, key=lambda rank: _preference(src, rank)))
        is_nearer = hops[np.ix_(ranked, far)] < hops[src, far]
        following[far] = ranked[is_nearer.argmax(axis=0)]
    return following


def _preference(src: int, neighbour: int) -> tuple[int, bool]:
    """Sorts neighbours for a tie between shortest routes.

    The nearest in number comes first, which on a grid is dimension order. Where both ways round a
    ring are equally long, even positions go up and odd ones down, so that both get the same load.
    """
    stride = max(1, abs(neighbour - src))
    prefers_up = src // stride % 2 == 0
    return stride, (neighbour > src) != prefers_up
