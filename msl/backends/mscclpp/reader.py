"""JSON text to an ExecutionPlan.

Text that is not a plan at all raises. A field that the loader would reject or misread, or an
operand that the kernel would take for something else, becomes one of the plan's `faults`, and
reading goes on with the next operation, threadblock or GPU.
"""

import json
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple, TypeVar

from msl.backends.mscclpp import limits
from msl.backends.mscclpp.plan import (
    DATA_OPERATIONS,
    LOCAL,
    LOCAL_PACKETS,
    MEMORY,
    OPERATION_NAMES,
    PORT,
    PORT_TRANSFERS,
    PUTS,
    REMOTE,
    SEMAPHORE,
    SIGNALS,
    SWITCH,
    WAITS,
    ExecutionPlan,
    Gpu,
    Operation,
    Role,
    Span,
    SpanRoles,
    SwitchGroup,
    SyncCounter,
    Threadblock,
)
from msl.diagnostics import file_error, plural
from msl.ir.collectives import INPUT, OUTPUT, SCRATCH
from msl.support.garbage import collector_paused
from msl.support.json_text import JsonPath, JsonText
from msl.support.units import MAX_RANKS

_MAX_FAULTS = 20
_MAX_INT = (1 << 31) - 1
_BUFFERS = {"i": INPUT, "o": OUTPUT, "s": SCRATCH}
_CHANNEL_TYPES = MEMORY, PORT, SWITCH, "none"
_TYPE_NAMES = {dict: "an object", list: "a list", str: "a string", bool: "true or false"}
_SPAN_KEYS = {LOCAL: "type", REMOTE: "buffer_id", SWITCH: "switch_channel_id"}
_MISSING = object()
_NOP = {"name": "nop"}

_OVERLAID_FIELDS = {
    "barrier_id": ("barrier",),
    "num_threadblocks": ("barrier",),
    "semaphore_ids": ("sem_acquire", "sem_release"),
    "iter_context": ("pipeline",),
}
"""The loader keeps these in a union with the spans and channels, whatever the operation is."""
_OVERLAID_KEYS = frozenset(_OVERLAID_FIELDS)

_T = TypeVar("_T")


@collector_paused()
def read_plan(data: bytes, file: str) -> ExecutionPlan:
    """The plan in `data`; `file` names it in findings."""
    text = JsonText(data, file)
    if problem := _why_no_plan(text.value):
        raise file_error("not-plan", problem, file, text.line_of(("gpus",)))
    plan = ExecutionPlan(file, text.line_of)
    # `==` takes true for 1, so it can compare operations only if all booleans are the header's.
    booleans = sum(type(value) is bool for value in text.value.values())
    can_compare = data.count(b"true") + data.count(b"false") == booleans
    _PlanReader(plan, len(text.value["gpus"]), can_compare).read(_Fields(text.value, ()))
    del text.value  # the plan keeps `text` for its lines, and the parsed document is far larger
    return plan


def _why_no_plan(document: Any) -> str | None:
    gpus = document.get("gpus") if isinstance(document, dict) else None
    if not isinstance(gpus, list):
        return "this JSON is not an execution plan, which is an object with a list `gpus`"
    if not 1 <= len(gpus) <= MAX_RANKS:
        return f"`gpus` has {len(gpus):,} entries, and must have from 1 to {MAX_RANKS:,}"
    if isinstance(gpus[0], dict) and "inputChunks" in gpus[0]:
        return "this plan has the format of MSCCL++ 0.7 and earlier, which 0.8 replaced"
    return None


class _FieldError(Exception):
    """A value that cannot be used, with its place in the document."""

    def __init__(self, path: JsonPath, problem: str) -> None:
        super().__init__(path, problem)
        self.path = path
        self.problem = problem

    def __str__(self) -> str:
        name = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in self.path)
        return f"`{name.removeprefix('.')}` {self.problem}"


def _unexpected(path: JsonPath, value: Any, wanted: str) -> _FieldError:
    if value is _MISSING:
        return _FieldError(path, f"is missing; it must be {wanted}")
    shown = _TYPE_NAMES[type(value)] if isinstance(value, dict | list) else json.dumps(value)
    if len(shown) > 40:
        shown = shown[:40] + "..."
    return _FieldError(path, f"must be {wanted}, not {shown}")


class _Fields:
    """A JSON object, or a list by its positions, whose members are checked as they are taken."""

    __slots__ = "members", "path"

    def __init__(self, members: Any, path: JsonPath) -> None:
        if type(members) is not dict:
            raise _unexpected(path, members, "an object")
        self.members: dict[str | int, Any] = members
        self.path = path

    def integer(
        self, key: str | int, minimum: int = 0, maximum: int = _MAX_INT, default: Any = _MISSING
    ) -> int:
        value = self.members.get(key, default)
        if type(value) is int and minimum <= value <= maximum:
            return value
        if type(value) is float and value.is_integer() and minimum <= value <= maximum:
            return int(value)
        wanted = str(minimum)
        if minimum != maximum:
            wanted = f"an integer from {minimum:,} to {maximum:,}"
        raise _unexpected((*self.path, key), value, wanted)

    def typed(self, key: str, kind: type[_T], default: Any = _MISSING) -> _T:
        value = self.members.get(key, default)
        if isinstance(value, kind):
            return value
        raise _unexpected((*self.path, key), value, _TYPE_NAMES[kind])

    def choice(self, key: str | int, choices: Collection[str], default: Any = _MISSING) -> str:
        value = self.members.get(key, default)
        if type(value) is str and value in choices:
            return value
        raise _unexpected((*self.path, key), value, "one of " + ", ".join(sorted(choices)))

    def entry(self, key: str | int, table: Sequence[_T], table_name: str) -> _T:
        """The entry of `table` at the position that the member gives."""
        position = self.integer(key)
        if position >= len(table):
            problem = f"is {position:,}, but there are only {len(table):,} {table_name}"
            raise _FieldError((*self.path, key), problem)
        return table[position]

    def child(self, key: str | int) -> "_Fields":
        return _Fields(self.members.get(key, _MISSING), (*self.path, key))

    def listed(self, key: str, maximum: int = _MAX_INT, required: bool = True) -> list[Any]:
        value = self.members.get(key, _MISSING if required else None)
        if value is None:  # the loader iterates over null as over an empty list
            return []
        if type(value) is not list:
            raise _unexpected((*self.path, key), value, "a list")
        if len(value) > maximum:
            problem = f"has {len(value):,} entries, and the executor has room for {maximum}"
            raise _FieldError((*self.path, key), problem)
        return value

    def items(self, key: str, maximum: int = _MAX_INT, required: bool = True) -> "_Fields":
        return _Fields(dict(enumerate(self.listed(key, maximum, required))), (*self.path, key))

    def objects(self, key: str, maximum: int = _MAX_INT, required: bool = True) -> list["_Fields"]:
        values = self.listed(key, maximum, required)
        return [_Fields(value, (*self.path, key, index)) for index, value in enumerate(values)]

    def entries(
        self, key: str, table: Sequence[_T], table_name: str, maximum: int = _MAX_INT
    ) -> list[_T]:
        """The entries of `table` at the positions that the member lists."""
        found = []
        for position in self.listed(key, maximum):
            if type(position) is not int or not 0 <= position < len(table):
                items = self.items(key)
                return [items.entry(index, table, table_name) for index in items.members]
            found.append(table[position])
        return found


class _RemoteBuffer(NamedTuple):
    """A peer's buffer, and the types of channel that may reach it."""

    rank: int
    buffer: int
    channel_types: frozenset[str]


class _LookupTables(NamedTuple):
    """The lists into which a GPU, or one of its threadblocks, refers by position."""

    channels: dict[str, list[SyncCounter]]
    switch_groups: list[SwitchGroup]
    remote_buffers: dict[str, list[_RemoteBuffer]]
    semaphores: list[SyncCounter]


class _Model(NamedTuple):
    """A threadblock that has no fault and no pipeline, of which the next may be an instance."""

    members: dict[str | int, Any]
    tables: _LookupTables
    operations: list[Operation]


class _TooManyFaultsError(Exception):
    """The exception that ends the reading of a file once it has `_MAX_FAULTS` faults."""


class _PlanReader:
    """The reader that fills in one plan from its parsed document."""

    def __init__(self, plan: ExecutionPlan, ranks: int, can_compare: bool) -> None:
        self._plan = plan
        self._can_compare = can_compare
        self._ranks = range(ranks)

    def read(self, document: _Fields) -> None:
        gpus = document.items("gpus")
        del document.members["gpus"]
        with suppress(_TooManyFaultsError):
            try:
                self._read_header(document)
            except _FieldError as error:
                self._record(error)
            for rank in self._ranks:
                try:
                    self._read_gpu(gpus.child(rank), rank)
                except _FieldError as error:
                    self._record(error)
                del gpus.members[rank]  # so that the next GPU is read into the same memory

    def _record(self, error: _FieldError) -> None:
        self._plan.faults.append(self._plan.error("load", str(error), error.path))
        if len(self._plan.faults) >= _MAX_FAULTS:
            raise _TooManyFaultsError

    def _read_header(self, fields: _Fields) -> None:
        plan = self._plan
        plan.name = fields.typed("name", str)
        plan.collective = fields.typed("collective", str)
        plan.protocol = fields.typed("protocol", str)
        plan.inplace = fields.typed("inplace", bool)
        plan.double_scratch = fields.typed("use_double_scratch_buffer", bool, False)
        plan.reuse_resources = fields.typed("reuse_resources", bool, False)
        plan.threads = fields.integer("num_threads_per_block", 1, limits.MAX_THREADS, plan.threads)
        plan.alignment = fields.integer("buffer_alignment", 1, default=plan.alignment)
        plan.min_message_size = fields.integer(
            "min_message_size", 0, limits.MAX_MIN_MESSAGE_SIZE, 0
        )
        plan.max_message_size = fields.integer(
            "max_message_size", 0, limits.MAX_MESSAGE_SIZE, limits.MAX_MESSAGE_SIZE
        )

    def _read_gpu(self, fields: _Fields, rank: int) -> None:
        fields.integer("id", rank, rank)
        inputs, outputs = fields.integer("input_chunks"), fields.integer("output_chunks")
        chunks = inputs, outputs, fields.integer("scratch_chunks")
        semaphores = fields.objects("semaphores", required=False)
        initial_values = [semaphore.integer("init_value") for semaphore in semaphores]
        tables = self._gpu_tables(fields, rank, len(semaphores))
        gpu = Gpu(rank, chunks, tables.switch_groups, initial_values)
        self._plan.gpus.append(gpu)
        model = None
        for number, block in enumerate(fields.objects("threadblocks")):
            try:
                block.integer("id", number, number)
                threadblock = Threadblock(rank, number, [])
                model = model and _read_instance(block, threadblock, tables, model)
                model = model or self._read_threadblock(block, threadblock, tables)
                gpu.threadblocks.append(threadblock)
            except _FieldError as error:
                model = None
                self._record(error)

    def _gpu_tables(self, fields: _Fields, rank: int, semaphores: int) -> _LookupTables:
        channels: dict[str, list[SyncCounter]] = {MEMORY: [], PORT: []}
        groups = []
        seen: Counter[tuple[str, int]] = Counter()
        for channel in fields.objects("channels"):
            kind = channel.choice("channel_type", _CHANNEL_TYPES)
            if kind == SWITCH:
                buffer = _BUFFERS[channel.choice("buffer_type", _BUFFERS)]
                for group in channel.objects("rank_groups"):
                    group.integer("size")
                    members = group.entries("ranks", self._ranks, "ranks")
                    groups.append(SwitchGroup(buffer, tuple(members)))
                continue
            for peer in channel.entries("connected_to", self._ranks, "ranks"):
                if kind in channels:
                    channels[kind].append(SyncCounter(kind, rank, peer, seen[kind, peer]))
                    seen[kind, peer] += 1
        remote = []
        for entry in fields.objects("remote_buffers"):
            listed = entry.items("access_channel_types")
            types = frozenset(listed.choice(index, _CHANNEL_TYPES) for index in listed.members)
            peer = entry.entry("rank", self._ranks, "ranks")
            remote.append(_RemoteBuffer(peer, _BUFFERS[entry.choice("type", _BUFFERS)], types))
        if len(channels[PORT]) > limits.MAX_PORT_CHANNELS:
            problem = f"has more than the {limits.MAX_PORT_CHANNELS:,} port channels of a proxy"
            raise _FieldError((*fields.path, "channels"), problem)
        regions = limits.MAX_PROXY_REGIONS - limits.CONTEXT_REGIONS
        if sum(PORT in entry.channel_types for entry in remote) > regions:
            problem = f"has more than the {regions} port buffers that a proxy can address"
            raise _FieldError((*fields.path, "remote_buffers"), problem)
        counters = [SyncCounter(SEMAPHORE, rank, rank, number) for number in range(semaphores)]
        return _LookupTables(channels, groups, {MEMORY: remote, PORT: remote}, counters)

    def _read_threadblock(
        self, fields: _Fields, block: Threadblock, gpu: _LookupTables
    ) -> _Model | None:
        tables = _threadblock_tables(fields, gpu)
        position = 0
        is_model = self._can_compare
        for entry in fields.objects("ops", limits.MAX_OPERATIONS):
            try:
                operation = _read_operation(entry, block, position, tables)
                if operation.name == "pipeline":
                    _read_pipeline(entry, operation, block, tables)
                    is_model = False
                block.operations.append(operation)
                position += 1 + len(operation.body)
            except _FieldError as error:
                self._record(error)
        if position > limits.MAX_OPERATIONS:
            problem = f"has {position} operations, counting those in pipelines"
            limit = f"the executor has room for {limits.MAX_OPERATIONS}"
            raise _FieldError((*fields.path, "ops"), f"{problem}, and {limit}")
        if is_model and block.operations and not self._plan.faults:
            return _Model(fields.members, tables, block.operations)
        return None


def _read_instance(
    fields: _Fields, block: Threadblock, gpu: _LookupTables, model: _Model
) -> _Model | None:
    """Reads a threadblock that repeats operations of `model`, on its own channels and slices.

    Most of a large plan is such. It does nothing for another threadblock, or one with a fault.
    """
    members, tables = fields.members, model.tables
    values, operations = members.get("ops"), []
    if type(values) is not list or len(values) != len(model.operations):
        return None
    if members.get("remote_buffer_refs") != model.members.get("remote_buffer_refs"):
        return None
    try:
        if members.get("channels", _MISSING) != model.members["channels"]:
            tables = _threadblock_tables(fields, gpu, tables.remote_buffers)
            if tables.switch_groups != model.tables.switch_groups:
                return None
        for value, expected, like in zip(
            values, model.members["ops"], model.operations, strict=True
        ):
            path = *fields.path, "ops", like.position
            slice_index = like.slice_index
            if slice_index + 1 < like.slice_count:
                expected["tbg_info"]["tb_id"] = slice_index = slice_index + 1
            if value == expected:
                operation = like.repeated_in(block.id, path, slice_index)
                if tables is not model.tables and "channel_ids" in value:
                    operation.counters = _read_counters(_Fields(value, path), operation, tables)
            else:
                operation = _read_operation(_Fields(value, path), block, like.position, tables)
                if operation.name == "pipeline":
                    return None
            operations.append(operation)
    except _FieldError:
        return None
    block.operations = operations
    return _Model(members, tables, operations)


def _threadblock_tables(
    fields: _Fields,
    gpu: _LookupTables,
    remote_buffers: dict[str, list[_RemoteBuffer]] | None = None,
) -> _LookupTables:
    """`remote_buffers` are the threadblock's, if they are known already."""
    remote_tables = remote_buffers or {MEMORY: [], PORT: []}
    tables = _LookupTables({MEMORY: [], PORT: []}, [], remote_tables, gpu.semaphores)
    for entry in fields.objects("channels"):
        kind = entry.choice("channel_type", _CHANNEL_TYPES)
        if "buff" in entry.members:  # the loader converts it, and then makes no use of it
            entry.choice("buff", _BUFFERS)
        name = f"{kind} channels on this GPU"
        if kind == SWITCH:
            tables.switch_groups.extend(entry.entries("channel_ids", gpu.switch_groups, name))
        elif kind in tables.channels:
            tables.channels[kind] += entry.entries("channel_ids", gpu.channels[kind], name)
    for entry in () if remote_buffers else fields.objects("remote_buffer_refs", required=False):
        kind = entry.choice("access_channel_type", _CHANNEL_TYPES)
        if kind in tables.remote_buffers:
            name = "remote buffers on this GPU"
            buffers = entry.entries("remote_buffer_ids", gpu.remote_buffers[kind], name)
            if any(kind not in buffer.channel_types for buffer in buffers):
                problem = f"names a remote buffer whose `access_channel_types` lack {kind}"
                raise _FieldError(entry.path, problem)
            tables.remote_buffers[kind] += buffers
    channels = max(len(tables.switch_groups), *map(len, tables.channels.values()))
    if channels > limits.MAX_THREADBLOCK_CHANNELS:
        limit = f"the executor has room for {limits.MAX_THREADBLOCK_CHANNELS}"
        raise _FieldError((*fields.path, "channels"), f"has {channels} of one type, and {limit}")
    remote = max(map(len, tables.remote_buffers.values()))
    if remote > limits.MAX_THREADBLOCK_REMOTE_BUFFERS:
        limit = f"the executor has room for {limits.MAX_THREADBLOCK_REMOTE_BUFFERS}"
        path = *fields.path, "remote_buffer_refs"
        raise _FieldError(path, f"has {remote} of one type, and {limit}")
    return tables


def _read_pipeline(
    fields: _Fields, pipeline: Operation, block: Threadblock, tables: _LookupTables
) -> None:
    context = fields.child("iter_context")
    pipeline.unit_size = context.integer("unit_size", 1, limits.ADDRESSABLE_BYTES - 1)
    pipeline.pipeline_chunks = context.integer("num_chunks")
    entries = fields.objects("ops", limits.MAX_OPERATIONS)
    pipeline.body = tuple(
        _read_operation(entry, block, position, tables)
        for position, entry in enumerate(entries, pipeline.position + 1)
    )
    for operation in pipeline.body:
        operation.is_repeated = True
        if operation.name == "pipeline":
            raise _FieldError(operation.path, "is a pipeline in a pipeline, which cannot run")


def _read_operation(
    fields: _Fields, block: Threadblock, position: int, tables: _LookupTables
) -> Operation:
    members = fields.members
    if members == _NOP:
        return Operation("nop", block.rank, block.id, position, fields.path)
    name = fields.choice("name", OPERATION_NAMES)
    channel_type = fields.choice("channel_type", _CHANNEL_TYPES, "none")
    operation = Operation(name, block.rank, block.id, position, fields.path, channel_type)
    if not _OVERLAID_KEYS.isdisjoint(members):
        _check_overlaid_fields(fields, name)
    if "tbg_info" in members:
        group = fields.child("tbg_info")
        operation.slice_count = group.integer("tbg_size", 1)
        operation.slice_index = group.integer("tb_id", 0, operation.slice_count - 1)
    if "src_buff" in members:
        operation.sources = _read_spans(fields, "src_buff", operation, tables)
    if "dst_buff" in members:
        operation.destinations = _read_spans(fields, "dst_buff", operation, tables)
    if name in DATA_OPERATIONS:
        _assign_roles(operation)
    elif name == "barrier":
        operation.barrier_id = fields.integer("barrier_id", 0, limits.MAX_BARRIERS - 1)
        operation.barrier_size = fields.integer("num_threadblocks", 1)
    operation.counters = _read_counters(fields, operation, tables)
    return operation


def _check_overlaid_fields(fields: _Fields, name: str) -> None:
    for key, owners in _OVERLAID_FIELDS.items():
        if key in fields.members and name not in owners and name != "nop":
            problem = f"does not belong in `{name}`, whose own fields the loader stores it over"
            raise _FieldError((*fields.path, key), problem)


def _read_spans(
    fields: _Fields, key: str, operation: Operation, tables: _LookupTables
) -> tuple[Span, ...]:
    spans = []
    own_rank = (operation.rank,)
    remote = tables.remote_buffers.get(operation.channel_type, ())
    for index, value in enumerate(fields.listed(key, limits.MAX_OPERATION_SPANS)):
        if type(value) is dict and len(value) == 3:  # most of a file is spans, well formed
            first, chunks = value.get("index"), value.get("size")
            if type(first) is int and type(chunks) is int and 0 <= first | chunks <= _MAX_INT:
                if type(name := value.get("type")) is str and name in _BUFFERS:
                    spans.append(Span(LOCAL, own_rank, _BUFFERS[name], first, chunks))
                    continue
                if type(number := value.get("buffer_id")) is int and 0 <= number < len(remote):
                    peer, buffer, _ = remote[number]
                    spans.append(Span(REMOTE, (peer,), buffer, first, chunks, number))
                    continue
        spans.append(_read_span(_Fields(value, (*fields.path, key, index)), operation, tables))
    return tuple(spans)


def _read_span(fields: _Fields, operation: Operation, tables: _LookupTables) -> Span:
    first, chunks = fields.integer("index"), fields.integer("size")
    if "type" in fields.members:  # the loader converts it even where another key overrides it
        fields.choice("type", _BUFFERS)
    if "switch_channel_id" in fields.members:
        if "buffer_id" in fields.members:
            raise _FieldError(fields.path, "has both `switch_channel_id` and `buffer_id`")
        name = "switch channels in this threadblock"
        group = fields.entry("switch_channel_id", tables.switch_groups, name)
        return Span(SWITCH, group.ranks, group.buffer, first, chunks)
    if "buffer_id" in fields.members:
        if operation.channel_type not in tables.remote_buffers:
            raise _FieldError(fields.path, "is remote, so `channel_type` must be memory or port")
        table = tables.remote_buffers[operation.channel_type]
        remote = fields.entry("buffer_id", table, "such remote buffers in this threadblock")
        buffer_id = int(fields.members["buffer_id"])
        return Span(REMOTE, (remote.rank,), remote.buffer, first, chunks, buffer_id)
    return Span(LOCAL, (operation.rank,), _BUFFERS[fields.choice("type", _BUFFERS)], first, chunks)


@cache
def _roles(
    name: str, channel_type: str, source_count: int, destination_count: int
) -> tuple[tuple[Role, ...], tuple[Role, ...]]:
    """The roles of the sources and of the destinations that the kernel uses."""
    sources, destinations = DATA_OPERATIONS[name]
    if name == "ppkt" and channel_type == PORT:
        sources = SpanRoles((), LOCAL_PACKETS)
    if name in PUTS or name == "ppkt":
        source_count = destination_count
    elif name == "get":
        destination_count = source_count
    return sources.roles(source_count), destinations.roles(destination_count)


def _assign_roles(operation: Operation) -> None:
    """Checks that each span is what the kernel will take it for."""
    name = operation.name
    operation.source_roles, operation.destination_roles = _roles(
        name, operation.channel_type, len(operation.sources), len(operation.destinations)
    )
    for key, spans, roles in (
        ("src_buff", operation.sources, operation.source_roles),
        ("dst_buff", operation.destinations, operation.destination_roles),
    ):
        if len(spans) < len(roles):
            problem = f"has {plural(len(spans), 'span')}, but this `{name}` uses {len(roles)}"
            raise _FieldError((*operation.path, key), problem)
        if len(spans) > 1 and roles and roles[0].place == SWITCH:
            raise _FieldError((*operation.path, key), f"must have only one span in `{name}`")
        for index, role in enumerate(roles):
            span = spans[index]
            if span.place != role.place:
                problem = (
                    f"must be a {role.place} span in `{name}`, with `{_SPAN_KEYS[role.place]}`"
                )
            elif role.holds_packets and span.buffer != SCRATCH:
                problem = f"holds packets in `{name}`, so it must be in scratch"
            elif span.place == REMOTE and operation.channel_type == PORT:
                if name in PORT_TRANSFERS:
                    continue
                problem = f"is behind a port, but `{name}` works through memory channels only"
            else:
                continue
            raise _FieldError((*operation.path, key, index), problem)
        operation.operands += tuple(zip(spans, roles, strict=False))


def _read_counters(
    fields: _Fields, operation: Operation, tables: _LookupTables
) -> tuple[SyncCounter, ...]:
    name = operation.name
    listed = fields.listed("channel_ids", limits.MAX_OPERATION_CHANNELS, required=False)
    if name in ("sem_acquire", "sem_release"):
        maximum = limits.MAX_OPERATION_SEMAPHORES
        table_name = "semaphores on this GPU"
        return tuple(fields.entries("semaphore_ids", tables.semaphores, table_name, maximum))
    if name in SIGNALS or name in WAITS:
        kind = fields.choice("channel_type", tables.channels)
        table_name = f"{kind} channels in this threadblock"
        channels = fields.entries("channel_ids", tables.channels[kind], table_name)
        if name in SIGNALS:
            return tuple(channels)
        return tuple([SyncCounter(kind, peer, rank, number) for _, rank, peer, number in channels])
    if name != "flush" and not operation.is_port_transfer:
        if listed:
            fields.entries("channel_ids", range(256), "positions that the loader can store")
        return ()
    # Port requests, `flush` among them, are counted by their destinations.
    requests = len(operation.destinations)
    if len(listed) < requests:
        problem = f"must name a port channel for each of the {requests} spans of `dst_buff`"
        raise _FieldError((*fields.path, "channel_ids"), problem)
    if not listed:
        return ()
    table_name = "port channels in this threadblock"
    channels = fields.entries("channel_ids", tables.channels[PORT], table_name)[:requests]
    for index, channel in enumerate(channels):
        if name != "flush" and operation.destinations[index].ranks != (channel.receiver,):
            problem = f"is not on rank {channel.receiver}, to which its port channel leads"
            raise _FieldError((*fields.path, "dst_buff", index), problem)
    return tuple(channels)
