"""The calls that a run makes, each rank's rounds in them, and the report on them.

One rank's share of a schedule, as rounds of local work that each end in one exchange.

An instruction runs in the round of its `hops`, and what it sends leaves at the end of that round.
Both ends of every message therefore post it in the same round, and no round waits for a later one.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from msl.backends.msccl.targets import placements
from msl.diagnostics import Diagnostic, bad_call, plural
from msl.emulator import emulation
from msl.emulator.interpreter import (
    Call,
    Listing,
    chosen_placement,
    counts_bytes,
    list_instructions,
    make_call,
    standing_faults,
)
from msl.emulator.numerics import ElementType
from msl.ir.schedule import NOBODY
from msl.loader.sources import Loaded
from msl.support.console import table_text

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
        sizes = sorted({emulation.admitted_size(loaded, dtype, size) for size in _DEFAULT_SIZES})
    if not isinstance(sizes, Iterable) or not (sizes := list(sizes)):
        raise bad_call("bad-argument", "`sizes` must be a list of at least one size in bytes")
    trials, found = [], []
    for wanted in sizes:
        size, notes = emulation.runnable_size(loaded, dtype, wanted, counts_bytes(loaded))
        call = make_call(loaded, dtype, size // loaded.schedule.chunks_per_loop, op)
        trials += [Trial(listing, call) for listing in listings]
        found += notes + emulation.selection_notes(loaded, dtype, size, chosen[0])
    found += [fault for placement in chosen for fault in standing_faults(loaded, placement)]
    return trials, list(dict.fromkeys(found))


@dataclass(frozen=True, kw_only=True)
class RunRow:
    """One size and placement. The time is that of Python and the backend, not of a GPU runtime."""

    size: int
    count: int
    inplace: bool
    time_us: float
    algbw: float
    busbw: float
    """Both in GB/s, as nccl-tests defines them."""
    wrong: int
    """Elements, over all ranks, that differ from those of the backend's own collective."""
    same_bits: bool | None
    """Whether every rank has the emulator's bits; None if the call is too large to emulate."""


@dataclass(frozen=True, kw_only=True)
class RunReport:
    name: str
    target: str
    collective: str
    ranks: int
    backend: str
    device: str
    dtype: str
    op: str
    rows: tuple[RunRow, ...]
    diagnostics: tuple[Diagnostic, ...]

    @property
    def ok(self) -> bool:
        """Whether every check has passed, and the verifier has found no fault either."""
        return all(diagnostic.severity != "error" for diagnostic in self.diagnostics)

    def __str__(self) -> str:
        heading = "size", "count", "type", "op", "place", "time", "algbw", "busbw", "#wrong", "bits"
        units = "(B)", "(elements)", "", "", "", "(us)", "(GB/s)", "(GB/s)", "", ""
        rows = [
            (
                *(str(row.size), str(row.count), self.dtype, self.op),
                "in" if row.inplace else "out",
                *(f"{row.time_us:.0f}", f"{row.algbw:.3f}", f"{row.busbw:.3f}", str(row.wrong)),
                {True: "same", False: "differ", None: "-"}[row.same_bits],
            )
            for row in self.rows
        ]
        title = (
            f"{self.name}: {self.collective} for {self.target}, {plural(self.ranks, 'rank')} "
            f"on {self.backend} and {self.device}"
        )
        legend = (
            f"#wrong is against {self.backend}'s own collective, and bits against the emulator.\n"
            "The times are Python's; they say nothing about the GPU runtime."
        )
        return "\n".join([title, table_text([heading, units, *rows], ">" * len(heading)), legend])


@dataclass
class Round:
    """Each list has instructions by number, in rising order; a message goes by its sender's."""

    work: list[int] = field(default_factory=list)
    outgoing: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))
    incoming: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))


def plan_rounds(listing: Listing, rank: int) -> list[Round]:
    instructions = listing.instructions
    destination = {i.sender: i.rank for i in instructions if i.sender != NOBODY}
    rounds: dict[int, Round] = defaultdict(Round)
    for number, instruction in enumerate(instructions):
        peer = destination.get(number)
        if instruction.rank == rank:
            rounds[instruction.hops].work.append(number)
            if peer is not None:
                rounds[instruction.hops].outgoing[peer].append(number)
        elif peer == rank:
            rounds[instruction.hops].incoming[instruction.rank].append(number)
    return [rounds[hops] for hops in sorted(rounds)]


def fingerprint(listing: Listing) -> int:
    """Lets ranks find out that they have loaded different files."""
    return zlib.crc32(repr((listing.layouts, listing.instructions)).encode())
