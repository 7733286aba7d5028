from collections import Counter
from functools import reduce

import pytest
from hypothesis import given
from hypothesis import strategies as st

from msl.ir import values

# Few indices, so that both the packed and the general form come up.
chunks = st.tuples(st.sampled_from([0, 1, 2, 63, 64, 1023]), st.sampled_from([0, 0, 0, 1, 32767]))
sums = st.lists(chunks, min_size=1, max_size=5)


@given(sums, sums)
def test_adding_values_is_adding_multisets(left, right):
    total = values.add(values.sum_of(left), values.sum_of(right))
    assert values.terms(total) == Counter(left + right)


@given(sums, st.data())
def test_a_multiset_has_one_form_in_whatever_order_it_is_added(terms, data):
    singles = [values.inputs(*term, 1)[0] for term in data.draw(st.permutations(terms))]
    assert reduce(values.add, singles) == values.sum_of(terms)


@given(sums, sums)
def test_values_are_equal_only_when_their_multisets_are(left, right):
    assert (values.sum_of(left) == values.sum_of(right)) == (Counter(left) == Counter(right))


@given(sums)
def test_a_sum_with_something_unwritten_is_unwritten(terms):
    value = values.sum_of(terms)
    assert (values.add(value, None), values.add(None, value)) == (None, None)


@given(sums)
def test_only_a_single_chunk_has_an_origin(terms):
    assert values.origin(values.sum_of(terms)) == (terms[0] if len(terms) == 1 else None)


@given(sums, st.integers(1, 32), st.integers(0, 31))
def test_renumbering_maps_every_index(terms, scale, shift):
    expected = values.sum_of((rank, index * scale + shift) for rank, index in terms)
    assert values.renumbered(values.sum_of(terms), scale, shift) == expected


@given(st.integers(1, 70), st.integers(0, 9), st.integers(1, 3))
def test_whole_buffers_hold_what_they_say(ranks, start, count):
    every, indices = range(ranks), range(start, start + count)
    gathered = [values.sum_of([(rank, i)]) for rank in every for i in indices]
    summed = [values.sum_of((rank, i) for rank in every) for i in indices]
    assert values.gathered(ranks, start, count) == gathered
    assert values.sums(ranks, start, count) == summed


@pytest.mark.parametrize(
    ("found", "fault"),
    [
        ([], ("unwritten", "is never written")),
        ([(0, 0)], ("missing", "is missing input[0] of ranks 1-2")),
        ([(0, 0), (1, 0), (1, 0), (2, 0)], ("doubled", "counts input[0] of rank 1 more than once")),
        ([(0, 0), (1, 0), (2, 0), (2, 5)], ("foreign", "also holds input[5] of rank 2")),
        ([(0, 1)], ("other", "holds the wrong data")),
    ],
)
def test_a_fault_is_named(found, fault):
    assert values.fault(values.sums(3, 0, 1)[0], values.sum_of(found)) == fault


def test_missing_chunks_of_several_indices_are_named_alike():
    wanted = values.sum_of([(rank, index) for rank in range(2) for index in range(3)])
    _, words = values.fault(wanted, values.sums(2, 0, 1)[0])
    assert words == "is missing input[1] of ranks 0-1 + input[2] of ranks 0-1"


def test_a_value_doubled_over_and_over_has_a_short_description():
    value = values.inputs(0, 0, 1)[0]
    for _ in range(20_000):
        value = values.add(value, value)
    assert values.describe(value) == "very many x input[0] of rank 0"
