"""Removes switches: shares the wires among the pairs of ranks whose routes cross them."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from itertools import chain, count, product
from typing import NamedTuple

from msl.synthesis.tree_demand import Demand, next_scale

Pair = tuple[int, int]
Share = tuple[Pair, int]

_MOST_RANKS_WITHOUT_SYMMETRY = 64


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
        self._routes: dict[Pair, tuple[int, ...]] = {}

    def rank_graph(self, trees: int, scale: Fraction) -> RankGraph:
        """The graph at `scale`, or a little above if the routes cannot use all that wires offer."""
        failed, graph = scale, self._at(trees, scale)
        for doubling in count():
            if graph is not None:
                break
            failed = scale
            scale = self._step_above(scale * (1 + Fraction((1 << doubling) - 1, 64)))
            graph = self._at(trees, scale)
        assert graph is not None
        while (middle := self._step_above((failed + graph.scale) / 2)) < graph.scale:
            if graph.scale < failed * Fraction(257, 256):
                break
            if better := self._at(trees, middle):
                graph = better
            else:
                failed = middle
        return graph

    def even_shares(self) -> dict[Pair, int]:
        """Every pair with an even share of its wires, found with no search."""
        wires = self.demand.wires
        splitting = _Splitting(self, 1, Fraction(1), wires.block)
        pairs = [pair for tier in self._tiers(wires.block) for pair in tier]
        users = Counter[int]()
        for pair in pairs:
            users.update(splitting.usage(pair))
        speeds = {
            pair: min(Fraction(wires.capacities[arc], users[arc]) for arc in self.route(pair))
            for pair in pairs
        }
        slowest = min(speeds.values())
        return {
            image: int(speed / slowest)
            for pair, speed in speeds.items()
            for image in splitting.images(pair)
        }

    def route(self, pair: Pair) -> tuple[int, ...]:
        if pair not in self._routes:
            self._routes[pair] = self.demand.wires.route(*pair) or ()
        return self._routes[pair]

    def _step_above(self, scale: Fraction) -> Fraction:
        return next_scale(set(self.demand.graph.capacities), scale)

    def _at(self, trees: int, scale: Fraction) -> RankGraph | None:
        graph, block = self.demand.graph, self.demand.wires.block
        if graph.size == graph.ranks:
            arcs = zip(graph.tails, graph.heads, self.demand.room(scale), strict=True)
            return RankGraph({(tail, head): room for tail, head, room in arcs if room}, scale)
        periods = [block] + [graph.ranks] * (block < graph.ranks <= _MOST_RANKS_WITHOUT_SYMMETRY)
        for in_tiers, period in product((True, False), periods):
            splitting = _Splitting(self, trees, scale, period)
            tiers = self._tiers(period)
            for tier in tiers if in_tiers else [list(chain(*tiers))]:
                splitting.share_among(tier)
                if splitting.suffices():
                    return RankGraph(splitting.links(), scale)
        return None

    def _tiers(self, period: int) -> list[list[Pair]]:
        """The pairs that start in the first period: within a node, along a rail, and the rest.

        Trees that cross the network between equal places spread from there, so they stay shallow
        with few peers. Each tier lists every rank's first choice before any second one.
        """
        ranks, block = self.demand.wires.ranks, self.demand.wires.block
        tiers: list[list[Pair]] = [[], [], []]
        peers = [0] * period
        for node, place, src in product(range(0, ranks, block), range(block), range(period)):
            dst = (src - src % block + node) % ranks + (src + place) % block
            if self.route((src, dst)):
                is_switched = len(self.route((src, dst))) > 1
                is_spare = bool(node and place) or (is_switched and peers[src] >= self.most_peers)
                tiers[2 if is_spare else bool(node)].append((src, dst))
                peers[src] += not is_spare
        return [tier for tier in tiers if tier]


class _Splitting:
    """Moves capacity from wires to pairs, as long as every cut keeps what the trees need.

    A pair stands for all its images when the ranks shift by `period`.
    """

    def __init__(self, removal: SwitchRemoval, trees: int, scale: Fraction, period: int) -> None:
        self.removal = removal
        self.demand = removal.demand
        self.trees = trees
        self.period = period
        self.room = self.demand.room(scale)
        self.given = Counter[Pair]()
        self._usage: dict[Pair, Counter[int]] = {}

    def share_among(self, pairs: Sequence[Pair]) -> None:
        refused: set[Pair] = set()
        while shares := self._fair_shares([pair for pair in pairs if pair not in refused]):
            waiting = [shares]
            while waiting:
                batch = waiting.pop()
                if self._try(batch):
                    continue
                if len(batch) > 1:
                    waiting += batch[len(batch) // 2 :], batch[: len(batch) // 2]
                else:
                    self._give_most(*batch[0])
                    refused.add(batch[0][0])  # cuts only shrink, so it can never have more

    def suffices(self) -> bool:
        """Whether the pairs carry the trees without what is left on the wires."""
        arcs = ((src, dst, amount) for (src, dst), amount in self.links().items())
        return not self.demand.starved(arcs, self.trees, self.period)

    def links(self) -> dict[Pair, int]:
        return {image: n for pair, n in self.given.items() if n for image in self.images(pair)}

    def images(self, pair: Pair) -> Iterator[Pair]:
        ranks, (src, dst) = self.demand.graph.ranks, pair
        return ((src + shift, (dst + shift) % ranks) for shift in range(0, ranks, self.period))

    def usage(self, pair: Pair) -> Counter[int]:
        if pair not in self._usage:
            self._usage[pair] = Counter(chain(*map(self.removal.route, self.images(pair))))
        return self._usage[pair]

    def _fair_shares(self, pairs: Sequence[Pair]) -> list[Share]:
        """Even parts of the wires; where less than one each is left, one for the first pairs."""
        room, route = list(self.room), self.removal.route
        pairs = [pair for pair in pairs if all(room[arc] for arc in route(pair))]
        users = Counter[int]()
        for pair in pairs:
            users.update(self.usage(pair))
        shares = []
        for pair in pairs:
            usage = self.usage(pair)
            even = max(1, min(self.room[arc] // users[arc] for arc in route(pair)))
            if amount := min(even, *(room[arc] // usage[arc] for arc in route(pair))):
                shares.append((pair, amount))
                for arc, times in usage.items():
                    room[arc] -= amount * times
        return shares

    def _give_most(self, pair: Pair, too_much: int) -> None:
        while too_much > 1:
            half = too_much // 2
            too_much = too_much - half if self._try([(pair, half)]) else half

    def _try(self, shares: Sequence[Share]) -> bool:
        self.removal.tick()
        self._move(shares, 1)
        graph = self.demand.graph
        wires = zip(graph.tails, graph.heads, self.room, strict=True)
        pairs = ((src, dst, amount) for (src, dst), amount in self.links().items())
        if starved := self.demand.starved(chain(pairs, wires), self.trees, self.period):
            self._move(shares, -1)
        return not starved

    def _move(self, shares: Sequence[Share], sign: int) -> None:
        for pair, amount in shares:
            self.given[pair] += sign * amount
            for arc, times in self.usage(pair).items():
                self.room[arc] -= sign * amount * times
