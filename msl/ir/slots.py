"""The memory of one call, with a slot for each chunk of each rank."""

import numpy as np

from msl.ir.collectives import INPUT, OUTPUT, SCRATCH, Collective
from msl.ir.columns import Ints, offsets
from msl.ir.values import Contents


class Slots:
    """The buffers of all ranks, laid out as one array. In place, input and output overlap.

    `start[buffer, rank]` is a buffer's first slot, and `size[buffer, rank]` its length.
    """

    def __init__(self, collective: Collective, scratch_sizes: Ints) -> None:
        self.collective = collective
        ranks, width = range(len(scratch_sizes)), collective.largest_buffer
        scratch = np.maximum(scratch_sizes, 0)
        bases = offsets(2 * width + scratch)
        base = bases[:-1]
        self.total = int(bases[-1])
        self.start = np.stack([base + 2 * width] * 3)
        self.size = np.stack([scratch] * 3)
        self.provided = np.ones(self.total, dtype=bool)
        """Whether a slot is real memory, and not part of a buffer that only the root passes."""
        for first in base.tolist():
            self.provided[first : first + 2 * width] = False
        for buffer in INPUT, OUTPUT:
            storage, offset = np.array([collective.window(rank, buffer) for rank in ranks]).T
            self.start[buffer] = base + storage * width + offset
            self.size[buffer] = [collective.size(rank, buffer) for rank in ranks]
            for rank in ranks:
                self.provided[self.span(rank, buffer)] |= collective.provides(rank, buffer)
        if collective.inplace and collective.name in ("custom", "alltoallv"):
            self.size[:SCRATCH] = self.size[:SCRATCH].max(axis=0)

    def span(self, rank: int, buffer: int) -> slice:
        """The slots of a rank's input or output."""
        start = int(self.start[buffer, rank])
        return slice(start, start + self.collective.size(rank, buffer))

    def initial_contents(self) -> Contents:
        """What each slot holds when the call begins."""
        contents: Contents = [None] * self.total
        for rank in range(self.collective.ranks):
            contents[self.span(rank, INPUT)] = self.collective.starts_with(rank)
        return contents
