"""Finds what a sum's differences from the exact result follow: one rank's input, or the result.

The worst order of many narrow floats can lose more than a whole input, so no single element proves
such a bug. Together they show it, because the errors of real orders are far smaller and do not
follow one direction. Where they do, as with equal inputs, adding the same data in several orders
shows by how much.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from msl.emulator.diagnosis.exact import exact_mean, exact_sum, two_sum
from msl.emulator.numerics import Array, grid_of

_MAX_ELEMENTS = 1 << 11
_STANDARD_ERRORS = 6
_BIAS_MARGIN = 1.5
"""Allows for orders that are worse than the ones tried."""
_RANDOM_ORDERS = 3
_MAX_LEFT_OVER = 0.25
"""Of the squared difference from the exact result, once a rank's input is taken out."""
_MAX_NOISE = 4
"""What a scale may leave over, as a multiple of the squared error of the worst order tried."""
_ENOUGH_TO_NAME_A_RANK = 16
_CLEAR_LEAD = 4
"""The standard errors by which one rank must fit better than the next."""


class Cause(NamedTuple):
    """A likely cause of a wrong result, in words, and the rank or the factor that it concerns."""

    words: str
    missing_rank: int | None = None
    doubled_rank: int | None = None
    scale: float | None = None


def missing(rank: int) -> Cause:
    return Cause(f"the input of rank {rank} is missing", missing_rank=rank)


def doubled(rank: int) -> Cause:
    return Cause(f"the input of rank {rank} is counted twice", doubled_rank=rank)


def one_of_several(cause: Cause) -> Cause:
    """`cause`, for when other ranks fit as well as the one that it names."""
    how = "counted twice" if cause.missing_rank is None else "missing"
    return Cause(f"the input of one rank is {how}, but several ranks would fit")


def find_trend(
    ranks: Sequence[int], terms: Array, found: Array, op: str, slack: Array | None
) -> Cause | None:
    """What `found`, a sum or an average of the rows of `terms`, looks like if not like rounding."""
    with np.errstate(all="ignore"):
        sample = _Sample(terms, found, op, slack)
        if not sample.differences.any():
            return None
        suspect, scale = _find_suspect(sample, ranks), _find_scale(sample)
        if suspect and suspect.is_alone and not (scale and scale.left_over < suspect.left_over):
            return suspect.cause
        if scale and suspect and suspect.left_over < 2 * scale.left_over + sample.resolution:
            words = f"{scale.cause.words}, or {one_of_several(suspect.cause).words}"
            return scale.cause._replace(words=words)
        return scale.cause if scale else None


class _Fit(NamedTuple):
    """A cause, and the squared difference that it does not explain."""

    cause: Cause
    left_over: float
    is_alone: bool = True


class _Sample:
    """Elements that round independently, each in units that make its rounding errors alike."""

    def __init__(self, terms: Array, found: Array, op: str, slack: Array | None) -> None:
        self.grid, self.count, self.op = grid_of(found.dtype), len(terms), op
        wide, values = terms.astype(np.float64), found.astype(np.float64)
        columns = _independent_columns(wide, np.isfinite(values), self.grid.largest)
        self._terms, divisor = wide[:, columns], self.count if op == "avg" else 1
        exact = (exact_mean if op == "avg" else exact_sum)(self._terms)
        self._units = np.hypot(exact.high, np.hypot.reduce(self._terms, axis=0) / divisor)
        self.exact = exact.high / self._units
        self.shares = self._terms / divisor / self._units
        self.differences = exact.error_of(values[columns]) / self._units
        self._slack = np.zeros(len(columns)) if slack is None else slack[columns] / self._units
        self.resolution = len(columns) * self.grid.roundoff**2
        """The squared error of one rounding of each element."""

    def slope_along(self, direction: Array) -> float:
        """The multiple of `direction` that fits the differences best."""
        return float(self.differences @ direction / (direction @ direction))

    def standard_error(self, direction: Array) -> float:
        residuals = self.differences - self.slope_along(direction) * direction
        noise = np.maximum(np.abs(residuals), self.grid.roundoff)
        return float(np.linalg.norm(noise * direction) / (direction @ direction))

    def stands_out(self, direction: Array) -> bool:
        """Whether the differences follow `direction` further than rounding would take them."""
        weights = direction / (direction @ direction)
        allowed = self._slack @ np.abs(weights)
        if self.op == "avg":  # one that is taken in two stages has a second rounded factor
            allowed += self.grid.roundoff * abs(self.exact @ weights)
        excess = abs(self.slope_along(direction)) - allowed
        chance = _STANDARD_ERRORS * self.standard_error(direction)
        if not excess > chance:
            return False
        # Summed without signs, so that additions whose biases cancel in one order still count.
        bias = max(np.abs(errors @ weights).sum() for errors in self._honest_errors)
        spread = max(np.linalg.norm(errors * weights) for errors in self._honest_errors)
        return bool(excess > _BIAS_MARGIN * bias + max(chance, _STANDARD_ERRORS * spread))

    @property
    def noise(self) -> float:
        """The squared error that rounding and the caller's tolerance account for."""
        # Adding all positive terms first scatters the most, as its partial sums are the largest.
        tried = [*self._honest_errors, *self._errors_in(np.argsort(-self._terms, axis=0))]
        worst = max(np.square(errors.sum(axis=0)).sum() for errors in tried)
        return float(worst + self.resolution + self._slack @ self._slack)

    @cached_property
    def _honest_errors(self) -> list[Array]:
        """For several right ways to get the result, the error of each operation on each element."""
        return [errors for order in _orders(self._terms) for errors in self._errors_in(order)]

    def _errors_in(self, order: Array) -> list[Array]:
        """The errors of a running sum. An average may divide after it or multiply before it."""
        terms, count = np.take_along_axis(self._terms, order, axis=0), self.count
        errors, total = self._running_sum(terms)
        if self.op == "sum":
            return [np.array(errors) / self._units]
        quotient = total / count
        divided = [*(error / count for error in errors), self._rounded(quotient) - quotient]
        scaled = self._rounded(terms * self._rounded(np.array([1 / count])))
        multiplied = [*self._running_sum(scaled)[0], (scaled - terms / count).sum(axis=0)]
        return [np.array(each) / self._units for each in (divided, multiplied)]

    def _running_sum(self, terms: Array) -> tuple[list[Array], Array]:
        total, errors = terms[0], []
        for term in terms[1:]:
            high, low = two_sum(total, term)
            total = self._rounded(high)
            errors.append((total - high) - low)
        return errors, total

    def _rounded(self, values: Array) -> Array:
        return values.astype(self.grid.dtype).astype(np.float64)


def _independent_columns(terms: Array, usable: Array, largest: float) -> Array:
    """Columns that cannot overflow. Of those that are multiples of each other, one is kept."""
    size = np.abs(terms).sum(axis=0)
    columns = np.flatnonzero(usable & (size > 0) & (size < largest / 2))
    binades = np.ldexp(1.0, np.frexp(size[columns])[1])
    mixers = np.random.default_rng(0).uniform(1, 2, (len(terms), 1))
    fingerprints = np.abs((terms[:, columns] / binades * mixers).sum(axis=0))
    distinct = np.sort(columns[np.unique(fingerprints, return_index=True)[1]])
    return distinct[:: -(-len(distinct) // _MAX_ELEMENTS) or 1]


def _orders(terms: Array) -> Iterator[Array]:
    """Orders for a running sum, which loses more than a tree: by size, by rank and at random."""
    rising = np.argsort(np.abs(terms), axis=0)
    by_rank = np.broadcast_to(np.arange(len(terms))[:, None], terms.shape)
    yield from (rising, rising[::-1], by_rank, by_rank[::-1])
    random = np.random.default_rng(0)
    for _ in range(_RANDOM_ORDERS):
        yield random.permutation(by_rank)


def _find_suspect(sample: _Sample, ranks: Sequence[int]) -> _Fit | None:
    """The rank whose input, left out or added again, explains most of the differences."""
    if len(sample.exact) < _ENOUGH_TO_NAME_A_RANK:
        return None
    shares, count = sample.shares, sample.count
    causes, effects = [*map(missing, ranks), *map(doubled, ranks)], [-shares, shares]
    if sample.op == "avg":  # the others may have been averaged among themselves
        causes += map(missing, ranks)
        effects.append((sample.exact - shares * count) / (count - 1))
    effect = np.concatenate(effects)
    squares = np.square(sample.differences - effect)
    left_over = squares.sum(axis=1)
    best, *others = np.argsort(left_over, kind="stable").tolist()
    if not left_over[best] < _MAX_LEFT_OVER * np.square(sample.differences).sum():
        return None
    # Biased rounding mostly follows the result, so the rest of an input is the clearer evidence.
    along = sample.exact * (effect[best] @ sample.exact) / (sample.exact @ sample.exact)
    if not (sample.stands_out(effect[best]) or sample.stands_out(effect[best] - along)):
        return None
    rival = next(other for other in others if causes[other] != causes[best])
    lead = squares[rival] - squares[best]
    is_alone = lead.sum() > _CLEAR_LEAD * lead.std() * len(lead) ** 0.5 + sample.resolution / 16
    is_alone |= left_over[best] + sample.resolution < _MAX_LEFT_OVER * left_over[rival]
    return _Fit(causes[best], float(left_over[best]), bool(is_alone))


def _find_scale(sample: _Sample) -> _Fit | None:
    """The factor by which the whole result is off, if that leaves only rounding to explain."""
    if not (sample.exact.any() and sample.stands_out(sample.exact)):
        return None
    slope = sample.slope_along(sample.exact)
    scale, left_over = 1 + slope, float(np.square(sample.differences - slope * sample.exact).sum())
    if not left_over <= _MAX_NOISE * sample.noise * max(1, abs(scale)) * max(1, abs(scale)):
        return None
    shown = (
        f"{scale:.4g}" if abs(slope) > 1e-3 else f"1 {'+' if slope > 0 else '-'} {abs(slope):.2g}"
    )
    words = f"the result is {shown} times the exact one"
    if sample.op == "avg" and 1 / sample.count < scale <= 2 * sample.count:
        divisor = max(1, round(sample.count / scale))
        doubt = _STANDARD_ERRORS * sample.standard_error(sample.exact) + sample.grid.roundoff
        if divisor != sample.count and abs(scale * divisor / sample.count - 1) < doubt:
            words += f", as from dividing by {divisor} instead of {sample.count}"
    return _Fit(Cause(words, scale=scale), left_over)
