from collections.abc import Sequence
from enum import Enum
from pathlib import Path
from typing import Annotated, Literal

import pytest

from msl.loader.flags import UsageError, flags_as_arguments


class Order(Enum):
    up = 1
    down = 2


def call(function, *flags):
    positional, named = flags_as_arguments(function, "mslc compile 100%.py", list(flags))
    return function(*positional, **named)


def taking(kind, default=None):
    def function(value=default):
        return value

    if kind is not None:
        function.__annotations__["value"] = kind
    return function


def usage_status(function, *flags):
    with pytest.raises(UsageError) as caught:
        call(function, *flags)
    return caught.value.code


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        (int, "-3", -3),
        (float, "2", 2.0),
        (str, "4", "4"),
        (int | None, "4", 4),
        ("str | None", "4", "4"),
        (Annotated[str, "a name"], "4", "4"),
        (Literal["LL", "Simple"], "LL", "LL"),
        (Literal[2, 4], "4", 4),
        (Literal["auto", 4], "4", 4),
        (Literal[True, False], "False", False),
        (Order, "down", Order.down),
        (Path, "a.txt", Path("a.txt")),
        (list[int], "0,2,1", [0, 2, 1]),
        (list[int], "[0, 2, 1]", [0, 2, 1]),
        (list[int], "3", [3]),
        (list[str], "a,b", ["a", "b"]),
        (list[tuple[int, int]], "[(0, 1), (1, 0)]", [(0, 1), (1, 0)]),
        (tuple[int, ...], "3", (3,)),
        (Sequence[int], "3", [3]),
        (None, "0,2", (0, 2)),
        (None, "ring", "ring"),
        (None, "{[]: 1}", "{[]: 1}"),
        ("OnlyForTypeCheckers", "4", 4),
        ("the number of ranks", "4", 4),
        ("int.unknown", "4", 4),
    ],
)
def test_the_annotation_decides_how_a_value_is_read(kind, text, expected):
    value = call(taking(kind), f"--value={text}")
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(("default", "expected"), [(1, 4), (1.0, 4.0), ("x", "4"), ((1, 2), (4,))])
def test_without_an_annotation_the_default_decides(default, expected):
    value = call(taking(None, default), "--value", "4")
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(("kind", "default"), [(int, "auto"), (int | str, "4"), (int, None)])
def test_a_default_reaches_the_function_unconverted(kind, default):
    assert call(taking(kind, default)) == default


@pytest.mark.parametrize(
    ("kind", "text"),
    [(int, "1.5"), (float, "x"), (Literal[2, 4], "3"), (Order, "left"), (list[int], "1,x")],
)
def test_a_value_of_the_wrong_type_is_wrong_usage(kind, text, capsys):
    assert usage_status(taking(kind), "--value", text) == 2
    assert "mslc compile 100%.py: error: argument --value" in capsys.readouterr().err


def test_one_unreadable_annotation_does_not_spoil_the_others():
    def function(name: str = "", other=None):
        return name

    function.__annotations__["other"] = "Unknown"
    assert call(function, "--name", "4") == "4"


def test_a_bool_has_a_flag_for_each_value():
    function = taking(bool, True)
    assert (call(function, "--value"), call(function, "--no-value")) == (True, False)


@pytest.mark.parametrize("flag", ["--gpus-per-node", "--gpus_per_node"])
def test_dashes_and_underscores_both_work(flag):
    assert call(lambda gpus_per_node=8: gpus_per_node, flag, "2") == 2


def test_a_flag_is_never_abbreviated():
    assert usage_status(taking(int), "--val", "1") == 2


def test_a_parameter_without_a_default_is_required():
    assert usage_status(lambda ranks: ranks) == 2


def test_every_kind_of_parameter_can_be_given():
    def function(a=1, b=2, /, c=3, *rest, d=4, **more):
        return a, b, c, rest, d, more

    assert call(function, "--b", "20", "--d", "40") == (1, 20, 3, (), 40, {})


def test_help_shows_the_docstring_and_the_defaults(capsys):
    def function(share: str = "50%"):
        """Uses 100% of %(prog)s and %(links)s."""

    assert usage_status(function, "--help") == 0
    shown = capsys.readouterr().out
    assert function.__doc__ in shown
    assert "default: 50%" in shown
