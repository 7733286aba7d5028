"""The broadcast and reduce phases, on any groups and ranges."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from msl import AllReduce, Broadcast, Custom, Reduce, chunk, compile_program
from msl.parallel import NamedSharding
from msl.phases import broadcast, reduce
from tests.support.language import IN, OUT, program_for, refused
from tools.oracle.xml_interpreter import faults

METHODS = "chain", "binomial"
both_methods = pytest.mark.parametrize("method", METHODS)


def inputs(ranks, index=0, size=1):
    return [chunk(rank, IN, index, size) for rank in range(ranks)]


@given(st.permutations(range(9)), st.integers(1, 8), st.sampled_from(METHODS), st.booleans())
def test_a_reduce_and_a_broadcast_give_each_group_its_sum(order, cut, method, keep):
    groups = [order[:cut], order[cut:]]
    group_of = {rank: group for group in groups for rank in group}
    # The chunks on either side of the range must stay as they are.
    outputs = [
        [(rank, 0), *([(q, i) for q in group_of[rank]] for i in (1, 2)), (rank, 3)]
        for rank in range(9)
    ]
    with program_for(Custom([4] * 9, outputs, inplace=True)) as program:
        data = inputs(9, 1, 2)
        sums = reduce(data, groups, method=method, keep=keep)
        assert sums == {group[0]: data[group[0]] for group in groups}
        assert broadcast(sums, groups, method=method) == dict(enumerate(data))
    compile_program(program)


@both_methods
def test_phases_compose_over_a_mesh(method):
    mesh = NamedSharding.from_sizes({"gpu": 3, "node": 2}, "gpu-node")
    nodes, leaders = mesh.groups("gpu"), mesh.groups("node")[:1]
    with program_for(AllReduce(6, 2, inplace=True)) as program:
        total = reduce(reduce(inputs(6, 0, 2), nodes, method=method), leaders, method=method)
        broadcast(broadcast(total, leaders, method=method), nodes, method=method)
    assert faults(compile_program(program).xml) == set()


@both_methods
def test_keep_leaves_the_other_ranks_their_data(method):
    outputs = [[[(rank, 0) for rank in range(5)]], *([(rank, 0)] for rank in range(1, 5))]
    with program_for(Custom([1] * 5, outputs, inplace=True)) as program:
        reduce(inputs(5), [range(5)], method=method, keep=True)
    compile_program(program)


@both_methods
def test_a_broadcast_lands_in_each_rank_s_own_range(method):
    with program_for(Broadcast(3, 2, root=1)) as program:
        data = {0: chunk(0, OUT, 0, 2), 1: chunk(1, IN, 0, 2).copy(1, "staged")}
        copies = broadcast(data, [[1, 2, 0]], method=method, ch=2)
        assert copies == data | {2: chunk(2, "staged", 0, 2)}
        for rank, copy in copies.items():
            copy.copy(rank, OUT, 0)
    assert faults(compile_program(program).xml, root=1) == set()


@pytest.mark.parametrize("phase", [broadcast, reduce])
def test_bad_arguments_are_explained(phase):
    with program_for(Reduce(3, 2, inplace=True)):
        with refused("bad-argument", "use chain, binomial"):
            phase(inputs(3), [[0, 1]], method="ring")
        with refused("bad-rank", "nothing for rank 2"):
            phase(inputs(2), [[2, 0]])
        with refused("bad-rank", "twice"):
            phase(inputs(3), [[0, 1], [2, 1]])
        with refused("size-mismatch", "equally long"):
            phase([chunk(0, IN, 0, 2), chunk(1, IN, 0)], [[0, 1]])
        with refused("size-mismatch", "equally long"):
            phase(inputs(2), [[0, 1]], into=inputs(2, 0, 2))
