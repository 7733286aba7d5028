"""Reads many steps at once, if they are written in the usual way: a line each, nothing odd."""

import re

import numpy as np

from msl.backends.msccl.xml.writer import BUFFER_LETTERS
from msl.ir.columns import Ints, ints
from msl.ir.schedule import STEP_TYPES

_NUMBER = '"(?:0|-?[1-9][0-9]{0,8}+)"'  # C and Python read these alike, and they fit in 32 bits
_BUFFER = f'"[{BUFFER_LETTERS}]"'
PLAIN_STEPS = re.compile(
    rf"""(?:\r?\n *+<step s={_NUMBER} type="(?:{"|".join(STEP_TYPES)})" """
    rf"srcbuf={_BUFFER} srcoff={_NUMBER} dstbuf={_BUFFER} dstoff={_NUMBER} "
    rf"cnt={_NUMBER} depid={_NUMBER} deps={_NUMBER} hasdep={_NUMBER}/>){{1,4096}}+"
)
"""A run of such steps, each with the line break before it."""

_WORDS = re.compile(r'type="(\w+)" srcbuf="(.)" srcoff="[^"]*" dstbuf="(.)"')
_NOT_IN_NUMBERS = bytes(set(range(128)) - set(b"-0123456789 "))
_NUMBERS_IN_STEP = 7

WORD_CODES = {
    (kind, src, dst): (STEP_TYPES.index(kind), BUFFER_LETTERS.index(src), BUFFER_LETTERS.index(dst))
    for kind in STEP_TYPES
    for src in BUFFER_LETTERS
    for dst in BUFFER_LETTERS
}
_ROW_OF_WORDS = {words: row for row, words in enumerate(WORD_CODES)}


def read_plain_steps(text: str) -> Ints:
    """A row for each step in runs of PLAIN_STEPS: its WORD_CODES, then its numbers in order."""
    rows = ints(list(map(_ROW_OF_WORDS.__getitem__, _WORDS.findall(text))))
    numbers = np.fromstring(text.encode().translate(None, _NOT_IN_NUMBERS), np.int64, sep=" ")
    return np.hstack(
        [np.array(list(WORD_CODES.values()))[rows], numbers.reshape(-1, _NUMBERS_IN_STEP)]
    )
