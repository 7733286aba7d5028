"""Runs one call of a file on NumPy arrays, with the runtime's own grouping of operands."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from msl.backends.msccl.execution import connect, largest_size
from msl.backends.msccl.hazards import corrupts_call
from msl.backends.msccl.targets import (
    MAX_FOLDED_OPERANDS,
    MAX_ITERATIONS,
    collective_name,
    cut_into_pieces,
    placements,
)
from msl.backends.msccl.verifier.deadlock import Execution, deadlock
from msl.backends.msccl.verifier.results import MemoryAnalysis
from msl.diagnostics import Diagnostic, MslError, bad_call, warning
from msl.emulator.contract import Contract, Inputs, checked_inputs, contract_of
from msl.emulator.numerics import (
    Array,
    ArrayLike,
    ElementType,
    combine,
    element_type,
    operator_named,
)
from msl.ir import schedule as steps
from msl.ir.collectives import INPUT, OUTPUT, SCRATCH
from msl.ir.schedule import NOBODY, READS_SRC, WRITES_DST
from msl.loader.sources import Loaded
from msl.support.units import checked_integer, format_size

Place = tuple[int, int]
"""A buffer, and a chunk in it. In place, input and output are named by the buffer that has both."""


class Instruction(NamedTuple):
    """An operation of the runtime. Only a run of `re` has several sources."""

    rank: int
    kind: int
    chunks: int
    sources: tuple[Place, ...]
    destination: Place | None
    sender: int
    """The instruction whose message this one receives, or NOBODY."""
    hops: int
    """The longest chain of messages that must have arrived before it can run."""


class Layout(NamedTuple):
    """One rank's memory."""

    chunks: tuple[int, int, int]
    """The size of each buffer."""
    input: Place
    output: Place
    keeps_input: bool
    """Whether the input is a buffer of its own that is only read."""


class Listing(NamedTuple):
    contract: Contract
    inplace: bool
    layouts: list[Layout]
    instructions: list[Instruction]
    """In an order in which they can run."""

    @property
    def chunks_held(self) -> int:
        """In all ranks' inputs and outputs together, where the inputs must be left as they are."""
        kept = sum(layout.chunks[INPUT] for layout in self.layouts if layout.keeps_input)
        buffers = sum(sum(layout.chunks[:SCRATCH]) for layout in self.layouts)
        return sum(self.contract.input_chunks) + buffers - kept


def list_instructions(loaded: Loaded, inplace: bool) -> Listing:
    """Raises MslError with the verifier's findings if such a call has no defined result."""
    execution, data = loaded.execution(), defined_data(loaded, inplace)
    collective = data.collective
    windows = [
        (collective.window(rank, INPUT), collective.window(rank, OUTPUT), (SCRATCH, 0))
        for rank in range(collective.ranks)
    ]
    instructions = _instructions(execution, windows)
    overwritten = {i.rank for i in instructions if i.destination and i.destination[0] == INPUT}
    layouts = []
    for rank, scratch in enumerate(loaded.schedule.gpus.scratch_chunks.tolist()):
        sizes = [0, 0, max(0, scratch)]
        for buffer in INPUT, OUTPUT:
            storage, offset = windows[rank][buffer]
            sizes[storage] = max(sizes[storage], offset + collective.size(rank, buffer))
        keeps_input = not inplace and rank not in overwritten
        layouts.append(Layout((sizes[0], sizes[1], sizes[2]), *windows[rank][:2], keeps_input))
    return Listing(contract_of(collective, data.outputs), inplace, layouts, instructions)


def defined_data(loaded: Loaded, inplace: bool) -> MemoryAnalysis:
    """What the verifier knows of a placement, if neither a race nor an overflow decides it."""
    protocol, target = loaded.schedule.protocol, loaded.target
    runs = loaded.execution().operations.fused_steps
    longest = target.longest_reduce_run[protocol]
    if protocol == target.destination_last_protocol:
        longest = max(longest, MAX_FOLDED_OPERANDS)
    data = loaded.verifier.data(inplace)
    if data is None or runs.max(initial=0) > longest:
        raise MslError(*(finding.diagnostic for finding in loaded.faults))
    if data.undefined:
        raise MslError(*(finding.diagnostic for finding in data.undefined))
    return data


def _instructions(
    execution: Execution, windows: list[tuple[Place, Place, Place]]
) -> list[Instruction]:
    schedule, operations = execution.schedule, execution.operations
    steps, order = schedule.steps, execution.order
    rank_of_step = schedule.blocks.rank[schedule.block_of_steps()]
    starts = np.array(windows)

    def places(buffer: np.ndarray, offset: np.ndarray) -> list[Place]:
        storage, start = starts[rank_of_step, buffer].T
        return list(zip(storage.tolist(), (start + offset).tolist(), strict=True))

    source = places(steps.src_buffer, steps.src_offset)
    destination = places(steps.dst_buffer, steps.dst_offset)
    reads, writes = READS_SRC[steps.type].tolist(), WRITES_DST[steps.type].tolist()
    moving = order[operations.count[order] > 0]
    position = np.full(len(order) + 1, NOBODY)  # the last entry is that of NOBODY
    position[moving] = np.arange(len(moving))
    columns = (
        rank_of_step[operations.first_step],
        operations.type,
        operations.count,
        operations.first_step,
        operations.last_step,
        position[execution.sender],
        np.array(_hops(execution)),
    )
    return [
        Instruction(
            rank,
            kind,
            count,
            tuple(source[step] for step in range(first, last + 1) if reads[step]),
            destination[last] if writes[last] else None,
            sender,
            hops,
        )
        for rank, kind, count, first, last, sender, hops in zip(
            *(column[moving].tolist() for column in columns), strict=True
        )
    ]


def _hops(execution: Execution) -> list[int]:
    operations = execution.operations
    block, sender = operations.block.tolist(), execution.sender.tolist()
    awaited = operations.wait_target.tolist()
    waits = np.searchsorted(operations.wait_owner, np.arange(len(operations) + 1)).tolist()
    hops, of_block = [0] * len(operations), [0] * len(execution.schedule.blocks)
    for op in execution.order.tolist():
        most = of_block[block[op]]
        if sender[op] != NOBODY:
            most = max(most, hops[sender[op]] + 1)
        for other in awaited[waits[op] : waits[op + 1]]:
            most = max(most, hops[other])
        hops[op] = of_block[block[op]] = most
    return hops


Chunks = Any
"""An array or a tensor with a row for each chunk."""

HALF_MAX = 65504.0


class Arithmetic(Protocol):
    def combine(self, a: Chunks, b: Chunks, out: Chunks | None = None) -> Chunks: ...

    def copy(self, values: Chunks) -> Chunks: ...


class Stretch(NamedTuple):
    """Elements `start` to `stop` of every chunk, which the runtime cuts into pieces alike."""

    start: int
    stop: int
    chunks_per_piece: int
    chunks_for_destination_last: int | None
    """The fewest chunks in a piece for which a run of `re` adds its destination last."""

    def destination_last(self, chunks: int) -> int:
        """For how many of an instruction's chunks, from the first, that is so."""
        least = self.chunks_for_destination_last
        if least is None or least > self.chunks_per_piece:
            return 0
        last_piece = chunks % self.chunks_per_piece
        return chunks if last_piece >= least else chunks - last_piece


def perform(
    instruction: Instruction,
    buffers: Sequence[Chunks],
    message: Chunks | None,
    stretch: Stretch,
    arithmetic: Arithmetic,
) -> Chunks | None:
    """Runs an instruction on one rank's buffers, and returns what it sends.

    A message belongs to whoever holds it, so `message` is overwritten and passed on.
    """

    def at(place: Place) -> Chunks:
        return buffers[place[0]][place[1] : place[1] + instruction.chunks]

    kind, sources = instruction.kind, [at(place) for place in instruction.sources]
    if kind == steps.SEND:
        return arithmetic.copy(sources[0])
    destination: Chunks = instruction.destination and at(instruction.destination)
    if kind == steps.COPY:
        destination[...] = sources[0]
    elif kind == steps.ADD:
        _reduce(destination, sources, stretch.destination_last(instruction.chunks), arithmetic)
    elif kind == steps.RECV_ADD:
        arithmetic.combine(sources[0], message, destination)
    else:
        if sources:
            arithmetic.combine(sources[0], message, message)
        if destination is not None:
            destination[...] = message
        return None if kind == steps.RECV else message
    return None


def _reduce(destination: Chunks, sources: list[Chunks], late: int, arithmetic: Arithmetic) -> None:
    """A run of `re`, in whose first `late` chunks the old destination is added last."""
    if late:
        operands = [operand[:late] for operand in (*sources, destination)]
        _fold(operands[:MAX_FOLDED_OPERANDS], destination[:late], arithmetic)
    if late < len(destination):
        _fold(
            [operand[late:] for operand in (destination, *sources)], destination[late:], arithmetic
        )


def _fold(operands: list[Chunks], out: Chunks, arithmetic: Arithmetic) -> None:
    total, spare = operands[0], None
    for operand in operands[1:-1]:
        total = spare = arithmetic.combine(total, operand, spare)
    arithmetic.combine(total, operands[-1], out)


class Call(NamedTuple):
    op: str
    dtype: ElementType
    kernel_type: ElementType
    """What the kernel takes the elements for, which is bytes in some collectives."""
    chunk_bytes: int
    stretches: tuple[Stretch, ...]
    clamps: bool

    @property
    def chunk_elements(self) -> int:
        """In the kernel's type."""
        return self.chunk_bytes // self.kernel_type.itemsize


def counts_bytes(loaded: Loaded) -> bool:
    return collective_name(loaded.schedule.coll) in loaded.target.counted_in_bytes


def chosen_placement(loaded: Loaded, inplace: bool | None) -> bool:
    """By default, the first placement that the file serves."""
    if inplace and collective_name(loaded.schedule.coll) == "sendrecv":
        raise bad_call("bad-argument", "a send or a receive is never in place")
    return placements(loaded.schedule, loaded.target)[0] if inplace is None else bool(inplace)


def make_call(
    loaded: Loaded,
    dtype: ElementType,
    chunk_bytes: int,
    op: str,
    threads: int | None = None,
    clamp_half: bool | None = None,
) -> Call:
    """Raises MslError if the call hangs. `threads` and `clamp_half` replace the target's own."""
    schedule, target, op = loaded.schedule, loaded.target, operator_named(op)
    _refuse_hang(loaded, chunk_bytes * schedule.chunks_per_loop)
    if threads is None:
        threads = target.block_threads(schedule.protocol, schedule.threads)
    threads = checked_integer(threads, "threads", minimum=1)
    kernel_type = element_type("int8") if counts_bytes(loaded) else dtype
    pieces, width = cut_into_pieces(schedule, target, chunk_bytes), kernel_type.itemsize
    regroups = schedule.protocol == target.destination_last_protocol

    def stretch(start: int, stop: int, iteration_bytes: int) -> Stretch:
        least = -(-threads // (iteration_bytes // width)) if regroups else None
        return Stretch(start // width, stop // width, pieces.chunks_per_piece, least)

    last = chunk_bytes - pieces.last_chunk_bytes
    parts = (0, last, pieces.chunk_bytes), (last, chunk_bytes, pieces.last_chunk_bytes)
    stretches = tuple(stretch(*part) for part in parts if part[0] < part[1])
    clamps = target.clamps_half if clamp_half is None else bool(clamp_half)
    clamps = clamps and op == "sum" and kernel_type.name == "float16"
    return Call(op, dtype, kernel_type, chunk_bytes, stretches, clamps)


def corruption_warnings(loaded: Loaded, chunk_bytes: int) -> list[Diagnostic]:
    """A warning if the real kernel would spoil this call, which the emulation does not imitate."""
    schedule, target = loaded.schedule, loaded.target
    if not corrupts_call(schedule, target, chunk_bytes):
        return []
    message = (
        f"{target.name} would return wrong data for this call: its {schedule.protocol} kernel "
        f"mishandles chunks of {chunk_bytes:,} bytes, and the result here is that of a sound kernel"
    )
    remedy = f"use a size that is a multiple of {16 * schedule.chunks_per_loop:,} bytes"
    return [
        warning("wrong-at-this-size", message, schedule.site, remedy)._replace(quotes_source=False)
    ]


def standing_faults(loaded: Loaded, inplace: bool) -> list[Diagnostic]:
    """What is wrong with a file whose call can still be run. A hang at other sizes is a warning."""
    found = [*loaded.faults, *defined_data(loaded, inplace).wrong]
    # A file's own findings may add which placement they are about.
    distinct = {(f.code, f.diagnostic.message): f.diagnostic for f in reversed(found)}
    faults = [
        diagnostic._replace(severity="warning") if diagnostic.code == "deadlock" else diagnostic
        for diagnostic in reversed(distinct.values())
    ]
    return [*loaded.warnings, *faults]


def _refuse_hang(loaded: Loaded, size: int) -> None:
    schedule, operations = loaded.schedule, loaded.execution().operations
    hangs = f"a call of {format_size(size)} hangs"
    if size > largest_size(schedule, loaded.target) and len(operations.wait_owner):
        reason = f"it needs over {MAX_ITERATIONS:,} loop iterations"
        raise MslError(Diagnostic("deadlock", f"{hangs}: {reason}", schedule.site))
    sizes = size, size
    for found in deadlock(schedule, operations, connect(schedule), loaded.target, sizes, set()):
        known = (fault.safe_bytes for fault in loaded.faults if fault.safe_bytes)
        details = [f"largest safe size: {safe} bytes" for safe in known if safe < size]
        details += found.diagnostic.details[1:]
        raise MslError(found.diagnostic._replace(message=hangs, details=tuple(details)))


_TILE_BYTES = 1 << 17
"""This much of every chunk is run at a time, so that messages and scratch stay in the cache."""


def execute(
    loaded: Loaded, inputs: Iterable[ArrayLike], op: str = "sum", inplace: bool | None = None
) -> list[Array]:
    """Each rank's output, which is empty where it has none. `inputs` are left as they are.

    An output has the input's shape if it has its size, and is otherwise flat. Raises MslError if
    the call hangs or its result is not defined; a file with other faults is run as it stands.
    """
    listing = list_instructions(loaded, chosen_placement(loaded, inplace))
    given = checked_inputs(listing.contract, inputs, counts_bytes(loaded))
    return run_listing(
        listing, make_call(loaded, given.arrays[0].dtype, given.chunk_bytes, op), given
    )


def run_listing(listing: Listing, call: Call, inputs: Inputs) -> list[Array]:
    memories = [
        _Memory(layout, array, call)
        for layout, array in zip(listing.layouts, inputs.arrays, strict=True)
    ]
    arithmetic = _Arithmetic(call)
    for tile in _tiles(call):
        buffers = [memory.buffers(tile) for memory in memories]
        messages: dict[int, Array] = {}
        for number, instruction in enumerate(listing.instructions):
            message = messages.pop(instruction.sender, None)
            sent = perform(instruction, buffers[instruction.rank], message, tile, arithmetic)
            if sent is not None:
                messages[number] = sent
    wanted = zip(memories, listing.contract.outputs, strict=True)
    return [inputs.shaped(memory.output(len(out)).view(call.dtype)) for memory, out in wanted]


def _tiles(call: Call) -> Iterator[Stretch]:
    width = _TILE_BYTES // call.kernel_type.itemsize
    for stretch in call.stretches:
        for start in range(stretch.start, stretch.stop, width):
            yield stretch._replace(start=start, stop=min(start + width, stretch.stop))


class _Memory:
    """One rank's buffers. Scratch is only as wide as a tile."""

    def __init__(self, layout: Layout, given: Array, call: Call) -> None:
        kind, width = call.kernel_type, call.chunk_elements
        widths = width, width, min(width, _TILE_BYTES // kind.itemsize)
        self._layout = layout
        self._given = given.view(kind).reshape(-1 if width else 0, width)
        self._buffers = [np.zeros(shape, kind) for shape in zip(layout.chunks, widths, strict=True)]
        if layout.keeps_input and given.size:
            self._buffers[INPUT] = self._given

    def buffers(self, tile: Stretch) -> list[Array]:
        """The part of each buffer that `tile` covers, with the input in its place."""
        views = [buffer[:, tile.start : tile.stop] for buffer in self._buffers[:SCRATCH]]
        if not self._layout.keeps_input:
            buffer, first = self._layout.input
            views[buffer][first : first + len(self._given)] = self._given[:, tile.start : tile.stop]
        return [*views, self._buffers[SCRATCH][:, : tile.stop - tile.start]]

    def output(self, chunks: int) -> Array:
        buffer, first = self._layout.output
        whole = self._buffers[buffer]
        return (whole if chunks == len(whole) else whole[first : first + chunks].copy()).ravel()


class _Arithmetic:
    def __init__(self, call: Call) -> None:
        self._op, self._clamps = call.op, call.clamps

    def combine(self, a: Array, b: Array, out: Array | None = None) -> Array:
        result = combine(self._op, a, b, out)
        if self._clamps and (beyond := ~np.isfinite(result)).any():
            # The kernel takes a maximum first, which turns a NaN into the lowest number.
            result[beyond] = np.where(result[beyond] == np.inf, HALF_MAX, -HALF_MAX)
        return result

    def copy(self, values: Array) -> Array:
        return values.copy()
