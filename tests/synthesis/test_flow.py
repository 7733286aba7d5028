from fractions import Fraction
from itertools import pairwise

import pytest
from hypothesis import given, settings

from msl import Topology, compile_program, dgx1, load_topology, torus
from msl.support.deadline import Deadline, OutOfTime
from msl.synthesis import flow as alltoall
from msl.synthesis import synthesize
from msl.synthesis.flow import best_flow, decompose_flow
from msl.synthesis.result import phases_of
from msl.synthesis.symmetry import find_symmetry, no_symmetry
from tests.synthesis.checks import check_transfers, connected_topologies, problem_on


def two_boxes():
    """Boxes of 4 on switches of 10 GB/s, each rank with a NIC of 1 GB/s."""
    ports, boxes = [], [range(4), range(4, 8)]
    for box, other in boxes, boxes[::-1]:
        for rank in box:
            for peers, width in (box, 10 / 25), (other, 1 / 25):
                ports += [([rank], peers, width, "out"), (peers, [rank], width, "in")]
    return Topology("boxes", [[int(a != b) for a in range(8)] for b in range(8)], ports)


def rate_on(topology, symmetric=True):
    network = problem_on(topology, "alltoall").network
    return best_flow(
        find_symmetry(network, Deadline()) if symmetric else no_symmetry(network), Deadline()
    )[0]


@pytest.mark.parametrize(
    ("machine", "nodes", "rate", "chunks"),
    [
        ("dgx1", 1, "75/8", 3),
        ("dgx2", 1, "10", None),
        ("dgx_a100", 1, "300/7", None),
        ("dgx_a100", 2, "25/8", None),
        ("dgx_a100", 4, "25/24", None),
        ("dgx_h100", 2, "25/4", None),
        ("dgx_h100", 4, "25/12", None),
        ("mi300x", 1, "64", None),
        ("mi250", 1, "75/16", 3),
        ("mi250", 2, "1", None),
    ],
)
def test_the_program_and_its_rounding_reach_the_best_rate(machine, nodes, rate, chunks):
    topology, rate = load_topology(machine, nodes), float(Fraction(rate))
    assert rate_on(topology) == pytest.approx(rate)
    result = synthesize("alltoall", topology, chunks=chunks)
    check_transfers(phases_of(result).copies, topology, "alltoall")
    assert (result.method, result.algbw) == ("flow", pytest.approx(rate * topology.ranks))


def test_the_best_rate_of_two_boxes():
    assert rate_on(two_boxes()) == pytest.approx(1 / 4)


@pytest.mark.parametrize("topology", [dgx1(), torus(3, 4)], ids=str)
def test_symmetry_costs_no_bandwidth(topology):
    assert rate_on(topology) == pytest.approx(rate_on(topology, symmetric=False))


@settings(max_examples=20)
@given(connected_topologies())
def test_peeled_paths_carry_each_whole_block_within_the_links(topology):
    symmetry = no_symmetry(problem_on(topology, "alltoall").network)
    rate, flow = best_flow(symmetry, Deadline())
    shares, load = decompose_flow(symmetry, flow, Deadline()), {}
    assert len(shares) == topology.ranks * (topology.ranks - 1)
    for ends, paths in shares.items():
        assert sum(paths.values()) == pytest.approx(1, abs=1e-4)
        for path, share in paths.items():
            assert (path[0], path[-1]) == ends
            for hop in pairwise(path):
                load[hop] = load.get(hop, 0) + share * rate
    assert max(used / (25 * topology.link(*hop)) for hop, used in load.items()) == pytest.approx(1)


def test_a_power_of_two_that_comes_near_is_chosen():
    result = synthesize("alltoall", dgx1())
    assert (result.chunks, result.algbw) == (2, pytest.approx(8 * 4 * 25 / 11))


def test_a_solver_that_runs_out_of_time_leaves_the_greedy_routes(monkeypatch):
    def too_slow(symmetry, deadline):
        deadline.cut_short = True
        raise OutOfTime

    monkeypatch.setattr(alltoall, "best_flow", too_slow)
    result = synthesize("alltoall", dgx1(), time_limit=1000)
    assert (result.method, result.timed_out) == ("greedy", True)
    check_transfers(phases_of(result).copies, dgx1(), "alltoall")


def test_too_many_peers_are_reached_through_relays_at_no_cost_to_the_network():
    result = synthesize("alltoall", load_topology("mi300x", 9), target="rccl")
    assert (result.steps, result.gap) == (2, 0)
    assert compile_program(result.program(), target="rccl").target == "rccl"
