"""Keeps standard output for the result alone, and writes files whole or not at all."""

import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress

_SLICE = 1 << 22


@contextmanager
def prints_to_stderr() -> Iterator[None]:
    """Sends what a script prints to standard error, from child processes and C code too."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    # The script may close this stream, or keep it for logging.
    stream = os.fdopen(2, "w", buffering=1, errors="backslashreplace", closefd=False)
    try:
        with redirect_stdout(stream):
            yield
    finally:
        for used in stream, sys.__stdout__:
            if used and not used.closed:
                used.flush()
        os.dup2(kept, 1)
        os.close(kept)


def write_result(text: str, path: str | None) -> None:
    """Writes to `path`, or to standard output if that is None or `-`."""
    pieces = (text[start : start + _SLICE] for start in range(0, len(text), _SLICE))
    if path is None or path == "-":
        sys.stdout.writelines(pieces)
        sys.stdout.flush()
        return
    existing = os.stat(path) if os.path.exists(path) else None
    if existing and not stat.S_ISREG(existing.st_mode):  # a device or a pipe cannot be replaced
        with open(path, "w", encoding="utf-8", newline="") as file:
            file.writelines(pieces)
        return
    final = os.path.realpath(path)
    temporary = os.path.join(os.path.dirname(final), f".mslc-{os.getpid()}.tmp")
    try:
        with open(temporary, "w", encoding="utf-8", newline="") as file:
            file.writelines(pieces)
        if existing:
            os.chmod(temporary, stat.S_IMODE(existing.st_mode))
        os.replace(temporary, final)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        with suppress(OSError):
            os.remove(temporary)
