"""The link loads of Swing and of halving-doubling, against a count that uses no routes of msl's.

On 64 ranks, each makes six rounds and then repeats them backwards. In round t every rank sends
32 >> t of its 64 chunks to one partner.
"""

from functools import cache

import pytest

from msl import compile_program, fully_connected, load_topology
from msl.algorithms.allreduce_halving_doubling import allreduce_halving_doubling
from msl.algorithms.allreduce_swing import allreduce_swing
from msl.bounds.lower_bound import lower_bound
from msl.pipeline import executable_of
from msl.simulator.baseline import quick_baseline
from msl.simulator.predict import Simulator
from msl.topology.physical import MachineTopology
from msl.topology.timings import StockCurve, Timings
from msl.topology.topology import SPINE

CHUNK = 1024


@cache
def file_of(algorithm):
    return executable_of(compile_program(algorithm(topology=fully_connected(64))))


def chunks_on_links(algorithm, topology):
    links = Simulator(file_of(algorithm), topology).model.link_loads(64 * CHUNK)
    return {(link.tail, link.head): link.bytes / CHUNK for link in links}


def chunks_of(*messages):
    """The chunks on a link that so many messages cross in each round."""
    return 2 * sum(count * (32 >> t) for t, count in enumerate(messages))


def ring_of(onward):
    """Every exchange is mutual, so a link carries as much as the one in the other direction."""
    loads = {(rank, (rank + 1) % 64): onward(rank) for rank in range(64)}
    return loads | {(head, tail): load for (tail, head), load in loads.items()}


def test_swing_on_a_routed_ring():
    # The distances are 1, 1, 3, 5, 11 and 21. Even and odd ranks take turns to send upwards.
    after_even, after_odd = chunks_of(1, 0, 2, 2, 6, 10), chunks_of(0, 1, 1, 3, 5, 11)
    assert (after_even, after_odd) == (156, 114)
    found = chunks_on_links(allreduce_swing, load_topology("routed(ring(64))"))
    assert found == ring_of(lambda rank: after_odd if rank % 2 else after_even)


def test_halving_doubling_on_a_routed_ring():
    def onward(rank):
        # At distance d, the lower half of each block of 2d ranks sends to the upper half. At
        # distance 32 the two ways are equally long, and each takes 16 messages over every link.
        crossing = [min(rank % (2 * d) + 1, 2 * d - 1 - rank % (2 * d)) for d in (1, 2, 4, 8, 16)]
        return chunks_of(*crossing, 16)

    found = chunks_on_links(allreduce_halving_doubling, load_topology("routed(ring(64))"))
    assert found == ring_of(onward)
    assert max(found.values()) == found[10, 11] == chunks_of(1, 1, 3, 5, 11, 16) == 260


@pytest.mark.parametrize(
    ("algorithm", "per_leaf", "leaving", "chunks"),
    [
        (allreduce_swing, 8, (0, 2, 2, 6, 8, 8), 192),
        (allreduce_halving_doubling, 8, (0, 0, 0, 8, 8, 8), 112),
        (allreduce_swing, 6, (0, 2, 2, 6, 6, 6), 180),
        (allreduce_halving_doubling, 6, (0, 2, 6, 6, 6, 6), 244),
    ],
)
def test_the_uplinks_of_a_tapered_network(algorithm, per_leaf, leaving, chunks):
    """`leaving` counts, for each round, the ranks of leaf 1 whose partner is under another leaf."""
    cluster = load_topology("fully_connected(1)", 64, nodes_per_leaf=per_leaf, oversubscription=4)
    found = chunks_on_links(algorithm, cluster)
    _, nic, leaf, *_ = cluster.route(per_leaf, 0)
    assert found[leaf, SPINE] == found[SPINE, leaf] == chunks_of(*leaving) == chunks
    assert max(load for ends, load in found.items() if SPINE in ends) == chunks
    assert found[nic, leaf] == chunks_of(1, 1, 1, 1, 1, 1)


def test_a_narrow_uplink_sets_the_time():
    size = 64 << 20
    cluster = load_topology("fully_connected(1)", 64, nodes_per_leaf=8, oversubscription=100)
    at_least = 192 / 64 * size / (8 * 25e3 / 100)
    assert at_least < Simulator(file_of(allreduce_swing), cluster).time(size) < 1.5 * at_least


@pytest.mark.parametrize("machine", ["dgx_h100", "fully_connected(2)"])
@pytest.mark.parametrize("collective", ["allreduce", "allgather", "alltoall", "broadcast"])
def test_the_baseline_minds_the_taper(machine, collective):
    size, flat = 1 << 30, load_topology(machine, 5)
    narrow = flat.tapered(2, 16)
    stock = quick_baseline(collective, narrow, size, "msccl")
    bound = lower_bound(collective, narrow).time_us(size)
    assert bound < stock.time_us < 4 * bound
    assert not stock.is_measured
    untapered = quick_baseline(collective, flat, size, "msccl")
    assert untapered.time_us < bound
    assert quick_baseline(collective, flat.tapered(2, 1), size, "msccl") == untapered


def test_measured_times_count_unless_the_taper_rules_them_out():
    size, machine = 1 << 30, load_topology("dgx_h100", 4).machine
    curve = StockCurve("allreduce", 4, 32, "our log", True, ((1024, 50.0), (size, 9000.0)))
    measured = MachineTopology(machine._replace(timings=Timings(stock=(curve,))))
    assert quick_baseline("allreduce", measured.tapered(2, 2), size, "msccl").time_us == 9000
    assert quick_baseline("allreduce", measured.tapered(2, 16), size, "msccl").time_us > size / 50e3
