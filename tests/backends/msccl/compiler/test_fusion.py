import re

import pytest

from msl import AllGather, AllReduce, Broadcast, Reduce, chunk
from tests.support.building import (
    IN,
    OUT,
    direct_alltoall,
    one_shot_allreduce,
    program,
    ring_allreduce,
    sound,
)


def test_a_ring_is_fully_fused_on_one_threadblock_without_waits():
    _, figures = sound(ring_allreduce(8))
    assert figures.step_types == {"s": 8, "rrs": 48, "rrcs": 8, "rcs": 48, "r": 8}
    assert (figures.threadblocks, figures.channels, figures.waits) == (8, 1, 0)
    assert figures.chain_steps == 15


def test_fuse_false_leaves_only_plain_steps():
    _, figures = sound(ring_allreduce(4, fuse=False))
    assert set(figures.step_types) - {"nop"} == {"s", "r", "rrc"}


def test_a_sum_that_is_read_again_is_stored():
    with program(AllReduce(3, inplace=True)) as built:
        total = chunk(1, IN, 0).reduce(chunk(0, IN, 0))
        own = chunk(2, IN, 0).copy(1, "own")
        chunk(2, IN, 0).reduce(total).copy(0)
        total.reduce(own)
    _, figures = sound(built)
    assert figures.step_types["rrcs"] == 2
    assert "rrs" not in figures.step_types


def test_a_forward_to_another_address_is_fused():
    with program(Broadcast(3), protocol="LL") as built:
        chunk(0, IN, 0).copy(0, OUT, 0)
        chunk(0, IN, 0).copy(1, OUT, 0).copy(2, "staging").copy(2, OUT, 0)
    assert sound(built)[1].step_types["rcs"] == 1


def test_a_chain_whose_last_hop_must_wait_is_delayed_rather_than_unfused():
    with program(Reduce(7, inplace=True), protocol="LL") as built:
        for branch in (6, 5, 4, 3, 0), (2, 1, 0):
            c = chunk(branch[0], IN, 0)
            for rank in branch[1:]:
                c = chunk(rank, IN, 0).reduce(c)
    assert sound(built)[1].step_types == {"s": 2, "rrs": 4, "rrc": 2}


def test_waits_that_others_imply_are_dropped():
    with program(AllGather(8, inplace=True)) as built:
        for width in 1, 2, 4:
            for rank in range(8):
                chunk(rank, OUT, rank // width * width, width).copy(
                    rank ^ width, sendtb=width, recvtb=width
                )
    _, figures = sound(built, every_size=False)
    assert figures.waits == 16  # the last round waits only for the second, which implies the first
    assert "nop" not in figures.step_types


def fused_runs(xml):
    """The lengths of the runs of `re` that the loader will fuse on rank 0."""
    runs, joinable = [], False
    for kind, wait, publishes in re.findall(
        r'type="(\w+)".* depid="(-?\d+)".* hasdep="(\d)"', xml.partition("</gpu>")[0]
    ):
        if kind == "re" and joinable and wait == "-1":
            runs[-1] += 1
        elif kind == "re":
            runs.append(1)
        joinable = kind == "re" and publishes == "0"
    return runs


def test_reduces_into_one_chunk_become_one_run():
    assert fused_runs(sound(one_shot_allreduce(8))[0].xml) == [7]


def test_without_chaining_each_reduce_keeps_its_own_wait():
    assert len(fused_runs(sound(one_shot_allreduce(8, chain_reduces=False))[0].xml)) > 1


@pytest.mark.parametrize("chain_reduces", [True, False])
def test_runs_are_cut_at_the_safe_length(chain_reduces):
    with program(AllReduce(2, 40, inplace=True), chain_reduces=chain_reduces) as built:
        received = [chunk(rank, IN, 0, 40).copy(1 - rank, "received") for rank in range(2)]
        for theirs in received:
            spare = chunk(theirs.rank, IN, 0).copy(theirs.rank, "spare")
            for part in theirs.split(40):
                spare.reduce(part, sendtb=0)
            chunk(theirs.rank, IN, 0, 40).reduce(theirs)
    runs = fused_runs(sound(built)[0].xml)
    assert max(runs) == 15
    assert sum(runs) == 41


def test_reduces_of_unequal_counts_are_kept_from_fusing():
    with program(AllReduce(2, 2, inplace=True)) as built:
        for theirs in [chunk(rank, IN, 0, 2).copy(1 - rank, "received") for rank in range(2)]:
            spare = chunk(theirs.rank, IN, 0, 2).copy(theirs.rank, "spare")
            spare.reduce(theirs, sendtb=0).split(2)[0].reduce(theirs.split(2)[1], sendtb=0)
            chunk(theirs.rank, IN, 0, 2).reduce(theirs)
    flags = re.findall(r'type="re".* dstbuf="s".* cnt="2".* hasdep="(\d)"', sound(built)[0].xml)
    assert flags == ["1", "1"]


def test_a_reduce_that_reads_its_own_target_in_place_stays_out_of_a_run():
    with program(AllReduce(1, 3)) as built:
        saved = chunk(0, IN, 0).copy(0, "saved")
        chunk(0, IN, 0).copy(0, OUT).reduce(chunk(0, IN, 1)).reduce(chunk(0, IN, 0))
        saved.copy(0, OUT, 0)
        chunk(0, IN, 1, 2).copy(0, OUT)
    xml = sound(built, "azure")[0].xml
    assert 'inplace="1" outofplace="1"' in xml
    assert fused_runs(xml) == [1, 1]


def test_adjacent_transfers_are_merged():
    _, figures = sound(direct_alltoall(4, factor=10))
    assert figures.step_types == {"s": 12, "r": 12, "cpy": 4}


def test_a_pipeline_is_not_merged():
    with program(Broadcast(4, 6, inplace=True), protocol="LL") as built:
        for index in range(6):
            chunk(0, IN, index).copy(1).copy(2).copy(3)
    assert sound(built)[1].step_types == {"s": 6, "rcs": 12, "r": 6}
