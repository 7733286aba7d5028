"""Runs a schedule on NumPy arrays, with the runtime's own grouping of operands."""

from collections.abc import Iterable, Iterator

import numpy as np

from msl.emulator.arithmetic import Array, combine
from msl.emulator.arrays import ArrayLike
from msl.emulator.calls import Call, chosen_placement, counts_bytes, make_call
from msl.emulator.contract import Inputs, checked_inputs
from msl.emulator.instructions import Layout, Listing, list_instructions
from msl.emulator.kernel import HALF_MAX, Stretch, perform
from msl.ir.collectives import INPUT, SCRATCH
from msl.loader.sources import Loaded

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
