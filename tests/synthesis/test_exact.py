from dataclasses import replace
from itertools import product

import numpy as np
import pysolvers
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from msl import (
    MslError,
    Topology,
    compile_program,
    dgx1,
    hub_and_spoke,
    line,
    load_topology,
    mesh_2d,
    ring,
)
from msl.synthesis import exact, frontier, synthesize
from msl.synthesis.exact import min_rounds_per_chunk
from msl.synthesis.result import phases_of
from msl.synthesis.symmetry import Symmetry, no_symmetry
from tests.synthesis.checks import check_transfers, connected_topologies, problem_on, rounds_taken

DGX1 = dgx1()
SATISFIABLE = {
    "allgather": "223 637 122 233 334 435 536 344 455 566 677",
    "alltoall": "328 123 133",
    "broadcast": "222 633",
}
POINTS = [
    *((c, tuple(map(int, point))) for c, points in SATISFIABLE.items() for point in points.split()),
    ("broadcast", (12, 4, 4)),
]


def ask(collective, topology, point, **options):
    chunks, steps, rounds = point
    return synthesize(collective, topology, chunks=chunks, steps=steps, rounds=rounds, **options)


def error_of(*arguments, **options):
    with pytest.raises(MslError) as caught:
        ask(*arguments, **options)
    return caught.value


def figures(result):
    return result.chunks, result.steps, result.rounds


@pytest.mark.parametrize(("collective", "point"), POINTS, ids=str)
def test_each_satisfiable_point_of_dgx1_has_a_schedule(collective, point):
    result = ask(collective, DGX1, point)
    transfers = phases_of(result).copies
    check_transfers(transfers, DGX1, collective)
    assert transfers.chunks == point[0]
    assert transfers.steps == result.steps <= point[1]
    assert rounds_taken(transfers, DGX1) == result.rounds <= point[2]
    assert compile_program(result.program()).accepted_by


@pytest.mark.parametrize("point", [(8, 4, 4), (16, 4, 6), (48, 6, 14)], ids=str)
def test_an_allreduce_counts_both_halves(point):
    result = ask("allreduce", DGX1, point)
    assert figures(result) == point
    assert f'nchunksperloop="{point[0]}"' in compile_program(result.program()).xml


@pytest.mark.parametrize(
    ("collective", "point"),
    [
        *(("allgather", point) for point in [(2, 2, 2), (3, 2, 4), (4, 2, 5), (5, 2, 7)]),
        ("alltoall", (1, 2, 2)),
        ("broadcast", (1, 1, 9)),
        ("reduce_scatter", (3, 2, 4)),
    ],
    ids=str,
)
def test_each_unsatisfiable_point_of_dgx1_is_proved_so(collective, point):
    assert error_of(collective, DGX1, point).code == "impossible"


def test_running_out_of_time_is_not_a_proof():
    assert error_of("allgather", DGX1, (6, 3, 7), time_limit=0).code == "out-of-time"


def test_the_time_limit_stops_a_solver_that_is_running(monkeypatch):
    slices = []
    problem = replace(problem_on(load_topology("mi250")), advance=slices.append)
    monkeypatch.setattr(
        type(problem.deadline), "seconds_left", property(lambda _: float(len(slices) < 2))
    )
    with pytest.raises(MslError, match="out-of-time"):
        exact.ExactSolver(problem).solve(3, 7, 7)
    assert len(slices) == 2


def test_an_interrupt_that_the_solver_caught_is_an_interrupt_again(monkeypatch):
    def interrupted(*_):
        raise pysolvers.error("Caught keyboard interrupt")

    monkeypatch.setattr("pysat.solvers.Solver.solve_limited", interrupted)
    with pytest.raises(KeyboardInterrupt):
        ask("allgather", DGX1, (2, 2, 3))


def test_no_schedule_with_the_symmetry_proves_nothing():
    problem = problem_on(ring(4))
    solver = exact.ExactSolver(problem)
    false = Symmetry(problem.network, solver.symmetries[0].images)
    weights, typical = false.wires
    vars(false)["wires"] = weights * 100, typical
    solver.symmetries = [false, solver.symmetries[-1]]
    assert rounds_taken(solver.solve(2, 2, 3), ring(4)) == 3


def test_a_schedule_with_fewer_steps_is_not_called_impossible():
    topology = Topology("uneven", [[0, 1.5, 1], [1.5, 0, 0], [1.5, 0, 0]])
    assert figures(ask("broadcast", topology, (3, 2, 2))) == (3, 1, 2)


@settings(max_examples=25)
@given(connected_topologies(4, widths=(0, 1, 1.5, 2.5)), st.sampled_from(list(SATISFIABLE)))
def test_allowing_more_steps_never_loses_a_schedule(topology, kind):
    least = synthesize(kind, topology, method="exact", chunks=3)
    result = ask(kind, topology, (3, least.rounds, least.rounds))
    check_transfers(phases_of(result).copies, topology, kind)
    assert result.rounds <= least.rounds


def test_impossible_says_what_the_proof_covers():
    lopsided = Topology("lopsided", [[0, 1, 1], [3, 0, 0], [3, 0, 0]])
    assert figures(synthesize("allreduce", lopsided, chunks=9, steps=4)) == (9, 4, 10)
    message = str(error_of("allreduce", lopsided, (9, 4, 10)))
    assert "two equal halves" in message and "without --rounds" in message
    assert "--pcie" not in message
    machine = load_topology("dgx1")
    assert "--pcie" in str(error_of("allgather", machine, (1, 1, 7)))
    assert ask("allgather", machine, (1, 1, 99), pcie=True).steps == 1
    with pytest.raises(MslError, match="no allgather on DGX1 has 1 step"):
        frontier("allgather", machine, steps=1)


def test_a_switch_port_is_shared_by_all_peers():
    assert error_of("allgather", hub_and_spoke(4), (1, 1, 2)).code == "impossible"
    assert error_of("broadcast", hub_and_spoke(4), (1, 1, 2)).code == "impossible"
    assert figures(ask("broadcast", hub_and_spoke(4), (1, 2, 2))) == (1, 2, 2)


def test_a_nic_is_shared_by_its_gpus():
    topology = load_topology("dgx1", 2)
    result = ask("alltoall", topology, (1, 2, 18))
    check_transfers(phases_of(result).copies, topology, "alltoall")
    assert 16 <= rounds_taken(phases_of(result).copies, topology, unit=12.5) == result.rounds <= 18
    assert error_of("alltoall", topology, (1, 2, 15)).code == "impossible"


@pytest.mark.parametrize(
    ("kind", "steps", "cost"),
    [("allgather", 2, 3 / 2), ("allgather", 3, 7 / 6), ("alltoall", 2, 8 / 3)],
)
def test_the_relaxation_meets_the_frontier_of_dgx1(kind, steps, cost):
    problem = problem_on(DGX1, kind)
    for symmetry in exact.ExactSolver(problem).symmetries:
        assert symmetry.keeps_wires
        assert cost - 1e-3 < min_rounds_per_chunk(problem, symmetry, steps) < cost


@settings(max_examples=15)
@given(connected_topologies(4), st.sampled_from(["allgather", "alltoall", "broadcast"]))
def test_the_relaxation_refutes_no_real_schedule(topology, kind):
    result = synthesize(kind, topology, chunks=2, steps=3)
    problem = problem_on(topology, kind)
    least = min_rounds_per_chunk(problem, no_symmetry(problem.network), result.steps)
    assert 0 < 2 * least <= result.rounds


def test_a_false_symmetry_is_not_trusted_with_a_proof():
    network = problem_on(load_topology("dgx1", 2)).network
    assert Symmetry(network, np.arange(16)[None] ^ 8).keeps_wires
    assert not Symmetry(network, np.arange(16)[None] ^ 2).keeps_wires


@pytest.mark.parametrize(
    ("given_figures", "found"),
    [
        ({}, (1, 2, 2)),
        ({"steps": 5}, (1, 2, 2)),
        ({"chunks": 2, "steps": 12}, (2, 3, 3)),
        ({"chunks": 3, "steps": 2}, (3, 2, 5)),
        ({"chunks": 6, "rounds": 7}, (6, 3, 7)),
    ],
)
def test_a_figure_that_is_left_out_is_made_least(given_figures, found):
    assert figures(synthesize("allgather", DGX1, method="exact", **given_figures)) == found


def test_a_model_too_large_is_refused():
    assert error_of("alltoall", mesh_2d(6, 6), (4, 12, 220)).code == "limit"


@pytest.mark.parametrize(
    ("collective", "points"),
    [
        ("allgather", [(2, 2, 3), (6, 3, 7)]),
        ("allreduce", [(16, 4, 6), (48, 6, 14)]),
        ("alltoall", [(3, 2, 8)]),
    ],
)
def test_the_frontier_of_dgx1(collective, points):
    found = frontier(collective, DGX1)
    assert list(map(figures, found.points)) == points
    assert found.proved and not found.timed_out
    assert found.points[-1].gap == 0


def test_bundles_of_cables_do_not_multiply_the_frontier_s_chunks():
    assert list(map(figures, frontier("allgather", load_topology("dgx_a100")).points)) == [
        (1, 1, 1)
    ]


def test_a_frontier_that_is_cut_short_says_so():
    found = frontier("allgather", DGX1, time_limit=0)
    assert found.timed_out and not found.proved
    check_transfers(phases_of(found.points[0]).copies, DGX1, "allgather")


def can_broadcast(topology, chunks, steps):
    """Tries every choice for every link, with one round to a step and links of width 1."""
    ranks = range(topology.ranks)
    links = [(a, b) for a, b in product(ranks, ranks) if topology.link(a, b)]
    states = {frozenset((0, chunk) for chunk in range(chunks))}
    for _ in range(steps):
        states = {
            held.union(*sent)
            for held in states
            for sent in product(
                *(
                    [{(b, c)} for r, c in held if r == a and (b, c) not in held] or [set()]
                    for a, b in links
                )
            )
        }
    return any(len(held) == chunks * topology.ranks for held in states)


@settings(max_examples=40)
@given(connected_topologies(4, widths=(0, 1)), st.integers(1, 3), st.integers(1, 4))
def test_the_solver_agrees_with_trying_everything(topology, chunks, steps):
    if can_broadcast(topology, chunks, steps):
        transfers = phases_of(ask("broadcast", topology, (chunks, steps, steps))).copies
        check_transfers(transfers, topology, "broadcast")
        assert rounds_taken(transfers, topology) <= steps
    else:
        assert error_of("broadcast", topology, (chunks, steps, steps)).code == "impossible"


@pytest.mark.parametrize(
    ("column", "value", "complaint"),
    [("step", 0, "sent too soon"), ("dst", 1, "received twice")],
)
def test_the_checker_of_transfers_can_fail(column, value, complaint):
    transfers = phases_of(ask("broadcast", line(3), (1, 2, 2))).copies
    with pytest.raises(AssertionError, match=complaint):
        check_transfers(
            replace(transfers, **{column: transfers.step * 0 + value}), line(3), "broadcast"
        )
