"""Tells builds of NCCL and RCCL apart, and asks the dynamic loader which one a job would use.

A bundle's env.sh does the same in shell, from the same table.
"""

import ctypes
import importlib.util
import mmap
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple


class RuntimeLibrary(NamedTuple):
    """The shared library that loads a target's files."""

    description: str
    soname: str
    marks: tuple[str, ...]
    """The strings that identify it: names of variables that no other library has all of."""


RUNTIMES = {
    "msccl": RuntimeLibrary("a build of microsoft/msccl", "libnccl.so.2", ("MSCCL_XML_FILES",)),
    "azure": RuntimeLibrary(
        "a build of Azure/msccl-executor-nccl",
        "libnccl.so.2",
        ("MSCCL_ALGO_DIR", "NCCL_MSCCL_ENABLE"),
    ),
    "rccl": RuntimeLibrary(
        "an RCCL with MSCCL", "librccl.so.1", ("MSCCL_ALGO_DIR", "RCCL_MSCCL_ENABLE")
    ),
}

NCCL_MARK = "NCCL_TOPO_DUMP_FILE"
"""Every NCCL and RCCL has this string, and a program that only calls one does not."""
RCCL_MARK = "RCCL version"
MSCCLPP_MARK = "MSCCL++: Enabled"
TORCH_BINARIES = "libtorch_cuda.so", "libtorch_hip.so"

_LIBRARY_NAME = re.compile(r"lib[nr]ccl\.so[.\d]*")


class FoundLibrary(NamedTuple):
    """The library that a job would use. `origin` is a phrase that says how it gets there."""

    path: Path
    origin: str


def holds(path: Path, *marks: str) -> bool:
    """Whether the file contains all of these strings."""
    with _contents(path) as data:
        return all(data.find(mark.encode()) >= 0 for mark in marks)


def describe(path: Path) -> str:
    """What kind of library this is, as a noun phrase."""
    for runtime in RUNTIMES.values():
        if holds(path, *runtime.marks):
            return runtime.description
    if not holds(path, NCCL_MARK):
        return "neither NCCL nor RCCL"
    with _contents(path) as data:
        version = re.search(rb"CCL version[ :]+(\d+\.\d+\.\d+)", data)
        number = f" {version[1].decode()}" if version else ""
    return f"{'RCCL' if holds(path, RCCL_MARK) else 'NCCL'}{number} without MSCCL"


def library_in_use(runtime: RuntimeLibrary) -> FoundLibrary | None:
    """The library that this process has, or else would get; None if none can be seen."""
    if loaded := loaded_library():
        return FoundLibrary(loaded, "this process has already loaded")
    for entry in preloads():
        if _LIBRARY_NAME.fullmatch(os.path.basename(entry)) and (path := _resolved(entry)):
            return FoundLibrary(path, "LD_PRELOAD loads")
    if (torch := torch_binary()) and (path := _library_of(torch)):
        return FoundLibrary(path, "PyTorch would use")
    path = _resolved(runtime.soname)
    return FoundLibrary(path, "the dynamic loader finds") if path else None


def loaded_library(named: Path | None = None) -> Path | None:
    """The first NCCL or RCCL that was loaded, whose functions hide those of any later one.

    `named` counts as one, whatever its file is called.
    """
    for path in _loaded_objects():
        is_candidate = _LIBRARY_NAME.fullmatch(path.name) or path == named
        if is_candidate and path.is_file():
            return path
    return None


def preloads() -> list[str]:
    return re.findall(r"[^\s:]+", os.environ.get("LD_PRELOAD", ""))


def torch_binary() -> Path | None:
    """The part of the installed PyTorch that calls NCCL or RCCL, found without importing it."""
    with suppress(ValueError):  # a module that stands in for torch may have no spec
        spec = importlib.util.find_spec("torch")
        for folder in (spec.submodule_search_locations or ()) if spec else ():
            for name in TORCH_BINARIES:
                if (path := Path(folder, "lib", name)).is_file():
                    return path
    return None


def has_own_copy(binary: Path) -> bool:
    """Whether NCCL is linked into `binary` statically."""
    return _library_of(binary) == binary


def missing_functions(binary: Path, library: Path) -> list[str]:
    """The functions of NCCL that `binary` would not find with `library` loaded first."""
    report = _loader_report(["ldd", "-r", str(binary)], LD_PRELOAD=str(library))
    return sorted(set(re.findall(r"undefined symbol: (nccl\w+)", report)))


def _library_of(binary: Path) -> Path | None:
    """The NCCL or RCCL that `binary` would use, which is itself if that is linked statically."""
    report = _loader_report(["ldd", str(binary)], LD_PRELOAD="")
    if _LIBRARY_NAME.search(report):
        return _listed_library(report)
    return binary if holds(binary, NCCL_MARK) else None


def _resolved(name: str) -> Path | None:
    """The file that the loader would take for a path or a soname."""
    if "/" in name:
        return Path(name) if os.path.isfile(name) else None
    variables = {"LD_TRACE_LOADED_OBJECTS": "1", "LD_PRELOAD": name}
    return _listed_library(_loader_report(["/bin/sh", "-c", ":"], **variables))


def _listed_library(report: str) -> Path | None:
    match = re.search(rf"\s{_LIBRARY_NAME.pattern} => (.*) \(0x", report)
    return Path(os.path.realpath(match[1])) if match else None


def _loader_report(command: list[str], **variables: str) -> str:
    """What the loader prints; nothing on a system that lacks the command."""
    try:
        done = subprocess.run(command, env={**os.environ, **variables}, capture_output=True)
    except OSError:
        return ""
    return os.fsdecode(done.stdout + done.stderr)


class _LoadedObject(ctypes.Structure):
    """The start of C's `dl_phdr_info`."""

    _fields_ = ("address", ctypes.c_void_p), ("name", ctypes.c_char_p)


def _loaded_objects() -> Iterator[Path]:
    """This process's shared libraries in the order of loading, which /proc/self/maps loses."""
    names: list[bytes] = []

    def visit(entry: Any, size: int, data: int) -> int:
        names.append(entry.contents.name)
        return 0

    if sys.platform == "linux":
        arguments = ctypes.POINTER(_LoadedObject), ctypes.c_size_t, ctypes.c_void_p
        # PyDLL keeps the interpreter's lock: to wait for it under the loader's could deadlock.
        ctypes.PyDLL(None).dl_iterate_phdr(ctypes.CFUNCTYPE(ctypes.c_int, *arguments)(visit), None)
    return (Path(os.fsdecode(name)) for name in names if name)


@contextmanager
def _contents(path: Path) -> Iterator[bytes | mmap.mmap]:
    """A file's bytes. A library can reach a gigabyte, so it is mapped unless it is empty."""
    if path.stat().st_size == 0:
        yield b""
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        yield data
