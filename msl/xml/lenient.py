"""Reads tags as any XML parser would, for files that the runtimes' scanner rejects."""

import codecs
import re
from collections.abc import Mapping

from msl.xml.scanner import Handler, Unreadable

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_LONGEST_FEED = 1 << 16


class _Events:
    """lxml's parser target. It builds no tree, and counts lines, as lxml stops at 65535."""

    def __init__(self, handler: Handler) -> None:
        self._handler = handler
        self.line = 1
        self.depth = 0
        self.finished = False

    def start(self, tag: str, attributes: Mapping[str, str]) -> None:
        self.depth += 1
        self._handler.start(tag.rpartition("}")[2], dict(attributes), self.line)

    def end(self, tag: str) -> None:
        self.depth -= 1
        self.finished = self.depth == 0
        self._handler.end()

    def close(self) -> None:
        """lxml asks every target for its result; this one has none."""


def parse(data: bytes, handler: Handler) -> None:
    """Feeds the first element to `handler`. Whatever follows it is left unread."""
    from lxml import etree

    events = _Events(handler)
    parser = etree.XMLParser(
        target=events,  # type: ignore[arg-type]
        resolve_entities=False,
        no_network=True,
        load_dtd=False,
    )
    pieces = re.finditer(rb"[^>]{1,%d}+>?|>" % _LONGEST_FEED, _as_plain_utf8(data))
    try:
        for piece in pieces:
            events.line += piece[0].count(b"\n")
            parser.feed(piece[0])
            if events.finished:
                return
        parser.close()
    except etree.XMLSyntaxError as error:
        if not events.finished:
            at_end = not any(piece[0].strip() for piece in pieces)
            cause = re.sub(r",? line \d+, column \d+$", "", " ".join(str(error.msg).split()))
            reason = "the file is cut short" if at_end and events.depth else "this is not XML"
            raise Unreadable(max(1, error.lineno or 0), f"{reason}: {cause[:120]}") from None


def _as_plain_utf8(data: bytes) -> bytes:
    """The text without what trips an XML parser but says nothing: a declaration, which often names
    an encoding that the text no longer has, and the `--` and `&` that the runtimes let pass."""
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), None)
    if encoding is None and 0 in data[:2]:
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    try:
        text = data.decode(encoding or "utf-8-sig", errors="replace" if encoding else "strict")
    except UnicodeDecodeError:
        text = data.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    text = re.sub(r"\A(\s*+)<\?xml\s[^>\n]*\?>", r"\1", text)
    text = re.sub(r"(?s)<!--.*?(?:-->|\Z)", lambda comment: "\n" * comment[0].count("\n"), text)
    return re.sub(r"&(?!#?\w{1,20};)", "&amp;", text).encode()
