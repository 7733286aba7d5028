"""Reduce-scatter, allgather and allreduce on any groups and ranges."""

import pytest

from msl import AllGather, AllReduce, Custom, ReduceScatter, chunk, compile_program
from msl.parallel import NamedSharding
from msl.phases import allgather, allreduce, reduce_scatter
from tests.support.language import IN, OUT, program_for, quoted_line, refused
from tools.oracle.metrics import measure
from tools.oracle.xml_interpreter import faults

every_method = pytest.mark.parametrize("method", ["ring", "halving", "bruck", "allpairs"])


def ranges(ranks, buffer, size):
    return [chunk(rank, buffer, 0, size) for rank in range(ranks)]


def sound_xml(program):
    compiled = compile_program(program)
    assert compiled.warnings == ()
    assert faults(compiled.xml, runs=1) == set()
    return compiled.xml


@every_method
def test_a_hierarchical_allreduce_is_three_lines(method):
    mesh = NamedSharding([[0, 2, 4], [5, 3, 1]], ["node", "gpu"])
    with program_for(AllReduce(6, 12, inplace=True)) as program:
        data = ranges(6, IN, 12)
        shares = reduce_scatter(data, mesh.groups("gpu"), method=method)
        shares = allreduce(shares, mesh.groups("node"), method=method)
        assert allgather(shares, mesh.groups("gpu"), method=method) == dict(enumerate(data))
    sound_xml(program)


@every_method
def test_groups_may_differ_in_size_and_members_in_address(method):
    groups = [[4, 0, 2], [3, 1], [5]]
    group_of = {rank: group for group in groups for rank in group}
    sums = [[[(peer, i) for peer in group_of[rank]] for i in range(6)] for rank in range(6)]
    with program_for(Custom([6] * 7, [*sums, []])) as program:
        data = {rank: chunk(rank, IN, 0, 6).copy(rank, f"work {rank}", rank) for rank in range(6)}
        shares = reduce_scatter(data, groups, method=method)
        assert shares[2] == chunk(2, "work 2", 6, 2)
        for rank, whole in allgather(shares, groups, method=method).items():
            whole.copy(rank, OUT, 0)
    compile_program(program)


@every_method
def test_parts_may_be_listed_in_any_order(method):
    group = [3, 0, 4, 1, 2]
    with program_for(ReduceScatter(5, 2), stage_input=True) as scatter:
        data = [[chunk(rank, IN, 2 * owner, 2) for owner in group] for rank in range(5)]
        reduce_scatter(data, [group], method=method, into=ranges(5, OUT, 2))
    with program_for(AllGather(5, 2)) as gather:
        places = [[chunk(rank, OUT, 2 * owner, 2) for owner in group] for rank in range(5)]
        result = allgather(ranges(5, IN, 2), [group], method=method, into=places)
        assert result[0] == chunk(0, OUT, 0, 10)
    sound_xml(scatter)
    sound_xml(gather)


@every_method
def test_a_share_may_lie_where_another_will_land(method):
    with program_for(AllGather(3)) as program:
        shares = [chunk(rank, IN, 0).copy(rank, OUT, 0) for rank in range(3)]
        allgather(shares, [range(3)], method=method, into=ranges(3, OUT, 3))
    sound_xml(program)


def test_into_copies_only_the_finished_share_and_ch_picks_the_channel():
    with program_for(AllReduce(4, 4), stage_input=True) as program:
        allreduce(ranges(4, IN, 4), iter([iter(range(4))]), into=ranges(4, OUT, 4), ch=2)
    xml = sound_xml(program)
    assert measure(xml).step_types["cpy"] <= 4
    assert 'send="1" recv="3" chan="2"' in xml


@pytest.mark.parametrize(
    ("code", "words", "call"),
    [
        ("size-mismatch", "multiple of 3 chunks, such as 6", lambda d: allreduce(d, [[0, 1, 2]])),
        ("bad-rank", "rank 1 is in the groups twice", lambda d: allgather(d, [[0, 1], [1, 2]])),
        ("bad-argument", "use ring, halving", lambda d: allreduce(d, [[0, 1]], method="tree")),
        ("bad-argument", "[[0, 1, 2]]", lambda d: reduce_scatter(d, [0, 1])),
        ("bad-argument", "no ranks", lambda d: reduce_scatter(d, [[]])),
        ("bad-argument", "at least 0", lambda d: reduce_scatter(d, [[0, -1]])),
        ("bad-argument", "a dict or list", lambda d: reduce_scatter(d[0], [[0, 1]])),
        ("bad-argument", "from chunk()", lambda d: allgather([0, 1], [[0, 1]])),
        ("bad-rank", "nothing for rank 3", lambda d: reduce_scatter(d[:2], [[0, 3]])),
        ("bad-rank", "use a dict", lambda d: reduce_scatter(d[2:], [[0, 1]])),
        ("size-mismatch", "equally", lambda d: allreduce([d[0], d[1].split(2)[0]], [[0, 1]])),
        ("size-mismatch", "list 2", lambda d: allreduce([r.split(4) for r in d], [[0, 1]])),
        ("bad-argument", "overlap", lambda d: allreduce([[r, r] for r in d], [[0, 1]])),
        ("size-mismatch", "their places", lambda d: reduce_scatter(d, [[0, 1]], into=d)),
        ("size-mismatch", "their places", lambda d: allgather(d, [[0, 1]], into=d)),
        ("bad-index", "into= with a range of 8", lambda d: allgather(d, [[0, 1]])),
    ],
)
def test_bad_input_is_placed_at_the_call_and_says_what_would_work(code, words, call):
    with program_for(AllReduce(4, 4, inplace=True)), refused(code, words) as caught:
        call(ranges(4, IN, 4))
    assert "lambda d:" in quoted_line(caught.value.diagnostics[0])
