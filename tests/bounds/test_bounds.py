import csv
import gc
import json
import subprocess
import sys
import weakref
from fractions import Fraction
from itertools import combinations, pairwise, permutations

import networkx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from msl import MslError
from msl.bounds.graph import capacity_graph
from msl.bounds.lower_bound import lower_bound
from msl.ir.collectives import COLLECTIVES
from msl.topology import (
    Topology,
    fully_connected,
    hypercube,
    load_topology,
    mesh_2d,
    reverse_topology,
    star,
    torus,
)
from msl.topology.machine import MachineSpec
from msl.topology.physical import MachineTopology
from tests.support.known_bounds import KNOWN, known_machine
from tests.support.random_topologies import direct_topologies, topologies
from tests.support.throughput import best_rate, routes_of, spreading

NAMES = st.sampled_from(list(COLLECTIVES))


@pytest.mark.parametrize("key", KNOWN)
def test_the_bounds_of_known_machines(key):
    topology, known = known_machine(key), KNOWN[key]

    assert lower_bound("allgather", topology).algbw == known.shard * topology.ranks
    assert lower_bound("reduce_scatter", topology).algbw == known.shard * topology.ranks
    assert lower_bound("allreduce", topology, multicast=False).algbw == known.allreduce
    assert lower_bound("alltoall", topology).algbw == known.pair * topology.ranks


def optimum(name, topology, root):
    """The best algbw of a collective that only copies, by linear programming."""
    ranks = topology.ranks
    if name in ("allgather", "broadcast"):
        roots = range(ranks) if name == "allgather" else [root]
        return len(roots) * best_rate(topology, spreading(roots, ranks))
    pairs = permutations(range(ranks), 2)
    wanted = {"alltoall": lambda *_: True, "gather": lambda _, dst: dst == root}
    is_wanted = wanted.get(name, lambda src, _: src == root)
    return ranks * best_rate(topology, [(s, [d]) for s, d in pairs if is_wanted(s, d)])


@given(topologies, st.sampled_from(["allgather", "broadcast", "alltoall", "gather", "scatter"]))
def test_no_routing_beats_a_bound(topology, name):
    root = topology.ranks - 1

    bound = lower_bound(name, topology, root=root, pcie=True)

    assert bound.algbw >= optimum(name, topology, root) - 1e-6


@given(direct_topologies(5), st.sampled_from(["allgather", "broadcast", "gather", "scatter"]))
def test_without_switches_the_cut_bounds_are_reached(topology, name):
    assert float(lower_bound(name, topology, root=1).algbw) == pytest.approx(
        optimum(name, topology, 1)
    )


@settings(max_examples=12)
@given(topologies)
def test_allreduce_by_a_reduce_and_a_broadcast_does_not_beat_its_bound(topology):
    ranks, turned = topology.ranks, reverse_topology(topology)
    bound = lower_bound("allreduce", topology, pcie=True).algbw

    for roots in (range(ranks), [0]):
        times = (1 / best_rate(way, spreading(roots, ranks)) for way in (topology, turned))
        assert bound >= len(roots) / sum(times) - 1e-6


def partitions(ranks):
    if not ranks:
        yield []
        return
    for rest in partitions(ranks[1:]):
        yield [{ranks[0]}, *rest]
        yield from ([*rest[:i], rest[i] | {ranks[0]}, *rest[i + 1 :]] for i in range(len(rest)))


def entering(topology, inside):
    edges = topology.graph.edges(data="bandwidth")
    return sum(
        Fraction(speed) for tail, head, speed in edges if head in inside and tail not in inside
    )


@given(direct_topologies())
def test_the_allreduce_bound_lies_between_all_partitions_and_all_cuts(topology):
    every = [groups for groups in partitions(range(topology.ranks)) if len(groups) > 1]
    by_cut = min(entering(topology, group) for groups in every for group in groups)
    by_partition = min(
        sum(entering(topology, group) for group in groups) / (2 * len(groups) - 2)
        for groups in every
    )

    assert min(by_cut, by_partition) <= lower_bound("allreduce", topology).algbw <= by_cut


@given(direct_topologies())
def test_the_alltoall_bound_is_as_tight_as_any_cut(topology):
    ranks = topology.ranks
    sides = (side for size in range(1, ranks) for side in combinations(range(ranks), size))
    sparsest = min(entering(topology, s) / (len(s) * (ranks - len(s))) for s in sides)

    assert lower_bound("alltoall", topology).algbw <= ranks * sparsest


@pytest.mark.parametrize(
    ("topology", "links"),
    [(torus(4, 8), 8), (torus(8, 4), 8), (mesh_2d(4, 6), 4), (hypercube(5), 16)],
)
def test_the_alltoall_bound_of_a_grid_is_its_bisection(topology, links):
    assert lower_bound("alltoall", topology).algbw == Fraction(25 * links * 4, topology.ranks)


def test_distance_bounds_an_alltoall_more_tightly_than_any_cut_of_a_bipartite_graph():
    table = networkx.to_numpy_array(networkx.complete_bipartite_graph(3, 3)).tolist()

    bound = lower_bound("alltoall", Topology("Bipartite", table))

    assert (bound.algbw, bound.certificate.kind) == (Fraction(450, 7), "distance")


def test_a_shared_port_carries_a_copy_for_each_rank_behind_it():
    bound = lower_bound("broadcast", star(6, non_blocking=False))

    assert (bound.algbw, bound.certificate.kind) == (5, "delivery")


@given(topologies, st.sampled_from([("allgather", "reduce_scatter"), ("broadcast", "reduce")]))
def test_a_sum_is_bounded_as_its_copy_on_the_reversed_topology(topology, names):
    copying = lower_bound(names[0], reverse_topology(topology), root=1)
    summing = lower_bound(names[1], topology, root=1)

    assert summing[1:4] == copying[1:4]


@given(topologies, NAMES)
def test_latency_and_hops_are_those_of_the_farthest_pair_that_must_meet(topology, name):
    root, ranks = topology.ranks - 1, range(topology.ranks)
    sources = [root] if name in ("broadcast", "scatter") else ranks
    sinks = [root] if name in ("reduce", "gather") else ranks

    def farthest(weight):
        distance = dict(networkx.all_pairs_dijkstra_path_length(topology.graph, weight=weight))
        return max(distance[source][sink] for source in sources for sink in sinks)

    bound = lower_bound(name, topology, root=root, pcie=True)

    assert bound.latency_us == pytest.approx(farthest("latency"))
    assert bound.hops == farthest(lambda tail, *_: int(tail in ranks))


@given(topologies, NAMES)
def test_a_certificate_is_made_of_real_links_that_part_its_groups(topology, name):
    bound = lower_bound(name, topology, pcie=True)
    kind, _, groups, links, traffic = bound.certificate
    edges = [(link.tail, link.head) for link in links]

    assert (
        sum(Fraction(topology.graph.edges[e]["bandwidth"]) for e in edges) / traffic == bound.algbw
    )
    assert json.loads(json.dumps(bound.certificate.as_json()))["traffic"] == str(traffic)
    for group in groups if kind != "delivery" else ():
        crossing = [[], []]
        for (src, dst), route in routes_of(topology).items():
            if (src in group) != (dst in group):
                crossing[src in group].append(not set(route).isdisjoint(edges))
        assert all(crossing[0]) or all(crossing[1])


def test_a_certificate_reads_as_a_sum():
    assert str(lower_bound("All-Gather", load_topology("dgx_a100", 2))) == (
        "allgather: at most 346.67 GB/s, at least 2.7 us and 1 hop\n"
        "15/16 of the size must enter rank 0, over:\n"
        "  NVSwitch of node 0 -> rank 0  300 GB/s\n"
        "  NIC 0 of node 0 -> rank 0      25 GB/s\n"
        "  in all                        325 GB/s\n"
        "so algbw is at most 325 / (15/16) = 346.67 GB/s"
    )


def test_a_long_certificate_counts_its_links():
    lines = str(lower_bound("allreduce", load_topology("mi300x")).certificate).splitlines()

    assert lines[1] == "  56 links of 64 GB/s (xgmi)  3584 GB/s"


def test_time_is_the_larger_of_the_two_bounds():
    bound = lower_bound("allgather", load_topology("mi300x"))

    assert [bound.time_us(size) for size in (0, 1024, 512_000_000)] == [0.6, 0.6, 1000]


def test_many_identical_nodes_are_bounded_by_their_network():
    topology = load_topology("dgx_a100", 32)

    assert lower_bound("allgather", topology).algbw == Fraction(200 * 256, 248)
    assert lower_bound("allreduce", topology).algbw == Fraction(200 * 32, 62)
    assert lower_bound("alltoall", topology).algbw == Fraction(200 * 256, 8 * 248)
    assert lower_bound("reduce", topology, root=255).algbw == 200


def usable_pairs(topology, pcie=False):
    graph = capacity_graph(topology, pcie=pcie)
    return [pair for pair in permutations(range(topology.ranks), 2) if graph.route(*pair)]


def test_pcie_counts_only_when_asked_for_or_needed():
    dgx1, pcie8 = load_topology("dgx1"), load_topology("pcie8")
    bridged = MachineTopology(
        MachineSpec("Bridged", 4, fabric="nvlink", links=((0, 1, 4), (2, 3, 4)))
    )

    assert [lower_bound("broadcast", dgx1, pcie=asked).algbw for asked in (False, True)] == [
        150,
        166,
    ]
    assert usable_pairs(dgx1) == list(routes_of(dgx1, pcie=False))
    assert len(usable_pairs(dgx1, pcie=True)) == len(usable_pairs(pcie8)) == 56
    assert len(usable_pairs(bridged)) == 12


@pytest.mark.parametrize("relative", [1 / 3, 0.1, 1e-9, 1e12])
def test_any_bandwidth_is_kept(relative):
    topology = Topology("Pair", [[0, relative], [relative, 0]])

    for name in COLLECTIVES:
        per_link = 1 if name in ("allreduce", "broadcast", "reduce") else 2
        algbw = float(lower_bound(name, topology).algbw)
        assert algbw == pytest.approx(25 * relative * per_link, rel=1e-12, abs=0)


def test_a_one_way_chain_has_a_bound_only_where_the_data_can_flow():
    links = [[0] * 3 for _ in range(3)]
    for src, dst in pairwise(range(3)):
        links[dst][src] = 1
    chain = Topology("Chain", links)

    assert lower_bound("broadcast", chain).algbw == lower_bound("reduce", chain, root=2).algbw == 25
    for name in ("allgather", "allreduce", "alltoall", "reduce_scatter", "reduce", "gather"):
        with pytest.raises(MslError, match="no links lead from ranks 1-2 to rank 0") as error:
            lower_bound(name, chain)
        assert error.value.code == "no-link"


@pytest.mark.parametrize(
    ("name", "topology", "root", "words"),
    [
        ("sendrecv", fully_connected(2), 0, "there is no bound for 'sendrecv'"),
        ("allgather", 8, 0, "a path or a Topology"),
        ("allgather", fully_connected(1), 0, "has one rank"),
        ("reduce", fully_connected(2), 2, "the root is rank 2"),
        ("reduce", fully_connected(2), 0.5, "root"),
    ],
)
def test_bad_arguments_are_named(name, topology, root, words):
    with pytest.raises(MslError, match=words):
        lower_bound(name, topology, root=root)


def test_a_bound_is_remembered_no_longer_than_its_topology():
    topology = fully_connected(3)
    assert lower_bound("allgather", topology) is lower_bound("AllGather", topology)
    alive = weakref.ref(topology)

    del topology
    gc.collect()

    assert alive() is None


def test_bounds_need_no_scipy():
    code = (
        "import sys; sys.modules['scipy'] = None\n"
        "from msl.bounds.lower_bound import COLLECTIVES, lower_bound\n"
        "from msl.topology import dgx1\n"
        "print(len([lower_bound(name, dgx1()) for name in COLLECTIVES]))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "8\n"


def test_no_measurement_is_faster_than_its_bound(shared):
    def rows(name):
        return list(csv.DictReader((shared / "corpus/measured" / name).read_text().splitlines()))

    machines = {"A100": "dgx_a100", "H100": "dgx_h100", "MI300X": "mi300x", "MI250": "mi250"}
    bounds = {}
    for series in rows("series.csv"):
        if series["source"] != "nccl-tests#290":  # its switches reduce
            [name] = (name for gpu, name in machines.items() if gpu in series["hardware"])
            topology = load_topology(name, int(series["nodes"]))
            assert topology.ranks == int(series["gpus"])
            bounds[series["series"]] = lower_bound(series["collective"], topology)
    shares = [
        bounds[point["series"]].time_us(int(point["size_bytes"])) / float(point["time_us"])
        for point in rows("points.csv")
        if point["series"] in bounds
    ]

    assert len(shares) > 950
    assert 0.75 < max(shares) <= 1
