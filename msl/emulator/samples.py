"""Seeded inputs for one rank of a call."""

import numpy as np

from msl.emulator.numerics import Array, ElementType, grid_of, is_float


def sample_input(
    seed: int, rank: int, ranks: int, elements: int, dtype: ElementType, op: str
) -> Array:
    """Random values. Floats use every bit, but neither overflow nor cancel, so ulps stay small."""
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
    random = np.random.default_rng([seed, rank + 1])
    largest_exact_integer = 1 << grid_of(dtype).precision
    values: Array
    if op == "sum":
        maximum = min(max(1, largest_exact_integer // ranks), 1 << 14)
        values = random.integers(1, maximum + 1, elements, dtype=np.int16)
        neutral, max_terms = 0, largest_exact_integer
    else:
        values = np.where(random.random(elements) < 0.5, 0.5, 2)
        neutral, max_terms = 1, 14  # 2 to this power fits float16
    values = values * (random.integers(0, 2, elements, dtype=np.int8) * 2 - 1)
    if ranks > max_terms:  # more terms would round or overflow, so the ranks take turns
        values[(np.arange(elements) + rank) % ranks >= max_terms] = neutral
    result: Array = values.astype(dtype)
    return result
