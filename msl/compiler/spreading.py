"""Chooses for each chain the channel on which it would wait least for others."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

from msl.compiler.analysis import Analysis
from msl.compiler.plan import Plan
from msl.compiler.wiring import Lane, Pair, Wiring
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
