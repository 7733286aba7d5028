from dataclasses import replace
from itertools import product

import pytest

from msl import AllGather, AllToAll, chunk, fully_connected, load_topology
from msl.algorithms.alltoall_two_step import alltoall_two_step
from msl.backends.target import CompileOptions
from msl.ir.schedule import COPY, NOBODY
from msl.lang.program import trace_of
from msl.pipeline import compile_trace, executable_of
from msl.simulator import simulate
from tests.support.building import (
    IN,
    OUT,
    codes,
    hierarchical_allreduce,
    program,
    ring_allreduce,
    sound,
)


def time_of(compiled, topology, size=32 << 20):
    return simulate(compiled, topology, [size])[0].time_us


def test_spread_chains_take_more_channels_and_less_time_for_the_same_steps():
    (plain, few), (spread, many) = (sound(ring_allreduce(8, spread=s)) for s in (False, True))
    assert (few.channels, many.channels, many.steps) == (1, 8, few.steps)
    assert time_of(spread, "dgx_a100") < 0.6 * time_of(plain, "dgx_a100")


@pytest.mark.parametrize(("instances", "channels"), [(2, 16), (4, 24), (8, 24), (16, 32), (32, 32)])
def test_spreading_leaves_room_for_instances(instances, channels):
    _, figures = sound(ring_allreduce(8, instances=instances, spread=True))
    assert figures.channels == channels


def test_a_lone_instance_takes_more_channels_and_four_still_fit():
    alone, four = (
        sound(hierarchical_allreduce(8, instances, spread=True, protocol="LL"))
        for instances in (1, 4)
    )
    capped = sound(hierarchical_allreduce(8, 1, spread=True, protocol="LL"), max_channels=8)
    assert (alone[1].channels, four[1].channels, capped[1].channels) == (24, 32, 8)
    assert codes(four[0]) == []
    two_nodes = load_topology("dgx_a100", 2)
    assert time_of(alone[0], two_nodes) < 0.75 * time_of(capped[0], two_nodes)


@pytest.mark.parametrize(
    ("ranks", "protocol", "threadblocks"), [(6, "Simple", 11), (9, "Simple", 16), (9, "LL", 17)]
)
def test_a_local_copy_goes_apart_where_it_would_delay_a_receive(ranks, protocol, threadblocks):
    with program(AllToAll(ranks), protocol=protocol, spread=True) as built:
        for src, dst in product(range(ranks), repeat=2):
            chunk(src, IN, dst).copy(dst, OUT, src)
    assert sound(built)[1].max_threadblocks_per_rank == threadblocks


@pytest.mark.parametrize("protocol", ["Simple", "LL128"])
def test_the_busiest_threadblock_does_not_copy_what_it_sends(protocol):
    two_steps = alltoall_two_step(2, 4, protocol=protocol)
    trace = replace(trace_of(two_steps), spread=True)
    schedule = executable_of(compile_trace(trace, CompileOptions())).schedule
    copying = schedule.block_of_steps()[schedule.steps.type == COPY]
    blocks = schedule.blocks.take(copying)
    assert len(blocks) == 16
    assert {*blocks.send_peer, *blocks.recv_peer} == {NOBODY}


@pytest.mark.parametrize("protocol", ["Simple", "LL"])
def test_the_busiest_threadblock_does_not_copy_what_it_receives(protocol):
    with program(AllGather(2, 4), protocol=protocol, spread=True) as built:
        for rank in range(2):
            chunk(rank, IN, 0, 4).copy(rank, OUT, 4 * rank)
            arrived = chunk(rank, IN, 0, 4).copy(1 - rank, "arrived", 0)
            arrived.copy(1 - rank, OUT, 4 * rank)
    schedule = executable_of(sound(built)[0]).schedule
    copying = schedule.block_of_steps()[schedule.steps.type == COPY]
    assert schedule.blocks.recv_peer[copying].tolist() == [NOBODY] * 4


@pytest.mark.parametrize("ranks", [4, 12])
def test_the_copies_of_a_ring_do_not_open_a_threadblock_at_each_hop(ranks):
    with program(AllGather(ranks), protocol="LL", spread=True) as built:
        for first in range(ranks):
            c = chunk(first, IN, 0)
            c.copy(first, OUT, first)
            for hop in range(1, ranks):
                c = c.copy((first + hop) % ranks, "staged", first, ch=0)
                c.copy(c.rank, OUT, first)
    assert sound(built)[1].max_threadblocks_per_rank == 3


@pytest.mark.parametrize(("protocol", "channels"), [("Simple", 16), ("LL128", 24), ("LL", 32)])
def test_a_lone_instance_takes_more_channels_the_smaller_its_pieces(protocol, channels):
    built = hierarchical_allreduce(16, 1, spread=True, protocol=protocol)
    assert sound(built)[1].channels == channels


def test_chains_of_one_level_part_without_a_further_channel():
    two_nodes = load_topology("dgx_a100", 2)
    plain, spread = (
        sound(hierarchical_allreduce(8, 1, spread=s), max_channels=8) for s in (False, True)
    )
    assert spread[1].channels == plain[1].channels == 8
    assert time_of(spread[0], two_nodes) < 0.9 * time_of(plain[0], two_nodes)


def test_a_hint_is_not_overruled():
    _, figures = sound(ring_allreduce(8, hints={"ch": 0}, spread=True))
    assert figures.channels == 1


def test_a_first_local_copy_runs_ahead_in_a_threadblock_of_its_own():
    def allgather(spread):
        with program(AllGather(2), spread=spread) as built:
            for rank in range(2):
                chunk(rank, IN, 0).copy(rank, OUT, rank).copy(1 - rank, OUT, rank)
        return sound(built)[0]

    pair = fully_connected(2)
    assert time_of(allgather(True), pair) < 0.8 * time_of(allgather(False), pair)


def test_a_transfer_that_is_passed_on_goes_before_one_that_is_not():
    with program(AllToAll(3), fuse=False) as built:
        for src in range(3):
            for dst in range(3):
                c = chunk(src, IN, dst)
                (c.copy(1, "relay") if (src, dst) == (0, 2) else c).copy(dst, OUT, src)
    schedule = executable_of(sound(built)[0]).schedule
    [block] = ((schedule.blocks.rank == 0) & (schedule.blocks.send_peer == 1)).nonzero()[0]
    sends = (schedule.block_of_steps() == block) & (schedule.steps.type == 1)
    assert schedule.steps.src_offset[sends].tolist() == [2, 1]


def test_a_rank_with_only_local_steps_gets_no_empty_threadblock():
    with program(AllGather(1), spread=True) as built:
        chunk(0, IN, 0).copy(0, OUT, 0)
    assert sound(built)[1].threadblocks == 1
