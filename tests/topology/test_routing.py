from itertools import pairwise, permutations

import networkx
import numpy as np
import pytest
from hypothesis import given, settings

from msl import MslError, load_topology, routed
from msl.bounds.lower_bound import lower_bound
from msl.topology import (
    Device,
    Topology,
    disjoint_rings,
    distributed_hub_and_spoke,
    hypercube,
    line,
    reverse_topology,
    ring,
    torus,
)
from msl.topology.subsets import Parts
from msl.topology.summary import summary_text
from msl.topology.writing import machine_file_text
from tests.support.random_topologies import direct_topologies


def all_routes(topology):
    return [topology.route(*pair) for pair in permutations(range(topology.ranks), 2)]


@pytest.mark.parametrize(
    ("topology", "route"),
    [
        (ring(8), [1, 0, 7, 6]),
        (ring(8), [2, 3, 4, 5, 6]),
        (ring(8), [3, 2, 1, 0, 7]),
        (ring(8), [0, 1, 2, 3, 4]),
        (ring(8), [7, 6, 5, 4, 3]),
        (torus(4, 4), [0, 3, 15]),
        (torus(4, 4), [5, 4, 7, 3, 15]),
        (hypercube(3), [6, 7, 5, 1]),
    ],
)
def test_routes(topology, route):
    assert routed(topology).route(route[0], route[-1]) == route


@pytest.mark.parametrize("sides", [(4, 6), (3, 2, 4)])
def test_a_torus_is_routed_in_dimension_order_from_the_last_side(sides):
    def side_of(a, b):
        return np.not_equal(np.unravel_index(a, sides), np.unravel_index(b, sides)).argmax()

    for route in all_routes(routed(torus(*sides))):
        taken = [side_of(*hop) for hop in pairwise(route)]
        assert taken == sorted(taken, reverse=True)


@settings(max_examples=20)
@given(direct_topologies())
def test_routes_are_shortest_and_as_wide_as_their_narrowest_link(topology):
    forwarding = routed(topology)
    hops = dict(networkx.all_pairs_shortest_path_length(topology.graph))
    for route in all_routes(forwarding):
        assert len(route) - 1 == hops[route[0]][route[-1]]
        narrowest = min(topology.link(*hop) for hop in pairwise(route))
        assert forwarding.link(route[0], route[-1]) == narrowest > 0
    assert set(forwarding.graph.edges) == set(topology.graph.edges)


def test_ranks_that_no_links_connect_stay_apart():
    one_way = routed(Topology("chain", [[0, 0, 0], [1, 0, 0], [0, 1, 0]]))
    assert one_way.route(0, 2) == [0, 1, 2]
    assert reverse_topology(one_way).route(2, 0) == [2, 1, 0]
    with pytest.raises(MslError, match="no link from rank 2 to rank 0"):
        one_way.route(2, 0)


def test_a_route_within_a_node_avoids_the_network_and_pcie():
    assert routed(distributed_hub_and_spoke(line(4), 2, 1)).route(4, 7) == [4, 5, 6, 7]
    plain, forwarding = load_topology("dgx1", 2), load_topology("routed(dgx1)", 2)
    over_pcie = next(dst for dst in range(9, 16) if not plain.is_fast(8, dst))
    assert forwarding.is_fast(8, over_pcie)
    assert [type(vertex) for vertex in forwarding.route(8, over_pcie)] == [int] * 3


def test_the_bound_keeps_its_bandwidth_and_needs_one_transfer():
    plain, forwarding = (lower_bound("alltoall", t) for t in (ring(8), routed(ring(8))))
    assert (forwarding.algbw, forwarding.latency_us) == (plain.algbw, plain.latency_us)
    assert (forwarding.hops, plain.hops) == (1, 4)


def test_rings_keep_to_real_links_where_there_are_such_rings():
    assert disjoint_rings(routed(torus(4, 4))) == disjoint_rings(torus(4, 4))
    assert disjoint_rings(routed(line(4))) == [[0, 1, 2, 3]]


def test_a_machine_file_keeps_the_routes(script):
    original = load_topology("routed(torus(3, 4))")
    again = load_topology(script(machine_file_text(original), "machine.toml"))
    assert (all_routes(again), again.links) == (all_routes(original), original.links)
    assert "R: through other GPUs" in summary_text(again)


def test_groups_share_the_links_that_their_routes_cross():
    part = Parts(routed(line(4))).of([(0, 2), (1, 3)])[0]
    route = part.topology.route(0, 1)
    assert isinstance(route[1], Device)
    assert [part.topology.graph.edges[hop]["bandwidth"] for hop in pairwise(route)] == [25, 12.5]


def test_a_call_takes_a_machine_as_it_is_typed_and_says_how_to_route_a_file(script):
    assert load_topology("routed(DGX1)").route(0, 5) == routed(load_topology("dgx1")).route(0, 5)
    script("version = 2\ngpus = 2", "lab.toml")
    for file in "lab.toml", "./lab.toml", "'lab.toml'":
        with pytest.raises(MslError, match="write `routed = true`"):
            load_topology(f"routed({file})")
