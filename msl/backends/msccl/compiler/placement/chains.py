"""Chooses the channels of chains of fused transfers.

A fused step receives and sends in one threadblock, so it joins an incoming connection to an
outgoing one, and neither can be joined to a third. Longest first, each chain takes the first
channel on which its joins agree with those already there. A chain that agrees with no channel is
cut where it disagrees.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial, reduce
from itertools import pairwise
from operator import or_
from typing import NamedTuple

import numpy as np

from msl.backends.msccl.compiler.levels import Analysis, chain_heads
from msl.backends.msccl.compiler.placement.connections import (
    Connection,
    ConnectionGraph,
    Pair,
    join,
)
from msl.backends.msccl.compiler.strategy import Crowded, Strategy
from msl.ir.columns import Ints, changes, distinct, grouped, ints, shifted, sort_order, totals
from msl.ir.trace import UNSET

_Route = list[Connection | None]
"""The connections that a chain would use on one channel; None for each that is not open yet."""

_HALF_OF_ALL = 16
_FREE_CHANNELS = 12
"""Spreading freely takes this many channels of an instance that has half of all 32, and the same
share of fewer. It opens more only for a chain that would otherwise be delayed at every hop."""
_FREE_CHANNELS_ALONE = {"Simple": 16, "LL": 32, "LL128": 24}
"""The same for a lone instance. Smaller pieces mean more iterations, in which chains take turns."""
_BLOCKS_PER_CHANNEL = 3


class _Contention(NamedTuple):
    """The cost of putting a chain on connections that other chains use.

    A fused step lasts about two levels, and `delay` is how much the chain's steps overlap the
    others in time. `sharers` counts all the others, which take turns with it over many iterations.
    """

    delay: int
    sharers: int


class _Spreader:
    """Chooses for each chain the channel with the least contention, for `spread=True`."""

    def __init__(self, strategy: Strategy, graph: ConnectionGraph, protocol: str) -> None:
        self._graph, self._channels = graph, strategy.channels
        share = min(strategy.channels, _HALF_OF_ALL)
        self._free_channels = max(1, _FREE_CHANNELS * share // _HALF_OF_ALL)
        if strategy.copies == 1:
            self._free_channels = _FREE_CHANNELS_ALONE[protocol]
        self._max_channels = min(
            strategy.fusion_channels, strategy.resident_blocks // _BLOCKS_PER_CHANNEL
        )
        self._levels_on: dict[int, dict[int, int]] = defaultdict(dict)
        """For each connection, its number of transfers at each level."""
        self._sharers: dict[int, int] = defaultdict(int)

    def best_channel(
        self, levels: list[int], route_on: Callable[[int], _Route], fits: Callable[[int], bool]
    ) -> int:
        """Returns the chain's channel, or UNSET if it fits none that spreading may use."""
        in_use = sum(map(bool, self._graph.on_channel))
        best = None
        for channel in range(min(self._channels, max(in_use, min(self._max_channels, in_use + 1)))):
            route = route_on(channel)
            is_empty = not any(route)
            if is_empty and best and self._prefers_sharing(best[0], len(levels), channel):
                break
            choice = self._contention(levels, route), channel
            if (is_empty or not best or choice < best) and fits(channel):
                best = min(best or choice, choice)
                if is_empty:
                    break
        return best[1] if best else UNSET

    def occupy(self, levels: list[int], connections: list[int]) -> None:
        for level, connection in zip(levels, connections, strict=True):
            transfers = self._levels_on[connection]
            transfers[level] = transfers.get(level, 0) + 1
            self._sharers[connection] += 1

    def _prefers_sharing(self, contention: _Contention, hops: int, channel: int) -> bool:
        """Whether accepting this contention is better than opening `channel`."""
        if channel == self._free_channels:
            return contention.delay <= hops
        return (
            channel > self._free_channels
            and not contention.delay
            and contention.sharers <= 2 * hops
        )

    def _contention(self, levels: list[int], route: _Route) -> _Contention:
        delay = sharers = 0
        for level, connection in zip(levels, route, strict=True):
            if connection:
                at = self._levels_on[connection.number].get
                delay += 2 * at(level, 0) + at(level - 1, 0) + at(level + 1, 0)
                sharers += self._sharers[connection.number]
        return _Contention(delay, sharers)


class ChainPlacer:
    """Puts chains of fused transfers on connections, and joins those into threadblocks.

    The transfers are listed chain by chain as *hops*, so a chain or a part of one is a slice. Pairs
    of ranks are numbered, and so are *turns*: a hop's pair together with the pair before it. A set
    of channels is an integer with a bit for each.
    """

    def __init__(
        self,
        analysis: Analysis,
        forwards: Ints,
        channel: Ints,
        strategy: Strategy,
        graph: ConnectionGraph,
    ) -> None:
        moves = analysis.moves
        self._strategy, self._graph = strategy, graph
        linked = forwards != UNSET
        linked[forwards[linked]] = True
        rows = np.flatnonzero(linked)
        head = chain_heads(forwards)[rows]
        order = sort_order(head)
        self._moves = hops = rows[order]
        src, dst = moves.src_rank[hops], moves.dst_rank[hops]
        pair, first = grouped(src, dst)
        turn, first_turns = grouped(shifted(pair, 0), pair)
        self._ranks: list[Pair] = list(zip(src[first].tolist(), dst[first].tolist(), strict=True))
        self._pair: list[int] = pair.tolist()
        self._turn: list[int] = turn.tolist()
        self._send_cost: list[int] = strategy.cost[2 * hops].tolist()
        self._recv_cost: list[int] = strategy.cost[2 * hops + 1].tolist()
        self._hint: list[int] = channel[hops].tolist()
        self._level: list[int] = analysis.levels.level[hops].tolist()
        self._count = moves.count[hops]
        self._is_crowded = strategy.crowded[hops] if strategy.crowded.any() else None
        self._pieces: Counter[tuple[int, int, int]] = Counter()
        spreads = analysis.trace.spread and UNSET in channel[analysis.levels.forwards != UNSET]
        self._spreader = _Spreader(strategy, graph, analysis.trace.protocol) if spreads else None
        self._connection_of = [UNSET] * len(hops)
        self._fused_blocks = [0] * analysis.trace.collective.ranks

        self._opened: list[dict[int, Connection]] = [{} for _ in range(strategy.channels)]
        self._leads_on, self._is_fed = [0] * len(first), [0] * len(first)
        """For each pair, the channels on which it is joined to a later pair, and to an earlier."""
        self._joined = [0] * len(first_turns)
        if graph.connections:
            self._note_labelled_connections(first_turns.tolist())
        self._chains = self._consistent_chains(head[order], pair, turn)

    def place(self, connection_of: Ints) -> None:
        """Notes in `connection_of` the connection of each move that stays in a chain."""
        self._chains.sort(
            key=lambda part: (self._hint[part.start] == UNSET, part.start - part.stop)
        )
        pending = self._chains[::-1]
        while pending:
            chain = pending.pop()
            if cuts := self._place_or_cut(chain):
                parts = pairwise([chain.start, *cuts, chain.stop])
                pending += [slice(start, stop) for start, stop in parts if stop > start + 1][::-1]
        connection_of[self._moves] = ints(self._connection_of)

    def _note_labelled_connections(self, first_turns: list[int]) -> None:
        for pair, ranks in enumerate(self._ranks):
            for connection in self._graph.between.get(ranks, ()):
                channel = connection.sender.channel
                self._opened[channel][pair] = connection
                self._leads_on[pair] |= bool(connection.receiver.outgoing) << channel
                self._is_fed[pair] |= bool(connection.sender.incoming) << channel
        for turn, hop in enumerate(first_turns):
            for channel, opened in enumerate(self._opened):
                before, after = opened.get(self._pair[hop - 1]), opened.get(self._pair[hop])
                if hop and before and after and before.receiver is after.sender:
                    self._joined[turn] |= 1 << channel

    def _consistent_chains(self, head: Ints, pair: Ints, turn: Ints) -> list[slice]:
        """The chains, cut where one reuses a connection with another one before or after it."""
        starts = changes(head)
        number = np.cumsum(starts) - 1
        later = np.flatnonzero(~starts)
        turns = later[distinct(number[later], turn[later])]
        is_consistent = np.ones(int(number[-1]) + 1, dtype=bool)
        for side in pair[turns - 1], pair[turns]:
            group, first = grouped(number[turns], side)
            is_consistent[number[turns[first[totals(group, len(first)) > 1]]]] = False
        bounds = np.append(np.flatnonzero(starts), len(head))
        for chain in np.flatnonzero(~is_consistent).tolist():
            starts[self._reuses(int(bounds[chain]), int(bounds[chain + 1]))] = True
        parts = pairwise([*np.flatnonzero(starts).tolist(), len(head)])
        return [slice(start, stop) for start, stop in parts if stop > start + 1]

    def _reuses(self, start: int, stop: int) -> list[int]:
        """The hops at which a chain must be cut, as it would join a connection to a third."""
        cuts = []
        onward: dict[int, int] = {}
        backward: dict[int, int] = {}
        for hop, (before, pair) in enumerate(pairwise(self._pair[start:stop]), start + 1):
            if (
                onward.setdefault(before, pair) != pair
                or backward.setdefault(pair, before) != before
            ):
                cuts.append(hop)
                onward, backward = {}, {}
        return cuts

    def _place_or_cut(self, chain: slice) -> list[int]:
        """Places the chain and returns nothing, or returns the hops to cut it at."""
        pairs, hint = self._pair[chain], self._hint[chain.start]
        leads_on, is_fed, joined = self._leads_on, self._is_fed, self._joined
        # For each turn, the channels on which one of its connections is joined to a third.
        clashes = [
            (leads_on[before] | is_fed[after]) & ~joined[turn]
            for before, after, turn in zip(
                pairs, pairs[1:], self._turn[chain.start + 1 : chain.stop], strict=False
            )
        ]
        clashing = reduce(or_, clashes)
        if self._spreader and hint == UNSET:
            hint = self._spreader.best_channel(
                self._level[chain],
                partial(self._route, pairs),
                lambda channel: not clashing >> channel & 1 and self._has_room(chain, channel),
            )
        channels, for_fusion = _by_preference(
            self._strategy.channels, self._strategy.fusion_channels, hint
        )
        if not for_fusion & ~clashing:
            best = _with_fewest(clashes, for_fusion)
            best = 1 << hint if hint != UNSET and best >> hint & 1 else best & -best
            return [hop for hop, clash in enumerate(clashes, chain.start + 1) if clash & best]
        # The further channels are opened only for lack of room, not for a clash.
        for channel in channels:
            if not clashing >> channel & 1 and self._has_room(chain, channel):
                self._commit(chain, channel)
                return []
        return [chain.start + len(pairs) // 2]

    def _route(self, pairs: list[int], channel: int) -> _Route:
        return list(map(self._opened[channel].get, pairs))

    def _has_room(self, chain: slice, channel: int) -> bool:
        """Whether the chain keeps within the limits on steps, FIFO slots and peers."""
        max_steps, pairs = self._strategy.block_length, self._pair[chain]
        route = self._route(pairs, channel)
        start = route[0]
        if (start.sender.load if start else 0) + self._send_cost[chain.start] > max_steps:
            return False
        added: dict[int, int] = {}
        for cost, pair, connection, onward in zip(
            self._recv_cost[chain], pairs, route, [*route[1:], None], strict=True
        ):
            load = added[pair] = added.get(pair, 0) + cost
            if connection:
                if connection.pinned:
                    return False
                load += connection.receiver.load
            if onward and onward.sender.incoming is None:
                load += onward.sender.load
            if load > max_steps:
                return False
        if self._is_crowded is not None and self._is_crowded[chain].any():
            for pair, level, count in self._transfers(chain):
                taken = self._pieces.get((channel, pair, level))
                if taken and taken + count >= self._strategy.pieces_in_flight:
                    return False
        opened = self._opened[channel]
        return all(route) or self._graph.has_room(
            [self._ranks[pair] for pair in added if pair not in opened], channel
        )

    def _commit(self, chain: slice, channel: int) -> None:
        opened, previous = self._opened[channel], None
        for hop, pair in enumerate(self._pair[chain], chain.start):
            connection = opened.get(pair)
            if connection is None:
                connection = opened[pair] = self._graph.open(self._ranks[pair], channel)
            if previous is None:
                connection.sender.load += self._send_cost[hop]
            elif connection.sender is not previous.receiver:
                join(previous, connection)
                self._count_fused_block(connection.sender.rank)
                self._leads_on[self._pair[hop - 1]] |= 1 << channel
                self._is_fed[pair] |= 1 << channel
                self._joined[self._turn[hop]] |= 1 << channel
            connection.receiver.load += self._recv_cost[hop]
            self._connection_of[hop] = connection.number
            previous = connection
        if self._spreader:
            self._spreader.occupy(self._level[chain], self._connection_of[chain])
        if self._is_crowded is not None:
            for pair, level, count in self._transfers(chain):
                self._pieces[channel, pair, level] += count

    def _count_fused_block(self, rank: int) -> None:
        self._fused_blocks[rank] += 1
        strategy = self._strategy
        if strategy.stops_when_crowded and self._fused_blocks[rank] > strategy.resident_blocks:
            raise Crowded

    def _transfers(self, chain: slice) -> Iterator[tuple[int, int, int]]:
        """The pair, the level and the count of each hop."""
        return zip(self._pair[chain], self._level[chain], self._count[chain].tolist(), strict=True)


@cache
def _by_preference(channels: int, fusion_channels: int, hint: int) -> tuple[list[int], int]:
    """The channels with the hinted one first, and the set of those that a clash may open."""
    order = sorted(range(channels), key=lambda channel: channel != hint)
    return order, sum(1 << channel for channel in order[:fusion_channels])


def _with_fewest(clashes: list[int], channels: int) -> int:
    """Those of `channels` that are in the fewest of `clashes`."""
    if not channels & channels - 1:
        return channels
    digits = [0] * len(clashes).bit_length()  # a binary counter for each channel
    for carry in clashes:
        place = 0
        while carry:
            digits[place], carry = digits[place] ^ carry, digits[place] & carry
            place += 1
    for digit in reversed(digits):
        channels = channels & ~digit or channels
    return channels
