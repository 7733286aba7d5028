"""JSON text, accepted as MSCCL++'s parser accepts it, and the line of any value in it."""

import json
import math
import re
from bisect import bisect_left
from functools import cached_property
from typing import Any, NoReturn

from msl.diagnostics import file_error
from msl.support.units import format_size

JsonPath = tuple[str | int, ...]
"""The keys and indices that lead to a value."""

MAX_FILE_BYTES = 64 << 20
_MAX_DEPTH = 100

_STRING = r'"[^"\\]*+(?:\\.[^"\\]*+)*+"'
_BRACKET = re.compile(rf"{_STRING}|([\[{{])|([\]}}])")
_NUMBER = re.compile(rf"{_STRING}|(NaN|Infinity|\d[\d.eE+-]*)")
_ESCAPE = re.compile(r"\\(?:ud[89ab]..\\ud[c-f]..|(ud[89a-f]..)|.)", re.IGNORECASE)
"""Its group is half of a surrogate pair that has no other half."""
_SEPARATORS = re.compile(r"[ \t\r\n,:]*")


class JsonText:
    """A parsed document. Lines are worked out on request, by skipping values with the decoder."""

    def __init__(self, data: bytes, file: str) -> None:
        self._file = file
        self._children: dict[int, dict[str | int, int]] = {}
        if len(data) > MAX_FILE_BYTES:
            self._fail(f"the file is over the {format_size(MAX_FILE_BYTES)} that msl reads", 0)
        try:
            self._text = data.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            self._fail("the text is not UTF-8", error.object.count(b"\n", 0, error.start) + 1)
        if "\0" in self._text[:4]:
            self._fail("the text is UTF-16 or UTF-32, but the executor reads only UTF-8", 1)
        self.value = self._parse()
        if lone := next((match for match in _ESCAPE.finditer(self._text) if match[1]), None):
            self._fail(f"{lone[0]} is only half of a character", self._line_at(lone.start()))

    def line_of(self, path: JsonPath) -> int:
        """The line on which the value at `path` begins, or its nearest ancestor that exists."""
        offset = self._skip_separators(0)
        for key in path:
            if offset not in self._children:
                self._children[offset] = self._find_children(offset)
            if key not in self._children[offset]:
                break
            offset = self._children[offset][key]
        return self._line_at(offset)

    def _parse(self) -> Any:
        try:
            return json.loads(self._text, parse_constant=_finite, parse_float=_finite)
        except json.JSONDecodeError as error:
            cause = error.msg.removesuffix(" at").removesuffix(" starting")
            if not self._text[error.pos :].strip() or cause == "Unterminated string":
                self._fail("the text ends before the JSON is complete", error.lineno)
            cause = cause[0].lower() + cause[1:]
            self._fail(f"this is not JSON: {cause} at column {error.colno}", error.lineno)
        except ValueError:
            numbers = (match for match in _NUMBER.finditer(self._text) if match[1])
            offset = next((m.start() for m in numbers if not math.isfinite(float(m[1]))), 0)
            self._fail("a number is not finite, or is too long", self._line_at(offset))
        except RecursionError:
            self._fail("lists and objects are nested too deeply", self._line_of_deep_nesting())

    def _line_of_deep_nesting(self) -> int:
        depth = 0
        for match in _BRACKET.finditer(self._text):
            if match[1]:
                depth += 1
            elif match[2]:
                depth -= 1
            if depth > _MAX_DEPTH:
                return self._line_at(match.start())
        return 1

    def _find_children(self, offset: int) -> dict[str | int, int]:
        """Where each member begins, of the list or object at `offset`."""
        children: dict[str | int, int] = {}
        opening = self._text[offset]
        if opening not in "[{":
            return children
        decode = json.JSONDecoder().raw_decode
        offset = self._skip_separators(offset + 1)
        while self._text[offset] not in "]}":
            key: str | int = len(children)
            if opening == "{":
                key, end = decode(self._text, offset)
                offset = self._skip_separators(end)
            children[key] = offset
            try:
                offset = self._skip_separators(decode(self._text, offset)[1])
            except RecursionError:  # the stack is deeper now than when the text was parsed
                break
        return children

    def _skip_separators(self, offset: int) -> int:
        match = _SEPARATORS.match(self._text, offset)
        return match.end() if match else offset

    def _line_at(self, offset: int) -> int:
        return bisect_left(self._line_ends, offset) + 1

    @cached_property
    def _line_ends(self) -> list[int]:
        return [match.start() for match in re.finditer("\n", self._text)]

    def _fail(self, message: str, line: int) -> NoReturn:
        raise file_error("not-json", message, self._file, line) from None


def _finite(number: str) -> float:
    """The executor's parser rejects NaN, and any number that overflows a double."""
    if not math.isfinite(value := float(number)):
        raise ValueError(number)
    return value
