"""What each operation really does at one size: the bytes that it reads and writes.

This follows the loader's arithmetic and the kernel's, traps included, and not what a plan's author
meant. Pipelines are unrolled, and an operation on several pairs of spans becomes a step for each.
"""

from dataclasses import dataclass
from typing import NamedTuple

from msl.backends.mscclpp.plan import (
    LOCAL,
    PACKET_OPERATIONS,
    PACKET_SUMS,
    PLAIN,
    PORT,
    PUTS,
    ExecutionPlan,
    Operation,
    Role,
    Span,
    Threadblock,
)
from msl.backends.mscclpp.verifier import sizes
from msl.backends.mscclpp.verifier.sizes import Size, pass_count
from msl.backends.mscclpp.verifier.slices import slice_start
from msl.ir.collectives import BUFFER_NAMES, INPUT, OUTPUT, SCRATCH

PACKETS = 3
"""Scratch as packets, addressed by payload: byte b lies at byte 2b of scratch."""

FIRST_HALF = 4
"""The first half of double scratch, in a call whose own half is the second."""

_REGION_NAMES = *BUFFER_NAMES, "packets", "first half of scratch"

Windows = list[tuple[tuple[int, int], tuple[int, int]]]
"""For each rank, the buffer and the chunk at which its input and its output really begin."""


class Access(NamedTuple):
    """A range of bytes on one rank. In place, `buffer` is the larger of the caller's two."""

    rank: int
    buffer: int
    """INPUT, OUTPUT, SCRATCH, PACKETS or FIRST_HALF."""
    start: int
    stop: int

    def __str__(self) -> str:
        region = _REGION_NAMES[self.buffer]
        return f"bytes {self.start:,} to {self.stop - 1:,} of the {region} of rank {self.rank}"


@dataclass(slots=True, eq=False)
class DataStep:
    """One sum of `sources`, in their order, stored to all `destinations`. A copy has one source."""

    operation: Operation
    pipeline_pass: int | None
    length: int
    sources: list[Access]
    destinations: list[Access]
    by_proxy: bool = False
    """Whether a port's proxy performs it, at some time after the operation has asked for it."""

    @property
    def rank(self) -> int:
        return self.operation.rank

    @property
    def threadblock(self) -> int:
        return self.operation.threadblock

    @property
    def position(self) -> int:
        return self.operation.position

    @property
    def name(self) -> str:
        return self.operation.name

    @property
    def starts_from_zero(self) -> bool:
        """Whether the first source is added to zero, which loses the sign of a negative zero."""
        return self.operation.name in PACKET_SUMS

    def __str__(self) -> str:
        if self.pipeline_pass is None:
            return str(self.operation)
        return f"{self.operation} in pass {self.pipeline_pass}"


OperationRun = tuple[Operation, list[DataStep]]
"""One run of an operation. A port transfer has a step for each request, and `rppkt` one before."""


class AddressError(Exception):
    """An access that lies outside its buffer."""

    def __init__(self, operation: Operation, problem: str) -> None:
        super().__init__(f"{operation} {problem}")
        self.operation = operation


def instruction_count(plan: ExecutionPlan, chunk_bytes: int) -> int:
    unrolled = (len(op.body) * (pass_count(op, chunk_bytes) - 1) for op in plan.pipelines)
    return len(plan.operations) + sum(unrolled)


def capacities(plan: ExecutionPlan, windows: Windows, rank: int, size: Size) -> list[int]:
    """The bytes of each buffer that an `Access` can name."""
    chunks = plan.gpus[rank].chunks
    stored = [0, 0]
    for buffer in INPUT, OUTPUT:
        storage, first = windows[rank][buffer]
        stored[storage] = max(stored[storage], (first + chunks[buffer]) * size.chunk_bytes)
    scratch = sizes.scratch_capacity(plan, rank, size.chunk_bytes)
    return [*stored, scratch, scratch // 2, scratch]


class Expansion:
    """One call at one size, with its pipelines unrolled and its spans turned into bytes."""

    def __init__(
        self, plan: ExecutionPlan, windows: Windows, size: Size, second_half: bool = False
    ) -> None:
        self.plan = plan
        self.windows = windows
        self.chunk_bytes = size.chunk_bytes
        self.first_half_accesses: set[Access] = set()
        """The accesses to double scratch that ignore which half the call has."""
        self.stray: AddressError | None = None
        """The first access outside its buffer."""
        self._second_half = second_half
        self._capacities = [capacities(plan, windows, gpu.rank, size) for gpu in plan.gpus]
        self._shares = [size.share or sizes.scratch_share(plan, gpu.rank) for gpu in plan.gpus]
        self._slices: dict[tuple[int, int, int], tuple[int, int]] = {}
        self.instructions = {block: self._unroll(block) for block in plan.threadblocks}
        self.steps = [
            step for block in self.instructions.values() for _, steps in block for step in steps
        ]

    def _unroll(self, block: Threadblock) -> list[OperationRun]:
        instructions: list[OperationRun] = []
        for operation in block.operations:
            if operation.name != "pipeline":
                instructions.append((operation, self._steps(operation, None, 0)))
            elif operation.body:
                unit = operation.unit_size
                runs: list[OperationRun] = [(inner, []) for inner in operation.body]
                moving = [(at, op) for at, op in enumerate(operation.body) if op.source_roles]
                for number in range(pass_count(operation, self.chunk_bytes)):
                    for at, inner in moving:  # the others' runs are the same in every pass
                        runs[at] = inner, self._steps(inner, number, unit)
                    instructions += runs
        return instructions

    def _steps(self, operation: Operation, number: int | None, unit: int) -> list[DataStep]:
        if not operation.source_roles:
            return []
        name = operation.name
        if name in PACKET_OPERATIONS:
            unit = 0  # packet operations ignore the pipeline, and do everything in each pass
        offset = number * unit if number else 0
        if name in PUTS or name == "ppkt":
            return self._puts(operation, number, offset, unit)
        if name == "get":
            return self._gets(operation, number, offset, unit)
        length = self._length(operation, operation.sources[0], offset, unit)
        sources: list[Access] = []
        destinations: list[Access] = []
        source_count = len(operation.source_roles)
        for index, (span, role) in enumerate(operation.operands):
            wraps = span.buffer == SCRATCH
            if offset and index < source_count:
                wraps = source_wraps(operation, index)
            start = self._start(operation, span, offset, wraps)
            accesses = sources if index < source_count else destinations
            accesses += self._accesses(operation, span, role, start, length)
        if name in PACKET_SUMS:
            sources.append(sources.pop(0))
        if name == "rppkt" and operation.channel_type == PORT:
            requests = [
                DataStep(operation, number, length, sources, [d], True) for d in destinations
            ]
            return [DataStep(operation, number, length, sources, []), *requests]
        return [DataStep(operation, number, length, sources, destinations)]

    def _puts(
        self, operation: Operation, number: int | None, offset: int, unit: int
    ) -> list[DataStep]:
        steps = []
        by_proxy = operation.channel_type == PORT
        source_role, role = operation.source_roles[0], operation.destination_roles[0]
        for source, destination in zip(operation.sources, operation.destinations, strict=False):
            sized = source if operation.name == "ppkt" else destination
            length = self._length(operation, sized, offset, unit)
            start = self._start(operation, source, offset, source.buffer == SCRATCH)
            if by_proxy and not source_role.holds_packets:
                reads = self._from_allocation(operation, source, start, length)
            else:
                if source.buffer != operation.sources[0].buffer:  # all come from the first's buffer
                    source = source._replace(buffer=operation.sources[0].buffer)
                reads = self._accesses(operation, source, source_role, start, length)
            start = self._start(operation, destination, offset, destination.buffer == SCRATCH)
            writes = self._accesses(operation, destination, role, start, length)
            steps.append(DataStep(operation, number, length, reads, writes, by_proxy))
        return steps

    def _gets(
        self, operation: Operation, number: int | None, offset: int, unit: int
    ) -> list[DataStep]:
        """`get` reads the peer at the destination's offset, and writes at the source's."""
        steps = []
        for source, destination in zip(operation.sources, operation.destinations, strict=False):
            length = self._length(operation, source, offset, unit)
            start = self._start(operation, destination, offset, destination.buffer == SCRATCH)
            reads = self._from_allocation(operation, source, start, length)
            start = self._start(operation, source, offset, source.buffer == SCRATCH)
            if source.buffer != SCRATCH:
                start += self.windows[operation.rank][source.buffer][1] * self.chunk_bytes
            writes = self._accesses(operation, destination, PLAIN, start, length)
            steps.append(DataStep(operation, number, length, reads, writes))
        return steps

    def _slice(self, operation: Operation, span: Span) -> tuple[int, int]:
        """The offset and the length of the threadblock's slice of `span`."""
        key = chunks, number, slices = span.chunks, operation.slice_index, operation.slice_count
        if key not in self._slices:
            alignment = self.plan.alignment
            units = chunks * self.chunk_bytes // alignment
            start = slice_start(units, number, slices) * alignment
            stop = slice_start(units, number + 1, slices) * alignment
            self._slices[key] = start, stop - start
        return self._slices[key]

    def _length(self, operation: Operation, span: Span, offset: int, unit: int) -> int:
        length = self._slice(operation, span)[1]
        if length < offset:
            problem = (
                f"has a span of {length:,} bytes in a pass that begins at byte {offset:,}, so its "
                "length underflows; make every span or slice as long as `num_chunks`"
            )
            self.stray = self.stray or AddressError(operation, problem)
            return 0
        return min(length - offset, unit) if unit else length

    def _start(self, operation: Operation, span: Span, offset: int, wraps: bool) -> int:
        """The offset that the kernel adds to the span's buffer.

        `offset` is where the pipeline's pass begins. If `wraps`, it is taken modulo the share of
        scratch that a chunk has.
        """
        spacing = self.chunk_bytes
        if self.plan.reuse_resources and (share := self._shares[operation.rank]):
            if span.buffer == SCRATCH and share < spacing:
                spacing = share
            if wraps:
                offset %= share
        if operation.slice_index:
            offset += self._slice(operation, span)[0]
        return span.first_chunk * spacing + offset

    def _accesses(
        self, operation: Operation, span: Span, role: Role, start: int, length: int
    ) -> list[Access]:
        buffer = span.buffer
        if role.holds_packets:
            buffer = PACKETS
        elif buffer != SCRATCH:
            # A peer's buffer is taken to lie in its allocation as this rank's does.
            buffer, first_chunk = self.windows[operation.rank][buffer]
            start += first_chunk * self.chunk_bytes
        elif span.place != LOCAL:
            return self._from_allocation(operation, span, start, length)
        return self._checked(operation, span, buffer, start, length)

    def _from_allocation(
        self, operation: Operation, span: Span, start: int, length: int
    ) -> list[Access]:
        """Accesses that count from the start of the allocation, whatever the window or the half."""
        if span.buffer != SCRATCH:
            buffer = self.windows[operation.rank][span.buffer][0]
            return self._checked(operation, span, buffer, start, length)
        buffer = FIRST_HALF if self._second_half else SCRATCH
        accesses = self._checked(operation, span, buffer, start, length)
        if self.plan.double_scratch:
            self.first_half_accesses.update(accesses)
        return accesses

    def _checked(
        self, operation: Operation, span: Span, buffer: int, start: int, length: int
    ) -> list[Access]:
        accesses = []
        stop = start + length
        for rank in span.ranks:
            access = Access(rank, buffer, start, stop)
            if stop > self._capacities[rank][buffer] and length and not self.stray:
                problem = f"reaches {access}, which has {self._capacities[rank][buffer]:,} bytes"
                if operation.name == "get":
                    problem += "; `get` swaps the offsets of its source and its destination"
                self.stray = AddressError(operation, problem)
            accesses.append(access)
        return accesses


def source_wraps(operation: Operation, index: int) -> bool:
    """Whether a source of a sum wraps round in its share of scratch.

    For their later sources, `re` and `res` read the buffer from the destination at that index,
    where a remote span keeps its `buffer_id`.
    """
    if index == 0 or operation.name not in ("re", "res"):
        return operation.sources[index].buffer == SCRATCH
    if index >= len(operation.destinations):
        return False
    span = operation.destinations[index]
    return (span.buffer if span.buffer_id is None else span.buffer_id) == SCRATCH
