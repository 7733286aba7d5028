"""Reads input within a limit, and text in whatever encoding and line endings it was saved with."""

import codecs
import io
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import IO

from msl.diagnostics import MslError, Site, unreadable
from msl.files import record_input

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
