import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from msl.support.units import checked_integer, format_size, parse_size, rank_count
from tests.support.language import refused


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("0", 0),
        ("010", 10),
        ("512B", 512),
        ("64KiB", 64 << 10),
        ("1M", 1 << 20),
        ("2 GB", 2 << 30),
        (" 1tib ", 1 << 40),
        ("1.5k", 1536),
        ("9007199254740993", (1 << 53) + 1),
    ],
)
def test_sizes_are_read_in_powers_of_1024(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    "text", ["", "M", "-1", "1e6", "0x10", "1 2", "1iB", "1MM", "1,5M", "1.5", "0.5B", "inf"]
)
def test_other_text_is_not_a_size(text):
    with pytest.raises(ValueError, match="is not a size"):
        parse_size(text)


@given(st.integers(0, 1 << 24), st.integers(0, 44))
def test_a_formatted_size_reads_back_exactly(number, shift):
    assert parse_size(format_size(number << shift)) == number << shift


@given(st.text("0123456789.kKMgiBb -é", max_size=6))
def test_any_text_gives_a_size_or_an_explanation(text):
    try:
        assert parse_size(text) >= 0
    except ValueError as error:
        assert repr(text) in str(error)


def test_a_size_is_formatted_in_the_largest_unit_that_divides_it():
    sizes = 0, 1025, 1536 << 10, 128 << 20
    assert [format_size(size) for size in sizes] == ["0 B", "1025 B", "1536 KiB", "128 MiB"]


def test_a_numpy_integer_becomes_a_plain_one():
    assert type(checked_integer(np.int8(3), "n")) is int


@pytest.mark.parametrize("value", [2.0, "2", None, [2], np.array([1, 2]), np.array(2.5)], ids=repr)
def test_anything_else_is_not_a_whole_number(value):
    with refused("bad-argument", "ways must be an integer"):
        checked_integer(value, "ways")


@pytest.mark.parametrize(("ranks", "code"), [(0, "bad-argument"), (1025, "limit")])
def test_a_rank_count_is_between_1_and_1024(ranks, code):
    assert (rank_count(1), rank_count(1024)) == (1, 1024)
    with refused(code):
        rank_count(ranks)


def test_a_size_is_exact_unless_it_is_rounded():
    sizes = 0, 1000, 3 << 19, 80 << 30, (1 << 40) + 1
    assert [format_size(size) for size in sizes[:4]] == ["0 B", "1000 B", "1536 KiB", "80 GiB"]
    rounded = [format_size(size, rounded=True) for size in sizes]
    assert rounded == ["0 B", "1000 B", "1.5 MiB", "80 GiB", "1 TiB"]
