"""Removes switches: shares the wires among the pairs of ranks whose routes cross them."""

from collections.abc import Callable
from fractions import Fraction
from functools import cached_property
from itertools import chain, product
from typing import NamedTuple

from msl.synthesis.tree_allotment import Allotment
from msl.synthesis.tree_demand import Demand, Pair, next_scale
from msl.synthesis.tree_splitting import Splitting

_MOST_RANKS_WITHOUT_SYMMETRY = 64
_MOST_PAIRS_TO_ALLOT = 256
_FINEST_STEP = Fraction(1, 256)


class RankGraph(NamedTuple):
    """`links` has the trees that may cross each pair, when the wires are taken at `scale`."""

    links: dict[Pair, int]
    scale: Fraction


class SwitchRemoval:
    """Finds graphs of ranks alone that carry as many trees as the wires do.

    `most_peers` is a wish: a rank gets more peers only if the trees need them. `tick` is called
    between steps, and may raise to end the search.
    """

    def __init__(self, demand: Demand, most_peers: int, tick: Callable[[], object]) -> None:
        self.demand = demand
        self.most_peers = most_peers
        self.tick = tick
        self._tiers_at: dict[int, list[list[Pair]]] = {}

    def best_graph(self, trees: int, least: Fraction, known: RankGraph | None) -> RankGraph:
        """The graph at the `least` scale that the wires allow, or as near as the routes come."""
        if known is not None and known.scale <= least:
            return known
        failed, step = least, 4 * _FINEST_STEP
        graph = self.graph_at(trees, least) or known
        while graph is None:
            scale = self._above(failed * (1 + step))
            if not (graph := self.graph_at(trees, scale)):
                failed, step = scale, 2 * step
        while graph.scale > failed * (1 + _FINEST_STEP) and self._above(failed) < graph.scale:
            middle = max(self._above(failed), (failed + graph.scale) / 2)
            if better := self.graph_at(trees, middle):
                graph = better
            else:
                failed = middle
        return graph

    def graph_at(self, trees: int, scale: Fraction) -> RankGraph | None:
        """The scale must be one that the wires allow. None if no graph was found for the routes."""
        graph, block, room = self.demand.graph, self.demand.wires.block, self.demand.room(scale)
        scale = max(Fraction(*each) for each in set(zip(room, graph.capacities, strict=True)))
        if graph.size == graph.ranks:
            arcs = zip(graph.tails, graph.heads, room, strict=True)
            return RankGraph({(tail, head): amount for tail, head, amount in arcs if amount}, scale)
        periods = [block] + [graph.ranks] * (block < graph.ranks <= _MOST_RANKS_WITHOUT_SYMMETRY)
        for in_tiers, period in product((True, False), periods):
            tiers = self._tiers(period)
            if not in_tiers and len(tiers) == 1:
                continue
            splitting = Splitting(self.demand, trees, scale, period)
            for tier in tiers if in_tiers else [list(chain(*tiers))]:
                splitting.share_among(tier, self.tick)
                if splitting.suffices():
                    return RankGraph(splitting.links(), scale)
        links = self._allotment and self._allotment.links(trees, room, self.tick)
        return RankGraph(links, scale) if links else None

    @cached_property
    def _allotment(self) -> Allotment | None:
        wires = self.demand.wires
        period = wires.ranks if wires.ranks**2 <= _MOST_PAIRS_TO_ALLOT else wires.block
        pairs = list(chain(*self._tiers(period)))
        return Allotment(self.demand, pairs, period) if len(pairs) <= _MOST_PAIRS_TO_ALLOT else None

    def _above(self, scale: Fraction) -> Fraction:
        return next_scale(set(self.demand.graph.capacities), scale)

    def _tiers(self, period: int) -> list[list[Pair]]:
        """The pairs that start in the first period: within a node, along a rail, and the rest.

        Trees that cross the network between equal places spread from there, so they stay shallow
        with few peers. Each tier lists every rank's first choice before any second one.
        """
        if period in self._tiers_at:
            return self._tiers_at[period]
        ranks, block = self.demand.wires.ranks, self.demand.wires.block
        tiers: list[list[Pair]] = [[], [], []]
        peers = [0] * period
        for node, place, src in product(_offsets(ranks // block), _offsets(block), range(period)):
            dst = (src - src % block + node * block) % ranks + (src + place) % block
            if route := self.demand.route((src, dst)):
                is_spare = bool(node and place) or (
                    len(route) > 1 and peers[src] >= self.most_peers
                )
                tiers[2 if is_spare else bool(node)].append((src, dst))
                peers[src] += not is_spare
        return self._tiers_at.setdefault(period, [tier for tier in tiers if tier])


def _offsets(size: int) -> list[int]:
    """0 to `size`, in an order whose first few already join a circle of that size in few hops."""
    exponents = 0, 1 / 2, 1 / 4, 3 / 4, 1 / 8, 5 / 8, 3 / 8, 7 / 8
    return list(dict.fromkeys([0, *(round(size**e) % size for e in exponents), *range(size)]))
