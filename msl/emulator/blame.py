"""Finds the simple mistake, if there is one, that accounts for wrong elements of a reduction."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from msl.diagnostics import plural
from msl.emulator.arithmetic import Array, combine
from msl.emulator.bounds import Rules, judge

_LIKELIEST = 3
_ENOUGH_IN_A_ROW = 8
_LEAST_EVIDENCE_BYTES = 4
"""A single narrow element fits some mistake or other by chance."""
_ENOUGH_FOR_A_TREND = 64
_MOST_LEFT_OVER = 0.25
"""Of the squared difference from the exact result, once a suspected mistake is taken out."""


class Cause(NamedTuple):
    words: str
    missing_rank: int | None = None
    doubled_rank: int | None = None


def find_cause(
    ranks: Sequence[int],
    terms: list[Array],
    found: Array,
    exact: Array,
    rules: Rules,
    slack: Array | None,
) -> Cause | None:
    """The one mistake that would give all of `found`, or the longest run from its start."""
    runs: dict[Cause, int] = {}
    for cause, other_terms, op in _mistakes(ranks, terms, found, exact, rules.op):
        wrong = judge(other_terms, found, rules._replace(op=op, searches=False), slack).wrong
        runs[cause] = max(runs.get(cause, 0), int(np.append(wrong, True).argmax()))
    longest = max(runs.values(), default=0)
    best = [cause for cause, run in runs.items() if run == longest]
    if longest < min(len(found), _ENOUGH_IN_A_ROW):
        return None
    if longest * found.itemsize < _LEAST_EVIDENCE_BYTES:
        return None
    if len(best) > 1:  # such as ranks with the same input
        kinds = {(cause.missing_rank is None, cause.doubled_rank is None) for cause in best}
        if kinds not in ({(False, True)}, {(True, False)}):
            return None
        how = "counted twice" if best[0].missing_rank is None else "missing"
        best = [Cause(f"the input of one rank is {how}, but several ranks would fit")]
    if longest == len(found):
        return best[0]
    return best[0]._replace(
        words=f"{best[0].words}, in the first {plural(longest, 'wrong element')}"
    )


def find_trend(
    ranks: Sequence[int], terms: list[Array], found: Array, exact: Array, op: str
) -> Cause | None:
    """The one rank whose input a sum's differences follow, though rounding could give each of them.

    The worst order of many narrow floats can lose more than a whole input, which is why the bound
    lets this pass; but the errors of real orders do not follow one rank.
    """
    with np.errstate(all="ignore"):
        shares = np.array(terms).astype(np.float64) / (len(terms) if op == "avg" else 1)
        difference = found.astype(np.float64) - exact.astype(np.float64)
        usable = np.isfinite(difference) & np.isfinite(shares).all(axis=0)
        shares, difference = shares[:, usable], difference[usable]
        if np.count_nonzero(difference) < _ENOUGH_FOR_A_TREND:
            return None
        most = _MOST_LEFT_OVER * np.square(difference).sum()
        causes = [
            cause(ranks[int(n)])
            for sign, cause in ((1, _missing), (-1, _doubled))
            for n in np.flatnonzero(np.square(difference + sign * shares).sum(axis=1) < most)
        ]
    return causes[0] if len(causes) == 1 else None


def _missing(rank: int) -> Cause:
    return Cause(f"the input of rank {rank} is missing", missing_rank=rank)


def _doubled(rank: int) -> Cause:
    return Cause(f"the input of rank {rank} is counted twice", doubled_rank=rank)


def _mistakes(
    ranks: Sequence[int], terms: list[Array], found: Array, exact: Array, op: str
) -> Iterator[tuple[Cause, list[Array], str]]:
    """Each likely mistake, with the terms and the operator that it amounts to."""
    if op == "avg":
        yield Cause("the inputs were summed, not averaged"), terms, "sum"
    elif op == "sum":
        yield Cause("the inputs were averaged, not summed"), terms, "avg"
    plain, suspects = "sum" if op == "avg" else op, terms
    if op == "avg":
        with np.errstate(all="ignore"):
            suspects = [(term / len(terms)).astype(term.dtype) for term in terms]
    for n in _nearest([combine(plain, found, term) for term in suspects], exact):
        zero = [np.zeros_like(found)] * (op == "avg")
        yield _missing(ranks[n]), terms[:n] + zero + terms[n + 1 :], op
    for n in _nearest([combine(plain, exact, term) for term in suspects], found):
        twice = [combine("sum", terms[n], terms[n])] if op == "avg" else [terms[n]] * 2
        yield _doubled(ranks[n]), terms[:n] + twice + terms[n + 1 :], op
    for n in _nearest(terms, found) if len(terms) > 2 else ():
        yield Cause(f"it is the input of rank {ranks[n]} alone, not reduced"), [terms[n]], op


def _nearest(guesses: list[Array], wanted: Array) -> list[int]:
    first = slice(_ENOUGH_IN_A_ROW)
    with np.errstate(all="ignore"):
        wide = np.array([guess[first] for guess in guesses]).astype(np.float64)
        distance = np.nansum(np.abs(wide - wanted[first].astype(np.float64)), axis=1)
    return [int(n) for n in np.argsort(distance, kind="stable")[:_LIKELIEST]]
