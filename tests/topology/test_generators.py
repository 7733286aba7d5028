import pytest
from hypothesis import given
from hypothesis import strategies as st

from msl import (
    Topology,
    amd4,
    amd8,
    binarize_topology,
    dgx1,
    dgx_a100,
    distributed_fully_connected,
    distributed_hub_and_spoke,
    fully_connected,
    hub_and_spoke,
    line,
    reverse_topology,
    ring,
    star,
)
from tests.support.language import refused

GENERATORS = fully_connected, ring, line, star, hub_and_spoke


def links(topology):
    every = range(topology.ranks)
    return {(s, d): topology.link(s, d) for s in every for d in every if topology.link(s, d)}


def both_ways(pairs):
    return {pair: 1 for a, b in pairs for pair in ((a, b), (b, a)) if a != b}


@st.composite
def topologies(draw):
    every = range(draw(st.integers(1, 4)))
    weight = st.sampled_from([0, 0.5, 1, 12])
    table = [[draw(weight) if src != dst else 0 for src in every] for dst in every]
    return Topology("Drawn", table, [([0], list(every[1:]), 2, "port")])


@pytest.mark.parametrize("n", [1, 2, 3, 8])
def test_each_generator_links_the_pairs_of_its_shape(n):
    complete = both_ways((a, b) for a in range(n) for b in range(n))
    assert links(fully_connected(n)) == links(hub_and_spoke(n)) == complete
    assert links(ring(n)) == both_ways((r, (r + 1) % n) for r in range(n))
    assert links(line(n)) == both_ways((r, r + 1) for r in range(n - 1))
    assert links(star(n)) == both_ways((0, r) for r in range(n))


@pytest.mark.parametrize("generator", GENERATORS)
@pytest.mark.parametrize(
    ("ranks", "code"), [(0, "bad-argument"), (4.0, "bad-argument"), (10**9, "limit")]
)
def test_a_bad_rank_count_is_refused(generator, ranks, code):
    with refused(code, "ranks"):
        generator(ranks)


def test_only_a_blocking_star_shares_the_port_of_rank_0():
    assert star(3).switches == []
    assert [s[:3] for s in star(3, False).switches] == [([0], [1, 2], 1), ([1, 2], [0], 1)]


def test_hub_and_spoke_has_two_switches_for_each_rank():
    switches = [switch[:3] for switch in hub_and_spoke(3).switches]
    assert len(switches) == 6
    assert switches[2:4] == [([1], [0, 2], 1), ([0, 2], [1], 1)]


@given(topologies())
def test_reversing_turns_links_and_switches_round(topology):
    turned = reverse_topology(topology)
    assert links(turned) == {(dst, src): bw for (src, dst), bw in links(topology).items()}
    assert turned.switches[0].destinations == [0]


@given(topologies())
def test_binarizing_keeps_only_which_pairs_are_linked(topology):
    binary = binarize_topology(topology)
    assert (links(binary), binary.switches) == (dict.fromkeys(links(topology), 1), [])


@given(topologies())
def test_sources_and_destinations_agree_with_the_links(topology):
    every = range(topology.ranks)
    assert {(s, d) for s in every for d in topology.destinations(s)} == links(topology).keys()
    assert {(s, d) for d in every for s in topology.sources(d)} == links(topology).keys()


@given(topologies(), st.integers(1, 3))
def test_copies_keep_their_local_links_and_are_joined_by_remote_ones(local, copies):
    joined, n = distributed_fully_connected(local, copies, 7), local.ranks
    assert (joined.ranks, len(joined.switches)) == (n * copies, copies)
    for src in range(joined.ranks):
        for dst in range(joined.ranks):
            expected = local.link(src % n, dst % n) if src // n == dst // n else 7
            assert joined.link(src, dst) == expected


def test_each_copy_behind_a_hub_has_one_port_each_way():
    switches = [switch[:3] for switch in distributed_hub_and_spoke(line(2), 2, 5).switches]
    assert switches == [([0, 1], [2, 3], 5), *[([2, 3], [0, 1], 5)] * 2, ([0, 1], [2, 3], 5)]


def test_the_number_of_hosts_is_known_only_for_machines_and_copies():
    pair = distributed_fully_connected(ring(2), 2, 1)
    known = ring(2), dgx1(), pair, reverse_topology(pair), distributed_hub_and_spoke(pair, 3, 1)
    assert [topology.node_count for topology in known] == [None, 1, 2, 2, 6]


@pytest.mark.parametrize(
    ("machine", "ranks", "bandwidths"),
    [(dgx1, 8, {1, 2}), (dgx_a100, 8, {12}), (amd4, 4, {1}), (amd8, 8, {5, 6})],
)
def test_a_machine_loads_with_symmetric_links(machine, ranks, bandwidths):
    assert (machine().ranks, set(links(machine()).values())) == (ranks, bandwidths)
    assert links(machine()) == links(reverse_topology(machine()))


def test_changing_a_machine_does_not_change_the_next():
    dgx1().links[0][1] = 99
    assert dgx1().link(1, 0) == 1


def test_rows_are_indexed_by_destination_and_may_be_sparse():
    assert links(Topology("Sparse", [{1: 0.5}, {}])) == {(1, 0): 0.5}


def test_there_is_no_link_to_a_rank_that_does_not_exist():
    assert [ring(3).link(*pair) for pair in ((0, -1), (-1, 0), (0, 3), (3, 0))] == [0] * 4


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: Topology("T", []), "at least 1"),
        (lambda: Topology("T", [0, 1]), "links[0]"),
        (lambda: Topology("T", [[0, 1], [-1, 0]]), "links[1]"),
        (lambda: Topology("T", [["0", "1"], ["1", "0"]]), "links[0]"),
        (lambda: Topology("T", [[0]], [([0], [0], 0, "dead")]), "switch 'dead'"),
        (lambda: distributed_fully_connected(ring(2), 0, 1), "num_copies"),
        (lambda: distributed_fully_connected(ring(2), 2, -1), "remote_bw"),
    ],
)
def test_a_senseless_topology_is_refused(build, words):
    with refused("bad-argument", words):
        build()
