"""The threadblocks of one instance, and the connections between them."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

import numpy as np

from msl.backends.msccl.compiler.strategy import Strategy
from msl.backends.msccl.targets import MAX_PEERS_PER_CHANNEL
from msl.ir.columns import Ints, filled, grouped, totals

Pairing = tuple["Connection", "Connection"]
"""An incoming and an outgoing connection that are to share a threadblock."""

Pair = tuple[int, int]
"""A sending rank and a receiving rank."""


class DraftThreadblock:
    """A threadblock during placement, with at most one incoming and one outgoing connection.

    `load` counts its steps. `label` is the script's label, if the script placed it.
    """

    __slots__ = "channel", "incoming", "label", "load", "number", "outgoing", "rank"

    def __init__(self, rank: int, channel: int) -> None:
        self.rank = rank
        self.channel = channel
        self.incoming: Connection | None = None
        self.outgoing: Connection | None = None
        self.load = 0
        self.label: int | None = None
        self.number = -1


class Connection:
    """The FIFO from one rank to another on one channel, with the threadblock at each end.

    A `pinned` connection belongs to labelled transfers and takes no others.
    """

    __slots__ = "number", "pinned", "receiver", "sender"

    def __init__(self, number: int, sender: DraftThreadblock, receiver: DraftThreadblock) -> None:
        self.number = number
        self.sender = sender
        self.receiver = receiver
        self.pinned = False
        sender.outgoing = receiver.incoming = self


class ConnectionGraph:
    """The connections and threadblocks that have been opened so far."""

    def __init__(self, ranks: int, channels: int) -> None:
        self.connections: list[Connection] = []
        self.on_channel: list[dict[Pair, Connection]] = [{} for _ in range(channels)]
        self.between: dict[Pair, list[Connection]] = defaultdict(list)
        self.local_blocks: list[DraftThreadblock] = []
        self._ranks = ranks
        self._sending = [[0] * ranks for _ in range(channels)]
        self._receiving = [[0] * ranks for _ in range(channels)]
        self._most_peers = [0] * channels

    def is_free(self, pair: Pair, channel: int) -> bool:
        """Whether a connection for `pair` can still be opened on `channel`."""
        return (
            pair not in self.on_channel[channel]
            and self._sending[channel][pair[0]] < MAX_PEERS_PER_CHANNEL
            and self._receiving[channel][pair[1]] < MAX_PEERS_PER_CHANNEL
        )

    def has_room(self, pairs: Collection[Pair], channel: int) -> bool:
        """Whether `channel` allows enough peers to connect all of these new pairs."""
        if len(pairs) + self._most_peers[channel] <= MAX_PEERS_PER_CHANNEL:
            return True
        return all(
            used[channel][rank] + added <= MAX_PEERS_PER_CHANNEL
            for side, used in enumerate([self._sending, self._receiving])
            for rank, added in Counter(pair[side] for pair in pairs).items()
        )

    def open(self, pair: Pair, channel: int) -> Connection:
        src, dst = pair
        connection = Connection(
            len(self.connections), DraftThreadblock(src, channel), DraftThreadblock(dst, channel)
        )
        self.connections.append(connection)
        self.on_channel[channel][pair] = connection
        self.between[pair].append(connection)
        sending, receiving = self._sending[channel], self._receiving[channel]
        sending[src] += 1
        receiving[dst] += 1
        if sending[src] > self._most_peers[channel] or receiving[dst] > self._most_peers[channel]:
            self._most_peers[channel] += 1
        return connection

    def open_local(self, rank: int) -> DraftThreadblock:
        self.local_blocks.append(DraftThreadblock(rank, 0))
        return self.local_blocks[-1]

    def blocks_by_rank(self) -> list[list[DraftThreadblock]]:
        blocks: list[list[DraftThreadblock]] = [[] for _ in range(self._ranks)]
        for connection in self.connections:
            blocks[connection.receiver.rank].append(connection.receiver)
            if connection.sender.incoming is None:
                blocks[connection.sender.rank].append(connection.sender)
        for block in self.local_blocks:
            blocks[block.rank].append(block)
        return blocks


def join(incoming: Connection, outgoing: Connection) -> None:
    """Makes one threadblock receive on `incoming` and send on `outgoing`."""
    block = incoming.receiver
    if outgoing.sender is not block:
        block.load += outgoing.sender.load
        block.outgoing, outgoing.sender = outgoing, block


class Joiner:
    """Saves threadblocks by joining one that only receives with one that only sends.

    The columns `connection`, `level` and `count` have a row for each transfer.
    """

    def __init__(self, strategy: Strategy, connection: Ints, level: Ints, count: Ints) -> None:
        self._strategy = strategy
        connections = int(connection.max(initial=0)) + 1
        levels, peak = filled(connections, 0), filled(connections, 0)
        np.bitwise_or.at(levels, connection, 1 << level % 63)
        group, first = grouped(connection, level)
        np.maximum.at(peak, connection[first], totals(group, len(first), count))
        self._levels: list[int] = levels.tolist()
        """For each connection, a bit for each level (modulo 63) at which it is active."""
        self._fits_fifo: list[bool] = (peak <= strategy.pieces_in_flight).tolist()

    def join(self, blocks: list[DraftThreadblock]) -> None:
        """Joins some of one rank's threadblocks.

        It joins enough for all to be resident if that stalls no receive. Otherwise it joins just
        enough to meet the target's limit.
        """
        by_channel: dict[int, tuple[list[Connection], list[Connection]]] = defaultdict(
            lambda: ([], [])
        )
        for block in blocks:
            if block.incoming and not block.outgoing and not block.incoming.pinned:
                by_channel[block.channel][0].append(block.incoming)
            elif block.outgoing and not block.incoming and not block.outgoing.pinned:
                by_channel[block.channel][1].append(block.outgoing)
        pairings = self._nonblocking_pairings(by_channel.values())
        surplus = len(blocks) - min(self._strategy.blocks, self._strategy.resident_blocks)
        if len(pairings) < surplus:
            surplus = len(blocks) - self._strategy.blocks
        if len(pairings) < surplus:
            same_peer = [
                pairing
                for one_way in by_channel.values()
                for pairing in self._same_peer_pairings(*one_way)
            ]
            maximum = [
                pairing
                for one_way in by_channel.values()
                for pairing in self._maximum_pairings(*one_way)
            ]
            pairings = same_peer if len(same_peer) >= min(surplus, len(maximum)) else maximum
        for pairing in pairings[: max(0, surplus)]:
            join(*pairing)

    def _nonblocking_pairings(
        self, by_channel: Iterable[tuple[list[Connection], list[Connection]]]
    ) -> list[Pairing]:
        """Returns the connections that can share a threadblock without stalling a receive.

        Those that are active at different levels come first, then those whose sends fit the FIFO.
        """
        apart, buffered = [], []
        for incoming, outgoing in by_channel:
            free, left = dict.fromkeys(outgoing), []
            for connection in incoming:
                levels = self._levels[connection.number]
                idle = (other for other in free if not self._levels[other.number] & levels)
                if mate := next(
                    (other for other in idle if self._fit_together(connection, other)), None
                ):
                    apart.append((connection, mate))
                    del free[mate]
                else:
                    left.append(connection)
            small = [connection for connection in free if self._fits_fifo[connection.number]]
            same_peer, maximum = (
                self._same_peer_pairings(left, small),
                self._maximum_pairings(left, small),
            )
            buffered += same_peer if len(same_peer) == len(maximum) else maximum
        return apart + buffered

    def _same_peer_pairings(
        self, incoming: list[Connection], outgoing: list[Connection]
    ) -> list[Pairing]:
        """Pairs each connection from a peer with the connection back to that peer."""
        to_peer = {connection.receiver.rank: connection for connection in outgoing}
        pairings = ((connection, to_peer.get(connection.sender.rank)) for connection in incoming)
        return [
            (connection, back)
            for connection, back in pairings
            if back and self._fit_together(connection, back)
        ]

    def _maximum_pairings(
        self, incoming: list[Connection], outgoing: list[Connection]
    ) -> list[Pairing]:
        """Pairs as many as possible, by giving the busiest receiver the least busy sender."""
        pairings = []
        lightest_last = sorted(outgoing, key=lambda connection: -connection.sender.load)
        for connection in sorted(incoming, key=lambda connection: -connection.receiver.load):
            if lightest_last and self._fit_together(connection, lightest_last[-1]):
                pairings.append((connection, lightest_last.pop()))
        return pairings

    def _fit_together(self, incoming: Connection, outgoing: Connection) -> bool:
        return incoming.receiver.load + outgoing.sender.load <= self._strategy.block_length
