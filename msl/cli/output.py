"""Prints results, warnings and notes. Standard output is kept for the result alone."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from msl.diagnostics import Diagnostic, warning
from msl.support.outputs import in_slices, is_compressed_name, write_whole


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


def write_result(text: str | Iterable[str], path: str | None) -> None:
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


def show_json(value: object) -> None:
    import json  # late, as `compile` never needs it

    show(json.dumps(value, indent=2))


def diagnostic_record(diagnostic: Diagnostic) -> dict[str, Any]:
    """A diagnostic as every command's JSON holds it."""
    line = diagnostic.site.line if diagnostic.site else 0
    return {
        "code": diagnostic.code,
        "severity": diagnostic.severity,
        "line": line or None,
        "message": diagnostic.message,
        "details": list(diagnostic.details),
        "related": [
            {"line": site.line if site else None, "message": text}
            for site, text in diagnostic.notes
        ],
    }


def note(text: object, quiet: bool) -> None:
    """Says what a command did, unless `-q` was given."""
    if not quiet:
        print(f"mslc: note: {text}", file=sys.stderr)


def warn(diagnostics: Iterable[Diagnostic], quiet: bool = False) -> None:
    for diagnostic in diagnostics:
        if not (quiet and diagnostic.severity == "note"):
            print(diagnostic, file=sys.stderr)


def output_warnings(output: str | None, target: str) -> list[Diagnostic]:
    """A warning if the file's name promises another format, or asks for compression."""
    from msl.backends.registry import BACKENDS, backend_of  # `mslc --help` needs no back end

    if output is None:
        return []
    for backend in BACKENDS:
        if output.lower().endswith(backend.suffix) and target not in backend.targets:
            message = (
                f"the output is named {backend.suffix}, but the target {target} takes "
                f"{backend_of(target).suffix} files"
            )
            remedy = f"for {backend.suffix}, give --target {' or '.join(backend.targets)}"
            return [warning("wrong-suffix", message, None, remedy)]
    if not is_compressed_name(output):
        return []
    message = "the output is compressed, as its name says, and no runtime loads a compressed file"
    return [warning("compressed", message, None, "decompress it before you deploy it")]
