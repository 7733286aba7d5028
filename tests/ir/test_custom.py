import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from msl import Custom, chunk, compile_program
from msl.ir import values
from tests.ir.test_collectives import through_scratch
from tests.support.language import IN, OUT, header, program_for, refused
from tools.oracle.xml_interpreter import explain


@st.composite
def tables(draw):
    inputs = draw(st.lists(st.integers(0, 3), min_size=1, max_size=3).filter(any))
    chunks = [(rank, index) for rank, size in enumerate(inputs) for index in range(size)]
    entry = st.none() | st.lists(st.sampled_from(chunks), min_size=1, max_size=3)
    return inputs, [draw(st.lists(entry, max_size=3)) for _ in inputs]


@settings(max_examples=40)
@given(tables(), st.booleans(), st.integers(1, 3))
def test_any_table_compiles_to_a_file_that_computes_it(table, inplace, n):
    inputs, outputs = table
    wanted = {
        (r, j): terms for r, row in enumerate(outputs) for j, terms in enumerate(row) if terms
    }
    xml = compile_program(through_scratch(Custom(inputs, outputs, inplace), wanted, n)).xml
    expected = {
        (r, j * n + part): [(q, i * n + part) for q, i in terms]
        for (r, j), terms in wanted.items()
        for part in range(n)
    }
    assert header(xml)["coll"] == "custom"
    assert explain(xml, expected=expected) == []


def test_an_entry_is_a_pair_or_pairs_or_none():
    output = [(0, 1), [0, 1], [(0, 0), (0, 1)], {(0, 0)}, np.array([[0, 0], [0, 1]]), None]
    first, second = values.inputs(0, 0, 2)
    both = values.add(first, second)
    assert Custom([2], [output]).ends_with(0) == [second, second, both, first, both, None]


def test_a_wrong_result_is_caught():
    with program_for(Custom([1, 1], [[(1, 0)], [None]])) as program:
        chunk(0, IN, 0).copy(0, OUT, 0)
    with refused("wrong-result", "expected: input[0] of rank 1"):
        compile_program(program)


def test_each_rank_has_buffers_of_its_own_size():
    with program_for(Custom([3, 1], [[], []])):
        assert chunk(0, IN, 2).index == 2
        with refused("bad-index", "that buffer has 1 chunk"):
            chunk(1, IN, 2)


def test_a_destination_is_known_only_where_all_demands_agree():
    collective = Custom([3, 0], [[(0, 0), None], [(0, 0), (0, 1)]])
    assert [collective.destination(0, index) for index in range(3)] == [(-1, 0), (1, 1), (-1, -1)]


@pytest.mark.parametrize(
    ("inputs", "outputs", "code", "words"),
    [
        ([], [], "bad-argument", "at least 1"),
        (2, [[], []], "bad-argument", "`inputs` must be a list"),
        ([1, 1], [[]], "bad-argument", "`inputs` lists 2 ranks and `outputs` 1"),
        ([1], [None], "bad-argument", "`outputs[0]` must be a list"),
        ([1], {0: [(0, 0)]}, "bad-argument", "`outputs` must be a list"),
        ([-1], [[]], "bad-argument", "at least 0"),
        ([1], [[0]], "bad-argument", "outputs[0][0] must be (rank, index)"),
        ([1], [[[]]], "bad-argument", "outputs[0][0] must be"),
        ([1], [[(0, 0, 0)]], "bad-argument", "outputs[0][0] must be"),
        ([1], [[(1, 0)]], "bad-rank", "a source of outputs[0][0] is rank 1"),
        ([1], [[None, (0, 1)]], "bad-index", "outputs[0][1] names input[1] of rank 0"),
        ([1], [[(0, -1)]], "bad-index", "input[-1]"),
    ],
)
def test_a_bad_table_is_refused_with_its_place(inputs, outputs, code, words):
    with refused(code, words):
        Custom(inputs, outputs)
