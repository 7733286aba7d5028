"""Reads MSCCL XML from any source, and says what in its text each runtime would reject."""

import re
from collections.abc import Iterator, Mapping

import numpy as np

from msl.backends.msccl.targets import MscclTarget
from msl.backends.msccl.xml.builder import Document, DocumentBuilder, InvalidElement
from msl.backends.msccl.xml.dialects import DialectReader
from msl.backends.msccl.xml.scanner import InvalidSyntax, TagHandler, scan
from msl.diagnostics import Diagnostic, MslError, Site, file_error
from msl.support.inputs import BEFORE_MARKUP, decode_text

MAX_TAGS = 1 << 23
_MAX_FEED_BYTES = 1 << 16
_COUNTED_BYTES = 1 << 18


def read_xml(data: bytes, file: str, for_repair: bool = False) -> Document:
    """Reads a file as the runtimes' scanner does or, if that fails, as an XML parser does.

    Raises MslError if both fail. The error's code is `load` for a faulty element. `for_repair` also
    takes an incomplete header and the old dialects.
    """
    if not data.lstrip(BEFORE_MARKUP):
        raise file_error("not-xml", "the file is empty", file)
    if (tags := _count_tags(data)) > MAX_TAGS:
        raise file_error("limit", f"{tags:,} tags are over msl's limit of {MAX_TAGS:,}", file)
    new_builder = DialectReader if for_repair else DocumentBuilder
    builder = new_builder(file)
    try:
        scan(data, builder)
        return builder.document()
    except (InvalidSyntax, InvalidElement) as failure:
        line, reason = failure.line, failure.reason
        is_lexical = isinstance(failure, InvalidSyntax)
    builder = new_builder(file)
    try:
        _parse_leniently(data, builder)
    except InvalidElement as failure:
        site = Site(file, failure.line)
        raise MslError(Diagnostic("load", failure.reason, site, failure.details)) from None
    except InvalidSyntax as failure:
        if not is_lexical:
            raise MslError(Diagnostic("load", reason, Site(file, line))) from None
        raise file_error("not-xml", failure.reason, file, failure.line) from None
    message = f"the runtimes' scanner rejects {reason}"
    if not is_lexical:
        message = f"to the runtimes' scanner, {reason}: it keeps 16, each after one plain space"
    remedy = "`mslc compile` on this file writes it in the form that they read"
    document = builder.document()
    document.remarks.insert(0, Diagnostic("load", message, Site(file, line), (remedy,)))
    return document


def _count_tags(data: bytes) -> int:
    """The number of `<` or of `>`, whichever is more. `bytes.count` takes many times as long."""
    letters = np.frombuffer(data, np.uint8)
    pieces = np.array_split(letters, len(letters) // _COUNTED_BYTES + 1)
    return max(sum(int(np.count_nonzero(piece == mark)) for piece in pieces) for mark in b"<>")


def text_faults(document: Document, target: MscclTarget) -> Iterator[Diagnostic]:
    """Yields what `target` rejects in the file's text, as opposed to its schedule, and notes."""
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


def _parse_leniently(data: bytes, handler: TagHandler) -> None:
    """Feeds the first element to `handler` through lxml. Whatever follows it is left unread."""
    from lxml import etree

    events = _ParserTarget(handler)
    parser = etree.XMLParser(
        target=events,  # type: ignore[arg-type]
        resolve_entities=False,
        no_network=True,
        load_dtd=False,
    )
    pieces = re.finditer(rb"[^>]{1,%d}+>?|>" % _MAX_FEED_BYTES, _as_plain_utf8(data))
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
            raise InvalidSyntax(max(1, error.lineno or 0), f"{reason}: {cause[:120]}") from None


def _as_plain_utf8(data: bytes) -> bytes:
    """Returns the text in UTF-8, without what would stop an XML parser but carries no meaning.

    That is the XML declaration, which often names an encoding that the text no longer has, and the
    comments and bare `&` that the runtimes let pass.
    """
    text = decode_text(data).replace("\r\n", "\n").replace("\r", "\n")
    text = re.sub(r"\A(\s*+)<\?xml\s[^>\n]*\?>", r"\1", text)
    text = re.sub(r"(?s)<!--.*?(?:-->|\Z)", lambda comment: "\n" * comment[0].count("\n"), text)
    return re.sub(r"&(?!#?\w{1,20};)", "&amp;", text).encode()


class _ParserTarget:
    """An lxml parser target that builds no tree. It counts lines, since lxml stops at 65535."""

    def __init__(self, handler: TagHandler) -> None:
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
