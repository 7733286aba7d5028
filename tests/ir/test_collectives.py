import pytest

from msl import (
    AllGather,
    AllReduce,
    AllToAll,
    Broadcast,
    Gather,
    Reduce,
    ReduceScatter,
    Scatter,
    SendRecv,
    chunk,
    compile_program,
)
from msl.ir import values
from msl.ir.collectives import INPUT, OUTPUT
from tests.support.language import IN, OUT, header, program_for, refused
from tools.oracle.xml_interpreter import explain

RANKS, ROOT = 3, 1
EVERY = range(RANKS)

# For blocks of f chunks: the input chunks that output chunk j of rank r is the sum of.
DEFINITIONS = {
    AllReduce: lambda r, j, f: [(q, j) for q in EVERY],
    AllGather: lambda r, j, f: [(j // f, j % f)],
    ReduceScatter: lambda r, j, f: [(q, r * f + j) for q in EVERY],
    AllToAll: lambda r, j, f: [(j // f, r * f + j % f)],
    Broadcast: lambda r, j, f: [(ROOT, j)],
    Reduce: lambda r, j, f: [(q, j) for q in EVERY if r == ROOT],
    Gather: lambda r, j, f: [(j // f, j % f)] if r == ROOT else [],
    Scatter: lambda r, j, f: [(ROOT, r * f + j)],
    SendRecv: lambda r, j, f: [((r - 1) % RANKS, j)],
}
WIDE_INPUT, WIDE_OUTPUT = (ReduceScatter, AllToAll, Scatter), (AllGather, AllToAll, Gather)

every_kind = pytest.mark.parametrize("kind", DEFINITIONS)
both_placements = pytest.mark.parametrize("inplace", [False, True], ids=["apart", "inplace"])


def make(kind, inplace=False):
    rooted = kind in (Broadcast, Reduce, Gather, Scatter)
    return kind(RANKS, 2, inplace, **({"root": ROOT} if rooted else {}))


def demands(kind, factor=2):
    indices = range(factor * (RANKS if kind in WIDE_OUTPUT else 1))
    table = {(r, j): DEFINITIONS[kind](r, j, factor) for r in EVERY for j in indices}
    return {place: terms for place, terms in table.items() if terms}


def through_scratch(collective, wanted, instances=1):
    """Reads every input before it writes any output, which is right in either placement."""
    with program_for(collective, instances) as program:
        results = {}
        for (rank, index), ((source, offset), *others) in wanted.items():
            results[rank, index] = chunk(source, IN, offset).copy(rank, "result")
            for source, offset in others:
                results[rank, index].reduce(chunk(source, IN, offset))
        for (rank, index), result in results.items():
            result.copy(rank, OUT, index)
    return program


def as_the_custom_call_sees_it(kind, inplace, factor):
    """In place, the smaller buffer of rank r is block r of the larger."""
    input_step = factor if inplace and kind in WIDE_OUTPUT and kind not in WIDE_INPUT else 0
    output_step = factor if inplace and kind in WIDE_INPUT and kind not in WIDE_OUTPUT else 0
    return {
        (r, j + r * output_step): [(q, i + q * input_step) for q, i in terms]
        for (r, j), terms in demands(kind, factor).items()
    }


@every_kind
def test_the_demanded_output_is_the_textbook_one(kind):
    found = {
        (rank, index): sorted(values.terms(value))
        for rank in EVERY
        for index, value in enumerate(make(kind).ends_with(rank))
        if value
    }
    assert found == demands(kind)


@every_kind
@both_placements
@pytest.mark.parametrize("instances", [1, 3])
def test_a_right_program_compiles_to_a_right_file(kind, inplace, instances):
    xml = compile_program(through_scratch(make(kind, inplace), demands(kind), instances)).xml
    expected = as_the_custom_call_sees_it(kind, inplace, 2 * instances)
    assert header(xml)["inplace"] == str(int(inplace))
    assert explain(xml, root=ROOT, expected=expected) == []


@every_kind
@both_placements
def test_a_program_that_leaves_one_chunk_out_is_refused(kind, inplace):
    wanted = demands(kind)
    rank, index = next((r, j) for (r, j), terms in wanted.items() if terms[-1][0] != r)
    del wanted[rank, index]
    with refused("wrong-result", f"rank {rank} output[{index}] "):
        compile_program(through_scratch(make(kind, inplace), wanted))


@every_kind
def test_a_chunks_destination_is_where_it_is_demanded(kind):
    for (rank, index), terms in demands(kind).items():
        for term in terms:
            assert make(kind).destination(*term) in ((rank, index), (-1, index))


@pytest.mark.parametrize("kind", [Gather, Scatter, SendRecv])
def test_a_collective_that_the_target_has_no_name_for_is_custom_with_padded_buffers(kind):
    xml = compile_program(through_scratch(make(kind), demands(kind))).xml
    chunks = header(xml)["nchunksperloop"]
    assert header(xml)["coll"] == "custom"
    assert xml.count(f'i_chunks="{chunks}" o_chunks="{chunks}"') == RANKS


def test_in_place_the_smaller_buffer_is_the_ranks_block_of_the_larger():
    assert AllGather(4, 2, True).window(3, INPUT) == (OUTPUT, 6)
    assert ReduceScatter(4, 2, True).window(3, OUTPUT) == (INPUT, 6)


def test_replicating_leaves_the_original_alone():
    collective = AllGather(2, 2)
    assert (collective.replicated(3).size(0, OUTPUT), collective.size(0, OUTPUT)) == (12, 4)


def test_a_send_involves_only_its_pairs():
    send = SendRecv(3, pairs=[(2, 0)])
    assert [send.ends_with(rank) for rank in EVERY] == [send.starts_with(2), [None], [None]]
    assert send.starts_with(0) == [None]


@pytest.mark.parametrize(
    ("build", "code", "words"),
    [
        (lambda: AllReduce(0), "bad-argument", "at least 1"),
        (lambda: AllReduce(2, 0), "bad-argument", "chunk_factor"),
        (lambda: AllReduce(2, 1.5), "bad-argument", "chunk_factor"),
        (lambda: AllGather(2, 16385), "limit", "32,770 chunks"),
        (lambda: Broadcast(2, root=2), "bad-rank", "the root is rank 2"),
        (lambda: Reduce(2, root=-1), "bad-rank", "the root is rank -1"),
        (lambda: SendRecv(2, pairs=[(0, 2)]), "bad-rank", "a destination"),
        (lambda: SendRecv(3, pairs=[(0, 1), (0, 2)]), "bad-argument", "send once"),
        (lambda: SendRecv(3, pairs=[(0, 2), (1, 2)]), "bad-argument", "receive once"),
        (lambda: SendRecv(2, pairs=(0, 1)), "bad-argument", "(source, destination)"),
    ],
)
def test_bad_arguments_are_refused(build, code, words):
    with refused(code, words):
        build()
