"""Each runtime's limits and spellings, which calls it gives to a file, and how it cuts them up."""

from collections.abc import Mapping
from typing import NamedTuple

from msl.backends.target import DEFAULT_MAX_BYTES, Target
from msl.diagnostics import bad_call
from msl.ir.schedule import Schedule
from msl.ir.trace import PROTOCOLS
from msl.support.units import format_size

PIECES_IN_FLIGHT = {"Simple": 2, "LL": 8, "LL128": 8}
MAX_COUNT = 71
"""The maximum number of chunks in one step."""
MAX_ELEMENTS = 4095
"""The maximum for the `algo`, every `gpu`, and one rank's `tb` and `step` elements together."""
MAX_PEERS_PER_CHANNEL = 32
MAX_ITERATIONS = 65536
MAX_NAME_BYTES = 63
SAFE_REDUCE_RUN = 15
"""The number of consecutive `re` steps that every runtime and protocol sums correctly."""
MAX_FOLDED_OPERANDS = 16
"""A kernel that adds a run's destination last leaves it out after this many sources."""
MAX_SIGNED_COUNT = (1 << 31) - 1
NCCL_ALGO = "MSCCL,RING,TREE"
"""The value of that variable for a target with `needs_nccl_algo`."""

_MSCCL_ATTRIBUTES = "name", "proto", "nchannels", "nchunksperloop", "ngpus", "coll", "inplace"
_OWN_ALLTOALL = {"alltoall": "ncclAllToAll"}
_BUILT_IN_SELECTOR = {"MSCCL_SCHEDULER": "/dev/null/none"}
"""No file can have this path, which keeps out a selector plug-in that would take averages too."""
_SAME_EVERYWHERE = {n: n for n in ("allreduce", "allgather", "alltoall", "broadcast", "reduce")}


class MscclTarget(Target, kw_only=True):
    """The limits, spellings and quirks of one runtime. No other module tests a target's name."""

    spellings: Mapping[str, str]
    """The `coll` attribute for each collective that the runtime has a name for."""
    other_spellings: frozenset[str]
    """Further values of `coll` that load."""
    uncalled: frozenset[str]
    """Values of `coll` that load, but that no ordinary call selects."""
    required_attributes: tuple[str, ...]
    max_channels: int
    """The number of channels on the GPUs that have the most."""
    piece_bytes: Mapping[str, int]
    """For each protocol, the bytes that a threadblock moves at once."""
    longest_reduce_run: Mapping[str, int]
    """For each protocol, the number of consecutive `re` steps that it sums correctly."""
    threads: Mapping[str, int]
    """A block's threads by default. A piece with fewer elements than that is small."""
    path_variable: str
    """The environment variable that names the folder, or the list of files, to load."""
    other_variables: Mapping[str, str] = {}
    """The further variables that must be set, with their values."""
    switch: str | None = None
    """The variable that turns schedules off when it is 0."""
    runs_fused_steps: bool = True
    """Whether `rcs`, `rrs`, `rrc` and `rrcs` have kernels."""
    max_bytes_inclusive: bool = True
    """Whether a call of exactly `maxBytes` selects the file. If so, 0 means no limit."""
    checks_declarations: bool = False
    """Whether the loader checks buffer sizes, the byte range and `nthreads`."""
    algo_comes_first: bool = True
    """Whether `algo` must be the first element of the file."""
    scratch_follows_max_bytes: bool = False
    """Whether it allocates the scratch for a call of `maxBytes` as soon as it starts."""
    needs_nccl_algo: bool = False
    """Whether it selects a file only if NCCL_ALGO names MSCCL."""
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
    alignment_bound_protocol: str | None = None
    """The protocol that returns wrong data for some chunks that are no multiple of 16 bytes."""
    loads_once_per_thread: bool = False
    """Whether a thread's later communicators reuse the files that its first one loaded."""
    unloads_on_destroy: bool = False
    """Whether destroying any communicator turns files off for the process."""
    has_32_bit_count: bool = False
    """Whether it tests a call's divisibility on a count that wraps at 32 bits."""

    @property
    def colls(self) -> list[str]:
        """Every value of `coll` that loads."""
        return [*self.spellings.values(), *sorted(self.other_spellings)]

    def selects(self, collective: str) -> bool:
        return collective in self.spellings and self.spellings[collective] not in self.uncalled

    def with_max_channels(self, channels: int | None) -> "MscclTarget":
        """This runtime in a job whose NCCL_MAX_NCHANNELS is `channels`."""
        return self.replace(channels=min(self.channels, channels or self.channels))

    def largest_size(self, max_bytes: int | None) -> int | None:
        """The largest call that the attribute `maxBytes` admits; None if it has no limit."""
        attribute = DEFAULT_MAX_BYTES if max_bytes is None else max_bytes
        return (attribute or None) if self.max_bytes_inclusive else attribute - 1

    def max_bytes_attribute(self, largest_size: int) -> int:
        """The value of `maxBytes` that admits calls up to `largest_size`."""
        return largest_size if self.max_bytes_inclusive else largest_size + 1

    def block_threads(self, protocol: str, nthreads: int) -> int:
        """A block's threads, given the attribute `nthreads` or 0."""
        if not self.checks_declarations or nthreads <= 0:
            return self.threads[protocol]
        return min(self.threads[protocol], nthreads + (32 if protocol == "Simple" else 0))

    def collective_named(self, coll: str) -> str | None:
        """The collective that `coll` stands for on this runtime."""
        return next((name for name, spelled in self.spellings.items() if spelled == coll), None)


MSCCL = MscclTarget(
    name="msccl",
    spellings=_SAME_EVERYWHERE | {"reduce_scatter": "reduce_scatter", "custom": "custom"},
    other_spellings=frozenset(),
    uncalled=frozenset(),
    required_attributes=_MSCCL_ATTRIBUTES,
    max_elements=MAX_ELEMENTS,
    max_steps=256,
    max_threadblocks=216,
    awaitable_threadblocks=128,
    channels=32,
    max_channels=32,
    piece_bytes={"Simple": 2097152, "LL": 32768, "LL128": 576000},
    longest_reduce_run={"Simple": 15, "LL": 17, "LL128": 17},
    threads={"Simple": 544, "LL": 512, "LL128": 640},
    library="microsoft/msccl",
    path_variable="MSCCL_XML_FILES",
    max_files=4,
    max_bytes_inclusive=False,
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
    has_32_bit_count=True,
)

AZURE = MscclTarget(
    name="azure",
    spellings=_SAME_EVERYWHERE
    | {"reduce_scatter": "reducescatter", "gather": "gather", "scatter": "scatter"}
    | {"sendrecv": "send", "alltoallv": "alltoallv"},
    other_spellings=frozenset({"recv"}),
    uncalled=frozenset({"gather", "scatter", "alltoallv"}),
    required_attributes=(*_MSCCL_ATTRIBUTES[1:], "outofplace", "minBytes", "maxBytes"),
    max_elements=MAX_ELEMENTS,
    max_steps=64,
    max_threadblocks=1024,
    awaitable_threadblocks=128,
    channels=32,
    max_channels=32,
    piece_bytes=MSCCL.piece_bytes,
    longest_reduce_run=MSCCL.longest_reduce_run,
    threads={"Simple": 544, "LL": 640, "LL128": 640},
    library="Azure/msccl-executor-nccl",
    path_variable="MSCCL_ALGO_DIR",
    other_variables=_BUILT_IN_SELECTOR,
    reads_folder=True,
    max_files=1024,
    both_placements=True,
    shares_scratch=True,
    switch="NCCL_MSCCL_ENABLE",
    newest_compute_capability=90,
    bypassed_by_pytorch=_OWN_ALLTOALL,
    unloads_on_destroy=True,
)

RCCL = AZURE.replace(
    name="rccl",
    uncalled=frozenset({"alltoallv"}),
    max_threadblocks=64,
    awaitable_threadblocks=64,
    max_channels=128,
    piece_bytes={"Simple": 2097152, "LL": 16384, "LL128": 50176},
    longest_reduce_run=dict.fromkeys(PROTOCOLS, 64),
    threads=dict.fromkeys(PROTOCOLS, 256),
    library="ROCm/rccl",
    other_variables=_BUILT_IN_SELECTOR | {"RCCL_MSCCL_FORCE_ENABLE": "1"},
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


def target_named(name: str) -> MscclTarget:
    if name not in TARGETS:
        raise bad_call("bad-argument", f"unknown target {name!r}; use {', '.join(TARGETS)}")
    return TARGETS[name]


class Pieces(NamedTuple):
    """The way in which a runtime cuts up the chunks of one call.

    Every threadblock repeats its program `iterations` times, each on a part of every chunk.
    """

    iterations: int
    chunk_bytes: int
    """A chunk's bytes in each iteration but the last."""
    last_chunk_bytes: int
    chunks_per_piece: int


def is_simple_chain(protocol: str, collective: str) -> bool:
    """Whether this is a broadcast or a reduce with the Simple protocol.

    Such calls use pieces of a quarter of the usual size, and give the network proxy the wrong
    number of slots.
    """
    return protocol == "Simple" and collective in ("broadcast", "reduce")


def cut_into_pieces(schedule: Schedule, target: MscclTarget, chunk_bytes: int) -> Pieces:
    payload = target.piece_bytes[schedule.protocol]
    iterations = max(1, -(-chunk_bytes // payload))
    last = chunk_bytes - (iterations - 1) * payload
    per_piece = min(MAX_COUNT, max(1, packed_bytes(schedule, target) // max(1, chunk_bytes)))
    return Pieces(iterations, min(chunk_bytes, payload), last, per_piece)


def packed_bytes(schedule: Schedule, target: MscclTarget) -> int:
    """The bytes up to which several chunks travel as one piece."""
    payload = target.piece_bytes[schedule.protocol]
    return payload // 4 if is_simple_chain(schedule.protocol, schedule.coll) else payload


def collective_name(coll: str) -> str:
    """The collective that `coll` stands for on any runtime; `custom` if its result is not known."""
    names = (target.collective_named(coll) for target in TARGETS.values())
    return "sendrecv" if coll == "recv" else next(filter(None, names), "custom")


def placements(schedule: Schedule, target: MscclTarget) -> list[bool]:
    """For each kind of call that selects the file, whether it is in place."""
    if schedule.coll == "alltoall" and not target.inplace_alltoall:
        return [False]
    if collective_name(schedule.coll) == "sendrecv":
        return [False]
    if not target.both_placements or not (schedule.inplace or schedule.outofplace):
        return [schedule.inplace]
    return claimed_placements(schedule)


def claimed_placements(schedule: Schedule) -> list[bool]:
    """For each kind of call that the file's header admits, whether it is in place."""
    claims = (False, schedule.outofplace), (True, schedule.inplace)
    return [inplace for inplace, is_claimed in claims if is_claimed]


def why_not_selected(
    schedule: Schedule,
    target: MscclTarget,
    size: int,
    element_bytes: int,
    inplace: bool | None = None,
) -> str | None:
    """Why a call of the file's own collective and ranks would not select it; None if it would.

    `size` is in bytes, as nccl-tests prints it; but for gather and scatter, one rank's block.
    Without `inplace`, the call may be in place or out of place.
    """
    largest = target.largest_size(schedule.max_bytes)
    if size < schedule.min_bytes:
        return f"below the file's least size, {format_size(schedule.min_bytes)}"
    if largest is not None and size > largest:
        return f"above the file's largest size, {format_size(max(0, largest))}"
    in_bytes = collective_name(schedule.coll) in target.counted_in_bytes
    unit, noun = (1, "bytes") if in_bytes else (element_bytes, "elements")
    if size % (unit * schedule.chunks_per_loop):
        return f"its {noun} do not divide into {schedule.chunks_per_loop} chunks"
    if target.has_32_bit_count and _as_int32(size // unit) % schedule.chunks_per_loop:
        return f"{target.name} counts its {noun} in 32 bits, and that count does not divide"
    if inplace is not None and inplace not in placements(schedule, target):
        return f"the file does not serve calls {'in' if inplace else 'out of'} place"
    return None


def _as_int32(count: int) -> int:
    return (count + (1 << 31)) % (1 << 32) - (1 << 31)
