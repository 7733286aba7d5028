"""Moves capacity from wires to pairs of ranks, while every cut keeps what the trees need."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from fractions import Fraction
from itertools import chain

from msl.bounds.cuts import cut_into
from msl.synthesis.tree_demand import Arc, Demand, Pair

Share = tuple[Pair, int]


class Splitting:
    """A pair stands for all its images when the ranks shift by `period`.

    A pair wastes a cut's capacity if its route enters the cut more often than the pair itself
    does. Once a cut has been overdrawn, what it has to spare is shared out like a wire: `room`
    lists the wires and then those cuts.
    """

    def __init__(self, demand: Demand, trees: int, scale: Fraction, period: int) -> None:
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
            if starved := self.demand.starved(chain(self._arcs(), wires), self.trees, self.period):
                self._move(shares, -1)
                self._watch(starved)

    def suffices(self) -> bool:
        """Whether the pairs carry the trees without what is left on the wires."""
        return not self.demand.starved(self._arcs(), self.trees, self.period)

    def links(self) -> dict[Pair, int]:
        return {(src, dst): amount for src, dst, amount in self._arcs()}

    def _arcs(self) -> Iterator[Arc]:
        for pair, amount in self.given.items():
            if amount:
                yield from ((*image, amount) for image in self.demand.images(pair, self.period))

    def _watch(self, inside: Collection[int]) -> None:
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
