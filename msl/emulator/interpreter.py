"""Runs a Dataflow on arrays, with the kernel's own grouping and rounding of sums."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from msl.backends.kernel import Stretch
from msl.emulator.contract import Contract, Inputs
from msl.emulator.numerics import Array, ElementType, combine
from msl.ir import dataflow as flow
from msl.ir.collectives import INPUT, OUTPUT, SCRATCH
from msl.ir.dataflow import MESSAGE, Address, Dataflow, Instruction, interpret

_TILE_BYTES = 1 << 17
"""This much of every row is run at a time, so that messages and scratch stay in the cache."""

Rows = Any
"""A two-dimensional array or tensor."""


class RankLayout(NamedTuple):
    """One rank's memory, in rows. In place, the input and the output lie in one buffer."""

    sizes: tuple[int, ...]
    """The size of each of the three buffers that are allocated."""
    input: tuple[int, int]
    output: tuple[int, int]
    """For each of the two, the buffer that holds it and the row at which it begins there."""
    keeps_input: bool
    """Whether the input is a buffer of its own that is only read."""

    def windows(self, buffers: Sequence[Rows]) -> list[Rows]:
        """The input, output and scratch that operands name, as views of the allocated buffers."""
        views = [buffers[buffer][first:] for buffer, first in (self.input, self.output)]
        return [*views, buffers[SCRATCH]]


@dataclass(frozen=True, eq=False)
class Listing:
    """A Dataflow in the form that is run on arrays."""

    contract: Contract
    inplace: bool
    rows_per_chunk: int
    layouts: list[RankLayout]
    instructions: list[Instruction]
    """In an order in which they can run. A run of additions is a single instruction."""

    @property
    def chunks_held(self) -> int:
        """The chunks that emulating it holds: all ranks' inputs and outputs, without scratch."""
        rows = sum(sum(layout.sizes[:SCRATCH]) for layout in self.layouts)
        rows -= sum(layout.sizes[INPUT] for layout in self.layouts if layout.keeps_input)
        return sum(self.contract.input_chunks) + rows // self.rows_per_chunk


class KernelCall(NamedTuple):
    """The operator, type and size of one call, and the arithmetic that its kernel uses."""

    op: str
    dtype: ElementType
    kernel_type: ElementType
    """What the kernel takes the elements for, which is bytes in some collectives."""
    chunk_bytes: int
    stretches: tuple[Stretch, ...]
    clamp_limit: float | None
    """The magnitude at which sums stop, if the kernel clamps them."""

    @property
    def chunk_elements(self) -> int:
        """The length of a chunk, in the kernel's type."""
        return self.chunk_bytes // self.kernel_type.itemsize


def listing_of(dataflow: Dataflow, contract: Contract) -> Listing:
    """Prepares a Dataflow, which must not deadlock, to be run on arrays."""
    collective = dataflow.collective_in_rows()
    instructions = _with_runs_joined(dataflow.instructions())
    written = (place for instruction in instructions for place in instruction.destinations)
    overwritten = {place.rank for place in written if place.buffer == INPUT}
    layouts = []
    for rank, scratch in enumerate(dataflow.scratch_rows.tolist()):
        sizes = [0, 0, scratch]
        windows = collective.window(rank, INPUT), collective.window(rank, OUTPUT)
        for buffer, (storage, first) in enumerate(windows):
            sizes[storage] = max(sizes[storage], first + collective.size(rank, buffer))
        keeps_input = not collective.inplace and rank not in overwritten
        layouts.append(RankLayout(tuple(sizes), *windows, keeps_input))
    return Listing(contract, collective.inplace, dataflow.rows_per_chunk, layouts, instructions)


def _with_runs_joined(instructions: Iterable[Instruction]) -> list[Instruction]:
    joined: list[Instruction] = []
    run_into: dict[tuple[Address, ...], int] = {}
    for instruction in instructions:
        if instruction.summation == flow.CONTINUES_RUN:
            at = run_into[instruction.destinations]
            joined[at] = joined[at]._replace(sources=joined[at].sources + instruction.sources[1:])
            continue
        if instruction.summation == flow.STARTS_RUN:
            run_into[instruction.destinations] = len(joined)
        joined.append(instruction)
    return joined


class Arithmetic(Protocol):
    """A call's operations on rows, in NumPy or in torch."""

    def combine(self, a: Rows, b: Rows, out: Rows | None = None, may_clamp: bool = True) -> Rows:
        """Applies the call's operator once. `out` may be `a` or `b`."""

    def copy(self, values: Rows) -> Rows: ...

    def zeros_like(self, values: Rows) -> Rows: ...


class ArrayMemory:
    """The RowMemory of one stretch of a call. `windows` has each rank's input, output and scratch.

    It allocates only for a new message: a sum is made in its destination, and a message that is
    passed on is overwritten, as only one operation ever reads it.
    """

    def __init__(
        self, windows: Mapping[int, Sequence[Rows]], stretch: Stretch, arithmetic: Arithmetic
    ) -> None:
        self._windows, self._stretch, self._arithmetic = windows, stretch, arithmetic

    def read(self, place: Address, rows: int) -> Rows:
        rank, buffer, offset = place
        return self._windows[rank][buffer][offset : offset + rows]

    def write(self, place: Address, rows: int, values: Rows) -> None:
        rank, buffer, offset = place
        self._windows[rank][buffer][offset : offset + rows] = values

    def total(self, instruction: Instruction, terms: list[Rows]) -> Rows:
        _, _, rows, summation, sources, destinations = instruction
        is_sent = destinations[-1].buffer == MESSAGE
        received = terms[-1] if sources[-1].buffer == MESSAGE else None
        if summation == flow.FROM_ZERO:
            terms = [self._arithmetic.zeros_like(terms[0]), *terms]
        if len(terms) == 1:
            return self._arithmetic.copy(terms[0]) if is_sent and received is None else terms[0]
        if summation == flow.STARTS_RUN:
            return self._sum_run(terms, rows)
        out = received if is_sent else self.read(destinations[0], rows)
        return self._fold(terms, out, may_clamp=summation != flow.UNCLAMPED)

    def _sum_run(self, terms: list[Rows], rows: int) -> Rows:
        """Adds the other terms to the first, which is the destination."""
        destination, *sources = terms
        large = self._stretch.rows_in_large_pieces(rows)
        if large:
            operands = [*sources, destination][: self._stretch.max_operands_in_large_piece]
            self._fold([operand[:large] for operand in operands], destination[:large])
        if large < rows:
            self._fold([operand[large:] for operand in terms], destination[large:])
        return destination

    def _fold(self, terms: list[Rows], out: Rows | None, may_clamp: bool = True) -> Rows:
        """Only the last addition writes `out`, so that may be any of the terms."""
        total, spare = terms[0], None
        for term in terms[1:-1]:
            total = spare = self._arithmetic.combine(total, term, spare, may_clamp)
        return self._arithmetic.combine(total, terms[-1], out, may_clamp)


class NumpyArithmetic:
    """The Arithmetic of a call on NumPy arrays."""

    def __init__(self, call: KernelCall) -> None:
        self._op, self._limit = call.op, call.clamp_limit

    def combine(
        self, a: Array, b: Array, out: Array | None = None, may_clamp: bool = True
    ) -> Array:
        result = combine(self._op, a, b, out)
        if self._limit and may_clamp and (beyond := ~np.isfinite(result)).any():
            # The kernel takes a maximum first, which turns a NaN into the lowest number.
            result[beyond] = np.where(result[beyond] == np.inf, self._limit, -self._limit)
        return result

    def copy(self, values: Array) -> Array:
        return values.copy()

    def zeros_like(self, values: Array) -> Array:
        return np.zeros_like(values)


def run_listing(listing: Listing, call: KernelCall, inputs: Inputs) -> list[Array]:
    """Each rank's output. `inputs` are left as they are."""
    width = call.chunk_elements // listing.rows_per_chunk
    ranks = [
        _RankBuffers(layout, array.view(call.kernel_type), width)
        for layout, array in zip(listing.layouts, inputs.arrays, strict=True)
    ]
    arithmetic = NumpyArithmetic(call)
    for tile in _tiles(call):
        windows = {rank: buffers.load_tile(tile) for rank, buffers in enumerate(ranks)}
        interpret(listing.instructions, ArrayMemory(windows, tile, arithmetic), {})
    return [
        inputs.shaped(buffers.output(len(chunks) * listing.rows_per_chunk).view(call.dtype))
        for buffers, chunks in zip(ranks, listing.contract.outputs, strict=True)
    ]


def _tiles(call: KernelCall) -> Iterator[Stretch]:
    width = _TILE_BYTES // call.kernel_type.itemsize
    for stretch in call.stretches:
        for start in range(stretch.start, stretch.stop, width):
            yield stretch._replace(start=start, stop=min(start + width, stretch.stop))


class _RankBuffers:
    """One rank's buffers, with `width` elements in a row. Scratch is only as wide as a tile."""

    def __init__(self, layout: RankLayout, given: Array, width: int) -> None:
        widths = width, width, min(width, _TILE_BYTES // given.itemsize)
        self._layout = layout
        self._given = given.reshape(-1 if width else 0, width)
        shapes = zip(layout.sizes, widths, strict=True)
        self._buffers = [np.zeros(shape, given.dtype) for shape in shapes]
        if layout.keeps_input and given.size:
            self._buffers[INPUT] = self._given

    def load_tile(self, tile: Stretch) -> list[Array]:
        """The windows on the part of each buffer that `tile` covers, with the input filled in."""
        views = [buffer[:, tile.start : tile.stop] for buffer in self._buffers[:SCRATCH]]
        scratch = self._buffers[SCRATCH][:, : tile.stop - tile.start]
        windows = self._layout.windows([*views, scratch])
        if not self._layout.keeps_input:
            windows[INPUT][: len(self._given)] = self._given[:, tile.start : tile.stop]
        return windows

    def output(self, rows: int) -> Array:
        buffer, first = self._layout.output
        storage = self._buffers[buffer]
        return (storage if rows == len(storage) else storage[first : first + rows].copy()).ravel()
