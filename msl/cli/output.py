"""Keeps standard output for the result alone."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout

from msl.diagnostics import Diagnostic
from msl.files import in_slices, write_whole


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
    if path is None or path == "-":
        sys.stdout.writelines(in_slices(text))
        sys.stdout.flush()
    else:
        write_whole(path, text)


def show(text: str) -> None:
    """Prints a report, which may hold names that the terminal's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def warn(diagnostics: Iterable[Diagnostic], quiet: bool = False) -> None:
    for diagnostic in diagnostics:
        if not (quiet and diagnostic.severity == "note"):
            print(diagnostic, file=sys.stderr)
