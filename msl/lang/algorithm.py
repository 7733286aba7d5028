"""The `@algorithm` mark, by which the command line finds a script's entry points."""

from collections.abc import Callable
from typing import Any, TypeVar

from msl.diagnostics import bad_call
from msl.lang.program import Program

Algorithm = Callable[..., Program | None]
_Function = TypeVar("_Function", bound=Algorithm)
_MARK = "_is_msl_algorithm"


def algorithm(function: _Function) -> _Function:
    """Marks a function that builds a Program. Its parameters become flags of `mslc compile`."""
    if not callable(function):
        raise bad_call("bad-argument", f"@algorithm goes on a function, not on {function!r}")
    setattr(function, _MARK, True)
    return function


def is_algorithm(value: Any) -> bool:
    return callable(value) and getattr(value, _MARK, False) is True
