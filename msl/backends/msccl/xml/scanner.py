"""Reads tags as the runtimes' own scanner does, and fails exactly where that fails."""

import re
from typing import Protocol

_KEPT_ATTRIBUTES = 16
"""The scanner drops the attributes of a tag after this many."""
_NAME = r"[^ >/\n\r=]{0,253}+"
_VALUE = r"""=["'][^"]{0,255}+\""""
_START = rf"<({_NAME})((?: {_NAME}(?:{_VALUE})?+)*+)"
_COMMENT = r"<!--(?=[^ >/\n\r=]{0,250}+[ >/\n\r]).*?-->"
_TAG = re.compile(
    rf"([ \n\r]*+)(?:{_COMMENT}|</({_NAME})>|(?!</|<!--){_START}(/{_NAME})?+>)", re.DOTALL
)
_ATTRIBUTE = re.compile(r""" ([^ =]*+)(?:=(["'])([^"]*+)")?""")
_PLAIN_ATTRIBUTE = re.compile(r' ([^ =]++)="([^"]*+)"')


class InvalidSyntax(Exception):
    """The error for text that cannot be read any further."""

    def __init__(self, line: int, reason: str) -> None:
        super().__init__(line, reason)
        self.line, self.reason = line, reason


class TagHandler(Protocol):
    """The receiver of the tags that a scanner or a parser finds."""

    def start(self, name: str, attributes: dict[str, str], line: int) -> None: ...

    def end(self) -> bool:
        """Closes the innermost element, and says whether the loader reads that element."""

    def take_steps(self, text: str, position: int, line: int) -> tuple[int, int]:
        """May read the elements after an opening tag. Returns the position and line after them."""


def scan(data: bytes, handler: TagHandler) -> None:
    """Feeds every tag to `handler`. Raises InvalidSyntax where the runtimes' scanner would fail."""
    text = data.decode("latin-1")  # the scanner knows only bytes
    newline = "\n" if "\n" in text else "\r"
    opened: list[tuple[str, int]] = []
    position, counted, line = 0, 0, 1
    while match := _TAG.match(text, position):
        position = match.end()
        line += text.count(newline, counted, start := match.end(1))
        counted = start
        _, closed, name, attributes, closes_itself = match.groups()
        if closed is not None:
            # Inside an element that the loader skips, any name closes any element.
            if not opened or (handler.end() and opened[-1][0] != closed):
                raise InvalidSyntax(*_unclosed(opened, line, "a closing tag that does not match"))
            opened.pop()
        elif name is not None:
            handler.start(name, _attributes(attributes), line)
            if closes_itself:
                handler.end()
            else:
                opened.append((name, line))
                line += text.count(newline, start, position)
                position, line = handler.take_steps(text, position, line)
                counted = position
    position = len(text) - len(text[position:].lstrip(" \n\r"))
    line += text.count(newline, counted, position)
    if position < len(text):
        raise InvalidSyntax(line, _reason(text, position))
    if opened:
        raise InvalidSyntax(*_unclosed(opened, line, "an element that is never closed"))


def _attributes(text: str) -> dict[str, str]:
    """Returns the attributes that the scanner keeps.

    The first of a repeated name wins. Every word, and every doubled space, counts as an attribute.
    """
    if text.count(" ") <= _KEPT_ATTRIBUTES and "'" not in text:
        return dict(reversed(_PLAIN_ATTRIBUTE.findall(text)))
    kept = _ATTRIBUTE.findall(text)[:_KEPT_ATTRIBUTES]
    return {name: value for name, quote, value in reversed(kept) if quote}


def _unclosed(opened: list[tuple[str, int]], line: int, reason: str) -> tuple[int, str]:
    """Returns the line and the reason to report for elements that do not close properly.

    The scanner takes an XML declaration for an element that never closes, so that is blamed first.
    """
    for name, start in opened:
        if name.startswith(("?", "!")):
            return start, _reason(f"<{name}", 0)
    return line, reason


def _reason(text: str, position: int) -> str:
    """Why no tag can be read at `position`."""
    rest = text[position : position + 8192]
    if rest.startswith(("\xff\xfe", "\xfe\xff", "\0")) or rest[1:2] == "\0":
        return "text in UTF-16 or UTF-32"
    for start, what in (
        ("\xef\xbb\xbf", "a byte-order mark"),
        ("\t", "a tab between tags"),
        ("<?", "an XML declaration"),
        ("<!--", "a comment that is not closed, or has `=` in its first word"),
        ("<!", "a DOCTYPE or CDATA section"),
        ("</", "a closing tag with anything but its name in it"),
    ):
        if rest.startswith(start):
            return what
    if not (tag := re.match(_START, rest)):
        return "text between tags"
    good, bad = rest[: tag.end()], rest[tag.end() :]
    for found, what in (
        ("='" in good or bad.startswith("='"), "a value in single quotes"),
        (bad.startswith("\t") or "\t" in re.sub('"[^"]*"', "", good), "a tab inside a tag"),
        (bad.startswith(("\n", "\r")), "a line break inside a tag"),
        (bad.startswith('="') and '"' in bad[2:], "a value of over 255 bytes"),
        (bad.startswith("= "), "spaces around `=`"),
    ):
        if found:
            return what
    return "a tag that is cut short or malformed"
