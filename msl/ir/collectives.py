"""Collectives: what each buffer starts with and must end with."""

import copy
from collections.abc import Iterable
from typing import Self

from msl.diagnostics import bad_call, plural
from msl.ir import values
from msl.ir.values import Contents
from msl.support.units import MAX_BUFFER_CHUNKS, MAX_TOTAL_CHUNKS, checked_integer, rank_count

INPUT, OUTPUT, SCRATCH = range(3)
BUFFER_NAMES = "input", "output", "scratch"
COUNTED_FOR_ALL_RANKS = "allgather", "reduce_scatter", "alltoall"
"""Collectives whose size is the call's `count` times the number of ranks."""


class Collective:
    """A collective over `ranks` ranks whose data comes in blocks of `chunk_factor` chunks.

    In place, the smaller buffer is a window on the larger, which is the `storage`.
    """

    name: str
    root: int | None = None
    _block_per_rank: int | None = None
    """The buffer, if any, that holds a block for each rank while the other holds one block."""

    def __init__(self, ranks: int, chunk_factor: int = 1, inplace: bool = False) -> None:
        self.ranks = rank_count(ranks)
        self.chunk_factor = checked_integer(chunk_factor, "chunk_factor", minimum=1)
        self.inplace = bool(inplace)
        check_buffer_size(self.ranks, self.largest_buffer)

    def size(self, rank: int, buffer: int) -> int:
        """The chunks that a program can address in the input or output of `rank`."""
        return self.chunk_factor * (self.ranks if buffer == self._block_per_rank else 1)

    def provides(self, rank: int, buffer: int) -> bool:
        """Whether a caller on `rank` really passes this buffer."""
        return True

    def starts_with(self, rank: int) -> Contents:
        """The input of `rank`."""
        return values.inputs(rank, 0, self.size(rank, INPUT))

    def ends_with(self, rank: int) -> Contents:
        """The output that `rank` must end with; None where anything will do."""
        raise NotImplementedError

    def destination(self, rank: int, index: int) -> tuple[int, int]:
        """The (rank, output index) that an input chunk is bound for; -1 for several ranks."""
        return -1, index

    @property
    def largest_buffer(self) -> int:
        return max(self.size(0, INPUT), self.size(0, OUTPUT))

    @property
    def chunks_per_loop(self) -> int:
        """The chunks that the runtime cuts a call's size into."""
        return self.largest_buffer

    @property
    def storage(self) -> int:
        """The buffer that holds both the input and the output of an in-place call."""
        return OUTPUT if self._block_per_rank == OUTPUT else INPUT

    def window(self, rank: int, buffer: int) -> tuple[int, int]:
        """The buffer and offset at which the input or output of `rank` really begins."""
        if not self.inplace or buffer == self.storage:
            return buffer, 0
        return self.storage, 0 if self._block_per_rank is None else rank * self.chunk_factor

    def replicated(self, instances: int) -> Self:
        """The same collective with each chunk cut into `instances`."""
        result = copy.copy(self)
        result.chunk_factor *= instances
        return result

    def placed(self, inplace: bool) -> Self:
        """The same collective, in place or out of place."""
        result = copy.copy(self)
        result.inplace = inplace
        return result

    def _rank(self, value: object, what: str) -> int:
        rank = checked_integer(value, what)
        if not 0 <= rank < self.ranks:
            known = f"the collective's {plural(self.ranks, 'rank')}"
            raise bad_call("bad-rank", f"{what} is rank {rank}, which is not among {known}")
        return rank

    def _gathered(self, start: int) -> Contents:
        return values.gathered(self.ranks, start, self.chunk_factor)

    def __repr__(self) -> str:
        root = "" if self.root is None else f", root={self.root}"
        arguments = f"{self.ranks}, chunk_factor={self.chunk_factor}, inplace={self.inplace}{root}"
        return f"{type(self).__name__}({arguments})"


def check_buffer_size(ranks: int, chunks: int) -> None:
    """Raises an error if buffers of `chunks` chunks on `ranks` ranks are over a limit."""
    if chunks > MAX_BUFFER_CHUNKS:
        problem = f"a buffer of {chunks:,} chunks is over the runtimes' {MAX_BUFFER_CHUNKS:,}"
    elif ranks * chunks > MAX_TOTAL_CHUNKS:
        problem = (
            f"{ranks:,} buffers of {chunks:,} chunks are over msl's {MAX_TOTAL_CHUNKS:,} in all"
        )
    else:
        return
    raise bad_call("limit", f"{problem}; lower chunk_factor or instances")


class AllReduce(Collective):
    """Every rank ends with the sum of all inputs."""

    name = "allreduce"

    def ends_with(self, rank: int) -> Contents:
        return values.sums(self.ranks, 0, self.chunk_factor)


class AllGather(Collective):
    """Block q of every output is the input of rank q."""

    name = "allgather"
    _block_per_rank = OUTPUT

    def ends_with(self, rank: int) -> Contents:
        return self._gathered(0)

    def destination(self, rank: int, index: int) -> tuple[int, int]:
        return -1, rank * self.chunk_factor + index


class ReduceScatter(Collective):
    """Rank r ends with the sum of block r of all inputs."""

    name = "reduce_scatter"
    _block_per_rank = INPUT

    def ends_with(self, rank: int) -> Contents:
        return values.sums(self.ranks, rank * self.chunk_factor, self.chunk_factor)

    def destination(self, rank: int, index: int) -> tuple[int, int]:
        return divmod(index, self.chunk_factor)


class AllToAll(Collective):
    """Block q of rank r's output is block r of rank q's input."""

    name = "alltoall"

    def size(self, rank: int, buffer: int) -> int:
        return self.chunk_factor * self.ranks

    def ends_with(self, rank: int) -> Contents:
        return self._gathered(rank * self.chunk_factor)

    def destination(self, rank: int, index: int) -> tuple[int, int]:
        block, within = divmod(index, self.chunk_factor)
        return block, rank * self.chunk_factor + within


class Rooted(Collective):
    """A collective with one buffer that only the root passes."""

    root: int
    _root_only: int
    """The buffer that only the root passes."""

    def __init__(
        self, ranks: int, chunk_factor: int = 1, inplace: bool = False, root: int = 0
    ) -> None:
        super().__init__(ranks, chunk_factor, inplace)
        self.root = self._rank(root, "the root")

    def provides(self, rank: int, buffer: int) -> bool:
        return rank == self.root or buffer != self._root_only

    def starts_with(self, rank: int) -> Contents:
        if self.provides(rank, INPUT):
            return super().starts_with(rank)
        return [None] * self.size(rank, INPUT)

    def ends_with(self, rank: int) -> Contents:
        if self.provides(rank, OUTPUT):
            return self._result(rank)
        return [None] * self.size(rank, OUTPUT)

    @property
    def chunks_per_loop(self) -> int:
        return self.chunk_factor

    def _result(self, rank: int) -> Contents:
        raise NotImplementedError


class Broadcast(Rooted):
    """Every rank ends with the root's input."""

    name = "broadcast"
    _root_only = INPUT

    def _result(self, rank: int) -> Contents:
        return values.inputs(self.root, 0, self.chunk_factor)


class Reduce(Rooted):
    """The root ends with the sum of all inputs."""

    name = "reduce"
    _root_only = OUTPUT

    def _result(self, rank: int) -> Contents:
        return values.sums(self.ranks, 0, self.chunk_factor)

    def destination(self, rank: int, index: int) -> tuple[int, int]:
        return self.root, index


class Gather(Rooted):
    """Block q of the root's output is the input of rank q."""

    name = "gather"
    _root_only = _block_per_rank = OUTPUT

    def _result(self, rank: int) -> Contents:
        return self._gathered(0)

    def destination(self, rank: int, index: int) -> tuple[int, int]:
        return self.root, rank * self.chunk_factor + index


class Scatter(Rooted):
    """Rank r ends with block r of the root's input."""

    name = "scatter"
    _root_only = _block_per_rank = INPUT

    def _result(self, rank: int) -> Contents:
        return values.inputs(self.root, rank * self.chunk_factor, self.chunk_factor)

    def destination(self, rank: int, index: int) -> tuple[int, int]:
        return divmod(index, self.chunk_factor)


class SendRecv(Collective):
    """For each (source, destination) in `pairs`, the destination ends with the source's input.

    By default every rank sends to the next, so two ranks exchange their data.
    """

    name = "sendrecv"

    def __init__(
        self,
        ranks: int = 2,
        chunk_factor: int = 1,
        inplace: bool = False,
        pairs: Iterable[tuple[int, int]] | None = None,
    ) -> None:
        super().__init__(ranks, chunk_factor, inplace)
        if pairs is None:
            pairs = [(rank, (rank + 1) % self.ranks) for rank in range(self.ranks)]
        try:
            given = [(source, destination) for source, destination in pairs]
        except (TypeError, ValueError):
            problem = f"`pairs` must be a list of (source, destination), not {pairs!r}"
            raise bad_call("bad-argument", problem) from None
        self.pairs = [(self._rank(s, "a source"), self._rank(d, "a destination")) for s, d in given]
        self._destination_of = dict(self.pairs)
        self._source_of = {destination: source for source, destination in self.pairs}
        if not len(self.pairs) == len(self._destination_of) == len(self._source_of):
            raise bad_call("bad-argument", "in `pairs` a rank may send once and receive once")

    def provides(self, rank: int, buffer: int) -> bool:
        return rank in (self._destination_of if buffer == INPUT else self._source_of)

    def starts_with(self, rank: int) -> Contents:
        if rank in self._destination_of:
            return super().starts_with(rank)
        return [None] * self.chunk_factor

    def ends_with(self, rank: int) -> Contents:
        if rank in self._source_of:
            return values.inputs(self._source_of[rank], 0, self.chunk_factor)
        return [None] * self.chunk_factor

    def destination(self, rank: int, index: int) -> tuple[int, int]:
        return self._destination_of[rank], index


COLLECTIVES: dict[str, type[Collective]] = {
    kind.name: kind
    for kind in (AllReduce, AllGather, ReduceScatter, AllToAll, Broadcast, Reduce, Gather, Scatter)
}


def collective_called(name: str) -> type[Collective] | None:
    """The collective that a user means by `name`, whatever its case, `-` and `_`."""
    plain = name.lower().replace("-", "").replace("_", "")
    return next((kind for n, kind in COLLECTIVES.items() if n.replace("_", "") == plain), None)


def bus_factor(collective: str, ranks: int) -> float:
    """Bus bandwidth over algorithm bandwidth, as nccl-tests defines it."""
    if collective in ("broadcast", "reduce") or collective not in COLLECTIVES:
        return 1.0
    return (ranks - 1) / ranks * (2 if collective == "allreduce" else 1)


def blocks_in_size(collective: str, ranks: int) -> int:
    """The size that nccl-tests reports for a call, divided by the size that the runtime sees.

    For gather and scatter, the runtime counts only one rank's block.
    """
    return ranks if collective in ("gather", "scatter") else 1
