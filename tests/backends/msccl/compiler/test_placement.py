import re

import pytest

from msl import AllGather, AllReduce, AllToAll, Custom, MslError, chunk, compile_program
from msl.algorithms.alltoall_two_step import alltoall_two_step
from tests.support.building import (
    IN,
    OUT,
    codes,
    direct_alltoall,
    hierarchical_allreduce,
    program,
    ring_allreduce,
    sound,
)


def test_transfers_to_different_peers_run_in_parallel_on_one_channel():
    _, figures = sound(direct_alltoall(8))
    assert (figures.channels, figures.max_threadblocks_per_rank, figures.chain_hops) == (1, 14, 1)


def test_a_hierarchy_stays_fused_in_few_enough_channels_for_four_instances():
    _, one = sound(hierarchical_allreduce(8, 1))
    _, four = sound(hierarchical_allreduce(8, 4))
    assert one.channels <= 8
    assert one.steps == 528
    assert four.steps == 4 * one.steps


def test_with_many_instances_fusion_gives_way_to_the_channel_budget():
    assert sound(hierarchical_allreduce(4, 16))[1].channels <= 32


def test_labels_and_channels_are_kept():
    compiled, figures = sound(ring_allreduce(4, hints={"sendtb": 7, "recvtb": 7, "ch": 5}))
    assert set(re.findall(r'<tb id="(\d+)".* chan="(\d+)"', compiled.xml)) == {("0", "5")}
    assert figures.waits == 0
    assert codes(compiled) == []


def test_a_transfer_without_a_channel_stays_on_its_threadblocks():
    with program(AllGather(2, 2, inplace=True)) as built:
        for rank in range(2):
            chunk(rank, IN, 0).copy(1 - rank, sendtb=0, recvtb=1, ch=3)
            chunk(rank, IN, 1).copy(1 - rank, sendtb=0, recvtb=1)
    assert set(re.findall(r'chan="(\d+)"', sound(built)[0].xml)) == {"3"}


@pytest.mark.parametrize("second", [(1, 1), (1, 0), (0, 1)])
def test_two_threadblocks_on_one_connection_are_moved_apart(second):
    with program(AllGather(2, 2, inplace=True)) as built:
        chunk(0, IN, 0).copy(1, sendtb=0, recvtb=0, ch=0)
        chunk(0, IN, 1).copy(1, sendtb=second[0], recvtb=second[1], ch=0)
        chunk(1, IN, 0, 2).copy(0)
    compiled, figures = sound(built)
    assert codes(compiled) == ["shared-connection"]
    assert figures.channels == 2


@pytest.mark.parametrize(
    ("hints", "words"),
    [
        (({"sendtb": 0}, {"sendtb": 0}), "sends to rank 2, but already sends to rank 1"),
        (({"recvtb": 4, "ch": 0}, {"ch": 1}), "uses channel 1, but already uses channel 0"),
    ],
)
def test_a_threadblock_has_one_peer_and_one_channel(hints, words):
    with program(AllGather(3, inplace=True)) as built:
        chunk(0, IN, 0).copy(1, **hints[0])
        chunk(0, IN, 0).copy(2, **hints[1] if "sendtb" in hints[1] else {})
        chunk(1, IN, 0).copy(0, sendtb=4, ch=1).copy(2)
        chunk(2, IN, 0).copy(0).copy(1)
    with pytest.raises(MslError, match=words) as caught:
        compile_program(built)
    assert caught.value.code == "threadblock-conflict"


@pytest.mark.parametrize("instances", [1, 2, 3, 5])
def test_instances_keep_ranges_inside_a_block_whole(instances):
    _, figures = sound(direct_alltoall(3, factor=4, instances=instances))
    assert figures.steps == 15 * instances
    assert figures.nchunksperloop == 12 * instances
    assert figures.channels == instances


@pytest.mark.parametrize("instances", [2, 3])
def test_instances_split_a_range_that_spans_blocks(instances):
    with program(AllGather(4, 2, inplace=True), instances) as built:
        for width in 1, 2:
            for rank in range(4):
                chunk(rank, OUT, rank // width * width * 2, width * 2).copy(rank ^ width)
    _, figures = sound(built)
    assert figures.chunks_sent == (6 * instances,) * 4


def test_a_custom_collective_is_cut_only_where_its_data_parts():
    outputs = [[], [(0, index) for index in [*range(1, 8), 0]]]
    with program(Custom([8, 0], outputs), instances=3) as built:
        chunk(0, IN, 0, 8).copy(1, "all", sendtb=0)
        chunk(1, "all", 1, 7).copy(1, OUT, 0)
        chunk(1, "all", 0).copy(1, OUT, 7)
    expected = {(1, index): [(0, (index + 3) % 24)] for index in range(24)}
    assert sound(built, expected=expected)[1].step_types == {"s": 6, "r": 6, "cpy": 6}


def test_instances_keep_the_wide_messages_of_a_two_step_alltoall():
    compiled, figures = sound(alltoall_two_step(nodes=3, gpus_per_node=4, instances=2))
    assert compiled.xml.count('cnt="4"') == 2 * 2 * 2 * 12
    assert (codes(compiled), figures.channels) == ([], 2)


def test_shifted_overlaps_share_their_scratch():
    with program(AllToAll(1, 5)) as built:
        chunk(0, IN, 0, 5).copy(0, "shifting")
        for _ in range(20):
            chunk(0, "shifting", 0, 4).copy(0, "shifting", 1)
        chunk(0, IN, 0, 5).copy(0, OUT)
    assert 's_chunks="9"' in sound(built)[0].xml


def test_an_idle_rank_gets_one_empty_threadblock():
    with program(AllReduce(1, inplace=True), instances=3) as built:
        pass
    _, figures = sound(built)
    assert (figures.threadblocks, figures.steps) == (1, 0)


def test_holes_in_scratch_take_no_memory():
    with program(AllToAll(1)) as built:
        chunk(0, IN, 0).copy(0, "far", 30000).copy(0, OUT, 0)
    assert 's_chunks="1"' in sound(built)[0].xml
