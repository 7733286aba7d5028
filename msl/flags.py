"""An @algorithm's parameters as command-line flags."""

import argparse
import inspect
import typing
from collections.abc import Callable
from enum import Enum
from types import NoneType, UnionType
from typing import Any, Literal

from msl.lang.algorithm import Algorithm

_BY_NAME = {"int": int, "float": float, "str": str, "bool": bool}


class UsageError(SystemExit):
    """An argument parser has printed its help or its complaint; `code` is the exit status."""


def flags_as_arguments(
    function: Algorithm, command: str, flags: list[str]
) -> tuple[list[Any], dict[str, Any]]:
    """The positional and named arguments that `flags` give `function`."""
    parameters = _parameters(function)
    try:
        given = vars(_parser(function, command).parse_args(flags))
    except SystemExit as stop:
        raise UsageError(stop.code) from None
    positional = [given.pop(p.name) for p in parameters if p.kind is p.POSITIONAL_ONLY]
    return positional, given


def takes_flags(function: Algorithm, flags: list[str]) -> bool:
    """Whether `flags` begins with one of the function's own."""
    known = ["-h", "--help"]
    for parameter in _parameters(function):
        known += [*_spellings(parameter.name), "--no-" + parameter.name.replace("_", "-")]
    return flags[0].partition("=")[0] in known


def _parameters(function: Algorithm) -> list[inspect.Parameter]:
    every = inspect.signature(function).parameters.values()
    return [p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def _spellings(name: str) -> list[str]:
    return list(dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"]))


def _parser(function: Algorithm, command: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=command.replace("%", "%%"),
        description=inspect.getdoc(function),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
        conflict_handler="resolve",
    )
    try:
        hints = typing.get_type_hints(function)
    except (NameError, TypeError):  # an annotation that exists only for type checkers
        hints = {p.name: _BY_NAME.get(p.annotation) for p in _parameters(function)}
    for parameter in _parameters(function):
        required = parameter.default is parameter.empty
        kind = hints.get(parameter.name) or (None if required else type(parameter.default))
        parser.add_argument(
            *_spellings(parameter.name),
            dest=parameter.name,
            required=required,
            default=None if required else parameter.default,
            help="required" if required else f"default: {parameter.default}".replace("%", "%%"),
            **_reading(kind),
        )
    return parser


def _reading(kind: Any) -> dict[str, Any]:
    """How argparse should read a value of type `kind`."""
    origin, members = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, UnionType):
        members = tuple(member for member in members if member is not NoneType)
        return _reading(members[0] if len(members) == 1 else None)
    if origin is Literal:
        return {"type": type(members[0]), "choices": members}
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if kind in (int, float, str):
        return {"type": kind}
    if isinstance(kind, type) and issubclass(kind, Enum):
        return {"type": _member_of(kind), "metavar": "{" + ",".join(kind.__members__) + "}"}
    return {"type": _literal_or_text}


def _member_of(kind: type[Enum]) -> Callable[[str], Enum]:
    def member(text: str) -> Enum:
        if text not in kind.__members__:
            raise argparse.ArgumentTypeError(f"choose from {', '.join(kind.__members__)}")
        return kind[text]

    return member


def _literal_or_text(text: str) -> object:
    """A Python literal such as `4` or `0,2,1,3`; anything else stays text."""
    import ast

    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
