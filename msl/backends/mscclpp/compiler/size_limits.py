"""Refuses a plan that is too large to verify, at the first pass after which a count shows it."""

from msl.backends.mscclpp.compiler.graph import Graph
from msl.backends.mscclpp.compiler.lowering import DataOperation
from msl.backends.mscclpp.compiler.threadblocks import PlacedBlock
from msl.backends.mscclpp.limits import MAX_CALLER_CHUNKS
from msl.diagnostics import Diagnostic, MslError
from msl.ir.collectives import INPUT, OUTPUT
from msl.ir.trace import Trace
from msl.support.json_text import MAX_FILE_BYTES

_SHORTEST_SPAN = len('{"type": "i", "index": 0, "size": 1}')
_SHORTEST_LINE = len('          {"name": "nop"}\n')


def check_blocks(trace: Trace) -> None:
    """Raises MslError if the buffers have too many chunks even with one for each rank's block."""
    collective = trace.collective
    if collective.name not in ("allgather", "reduce_scatter", "alltoall"):
        return
    blocks = (collective.size(0, INPUT) + collective.size(0, OUTPUT)) // collective.chunk_factor
    if (chunks := blocks * collective.ranks) > MAX_CALLER_CHUNKS:
        message = (
            f"a plan for {collective.name} on {collective.ranks:,} ranks has at least {chunks:,} "
            f"chunks in its buffers, over the {MAX_CALLER_CHUNKS:,} that msl verifies"
        )
        remedy = "compile to XML instead, with another --target"
        if collective.name == "alltoall":
            remedy += "; alltoall_three_step needs the fewest peers"
        raise MslError(Diagnostic("limit", message, trace.site, (remedy,)))


def check_graph(trace: Trace, graph: Graph, uses_switch: bool) -> None:
    """Without the switch, some operation names each value that goes to another rank."""
    if not uses_switch:
        values = (value for component in graph.components for value in component.values)
        check_length(trace, _SHORTEST_SPAN * sum(value.is_arrival for value in values))


def check_code(trace: Trace, blocks: list[PlacedBlock]) -> None:
    check_length(trace, sum(block.instances * _least_bytes(block) for block in blocks))


def _least_bytes(block: PlacedBlock) -> int:
    data = (line for line in block.code if isinstance(line, DataOperation))
    spans = sum(len(line.sources) + len(line.destinations) for line in data)
    return _SHORTEST_LINE * len(block.code) + _SHORTEST_SPAN * spans


def check_length(trace: Trace, least_bytes: int) -> None:
    if least_bytes > MAX_FILE_BYTES:
        message = (
            f"the plan would take at least {least_bytes >> 20:,} MiB, over the "
            f"{MAX_FILE_BYTES >> 20} MiB that msl verifies; the executor would parse all of it for "
            "every new size"
        )
        remedy = "use fewer instances, or an algorithm with fewer transfers"
        raise MslError(Diagnostic("limit", message, trace.site, (remedy,)))
