"""Places the transfers that a script has labelled with `sendtb` or `recvtb`."""

import numpy as np

from msl.backends.msccl.compiler.limits import out_of_channels
from msl.backends.msccl.compiler.placement.connections import (
    ConnectionGraph,
    DraftThreadblock,
    Pair,
    join,
)
from msl.backends.msccl.compiler.strategy import Strategy
from msl.diagnostics import Diagnostic, MslError, plural, warning
from msl.ir.columns import Ints, distinct, grouped, ints, sort_order, totals
from msl.ir.trace import UNSET, Trace
from msl.support.records import Record

Label = tuple[int, int]
"""A rank, and a threadblock's label on it."""


class _LabelledRoute:
    """The transfers from one labelled threadblock to another."""

    def __init__(self, pair: Pair, send_label: int, recv_label: int, first_move: int) -> None:
        self.pair, self.first_move = pair, first_move
        self.send_label, self.recv_label = send_label, recv_label
        self.channel = self.connection = UNSET
        self.onward: _LabelledRoute | None = None
        """The route that this one's receiving threadblock sends on."""


class ManualPlacement(Record):
    """The threadblocks that the script's labels name, and warnings about changes to them."""

    blocks: dict[Label, DraftThreadblock]
    warnings: list[Diagnostic]


def is_labelled(trace: Trace) -> bool:
    """Whether the script places any step itself."""
    moves = trace.moves
    return trace.pinned and bool(((moves.send_label != UNSET) | (moves.recv_label != UNSET)).any())


def _labelled_transfers(trace: Trace) -> Ints:
    moves = trace.moves
    return np.flatnonzero(
        moves.remote & ((moves.send_label != UNSET) | (moves.recv_label != UNSET))
    )


def check_labels(trace: Trace) -> None:
    """Raises MslError for a threadblock with two send peers, two receive peers or two channels."""
    moves, rows = trace.moves, _labelled_transfers(trace)
    columns = moves.src_rank, moves.dst_rank, moves.send_label, moves.recv_label, moves.channel
    rows = np.sort(rows[distinct(*(column[rows] for column in columns))])
    move = np.repeat(rows, 2)
    sends = np.arange(len(move)) % 2 == 0
    rank = np.where(sends, moves.src_rank[move], moves.dst_rank[move])
    peer = np.where(sends, moves.dst_rank[move], moves.src_rank[move])
    label = np.where(sends, moves.send_label[move], moves.recv_label[move])
    channel = moves.channel[move]
    for concerned, value, does in (
        (sends, peer, "sends to rank"),
        (~sends, peer, "receives from rank"),
        (channel != UNSET, channel, "uses channel"),
    ):
        ends = np.flatnonzero(concerned & (label != UNSET))
        group, first = grouped(rank[ends], label[ends])
        clashes = np.flatnonzero(value[ends] != value[ends[first]][group])
        if len(clashes):
            late, early = ends[clashes[0]], ends[first[group[clashes[0]]]]
            others = len(set(group[clashes].tolist())) - 1
            notes = [(trace.site_of(move[early]), f"it first {does} {value[early]} here")]
            if others:
                notes.append((None, f"{plural(others, 'more threadblock')} likewise"))
            raise MslError(
                Diagnostic(
                    "threadblock-conflict",
                    f"{_name(trace, int(rank[late]), int(label[late]))} {does} {value[late]}, "
                    f"but already {does} {value[early]}",
                    trace.site_of(move[late]),
                    ("a threadblock has one send peer, one receive peer and one channel",),
                    tuple(notes),
                )
            )


def place_labelled(
    trace: Trace, strategy: Strategy, channel: Ints, graph: ConnectionGraph, connection_of: Ints
) -> ManualPlacement:
    """Opens a connection for each route, and notes it in `connection_of` for its transfers."""
    rows = _labelled_transfers(trace)
    routes, route_of = _routes(trace, rows, channel)
    sends_on: dict[Label, _LabelledRoute] = {}
    receives_on: dict[Label, _LabelledRoute] = {}
    for route in routes:
        sends_on.setdefault((route.pair[0], route.send_label), route)
        receives_on.setdefault((route.pair[1], route.recv_label), route)
    for label, route in receives_on.items():
        if label[1] != UNSET and label not in strategy.split_blocks:
            route.onward = sends_on.get(label)

    groups, cut = _channel_groups(routes)
    displaced = [g for g in groups if not _open(g, max(0, *(r.channel for r in g)), graph)]
    for group in displaced:
        if not any(_open(group, other, graph) for other in range(strategy.channels)):
            raise out_of_channels(trace, strategy, group[0].first_move)

    connection_of[rows] = ints([route.connection for route in routes])[route_of]
    sent, received = (
        totals(connection_of[rows], len(graph.connections), strategy.cost[2 * rows + end]).tolist()
        for end in (0, 1)
    )
    for connection, sends, receives in zip(graph.connections, sent, received, strict=True):
        connection.sender.load += sends
        connection.receiver.load += receives
    blocks = {
        label: graph.connections[route.connection].sender for label, route in sends_on.items()
    }
    blocks |= {
        label: graph.connections[route.connection].receiver for label, route in receives_on.items()
    }
    blocks = {label: block for label, block in blocks.items() if label[1] != UNSET}
    for label, block in blocks.items():
        block.label = label[1]
    shared = [r for group in displaced for r in group if len(graph.between[r.pair]) > 1]
    return ManualPlacement(blocks, _warnings(trace, graph, shared, cut))


def _routes(trace: Trace, rows: Ints, channel: Ints) -> tuple[list[_LabelledRoute], Ints]:
    """The routes in order of first use, and the route of each of `rows`."""
    moves = trace.moves
    columns = moves.src_rank, moves.dst_rank, moves.send_label, moves.recv_label, channel
    kind, first = grouped(*(column[rows] for column in columns))
    order = sort_order(first)
    firsts = rows[first[order]]
    kinds = list(zip(*(column[firsts].tolist() for column in columns), strict=True))
    # A transfer that labels one end goes where that threadblock's other transfers go.
    receiver = {(src, send): recv for src, _, send, recv, _ in kinds[::-1] if recv != UNSET}
    sender = {(dst, recv): send for _, dst, send, recv, _ in kinds[::-1] if send != UNSET}
    number_of: dict[tuple[int, int, int, int], int] = {}
    routes: list[_LabelledRoute] = []
    route_of_kind = np.empty_like(order)
    for index, move, (src, dst, send, recv, hint) in zip(
        order, firsts.tolist(), kinds, strict=True
    ):
        if recv == UNSET:
            recv = receiver.get((src, send), UNSET)
        elif send == UNSET:
            send = sender.get((dst, recv), UNSET)
        number = route_of_kind[index] = number_of.setdefault((src, dst, send, recv), len(routes))
        if number == len(routes):
            routes.append(_LabelledRoute((src, dst), send, recv, move))
        routes[number].channel = max(routes[number].channel, hint)
    return routes, route_of_kind[kind]


def _channel_groups(
    routes: list[_LabelledRoute],
) -> tuple[list[list[_LabelledRoute]], list[_LabelledRoute]]:
    """Returns the paths and rings of routes that must share a channel, and where any were cut.

    A path is cut at a route that uses one of its connections again or names another channel.
    """
    followers = {route.onward for route in routes}
    seen: set[_LabelledRoute] = set()
    groups: list[list[_LabelledRoute]] = []
    cut = []
    for start in sorted(routes, key=lambda route: route in followers):
        route: _LabelledRoute | None = start
        pairs: set[Pair] = set()
        hint = UNSET
        while route and route not in seen:
            names_other_channel = UNSET not in (hint, route.channel) and hint != route.channel
            clashes = route.pair in pairs or names_other_channel
            if route is start or clashes:
                groups.append([])
                pairs, hint = set(), UNSET
            if clashes:
                cut.append(route)
            groups[-1].append(route)
            seen.add(route)
            pairs.add(route.pair)
            hint = max(hint, route.channel)
            route = route.onward
    groups.sort(key=lambda g: (all(r.channel == UNSET for r in g), min(r.first_move for r in g)))
    return groups, cut


def _open(group: list[_LabelledRoute], channel: int, graph: ConnectionGraph) -> bool:
    """Opens the group's connections on `channel` if they are free, and returns whether it did."""
    pairs = [route.pair for route in group]
    if any(p in graph.on_channel[channel] for p in pairs) or not graph.has_room(pairs, channel):
        return False
    connections = {route: graph.open(route.pair, channel) for route in group}
    for route, connection in connections.items():
        route.connection = connection.number
        connection.pinned = True
        if route.onward in connections:
            join(connection, connections[route.onward])
    return True


def _warnings(
    trace: Trace, graph: ConnectionGraph, shared: list[_LabelledRoute], cut: list[_LabelledRoute]
) -> list[Diagnostic]:
    found = []
    if shared:
        route = min(shared, key=lambda route: route.first_move)
        src, dst = route.pair
        channel = graph.connections[route.connection].sender.channel
        message = (
            f"two threadblocks would share the connection from rank {src} to rank {dst} and could "
            f"take each other's data; this transfer was moved to channel {channel}"
        )
        more = [f"{plural(len(shared) - 1, 'more connection')} likewise"] if len(shared) > 1 else []
        found.append(warning("shared-connection", message, trace.site_of(route.first_move), *more))
    if cut:
        name = _name(trace, cut[0].pair[0], cut[0].send_label)
        message = f"{name} was split in two: its sends cannot be on the channel of its receives"
        found.append(warning("split-threadblock", message, trace.site_of(cut[0].first_move)))
    return found


def _name(trace: Trace, rank: int, label: int) -> str:
    given = trace.label_names[label]
    if given == UNSET:
        return f"the threadblock of the unlabelled steps on rank {rank}"
    return f"threadblock {given} of rank {rank}"
