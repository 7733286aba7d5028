"""`prog.buffers[rank][buffer][index]`: a read-only view that makes each chunk when it is read."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import overload

from msl.compat.chunks import Chunk, ReduceChunk
from msl.diagnostics import bad_call
from msl.ir import values
from msl.lang.memory import Window

Slot = Chunk | ReduceChunk | None
Windows = dict[int, dict[Hashable, Window]]
ChunkAt = Callable[[int, int], Chunk]
"""The script's chunk that started at a rank and position."""

_MOST_ADDENDS = 1 << 20


class BufferView(Sequence[Slot]):
    """One buffer of one rank."""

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
        if terms.total() > _MOST_ADDENDS:
            problem = f"a sum on rank {self._store.rank} has over {_MOST_ADDENDS:,} addends"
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
    return [RankView(of_rank, chunk_at) for of_rank in windows.values()]
