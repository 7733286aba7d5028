"""Reads a machine's channels from the log that NCCL_DEBUG=INFO writes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from msl.diagnostics import ArgumentError, Site, plural, spans
from msl.nccl.graphs import BadField, Channel, NodeGraphs, Tree, agreed, checked_graph
from msl.nccl.machine import Machine, Nodes
from msl.nccl.settings import MAX_CHANNELS, check_size, check_version, refusal
from msl.support.inputs import lines_of
from msl.support.units import checked_integer

_MAX_BYTES = 1 << 30
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_PREFIX = re.compile(r"(?<![\w.-])([\w.-]++):(\d++):\d++ \[(\d++)\] NCCL INFO ")
_VERSION = re.compile(r"([NR]CCL) version :? ?(\d+\.\d+\.\d+)(?:\+cuda(\d+\.\d+))?")
_N = r"-?\d{1,9}"
_FIGURE = r"\d{1,9}(?:\.\d+)?"
_START = re.compile(rf"comm \S+ rank {_N} nranks ({_N}) .*commId (\S+) . Init START")
_COMPLETE = re.compile(rf"comm \S+ rank {_N} nranks ({_N}) .* Init COMPLETE")
_CHANNEL = re.compile(rf"Channel ({_N})/({_N}) +:((?:\s+\d{{1,9}}(?![\w:.\[-]))+)")
_TREE = re.compile(rf"\[({_N})\] ({_N})/({_N})/({_N})->({_N})->({_N})(?!\d)")
_RING = re.compile(rf"Ring ({_N}) : {_N} -> ({_N}) -> ({_N})")
_PATTERN = re.compile(
    rf"Pattern (\d), crossNic \d, nChannels (\d{{1,3}}), bw ({_FIGURE})/({_FIGURE}), "
    r"type (\w+)/(\w+), sameChannels (\d)"
)
_SETTING = re.compile(r"(NCCL_\w+) set by environment to (\S*[^\s.])")
_NVLS = re.compile(r"\b[1-9]\d? nvls channels")


@dataclass
class LoggedCommunicator:
    """Tables are by channel and then by rank."""

    site: Site
    ranks: int | None = None
    channels: int | None = None
    cuda: str | None = None
    hosts: dict[int, str] = field(default_factory=dict)
    ring_starts: dict[int, list[int]] = field(default_factory=dict)
    successors: dict[int, dict[int, int]] = field(default_factory=dict)
    children: dict[int, dict[int, tuple[int, ...]]] = field(default_factory=dict)
    graphs: dict[str, list[tuple[Site, dict[str, Any]]]] = field(default_factory=dict)
    """By writer: the ring graph's figures, then the tree graph's, then those of other kinds."""
    has_nvls: bool = False
    processes: set[str] = field(default_factory=set)
    settings: dict[str, str] = field(default_factory=dict)


def logged_communicators(paths: Sequence[str]) -> list[LoggedCommunicator]:
    """A line belongs to the communicator that its process last began to make on its device."""
    by_id: dict[str, LoggedCommunicator] = {}
    current: dict[str, str] = {}
    settings: dict[str, dict[str, str]] = {}
    cuda = None
    for path in paths:
        for number, line in enumerate(lines_of(path, _MAX_BYTES), 1):
            if "CCL" not in line:
                continue
            site = Site(path, number)
            if version := _VERSION.search(line):
                if version[1] != "NCCL":
                    raise refusal("not-emulated", f"RCCL {version[2]} is not emulated", site)
                check_version(version[2], site)
                cuda = version[3]
            # Processes that share a terminal may write into each other's lines.
            parts = _PREFIX.split(_COLOUR.sub("", line))[1:]
            for host, pid, device, text in zip(*(parts[i::4] for i in range(4)), strict=True):
                process, writer = f"{host}:{pid}", f"{host}:{pid}:{device}"
                if setting := _SETTING.match(text):  # said once in a process
                    settings.setdefault(process, {})[setting[1]] = setting[2]
                if start := _START.match(text):
                    current[writer] = start[2]
                record = by_id.setdefault(current.get(writer, ""), LoggedCommunicator(site))
                record.processes.add(process)
                _note(record, text, host, writer, site)
    records = [record for record in by_id.values() if record.children or record.ring_starts]
    for record in records:
        record.cuda = cuda
        for process in sorted(record.processes):
            record.settings |= settings.get(process, {})
    return records


def _note(record: LoggedCommunicator, text: str, host: str, writer: str, site: Site) -> None:
    if found := _START.match(text) or _COMPLETE.match(text):
        record.ranks = int(found[1])
    elif found := _CHANNEL.match(text):
        record.channels = int(found[2])
        _keep(record.ring_starts, int(found[1]), list(map(int, found[3].split())), site)
    elif text.startswith("Trees "):
        for entry in _TREE.findall(text):
            channel, *children, rank, _ = map(int, entry)
            present = tuple(child for child in children if child >= 0)
            _keep(record.children.setdefault(channel, {}), rank, present, site)
            _keep(record.hosts, rank, host, site)
    elif found := _RING.match(text):
        channel, rank, successor = map(int, found.groups())
        _keep(record.successors.setdefault(channel, {}), rank, successor, site)
    elif found := _PATTERN.match(text):
        names = "pattern", "nchannels", "speedintra", "speedinter"
        figures: dict[str, Any] = dict(zip(names, map(float, found.groups()), strict=False))
        figures |= {"typeintra": found[5], "typeinter": found[6], "samechannels": int(found[7])}
        record.graphs.setdefault(writer, []).append((site, figures))
    elif _NVLS.search(text):
        record.has_nvls = True


def _keep(table: dict[int, Any], key: int, value: Any, site: Site) -> None:
    if table.setdefault(key, value) != value:
        problem = "this line contradicts an earlier one, so it is of another communicator or run"
        advice = "keep the `Init START` lines, which tell communicators apart, and give one run"
        raise refusal("bad-log", problem, site, advice)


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
    if number is not None and checked_integer(number, "communicator", 1) <= len(records):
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
