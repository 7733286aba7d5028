"""Writes files whole or not at all, and never over an input or a read-only file."""

import errno
import io
import os
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib.util import source_from_cache
from typing import Any

_SLICE = 1 << 22
_XZ_PRESET = 3  # the higher ones take many times as long on XML
_TERMINATION_SIGNALS = "SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT"


class _FilesRead:
    """The files that the running command has read; outside a command, all that msl has read.

    `output_exists` says whether the command is going to replace a file.
    """

    def __init__(self) -> None:
        self.paths: set[str] = set()
        self.output_exists = False


_inputs = _FilesRead()


@contextmanager
def separate_inputs() -> Iterator[None]:
    """Keeps one command's inputs apart from those of others in the same process."""
    global _inputs
    outer, _inputs = _inputs, _FilesRead()
    try:
        yield
    finally:
        _inputs = outer


def record_input(path: str) -> None:
    """Keeps outputs from replacing `path`; `-` is standard input."""
    with suppress(OSError):  # the working directory may be gone
        _inputs.paths.add(_path_of(path))


def note_existing_output() -> None:
    """Says that the running command is going to replace a file."""
    _inputs.output_exists = True


def record_script_inputs() -> None:
    """Makes an input of whatever Python opens for reading, for the rest of the command.

    An audit hook slows the process and cannot be removed, so it is set only if a file is at stake.
    """
    if _inputs.output_exists:
        _install_audit_hook()


def release_input(path: str) -> None:
    """Lets an output replace `path` after all, as a repair in place does."""
    _inputs.paths -= {known for known in _inputs.paths if _is_same_file(known, _path_of(path))}


def _path_of(name: str) -> str:
    return "/dev/stdin" if name == "-" else os.path.realpath(name)


@cache
def _install_audit_hook() -> None:
    sys.addaudithook(_record_open)


def _record_open(event: str, arguments: tuple[Any, ...]) -> None:
    """The audit hook: records each file that is opened for reading as an input."""
    if event != "open" or not _inputs.output_exists:
        return
    file, _, flags = arguments
    if isinstance(file, int) or flags & (os.O_WRONLY | os.O_TRUNC):
        return
    with suppress(ValueError):  # a name with a NUL, or bytecode outside a cache
        path = os.fsdecode(file)
        record_input(path)
        if path.endswith(".pyc"):  # Python opens no source whose cached bytecode is current
            record_input(source_from_cache(path))


def _is_input(path: str) -> bool:
    """Whether `path` is a recorded input, or the file of an imported module."""
    from inspect import getattr_static  # plain getattr would load lazy modules

    modules = [getattr_static(module, "__file__", None) for module in list(sys.modules.values())]
    known = [*_inputs.paths, *(file for file in modules if isinstance(file, str))]
    return any(_is_same_file(other, path) for other in known)


def _is_same_file(first: str, second: str) -> bool:
    try:
        return os.path.samefile(first, second)
    except OSError:
        return False


def names_folder(path: str) -> bool:
    """Whether `path` can only be a folder, as `out/` can, whether or not it exists."""
    return bool(path) and os.path.basename(path) in ("", os.curdir, os.pardir)


def check_output(path: str) -> None:
    """Raises OSError if a file must not be written at `path`."""
    if os.path.isdir(path):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    if names_folder(path):
        raise OSError(errno.EISDIR, "this names a folder, but the output is a file", path)
    if not os.path.isfile(path):
        return
    if _is_input(path):
        problem = "the output would replace this file, which is an input; name another file"
        raise OSError(errno.EEXIST, problem, path)
    # A rename ignores the file's permissions, and for root so does `access`.
    if not (os.stat(path).st_mode & 0o222 and os.access(path, os.W_OK)):
        raise OSError(errno.EACCES, "the file is read-only, so it is not replaced", path)


def is_compressed_name(path: str) -> bool:
    return path.lower().endswith((".gz", ".xz"))


def in_slices(text: str | Iterable[str]) -> Iterator[str]:
    """`text`, or its parts, in slices so that encoding it needs little memory."""
    for part in [text] if isinstance(text, str) else text:
        yield from (part[start : start + _SLICE] for start in range(0, len(part), _SLICE))


def write_whole(path: str, text: str | Iterable[str]) -> None:
    """Writes `text` as UTF-8, compressed if `path` ends in `.gz` or `.xz`."""
    check_output(path)
    pieces: Iterable[bytes] = (part.encode() for part in in_slices(text))
    if is_compressed_name(path):
        pieces = [_compressed(pieces, path)]
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # a device or a pipe
            with open(path, "wb") as file:
                file.writelines(pieces)
        else:
            _replace(os.path.realpath(path), pieces)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None


def _compressed(pieces: Iterable[bytes], path: str) -> bytes:
    import gzip
    import lzma

    packed = io.BytesIO()
    with (
        gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=6, mtime=0)
        if path.lower().endswith(".gz")
        else lzma.LZMAFile(packed, "wb", preset=_XZ_PRESET)
    ) as stream:
        stream.writelines(pieces)
    return packed.getvalue()


def _replace(path: str, pieces: Iterable[bytes]) -> None:
    """Writes a temporary file beside `path` and renames it, which is atomic."""
    temporary = os.path.join(os.path.dirname(path), f".mslc-{os.urandom(8).hex()}.tmp")
    with termination_deferred():
        try:
            with open(temporary, "xb") as file:
                with suppress(FileNotFoundError):
                    os.chmod(temporary, stat.S_IMODE(os.stat(path).st_mode))
                file.writelines(pieces)
            os.replace(temporary, path)
        finally:
            with suppress(OSError):
                os.remove(temporary)


@contextmanager
def termination_deferred() -> Iterator[None]:
    """Holds back the signals that end a process until the block has removed its temporary files.

    A signal mask would not do, as any other thread could take the signal.
    """
    import signal

    received: list[int] = []

    def deliver() -> None:
        for number in received:
            signal.raise_signal(number)

    with ExitStack() as restore:
        restore.callback(deliver)
        for name in _TERMINATION_SIGNALS:
            number = getattr(signal, name, None)
            # A handler that Python did not set reads as None, and could not be put back.
            if number and signal.getsignal(number) is not None:
                with suppress(ValueError):  # only the main thread may set handlers
                    handler = signal.signal(number, lambda caught, _: received.append(caught))
                    restore.callback(signal.signal, number, handler)
        yield
