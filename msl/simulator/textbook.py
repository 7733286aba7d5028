"""Textbook algorithms, whose times stand in for the stock library's where nothing else is known."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise, permutations, product
from math import inf
from typing import NamedTuple

from msl.backends.msccl.compiler.header import Request
from msl.backends.msccl.compiler.scheduler import schedule_trace
from msl.backends.msccl.targets import MSCCL, MscclTarget
from msl.backends.target import Target
from msl.diagnostics import MslError
from msl.ir.alltoallv import Exchange
from msl.ir.operations import fold
from msl.lang.program import trace_of
from msl.library.names import library_algorithm
from msl.simulator.costs import BYTES_PER_MICROSECOND, Prices, prices_of
from msl.simulator.fifo import FifoModel
from msl.simulator.results import Baseline
from msl.topology import Topology, disjoint_rings
from msl.topology.topology import (
    SPINE,
    CopiesWiring,
    Wire,
    cached,
    route_wires,
    tapered_network,
    wiring_of,
)

_SHAPES = {
    "allreduce": "ring",
    "allgather": "ring",
    "reduce_scatter": "ring",
    "broadcast": "chain",
    "reduce": "chain",
    "alltoall": "direct",
    "gather": "direct",
    "scatter": "direct",
}
"""The textbook algorithm that stands in for the library where nothing better is known."""
_PROTOCOLS = "LL", "Simple"
"""LL128 is left out, as the stock libraries enable it only on some machines."""
_THREADBLOCKS = 32
"""About as many as the stock libraries use on a rank, for each direction."""
_MAX_RINGS = 8
_MAX_RANKS_SIMULATED = 64


class _Hop(NamedTuple):
    """The latency of one route, and whether it leaves the node."""

    latency: float
    leaves_node: bool


class _Traffic(NamedTuple):
    """The data that an algorithm moves in a call of one byte."""

    wires: dict[Wire, float]
    """The bytes on each wire that can be the limit."""
    through_rank: float
    """The bytes that the busiest rank sends or receives."""
    serial_hops: Counter[_Hop]
    """The hops that data makes one after another."""


def point_to_point(topology: Topology, src: int, dst: int, size: int) -> float:
    """The time of one send and its receive, with no other traffic; infinite without a link."""
    if not (path := route_wires(topology, src, dst)):
        return inf
    return _time(_Traffic(dict.fromkeys(path, 1.0), 1.0, Counter([_hop(path)])), topology, size)


def simulated(collective: str, topology: Topology, size: int, target: Target) -> Baseline | None:
    """The best variant's simulated time; None on too many ranks, or without such an algorithm."""
    if collective not in _SHAPES or not 1 < topology.ranks <= _MAX_RANKS_SIMULATED:
        return None
    key = "plain", collective, target.name
    variants = cached(topology, key, lambda: list(_variants(collective, topology, target)))
    best = inf
    floors = {variant: variant.floor(size) for variant in variants}
    for variant in sorted(variants, key=floors.__getitem__):
        if floors[variant] < best:
            best = min(best, variant.time(size))
    return Baseline(best, f"simulated {_name(collective)}") if best < inf else None


def _name(collective: str) -> str:
    return f"direct {collective}" if _SHAPES[collective] == "direct" else _SHAPES[collective]


def _variants(collective: str, topology: Topology, target: Target) -> Iterator[FifoModel]:
    """The textbook algorithm with each protocol, at the maximum instances that compile."""
    # The stock libraries have kernels of their own, so only the size of a piece is the target's.
    piece_bytes = target.piece_bytes if isinstance(target, MscclTarget) else MSCCL.piece_bytes
    runtime = MSCCL.replace(piece_bytes=piece_bytes)
    shape = _SHAPES[collective]
    algorithm = library_algorithm(f"{collective}_{shape}")
    rings = len(_rings(topology)) if shape == "ring" else 1
    options = {"rings": max(1, rings)} if shape == "ring" else {}
    per_instance = topology.ranks - 1 if shape == "direct" else max(1, rings)
    for protocol in _PROTOCOLS:
        instances = max(1, _THREADBLOCKS // per_instance)
        while instances:
            try:
                program = algorithm(
                    topology=topology, protocol=protocol, instances=instances, **options
                )
                assert program
                schedule, _ = schedule_trace(
                    trace_of(program, check_result=False), Request(runtime)
                )
            except MslError:
                instances //= 2
            else:
                yield FifoModel(schedule, fold(schedule), runtime, topology)
                break


def _rings(topology: Topology) -> list[list[int]]:
    def search() -> list[list[int]]:
        try:
            return disjoint_rings(topology, _MAX_RINGS)
        except MslError:
            return []

    return cached(topology, ("plain rings",), search)


def estimated(collective: str, topology: Topology, size: int) -> Baseline | None:
    """The time that the load on the links gives; None without such an algorithm."""
    if collective not in _SHAPES or topology.ranks == 1:
        return None
    traffic = cached(topology, ("traffic", collective), lambda: _traffic(collective, topology))
    name = f"{_name(collective)}, estimated from link loads"
    return Baseline(_time(traffic, topology, size), name) if traffic else None


def even_size(exchange: Exchange, topology: Topology, size: int) -> int | None:
    """The size of the alltoall that keeps its busiest wire busy as long; None without the links."""
    even = cached(topology, ("traffic", "alltoall"), lambda: _traffic("alltoall", topology))
    if not (even and (uneven := _exchange_traffic(exchange, topology))):
        return None
    uneven_pace, even_pace = (
        max(share / wire.bandwidth for wire, share in traffic.wires.items())
        for traffic in (uneven, even)
    )
    return max(1, round(size * uneven_pace / even_pace))


def estimated_exchange(exchange: Exchange, topology: Topology, size: int) -> Baseline | None:
    """As `estimated`, where each block of an uneven all-to-all is sent directly."""
    traffic = _exchange_traffic(exchange, topology)
    name = "direct alltoallv, estimated from link loads"
    return Baseline(_time(traffic, topology, size), name) if traffic else None


def _exchange_traffic(exchange: Exchange, topology: Topology) -> _Traffic | None:
    def count() -> _Traffic | None:
        on_wire: Counter[Wire] = Counter()
        sent: Counter[int] = Counter()
        received: Counter[int] = Counter()
        hops = set()
        for src, dst, chunks in exchange.transfers():
            if not (path := route_wires(topology, src, dst)):
                return None
            on_wire.update(dict.fromkeys(path, chunks))
            sent[src] += chunks
            received[dst] += chunks
            hops.add(_hop(path))
        wires = {wire: chunks / exchange.chunks for wire, chunks in on_wire.items()}
        busiest = max(*sent.values(), *received.values()) / exchange.chunks
        return _Traffic(wires, busiest, Counter([max(hops)]))

    return cached(topology, ("traffic", exchange), count)


def _traffic(collective: str, topology: Topology) -> _Traffic | None:
    ranks, shape = topology.ranks, _SHAPES[collective]
    pairs: Iterable[tuple[int, int, int]]
    if shape == "direct":
        others = range(1, ranks)
        rooted = [(0, r, 1) if collective == "scatter" else (r, 0, 1) for r in others]
        pairs = _all_pairs(topology) if collective == "alltoall" else rooted
        share = 1 / ranks
        sent = (ranks - 1) / ranks
    else:
        rings = _rings(topology)
        laps = 2 if collective == "allreduce" else 1
        sent = 1.0 if shape == "chain" else laps * (ranks - 1) / ranks
        pairs = [(*pair, 1) for ring in rings for pair in pairwise([*ring, ring[0]])]
        share = sent / max(1, len(rings))
    crossings: Counter[Wire] = Counter()
    hops: Counter[_Hop] = Counter()
    for src, dst, alike in pairs:
        if not (path := route_wires(topology, src, dst)):
            return None
        for wire in path:
            crossings[wire] += alike
        hops[_hop(path)] += 1
    if not hops:
        return None
    if collective == "alltoall" and (network := tapered_network(topology)):
        uplink = next(wire for wire in network.path(0, ranks - 1) if wire.head == SPINE)
        crossings[uplink] = network.leaf_pairs
    if shape == "direct":
        hops = Counter([max(hops)])
    else:
        hops = Counter({hop: laps * count // len(rings) for hop, count in hops.items()})
    # One wire stands for all that have its kind, its bandwidth, its latency and its load.
    typical = {(w.kind, w.bandwidth, w.latency, count): w for w, count in crossings.items()}
    return _Traffic({wire: crossings[wire] * share for wire in typical.values()}, sent, hops)


def _all_pairs(topology: Topology) -> Iterator[tuple[int, int, int]]:
    """Yields (src, dst, the number of pairs that it stands for).

    When the nodes are identical, the pairs of the first two show every load but a leaf's uplink.
    """
    wiring = wiring_of(topology)
    if not (isinstance(wiring, CopiesWiring) and wiring.uplinks and wiring.copies > 1):
        yield from ((*pair, 1) for pair in permutations(range(topology.ranks), 2))
        return
    size, others = wiring.local.ranks, wiring.copies - 1
    yield from ((*pair, 1) for pair in permutations(range(size), 2))
    for here, there in product(range(size), range(size, 2 * size)):
        yield from ((here, there, others), (there, here, others))


def _hop(path: list[Wire]) -> _Hop:
    return _Hop(sum(wire.latency for wire in path), any(wire.kind == "network" for wire in path))


def _time(traffic: _Traffic, topology: Topology, size: int) -> float:
    """The latency-bandwidth model of `traffic`, with the better protocol."""

    def time_with(prices: Prices) -> float:
        costs = prices.costs
        per_byte = max(
            traffic.through_rank / (_THREADBLOCKS * costs.send_rate * BYTES_PER_MICROSECOND),
            *(n / prices.capacity_of(w) for w, n in traffic.wires.items()),
        )
        step = costs.overhead + costs.least_bytes / costs.send_rate / BYTES_PER_MICROSECOND
        hops = sum((prices.latency(*hop) + step) * n for hop, n in traffic.serial_hops.items())
        return prices.call(hops + step + per_byte * size)

    return min(time_with(prices_of(topology, protocol)) for protocol in _PROTOCOLS)
