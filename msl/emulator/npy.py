"""Reads and writes ranks' arrays in `.npy` files."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from tokenize import TokenError
from typing import IO

import numpy as np

from msl.diagnostics import file_error, unreadable
from msl.emulator.numerics import Array, element_type
from msl.support.outputs import check_output, record_input, termination_deferred

_MAX_READ = 1 << 20


class _Stream:
    """A file that NumPy reads in pieces and never seeks in, so that it may be an endless pipe."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def read(self, size: int = _MAX_READ) -> bytes:
        if size > _MAX_READ:  # NumPy would read all of a header before it checks the length
            raise ValueError(f"it declares a header or an element of {size:,} bytes")
        return self._file.read(size)


def read_array(path: str, type_name: str | None) -> Array:
    """One file's array. The format has no bfloat16, so that is two raw bytes or an integer."""
    record_input(path)
    try:
        with open(path, "rb") as file:
            array: Array = np.lib.format.read_array(_Stream(file), allow_pickle=False)
    except (ValueError, SyntaxError, TokenError, OverflowError) as error:
        raise file_error(
            "bad-array", f"not an array that numpy.save wrote: {error}", path
        ) from None
    except MemoryError:
        problem = "the array that this file declares does not fit in memory"
        raise file_error("limit", problem, path) from None
    except OSError as error:
        raise unreadable(path, error) from None
    kind = array.dtype
    if kind.itemsize == 2 and kind.kind == "V" and not kind.names:
        return array.view(element_type("bfloat16"))
    if kind.itemsize == 2 and kind.kind in "iu" and type_name == "bfloat16":
        return array.astype(kind.newbyteorder("="), copy=False).view(element_type(type_name))
    return array


def write_arrays(folder: str, arrays: Mapping[str, Sequence[Array]]) -> None:
    """Writes `NAME_RANK.npy`, padded so as to sort by rank. None is replaced until all are made."""
    files = {
        f"{name}_{rank:0{len(str(len(of_ranks) - 1))}}.npy": array
        for name, of_ranks in arrays.items()
        for rank, array in enumerate(of_ranks)
    }
    for file in files:
        check_output(os.path.join(folder, file))
    os.makedirs(folder, exist_ok=True)
    with termination_deferred(), tempfile.TemporaryDirectory(prefix=".mslc-", dir=folder) as stage:
        for file, array in files.items():
            np.save(os.path.join(stage, file), array)
        for file in files:
            os.replace(os.path.join(stage, file), os.path.join(folder, file))
