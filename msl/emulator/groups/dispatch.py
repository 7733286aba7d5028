"""Gives each call of a group to a loaded file or to NCCL's own algorithm, and records which."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from msl.emulator.calls import PreparedFile
from msl.emulator.groups.cluster import Cluster, Request
from msl.emulator.numerics import TYPES, Array, combine, integer_average, is_float
from msl.nccl.communicator import Chunk, Communicator, Plan, ring_chunks, tree_chunks
from msl.nccl.graphs import Tree
from msl.nccl.machine import Machine
from msl.support.units import format_size

_TILE_BYTES = 1 << 18
"""This much of a chunk is folded at a time, so that the running sum stays in the cache."""


def all_reduce(communicator: Communicator, plan: Plan, buffers: Sequence[Array], op: str) -> None:
    """In place."""
    fold, count, width = _Fold(plan, buffers, op), buffers[0].size, buffers[0].itemsize
    is_ring = plan.algorithm == "Ring"
    if is_ring:
        chunks = ring_chunks(communicator, plan, count, width, len(buffers))
    else:
        chunks = tree_chunks(communicator, plan, count, width)
    for chunk in chunks:
        ring, tree = communicator.channels[chunk.channel]
        for tile in _tiles(chunk, width):
            result = fold.along(ring, chunk.last, tile) if is_ring else fold.up(tree, tile)
            for buffer in buffers:
                buffer[tile] = result


def reduce_scatter(
    communicator: Communicator, plan: Plan, blocks: Sequence[Sequence[Array]], op: str
) -> list[Array]:
    """`blocks[j][r]` is what rank `j` gives to rank `r`."""
    model = blocks[0][0]
    chunks = list(ring_chunks(communicator, plan, model.size, model.itemsize, 1))
    outputs = [np.empty_like(model) for _ in blocks]
    for rank, output in enumerate(outputs):
        fold = _Fold(plan, [given[rank] for given in blocks], op)
        for chunk in chunks:
            ring = communicator.channels[chunk.channel].ring
            for tile in _tiles(chunk, model.itemsize):
                output[tile] = fold.along(ring, ring.index(rank), tile)
    return outputs


def _tiles(chunk: Chunk, element_bytes: int) -> Iterator[slice]:
    step = _TILE_BYTES // element_bytes
    return (slice(at, min(at + step, chunk.stop)) for at in range(chunk.start, chunk.stop, step))


class _Fold:
    """Reduces a tile of two or more ranks' inputs, which it leaves as they are."""

    def __init__(self, plan: Plan, inputs: Sequence[Array], op: str) -> None:
        dtype, ranks = inputs[0].dtype, len(inputs)
        self._inputs, self._op = inputs, "sum" if op == "avg" else op
        self._own_first = plan.protocol == "Simple"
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
        """Depth first, so that few partial sums are alive at once."""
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


Blocks = Sequence[Sequence[Array]]


class CallRecord(NamedTuple):
    """What ran a call of `size` bytes, counted as nccl-tests counts them.

    `file` is the schedule's path, or its program's name; None if NCCL ran the call. `algorithm` is
    MSCCL, Ring, Tree, SendRecv or Copy. `passed_over` says why other files were not selected.
    """

    collective: str
    size: int
    inplace: bool
    file: str | None
    algorithm: str
    protocol: str | None = None
    channels: int | None = None
    threads: int | None = None
    passed_over: tuple[str, ...] = ()

    def __str__(self) -> str:
        call = f"{self.collective} of {format_size(self.size)}"
        runner = self.file or " ".join(filter(None, ("NCCL", self.algorithm, self.protocol)))
        return "\n".join([f"{call}: {runner}", *(f"  not {why}" for why in self.passed_over)])


class Dispatcher:
    def __init__(self, machine: Machine, cluster: Cluster) -> None:
        bundled = cluster.runtime.env if cluster.runtime else {}
        self.communicator = Communicator(machine, {**bundled, **cluster.env})
        self._ranks, self._runtime = machine.ranks, cluster.runtime
        self._files = cluster.runtime.loaded_by(machine.ranks) if cluster.runtime else []

    def all_reduce(self, buffers: Sequence[Array], op: str, inplace: bool) -> CallRecord:
        """The results replace `buffers`."""
        model = buffers[0]
        request = Request("allreduce", model.nbytes, model.itemsize, inplace, op)
        file, plan, record = self._choose(request)
        if file:
            for buffer, result in zip(buffers, file.execute(buffers, op), strict=True):
                buffer[...] = result
        elif plan:
            all_reduce(self.communicator, plan, buffers, op)
        return record

    def reduce_scatter(
        self, blocks: Blocks, op: str, inplace: bool
    ) -> tuple[list[Array], CallRecord]:
        model = blocks[0][0]
        request = Request("reduce_scatter", model.nbytes * self._ranks, model.itemsize, inplace, op)
        file, plan, record = self._choose(request)
        if file:
            return file.execute(map(np.concatenate, blocks), op), record
        if plan:
            return reduce_scatter(self.communicator, plan, blocks, op), record
        return [model.copy() for _ in blocks], record

    def all_gather(self, inputs: Sequence[Array], inplace: bool) -> tuple[Blocks, CallRecord]:
        size, width = inputs[0].nbytes * self._ranks, _as_sent(inputs[0]).itemsize
        file, _, record = self._choose(Request("allgather", size, width, inplace))
        if file:
            return self._moved(file, inputs), record
        return [[array.copy() for array in inputs]] * self._ranks, record

    def all_to_all(self, blocks: Blocks, inplace: bool) -> tuple[Blocks, CallRecord]:
        size, width = sum(block.nbytes for block in blocks[0]), _as_sent(blocks[0][0]).itemsize
        is_even = len({block.size for row in blocks for block in row}) == 1
        file, _, record = self._choose(Request("alltoall", size, width, inplace), is_even)
        if file:
            return self._moved(file, [np.concatenate(row) for row in blocks]), record
        return [[block.copy() for block in row] for row in zip(*blocks, strict=True)], record

    def _moved(self, file: PreparedFile, inputs: Sequence[Array]) -> Blocks:
        outputs = file.execute(map(_as_sent, inputs))
        return [np.split(output.view(inputs[0].dtype), self._ranks) for output in outputs]

    def _choose(
        self, request: Request, may_use_file: bool = True
    ) -> tuple[PreparedFile | None, Plan | None, CallRecord]:
        """A file, or else NCCL's plan, or neither where there is nothing to plan."""
        record = CallRecord(request.collective, request.size, request.inplace, None, "Copy")
        if self._ranks == 1 or (may_use_file and not request.size):
            return None, None, record
        if self._runtime and may_use_file:
            file, reasons = self._runtime.select(self._files, request, self.communicator)
            record = record._replace(passed_over=tuple(reasons))
            if file:
                record = record._replace(
                    file=file.name,
                    algorithm="MSCCL",
                    protocol=file.resources.protocol,
                    channels=file.resources.channels,
                )
                return self._runtime.prepared(file, request.inplace), None, record
        if request.collective == "alltoall":
            return None, None, record._replace(algorithm="SendRecv")
        plan = self.communicator.plan(request.collective, request.size)
        record = record._replace(algorithm=plan.algorithm, protocol=plan.protocol)
        return None, plan, record._replace(channels=plan.channels, threads=plan.threads)


def _as_sent(array: Array) -> Array:
    """A type that NCCL lacks, such as bool, travels as bytes."""
    return array if array.dtype.name in TYPES else array.view(np.uint8)
