"""The network, for any timing model: the route of each transfer, and how transfers share wires."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from heapq import heappop, heappush
from math import inf
from threading import Lock
from typing import NamedTuple

import numpy as np

from msl.diagnostics import Diagnostic, MslError, Site, file_error_at, plural
from msl.ir.columns import Flags, Floats, Ints, expand, grouped, ints, offsets, totals
from msl.simulator.costs import Prices, leads_to_nic
from msl.simulator.results import LinkLoad
from msl.topology import Topology
from msl.topology.topology import Device, Vertex, Wire, cached, route_wires, routing_advice

Thread = Iterator[None]
"""A simulated threadblock. It yields whenever it needs a time that is not known yet."""

_NUMBERING = Lock()


class Crossing(NamedTuple):
    """How a connection crosses the network."""

    nic_bandwidth: float
    changes_rail: bool
    """Whether its two NICs have different places in their nodes."""


class Route(NamedTuple):
    """The way from a rank to a peer. Its `wires` are numbers that a Router has given."""

    wires: list[int]
    latency: float
    leaves_node: bool
    crossing: Crossing | None


class Router:
    """The routes of a topology, which the models of all files on it share."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._numbers: dict[Wire, int] = {}
        self._routes: dict[tuple[int, int], Route] = {}

    @staticmethod
    def of(topology: Topology) -> "Router":
        return cached(topology, Router, partial(Router, topology))

    def route(self, src: int, dst: int) -> Route:
        """It has no wires if the ranks have no link."""
        if (route := self._routes.get((src, dst))) is None:
            path, numbers = route_wires(self._topology, src, dst), self._numbers
            with _NUMBERING:
                wires = [numbers.setdefault(wire, len(numbers)) for wire in path]
            route = self._routes[src, dst] = Route(
                wires,
                sum(wire.latency for wire in path),
                any(wire.kind == "network" for wire in path),
                _crossing_of(path),
            )
        return route

    def wires(self, numbers: Iterable[int]) -> list[Wire]:
        return list(map(list(self._numbers).__getitem__, numbers))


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
    router, routes = Router.of(topology), []
    for first in senders[firsts].tolist():
        tail, head = int(src[first]), int(dst[first])
        routes.append(router.route(tail, head))
        if not routes[-1].wires:
            name, site = locate(first)
            message = f"{topology.name} has no link from rank {tail} to rank {head}"
            details = f"{name} sends there", *routing_advice(topology)
            raise MslError(Diagnostic("no-link", message, site, details))
    # Numbered as this file first uses them, so that earlier files have no effect.
    used: dict[int, int] = {}
    all_paths = ints([used.setdefault(wire, len(used)) for each in routes for wire in each.wires])
    lengths = ints([len(route.wires) for route in routes])
    row, position = expand(lengths[pair_of_sender])
    wire = all_paths[offsets(lengths)[pair_of_sender[row]] + position]

    crossings: dict[Crossing | None, int] = {None: 0}
    numbers = [crossings.setdefault(route.crossing, len(crossings)) for route in routes]
    latency, leaves_node = np.zeros(len(src)), np.zeros(len(src), bool)
    crossing = np.zeros(len(src), np.int64)
    latency[senders] = np.array([route.latency for route in routes])[pair_of_sender]
    leaves_node[senders] = np.array([route.leaves_node for route in routes])[pair_of_sender]
    crossing[senders] = ints(numbers)[pair_of_sender]
    wires = router.wires(used)
    return Routes(wires, latency, leaves_node, senders[row], wire, crossing, list(crossings))


def _crossing_of(path: list[Wire]) -> Crossing | None:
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
