import numpy as np
import pytest

from msl import (
    AllGather,
    AllReduce,
    AllToAll,
    Buffer,
    Custom,
    MslError,
    ReduceScatter,
    chunk,
    compile_program,
)
from tests.support.language import IN, OUT, program_for, refused
from tools.oracle.xml_interpreter import explain


def address(ref):
    return ref.rank, ref.buffer, ref.index, ref.size


@pytest.fixture
def alltoall():
    with program_for(AllToAll(4, 2)) as program:
        yield program


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ({}, (1, IN, 4, 2)),
        ({"buffer": OUT}, (1, OUT, 4, 2)),
        ({"index": 0}, (1, IN, 0, 2)),
        ({"buffer": OUT, "index": 6}, (1, OUT, 6, 2)),
        ({"buffer": "tmp"}, (1, "tmp", 0, 2)),
        ({"buffer": ("any", 1), "index": 9}, (1, ("any", 1), 9, 2)),
        ({"buffer": Buffer.scratch}, (1, Buffer.scratch, 0, 2)),
    ],
)
def test_a_copy_returns_its_destination(alltoall, where, expected):
    assert address(chunk(0, IN, 4, 2).copy(1, **where)) == expected


def test_scratch_without_an_index_is_appended_to_for_each_rank_and_name(alltoall):
    source = chunk(0, IN, 0, 2)
    places = (1, "a"), (1, "a"), (1, "b"), (2, "a"), (1, "a", 9), (1, "a")
    assert [source.copy(*place).index for place in places] == [0, 2, 0, 0, 9, 11]


def test_a_hole_in_scratch_stays_unwritten(alltoall):
    for index in 0, 2:
        chunk(0, IN, 0).copy(1, "tmp", index)
    with refused("unwritten", "rank 1 scratch 'tmp'[1] is read before"):
        chunk(1, "tmp", 0, 3).copy(2)


def test_a_reference_reads_what_its_chunks_hold_now(alltoall):
    kept = chunk(0, IN, 0)
    chunk(3, IN, 5).copy(0, IN, 0)
    assert (kept.get_origin_rank(), kept.get_origin_index()) == (3, 5)


def test_a_chunk_knows_where_it_is_bound(alltoall):
    moved = chunk(3, IN, 4, 2).copy(0, "tmp")
    assert (moved.get_dst_rank(1), moved.get_dst_index(1)) == (2, 7)


def test_a_sum_has_no_origin(alltoall):
    with refused("bad-argument", "holds a sum"):
        chunk(0, IN, 0).reduce(chunk(1, IN, 0)).get_origin_rank()


@pytest.mark.parametrize(("position", "code"), [(-1, "bad-index"), (0.5, "bad-argument")])
def test_a_senseless_position_is_refused(alltoall, position, code):
    with refused(code, "position"):
        chunk(0, IN, 0).get_dst_rank(position)


def test_a_reduce_changes_only_the_range_that_it_is_called_on(alltoall, capsys):
    into, other = chunk(0, IN, 0), chunk(1, IN, 0)
    assert into.reduce(other) == into
    into.print_chunk_info()
    other.print_chunk_info()
    assert capsys.readouterr().out == "sum of input[0] over ranks 0-1\ninput[0] of rank 1\n"


def test_split_gives_equal_consecutive_parts(alltoall):
    assert chunk(0, IN, 2, 6).split(3) == [chunk(0, IN, index, 2) for index in (2, 4, 6)]


def test_group_covers_gaps_in_either_order(alltoall):
    low, high = chunk(0, IN, 1), chunk(0, IN, 4, 2)
    assert low.group(high) == high.group(low) == chunk(0, IN, 1, 5)


@pytest.mark.parametrize("other", [(1, IN, 0), (0, OUT, 0)])
def test_group_needs_one_rank_and_one_buffer(alltoall, other):
    with refused("bad-argument", "must share a rank and a buffer"):
        chunk(0, IN, 0).group(chunk(*other))


def test_references_are_keys_by_address(alltoall):
    assert len({chunk(0, IN, 0), chunk(0, IN, 0), chunk(0, IN, 0, 2), chunk(1, IN, 0)}) == 3


def test_numpy_integers_address_chunks(alltoall):
    one, two = np.int64(1), np.int32(2)
    assert chunk(one, IN, two, two).copy(two, OUT, one, ch=one) == chunk(2, OUT, 1, 2)


@pytest.mark.parametrize(
    ("kind", "alias", "storage"),
    [
        (AllReduce, (OUT, 1), (IN, 1)),
        (AllGather, (IN, 1), (OUT, 5)),
        (ReduceScatter, (OUT, 1), (IN, 5)),
    ],
)
def test_in_place_both_names_reach_one_chunk(kind, alias, storage):
    with program_for(kind(3, 2, inplace=True)):
        assert chunk(2, *alias) == chunk(2, *storage)


def test_an_in_place_allgather_copies_an_input_into_the_senders_block():
    with program_for(AllGather(3, 2, inplace=True)):
        assert chunk(2, IN, 1).copy(0, IN, 1) == chunk(2, IN, 1).copy(0, IN) == chunk(0, OUT, 5)


def test_an_in_place_reduce_scatter_copies_an_output_into_the_receivers_block():
    with program_for(ReduceScatter(3, 2, inplace=True)):
        assert chunk(2, IN, 0).copy(1, OUT, 1) == chunk(1, IN, 3)


@pytest.mark.parametrize("reduces", [False, True])
@pytest.mark.parametrize(("source", "start"), [(0, 1), (1, 0), (0, 0)])
def test_overlapping_ranges_are_read_before_they_are_written(source, start, reduces):
    wanted = {(0, start + n): [(0, source + n)] + [(0, start + n)] * reduces for n in range(3)}
    collective = Custom([4], [[wanted.get((0, index)) for index in range(4)]], inplace=True)
    with program_for(collective) as program:
        moved = chunk(0, IN, source, 3)
        chunk(0, IN, start, 3).reduce(moved) if reduces else moved.copy(0, IN, start)
    assert explain(compile_program(program).xml, expected=wanted) == []


def test_a_slice_selects_the_chunks_that_a_lists_would(alltoall):
    whole, positions = chunk(1, IN, 2, 4), [2, 3, 4, 5]
    ends = [None, *range(-4, 5)]
    for key in (slice(start, stop) for start in ends for stop in ends):
        if selected := positions[key]:
            assert whole[key] == chunk(1, IN, selected[0], len(selected))
    assert [whole[i] for i in (0, -1, np.int64(2))] == [chunk(1, IN, i) for i in (2, 5, 4)]


@pytest.mark.parametrize(
    "key", [4, -5, slice(2, 2), slice(3, 1), slice(0, 5), slice(-5, 2), slice(None, None, 2)]
)
def test_a_slice_that_is_empty_broken_or_beyond_the_range_is_an_error(alltoall, key):
    with pytest.raises(MslError) as caught:
        chunk(1, IN, 2, 4)[key]
    assert caught.value.code == "bad-index"


def test_a_slice_takes_integers_and_can_be_waited_for(alltoall):
    copied = chunk(0, IN, 0, 2).copy(1, OUT, 0)
    for key in None, 1.0, (0, 1), slice("a"):
        with pytest.raises(MslError, match="a position"):
            copied[key]
    assert chunk(1, IN, 0).copy(2, OUT, 2, after=copied[1:]) == chunk(2, OUT, 2)
