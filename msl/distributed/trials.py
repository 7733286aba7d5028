"""The calls that a run makes, and the report on them."""

import zlib
from dataclasses import dataclass
from typing import NamedTuple

from msl.backends.executable import Executable
from msl.diagnostics import Diagnostic, bad_call, plural
from msl.emulator import calls
from msl.emulator.calls import PreparedFile
from msl.emulator.interpreter import KernelCall, Listing
from msl.emulator.numerics import ElementType
from msl.support.arguments import Sizes, as_sizes
from msl.support.console import table_text

_DEFAULT_SIZES = 1 << 10, 32 << 10, None
"""None stands for the size that `mslc emulate` would take."""


class Trial(NamedTuple):
    """One call that every rank makes and checks."""

    listing: Listing
    call: KernelCall

    @property
    def size(self) -> int:
        return self.call.chunk_bytes * self.listing.contract.chunks_per_loop


def list_trials(
    executable: Executable,
    sizes: Sizes | None,
    dtype: ElementType,
    op: str,
    inplace: bool | None,
) -> tuple[list[Trial], list[Diagnostic]]:
    """The trials, and the diagnostics that are known before they run.

    The default is each kind of call that the file serves, at a few sizes that it admits.
    """
    kinds = executable.signature.inplace if inplace is None else [inplace]
    files = [PreparedFile(executable, kind) for kind in kinds]
    if sizes is None:
        sizes = sorted({calls.admitted_size(executable, dtype, size) for size in _DEFAULT_SIZES})
    if not (listed := as_sizes(sizes)):
        raise bad_call("bad-argument", "`sizes` must be a list of at least one size in bytes")
    trials, found = [], []
    for wanted in listed:
        size, notes = calls.runnable_size(executable, dtype, wanted)
        chunk_bytes = size // executable.signature.chunks
        for file in files:
            call = file.call(dtype, chunk_bytes, op)
            trials.append(Trial(file.listing(chunk_bytes), call))
        found += notes + calls.selection_notes(executable, dtype, size, files[0].inplace)
    found += [diagnostic for file in files for diagnostic in file.diagnostics()]
    return trials, list(dict.fromkeys(found))


def fingerprint(listing: Listing) -> int:
    """A checksum by which ranks find out that they have loaded different files."""
    return zlib.crc32(repr((listing.layouts, listing.instructions)).encode())


@dataclass(frozen=True, kw_only=True)
class RunRow:
    """One call of a run. The time is that of Python and the backend, not of a GPU runtime."""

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
    """The outcome of `run`, with a row for each call that was made."""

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
