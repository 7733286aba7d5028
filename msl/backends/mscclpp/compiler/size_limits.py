"""Refuses a plan that is too large to verify, at the first pass after which a count shows it."""

from msl.backends.mscclpp.compiler.graph import Graph
from msl.backends.mscclpp.compiler.lowering import DataOperation
from msl.backends.mscclpp.compiler.threadblocks import PlacedBlock
from msl.backends.mscclpp.limits import MAX_CALLER_CHUNKS, MAX_OPERATION_SPANS
from msl.backends.mscclpp.verifier.verify import MAX_INSTRUCTIONS
from msl.backends.target import CompileOptions
from msl.diagnostics import Diagnostic, MslError
from msl.ir.collectives import INPUT, OUTPUT
from msl.ir.trace import Moves, Trace
from msl.support.json_text import MAX_FILE_BYTES

_SHORTEST_SPAN = len('{"type": "i", "index": 0, "size": 1}')
_SHORTEST_LINE = len('          {"name": "nop"}\n')
_SHORTEST_DATA_LINE = len('          {"name": "re", "src_buff": [], "dst_buff": []}\n')
_VERIFIED_PASSES = 3
"""The verifier follows a pipeline for at least this many, if some call has them."""
_FEWER_TRANSFERS = "use an algorithm with fewer transfers, or compile to XML with another --target"

MAX_CHUNK_TRANSFERS = 1 << 20
"""The compiler follows each one. A plan with half as many ranges is too long to verify."""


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


def check_moves(trace: Trace, moves: Moves) -> None:
    """`moves` are the trace's, in the largest chunks that none of them separates."""
    transfers = int(moves.count[moves.src_rank != moves.dst_rank].sum())
    if transfers > MAX_CHUNK_TRANSFERS:
        message = (
            f"the program moves a chunk between ranks {transfers:,} times, over the "
            f"{MAX_CHUNK_TRANSFERS:,} that msl compiles into a plan"
        )
        raise MslError(Diagnostic("limit", message, trace.site, (_FEWER_TRANSFERS,)))


def check_graph(trace: Trace, graph: Graph, options: CompileOptions) -> None:
    """Without the switch, some operation names each value that goes to another rank.

    Each sum has an operation, and so has each output that must be copied out of scratch.
    """
    if options.switch:
        return
    values = [value for component in graph.components for value in component.values]
    arrivals = [value for value in values if value.is_arrival]
    lines = sum(value.is_sum for value in values)
    lines += 0 if options.zero_copy else sum(len(value.outputs) for value in arrivals)
    check_length(trace, _SHORTEST_DATA_LINE * lines + _SHORTEST_SPAN * (len(arrivals) + 2 * lines))


def check_operations(trace: Trace, operations: list[DataOperation], passes: int) -> None:
    """`passes` are those of the largest call. Sends may yet be joined into one operation."""
    sends = [len(each.destinations) for each in operations if each.can_be_joined]
    lines = len(operations) - len(sends) + sum(sends) // MAX_OPERATION_SPANS
    spans = sum(len(each.sources) + len(each.destinations) for each in operations)
    check_length(trace, _SHORTEST_DATA_LINE * lines + _SHORTEST_SPAN * spans)
    _check_run(trace, lines, passes)


def check_code(trace: Trace, blocks: list[PlacedBlock], passes: int) -> None:
    check_length(trace, sum(block.instances * _least_bytes(block) for block in blocks))
    _check_run(trace, sum(block.instances * len(block.code) for block in blocks), passes)


def _least_bytes(block: PlacedBlock) -> int:
    data = [line for line in block.code if isinstance(line, DataOperation)]
    spans = sum(len(line.sources) + len(line.destinations) for line in data)
    controls = len(block.code) - len(data)
    return _SHORTEST_LINE * controls + _SHORTEST_DATA_LINE * len(data) + _SHORTEST_SPAN * spans


def _check_run(trace: Trace, least_lines: int, passes: int) -> None:
    if (count := least_lines * min(passes, _VERIFIED_PASSES)) > MAX_INSTRUCTIONS:
        message = (
            f"a call of the plan would run at least {count:,} operations, over the "
            f"{MAX_INSTRUCTIONS:,} that msl follows"
        )
        remedies = [_FEWER_TRANSFERS]
        if least_lines <= MAX_INSTRUCTIONS:
            remedies.append("a --max-bytes that fits in scratch needs no pipeline, and runs fewer")
        raise MslError(Diagnostic("limit", message, trace.site, tuple(remedies)))


def check_length(trace: Trace, least_bytes: int) -> None:
    if least_bytes > MAX_FILE_BYTES:
        message = (
            f"the plan would take at least {least_bytes >> 20:,} MiB, over the "
            f"{MAX_FILE_BYTES >> 20} MiB that msl verifies; the executor would parse all of it for "
            "every new size"
        )
        remedy = "use fewer instances, or an algorithm with fewer transfers"
        raise MslError(Diagnostic("limit", message, trace.site, (remedy,)))
