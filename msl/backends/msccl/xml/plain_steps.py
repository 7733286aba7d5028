"""Reads many steps and threadblocks at once, if they are written in the usual way: a tag a line."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from msl.backends.msccl.xml.writer import BUFFER_LETTERS
from msl.ir.columns import Column, Ints, consecutive, ints
from msl.ir.schedule import STEP_TYPES

_NUMBER = '"(?:0|-?[1-9][0-9]{0,8}+)"'  # C and Python read these alike, and they fit in 32 bits
_BUFFER = f'"[{BUFFER_LETTERS}]"'
_LINE = r"\r?\n *+"
_STEP = (
    rf"""<step s={_NUMBER} type="(?:{"|".join(STEP_TYPES)})" """
    rf"srcbuf={_BUFFER} srcoff={_NUMBER} dstbuf={_BUFFER} dstoff={_NUMBER} "
    rf"cnt={_NUMBER} depid={_NUMBER} deps={_NUMBER} hasdep={_NUMBER}/>"
)
_NEXT_BLOCK = rf"</tb>{_LINE}<tb id={_NUMBER} send={_NUMBER} recv={_NUMBER} chan={_NUMBER}>"
PLAIN_STEPS = re.compile(rf"(?:{_LINE}(?:{_STEP}|{_NEXT_BLOCK})){{1,4096}}+")
"""A run of steps, which may go on from one threadblock to the next. It begins with a line break."""

WORD_CODES = {
    (kind, src, dst): (STEP_TYPES.index(kind), BUFFER_LETTERS.index(src), BUFFER_LETTERS.index(dst))
    for kind in STEP_TYPES
    for src in BUFFER_LETTERS
    for dst in BUFFER_LETTERS
}

# The places of the attributes in a step.
_TYPE, _SRC_BUFFER, _DST_BUFFER = 1, 2, 4
_NUMBERS = 0, 3, 5, 6, 7, 8, 9
_STEP_ATTRIBUTES, _BLOCK_ATTRIBUTES = 10, 4


class PlainRun(NamedTuple):
    """A match of PLAIN_STEPS, and where it stands in its file."""

    text: str
    first_line: int
    lines: int
    rank: int


def read_plain_steps(runs: Sequence[PlainRun], steps_before: int) -> tuple[Ints, Ints]:
    """A row for each step of `runs`, and one for each threadblock that they open.

    A step has its WORD_CODES, its numbers in order, and its line. A threadblock has its rank, its
    numbers in order, its line, and the number of steps before it in the file.
    """
    texts, first_lines, lines, ranks = zip(*runs, strict=True)
    data = np.frombuffer("".join(texts).encode(), np.uint8)
    line, rank = consecutive(ints(first_lines), ints(lines)), np.repeat(ranks, lines)
    quotes = np.flatnonzero(data == ord('"'))
    first_quote = np.searchsorted(quotes, np.flatnonzero(data == ord("\n")))
    attributes = np.diff(first_quote, append=len(quotes)) // 2

    def values(rows: Ints, place: int) -> tuple[Ints, Ints]:
        opening = first_quote[rows] + 2 * place
        return quotes[opening] + 1, quotes[opening + 1]

    steps = np.flatnonzero(attributes == _STEP_ATTRIBUTES)
    step_columns = [
        _words(data, *values(steps, _TYPE), STEP_TYPES),
        _words(data, *values(steps, _SRC_BUFFER), BUFFER_LETTERS),
        _words(data, *values(steps, _DST_BUFFER), BUFFER_LETTERS),
        *(_numbers(data, *values(steps, place)) for place in _NUMBERS),
        line[steps],
    ]
    blocks = np.flatnonzero(attributes == _BLOCK_ATTRIBUTES)
    block_columns = [
        rank[blocks],
        *(_numbers(data, *values(blocks, place)) for place in range(_BLOCK_ATTRIBUTES)),
        line[blocks],
        steps_before + np.searchsorted(steps, blocks),
    ]
    return np.column_stack(step_columns), np.column_stack(block_columns)


def _words(data: Column, start: Ints, end: Ints, known: Sequence[str]) -> Ints:
    """The index in `known` of the word at each range of `data`."""
    keys = ints([int.from_bytes(word.encode()) for word in known])
    order = keys.argsort()
    return order[np.searchsorted(keys[order], _in_base(256, data, start, end))]


def _numbers(data: Column, start: Ints, end: Ints) -> Ints:
    is_negative = data[start] == ord("-")
    magnitude = _in_base(10, data, start + is_negative, end, zero=ord("0"))
    return np.where(is_negative, -magnitude, magnitude)


def _in_base(base: int, data: Column, start: Ints, end: Ints, zero: int = 0) -> Ints:
    """Each range of `data`, which is not empty, as a number whose digits are its bytes."""
    value: Ints = data[start].astype(np.int64) - zero
    length = end - start
    for place in range(1, int(length.max(initial=0))):
        digit = data.take(start + place, mode="clip")
        value = np.where(place < length, value * base - zero + digit, value)
    return value
