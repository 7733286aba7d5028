"""Sizes, times and integers as users give and read them, and the largest that msl accepts."""

import operator
import re
from typing import Any

from msl.diagnostics import bad_call, wrong_type

MAX_RANKS = 1024
"""The runtimes' readers crash on more `gpu` elements."""

MAX_BUFFER_CHUNKS = 32768
"""The runtimes hold an offset in 16 signed bits."""

MAX_TOTAL_CHUNKS = 1 << 23
"""The chunks of one buffer over all ranks; it bounds the checker's memory."""

MAX_MOVED_CHUNKS = 1 << 25
"""The chunks that all copies and reduces move, in all instances; it bounds the passes' memory."""

_UNITS = (1 << 40, "TiB"), (1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")
_SIZE = r"\s*(\d{1,30})(?:\.(\d{1,30}))?\s*(?:([kmgt])(i?)|)(b?)\s*"


def checked_integer(value: Any, what: str, minimum: int | None = None) -> int:
    """`value` as an int, or an error at the script's line that calls it `what`."""
    try:
        number = operator.index(value)
    except TypeError:
        raise wrong_type(what, "an integer", value) from None
    if minimum is not None and number < minimum:
        raise bad_call("bad-argument", f"{what} must be at least {minimum}, not {number}")
    return number


def rank_count(value: object) -> int:
    """`value` as a number of ranks, or an error if it is not from 1 to MAX_RANKS."""
    ranks = checked_integer(value, "the number of ranks", minimum=1)
    if ranks > MAX_RANKS:
        raise bad_call("limit", f"{ranks:,} ranks are more than the {MAX_RANKS:,} a file can hold")
    return ranks


def parse_size(text: str) -> int:
    """Bytes in `4096`, `64KiB`, `1M` or `2 GB`. Every unit is a power of 1024, as in nccl-tests."""
    match = re.fullmatch(_SIZE, text.lower())
    if not match or (match[2] and not match[3]):  # a fraction needs a unit larger than a byte
        raise ValueError(f"{text!r} is not a size; write bytes, or such as 64KiB, 1M or 2 GB")
    digits, fraction, prefix = match[1], match[2] or "", match[3]
    unit = 1 << 10 * ("kmgt".index(prefix) + 1) if prefix else 1
    return int(digits + fraction) * unit // int(10 ** len(fraction))


def format_size(size: float, *, rounded: bool = False) -> str:
    """A number of bytes, in the largest unit that divides it, such as `1536 KiB`.

    If `rounded`, it is in the largest unit that it reaches, to one decimal, such as `1.5 MiB`.
    """
    for unit, name in _UNITS:
        if rounded and size >= unit:
            return f"{size / unit:,.1f}".removesuffix(".0") + f" {name}"
        if size and size % unit == 0:
            return f"{int(size) // unit} {name}"
    return f"{round(size)} B"


def format_number(value: float) -> str:
    """A number to about three significant digits, and never with an exponent."""
    decimals = 0 if value >= 99.95 else 1 if value >= 9.995 else 2
    return f"{value:,.{decimals}f}"


def milliseconds(time_us: float) -> str:
    """A time in microseconds as a number of milliseconds, without the unit."""
    return f"{time_us / 1000:,.2f}"
