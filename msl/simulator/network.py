"""The network, for any timing model: the route of each transfer, and how transfers share wires."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from heapq import heappop, heappush
from math import inf
from typing import NamedTuple

import numpy as np

from msl.diagnostics import Diagnostic, MslError, Site, file_error_at, plural
from msl.ir.columns import Flags, Floats, Ints, expand, grouped, ints, offsets, totals
from msl.simulator.costs import Prices, leads_to_nic
from msl.simulator.results import LinkLoad
from msl.topology import Topology
from msl.topology.topology import Device, Vertex, Wire, route_wires, routing_advice

Thread = Iterator[None]
"""A simulated threadblock. It yields whenever it needs a time that is not known yet."""


class Crossing(NamedTuple):
    """How a connection crosses the network."""

    nic_bandwidth: float
    changes_rail: bool
    """Whether its two NICs have different places in their nodes."""


class Routes(NamedTuple):
    """The wires that each sender's data crosses. A sender is one stream from a rank to a peer.

    `latency` and `leaves_node` have a row for each sender. `sender` and `wire` have a row for each
    wire on each sender's route, and `wire` indexes `wires`.
    """

    wires: list[Wire]
    latency: Floats
    leaves_node: Flags
    sender: Ints
    wire: Ints
    crossing: Ints
    """For each sender, an index into `crossings`."""
    crossings: list[Crossing | None]
    """The distinct ways of crossing the network, with None for staying in the node."""


def check_rank_count(ranks: int, topology: Topology, site: Site | None) -> None:
    """Raises MslError unless the topology has exactly the `ranks` of the file at `site`."""
    if ranks == topology.ranks:
        return
    message = (
        f"the schedule is for {plural(ranks, 'rank')}, but {topology.name} has {topology.ranks:,}"
    )
    node_size = topology.ranks // (topology.node_count or 1)
    hints = (f"use --nodes {ranks // node_size}",) if ranks % node_size == 0 else ()
    if 1 < ranks < node_size:
        hints = (f"for a part of a node, give simulate or view --ranks {ranks} before the file",)
    raise file_error_at("rank-mismatch", message, site, *hints)


def find_routes(
    topology: Topology,
    src: Ints,
    dst: Ints,
    is_used: Flags,
    locate: Callable[[int], tuple[str, Site | None]],
) -> Routes:
    """Routes each sender that `is_used` marks from rank `src` to rank `dst`.

    Raises MslError for a pair without a link, with the name and the site that `locate` gives.
    """
    senders = np.flatnonzero(is_used)
    pair_of_sender, firsts = grouped(src[senders], dst[senders])
    wire_numbers: dict[Wire, int] = {}
    paths = []
    for first in senders[firsts].tolist():
        tail, head = int(src[first]), int(dst[first])
        if not (path := route_wires(topology, tail, head)):
            name, site = locate(first)
            message = f"{topology.name} has no link from rank {tail} to rank {head}"
            details = f"{name} sends there", *routing_advice(topology)
            raise MslError(Diagnostic("no-link", message, site, details))
        paths.append([wire_numbers.setdefault(wire, len(wire_numbers)) for wire in path])
    wires = list(wire_numbers)
    lengths = ints([len(path) for path in paths])
    row, position = expand(lengths[pair_of_sender])
    all_paths = ints([number for path in paths for number in path])
    sender = senders[row]
    wire = all_paths[offsets(lengths)[pair_of_sender[row]] + position]

    def along_routes(per_wire: list[float]) -> Floats:
        return np.bincount(sender, np.array(per_wire)[wire], len(src)).astype(np.float64)

    leaves_node = along_routes([each.kind == "network" for each in wires]) > 0
    latency = along_routes([each.latency for each in wires])
    crossings = [crossing_of([wires[number] for number in path]) for path in paths]
    crossing = np.zeros(len(src), dtype=np.int64)
    numbers = {each: number for number, each in enumerate(dict.fromkeys([None, *crossings]))}
    crossing[senders] = ints([numbers[each] for each in crossings])[pair_of_sender]
    return Routes(wires, latency, leaves_node, sender, wire, crossing, list(numbers))


def crossing_of(path: list[Wire]) -> Crossing | None:
    beyond_nic = [w.bandwidth for w in path if w.kind == "network" and not leads_to_nic(w)]
    if not beyond_nic:
        return None
    nics = {w.head.name for w in path if isinstance(w.head, Device) and w.head.kind == "nic"}
    return Crossing(beyond_nic[0], changes_rail=len(nics) > 1)


def link_loads(
    routes: Routes, chunks_sent: Ints, chunk_bytes: float, prices: Prices, time: float
) -> tuple[LinkLoad, ...]:
    """Each wire's load, the busiest first, when the senders send `chunks_sent` in `time`."""
    chunks = totals(routes.wire, len(routes.wires), chunks_sent[routes.sender]).tolist()
    flows = totals(routes.wire, len(routes.wires)).tolist()
    loads = []
    for wire, chunk_count, flow_count in zip(routes.wires, chunks, flows, strict=True):
        size = chunk_count * chunk_bytes
        busy = size / prices.capacity_of(wire) / time
        loads.append(LinkLoad(wire.tail, wire.head, size, busy, flow_count))
    return tuple(sorted(loads, key=lambda load: -load.busy))


def vertex_name(vertex: Vertex) -> str:
    return f"GPU {vertex}" if isinstance(vertex, int) else str(vertex)


def wire_name(tail: Vertex, head: Vertex) -> str:
    for end in tail, head:
        if isinstance(end, Device) and end.kind == "nic":
            return str(end)
    return f"the link from {vertex_name(tail)} to {vertex_name(head)}"


class _SharedWire:
    """A wire that divides its capacity equally among its flows (processor sharing).

    `served` is the bytes that a flow would have got if it had been there from the start, so a
    piece has crossed once `served` has grown by its size. `due` is the time of the wire's event.
    """

    __slots__ = "capacity", "due", "flows", "pieces", "served", "updated"

    def __init__(self, capacity: float) -> None:
        self.capacity = capacity
        self.pieces: list[tuple[float, int, int]] = []
        self.flows = 0
        self.served = self.updated = 0.0
        self.due = inf


class WireQueue:
    """The event loop that carries pieces over shared wires, and runs the threads that send them.

    Threads run ahead on clocks of their own. Only the wires need events in global order, because
    the bandwidth that a piece gets depends on the pieces that arrive after it.

    `routes[thread]` lists the wires that the thread's pieces cross, each as its index in
    `capacities` and the number of flows that one piece counts as.
    """

    def __init__(self, capacities: Sequence[float], routes: list[list[tuple[int, int]]]) -> None:
        self._wires = [_SharedWire(capacity) for capacity in capacities]
        # An event is (time, thread, bytes) for a new piece, or (time, ~wire, 0) for a wire.
        self._events: list[tuple[float, int, float]] = []
        self.routes = routes
        self.send: Callable[[tuple[float, int, float]], None] = partial(heappush, self._events)
        """Takes (time, thread, bytes). The thread then yields until the piece has crossed."""
        self.crossed_at = [0.0] * len(routes)
        """When each thread's latest piece had crossed all its wires."""
        self.runnable = list(range(len(routes)))
        """The threads to resume. A thread wakes another by adding it here."""

    def run(self, threads: Sequence[Thread]) -> None:
        """Returns when no thread can go on, and no piece is under way."""
        runnable, events, wires = self.runnable, self._events, self._wires
        routes, crossed_at = self.routes, self.crossed_at
        wires_left = [len(route) for route in routes]
        while True:
            while runnable:
                next(threads[runnable.pop()], None)
            if not events:
                return
            now, subject, size = heappop(events)
            if subject >= 0:
                for number, flows in routes[subject]:
                    wire = wires[number]
                    if wire.flows:
                        wire.served += (now - wire.updated) * wire.capacity / wire.flows
                    wire.updated = now
                    wire.flows += flows
                    heappush(wire.pieces, (wire.served + size, subject, flows))
                    due = now + (wire.pieces[0][0] - wire.served) * wire.flows / wire.capacity
                    if due < wire.due:  # if it is later, the pending event finds that out
                        wire.due = due
                        heappush(events, (due, ~number, 0.0))
                continue
            wire = wires[~subject]
            if now != wire.due:  # an earlier event has replaced this one
                continue
            pieces, wire.due = wire.pieces, inf
            wire.served += (now - wire.updated) * wire.capacity / wire.flows
            wire.updated = now
            while pieces:
                due = now + (pieces[0][0] - wire.served) * wire.flows / wire.capacity
                if due > now * (1 + 1e-12):
                    wire.due = due
                    heappush(events, (due, subject, 0.0))
                    break
                _, thread, flows = heappop(pieces)
                wire.flows -= flows
                wires_left[thread] -= 1
                if not wires_left[thread]:
                    wires_left[thread] = len(routes[thread])
                    crossed_at[thread] = now
                    runnable.append(thread)
