"""Chooses the channels of chains of fused transfers.

A fused step receives and sends in one threadblock, so it joins an incoming connection to an
outgoing one, and neither can be joined to a third. Longest first, each chain takes the first
channel on which its joins agree with those already there. A chain that agrees with no channel is
cut where it disagrees.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from msl.backends.msccl.compiler.levels import Analysis, chain_heads
from msl.backends.msccl.compiler.placement.connections import (
    Connection,
    ConnectionGraph,
    Pair,
    join,
)
from msl.backends.msccl.compiler.strategy import Strategy
from msl.ir.columns import Ints, changes, sort_order
from msl.ir.trace import UNSET

_FREE_CHANNELS = 8
"""Spreading freely takes this many channels, or half of an instance's if that is fewer. It opens
more only for a chain that would otherwise be delayed at every hop."""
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

    def __init__(self, analysis: Analysis, strategy: Strategy, graph: ConnectionGraph) -> None:
        self._level: list[int] = analysis.levels.level.tolist()
        self._graph, self._channels = graph, strategy.channels
        self._free_channels = max(1, min(_FREE_CHANNELS, strategy.channels // 2))
        self._max_channels = min(
            strategy.fusion_channels, strategy.resident_blocks // _BLOCKS_PER_CHANNEL
        )
        self._levels_on: dict[int, list[int]] = defaultdict(list)

    def best_channel(
        self,
        chain: list[int],
        pairs: list[Pair],
        fits: Callable[[list[Connection | None], int], bool],
    ) -> int:
        """Returns the chain's channel, or UNSET if it fits none that spreading may use."""
        in_use = sum(map(bool, self._graph.on_channel))
        best = None
        for channel in range(min(self._channels, max(in_use, min(self._max_channels, in_use + 1)))):
            connections = list(map(self._graph.on_channel[channel].get, pairs))
            is_empty = not any(connections)
            if is_empty and best and self._prefers_sharing(best[0], len(chain), channel):
                break
            if fits(connections, channel):
                choice = self._contention(chain, connections), channel
                best = min(best or choice, choice)
                if is_empty:
                    break
        return best[1] if best else UNSET

    def occupy(self, chain: list[int], connection_of: Mapping[int, int]) -> None:
        for move in chain:
            self._levels_on[connection_of[move]].append(self._level[move])

    def _prefers_sharing(self, contention: _Contention, hops: int, channel: int) -> bool:
        """Whether accepting this contention is better than opening `channel`."""
        if channel == self._free_channels:
            return contention.delay <= hops
        return (
            channel > self._free_channels
            and not contention.delay
            and contention.sharers <= 2 * hops
        )

    def _contention(self, chain: list[int], connections: list[Connection | None]) -> _Contention:
        delay = sharers = 0
        for move, connection in zip(chain, connections, strict=True):
            if connection:
                levels, mine = self._levels_on[connection.number], self._level[move]
                delay += 2 * levels.count(mine) + levels.count(mine - 1) + levels.count(mine + 1)
                sharers += len(levels)
        return _Contention(delay, sharers)


class ChainPlacer:
    """Puts chains of fused transfers on connections, and joins those into threadblocks."""

    def __init__(
        self, analysis: Analysis, channel: Ints, strategy: Strategy, graph: ConnectionGraph
    ) -> None:
        moves, level = analysis.moves, analysis.levels.level
        self._strategy, self._graph = strategy, graph
        self._pair: list[Pair] = list(
            zip(moves.src_rank.tolist(), moves.dst_rank.tolist(), strict=True)
        )
        self._send_cost: list[int] = strategy.cost[0::2].tolist()
        self._recv_cost: list[int] = strategy.cost[1::2].tolist()
        self._hint, self._level, self._count = channel, level, moves.count
        self._any_crowded = bool(strategy.crowded.any())
        self._pieces: Counter[tuple[int, Pair, int]] = Counter()
        spreads = analysis.trace.spread and UNSET in channel[analysis.levels.forwards != UNSET]
        self._spreader = _Spreader(analysis, strategy, graph) if spreads else None
        self.connection_of: dict[int, int] = {}
        """The connection of each move that stays in a chain."""

    def place(self, forwards: Ints) -> None:
        linked = forwards != UNSET
        linked[forwards[linked]] = True
        rows = np.flatnonzero(linked)
        head = chain_heads(forwards)[rows]
        order = sort_order(head)
        members = rows[order].tolist()
        bounds = [*np.flatnonzero(changes(head[order])).tolist(), len(members)]
        chains = [
            part for a, b in pairwise(bounds) for part in self._consistent_parts(members[a:b])
        ]
        chains.sort(key=lambda chain: (self._hint[chain[0]] == UNSET, -len(chain)))
        pending = chains[::-1]
        while pending:
            chain = pending.pop()
            if len(chain) > 1 and (cuts := self._place_or_cut(chain)):
                pending += [chain[a:b] for a, b in pairwise([0, *cuts, len(chain)])][::-1]

    def _consistent_parts(self, chain: list[int]) -> list[list[int]]:
        """Cuts a chain where it reuses a connection with another one before or after it."""
        pairs = [self._pair[move] for move in chain]
        if len(set(pairs)) == len(pairs):
            return [chain]
        parts = [chain[:1]]
        onward: dict[Pair, Pair] = {}
        backward: dict[Pair, Pair] = {}
        for move, (before, pair) in zip(chain[1:], pairwise(pairs), strict=True):
            if (
                onward.setdefault(before, pair) != pair
                or backward.setdefault(pair, before) != before
            ):
                parts.append([])
                onward, backward = {}, {}
            parts[-1].append(move)
        return parts

    def _place_or_cut(self, chain: list[int]) -> list[int]:
        """Places the chain and returns nothing, or returns the positions to cut it at."""
        pairs = [self._pair[move] for move in chain]
        hint = int(self._hint[chain[0]])
        if self._spreader and hint == UNSET:
            hint = self._spreader.best_channel(chain, pairs, partial(self._fits, chain, pairs))
        channels = sorted(range(self._strategy.channels), key=lambda channel: channel != hint)
        fewest = list(range(1, len(chain)))
        for tried, channel in enumerate(channels):
            connections = list(map(self._graph.on_channel[channel].get, pairs))
            clashes = _clashes(connections)
            if not clashes and self._has_room(chain, pairs, connections, channel):
                self._commit(chain, pairs, channel)
                return []
            fewest = min(fewest, clashes, key=len)
            # Past this point a channel is opened only for lack of room, not for a clash.
            if fewest and tried + 1 >= self._strategy.fusion_channels:
                break
        return fewest or [len(chain) // 2]

    def _fits(
        self,
        chain: list[int],
        pairs: list[Pair],
        connections: list[Connection | None],
        channel: int,
    ) -> bool:
        return not _clashes(connections) and self._has_room(chain, pairs, connections, channel)

    def _has_room(
        self,
        chain: list[int],
        pairs: list[Pair],
        connections: list[Connection | None],
        channel: int,
    ) -> bool:
        """Whether the chain keeps within the limits on steps, FIFO slots and peers."""
        max_steps = self._strategy.block_length
        start = connections[0]
        if (start.sender.load if start else 0) + self._send_cost[chain[0]] > max_steps:
            return False
        added: dict[Pair, int] = {}
        for move, pair, connection, onward in zip(
            chain, pairs, connections, [*connections[1:], None], strict=True
        ):
            load = added[pair] = added.get(pair, 0) + self._recv_cost[move]
            if connection:
                load += connection.receiver.load
            if onward and onward.sender.incoming is None:
                load += onward.sender.load
            if load > max_steps or (connection and connection.pinned):
                return False
        if self._is_crowded(chain):
            for move, pair in zip(chain, pairs, strict=True):
                taken = self._pieces[channel, pair, self._level[move]]
                if taken and taken + self._count[move] >= self._strategy.pieces_in_flight:
                    return False
        opened = self._graph.on_channel[channel]
        return all(connections) or self._graph.has_room(
            [p for p in added if p not in opened], channel
        )

    def _commit(self, chain: list[int], pairs: list[Pair], channel: int) -> None:
        opened = self._graph.on_channel[channel]
        previous = None
        for move, pair in zip(chain, pairs, strict=True):
            connection = opened.get(pair) or self._graph.open(pair, channel)
            if previous is None:
                connection.sender.load += self._send_cost[move]
            elif connection.sender is not previous.receiver:
                join(previous, connection)
            connection.receiver.load += self._recv_cost[move]
            self.connection_of[move] = connection.number
            previous = connection
        if self._spreader:
            self._spreader.occupy(chain, self.connection_of)
        if self._any_crowded:
            for move, pair in zip(chain, pairs, strict=True):
                self._pieces[channel, pair, self._level[move]] += int(self._count[move])

    def _is_crowded(self, chain: list[int]) -> bool:
        return self._any_crowded and bool(self._strategy.crowded[chain].any())


def _clashes(connections: list[Connection | None]) -> list[int]:
    """The positions in a chain at which one of two connections is already joined to a third."""
    return [
        position
        for position, (before, after) in enumerate(pairwise(connections), 1)
        if (before and before.receiver.outgoing and before.receiver.outgoing is not after)
        or (after and after.sender.incoming and after.sender.incoming is not before)
    ]
