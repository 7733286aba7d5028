"""What a run on real processes found."""

from dataclasses import dataclass

from msl.diagnostics import Diagnostic, plural
from msl.support.console import table_text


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
