"""A machine from `NCCL_DEBUG=INFO` logs, which give the final channels in ranks."""

from collections.abc import Sequence

from msl.diagnostics import ArgumentError, Site, plural, spans
from msl.nccl.graphs import BadField, NodeGraphs, agreed, checked_graph
from msl.nccl.limits import MAX_CHANNELS, check_size, refusal
from msl.nccl.log_lines import LoggedCommunicator, logged_communicators
from msl.nccl.machine import Machine, Nodes
from msl.nccl.trees import Channel, Tree
from msl.support.units import whole_number

_WITH_GRAPH = "run with NCCL_DEBUG_SUBSYS=INIT,GRAPH,ENV"


def read_logs(paths: Sequence[str], cc: int, cpu: str, communicator: int | None) -> Machine:
    record = _chosen(logged_communicators(paths), communicator, paths[0])
    nodes = _nodes(record)
    ranks = len(record.hosts)
    if not record.channels or not 1 <= record.channels <= MAX_CHANNELS:
        raise _mistake(record, "rank 0's `Channel 00/NN :` lines are missing or damaged")
    channels = tuple(
        Channel(_ring(record, channel, ranks), _tree(record, channel, ranks))
        for channel in range(record.channels)
    )
    source = f"log {paths[0]}, taken for cc {cc} and {cpu} CPUs"
    graphs = _graphs(record)
    if graphs is None:
        graphs = _assumed_graphs(len(nodes), ranks // len(nodes), len(channels))
        source += f"; it has no speeds, so the default's are assumed ({_WITH_GRAPH})"
    settings = tuple(sorted(record.settings.items()))
    offered = ("NVLS",) * record.has_nvls
    return Machine(nodes, cc, cpu, (graphs,), source, channels, settings, offered, record.cuda)


def _mistake(record: LoggedCommunicator, problem: str, *details: str) -> ArgumentError:
    return refusal("bad-log", problem, Site(record.site.file), *details)


def _chosen(records: list[LoggedCommunicator], number: int | None, path: str) -> LoggedCommunicator:
    if not records:
        problem = "found no `NCCL INFO Channel` or `Trees` lines; run with NCCL_DEBUG=INFO"
        raise refusal("bad-log", problem, Site(path))
    if number is None and len(records) == 1:
        return records[0]
    if number is not None and whole_number(number, "communicator", 1) <= len(records):
        return records[number - 1]
    problem = f"this log has {plural(len(records), 'communicator')}; pick one with communicator="
    listed = (
        f"{place}: {plural(record.ranks or len(record.hosts), 'rank')}, from {record.site}"
        for place, record in enumerate(records[:20], 1)
    )
    raise refusal("bad-log", problem, Site(path), *listed)


def _nodes(record: LoggedCommunicator) -> Nodes:
    named = [rank for ring in record.ring_starts.values() for rank in ring]
    ranks = max(record.ranks or 1, 1 + max([0, *named, *record.hosts]))
    check_size(ranks)
    if missing := set(range(ranks)) - set(record.hosts):
        problem = f"the `Trees` line of rank {spans(missing)} is missing; give every rank's log"
        raise _mistake(record, problem)
    nodes: dict[str, list[int]] = {}
    for rank in range(ranks):
        nodes.setdefault(record.hosts[rank], []).append(rank)
    return tuple(map(tuple, nodes.values()))


def _ring(record: LoggedCommunicator, channel: int, ranks: int) -> tuple[int, ...]:
    ring, successors = (
        list(record.ring_starts.get(channel, [0])),
        record.successors.get(channel, {}),
    )
    while len(ring) < ranks and ring[-1] in successors:
        ring.append(successors[ring[-1]])
    if sorted(ring) != list(range(ranks)) or ring[0]:
        problem = f"the ring of channel {channel} does not pass each of the {ranks} ranks once"
        advice = f"a `Channel` line stops after 20 ranks; for longer rings, {_WITH_GRAPH}"
        raise _mistake(record, problem, advice)
    return tuple(ring)


def _tree(record: LoggedCommunicator, channel: int, ranks: int) -> Tree:
    table = record.children.get(channel, {})
    if missing := set(range(ranks)) - set(table):
        problem = f"the `Trees` line of rank {spans(missing)} is cut before channel {channel}"
        raise _mistake(record, problem)
    children = tuple(table[rank] for rank in range(ranks))
    reached = sorted(set(range(ranks)).difference(*children))[:1]
    for rank in reached:
        if len(reached) <= ranks and rank in table:
            reached += table[rank]
    if sorted(reached) != list(range(ranks)):
        raise _mistake(record, f"the `Trees` lines do not make a tree on channel {channel}")
    return Tree(reached[0], children)


def _graphs(record: LoggedCommunicator) -> NodeGraphs | None:
    """The figures alone: as the channels are known, one GPU stands in for each ordering."""
    found = []
    for lines in record.graphs.values():
        graphs = []
        for is_ring, (site, figures) in zip((True, False), lines, strict=False):
            orderings = [[0]] * int(figures["nchannels"])
            try:
                graphs.append(checked_graph({**figures, "orderings": orderings}, 1, is_ring))
            except BadField as mistake:
                raise refusal("bad-log", str(mistake), site) from None
        if len(graphs) == 2:
            found.append(graphs)
    return NodeGraphs(*map(agreed, zip(*found, strict=True))) if found else None


def _assumed_graphs(nodes: int, size: int, channels: int) -> NodeGraphs:
    orderings = ((0,),) * -(-channels // 2)
    [default] = Machine.default(nodes * size, nodes=nodes).graphs
    return NodeGraphs(*(graph._replace(orderings=orderings) for graph in default))
