"""The choices behind one attempt at a schedule, which change when the attempt does not fit."""

from dataclasses import dataclass, field

import numpy as np

from msl.diagnostics import Diagnostic, MslError
from msl.ir.columns import Flags, Ints, filled


class Unfit(MslError):
    """An attempt exceeds a limit of the target."""

    def __init__(self, diagnostic: Diagnostic, is_step_count: bool = False) -> None:
        super().__init__(diagnostic)
        self.is_step_count = is_step_count

    @property
    def cause(self) -> str:
        """The limit, as the reason for having done something else."""
        return "otherwise " + self.diagnostics[0].message.partition(", and no ")[0]


@dataclass(eq=False, repr=False)
class Plan:
    """Budgets are those of one instance."""

    moves: int
    channels: int
    blocks: int
    resident_blocks: int
    """A second budget, which is met only if that costs little."""
    block_length: int
    pieces_in_flight: int
    fusion_channels: int
    """The channels that may be used merely to keep steps fused; 0 turns fusion off."""
    keep_labels: bool
    keep_channels: bool = True
    serial: bool = False
    """Unfused steps, in one global order in every threadblock: this cannot deadlock."""
    one_at_a_time: bool = False
    """Serial, and each step waits for its rank's previous one alone, so that none needs a `nop`."""
    cost: Ints = field(init=False)
    """The steps, `nop`s included, that each end of each move is expected to take."""
    crowded: Flags = field(init=False)
    """Fused transfers that must leave room in their FIFO for the others of their level."""
    unfused: Flags = field(init=False)
    parted: frozenset[tuple[int, int]] = frozenset()
    """The (rank, label) threadblocks whose receives are taken away from their sends."""

    def __post_init__(self) -> None:
        self.cost = filled(2 * self.moves, 1)
        self.crowded = np.zeros(self.moves, dtype=bool)
        self.unfused = np.zeros(self.moves, dtype=bool)
