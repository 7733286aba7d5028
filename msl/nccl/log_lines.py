"""Sorts the lines of `NCCL_DEBUG=INFO` logs by communicator and rank, and keeps their facts."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from msl.diagnostics import Site
from msl.nccl.limits import check_version, refusal
from msl.support.inputs import lines_of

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
