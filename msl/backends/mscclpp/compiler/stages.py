"""The passes from a Trace to a plan, and the choice of how its data travels."""

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from msl.backends.mscclpp import limits
from msl.backends.mscclpp.compiler import size_limits
from msl.backends.mscclpp.compiler.dependencies import Dependencies
from msl.backends.mscclpp.compiler.graph import Graph, build_graph, in_largest_chunks
from msl.backends.mscclpp.compiler.lowering import (
    Lowering,
    PacketLowering,
    PlainLowering,
    SwitchLowering,
)
from msl.backends.mscclpp.compiler.switch import why_not_switched
from msl.backends.mscclpp.compiler.threadblocks import (
    DoesNotFitError,
    PlacedBlock,
    schedule_operations,
)
from msl.backends.mscclpp.compiler.writer import Header, write_plan
from msl.backends.target import DEFAULT_MAX_BYTES, MAX_SHARED_PACKET_BYTES, CompileOptions
from msl.diagnostics import Diagnostic, MslError, plural, warning
from msl.ir.collectives import INPUT, OUTPUT, Collective
from msl.ir.custom import Tabulated, as_custom
from msl.ir.trace import Moves, Trace
from msl.support.units import format_size
from msl.topology.topology import resident_threadblocks

COLLECTIVE_NAMES = {name: name for name in ("allreduce", "allgather", "alltoall", "broadcast")}
COLLECTIVE_NAMES["reduce_scatter"] = "reducescatter"
"""The collectives that MSCCL++ knows, each with its spelling in a plan."""

_GPUS_IN_A_USUAL_NODE = 8
_MAX_PASS_BYTES = 1 << 20
"""Of each chunk. Passes this short overlap along a chain of ranks, and still hide their signals."""

_graphs: WeakKeyDictionary[Moves, tuple[Collective, Graph]] = WeakKeyDictionary()
"""The tuner and synthesis compile the same moves in many forms. No pass changes a graph."""


class CompiledPlan(NamedTuple):
    """A plan's text, with what the text does not say."""

    text: str
    collective: Collective
    """In the plan's own chunks."""
    statements: dict[int, int]
    """For each line that has a data operation, the script's statement that it came from."""
    warnings: list[Diagnostic]
    largest_size: int
    """The size up to which its form fits the executor, whatever range it was given."""


def compile_plan(trace: Trace, options: CompileOptions) -> CompiledPlan:
    """Raises MslError if no plan can run `trace` as `options` ask."""
    warnings: list[Diagnostic] = []
    nodes = _node_of_each_rank(trace, options, warnings)
    graph = _graph_of(trace, warnings)
    size_limits.check_graph(trace, graph, options)
    lowering = _lower(graph, nodes, trace, options, warnings)
    passes = _least_passes(lowering, options)
    size_limits.check_operations(trace, lowering.operations, passes)
    dependencies = _find_dependencies(lowering, trace)
    pass_bytes = _pass_bytes(lowering, takes_turns=bool(dependencies.turns))
    largest = _largest_size(lowering, pass_bytes)
    sizes = _size_range(lowering, largest, trace, options, warnings)
    blocks, instances = _schedule(lowering, dependencies, nodes, sizes[1], trace, warnings)
    size_limits.check_code(trace, blocks, passes)
    text, statements = write_plan(_header(lowering, sizes, instances, pass_bytes, trace), blocks)
    for block in blocks:
        block.discard()
    return CompiledPlan(text, lowering.graph.collective, statements, warnings, largest)


def _graph_of(trace: Trace, warnings: list[Diagnostic]) -> Graph:
    called = _as_called(trace, warnings)
    known_for, graph = _graphs.get(trace.moves, (None, None))
    if graph is None or known_for is not trace.collective:
        moves, collective = in_largest_chunks(trace.moves, called)
        size_limits.check_moves(trace, moves)
        graph = build_graph(moves, collective)
        _graphs[trace.moves] = trace.collective, graph
    return graph


def _node_of_each_rank(
    trace: Trace, options: CompileOptions, warnings: list[Diagnostic]
) -> list[int]:
    ranks, topology = trace.collective.ranks, trace.topology
    known = len(topology.node_ranks[0]) if topology and topology.node_ranks else None
    per_node = options.gpus_per_node or known
    if per_node is None and ranks > _GPUS_IN_A_USUAL_NODE:
        message = f"the program does not say where its {ranks} ranks are, so one node is assumed"
        remedy = "only ports cross nodes; if there are several, give --gpus-per-node"
        warnings.append(warning("assumed", message, trace.site, remedy))
    if per_node and (ranks % per_node or (known or per_node) % per_node):
        nodes = f"the topology's nodes of {known}" if known else plural(ranks, "rank")
        message = f"{nodes} cannot be divided into nodes of {plural(per_node, 'GPU')}"
        raise MslError(Diagnostic("rank-mismatch", message, trace.site))
    return [rank // (per_node or ranks) for rank in range(ranks)]


def _as_called(trace: Trace, warnings: list[Diagnostic]) -> Collective:
    """The collective as the executor's caller sees it, who passes two buffers on every rank."""
    if trace.collective.name in COLLECTIVE_NAMES:
        return trace.collective
    custom = as_custom(trace.collective)
    chunks, ranks = custom.largest_buffer, range(custom.ranks)
    starts, ends = (
        [[*row, *[None] * (chunks - len(row))] for row in map(contents, ranks)]
        for contents in (custom.starts_with, custom.ends_with)
    )
    if trace.collective.name != "custom":
        message = f"MSCCL++ has no {trace.collective.name}, so this is written as a custom plan"
        rule = (
            f"call the Executor itself, with an input and an output of {plural(chunks, 'chunk')} "
            "on every rank"
        )
        if trace.collective.name in ("gather", "scatter"):
            rule += "; a rank's own block is " + ("at its rank" if custom.inplace else "the first")
        warnings.append(warning("written-as-custom", message, trace.site, rule))
    return Tabulated(starts, ends, custom.inplace)


def _lower(
    graph: Graph,
    nodes: Sequence[int],
    trace: Trace,
    options: CompileOptions,
    warnings: list[Diagnostic],
) -> Lowering:
    """Packets where the protocol asks for them; or else plain data, in a pipeline if need be."""
    if options.switch and (reason := why_not_switched(graph, trace.topology, nodes)):
        raise MslError(Diagnostic("unsupported", f"--switch cannot apply: {reason}", trace.site))
    smallest = options.min_bytes or 0
    if trace.protocol != "Simple":
        if options.zero_copy or options.switch:
            reason = f"{'--switch' if options.switch else '--zero-copy'} moves plain data"
        else:
            packets = PacketLowering(graph, nodes, spreads_sums=trace.instances > 1).run()
            if smallest <= _largest_size(packets):
                return packets
            reason = f"packets fit in scratch only up to {format_size(_largest_size(packets))}"
        if not trace.protocol_is_default:
            message = f"{reason}, so the plan uses Simple instead of {trace.protocol}"
            warnings.append(warning("protocol-changed", message, trace.site))

    kind = SwitchLowering if options.switch else PlainLowering
    whole = kind(graph, nodes, options.zero_copy, is_pipelined=False).run()
    largest = _largest_size(whole)
    if options.zero_copy or (options.max_bytes or DEFAULT_MAX_BYTES) <= largest:
        return whole
    # Every range in a pipeline must be one chunk long, and cannot be shared among threadblocks.
    adds_chunks = trace.instances > 1 or any(c.width > 1 for c in graph.components)
    if adds_chunks and options.max_bytes is None and smallest <= largest:
        return whole
    # Any other factor in the chunk count would rule out every size that is a power of two.
    instances = 1 << (trace.instances.bit_length() - 1)
    if instances < trace.instances:
        cause = "each is a chunk in a pipeline, and calls must divide into the chunks"
        warnings.append(_fewer_instances(instances, cause, trace))
    return kind(graph.subdivided(instances), nodes, False, is_pipelined=True).run()


def _rounded_down(size: int) -> int:
    """To a multiple of 1 MiB, unless it is smaller than that."""
    return size >> 20 << 20 or size


def _fewer_instances(instances: int, cause: str, trace: Trace) -> Diagnostic:
    message = f"the plan has {plural(instances, 'instance')} instead of {trace.instances}"
    return warning("instances-joined", f"{message}, as {cause}", trace.site)


def _find_dependencies(lowering: Lowering, trace: Trace) -> Dependencies:
    """With a rendezvous, if the data alone would let one rank end before another has started.

    The two halves of scratch protect packets only while no rank is two calls ahead of another, and
    the executor picks the half by counting the calls of every plan.
    """
    graph, topology = lowering.graph, trace.topology
    dependencies = Dependencies(lowering.operations, graph.collective.ranks, lowering.uses_packets)
    if not graph.synchronizes_all_ranks():
        dependencies.add_rendezvous(
            lambda a, b: topology is None or bool(topology.link(a, b) and topology.link(b, a))
        )
    if lowering.is_pipelined and trace.instances > 1:
        # The instances of a component are neighbours, and their number is even.
        twins = zip(graph.components[::2], graph.components[1::2], strict=True)
        dependencies.add_turns(list(twins))
    return dependencies


def _size_range(
    lowering: Lowering,
    largest: int,
    trace: Trace,
    options: CompileOptions,
    warnings: list[Diagnostic],
) -> tuple[int, int]:
    unit = _size_unit(lowering)
    # An empty call would wait for no peer, and so is left out.
    low, high = max(options.min_bytes or 0, unit), options.max_bytes or DEFAULT_MAX_BYTES
    if high > largest:
        high = _rounded_down(largest) if _rounded_down(largest) >= low + unit else largest
        if options.max_bytes is not None:
            if lowering.uses_packets:
                cause = "its packets fill the executor's scratch"
                remedy = ["a second plan, with a larger --min-bytes, uses Simple instead"]
            else:
                cause, remedy = "the executor's offsets and counts overflow", []
            message = f"the plan ends at {format_size(high)}, as above that {cause}"
            warnings.append(warning("size-limited", message, trace.site, *remedy))
    if low > limits.MAX_MIN_MESSAGE_SIZE:
        problem = (
            f"the executor reads the smallest size in 32 bits, so {format_size(low)} is too large"
        )
    elif high // unit * unit < low:
        sizes = f"{format_size(options.min_bytes or 0)} to {format_size(high)}"
        problem = f"no size from {sizes} is a multiple of the plan's {unit:,} bytes"
    else:
        return low, high
    raise MslError(Diagnostic("bad-size-range", f"no call could match: {problem}", trace.site))


def _size_unit(lowering: Lowering) -> int:
    """What every size that the plan accepts is a multiple of."""
    collective = lowering.graph.collective
    counted = OUTPUT if collective.name == "allgather" else INPUT
    return limits.VECTOR_BYTES * collective.size(0, counted)


def _scratch_chunks(lowering: Lowering) -> int:
    """The same on every rank. In a pipeline it is a power of two, so that shares are exact."""
    chunks = max(lowering.scratch_chunks)
    return 1 << (max(chunks, 1) - 1).bit_length() if lowering.is_pipelined else chunks


def _pass_bytes(lowering: Lowering, takes_turns: bool) -> int | None:
    """It divides a scratch chunk's share, so that no pass runs over the share's end.

    Turns hide the signals of a pass but not the last copy, so they are better with shorter passes.
    """
    if not lowering.is_pipelined:
        return None
    share = limits.scratch_share(_scratch_chunks(lowering), double_scratch=False)
    return min(share, _MAX_PASS_BYTES) // (4 if takes_turns else 1)


def _least_passes(lowering: Lowering, options: CompileOptions) -> int:
    """Those of the largest call, if its passes are as long as they can be."""
    if not (pass_bytes := _pass_bytes(lowering, takes_turns=False)):
        return 1
    size = min(options.max_bytes or DEFAULT_MAX_BYTES, _largest_size(lowering, pass_bytes))
    return -(-(size // _size_unit(lowering) * limits.VECTOR_BYTES) // pass_bytes)


def _largest_size(lowering: Lowering, pass_bytes: int | None = None) -> int:
    scratch, collective = _scratch_chunks(lowering), lowering.graph.collective
    chunk_bytes = (limits.ADDRESSABLE_BYTES - 1) // collective.largest_buffer
    if pass_bytes:
        chunk_bytes = min(chunk_bytes, pass_bytes * limits.MAX_PIPELINE_PASSES)
    elif lowering.zero_copy:
        chunk_bytes = min(chunk_bytes, (limits.ADDRESSABLE_BYTES - 1) // max(scratch, 1))
    elif scratch:
        room = limits.DIVIDED_SCRATCH_BYTES // (2 if lowering.uses_packets else 1)
        chunk_bytes = min(chunk_bytes, room // scratch)
    return chunk_bytes // limits.VECTOR_BYTES * _size_unit(lowering)


def _schedule(
    lowering: Lowering,
    dependencies: Dependencies,
    nodes: Sequence[int],
    max_bytes: int,
    trace: Trace,
    warnings: list[Diagnostic],
) -> tuple[list[PlacedBlock], int]:
    """The threadblocks, and as many instances as fit, up to the program's."""
    resident = resident_threadblocks(trace.topology)
    wanted = 1 if lowering.is_pipelined else trace.instances
    units = max_bytes // _size_unit(lowering) * _narrowest(lowering)
    instances = min(wanted, units, resident)
    chunks = _size_unit(lowering) // limits.VECTOR_BYTES
    shares_ports = not lowering.uses_packets or max_bytes <= chunks * MAX_SHARED_PACKET_BYTES
    while True:
        try:
            blocks = schedule_operations(
                dependencies, nodes, resident, instances, lowering.is_pipelined, shares_ports
            )
            break
        except DoesNotFitError as error:
            if instances == 1:
                remedy = "move the data in fewer steps, or let each rank talk to fewer peers"
                raise MslError(Diagnostic("limit", str(error), trace.site, (remedy,))) from None
            instances //= 2
    if instances < wanted:
        cause = "some would have no data" if instances == units else "more do not fit on a GPU"
        warnings.append(_fewer_instances(instances, cause, trace))
    return blocks, instances


def _narrowest(lowering: Lowering) -> int:
    return min((component.width for component in lowering.graph.components), default=1)


def _header(
    lowering: Lowering, sizes: tuple[int, int], instances: int, pass_bytes: int | None, trace: Trace
) -> Header:
    collective, scratch = lowering.graph.collective, _scratch_chunks(lowering)
    # Releases up to 0.10.0 cut a range wrongly if it has fewer units than it has threadblocks.
    filling = -(-instances // _narrowest(lowering)) * _size_unit(lowering)
    return Header(
        name=trace.name,
        collective=COLLECTIVE_NAMES.get(collective.name, "custom"),
        inplace=collective.inplace,
        uses_packets=lowering.uses_packets,
        reuses_resources=not lowering.zero_copy,
        min_bytes=max(sizes[0], filling),
        max_bytes=sizes[1],
        ranks=collective.ranks,
        chunks=(collective.size(0, INPUT), collective.size(0, OUTPUT), scratch),
        pipeline_bytes=pass_bytes,
    )
