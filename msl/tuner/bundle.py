"""Builds a bundle's files, verifies them as written, and describes them in a manifest."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from msl import __version__
from msl.activation import FORMAT, MANIFEST, SCHEDULES, VERSION, checksum
from msl.backends.msccl.hazards import runtime_hazards, why_frameworks_skip
from msl.backends.msccl.targets import MscclTarget, collective_name, placements
from msl.diagnostics import Diagnostic, MslError, bad_call, plural, warning
from msl.loader.sources import Loaded
from msl.support.console import progress
from msl.support.units import format_size
from msl.topology import Topology
from msl.tuner import evaluate, shell, storage
from msl.tuner.calls import EITHER, IN_PLACE, OUT_OF_PLACE, Calls, served
from msl.tuner.evaluate import silenced
from msl.tuner.page import page
from msl.tuner.predictions import baseline_sentence, predictions
from msl.tuner.provenance import Provenance
from msl.tuner.recipes import Recipe
from msl.tuner.shipped import ANY_SIZE, Shipped, ShippedFile, load_xml


class Entry(NamedTuple):
    """A file to write. Both bounds are inclusive, and its placement is the recipe's."""

    recipe: Recipe
    min_bytes: int
    max_bytes: int
    notes: tuple[str, ...] = ()

    @property
    def path(self) -> str:
        recipe, bounds = self.recipe, f"{self.min_bytes}-{self.max_bytes}"
        kind = f"{recipe.collective}-{recipe.topology.ranks}ranks-{recipe.placement}"
        return f"{SCHEDULES}/{kind}-{bounds}.xml"


class Carried(NamedTuple):
    """A part of a shipped file's range to keep. `number` is the file's place in its folder."""

    file: ShippedFile
    number: int
    min_bytes: int
    max_bytes: int

    @property
    def path(self) -> str:
        """It sorts after every Entry's, and keeps the order that the shipped files had."""
        stem = re.sub(r"(\.xml)?(\.gz|\.xz)?$", "", self.file.name)
        plain = re.sub(r"[^\w.-]", "_", stem[:80], flags=re.ASCII)
        return f"{SCHEDULES}/shipped-{self.number:04}-{plain}-from-{self.min_bytes}.xml"


def write_bundle(
    folder: str | os.PathLike[str],
    entries: Sequence[Entry],
    calls: Sequence[Calls] = (),
    *,
    notes: Sequence[str] = (),
    warnings: Sequence[Diagnostic] = (),
    shipped: Shipped | None = None,
    carried: Sequence[Carried] = (),
    provenance: Provenance | None = None,
    show_progress: bool = False,
) -> dict[str, Any]:
    """Writes the bundle whole or not at all, and returns its manifest.

    `shipped` is what the predictions are compared with, and `carried` what is kept of it.
    """
    target, provenance = _common_target(entries, carried), provenance or Provenance()
    _check_overlaps(entries)
    storage.check_destination(folder, target)
    parts: dict[str, bytes] = {}
    schedules: dict[str, Loaded] = {}
    files = []
    machines = [entry.recipe.topology for entry in entries] + [each.topology for each in calls]
    found = [hazard for machine in machines for hazard in runtime_hazards(target, machine)]
    with progress("writing", len(entries) + len(carried), show_progress) as advance:
        for entry in entries:
            with silenced():
                compiled = entry.recipe.build(entry.min_bytes, entry.max_bytes)
                command = provenance.command(
                    entry.recipe, entry.min_bytes, entry.max_bytes, compiled
                )
            parts[entry.path] = compiled.xml.encode()
            loaded = schedules[entry.path] = _verified(entry, parts[entry.path])
            files.append(_entry_record(entry, loaded, command))
            found += loaded.diagnostics(entry.recipe.topology)
            advance(1)
        for part in carried:
            parts[part.path] = part.file.with_range(part.min_bytes, part.max_bytes)
            loaded = schedules[part.path] = _verified_part(part, parts[part.path])
            files.append(_carried_record(part, loaded))
            found += _carried_hazards(part, loaded)
            advance(1)
    found += _unreachable_gains([each.recipe.collective for each in entries], target)
    found += warnings
    hazards = {_sentence(each): each.code for each in found if each.severity != "note"}
    notes = [*notes, *(_sentence(each) for each in found if each.severity == "note")]

    environment = shell.environment(target, list(schedules))
    commands = shell.measuring_commands(calls, environment)
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "written_by": f"mslc {__version__}",
        "target": target.name,
        "baseline": baseline_sentence(target, shipped),
        "notes": [note for note in dict.fromkeys(notes) if note not in hazards],
        "hazards": list(hazards),
        "hazard_codes": list(hazards.values()),
        "environment": environment,
        "files": files,
        "predictions": [predictions(each, schedules, shipped) for each in calls],
        "confirm": commands,
        "unmeasured": shell.unmeasured(calls),
    }
    texts = {
        storage.ENVIRONMENT: shell.environment_script(manifest),
        storage.CONFIRM: shell.confirm_script(manifest),
        storage.PAGE: page(manifest),
    }
    parts |= provenance.parts | {n: text.encode(errors="replace") for n, text in texts.items()}
    manifest["checksums"] = {name: checksum(data) for name, data in parts.items()}
    storage.store(folder, parts | {MANIFEST: (json.dumps(manifest, indent=2) + "\n").encode()})
    return manifest


def _common_target(entries: Sequence[Entry], carried: Sequence[Carried]) -> MscclTarget:
    """The runtime that all the files are for, if it can load so many."""
    targets = [entry.recipe.target for entry in entries]
    targets += [part.file.executable.target for part in carried]
    if len({target.name for target in targets}) != 1:
        raise bad_call("bad-argument", "a bundle needs at least one file, and all for one target")
    target = targets[0]
    if len(targets) > (most := target.max_files):
        raise bad_call("limit", f"{target.name} loads {plural(most, 'file')}, not {len(targets)}")
    return target


def _check_overlaps(entries: Sequence[Entry]) -> None:
    for one, other in combinations(entries, 2):
        calls = [
            {(r.collective, r.topology.ranks, inplace) for inplace in served(r.placement)}
            for r in (one.recipe, other.recipe)
        ]
        meet = one.min_bytes <= other.max_bytes and other.min_bytes <= one.max_bytes
        if meet and calls[0] & calls[1]:
            raise bad_call("bad-size-range", f"{one.path} and {other.path} would overlap")


def _verified(entry: Entry, data: bytes) -> Loaded:
    """The file as read back from its own bytes, if it is sound, safe and what was asked for."""
    recipe = entry.recipe
    loaded = load_xml(data, entry.path, recipe.target)
    if loaded.faults:
        raise MslError(*(fault.diagnostic for fault in loaded.faults))
    schedule, target = loaded.schedule, recipe.target
    calls = Calls(recipe.collective, recipe.topology, target, recipe.placement, ())
    problem = evaluate.why_unsafe(loaded, calls)
    largest = evaluate.largest_admissible(schedule, target)
    if entry.max_bytes > (largest := min(largest, target.largest_size(schedule.max_bytes) or 0)):
        problem = f"its scratch or its loops admit no more than {format_size(largest)}"
    if placements(schedule, target) != served(recipe.placement):
        problem = f"it does not serve just the placement {recipe.placement!r}"
    if problem:
        raise MslError(Diagnostic("unfit", f"{recipe} cannot be {entry.path}: {problem}"))
    return loaded


def _verified_part(part: Carried, data: bytes) -> Loaded:
    target = part.file.executable.target
    loaded = load_xml(data, part.path, target)
    written = ShippedFile(part.path, data, loaded, part.file.topology)
    problem = next((fault.diagnostic.message for fault in loaded.faults), None)
    if (written.min_bytes, written.max_bytes) != (part.min_bytes, part.max_bytes):
        problem = "its range could not be changed"
    if problem:
        raise MslError(Diagnostic("unfit", f"{part.file.name} cannot be {part.path}: {problem}"))
    return loaded


def _carried_hazards(part: Carried, loaded: Loaded) -> Iterator[Diagnostic]:
    """A file of another rank count runs on GPUs whose links are not known."""
    file = part.file
    for found in loaded.diagnostics(file.topology if file.ranks == file.topology.ranks else None):
        is_own = found.severity == "warning" and found.code != "wrong-gpu"
        yield found._replace(message=f"{file.name}: {found.message}") if is_own else found


def _unreachable_gains(collectives: Sequence[str], target: MscclTarget) -> Iterator[Diagnostic]:
    for collective in collectives:
        if reason := why_frameworks_skip(collective, target):
            yield warning("never-selected", reason)


def _sentence(diagnostic: Diagnostic) -> str:
    return "; ".join([diagnostic.message, *diagnostic.details])


def _entry_record(entry: Entry, loaded: Loaded, command: str | None) -> dict[str, Any]:
    recipe = entry.recipe
    return _record(entry, loaded, recipe.placement, recipe.topology, str(recipe)) | {
        "recipe": command,
        "notes": list(entry.notes),
    }


def _carried_record(part: Carried, loaded: Loaded) -> dict[str, Any]:
    file = part.file
    kinds = IN_PLACE, OUT_OF_PLACE, EITHER
    placement = next(kind for kind in kinds if set(served(kind)) == file.placements)
    return _record(part, loaded, placement, file.topology, f"shipped {file.name}") | {
        "recipe": None,
        "notes": ["its range has no upper limit"] if part.max_bytes == ANY_SIZE else [],
        "carried_from": file.name,
    }


def _record(
    file: Entry | Carried, loaded: Loaded, placement: str, topology: Topology, algorithm: str
) -> dict[str, Any]:
    schedule = loaded.schedule
    return {
        "path": file.path,
        "collective": collective_name(schedule.coll),
        "ranks": schedule.ranks,
        "placement": placement,
        "min_bytes": file.min_bytes,
        "max_bytes": file.max_bytes,
        "machine": topology.name,
        "algorithm": algorithm,
        "protocol": schedule.protocol,
        "chunks": schedule.chunks_per_loop,
        "channels": schedule.channels,
        "threadblocks": schedule.peak_threadblocks(),
        "scratch_bytes": evaluate.scratch_bytes(schedule, file.max_bytes),
    }
