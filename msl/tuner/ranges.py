"""Chooses the files of a bundle, and where each one's range of sizes ends.

The choice is made on tables of gains, with a row for each candidate and a column for each size. A
file is a span of one row. Its range is then widened into the gaps between the sizes.
"""

from collections.abc import Sequence
from itertools import pairwise
from math import inf, lcm, log
from typing import NamedTuple

import numpy as np

from msl.ir.columns import Flags, Floats, ints
from msl.support.deadline import Deadline
from msl.tuner.bundle import Entry
from msl.tuner.calls import Calls
from msl.tuner.evaluate import Evaluator
from msl.tuner.plans import MAX_RANGE_START
from msl.tuner.recipes import Recipe
from msl.tuner.search import Scores

MIN_GAIN = 1.03
"""The speedup that a file must give over what would otherwise serve its range."""

_COST_OF_A_FILE = 1e-9
"""Settles ties in favour of fewer files."""
_LOSS = -1e6
"""The gain of a file at a size that its range must not hold."""
_MAX_GAIN = 100
_UNKNOWN_STOCK_US = 1e6
"""Stands in for the time of a call that has no baseline."""
_MINOR = 1e-3
"""The weight of a gain that only settles ties."""

_Line = tuple[float, float]
"""The times at both ends of the gap between two sampled sizes."""


class RowSpan(NamedTuple):
    """A part of one row of a table of gains, from one column to another inclusive."""

    row: int
    first: int
    last: int


class Assignment(NamedTuple):
    """A recipe, and the sampled sizes that its file is to cover."""

    scores: Scores
    recipe: Recipe
    sizes: tuple[int, ...]


def choose(
    searches: Sequence[Scores],
    max_files: int,
    evaluator: Evaluator,
    deadline: Deadline | None = None,
) -> list[Assignment]:
    """The fewest files that come within MIN_GAIN, at every size, of the best `max_files`.

    The best files have the greatest product of speedups, and none loses to what would otherwise
    run. A lower bound stands in for each unknown time, and is replaced by a simulated time once the
    choice rests on it. Past `deadline`, only the times that are known count.
    """
    widened: set[Recipe] = set()
    while True:
        if deadline and deadline.has_passed():
            for scores in searches:
                scores.stop()
        tables = [_gains(scores) for scores in searches]
        best = _best_files(searches, tables, max_files)
        winners = _assignments(searches, best)
        if _simulate_missing(winners, evaluator):
            continue
        if untried := [c for c in winners if c.recipe not in widened and not c.scores.timed_out]:
            widened.update(file.recipe for file in untried)
            _try_at_other_sizes(untried, evaluator)
            continue
        fewest = [_fewest_files(*each) for each in zip(searches, tables, best, strict=True)]
        chosen = _assignments(searches, fewest)
        if _simulate_missing(chosen, evaluator):
            continue
        if not _compare_between_sizes(searches, winners, chosen, evaluator):
            return chosen


def _best_files(
    searches: Sequence[Scores], tables: Sequence[Floats], max_files: int
) -> list[list[RowSpan]]:
    weighted = []
    earning = []
    for scores, table in zip(searches, tables, strict=True):
        weighted.append(np.where(table > 0, _worth(scores, table) * _weights(scores), table))
        earning.append(_earns(table, np.isin(scores.sizes, scores.samples)) & _can_end(scores))
    # However much time the logged calls take, no gain may outweigh a loss.
    scale = max([1.0, *(table.max(initial=0) / _MAX_GAIN for table in weighted)])
    weighted = [np.where(table > 0, table / scale, table) for table in weighted]
    return best_spans(weighted, max_files, earning)


def _fewest_files(scores: Scores, table: Floats, best: Sequence[RowSpan]) -> list[RowSpan]:
    sampled = np.isin(scores.sizes, scores.samples)
    between = ~np.isin(scores.sizes, scores.calls.sizes)
    substitutes = _substitutes(scores, table, best)
    return fewest_spans(substitutes, best, sampled, sampled | between, _can_end(scores))


def _can_end(scores: Scores) -> Flags:
    """The cells that can be a span's last. Its range may run on for a byte, which no call has."""
    ends = [evaluation.lowest_end for evaluation in scores.evaluations.values()]
    return ints(scores.sizes) + 1 >= ints(ends)[:, None]


def _compare_between_sizes(
    searches: Sequence[Scores],
    winners: Sequence[Assignment],
    chosen: Sequence[Assignment],
    evaluator: Evaluator,
) -> bool:
    """Simulates the finalists inside each gap next to a size whose winner was not chosen.

    A winner that gains little at that size can gain much in the gap, where its replacement has
    not yet become fast. Returns whether any sizes were added.
    """
    tasks = []
    for scores in searches:
        if scores.timed_out:
            continue
        best = _recipe_by_size(scores, winners)
        kept = _recipe_by_size(scores, chosen)
        wanted: dict[Recipe, list[int]] = {}
        for gap in pairwise(scores.calls.sizes):
            is_new = not any(gap[0] < size < gap[1] for size in scores.sizes)
            if is_new and any(best.get(end) != kept.get(end) for end in gap):
                finalists = [files[end] for files in (best, kept) for end in gap if end in files]
                sizes = _quarter_points(scores, *gap, finalists)
                scores.add_sizes(sizes)
                for recipe in dict.fromkeys(finalists):
                    usable = [size for size in sizes if _can_serve(scores, recipe, size)]
                    wanted.setdefault(recipe, []).extend(usable)
        tasks += [
            (scores, recipe, dict.fromkeys(own, inf)) for recipe, own in wanted.items() if own
        ]
    _simulate(tasks, evaluator)
    return bool(tasks)


def _recipe_by_size(scores: Scores, files: Sequence[Assignment]) -> dict[int, Recipe]:
    return {size: file.recipe for file in files if file.scores is scores for size in file.sizes}


def _quarter_points(scores: Scores, low: int, high: int, recipes: Sequence[Recipe]) -> list[int]:
    """Up to three sizes between `low` and `high`, which divide into the chunks of all `recipes`."""
    chunks = lcm(*(scores.evaluations[recipe].chunks for recipe in recipes))
    calls = scores.calls
    unit = lcm(
        calls.element_bytes * chunks, calls.chunk_unit(1) * chunks, calls.multiple_bytes or 1
    )
    points = {(low + (high - low) * quarters // 4) // unit * unit for quarters in (1, 2, 3)}
    return sorted(point for point in points if point > low)


def _can_serve(scores: Scores, recipe: Recipe, size: int) -> bool:
    known = scores.evaluations[recipe]
    is_in_range = max((known.intact_up_to or 0) + 1, known.smallest) <= size <= known.largest
    return is_in_range and scores.calls.divides(size, known.chunks)


def _assignments(
    searches: Sequence[Scores], spans: Sequence[Sequence[RowSpan]]
) -> list[Assignment]:
    return [
        Assignment(scores, list(scores.evaluations)[row], scores.sizes[first : last + 1])
        for scores, own in zip(searches, spans, strict=True)
        for row, first, last in own
    ]


def _try_at_other_sizes(winners: Sequence[Assignment], evaluator: Evaluator) -> None:
    """Evaluates each winner at the sizes that it was not listed for.

    It may be good enough there to make its neighbour's file needless.
    """
    tasks = []
    for scores, recipe in dict.fromkeys((file.scores, file.recipe) for file in winners):
        known = scores.evaluations[recipe]
        to_beat = {
            size: MIN_GAIN * min([stock, *(each.time_us for each in scores.ranked(size))])
            for size, stock in scores.stock.items()
            if size not in known.times | known.floors and _can_serve(scores, recipe, size)
        }
        if to_beat:
            tasks.append((scores, recipe, to_beat))
    _simulate(tasks, evaluator)


def _substitutes(scores: Scores, table: Floats, best: Sequence[RowSpan]) -> Floats:
    """The gains of the candidates that may replace the `best` ones.

    A candidate may not if it misses calls that the best file serves: logged ones, or else those
    of 1.25, 1.5 or 1.75 times the size.
    """
    calls = scores.calls
    table = table.copy()
    chunks = [evaluation.chunks for evaluation in scores.evaluations.values()]
    for row, first, last in best:
        for column, size in enumerate(scores.sizes[first : last + 1], first):
            if size not in calls.sizes:
                continue
            for other in np.flatnonzero(table[:, column] > 0).tolist():
                if _misses_calls(calls, size, chunks[other], chunks[row]):
                    table[other, column] = _LOSS
    return table


def _misses_calls(calls: Calls, size: int, chunks: int, best_chunks: int) -> bool:
    if calls.demands:
        return calls.selecting(size, chunks) < calls.selecting(size, best_chunks)
    nearby = (size * quarters // 4 for quarters in (5, 6, 7))
    return any(calls.divides(n, best_chunks) and not calls.divides(n, chunks) for n in nearby)


def _gains(scores: Scores) -> Floats:
    """The logarithm of each candidate's speedup at each size.

    It is 0 where the file would not be selected, and `_LOSS` where it would be slower.
    """
    calls = scores.calls
    table = np.full((len(scores.evaluations), len(scores.sizes)), _LOSS)
    for row, evaluation in enumerate(scores.evaluations.values()):
        if evaluation.rejection:
            continue
        for column, size in enumerate(scores.sizes):
            if not scores.incumbents.admits(evaluation.chunks, size):
                continue
            time = evaluation.times.get(size, evaluation.floors.get(size, inf))
            stock = scores.stock[size]
            if time < stock:
                table[row, column] = log(min(stock, 1e15) / max(time, 1e-9))
            elif not calls.divides(size, evaluation.chunks):
                table[row, column] = 0
    return table


def _worth(scores: Scores, table: Floats) -> Floats:
    """What each gain is worth: itself, or for logged calls the time that it saves them."""
    calls = scores.calls
    if not calls.demands:
        return table
    chunks = [evaluation.chunks for evaluation in scores.evaluations.values()]
    counts = {n: [calls.selecting(size, n) for size in scores.sizes] for n in set(chunks)}
    selecting = np.array([counts[n] for n in chunks]).reshape(table.shape)
    stock = np.array([min(scores.stock[size], _UNKNOWN_STOCK_US) for size in scores.sizes])
    saved: Floats = -np.expm1(-np.maximum(table, 0)) * stock * np.maximum(selecting, _MINOR)
    return saved


def _weights(scores: Scores) -> Floats:
    """The weight of a gain at each size: minor between samples, or if no framework gets it."""
    calls = scores.calls
    weight = _MINOR if calls.target.why_frameworks_skip(calls.collective) else 1.0
    return np.where(np.isin(scores.sizes, scores.samples), weight, weight * _MINOR)


def _earns(table: Floats, sampled: Flags) -> Flags:
    """The cells whose gain is worth a file."""
    return (table >= log(MIN_GAIN)) & sampled


def _simulate_missing(wanted: Sequence[Assignment], evaluator: Evaluator) -> bool:
    """Replaces bounds by times at these sizes, and says whether there were any."""
    missing = [
        (scores, recipe, dict.fromkeys(unknown, inf))
        for scores, recipe, sizes in wanted
        if (unknown := [size for size in sizes if size in scores.evaluations[recipe].floors])
    ]
    _simulate(missing, evaluator)
    return bool(missing)


def _simulate(
    tasks: Sequence[tuple[Scores, Recipe, dict[int, float]]], evaluator: Evaluator
) -> None:
    evaluations = evaluator([s.further_task(recipe, to_beat) for s, recipe, to_beat in tasks])
    for (scores, recipe, _), evaluation in zip(tasks, evaluations, strict=True):
        scores.record(recipe, evaluation)


def best_spans(
    tables: Sequence[Floats], max_spans: int, earning: Sequence[Flags] | None = None
) -> list[list[RowSpan]]:
    """For each table, disjoint spans: at most `max_spans` in all, and with the greatest sum.

    If `earning` marks some cells of each table, every span holds one of them. The tables share the
    spans by the dynamic program for a knapsack.
    """
    best: dict[int, tuple[float, list[list[RowSpan]]]] = {0: (0.0, [])}
    for number, table in enumerate(tables):
        combined: dict[int, tuple[float, list[list[RowSpan]]]] = {}
        marked = table > 0 if earning is None else earning[number]
        for gain, spans in _best_of_each_count(table, marked, max_spans):
            for used, (total, earlier) in best.items():
                count = used + len(spans)
                if count <= max_spans and total + gain > combined.get(count, (-inf,))[0]:
                    combined[count] = total + gain, [*earlier, spans]
        best = combined
    return max(best.values(), key=lambda option: option[0])[1]


def least_bad_span(tables: Sequence[Floats]) -> tuple[int, RowSpan] | None:
    """The table's number and the one cell with the greatest gain, which may be a loss.

    A bundle needs a file even if none gains enough. A cell of `-inf` cannot be chosen.
    """
    cells = [
        (number, RowSpan(row, column, column))
        for number, table in enumerate(tables)
        for row, column in np.argwhere(table > -inf).tolist()
    ]
    return max(cells, key=lambda cell: tables[cell[0]][cell[1].row, cell[1].first], default=None)


def fewest_spans(
    table: Floats,
    best: Sequence[RowSpan],
    sampled: Flags,
    checked: Flags,
    can_end: Flags | bool = True,
) -> list[RowSpan]:
    """The fewest spans that lose less than MIN_GAIN to `best` in each `checked` column.

    Of those, they have the greatest sum. Each must gain MIN_GAIN in a `sampled` column where it
    `can_end`. `table` holds the logarithms of speedups.
    """
    columns = table.shape[1]
    reference = np.zeros(columns)
    for row, first, last in best:
        reference[first : last + 1] = table[row, first : last + 1]
    floor = np.where(checked, reference - log(MIN_GAIN), -inf)
    gains = np.where(table > 0, np.where(sampled, table, table * _MINOR), table)
    earning = _earns(table, sampled) & can_end
    ending = _spans_by_end(np.where(table > floor, gains, _LOSS), earning)
    # covers[c] is the best use of the first c columns: its files, its gain negated, and its spans.
    covers: list[tuple[float, float, list[RowSpan]]] = [(0, 0.0, [])]
    for column in range(columns):
        options = [covers[column] if floor[column] < 0 else (inf, 0.0, [])]
        for gain, span in ending[column]:
            files, loss, spans = covers[span.first]
            options.append((files + 1, loss - gain, [*spans, span]))
        covers.append(min(options, key=lambda cover: cover[:2]))
    return covers[-1][2]


def _spans_by_end(table: Floats, earning: Flags) -> list[list[tuple[float, RowSpan]]]:
    """For each column, the best span that ends there from each start, and its gain."""
    rows, columns = table.shape
    ending: list[list[tuple[float, RowSpan]]] = [[] for _ in range(columns)]
    for first in range(columns if rows else 0):
        rest = table[:, first:]
        is_allowed = np.logical_or.accumulate(earning[:, first:], axis=1)
        is_allowed &= (rest > 0) & (rest[:, :1] > 0)
        sums = np.where(is_allowed, np.cumsum(rest, axis=1), 0)
        for last, row in enumerate(sums.argmax(axis=0).tolist(), first):
            if (total := float(sums[row, last - first])) > 0:
                ending[last].append((total - _COST_OF_A_FILE, RowSpan(row, first, last)))
    return ending


def _best_of_each_count(
    table: Floats, earning: Flags, max_spans: int
) -> list[tuple[float, list[RowSpan]]]:
    """The best gain and spans for 0, 1, 2... spans, leaving out counts that gain no more."""
    columns = table.shape[1]
    worthwhile = _spans_by_end(table, earning)
    nothing: tuple[float, list[RowSpan]] = 0.0, []
    before = [nothing] * (columns + 1)
    results = [nothing]
    for _ in range(min(max_spans, columns)):
        # now[c] is the best use of the first c columns, with one span more than `before` has.
        now = [nothing]
        for ending_here in worthwhile:
            best = now[-1]
            for gain, span in ending_here:
                total, spans = before[span.first]
                best = (total + gain, [*spans, span]) if total + gain > best[0] else best
            now.append(best)
        before = now
        if now[-1][0] > results[-1][0]:
            results.append(now[-1])
    return results


def entries_for(
    chosen: Sequence[Assignment], min_bytes: int, max_bytes: int, evaluator: Evaluator
) -> list[Entry]:
    """The files with their ranges, which end where the next file or the library is faster.

    The first and the last sample stand for all sizes down to `min_bytes` and up to `max_bytes`,
    or as far as their logged calls reach.
    """
    around = [_with_neighbours(file) for file in chosen]
    _simulate_missing(around, evaluator)
    entries = []
    for file, wider in zip(chosen, around, strict=True):
        first, last = file.sizes[0], file.sizes[-1]
        below, above = wider.sizes[0], wider.sizes[-1]
        low, high = min_bytes, max_bytes
        if demands := file.scores.calls.demands:
            low, high = demands[0].size, demands[-1].size
        if below < first:
            rivals = _rivals(file, chosen, below, (below, first))
            own = _line(file, below, first)
            low = max(crossing(below, first, rival, own) for rival in rivals)
        if above > last:
            rivals = _rivals(file, chosen, above, (last, above))
            own = _line(file, last, above)
            high = min(crossing(last, above, own, rival) for rival in rivals) - 1
        entries.append(Entry(file.recipe, low, high))
    return _within_own_bounds(entries, chosen)


def _within_own_bounds(entries: Sequence[Entry], chosen: Sequence[Assignment]) -> list[Entry]:
    """The entries, cut to the sizes that their files admit.

    A plan's neighbour takes over what is cut off, which lies between their sampled sizes.
    """
    known = [file.scores.evaluations[file.recipe] for file in chosen]
    lows, highs = [entry.min_bytes for entry in entries], [entry.max_bytes for entry in entries]
    for left, right in pairwise(range(len(entries))):
        is_same_search = chosen[left].scores is chosen[right].scores
        if is_same_search and known[right].launch and lows[right] == highs[left] + 1:
            start = min(max(lows[right], known[right].smallest), known[left].largest + 1)
            start = max(start, known[left].lowest_end + 1)
            lows[right], highs[left] = start, start - 1
    cut: list[Entry] = []
    for entry, file, evaluation, low, high in zip(entries, chosen, known, lows, highs, strict=True):
        low = max(low, evaluation.smallest)
        high = max(min(high, evaluation.largest), evaluation.lowest_end)
        if evaluation.launch and low > MAX_RANGE_START:
            low = MAX_RANGE_START
            earlier = [each for each in cut if each.recipe in file.scores.evaluations]
            cut = [each for each in cut if each not in earlier]
            cut += (
                each._replace(max_bytes=min(each.max_bytes, low - 1))
                for each in earlier
                if each.min_bytes < low
            )
        cut.append(Entry(entry.recipe, low, high))
    return cut


def crossing(low: int, high: int, left: _Line, right: _Line) -> int:
    """The round size, above `low` and up to `high`, from which `right` is the faster."""
    if right[1] >= left[1] or right[0] == inf:
        return high if right[0] > left[0] else low + 1
    if right[0] <= left[0] or left[1] == inf:
        return low + 1
    behind, ahead = right[0] - left[0], left[1] - right[1]
    size = low + int((high - low) * behind / (behind + ahead))
    grain = 1 << max(0, size.bit_length() - 5)
    return min(high, (size // grain + 1) * grain)


def _with_neighbours(file: Assignment) -> Assignment:
    sizes = file.scores.sizes
    first, last = sizes.index(file.sizes[0]), sizes.index(file.sizes[-1])
    return file._replace(sizes=sizes[max(0, first - 1) : last + 2])


def _rivals(
    file: Assignment, chosen: Sequence[Assignment], size: int, gap: tuple[int, int]
) -> list[_Line]:
    """The times across `gap` of the stock library, and of the chosen file that covers `size`."""
    stock = file.scores.stock
    owners = (other for other in chosen if other.scores is file.scores and size in other.sizes)
    return [(stock[gap[0]], stock[gap[1]]), *(_line(owner, *gap) for owner in owners)]


def _line(file: Assignment, low: int, high: int) -> _Line:
    """The file's times at both ends of a gap.

    At an end that would not select the file, its time is taken at the worst that it can be.
    """
    times = file.scores.evaluations[file.recipe].times
    if low not in times:
        return times[high], times[high]
    return times[low], times.get(high, times[low] * high / low)
