"""Works out which of a log's members form one communicator."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import pairwise

from msl.nccl.log_lines import Layout, Member
from msl.nccl.settings import MAX_RANKS

_MAX_PRINTED_RANKS = 20
"""A shorter `Channel` line holds the whole ring, in every release."""


class LoggedCommunicator:
    """The lines of one communicator, as tables by rank. A table lacks what the log lacks."""

    def __init__(self, first: Member) -> None:
        self.members: list[Member] = []
        self.label, self.parent = first.label, first.parent
        self.stated_ranks: int | None = None
        self.stated_channels: int | None = None
        self.hosts: dict[int, str] = {}
        self.bus_ids: dict[int, str] = {}
        self.devices: dict[int, str] = {}
        self.layouts: dict[int, Layout] = {}
        self.links: dict[tuple[int, int], bool] = {}
        self.with_trees: dict[int, Member] = {}
        self.add(first)

    def add(self, member: Member) -> None:
        self.members.append(member)
        self.stated_ranks = self.stated_ranks or _stated_ranks(member)
        self.stated_channels = self.stated_channels or member.channels
        self.devices |= member.devices
        self.links |= member.links
        if member.writer.host:
            self.hosts.setdefault(member.rank, member.writer.host)
        if member.bus_id:
            self.bus_ids[member.rank] = member.bus_id
        if member.layout:
            self.layouts[member.rank] = member.layout
        if member.children:
            self.with_trees[member.rank] = member

    @property
    def ranks(self) -> int:
        """The number that the log states, or else the fewest that its lines allow."""
        named = [rank for member in self.members for rank in (member.rank, *_peers(member))]
        return self.stated_ranks or 1 + max(named)

    @property
    def channels(self) -> int:
        longest = max((len(member.children) for member in self.members), default=0)
        return self.stated_channels or longest

    def successors(self, channel: int) -> dict[int, int]:
        """The next rank on a channel's ring, wherever a line tells it."""
        found: dict[int, int] = {}
        for member in self.members:  # the least certain source first
            for connection in reversed(member.ring_connections):
                if connection.channel == channel:
                    found[connection.sender] = connection.receiver
        for member in self.members:
            if channel in member.ring_neighbours:
                before, after = member.ring_neighbours[channel]
                found |= {before: member.rank, member.rank: after}
        for member in self.members:
            found.update(pairwise(member.ring_starts.get(channel, [])))
        return found

    def children(self, channel: int) -> dict[int, tuple[int, ...]]:
        """The children in a channel's tree, of each rank that has printed them."""
        members = self.with_trees.items()
        return {r: m.children[channel] for r, m in members if channel < len(m.children)}

    def parents(self, channel: int) -> dict[int, int]:
        """The parent in a channel's tree, wherever a line tells it; -1 for the root."""
        members = self.with_trees.items()
        found = {rank: m.parents[channel] for rank, m in members if channel in m.parents}
        for rank, children in self.children(channel).items():
            found |= dict.fromkeys(children, rank)
        return found

    def admits(self, member: Member) -> bool:
        """Whether `member` could be of this communicator."""
        if _differ(_stated_ranks(member), self.stated_ranks) or _differ(member.parent, self.parent):
            return False
        if member.label:
            return True
        if _differ(member.writer.host, self.hosts.get(member.rank)):
            return False
        if self.stated_ranks and max([member.rank, *_peers(member)]) >= self.stated_ranks:
            return False
        if any(_differ(device, self.devices.get(rank)) for rank, device in member.devices.items()):
            return False
        neighbours = (self.with_trees.get(rank) for rank in _tree_peers(member))
        return all(_trees_agree(member, other) for other in neighbours if other)


def find_communicators(members: Sequence[Member]) -> list[LoggedCommunicator]:
    """The communicators that have rings or trees in the log, in the order of their first lines.

    Each grows from one member along its trees. A member without a label may fit several that
    have the same shape, and then goes to the first whose hosts suit its connections.
    """
    unplaced: dict[str | None, dict[int, list[Member]]] = defaultdict(lambda: defaultdict(list))
    for member in members:
        unplaced[member.label][member.rank].append(member)
    found = []
    for first in sorted(members, key=lambda member: member.label is None):
        pool = unplaced[first.label][first.rank]
        if first in pool and (first.children or first.ring_starts):
            pool.remove(first)
            found.append(communicator := LoggedCommunicator(first))
            _grow(communicator, [unplaced[label] for label in dict.fromkeys([first.label, None])])
    order = {member: place for place, member in enumerate(members)}
    return sorted(found, key=lambda communicator: min(map(order.__getitem__, communicator.members)))


def _grow(communicator: LoggedCommunicator, pools: list[dict[int, list[Member]]]) -> None:
    """Moves a member for each rank out of the pools, and a second if the first has no trees."""
    first = communicator.members[0]
    for rank, neighbour in _ranks_outwards(communicator, pools):
        for pool in pools:
            if rank in communicator.with_trees:
                break
            is_new = rank != first.rank and rank not in communicator.hosts
            fitting = [
                member
                for member in pool.get(rank, [])
                if (member.children or is_new) and communicator.admits(member)
            ]
            if fitting:
                best = min(fitting, key=lambda member: _misfit(communicator, member, neighbour))
                pool[rank].remove(best)
                communicator.add(best)


def _ranks_outwards(
    communicator: LoggedCommunicator, pools: list[dict[int, list[Member]]]
) -> Iterator[tuple[int, int]]:
    """Each rank, with a neighbour in the trees that came before it if it has one."""
    first = communicator.members[0].rank
    limit = min(communicator.stated_ranks or MAX_RANKS, MAX_RANKS)
    seen: set[int] = set()
    for start in [first, *sorted({rank for pool in pools for rank in pool if rank < limit})]:
        queue = deque([(start, first)])
        while queue:
            rank, neighbour = queue.popleft()
            if rank not in seen:
                seen.add(rank)
                yield rank, neighbour
                if member := communicator.with_trees.get(rank):
                    queue.extend((peer, rank) for peer in _tree_peers(member))
        if not communicator.stated_ranks and seen <= communicator.with_trees.keys():
            return  # the trees are whole, so further ranks are of another communicator


def _misfit(communicator: LoggedCommunicator, member: Member, neighbour: int) -> tuple[bool, bool]:
    pairs = (member.rank, neighbour), (neighbour, member.rank)
    tables = member.links, communicator.links
    is_local = all(links.get(pair, True) for links in tables for pair in pairs)
    shares_host = member.writer.host == communicator.hosts.get(neighbour)
    return not member.children, not member.label and shares_host != is_local


def _differ(one: object, other: object) -> bool:
    return one is not None and other is not None and one != other


def _stated_ranks(member: Member) -> int | None:
    if member.ranks or not member.ring_starts:
        return member.ranks
    ring = max(member.ring_starts.values(), key=len)
    is_whole = len(ring) < _MAX_PRINTED_RANKS and max(_peers(member)) == len(ring) - 1
    return len(ring) if is_whole else None


def _tree_peers(member: Member) -> list[int]:
    below = (child for children in member.children for child in children)
    return sorted({*below, *member.parents.values()} - {-1})


def _peers(member: Member) -> list[int]:
    on_rings = (*member.ring_starts.values(), *member.ring_neighbours.values())
    return [*_tree_peers(member), *member.devices, *(rank for ring in on_rings for rank in ring)]


def _trees_agree(one: Member, other: Member) -> bool:
    """Whether each names the other as its parent just where the other names it as a child."""
    return all(
        (parent == above.rank) == (below.rank in above.children[channel])
        for below, above in ((one, other), (other, one))
        for channel, parent in below.parents.items()
        if channel < len(above.children)
    )
