from itertools import permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from msl.topology import load_topology
from msl.topology.subsets import Parts
from msl.topology.topology import route_wires


def strided(ranks, size, stride):
    firsts = (rank for rank in range(ranks) if rank // stride % size == 0)
    return [list(range(first, first + size * stride, stride)) for first in firsts]


def parts_of(name, nodes, size, stride):
    whole = load_topology(name, nodes)
    return whole, Parts(whole).of(strided(whole.ranks, size, stride))


def narrowest(topology, src, dst):
    return min(wire.bandwidth for wire in route_wires(topology, src, dst))


def test_a_group_inside_a_node_is_a_smaller_machine_with_the_same_constants():
    whole, [part] = parts_of("dgx_a100", 4, 4, 1)
    machine = part.topology.machine
    assert (machine.name, machine.gpus, machine.nodes) == (whole.machine.name, 4, 1)
    assert machine.timings is whole.machine.timings
    assert (len(part.groups), part.sharers) == (8, 1)


def test_a_group_across_nodes_keeps_only_its_own_nics():
    _, [part] = parts_of("dgx_h100", 4, 8, 4)
    machine = part.topology.machine
    assert (machine.gpus, machine.nodes, part.sharers) == (2, 4, 1)
    assert [(nic.gpus, nic.bandwidth) for nic in machine.nics] == [((0,), 50), ((1,), 50)]


def test_groups_that_leave_through_one_nic_divide_it(script):
    file = script("version = 1\ngpus = 4\nnics = [[0, 1, 2, 3]]\nnic_bandwidth = 20", "m.toml")
    _, [four] = parts_of(file, 2, 2, 4)
    _, [alone] = parts_of(file, 2, 8, 1)
    assert (four.sharers, narrowest(four.topology, 0, 1)) == (4, 5)
    assert (alone.sharers, narrowest(alone.topology, 0, 4)) == (1, 20)


def test_groups_divide_pcie_only_where_their_routes_meet():
    whole, [neighbours] = parts_of("pcie8", 1, 2, 1)
    _, [far] = parts_of("pcie8", 1, 2, 4)
    assert narrowest(neighbours.topology, 0, 1) == narrowest(whole, 0, 1)
    assert (far.sharers, narrowest(far.topology, 0, 1)) == (4, narrowest(whole, 0, 4) / 4)


def test_groups_that_lie_differently_are_told_apart():
    _, parts = parts_of("dgx_a100", 3, 3, 1)
    assert [part.groups[0] for part in parts] == [[0, 1, 2], [3, 4, 5], [6, 7, 8], [15, 16, 17]]
    uneven = parts[2].topology
    assert uneven.node_count is None
    assert (uneven.is_fast(0, 1), uneven.is_fast(1, 2)) == (True, False)


def test_an_uneven_group_can_be_evened_to_its_smallest_node():
    [part] = Parts(load_topology("dgx_a100", 2), evened=True).of([range(2, 10)])
    assert (part.topology.machine.gpus, part.topology.machine.nodes) == (2, 4)


def test_a_generated_topology_is_cut_by_its_links():
    _, [rows] = parts_of("torus(4, 4)", 1, 4, 1)
    assert len(rows.groups) == 4
    assert [bool(rows.topology.link(0, dst)) for dst in range(4)] == [False, True, False, True]


def test_equal_parts_are_one_object():
    parts = Parts(load_topology("dgx_h100", 2))
    assert parts.of(strided(16, 2, 1))[0].topology is parts.of(strided(16, 2, 2))[0].topology


@pytest.mark.parametrize("name", ["dgx1", "dgx_a100", "mi250", "pcie8", "ring(8)"])
@given(st.sampled_from([(2, 1), (3, 1), (4, 2), (6, 1), (2, 4), (3, 8), (6, 4), (2, 6)]))
def test_every_group_has_its_own_routes_in_its_part(name, shape):
    whole, parts = parts_of(name, 3, *shape)
    assert sorted(rank for part in parts for group in part.groups for rank in group) == list(
        range(whole.ranks)
    )
    for part in parts:
        for group in part.groups:
            for (a, src), (b, dst) in permutations(enumerate(group), 2):
                own, real = route_wires(part.topology, a, b), route_wires(whole, src, dst)
                assert [(w.kind, w.latency) for w in own] == [(w.kind, w.latency) for w in real]
                if real:
                    full = narrowest(whole, src, dst)
                    assert full / part.sharers <= narrowest(part.topology, a, b) <= full
