"""The threadblocks of one instance, and the lanes (connections) between them."""

from collections import Counter, defaultdict
from collections.abc import Collection

from msl.ir.targets import MAX_PEERS_PER_CHANNEL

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
