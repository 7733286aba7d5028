"""Checks the values of a TOML file one by one, in words that can follow a key."""

import re
from collections.abc import Collection
from typing import Any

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
