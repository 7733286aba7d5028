"""`msccl.collectives`: collectives as the ranks that have each chunk, and those that need it.

This is the vocabulary of a synthesizer. Programs do not use it, but many scripts import it.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

Condition = Callable[[int, int], bool]
"""Whether a rank holds a chunk."""


class Chunk(NamedTuple):
    """A chunk, as the ranks that start and end with it. Chunks with one `address` are summed."""

    precondition: frozenset[int]
    postcondition: frozenset[int]
    address: int


class Collective:
    """A named list of chunks over `num_nodes` ranks."""

    def __init__(self, name: str, num_nodes: int, chunks: Sequence[Chunk]) -> None:
        self.name = name
        self.num_nodes = num_nodes
        self.num_chunks = len(chunks)
        self.is_combining = len({chunk.address for chunk in chunks}) < len(chunks)
        self._chunks = chunks

    def ranks(self) -> range:
        return range(self.num_nodes)

    def chunks(self) -> range:
        return range(self.num_chunks)

    def precondition(self, rank: int, chunk: int) -> bool:
        return rank in self._chunks[chunk].precondition

    def postcondition(self, rank: int, chunk: int) -> bool:
        return rank in self._chunks[chunk].postcondition

    def address(self, chunk: int) -> int:
        return self._chunks[chunk].address

    def __repr__(self) -> str:
        return f"<{self.name} of msccl.collectives>"


def build_collective(
    name: str,
    num_nodes: int,
    num_chunks: int,
    precondition: Condition,
    postcondition: Condition,
    address: Callable[[int], int] = lambda chunk: chunk,
) -> Collective:
    def holders(condition: Condition, chunk: int) -> frozenset[int]:
        return frozenset(rank for rank in range(num_nodes) if condition(rank, chunk))

    chunks = [
        Chunk(holders(precondition, chunk), holders(postcondition, chunk), address(chunk))
        for chunk in range(num_chunks)
    ]
    return Collective(name, num_nodes, chunks)


def allgather(n: int) -> Collective:
    return build_collective(f"Allgather(n={n})", n, n, _round_robin(n), _everywhere)


def allreduce(n: int) -> Collective:
    return build_collective(f"Allreduce(n={n})", n, n, _round_robin(n), _everywhere, _one_sum)


def alltoall(n: int) -> Collective:
    return build_collective(f"Alltoall(n={n})", n, n * n, _round_robin(n), _in_blocks(n, range(n)))


def reduce_scatter(n: int) -> Collective:
    name, blocks = f"ReduceScatter(n={n})", _in_blocks(n, range(n))
    return build_collective(name, n, n * n, _round_robin(n), blocks, lambda chunk: chunk // n)


def scan(n: int) -> Collective:
    name = f"Scan(n={n})"
    return build_collective(
        name, n, n, _round_robin(n), lambda rank, chunk: chunk <= rank, _one_sum
    )


def broadcast(n: int, root: int) -> Collective:
    name = f"Broadcast(n={n},root={root})"
    return build_collective(name, n, 1, _in_blocks(1, [root]), _everywhere)


def reduce(n: int, root: int) -> Collective:
    name = f"Reduce(n={n},root={root})"
    return build_collective(name, n, n, _round_robin(n), _in_blocks(n, [root]), _one_sum)


def gather(n: int, root: int) -> Collective:
    return build_collective(
        f"Gather(n={n},root={root})", n, n, _round_robin(n), _in_blocks(n, [root])
    )


def scatter(n: int, root: int) -> Collective:
    return build_collective(
        f"Scatter(n={n},root={root})", n, n, _in_blocks(n, [root]), _round_robin(n)
    )


def multiroot_broadcast(n: int, roots: Sequence[int]) -> Collective:
    name = f"MultirootBroadcast(n={n},roots={tuple(roots)})"
    return build_collective(name, n, len(roots), _in_blocks(1, roots), _everywhere)


def multiroot_gather(n: int, roots: Sequence[int]) -> Collective:
    name = f"MultirootGather(n={n},roots={tuple(roots)})"
    return build_collective(name, n, n * len(roots), _round_robin(n), _in_blocks(n, roots))


def multiroot_scatter(n: int, roots: Sequence[int]) -> Collective:
    name = f"MultirootScatter(n={n},roots={tuple(roots)})"
    return build_collective(name, n, n * len(roots), _in_blocks(n, roots), _round_robin(n))


def _round_robin(ranks: int) -> Condition:
    return lambda rank, chunk: rank == chunk % ranks


def _in_blocks(length: int, owners: Sequence[int]) -> Condition:
    return lambda rank, chunk: rank == owners[chunk // length]


def _everywhere(rank: int, chunk: int) -> bool:
    return True


def _one_sum(chunk: int) -> int:
    return 0
