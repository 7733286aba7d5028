"""The lines of a dump or a log, however it was saved."""

import codecs
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from msl.diagnostics import Site, unreadable
from msl.files import record_input
from msl.nccl.limits import refusal
from msl.quantities import format_size
from msl.text_files import spooled

_LONGEST_LINE = 1 << 16
_PIECE = 1 << 20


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
            raise refusal("limit", problem, Site(path))

    def pieces(stream: IO[bytes]) -> Iterator[bytes]:
        size = 0
        while piece := stream.read(_PIECE):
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
