"""Checks the values of a TOML file, and reports a bad one by its line and its key's path.

A `check_*` function returns the value that it is given, or raises BadValue. `inside` adds a key to
the path of any BadValue that passes through it, and `TomlFile.checking` makes the final error:

    file = TomlFile("a.toml", text, "bad-topology")
    table = file.parse("machine file")
    with file.checking("calibration"), inside("ranks"):
        ranks = check_integer(table["calibration"]["ranks"], 1, 1024)

    a.toml:24: error[bad-topology]: calibration.ranks must be an integer from 1 to 1,024, not "x"
"""

import json
import re
import tomllib
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from msl.diagnostics import ArgumentError, Site, file_error, printable
from msl.support.inputs import line_at

KeyPath = tuple[str | int, ...]
"""The keys and list indices that lead from the top of a file to a value."""

_Item = TypeVar("_Item")

_MAX_TEXT = 200
_MAX_SHOWN = 60
_MIN_NUMBER = 1e-3
_MAX_NUMBER = 1e6
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_DEEPLY_DOTTED_KEY = r"(?:\.(?:[^.\n\"'=,#]|\"[^\"\n]*+\"|'[^'\n]*+')++){32}"
_TOKEN = "|".join(
    (
        r'"""(?:\\.|[^\\])*?"{3,5}',  # the four kinds of string
        r"'''.*?'{3,5}",
        r'"(?:\\.|[^"\\])*+"',
        r"'[^']*+'",
        r"#[^\n]*+",  # a comment
        r"[\[\]{}=,\n]",  # punctuation
        r"""[^\s"'#\[\]{}=,][^\n"'#\[\]{}=,]*+""",  # bare keys, or any other value
    )
)


class BadValue(Exception):
    """A problem with a value, worded to follow its key, such as "is missing".

    `path` leads to the value from the outermost `inside` block that the exception has left.
    """

    def __init__(self, problem: str, *path: str | int) -> None:
        super().__init__(problem)
        self.problem = problem
        self.path: KeyPath = path


class TomlFile:
    """The text of a TOML file, which places errors with the code `code` at the lines of its keys.

    `file` is None, and `text` is empty, for values that a caller gave as a dict. A format that
    takes several spellings of a key gives `normalize`, which maps them to one.
    """

    def __init__(
        self, file: str | None, text: str, code: str, normalize: Callable[[str], str] = str
    ) -> None:
        self.file = file
        self.text = text
        self.code = code
        self._normalize = normalize

    def parse(self, noun: str) -> dict[str, Any]:
        """The file's top table. Errors call the file `noun`, such as "machine file"."""
        if deep := re.search(_DEEPLY_DOTTED_KEY, self.text):  # tomllib is quadratic in the dots
            line = line_at(self.text, deep.start())
            raise file_error(self.code, "this key has too many dots", self.file, line)
        try:
            return tomllib.loads(self.text)
        except (ValueError, RecursionError) as error:
            place = re.search(r"at line (\d+)", str(error))  # tomllib has no field for the line
            cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
            message = f"this {noun} is not valid TOML: {cause}"
            raise file_error(self.code, message, self.file, int(place[1]) if place else 0) from None

    def check_version(self, version: Any, supported: int, noun: str) -> None:
        """Checks the value of the key `version`, which is None if the file has none.

        `supported` is the newest version. A reader must also read every earlier one.
        """
        with self.checking("version"):
            if version is None:
                raise BadValue(f"is missing; a {noun} begins with `version = {supported}`")
            if type(version) is not int:
                raise must_be("an integer", version)
            if not 1 <= version <= supported:
                known = f"versions 1 to {supported}" if supported > 1 else "version 1"
                raise BadValue(f"is {as_toml(version)}, but this msl reads {known}")

    @contextmanager
    def checking(self, *path: str | int) -> Iterator[None]:
        """Turns a BadValue into this file's error, for the value at `path` or one inside it."""
        try:
            yield
        except BadValue as bad:
            raise self.error((*path, *bad.path), bad.problem) from None

    def error(self, path: KeyPath, problem: str, *details: str) -> ArgumentError:
        """The error that the value at `path` has `problem`."""
        message = f"{path_text(path)} {problem}"
        return file_error(self.code, message, self.file, self.line(*path), *details)

    def site(self, *path: str | int) -> Site | None:
        return None if self.file is None else Site(self.file, self.line(*path))

    def line(self, *path: str | int) -> int:
        """The line of the value at `path`, or else of the nearest table around it, or else 0."""
        path = self._normalized(path)
        while path and path not in self._lines:
            path = path[:-1]
        return self._lines.get(path, 0)

    @cached_property
    def _lines(self) -> dict[KeyPath, int]:
        return {self._normalized(path): line for path, line in _KeyScanner(self.text).lines.items()}

    def _normalized(self, path: KeyPath) -> KeyPath:
        return tuple(self._normalize(key) if isinstance(key, str) else key for key in path)


@contextmanager
def inside(*path: str | int) -> Iterator[None]:
    """Says that the block checks the value at `path`."""
    try:
        yield
    except BadValue as bad:
        bad.path = (*path, *bad.path)
        raise


def path_text(path: KeyPath) -> str:
    """A path as users read it, such as `nics[0].name`."""
    text = ""
    for key in path:
        if isinstance(key, str) and re.fullmatch(rf"[\w-]{{1,{_MAX_SHOWN}}}", key):
            text += f".{key}"
        elif isinstance(key, int):
            text += f"[{key}]"
        else:
            text += f".{as_toml(key)}"
    return text.removeprefix(".")


def as_toml(value: object) -> str:
    """A value for a message: shortened, and spelled much as in a file."""
    if isinstance(value, int) and value.bit_length() > 64:
        return "a huge number"
    try:
        text = json.dumps(value, ensure_ascii=False, default=str)
    except (ValueError, TypeError, RecursionError):
        return f"a {type(value).__name__} that cannot be shown"
    return printable(text if len(text) <= _MAX_SHOWN else text[: _MAX_SHOWN - 3] + "...")


def must_be(wanted: str, value: object) -> BadValue:
    """The problem that `value` is not what `wanted` describes, such as "a table"."""
    problem = f"must be {wanted}, not {as_toml(value)}"
    is_quoted = isinstance(value, str) and re.fullmatch(r"(?i)-?[0-9.]+|true|false", value)
    if is_quoted and "in quotes" not in wanted:
        problem += "; numbers, true and false are written without quotes"
    return BadValue(problem)


def unknown_key(key: str, keys: Collection[str]) -> BadValue:
    """The problem that a key is none of `keys`, with the closest of them as advice."""
    from difflib import get_close_matches

    close = get_close_matches(key[:_MAX_TEXT].lower(), keys, 1)
    advice = f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(keys)}"
    return BadValue(f"is not a known key; {advice}")


def check_table(
    value: Any, required: Collection[str] = (), optional: Collection[str] = ()
) -> Mapping[str, Any]:
    """A table that has every required key, and no other key that is not optional."""
    if not isinstance(value, Mapping):
        raise must_be("a table", value)
    for key in value:
        if key not in required and key not in optional:
            with inside(key):
                raise unknown_key(key, (*required, *optional))
    if missing := [key for key in required if key not in value]:
        raise BadValue(f"lacks {', '.join(missing)}")
    return value


def check_list(value: Any, of: str, length: int | None = None) -> list[Any]:
    """A list, of `length` items if that is given. `of` describes the items, such as "GPUs"."""
    if not isinstance(value, list) or length not in (None, len(value)):
        raise must_be(f"a list of {of}", value)
    return value


def check_items(value: Any, of: str, check: Callable[[Any], _Item]) -> tuple[_Item, ...]:
    """What `check` makes of each item of a list."""
    items = []
    for index, item in enumerate(check_list(value, of)):
        with inside(index):
            items.append(check(item))
    return tuple(items)


def check_text(value: Any) -> str:
    """One short line of text."""
    if not isinstance(value, str) or len(value) > _MAX_TEXT or _CONTROL.search(value):
        raise must_be(f"a line of at most {_MAX_TEXT} characters, in quotes", value)
    return value


def check_choice(value: Any, choices: Collection[str]) -> str:
    """One of the lower-case `choices`, which the file may write in any case."""
    if not isinstance(value, str) or value.lower() not in choices:
        raise BadValue(f"must be one of {', '.join(choices)}, not {as_toml(value)}")
    return value.lower()


def check_boolean(value: Any) -> bool:
    if not isinstance(value, bool):
        raise must_be("true or false", value)
    return value


def check_integer(value: Any, minimum: int, maximum: int, what: str = "an integer") -> int:
    if type(value) is not int or not minimum <= value <= maximum:
        raise must_be(f"{what} from {minimum:,} to {maximum:,}", value)
    return value


def check_number(
    value: Any, unit: str, *, may_be_zero: bool = False, maximum: float = _MAX_NUMBER
) -> float:
    """An integer or a float from 0.001 to `maximum`, in `unit`."""
    if type(value) in (int, float) and (
        _MIN_NUMBER <= value <= maximum or (may_be_zero and value == 0)
    ):
        return float(value)
    wanted = f"a number from {_MIN_NUMBER} to {maximum:,.0f} ({unit})"
    raise must_be(f"0 or {wanted}" if may_be_zero else wanted, value)


class _Token(NamedTuple):
    """A string, a punctuation mark or a run of other characters, and the line where it starts."""

    text: str
    line: int


class _KeyScanner:
    """A scanner that finds the line of every key and list item, which tomllib does not report.

    The text must be valid TOML. `lines` has the first line that mentions each path.
    """

    def __init__(self, text: str) -> None:
        self.lines: dict[KeyPath, int] = {}
        self._array_lengths = Counter[KeyPath]()
        self._tokens = deque[_Token]()
        line = 1
        for token in re.findall(_TOKEN, text, re.DOTALL):
            if not token.startswith(("#", "\n")):
                self._tokens.append(_Token(token, line))
            line += token.count("\n")
        table: KeyPath = ()
        while self._tokens:
            if self._tokens[0].text == "[":
                table = self._scan_header()
            else:
                self._scan_pair(table)

    def _scan_header(self) -> KeyPath:
        """Scans `[a.b]` or `[[a.b]]`, and returns the path of the table that it opens."""
        line = self._tokens.popleft().line
        is_array = self._skip("[")
        *parents, last = self._scan_key("]")
        path: KeyPath = ()
        for key in parents:
            path = self._last_item((*path, key))
        path = (*path, last)
        if is_array:
            self._skip("]")
            self._array_lengths[path] += 1
            path = self._last_item(path)
        self._record(path, line)
        return path

    def _last_item(self, path: KeyPath) -> KeyPath:
        """In a header, the name of an array of tables stands for its latest table."""
        length = self._array_lengths[path]
        return (*path, length - 1) if length else path

    def _scan_pair(self, table: KeyPath) -> None:
        line = self._tokens[0].line
        self._scan_value((*table, *self._scan_key("=")), line)

    def _scan_value(self, path: KeyPath, line: int) -> None:
        self._record(path, line)
        first = self._tokens.popleft().text
        if first == "{":
            while not self._skip("}"):
                self._scan_pair(path)
                self._skip(",")
        elif first == "[":
            index = 0
            while not self._skip("]"):
                self._scan_value((*path, index), self._tokens[0].line)
                self._skip(",")
                index += 1

    def _scan_key(self, end: str) -> list[str]:
        """The parts of a dotted key, which runs up to the token `end`."""
        spelling = ""
        while not self._skip(end):
            spelling += self._tokens.popleft().text
        parts = []
        nested = tomllib.loads(f"{spelling} = 0")
        while nested:
            part, nested = nested.popitem()
            parts.append(part)
        return parts

    def _skip(self, text: str) -> bool:
        """Drops the next token if it is `text`, and says whether it was."""
        found = self._tokens[0].text == text
        if found:
            self._tokens.popleft()
        return found

    def _record(self, path: KeyPath, line: int) -> None:
        while path and path not in self.lines:
            self.lines[path] = line
            path = path[:-1]


def read_key(table: Mapping[str, Any], key: str, read: Callable[[Any], _Item]) -> _Item:
    """The value of `key` as `read` checks it, with any error placed at that key."""
    with inside(key):
        return read(table[key])
