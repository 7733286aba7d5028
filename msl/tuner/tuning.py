"""From a request to a bundle: checks it, gathers candidates, searches, and writes the best."""

import os
import time
from collections.abc import Iterator, Sequence
from math import inf
from typing import Any

from msl.backends.msccl.hazards import default_target
from msl.backends.msccl.targets import TARGETS, MscclTarget, target_named
from msl.bounds.lower_bound import lower_bound
from msl.diagnostics import Diagnostic, MslError, bad_call, plural
from msl.ir.collectives import COLLECTIVES, Rooted, collective_called
from msl.ir.trace import PROTOCOLS
from msl.support.console import progress as progress_bar
from msl.support.units import checked_integer, format_size
from msl.topology import Topology, load_topology
from msl.tuner import evaluate
from msl.tuner.boundaries import entries_for
from msl.tuner.bundle import Entry, write_bundle
from msl.tuner.calls import EITHER, IN_PLACE, OUT_OF_PLACE, Calls, common_sizes, size_unit
from msl.tuner.candidates import (
    QUICK,
    THOROUGH,
    Candidate,
    library_candidates,
    synthesized_candidates,
)
from msl.tuner.carrying import carried_parts, outcomes, unordered_overlaps
from msl.tuner.evaluate import Judge, available_cores, judges
from msl.tuner.provenance import Provenance
from msl.tuner.ranges import MIN_GAIN, choose
from msl.tuner.scripts import Script
from msl.tuner.search import Scores
from msl.tuner.shipped import Incumbents, read_shipped
from msl.tuner.storage import check_destination

DEFAULT_MAX_BYTES = 1 << 30
MAX_BYTES = 1 << 40
MAX_SIZES = 100
ELEMENT_BYTES = 1, 2, 4, 8


def size_range(
    sizes: Sequence[int] | None, min_bytes: int | None, max_bytes: int | None
) -> tuple[int, int]:
    """The least and the largest size that the bundle may claim."""
    if sizes is not None and not 0 < len(sizes) <= MAX_SIZES:
        raise bad_call("bad-argument", f"give 1 to {MAX_SIZES} sizes, not {len(sizes):,}")
    listed = [checked_integer(size, "a size", minimum=1) for size in sizes or ()]
    least, most = min(listed, default=0), max(listed, default=DEFAULT_MAX_BYTES)
    least = least if min_bytes is None else checked_integer(min_bytes, "min_bytes", minimum=0)
    most = most if max_bytes is None else checked_integer(max_bytes, "max_bytes", minimum=1)
    span = f"{format_size(least)} to {format_size(most)}"
    if least > most:
        raise bad_call("bad-size-range", f"no size lies from {span}", "raise --max-bytes")
    if most > MAX_BYTES:
        raise bad_call("limit", f"sizes go up to {format_size(MAX_BYTES)}, not {format_size(most)}")
    if outside := [size for size in listed if not least <= size <= most]:
        raise bad_call("bad-size-range", f"the size {format_size(outside[0])} is outside {span}")
    return least, most


def calls_to_tune(
    collectives: Sequence[str],
    topology: Topology,
    target: MscclTarget,
    sizes: Sequence[int] | None,
    bounds: tuple[int, int],
    placement: str | None,
    element_bytes: int,
    root: int | None,
) -> Iterator[Calls]:
    names = list(dict.fromkeys(_called(name, target) for name in collectives))
    rooted = [name for name in names if issubclass(COLLECTIVES[name], Rooted)]
    if not names:
        raise bad_call("bad-argument", "name at least one collective")
    if topology.ranks == 1:
        raise bad_call("bad-argument", f"{topology.name} has one rank, so there is nothing to tune")
    if element_bytes not in ELEMENT_BYTES:
        raise bad_call("bad-argument", f"element_bytes must be 1, 2, 4 or 8, not {element_bytes!r}")
    if rooted and root is None:
        problem = f"the runtime ignores the root, so a {rooted[0]} file corrupts calls with another"
        remedy = "if every such call of this size and rank count has one root, give it with --root"
        raise bad_call("fixed-root", problem, remedy)
    if root is not None and not rooted:
        raise bad_call("bad-argument", f"a root was given, but {names[0]} has none")
    for name in names:
        own_root = root if name in rooted else None
        lower_bound(name, topology, root=own_root or 0)  # refuses a machine that is in pieces
        samples = _samples(name, topology, sizes, bounds, element_bytes)
        for each in _placements(name, target, placement, name in rooted):
            yield Calls(name, topology, target, each, samples, element_bytes, own_root, bounds[1])


def _called(name: str, target: MscclTarget) -> str:
    if not (kind := isinstance(name, str) and collective_called(name)):
        raise bad_call("bad-argument", f"{name!r} is none of {', '.join(COLLECTIVES)}")
    able = [
        runtime.name
        for runtime in TARGETS.values()
        if kind.name in runtime.spellings and runtime.spellings[kind.name] not in runtime.uncalled
    ]
    if target.name not in able:
        problem = f"{target.name} has no {kind.name} call that would select a file"
        raise bad_call("unsupported", problem, f"only {' and '.join(able)} has")
    return kind.name


def _samples(
    name: str,
    topology: Topology,
    sizes: Sequence[int] | None,
    bounds: tuple[int, int],
    element_bytes: int,
) -> tuple[int, ...]:
    """Common sizes fill what `sizes` leave of the range, so that no file reaches far untested."""
    ranks = topology.ranks
    unit = size_unit(name, ranks, element_bytes)
    samples = common_sizes(unit, *bounds)
    if name == "allreduce" and ranks.bit_count() > 1 and _lacks_links(topology):
        # Only rings and packed trees fit such a machine, and they give each rank a share.
        samples = common_sizes(unit * ranks, *bounds) or samples
    if sizes is not None:
        beyond = (size for size in samples if not min(sizes) <= size <= max(sizes))
        samples = tuple(sorted({*map(int, sizes), *beyond}))
    if samples and not any(size % unit for size in samples):
        return samples
    odd = next((f"of {size} bytes" for size in samples if size % unit), "in that range")
    rule = f"with elements of {plural(element_bytes, 'byte')}, its sizes are multiples of {unit}"
    raise bad_call("bad-size-range", f"no {name} on {ranks} ranks is {odd}", rule)


def _lacks_links(topology: Topology) -> bool:
    """Judged by the first rank and the last, as all pairs would take long on many ranks."""
    ranks = range(topology.ranks)
    return not all(topology.link(a, b) for a in (0, ranks[-1]) for b in ranks if a != b)


def _placements(name: str, target: MscclTarget, wanted: str | None, is_rooted: bool) -> list[str]:
    if wanted not in (None, IN_PLACE, OUT_OF_PLACE):
        raise bad_call("bad-argument", f"placement is {IN_PLACE} or {OUT_OF_PLACE}, not {wanted!r}")
    # The ranks of a rooted call often differ in placement, and all must select the same file.
    if is_rooted and target.both_placements:
        return [EITHER]
    if name == "alltoall" and wanted == IN_PLACE and not target.inplace_alltoall:
        raise bad_call("unsupported", f"{target.name} refuses an alltoall in place")
    if wanted:
        return [wanted]
    return [OUT_OF_PLACE] if name == "alltoall" else [IN_PLACE, OUT_OF_PLACE]


PathLike = str | os.PathLike[str]

_LIBRARY_WINS = "the stock library is predicted to win at every size"
_NO_GAIN = f"no candidate is predicted to gain {MIN_GAIN - 1:.0%} at any size"


def tune(
    collectives: str | Sequence[str],
    topology: Topology | PathLike,
    folder: PathLike,
    *,
    nodes: int | None = None,
    target: str | None = None,
    min_bytes: int | None = None,
    max_bytes: int | None = None,
    sizes: Sequence[int] | None = None,
    placement: str | None = None,
    element_bytes: int = 4,
    root: int | None = None,
    scripts: Sequence[PathLike] = (),
    protocols: Sequence[str] = PROTOCOLS,
    against: PathLike | None = None,
    max_files: int | None = None,
    max_channels: int | None = None,
    quick: bool = False,
    time_limit: float | None = None,
    workers: int | None = None,
    progress: bool = False,
) -> dict[str, Any]:
    """Writes the bundle of the files that are predicted fastest, and returns its manifest.

    The options are those of `mslc tune`. If this raises, an earlier bundle is as it was.
    """
    deadline = time.monotonic() + _seconds(time_limit)
    folder = os.path.abspath(folder)
    machine, flags = _machine(topology, nodes)
    runtime = _runtime(target, machine)
    bounds = size_range(sizes, min_bytes, max_bytes)
    names = [collectives] if isinstance(collectives, str) else collectives
    asked = sizes, bounds, placement, element_bytes, root
    every = list(calls_to_tune(names, machine, runtime, *asked))
    if max_channels is not None:
        max_channels = checked_integer(max_channels, "max_channels", minimum=1)
        every = [calls._replace(max_channels=max_channels) for calls in every]
    most_files = runtime.max_files
    if max_files is not None:
        most_files = min(most_files, checked_integer(max_files, "max_files", minimum=1))
    workers = (
        available_cores() if workers is None else checked_integer(workers, "workers", minimum=1)
    )
    _check_protocols(protocols, every)
    check_destination(folder, runtime)
    own = [Script(s) for s in ([scripts] if isinstance(scripts, str | os.PathLike) else scripts)]
    suited = {script: script.suited(every) for script in own}
    shipped = None if against is None else read_shipped(against, every[0])
    shipped_files = shipped.files if shipped else ()

    notes: list[str] = []
    searches = []
    for calls in every:
        incumbents = Incumbents(calls, shipped_files, bounds[0])
        library = library_candidates(calls, QUICK if quick else THOROUGH, protocols, incumbents)
        others = [c for s in own if calls in suited[s] for c in s.candidates(calls, protocols)]
        if not quick:
            others += synthesized_candidates(calls, protocols, deadline, notes)
        searches.append(Scores(calls, _merged(library, others), protocols, incumbents))
    with judges([scores.calls for scores in searches], workers) as judge:
        _search(searches, judge, deadline, progress)
        if quick:
            searches = [_deepened(scores, protocols, judge, deadline) for scores in searches]
        entries = entries_for(choose(searches, most_files, judge, deadline), *bounds, judge)
    notes += _cut_short(searches)
    carried = carried_parts(shipped_files, entries, searches)
    if not entries and not carried:
        entries = [_least_bad(searches, notes)]
    notes += _left_out(searches, entries, most_files)
    notes += (note for script in own for note in script.outcome(searches, entries))
    notes += outcomes(shipped_files, carried, every)
    return write_bundle(
        folder,
        entries,
        every,
        notes=notes,
        warnings=[*shipped.warnings, *unordered_overlaps(carried)] if shipped else [],
        shipped=shipped,
        carried=carried,
        provenance=Provenance({machine: flags} if flags else {}),
        show_progress=progress,
    )


def _seconds(time_limit: float | None) -> float:
    if time_limit is not None and not (isinstance(time_limit, int | float) and time_limit > 0):
        raise bad_call("bad-argument", f"time_limit must be seconds above 0, not {time_limit!r}")
    return time_limit or inf


def _machine(topology: Topology | PathLike, nodes: int | None) -> tuple[Topology, list[str]]:
    """The topology, and the flags that name it from any folder, if there are any."""
    if isinstance(topology, Topology):
        return topology.joined(1 if nodes is None else nodes), []
    machine, name = load_topology(topology, nodes), os.fspath(topology)
    if getattr(machine, "file", None):
        return machine, []
    return machine, ["--topology", name, *["--nodes", str(nodes)] * (nodes not in (None, 1))]


def _runtime(target: str | None, machine: Topology) -> MscclTarget:
    runtime = default_target(machine) if target is None else target_named(target)
    if runtime is None:
        problem = f"no runtime that loads MSCCL XML has kernels for the GPUs of {machine.name}"
        remedy = "to write a bundle anyway, as for a port of your own, name one with --target"
        raise bad_call("wrong-gpu", problem, remedy)
    return runtime


def _check_protocols(protocols: Sequence[str], every: Sequence[Calls]) -> None:
    if isinstance(protocols, str) or not protocols or not set(protocols) <= set(PROTOCOLS):
        problem = f"protocols must list some of {', '.join(PROTOCOLS)}, not {protocols!r}"
        raise bad_call("bad-argument", problem)
    for calls in every:
        hazards = [evaluate.protocol_hazard(protocol, calls) for protocol in protocols]
        if all(hazards):
            raise bad_call("unfit", f"no protocol is left for {calls}", *filter(None, hazards))


def _merged(library: list[Candidate], others: list[Candidate]) -> list[Candidate]:
    """The library's best come first, as their times let most others be pruned."""
    ordered = [*library[:12], *others, *library[12:]]
    return list({candidate.recipe: candidate for candidate in ordered}.values())


def _search(searches: Sequence[Scores], judge: Judge, deadline: float, shown: bool) -> None:
    """The searches take turns, so that a time limit cuts them all alike."""
    total = sum(len(scores.candidates) for scores in searches)
    with progress_bar("tuning", total, shown) as advance:
        running = {scores: scores.waves(judge, advance, deadline) for scores in searches}
        while running:
            running = {scores: waves for scores, waves in running.items() if next(waves, False)}


def _deepened(scores: Scores, protocols: Sequence[str], judge: Judge, deadline: float) -> Scores:
    """A full search of the library, if the machine suits none of the likeliest few."""
    evaluations = scores.evaluations.values()
    if not evaluations or not all(evaluation.rejection for evaluation in evaluations):
        return scores
    calls = scores.calls._replace(sizes=scores.samples)
    library = library_candidates(calls, THOROUGH, protocols, scores.incumbents)
    deeper = Scores(calls, _merged(library, scores.candidates), protocols, scores.incumbents)
    _search([deeper], judge, deadline, False)
    return deeper


def _cut_short(searches: Sequence[Scores]) -> list[str]:
    if not any(scores.timed_out for scores in searches):
        return []
    tried = [recipe in s.evaluations for s in searches for recipe, _ in s.candidates]
    share = f"{sum(tried)} of {len(tried)} candidates"
    return [f"the time limit ended the search after {share}, so another run may choose others"]


def _least_bad(searches: Sequence[Scores], notes: list[str]) -> Entry:
    """The file that comes nearest to the stock library, for that one size."""
    best = [
        (ranked[0].time_us / scores.stock[size], size, ranked[0].recipe)
        for scores in searches
        for size in scores.samples
        if (ranked := scores.ranked(size))
    ]
    if not best:
        problem = f"no candidate fits {searches[0].calls} at any of the sizes"
        raise MslError(Diagnostic("no-candidate", problem, None, searches[0].obstacles()))
    ratio, size, recipe = min(best, key=lambda option: option[0])
    outcome = _NO_GAIN if ratio < 1 else _LIBRARY_WINS
    notes.append(
        f"{outcome}; the best file is written all the same, for {format_size(size)} alone, "
        f"where it takes {ratio:.2f} times as long"
    )
    return Entry(recipe, size, size)


def _left_out(searches: Sequence[Scores], entries: Sequence[Entry], most_files: int) -> list[str]:
    notes = []
    for scores in searches:
        calls = scores.calls
        if any(entry.recipe in scores.evaluations for entry in entries):
            continue
        speedups = [
            scores.stock[size] / ranked[0].time_us
            for size in scores.samples
            if (ranked := scores.ranked(size))
        ]
        if not speedups:
            reason = f"no candidate fits: {'; '.join(scores.obstacles())}"
        elif max(speedups) >= MIN_GAIN and len(entries) == most_files:
            reason = f"others gain more from the {plural(most_files, 'file')} allowed"
        elif max(speedups) >= MIN_GAIN:
            reason = "the faster ones would miss calls that a shipped file serves"
        elif max(speedups) > 1 or scores.incumbents.files:
            reason = _NO_GAIN
        else:
            reason = _LIBRARY_WINS
        kind = "tuned file" if scores.incumbents.files else "file"
        notes.append(f"{calls} has no {kind}, as {reason}")
    return notes
