"""The grids of the floating-point types, worked with in float64."""

import math
from typing import NamedTuple

import numpy as np

from msl.emulator.arithmetic import Array, ElementType, bits

_EXPONENT_BITS = np.uint64(0x7FF << 52)
_FRACTION_BITS = np.uint64((1 << 52) - 1)
_PRECISION_AND_RANGE = {
    "float16": (11, 16),
    "bfloat16": (8, 128),
    "float32": (24, 128),
    "float64": (53, 1024),
}


class Grid(NamedTuple):
    dtype: ElementType
    precision: int
    """Significant bits."""
    smallest: float
    largest: float

    @property
    def roundoff(self) -> float:
        return 2.0**-self.precision

    def growth(self, roundings: int) -> float:
        """The relative error that so many roundings, one after another, can add up to."""
        return math.expm1(min(700, roundings * math.log1p(self.roundoff)))

    def ulp(self, values: Array) -> Array:
        """The spacing of the grid at each float64 value."""
        binade = (bits(np.minimum(np.abs(values), self.largest)) & _EXPONENT_BITS).view(np.float64)
        result: Array = np.maximum(binade * (2 * self.roundoff), self.smallest)
        return result

    def round(self, values: Array) -> Array:
        """The nearest numbers of this type, ties to even."""
        if self.dtype.name == "bfloat16":  # its own conversion rounds twice, through float32
            ulp = self.ulp(values)
            values = np.where(np.isfinite(values), np.rint(values / ulp) * ulp, values)
        return values.astype(self.dtype)


def grid_of(dtype: ElementType) -> Grid:
    precision, exponent = _PRECISION_AND_RANGE[dtype.name]
    largest = math.ldexp(1 - 2.0**-precision, exponent)
    return Grid(dtype, precision, math.ldexp(1, 3 - exponent - precision), largest)


def lowest_bit(values: Array) -> Array:
    """The largest power of two that divides each finite float64; infinity for zero."""
    size = np.abs(values)
    raw = bits(size)
    lowest = np.where(raw & _FRACTION_BITS, size - (raw & (raw - 1)).view(np.float64), size)
    return np.where(size == 0, np.inf, lowest)
