"""The objects in which a custom collective states and checks the contents of its buffers."""

from functools import total_ordering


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
