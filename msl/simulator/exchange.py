"""Finds the traffic of a file that computes an uneven all-to-all, which no format records."""

from msl.backends.executable import Executable
from msl.ir import values
from msl.ir.alltoallv import Exchange, alltoallv_counts, declared_outputs
from msl.ir.collectives import OUTPUT
from msl.ir.dataflow import SymbolicMemory, interpret


def exchange_of(executable: Executable) -> Exchange | None:
    """None unless the file is sound, names no other collective, and moves data between ranks."""
    signature = executable.signature
    if signature.collective not in ("alltoallv", "custom") or executable.faults:
        return None
    dataflow = executable.dataflow()
    if dataflow.collective is None:
        return None
    outputs, chunks = declared_outputs(dataflow.collective), signature.chunks
    if not any(map(any, outputs)):  # the file was read, so only its operations show its result
        slots = dataflow.slots()
        memory = SymbolicMemory(slots, slots.initial_contents(), values.add)
        interpret(dataflow.instructions(), memory, {})
        outputs = [memory.cells[slots.span(rank, OUTPUT)] for rank in range(signature.ranks)]
        chunks *= dataflow.rows_per_chunk
    if not (counts := alltoallv_counts(outputs, dataflow.collective.inplace)):
        return None
    exchange = Exchange(counts, chunks)
    return exchange if any(exchange.transfers()) else None
