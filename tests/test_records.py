import pytest

from msl.support.records import Record


class Span(Record):
    start: int
    length: int = 1


class NamedSpan(Span):
    name: str = "span"


def test_fields_are_given_by_place_by_name_or_by_default_and_keep_their_order():
    assert list(vars(NamedSpan(name="a", start=3)).items()) == [
        ("start", 3),
        ("length", 1),
        ("name", "a"),
    ]
    assert vars(Span(3, 4)) == {"start": 3, "length": 4}


def test_replace_copies_the_fields_and_nothing_else():
    span = NamedSpan(3, 4)
    span.cached = 7
    assert vars(span.replace(length=5)) == {"start": 3, "length": 5, "name": "span"}
    assert span.length == 4


@pytest.mark.parametrize(
    ("values", "named"), [((), {}), ((1, 2, 3), {}), ((1,), {"start": 1}), ((1,), {"name": "a"})]
)
def test_a_missing_surplus_repeated_or_unknown_value_is_an_error(values, named):
    with pytest.raises(TypeError, match="Span"):
        Span(*values, **named)
