"""Replaces each switch by direct arcs between GPUs, keeping every cut wide enough.

Edge splitting is tried first. It fails when a switch's spare capacity lies along a path that no
route takes, and then an integer program shares the wires among the pairs.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from fractions import Fraction
from functools import cached_property
from itertools import chain, product
from typing import NamedTuple

import numpy as np

from msl.bounds.cuts import cut_into
from msl.synthesis.trees.feasibility import Arc, Pair, TreeDemand, next_scale

Share = tuple[Pair, int]

_MAX_CUTS_A_CALL = 40
_MAX_BRANCHES = 200
"""Limits count work and not time, so that results repeat."""
_MAX_RANKS_WITHOUT_SYMMETRY = 64
_MAX_INTEGER_VARIABLES = 256
_FINEST_STEP = Fraction(1, 256)


class RankGraph(NamedTuple):
    """A graph without switches. `links` has the trees that may cross each pair at `scale`."""

    links: dict[Pair, int]
    scale: Fraction


class SwitchRemoval:
    """Finds graphs of ranks alone that carry as many trees as the wires do.

    `max_peers` is a wish: a rank gets more peers only if the trees need them. `tick` is called
    between steps, and may raise to end the search.
    """

    def __init__(self, demand: TreeDemand, max_peers: int, tick: Callable[[], object]) -> None:
        self.demand = demand
        self.max_peers = max_peers
        self.tick = tick
        self._tiers_at: dict[int, list[list[Pair]]] = {}

    def best_graph(self, trees: int, min_scale: Fraction, known: RankGraph | None) -> RankGraph:
        """The graph at the `min_scale` that the wires allow, or as near as the routes come."""
        if known is not None and known.scale <= min_scale:
            return known
        failed, step = min_scale, 4 * _FINEST_STEP
        graph = self.graph_at(trees, min_scale) or known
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
        periods = [block]
        if block < graph.ranks <= _MAX_RANKS_WITHOUT_SYMMETRY:
            periods.append(graph.ranks)
        for in_tiers, period in product((True, False), periods):
            tiers = self._tiers(period)
            if not in_tiers and len(tiers) == 1:
                continue
            splitting = _EdgeSplitting(self.demand, trees, scale, period)
            for tier in tiers if in_tiers else [list(chain(*tiers))]:
                splitting.share_among(tier, self.tick)
                if splitting.suffices():
                    return RankGraph(splitting.links(), scale)
        if self._integer_program is None:
            return None
        links = self._integer_program.links(trees, room, self.tick)
        return RankGraph(links, scale) if links else None

    @cached_property
    def _integer_program(self) -> "_IntegerProgram | None":
        wires = self.demand.wires
        period = wires.ranks if wires.ranks**2 <= _MAX_INTEGER_VARIABLES else wires.block
        pairs = list(chain(*self._tiers(period)))
        return (
            _IntegerProgram(self.demand, pairs, period)
            if len(pairs) <= _MAX_INTEGER_VARIABLES
            else None
        )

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
                is_spare = bool(node and place) or (len(route) > 1 and peers[src] >= self.max_peers)
                if is_spare:
                    tiers[2].append((src, dst))
                else:
                    tiers[1 if node else 0].append((src, dst))
                    peers[src] += 1
        return self._tiers_at.setdefault(period, [tier for tier in tiers if tier])


class _EdgeSplitting:
    """Moves the capacity of wires to pairs of ranks, a fair share at a time.

    A pair stands for all its images when the ranks shift by `period`. It wastes a cut's capacity if
    its route enters the cut more often than the pair itself does. Once a cut has been overdrawn,
    what it has to spare is shared out like a wire: `room` lists the wires and then those cuts.
    """

    def __init__(self, demand: TreeDemand, trees: int, scale: Fraction, period: int) -> None:
        self.demand = demand
        self.trees = trees
        self.period = period
        self.room = demand.room(scale)
        self.given = Counter[Pair]()
        self._cuts: list[tuple[frozenset[int], frozenset[int]]] = []
        """The ranks inside each, and the wires into it."""
        self._usage: dict[Pair, dict[int, int]] = {}

    def share_among(self, pairs: Sequence[Pair], tick: Callable[[], object]) -> None:
        while shares := self._fair_shares(pairs):
            tick()
            self._move(shares, 1)
            graph = self.demand.graph
            wires = zip(graph.tails, graph.heads, self.room, strict=False)
            if inside := self.demand.violated_cut(
                chain(self._arcs(), wires), self.trees, self.period
            ):
                self._move(shares, -1)
                self._watch(inside)

    def suffices(self) -> bool:
        """Whether the pairs carry the trees without what is left on the wires."""
        return not self.demand.violated_cut(self._arcs(), self.trees, self.period)

    def links(self) -> dict[Pair, int]:
        return {(src, dst): amount for src, dst, amount in self._arcs()}

    def _arcs(self) -> Iterator[Arc]:
        for pair, amount in self.given.items():
            if amount:
                yield from ((*image, amount) for image in self.demand.images(pair, self.period))

    def _watch(self, inside: Collection[int]) -> None:
        """Adds the spare capacity of the cut into `inside` to `room`."""
        cut = cut_into(self.demand.graph, inside)
        ranks = frozenset(cut.ranks)
        entering = sum(self.room[arc] for arc in cut.arcs) + sum(
            amount for src, dst, amount in self._arcs() if dst in ranks and src not in ranks
        )
        self._cuts.append((ranks, frozenset(cut.arcs)))
        self.room.append(entering - self.trees * self.demand.roots_outside(ranks))
        for pair, usage in self._usage.items():
            if waste := self._waste(pair, *self._cuts[-1]):
                usage[len(self.room) - 1] = waste

    def _waste(self, pair: Pair, ranks: frozenset[int], arcs: frozenset[int]) -> int:
        crossings = self.demand.crossings(pair, self.period)
        if not (entries := sum(crossings[arc] for arc in arcs.intersection(crossings))):
            return 0
        return entries - self.demand.entries(pair, self.period, ranks)

    def _usage_of(self, pair: Pair) -> dict[int, int]:
        """What one tree on the pair takes from `room`."""
        if pair not in self._usage:
            cuts = enumerate(self._cuts, len(self.demand.graph.tails))
            wastes = {place: waste for place, cut in cuts if (waste := self._waste(pair, *cut))}
            self._usage[pair] = {**self.demand.crossings(pair, self.period), **wastes}
        return self._usage[pair]

    def _fair_shares(self, pairs: Sequence[Pair]) -> list[Share]:
        """Even parts of the room; where less than one each is left, one for the first pairs."""
        room = list(self.room)
        pairs = [pair for pair in pairs if all(room[arc] for arc in self.demand.route(pair))]
        usages = {
            pair: usage
            for pair, usage in zip(pairs, map(self._usage_of, pairs), strict=True)
            if all(room[place] >= times for place, times in usage.items())
        }
        users = Counter[int]()
        for usage in usages.values():
            users.update(usage)
        shares = []
        for pair, usage in usages.items():
            even = max(1, min(self.room[place] // users[place] for place in usage))
            if amount := min(even, *(room[place] // times for place, times in usage.items())):
                shares.append((pair, amount))
                for place, times in usage.items():
                    room[place] -= amount * times
        return shares

    def _move(self, shares: Sequence[Share], sign: int) -> None:
        for pair, amount in shares:
            self.given[pair] += sign * amount
            for place, times in self._usage[pair].items():
                self.room[place] -= sign * amount * times


class _IntegerProgram:
    """An integer program for the trees on each pair, solved by cutting planes.

    A pair stands for all its images. A cut is added whenever a solution violates it.
    """

    def __init__(self, demand: TreeDemand, pairs: Sequence[Pair], period: int) -> None:
        self.demand = demand
        self.pairs = pairs
        self.period = period
        self._wires = np.zeros((len(demand.graph.tails), len(pairs)))
        for column, pair in enumerate(pairs):
            for arc, times in demand.crossings(pair, period).items():
                self._wires[arc, column] = times
        self._entries: list[list[int]] = []
        self._roots_outside: list[int] = []
        for sink in demand.sinks(period):
            self._add_cut({sink})

    def links(
        self, trees: int, room: Sequence[int], tick: Callable[[], object]
    ) -> dict[Pair, int] | None:
        from scipy.optimize import LinearConstraint, milp

        ones = np.ones(len(self.pairs))
        # More room than all the trees is of no use, and would strain the solver's precision.
        all_trees = trees * len(self.demand.roots)
        limits = [
            min(each, int(all_trees * row.sum()))
            for each, row in zip(room, self._wires, strict=True)
        ]
        for _ in range(_MAX_CUTS_A_CALL):
            tick()
            needs = trees * np.array(self._roots_outside)
            rules = LinearConstraint(self._wires, ub=limits), LinearConstraint(self._entries, needs)
            options = {"node_limit": _MAX_BRANCHES, "mip_rel_gap": 0.5}
            found = milp(
                -ones, integrality=ones, bounds=(0, all_trees), constraints=rules, options=options
            )
            if found.x is None or (self._wires @ np.rint(found.x) > limits).any():
                return None
            links = {
                image: amount
                for pair, amount in zip(self.pairs, map(round, found.x.tolist()), strict=True)
                for image in self.demand.images(pair, self.period)
                if amount
            }
            arcs = ((src, dst, amount) for (src, dst), amount in links.items())
            if not (inside := self.demand.violated_cut(arcs, trees, self.period)):
                return links
            self._add_cut(inside)
        return None

    def _add_cut(self, inside: Collection[int]) -> None:
        self._entries.append(
            [self.demand.entries(pair, self.period, inside) for pair in self.pairs]
        )
        self._roots_outside.append(self.demand.roots_outside(inside))


def _offsets(size: int) -> list[int]:
    """0 to `size`, in an order whose first few already join a circle of that size in few hops."""
    exponents = 0, 1 / 2, 1 / 4, 3 / 4, 1 / 8, 5 / 8, 3 / 8, 7 / 8
    return list(dict.fromkeys([0, *(round(size**e) % size for e in exponents), *range(size)]))
