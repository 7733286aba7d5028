"""Shardings made from sizes and an order give Megatron's groups, in its order."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from msl.parallel import NamedSharding

AXES = "tp", "cp", "ep", "dp", "pp"


def megatron(order="tp-cp-ep-dp-pp", rank_offset=0, **sizes):
    return NamedSharding.from_sizes(dict.fromkeys(AXES, 1) | sizes, order, rank_offset)


def pairs(firsts, distance):
    return [[first, first + distance] for first in firsts]


def test_tp_2_pp_4_on_16_ranks():
    mesh = megatron(tp=2, pp=4, dp=2)
    assert mesh.groups("tp") == pairs(range(0, 16, 2), 1)
    assert mesh.groups("dp") == pairs([0, 1, 4, 5, 8, 9, 12, 13], 2)
    assert mesh.groups("pp") == [[0, 4, 8, 12], [1, 5, 9, 13], [2, 6, 10, 14], [3, 7, 11, 15]]
    assert mesh.groups("tp", "pp") == [[0, 1, 4, 5, 8, 9, 12, 13], [2, 3, 6, 7, 10, 11, 14, 15]]
    assert [[stages[0], stages[-1]] for stages in mesh.groups("pp")] == pairs(range(4), 12)


def test_dense_and_expert_layers_on_16_ranks():
    dense, experts = megatron(tp=2, cp=2, pp=2, dp=2), megatron(ep=4, pp=2, dp=2)
    assert dense.groups("cp") == pairs([0, 1, 4, 5, 8, 9, 12, 13], 2)
    assert dense.groups("dp") == experts.groups("dp") == pairs([0, 1, 2, 3, 8, 9, 10, 11], 4)
    assert dense.groups("pp") == experts.groups("pp") == pairs(range(8), 8)
    assert dense.groups("dp", "cp") == [
        [0, 2, 4, 6],
        [1, 3, 5, 7],
        [8, 10, 12, 14],
        [9, 11, 13, 15],
    ]
    assert experts.groups("ep") == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11], [12, 13, 14, 15]]


def test_another_order_may_leave_out_axes_of_size_1():
    mesh = megatron("tp-pp-dp", tp=2, pp=2, dp=2)
    assert mesh.groups("dp") == pairs(range(4), 4)
    assert mesh.groups("cp") == [[rank] for rank in range(8)]


def test_the_order_decides_the_rank():
    assert megatron(tp=2, pp=2, dp=2).get_ranks_by_coord(tp=1, pp=0, dp=1) == [3]


@pytest.mark.parametrize(
    ("order", "size", "words"),
    [
        ("tp-dp", 2, "leaves out 'pp'"),
        ("pp-xx", 2, "'xx', which has no size"),
        ("pp-pp", 2, "more than once"),
        ("pp", 0, "at least 1"),
    ],
)
def test_a_bad_order_or_size(order, size, words):
    with pytest.raises(ValueError, match=words):
        megatron(order, pp=size)


@given(
    st.permutations(AXES),
    st.fixed_dictionaries(dict.fromkeys(AXES, st.integers(1, 3))),
    st.integers(0, 100),
    st.sets(st.sampled_from(AXES)),
)
def test_ranks_follow_the_strides_and_groups_ascend(order, sizes, offset, axes):
    mesh = megatron("-".join(order), offset, **sizes)
    groups = mesh.groups(*axes)
    assert groups == sorted(map(sorted, groups))
    coords, stride, rank = mesh.get_worker_coords(groups[-1][0]), 1, offset
    for axis in order:
        rank += coords[axis] * stride
        stride *= sizes[axis]
    assert rank == groups[-1][0]
