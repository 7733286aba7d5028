"""Rough times from an algorithm's outline. They only order candidates; the simulator judges."""

from msl.backends.msccl.targets import PROTOCOLS
from msl.simulator.costs import costs_of
from msl.simulator.fifo import BYTES_PER_MICROSECOND, Prices
from msl.topology import Topology
from msl.topology.topology import NETWORK_LATENCY, UNIT_BANDWIDTH, UNIT_LATENCY
from msl.tuner.families import Family


class Estimator:
    """It takes every rank's links to be like those of rank 0."""

    def __init__(self, topology: Topology) -> None:
        self._costs = costs_of(topology)
        self._prices = {protocol: Prices(self._costs, protocol) for protocol in PROTOCOLS}
        node_size = topology.ranks // (topology.node_count or 1)
        ports: dict[object, float] = {}
        self._network = UNIT_BANDWIDTH
        for other in range(1, min(topology.ranks, node_size + 1)):
            if topology.link(0, other):
                path = topology._wiring.path(0, other)
                narrowest = min(wire.bandwidth for wire in path)
                if other < node_size:
                    ports[path[0].head] = narrowest
                else:
                    self._network = narrowest
        self._to_one = max(ports.values(), default=self._network)
        self._to_all = sum(ports.values()) or self._network

    def time(self, family: Family, protocol: str, instances: int, size: int) -> float:
        machine, prices = self._costs, self._prices[protocol]
        own = prices.costs
        block_rate = min(own.send_rate, own.recv_rate) * BYTES_PER_MICROSECOND
        time = family.summed * size / instances / machine.local_rate / BYTES_PER_MICROSECOND
        for hops, sent, peers, messages, remote, _, nics in family.stages:
            links = self._network * nics if remote else min(self._to_all, self._to_one * peers)
            wire_time = size * sent / prices.capacity(links, remote)
            block_time = size * sent / (block_rate * peers * instances)
            # The lesser of the two is mostly hidden, but it settles ties.
            time += max(wire_time, block_time) + 0.1 * min(wire_time, block_time)
            time += hops * prices.latency(NETWORK_LATENCY if remote else UNIT_LATENCY, remote)
            time += (hops + messages / peers) * own.overhead + machine.wait
        return own.launch + time
