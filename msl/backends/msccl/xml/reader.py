"""Reads anyone's MSCCL XML, and says what in its text each runtime would refuse."""

import codecs
import re
from collections.abc import Iterator, Mapping

from msl.backends.msccl.targets import MscclTarget
from msl.backends.msccl.xml.builder import Builder, Document, Meaningless
from msl.backends.msccl.xml.scanner import Handler, Unreadable, scan
from msl.diagnostics import Diagnostic, MslError, Site
from msl.support.inputs import BEFORE_MARKUP, display_name, read_bytes, refusal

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


MAX_TAGS = 1 << 23


def read_file(path: str) -> Document:
    """Reads a plain or compressed file, or standard input for `-`."""
    return read_xml(read_bytes(path), display_name(path))


def read_xml(data: bytes, file: str) -> Document:
    """A file means what the runtimes' scanner makes of it; if that fails, what XML makes of it.

    Raises MslError if it means nothing either way; the code is `load` for a faulty element.
    """
    if not data.strip(BEFORE_MARKUP):
        raise refusal("not-xml", "the file is empty", file)
    if (tags := max(data.count(b"<"), data.count(b">"))) > MAX_TAGS:
        raise refusal("limit", f"{tags:,} tags are over msl's limit of {MAX_TAGS:,}", file)
    builder = Builder(file)
    try:
        scan(data, builder)
        return builder.document()
    except (Unreadable, Meaningless) as failure:
        line, reason, is_lexical = failure.line, failure.reason, isinstance(failure, Unreadable)
    builder = Builder(file)
    try:
        parse(data, builder)
    except Meaningless as failure:
        raise MslError(Diagnostic("load", failure.reason, Site(file, failure.line))) from None
    except Unreadable as failure:
        if not is_lexical:
            raise MslError(Diagnostic("load", reason, Site(file, line))) from None
        raise refusal("not-xml", failure.reason, file, failure.line) from None
    message = f"the runtimes' scanner rejects {reason}"
    if not is_lexical:
        message = f"to the runtimes' scanner, {reason}: it keeps 16, each after one plain space"
    remedy = "`mslc compile` on this file writes it in the form that they read"
    document = builder.document()
    document.remarks.insert(0, Diagnostic("load", message, Site(file, line), (remedy,)))
    return document


def text_faults(document: Document, target: MscclTarget) -> Iterator[Diagnostic]:
    """What `target` refuses in the file's text, as opposed to its schedule; and notes on it."""
    schedule, numbers = document.schedule, document.step_numbers
    yield from document.remarks
    if missing := [a for a in target.required_attributes if a not in document.algo_attributes]:
        yield Diagnostic("load", f"<algo> lacks {', '.join(missing)}", schedule.site)
    if target.algo_comes_first and not document.algo_is_first:
        yield Diagnostic("load", "<algo> must be the file's first element", schedule.site)
    outside = (numbers < 0) | (numbers >= target.max_steps)
    # In a threadblock that is too long, the verifier says so itself.
    outside &= schedule.blocks.length[schedule.block_of_steps()] <= target.max_steps
    if outside.any():
        step = int(outside.argmax())
        message = f"s={numbers[step]} is outside 0 to {target.max_steps - 1}"
        yield Diagnostic("load", message, schedule.site_of(step))
