"""Chooses the channels of chains of fused transfers.

A fused step receives and sends in one threadblock, so on one channel the lane that it receives on
can feed no other. Each chain takes the first channel on which its joints agree with those already
there, longest chain first; a chain that agrees with no channel is cut where it disagrees.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from msl.backends.msccl.compiler.dependencies import Analysis, chain_heads
from msl.backends.msccl.compiler.limits import Plan
from msl.backends.msccl.compiler.placement.connections import Lane, Pair, Wiring, join
from msl.ir.columns import Ints, changes, sort_order
from msl.ir.trace import UNSET

_FEW_CHANNELS = 8
"""So many, and at most half of an instance's, are taken freely. To go past them, a chain must
otherwise be held up at every hop."""
_BLOCKS_PER_CHANNEL = 3


class _Meetings(NamedTuple):
    """A fused step lasts about two levels; `delay` is the overlap of a chain's steps with others
    on its lanes. Over many iterations, all the `sharers` of a lane take turns."""

    delay: int
    sharers: int


class Spreader:
    def __init__(self, analysis: Analysis, plan: Plan, wiring: Wiring) -> None:
        self._level: list[int] = analysis.levels.level.tolist()
        self._wiring, self._channels = wiring, plan.channels
        self._few = max(1, min(_FEW_CHANNELS, plan.channels // 2))
        self._most = min(plan.fusion_channels, plan.resident_blocks // _BLOCKS_PER_CHANNEL)
        self._levels_on: dict[int, list[int]] = defaultdict(list)

    def best_channel(
        self, chain: list[int], pairs: list[Pair], fits: Callable[[list[Lane | None], int], bool]
    ) -> int:
        """UNSET if the chain fits none that spreading may use."""
        in_use = sum(map(bool, self._wiring.on_channel))
        best = None
        for channel in range(min(self._channels, max(in_use, min(self._most, in_use + 1)))):
            lanes = list(map(self._wiring.on_channel[channel].get, pairs))
            is_empty = not any(lanes)
            if is_empty and best and self._is_bearable(best[0], len(chain), channel):
                break
            if fits(lanes, channel):
                choice = self._meetings(chain, lanes), channel
                best = min(best or choice, choice)
                if is_empty:
                    break
        return best[1] if best else UNSET

    def occupy(self, chain: list[int], lane_of: Mapping[int, int]) -> None:
        for move in chain:
            self._levels_on[lane_of[move]].append(self._level[move])

    def _is_bearable(self, meetings: _Meetings, hops: int, channel: int) -> bool:
        """Whether sharing is better than opening `channel`."""
        if channel == self._few:
            return meetings.delay <= hops
        return channel > self._few and not meetings.delay and meetings.sharers <= 2 * hops

    def _meetings(self, chain: list[int], lanes: list[Lane | None]) -> _Meetings:
        delay = sharers = 0
        for move, lane in zip(chain, lanes, strict=True):
            if lane:
                levels, mine = self._levels_on[lane.number], self._level[move]
                delay += 2 * levels.count(mine) + levels.count(mine - 1) + levels.count(mine + 1)
                sharers += len(levels)
        return _Meetings(delay, sharers)


class ChainPlacer:
    def __init__(self, analysis: Analysis, channel: Ints, plan: Plan, wiring: Wiring) -> None:
        moves, level = analysis.moves, analysis.levels.level
        self._plan, self._wiring = plan, wiring
        self._pair: list[Pair] = list(
            zip(moves.src_rank.tolist(), moves.dst_rank.tolist(), strict=True)
        )
        self._send_cost: list[int] = plan.cost[0::2].tolist()
        self._recv_cost: list[int] = plan.cost[1::2].tolist()
        self._hint, self._level, self._count = channel, level, moves.count
        self._any_crowded = bool(plan.crowded.any())
        self._pieces: Counter[tuple[int, Pair, int]] = Counter()
        spreads = analysis.trace.spread and UNSET in channel[analysis.levels.forwards != UNSET]
        self._spreader = Spreader(analysis, plan, wiring) if spreads else None
        self.lane_of: dict[int, int] = {}
        """The lane of each move that stays in a chain."""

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
            if len(chain) > 1:
                cuts = self._place_or_cut(chain)
                pending += [chain[a:b] for a, b in pairwise([0, *cuts, len(chain)]) if cuts][::-1]

    def _consistent_parts(self, chain: list[int]) -> list[list[int]]:
        """Cuts a chain where it returns to a lane and would reach or leave it another way."""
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
        channels = sorted(range(self._plan.channels), key=lambda channel: channel != hint)
        fewest = list(range(1, len(chain)))
        for tried, channel in enumerate(channels):
            lanes = list(map(self._wiring.on_channel[channel].get, pairs))
            clashes = _clashes(lanes)
            if not clashes and self._has_room(chain, pairs, lanes, channel):
                self._commit(chain, pairs, channel)
                return []
            fewest = min(fewest, clashes, key=len)
            # Past this point a channel is opened only for lack of room, not for a clash.
            if fewest and tried + 1 >= self._plan.fusion_channels:
                break
        return fewest or [len(chain) // 2]

    def _fits(
        self, chain: list[int], pairs: list[Pair], lanes: list[Lane | None], channel: int
    ) -> bool:
        return not _clashes(lanes) and self._has_room(chain, pairs, lanes, channel)

    def _has_room(
        self, chain: list[int], pairs: list[Pair], lanes: list[Lane | None], channel: int
    ) -> bool:
        most, start = self._plan.block_length, lanes[0]
        if (start.sender.load if start else 0) + self._send_cost[chain[0]] > most:
            return False
        added: dict[Pair, int] = {}
        for move, pair, lane, onward in zip(chain, pairs, lanes, [*lanes[1:], None], strict=True):
            load = added[pair] = added.get(pair, 0) + self._recv_cost[move]
            if lane:
                load += lane.receiver.load
            if onward and onward.sender.incoming is None:
                load += onward.sender.load
            if load > most or (lane and lane.pinned):
                return False
        if self._is_crowded(chain):
            for move, pair in zip(chain, pairs, strict=True):
                taken = self._pieces[channel, pair, self._level[move]]
                if taken and taken + self._count[move] >= self._plan.pieces_in_flight:
                    return False
        opened = self._wiring.on_channel[channel]
        return all(lanes) or self._wiring.has_room([p for p in added if p not in opened], channel)

    def _commit(self, chain: list[int], pairs: list[Pair], channel: int) -> None:
        opened, previous = self._wiring.on_channel[channel], None
        for move, pair in zip(chain, pairs, strict=True):
            lane = opened.get(pair) or self._wiring.open(pair, channel)
            if previous is None:
                lane.sender.load += self._send_cost[move]
            elif lane.sender is not previous.receiver:
                join(previous, lane)
            lane.receiver.load += self._recv_cost[move]
            self.lane_of[move], previous = lane.number, lane
        if self._spreader:
            self._spreader.occupy(chain, self.lane_of)
        if self._any_crowded:
            for move, pair in zip(chain, pairs, strict=True):
                self._pieces[channel, pair, self._level[move]] += int(self._count[move])

    def _is_crowded(self, chain: list[int]) -> bool:
        return self._any_crowded and bool(self._plan.crowded[chain].any())


def _clashes(lanes: list[Lane | None]) -> list[int]:
    """The joints at which one of the two lanes is already joined to a third."""
    return [
        position
        for position, (before, after) in enumerate(pairwise(lanes), 1)
        if (before and before.receiver.outgoing and before.receiver.outgoing is not after)
        or (after and after.sender.incoming and after.sender.incoming is not before)
    ]
