"""Programs that msccl-tools compiles wrongly, checked here by the independent interpreter."""

from itertools import permutations, product

import pytest

from msl.compat.collectives import AllGather, AllReduce, AllToAll, ReduceScatter, SendRecv
from msl.compat.program import XML, Check, ThreadblockPolicy, ir_to_xml
from msl.compat.ready_made import allreduce_ring_inplace
from msl.diagnostics import MslError
from msl.pipeline import compile_program
from tests.compat.support import IN, OUT, at, blamed_line, program_for, step_types
from tools.oracle.xml_interpreter import faults

MANUAL = ThreadblockPolicy.manual


def test_every_way_of_asking_gives_the_same_text(capsys: pytest.CaptureFixture[str]) -> None:
    with program_for(AllReduce(4, 4, True), instances=2) as program:
        allreduce_ring_inplace(4)
        XML()
    printed = capsys.readouterr().out
    assert printed == program.generate_xml() == ir_to_xml(program.lower())
    assert faults(printed) == set()
    with pytest.raises(MslError, match="does not provide"):
        len(program.lower().gpus)


def test_a_wrong_program_prints_no_xml(capsys: pytest.CaptureFixture[str]) -> None:
    with pytest.raises(MslError, match="wrong-result"), program_for(AllReduce(2, 1, True)):
        XML()
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("fusion", [False, True])
def test_instr_fusion_decides_whether_steps_fuse(fusion: bool) -> None:
    with program_for(AllReduce(4, 4, True), instr_fusion=fusion) as program:
        allreduce_ring_inplace(4)
    assert bool(step_types(program.generate_xml()) & {"rcs", "rrs", "rrcs"}) == fusion


def test_a_remote_reduce_between_different_addresses_sums_the_right_chunks() -> None:
    with program_for(ReduceScatter(2, 1, False)) as program:
        for rank in range(2):
            at(rank, IN, rank).copy(rank, OUT, 0).reduce(at(1 - rank, IN, rank))
    assert faults(program.generate_xml()) == set()


def test_an_in_place_alltoall_does_not_race() -> None:
    with program_for(AllToAll(2, 1, True)) as program:
        saved = at(1, IN, 0).copy(1, "saved")
        at(0, IN, 1).copy(1, OUT, 0)
        saved.copy(0, OUT, 1)
        assert Check()
    assert faults(compile_program(program, target="azure").xml, "azure") == set()


@pytest.mark.parametrize("interleaved", [False, True])
def test_instances_are_right_for_ranges_of_mixed_sizes(interleaved: bool) -> None:
    with program_for(AllGather(2, 2, True), 3, interleaved_replication=interleaved) as program:
        at(0, IN, 0, 2).copy(0, "spare", 0)
        for index in range(2):
            at(0, "spare", index).copy(1, OUT, index)
        at(1, IN, 0, 2).copy(0)
    assert faults(program.generate_xml()) == set()


def test_two_threadblocks_on_one_connection_keep_their_data_apart() -> None:
    with program_for(AllGather(2, 2, True), threadblock_policy=MANUAL) as program:
        for rank, index in product(range(2), repeat=2):
            at(rank, IN, index).copy(1 - rank, sendtb=index, recvtb=2 + index)
    assert faults(program.generate_xml()) == set()


def test_a_step_without_a_channel_leaves_its_threadblocks_channel_alone() -> None:
    with program_for(AllGather(2, 1, False), threadblock_policy=MANUAL) as program:
        for rank in range(2):
            at(rank, IN, 0).copy(1 - rank, OUT, rank, sendtb=0, recvtb=1, ch=1)
            at(rank, IN, 0).copy(rank, OUT, rank, sendtb=0)
    assert faults(program.generate_xml()) == set()


@pytest.mark.parametrize("policy", ThreadblockPolicy)
def test_contradictory_labels_are_an_error_only_when_they_place(policy: ThreadblockPolicy) -> None:
    with program_for(AllGather(3, 1, True), threadblock_policy=policy) as program:
        for src, dst in permutations(range(3), 2):
            at(src, IN, 0).copy(dst, sendtb=7, recvtb=src)
    if policy is MANUAL:
        with pytest.raises(MslError) as caught:
            program.generate_xml()
        assert "sendtb=7" in blamed_line(caught.value)
    else:
        assert faults(program.generate_xml()) == set()


def test_a_runtime_limit_is_an_error() -> None:
    with program_for(AllReduce(2, 2, True), instances=3000) as program:
        allreduce_ring_inplace(2)
    with pytest.raises(MslError, match="XML elements"):
        program.generate_xml()


def test_send_recv_exchanges_the_inputs() -> None:
    with program_for(SendRecv(2, 2, False)):
        at(0, IN, 0, 2).copy(1, OUT, 0)
        assert not Check()
        at(1, IN, 0, 2).copy(0, OUT, 0)
        assert Check()
