import re

import pytest

from msl import (
    AllGather,
    AllReduce,
    AllToAll,
    Broadcast,
    Custom,
    Gather,
    MslError,
    ReduceScatter,
    SendRecv,
    chunk,
    compile_program,
    load_topology,
)
from msl.algorithms.allreduce_halving_doubling import allreduce_halving_doubling
from msl.algorithms.alltoall_direct import alltoall_direct
from msl.backends.msccl.compiler import scheduler
from msl.backends.msccl.compiler.sync import synchronize
from tests.support.building import (
    IN,
    OUT,
    TARGETS,
    codes,
    direct_alltoall,
    one_shot_allreduce,
    program,
    ring_allreduce,
    sound,
)
from tools.oracle.xml_interpreter import faults


def header(compiled):
    return dict(re.findall(r'(\w+)="([^"]*)"', compiled.xml.partition("\n")[0]))


def compile_error(built, **options):
    with pytest.raises(MslError) as caught:
        compile_program(built, **options)
    return caught.value


@pytest.mark.parametrize(("target", "written"), [("msccl", 4097), ("azure", 4096), ("rccl", 4096)])
def test_max_bytes_is_inclusive(target, written):
    compiled = compile_program(ring_allreduce(2), target=target, min_bytes=4096, max_bytes=4096)
    assert (header(compiled)["minBytes"], header(compiled)["maxBytes"]) == ("4096", str(written))


def test_a_range_that_no_call_can_match_is_refused():
    assert compile_error(ring_allreduce(8), min_bytes=9, max_bytes=15).code == "bad-size-range"


def reduce_scatter():
    with program(ReduceScatter(2, inplace=True)) as built:
        for rank in range(2):
            chunk(rank, IN, rank).reduce(chunk(1 - rank, IN, rank))
    return built


@pytest.mark.parametrize(
    ("build", "target", "accepted"),
    [
        (lambda: ring_allreduce(4), "msccl", ("msccl", "azure")),
        (lambda: ring_allreduce(4), "rccl", TARGETS),
        (lambda: ring_allreduce(40), "msccl", ("msccl",)),
        (reduce_scatter, "msccl", ("msccl",)),
        (reduce_scatter, "rccl", ("azure", "rccl")),
    ],
)
def test_the_note_says_which_runtimes_accept_the_file(build, target, accepted):
    compiled = compile_program(build(), target=target)
    assert compiled.accepted_by == accepted
    assert f"accepted by: {', '.join(accepted)}" in compiled.note
    assert tuple(name for name in TARGETS if not faults(compiled.xml, name, runs=1)) == accepted


def direct_broadcast():
    with program(Broadcast(3), protocol="LL") as built:
        for rank in range(3):
            chunk(0, IN, 0).copy(rank, OUT)
    return built


@pytest.mark.parametrize(
    ("build", "target", "options", "inplace"),
    [
        (direct_broadcast, "azure", {}, "1"),
        (direct_broadcast, "rccl", {}, "1"),
        (direct_broadcast, "rccl", {"one_placement": True}, "0"),
        (direct_broadcast, "msccl", {}, "0"),
        (lambda: direct_alltoall(3), "rccl", {}, "0"),
    ],
)
def test_a_program_that_is_right_in_both_placements_says_so(build, target, options, inplace):
    attributes = header(sound(build(), target, **options)[0])
    assert (attributes["inplace"], attributes["outofplace"]) == (inplace, "1")


def test_rccl_gets_plain_steps_and_one_temporary_for_a_ring():
    compiled, figures = sound(ring_allreduce(8), "rccl")
    assert set(figures.step_types) <= {"s", "r", "re", "nop"}
    assert set(re.findall(r's_chunks="(\d+)"', compiled.xml)) == {"1"}
    assert figures.chain_hops == 14


def test_a_reduce_is_no_barrier_if_the_loader_fuses_it_with_one_that_reads_the_source():
    with program(AllGather(2, 2, inplace=True), protocol="LL") as built:
        saved = chunk(0, IN, 0).copy(0, "saved", sendtb=0)
        total = chunk(0, IN, 1).copy(0, "total", sendtb=0)
        chunk(0, IN, 0).copy(1, sendtb=0)
        total = total.reduce(chunk(0, IN, 1), sendtb=0).reduce(chunk(0, IN, 0), sendtb=0)
        total.copy(0, IN, 0, sendtb=0)
        saved.copy(0, IN, 0)
        chunk(0, IN, 1).copy(1)
        chunk(1, IN, 0, 2).copy(0)
    assert sound(built, "rccl")[0].target == "rccl"


def test_an_ll_send_on_rccl_is_fenced_before_its_source_is_overwritten():
    built = one_shot_allreduce(3, "LL")
    for_azure = compile_program(built, target="azure")
    assert faults(for_azure.xml, "rccl", ll_send_rule=True) == {"race"}
    assert "rccl" not in for_azure.accepted_by
    sound(built, "rccl")


def test_a_send_whose_overwrite_follows_from_its_receive_needs_no_fence():
    assert "cpy" not in sound(ring_allreduce(4, protocol="LL"), "rccl")[1].step_types


@pytest.mark.parametrize("target", TARGETS)
def test_counts_above_71_are_split(target):
    with program(AllGather(2, 150, inplace=True)) as built:
        for rank in range(2):
            chunk(rank, IN, 0, 150).copy(1 - rank)
    assert set(re.findall(r'cnt="(\d+)"', sound(built, target)[0].xml)) == {"71", "8"}


@pytest.mark.parametrize("target", ["azure", "rccl"])
@pytest.mark.parametrize("hints", [None, {"sendtb": 0, "recvtb": 0}])
def test_long_threadblocks_are_spread(target, hints):
    compiled, figures = sound(ring_allreduce(36, hints=hints), target)
    assert figures.max_steps_per_threadblock <= 64
    assert figures.chain_hops == 70
    assert codes(compiled) == (["hints-ignored"] if hints else [])


def test_threadblocks_are_joined_when_there_are_too_many():
    _, figures = sound(direct_alltoall(10, factor=4, instances=7), "rccl")
    assert figures.max_threadblocks_per_rank == 63


def test_threadblocks_are_joined_to_be_resident_where_that_is_gentle():
    compiled, figures = sound(direct_alltoall(8, instances=8))
    assert (codes(compiled), figures.max_threadblocks_per_rank, figures.chain_hops) == ([], 104, 1)


def test_residency_follows_the_machine():
    def peak_threadblocks(machine):
        built = alltoall_direct(instances=9, topology=load_topology(machine))
        return sound(built)[1].max_threadblocks_per_rank

    assert [peak_threadblocks(name) for name in ("dgx1", "dgx_a100", "dgx_h100")] == [72, 108, 126]


def test_residency_is_not_bought_by_taking_turns():
    compiled, figures = sound(direct_alltoall(8, factor=3, instances=8))
    assert (codes(compiled), figures.chain_hops) == (["resident-threadblocks"], 1)


def test_joining_prefers_lanes_that_are_busy_at_different_times():
    assert sound(allreduce_halving_doubling(16, instances=12), "rccl")[1].chain_hops == 8


def test_serving_both_placements_adds_waits_but_no_steps():
    with program(AllGather(6)) as built:
        for rank in range(6):
            for peer in range(rank + 1, rank + 7):
                chunk(rank, IN, 0).copy(peer % 6, OUT, rank)
    compiled, figures = sound(built, "azure")
    assert header(compiled)["inplace"] == "1"
    assert figures.steps == sound(built, "azure", one_placement=True)[1].steps


def gather_through_scratch(ranks, instances):
    with program(AllGather(ranks), instances) as built:
        for rank in range(ranks):
            chunk(rank, IN, 0).copy(0, "all", rank, recvtb=rank)
        for rank in range(ranks):
            chunk(0, "all", 0, ranks).copy(rank, OUT, 0, sendtb=ranks + rank)
    return built


def test_awaited_threadblocks_take_the_low_ids():
    compiled, figures = sound(gather_through_scratch(8, 13))
    assert figures.max_threadblocks_per_rank > 128
    assert max(map(int, re.findall(r'depid="(\d+)"', compiled.xml))) <= 127
    assert codes(compiled) == ["resident-threadblocks"]


def test_instances_that_would_split_into_too_many_steps_are_scheduled_together():
    with program(AllGather(24, inplace=True), instances=8) as built:
        for rank in range(1, 24):
            chunk(rank, IN, 0).copy(0)
        for rank in range(1, 24):
            chunk(0, OUT, 0, 24).copy(rank)
    compiled, figures = sound(built)
    assert "instances-joined" in codes(compiled)
    assert figures.nchunksperloop == 24 * 8


def test_more_than_32_peers_take_a_second_channel():
    with program(Gather(40, inplace=True)) as built:
        for rank in range(1, 40):
            chunk(rank, IN, 0).copy(0)
    assert sound(built, "rccl")[1].channels == 2


def test_a_step_with_more_waits_than_a_threadblock_holds_still_fits():
    with program(AllGather(71)) as built:
        for rank in range(71):
            chunk(rank, IN, 0).copy(0, "all", rank)
        c = chunk(0, "all", 0, 71)
        for rank in range(71):
            c = c.copy(rank, OUT, 0)
    compiled, figures = sound(built, "azure")
    assert figures.max_steps_per_threadblock <= 64
    assert "serialized" in codes(compiled)


def test_channel_hints_beyond_the_budget_are_renumbered():
    compiled, figures = sound(ring_allreduce(3, instances=4, hints={"ch": 20}))
    assert (codes(compiled), figures.channels) == (["channels-renumbered"], 4)


@pytest.mark.parametrize(
    ("build", "target", "words"),
    [
        (
            lambda: direct_alltoall(66),
            "rccl",
            ["rank 0 needs at least 65 threadblocks", "allows 64", "alltoall_three_step"],
        ),
        (
            lambda: ring_allreduce(8, instances=300),
            "msccl",
            ["needs at least 4,230 ", "allows 4,086", "at most 272 instances"],
        ),
        (
            lambda: direct_alltoall(2, factor=1500, reverse=True),
            "msccl",
            ["rank 0 needs", "4,095 XML elements", "wider ranges"],
        ),
    ],
)
def test_an_error_names_the_limit_the_figure_and_the_remedy(build, target, words):
    error = compile_error(build(), target=target)
    assert error.code == "limit"
    assert [word for word in words if word not in str(error)] == []


def test_a_custom_collective_is_refused_where_none_loads():
    with program(Custom([1, 0], [[], [(0, 0), (0, 0)]])) as built:
        chunk(0, IN, 0).copy(1, OUT, 0).copy(1, OUT, 1)
    assert compile_error(built, target="azure").code == "unsupported"


def test_a_send_has_one_file_for_each_side():
    with program(SendRecv(3, pairs=[(2, 0)])) as built:
        chunk(2, IN, 0).copy(0, OUT)
    for recv_side, coll in (False, "send"), (True, "recv"):
        compiled, _ = sound(built, "rccl", recv_side=recv_side, expected={(0, 0): [(2, 0)]})
        assert header(compiled)["coll"] == coll


@pytest.mark.parametrize(("target", "coll"), [("msccl", "custom"), ("azure", "alltoall")])
def test_an_in_place_alltoall_is_custom_where_the_runtime_has_no_such_call(target, coll):
    with program(AllToAll(2, inplace=True)) as built:
        saved = chunk(1, IN, 0).copy(0, "saved")
        chunk(0, IN, 1).copy(1, OUT, 0)
        saved.copy(0, OUT, 1)
    expected = {(rank, index): [(index, rank)] for rank in range(2) for index in range(2)}
    assert header(sound(built, target, expected=expected)[0])["coll"] == coll


def test_a_faulty_schedule_is_a_compiler_bug_and_gives_no_file(monkeypatch):
    def without_waits(*arguments):
        waits = synchronize(*arguments)
        return waits.replace(waiter=waits.waiter[:0], awaited=waits.awaited[:0])

    monkeypatch.setattr(scheduler, "synchronize", without_waits)
    error = compile_error(one_shot_allreduce(3))
    assert [diagnostic.code for diagnostic in error.diagnostics] == ["compiler-bug", "race"]


def test_one_rank_needs_no_transfer():
    with program(AllReduce(1, 3)) as built:
        chunk(0, IN, 0, 3).copy(0, OUT)
    assert sound(built, "rccl")[1].step_types == {"cpy": 1}
