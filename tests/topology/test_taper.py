from fractions import Fraction
from itertools import pairwise, permutations

import pytest

from msl import MslError, load_topology
from msl.bounds.lower_bound import lower_bound
from msl.topology import distributed_fully_connected, fully_connected, reverse_topology
from msl.topology.subsets import Parts
from msl.topology.summary import summary_text
from msl.topology.writing import machine_file_text
from tests.support.throughput import best_rate, spreading


def tapered(machine, nodes, per_leaf, ratio):
    return load_topology(machine, nodes, nodes_per_leaf=per_leaf, oversubscription=ratio)


def bandwidths(topology, src, dst):
    return [topology.graph.edges[hop]["bandwidth"] for hop in pairwise(topology.route(src, dst))]


def test_only_routes_between_leaves_cross_the_spine():
    cluster = tapered("dgx_h100", 5, 2, 4)
    assert [str(stop) for stop in cluster.route(0, 8)[2:-2]] == ["leaf 0"]
    assert [str(stop) for stop in cluster.route(0, 32)[2:-2]] == ["leaf 0", "spine", "leaf 2"]
    assert bandwidths(cluster, 0, 32) == [50, 50, 200, 200, 50, 50]
    assert "3, each with 200 GB/s to the spine" in summary_text(cluster)


@pytest.mark.parametrize("machine", ["dgx1", "ring(3)"])
def test_the_taper_may_come_before_the_nodes_and_survives_a_machine_file(script, machine):
    cluster = tapered(machine, 4, 2, 1.5)
    node = tapered(machine, None, 2, 1.5)
    assert "no effect" in summary_text(node)
    from_file = load_topology(script(machine_file_text(cluster), "machine.toml"))
    last = cluster.ranks - 1
    for other in node.joined(4), from_file:
        assert (other.taper, bandwidths(other, 0, last)) == ((2, 1.5), bandwidths(cluster, 0, last))
    assert from_file.tapered(oversubscription=3).taper == (2, 3)


def test_the_bounds_of_four_leaves():
    cluster = tapered("dgx_h100", 8, 2, 4)  # 200 GB/s a leaf
    for machine in cluster, reverse_topology(cluster):
        found = {name: lower_bound(name, machine).algbw for name in ("allreduce", "alltoall")}
        assert found == {"allreduce": Fraction(4 * 200, 6), "alltoall": Fraction(200 * 64, 16 * 48)}
    assert lower_bound("allgather", cluster).algbw == Fraction(200 * 4, 3)
    assert lower_bound("broadcast", cluster, root=9).algbw == 200


@pytest.mark.parametrize(("nodes", "per_leaf"), [(4, 2), (5, 2), (4, 3), (3, 1)])
def test_the_bounds_are_those_of_the_best_routing(nodes, per_leaf):
    cluster = tapered("fully_connected(1)", nodes, per_leaf, 4)
    gathering = nodes * best_rate(cluster, spreading(range(nodes), nodes))
    exchanging = nodes * best_rate(cluster, [(s, [d]) for s, d in permutations(range(nodes), 2)])
    assert float(lower_bound("allgather", cluster).algbw) == pytest.approx(gathering)
    assert float(lower_bound("alltoall", cluster).algbw) == pytest.approx(exchanging)


def test_groups_divide_the_uplinks_that_they_cross():
    cluster = tapered("dgx_h100", 8, 2, 4)
    [rails] = Parts(cluster).of([range(gpu, 64, 8) for gpu in range(8)])
    assert (rails.sharers, min(bandwidths(rails.topology, 0, 7))) == (8, 200 / 8)
    assert min(bandwidths(rails.topology, 0, 1)) == 50
    [leaves] = Parts(cluster).of([range(first, first + 16) for first in range(0, 64, 16)])
    assert leaves.topology.taper is None
    every_other = [[r for r in range(64) if r // 8 % 2 == side] for side in (0, 1)]
    [strided] = Parts(cluster).of(every_other)
    assert (strided.topology.taper, bandwidths(strided.topology, 0, 8)[2]) == ((1, 4), 100)


def test_a_group_that_straddles_leaves_unevenly_keeps_its_own_routes():
    cluster = tapered("dgx_h100", 4, 2, 4)
    [part] = Parts(cluster).of([range(8, 32)])
    assert [len(part.topology.route(8, dst)) for dst in (0, 16)] == [7, 5]
    [evened] = Parts(cluster, evened=True).of([range(8, 32)])
    assert bandwidths(evened.topology, 0, 8)[2] == 200


@pytest.mark.parametrize(
    ("per_leaf", "ratio", "words"),
    [
        (2, None, "also needs its oversubscription"),
        (None, 2, "also needs its nodes per leaf"),
        (0, 2, "nodes_per_leaf"),
        *((2, ratio, "from 1 to 1,000") for ratio in (0.5, "2", True, float("nan"), float("inf"))),
    ],
)
def test_bad_arguments(per_leaf, ratio, words):
    with pytest.raises(MslError, match=words):
        tapered("ring(2)", 4, per_leaf, ratio)


def test_wires_for_each_pair_cannot_taper():
    with pytest.raises(MslError, match="not joined through a switch"):
        distributed_fully_connected(fully_connected(2), 4, 1).tapered(2, 2)


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ("nodes_per_leaf = 2", "oversubscription is missing"),
        ("oversubscription = 2", "needs nodes_per_leaf"),
        ('nodes_per_leaf = 2\noversubscription = "2:1"', "such as 2 for 2:1"),
    ],
)
def test_bad_machine_files(script, lines, words):
    with pytest.raises(MslError, match=words):
        load_topology(script(f"version = 2\ngpus = 2\n{lines}", "machine.toml"))
