"""Holds every rank's result against the exact one, a block at a time."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from msl.emulator.arithmetic import Array, differing, is_float
from msl.emulator.blame import Cause, find_cause, find_trend
from msl.emulator.bounds import Rules, judge
from msl.emulator.spans import Span, Start

SHOWN = 5
_BLOCK = 1 << 13
_MOST_EVIDENCE = 1 << 10
_MOST_TRENDS = 16


class WrongElement(NamedTuple):
    rank: int
    position: tuple[int, ...]
    """The element's index in that rank's result."""
    found: float
    exact: float
    """Rounded once, to the element type."""


class Comparison:
    """`results` may have None for a rank. `slack` has a tolerance for each input position."""

    def __init__(
        self,
        spans: list[Span],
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
        self._inexact: list[tuple[Span, int, Array, Array]] = []
        self._inputs, self._results, self._rules, self._slack = inputs, results, rules, slack
        self._flat = {r: result.ravel() for r, result in enumerate(results) if result is not None}
        self._evidence: tuple[Start, Span, Array] | None = None
        for span in spans:
            if places := [place for place in span.places if place[0] in self._flat]:
                self.elements += span.length * len(places)
                for start in range(0, span.length, _BLOCK):
                    self._compare(span, places, slice(start, min(start + _BLOCK, span.length)))

    def cause(self) -> Cause | None:
        """What would account for the first wrong elements."""
        if self._evidence is None:
            return None
        (rank, start), span, at = self._evidence
        found = self._flat[rank][start + at]
        terms = [self._inputs[r][first + at] for r, first in span.terms]
        if len(terms) == 1:
            return self._misplaced(found, at, span.length)
        slack = None if self._slack is None else self._slack[span.terms[0][1] + at]
        exact = judge(terms, found, self._rules._replace(searches=False)).exact
        return find_cause([r for r, _ in span.terms], terms, found, exact, self._rules, slack)

    def trend(self) -> Cause | None:
        """What a sum's differences from the exact result look like, where none of them is wrong."""
        for span, at, found, exact in self._inexact:
            ranks = [rank for rank, _ in span.terms]
            terms = [self._inputs[rank][first + at :][: len(found)] for rank, first in span.terms]
            if cause := find_trend(ranks, terms, found, exact, self._rules.op):
                return cause
        return None

    def _note_inexact(self, span: Span, at: int, found: Array, exact: Array) -> None:
        self.is_exact = False
        is_a_sum = self._rules.op in ("sum", "avg") and is_float(found.dtype)
        if is_a_sum and len(span.terms) > 1 and len(self._inexact) < _MOST_TRENDS:
            self._inexact.append((span, at, found[:_MOST_EVIDENCE], exact[:_MOST_EVIDENCE]))

    def _compare(self, span: Span, places: list[Start], block: slice) -> None:
        def part(array: Array, start: int) -> Array:
            return array[start + block.start : start + block.stop]

        terms = [part(self._inputs[rank], start) for rank, start in span.terms]
        slack = None if self._slack is None else part(self._slack, span.terms[0][1])
        judged = previous = None
        for rank, start in places:
            found = part(self._flat[rank], start)
            if previous is None or differing(found, previous).any():
                self.ranks_agree &= previous is None
                previous, judged = found, None
                if len(terms) > 1 or differing(found, terms[0]).any():
                    rules = self._rules if len(terms) > 1 else Rules("min")  # a copy is exact
                    judged = judge(terms, found, rules, slack)
                    self.max_ulps = max(self.max_ulps, float(judged.ulps.max()))
                    if differing(found, judged.exact).any():
                        self._note_inexact(span, block.start, found, judged.exact)
            if judged is not None and len(wrong := np.flatnonzero(judged.wrong)):
                self.wrong += len(wrong)
                self._keep(rank, start + block.start, wrong[:SHOWN], found, judged.exact)
                if self._evidence is None or (rank, start) < self._evidence[0]:
                    self._evidence = (rank, start), span, block.start + wrong[:_MOST_EVIDENCE]

    def _keep(self, rank: int, start: int, wrong: Array, found: Array, exact: Array) -> None:
        shape = np.asarray(self._results[rank]).shape
        positions = [tuple(map(int, np.unravel_index(start + n, shape))) for n in wrong]
        rows = zip(positions, found[wrong].tolist(), exact[wrong].tolist(), strict=True)
        self.first = heapq.nsmallest(SHOWN, self.first + [WrongElement(rank, *row) for row in rows])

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
