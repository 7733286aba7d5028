"""Chooses the files of a bundle, and where each one's range of sizes ends."""

from collections.abc import Sequence
from math import inf, log
from time import monotonic
from typing import NamedTuple

import numpy as np

from msl.backends.msccl.hazards import why_frameworks_skip
from msl.ir.columns import Flags, Floats
from msl.tuner.evaluate import Judge
from msl.tuner.recipes import Recipe
from msl.tuner.search import Scores

MIN_GAIN = 1.03
"""The speedup that a file must give over what would otherwise serve its range."""

_COST_OF_A_FILE = 1e-9
"""Settles ties in favour of fewer files."""
_LOSS = -1e6
_MINOR = 1e-3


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
    every: Sequence[Scores], max_files: int, judge: Judge, deadline: float = inf
) -> list[Choice]:
    """The fewest files that come within MIN_GAIN, at every size, of the best `max_files`.

    The best have the greatest product of speedups, and none loses to what would otherwise run.
    A bound stands in for each time that is not known, until the choice rests on none. With few
    files, that can be a candidate which is the fastest nowhere. Past `deadline`, only the times
    that are known count.
    """
    weights = [_weights(scores) for scores in every]
    sampled = [np.isin(scores.calls.sizes, scores.samples) for scores in every]
    widened: set[Recipe] = set()
    while True:
        if monotonic() > deadline:
            for scores in every:
                scores.stop()
        tables = [_gains(scores) for scores in every]
        weighted = [np.where(t > 0, t * w, t) for t, w in zip(tables, weights, strict=True)]
        earning = [_earns(table, own) for table, own in zip(tables, sampled, strict=True)]
        best = best_spans(weighted, max_files, earning)
        winners = _choices(every, best)
        if simulate_missing(winners, judge):
            continue
        if untried := [c for c in winners if c.recipe not in widened and not c.scores.timed_out]:
            widened.update(choice.recipe for choice in untried)
            _try_at_other_sizes(untried, judge)
            continue
        fewest = [
            fewest_spans(_substitutes(scores, table, spans), spans, own)
            for scores, table, spans, own in zip(every, tables, best, sampled, strict=True)
        ]
        if not simulate_missing(chosen := _choices(every, fewest), judge):
            return chosen


def _choices(every: Sequence[Scores], spans: Sequence[Sequence[Span]]) -> list[Choice]:
    return [
        Choice(scores, list(scores.evaluations)[row], scores.calls.sizes[first : last + 1])
        for scores, own in zip(every, spans, strict=True)
        for row, first, last in own
    ]


def _try_at_other_sizes(winners: Sequence[Choice], judge: Judge) -> None:
    """A winner may make its neighbour's file needless, at sizes for which it was not listed."""
    tasks = []
    for scores, recipe in dict.fromkeys((choice.scores, choice.recipe) for choice in winners):
        known = scores.evaluations[recipe]
        to_beat = {
            size: MIN_GAIN * min([stock, *(each.time_us for each in scores.ranked(size))])
            for size, stock in scores.stock.items()
            if size not in known.times | known.floors
            and (known.intact_up_to or 0) < size <= known.largest
            and scores.calls.divides(size, known.chunks)
        }
        if to_beat:
            tasks.append((scores, recipe, to_beat))
    _simulate(tasks, judge)


def _substitutes(scores: Scores, table: Floats, best: Sequence[Span]) -> Floats:
    """`table` without the files that would miss a round size nearby which the best one serves."""
    calls, table = scores.calls, table.copy()
    chunks = [evaluation.chunks for evaluation in scores.evaluations.values()]
    for row, first, last in best:
        for column, size in enumerate(calls.sizes[first : last + 1], first):
            nearby = (size * quarters // 4 for quarters in (5, 6, 7))
            selected = [near for near in nearby if calls.divides(near, chunks[row])]
            for other in np.flatnonzero(table[:, column] > 0).tolist():
                if not all(calls.divides(near, chunks[other]) for near in selected):
                    table[other, column] = _LOSS
    return table


def _weights(scores: Scores) -> Floats:
    """Gains at checkpoints, and those that no framework gets, only settle what the rest leave."""
    calls = scores.calls
    weight = _MINOR if why_frameworks_skip(calls.collective, calls.target) else 1.0
    return np.where(np.isin(calls.sizes, scores.samples), weight, weight * _MINOR)


def _earns(table: Floats, sampled: Flags) -> Flags:
    """The cells whose gain is worth a file."""
    return (table >= log(MIN_GAIN)) & sampled


def simulate_missing(wanted: Sequence[Choice], judge: Judge) -> bool:
    """Replaces bounds by times at these sizes, and says whether there were any."""
    missing = [
        (scores, recipe, dict.fromkeys(unknown, inf))
        for scores, recipe, sizes in wanted
        if (unknown := [size for size in sizes if size in scores.evaluations[recipe].floors])
    ]
    _simulate(missing, judge)
    return bool(missing)


def _simulate(tasks: Sequence[tuple[Scores, Recipe, dict[int, float]]], judge: Judge) -> None:
    evaluations = judge(
        [(recipe, scores.calls, to_beat, False) for scores, recipe, to_beat in tasks]
    )
    for (scores, recipe, _), evaluation in zip(tasks, evaluations, strict=True):
        scores.record(recipe, evaluation)


def best_spans(
    tables: Sequence[Floats], most: int, earning: Sequence[Flags] | None = None
) -> list[list[Span]]:
    """For each table, disjoint spans: at most `most` in all, and with the greatest sum.

    If `earning` marks some cells of each table, every span holds one of them.
    """
    best: dict[int, tuple[float, list[list[Span]]]] = {0: (0.0, [])}
    for number, table in enumerate(tables):
        combined: dict[int, tuple[float, list[list[Span]]]] = {}
        marked = table > 0 if earning is None else earning[number]
        for gain, spans in _best_of_each_count(table, marked, most):
            for used, (total, earlier) in best.items():
                count = used + len(spans)
                if count <= most and total + gain > combined.get(count, (-inf,))[0]:
                    combined[count] = total + gain, [*earlier, spans]
        best = combined
    return max(best.values(), key=lambda option: option[0])[1]


def least_bad_span(tables: Sequence[Floats]) -> tuple[int, Span] | None:
    """The table's number and the one cell with the greatest gain, which may be a loss.

    A bundle needs a file even if none gains enough. A cell of `-inf` cannot be chosen.
    """
    cells = [
        (number, Span(row, column, column))
        for number, table in enumerate(tables)
        for row, column in np.argwhere(table > -inf).tolist()
    ]
    return max(cells, key=lambda cell: tables[cell[0]][cell[1].row, cell[1].first], default=None)


def fewest_spans(table: Floats, best: Sequence[Span], sampled: Flags) -> list[Span]:
    """The fewest spans that lose less than MIN_GAIN to `best` in each sampled column.

    Of those, they have the greatest sum. `table` holds the logarithms of speedups.
    """
    columns = table.shape[1]
    reference = np.zeros(columns)
    for row, first, last in best:
        reference[first : last + 1] = table[row, first : last + 1]
    floor = np.where(sampled, reference - log(MIN_GAIN), -inf)
    gains = np.where(table > 0, np.where(sampled, table, table * _MINOR), table)
    ending = _spans_by_end(np.where(table > floor, gains, _LOSS), _earns(table, sampled))
    # plans[c] is the best use of the first c columns: its files, its gain negated, and its spans.
    plans: list[tuple[float, float, list[Span]]] = [(0, 0.0, [])]
    for column in range(columns):
        options = [plans[column] if floor[column] < 0 else (inf, 0.0, [])]
        for gain, span in ending[column]:
            files, loss, spans = plans[span.first]
            options.append((files + 1, loss - gain, [*spans, span]))
        plans.append(min(options, key=lambda plan: plan[:2]))
    return plans[-1][2]


def _spans_by_end(table: Floats, earning: Flags) -> list[list[tuple[float, Span]]]:
    """For each column, the best span that ends there from each start, and its gain."""
    rows, columns = table.shape
    ending: list[list[tuple[float, Span]]] = [[] for _ in range(columns)]
    for first in range(columns if rows else 0):
        rest = table[:, first:]
        is_allowed = np.logical_or.accumulate(earning[:, first:], axis=1)
        is_allowed &= (rest > 0) & (rest[:, :1] > 0)
        sums = np.where(is_allowed, np.cumsum(rest, axis=1), 0)
        for last, row in enumerate(sums.argmax(axis=0).tolist(), first):
            if (total := float(sums[row, last - first])) > 0:
                ending[last].append((total - _COST_OF_A_FILE, Span(row, first, last)))
    return ending


def _best_of_each_count(table: Floats, earning: Flags, most: int) -> list[tuple[float, list[Span]]]:
    columns = table.shape[1]
    worthwhile = _spans_by_end(table, earning)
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
    table = np.full((len(scores.evaluations), len(calls.sizes)), _LOSS)
    for row, evaluation in enumerate(scores.evaluations.values()):
        for column, size in enumerate(calls.sizes if not evaluation.rejection else ()):
            if not scores.incumbents.admits(evaluation.chunks, size):
                continue
            time, stock = (
                evaluation.times.get(size, evaluation.floors.get(size, inf)),
                scores.stock[size],
            )
            if time < stock:
                table[row, column] = log(min(stock, 1e15) / max(time, 1e-9))
            elif not calls.divides(size, evaluation.chunks):
                table[row, column] = 0
    return table
