"""Where each instance's share of the input and output lies.

A buffer falls into blocks that the collective moves as wholes. With n instances a block of b
chunks widens to n*b, and instance i owns chunks i*b to (i+1)*b of it. So a range inside one block
stays contiguous, and the instances' addresses differ by multiples of b. Scratch is one block.
"""

from collections import defaultdict
from collections.abc import Hashable

import numpy as np

from msl.ir import values
from msl.ir.collectives import INPUT, OUTPUT, Collective
from msl.ir.columns import Ints, distinct, ints
from msl.ir.custom import Tabulated


class Shares:
    def __init__(self, collective: Collective, instances: int) -> None:
        self.instances = instances
        self._width = collective.largest_buffer + 1
        ends = [0, self._width - 1]
        if instances > 1 and not isinstance(collective, Tabulated):
            ends = list(range(0, self._width, collective.chunk_factor))
        cuts = (np.arange(2 * collective.ranks)[:, None] * self._width + ints(ends)).ravel()
        if instances > 1 and isinstance(collective, Tabulated):
            cuts = np.concatenate([cuts, ints(_needed_cuts(collective, self._width))])
        self._cuts = cuts[distinct(cuts)]

    def block(self, rank: Ints, buffer: Ints, offset: Ints) -> tuple[Ints, Ints]:
        """The start and the length of the block at each address; meaningless for scratch."""
        first = (2 * rank + np.minimum(buffer, OUTPUT)) * self._width
        after = np.searchsorted(self._cuts, first + offset.clip(0, self._width - 2), side="right")
        return self._cuts[after - 1] - first, self._cuts[after] - self._cuts[after - 1]

    def stride(self, rank: Ints, buffer: Ints, offset: Ints) -> Ints:
        """For addresses of instance 0, the distance to the next instance's."""
        return self.block(rank, buffer, offset // self.instances)[1]


def _needed_cuts(collective: Collective, width: int) -> list[int]:
    """A block ends where neighbouring chunks are not made of neighbouring inputs. An output chunk
    and the inputs in it must have their cuts on the same sides, so each cut spreads."""
    linked: dict[Hashable, list[Hashable]] = defaultdict(list)
    cuts: list[Hashable] = []

    def link(first: Hashable, second: Hashable) -> None:
        linked[first].append(second)
        linked[second].append(first)

    for rank in range(collective.ranks):
        for buffer, row in (INPUT, collective.starts_with), (OUTPUT, collective.ends_with):
            storage, offset = collective.window(rank, buffer)
            first, contents = (2 * rank + storage) * width + offset, row(rank)
            cuts += [first, first + len(contents)]
            for index, value in enumerate(contents):
                if index and value != values.renumbered(contents[index - 1], 1, 1):
                    cuts.append(first + index)
                for side in range(2 if value else 0):
                    if value and ("value", value, side) not in linked:
                        for term in values.terms(value):
                            link(("value", value, side), ("input", term, side))
                    link(("value", value, side), first + index + side)

    reached = dict.fromkeys(cuts)
    while cuts:
        new = [other for other in linked.pop(cuts.pop(), ()) if other not in reached]
        reached.update(dict.fromkeys(new))
        cuts += new
    return [cut for cut in reached if isinstance(cut, int)]
