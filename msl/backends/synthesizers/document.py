"""A value in a JSON file that knows its place, so that each error can name it."""

import json
from typing import NamedTuple, Self

from msl.diagnostics import MslError, Site, file_error_at, printable
from msl.support.json_text import JsonPath, JsonText

_MAX_SHOWN = 80


class Node(NamedTuple):
    """A JSON value, with the keys and indices that lead to it."""

    value: object
    path: JsonPath
    text: JsonText
    file: str

    @classmethod
    def root(cls, data: bytes, file: str) -> Self:
        text = JsonText(data, file)
        return cls(text.value, (), text, file)

    @property
    def site(self) -> Site:
        return Site(self.file, self.text.line_of(self.path))

    @property
    def place(self) -> str:
        """Such as `steps[1].sends[0]`. A line is not enough, as many files have only one."""
        parts = (
            f"[{key}]" if isinstance(key, int) else f".{key[:_MAX_SHOWN]}" for key in self.path
        )
        return printable("".join(parts).removeprefix(".")) or "the file"

    def error(self, words: str, *details: str, code: str = "bad-schedule") -> MslError:
        """An error whose message is this value's place, followed by `words`."""
        return file_error_at(code, f"{self.place} {words}", self.site, *details)

    def is_not(self, expected: str, *details: str) -> MslError:
        shown = json.dumps(self.value)
        if len(shown) > _MAX_SHOWN:
            shown = f"{shown[:_MAX_SHOWN]}..."
        return self.error(f"must be {expected}, not {shown}", *details)

    def members(self) -> dict[str, "Node"]:
        if not isinstance(self.value, dict):
            raise self.is_not("an object")
        return {key: self._child(key, value) for key, value in self.value.items()}

    def member(self, key: str) -> "Node":
        if (found := self.optional(key)) is None:
            raise self.error(f"lacks the key {key!r}")
        return found

    def optional(self, key: str) -> "Node | None":
        """A member of this object; None if it is missing or null."""
        if not isinstance(self.value, dict):
            raise self.is_not("an object")
        return None if self.value.get(key) is None else self._child(key, self.value[key])

    def items(self) -> list["Node"]:
        if not isinstance(self.value, list):
            raise self.is_not("a list")
        return [self._child(index, value) for index, value in enumerate(self.value)]

    def string(self) -> str:
        if not isinstance(self.value, str):
            raise self.is_not("text")
        return self.value

    def integer(self, minimum: int = 0, maximum: int | None = None) -> int:
        """The value, which may be written as `3.0`."""
        value = self.value
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or value < minimum or (maximum is not None and value > maximum):
            bounds = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
            raise self.is_not(f"an integer {bounds}")
        return value

    def _child(self, key: str | int, value: object) -> "Node":
        return Node(value, (*self.path, key), self.text, self.file)
