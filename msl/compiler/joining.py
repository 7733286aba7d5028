"""Joins receive-only with send-only threadblocks, on ranks that have too many."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from msl.compiler.plan import Plan
from msl.compiler.wiring import Block, Lane, join
from msl.ir.columns import Ints, filled, grouped, totals

Joint = tuple[Lane, Lane]
"""An incoming lane and an outgoing one."""


class Joiner:
    """`lane`, `level` and `count` have a row for each transfer."""

    def __init__(self, plan: Plan, lane: Ints, level: Ints, count: Ints) -> None:
        self._plan = plan
        lanes = int(lane.max(initial=0)) + 1
        levels, peak = filled(lanes, 0), filled(lanes, 0)
        np.bitwise_or.at(levels, lane, 1 << level % 63)
        group, first = grouped(lane, level)
        np.maximum.at(peak, lane[first], totals(group, len(first), count))
        self._levels: list[int] = levels.tolist()
        self._fits_fifo: list[bool] = (peak <= plan.pieces_in_flight).tolist()

    def join(self, blocks: list[Block]) -> None:
        """Gets one rank's blocks resident if gentle joints can, or else just within the limit."""
        halves: dict[int, tuple[list[Lane], list[Lane]]] = defaultdict(lambda: ([], []))
        for block in blocks:
            if block.incoming and not block.outgoing and not block.incoming.pinned:
                halves[block.channel][0].append(block.incoming)
            elif block.outgoing and not block.incoming and not block.outgoing.pinned:
                halves[block.channel][1].append(block.outgoing)
        joints = self._gentle(halves.values())
        surplus = len(blocks) - min(self._plan.blocks, self._plan.resident_blocks)
        if len(joints) < surplus:
            surplus = len(blocks) - self._plan.blocks
        if len(joints) < surplus:
            same_peer = [joint for half in halves.values() for joint in self._same_peer(*half)]
            most = [joint for half in halves.values() for joint in self._most(*half)]
            joints = same_peer if len(same_peer) >= min(surplus, len(most)) else most
        for joint in joints[: max(0, surplus)]:
            join(*joint)

    def _gentle(self, halves: Iterable[tuple[list[Lane], list[Lane]]]) -> list[Joint]:
        """Joints in which no send holds up a receive: first of lanes that are busy at different
        levels, then of those whose sends fit the FIFO."""
        apart, buffered = [], []
        for incoming, outgoing in halves:
            free, left = dict.fromkeys(outgoing), []
            for lane in incoming:
                levels = self._levels[lane.number]
                idle = (other for other in free if not self._levels[other.number] & levels)
                if mate := next((other for other in idle if self._fit(lane, other)), None):
                    apart.append((lane, mate))
                    del free[mate]
                else:
                    left.append(lane)
            small = [lane for lane in free if self._fits_fifo[lane.number]]
            same_peer, most = self._same_peer(left, small), self._most(left, small)
            buffered += same_peer if len(same_peer) == len(most) else most
        return apart + buffered

    def _same_peer(self, incoming: list[Lane], outgoing: list[Lane]) -> list[Joint]:
        to_peer = {lane.receiver.rank: lane for lane in outgoing}
        joints = ((lane, to_peer.get(lane.sender.rank)) for lane in incoming)
        return [(lane, back) for lane, back in joints if back and self._fit(lane, back)]

    def _most(self, incoming: list[Lane], outgoing: list[Lane]) -> list[Joint]:
        """The heaviest receiver with the lightest sender joins as many as can be joined."""
        joints, lightest_last = [], sorted(outgoing, key=lambda lane: -lane.sender.load)
        for lane in sorted(incoming, key=lambda lane: -lane.receiver.load):
            if lightest_last and self._fit(lane, lightest_last[-1]):
                joints.append((lane, lightest_last.pop()))
        return joints

    def _fit(self, incoming: Lane, outgoing: Lane) -> bool:
        return incoming.receiver.load + outgoing.sender.load <= self._plan.block_length
