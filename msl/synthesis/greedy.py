"""The greedy method for allgather and broadcast: the best of several seeded runs.

In a run, whenever links into a rank fall idle, they are matched with chunks that it lacks. A set of
chunks is an integer with a bit for each.
"""

import heapq
import random
from collections.abc import Sequence
from functools import cached_property
from random import Random
from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import connected_components

from msl.ir.columns import Floats, Ints, grouped, ints, totals
from msl.support.deadline import Deadline, OutOfTime
from msl.synthesis.network import TOLERANCE, Network, node_of_ranks, on_rails, with_few_peers
from msl.synthesis.problem import Problem, fewest_chunks
from msl.synthesis.transfers import Transfers

_MAX_RUNS = 20
_SENDS_FOR_ALL_RUNS = 400_000
_MAX_SENDS_WORTH_MORE_CHUNKS = 100_000
_RUNS_PER_CHUNK_COUNT = 5
_CHUNK_COUNTS = 1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32, 48, 64
_MAX_PEERS = 16
_MAX_SPEEDS = 3
_TICKS = 5040
"""A chunk's time on the fastest link; it has many divisors, so that equal times stay equal."""


def greedy_transfers(problem: Problem, chunks: int | None, *, hurried: bool = False) -> Transfers:
    """The best run's transfers. `hurried` makes one run, as a fallback for a slower method."""
    matcher = _Matcher(problem)
    if chunks or hurried:
        return matcher.best_of(1 if hurried else _MAX_RUNS, chunks or 1)
    max_chunks = max(1, _MAX_SENDS_WORTH_MORE_CHUNKS // matcher.sends_per_chunk)
    counts = [count for count in _CHUNK_COUNTS if count <= max_chunks]
    return fewest_chunks(
        problem, matcher.network, counts, matcher.trial, float(problem.bound.algbw)
    )


class _Links(NamedTuple):
    """Links that share nothing. A chunk occupies one for its `ticks`."""

    src: list[int]
    dst: list[int]
    ticks: list[int]


class _Matcher:
    """Makes greedy runs on one problem, with each pair given a fair share of its wires."""

    def __init__(self, problem: Problem) -> None:
        topology = problem.topology
        linked = with_few_peers(topology, on_rails(topology, problem.linked), _MAX_PEERS)
        self.problem = problem
        self.network = network = Network.of(topology, linked, problem.deadline.for_first_answer())
        share = _max_min_fair_shares(network)
        self.ticks = np.rint(np.minimum(share.max() / share, 1e9) * _TICKS).astype(np.int64)
        self.links = _Links(network.src.tolist(), network.dst.tolist(), self.ticks.tolist())
        self.sends_per_chunk = len(problem.origins) * (problem.ranks - 1)
        self.has_answer = False

    def trial(self, chunks: int) -> Transfers:
        return self.best_of(_MAX_RUNS if chunks == 1 else _RUNS_PER_CHUNK_COUNT, chunks)

    def best_of(self, runs: int, chunks: int) -> Transfers:
        """The run that loads the busiest wire least, and of those the first to finish."""
        problem, network = self.problem, self.network
        runs = max(1, min(runs, _SENDS_FOR_ALL_RUNS // (chunks * self.sends_per_chunk)))
        groupings = self.groupings
        rng, earliest_finish = random.Random(problem.seed), self._earliest_finish(chunks)
        tried: list[tuple[float, int, int, Transfers]] = []
        for run in range(runs):
            grouping = run if run < len(groupings) else tried[0][2]
            deadline = problem.deadline if self.has_answer else problem.deadline.for_first_answer()
            try:
                transfers, finish = _match_over_time(
                    self.links, groupings[grouping], problem.origins, chunks, rng, deadline
                )
            except OutOfTime:
                if tried:
                    break
                raise
            self.has_answer = True
            problem.advance(1)
            tried.append(
                (round(network.time(transfers.src, transfers.dst), 12), finish, grouping, transfers)
            )
            tried = [min(tried, key=lambda result: result[:2])]
            if tried[0][1] <= earliest_finish:
                break
        transfers = tried[0][3]
        return (transfers if np.ptp(self.ticks) == 0 else transfers.by_depth()).tidied()

    @cached_property
    def groupings(self) -> list[list[int]]:
        """Ways to group the ranks. A chunk enters a group once, which spares the slow links."""
        network, node = self.network, node_of_ranks(self.problem.topology)
        limits = np.unique(self.ticks)[:-1][:_MAX_SPEEDS]
        joining = [node[network.src] == node[network.dst], *(self.ticks <= t for t in limits)]
        found: list[list[int]] = []
        for links in joining:
            inside = np.zeros((network.ranks, network.ranks), dtype=bool)
            inside[network.src[links], network.dst[links]] = True
            count, group = connected_components(inside, connection="strong")
            if 1 < count < network.ranks and group.tolist() not in found:
                found.append(group.tolist())
        return [*found, list(range(network.ranks))]

    def _earliest_finish(self, chunks: int) -> int:
        """The ticks until the slowest rank can have taken in all that it lacks."""
        problem = self.problem
        lacks: Ints = len(problem.origins) - totals(np.array(problem.origins), problem.ranks)
        rate = np.bincount(self.network.dst, _TICKS / self.ticks, problem.ranks)
        slots = np.ceil(chunks * lacks[lacks > 0] / rate[lacks > 0] - TOLERANCE)
        return int(slots.max()) * _TICKS


def _match_over_time(
    links: _Links,
    group: list[int],
    origins: Sequence[int],
    chunks: int,
    rng: Random,
    deadline: Deadline,
) -> tuple[Transfers, int]:
    """One run's transfers, and the tick at which they end.

    `group` gives each rank's group, and a chunk enters a group only once.
    """
    src, dst, ticks = links
    ranks, total = len(group), len(origins) * chunks
    into: list[list[int]] = [[] for _ in range(ranks)]
    onward: list[list[int]] = [[] for _ in range(ranks)]
    for link in range(len(src)):
        into[dst[link]].append(link)
        onward[src[link]].append(dst[link])
    held, lacks = [0] * ranks, [(1 << total) - 1] * ranks
    group_lacks = lacks.copy()
    for number, origin in enumerate(origins):
        held[origin] = ((1 << chunks) - 1) << number * chunks
        lacks[origin] ^= held[origin]
        group_lacks[group[origin]] ^= held[origin]

    free_at = [0] * len(src)
    arrivals: dict[int, list[tuple[int, int]]] = {}
    times: list[int] = []
    sends: list[int] = []
    now, woken, unsent = 0, list(range(ranks)), (1 << total) - 1
    while True:
        rng.shuffle(woken)
        for rank in woken:
            deadline.check()
            home, offers, once, twice = group[rank], [], 0, 0
            for link in into[rank]:
                offer = held[src[link]] & lacks[rank]
                twice |= once & offer
                once |= offer
                if group[src[link]] != home:
                    offer &= group_lacks[home]
                if offer and free_at[link] <= now:
                    offers.append((ticks[link], offer.bit_count(), rng.random(), link, offer))
            offers.sort()
            rare = unsent, ~twice
            for chunk, taker in _match([o[4] for o in offers], rare, total, rng).items():
                link, rest = offers[taker][3], ~(1 << chunk)
                unsent &= rest
                lacks[rank] &= rest
                group_lacks[home] &= rest
                free_at[link] = end = now + ticks[link]
                if end not in arrivals:
                    heapq.heappush(times, end)
                arrivals.setdefault(end, []).append((rank, chunk))
                sends += chunk, link, now
        if not times:
            break
        now = heapq.heappop(times)
        reached = set()
        for rank, chunk in arrivals.pop(now):
            held[rank] |= 1 << chunk
            reached.add(rank)
        woken = [r for r in sorted(reached.union(*(onward[r] for r in reached))) if lacks[r]]
    sent, used, start = ints(sends).reshape(-1, 3).T
    number_of_origin, index = np.divmod(sent, chunks)
    ends = ints(src)[used], ints(dst)[used]
    return Transfers(chunks, ints(origins)[number_of_origin], index, *ends, grouped(start)[0]), now


def _match(offers: list[int], rare: Sequence[int], total: int, rng: Random) -> dict[int, int]:
    """A maximum bipartite matching by augmenting paths, from chunks to the offers that hold them.

    Chunks in each of the `rare` sets are preferred.
    """
    taker: dict[int, int] = {}
    untaken, seen = -1, 0

    def place(offer: int) -> bool:
        nonlocal untaken, seen
        if free := offers[offer] & untaken:
            for chunks in rare:
                free = free & chunks or free
            chunk = (free & (2 << int(rng.random() * total)) - 1 or free).bit_length() - 1
            taker[chunk] = offer
            untaken ^= 1 << chunk
            return True
        while rest := offers[offer] & ~seen:
            chunk = rest.bit_length() - 1
            seen |= 1 << chunk
            if place(taker[chunk]):
                taker[chunk] = offer
                return True
        return False

    for offer in range(len(offers)):
        if place(offer):
            seen = 0
    return taker


def _max_min_fair_shares(network: Network) -> Floats:
    """Each pair's max-min fair bandwidth, by progressive filling."""
    share = np.zeros(len(network.src))
    rising = np.ones(len(share), dtype=bool)
    while rising.any():
        users = rising.astype(float) @ network.routes
        spare = network.bandwidth - share @ network.routes
        room = network.minimum_on_route(np.where(users > 0, spare / np.maximum(users, 1), np.inf))
        rise = room[rising].min()
        share[rising] += rise
        rising &= room > rise + TOLERANCE * share.max()
    return share
