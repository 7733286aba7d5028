"""Errors and warnings, each with a stable code and the file and line that it is about."""

import linecache
import os
import sys
from collections.abc import Iterable
from functools import cache
from types import FrameType
from typing import Literal, NamedTuple

_PACKAGE = os.path.dirname(os.path.abspath(__file__)) + os.sep
_LIBRARY = _PACKAGE + "algorithms" + os.sep
_COMMAND_LINE = _PACKAGE + "cli" + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_MAX_QUOTE = 160

_registered_scripts: set[str] = set()


class Site(NamedTuple):
    """A line of a script or of an input file. Line 0 stands for the whole file."""

    file: str
    line: int = 0

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


class Diagnostic(NamedTuple):
    """One error, warning or note. `code` is stable; the wording is not."""

    code: str
    message: str
    site: Site | None = None
    details: tuple[str, ...] = ()
    notes: tuple[tuple[Site | None, str], ...] = ()
    severity: Literal["error", "warning", "note"] = "error"
    quotes_source: bool = True

    def __str__(self) -> str:
        lines = [f"{self.site or 'mslc'}: {self.severity}[{self.code}]: {self.message}"]
        if self.site and self.quotes_source and (source := _source_line(self.site)):
            lines.append(f"{self.site.line:5} | {source}")
        lines += (f"      {detail}" for detail in self.details)
        lines += (f"{site}: note: {text}" if site else f"note: {text}" for site, text in self.notes)
        return "\n".join(lines)


class MslError(Exception):
    """An error in a program or a file; `diagnostics` says what is wrong and where."""

    def __init__(self, *diagnostics: Diagnostic) -> None:
        super().__init__(*diagnostics)
        self.diagnostics = diagnostics

    @property
    def code(self) -> str:
        """The code of the first diagnostic."""
        return self.diagnostics[0].code

    def __str__(self) -> str:
        return "\n".join(map(str, self.diagnostics))


class ArgumentError(MslError, ValueError):
    """An error in a value or a file that a call was given."""


class ArgumentTypeError(ArgumentError, TypeError):
    """An error of giving a call an argument of the wrong type, or one that it does not take."""


class MeshError(ArgumentError):
    """An error in a mesh of ranks. It prints as its bare message, which programs may compare."""

    def __str__(self) -> str:
        return self.diagnostics[0].message


class ContextError(MslError, RuntimeError):
    """An error of making a call outside its program's `with` block, or inside another's."""


def bad_call(code: str, message: str, *details: str) -> ArgumentError:
    """An error placed at the script line that is running now."""
    return ArgumentError(Diagnostic(code, message, script_site(), details))


def bad_mesh(message: str) -> MeshError:
    return MeshError(Diagnostic("bad-argument", message, script_site()))


def wrong_type(what: str, expected: str, value: object, *details: str) -> ArgumentTypeError:
    """The error for a `value` of `what` that is not as `expected`, placed as by `bad_call`."""
    message = f"{what} must be {expected}, not {value!r:.80}"
    return ArgumentTypeError(Diagnostic("bad-argument", message, script_site(), details))


def file_error(
    code: str, message: str, file: str | None, line: int = 0, *details: str
) -> ArgumentError:
    """An error in an input file; `file` is None for content that a caller gave as a dict."""
    return file_error_at(code, message, None if file is None else Site(file, line), *details)


def file_error_at(code: str, message: str, site: Site | None, *details: str) -> ArgumentError:
    """An error at a site in an input file.

    The line is not quoted, as the file may be compressed or in any encoding.
    """
    return ArgumentError(Diagnostic(code, message, site, details, quotes_source=False))


def unreadable(file: str, error: OSError) -> ArgumentError:
    """The error for a file that the operating system cannot read."""
    return file_error("no-input", f"cannot read the file: {error.strerror}", file)


def warning(code: str, message: str, site: Site | None = None, *details: str) -> Diagnostic:
    return Diagnostic(code, message, site, details, severity="warning")


def register_script(file: str, text: str) -> None:
    """Makes `file` a script wherever it lies, and `text` what diagnostics quote from it."""
    lines = [line + "\n" for line in text.split("\n")]
    linecache.cache[file] = len(text), None, lines, file  # without a time, it is never reread
    _registered_scripts.add(file)
    is_script.cache_clear()


@cache
def is_script(file: str) -> bool:
    """Whether code from `file` is an algorithm's, rather than msl's or Python's own."""
    if file in _registered_scripts:
        return True
    if file.startswith(_PACKAGE):
        return file.startswith(_LIBRARY)
    installed = file.startswith(_STANDARD_LIBRARY) or f"{os.sep}site-packages{os.sep}" in file
    return not (installed or file.startswith("<frozen"))


def script_frame(frame: FrameType | None) -> FrameType | None:
    """The innermost frame, from `frame` outwards, that belongs to a script."""
    while frame is not None and not frame.f_code.co_filename.startswith(_COMMAND_LINE):
        if is_script(frame.f_code.co_filename):
            return frame
        frame = frame.f_back
    return None


def script_site() -> Site | None:
    """The line of a script that is running now, if there is one."""
    frame = script_frame(sys._getframe(1))
    return None if frame is None else Site(frame.f_code.co_filename, frame.f_lineno)


def printable(text: str, replacement: str = " ") -> str:
    """`text` with `replacement` for each character that a terminal would act on or hide."""
    return "".join(letter if letter.isprintable() else replacement for letter in text)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def spans(numbers: Iterable[int], max_runs: int = 8) -> str:
    """Numbers as short text, such as `0-3, 7`."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    shown = [str(low) if low == high else f"{low}-{high}" for low, high in runs[:max_runs]]
    if len(runs) > max_runs:
        shown.append("...")
    return ", ".join(shown)


def _source_line(site: Site) -> str:
    if os.path.exists(site.file) and not os.path.isfile(site.file):
        return ""  # a pipe cannot be read twice
    linecache.checkcache(site.file)
    text = linecache.getline(site.file, site.line).rstrip()
    text = printable(text[: _MAX_QUOTE + 1])
    return text if len(text) <= _MAX_QUOTE else text[:_MAX_QUOTE] + "..."
