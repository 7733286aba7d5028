"""The calls that a run makes, worked out before any process starts."""

from collections.abc import Iterable
from typing import NamedTuple

from msl.backends.msccl.targets import placements
from msl.diagnostics import Diagnostic, bad_call
from msl.emulator import samples
from msl.emulator.arithmetic import ElementType
from msl.emulator.calls import Call, chosen_placement, counts_bytes, make_call, standing_faults
from msl.emulator.instructions import Listing, list_instructions
from msl.loader.sources import Loaded

_DEFAULT_SIZES = 1 << 10, 32 << 10, None


class Trial(NamedTuple):
    listing: Listing
    call: Call

    @property
    def size(self) -> int:
        return self.call.chunk_bytes * self.listing.contract.chunks_per_loop


def plan_trials(
    loaded: Loaded, sizes: Iterable[int] | None, dtype: ElementType, op: str, inplace: bool | None
) -> tuple[list[Trial], list[Diagnostic]]:
    """By default each placement that the file serves, at a few sizes that it admits."""
    served = placements(loaded.schedule, loaded.target)
    chosen = served if inplace is None else [chosen_placement(loaded, inplace)]
    listings = [list_instructions(loaded, placement) for placement in chosen]
    if sizes is None:
        sizes = sorted({samples.admitted_size(loaded, dtype, size) for size in _DEFAULT_SIZES})
    if not isinstance(sizes, Iterable) or not (sizes := list(sizes)):
        raise bad_call("bad-argument", "`sizes` must be a list of at least one size in bytes")
    trials, found = [], []
    for wanted in sizes:
        size, notes = samples.runnable_size(loaded, dtype, wanted, counts_bytes(loaded))
        call = make_call(loaded, dtype, size // loaded.schedule.chunks_per_loop, op)
        trials += [Trial(listing, call) for listing in listings]
        found += notes + samples.selection_notes(loaded, dtype, size, chosen[0])
    found += [fault for placement in chosen for fault in standing_faults(loaded, placement)]
    return trials, list(dict.fromkeys(found))
