"""Reads input files as bytes, text or lines.

Every reader takes a plain file, a gzip or xz file, a pipe, or `-` for standard input, and stops
with an error at a size limit before it has used much time or memory.
"""

import io
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, cast

from msl.diagnostics import file_error, unreadable
from msl.support.outputs import record_input
from msl.support.records import Record
from msl.support.units import format_size

MAX_TEXT_BYTES = 1 << 20
"""The limit for files that people write, such as machine files and job files."""

MAX_FILE_BYTES = 1 << 30
"""The limit for a compiled file, after decompression: twice the largest that a runtime loads."""

BEFORE_MARKUP = b"\xef\xbb\xbf\xff\xfe\x00 \t\r\n"
"""The bytes of byte-order marks and white space, in UTF-8, UTF-16 and UTF-32."""

_GZIP_MAGIC = b"\x1f\x8b"
_XZ_MAGIC = b"\xfd7zXZ\x00"
_COMPRESSED = _GZIP_MAGIC, _XZ_MAGIC
_START_BYTES = 4096
_PIECE = 1 << 22
_MAX_LINE = 1 << 16
_SPOOL_MEMORY = 32 << 20
_DECOMPRESSED_MEMORY = 128 << 20


class _FileKind(Record):
    """A kind of input file: what errors call it, its size limit, and its error codes."""

    noun: str
    max_bytes: int
    damaged_code: str
    limit_code: str = "limit"
    check_start: Callable[[bytes, str], None] | None = None
    """Given the first bytes and the file's name, raises an error if the file is of another kind."""


def display_name(path: str) -> str:
    return "<stdin>" if path == "-" else path


def line_at(text: str, offset: int) -> int:
    """The number, from 1, of the line that holds the character at `offset`."""
    return text.count("\n", 0, offset) + 1


def _encoding_of(data: bytes) -> str:
    start = data[:4]
    if start.isascii() and b"\0" not in start:
        return "utf-8"  # which spares most commands the import
    from json import detect_encoding

    return detect_encoding(start)


def decode_text(data: bytes) -> str:
    """The text of a file in UTF-8, UTF-16 or UTF-32, with or without a byte-order mark.

    Version 1 of every format also admits Windows-1252, which is what unmarked text that is not
    UTF-8 is read as. In any other encoding, invalid bytes become U+FFFD.
    """
    encoding = _encoding_of(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError:
        return data.decode("cp1252" if encoding == "utf-8" else encoding, "replace")


def is_wide_text(data: bytes) -> bool:
    """Whether `decode_text` reads `data` as UTF-16 or UTF-32."""
    return not _encoding_of(data).startswith("utf-8")


def read_text(path: str, noun: str, code: str) -> str:
    """The text of a file that a person wrote or pasted, with plain spaces and `\\n` line ends.

    Errors have the code `code`, and call the file `noun`, such as "a job file".
    """
    with _opened(path, _FileKind(noun, MAX_TEXT_BYTES, code, limit_code=code)) as stream:
        text = decode_text(stream.read())
    # Web pages add no-break spaces, and DOS tools end a file with Ctrl-Z.
    text = text.replace("\ufeff", "").replace("\xa0", " ").rstrip("\x1a\0")
    return re.sub(r"\r\r\n|\r\n?", "\n", text)


def lines_of(path: str, max_bytes: int) -> Iterator[str]:
    """The lines of a log, which may be too large to keep. A very long line comes in pieces."""
    with _opened(path, _FileKind("a log or a dump", max_bytes, "no-input")) as stream:
        encoding = _encoding_of(stream.read(4))
        stream.seek(0)
        with io.TextIOWrapper(stream, encoding, errors="replace") as text:
            while line := text.readline(_MAX_LINE):
                yield line.replace("\xa0", " ")


def read_bytes(path: str) -> bytes:
    """The content of a compiled file."""
    kind = _FileKind("a compiled file", MAX_FILE_BYTES, "not-xml", check_start=_check_compiled)
    with _opened(path, kind) as stream:
        return stream.read()


def _check_compiled(start: bytes, file: str) -> None:
    """Rejects a file whose first bytes show that it is no compiled file, before more is read."""
    content = start.lstrip(BEFORE_MARKUP)
    if (content and not content.startswith((b"<", b"{", b"["))) or start.startswith(bytes(4)):
        raise file_error(
            "not-xml",
            "this is not XML or a plan: it begins with neither a tag nor a brace",
            file,
            1,
        )


def leading_text(data: bytes) -> str:
    """A file's first characters, after any byte-order mark and white space."""
    return data[:_START_BYTES].lstrip(BEFORE_MARKUP)[:16].decode("latin-1").replace("\0", "")


def is_data(start: bytes) -> bool:
    """Whether a file with these first bytes is compressed, XML or JSON, and so is no script."""
    return start.startswith(_COMPRESSED) or leading_text(start).startswith(("<", "{", "["))


def is_schedule(path: str) -> bool:
    """Whether `path` names a compiled file, rather than a script or a library algorithm.

    Its content decides. A file with a data suffix is never run, whatever the file holds.
    """
    if path == "-" or path.lower().endswith((".xml", ".json", ".gz", ".xz")):
        return True
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        start = file.read(_START_BYTES)
    # A script may begin with a list, but hardly with a tag or a quoted key.
    is_list = path.endswith(".py") and leading_text(start).startswith("[")
    return is_data(start) and not is_list


@contextmanager
def spooled(pieces: Iterable[bytes], max_memory: int = _SPOOL_MEMORY) -> Iterator[IO[bytes]]:
    """A stream of unknown length as a file, kept on disk and without a name if it is long."""
    from tempfile import SpooledTemporaryFile

    with SpooledTemporaryFile(max_memory) as spool:
        for piece in pieces:  # `writelines` would hold them all in memory first
            spool.write(piece)
        spool.seek(0)
        yield spool


@contextmanager
def _opened(path: str, kind: _FileKind) -> Iterator[IO[bytes]]:
    """The decompressed content of `path`, as a seekable stream that is within the limit."""
    name = display_name(path)
    record_input(path)
    try:
        with ExitStack() as stack:
            stream = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
            if path != "-" and os.path.isfile(path):
                _check_size(os.path.getsize(path), name, kind)
                _check_start(stream.read(_START_BYTES), name, kind)
                stream.seek(0)
            else:  # a pipe or a device has no size, and may have no end
                stream = stack.enter_context(spooled(_checked_pieces(stream, name, kind)))
            is_compressed = stream.read(len(_XZ_MAGIC)).startswith(_COMPRESSED)
            stream.seek(0)
            if is_compressed:
                pieces = _decompressed_pieces(stream, name, kind)
                stream = stack.enter_context(spooled(pieces, _DECOMPRESSED_MEMORY))
            yield stream
    except OSError as error:
        raise unreadable(name, error) from None


def _decompressed_pieces(stream: IO[bytes], name: str, kind: _FileKind) -> Iterator[bytes]:
    import gzip
    import lzma
    import zlib

    opener = gzip.open if stream.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC else lzma.open
    stream.seek(0)
    try:
        with opener(stream) as content:
            yield from _checked_pieces(cast(IO[bytes], content), name, kind)
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        message = f"the compressed file is damaged or cut: {error}"
        raise file_error(kind.damaged_code, message, name) from None


def _checked_pieces(stream: IO[bytes], name: str, kind: _FileKind) -> Iterator[bytes]:
    size = 0
    while piece := stream.read(_PIECE):
        if size == 0:
            _check_start(piece, name, kind)
        size += len(piece)
        _check_size(size, name, kind)
        yield piece


def _check_start(start: bytes, name: str, kind: _FileKind) -> None:
    if kind.check_start and not start.startswith(_COMPRESSED):
        kind.check_start(start, name)


def _check_size(size: int, name: str, kind: _FileKind) -> None:
    if size > kind.max_bytes:
        message = f"this file is over the limit of {format_size(kind.max_bytes)} for {kind.noun}"
        raise file_error(kind.limit_code, message, name)
