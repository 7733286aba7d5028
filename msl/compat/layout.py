"""Reads a custom collective's `init_buffers` and `get_buffer_index` into memory to trace on.

Each rank gets a main store, which holds its starting data, and a separate output. The output is
empty where the script makes one buffer part of the other. Values name positions in the main store
rather than the script's chunks, which need not be distinct and which the runtime never sees.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msl.compat.chunks import Chunk
from msl.compat.collectives import Collective
from msl.diagnostics import ArgumentError, bad_call, plural
from msl.ir import values
from msl.ir.custom import Tabulated
from msl.ir.values import Contents
from msl.lang.memory import CALLER_BUFFERS, Buffer, Memory, Store

Chunks = list[Chunk | None]


class _Rank(NamedTuple):
    main: Chunks
    main_name: Buffer = Buffer.input
    output_size: int = 0
    inner: tuple[int, int] | None = None
    """The offset and length of the other buffer, if it is one stretch of the main store."""
    aliased: bool = True


class Layout:
    """Where the data of a custom collective starts, and which of its buffers are the same."""

    def __init__(self, collective: Collective) -> None:
        buffers = collective.init_buffers()
        if not isinstance(buffers, Sequence) or len(buffers) != collective.num_ranks:
            expected = plural(collective.num_ranks, "dict")
            raise _misdeclared(collective, f"must return a list of {expected}, one for each rank")
        pairs = [_lists(collective, rank, of_rank) for rank, of_rank in enumerate(buffers)]
        # In place, outputs that start as copies of the inputs can only mean that they are them.
        twins = collective.inplace and all(inputs == outputs for inputs, outputs in pairs)
        self._ranks = [
            _Rank(list(inputs), inner=(0, len(inputs)))
            if twins or (inputs is outputs and inputs)
            else _two_lists(collective, rank, inputs, outputs)
            for rank, (inputs, outputs) in enumerate(pairs)
        ]
        self.inplace = bool(collective.inplace) or any(rank.aliased for rank in self._ranks)
        self.starts: list[Contents] = [
            [
                value if chunk else None
                for chunk, value in zip(main, values.inputs(rank, 0, len(main)), strict=True)
            ]
            for rank, (main, *_) in enumerate(self._ranks)
        ]
        self.stores: list[tuple[Store, Store]] = []
        """Each rank's main store and separate output, once `arrange` has run."""

    def for_tracing(self) -> Tabulated:
        """A collective with these stores, which demands nothing."""
        ends: list[Contents] = [[None] * rank.output_size for rank in self._ranks]
        return Tabulated(self.starts, ends, inplace=False)

    def arrange(self, memory: Memory) -> None:
        """Points the buffers' names at the right stores of a memory made from `for_tracing`."""
        for rank, windows in zip(self._ranks, memory.windows.values(), strict=True):
            whole, separate = windows[Buffer.input], windows[Buffer.output]
            main = whole[0]
            main.name = rank.main_name
            other = Buffer.output if rank.main_name is Buffer.input else Buffer.input
            windows[rank.main_name] = whole
            windows[other] = (main, *rank.inner) if rank.inner else separate
            self.stores.append((main, separate[0]))

    def chunk_at(self, rank: int, position: int) -> Chunk:
        chunk = self._ranks[rank].main[position]
        assert chunk is not None
        return chunk


def _lists(collective: Collective, rank: int, buffers: object) -> tuple[Chunks, Chunks]:
    if not isinstance(buffers, Mapping):
        raise _misdeclared(collective, f"must give a dict of buffers for rank {rank}")
    for name, chunks in buffers.items():
        if not isinstance(chunks, Sequence) or not all(isinstance(c, Chunk | None) for c in chunks):
            raise _misdeclared(collective, f"must fill the lists of rank {rank} with Chunk or None")
        if name not in CALLER_BUFFERS and any(chunks):
            raise _starts_outside_input(collective, rank, f"scratch {name!r}")
    return buffers.get(Buffer.input, []), buffers.get(Buffer.output, [])


def _two_lists(collective: Collective, rank: int, inputs: Chunks, outputs: Chunks) -> _Rank:
    def lands_in(buffer: Buffer, length: int, other: Buffer) -> dict[int, int]:
        indices = range(max(length, 1))
        meanings = (collective.get_buffer_index(rank, buffer, index) for index in indices)
        return {index: position for index, (name, position) in enumerate(meanings) if name is other}

    if positions := lands_in(Buffer.input, len(inputs), Buffer.output):
        main = list(outputs)
        for index, chunk in enumerate(inputs):
            if not 0 <= positions.get(index, -1) < len(main):
                problem = f"get_buffer_index() puts only part of rank {rank}'s input in its output"
                raise bad_call("bad-collective", f"{type(collective).__name__}.{problem}")
            main[positions[index]] = main[positions[index]] or chunk
        return _Rank(main, Buffer.output, inner=_stretch(positions, len(inputs), len(main)))

    positions = lands_in(Buffer.output, len(outputs), Buffer.input)
    if inner := _stretch(positions, len(outputs), len(inputs)):
        return _Rank(list(inputs), inner=inner)
    for index, chunk in enumerate(outputs):
        if chunk and index not in positions:
            raise _starts_outside_input(collective, rank, f"output[{index}]")
    return _Rank(list(inputs), output_size=len(outputs), aliased=bool(positions))


def _stretch(positions: dict[int, int], length: int, room: int) -> tuple[int, int] | None:
    start = positions.get(0, -1)
    consecutive = all(positions.get(index) == start + index for index in range(length))
    return (start, length) if consecutive and 0 <= start <= room - length else None


def _starts_outside_input(collective: Collective, rank: int, place: str) -> ArgumentError:
    problem = f"puts a chunk in rank {rank} {place}, but a caller passes data only in the input"
    return _misdeclared(collective, problem)


def _misdeclared(collective: Collective, problem: str) -> ArgumentError:
    return bad_call("bad-collective", f"{type(collective).__name__}.init_buffers() {problem}")
