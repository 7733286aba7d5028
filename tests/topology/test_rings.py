from collections import Counter
from itertools import groupby, pairwise, permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from msl import MslError, Topology, load_topology
from msl.topology import disjoint_rings
from tests.support.language import refused


def hops(ring):
    return list(pairwise([*ring, ring[0]]))


def check(topology, rings):
    assert all(sorted(ring) == list(range(topology.ranks)) for ring in rings)
    routes = [topology.route(*hop) for ring in rings for hop in hops(ring)]
    load = Counter(wire for route in routes for wire in pairwise(route))
    if len(rings) > 1:
        assert all(count <= topology.graph.edges[wire]["width"] for wire, count in load.items())


@pytest.mark.parametrize(
    ("machine", "count"),
    [
        ("dgx1", 6),
        ("mi300x", 7),
        ("fully_connected(8)", 7),
        ("fully_connected(19)", 18),
        ("fully_connected(20)", 18),
        ("dgx_a100", 1),
        ("hub_and_spoke(5)", 1),
        ("ring(5)", 2),
        ("ring(2)", 1),
        ("torus(4, 4)", 4),
        ("torus(3, 4, 5)", 6),
        ("mesh_2d(6, 7)", 2),
    ],
)
def test_rings_keep_to_fast_links(machine, count):
    topology = load_topology(machine)
    rings = disjoint_rings(topology)
    check(topology, rings)
    assert len(rings) == count
    assert all(topology.is_fast(*hop) for ring in rings for hop in hops(ring))
    assert rings == disjoint_rings(load_topology(machine))
    assert len(disjoint_rings(topology, most=2)) == min(2, count)


@pytest.mark.parametrize(
    ("machine", "count"), [("dgx_a100", 8), ("dgx1", 4), ("mi300x", 8), ("pcie8", 1)]
)
def test_across_nodes_each_ring_has_its_own_nic(machine, count):
    topology = load_topology(machine, nodes=3)
    rings = disjoint_rings(topology)
    check(topology, rings)
    assert len(rings) == count
    assert all(len(list(groupby(ring, lambda rank: rank // 8))) == 3 for ring in rings)


@pytest.mark.parametrize("machine", ["line(3)", "star(5)", "mesh_2d(5, 5)"])
def test_a_topology_without_a_ring_is_refused(machine):
    with refused("no-link", "no ring"):
        disjoint_rings(load_topology(machine))


@given(st.integers(2, 6), st.data())
def test_a_ring_is_found_wherever_there_is_one(ranks, data):
    every = range(ranks)
    table = [[data.draw(st.integers(0, 2)) * (s != d) for s in every] for d in every]
    topology = Topology("Drawn", table)
    if any(all(topology.link(*hop) for hop in hops(ring)) for ring in permutations(every)):
        check(topology, disjoint_rings(topology))
        check(topology.joined(2), disjoint_rings(topology.joined(2)))
    else:
        with refused("no-link", "no ring"):
            disjoint_rings(topology)


def test_an_odd_mesh_is_known_to_have_no_ring_without_a_search(monkeypatch):
    assert len(disjoint_rings(load_topology("mesh_2d(5, 4)"), 1)[0]) == 20
    monkeypatch.setattr("msl.topology.rings._CycleSearch", None)
    with pytest.raises(MslError, match="found no ring through all 25 ranks"):
        disjoint_rings(load_topology("mesh_2d(5, 5)"))
