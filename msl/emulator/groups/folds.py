"""NCCL's own ring and tree reductions, with its order of operands."""

from collections.abc import Iterator, Sequence

import numpy as np

from msl.emulator.numerics import Array, combine, integer_average, is_float
from msl.nccl.communicator import Communicator, ElementRange, LaunchConfig, ring_chunks, tree_chunks
from msl.nccl.graphs import Tree

_TILE_BYTES = 1 << 18
"""This much of a chunk is folded at a time, so that the running sum stays in the cache."""


def all_reduce(
    communicator: Communicator, config: LaunchConfig, buffers: Sequence[Array], op: str
) -> None:
    """Replaces each of `buffers` by the reduction of them all."""
    fold, count, width = _Fold(config, buffers, op), buffers[0].size, buffers[0].itemsize
    is_ring = config.algorithm == "Ring"
    if is_ring:
        chunks = ring_chunks(communicator, config, count, width, len(buffers))
    else:
        chunks = tree_chunks(communicator, config, count, width)
    for chunk in chunks:
        ring, tree = communicator.channels[chunk.channel]
        for tile in _tiles(chunk, width):
            result = fold.along(ring, chunk.last, tile) if is_ring else fold.up(tree, tile)
            for buffer in buffers:
                buffer[tile] = result


def reduce_scatter(
    communicator: Communicator, config: LaunchConfig, blocks: Sequence[Sequence[Array]], op: str
) -> list[Array]:
    """Each rank's output, where `blocks[j][r]` is what rank `j` gives to rank `r`."""
    model = blocks[0][0]
    chunks = list(ring_chunks(communicator, config, model.size, model.itemsize, 1))
    outputs = [np.empty_like(model) for _ in blocks]
    for rank, output in enumerate(outputs):
        fold = _Fold(config, [given[rank] for given in blocks], op)
        for chunk in chunks:
            ring = communicator.channels[chunk.channel].ring
            for tile in _tiles(chunk, model.itemsize):
                output[tile] = fold.along(ring, ring.index(rank), tile)
    return outputs


def _tiles(chunk: ElementRange, element_bytes: int) -> Iterator[slice]:
    step = _TILE_BYTES // element_bytes
    return (slice(at, min(at + step, chunk.stop)) for at in range(chunk.start, chunk.stop, step))


class _Fold:
    """The reduction of two or more ranks' inputs, a tile at a time. It leaves them as they are."""

    def __init__(self, config: LaunchConfig, inputs: Sequence[Array], op: str) -> None:
        dtype, ranks = inputs[0].dtype, len(inputs)
        self._inputs, self._op = inputs, "sum" if op == "avg" else op
        self._own_first = config.protocol == "Simple"
        # A float average scales each input first; an integer one divides the sum.
        self._divisor = ranks if op == "avg" and not is_float(dtype) else None
        self._scale = None
        if op == "avg" and is_float(dtype):
            share = np.array([1 / ranks], np.float64 if dtype == np.float64 else np.float32)
            self._scale = share.astype(dtype)

    def along(self, ring: Sequence[int], last: int, tile: slice) -> Array:
        first, *others = *ring[last + 1 :], *ring[: last + 1]
        value, scratch = self._own(first, tile), None
        for rank in others:
            value = scratch = self._combine(self._own(rank, tile), value, scratch)
        return self._finished(value)

    def up(self, tree: Tree, tile: slice) -> Array:
        """Reduces towards the root, depth first, so that few partial sums are alive at once."""
        path = [(self._own(tree.root, tile), iter(tree.children[tree.root]))]
        while True:
            value, waiting = path[-1]
            if (child := next(waiting, None)) is not None:
                path.append((self._own(child, tile), iter(tree.children[child])))
            elif len(path) == 1:
                return self._finished(value)
            else:
                path.pop()
                path[-1] = self._combine(path[-1][0], value, None), path[-1][1]

    def _own(self, rank: int, tile: slice) -> Array:
        values = self._inputs[rank][tile]
        return values if self._scale is None else combine("prod", values, self._scale)

    def _combine(self, own: Array, received: Array, out: Array | None) -> Array:
        first, second = (own, received) if self._own_first else (received, own)
        return combine(self._op, first, second, out)

    def _finished(self, total: Array) -> Array:
        return total if self._divisor is None else integer_average(total, self._divisor)
