"""Reads a TOML file and checks its values."""

import re
import tomllib
from collections.abc import Collection
from typing import Any

from msl.diagnostics import Site
from msl.support.inputs import Refusal, line_at

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_LONGEST_TEXT = 200
_LEAST_FIGURE, _LARGEST_FIGURE = 1e-3, 1e6


class Mistake(Exception):
    """What is wrong with a value, worded to follow its key."""


def shown(value: object) -> str:
    if isinstance(value, int) and value.bit_length() > 64:
        return "a huge number"
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def known_key(key: str, keys: Collection[str], lead: str = "") -> None:
    if key not in keys:
        from difflib import get_close_matches

        close = get_close_matches(key[:_LONGEST_TEXT].lower(), keys, 1)
        advice = f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(keys)}"
        raise Mistake(f"{lead}is not a key here; {advice}")


def text_line(value: Any) -> str:
    if not isinstance(value, str) or len(value) > _LONGEST_TEXT or _CONTROL.search(value):
        wanted = f"a line of text in quotes, of at most {_LONGEST_TEXT} characters"
        raise Mistake(f"has {shown(value)} where it needs {wanted}")
    return value


def whole(value: Any, least: int, most: int, what: str = "a whole number") -> int:
    if type(value) is not int or not least <= value <= most:
        raise Mistake(f"has {shown(value)} where it needs {what} from {least} to {most:,}")
    return value


def figure(value: Any, unit: str, may_be_zero: bool = False) -> float:
    is_number = type(value) in (int, float)
    if not is_number or not (
        _LEAST_FIGURE <= value <= _LARGEST_FIGURE or (may_be_zero and not value)
    ):
        wanted = (
            f"a number of {unit} from {_LEAST_FIGURE} to {_LARGEST_FIGURE:,.0f}, without quotes"
        )
        raise Mistake(f"has {shown(value)} where it needs {wanted}")
    return float(value)


def listed(value: Any, of: str, length: int | None = None) -> list[Any]:
    if not isinstance(value, list) or length not in (None, len(value)):
        raise Mistake(f"has {shown(value)} where it needs a list of {of}")
    return value


def parse_toml(text: str, file: str, kind: str, refusal: Refusal) -> dict[str, Any]:
    """`kind` is such as "machine file"."""
    if deep := re.search(r"(?:\.(?:[^.\n\"'=,#]|\"[^\"\n]*+\"|'[^'\n]*+')++){32}", text):
        site = Site(file, line_at(text, deep.start()))
        raise refusal("this key has too many dots", site)  # tomllib's time is quadratic in them
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        place = re.search(r"at line (\d+)", str(error))
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        site = Site(file, int(place[1]) if place else 0)
        raise refusal(f"this {kind} is not valid TOML: {cause}", site) from None


def check_version(version: Any, expected: int, kind: str) -> None:
    if version is None:
        raise Mistake(f"is missing; a {kind} begins with `version = {expected}`")
    if type(version) is not int:
        raise Mistake(f"is {shown(version)}; it must be a whole number, without quotes")
    if version != expected:
        raise Mistake(f"is {shown(version)}, but this msl reads version {expected}")


def key_line(text: str, key: str, first_line: int = 1) -> int:
    """The first line, from `first_line` on, that sets `key` or opens its table; 0 if none does."""
    pattern = re.compile(rf"""[ \t\[]*+["']?{re.escape(key[:200])}["']?[ \t]*[=.\]]""")
    lines = enumerate(text.split("\n")[first_line - 1 :], first_line)
    return next((number for number, line in lines if pattern.match(line)), 0)
