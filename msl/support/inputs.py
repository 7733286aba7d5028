"""Reads input files: plain, compressed or from standard input, within a limit, as bytes or text."""

import codecs
import io
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import IO, cast

from msl.diagnostics import Diagnostic, MslError, Site, unreadable
from msl.support.outputs import record_input
from msl.support.units import format_size

MAX_TEXT_BYTES = 1 << 20
GZIP_MAGIC, XZ_MAGIC = b"\x1f\x8b", b"\xfd7zXZ\x00"
_SPOOL_MEMORY = 32 << 20

Refusal = Callable[[str, Site], MslError]
"""Makes the error for a problem at a place."""

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(file: str, kind: str, refusal: Refusal) -> str:
    """The text of `file`, or of standard input for `-`. `kind` is such as "a job file"."""
    record_input(file)
    try:
        if file == "-":
            data = sys.stdin.buffer.read(MAX_TEXT_BYTES + 1)
        else:
            with open(file, "rb") as stream:
                data = stream.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise unreadable(file, error) from None
    if len(data) <= MAX_TEXT_BYTES and data.startswith((GZIP_MAGIC, XZ_MAGIC)):
        data = _decompressed_start(data, file, refusal)
    if len(data) > MAX_TEXT_BYTES:
        raise refusal(f"{kind} has at most {MAX_TEXT_BYTES >> 20} MiB", Site(file))
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and 0 in data[:2]:
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.decode("cp1252" if encoding == "utf-8" else encoding, errors="replace")
    text = text.replace("\ufeff", "").replace("\xa0", " ").rstrip("\x1a\0")
    return re.sub(r"\r\r\n|\r\n?", "\n", text)


def _decompressed_start(data: bytes, file: str, refusal: Refusal) -> bytes:
    import gzip
    import lzma
    import zlib

    opener = gzip.open if data.startswith(GZIP_MAGIC) else lzma.open
    try:
        with opener(io.BytesIO(data)) as stream:
            return stream.read(MAX_TEXT_BYTES + 1)
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise refusal(f"the compressed file is damaged or cut: {error}", Site(file)) from None


@contextmanager
def spooled(pieces: Iterable[bytes]) -> Iterator[IO[bytes]]:
    """A stream of unknown length as a file, kept on disk and without a name if it is long."""
    from tempfile import SpooledTemporaryFile

    with SpooledTemporaryFile(_SPOOL_MEMORY) as spool:
        for piece in pieces:  # `writelines` would hold them all in memory first
            spool.write(piece)
        spool.seek(0)
        yield spool


def line_at(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1


_LONGEST_LINE = 1 << 16
_LOG_PIECE = 1 << 20


def lines_of(path: str, most_bytes: int) -> Iterator[str]:
    """A very long line comes in pieces."""
    record_input(path)
    try:
        with _measured(path, most_bytes) as file:
            is_wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            file.seek(0)
            text = io.TextIOWrapper(file, "utf-16" if is_wide else "utf-8-sig", errors="replace")
            while line := text.readline(_LONGEST_LINE):
                yield line.replace("\xa0", " ")  # as pasted from a web page
    except OSError as error:
        raise unreadable(path, error) from None


@contextmanager
def _measured(path: str, max_bytes: int) -> Iterator[IO[bytes]]:
    """The file, known to be within the limit before time is spent on its lines."""

    def check(size: int) -> None:
        if size > max_bytes:
            problem = f"this file is over the limit of {format_size(max_bytes)}"
            raise refusal("limit", problem, path)

    def pieces(stream: IO[bytes]) -> Iterator[bytes]:
        size = 0
        while piece := stream.read(_LOG_PIECE):
            size += len(piece)
            check(size)
            yield piece

    with open(path, "rb") as file:
        if os.path.isfile(path):
            check(os.path.getsize(path))
            yield file
        else:
            with spooled(pieces(file)) as spool:
                yield spool


MAX_FILE_BYTES = 1 << 30
"""After decompression; twice the largest file that a runtime loads."""

_COMPRESSED = GZIP_MAGIC, XZ_MAGIC
BEFORE_MARKUP = b"\xef\xbb\xbf\xff\xfe\x00 \t\r\n"
_PIECE = 1 << 22
_START_BYTES = 4096
_KEPT_UNMEASURED = 1 << 27


def refusal(code: str, message: str, file: str, line: int = 0) -> MslError:
    """An error of one line; the file's own text is not quoted, as it may be anything."""
    return MslError(Diagnostic(code, message, Site(file, line), quotes_source=False))


def display_name(path: str) -> str:
    return "<stdin>" if path == "-" else path


def leading_text(data: bytes) -> str:
    """A file's first characters, after any byte-order mark and white space."""
    return data[:_START_BYTES].lstrip(BEFORE_MARKUP)[:16].decode("latin-1").replace("\0", "")


def is_data(start: bytes) -> bool:
    """Whether a file that begins so is compressed, XML or JSON, and so is no script."""
    return start.startswith(_COMPRESSED) or leading_text(start).startswith(("<", "{", "["))


def is_schedule(path: str) -> bool:
    """Whether `path` names a compiled file, rather than a script or a library algorithm.

    Its content decides. A name that promises data is never run, whatever the file holds.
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


def read_bytes(path: str) -> bytes:
    name = display_name(path)
    record_input(path)
    try:
        if path == "-":
            data = _whole(sys.stdin.buffer, name)
        else:
            with open(path, "rb") as file:
                _check_size(os.fstat(file.fileno()).st_size, name)
                data = _whole(file, name)
    except OSError as error:
        raise unreadable(name, error) from None
    return _decompressed(data, name) if data.startswith(_COMPRESSED) else data


def _whole(stream: IO[bytes], name: str) -> bytes:
    """A stream may be endless, so a long one is measured before it is kept in memory."""
    if stream.seekable():
        return b"".join(_pieces(stream, name))
    with spooled(_pieces(stream, name)) as spool:
        return spool.read()


def _decompressed(data: bytes, name: str) -> bytes:
    import gzip
    import lzma
    import zlib

    def pieces() -> Iterator[bytes]:
        opener = gzip.open if data.startswith(GZIP_MAGIC) else lzma.open
        with opener(io.BytesIO(data)) as stream:
            yield from _pieces(cast(IO[bytes], stream), name)

    try:
        # A large file is measured before it is kept, so that a bomb takes little memory.
        kept: list[bytes] = []
        size = 0
        for piece in pieces():
            size += len(piece)
            kept = [*kept, piece] if size <= _KEPT_UNMEASURED else []
        return b"".join(kept or pieces())
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise refusal("not-xml", f"the compressed file is damaged or cut: {error}", name) from None


def _pieces(stream: IO[bytes], name: str) -> Iterator[bytes]:
    size = 0
    while piece := stream.read(_PIECE):
        if not size and not piece.startswith(_COMPRESSED):
            start = piece.lstrip(BEFORE_MARKUP)
            if (start and not start.startswith(b"<")) or piece.startswith(bytes(4)):
                raise refusal("not-xml", "this is not XML: it does not begin with a tag", name, 1)
        size += len(piece)
        _check_size(size, name)
        yield piece


def _check_size(size: int, name: str) -> None:
    if size > MAX_FILE_BYTES:
        raise refusal("limit", f"the XML is over the limit of {format_size(MAX_FILE_BYTES)}", name)
