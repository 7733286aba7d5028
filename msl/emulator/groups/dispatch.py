"""Gives each call of a group to a loaded file or to NCCL's own algorithm, and records which."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from msl.emulator.calls import PreparedFile
from msl.emulator.groups import folds
from msl.emulator.groups.cluster import CallRequest, Cluster
from msl.emulator.numerics import TYPES, Array
from msl.nccl.communicator import Communicator, LaunchConfig
from msl.nccl.machine import Machine
from msl.support.units import format_size

Blocks = Sequence[Sequence[Array]]
"""For each rank, an array for each rank."""


class CallRecord(NamedTuple):
    """A record of what ran a call of `size` bytes, counted as nccl-tests counts them.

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
    """The runner of one group's calls, which selects a file or else NCCL's algorithm for each."""

    def __init__(self, machine: Machine, cluster: Cluster) -> None:
        bundled = cluster.runtime.env if cluster.runtime else {}
        self.communicator = Communicator(machine, {**bundled, **cluster.env})
        self._ranks, self._runtime = machine.ranks, cluster.runtime
        self._files = cluster.runtime.loaded_by(machine.ranks) if cluster.runtime else []

    def all_reduce(self, buffers: Sequence[Array], op: str, inplace: bool) -> CallRecord:
        """The results replace `buffers`."""
        model = buffers[0]
        request = CallRequest("allreduce", model.nbytes, model.itemsize, inplace, op)
        file, config, record = self._choose(request)
        if file:
            for buffer, result in zip(buffers, file.execute(buffers, op), strict=True):
                buffer[...] = result
        elif config:
            folds.all_reduce(self.communicator, config, buffers, op)
        return record

    def reduce_scatter(
        self, blocks: Blocks, op: str, inplace: bool
    ) -> tuple[list[Array], CallRecord]:
        model = blocks[0][0]
        request = CallRequest(
            "reduce_scatter", model.nbytes * self._ranks, model.itemsize, inplace, op
        )
        file, config, record = self._choose(request)
        if file:
            return file.execute(map(np.concatenate, blocks), op), record
        if config:
            return folds.reduce_scatter(self.communicator, config, blocks, op), record
        return [model.copy() for _ in blocks], record

    def all_gather(self, inputs: Sequence[Array], inplace: bool) -> tuple[Blocks, CallRecord]:
        size, width = inputs[0].nbytes * self._ranks, _as_sent(inputs[0]).itemsize
        file, _, record = self._choose(CallRequest("allgather", size, width, inplace))
        if file:
            return self._moved(file, inputs), record
        return [[array.copy() for array in inputs]] * self._ranks, record

    def all_to_all(self, blocks: Blocks, inplace: bool) -> tuple[Blocks, CallRecord]:
        size, width = sum(block.nbytes for block in blocks[0]), _as_sent(blocks[0][0]).itemsize
        is_even = len({block.size for row in blocks for block in row}) == 1
        file, _, record = self._choose(CallRequest("alltoall", size, width, inplace), is_even)
        if file:
            return self._moved(file, [np.concatenate(row) for row in blocks]), record
        return [[block.copy() for block in row] for row in zip(*blocks, strict=True)], record

    def _moved(self, file: PreparedFile, inputs: Sequence[Array]) -> Blocks:
        outputs = file.execute(map(_as_sent, inputs))
        return [np.split(output.view(inputs[0].dtype), self._ranks) for output in outputs]

    def _choose(
        self, request: CallRequest, may_use_file: bool = True
    ) -> tuple[PreparedFile | None, LaunchConfig | None, CallRecord]:
        """A file, or else NCCL's launch configuration, or neither if data is only copied."""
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
        config = self.communicator.launch_config(request.collective, request.size)
        record = record._replace(algorithm=config.algorithm, protocol=config.protocol)
        return None, config, record._replace(channels=config.channels, threads=config.threads)


def _as_sent(array: Array) -> Array:
    """A type that NCCL lacks, such as bool, travels as bytes."""
    return array if array.dtype.name in TYPES else array.view(np.uint8)
