"""For algorithms that only move data: packing a message, and its last hop into the output."""

from collections.abc import Iterable, Iterator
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


def packed(parts: Iterable[Ref], rank: int, buffer: str) -> Ref:
    """Copies of `parts`, side by side in a scratch buffer of `rank`, to be sent as one message."""
    copies = [part.copy(rank, buffer) for part in parts]
    return copies[0].group(copies[-1])
