"""Reads anyone's MSCCL XML, and says what in its text each runtime would refuse."""

from collections.abc import Iterator

from msl.diagnostics import Diagnostic, MslError, Site
from msl.ir.targets import Target
from msl.support.inputs import BEFORE_MARKUP, display_name, read_bytes, refusal
from msl.xml import lenient
from msl.xml.builder import Builder, Document, Meaningless
from msl.xml.scanner import Unreadable, scan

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
        lenient.parse(data, builder)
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


def text_faults(document: Document, target: Target) -> Iterator[Diagnostic]:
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
