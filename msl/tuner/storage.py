"""Replaces a bundle's files together, and nothing else in its folder."""

import errno
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from msl.activation import MANIFEST, PLAN_TARGET, PLANS, SCHEDULES, file_checksum, read_manifest
from msl.backends.target import Target
from msl.diagnostics import file_error
from msl.support.outputs import termination_deferred

ENVIRONMENT = "env.sh"
CONFIRM = "confirm.sh"
PAGE = "report.html"
SOURCES = "sources"

_FOLDERS = SCHEDULES, PLANS, SOURCES
ENTRIES = *_FOLDERS, ENVIRONMENT, CONFIRM, PAGE, MANIFEST
_NEW, _OLD = ".mslc-new", ".mslc-old"


def check_destination(folder: str | os.PathLike[str], target: Target) -> None:
    """Raises an error unless a bundle can be written there at no loss, and loaded from there."""
    path = Path(folder)
    takes_list = not target.reads_folder and target.name != PLAN_TARGET
    if takes_list and ":" in (resolved := os.path.realpath(path)):
        problem = f"{target.name} cannot load files from a path with a colon"
        details = "it takes them as a list that colons divide", "name another folder"
        raise file_error("bad-argument", problem, resolved, 0, *details)
    existing = next(place for place in (path, *path.parents) if os.path.lexists(place))
    if not existing.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), str(existing))
    if not os.access(existing, os.W_OK | os.X_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(existing))
    if existing == path:
        with _locked(path):
            _recover(path)
            _check_ownership(path)


def store(folder: str | os.PathLike[str], parts: Mapping[str, bytes]) -> None:
    """Writes everything aside first, and then swaps it in by a few renames. Signals wait."""
    path = Path(folder)
    with _created(path), _locked(path), termination_deferred():
        _recover(path)
        _check_ownership(path)
        try:
            for name, data in parts.items():
                with _errors_naming(path / name):
                    _write(path / _NEW / name, data)
            with _errors_naming(path):
                _swap(path)
        finally:
            _recover(path)


@contextmanager
def _created(folder: Path) -> Iterator[None]:
    """Makes the folder and its parents, and removes those again if they stay empty."""
    missing = [place for place in (folder, *folder.parents) if not os.path.lexists(place)]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except BaseException:
        for place in missing:
            with suppress(OSError):
                place.rmdir()
        raise


@contextmanager
def _errors_naming(path: Path) -> Iterator[None]:
    """Makes an OSError name `path`, rather than a temporary file or none."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    if path.name == CONFIRM:  # whoever may read it may run it
        path.chmod(path.stat().st_mode | (path.stat().st_mode & 0o444) >> 2)


def _swap(folder: Path) -> None:
    """Moves the old bundle out and the new one in.

    The manifest leaves first and arrives last, so a folder that has one is complete.
    """
    (folder / _OLD).mkdir()
    for name in reversed(ENTRIES):
        if os.path.lexists(folder / name):
            os.rename(folder / name, folder / _OLD / name)
    (folder / _OLD / "complete").touch()
    for name in ENTRIES:
        if (folder / _NEW / name).exists():
            os.rename(folder / _NEW / name, folder / name)


def _recover(folder: Path) -> None:
    """Undoes a swap that did not end, even one of a process that was killed, and tidies up."""
    old, new = folder / _OLD, folder / _NEW
    if old.is_dir() and (new / MANIFEST).exists():
        if (old / "complete").exists():
            for name in ENTRIES:
                if (folder / name).exists() and not (new / name).exists():
                    os.rename(folder / name, new / name)
            (old / "complete").unlink()
        for name in ENTRIES:
            if os.path.lexists(old / name):
                os.rename(old / name, folder / name)
    for leftover in old, new:
        shutil.rmtree(leftover, ignore_errors=True)


def _check_ownership(folder: Path) -> None:
    """Raises MslError unless all that would be replaced is as an earlier manifest describes it."""
    checksums = read_manifest(folder)["checksums"] if os.path.lexists(folder / MANIFEST) else {}
    for name in ENTRIES[:-1]:
        entry = folder / name
        is_folder = name in _FOLDERS and entry.is_dir() and not entry.is_symlink()
        if not os.path.lexists(entry):
            continue
        for path in sorted(entry.iterdir()) if is_folder else [entry]:
            written = checksums.get(path.relative_to(folder).as_posix())
            if not (written and path.is_file() and file_checksum(path) == written):
                what = "has changed since msl wrote it" if written else "is not from a bundle"
                problem = f"this {what}, and a new bundle would replace it"
                remedy = "move it away, or name another folder"
                raise file_error("in-the-way", problem, str(path), 0, remedy)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Makes runs that share a folder take turns, where the system has locks for that."""
    with ExitStack() as stack:
        with suppress(ImportError, OSError):
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
