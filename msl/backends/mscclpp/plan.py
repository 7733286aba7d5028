"""An execution plan as the executor's loader understands it.

The file refers to channels and remote buffers through two levels of tables. Here those are
resolved: a span names the ranks that it lies on, and an operation names the counters that it uses.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from msl.backends.findings import Finding
from msl.backends.mscclpp import limits
from msl.diagnostics import Diagnostic, Site
from msl.support.json_text import JsonPath

MEMORY, PORT, SWITCH, SEMAPHORE = "memory", "port", "switch", "semaphore"
LOCAL, REMOTE = "local", "remote"


class Span(NamedTuple):
    """Consecutive chunks of one buffer."""

    place: str
    """LOCAL, REMOTE or SWITCH."""
    ranks: tuple[int, ...]
    """The operation's own rank, a peer, or the members of a switch group."""
    buffer: int
    first_chunk: int
    chunks: int
    buffer_id: int | None = None
    """For a remote span, its position in the threadblock's table."""


class SyncCounter(NamedTuple):
    """One direction of a channel, or a semaphore: `sender` raises it and `receiver` waits on it."""

    kind: str
    """MEMORY, PORT or SEMAPHORE."""
    sender: int
    receiver: int
    number: int
    """Among the channels of this kind between the two ranks, or among the GPU's semaphores."""

    def __str__(self) -> str:
        if self.kind == SEMAPHORE:
            return f"semaphore {self.number} of rank {self.sender}"
        return f"{self.kind} channel {self.number} from rank {self.sender} to rank {self.receiver}"


class SwitchGroup(NamedTuple):
    """A buffer that the switch reduces over, or multicasts to, on all of `ranks`."""

    buffer: int
    ranks: tuple[int, ...]


class Role(NamedTuple):
    """The kind of span that the kernel expects in one position of an operation."""

    place: str
    holds_packets: bool


PLAIN, LOCAL_PACKETS = Role(LOCAL, False), Role(LOCAL, True)
_REMOTE_PLAIN, _REMOTE_PACKETS = Role(REMOTE, False), Role(REMOTE, True)


class SpanRoles(NamedTuple):
    """The roles of an operation's sources, or of its destinations.

    The first spans have the `required` roles, and any others have the role `rest`. If that is None,
    the kernel ignores the others.
    """

    required: tuple[Role, ...]
    rest: Role | None = None

    def roles(self, count: int) -> tuple[Role, ...]:
        if self.rest is None:
            return self.required
        return self.required + (self.rest,) * (count - len(self.required))


_PLAIN = SpanRoles((PLAIN,))
_PACKETS = SpanRoles((LOCAL_PACKETS,))
_ALL_PLAIN = SpanRoles((), PLAIN)
_ALL_REMOTE = SpanRoles((), _REMOTE_PLAIN)
_ALL_REMOTE_PACKETS = SpanRoles((), _REMOTE_PACKETS)
_PLAIN_SUM = SpanRoles((PLAIN,), PLAIN)
_PACKET_SUM = SpanRoles((PLAIN,), LOCAL_PACKETS)
_PLAIN_AND_REMOTE = SpanRoles((PLAIN,), _REMOTE_PLAIN)
_SWITCH = SpanRoles((Role(SWITCH, False),))

DATA_OPERATIONS: dict[str, tuple[SpanRoles, SpanRoles]] = {
    "copy": (_PLAIN, _PLAIN),
    "put": (_ALL_PLAIN, _ALL_REMOTE),
    "pws": (_ALL_PLAIN, _ALL_REMOTE),
    "pwsf": (_ALL_PLAIN, _ALL_REMOTE),
    "get": (_ALL_REMOTE, _ALL_PLAIN),
    "re": (_PLAIN_SUM, _PLAIN),
    "res": (_PLAIN_SUM, _PLAIN_AND_REMOTE),
    "rre": (_PLAIN_AND_REMOTE, _PLAIN),
    "rres": (_PLAIN_AND_REMOTE, _PLAIN_AND_REMOTE),
    "glres": (_SWITCH, _SWITCH),
    "gstore": (_PLAIN, _SWITCH),
    "ppkt": (_ALL_PLAIN, _ALL_REMOTE_PACKETS),
    "cpkt": (_PLAIN, _PACKETS),
    "upkt": (_PACKETS, _PLAIN),
    "rppkt": (_PACKETS, _ALL_REMOTE_PACKETS),
    "repkt": (_PACKET_SUM, _PLAIN),
    "respkt": (_PACKET_SUM, SpanRoles((PLAIN,), _REMOTE_PACKETS)),
    "recpkt": (_PACKET_SUM, SpanRoles((PLAIN, LOCAL_PACKETS))),
    "recspkt": (_PACKET_SUM, SpanRoles((PLAIN, LOCAL_PACKETS), _REMOTE_PACKETS)),
    "gstorepkt": (_PACKETS, SpanRoles((Role(SWITCH, True),))),
}
"""The sources and destinations of each. A `ppkt` on a port differs: its sources are packets."""

PUTS = frozenset({"put", "pws", "pwsf"})
PORT_TRANSFERS = PUTS | {"ppkt", "rppkt"}
PACKET_OPERATIONS = frozenset(name for name in DATA_OPERATIONS if name.endswith("pkt"))
PACKET_SUMS = frozenset({"repkt", "respkt", "recpkt", "recspkt"})
SIGNALS = frozenset({"signal", "rlxsignal", "sem_release"})
WAITS = frozenset({"wait", "rlxwait", "sem_acquire"})
OPERATION_NAMES = frozenset(
    {*DATA_OPERATIONS, *SIGNALS, *WAITS, "nop", "barrier", "flush", "pipeline"}
)


@dataclass(slots=True, eq=False)
class Operation:
    """One entry of a threadblock's `ops`, or of a pipeline's."""

    name: str
    rank: int
    threadblock: int
    position: int
    """In the threadblock, counting a pipeline's header and then its body."""
    path: JsonPath
    channel_type: str = "none"
    counters: tuple[SyncCounter, ...] = ()
    """What thread j raises or waits on. A port request names its channel's outgoing counter."""
    sources: tuple[Span, ...] = ()
    destinations: tuple[Span, ...] = ()
    source_roles: tuple[Role, ...] = ()
    destination_roles: tuple[Role, ...] = ()
    """The roles of the spans that the kernel uses, which are the first of each list."""
    operands: tuple[tuple[Span, Role], ...] = ()
    """Those sources and then those destinations, each with its role."""
    slice_index: int = 0
    slice_count: int = 1
    barrier_id: int = 0
    barrier_size: int = 0
    unit_size: int = 0
    pipeline_chunks: int = 0
    body: tuple["Operation", ...] = ()
    is_repeated: bool = False
    """Whether it is in a pipeline's body."""

    def repeated_in(self, threadblock: int, path: JsonPath, slice_index: int) -> "Operation":
        """A copy, with the same spans, for another threadblock of its rank. It is no pipeline."""
        return Operation(
            self.name,
            self.rank,
            threadblock,
            self.position,
            path,
            self.channel_type,
            self.counters,
            self.sources,
            self.destinations,
            self.source_roles,
            self.destination_roles,
            self.operands,
            slice_index,
            self.slice_count,
            self.barrier_id,
            self.barrier_size,
        )

    @property
    def is_port_transfer(self) -> bool:
        return self.channel_type == PORT and self.name in PORT_TRANSFERS

    @property
    def raises_counters(self) -> bool:
        return self.name in SIGNALS or (self.channel_type == PORT and self.name in ("pws", "pwsf"))

    def __str__(self) -> str:
        place = f"rank {self.rank}, threadblock {self.threadblock}, operation {self.position}"
        return f"`{self.name}` ({place})"


@dataclass(slots=True, eq=False)
class Threadblock:
    """A list of operations that one block of the kernel runs in order."""

    rank: int
    id: int
    operations: list[Operation]

    def flattened(self) -> Iterator[Operation]:
        """The operations as the loader lays them out: each pipeline's body follows its header."""
        for operation in self.operations:
            yield operation
            yield from operation.body


@dataclass(slots=True, eq=False)
class Gpu:
    """One rank's part of a plan."""

    rank: int
    chunks: tuple[int, int, int]
    """In the input, the output and scratch."""
    switch_groups: list[SwitchGroup]
    semaphores: list[int]
    """Their initial values."""
    threadblocks: list[Threadblock] = field(default_factory=list)


@dataclass(eq=False)
class ExecutionPlan:
    """A plan for all ranks. If there are `faults`, the parts that they concern are missing."""

    file: str
    line_of: Callable[[JsonPath], int]
    name: str = ""
    collective: str = ""
    protocol: str = "Simple"
    inplace: bool = False
    threads: int = limits.MAX_THREADS
    alignment: int = limits.VECTOR_BYTES
    min_message_size: int = 0
    max_message_size: int = limits.MAX_MESSAGE_SIZE
    double_scratch: bool = False
    reuse_resources: bool = False
    gpus: list[Gpu] = field(default_factory=list)
    faults: list[Finding] = field(default_factory=list)
    """What the reader could not make sense of, as `load` errors."""

    @property
    def ranks(self) -> int:
        return len(self.gpus)

    @cached_property
    def threadblocks(self) -> list[Threadblock]:
        return [threadblock for gpu in self.gpus for threadblock in gpu.threadblocks]

    @cached_property
    def operations(self) -> list[Operation]:
        """Of all threadblocks, the bodies of pipelines included."""
        return [operation for block in self.threadblocks for operation in block.flattened()]

    @cached_property
    def unlike_data_operations(self) -> list[Operation]:
        """Those that move data, less most repeats of one by other threadblocks of its rank."""
        first: dict[Hashable, Operation] = {}
        for op in self.operations:
            if op.operands:  # a copy from `repeated_in` has the same tuple
                first.setdefault((id(op.operands), op.slice_count, op.is_repeated), op)
        return list(first.values())

    @cached_property
    def pipelines(self) -> list[Operation]:
        return [operation for operation in self.operations if operation.name == "pipeline"]

    @cached_property
    def uses_packets(self) -> bool:
        return any(operation.name in PACKET_OPERATIONS for operation in self.operations)

    @cached_property
    def shared_counters(self) -> set[SyncCounter]:
        """Those that several threadblocks wait on."""
        waiter: dict[SyncCounter, int] = {}
        return {
            counter
            for operation in self.operations
            if operation.name in WAITS
            for counter in operation.counters
            if waiter.setdefault(counter, operation.threadblock) != operation.threadblock
        }

    @cached_property
    def memory_peers(self) -> set[tuple[int, int]]:
        """The pairs of ranks that must be in one node, because they use memory channels."""
        pairs = {
            (counter.sender, counter.receiver)
            for operation in self.operations
            if operation.channel_type == MEMORY
            for counter in operation.counters
        }
        pairs |= {
            (operation.rank, span.ranks[0])
            for operation in self.unlike_data_operations
            if operation.channel_type == MEMORY
            for span, _ in operation.operands
        }
        return {(one, other) for one, other in pairs if one != other}

    @cached_property
    def units_to_fill_slices(self) -> int:
        """The alignment units that a chunk needs for no `tbg_info` slice to be empty."""
        units = (
            -(-operation.slice_count // span.chunks)
            for operation in self.unlike_data_operations
            for span, _ in operation.operands
            if span.chunks
        )
        return max(units, default=1)

    def message_chunks(self, rank: int = 0) -> int:
        """The chunks of the buffer that the size range applies to."""
        inputs, outputs, _ = self.gpus[rank].chunks
        return outputs if self.collective == "allgather" else inputs

    def initial_count(self, counter: SyncCounter) -> int:
        if counter.kind != SEMAPHORE:
            return 0
        return self.gpus[counter.sender].semaphores[counter.number]

    def site(self, place: Operation | JsonPath) -> Site:
        path = (*place.path, "name") if isinstance(place, Operation) else place
        return Site(self.file, self.line_of(path))

    def error(
        self,
        code: str,
        message: str,
        place: Operation | JsonPath,
        *related: tuple[Operation, str],
    ) -> Finding:
        """An error at the line of `place`, with a note at the line of each related operation."""
        notes = tuple((self.site(operation), text) for operation, text in related)
        named = [operation for operation, _ in related]
        if isinstance(place, Operation) and place not in named:
            named.append(place)
        # Until the plan is lowered to a Dataflow, `steps` are positions in `operations`.
        steps = tuple(self._positions[operation] for operation in named)
        return Finding(Diagnostic(code, message, self.site(place), notes=notes), steps)

    @cached_property
    def _positions(self) -> dict[Operation, int]:
        return {operation: position for position, operation in enumerate(self.operations)}
