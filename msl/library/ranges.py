"""Names the same chunks on every rank, in the form that phases take."""

from collections.abc import Iterable, Sequence

from msl import Buffer, Ref, chunk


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
