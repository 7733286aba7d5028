"""What a benchmark log says: runs, each with its GPUs and its rows of times."""

from dataclasses import dataclass, field
from typing import NamedTuple

from msl.diagnostics import ArgumentError, Site, file_error_at
from msl.simulator.predict import MAX_SIZE

ERROR_CODE = "bad-log"

_MAX_TIME_US = 1e12
_ELEMENT_BYTES = {
    1: ("int8", "uint8", "char", "f8e4m3", "f8e5m2", "fp8_e4m3", "fp8_e5m2"),
    2: ("half", "bfloat16", "float16", "bf16"),
    4: ("int", "int32", "uint32", "float", "float32"),
    8: ("int64", "uint64", "double", "float64"),
}


class Timing(NamedTuple):
    """The columns of a row for one placement. Bandwidths are in GB/s."""

    time_us: float
    algbw: float = 0.0
    busbw: float = 0.0
    wrong: float | None = None
    """The wrong elements, or in old logs the largest error; None if nothing was checked."""


class Row(NamedTuple):
    """The times at one size. `size` is in bytes, and a column that the log lacks is None."""

    line: int
    size: int
    elements: int | None = None
    """The column `count`, which for some collectives is one rank's share."""
    type: str | None = None
    op: str | None = None
    root: int | None = None
    out_of_place: Timing | None = None
    in_place: Timing | None = None

    @property
    def element_bytes(self) -> int | None:
        return next((size for size, names in _ELEMENT_BYTES.items() if self.type in names), None)

    def is_usable(self, timing: Timing) -> bool:
        """Whether `timing` is the time of a call that moved data."""
        return 0 < self.size <= MAX_SIZE and 0 < timing.time_us < _MAX_TIME_US

    @property
    def timings(self) -> dict[bool, Timing]:
        """The timings that it has, by whether the call was in place."""
        both = {False: self.out_of_place, True: self.in_place}
        return {inplace: timing for inplace, timing in both.items() if timing}


class Gpu(NamedTuple):
    """One entry of a run's list of devices."""

    host: str
    name: str
    group: int = 0
    device: str = ""
    """Its number and its bus, which tell it from the others of its host."""


class Confirmation(NamedTuple):
    """What confirm.sh wrote before a run."""

    is_stock: bool
    bundle_id: str
    ranks_in_node: int | None = None
    """What it told mpirun, for a run across nodes."""


@dataclass
class Run:
    """One start of a benchmark program, with only what the log itself shows."""

    site: Site
    test: str | None = None
    """The program's name, such as all_reduce_perf, if it printed that."""
    library: str | None = None
    gpus: dict[int, Gpu] = field(default_factory=dict)
    """By rank. People often cut this list short."""
    rows: list[Row] = field(default_factory=list)
    columns: tuple[str, ...] = ()
    """The words of the table's header."""
    commands: list[str] = field(default_factory=list)
    """The lines before the table that name a benchmark program, as a job's script may echo."""
    confirmation: Confirmation | None = None
    gpus_per_thread: int = 1
    aggregated_calls: int = 1
    is_in_graph: bool = False
    is_host_time: bool = False
    is_blocking: bool = False
    """Whether the host waited for each call before it launched the next."""
    may_run_files: bool = False
    """Whether MSCCL was in use, so that the times may not be the stock library's."""
    has_failed_check: bool = False
    has_failed: bool = False
    """Whether confirm.sh saw it exit with an error."""
    broken_lines: list[int] = field(default_factory=list)
    """The lines with a part of a row whose rest is missing."""
    is_executor_test: bool = False
    """Whether it is MSCCL++'s test, which does not print the placement. Rows have both."""
    prints_output_size: bool = False
    """Whether sizes are those of the output, which for a reduce-scatter is the smaller buffer."""

    def is_wrong(self, timing: Timing) -> bool:
        """Whether elements were wrong. An old log's largest error is rounding, and below 1."""
        is_count = "#wrong" in self.columns or not self.columns
        return is_count and timing.wrong is not None and not timing.wrong < 1

    def error(self, problem: str, *details: str) -> ArgumentError:
        return file_error_at(ERROR_CODE, problem, self.site, *details)


def library_of(name: str, code: int) -> str:
    """The library that a version number such as 22902 stands for."""
    major, rest = divmod(code, 10000 if code >= 10000 else 1000)
    return f"{name.upper()} {major}.{rest // 100}.{rest % 100}"
