"""Writes files whole or not at all."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress

_SLICE = 1 << 22


def in_slices(text: str) -> Iterator[str]:
    """`text` in parts, so that encoding it needs little memory."""
    return (text[start : start + _SLICE] for start in range(0, len(text), _SLICE))


def write_whole(path: str, text: str) -> None:
    existing = os.stat(path) if os.path.exists(path) else None
    if existing and not stat.S_ISREG(existing.st_mode):  # a device or a pipe cannot be replaced
        with open(path, "w", encoding="utf-8", newline="") as file:
            file.writelines(in_slices(text))
        return
    final = os.path.realpath(path)
    temporary = os.path.join(os.path.dirname(final), f".mslc-{os.getpid()}.tmp")
    try:
        with open(temporary, "w", encoding="utf-8", newline="") as file:
            file.writelines(in_slices(text))
        if existing:
            os.chmod(temporary, stat.S_IMODE(existing.st_mode))
        os.replace(temporary, final)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        with suppress(OSError):
            os.remove(temporary)
