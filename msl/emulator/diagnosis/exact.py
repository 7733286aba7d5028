"""Sums and products of floats without rounding, and their range over every order of addition.

Pairs of float64 carry nearly every element. The few for which a pair is not provably enough are
worked out again in fractions.
"""

import math
from collections.abc import Callable, Iterable
from fractions import Fraction
from functools import cache
from typing import NamedTuple

import numpy as np

from msl.emulator.numerics import Array, Grid, bits

MAX_SEARCHED_TERMS = 8
"""`extreme_sums` takes time in proportion to 3 to the power of the number of terms."""

_SPLITTER = 2.0**27 + 1
"""Veltkamp's constant, which splits a float64 into two halves whose products are exact."""


class Exact(NamedTuple):
    """An exact result as a double-double: the unevaluated sum of two float64."""

    high: Array
    """The nearest float64."""
    low: Array
    """What that leaves over, with the right sign."""

    def rounded(self, grid: Grid) -> Array:
        if grid.precision == 53:
            return self.high
        # Rounding to odd first keeps the second rounding from landing on a false tie.
        moves = (self.low != 0) & (bits(self.high) & 1 == 0)
        odd = self.high.copy()
        odd[moves] = np.nextafter(odd[moves], np.copysign(np.inf, self.low[moves]))
        return grid.round(odd)

    def error_of(self, values: Array) -> Array:
        result: Array = (values - self.high) - self.low
        return result


def exact_sum(terms: Array) -> Exact:
    """The sum of each column of float64 `terms`. Call it with NumPy's warnings off."""
    high, low = terms[0], np.zeros(terms.shape[1])
    lost = np.zeros(terms.shape[1], dtype=bool)
    for term in terms[1:]:
        high, error = two_sum(high, term)
        if error.any():
            low, error = two_sum(low, error)
            lost |= error != 0
    total, low = two_sum(high, low)
    result = Exact(np.where(total == 0, high * (high == 0), total), low)  # keeps a sum of -0
    if (unproved := lost | ~np.isfinite(low)).any():
        is_finite = np.isfinite(terms)
        special = ~is_finite.all(axis=0)
        result.high[special] = np.where(is_finite, 0, terms)[:, special].sum(axis=0)
        result.low[special] = 0
        _in_fractions(result, terms, unproved & ~special, sum)
    return result


def exact_mean(terms: Array) -> Exact:
    """The mean of each column, to within a rounding, even where the sum is beyond float64."""
    scale = np.where(np.abs(terms).max(axis=0) > 2.0**1000, 2.0**-20, 1)
    return Exact(*(part / len(terms) / scale for part in exact_sum(terms * scale)))


def exact_product(terms: Array) -> Exact:
    """The product of each column of float64 `terms`. Call it with NumPy's warnings off."""
    ordinary = np.isfinite(terms) & (terms != 0)
    fractions, exponents = np.frexp(np.where(ordinary, terms, 1))
    high, low, exponent = fractions[0], np.zeros(terms.shape[1]), exponents.sum(axis=0)
    lost = np.zeros(terms.shape[1], dtype=bool)
    for fraction in fractions[1:]:
        lost |= low != 0
        high, error = _two_product(high, fraction)
        high, low = two_sum(high, error + low * fraction)
        high, shift = np.frexp(high)
        low, exponent = np.ldexp(low, -shift), exponent + shift
    error_bound = len(terms) * 2.0**-102
    on_an_edge = (np.abs(low) <= error_bound) | (
        high + (low + np.copysign(error_bound, low)) != high
    )
    underflows = (exponent > -1080) & (exponent < -900)
    result = Exact(np.ldexp(high, exponent), np.ldexp(low, exponent))
    special = ~ordinary.all(axis=0)
    result.high[special] = np.where(ordinary, np.sign(terms), terms)[:, special].prod(axis=0)
    result.low[special | np.isinf(result.high)] = 0
    _in_fractions(result, terms, ((lost & on_an_edge) | underflows) & ~special, math.prod)
    return result


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum and its error (Knuth)."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _two_product(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded product and its error (Dekker), for numbers near 1."""
    product = a * b
    a_high, b_high = (x * _SPLITTER - (x * _SPLITTER - x) for x in (a, b))
    a_low, b_low = a - a_high, b - b_high
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def _in_fractions(
    result: Exact, terms: Array, where: Array, fold: Callable[[Iterable[Fraction]], Fraction | int]
) -> None:
    for column in np.flatnonzero(where).tolist():
        value = fold(map(Fraction, terms[:, column].tolist()))
        try:
            high = float(value)
            result.high[column], result.low[column] = high, float(value - Fraction(high))
        except OverflowError:
            result.high[column], result.low[column] = math.inf if value > 0 else -math.inf, 0


def extreme_sums(terms: Array, grid: Grid) -> tuple[Array, Array]:
    """The minimum and maximum sum of each column, by dynamic programming over subsets of terms.

    The `terms` are finite float64, and no partial sum may overflow. Rounding never reverses an
    inequality, so the minimum sum of a set of terms comes from the minimum sums of two parts of it.
    Any partial sum may also be kept in float32 or float64.
    """
    both = np.concatenate([terms, -terms], axis=1)  # the maximum is the minimum of the negated
    minimum = {1 << rank: row for rank, row in enumerate(both)}
    spare = np.empty(both.shape[1])
    for subset, parts in _splits(len(terms)):
        wide = np.full(both.shape[1], np.inf)
        for part in parts:
            np.minimum(wide, np.add(minimum[part], minimum[subset ^ part], out=spare), out=wide)
        if grid.precision < 24:
            wide = np.minimum(wide, wide.astype(np.float32))
        minimum[subset] = np.minimum(wide, grid.round(wide).astype(np.float64))
    low, negated = np.split(grid.round(minimum[(1 << len(terms)) - 1]).astype(np.float64), 2)
    return low, -negated


@cache
def _splits(terms: int) -> list[tuple[int, list[int]]]:
    """Each set of several terms as a bit mask, after its subsets, with one side of each split."""
    return [
        (subset, [part for part in range(1, subset) if part & subset == part < subset ^ part])
        for subset in range(1, 1 << terms)
        if subset.bit_count() > 1
    ]
