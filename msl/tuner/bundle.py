"""Builds a bundle's files, verifies them as written, and describes them in a manifest."""

import json
import os
import tempfile
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

from msl import __version__
from msl.activation import FORMAT, MANIFEST, SCHEDULES, VERSION, checksum
from msl.diagnostics import Diagnostic, MslError, bad_call, plural
from msl.ir.selection import placements
from msl.progress import progress
from msl.quantities import format_size
from msl.sources import Loaded, load_schedule
from msl.tuner import deployment, shell, storage
from msl.tuner.calls import Calls, served
from msl.tuner.page import page
from msl.tuner.predictions import predictions
from msl.tuner.provenance import Provenance
from msl.tuner.recipes import Recipe
from msl.tuner.workers import silenced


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


def write_bundle(
    folder: str | os.PathLike[str],
    entries: Sequence[Entry],
    calls: Sequence[Calls] = (),
    *,
    notes: Sequence[str] = (),
    provenance: Provenance | None = None,
    show_progress: bool = False,
) -> dict[str, Any]:
    """Writes the bundle whole or not at all, and returns its manifest."""
    _check_entries(entries)
    target, provenance = entries[0].recipe.target, provenance or Provenance()
    storage.check_destination(folder, target)
    parts: dict[str, bytes] = {}
    schedules: dict[str, Loaded] = {}
    files, hazards = [], []
    with progress("writing", len(entries), show_progress) as advance:
        for entry in entries:
            with silenced():
                compiled = entry.recipe.build(entry.min_bytes, entry.max_bytes)
                command = provenance.command(
                    entry.recipe, entry.min_bytes, entry.max_bytes, compiled
                )
            parts[entry.path] = compiled.xml.encode()
            schedules[entry.path] = _verified(entry, parts[entry.path])
            files.append(_description(entry, schedules[entry.path], command))
            rooted = (doubt for doubt in compiled.warnings if doubt.code == "fixed-root")
            hazards += ["; ".join([doubt.message, *doubt.details]) for doubt in rooted]
            advance(1)

    environment = shell.environment(target, list(schedules))
    commands = shell.measuring_commands(calls, environment)
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "written_by": f"mslc {__version__}",
        "target": target.name,
        "baseline": f"Speedups are over the library of {target.name} with no file loaded.",
        "notes": list(notes),
        "hazards": list(dict.fromkeys(hazards)),
        "environment": environment,
        "files": files,
        "predictions": [predictions(each, schedules) for each in calls],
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


def _check_entries(entries: Sequence[Entry]) -> None:
    if len({entry.recipe.target_name for entry in entries}) != 1:
        raise bad_call("bad-argument", "a bundle needs at least one file, and all for one target")
    target = entries[0].recipe.target
    if len(entries) > (most := target.most_files):
        raise bad_call("limit", f"{target.name} loads {plural(most, 'file')}, not {len(entries)}")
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
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, os.path.basename(entry.path))
        path.write_bytes(data)
        loaded = load_schedule(path, recipe.target_name)
    if loaded.faults:
        raise MslError(*(fault.diagnostic for fault in loaded.faults))
    schedule, target = loaded.schedule, recipe.target
    calls = Calls(recipe.collective, recipe.topology, target, recipe.placement, ())
    problem = deployment.why_unsafe(schedule, calls)
    largest = deployment.largest_admissible(schedule, target)
    if entry.max_bytes > (largest := min(largest, target.largest_size(schedule.max_bytes) or 0)):
        problem = f"its scratch or its loops admit no more than {format_size(largest)}"
    if placements(schedule, target) != served(recipe.placement):
        problem = f"it does not serve just the placement {recipe.placement!r}"
    if problem:
        raise MslError(Diagnostic("unfit", f"{recipe} cannot be {entry.path}: {problem}"))
    return loaded


def _description(entry: Entry, loaded: Loaded, command: str | None) -> dict[str, Any]:
    recipe, schedule = entry.recipe, loaded.schedule
    return {
        "path": entry.path,
        "collective": recipe.collective,
        "ranks": schedule.ranks,
        "placement": recipe.placement,
        "min_bytes": entry.min_bytes,
        "max_bytes": entry.max_bytes,
        "machine": recipe.topology.name,
        "algorithm": str(recipe),
        "protocol": schedule.protocol,
        "chunks": schedule.chunks_per_loop,
        "channels": schedule.channels,
        "threadblocks": schedule.most_blocks(),
        "scratch_bytes": deployment.scratch_bytes(schedule, entry.max_bytes),
        "recipe": command,
        "notes": list(entry.notes),
    }
