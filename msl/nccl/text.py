"""The lines of a dump or a log, however it was saved."""

import codecs
import io
from collections.abc import Iterator

from msl.diagnostics import Site, unreadable
from msl.nccl.limits import refusal
from msl.quantities import format_size

_LONGEST_LINE = 1 << 16


def lines_of(path: str, most_bytes: int) -> Iterator[str]:
    """A very long line comes in pieces."""
    try:
        with open(path, "rb") as file:
            is_wide = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            text = io.TextIOWrapper(file, "utf-16" if is_wide else "utf-8-sig", errors="replace")
            left = most_bytes
            while line := text.readline(_LONGEST_LINE):
                if (left := left - len(line)) < 0:
                    problem = f"this file is over the limit of {format_size(most_bytes)}"
                    raise refusal("limit", problem, Site(path))
                yield line.replace("\xa0", " ")  # as pasted from a web page
    except OSError as error:
        raise unreadable(path, error) from None
