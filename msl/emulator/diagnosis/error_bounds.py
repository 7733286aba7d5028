"""Whether some order of a reduction could give a result. A "no" from here is a proof."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from msl.emulator.diagnosis.exact import (
    MAX_SEARCHED_TERMS,
    Exact,
    exact_mean,
    exact_product,
    exact_sum,
    extreme_sums,
)
from msl.emulator.numerics import (
    Array,
    Grid,
    bits,
    combine,
    grid_of,
    integer_average,
    is_float,
    lowest_bit,
)

_SEARCH_WORK = 1 << 21
"""Elements, times the ways to split their terms, for which one call searches through all orders."""


class Rules(NamedTuple):
    """The operator of a reduction, and which of its results count as right."""

    op: str
    clamps: bool = False
    """Whether a sum that overflows may stop at the largest finite number."""
    searches: bool = True
    """Whether to try every order of a few terms, where the bound alone lets a result through."""
    inputs_are_rounded: bool = False
    """Whether the terms stand for longer sums, which the result may have been rounded from."""
    drops_nan: bool = False
    """Whether a NaN may turn into minus infinity."""


class ElementErrors(NamedTuple):
    """How far each element of a result is from the exact one, and whether that is wrong."""

    exact: Array
    """Rounded once, to the element type."""
    wrong: Array
    ulps: Array


def has_one_result(op: str, terms: Array) -> bool:
    """Whether every order of the reduction gives the same bits."""
    return op in ("min", "max") or not is_float(terms.dtype)


def element_errors(
    terms: Sequence[Array], found: Array, rules: Rules, slack: Array | None = None
) -> ElementErrors:
    """Compares `found` with the reduction of `terms`. `slack` is a further error to allow."""
    with np.errstate(all="ignore"):
        if has_one_result(rules.op, found):
            return _compare_unique(terms, found, rules.op, slack)
        grid, values = grid_of(found.dtype), found.astype(np.float64)
        wide = np.array(terms).astype(np.float64, copy=False)
        exact = {"sum": exact_sum, "avg": exact_mean, "prod": exact_product}[rules.op](wide)
        rounded = exact.rounded(grid)
        wrong = _unequal(rounded.astype(np.float64), values)
        ulps = np.abs(exact.error_of(values)) / grid.ulp(exact.high)
        ulps = np.where(np.isfinite(ulps), ulps, np.where(wrong, np.inf, 0))
        if len(inexact := np.flatnonzero(wrong)):
            allowed = _product_allowed if rules.op == "prod" else _sum_allowed
            wrong[inexact] = ~allowed(
                _InexactElements(
                    wide.take(inexact, axis=1),
                    values[inexact],
                    Exact(exact.high[inexact], exact.low[inexact]),
                    np.zeros(len(inexact)) if slack is None else slack[inexact],
                    grid,
                    rules,
                )
            )
        return ElementErrors(rounded, wrong, ulps)


def _unequal(a: Array, b: Array) -> Array:
    result: Array = (a != b) & ((a == a) | (b == b))
    return result


def _compare_unique(
    terms: Sequence[Array], found: Array, op: str, slack: Array | None
) -> ElementErrors:
    exact = reduce(lambda a, b: combine("sum" if op == "avg" else op, a, b), terms)
    if op == "avg":
        exact = integer_average(exact, len(terms))
    wrong, ulps = _unequal(exact, found), np.zeros(len(found))
    if wrong.any():
        distance, ulps[wrong] = _distances(found[wrong], exact[wrong])
        if slack is not None:
            wrong[wrong] = (distance > slack[wrong]) | (slack[wrong] == 0)
    return ElementErrors(exact, wrong, ulps)


def _distances(found: Array, exact: Array) -> tuple[Array, Array]:
    """The distances between unequal numbers: absolute, and in ulps."""
    if not is_float(found.dtype):  # float64 cannot tell large integers apart
        steps = bits(np.maximum(found, exact) - np.minimum(found, exact)).astype(np.float64)
        return steps, steps
    wanted = exact.astype(np.float64)
    distance = np.nan_to_num(np.abs(found.astype(np.float64) - wanted), nan=np.inf, posinf=np.inf)
    return distance, np.maximum(distance / grid_of(found.dtype).ulp(np.nan_to_num(wanted)), 0.5)


class _InexactElements(NamedTuple):
    """The elements that differ from the rounded exact result, in float64."""

    terms: Array
    found: Array
    exact: Exact
    slack: Array
    grid: Grid
    rules: Rules

    @property
    def margin(self) -> float:
        """Covers the rounding in working out a bound."""
        return 1 + (len(self.terms) + 4) * 2.0**-52


def _sum_allowed(case: _InexactElements) -> Array:
    """Marks the elements that some order of addition could give, overflows included."""
    terms, found, grid = case.terms, case.found, case.grid
    is_finite = np.isfinite(terms)
    finite, all_finite = np.where(is_finite, terms, 0), is_finite.all(axis=0)
    ranked = np.sort(finite, axis=0)
    up, down = np.maximum(ranked[::-1], 0).cumsum(axis=0), np.maximum(-ranked, 0).cumsum(axis=0)
    if case.rules.op == "avg":  # also 1/n and each product are rounded, or else the quotient
        mean_size = np.abs(finite / len(terms)).sum(axis=0)
        bound = grid.growth(len(terms) + 3) * mean_size + len(terms) * grid.smallest
        drift = bound * len(terms)
    else:
        drift, bound = _sum_bound(finite, np.maximum(up, down), case)
    slack = case.slack
    if case.rules.inputs_are_rounded:
        slack = slack + (grid.ulp(finite).sum(axis=0) + grid.ulp(found)) / 2
    bound = (bound + slack) * case.margin

    edge = grid.largest + float(grid.ulp(np.array([grid.largest]))[0]) / 2
    max_rise, max_fall = ((reach[-1] + drift + slack) * case.margin for reach in (up, down))
    has_nan, has_up, has_down = (m.any(axis=0) for m in (terms != terms, *_infinities(terms)))
    goes_up, goes_down = has_up | (max_rise >= edge), has_down | (max_fall >= edge)
    error = case.exact.error_of(found)
    allowed: Array = all_finite & np.isfinite(found) & (np.abs(error) <= bound)
    if case.rules.searches and case.rules.op == "sum" and not case.rules.inputs_are_rounded:
        _search(case, allowed, allowed & ~goes_up & ~goes_down, np.abs(error) / bound)
    if case.rules.clamps:
        below, above = (
            np.maximum(reach - grid.largest, 0) + bound for reach in (max_rise, max_fall)
        )
        is_near = all_finite & (-below <= error) & (error <= above)
        # An infinite input counts as the largest number, which the other terms can only lessen.
        # A NaN counts as the lowest.
        peak, sinks = grid.largest - len(terms) * (edge - grid.largest), has_down | has_nan
        is_near |= (has_up & (found >= peak - max_fall)) | (sinks & (found <= max_rise - peak))
        is_near |= has_up & sinks
        allowed |= (goes_up | goes_down | has_nan) & np.isfinite(found) & is_near
    is_up, is_down = _infinities(found)
    allowed |= ~has_nan & ((is_up & goes_up & ~has_down) | (is_down & goes_down & ~has_up))
    stands_for_nan = np.isnan(found) | is_down if case.rules.drops_nan else np.isnan(found)
    allowed |= stands_for_nan & (has_nan | (goes_up & goes_down))
    return allowed


def _infinities(values: Array) -> tuple[Array, Array]:
    return values == np.inf, values == -np.inf


def _sum_bound(terms: Array, reach: Array, case: _InexactElements) -> tuple[Array, Array]:
    """The maximum error of any order of addition, before its last rounding and after.

    `reach[j]` bounds every sum of j + 1 terms. Zeros aside, the j-th smallest addition joins at
    most j + 1 terms, and the last gives the total. Each is off by at most half an ulp, and not at
    all while its result is few enough multiples of a power of two that divides every term.
    """
    grid, nonzero = case.grid, np.count_nonzero(terms, axis=0)
    exact_up_to = lowest_bit(terms).min(axis=0) * 2.0**grid.precision
    bound = np.zeros(terms.shape[1])

    def add(size: Array, happens: Array) -> None:
        size = (size + bound) * case.margin
        bound[:] += grid.ulp(size) / 2 * (happens & (size >= exact_up_to))

    for joined in range(2, len(terms)):
        add(reach[joined - 1], joined < nonzero)
    before_last = bound.copy()
    add(np.where(np.isfinite(case.exact.high), np.abs(case.exact.high), reach[-1]), nonzero > 1)
    return before_last, bound


def _search(case: _InexactElements, allowed: Array, candidates: Array, suspicion: Array) -> None:
    """Takes back from `allowed` what lies outside every order's result, largest errors first."""
    if len(case.terms) > MAX_SEARCHED_TERMS:
        return
    columns = np.flatnonzero(candidates & (case.slack == 0))
    columns = columns[np.argsort(-suspicion[columns], kind="stable")]
    columns = columns[: _SEARCH_WORK // 3 ** len(case.terms)]
    if len(columns):
        low, high = extreme_sums(case.terms.take(columns, axis=1), case.grid)
        allowed[columns] = (low <= case.found[columns]) & (case.found[columns] <= high)


def _product_allowed(case: _InexactElements) -> Array:
    """Marks the elements that some order of multiplication could give."""
    terms, found, grid, high = case.terms, case.found, case.grid, case.exact.high
    growth = grid.growth(len(terms) - 1) * case.margin
    logs = np.log2(np.abs(np.where(np.isfinite(terms) & (terms != 0), terms, 1)))
    drift = 2 * math.log2(1 + growth) + 1e-6
    up, down = np.maximum(logs, 0).sum(axis=0) + drift, np.minimum(logs, 0).sum(axis=0) - drift
    has_nan, has_infinity, has_zero = (
        kind.any(axis=0) for kind in (np.isnan(terms), np.isinf(terms), terms == 0)
    )
    overflows = has_infinity | (up >= math.log2(grid.largest))
    underflows = down < math.log2(grid.smallest) + grid.precision - 1
    # What a partial product loses by underflow is then multiplied by the large terms.
    lost = np.exp2(up + math.log2(grid.smallest) + math.log2(len(terms)))
    bound = growth * np.minimum(np.abs(high), grid.largest * 2) + case.slack
    bound += np.where(underflows & ~has_zero, lost, 0)
    is_near = np.where(
        np.isinf(high),
        np.isinf(found * (1 + 2 * growth)) | np.isinf(lost) & underflows,
        np.abs(case.exact.error_of(found)) <= bound,
    )
    has_its_sign = (np.signbit(found) == np.signbit(high)) | (found == 0) | (case.slack > 0)
    allowed: Array = np.where(np.isinf(found), overflows & ~has_zero, is_near & ~has_infinity)
    allowed &= has_its_sign & ~has_nan & ~np.isnan(found)
    allowed |= np.isnan(found) & (has_nan | (overflows & (has_zero | underflows)))
    return allowed
