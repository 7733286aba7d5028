"""Plan JSON as MSCCL++'s loader reads it, with the limits that the loader does not check."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

Json = Mapping[str, Any]
# "head" is the source after 0.10, which cuts a span with fewer units than slices correctly.
Release = Literal["0.9", "0.10", "head"]

INPUT, OUTPUT, SCRATCH = range(3)
BUFFER_TYPES = {"i": INPUT, "o": OUTPUT, "s": SCRATCH}
CHANNEL_TYPES = "memory", "port", "switch", "none"
OPERATIONS = {
    *("nop", "barrier", "signal", "wait", "rlxsignal", "rlxwait", "sem_release", "sem_acquire"),
    *("copy", "put", "pws", "pwsf", "flush", "get", "re", "res", "rre", "rres", "pipeline"),
    *("ppkt", "cpkt", "upkt", "rppkt", "repkt", "respkt", "recpkt", "recspkt"),
    *("glres", "gstore", "gstorepkt"),
}
NEW_IN_0_10 = {"gstore", "gstorepkt"}

MAX_OPERATIONS = 64
MAX_TABLE_ENTRIES = 16
MAX_CHANNEL_IDS = 8
MAX_SPANS = 10
MAX_SEMAPHORE_IDS = 16
MAX_THREADS = 1024
BARRIERS = 16
DIVIDED_SCRATCH_BYTES = 64 << 20


class Fault(Exception):
    """What ends a run early: its kind, as an Outcome names it, and a sentence."""

    def __init__(self, kind: Literal["refused", "crash", "hang", "wrong"], detail: str) -> None:
        super().__init__(detail)
        self.kind = kind


class Span(NamedTuple):
    """A range of chunks, as an operation names it."""

    # A buffer type or a position in a table. The kernel keeps either in the same byte, so the
    # operation alone decides which it is taken for.
    reference: int
    buffer: int | None
    is_local: bool
    first_chunk: int
    chunks: int


class Channel(NamedTuple):
    """One end of a channel: the `ordinal`-th of its type from this rank to `peer`."""

    peer: int
    ordinal: int


class Group(NamedTuple):
    """A switch channel: the `ordinal`-th that this rank lists for these ranks."""

    ranks: tuple[int, ...]
    ordinal: int
    buffer: int


class RemoteBuffer(NamedTuple):
    """A peer's input, output or scratch."""

    rank: int
    buffer: int


@dataclass
class Operation:
    """An operation whose spans still count chunks."""

    name: str
    place: str
    channel_type: str
    channel_ids: list[int]
    semaphore_ids: list[int]
    sources: list[Span]
    destinations: list[Span]
    slice_index: int
    slices: int
    barrier_id: int
    barrier_blocks: int
    unit_bytes: int
    pipeline_chunks: int
    body: list["Operation"]


class Threadblock:
    """A block's private tables and its operations."""

    def __init__(self, source: Json, gpu: "Gpu", place: str, release: Release) -> None:
        self.place = place
        self.release = release
        self.channels: dict[str, list[Channel]] = {"memory": [], "port": []}
        self.groups: list[Group] = []
        self.remote_buffers: dict[str, list[RemoteBuffer]] = {"memory": [], "port": []}
        for table in source["channels"]:
            kind = _channel_type(table["channel_type"])
            for number in _integers(table["channel_ids"]):
                if kind == "switch":
                    self.groups.append(entry(gpu.groups, number, place, "switch channel"))
                elif kind != "none":
                    self.channels[kind].append(entry(gpu.channels[kind], number, place, "channel"))
        for table in source.get("remote_buffer_refs", []):
            kind = _channel_type(table["access_channel_type"])
            if kind in self.remote_buffers:
                for number in _integers(table["remote_buffer_ids"]):
                    self.remote_buffers[kind].append(gpu.remote_buffer(number, kind, place))
        _limit(len(self.groups), MAX_TABLE_ENTRIES, place, "switch channels")
        for kind in "memory", "port":
            _limit(len(self.channels[kind]), MAX_TABLE_ENTRIES, place, f"{kind} channels")
            _limit(len(self.remote_buffers[kind]), MAX_TABLE_ENTRIES, place, f"{kind} buffers")

        self.operations = [
            self._operation(operation, f"{place} operation {position}")
            for position, operation in enumerate(source["ops"])
        ]
        if (count := len(list(self.flattened()))) > MAX_OPERATIONS:
            raise Fault("refused", f"{place} has {count} operations")

    def flattened(self) -> Iterator[Operation]:
        for operation in self.operations:
            yield operation
            yield from operation.body

    def _operation(self, source: Json, place: str) -> Operation:
        name = source["name"]
        if name not in OPERATIONS or (self.release == "0.9" and name in NEW_IN_0_10):
            raise Fault("refused", f"{place} has the unknown name {name!r}")
        place = f"{place} ({name})"
        kind = _channel_type(source.get("channel_type", "none"))
        slicing = source.get("tbg_info", {"tb_id": 0, "tbg_size": 1})
        operation = Operation(
            name=name,
            place=place,
            channel_type=kind,
            channel_ids=_integers(source.get("channel_ids", [])),
            semaphore_ids=_integers(source.get("semaphore_ids", [])),
            sources=[self._span(span, kind, place) for span in source.get("src_buff", [])],
            destinations=[self._span(span, kind, place) for span in source.get("dst_buff", [])],
            slice_index=_integer(slicing["tb_id"]),
            slices=_integer(slicing["tbg_size"]),
            barrier_id=_integer(source.get("barrier_id", 0)),
            barrier_blocks=_integer(source.get("num_threadblocks", 0)),
            unit_bytes=0,
            pipeline_chunks=0,
            body=[],
        )
        if name == "pipeline":
            operation.unit_bytes = _integer(source["iter_context"]["unit_size"])
            operation.pipeline_chunks = _integer(source["iter_context"]["num_chunks"])
            if operation.unit_bytes <= 0:
                raise Fault("refused", f"{place} has no positive unit size")
            for position, inner in enumerate(source["ops"]):
                if inner["name"] == "pipeline":
                    raise Fault("crash", f"{place} holds another pipeline")
                operation.body.append(self._operation(inner, f"{place} {position}"))
        if operation.slices <= 0:
            raise Fault("refused", f"{place} has no positive tbg_size")
        if not 0 <= operation.barrier_id < BARRIERS:
            raise Fault("crash", f"{place} uses barrier {operation.barrier_id}")
        _limit(len(operation.channel_ids), MAX_CHANNEL_IDS, place, "channels")
        _limit(len(operation.semaphore_ids), MAX_SEMAPHORE_IDS, place, "semaphores")
        _limit(len(operation.sources), MAX_SPANS, place, "sources")
        _limit(len(operation.destinations), MAX_SPANS, place, "destinations")
        return operation

    def _span(self, source: Json, channel_type: str, place: str) -> Span:
        extent = _integer(source["index"]), _integer(source["size"])
        if "switch_channel_id" in source:
            position = _integer(source["switch_channel_id"])
            group = entry(self.groups, position, place, "switch channel")
            return Span(position, group.buffer, False, *extent)
        if "buffer_id" in source:
            if channel_type not in self.remote_buffers:
                raise Fault("refused", f"{place} has a remote span and no channel type for it")
            position = _integer(source["buffer_id"])
            remote = entry(self.remote_buffers[channel_type], position, place, "remote buffer")
            return Span(position, remote.buffer, False, *extent)
        if "type" in source:
            buffer = BUFFER_TYPES[source["type"]]
            return Span(buffer, buffer, True, *extent)
        return Span(0, None, True, *extent)


class Gpu:
    """One rank's part of a plan."""

    def __init__(self, source: Json, rank: int, release: Release) -> None:
        if source["id"] != rank:
            raise Fault("refused", f"entry {rank} of gpus has the id {source['id']}")
        self.input_chunks = _integer(source["input_chunks"])
        self.output_chunks = _integer(source["output_chunks"])
        self.scratch_chunks = _integer(source["scratch_chunks"])
        if self.input_chunks <= 0 or self.output_chunks <= 0:
            raise Fault("refused", f"the loader divides by a chunk count of 0 on rank {rank}")
        self.semaphores = [_integer(each["init_value"]) for each in source.get("semaphores", [])]
        self._read_channels(source["channels"])
        self.remote_buffers = [
            (
                RemoteBuffer(_integer(each["rank"]), BUFFER_TYPES[each["type"]]),
                [_channel_type(kind) for kind in each["access_channel_types"]],
            )
            for each in source["remote_buffers"]
        ]
        self.threadblocks = []
        for position, block in enumerate(source["threadblocks"]):
            place = f"rank {rank} block {position}"
            if block["id"] != position:
                raise Fault("crash", f"{place} has the id {block['id']}")
            self.threadblocks.append(Threadblock(block, self, place, release))

    def _read_channels(self, entries: list[Json]) -> None:
        self.channels: dict[str, list[Channel]] = {"memory": [], "port": [], "none": []}
        self.groups: list[Group] = []
        listed: Counter[object] = Counter()
        for each in entries:
            kind = _channel_type(each["channel_type"])
            if kind == "switch":
                buffer = BUFFER_TYPES[each["buffer_type"]]
                for group in each["rank_groups"]:
                    _integer(group["size"])
                    ranks = tuple(_integers(group["ranks"]))
                    self.groups.append(Group(ranks, listed[ranks], buffer))
                    listed[ranks] += 1
            else:
                for peer in _integers(each["connected_to"]):
                    self.channels[kind].append(Channel(peer, listed[kind, peer]))
                    listed[kind, peer] += 1

    def remote_buffer(self, number: int, channel_type: str, place: str) -> RemoteBuffer:
        remote, access = entry(self.remote_buffers, number, place, "remote buffer")
        if channel_type not in access:
            raise Fault("crash", f"{place}: remote buffer {number} has no {channel_type} access")
        return remote

    def peers(self, channel_type: str) -> set[int]:
        """The ranks that set-up must reach through this type of channel."""
        connected = {channel.peer for channel in self.channels[channel_type]}
        mapped = {remote.rank for remote, access in self.remote_buffers if channel_type in access}
        return connected | mapped


class Plan:
    """A plan for all ranks. Raises a Fault if any of them cannot load it."""

    def __init__(self, source: Json, release: Release = "0.10") -> None:
        try:
            self._read(source, release)
        except (AttributeError, KeyError, TypeError) as error:
            raise Fault("refused", f"a field is missing or malformed: {error!r}") from error
        if not self.gpus:
            raise Fault("refused", "the plan has no GPUs")
        if self.alignment <= 0:
            raise Fault("refused", "the loader divides by an alignment of 0")
        if not 0 < self.threads <= MAX_THREADS:
            raise Fault("crash", f"a block cannot have {self.threads} threads")

    def _read(self, source: Json, release: Release) -> None:
        self.release = release
        self.name = _typed(source["name"], str)
        self.collective = _typed(source["collective"], str)
        self.doubles_for_flags = _typed(source["protocol"], str) == "LL"
        self.in_place = _typed(source["inplace"], bool)
        self.reuses_resources = _typed(source.get("reuse_resources", False), bool)
        self.double_scratch = _typed(source.get("use_double_scratch_buffer", False), bool)
        self.threads = _integer(source.get("num_threads_per_block", MAX_THREADS))
        self.alignment = _integer(source.get("buffer_alignment", 16))
        # The minimum passes through a signed 32-bit integer.
        signed = (_integer(source.get("min_message_size", 0)) + 2**31) % 2**32 - 2**31
        self.min_size = signed % 2**64
        self.max_size = _integer(source.get("max_message_size", -1)) % 2**64
        self.gpus = [Gpu(gpu, rank, release) for rank, gpu in enumerate(source["gpus"])]

    def operations(self) -> Iterator[Operation]:
        for gpu in self.gpus:
            for block in gpu.threadblocks:
                yield from block.flattened()

    @property
    def message_chunks(self) -> int:
        """The chunks in the buffer to which the size range applies."""
        gpu = self.gpus[0]
        return gpu.output_chunks if self.collective == "allgather" else gpu.input_chunks

    def chunk_bytes(self, rank: int, input_bytes: int, output_bytes: int) -> int:
        gpu = self.gpus[rank]
        for size, chunks in (input_bytes, gpu.input_chunks), (output_bytes, gpu.output_chunks):
            if size % (self.alignment * chunks):
                raise Fault("refused", f"{size} bytes do not make {chunks} aligned chunks")
        size = output_bytes if self.collective == "allgather" else input_bytes
        if not self.min_size <= size <= self.max_size:
            raise Fault("refused", f"{size} bytes are outside the plan's range")
        if input_bytes // gpu.input_chunks != output_bytes // gpu.output_chunks:
            raise Fault("refused", f"input and output chunks differ in size on rank {rank}")
        return input_bytes // gpu.input_chunks

    def scratch_bytes(self, rank: int, input_allocation_bytes: int) -> int:
        """The size of a context's own scratch, without reuse_resources."""
        gpu = self.gpus[rank]
        chunk = divide_up(min(input_allocation_bytes, self.max_size), gpu.input_chunks)
        size = chunk * gpu.scratch_chunks
        if self.doubles_for_flags:
            size *= 2
        if self.double_scratch:
            size *= 2
        return self._aligned(size)

    @property
    def divided_bytes(self) -> int:
        """How much of the shared scratch is divided among the scratch chunks."""
        return DIVIDED_SCRATCH_BYTES // 2 if self.double_scratch else DIVIDED_SCRATCH_BYTES

    def share_bytes(self, rank: int) -> int:
        """One scratch chunk's share of the shared scratch."""
        chunks = self.gpus[rank].scratch_chunks
        return self._aligned(divide_up(self.divided_bytes, chunks)) if chunks else 0

    def _aligned(self, size: int) -> int:
        return divide_up(size, self.alignment) * self.alignment


def divide_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


Entry = TypeVar("Entry")


def entry(table: Sequence[Entry], position: int, place: str, what: str) -> Entry:
    """Looks in a table that the executor would read past without noticing."""
    if not 0 <= position < len(table):
        raise Fault("crash", f"{place} names {what} {position}, of {len(table)}")
    return table[position]


def _limit(count: int, maximum: int, place: str, what: str) -> None:
    if count > maximum:
        raise Fault("crash", f"{place} has {count} {what}, and the maximum is {maximum}")


def _typed(value: object, kind: type[Entry]) -> Entry:
    if not isinstance(value, kind):
        raise TypeError(f"{value!r} is no {kind.__name__}")
    return value


def _integer(value: object) -> int:
    return _typed(value, int)


def _integers(values: list[object]) -> list[int]:
    return [_integer(value) for value in values]


def _channel_type(name: str) -> str:
    if name not in CHANNEL_TYPES:
        raise Fault("refused", f"the channel type {name!r} is unknown")
    return name
