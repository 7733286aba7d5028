"""A runtime that msl writes for, and what a user can ask of a compile for it."""

from collections.abc import Mapping
from typing import NamedTuple

from msl.support.records import Record
from msl.topology import Topology

DEFAULT_MAX_BYTES = 128 << 20
MAX_SHARED_PACKET_BYTES = 32 << 10
"""Of each chunk of a plan. Up to here, packets gain more from a single request to the proxy than
from having each instance's slice passed on as it arrives."""
UNLIMITED = 1 << 30
"""The value of a limit that a runtime does not have."""


class Target(Record, kw_only=True):
    """A runtime that loads files: its GPUs, its limits, and how it selects a file for a call.

    The defaults describe a runtime with no limits and no quirks. What only one back end needs to
    know belongs in a subclass.
    """

    name: str
    library: str
    """The project whose library loads the files."""

    architecture_family: str = "sm"
    """How the names of the GPU architectures that it has kernels for begin."""
    newest_compute_capability: int | None = None

    max_threadblocks: int = UNLIMITED
    """The maximum number of threadblocks on one rank."""
    awaitable_threadblocks: int = UNLIMITED
    """How many of a rank's threadblocks another one can wait for."""
    max_steps: int = UNLIMITED
    """The maximum number of steps in one threadblock."""
    max_elements: int = UNLIMITED
    """The maximum for one rank's threadblocks and steps together, plus the number of ranks."""
    channels: int = UNLIMITED
    """The number of channels that every GPU has."""
    max_files: int = UNLIMITED

    reads_folder: bool = False
    """Whether it loads every file in a folder, rather than a list of files."""
    has_file_order: bool = True
    """Whether it is known which of two files that match a call is taken."""
    ships_files: bool = False
    """Whether it comes with files of its own, and uses them by default."""
    shares_scratch: bool = False
    """Whether the communicators of a process share one scratch buffer and one set of flags."""
    both_placements: bool = False
    """Whether one file can serve both in-place and out-of-place calls."""
    inplace_alltoall: bool = True
    counted_in_bytes: tuple[str, ...] = ()
    """The collectives whose bytes, rather than elements, must divide into a file's chunks."""
    bypassed_by_pytorch: Mapping[str, str] = {}
    """The collectives that PyTorch makes from sends, each with the function that selects a file."""

    def selects(self, collective: str) -> bool:
        """Whether an ordinary call of `collective` looks for a file."""
        return True

    def runs_on(self, topology: Topology) -> bool:
        """Whether it has kernels for the machine's GPUs, as far as those are known."""
        if not (architecture := topology.architecture):
            return True
        if not architecture.startswith(self.architecture_family):
            return False
        newest = self.newest_compute_capability
        return newest is None or (compute_capability(topology) or 0) <= newest

    def why_frameworks_skip(self, collective: str) -> str | None:
        """Why PyTorch's call of `collective` never selects a file, though the runtime's own can."""
        if collective not in self.bypassed_by_pytorch:
            return None
        return (
            f"PyTorch makes its {collective} from sends and receives, so on {self.name} only a "
            f"program that calls {self.bypassed_by_pytorch[collective]} itself selects the file"
        )


def compute_capability(topology: Topology) -> int | None:
    """80 for `sm_80`; None if the GPUs are unknown, or not NVIDIA's."""
    number = (topology.architecture or "").removeprefix("sm_")
    return int(number) if number.isdecimal() else None


class CompileOptions(NamedTuple):
    """What the user asks of a file. Sizes are inclusive, and None leaves a bound to msl."""

    target: str = "msccl"
    min_bytes: int | None = None
    max_bytes: int | None = None
    check_result: bool = True
    one_placement: bool = False
    """Whether to keep an out-of-place program from also serving in-place calls."""
    recv_side: bool = False
    max_channels: int | None = None
    keep_protocol: bool = False
    zero_copy: bool = False
    switch: bool = False
    gpus_per_node: int | None = None
    is_unbounded: bool = False
    """Whether `max_bytes` only stands in for the missing bound of a file that is being repaired."""
