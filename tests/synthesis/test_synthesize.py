from collections import Counter
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from msl import MslError, Topology, compile_program, load_topology, mesh_2d, ring
from msl.backends import registry
from msl.backends.backend import Backend
from msl.backends.target import Target
from msl.lang.program import trace_of
from msl.synthesis import arguments, synthesize
from msl.synthesis.result import phases_of
from tests.synthesis.checks import check_transfers, connected_topologies
from tools.oracle.xml_interpreter import faults

COLLECTIVES = list(arguments.COPIES_OF)
TARGETS = "msccl", "azure", "rccl"
DGX1 = load_topology("dgx1")


def algbw_of_trace(program, topology):
    """Link load, from what the program really moves."""
    moves, load = trace_of(program).moves, Counter()
    for src, dst, count in zip(moves.src_rank, moves.dst_rank, moves.count, strict=True):
        for edge in pairwise(topology.route(int(src), int(dst))):
            load[edge] += count / topology.graph.edges[edge]["bandwidth"]
    return program.collective.chunks_per_loop / max(load.values())


@settings(max_examples=80)
@given(connected_topologies(5), st.sampled_from(COLLECTIVES), st.data())
def test_any_result_compiles_and_has_the_score_that_it_reports(topology, collective, data):
    def one_of(*choices):
        return data.draw(st.sampled_from(choices))

    target, method = one_of(*TARGETS), one_of(None, "greedy", "exact")
    root = one_of(*range(topology.ranks)) if collective in ("broadcast", "reduce") else 0
    chunks = one_of(1, 2, 3) * (topology.ranks if collective == "allreduce" else 1)
    result = synthesize(
        collective, topology, target=target, method=method, chunks=chunks, root=root
    )
    program = result.program(instances=one_of(1, 2), inplace=one_of(True, False))
    compile_program(program, target=target)
    assert program.collective.chunk_factor == result.chunks == chunks
    assert result.algbw == pytest.approx(algbw_of_trace(program, topology))
    assert 0 <= result.gap < 1


@pytest.mark.parametrize("collective", COLLECTIVES)
@pytest.mark.parametrize(
    ("target", "inplace"), [("msccl", False), ("azure", True), ("rccl", False)]
)
def test_the_naive_interpreter_agrees_on_dgx1(collective, target, inplace):
    result = synthesize(collective, DGX1, target=target)
    assert result.gap < 0.05
    assert not faults(compile_program(result.program(inplace=inplace), target=target).xml, target)


@pytest.mark.parametrize(
    ("collective", "topology", "method"),
    [
        ("allgather", DGX1, "trees"),
        ("alltoall", DGX1, "flow"),
        ("allgather", mesh_2d(11, 11), "greedy"),
        ("broadcast", mesh_2d(17, 16), "trees"),
    ],
)
def test_the_method_suits_the_machine(collective, topology, method):
    assert synthesize(collective, topology).method == method


@pytest.mark.parametrize("method", ["trees", "greedy"])
@pytest.mark.parametrize("topology", [DGX1, load_topology("torus(3, 2)")], ids=str)
def test_the_default_chunks_divide_a_count_that_is_a_power_of_two(topology, method):
    result = synthesize("allgather", topology, method=method)
    assert result.chunks.bit_count() == 1 and result.gap < 0.05


def test_adjacent_chunks_move_as_one_range():
    result = synthesize("allgather", load_topology("mi300x"), chunks=4)
    assert trace_of(result.program()).moves.count.tolist() == [4] * 56


def test_many_addends_are_summed_in_parts_and_do_not_wait_for_each_other():
    result = synthesize("reduce_scatter", load_topology("mi300x"))
    moves = trace_of(result.program()).moves
    assert result.chunks == 8 and not (moves.reduces & moves.remote).any()
    assert moves.count[moves.reduces].tolist() == [1] * (8 * 7 * 8)


@pytest.mark.parametrize("method", ["trees", "greedy", "exact"])
def test_pcie_is_used_only_when_asked_for(method):
    def pairs(pcie):
        src, dst = phases_of(synthesize("allgather", DGX1, method=method, pcie=pcie)).endpoints()
        return zip(src.tolist(), dst.tolist(), strict=True)

    assert all(DGX1.is_fast(*pair) for pair in pairs(False))
    assert not all(DGX1.is_fast(*pair) for pair in pairs(True))


@pytest.mark.parametrize(
    ("collective", "nodes", "protocol"),
    [("broadcast", 1, "Simple"), ("reduce", 2, "LL128"), ("allgather", 2, "Simple")],
)
def test_the_default_protocol_cannot_hang(collective, nodes, protocol):
    program = synthesize(collective, load_topology("dgx_a100", nodes)).program()
    assert f'proto="{protocol}"' in compile_program(program).xml


@pytest.mark.parametrize(
    ("collective", "method"),
    [("allreduce", None), ("allgather", "greedy"), ("allgather", "exact"), ("alltoall", None)],
)
def test_with_no_time_left_there_is_still_a_result(collective, method):
    result = synthesize(collective, DGX1, method=method, time_limit=0)
    assert result.timed_out
    assert compile_program(result.program()).accepted_by


@pytest.mark.parametrize("collective", ["allreduce", "alltoall"])
def test_a_limit_that_is_not_reached_changes_nothing(collective):
    free, limited = (synthesize(collective, DGX1, time_limit=limit) for limit in (None, 1e6))
    assert not limited.timed_out
    assert compile_program(free.program()).xml == compile_program(limited.program()).xml


@pytest.mark.parametrize(
    ("collective", "topology", "options", "code"),
    [
        ("gather", DGX1, {}, "bad-argument"),
        ("allgather", 8, {}, "bad-argument"),
        ("allgather", ring(1), {}, "bad-argument"),
        ("allgather", DGX1, {"method": "flow"}, "bad-argument"),
        ("allgather", DGX1, {"method": "greedy", "steps": 3}, "bad-argument"),
        ("allgather", DGX1, {"steps": 3, "rounds": 2}, "bad-argument"),
        ("allgather", DGX1, {"chunks": 0}, "bad-argument"),
        ("allgather", DGX1, {"chunks": 10**9}, "limit"),
        ("allgather", DGX1, {"root": 1}, "bad-argument"),
        ("allgather", DGX1, {"time_limit": float("nan")}, "bad-argument"),
        ("allgather", DGX1, {"target": "nccl"}, "bad-argument"),
        ("allreduce", DGX1, {"chunks": 3}, "bad-argument"),
        ("allreduce", DGX1, {"steps": 5}, "bad-argument"),
        ("broadcast", DGX1, {"root": 8}, "bad-rank"),
        ("reduce", Topology("one way", [[0, 0], [1, 0]]), {}, "no-link"),
    ],
)
def test_what_cannot_be_done_is_refused(collective, topology, options, code):
    with pytest.raises(MslError) as caught:
        synthesize(collective, topology, **options)
    assert caught.value.code == code


@pytest.fixture
def unlimited_target(monkeypatch):
    """The name of a registered target that has no limits and no hazards."""
    target = Target(name="unlimited", library="none")
    members = dict.fromkeys(Backend.__abstractmethods__) | {"targets": {target.name: target}}
    backend = type("OtherBackend", (Backend,), members)()
    monkeypatch.setattr(registry, "BACKENDS", (*registry.BACKENDS, backend))
    monkeypatch.setitem(registry.TARGETS, target.name, target)
    return target.name


@pytest.mark.parametrize(
    ("collective", "method"),
    [("allgather", "trees"), ("allgather", "greedy"), ("alltoall", "flow")],
)
def test_a_target_without_limits_gets_as_many_chunks_as_pay(unlimited_target, collective, method):
    result = synthesize(collective, DGX1, method=method, target=unlimited_target)
    check_transfers(phases_of(result).copies, DGX1, collective)
    assert result.chunks > 1
    assert result.algbw >= synthesize(collective, DGX1, method=method).algbw


def test_the_default_protocol_avoids_only_the_targets_own_hazards(unlimited_target):
    two_nodes = load_topology("fully_connected(2)", 2)
    for target, protocol in ("msccl", "LL128"), (unlimited_target, "Simple"):
        assert synthesize("broadcast", two_nodes, target=target).program().protocol == protocol


def test_a_machine_may_be_a_name_with_nodes():
    assert synthesize("broadcast", "dgx1", nodes=2, method="greedy").topology.ranks == 16
