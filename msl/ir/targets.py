"""Each runtime's limits and spellings, as one table. No other module tests a target's name."""

from collections.abc import Mapping
from typing import NamedTuple

from msl.diagnostics import bad_call
from msl.topology import Topology

PROTOCOLS = "Simple", "LL", "LL128"
DEFAULT_MAX_BYTES = 128 << 20

PIECES_IN_FLIGHT = {"Simple": 2, "LL": 8, "LL128": 8}
MAX_COUNT = 71
"""Chunks in one step."""
MAX_ELEMENTS = 4095
"""The `algo`, every `gpu`, and one rank's `tb` and `step` elements together."""
MAX_PEERS_PER_CHANNEL = 32
MAX_ITERATIONS = 65536
MAX_NAME_BYTES = 63
SAFE_REDUCE_RUN = 15
"""Fused `re` steps that every runtime and protocol sums correctly."""
MOST_FOLDED_OPERANDS = 16
"""A kernel that adds a run's destination last leaves it out after this many sources."""
_A100_MULTIPROCESSORS = 108

_SAME_EVERYWHERE = {n: n for n in ("allreduce", "allgather", "alltoall", "broadcast", "reduce")}


class DefaultProtocol(str):
    """A protocol that msl chose and the user did not, so that it may be replaced in silence."""


class Target(NamedTuple):
    name: str
    spellings: Mapping[str, str]
    """The `coll` attribute for each collective that the runtime has a name for."""
    other_spellings: frozenset[str]
    """Further values of `coll` that load."""
    uncalled: frozenset[str]
    """Values of `coll` that load, but that no ordinary call selects."""
    required_attributes: tuple[str, ...]
    max_steps: int
    max_threadblocks: int
    awaitable_threadblocks: int
    channels: int
    """Channels available on every GPU."""
    most_channels: int
    """Channels available on some GPU."""
    piece_bytes: Mapping[str, int]
    longest_reduce_run: Mapping[str, int]
    threads: Mapping[str, int]
    """A block's threads by default. A piece with fewer elements than that is small."""
    library: str
    """The project whose library loads the files."""
    environment: str
    """How to load the file `{file}` of folder `{folder}`."""
    reads_folder: bool = True
    """Whether it loads every file in a folder, rather than a list of files."""
    most_files: int = 1024
    has_file_order: bool = True
    """Whether it is known which of two files that match a call is taken."""
    switch: str | None = None
    """The variable that turns schedules off when it is 0."""
    runs_fused_steps: bool = True
    """Whether `rcs`, `rrs`, `rrc` and `rrcs` have kernels."""
    max_bytes_inclusive: bool = True
    """If so, 0 also means no limit."""
    both_placements: bool = True
    """Whether `outofplace` is read, so that a file can serve both kinds of call."""
    inplace_alltoall: bool = True
    checks_declarations: bool = False
    """Whether the loader checks buffer sizes, the byte range and `nthreads`."""
    counted_in_bytes: tuple[str, ...] = ()
    """Collectives for which `nchunksperloop` must divide the bytes rather than the elements."""
    algo_comes_first: bool = True
    scratch_follows_max_bytes: bool = False
    needs_nccl_algo: bool = False
    gates_protocols: bool = False
    """Whether the protocol must be enabled, which LL128 often is not."""
    reserved_alltoall_name: str | None = None
    unfenced_protocol: str | None = None
    """The protocol whose sends may still be reading their source when they publish."""
    fences_follow_operands: bool = False
    """Whether flags are ordered more strongly when a step's operands name the output."""
    destination_last_protocol: str | None = "Simple"
    """The protocol in which a run of `re` adds its sources first, in pieces that are not small."""
    clamps_half: bool = False
    """Whether float16 sums stop at the largest finite number, in a default build on an A100."""
    architecture_family: str = "sm"
    """How the names of the GPU architectures that it has kernels for begin."""
    newest_compute_capability: int | None = None
    alignment_bound_protocol: str | None = None
    """The protocol that returns wrong data for some chunks that are no multiple of 16 bytes."""
    bypassed_by_pytorch: Mapping[str, str] = {}
    """Collectives that PyTorch makes from sends, each with the function that selects a file."""
    ships_files: bool = False
    """Whether it comes with files of its own, and uses them by default."""
    shares_scratch: bool = True
    """Whether the communicators of a process share one scratch buffer and one set of flags."""
    loads_once_per_thread: bool = False
    unloads_on_destroy: bool = False
    has_32_bit_count: bool = False

    @property
    def colls(self) -> list[str]:
        """Every value of `coll` that loads."""
        return [*self.spellings.values(), *sorted(self.other_spellings)]

    def with_max_channels(self, channels: int | None) -> "Target":
        """This runtime in a job whose NCCL_MAX_NCHANNELS is `channels`."""
        return self._replace(channels=min(self.channels, channels or self.channels))

    def largest_size(self, max_bytes: int | None) -> int | None:
        """The largest call that the attribute `maxBytes` admits; None if it has no limit."""
        attribute = DEFAULT_MAX_BYTES if max_bytes is None else max_bytes
        return (attribute or None) if self.max_bytes_inclusive else attribute - 1

    def max_bytes_attribute(self, largest_size: int) -> int:
        return largest_size if self.max_bytes_inclusive else largest_size + 1

    def block_threads(self, protocol: str, nthreads: int) -> int:
        """A block's threads, given the attribute `nthreads` or 0."""
        if not self.checks_declarations or nthreads <= 0:
            return self.threads[protocol]
        return min(self.threads[protocol], nthreads + (32 if protocol == "Simple" else 0))

    def collective_named(self, coll: str) -> str | None:
        """The collective that `coll` stands for on this runtime."""
        return next((name for name, spelled in self.spellings.items() if spelled == coll), None)


_MSCCL_ATTRIBUTES = "name", "proto", "nchannels", "nchunksperloop", "ngpus", "coll", "inplace"
_OWN_ALLTOALL = {"alltoall": "ncclAllToAll"}
_BUILT_IN_SELECTOR = "MSCCL_SCHEDULER=/dev/null/none"
"""No file can have this path, which keeps out a selector plug-in that would take averages too."""


def resident_threadblocks(topology: Topology | None) -> int:
    """The threadblocks that are taken to fit on a GPU at once: one for each multiprocessor."""
    return (topology and topology.multiprocessors) or _A100_MULTIPROCESSORS


def is_simple_chain(protocol: str, collective: str) -> bool:
    """Such calls use quarter pieces, and give the network proxy the wrong number of slots."""
    return protocol == "Simple" and collective in ("broadcast", "reduce")


MSCCL = Target(
    name="msccl",
    spellings=_SAME_EVERYWHERE | {"reduce_scatter": "reduce_scatter", "custom": "custom"},
    other_spellings=frozenset(),
    uncalled=frozenset(),
    required_attributes=_MSCCL_ATTRIBUTES,
    max_steps=256,
    max_threadblocks=216,
    awaitable_threadblocks=128,
    channels=32,
    most_channels=32,
    piece_bytes={"Simple": 2097152, "LL": 32768, "LL128": 576000},
    longest_reduce_run={"Simple": 15, "LL": 17, "LL128": 17},
    threads={"Simple": 544, "LL": 512, "LL128": 640},
    library="microsoft/msccl",
    environment="MSCCL_XML_FILES={file}",
    reads_folder=False,
    most_files=4,
    max_bytes_inclusive=False,
    both_placements=False,
    inplace_alltoall=False,
    checks_declarations=True,
    counted_in_bytes=("allgather", "broadcast"),
    algo_comes_first=False,
    scratch_follows_max_bytes=True,
    needs_nccl_algo=True,
    gates_protocols=True,
    reserved_alltoall_name="2D",
    clamps_half=True,
    newest_compute_capability=89,
    bypassed_by_pytorch=_OWN_ALLTOALL,
    shares_scratch=False,
    has_32_bit_count=True,
)

AZURE = Target(
    name="azure",
    spellings=_SAME_EVERYWHERE
    | {"reduce_scatter": "reducescatter", "gather": "gather", "scatter": "scatter"}
    | {"sendrecv": "send"},
    other_spellings=frozenset({"recv", "alltoallv"}),
    uncalled=frozenset({"gather", "scatter", "alltoallv"}),
    required_attributes=(*_MSCCL_ATTRIBUTES[1:], "outofplace", "minBytes", "maxBytes"),
    max_steps=64,
    max_threadblocks=1024,
    awaitable_threadblocks=128,
    channels=32,
    most_channels=32,
    piece_bytes=MSCCL.piece_bytes,
    longest_reduce_run=MSCCL.longest_reduce_run,
    threads={"Simple": 544, "LL": 640, "LL128": 640},
    library="Azure/msccl-executor-nccl",
    environment=f"MSCCL_ALGO_DIR={{folder}} {_BUILT_IN_SELECTOR}",
    switch="NCCL_MSCCL_ENABLE",
    newest_compute_capability=90,
    bypassed_by_pytorch=_OWN_ALLTOALL,
    unloads_on_destroy=True,
)

RCCL = AZURE._replace(
    name="rccl",
    uncalled=frozenset({"alltoallv"}),
    max_threadblocks=64,
    awaitable_threadblocks=64,
    most_channels=128,
    piece_bytes={"Simple": 2097152, "LL": 16384, "LL128": 50176},
    longest_reduce_run=dict.fromkeys(PROTOCOLS, 64),
    threads=dict.fromkeys(PROTOCOLS, 256),
    library="ROCm/rccl",
    environment=f"{AZURE.environment} RCCL_MSCCL_FORCE_ENABLE=1",
    has_file_order=False,
    switch="RCCL_MSCCL_ENABLE",
    runs_fused_steps=False,
    unfenced_protocol="LL",
    fences_follow_operands=True,
    destination_last_protocol=None,
    architecture_family="gfx",
    newest_compute_capability=None,
    alignment_bound_protocol="LL128",
    bypassed_by_pytorch={},
    ships_files=True,
    loads_once_per_thread=True,
    unloads_on_destroy=False,
)

TARGETS = {target.name: target for target in (MSCCL, AZURE, RCCL)}


def target_named(name: str) -> Target:
    if name not in TARGETS:
        raise bad_call("bad-argument", f"unknown target {name!r}; use {', '.join(TARGETS)}")
    return TARGETS[name]
