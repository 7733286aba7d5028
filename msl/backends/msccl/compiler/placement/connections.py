"""The threadblocks of one instance, and the connections between them."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

import numpy as np

from msl.backends.msccl.compiler.limits import Plan
from msl.backends.msccl.targets import MAX_PEERS_PER_CHANNEL
from msl.ir.columns import Ints, filled, grouped, totals

Pair = tuple[int, int]
"""A sending rank and a receiving rank."""


class Block:
    """A threadblock. `load` counts its steps; `label` is the script's, if it placed the block."""

    __slots__ = "channel", "incoming", "label", "load", "number", "outgoing", "rank"

    def __init__(self, rank: int, channel: int) -> None:
        self.rank = rank
        self.channel = channel
        self.incoming: Lane | None = None
        self.outgoing: Lane | None = None
        self.load = 0
        self.label: int | None = None
        self.number = -1


class Lane:
    """One FIFO. A `pinned` lane belongs to labelled transfers and takes no others."""

    __slots__ = "number", "pinned", "receiver", "sender"

    def __init__(self, number: int, sender: Block, receiver: Block) -> None:
        self.number = number
        self.sender = sender
        self.receiver = receiver
        self.pinned = False
        sender.outgoing = receiver.incoming = self


class Wiring:
    def __init__(self, ranks: int, channels: int) -> None:
        self.lanes: list[Lane] = []
        self.on_channel: list[dict[Pair, Lane]] = [{} for _ in range(channels)]
        self.between: dict[Pair, list[Lane]] = defaultdict(list)
        self.local_blocks: list[Block] = []
        self._ranks = ranks
        self._sending = [[0] * ranks for _ in range(channels)]
        self._receiving = [[0] * ranks for _ in range(channels)]

    def is_free(self, pair: Pair, channel: int) -> bool:
        return (
            pair not in self.on_channel[channel]
            and self._sending[channel][pair[0]] < MAX_PEERS_PER_CHANNEL
            and self._receiving[channel][pair[1]] < MAX_PEERS_PER_CHANNEL
        )

    def has_room(self, pairs: Collection[Pair], channel: int) -> bool:
        """Whether lanes for all of these new pairs keep within the peers that a channel allows."""
        return not pairs or all(
            used[channel][rank] + added <= MAX_PEERS_PER_CHANNEL
            for side, used in enumerate([self._sending, self._receiving])
            for rank, added in Counter(pair[side] for pair in pairs).items()
        )

    def open(self, pair: Pair, channel: int) -> Lane:
        src, dst = pair
        lane = Lane(len(self.lanes), Block(src, channel), Block(dst, channel))
        self.lanes.append(lane)
        self.on_channel[channel][pair] = lane
        self.between[pair].append(lane)
        self._sending[channel][src] += 1
        self._receiving[channel][dst] += 1
        return lane

    def open_local(self, rank: int) -> Block:
        self.local_blocks.append(Block(rank, 0))
        return self.local_blocks[-1]

    def blocks_by_rank(self) -> list[list[Block]]:
        blocks: list[list[Block]] = [[] for _ in range(self._ranks)]
        for lane in self.lanes:
            blocks[lane.receiver.rank].append(lane.receiver)
            if lane.sender.incoming is None:
                blocks[lane.sender.rank].append(lane.sender)
        for block in self.local_blocks:
            blocks[block.rank].append(block)
        return blocks


def join(incoming: Lane, outgoing: Lane) -> None:
    """Makes one threadblock receive on `incoming` and send on `outgoing`."""
    block = incoming.receiver
    if outgoing.sender is not block:
        block.load += outgoing.sender.load
        block.outgoing, outgoing.sender = outgoing, block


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
