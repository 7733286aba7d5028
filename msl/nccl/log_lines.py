"""Parses the lines that NCCL 2.12 to 2.30 write under NCCL_DEBUG=INFO, and sorts them by rank."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from msl.diagnostics import Site
from msl.support.inputs import lines_of

_MAX_BYTES = 1 << 30
_UNCUT_LENGTH = 850
"""NCCL cuts a line at about 1,000 characters, prefix included, and may do so inside a number."""

_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")
_ESCAPED_ARROW = re.compile(r"-(?:&gt;|\\u003[eE])")
"""As a web page writes it, or a JSON log such as Docker's."""
_PREFIX = re.compile(
    r"(?:(?<![\w.-])([\w.-]*+):(\d++):(\d++) ++)?(?:\[(\d++)\](?:\[\w*+\])? ++)?NCCL INFO +"
)
_N = r"\d{1,9}"
_RANK = r"-?\d{1,9}"
_DECIMAL = r"\d{1,9}(?:\.\d+)?"
_END = r"(?![\w:.\[-])"
"""Follows a number that no other process's line or launcher's tag has run into."""

_VERSION = re.compile(r"([NR]CCL) version :? ?(\d+\.\d+\.\d+)(?:\S*?\+cuda(\d+\.\d+))?")
_INIT = re.compile(
    rf"(?:\[Rank \d+\] )?(?:nccl\w+ )?comm (\S+) rank ({_N}) nranks ({_N}) (.*?)"
    r"Init (START|COMPLETE)"
)
_INIT_FIELD = re.compile(r"(busId|commId|parent|splitCount|childCount|color) (-?\w+)")
_LAYOUT = re.compile(
    rf"comm (\S+) rank ({_N}) nRanks ({_N}) nNodes ({_N}) localRanks ({_N}) localRank ({_N}) "
)
_CHANNEL = re.compile(rf"Channel ({_N})/({_N}) +:((?:\s+{_N}{_END})+)")
_RING = re.compile(rf"Ring ({_N}) : ({_N}) -> ({_N}) -> ({_N}){_END}")
_TREES = re.compile(r"Trees .*")
_TREE = re.compile(rf"\[({_N})\] ({_RANK})/({_RANK})/({_RANK})->({_N})->(?:({_RANK}){_END})?")
_CONNECTION = re.compile(
    rf"Channel ({_N})(?:/(\d))? : ({_N})\[(\w+)\] -> ({_N})\[(\w+)\] "
    r"(?:\[(send|receive)\] )?via (NET|P2P|SHM|direct shared memory)"
)
_CONNECTED = re.compile(r"Connected (all rings)?")
_PATTERN = re.compile(
    rf"Pattern (\d), crossNic \d, nChannels ([1-9]\d?), (?:bw|speed) ({_DECIMAL})/({_DECIMAL}), "
    r"type (\w+)/(\w+), sameChannels (\d)"
)
_CPU = re.compile(r"CPU/[\w-]+ \((\d)/(-?\d)/")
_CPU_NAMES = {("1", "1"): "intel", ("1", "2"): "amd", "2": "power", "3": "arm"}
_NVLS = re.compile(rf"NVLS Head|{_N} coll channels, (?:{_N} collnet channels, )?({_N}) nvls")
_SETTING = re.compile(r"(NCCL_\w+) set by environment to (\S*[^\s.])")

_RELEASE_CLUES = {
    "2.20 or later": re.compile(
        r"comm \S+ rank \d+ nRanks \d+ nNodes|nccl\w+ comm \S+ rank|\d+ coll channels, \d+ collnet"
    ),
    "2.18 or earlier": re.compile(
        r"comm \S+ rank \d+ nranks \d+ cudaDev \d+ busId \w+ (?:commId \w+ )?- Init COMPLETE"
        r"|\d+ coll channels, \d+ p2p|Pattern \d, crossNic \d, nChannels \d+, speed"
    ),
}
"""Lines that NCCL 2.19 does not write, which date a log that has lost its version line."""


class Release(NamedTuple):
    """A version of NCCL or RCCL that a log names, or a range of them that its wording shows."""

    library: str
    version: str
    cuda: str | None
    site: Site


class Writer(NamedTuple):
    """The thread that wrote a line. Hosts may share a name, and containers share process ids."""

    file: str
    host: str | None
    pid: str | None
    thread: str | None
    device: str | None

    @property
    def process(self) -> tuple[str | None, str | None]:
        return self.host, self.pid


class Layout(NamedTuple):
    """What NCCL 2.20 and later say of a rank's node."""

    nodes: int
    local_ranks: int
    local_rank: int


class Connection(NamedTuple):
    """A connection on a channel. A local one, by P2P or shared memory, stays within a node."""

    channel: int
    sender: int
    receiver: int
    is_local: bool


GraphLine = tuple[Site, dict[str, Any]]
"""A `Pattern` line, with its fields named as in a graph dump."""


@dataclass(eq=False)
class Member:
    """What one rank wrote while it joined one communicator. Any line may be missing."""

    writer: Writer
    site: Site
    rank: int
    ranks: int | None = None
    address: str | None = None
    """That of the communicator in the rank's memory, by which a split names its parent."""
    label: str | None = None
    """What all ranks call the communicator. Releases before 2.16 print none, and it can recur."""
    parent: str | None = None
    """The label of the communicator that this one was split from."""
    bus_id: str | None = None
    layout: Layout | None = None
    channels: int | None = None
    ring_starts: dict[int, list[int]] = field(default_factory=dict)
    """The first ranks of each channel's ring, which only rank 0 prints."""
    ring_neighbours: dict[int, tuple[int, int]] = field(default_factory=dict)
    children: list[tuple[int, ...]] = field(default_factory=list)
    """In the tree of each channel."""
    parents: dict[int, int] = field(default_factory=dict)
    """By channel; -1 for the root."""
    links: dict[tuple[int, int], bool] = field(default_factory=dict)
    """For each sender and receiver that are connected, whether they are so locally."""
    devices: dict[int, str] = field(default_factory=dict)
    """The GPU of this rank and of each peer, as the connection lines name it."""
    ring_connections: list[Connection] = field(default_factory=list)
    connects_rings: bool = True
    """Whether the connections that its thread makes now are the rings', which come first."""
    graphs: list[GraphLine] = field(default_factory=list)
    has_nvls: bool | None = None
    """None if no line tells."""


class Log:
    """All that the files say, as members in the order of their first lines."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.members: list[Member] = []
        self.releases: dict[str, Release] = {}
        self.clues: dict[str, Release] = {}
        self.settings: dict[tuple[str | None, str | None], dict[str, str]] = defaultdict(dict)
        self.cpus: dict[tuple[str | None, str | None], str] = {}
        self._joining: dict[Writer, list[Member]] = defaultdict(list)
        self._on_device: dict[Writer, list[Member]] = defaultdict(list)
        self._hosts: dict[Writer, list[str]] = defaultdict(list)
        self._labels: dict[tuple[object, str], str] = {}
        self._graphs: dict[Writer, list[GraphLine]] = defaultdict(list)
        self._late_connections: dict[Writer, list[tuple[Member, Connection]]] = defaultdict(list)
        readers: dict[re.Pattern[str], Callable[[re.Match[str], Writer, Site], None]] = {
            _CONNECTION: self._read_connection,
            _RING: self._read_ring,
            _CHANNEL: self._read_channel,
            _TREES: self._read_trees,
            _INIT: self._read_init,
            _LAYOUT: self._read_layout,
            _CONNECTED: self._read_connected,
            _PATTERN: self._read_pattern,
            _NVLS: self._read_nvls,
            _CPU: self._read_cpu,
            _SETTING: self._read_setting,
        }
        for path in paths:
            for text, writer, site in self._messages(path):
                for version, clue in _RELEASE_CLUES.items():
                    if version not in self.clues and clue.match(text):
                        self.clues[version] = Release("NCCL", version, None, site)
                for pattern, read in readers.items():
                    if found := pattern.match(text):
                        read(found, writer, site)
                        break

    def _messages(self, path: str) -> Iterator[tuple[str, Writer, Site]]:
        """Each message without its prefix, and without whatever a launcher put before that."""
        for number, line in enumerate(lines_of(path, _MAX_BYTES), 1):
            if "CCL" not in line:
                continue
            line, site = _ESCAPED_ARROW.sub("->", _COLOUR.sub("", line)), Site(path, number)
            for library, version, cuda in _VERSION.findall(line):
                known = self.releases.get(library + version)
                if known is None or (cuda and not known.cuda):
                    self.releases[library + version] = Release(library, version, cuda or None, site)
            if "opCount" in line and line.count("NCCL INFO") == 1:  # most of a log of calls
                continue
            # Processes that share a terminal may write into each other's lines.
            for prefix, following in pairwise([*_PREFIX.finditer(line), None]):
                assert prefix is not None
                text = line[prefix.end() : following.start() if following else None]
                yield text, self._writer(Writer(path, *prefix.groups())), site

    def _writer(self, writer: Writer) -> Writer:
        """`writer` without any text that has run into the name of its host."""
        if not writer.host:
            return writer._replace(host=None)
        hosts = self._hosts[writer._replace(host=None)]
        if writer.host in hosts:
            return writer
        for host in hosts:
            if writer.host.endswith(host):
                return writer._replace(host=host)
        hosts.append(writer.host)
        return writer

    def _member(
        self, writer: Writer, rank: int, site: Site, *tests: Callable[[Member], object]
    ) -> Member:
        """The writer's latest unfinished member that passes the first test that any passes.

        If none does, the line begins a member: releases before 2.18.3 write no `Init START`.
        """
        joining = [member for member in reversed(self._joining[writer]) if member.rank == rank]
        for test in tests:
            if member := next(filter(test, joining), None):
                return member
        member = Member(writer, site, rank)
        self.members.append(member)
        self._joining[writer].append(member)
        self._on_device[writer._replace(thread=None)].append(member)
        return member

    def _read_init(self, found: re.Match[str], writer: Writer, site: Site) -> None:
        address, is_start = found[1], found[5] == "START"
        fields = dict(_INIT_FIELD.findall(found[4]))
        label = fields.get("commId")
        if "color" in fields:
            count = fields.get("splitCount") or fields.get("childCount")
            label = f"split {count} with color {fields['color']} and id {label}"
        member = self._member(
            writer,
            int(found[2]),
            site,
            lambda member: member.address == address and member.label in (label, None),
            lambda member: member.address is None and not is_start,
        )
        member.address, member.ranks, member.label = address, int(found[3]), label
        member.bus_id = fields.get("busId")
        member.parent = self._labels.get((writer.process, fields.get("parent", "")))
        if label:
            self._labels[writer.process, address] = f"{label} of {member.parent}"
        if not is_start:
            self._joining[writer].remove(member)

    def _read_layout(self, found: re.Match[str], writer: Writer, site: Site) -> None:
        rank, ranks, *layout = map(int, found.groups()[1:])
        member = self._member(
            writer,
            rank,
            site,
            lambda member: member.address == found[1],
            lambda member: member.address is None and not member.children,
        )
        member.address, member.ranks, member.layout = found[1], ranks, Layout(*layout)

    def _read_channel(self, found: re.Match[str], writer: Writer, site: Site) -> None:
        channel, ring = int(found[1]), list(map(int, found[3].split()))
        if ring[-1] in ring[:-1]:  # the line is cut inside a number
            ring.pop()
        member = self._member(
            writer,
            0,
            site,
            lambda member: not member.children and channel not in member.ring_starts,
            lambda member: not member.children and member.ring_starts[channel] == ring,
        )
        member.channels, member.ring_starts[channel] = int(found[2]), ring

    def _read_ring(self, found: re.Match[str], writer: Writer, site: Site) -> None:
        channel, before, rank, after = map(int, found.groups())
        member = self._member(
            writer,
            rank,
            site,
            lambda member: not member.children and channel not in member.ring_neighbours,
            lambda member: not member.children and member.ring_neighbours[channel][1] == after,
        )
        member.ring_neighbours[channel] = before, after

    def _read_trees(self, found: re.Match[str], writer: Writer, site: Site) -> None:
        entries = _TREE.findall(found[0])
        children: list[tuple[int, ...]] = []
        parents: dict[int, int] = {}
        for channel, (number, *below, rank, parent) in enumerate(entries):
            if (int(number), rank) != (channel, entries[0][4]):  # the end of another rank's line
                break
            children.append(tuple(int(child) for child in below if int(child) >= 0))
            if parent and (channel + 1 < len(entries) or len(found[0]) < _UNCUT_LENGTH):
                parents[channel] = int(parent)
        if not children:
            return
        member = self._member(
            writer,
            int(entries[0][4]),
            site,
            lambda member: not member.children,
            lambda member: member.children == children,
        )
        member.children, member.parents = children, parents
        member.graphs += self._graphs.pop(writer, [])

    def _read_connection(self, found: re.Match[str], writer: Writer, site: Site) -> None:
        sender, receiver = int(found[3]), int(found[5])
        rank = receiver if found[7] == "receive" else sender
        joining = [member for member in self._joining[writer] if member.rank == rank]
        # From 2.22 on, connections wait for the first call, and do not name their communicator.
        owners = joining[-1:] or self._on_device[writer._replace(thread=None)]
        owners = [member for member in owners if member.rank == rank]
        if len(owners) != 1:
            return
        member, connection = (
            owners[0],
            Connection(int(found[1]), sender, receiver, found[8] != "NET"),
        )
        member.links[sender, receiver] = connection.is_local
        member.devices |= {sender: found[4], receiver: found[6]}
        if found[2] not in (None, "0"):  # for send and receive calls
            return
        if not joining:
            self._late_connections[writer].append((member, connection))
        elif member.connects_rings:
            member.ring_connections.append(connection)

    def _read_connected(self, found: re.Match[str], writer: Writer, site: Site) -> None:
        for member in self._joining[writer]:
            member.connects_rings &= not member.children
        for member, connection in self._late_connections.pop(writer, []):
            if found[1]:
                member.ring_connections.append(connection)

    def _read_pattern(self, found: re.Match[str], writer: Writer, site: Site) -> None:
        names = "pattern", "nchannels", "speedintra", "speedinter"
        fields: dict[str, Any] = dict(zip(names, map(float, found.groups()), strict=False))
        fields |= {"typeintra": found[5], "typeinter": found[6], "samechannels": int(found[7])}
        self._graphs[writer].append((site, fields))  # an old release has not named the rank yet

    def _read_nvls(self, found: re.Match[str], writer: Writer, site: Site) -> None:
        members = self._joining[writer] or self._on_device[writer._replace(thread=None)]
        if members:
            members[-1].has_nvls = found[1] != "0"

    def _read_cpu(self, found: re.Match[str], writer: Writer, site: Site) -> None:
        if cpu := _CPU_NAMES.get(found[1]) or _CPU_NAMES.get((found[1], found[2])):
            self.cpus[writer.process] = cpu

    def _read_setting(self, found: re.Match[str], writer: Writer, site: Site) -> None:
        self.settings[writer.process][found[1]] = found[2]  # NCCL logs it once in a process
