"""What the public calls accept as a size, a path, a list or a script's flags.

An argument of the wrong type raises ArgumentTypeError, which `except TypeError` catches too.
"""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from numbers import Real
from typing import Any, ParamSpec, TypeVar

from msl.diagnostics import ArgumentTypeError, Diagnostic, bad_call, script_site, wrong_type
from msl.support.units import checked_integer, parse_size

Size = int | float | str
"""A whole number of bytes, or text such as `64KiB`."""

Sizes = Size | Iterable[Size]

Arguments = str | Sequence[object]
"""A script's flags: the words of a command line, or the line itself."""

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def as_size(value: object, what: str = "a size", minimum: int = 1) -> int:
    """The bytes that `value` stands for, or an error that calls it `what`."""
    if isinstance(value, str):
        try:
            value = parse_size(value)
        except ValueError as error:
            raise wrong_type(what, "bytes, or text such as '64KiB'", value) from error
    elif isinstance(value, Real) and not hasattr(value, "__index__"):
        if not float(value).is_integer():
            raise wrong_type(what, "a whole number of bytes", value)
        value = int(float(value))
    elif not hasattr(value, "__index__"):
        raise wrong_type(what, "bytes, or text such as '64KiB'", value)
    return checked_integer(value, what, minimum)


def as_sizes(value: object) -> list[int]:
    """The bytes of each size in `value`, which may also be a single size."""
    return [as_size(size) for size in as_list(value)]


def as_list(value: object) -> list[Any]:
    """The items of a collection, or else `value` as the only item. Text is one item."""
    is_scalar = getattr(value, "ndim", None) == 0  # NumPy's and torch's claim to be iterable
    if is_scalar or isinstance(value, str | bytes) or not isinstance(value, Iterable):
        return [value]
    return list(value)


def check_iterable(value: object, what: str) -> None:
    if not isinstance(value, Iterable):
        raise wrong_type(what, "a list", value)


def as_path(value: object, what: str, expected: str = "a path") -> str:
    """`value` as the text of a path. A number is refused, which `open` would take for a file."""
    if not isinstance(value, str | bytes | os.PathLike):
        raise wrong_type(what, expected, value)
    path = os.fsdecode(value)
    if "\0" in path:
        raise bad_call("bad-argument", f"{what} cannot hold a null character, as {path!r:.80} does")
    return path


def as_words(arguments: object) -> list[str]:
    """A script's flags as words. Text is split as a shell would split it."""
    if arguments is None:
        return []
    if isinstance(arguments, str):
        import shlex

        try:
            return shlex.split(arguments)
        except ValueError as error:
            raise bad_call("bad-argument", f"cannot split {arguments!r:.80}: {error}") from None
    if isinstance(arguments, bytes | Mapping) or not isinstance(arguments, Iterable):
        raise wrong_type("arguments", "flags such as ['--ranks', '4']", arguments)
    return list(map(str, arguments))


def public_call(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Makes an unknown keyword, or too many or too few arguments, an ArgumentTypeError."""

    @wraps(function)
    def checked(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        try:
            return function(*args, **kwargs)
        except TypeError as error:
            # Python refuses a call before it has a frame; any other TypeError came from within.
            if error.__traceback__ is None or error.__traceback__.tb_next is not None:
                raise
            advice = tuple(_keyword_advice(function, kwargs))
            refusal = Diagnostic("bad-argument", str(error), script_site(), advice)
            raise ArgumentTypeError(refusal) from None

    return checked


def _keyword_advice(function: Callable[..., object], keywords: Iterable[str]) -> Iterable[str]:
    from difflib import get_close_matches

    names = [name for name in inspect.signature(function).parameters if name != "self"]
    for keyword in keywords:
        if keyword not in names:
            yield from (f"did you mean {name}?" for name in get_close_matches(keyword, names, 1))
    yield f"its parameters are {', '.join(names)}"
