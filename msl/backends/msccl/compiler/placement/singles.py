"""Places the transfers that are neither labelled nor part of a fused chain."""

from math import ceil

import numpy as np

from msl.backends.msccl.compiler.limits import out_of_channels
from msl.backends.msccl.compiler.placement.connections import (
    Connection,
    ConnectionGraph,
    Pair,
)
from msl.backends.msccl.compiler.strategy import Strategy
from msl.ir.columns import Ints, changes, each_row, ints, sort_order
from msl.ir.trace import UNSET, Trace


def place_singles(
    trace: Trace,
    level: Ints,
    channel: Ints,
    recv_cost: Ints,
    strategy: Strategy,
    graph: ConnectionGraph,
    connection_of: Ints,
) -> None:
    """Gives a connection to each transfer without one. Those of one pair share it if they fit."""
    moves = trace.moves
    rows = np.flatnonzero(moves.remote & (connection_of == UNSET))
    if not len(rows):
        return
    src, dst, hint = moves.src_rank[rows], moves.dst_rank[rows], channel[rows]
    # Taking the pairs by distance fills every rank's channels evenly.
    distance = (dst - src) % trace.collective.ranks
    order = sort_order(hint == UNSET, distance, src, hint, level[rows])
    rows, src, dst, hint = rows[order], src[order], dst[order], hint[order]
    firsts = np.flatnonzero(changes(src, dst, hint))
    sizes = np.diff(firsts, append=len(rows))
    send_costs, recv_costs = strategy.cost[2 * rows], recv_cost[rows]
    groups = zip(
        zip(src[firsts].tolist(), dst[firsts].tolist(), strict=True),
        hint[firsts].tolist(),
        np.add.reduceat(send_costs, firsts).tolist(),
        np.add.reduceat(recv_costs, firsts).tolist(),
        strict=True,
    )
    max_steps = strategy.block_length
    connections, long_groups = [], []
    spare = sum(map(bool, graph.on_channel)) if trace.spread else 0
    for number, (pair, wanted, sends, receives) in enumerate(groups):
        fits_one = sends <= max_steps and receives <= max_steps
        if spare and wanted == UNSET and sends > 1 and pair in graph.between:
            # Several would hold up the chains of this pair, so they take another open channel.
            wanted = next((other for other in range(spare) if graph.is_free(pair, other)), UNSET)
        connection = (
            _connection_for(pair, wanted, sends, receives, strategy, graph) if fits_one else None
        )
        if connection:
            connection.sender.load += sends
            connection.receiver.load += receives
        else:
            long_groups.append((number, pair, wanted, max(sends, receives)))
        connections.append(connection.number if connection else UNSET)
    connection_of[rows] = np.repeat(ints(connections), sizes)

    # Transfers that are too many for one connection are shared evenly among several.
    for number, pair, wanted, total in long_groups:
        share = ceil(total / ceil(total / max_steps))
        connection = None
        taken = 0
        group = slice(firsts[number], firsts[number] + sizes[number])
        chosen = []
        for move, sends, receives in each_row(rows[group], send_costs[group], recv_costs[group]):
            if (
                connection is None
                or taken >= share
                or not _has_room(connection, sends, receives, max_steps)
            ):
                full: Connection | None = connection if taken >= share else None
                connection = _connection_for(pair, wanted, sends, receives, strategy, graph, full)
                taken = 0
            connection = connection or min(_shareable(pair, graph), key=_load, default=None)
            if connection is None:
                raise out_of_channels(trace, strategy, move)
            connection.sender.load += sends
            connection.receiver.load += receives
            chosen.append(connection.number)
            taken += max(sends, receives)
        connection_of[rows[group]] = chosen


def _connection_for(
    pair: Pair,
    hint: int,
    sends: int,
    receives: int,
    strategy: Strategy,
    graph: ConnectionGraph,
    full: Connection | None = None,
) -> Connection | None:
    """Returns the hinted connection, or else the least loaded with room, or else a new one."""
    if hint != UNSET and graph.is_free(pair, hint):
        return graph.open(pair, hint)
    if pair in graph.between:
        roomy = [
            connection
            for connection in _shareable(pair, graph)
            if _has_room(connection, sends, receives, strategy.block_length)
            and (full is None or _load(connection) < _load(full) // 2)
        ]
        if roomy:
            return min(
                roomy, key=lambda connection: (connection.sender.channel != hint, _load(connection))
            )
    for channel in range(strategy.channels):
        if graph.is_free(pair, channel):
            return graph.open(pair, channel)
    return None


def _shareable(pair: Pair, graph: ConnectionGraph) -> list[Connection]:
    return [connection for connection in graph.between[pair] if not connection.pinned]


def _has_room(connection: Connection, sends: int, receives: int, max_steps: int) -> bool:
    return (
        connection.sender.load + sends <= max_steps
        and connection.receiver.load + receives <= max_steps
    )


def _load(connection: Connection) -> int:
    return max(connection.sender.load, connection.receiver.load)
