"""The bytes of an XML file, which may be compressed or come from standard input."""

import io
import os
import sys
from collections.abc import Iterator
from typing import IO, cast

from msl.diagnostics import Diagnostic, MslError, Site, unreadable
from msl.files import record_input
from msl.quantities import format_size
from msl.text_files import GZIP_MAGIC, XZ_MAGIC, spooled

MAX_FILE_BYTES = 1 << 30
"""After decompression; twice the largest file that a runtime loads."""

_COMPRESSED = GZIP_MAGIC, XZ_MAGIC
BEFORE_MARKUP = b"\xef\xbb\xbf\xff\xfe\x00 \t\r\n"
_PIECE = 1 << 22
_KEPT_UNMEASURED = 1 << 27


def refusal(code: str, message: str, file: str, line: int = 0) -> MslError:
    """An error of one line; the file's own text is not quoted, as it may be anything."""
    return MslError(Diagnostic(code, message, Site(file, line), quotes_source=False))


def display_name(path: str) -> str:
    return "<stdin>" if path == "-" else path


def is_schedule(path: str) -> bool:
    """Whether `path` names XML rather than a script, by its ending or else by its start."""
    if path == "-" or path.lower().endswith((".xml", ".gz", ".xz")):
        return True
    if not os.path.isfile(path) or path.endswith(".py"):
        return False
    with open(path, "rb") as file:
        start = file.read(4096)
    return start.startswith(_COMPRESSED) or start.lstrip(BEFORE_MARKUP).startswith(b"<")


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
