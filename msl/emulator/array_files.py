"""Reads ranks' arrays from the files that `numpy.save` and `torch.save` write."""

import os
import pickle
import re
import warnings
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from typing import IO

from msl.diagnostics import ArgumentError, Diagnostic, file_error, unreadable, warning
from msl.emulator import npy
from msl.emulator.numerics import Array, ArrayLike, as_array, is_tensor
from msl.support.outputs import record_input

_TORCH_SUFFIXES = ".pt", ".pth"
_SAFE_TORCH = "2.6"
"""Before this release, a file could run code even when it was loaded with `weights_only`."""


def read_array(path: str, type_name: str | None = None) -> Array:
    """One file's array. `type_name` says what a `.npy` file's 16-bit integers stand for."""
    if path.lower().endswith(_TORCH_SUFFIXES) or _is_torch_archive(path):
        return _only_array(_load_with_torch(path), path)
    return npy.read_array(path, type_name)


def read_inputs(paths: Sequence[str], type_name: str | None = None) -> list[Array]:
    """Each rank's input, from a file for each or from one whose first axis is the rank."""
    arrays = [read_array(path, type_name) for path in paths]
    if len(arrays) > 1:
        return arrays
    if arrays[0].ndim < 2:
        problem = f"a single file needs a row for each rank, but this has shape {arrays[0].shape}"
        raise file_error("bad-array", problem, paths[0])
    return list(arrays[0])


def order_warnings(paths: Sequence[str]) -> list[Diagnostic]:
    """A warning if files seem out of order: a shell lists `rank10.npy` before `rank2.npy`."""
    numbers = [list(map(int, re.findall(r"[0-9]{1,9}", path))) for path in paths]
    if len({re.sub(r"[0-9]+", "", path) for path in paths}) > 1 or numbers == sorted(numbers):
        return []
    rank = next(n for n, pair in enumerate(sorted(numbers)) if pair != numbers[n])
    return [warning("file-order", f"files count in the order given: {paths[rank]} is rank {rank}")]


def with_files_read(given: ArrayLike, has_every_rank: bool = False) -> ArrayLike:
    """`given`, with arrays in place of the path that it is or of the paths that it lists."""
    if isinstance(given, str | os.PathLike):
        path = os.fspath(given)
        return read_inputs([path]) if has_every_rank else read_array(path)
    if not isinstance(given, list | tuple):
        return given
    paths = {n: os.fspath(p) for n, p in enumerate(given) if isinstance(p, str | os.PathLike)}
    if len(paths) == len(given):
        for problem in order_warnings(list(paths.values())):
            warnings.warn(problem.message, stacklevel=4)
    return [read_array(paths[n]) if n in paths else item for n, item in enumerate(given)]


def _is_torch_archive(path: str) -> bool:
    """Whether torch.save wrote the file, whatever its name. A pipe is left unread."""
    if os.path.isfile(path):
        with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            return any(name.endswith("/data.pkl") for name in archive.namelist())
    return False


def _load_with_torch(path: str) -> object:
    """The file's content, with its tensors on the CPU. No code in the file is run."""
    try:
        import torch
    except ImportError:
        raise _needs_torch(path) from None
    if torch.__version__ < _SAFE_TORCH:  # torch compares these as versions, not as text
        raise _needs_torch(path)
    record_input(path)
    try:
        with open(path, "rb") as file, warnings.catch_warnings(action="ignore"):
            return _unpickled(file, path)
    except OSError as error:
        raise unreadable(path, error) from None


def _unpickled(file: IO[bytes], path: str) -> object:
    import torch

    try:
        return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:  # torch's own message advises turning the protection off
        problem = "this is not a file of plain tensors, and loading other objects could run code"
        advice = "save the tensor alone, as in torch.save(tensor.detach().cpu(), path)"
        raise file_error("bad-array", problem, path, 0, advice) from None
    except Exception:  # a damaged file raises nearly any kind
        problem = "not a tensor that torch.save wrote, or the file is cut or damaged"
        raise file_error("bad-array", problem, path) from None


def _needs_torch(path: str) -> ArgumentError:
    problem = f"reading this file safely needs torch {_SAFE_TORCH} or later"
    return file_error("missing-extra", problem, path, 0, "install it, or use numpy.save")


def _only_array(content: object, path: str) -> Array:
    """The tensor that a file holds, alone or in a dict, or its list of tensors as one array."""
    if isinstance(content, dict):
        names = [name for name, value in content.items() if _tensors_in(value)]
        if len(names) != 1:
            found = f"tensors under {names!r:.200}" if names else "none at its top level"
            problem = f"this file must hold one tensor, but its dict has {found}"
            raise file_error("bad-array", problem, path, 0, "save the one that you mean by itself")
        content = content[names[0]]
    tensors = _tensors_in(content)
    if len({(tensor.shape, tensor.dtype) for tensor in tensors}) != 1:
        problem = "this file must hold a tensor, or a list of tensors of one shape and type"
        raise file_error("bad-array", problem, path)
    try:
        return as_array(content, "the tensor")
    except ArgumentError as error:
        raise file_error("bad-array", error.diagnostics[0].message, path) from None


def _tensors_in(value: object) -> list[ArrayLike]:
    items = list(value) if isinstance(value, list | tuple) else [value]
    return items if all(map(is_tensor, items)) else []
