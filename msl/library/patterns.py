"""Patterns of transfers that several of the library's algorithms use."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import product

from msl import Buffer, Ref, chunk

Delivery = tuple[Ref, int, int]
"""A range, the rank that it is bound for, and its index in that rank's output."""


def deliver(deliveries: Iterable[Delivery], inplace: bool) -> None:
    """Sends each range to its place. In place, arrivals wait in scratch until all have left."""
    waiting = []
    for source, rank, index in deliveries:
        if inplace:
            waiting.append((source if source.rank == rank else source.copy(rank, "arrived"), index))
        else:
            source.copy(rank, Buffer.output, index)
    for source, index in waiting:
        source.copy(source.rank, Buffer.output, index)


def blocks_within(group: Iterable[int]) -> Iterator[Delivery]:
    """The blocks of an alltoall that start and end in `group`."""
    for sender, receiver in product(group, repeat=2):
        yield chunk(sender, Buffer.input, receiver), receiver, sender


def node_pairs(nodes: Sequence[list[int]]) -> Iterator[tuple[int, list[int], list[int]]]:
    """Every ordered pair of nodes, after the distance from the first to the second.

    Each node starts with its successor. All nodes then work alike, and no NIC gets every node's
    first message at once.
    """
    for (here, home), distance in product(enumerate(nodes), range(1, len(nodes))):
        yield distance, home, nodes[(here + distance) % len(nodes)]


def packed(parts: Iterable[Ref], rank: int, buffer: str) -> Ref:
    """Copies of `parts`, side by side in a scratch buffer of `rank`, to be sent as one message."""
    copies = [part.copy(rank, buffer) for part in parts]
    return copies[0].group(copies[-1])


def dimensions(ranks: int) -> int:
    """The number of dimensions of the largest hypercube that `ranks` ranks can fill."""
    return ranks.bit_length() - 1


@contextmanager
def surplus_folded(ranks: int, index: int, size: int, ch: int | None = None) -> Iterator[None]:
    """Extends an allreduce among a power of two of the ranks, in the `with` block, to all.

    Before the block, each surplus rank adds its input to a partner's. After it, the partner sends
    the output back.
    """
    corners = 1 << dimensions(ranks)
    pairs = list(enumerate(range(corners, ranks)))
    for partner, surplus in pairs:
        addend = chunk(surplus, Buffer.input, index, size)
        chunk(partner, Buffer.input, index, size).reduce(addend, ch=ch)
    yield
    for partner, surplus in pairs:
        chunk(partner, Buffer.output, index, size).copy(surplus, ch=ch)


def sent(source: Ref, place: Ref | int, paired: bool) -> Ref:
    """Copies `source` to a range of another rank, or to that rank's scratch.

    Threadblock 2p of a rank sends to rank p. The same one receives from p if `paired`, else 2p+1.
    """
    rank = place.rank if isinstance(place, Ref) else place
    buffer, index = (place.buffer, place.index) if isinstance(place, Ref) else ("addends", None)
    recvtb = _receiving_block(source.rank, paired)
    return source.copy(rank, buffer, index, sendtb=2 * rank, recvtb=recvtb)


def _receiving_block(peer: int, paired: bool) -> int:
    return 2 * peer if paired else 2 * peer + 1


def add_in_shards(total: Ref, addends: Sequence[Ref], ranks: int, paired: bool) -> None:
    """Adds ranges of one rank into `total`, each of whose chunks gets a threadblock if it can."""
    peers = [peer for peer in range(ranks) if peer != total.rank]
    blocks = [_receiving_block(peer, paired) for peer in peers] + [2 * total.rank]
    shards = [addend.split(addend.size) for addend in addends]
    for number, shard in enumerate(total.split(total.size)):
        for addend in shards:
            shard.reduce(addend[number], sendtb=blocks[number % len(blocks)])


def sum_at_owners(data: Mapping[int, Ref], totals: Mapping[int, Ref], paired: bool) -> None:
    """A reduce-scatter: part r of every rank's `data` is summed in `totals[r]`."""
    parts = {rank: whole.split(len(data)) for rank, whole in data.items()}
    arrived = {
        owner: [sent(parts[peer][owner], owner, paired) for peer in data if peer != owner]
        for owner in data
    }
    for owner, total in totals.items():
        parts[owner][owner].copy(owner, total.buffer, total.index, sendtb=2 * owner)
        add_in_shards(total, arrived[owner], len(data), paired)


def on_each(ranks: Iterable[int], buffer: Buffer, index: int, size: int = 1) -> dict[int, Ref]:
    """The same range on each of `ranks`."""
    return {rank: chunk(rank, buffer, index, size) for rank in ranks}


def blocks_of(
    groups: Iterable[Sequence[int]], buffer: Buffer, block_size: int = 1, offset: int = 0
) -> dict[int, list[Ref]]:
    """On each rank, one chunk from the block of every member of its group, in the group's order."""
    return {
        rank: [chunk(rank, buffer, member * block_size + offset) for member in group]
        for group in groups
        for rank in group
    }
