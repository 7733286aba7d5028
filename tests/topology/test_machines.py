import pickle
import subprocess
import sys
from fractions import Fraction
from itertools import pairwise, permutations

import networkx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import msl
from msl import load_topology
from msl.topology import machine_names
from msl.topology.builtin import built_in_machine
from tests.support.language import refused
from tests.topology.test_generators import links, topologies


def broadcast_rate(topology):
    """The rate at which every GPU can broadcast at once, by the tightest cut, without PCIe."""
    edges = [
        (tail, head, Fraction(edge["bandwidth"]))
        for tail, head, edge in topology.graph.edges(data=True)
        if edge["kind"] != "pcie"
    ]
    gpus, rate = range(topology.ranks), Fraction(10**4)
    for gpu in gpus:
        while True:
            flows, scale = networkx.DiGraph(), 2 * rate.denominator
            feeds = [("source", each, rate) for each in gpus]
            flows.add_edges_from((t, h, {"capacity": int(b * scale)}) for t, h, b in edges + feeds)
            flow, (inside, _) = networkx.minimum_cut(flows, "source", gpu)
            if flow >= len(gpus) * rate * scale:
                break
            out = sum(size for tail, head, size in edges if tail in inside and head not in inside)
            rate = out / len(inside.intersection(gpus))
    return rate


@pytest.mark.parametrize(
    ("machine", "nodes", "rate"),
    [
        ("dgx1", 1, "150/7"),
        ("dgx2", 1, "10"),
        ("dgx_a100", 1, "300/7"),
        ("dgx_a100", 2, "65/3"),
        ("dgx_a100", 4, "25/3"),
        ("dgx_h100", 2, "100/3"),
        ("dgx_h100", 4, "500/31"),
        ("mi300x", 1, "64"),
        ("mi250", 1, "150/7"),
        ("mi250", 2, "166/15"),
        ("hub_and_spoke(6)", 1, "5"),
    ],
)
def test_the_graph_has_the_known_bottleneck(machine, nodes, rate):
    assert broadcast_rate(load_topology(machine, nodes)) == Fraction(rate)


def check_routes(topology):
    crossed = set()
    for src, dst in links(topology):
        route = topology.route(src, dst)
        assert (route[0], route[-1]) == (src, dst)
        assert len(set(route)) == len(route)
        assert not any(isinstance(vertex, int) for vertex in route[1:-1])
        kinds = {topology.graph.edges[hop]["kind"] for hop in pairwise(route)}
        assert topology.is_fast(src, dst) == kinds.isdisjoint({"pcie", "network"})
        crossed.update(pairwise(route))
    assert crossed == set(topology.graph.edges)


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize("name", machine_names())
def test_every_pair_of_a_machine_has_a_route_in_its_graph(name, nodes):
    topology = load_topology(name, nodes)
    assert set(links(topology)) == set(permutations(range(topology.ranks), 2))
    assert len(topology.node_ranks) == nodes
    check_routes(topology)


@given(topologies(), st.integers(1, 3), st.integers(1, 2))
def test_any_table_has_routes_however_it_is_joined(table, nodes, again):
    check_routes(table.joined(nodes).joined(again))
    check_routes(msl.reverse_topology(msl.distributed_fully_connected(table, nodes, 2)))
    check_routes(msl.distributed_hub_and_spoke(table, nodes, 2))


@pytest.mark.parametrize("name", machine_names())
def test_every_built_in_figure_says_where_it_is_from(name):
    machine = built_in_machine(name)
    given = {key for key, value in machine._asdict().items() if value}
    plain = {"name", "summary", "gpus", "nodes", "fabric", "timings", "origins"}
    assert given - plain == set(machine.origins) - plain, "write { value = ..., source = ... }"
    assert not load_topology(name).warnings


def test_dgx1_is_the_fast_part_of_its_machine():
    machine = load_topology("dgx1")
    assert links(msl.dgx1()) == {p: n for p, n in links(machine).items() if machine.is_fast(*p)}
    assert machine.multiprocessors == machine.joined(2).multiprocessors == 80
    with refused("no-link", "rank 0 to rank 5"):
        msl.dgx1().route(0, 5)


def test_a_blocking_star_has_one_wire_that_all_routes_out_share():
    star = msl.star(4, non_blocking=False)
    assert set.intersection(*(set(pairwise(star.route(0, dst))) for dst in (1, 2, 3)))


def test_joining_numbers_ranks_node_by_node():
    alone = msl.ring(2)
    assert (alone.joined(1), alone.node_ranks) == (alone, None)
    assert alone.joined(3).node_ranks == ((0, 1), (2, 3), (4, 5))
    with refused("limit", "ranks"):
        load_topology("dgx_a100", 10**9)


def test_a_topology_can_be_sent_to_another_process():
    cluster = load_topology("dgx1", 2)
    assert pickle.loads(pickle.dumps(cluster)).route(0, 9) == cluster.route(0, 9)


def test_only_the_graph_needs_networkx():
    code = """if True:
        import sys
        from msl.topology import *
        for t in fully_connected(512), load_topology("dgx_a100", nodes=64):
            t.link(0, 511), t.is_fast(0, 511), t.route(0, 511), disjoint_rings(t, 1)
        assert not {"networkx", "numpy", "lxml"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", code], check=True)


@given(st.lists(st.integers(1, 4), min_size=1, max_size=3))
def test_a_torus_is_a_periodic_grid(sides):
    grid = networkx.grid_graph(sides[::-1], periodic=True)
    grid = networkx.convert_node_labels_to_integers(grid, ordering="sorted").to_directed()
    assert set(links(msl.torus(*sides))) == {(a, b) for a, b in grid.edges if a != b}


def test_meshes_and_hypercubes_link_their_neighbours():
    assert list(msl.mesh_2d(2, 3).destinations(1)) == [0, 2, 4]
    assert list(msl.mesh_2d(3, 3).destinations(0)) == [1, 3]
    assert list(msl.hypercube(3).destinations(5)) == [1, 4, 7]
    assert msl.hypercube(0).ranks == 1


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("DGX-A100", "DGX_A100"),
        (" torus(2, 3) ", "Torus(2x3)"),
        ("star(ranks=3, non_blocking=False)", "Star(n=3)"),
        ("reverse_topology(mi300x)", "ReverseMI300X"),
    ],
)
def test_names_and_calls_are_read(text, name):
    assert load_topology(text).name == name


@pytest.mark.parametrize(
    ("text", "code", "words"),
    [
        ("dgx_a10", "bad-topology", "did you mean dgx_a100"),
        ("print(1)", "bad-topology", "no generator"),
        ("ring(2 + 2)", "bad-topology", "not a plain number"),
        ("ring(4", "bad-topology", "torus(4, 4)"),
        ("ring()", "bad-topology", "ring(ranks)"),
        ("reverse_topology(4)", "bad-topology", "no machine"),
        ("ring(-1)", "bad-argument", "at least 1"),
        ("hypercube(999999999999)", "limit", "dimensions"),
        ("torus(999, 999)", "limit", "ranks"),
    ],
)
def test_other_text_is_refused(text, code, words):
    with refused(code, words):
        load_topology(text)
