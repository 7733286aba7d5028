"""Reads a machine from the log that NCCL_DEBUG=INFO writes, and says what it has to assume."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from msl.diagnostics import ArgumentError, file_error, plural, spans
from msl.nccl.graphs import (
    RING,
    BadField,
    NcclChannel,
    NcclGraph,
    NodeGraphs,
    Nodes,
    agreed,
    checked_graph,
    default_graphs,
    with_known_paths,
)
from msl.nccl.log_channels import GRAPH_ADVICE, Unreadable, Wiring, find_wiring
from msl.nccl.log_communicators import LoggedCommunicator, find_communicators
from msl.nccl.log_lines import GraphLine, Log
from msl.nccl.settings import (
    MAX_CHANNELS,
    VERSION,
    VERSION_ADVICE,
    check_size,
    is_emulated,
    version_assumption,
)
from msl.support.units import checked_integer

_MAX_LISTED = 20


class LoggedMachine(NamedTuple):
    """What a log tells of one communicator, and in `remarks` what it left to be assumed."""

    node_ranks: Nodes
    graphs: NodeGraphs
    channels: tuple[NcclChannel, ...]
    settings: tuple[tuple[str, str], ...]
    has_nvls: bool
    cuda: str | None
    cpus: frozenset[str]
    remarks: tuple[str, ...]
    guess: str | None
    """The remark on nodes that were copied from others, if any were."""


def read_logs(paths: Sequence[str], number: int | None, version_is_given: bool) -> LoggedMachine:
    """The communicator with that number, from 1, or else the machine that all of them have."""
    log = Log(paths)
    on_version = _version_remarks(log, version_is_given)
    communicators = find_communicators(log.members)
    if not communicators:
        problem = "found no `NCCL INFO Channel` or `Trees` lines; run with NCCL_DEBUG=INFO"
        details = []
        if log.members or log.settings or log.clues:
            details = ["the log may end before them, or NCCL_DEBUG_SUBSYS may lack INIT"]
        raise file_error("bad-log", problem, paths[0], 0, *details)
    machine = _chosen(log, communicators, number, paths[0])
    if machine.guess:
        warnings.warn(f"{paths[0]}: {machine.guess}", stacklevel=4)
    return machine._replace(remarks=(*on_version, *machine.remarks))


def _version_remarks(log: Log, version_is_given: bool) -> list[str]:
    """What is assumed of the release. One that computes otherwise is an error unless overridden."""
    remarks = []
    for library, version, _, site in (log.releases or log.clues).values():
        if library == "NCCL" and is_emulated(version):
            continue
        if not version_is_given:
            problem = f"{library} {version} is not emulated, only NCCL {VERSION}"
            clue = [] if log.releases else ["the log names no version, but this line dates it"]
            other_way = "`diagnose` tells rounding from a bug on any version, and needs no log"
            raise file_error("not-emulated", problem, *site, *clue, VERSION_ADVICE, other_way)
        remarks.append(version_assumption(f"{library} {version}"))
    if not (log.releases or log.clues):
        remarks.append(f"it names no version, so NCCL {VERSION} is assumed")
    return remarks


def _chosen(
    log: Log, communicators: list[LoggedCommunicator], number: int | None, path: str
) -> LoggedMachine:
    if number is not None and checked_integer(number, "communicator", 1) <= len(communicators):
        return _machine(log, communicators[number - 1])
    if number is None and len(communicators) == 1:
        return _machine(log, communicators[0])
    if number is None and len({communicator.ranks for communicator in communicators}) == 1:
        with suppress(ArgumentError):
            first = _machine(log, communicators[0])
            if all(_machine(log, other) == first for other in communicators[1:]):
                remark = f"its {len(communicators)} communicators are alike"
                return first._replace(remarks=(*first.remarks, remark))
    count = plural(len(communicators), "communicator")
    listed = [
        f"{place}: {_summary(communicator)}"
        for place, communicator in enumerate(communicators[:_MAX_LISTED], 1)
    ]
    raise file_error(
        "bad-log", f"this log has {count}; pick one with communicator=", path, 0, *listed
    )


def _summary(communicator: LoggedCommunicator) -> str:
    ranks, present = communicator.ranks, len(communicator.with_trees)
    partly = f" ({present:,} in the log)" if present < ranks else ""
    return f"{plural(ranks, 'rank')}{partly}, from {communicator.members[0].site}"


def _machine(log: Log, communicator: LoggedCommunicator) -> LoggedMachine:
    check_size(communicator.ranks)
    try:
        wiring = find_wiring(communicator)
    except Unreadable as unreadable:
        problem, *details = unreadable.args
        file = communicator.members[0].site.file
        raise file_error("bad-log", problem, file, 0, *details) from None
    remarks, guess = list(_wiring_remarks(communicator, wiring)), None
    if wiring.copied_nodes:
        guess = (
            f"it does not tell the order of the GPUs of node {spans(wiring.copied_nodes)}, "
            f"so that of the logged nodes is assumed (give every rank's log, and {GRAPH_ADVICE})"
        )
        remarks.append(guess)
    graphs = _graphs(communicator)
    if graphs is None:
        remarks.append(f"it has no speeds, so the default's are assumed ({GRAPH_ADVICE})")
    processes = [member.writer.process for member in communicator.members]
    settings = {name: value for p in processes for name, value in log.settings.get(p, {}).items()}
    on_nvls = {member.has_nvls for member in communicator.members} - {None}
    if on_nvls == {False}:  # NCCL found none, whatever it was asked
        settings.pop("NCCL_NVLS_ENABLE", None)
    return LoggedMachine(
        node_ranks=wiring.nodes,
        graphs=graphs or _assumed_graphs(wiring),
        channels=wiring.channels,
        settings=tuple(sorted(settings.items())),
        has_nvls=any(on_nvls),
        cuda=next((release.cuda for release in log.releases.values() if release.cuda), None),
        cpus=frozenset(log.cpus[process] for process in processes if process in log.cpus),
        remarks=tuple(remarks),
        guess=guess,
    )


def _wiring_remarks(communicator: LoggedCommunicator, wiring: Wiring) -> Iterator[str]:
    hosts = communicator.hosts
    names = [{hosts[rank] for rank in node if rank in hosts} for node in wiring.nodes]
    if sum(map(len, names)) > len(set(hosts.values())):
        yield "some nodes share a host name, and are told apart by their devices and channels"
    if any(len(of_node) > 1 for of_node in names):
        yield "NCCL counts several hosts as one node"
    last = communicator.children(len(wiring.channels) - 1)
    if missing := set(range(communicator.ranks)) - last.keys():
        yield f"the `Trees` line of rank {spans(missing)} is missing or cut, and is rebuilt"
    if communicator.channels > MAX_CHANNELS:
        yield f"of its {communicator.channels} channels, NCCL {VERSION} can use {MAX_CHANNELS}"


def _graphs(communicator: LoggedCommunicator) -> NodeGraphs | None:
    """The logged speeds and paths, if there are any. A rank prints its ring, then its tree."""
    found = []
    for member in communicator.members:
        rings = [n for n, (_, fields) in enumerate(member.graphs) if fields["pattern"] == RING]
        later = member.graphs[rings[0] :] if rings else []
        if trees := [line for line in later if line[1]["pattern"] < RING]:
            found.append((_graph(later[0], is_ring=True), _graph(trees[0], is_ring=False)))
    return NodeGraphs(*map(agreed, zip(*found, strict=True))) if found else None


def _graph(line: GraphLine, is_ring: bool) -> NcclGraph:
    """The channels are known from other lines, so one GPU stands in for each ordering."""
    site, fields = line
    orderings = [[0]] * min(int(fields["nchannels"]), MAX_CHANNELS)
    try:
        return checked_graph({**with_known_paths(fields), "orderings": orderings}, 1, is_ring)
    except BadField as bad:
        raise file_error("bad-log", str(bad), *site) from None


def _assumed_graphs(wiring: Wiring) -> NodeGraphs:
    """The default speeds, for a log that has none. NCCL doubles the channels that it finds."""
    nodes, ranks = len(wiring.nodes), sum(map(len, wiring.nodes))
    check_size(ranks, ranks // nodes)
    orderings = ((0,),) * -(-len(wiring.channels) // 2)
    defaults = default_graphs(nodes, ranks // nodes)
    return NodeGraphs(*(graph._replace(orderings=orderings) for graph in defaults))
