"""Compares every rank's result with the exact one, and finds the likely cause of wrong elements."""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from msl.diagnostics import plural
from msl.emulator.contract import ReducedSpan, Start
from msl.emulator.diagnosis.error_bounds import Rules, element_errors
from msl.emulator.diagnosis.trends import Cause, doubled, find_trend, missing, one_of_several
from msl.emulator.numerics import Array, combine, differing, is_float

_MAX_SHOWN = 5
"""The number of wrong elements that a comparison keeps."""
_BLOCK = 1 << 13
_MAX_EVIDENCE = 1 << 10
_MAX_TRENDS = 32
_LIKELIEST = 3
_ENOUGH_IN_A_ROW = 8
_MIN_EVIDENCE_BYTES = 4
"""A single narrow element fits some cause or other by chance."""
_ENOUGH_TO_SETTLE = 64
"""The wrong elements that one cause must give, for it to outweigh a trend of all elements."""


class _InexactBlock(NamedTuple):
    """Consecutive elements of a sum, some of which differ from the exact result."""

    span: ReducedSpan
    start: int
    found: Array


def _find_cause(
    ranks: Sequence[int],
    terms: list[Array],
    found: Array,
    exact: Array,
    rules: Rules,
    slack: Array | None,
) -> tuple[Cause | None, bool]:
    """The one cause that would give all of `found`, or the longest run from its start.

    Also returns whether the evidence settles the matter.
    """
    runs: dict[Cause, int] = {}
    for cause, other_terms, op in _candidate_causes(ranks, terms, found, exact, rules.op):
        wrong = element_errors(
            other_terms, found, rules._replace(op=op, searches=False), slack
        ).wrong
        runs[cause] = max(runs.get(cause, 0), int(np.append(wrong, True).argmax()))
    longest = max(runs.values(), default=0)
    best = [cause for cause, run in runs.items() if run == longest]
    if longest < min(len(found), _ENOUGH_IN_A_ROW):
        return None, False
    if longest * found.itemsize < _MIN_EVIDENCE_BYTES:
        return None, False
    cause = best[0]
    if len(best) > 1:  # such as ranks with the same input
        kinds = {(cause.missing_rank is None, cause.doubled_rank is None) for cause in best}
        if kinds not in ({(False, True)}, {(True, False)}):
            return None, False
        cause = one_of_several(cause)
    if longest < len(found):
        words = f"{cause.words}, in the first {plural(longest, 'wrong element')}"
        return cause._replace(words=words), False
    return cause, len(best) == 1 and longest >= _ENOUGH_TO_SETTLE


def _candidate_causes(
    ranks: Sequence[int], terms: list[Array], found: Array, exact: Array, op: str
) -> Iterator[tuple[Cause, list[Array], str]]:
    """Each likely cause, with the terms and the operator that it amounts to."""
    if op == "avg":
        yield Cause("the inputs were summed, not averaged"), terms, "sum"
    elif op == "sum":
        yield Cause("the inputs were averaged, not summed"), terms, "avg"
    plain = "sum" if op == "avg" else op
    suspects = terms
    if op == "avg":
        with np.errstate(all="ignore"):
            suspects = [(term / len(terms)).astype(term.dtype) for term in terms]
    for n in _nearest([combine(plain, found, term) for term in suspects], exact):
        zero = [np.zeros_like(found)] if op == "avg" else []
        yield missing(ranks[n]), terms[:n] + zero + terms[n + 1 :], op
    for n in _nearest([combine(plain, exact, term) for term in suspects], found):
        twice = [combine("sum", terms[n], terms[n])] if op == "avg" else [terms[n]] * 2
        yield doubled(ranks[n]), terms[:n] + twice + terms[n + 1 :], op
    for n in _nearest(terms, found) if len(terms) > 2 else ():
        yield Cause(f"it is the input of rank {ranks[n]} alone, not reduced"), [terms[n]], op


def _nearest(guesses: list[Array], wanted: Array) -> list[int]:
    first = slice(_ENOUGH_IN_A_ROW)
    with np.errstate(all="ignore"):
        wide = np.array([guess[first] for guess in guesses]).astype(np.float64)
        distance = np.nansum(np.abs(wide - wanted[first].astype(np.float64)), axis=1)
    return [int(n) for n in np.argsort(distance, kind="stable")[:_LIKELIEST]]


class WrongElement(NamedTuple):
    """An element that no order of the reduction could give."""

    rank: int
    position: tuple[int, ...]
    """The element's index in that rank's result."""
    found: float
    exact: float
    """Rounded once, to the element type."""


class Comparison:
    """A comparison of every rank's result with the exact one.

    `results` has None for a rank to leave out. `slack` has a tolerance for each input position.
    """

    def __init__(
        self,
        spans: list[ReducedSpan],
        inputs: Sequence[Array],
        results: Sequence[Array | None],
        rules: Rules,
        slack: Array | None = None,
    ) -> None:
        self.elements = self.wrong = 0
        self.max_ulps = 0.0
        self.first: list[WrongElement] = []
        self.ranks_agree = True
        """Whether outputs that stand for the same value have the same bits."""
        self.is_exact = True
        """Whether every output has the bits of the rounded exact result, a zero's sign included."""
        self._inexact: list[_InexactBlock] = []
        self._inputs, self._results, self._rules, self._slack = inputs, results, rules, slack
        self._flat = {r: result.ravel() for r, result in enumerate(results) if result is not None}
        self._evidence: tuple[Start, ReducedSpan, Array] | None = None
        for span in spans:
            if places := [place for place in span.places if place[0] in self._flat]:
                self.elements += span.length * len(places)
                for start in range(0, span.length, _BLOCK):
                    self._compare(span, places, slice(start, min(start + _BLOCK, span.length)))

    def cause(self) -> Cause | None:
        """What would account for the wrong elements, or for a sum's differences taken together."""
        by_element, is_settled = self._cause_of_wrong_elements()
        trend = self._trend()
        if by_element and is_settled and trend and trend.scale is not None:
            names_a_rank = (by_element.missing_rank, by_element.doubled_rank) != (None, None)
            return trend if names_a_rank else by_element._replace(scale=trend.scale)
        return by_element if is_settled else trend or by_element

    def _cause_of_wrong_elements(self) -> tuple[Cause | None, bool]:
        if self._evidence is None:
            return None, False
        (rank, start), span, at = self._evidence
        found = self._flat[rank][start + at]
        terms = [self._inputs[r][first + at] for r, first in span.terms]
        if len(terms) == 1:
            return self._misplaced(found, at, span.length), True
        slack = None if self._slack is None else self._slack[span.terms[0][1] + at]
        exact = element_errors(terms, found, self._rules._replace(searches=False)).exact
        return _find_cause([r for r, _ in span.terms], terms, found, exact, self._rules, slack)

    def _trend(self) -> Cause | None:
        """The trend of all blocks that sum the same ranks, or else of any one long block."""
        by_ranks = defaultdict(list)
        for block in self._inexact:
            by_ranks[tuple(rank for rank, _ in block.span.terms)].append(block)
        for ranks, blocks in by_ranks.items():
            long = [[block] for block in blocks if len(block.found) >= _ENOUGH_TO_SETTLE]
            for sample in [blocks, *long] if len(blocks) > 1 else [blocks]:
                if cause := self._trend_of(ranks, sample):
                    return cause
        return None

    def _trend_of(self, ranks: Sequence[int], blocks: list[_InexactBlock]) -> Cause | None:
        terms, found, slack = [], [], []
        step = -(-sum(len(block.found) for block in blocks) // _BLOCK)
        for span, start, values in blocks:
            at = start + np.arange(0, len(values), step)
            terms.append(np.array([self._inputs[rank][first + at] for rank, first in span.terms]))
            found.append(values[::step])
            if self._slack is not None:
                slack.append(self._slack[span.terms[0][1] + at])
        allowed = np.hstack(slack) if slack else None
        return find_trend(ranks, np.hstack(terms), np.hstack(found), self._rules.op, allowed)

    def _note_inexact(self, span: ReducedSpan, start: int, found: Array) -> None:
        self.is_exact = False
        is_a_sum = self._rules.op in ("sum", "avg") and is_float(found.dtype)
        if is_a_sum and len(span.terms) > 1 and len(self._inexact) < _MAX_TRENDS:
            self._inexact.append(_InexactBlock(span, start, found))

    def _compare(self, span: ReducedSpan, places: list[Start], block: slice) -> None:
        def part(array: Array, start: int) -> Array:
            return array[start + block.start : start + block.stop]

        terms = [part(self._inputs[rank], start) for rank, start in span.terms]
        slack = None if self._slack is None else part(self._slack, span.terms[0][1])
        errors = previous = None
        for rank, start in places:
            found = part(self._flat[rank], start)
            if previous is None or differing(found, previous).any():
                self.ranks_agree &= previous is None
                previous, errors = found, None
                if len(terms) > 1 or differing(found, terms[0]).any():
                    rules = self._rules if len(terms) > 1 else Rules("min")  # a copy is exact
                    errors = element_errors(terms, found, rules, slack)
                    self.max_ulps = max(self.max_ulps, float(errors.ulps.max()))
                    if differing(found, errors.exact).any():
                        self._note_inexact(span, block.start, found)
            if errors is not None and len(wrong := np.flatnonzero(errors.wrong)):
                self.wrong += len(wrong)
                self._keep(rank, start + block.start, wrong[:_MAX_SHOWN], found, errors.exact)
                if self._evidence is None or (rank, start) < self._evidence[0]:
                    self._evidence = (rank, start), span, block.start + wrong[:_MAX_EVIDENCE]

    def _keep(self, rank: int, start: int, wrong: Array, found: Array, exact: Array) -> None:
        shape = np.asarray(self._results[rank]).shape
        positions = [tuple(map(int, np.unravel_index(start + n, shape))) for n in wrong]
        rows = zip(positions, found[wrong].tolist(), exact[wrong].tolist(), strict=True)
        self.first = heapq.nsmallest(
            _MAX_SHOWN, self.first + [WrongElement(rank, *row) for row in rows]
        )

    def _misplaced(self, found: Array, at: Array, length: int) -> Cause | None:
        """The one other block of the inputs, if any, that was copied here instead."""
        matches = [
            (rank, start)
            for rank, array in enumerate(self._inputs)
            for start in range(0, len(array) - length + 1, length)
            if not differing(array[start + at], found).any()
        ]
        if len(matches) != 1 or len(found) < 2:
            return None
        rank, start = matches[0]
        return Cause(f"it holds the input of rank {rank}, from element {start:,} on")
