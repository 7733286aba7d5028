"""The choices and budgets under which one attempt at a schedule is made."""

from dataclasses import dataclass, field

import numpy as np

from msl.ir.columns import Flags, Ints, filled


class Crowded(Exception):
    """Stops an attempt in which one rank's fused threadblocks cannot all be resident."""


@dataclass(eq=False, repr=False)
class Strategy:
    """The budgets and choices that place, order and synchronize follow.

    Budgets are for one instance on one rank. The fit loop adjusts a strategy after each attempt
    that fails.
    """

    moves: int
    """The number of moves, which is the length of the columns below."""
    copies: int
    """The copies of the threadblocks. If there are more instances, they take turns in them."""
    channels: int
    blocks: int
    """The maximum number of threadblocks."""
    resident_blocks: int
    """The threadblocks that a GPU can run at once. This budget is met only if that costs little."""
    block_length: int
    """The maximum number of steps in a threadblock."""
    pieces_in_flight: int
    """The slots of a connection's FIFO."""
    fusion_channels: int
    """The channels that may be used merely to keep steps fused; 0 turns fusion off."""
    keep_labels: bool
    """Whether to follow the script's `sendtb` and `recvtb`."""
    keep_channels: bool = True
    """Whether to follow the script's `ch`."""
    serial: bool = False
    """Whether all threadblocks run unfused steps in one global order, which cannot deadlock."""
    shares_waits: bool = False
    """Whether one step waits on behalf of all those of its level, which needs fewer `nop`s."""
    one_at_a_time: bool = False
    """Whether each step waits only for its rank's previous step, so that none needs a `nop`."""
    stops_when_crowded: bool = False
    """Whether placement raises Crowded, rather than finishing a schedule that may be dropped."""
    cost: Ints = field(init=False)
    """The steps, `nop`s included, that each end of each move is expected to take."""
    crowded: Flags = field(init=False)
    """Fused transfers that must leave room in their FIFO for the others of their level."""
    unfused: Flags = field(init=False)
    """Transfers that must not be fused with the receive that they forward."""
    split_blocks: frozenset[tuple[int, int]] = frozenset()
    """The (rank, label) of each threadblock that is split into a sending and a receiving one."""

    def __post_init__(self) -> None:
        self.cost = filled(2 * self.moves, 1)
        self.crowded = np.zeros(self.moves, dtype=bool)
        self.unfused = np.zeros(self.moves, dtype=bool)
