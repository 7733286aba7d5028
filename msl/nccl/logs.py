"""Reads a machine's channels from the log that NCCL_DEBUG=INFO writes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msl.diagnostics import ArgumentError, Site, file_error, plural, spans
from msl.nccl.graphs import (
    BadField,
    NcclChannel,
    NodeGraphs,
    Nodes,
    Tree,
    agreed,
    checked_graph,
    default_graphs,
)
from msl.nccl.settings import MAX_CHANNELS, check_size, check_version
from msl.support.inputs import lines_of
from msl.support.units import checked_integer

GRAPH_ADVICE = "run with NCCL_DEBUG_SUBSYS=INIT,GRAPH,ENV"

_MAX_BYTES = 1 << 30
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_PREFIX = re.compile(r"(?<![\w.-])([\w.-]++):(\d++):\d++ \[(\d++)\] NCCL INFO ")
_VERSION = re.compile(r"([NR]CCL) version :? ?(\d+\.\d+\.\d+)(?:\+cuda(\d+\.\d+))?")
_INTEGER = r"-?\d{1,9}"
_DECIMAL = r"\d{1,9}(?:\.\d+)?"
_START = re.compile(rf"comm \S+ rank {_INTEGER} nranks ({_INTEGER}) .*commId (\S+) . Init START")
_COMPLETE = re.compile(rf"comm \S+ rank {_INTEGER} nranks ({_INTEGER}) .* Init COMPLETE")
_CHANNEL = re.compile(rf"Channel ({_INTEGER})/({_INTEGER}) +:((?:\s+\d{{1,9}}(?![\w:.\[-]))+)")
_TREE = re.compile(
    rf"\[({_INTEGER})\] ({_INTEGER})/({_INTEGER})/({_INTEGER})->({_INTEGER})->({_INTEGER})(?!\d)"
)
_RING = re.compile(rf"Ring ({_INTEGER}) : {_INTEGER} -> ({_INTEGER}) -> ({_INTEGER})")
_PATTERN = re.compile(
    rf"Pattern (\d), crossNic \d, nChannels (\d{{1,3}}), bw ({_DECIMAL})/({_DECIMAL}), "
    r"type (\w+)/(\w+), sameChannels (\d)"
)
_SETTING = re.compile(r"(NCCL_\w+) set by environment to (\S*[^\s.])")
_NVLS = re.compile(r"\b[1-9]\d? nvls channels")


class LoggedMachine(NamedTuple):
    """What a log tells of one communicator. Without `has_speeds`, `graphs` are assumed."""

    node_ranks: Nodes
    graphs: NodeGraphs
    has_speeds: bool
    channels: tuple[NcclChannel, ...]
    settings: tuple[tuple[str, str], ...]
    has_nvls: bool
    cuda: str | None


@dataclass
class _Record:
    """The lines read so far for one communicator. Nested tables are by channel, then by rank."""

    site: Site
    ranks: int | None = None
    channels: int | None = None
    cuda: str | None = None
    hosts: dict[int, str] = field(default_factory=dict)
    ring_starts: dict[int, list[int]] = field(default_factory=dict)
    successors: dict[int, dict[int, int]] = field(default_factory=dict)
    children: dict[int, dict[int, tuple[int, ...]]] = field(default_factory=dict)
    graphs: dict[str, list[tuple[Site, dict[str, Any]]]] = field(default_factory=dict)
    """For each process and device, the fields of its ring graph, its tree graph and any others."""
    has_nvls: bool = False
    processes: set[str] = field(default_factory=set)
    settings: dict[str, str] = field(default_factory=dict)


def read_logs(paths: Sequence[str], communicator: int | None) -> LoggedMachine:
    """The only communicator in the logs, or the one numbered `communicator`, from 1."""
    record = _chosen(_read_records(paths), communicator, paths[0])
    nodes = _nodes(record)
    ranks = len(record.hosts)
    if not record.channels or not 1 <= record.channels <= MAX_CHANNELS:
        raise _bad_log(record, "rank 0's `Channel 00/NN :` lines are missing or damaged")
    channels = tuple(
        NcclChannel(_ring(record, channel, ranks), _tree(record, channel, ranks))
        for channel in range(record.channels)
    )
    graphs = _graphs(record)
    return LoggedMachine(
        node_ranks=nodes,
        graphs=graphs or _assumed_graphs(len(nodes), ranks, len(channels)),
        has_speeds=graphs is not None,
        channels=channels,
        settings=tuple(sorted(record.settings.items())),
        has_nvls=record.has_nvls,
        cuda=record.cuda,
    )


def _read_records(paths: Sequence[str]) -> list[_Record]:
    """A record for each communicator in the logs.

    A line belongs to the communicator that its process last began to create on its device.
    """
    by_id: dict[str, _Record] = {}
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
                    raise file_error("not-emulated", f"RCCL {version[2]} is not emulated", *site)
                check_version(version[2], site)
                cuda = version[3]
            # Processes that share a terminal may write into each other's lines.
            parts = _PREFIX.split(_COLOUR.sub("", line))[1:]
            for host, pid, device, text in zip(*(parts[i::4] for i in range(4)), strict=True):
                process, writer = f"{host}:{pid}", f"{host}:{pid}:{device}"
                if setting := _SETTING.match(text):  # NCCL logs this once in a process
                    settings.setdefault(process, {})[setting[1]] = setting[2]
                if start := _START.match(text):
                    current[writer] = start[2]
                record = by_id.setdefault(current.get(writer, ""), _Record(site))
                record.processes.add(process)
                _record_line(record, text, host, writer, site)
    records = [record for record in by_id.values() if record.children or record.ring_starts]
    for record in records:
        record.cuda = cuda
        for process in sorted(record.processes):
            record.settings |= settings.get(process, {})
    return records


def _record_line(record: _Record, text: str, host: str, writer: str, site: Site) -> None:
    if found := _START.match(text) or _COMPLETE.match(text):
        record.ranks = int(found[1])
    elif found := _CHANNEL.match(text):
        record.channels = int(found[2])
        _record_once(record.ring_starts, int(found[1]), list(map(int, found[3].split())), site)
    elif text.startswith("Trees "):
        for entry in _TREE.findall(text):
            channel, *children, rank, _ = map(int, entry)
            present = tuple(child for child in children if child >= 0)
            _record_once(record.children.setdefault(channel, {}), rank, present, site)
            _record_once(record.hosts, rank, host, site)
    elif found := _RING.match(text):
        channel, rank, successor = map(int, found.groups())
        _record_once(record.successors.setdefault(channel, {}), rank, successor, site)
    elif found := _PATTERN.match(text):
        names = "pattern", "nchannels", "speedintra", "speedinter"
        fields: dict[str, Any] = dict(zip(names, map(float, found.groups()), strict=False))
        fields |= {"typeintra": found[5], "typeinter": found[6], "samechannels": int(found[7])}
        record.graphs.setdefault(writer, []).append((site, fields))
    elif _NVLS.search(text):
        record.has_nvls = True


def _record_once(table: dict[int, Any], key: int, value: Any, site: Site) -> None:
    """Stores a value, which must agree with any that an earlier line gave."""
    if table.setdefault(key, value) != value:
        problem = "this line contradicts an earlier one, so it is of another communicator or run"
        advice = "keep the `Init START` lines, which tell communicators apart, and give one run"
        raise file_error("bad-log", problem, *site, advice)


def _bad_log(record: _Record, problem: str, *details: str) -> ArgumentError:
    return file_error("bad-log", problem, record.site.file, 0, *details)


def _chosen(records: list[_Record], number: int | None, path: str) -> _Record:
    if not records:
        problem = "found no `NCCL INFO Channel` or `Trees` lines; run with NCCL_DEBUG=INFO"
        raise file_error("bad-log", problem, path)
    if number is None and len(records) == 1:
        return records[0]
    if number is not None and checked_integer(number, "communicator", 1) <= len(records):
        return records[number - 1]
    problem = f"this log has {plural(len(records), 'communicator')}; pick one with communicator="
    listed = (
        f"{place}: {plural(record.ranks or len(record.hosts), 'rank')}, from {record.site}"
        for place, record in enumerate(records[:20], 1)
    )
    raise file_error("bad-log", problem, path, 0, *listed)


def _nodes(record: _Record) -> Nodes:
    """The ranks of each host, in the order of their first ranks."""
    named = [rank for ring in record.ring_starts.values() for rank in ring]
    ranks = max(record.ranks or 1, 1 + max([0, *named, *record.hosts]))
    check_size(ranks)
    if missing := set(range(ranks)) - set(record.hosts):
        problem = f"the `Trees` line of rank {spans(missing)} is missing; give every rank's log"
        raise _bad_log(record, problem)
    nodes: dict[str, list[int]] = {}
    for rank in range(ranks):
        nodes.setdefault(record.hosts[rank], []).append(rank)
    return tuple(map(tuple, nodes.values()))


def _ring(record: _Record, channel: int, ranks: int) -> tuple[int, ...]:
    ring = list(record.ring_starts.get(channel, [0]))
    successors = record.successors.get(channel, {})
    while len(ring) < ranks and ring[-1] in successors:
        ring.append(successors[ring[-1]])
    if sorted(ring) != list(range(ranks)) or ring[0]:
        problem = f"the ring of channel {channel} does not pass each of the {ranks} ranks once"
        advice = f"a `Channel` line stops after 20 ranks; for longer rings, {GRAPH_ADVICE}"
        raise _bad_log(record, problem, advice)
    return tuple(ring)


def _tree(record: _Record, channel: int, ranks: int) -> Tree:
    table = record.children.get(channel, {})
    if missing := set(range(ranks)) - set(table):
        problem = f"the `Trees` line of rank {spans(missing)} is cut before channel {channel}"
        raise _bad_log(record, problem)
    children = tuple(table[rank] for rank in range(ranks))
    reached = sorted(set(range(ranks)).difference(*children))[:1]
    for rank in reached:
        if len(reached) <= ranks and rank in table:
            reached += table[rank]
    if sorted(reached) != list(range(ranks)):
        raise _bad_log(record, f"the `Trees` lines do not make a tree on channel {channel}")
    return Tree(reached[0], children)


def _graphs(record: _Record) -> NodeGraphs | None:
    """The logged speeds and paths, if there are any.

    The channels are known from other lines, so one GPU stands in for each ordering.
    """
    found = []
    for lines in record.graphs.values():
        graphs = []
        for is_ring, (site, fields) in zip((True, False), lines, strict=False):
            orderings = [[0]] * int(fields["nchannels"])
            try:
                graphs.append(checked_graph({**fields, "orderings": orderings}, 1, is_ring))
            except BadField as bad:
                raise file_error("bad-log", str(bad), *site) from None
        if len(graphs) == 2:
            found.append(graphs)
    return NodeGraphs(*map(agreed, zip(*found, strict=True))) if found else None


def _assumed_graphs(nodes: int, ranks: int, channels: int) -> NodeGraphs:
    """The default speeds, for a log that has none. NCCL doubles the channels that it finds."""
    size = ranks // nodes
    check_size(ranks, size)
    orderings = ((0,),) * -(-channels // 2)
    defaults = default_graphs(nodes, size)
    return NodeGraphs(*(graph._replace(orderings=orderings) for graph in defaults))
