"""Seeded inputs that differ at every rank and position, and the sizes of calls to try."""

import math
import os

import numpy as np

from msl.backends.msccl.targets import why_not_selected
from msl.diagnostics import Diagnostic, bad_call, plural
from msl.emulator.arithmetic import Array, ElementType, is_float
from msl.emulator.floats import grid_of
from msl.loader.sources import Loaded
from msl.support.units import format_size, whole_number

_DEFAULT_BYTES = 1 << 20
_DEFAULT_BYTES_IN_ALL = 64 << 20


def sample_input(
    seed: int, rank: int, ranks: int, elements: int, dtype: ElementType, op: str
) -> Array:
    """Floats use every bit, but neither overflow nor cancel, so that ulps mean something."""
    random = np.random.default_rng([seed, rank + 1])
    if not is_float(dtype):
        values: Array = np.frombuffer(random.bytes(elements * dtype.itemsize), dtype).copy()
        values |= dtype.type(op == "prod")  # even factors would soon give 0
        return values
    kind = np.float64 if dtype.itemsize == 8 else np.float32
    spread = min(1, 8 / ranks) if op == "prod" else 1
    values = 1 + (random.random(elements, kind) - kind(0.5)) * kind(spread)
    signs = np.random.default_rng([seed, 0]) if op == "sum" else random
    values *= signs.integers(0, 2, elements, dtype=np.int8) * 2 - 1
    return values.astype(dtype, copy=False)


def orderless_input(
    seed: int, rank: int, ranks: int, elements: int, dtype: ElementType, op: str
) -> Array:
    """Values that every order of a reduction turns into the same bits."""
    if not is_float(dtype) or op in ("min", "max"):
        return sample_input(seed, rank, ranks, elements, dtype, op)
    random, whole = np.random.default_rng([seed, rank + 1]), 1 << grid_of(dtype).precision
    values: Array
    if op == "sum":
        most = min(max(1, whole // ranks), 1 << 14)
        values, neutral, takers = random.integers(1, most + 1, elements, dtype=np.int16), 0, whole
    else:
        values, neutral, takers = np.where(random.random(elements) < 0.5, 0.5, 2), 1, 14
    values = values * (random.integers(0, 2, elements, dtype=np.int8) * 2 - 1)
    if ranks > takers:  # more would round or overflow, so they take turns
        values[(np.arange(elements) + rank) % ranks >= takers] = neutral
    result: Array = values.astype(dtype)
    return result


def size_step(loaded: Loaded, dtype: ElementType) -> int:
    """Calls that are a multiple of this many bytes have whole elements in every chunk."""
    return loaded.schedule.chunks_per_loop * dtype.itemsize


def admitted_size(loaded: Loaded, dtype: ElementType, wanted: int | None = None) -> int:
    """The size nearest to `wanted` that the file admits, or failing that one that can be run."""
    schedule, step = loaded.schedule, size_step(loaded, dtype)
    if wanted is None:
        wanted = min(_DEFAULT_BYTES, _DEFAULT_BYTES_IN_ALL // schedule.ranks)
    largest = loaded.target.largest_size(schedule.max_bytes)
    most = wanted if largest is None or largest < 1 else min(wanted, largest)
    return step * max(1, most // step, -(-schedule.min_bytes // step))


def runnable_size(
    loaded: Loaded, dtype: ElementType, size: int, in_bytes: bool
) -> tuple[int, list[Diagnostic]]:
    """`size`, or with a note the next below it that divides into the file's chunks."""
    schedule, size = loaded.schedule, whole_number(size, "the size", least=1)
    step = size_step(loaded, dtype)
    if in_bytes:
        blocks = schedule.ranks if schedule.coll == "allgather" else 1
        step = math.lcm(schedule.chunks_per_loop, blocks * dtype.itemsize)
    if (rounded := step * max(1, size // step)) == size:
        return size, []
    chunks = f"{plural(schedule.chunks_per_loop, 'chunk')} of {dtype.name}"
    words = f"{format_size(size)} does not divide into {chunks}, so it would not select the file"
    return rounded, [_note(f"{words}; using {format_size(rounded)}")]


def selection_notes(
    loaded: Loaded, dtype: ElementType, size: int, inplace: bool
) -> list[Diagnostic]:
    reason = why_not_selected(loaded.schedule, loaded.target, size, dtype.itemsize, inplace)
    call = f"{loaded.target.name} would not select the file for this call of {format_size(size)}"
    return [_note(f"{call}: {reason}")] if reason else []


def _note(message: str) -> Diagnostic:
    return Diagnostic("not-selected", message, severity="note")


def refuse_beyond_memory(needed: int) -> None:
    """Zeroed pages are handed out lazily, so the kernel would end the process without a word."""
    if hasattr(os, "sysconf") and "SC_PHYS_PAGES" in os.sysconf_names:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if needed > memory:
            sizes = f"{needed / 2**30:,.1f} GiB, and this machine has {memory / 2**30:,.1f}"
            raise bad_call("limit", f"the buffers of all ranks need {sizes}; use a smaller size")
