"""Ranks' arrays in `.npy` files."""

import io
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from tokenize import TokenError

import numpy as np

from msl.diagnostics import Diagnostic, MslError, Site, unreadable, warning
from msl.emulator.arithmetic import Array, element_type


def read_array(path: str, type_name: str | None) -> Array:
    """The format has no bfloat16: it is saved as two raw bytes, or as 16-bit integers."""
    try:
        with open(path, "rb") as file:
            source = file if file.seekable() else io.BytesIO(file.read())
            array: Array = np.lib.format.read_array(source, allow_pickle=False)
    except (ValueError, SyntaxError, TokenError, OverflowError) as error:
        raise _bad_file(path, f"not an array that numpy.save wrote: {error}") from None
    except OSError as error:
        raise unreadable(path, error) from None
    kind = array.dtype
    if kind.itemsize == 2 and kind.kind == "V" and not kind.names:
        return array.view(element_type("bfloat16"))
    if kind.itemsize == 2 and kind.kind in "iu" and type_name == "bfloat16":
        return array.astype(kind.newbyteorder("="), copy=False).view(element_type(type_name))
    return array


def read_inputs(paths: Sequence[str], type_name: str | None) -> list[Array]:
    """From a file for each rank, or from one whose first axis is the rank."""
    arrays = [read_array(path, type_name) for path in paths]
    if len(arrays) > 1:
        return arrays
    if arrays[0].ndim < 2:
        problem = f"a single file needs a row for each rank, but this has shape {arrays[0].shape}"
        raise _bad_file(paths[0], problem)
    return list(arrays[0])


def order_warnings(paths: Sequence[str]) -> list[Diagnostic]:
    """A shell lists `rank10.npy` before `rank2.npy`."""
    numbers = [list(map(int, re.findall(r"[0-9]{1,9}", path))) for path in paths]
    if len({re.sub(r"[0-9]+", "", path) for path in paths}) > 1 or numbers == sorted(numbers):
        return []
    rank = next(n for n, pair in enumerate(sorted(numbers)) if pair != numbers[n])
    return [warning("file-order", f"files count in the order given: {paths[rank]} is rank {rank}")]


def write_arrays(folder: str, arrays: Mapping[str, Sequence[Array]]) -> None:
    """Writes `NAME_RANK.npy`, padded so as to sort by rank. None is replaced until all are made."""
    os.makedirs(folder, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".mslc-", dir=folder) as staging:
        for name, of_ranks in arrays.items():
            digits = len(str(len(of_ranks) - 1))
            for rank, array in enumerate(of_ranks):
                np.save(os.path.join(staging, f"{name}_{rank:0{digits}}.npy"), array)
        for file in os.listdir(staging):
            os.replace(os.path.join(staging, file), os.path.join(folder, file))


def _bad_file(path: str, problem: str) -> MslError:
    return MslError(Diagnostic("bad-array", problem, Site(path), quotes_source=False))
