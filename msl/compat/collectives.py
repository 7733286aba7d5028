"""MSCCLang's collectives, and the chunks and buffers that they are described in."""

import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import total_ordering
from typing import ClassVar, Protocol, overload

from msl.diagnostics import bad_call
from msl.ir import collectives as native
from msl.ir import values
from msl.ir.collectives import INPUT, OUTPUT
from msl.lang.memory import CALLER_BUFFERS, Buffer, Window

_MAX_ADDENDS = 1 << 20


@total_ordering
class Chunk:
    """One chunk of input. Where it started is its identity; where it is bound is only a label."""

    def __init__(
        self, origin_rank: int, origin_index: int, dst_rank: int = -1, dst_index: int = -1
    ) -> None:
        self.origin_rank = origin_rank
        self.origin_index = origin_index
        self.dst_rank = dst_rank
        self.dst_index = dst_index

    def reduce(self, dst: int, chunk: "Chunk | ReduceChunk") -> "ReduceChunk":
        """The sum of this and `chunk`, made on rank `dst`."""
        return ReduceChunk(dst, [self, *addends(chunk)])

    def __eq__(self, other: object) -> bool:
        return origin(self) == origin(other) if isinstance(other, Chunk) else NotImplemented

    def __lt__(self, other: "Chunk") -> bool:
        return origin(self) < origin(other) if isinstance(other, Chunk) else NotImplemented

    def __hash__(self) -> int:
        return hash(origin(self))

    def __repr__(self) -> str:
        return f"Chunk({self.origin_rank}, {self.origin_index})"


class ReduceChunk:
    """A sum of chunks. Their order does not matter, but how often each is counted does."""

    def __init__(self, creation_rank: int, chunks: list[Chunk]) -> None:
        self.creation_rank = creation_rank
        self.chunks = chunks

    def reduce(self, dst: int, chunk: "Chunk | ReduceChunk") -> "ReduceChunk":
        """The sum of this and `chunk`, made on rank `dst`."""
        return ReduceChunk(dst, [*self.chunks, *addends(chunk)])

    def _origins(self) -> list[tuple[int, int]]:
        return sorted(map(origin, self.chunks))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ReduceChunk):
            return NotImplemented
        return self._origins() == other._origins()

    def __hash__(self) -> int:
        return hash(tuple(self._origins()))

    def __repr__(self) -> str:
        return f"ReduceChunk({' + '.join(map(repr, sorted(self.chunks)))})"


def origin(chunk: Chunk) -> tuple[int, int]:
    return chunk.origin_rank, chunk.origin_index


def addends(chunk: Chunk | ReduceChunk) -> list[Chunk]:
    return chunk.chunks if isinstance(chunk, ReduceChunk) else [chunk]


Slot = Chunk | ReduceChunk | None
RankBuffers = dict[Buffer, list[Chunk | None]]
Windows = dict[int, dict[Hashable, Window]]
ChunkAt = Callable[[int, int], Chunk]
"""Gives the script's chunk that started at a rank and position."""


class BufferView(Sequence[Slot]):
    """A read-only list of the chunks that are now in one buffer of one rank."""

    def __init__(self, window: Window, chunk_at: ChunkAt) -> None:
        self._store, self._offset, self._length = window
        self._chunk_at = chunk_at

    def __len__(self) -> int:
        return min(self._length, len(self._store.values) - self._offset)

    @overload
    def __getitem__(self, index: int) -> Slot: ...
    @overload
    def __getitem__(self, index: slice) -> list[Slot]: ...
    def __getitem__(self, index: int | slice) -> Slot | list[Slot]:
        positions = range(self._offset, self._offset + len(self))
        if isinstance(index, slice):
            return [self._slot(position) for position in positions[index]]
        if not -len(positions) <= index < len(positions):
            raise IndexError(f"index {index} is outside a buffer of length {len(positions)}")
        return self._slot(positions[index])

    def _slot(self, position: int) -> Slot:
        value = self._store.values[position]
        if value is None:
            return None
        if origin := values.origin(value):
            return self._chunk_at(*origin)
        terms = values.terms(value)
        if terms.total() > _MAX_ADDENDS:
            problem = f"a sum on rank {self._store.rank} has over {_MAX_ADDENDS:,} addends"
            raise bad_call("limit", problem, f"found: {values.describe(value)}")
        return ReduceChunk(self._store.rank, [self._chunk_at(*term) for term in terms.elements()])

    def __eq__(self, other: object) -> bool:
        return list(self) == list(other) if isinstance(other, list | BufferView) else NotImplemented

    def __repr__(self) -> str:
        return repr(list(self))


class RankView(Mapping[Hashable, BufferView]):
    """A rank's buffers by name, scratch included."""

    def __init__(self, windows: dict[Hashable, Window], chunk_at: ChunkAt) -> None:
        self._windows, self._chunk_at = windows, chunk_at

    def __getitem__(self, name: Hashable) -> BufferView:
        return BufferView(self._windows[name], self._chunk_at)

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._windows)

    def __len__(self) -> int:
        return len(self._windows)

    def __repr__(self) -> str:
        return repr(dict(self))


def view(windows: Windows, chunk_at: ChunkAt) -> list[RankView]:
    """Returns what a script sees as `program.buffers`."""
    return [RankView(of_rank, chunk_at) for of_rank in windows.values()]


class HasBuffers(Protocol):
    """A program, as a collective's `check` sees it."""

    buffers: list[RankView]


class Collective:
    """The base of custom collectives, which define `init_buffers` and usually `check`."""

    name = "custom"
    root = 0

    def __init__(
        self,
        num_ranks: int,
        chunk_factor: int,
        inplace: bool,
        root: int = 0,
        num_ranks_per_node: int = -1,
        **kwargs: object,
    ) -> None:
        self.num_ranks = num_ranks
        self.chunk_factor = chunk_factor
        self.inplace = inplace
        # A subclass may have set its root before it calls this.
        self.root = root or self.root
        self.num_ranks_per_node = num_ranks if num_ranks_per_node == -1 else num_ranks_per_node
        self.name = "custom"

    def init_buffers(self) -> list[RankBuffers]:
        """For each rank, what its input and output hold at the start."""
        problem = f"{type(self).__name__} must define init_buffers(), to say where its data starts"
        raise bad_call("bad-collective", problem)

    def get_buffer_index(self, rank: int, buffer: Hashable, index: int) -> tuple[Hashable, int]:
        """The buffer and index that an address really means."""
        return buffer, index

    def check(self, prog: HasBuffers) -> bool | None:
        """Whether `prog.buffers` holds the right result, or None if there is no check."""
        return None


class _BuiltIn(Collective):
    """The base of MSCCLang's standard collectives.

    These methods run only if a script calls or overrides one. Otherwise `as_native` replaces the
    collective by msl's own.
    """

    _kind: ClassVar[type[native.Collective]]

    def __init__(
        self,
        num_ranks: int,
        chunk_factor: int,
        inplace: bool,
        root: int = 0,
        num_ranks_per_node: int = -1,
        **kwargs: object,
    ) -> None:
        super().__init__(num_ranks, chunk_factor, inplace, root, num_ranks_per_node)
        self.name = self._native().name

    def _native(self) -> native.Collective:
        return self._kind(self.num_ranks, self.chunk_factor, self.inplace)

    def init_buffers(self) -> list[RankBuffers]:
        collective = self._native()
        return [_starting_buffers(collective, rank) for rank in range(collective.ranks)]

    def get_buffer_index(self, rank: int, buffer: Hashable, index: int) -> tuple[Hashable, int]:
        if not self.inplace or buffer not in CALLER_BUFFERS:
            return buffer, index
        storage, offset = self._native().window(rank, CALLER_BUFFERS.index(buffer))
        return CALLER_BUFFERS[storage], offset + index

    def check(self, prog: HasBuffers) -> bool | None:
        collective = self._native()
        correct = True
        for rank in range(collective.ranks):
            for index, expected in enumerate(collective.ends_with(rank)):
                buffer, position = self.get_buffer_index(rank, Buffer.output, index)
                held = prog.buffers[rank][buffer]
                chunk = held[position] if position < len(held) else None
                found = values.sum_of(map(origin, addends(chunk))) if chunk else None
                if expected and found != expected:
                    _, words = values.fault(expected, found)
                    print(f"rank {rank} output[{index}] {words}", file=sys.stderr)
                    correct = False
        return correct


class AllReduce(_BuiltIn):
    """Every rank ends with the sum of all inputs, of `chunk_factor` chunks each."""

    _kind = native.AllReduce

    def __init__(
        self,
        num_ranks: int,
        chunk_factor: int,
        inplace: bool,
        num_ranks_per_node: int = -1,
        **kwargs: object,
    ) -> None:
        super().__init__(num_ranks, chunk_factor, inplace, 0, num_ranks_per_node)


class AllGather(_BuiltIn):
    """Block q of every output is the input of rank q."""

    _kind = native.AllGather

    def __init__(
        self, num_ranks: int, chunk_factor: int, inplace: bool, create_all_chunks: bool = False
    ) -> None:
        super().__init__(num_ranks, chunk_factor, inplace)
        self.create_all_chunks = create_all_chunks


class ReduceScatter(_BuiltIn):
    """Rank r ends with the sum of block r of all inputs."""

    _kind = native.ReduceScatter


class AllToAll(_BuiltIn):
    """Block q of rank r's output is block r of rank q's input."""

    _kind = native.AllToAll


class Broadcast(_BuiltIn):
    """Every rank ends with the root's input."""

    _kind = native.Broadcast

    def __init__(
        self,
        num_ranks: int,
        chunk_factor: int,
        inplace: bool,
        root: int = 0,
        create_all_chunks: bool = False,
    ) -> None:
        super().__init__(num_ranks, chunk_factor, inplace, root)
        self.create_all_chunks = create_all_chunks

    def _native(self) -> native.Collective:
        return native.Broadcast(self.num_ranks, self.chunk_factor, self.inplace, self.root)


class SendRecv(_BuiltIn):
    """Two ranks exchange their inputs."""

    _kind = native.SendRecv

    def _native(self) -> native.Collective:
        if self.num_ranks != 2:
            raise bad_call("bad-argument", f"SendRecv is between 2 ranks, not {self.num_ranks}")
        return super()._native()


def as_native(collective: Collective) -> native.Collective | None:
    """msl's own form of a built-in collective; None if the script has changed what it means."""
    if not isinstance(collective, _BuiltIn) or collective.name != collective._kind.name:
        return None
    methods = "init_buffers", "get_buffer_index", "check"
    if any(overrides(collective, method, _BuiltIn) for method in methods):
        return None
    return collective._native()


def overrides(collective: Collective, method: str, base: type[Collective]) -> bool:
    """Whether a subclass, or the object itself, has replaced that method of `base`."""
    return getattr(getattr(collective, method), "__func__", None) is not getattr(base, method)


def _starting_buffers(collective: native.Collective, rank: int) -> RankBuffers:
    inputs = [
        Chunk(rank, index, *collective.destination(rank, index)) if value else None
        for index, value in enumerate(collective.starts_with(rank))
    ]
    outputs: list[Chunk | None] = [None] * collective.size(rank, OUTPUT)
    if collective.inplace and len(inputs) == len(outputs):
        outputs = inputs
    elif collective.inplace and collective.storage == OUTPUT:
        start = collective.window(rank, INPUT)[1]
        outputs[start : start + len(inputs)] = inputs
    elif collective.inplace:
        start = collective.window(rank, OUTPUT)[1]
        outputs = inputs[start : start + len(outputs)]
    return {Buffer.input: inputs, Buffer.output: outputs}
