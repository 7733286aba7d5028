"""What MSCCL++'s kernel does for each operation: which addresses it uses, mistakes included."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tools.oracle.plan_device import (
    VECTOR,
    WORD,
    Acquire,
    Allocation,
    Barrier,
    Counter,
    Increment,
    Nop,
    Operand,
    Proxy,
    Request,
    Requests,
    Scheduler,
    Signals,
    Step,
    Syncer,
    Transfer,
    Wait,
)
from tools.oracle.plan_loader import (
    MAX_CHANNEL_IDS,
    MAX_SPANS,
    SCRATCH,
    Channel,
    Fault,
    Operation,
    Plan,
    Span,
    Threadblock,
    divide_up,
    entry,
)

MAX_PASSES = 65535
UINT32 = 2**32


class Pointer(NamedTuple):
    """A byte of an allocation."""

    allocation: Allocation
    byte: int = 0

    def plus(self, offset: int) -> "Pointer":
        return Pointer(self.allocation, self.byte + offset % UINT32)


class Extent(NamedTuple):
    """A block's slice of a span, in bytes. The slots that an operation leaves out hold zeros."""

    reference: int = 0
    offset: int = 0
    size: int = 0


class Context:
    """What the executor caches for a plan, on all ranks: counters, proxies and registered memory.

    `allocations[rank]` holds the input's, the output's and the scratch, as of the first call.
    """

    def __init__(
        self, plan: Plan, allocations: list[Sequence[Allocation]], scheduler: Scheduler
    ) -> None:
        self.plan = plan
        self.allocations = allocations
        self.semaphores = [
            [Counter(scheduler, value) for value in gpu.semaphores] for gpu in plan.gpus
        ]
        self.signals: dict[tuple[str, int, int, int], Signals] = {}
        self._proxies: dict[tuple[int, int, int], Proxy] = {}
        self._scheduler = scheduler

    def direction(self, channel_type: str, sender: int, receiver: int, ordinal: int) -> Signals:
        key = channel_type, sender, receiver, ordinal
        if key not in self.signals:
            self.signals[key] = Signals(Counter(self._scheduler))
        return self.signals[key]

    def proxy(self, rank: int, channel: Channel) -> Proxy:
        # In 0.9 all channels to one peer share a connection.
        key = rank, channel.peer, 0 if self.plan.release == "0.9" else channel.ordinal
        if key not in self._proxies:
            self._proxies[key] = Proxy(self._scheduler)
        return self._proxies[key]


class Launch:
    """The arguments of one rank's kernel in one call."""

    def __init__(
        self,
        rank: int,
        context: Context,
        first_context: Context,
        syncers: list[Syncer],
        buffers: tuple[Pointer, Pointer],
        chunk_bytes: int,
        *,
        flag: int,
        packet_bytes: int,
        integers: bool,
    ) -> None:
        self.rank = rank
        self.context = context
        self.first_context = first_context
        self.syncers = syncers
        self.plan = context.plan
        self.chunk_bytes = chunk_bytes
        self.payload_bytes = packet_bytes // 2
        self.integers = integers
        scratch = context.allocations[rank][SCRATCH]
        self.half = scratch.size // 2 if self.plan.double_scratch and flag % 2 == 0 else 0
        self.buffers = (*buffers, Pointer(scratch, self.half))
        self.share = self.plan.share_bytes(rank) if self.plan.reuses_resources else None

    def steps(self, block: Threadblock) -> Iterator[Step]:
        """The block's whole work, with pipelines unrolled."""
        for operation in block.operations:
            if operation.name != "pipeline":
                yield from Pass(self, block, operation, 0, UINT32 - 1).steps()
                continue
            unit = operation.unit_bytes
            passes = divide_up(operation.pipeline_chunks * self.chunk_bytes, unit)
            if not 0 <= passes <= MAX_PASSES:
                raise Fault("crash", f"{operation.place} makes {passes} passes")
            for number in range(passes):
                for inner in operation.body:
                    yield from Pass(self, block, inner, number * unit, unit).steps()

    def extent(self, span: Span, operation: Operation) -> Extent:
        stride = self.chunk_bytes
        if span.buffer == SCRATCH and self.share is not None:
            stride = min(stride, self.share)
        offset = span.first_chunk * stride
        if not span.is_local and span.buffer is not None and span.buffer != SCRATCH:
            # The peer's buffer is taken to lie as far into its allocation as this rank's does.
            offset += self.buffers[span.buffer].byte
        alignment = self.plan.alignment
        units = span.chunks * self.chunk_bytes // alignment
        is_used = operation.name != "flush"  # which only counts its spans
        if is_used and 0 < units < operation.slices and self.plan.release != "head":
            raise Fault(
                "crash", f"{operation.place} cuts {units} units into {operation.slices} slices"
            )
        each, remainder = divmod(units, operation.slices)
        index = operation.slice_index
        offset += (index * each + min(index, remainder)) * alignment
        size = (each + 1 if index < remainder else each) * alignment
        return Extent(span.reference, offset, size % UINT32)


class Pass:
    """One execution of an operation, on at most `unit` bytes of each span from `offset`."""

    def __init__(
        self, launch: Launch, block: Threadblock, operation: Operation, offset: int, unit: int
    ) -> None:
        self.launch = launch
        self.block = block
        self.operation = operation
        self.place = operation.place
        self.offset = offset
        self.unit = unit
        self.source_count = len(operation.sources)
        self.destination_count = len(operation.destinations)
        self.sources = self._slots(operation.sources)
        self.destinations = self._slots(operation.destinations)

    def _slots(self, spans: list[Span]) -> list[Extent]:
        extents = [self.launch.extent(span, self.operation) for span in spans]
        return extents + [Extent()] * (MAX_SPANS - len(extents))

    def steps(self) -> Iterator[Step]:
        match self.operation.name, self.operation.channel_type:
            case "nop", _:
                yield Nop(self.place)
            case "barrier", _:
                yield from self._barrier()
            case "signal" | "rlxsignal", "memory" | "port":
                yield self._signal()
            case "wait" | "rlxwait", "memory" | "port":
                yield self._wait()
            case "sem_release", _:
                yield Increment(self.place, self._semaphores(), releases=True)
            case "sem_acquire", _:
                yield Acquire(self.place, self._semaphores())
            case "flush", _:
                yield self._flush()
            case "copy", _:
                source, destination = self.sources[0], self.destinations[0]
                yield from self._copy(self._local(source), self._local(destination), source)
            case "get", _:
                yield from self._get()
            case "put" | "pws" | "pwsf", "memory":
                yield from self._put()
            case "put" | "pws" | "pwsf", "port":
                yield self._port_put()
            case "re" | "res" | "rre" | "rres", _:
                yield self._reduce()
            case "glres", _:
                yield self._switch_reduce()
            case "gstore", _:
                yield self._switch_store()
            case "ppkt", "memory":
                yield from self._put_packets()
            case "ppkt", "port":
                yield self._port_put_packets()
            case "rppkt", "memory" | "port":
                yield from self._forward_packets()
            case "cpkt" | "upkt" | "gstorepkt", _:
                yield self._convert_packets()
            case "repkt" | "respkt" | "recpkt" | "recspkt", _:
                yield self._reduce_packets()
            # An operation on a type of channel that it does not know does nothing.

    # Addresses

    def _length(self, extent: Extent) -> int:
        # The subtraction is unsigned, so a span shorter than the offset gets a whole unit.
        return min((extent.size - self.offset) % UINT32, self.unit)

    def _advance(self, buffer: int) -> int:
        """How far into a span of this type of buffer the pass starts."""
        share = self.launch.share
        if buffer != SCRATCH or share is None:
            return self.offset
        if share == 0:
            raise Fault("crash", f"{self.place} uses scratch, and the plan declares none")
        return self.offset % share

    def _position(self, extent: Extent) -> int:
        return extent.offset + self._advance(extent.reference)

    def _buffer(self, extent: Extent) -> Pointer:
        return entry(self.launch.buffers, extent.reference, self.place, "local buffer")

    def _local(self, extent: Extent) -> Pointer:
        return self._buffer(extent).plus(self._position(extent))

    def _remote_buffer(self, extent: Extent, channel_type: str) -> tuple[Pointer, int]:
        """The start of a peer's allocation, whichever half of scratch is in use, and its type."""
        table = self.block.remote_buffers[channel_type]
        rank, buffer = entry(table, extent.reference, self.place, "remote buffer")
        return Pointer(self.launch.context.allocations[rank][buffer]), buffer

    def _remote(self, extent: Extent, channel_type: str = "memory") -> Pointer:
        base, buffer = self._remote_buffer(extent, channel_type)
        return base.plus(extent.offset + self._advance(buffer))

    def _members(self, extent: Extent) -> list[Pointer]:
        """The start of each allocation behind a switch channel."""
        context = self.launch.context
        group = entry(self.block.groups, extent.reference, self.place, "switch channel")
        return [
            Pointer(context.allocations[rank][theirs.buffer])
            for rank in group.ranks
            for theirs in context.plan.gpus[rank].groups
            if (theirs.ranks, theirs.ordinal) == (group.ranks, group.ordinal)
        ]

    def _multicast(self, extent: Extent) -> list[Pointer]:
        members = self._members(extent)
        offset = extent.offset + self._advance(self.block.groups[extent.reference].buffer)
        return [member.plus(offset) for member in members]

    def _operand(self, pointer: Pointer, size: int, alignment: int, packets: bool) -> Operand:
        allocation, byte = pointer
        if size and byte + size > allocation.size:
            raise Fault(
                "crash",
                f"{self.place} reaches byte {byte + size} of {allocation.name}, "
                f"which has {allocation.size}",
            )
        if size and byte % alignment:
            raise Fault("crash", f"{self.place} is misaligned at byte {byte} of {allocation.name}")
        return Operand(allocation, byte // WORD, packets)

    def _transfer(
        self, sources: list[Pointer], destinations: list[Pointer], size: int, stride: int
    ) -> Transfer:
        if size % stride:
            raise Fault("crash", f"{self.place} leaves a tail, whose addresses are wrong")
        return Transfer(
            self.place,
            [self._operand(pointer, size, stride, False) for pointer in sources],
            [self._operand(pointer, size, stride, False) for pointer in destinations],
            size // stride,
            stride // WORD,
        )

    # Synchronisation

    def _barrier(self) -> Iterator[Step]:
        yield Nop(self.place)
        if self.operation.barrier_blocks != 1:
            syncer = self.launch.syncers[self.operation.barrier_id]
            yield Barrier(self.place, syncer, self.operation.barrier_blocks)
            yield Nop(self.place)

    def _channels(self, channel_type: str, count: int) -> list[Channel]:
        if count > MAX_CHANNEL_IDS:
            raise Fault("crash", f"{self.place} needs {count} channels")
        positions = [*self.operation.channel_ids, *[0] * count][:count]
        table = self.block.channels[channel_type]
        return [entry(table, position, self.place, "channel") for position in positions]

    def _outbound(self, channel_type: str, channel: Channel) -> Signals:
        return self.launch.context.direction(channel_type, self.launch.rank, *channel)

    def _proxy(self, channel: Channel) -> Proxy:
        return self.launch.context.proxy(self.launch.rank, channel)

    def _signal(self) -> Step:
        kind = self.operation.channel_type
        channels = self._channels(kind, len(self.operation.channel_ids))
        if kind == "port":
            requests = [
                Request(self._proxy(channel), signals=self._outbound(kind, channel))
                for channel in channels
            ]
            return Requests(self.place, requests)
        counters = [self._outbound(kind, channel).arrived for channel in channels]
        return Increment(self.place, counters, releases=self.operation.name == "signal")

    def _wait(self) -> Step:
        kind = self.operation.channel_type
        inbound = [
            self.launch.context.direction(kind, peer, self.launch.rank, ordinal)
            for peer, ordinal in self._channels(kind, len(self.operation.channel_ids))
        ]
        return Wait(self.place, inbound)

    def _semaphores(self) -> list[Counter]:
        table = self.launch.context.semaphores[self.launch.rank]
        return [entry(table, at, self.place, "semaphore") for at in self.operation.semaphore_ids]

    def _flush(self) -> Step:
        # It counts destinations, not channels.
        channels = self._channels("port", self.destination_count)
        return Requests(self.place, [Request(self._proxy(each), flushes=True) for each in channels])

    # Plain data

    def _copy(self, source: Pointer, destination: Pointer, extent: Extent) -> Iterator[Step]:
        """Words up to the destination's first vector, then vectors, then the last words.

        The vectors start at each side's own next boundary, so unequal misalignments shift data.
        """
        size = self._length(extent)
        head = -destination.byte % VECTOR
        tail = (size - head) % VECTOR
        if size == 0:
            return
        if head > size:
            raise Fault("crash", f"{self.place} copies less than its unaligned head")
        if head:
            yield self._transfer([source], [destination], head, WORD)
        aligned = source.plus(-source.byte % VECTOR)
        yield self._transfer([aligned], [destination.plus(head)], size - head - tail, VECTOR)
        if tail:
            rest = size - tail
            yield self._transfer([source.plus(rest)], [destination.plus(rest)], tail, WORD)

    def _get(self) -> Iterator[Step]:
        for index in range(self.source_count):
            source, destination = self.sources[index], self.destinations[index]
            base, buffer = self._remote_buffer(source, "memory")
            # Each side uses the other's offset.
            remote = base.plus(self._position(destination))
            local = self._buffer(destination).plus(source.offset + self._advance(buffer))
            yield from self._copy(remote, local, source)

    def _put(self) -> Iterator[Step]:
        for index in range(self.destination_count):
            destination = self.destinations[index]
            # Every entry is read from the first one's buffer.
            source = self._buffer(self.sources[0]).plus(self._position(self.sources[index]))
            yield from self._copy(source, self._remote(destination), destination)

    def _registered(self, context: Context, buffer: int) -> Pointer:
        """What a port reads: an allocation that a context registered, from its very start."""
        allocations = context.allocations[self.launch.rank]
        return Pointer(entry(allocations, buffer, self.place, "local buffer"))

    def _request(self, channel: Channel, source: Pointer, target: Pointer, size: int) -> Request:
        if target.allocation not in self.launch.context.allocations[channel.peer]:
            raise Fault(
                "crash",
                f"{self.place} writes {target.allocation.name} by a port to rank {channel.peer}",
            )
        copy = (
            self._operand(source, size, WORD, False),
            self._operand(target, size, WORD, False),
            size // WORD,
        )
        name = self.operation.name
        signals = self._outbound("port", channel) if name in ("pws", "pwsf") else None
        flushes = name == "pwsf" and self.launch.plan.release != "0.9"
        return Request(self._proxy(channel), copy, signals, flushes)

    def _port_put(self) -> Step:
        requests = []
        for index, channel in enumerate(self._channels("port", self.destination_count)):
            source, destination = self.sources[index], self.destinations[index]
            base = self._registered(self.launch.context, source.reference)
            target = self._remote(destination, "port")
            size = self._length(destination)
            requests.append(self._request(channel, base.plus(self._position(source)), target, size))
        return Requests(self.place, requests)

    def _reduce(self) -> Step:
        name = self.operation.name
        sources = [self._local(self.sources[0])]
        for index in range(1, self.source_count):
            source = self.sources[index]
            if name in ("rre", "rres"):
                sources.append(self._remote(source))
            else:
                # Whether it wraps is decided by the destination in the same position.
                advance = self._advance(self.destinations[index].reference)
                sources.append(self._buffer(source).plus(source.offset + advance))
        destinations = [self._local(self.destinations[0])]
        if name in ("res", "rres"):
            destinations += map(self._remote, self.destinations[1 : self.destination_count])
        return self._transfer(sources, destinations, self._length(self.sources[0]), VECTOR)

    def _switch_reduce(self) -> Step:
        transfer = self._transfer(
            self._multicast(self.sources[0]),
            self._multicast(self.destinations[0]),
            self._length(self.sources[0]),
            WORD if self.launch.integers else VECTOR,
        )
        transfer.is_switch_sum = True
        return transfer

    def _switch_store(self) -> Step:
        source, size = self._local(self.sources[0]), self._length(self.sources[0])
        destinations = self._multicast(self.destinations[0])
        is_aligned = not (source.byte % VECTOR or destinations[0].byte % VECTOR or size % VECTOR)
        return self._transfer([source], destinations, size, VECTOR if is_aligned else WORD)

    # Packets. They take no notice of the pass.

    def _payload(self, pointer: Pointer, size: int, alignment: int | None = None) -> Operand:
        return self._operand(pointer, size, alignment or self.launch.payload_bytes, False)

    def _packets(self, base: Pointer, extent: Extent, size: int) -> Operand:
        packet_bytes = 2 * self.launch.payload_bytes
        return self._operand(base.plus(2 * extent.offset), 2 * size, packet_bytes, True)

    def _scratch_packets(self, extent: Extent, size: int) -> Operand:
        """Local packets, which are read from scratch whatever buffer the span names."""
        return self._packets(self.launch.buffers[SCRATCH], extent, size)

    def _remote_half(self, extent: Extent, channel_type: str) -> Pointer:
        return self._remote_buffer(extent, channel_type)[0].plus(self.launch.half)

    def _remote_packets(self, first: int, size: int) -> list[Operand]:
        return [
            self._packets(self._remote_half(extent, "memory"), extent, size)
            for extent in self.destinations[first : self.destination_count]
        ]

    def _packet_transfer(
        self, sources: list[Operand], destinations: list[Operand], size: int
    ) -> Transfer:
        payload = self.launch.payload_bytes
        return Transfer(self.place, sources, destinations, size // payload, payload // WORD)

    def _put_packets(self) -> Iterator[Step]:
        for index in range(self.destination_count):
            destination = self.destinations[index]
            _, offset, size = self.sources[index]
            source = self._payload(self._buffer(self.sources[0]).plus(offset), size, WORD)
            packets = self._packets(self._remote_half(destination, "memory"), destination, size)
            yield self._packet_transfer([source], [packets], size)

    def _packet_request(
        self, index: int, channel: Channel, base: Pointer, source: Extent
    ) -> Request:
        destination = self.destinations[index]
        target = self._remote_half(destination, "port").plus(2 * destination.offset)
        return self._request(channel, base.plus(2 * source.offset), target, 2 * source.size)

    def _port_put_packets(self) -> Step:
        requests = []
        for index, channel in enumerate(self._channels("port", self.destination_count)):
            source = self.sources[index]
            base = self._registered(self.launch.first_context, source.reference)
            if source.reference == SCRATCH:
                base = base.plus(self.launch.half)
            requests.append(self._packet_request(index, channel, base, source))
        return Requests(self.place, requests)

    def _forward_packets(self) -> Iterator[Step]:
        source = self.sources[0]
        packets = [self._scratch_packets(source, source.size)]
        if self.operation.channel_type == "memory":
            yield self._packet_transfer(packets, self._remote_packets(0, source.size), source.size)
            return
        yield self._packet_transfer(packets, [], source.size)
        yield Nop(self.place)
        requests = [
            self._packet_request(index, channel, self.launch.buffers[SCRATCH], source)
            for index, channel in enumerate(self._channels("port", self.destination_count))
        ]
        yield Requests(self.place, requests)

    def _convert_packets(self) -> Step:
        source, destination = self.sources[0], self.destinations[0]
        size = source.size
        if self.operation.name == "cpkt":
            read = self._payload(self._buffer(source).plus(source.offset), size, WORD)
            written = [self._packets(self._buffer(destination), destination, size)]
        elif self.operation.name == "upkt":
            read = self._scratch_packets(source, size)
            written = [self._payload(self._buffer(destination).plus(destination.offset), size)]
        else:
            read = self._packets(self._buffer(source), source, size)
            written = [
                self._packets(member.plus(self.launch.half), destination, size)
                for member in self._members(destination)
            ]
        return self._packet_transfer([read], written, size)

    def _reduce_packets(self) -> Step:
        name = self.operation.name
        own, result = self.sources[0], self.destinations[0]
        size = own.size
        sources = [
            self._scratch_packets(each, size) for each in self.sources[1 : self.source_count]
        ]
        sources.append(self._payload(self._buffer(own).plus(own.offset), size))
        destinations = [self._payload(self._buffer(result).plus(result.offset), size)]
        if name in ("recpkt", "recspkt"):
            copy = self.destinations[1]
            destinations.append(self._packets(self._buffer(copy), copy, size))
        if name in ("respkt", "recspkt"):
            destinations += self._remote_packets(len(destinations), size)
        transfer = self._packet_transfer(sources, destinations, size)
        transfer.starts_from_zero = True
        return transfer
