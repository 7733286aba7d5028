from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from msl import MslError
from msl.support.arguments import as_path, as_size, as_sizes, as_words, public_call
from msl.support.units import format_size


@given(st.integers(1, 1 << 50))
def test_a_size_is_the_same_in_every_form(size):
    forms = size, float(size), Fraction(size), np.int64(size), str(size), format_size(size)
    assert as_sizes(forms) == [size] * len(forms)
    assert all(as_sizes(form) == [size] for form in forms)


def test_a_table_of_calls_by_size_stands_for_its_sizes():
    assert as_sizes({1024: 3, "4K": 1}) == [1024, 4096]


@pytest.mark.parametrize("size", [1.5, float("nan"), float("inf"), "1,024", "", None, b"8", [8]])
def test_what_is_no_size_is_refused(size):
    with pytest.raises(MslError, match="max_bytes must be") as caught:
        as_size(size, "max_bytes")
    assert isinstance(caught.value, TypeError) and isinstance(caught.value, ValueError)


def test_flags_are_split_as_a_shell_splits_them():
    assert as_words("--name 'a b' --ranks 4") == as_words(["--name", "a b", "--ranks", 4])
    with pytest.raises(MslError, match="closing quotation"):
        as_words("--name 'a")


def test_a_path_is_never_a_file_descriptor():
    assert as_path(Path("a"), "output") == as_path(b"a", "output") == "a"
    for wrong in 1, "a\0":
        with pytest.raises(MslError, match="output"):
            as_path(wrong, "output")


def test_only_the_refusal_of_the_call_itself_becomes_an_msl_error():
    @public_call
    def first(sizes):
        return sizes[0]

    with pytest.raises(MslError, match="did you mean sizes"):
        first(size=[1])
    with pytest.raises(TypeError) as caught:
        first(None)
    assert not isinstance(caught.value, MslError)
