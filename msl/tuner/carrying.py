"""Decides which parts of the shipped files' ranges a bundle keeps beside its own files."""

from collections.abc import Iterator, Sequence
from itertools import combinations, pairwise, product

from msl.diagnostics import Diagnostic, warning
from msl.simulator.baseline import baseline
from msl.support.units import format_size
from msl.tuner.bundle import CarriedFile, Entry
from msl.tuner.calls import Calls, served
from msl.tuner.ranges import MIN_GAIN
from msl.tuner.search import Scores
from msl.tuner.shipped import ShippedFile

_Bounds = tuple[int, int]
"""The first and the last size of a range."""


def carried_parts(
    files: Sequence[ShippedFile], entries: Sequence[Entry], searches: Sequence[Scores]
) -> list[CarriedFile]:
    """Each file's range, less the sizes that something predicted faster serves instead."""
    kept: dict[ShippedFile, list[_Bounds]] = {file: [] for file in files}
    evaluations = {recipe: v for scores in searches for recipe, v in scores.evaluations.items()}
    groups: dict[tuple[str, int], list[ShippedFile]] = {}
    for file in files:
        groups.setdefault(file.kind, []).append(file)
    for group in groups.values():
        kind = group[0].collective, group[0].ranks
        own = [e for e in entries if (e.recipe.collective, e.recipe.topology.ranks) == kind]
        tuned = [s.calls for s in searches if any(file.serves(s.calls) for file in group)]
        chunks = {entry: evaluations[entry.recipe].chunks for entry in own}
        for low, high in _intervals(group, own, tuned):
            for file in _survivors(group, chunks, tuned, low, high):
                if kept[file] and kept[file][-1][1] == low - 1:
                    kept[file][-1] = kept[file][-1][0], high
                else:
                    kept[file].append((low, high))
    return [
        CarriedFile(file, number, low, high)
        for number, file in enumerate(files)
        for low, high in kept[file]
        if file.selected_span(1, low, high)
    ]


def _intervals(
    files: Sequence[ShippedFile], entries: Sequence[Entry], tuned: Sequence[Calls]
) -> Iterator[_Bounds]:
    """Ranges inside which no file's range starts or ends, and no size was sampled."""
    ranges: list[ShippedFile | Entry] = [*files, *entries]
    starts = {size for each in ranges for size in (each.min_bytes, each.max_bytes + 1)}
    for calls in tuned:
        starts.update(calls.sizes, [calls.sizes[-1] + 1])
    return ((low, following - 1) for low, following in pairwise(sorted(starts)))


def _survivors(
    files: Sequence[ShippedFile],
    entry_chunks: dict[Entry, int],
    tuned: Sequence[Calls],
    low: int,
    high: int,
) -> Iterator[ShippedFile]:
    """The files that are still needed from `low` to `high`."""
    present = [file for file in files if file.min_bytes <= low <= file.max_bytes]
    target = files[0].executable.target
    has_times = files[0].ranks == files[0].topology.ranks
    if len(present) > 1 and has_times and not target.has_file_order:
        present.sort(key=lambda file: file.time(low))
    preferred = [
        (chunks, served(entry.recipe.placement))
        for entry, chunks in entry_chunks.items()
        if entry.min_bytes <= low <= entry.max_bytes
    ]
    claimed = {inplace for _, placements in preferred for inplace in placements}
    for file in present:
        if any(file.is_replaced_by(*other) for other in preferred):
            continue
        # `Incumbents.admits` leaves this only sizes that other element types would select.
        if not target.has_file_order and claimed & file.placements:
            continue
        if not any(_library_wins(file, calls, low, high) for calls in tuned):
            preferred.append((file.chunks, list(file.placements)))
            yield file


def _library_wins(file: ShippedFile, calls: Calls, low: int, high: int) -> bool:
    """Whether the range lies among the sampled sizes, and does clearly better with no file."""
    smallest = file.selected_span(calls.element_bytes, 0, file.max_bytes).start
    low = max(low, smallest)
    if not (file.serves(calls) and calls.sizes[0] <= low and high <= calls.sizes[-1]):
        return False

    def library(size: int) -> float:
        return baseline(calls.collective, calls.topology, calls.printed(size), calls.target).time_us

    return all(file.time(size) >= MIN_GAIN * library(size) for size in (low, max(low, high + 1)))


def unordered_overlaps(carried: Sequence[CarriedFile]) -> Iterator[Diagnostic]:
    """Shipped files that still share calls, on a runtime that may take either."""
    for one, other in combinations(carried, 2):
        first, second = one.file, other.file
        low, high = max(one.min_bytes, other.min_bytes), min(one.max_bytes, other.max_bytes)
        target = first.executable.target
        share_calls = first.kind == second.kind and first.placements & second.placements
        if share_calls and low <= high and not target.has_file_order:
            yield warning(
                "shipped-overlap",
                f"{first.name} and {second.name} both match some calls from {format_size(low)} "
                f"to {format_size(high)}, as they do where they ship; {target.name} may take "
                "either, and the predictions assume the faster",
            )


def outcomes(
    files: Sequence[ShippedFile], carried: Sequence[CarriedFile], all_calls: Sequence[Calls]
) -> Iterator[str]:
    """Notes that say which shipped files were carried whole, in part or not at all."""
    ranges: dict[ShippedFile, list[_Bounds]] = {file: [] for file in files}
    for part in carried:
        ranges[part.file].append((part.min_bytes, part.max_bytes))
    whole = [file for file in files if ranges[file] == [(file.min_bytes, file.max_bytes)]]
    dropped = [file for file in files if not ranges[file]]
    cut = [file for file in files if file not in whole and file not in dropped]
    for group, outcome in (
        (whole, "carried unchanged"),
        (cut, "carried with a narrower range, as something else is predicted faster in the rest"),
        (dropped, "not carried, as other choices serve the whole range at no predicted loss"),
    ):
        if group:
            yield f"{outcome}: {', '.join(file.name for file in group)}"
    for file, calls in product(files, all_calls):
        is_shared = file.serves(calls) and not file.placements.issubset(served(calls.placement))
        if is_shared and not calls.target.has_file_order:
            yield (
                f"no file was tuned for the range of {file.name}, as it serves both placements "
                f"and {calls.target.name} could take it instead"
            )
