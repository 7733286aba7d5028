"""Chooses the files of a bundle, and where each one's range of sizes ends."""

from collections.abc import Sequence
from math import inf, log
from time import monotonic
from typing import NamedTuple

import numpy as np

from msl.ir.columns import Floats
from msl.tuner.recipes import Recipe
from msl.tuner.search import Scores
from msl.tuner.workers import Judge

MIN_GAIN = 1.03
"""The speedup that a file must give over what would otherwise serve its range."""

_COST_OF_A_FILE = 1e-9
"""Settles ties in favour of fewer files."""
_LOSS = -1e6


class Span(NamedTuple):
    """A row of a table of gains, from one column to another inclusive."""

    row: int
    first: int
    last: int


class Choice(NamedTuple):
    """A recipe, and the sampled sizes that its file is to cover."""

    scores: Scores
    recipe: Recipe
    sizes: tuple[int, ...]


def choose(
    every: Sequence[Scores], most_files: int, judge: Judge, deadline: float = inf
) -> list[Choice]:
    """The files with the greatest product of speedups, of which none loses to the stock library.

    A bound stands in for each time that is not known, until the choice rests on none. With few
    files, that can be a candidate which is the fastest nowhere. Past `deadline`, only the times
    that are known count.
    """
    while True:
        if monotonic() > deadline:
            for scores in every:
                scores.stop()
        spans = best_spans([_gains(scores) for scores in every], most_files)
        chosen = [
            Choice(scores, list(scores.verdicts)[row], scores.calls.sizes[first : last + 1])
            for scores, own in zip(every, spans, strict=True)
            for row, first, last in own
        ]
        if not simulate_missing(chosen, judge):
            return chosen


def simulate_missing(wanted: Sequence[Choice], judge: Judge) -> bool:
    """Replaces bounds by times at these sizes, and says whether there were any."""
    missing = [
        (scores, recipe, dict.fromkeys(unknown, inf))
        for scores, recipe, sizes in wanted
        if (unknown := [size for size in sizes if size in scores.verdicts[recipe].floors])
    ]
    verdicts = judge([(recipe, scores.calls, sizes, False) for scores, recipe, sizes in missing])
    for (scores, recipe, _), verdict in zip(missing, verdicts, strict=True):
        scores.record(recipe, verdict)
    return bool(missing)


def best_spans(tables: Sequence[Floats], most: int) -> list[list[Span]]:
    """For each table, disjoint spans: at most `most` in all, and with the greatest sum."""
    best: dict[int, tuple[float, list[list[Span]]]] = {0: (0.0, [])}
    for table in tables:
        combined: dict[int, tuple[float, list[list[Span]]]] = {}
        for gain, spans in _best_of_each_count(table, most):
            for used, (total, earlier) in best.items():
                count = used + len(spans)
                if count <= most and total + gain > combined.get(count, (-inf,))[0]:
                    combined[count] = total + gain, [*earlier, spans]
        best = combined
    return max(best.values(), key=lambda option: option[0])[1]


def _best_of_each_count(table: Floats, most: int) -> list[tuple[float, list[Span]]]:
    rows, columns = table.shape
    worthwhile: list[list[tuple[float, Span]]] = [[] for _ in range(columns)]
    for first in range(columns if rows else 0):
        sums = np.cumsum(table[:, first:], axis=1)
        for last, row in enumerate(sums.argmax(axis=0).tolist(), first):
            if table[row, first] > 0 < table[row, last] and sums[row, last - first] > 0:
                gain = float(sums[row, last - first]) - _COST_OF_A_FILE
                worthwhile[last].append((gain, Span(row, first, last)))
    nothing: tuple[float, list[Span]] = 0.0, []
    before, results = [nothing] * (columns + 1), [nothing]
    for _ in range(min(most, columns)):
        # now[c] is the best use of the first c columns, with one span more than `before` has.
        now = [nothing]
        for ending_here in worthwhile:
            best = now[-1]
            for gain, span in ending_here:
                total, spans = before[span.first]
                best = (total + gain, [*spans, span]) if total + gain > best[0] else best
            now.append(best)
        before = now
        results += [now[-1]] * (now[-1][0] > results[-1][0])
    return results


def _gains(scores: Scores) -> Floats:
    """The logarithm of each speedup. A file that is not selected at a size does no harm there."""
    calls = scores.calls
    table = np.full((len(scores.verdicts), len(calls.sizes)), _LOSS)
    for row, verdict in enumerate(scores.verdicts.values()):
        for column, size in enumerate(calls.sizes if not verdict.refusal else ()):
            time, stock = verdict.times.get(size, verdict.floors.get(size, inf)), scores.stock[size]
            if time < stock:
                table[row, column] = log(min(stock, 1e15) / max(time, 1e-9))
            elif not calls.divides(size, verdict.chunks):
                table[row, column] = 0
    return table
