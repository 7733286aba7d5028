"""Finds a logged communicator's nodes, rings and trees, also where some lines are missing."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from msl.diagnostics import spans
from msl.nccl.graphs import (
    BALANCED_TREE,
    PLAIN_TREE,
    SPLIT_TREE,
    NcclChannel,
    Nodes,
    Tree,
    joined_ring,
    joined_tree,
)
from msl.nccl.log_communicators import LoggedCommunicator
from msl.nccl.settings import MAX_CHANNELS

GRAPH_ADVICE = "run with NCCL_DEBUG_SUBSYS=INIT,GRAPH,ENV"

Chain = Sequence[int]
"""The ranks of one node, in the order in which a ring or a tree passes them."""


class Unreadable(Exception):
    """What a log lacks or contradicts, and then any advice. The caller adds the file."""


class Wiring(NamedTuple):
    """A communicator's nodes and channels."""

    nodes: Nodes
    channels: tuple[NcclChannel, ...]
    copied_nodes: tuple[int, ...]
    """The nodes whose order of GPUs the log does not tell, and which were given another's."""


class _ChannelLines(NamedTuple):
    """What the log tells of one channel, as tables by rank."""

    number: int
    successors: dict[int, int]
    children: dict[int, tuple[int, ...]]
    parents: dict[int, int]


def find_wiring(communicator: LoggedCommunicator) -> Wiring:
    """The first division into nodes that agrees with all lines, and the channels on it."""
    ranks = communicator.ranks
    lines = [
        _ChannelLines(
            c, communicator.successors(c), communicator.children(c), communicator.parents(c)
        )
        for c in range(min(communicator.channels, MAX_CHANNELS))
    ]
    for channel in lines:
        named = {*channel.successors, *channel.successors.values()}
        if max(named | {*channel.parents, *channel.parents.values()}, default=0) >= ranks:
            raise Unreadable(f"channel {channel.number} names a rank beyond the {ranks} there are")
    has_all_trees = bool(lines) and all(len(channel.children) == ranks for channel in lines)
    if not (lines and communicator.with_trees and (has_all_trees or communicator.stated_ranks)):
        raise _missing_trees(communicator, lines)
    trees = [_logged_tree(channel, ranks) for channel in lines] if has_all_trees else []
    divisions = [
        nodes for nodes in _divisions(communicator, trees) if _suits_ranks(nodes, communicator)
    ]
    likely = (nodes for nodes in divisions if _suits_channels(nodes, communicator, lines))
    # Whole trees stand as they are, even if NCCL 2.19.3 would not build them.
    nodes = next(likely, divisions[0] if trees and divisions else None)
    if trees and not nodes:
        problem = "its host names, devices and connections fit no division of the ranks into nodes"
        raise Unreadable(problem, "give the log of one run, with its `Init` lines")
    copied: set[int] = set()
    if not (nodes and (trees := trees or _rebuilt_trees(nodes, lines, copied))):
        raise _missing_trees(communicator, lines)
    rings = [_ring(nodes, channel, copied) for channel in lines]
    return Wiring(nodes, tuple(map(NcclChannel, rings, trees)), tuple(sorted(copied)))


def _missing_trees(communicator: LoggedCommunicator, lines: list[_ChannelLines]) -> Unreadable:
    everyone = set(range(communicator.ranks))
    total = f"{'' if communicator.stated_ranks else 'at least '}{len(everyone):,}"
    if missing := everyone - communicator.with_trees.keys():
        problem = f"the `Trees` line of rank {spans(missing)} is missing, of {total} ranks"
        return Unreadable(problem, "give every rank's log, or at least those of one whole node")
    cut = next(channel for channel in lines if len(channel.children) < len(everyone))
    whose = spans(everyone - cut.children.keys())
    return Unreadable(f"the `Trees` line of rank {whose} is cut before channel {cut.number}")


def _logged_tree(channel: _ChannelLines, ranks: int) -> Tree:
    children = tuple(channel.children.get(rank, ()) for rank in range(ranks))
    reached = sorted(set(range(ranks)).difference(*children))[:1]
    for rank in reached:
        if len(reached) <= ranks:
            reached += children[rank]
    if sorted(reached) != list(range(ranks)):
        raise Unreadable(f"the `Trees` lines do not make a tree on channel {channel.number}")
    return Tree(reached[0], children)


# Nodes. A host's name is not enough: containers share names, a log may lack a host, and NCCL
# counts an NVLink domain of several hosts as one node.


def _divisions(communicator: LoggedCommunicator, trees: list[Tree]) -> Iterator[Nodes]:
    """The ways in which the ranks might be divided into nodes, the likeliest first."""
    ranks = communicator.ranks
    if len(communicator.hosts) == ranks:
        yield _grouped([communicator.hosts.get(rank) for rank in range(ranks)])
    others = [_tree_chains(communicator, trees[0])] if trees else []
    for count in (count for count in range(1, ranks + 1) if ranks % count == 0):
        others.append(_grouped([rank * count // ranks for rank in range(ranks)]))
        others.append(_grouped([rank % count for rank in range(ranks)]))
    yield from sorted(dict.fromkeys(others), key=len)


def _grouped(keys: Sequence[Hashable]) -> Nodes:
    """The ranks that have the same key, with the groups in the order of their first ranks."""
    groups = defaultdict(list)
    for rank, key in enumerate(keys):
        groups[key].append(rank)
    return tuple(map(tuple, groups.values()))


def _tree_chains(communicator: LoggedCommunicator, tree: Tree) -> Nodes:
    """In a tree each node is a chain of first children, which ends where a line says so."""
    heads = [tree.root]
    head_of: dict[int, int] = {}
    for head in heads:
        chain = [head]
        while children := tree.children[chain[-1]]:
            if not _continues(communicator, chain, children[0]):
                heads += children
                break
            heads += children[1:]
            chain.append(children[0])
        head_of |= dict.fromkeys(chain, head)
    return _grouped([head_of[rank] for rank in range(len(head_of))])


def _continues(communicator: LoggedCommunicator, chain: list[int], rank: int) -> bool:
    if layout := communicator.layouts.get(chain[0]):
        return len(chain) < layout.local_ranks
    is_local = communicator.links.get((chain[-1], rank), True)
    return is_local and _could_share_a_host(communicator, [*chain, rank])


def _could_share_a_host(communicator: LoggedCommunicator, ranks: Sequence[int]) -> bool:
    hosts = {communicator.hosts[rank] for rank in ranks if rank in communicator.hosts}
    bus_ids = [communicator.bus_ids[rank] for rank in ranks if rank in communicator.bus_ids]
    return len(hosts) <= 1 and len(set(bus_ids)) == len(bus_ids)


def _node_numbers(nodes: Nodes) -> dict[int, int]:
    return {rank: number for number, node in enumerate(nodes) for rank in node}


def _suits_ranks(nodes: Nodes, communicator: LoggedCommunicator) -> bool:
    """Whether the nodes agree with what the ranks say of themselves."""
    if communicator.layouts:
        return all(
            communicator.layouts[rank] == (len(nodes), len(node), local_rank)
            for node in nodes
            for local_rank, rank in enumerate(node)
            if rank in communicator.layouts
        )
    node_of = _node_numbers(nodes)
    local = (pair for pair, is_local in communicator.links.items() if is_local)
    return all(_could_share_a_host(communicator, node) for node in nodes) and all(
        node_of.get(sender) == node_of.get(receiver) for sender, receiver in local
    )


def _suits_channels(
    nodes: Nodes, communicator: LoggedCommunicator, lines: list[_ChannelLines]
) -> bool:
    """Whether the network joins only different nodes, and the trees are NCCL's for these nodes."""
    node_of = _node_numbers(nodes)
    remote = (pair for pair, is_local in communicator.links.items() if not is_local)
    if any(node_of.get(sender) == node_of.get(receiver) for sender, receiver in remote):
        return False
    if len(nodes) == 1 and _has_a_node_for_each_rank(lines, len(node_of)):
        return False
    binary_trees = _double_binary_tree(len(nodes))
    for channel in lines:
        for rank, children in channel.children.items():
            if any(node_of[child] == node_of[rank] for child in children[1:]):
                return False
        edges = [(node_of[up], node_of[down]) for down, up in channel.parents.items() if up >= 0]
        between = [(up, down) for up, down in edges if up != down]
        if len(set(between)) < len(between):
            return False
        if not any(all(down in t.children[up] for up, down in between) for t in binary_trees):
            return False
    return True


def _has_a_node_for_each_rank(lines: list[_ChannelLines], ranks: int) -> bool:
    """On two or three such nodes a tree is a chain, as on one, but the later channels mirror it."""
    if ranks not in (2, 3) or len(lines) % 2:
        return False
    trees = [dict(enumerate(tree.children)) for tree in _double_binary_tree(ranks)]
    return all(channel.children == trees[2 * channel.number // len(lines)] for channel in lines)


def _double_binary_tree(nodes: int) -> list[Tree]:
    singles = [[node] for node in range(nodes)]
    return [joined_tree(singles, [PLAIN_TREE] * nodes, second) for second in (False, True)]


# Channels. Where lines are missing, a channel is built as NCCL builds it, from a chain for each
# node, and is accepted only if it agrees with every line that is there.


def _chains(nodes: Nodes, following: Mapping[int, int], copied: set[int]) -> list[Chain] | None:
    """Each node's chain, given some ranks' next rank. Adds to `copied` the nodes that lack one."""
    known = [_chain(node, following) for node in nodes]
    # Odd and even nodes may differ, as NCCL 2.20 and later can alternate their rings.
    models: list[dict[tuple[int, ...], None]] = [{}, {}]
    for number, (node, chain) in enumerate(zip(nodes, known, strict=True)):
        if chain:
            models[number % 2][tuple(map(node.index, chain))] = None
    chains = []
    for number, (node, chain) in enumerate(zip(nodes, known, strict=True)):
        if not chain:
            orders = [*models[number % 2], *models[1 - number % 2]]
            copies = ([node[i] for i in order] for order in orders if len(order) == len(node))
            chain = next((copy for copy in copies if _is_allowed(copy, following)), None)
            if not chain:
                return None
            copied.add(number)
        chains.append(chain)
    return chains


def _chain(node: Sequence[int], following: Mapping[int, int]) -> Chain | None:
    """The node's ranks in order, if `following` joins them all."""
    members = set(node)
    heads = members - {following.get(rank) for rank in node}
    chain = [min(heads or members)]  # a ring on one node has no head
    while len(chain) < len(node) and following.get(chain[-1]) in members:
        chain.append(following[chain[-1]])
    return chain if set(chain) == members else None


def _is_allowed(chain: Chain, following: Mapping[int, int]) -> bool:
    return all(following.get(rank, after) == after for rank, after in pairwise(chain))


def _ring(nodes: Nodes, channel: _ChannelLines, copied: set[int]) -> tuple[int, ...]:
    ranks, successors = sum(map(len, nodes)), channel.successors
    chains = _chains((tuple(range(ranks)),), successors, set()) or _chains(
        nodes, successors, copied
    )
    if chains and _is_allowed((*(ring := joined_ring(chains)), 0), successors):
        return ring
    problem = f"the lines give channel {channel.number} no ring that passes all {ranks} ranks once"
    reason = "only rank 0 prints `Channel` lines, and a `Channel` line stops after 20 ranks or so"
    raise Unreadable(problem, reason, f"for rings of any length, {GRAPH_ADVICE}")


def _rebuilt_trees(nodes: Nodes, lines: list[_ChannelLines], copied: set[int]) -> list[Tree]:
    """The tree of each channel, or nothing if the lines leave one open or fit none."""
    node_of = _node_numbers(nodes)
    chains_by_channel = []
    for channel in lines:
        edges = channel.parents.items()
        below = {up: down for down, up in edges if node_of.get(up) == node_of[down]}
        if not (chains := _chains(nodes, below, copied)):
            return []
        chains_by_channel.append(chains)
    options = []
    for pattern in BALANCED_TREE, SPLIT_TREE, PLAIN_TREE:
        fitting = []
        for channel, chains in zip(lines, chains_by_channel, strict=True):
            both = (joined_tree(chains, [pattern] * len(nodes), second) for second in (False, True))
            fitting.append({tree for tree in both if _agrees(tree, channel)})
        if any(len(trees) > 1 for trees in fitting):
            return []
        if all(fitting):
            options.append([trees.pop() for trees in fitting])
    # The usual pattern comes first. It may be taken as one more thing that unlogged nodes share.
    return options[0] if options and (copied or options.count(options[0]) == len(options)) else []


def _agrees(tree: Tree, channel: _ChannelLines) -> bool:
    return all(tree.children[rank] == below for rank, below in channel.children.items()) and all(
        rank in tree.children[parent] if parent >= 0 else rank == tree.root
        for rank, parent in channel.parents.items()
    )
