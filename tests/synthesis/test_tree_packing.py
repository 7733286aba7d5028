import time
from collections import Counter
from fractions import Fraction
from math import gcd

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from msl import MslError
from msl.backends.msccl.targets import AZURE, MSCCL, RCCL
from msl.bounds.graph import capacity_graph
from msl.bounds.lower_bound import lower_bound
from msl.support.deadline import Deadline
from msl.synthesis import synthesize
from msl.synthesis.trees import grow, pack
from msl.synthesis.trees.feasibility import TreeDemand
from msl.synthesis.trees.pack import pack_trees
from msl.topology import Topology, distributed_hub_and_spoke, fully_connected, load_topology, torus
from tests.support.known_bounds import KNOWN, known_machine
from tests.support.random_topologies import direct_topologies, topologies
from tests.support.throughput import best_rate, rate_by_link_load, routes_of, spreading


def sends(transfers):
    columns = transfers.origin, transfers.index, transfers.src, transfers.dst, transfers.step
    return list(zip(*(column.tolist() for column in columns), strict=True))


def rate_of(transfers, topology, roots=None):
    """Each root's GB/s, after checking that every chunk reaches every rank once and in order."""
    roots = range(topology.ranks) if roots is None else roots
    arrival = {(root, index, root): -1 for root in roots for index in range(transfers.chunks)}
    for origin, index, src, dst, step in sorted(sends(transfers), key=lambda send: send[-1]):
        assert arrival[origin, index, src] < step
        assert (origin, index, dst) not in arrival
        arrival[origin, index, dst] = step
    assert len(arrival) == len(roots) * transfers.chunks * topology.ranks
    return transfers.chunks * rate_by_link_load(
        topology, Counter(send[2:4] for send in sends(transfers))
    )


def optimal_trees(topology, roots):
    """A number of trees at which no capacity is rounded."""
    demand = TreeDemand(capacity_graph(topology), roots)
    return (gcd(*demand.graph.capacities) / demand.best_rate).denominator


def allgather(topology, target=MSCCL, **options):
    return pack_trees(topology, range(topology.ranks), target, **options)


@pytest.mark.parametrize("key", KNOWN)
def test_enough_trees_reach_the_known_optimum_exactly(key):
    topology = known_machine(key)

    transfers = allgather(topology, trees=optimal_trees(topology, range(topology.ranks)))

    assert rate_of(transfers, topology) == KNOWN[key].shard


@pytest.mark.parametrize(
    ("key", "algbw"),
    [
        ("dgx1*1", 133.33),
        ("dgx_a100*2", 342.86),
        ("dgx_h100*2", 514.29),
        ("mi250*1", 266.67),
        ("mi250*2", 320),
    ],
)
def test_one_tree_a_root_is_as_fast_as_it_can_be(key, algbw):
    topology = known_machine(key)

    rate = rate_of(allgather(topology, trees=1), topology)

    assert round(float(rate * topology.ranks), 2) == algbw


@pytest.mark.parametrize(
    ("key", "trees", "depth"),
    [
        ("dgx1*1", 8, 3),
        ("mi300x*1", 1, 1),
        ("dgx_a100*1", 1, 1),
        ("dgx_a100*2", 1, 2),
        ("dgx_a100*4", 1, 2),
    ],
)
def test_the_default_is_near_the_bound_shallow_and_divides_powers_of_two(key, trees, depth):
    topology = known_machine(key)

    transfers = allgather(topology, RCCL)

    assert rate_of(transfers, topology) >= KNOWN[key].shard * Fraction(98, 100)
    assert (transfers.chunks, transfers.steps) == (trees, depth)


def test_the_optimum_of_two_nodes_is_shallow_too():
    assert allgather(load_topology("dgx_a100", 2), trees=13).steps == 2


def test_a_power_of_two_is_given_up_where_it_costs_much():
    topology = load_topology("mi300x")

    transfers = pack_trees(topology, [3], MSCCL)

    assert (transfers.chunks, transfers.steps, rate_of(transfers, topology, [3])) == (7, 2, 448)


def test_a_broadcast_over_a_switch_is_no_chain():
    topology = load_topology("dgx2")

    transfers = pack_trees(topology, [0], MSCCL)

    assert rate_of(transfers, topology, [0]) == 150
    assert transfers.steps <= 4


def test_trading_parents_lowers_the_trees_and_keeps_their_rate(monkeypatch):
    topology = load_topology("mi250")
    flattened = allgather(topology, trees=3)
    monkeypatch.setattr(pack, "flatten", lambda forest, tick: None)
    grown = allgather(topology, trees=3)

    assert flattened.steps < grown.steps
    assert rate_of(flattened, topology) == rate_of(grown, topology)


def test_a_rank_gets_no_more_peers_than_half_the_threadblocks():
    topology = load_topology("dgx_a100", 8)

    transfers = allgather(topology, AZURE.replace(max_threadblocks=20))

    assert len({dst for _, _, src, dst, _ in sends(transfers) if src == 0}) == 10
    assert rate_of(transfers, topology) == Fraction(200, 56)


def test_fewer_steps_on_the_target_mean_fewer_trees():
    assert allgather(load_topology("dgx1"), RCCL.replace(max_steps=6)).chunks == 6


def test_pcie_is_used_only_when_asked_for():
    topology = load_topology("dgx1")
    plain, with_pcie = (allgather(topology, pcie=asked) for asked in (False, True))

    assert {send[2:4] for send in sends(plain)} == set(routes_of(topology, pcie=False))
    assert rate_of(with_pcie, topology) > KNOWN["dgx1*1"].shard


def test_gpus_that_share_a_nic_share_its_bandwidth():
    topology = load_topology("dgx2", 2)

    transfers = allgather(topology, trees=optimal_trees(topology, range(32)))

    assert rate_of(transfers, topology) == Fraction(2 * 150 + Fraction(25, 2), 2 * 31)


@settings(max_examples=40)
@given(direct_topologies(), st.data())
def test_without_switches_one_root_or_all_get_their_optimum(topology, data):
    every = range(topology.ranks)
    roots = data.draw(st.just(every) | st.sampled_from([[rank] for rank in every]))

    transfers = pack_trees(topology, roots, MSCCL, trees=optimal_trees(topology, roots))

    best = best_rate(topology, spreading(roots, topology.ranks))
    assert float(rate_of(transfers, topology, roots)) == pytest.approx(best)


@settings(max_examples=40)
@given(topologies, st.booleans())
def test_the_default_is_within_five_percent_of_the_best_over_the_routes(topology, one_root):
    roots = [topology.ranks - 1] if one_root else range(topology.ranks)

    transfers = pack_trees(topology, roots, MSCCL, pcie=True)

    best = best_rate(topology, spreading(roots, topology.ranks))
    assert 0.94 * best <= rate_of(transfers, topology, roots) <= best + 1e-6


@settings(max_examples=20)
@given(st.integers(1, 3), st.integers(2, 5), st.integers(1, 3), st.data())
def test_symmetry_never_costs_throughput(period, copies, trees, data):
    ranks = period * copies
    rows = [
        [data.draw(st.sampled_from([0, 0, 0, 1, 2])) for _ in range(ranks)] for _ in range(period)
    ]
    links = [
        [rows[dst % period][(src - dst) % ranks] * (src != dst) for src in range(ranks)]
        for dst in range(ranks)
    ]
    for dst in range(ranks):
        links[dst][dst - 1] = links[dst][dst - 1] or 1
    topology = Topology("Periodic", links)

    transfers = allgather(topology, trees=optimal_trees(topology, range(ranks)) * trees)

    assert rate_of(transfers, topology) * ranks == lower_bound("allgather", topology).algbw


def test_grafts_that_are_safe_alone_but_not_with_their_images_are_taken_back():
    widths = {1: 1, 3: 4, 4: 1}
    links = [{(dst - offset) % 6: width for offset, width in widths.items()} for dst in range(6)]
    topology = Topology("Circulant", links)

    transfers = allgather(topology, trees=1)

    assert rate_of(transfers, topology) * 6 == lower_bound("allgather", topology).algbw


def test_trees_that_cannot_go_on_alike_go_on_singly(monkeypatch):
    graft = grow.graft_safely

    def stuck_after_a_round(forest, child):
        return 0 if forest.round > 1 and forest.period < forest.ranks else graft(forest, child)

    monkeypatch.setattr(grow, "graft_safely", stuck_after_a_round)
    topology = known_machine("dgx_h100*2")

    assert rate_of(allgather(topology), topology) == KNOWN["dgx_h100*2"].shard


@settings(max_examples=100)
@given(st.integers(1, 3), st.integers(3, 5), st.integers(1, 4), st.data())
def test_a_lone_root_is_evaluated_by_two_periods_as_by_all_ranks(period, copies, trees, data):
    ranks = period * copies
    ends = st.tuples(st.integers(0, period - 1), st.integers(0, ranks - 1), st.integers(1, 4))
    arcs = [
        (src + shift, (dst + shift) % ranks, width)
        for src, dst, width in data.draw(st.lists(ends, min_size=period, max_size=4 * period))
        for shift in range(0, ranks, period)
    ]
    demand = TreeDemand(
        capacity_graph(fully_connected(ranks)), [data.draw(st.integers(0, ranks - 1))]
    )

    assert len(demand.sinks(period)) == 2 * period - 1
    assert bool(demand.violated_cut(arcs, trees, period)) == bool(
        demand.violated_cut(arcs, trees, ranks)
    )


@pytest.mark.parametrize("roots", [range(16), [5]])
def test_a_deadline_at_any_point_still_gives_spanning_trees(monkeypatch, roots):
    topology, ticks = load_topology("dgx1", 2), []
    best = rate_of(pack_trees(topology, roots, MSCCL, advance=ticks.append), topology, roots)
    monkeypatch.setattr(time, "monotonic", lambda: len(ticks))

    for deadline in range(0, len(ticks), len(ticks) // 8):
        ticks.clear()
        transfers = pack_trees(
            topology, roots, MSCCL, deadline=Deadline(deadline), advance=ticks.append
        )
        assert 0 < rate_of(transfers, topology, roots) <= best
        assert len(ticks) <= deadline + 3


def test_even_with_no_time_the_trees_spare_the_network():
    topology = load_topology("dgx_a100", 4)

    assert (
        rate_of(allgather(topology, deadline=Deadline(0)), topology)
        >= KNOWN["dgx_a100*4"].shard / 2
    )


def test_a_deadline_keeps_the_count_that_was_asked_for():
    assert allgather(load_topology("dgx_a100", 2), trees=3, deadline=Deadline(0)).chunks == 3


def test_results_repeat():
    first, second = (pack_trees(torus(3, 4), [7], MSCCL) for _ in range(2))

    assert sends(first) == sends(second)


def test_ranks_that_only_wires_join_are_refused():
    links = [[0, 0, 0, 0], [1, 0, 0, 0], [0, 0, 0, 1], [0, 0, 1, 0]]
    topology = Topology("Apart", links, [([0, 2], [1, 3], 1, "shared")])

    with pytest.raises(MslError, match="links do not join rank 0 with: 2-3"):
        synthesize("broadcast", topology, method="trees")


def test_ranks_joined_only_through_another_node_are_served():
    topology = distributed_hub_and_spoke(Topology("Apart", [[0, 0], [0, 0]]), 2, 1)

    assert rate_of(allgather(topology), topology) == Fraction(25, 6)


def test_too_many_trees_are_refused():
    with pytest.raises(MslError, match="use fewer chunks"):
        pack_trees(fully_connected(4), [0], MSCCL, trees=10**9)
