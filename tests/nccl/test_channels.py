import pytest
from hypothesis import given
from hypothesis import strategies as st

from msl.nccl.communicator import Communicator, ring_chunks, tree_chunks
from msl.nccl.graphs import Tree
from tests.nccl.machines import machine


def below(tree):
    return {rank: list(children) for rank, children in enumerate(tree.children) if children}


def test_the_two_trees_of_six_nodes_are_mirror_images():
    first, second = (channel.tree for channel in Communicator(machine([0], nodes=6)).channels)
    assert (first.root, below(first)) == (0, {0: [4], 4: [2, 5], 2: [1, 3]})
    assert (second.root, below(second)) == (5, {5: [1], 1: [3, 0], 3: [4, 2]})


def test_the_second_tree_of_an_odd_count_is_shifted():
    second = Communicator(machine([0], nodes=3)).channels[1].tree
    assert second == Tree(1, ((2,), (0,), ()))


@pytest.mark.parametrize(
    ("pattern", "head", "next_in_chain"), [(1, [4, 7], [3]), (2, [4], [3, 7]), (3, [4, 3, 7], [])]
)
def test_the_pattern_says_where_child_nodes_hang(pattern, head, next_in_chain):
    tree = Communicator(machine([1, 0], nodes=4, pattern=pattern)).channels[0].tree
    assert (list(tree.children[5]), list(tree.children[4])) == (head, next_in_chain)


def test_a_ring_joins_the_nodes_and_starts_at_rank_zero():
    channels = Communicator(machine([2, 0, 1], [0, 1, 2], nodes=2)).channels
    assert [channel.ring for channel in channels] == [(0, 1, 5, 3, 4, 2), (0, 1, 2, 3, 4, 5)] * 2


@pytest.mark.parametrize(
    ("options", "env", "count"),
    [
        ({}, {}, 6),
        ({}, {"NCCL_MAX_NCHANNELS": "4"}, 4),
        ({}, {"NCCL_MAX_NRINGS": 2}, 2),
        ({}, {"NCCL_MIN_NCHANNELS": "0x10"}, 16),
        ({}, {"NCCL_MIN_NCHANNELS": "64"}, 32),
        ({"cc": 90, "nodes": 2, "speedintra": 48}, {}, 12),
        ({"cc": 90, "nodes": 2, "speedintra": 45}, {}, 6),
        ({"cc": 90, "nodes": 1, "speedintra": 48}, {}, 6),
    ],
)
def test_the_number_of_channels(options, env, count):
    assert len(Communicator(machine(*[[0, 1]] * 3, **options), env).channels) == count


def test_channels_are_cut_before_they_are_repeated():
    env = {"NCCL_MAX_NCHANNELS": 2, "NCCL_MIN_NCHANNELS": 5}
    channels = Communicator(machine([0, 1, 2], [0, 2, 1], [0, 2, 1]), env).channels
    assert [channel.ring[1] for channel in channels] == [1, 2, 1, 2, 1]


@given(st.integers(1, 70), st.integers(1, 4), st.sampled_from([1, 2, 3]))
def test_every_tree_reaches_each_rank_once(nodes, size, pattern):
    for channel in Communicator(machine(range(size), nodes=nodes, pattern=pattern)).channels:
        reached = [channel.tree.root]
        for rank in reached:
            reached += channel.tree.children[rank]
        assert sorted(reached) == list(range(nodes * size))
        assert max(map(len, channel.tree.children)) <= 3


@given(
    st.sampled_from(["Ring", "Tree", "Scatter"]),
    st.sampled_from(["LL", "LL128", "Simple"]),
    st.integers(2, 7),
    st.integers(1, 3000) | st.integers(1, 5_000_000),
    st.sampled_from([1, 2, 4, 8]),
    st.sampled_from([{}, {"NCCL_BUFFSIZE": 100_000, "NCCL_LL_BUFFSIZE": 100_000}]),
)
def test_chunks_cover_the_buffer_once(kind, protocol, ranks, count, width, buffers):
    env = {"NCCL_ALGO": kind.replace("Scatter", "Ring"), "NCCL_PROTO": protocol, **buffers}
    communicator = Communicator(machine(range(ranks), range(ranks), range(ranks)), env)
    plan, places = (
        communicator.launch_config("allreduce", count * width),
        ranks if kind == "Ring" else 1,
    )
    if kind == "Tree":
        chunks = list(tree_chunks(communicator, plan, count, width))
    else:
        chunks = list(ring_chunks(communicator, plan, count, width, places))
    assert [chunk.start for chunk in chunks] + [count] == [0] + [chunk.stop for chunk in chunks]
    assert all(chunk.channel < plan.channels and chunk.last < places for chunk in chunks)
