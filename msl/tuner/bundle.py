"""Builds a bundle's files, verifies them as written, and describes them in a manifest."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from msl import __version__
from msl.activation import FORMAT, MANIFEST, NO_FILES, PLANS, SCHEDULES, VERSION, checksum
from msl.backends.backend import Environment
from msl.backends.executable import Executable
from msl.backends.registry import backend_of, runtime_hazards
from msl.backends.target import Target
from msl.diagnostics import Diagnostic, MslError, bad_call, plural, warning
from msl.loader.sources import renamed
from msl.pipeline import Compiled, executable_of
from msl.support.console import progress
from msl.support.units import format_size
from msl.topology import Topology
from msl.tuner import confirm, storage
from msl.tuner.builds import forget_builds, why_unsafe
from msl.tuner.calls import EITHER, IN_PLACE, OUT_OF_PLACE, Calls, loads_plans, served
from msl.tuner.evaluate import Evaluation, silenced
from msl.tuner.page import page
from msl.tuner.plans import conditions, proxy_share
from msl.tuner.predictions import ScriptScores, baseline_sentence, predictions
from msl.tuner.recipes import RebuildCommands, Recipe
from msl.tuner.shipped import ANY_SIZE, ShippedFile, ShippedFolder, load_from_bytes
from msl.tuner.workload import Workload

_SCRIPT_WITHOUT_FILES = f"echo 'env.sh: note: {NO_FILES}; nothing is set' >&2\n"


class Entry(NamedTuple):
    """A file to write. Both bounds are inclusive, and its placement is the recipe's."""

    recipe: Recipe
    min_bytes: int
    max_bytes: int
    notes: tuple[str, ...] = ()

    @property
    def path(self) -> str:
        recipe = self.recipe
        suffix = backend_of(recipe.target_name).suffix
        kind = f"{recipe.collective}-{recipe.topology.ranks}ranks-{recipe.placement}"
        folder = PLANS if loads_plans(recipe.target) else SCHEDULES
        return f"{folder}/{kind}-{self.min_bytes}-{self.max_bytes}{suffix}"


class CarriedFile(NamedTuple):
    """A part of a shipped file's range to keep. `number` is the file's place in its folder."""

    file: ShippedFile
    number: int
    min_bytes: int
    max_bytes: int

    @property
    def path(self) -> str:
        """Its place in the bundle, which sorts after every Entry's and keeps the shipped order."""
        suffix = backend_of(self.file.executable.target.name).suffix
        stem = re.sub(r"\.(gz|xz)$", "", self.file.name).removesuffix(suffix)
        plain = re.sub(r"[^\w.-]", "_", stem[:80], flags=re.ASCII)
        return f"{SCHEDULES}/shipped-{self.number:04}-{plain}-from-{self.min_bytes}{suffix}"


class BuiltFile(NamedTuple):
    """An entry's verified file, the command that builds it again, and its warnings and notes."""

    data: bytes
    executable: Executable
    command: str | None
    diagnostics: list[Diagnostic]


def build_file(entry: Entry, rebuild: RebuildCommands) -> BuiltFile:
    """Raises MslError unless the file is sound, safe and what the entry asks for."""
    recipe = entry.recipe
    with silenced():
        compiled = recipe.build(entry.min_bytes, entry.max_bytes)
        command = rebuild.command(recipe, entry.min_bytes, entry.max_bytes, compiled)
    executable = _verified(entry, compiled)
    stated = {f.code for f in executable.findings} if loads_plans(recipe.target) else ()
    found = [each for each in executable.diagnostics(recipe.topology) if each.code not in stated]
    return BuiltFile(compiled.text.encode(), executable, command, found)


def write_bundle(
    folder: str | os.PathLike[str],
    entries: Sequence[Entry],
    calls: Sequence[Calls] = (),
    *,
    notes: Sequence[str] = (),
    warnings: Sequence[Diagnostic] = (),
    shipped: ShippedFolder | None = None,
    carried: Sequence[CarriedFile] = (),
    rebuild: RebuildCommands | None = None,
    show_progress: bool = False,
    scripts: Sequence[ScriptScores] = (),
    workload: Workload | None = None,
    evaluations: Mapping[Recipe, Evaluation] | None = None,
    built: Mapping[Entry, BuiltFile] | None = None,
) -> dict[str, Any]:
    """Writes the bundle whole or not at all, and returns its manifest.

    The entries may be of any collectives and rank counts, but must be for one target and not
    overlap. `calls` are those that the predictions and confirm.sh cover, and `warnings` join the
    bundle's hazards. `shipped` is what the predictions are compared with, and `carried` is what the
    bundle keeps of it. `scripts` has an item for each of `calls`. `workload` is the job's log.
    `evaluations` spare the predictions the times that the search has simulated, and `built` has
    the files that are already at hand.
    A bundle with no files leaves every call to the runtime as it is installed.
    """
    is_empty = bool(calls) and not (entries or carried)
    target = calls[0].target if is_empty else _common_target(entries, carried)
    backend = backend_of(target.name)
    rebuild = rebuild or RebuildCommands()
    _check_overlaps(entries)
    storage.check_destination(folder, target)
    forget_builds()  # the search is over
    parts: dict[str, bytes] = {}
    executables: dict[str, Executable] = {}
    files = []
    machines = [entry.recipe.topology for entry in entries]
    machines += () if is_empty else (each.topology for each in calls)
    found = [hazard for machine in machines for hazard in runtime_hazards(target, machine)]
    with progress("writing", len(entries) + len(carried), show_progress) as advance:
        for entry in entries:
            file = (built or {}).get(entry) or build_file(entry, rebuild)
            parts[entry.path], executables[entry.path] = file.data, file.executable
            files.append(_entry_record(entry, file.executable, file.command))
            found += file.diagnostics
            file.executable.release()
            advance(1)
        for part in carried:
            parts[part.path] = part.file.with_range(part.min_bytes, part.max_bytes)
            executable = executables[part.path] = _verified_part(part, parts[part.path])
            files.append(_carried_record(part, executable))
            found += _carried_hazards(part, executable)
            advance(1)
    _check_proxy(list(executables.values()))
    found += _unreachable_gains([each.recipe.collective for each in entries], target)
    found += warnings
    hazards = {_sentence(each): each.code for each in found if each.severity != "note"}
    # A caller may raise a note to a warning, and add details to it.
    raised = {each.message for each in found if each.severity != "note"}
    notes = [note for note in notes if note not in hazards and note not in raised]
    notes += (_sentence(each) for each in found if each.message not in raised)

    algorithms = {entry.path: str(entry.recipe) for entry in entries}
    simulated = {
        entry.path: known
        for entry in entries
        if entry.recipe.is_own  # a script may not give the same program twice
        and (known := (evaluations or {}).get(entry.recipe))
        and known.resources == executables[entry.path].resources
    }
    environment, commands = Environment({}, {}, []), []
    if not is_empty:
        environment = backend.environment(target.name, list(executables))
        commands = confirm.measuring_commands(calls, environment, files)
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "written_by": f"mslc {__version__}",
        "target": target.name,
        "baseline": baseline_sentence(target, shipped, calls),
        "notes": list(dict.fromkeys(notes)),
        "hazards": list(hazards),
        "hazard_codes": list(hazards.values()),
        **({"conditions": conditions(executables)} if loads_plans(target) else {}),
        "environment": environment._asdict(),
        "files": files,
        "predictions": [
            predictions(each, executables, shipped, variants, algorithms, simulated)
            for each, variants in zip(calls, scripts or [{}] * len(calls), strict=True)
        ],
        **({"calls": workload.coverage(executables)} if workload else {}),
        "confirm": commands,
        "unmeasured": confirm.unmeasured(calls),
    }
    script = _SCRIPT_WITHOUT_FILES if is_empty else backend.environment_script(manifest)
    texts = {
        storage.ENVIRONMENT: script,
        storage.CONFIRM: confirm.confirm_script(manifest),
        storage.PAGE: page(manifest),
    }
    parts |= rebuild.parts | {n: text.encode(errors="replace") for n, text in texts.items()}
    manifest["checksums"] = {name: checksum(data) for name, data in parts.items()}
    storage.store(folder, parts | {MANIFEST: (json.dumps(manifest, indent=2) + "\n").encode()})
    return manifest


def _common_target(entries: Sequence[Entry], carried: Sequence[CarriedFile]) -> Target:
    """The runtime that all the files are for, if it can load so many."""
    targets = [entry.recipe.target for entry in entries]
    targets += [part.file.executable.target for part in carried]
    if len({target.name for target in targets}) != 1:
        raise bad_call("bad-argument", "a bundle needs at least one file, and all for one target")
    target = targets[0]
    if len(targets) > (max_files := target.max_files):
        raise bad_call(
            "limit", f"{target.name} loads {plural(max_files, 'file')}, not {len(targets)}"
        )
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


def _check_proxy(files: Sequence[Executable]) -> None:
    for ranks in {file.signature.ranks for file in files}:
        launches = (file.launch() for file in files if file.signature.ranks == ranks)
        if proxy_share(filter(None, launches)) > 1:
            problem = f"the plans for {ranks} ranks are together too much for a host proxy"
            raise bad_call("limit", problem, "allow fewer files")


def _verified(entry: Entry, compiled: Compiled) -> Executable:
    """The file as read back from its own bytes, if it is sound, safe and what was asked for."""
    recipe, executable = entry.recipe, executable_of(compiled)
    if loads_plans(recipe.target) and executable.text() == compiled.text:
        # Even a plan that was just compiled is known, and was verified, only through its text.
        executable = renamed(executable, entry.path)
        executable.warnings = ()
    else:
        executable = load_from_bytes(compiled.text.encode(), entry.path, recipe.target)
    if executable.faults:
        raise MslError(*(fault.diagnostic for fault in executable.faults))
    signature = executable.signature
    calls = Calls(recipe.collective, recipe.topology, recipe.target, recipe.placement, ())
    problem = why_unsafe(executable, calls)
    largest = min(executable.largest_safe_size(), signature.max_bytes or 0)
    launch = executable.launch()
    step = launch.size_multiple if launch else 1
    if entry.max_bytes // step * step > largest:
        problem = f"its scratch or its loops admit no more than {format_size(largest)}"
    if list(signature.inplace) != served(recipe.placement):
        problem = f"it does not serve just the placement {recipe.placement!r}"
    if problem:
        raise MslError(Diagnostic("unfit", f"{recipe} cannot be {entry.path}: {problem}"))
    return executable


def _verified_part(part: CarriedFile, data: bytes) -> Executable:
    """The carried file as read back from its own bytes, if it is sound and has its range."""
    target = part.file.executable.target
    executable = load_from_bytes(data, part.path, target)
    written = ShippedFile(part.path, data, executable, part.file.topology)
    problem = next((fault.diagnostic.message for fault in executable.faults), None)
    if (written.min_bytes, written.max_bytes) != (part.min_bytes, part.max_bytes):
        problem = "its range could not be changed"
    if problem:
        raise MslError(Diagnostic("unfit", f"{part.file.name} cannot be {part.path}: {problem}"))
    return executable


def _carried_hazards(part: CarriedFile, executable: Executable) -> Iterator[Diagnostic]:
    """A carried file's warnings and notes. The machine counts only if it has as many ranks."""
    file = part.file
    for found in executable.diagnostics(
        file.topology if file.ranks == file.topology.ranks else None
    ):
        is_own = found.severity == "warning" and found.code != "wrong-gpu"
        yield found._replace(message=f"{file.name}: {found.message}") if is_own else found


def _unreachable_gains(collectives: Sequence[str], target: Target) -> Iterator[Diagnostic]:
    for collective in collectives:
        if reason := target.why_frameworks_skip(collective):
            yield warning("never-selected", reason)


def _sentence(diagnostic: Diagnostic) -> str:
    return "; ".join([diagnostic.message, *diagnostic.details])


def _entry_record(entry: Entry, executable: Executable, command: str | None) -> dict[str, Any]:
    recipe = entry.recipe
    return _record(entry, executable, recipe.placement, recipe.topology, str(recipe)) | {
        "recipe": command,
        "notes": list(entry.notes),
    }


def _carried_record(part: CarriedFile, executable: Executable) -> dict[str, Any]:
    file = part.file
    kinds = IN_PLACE, OUT_OF_PLACE, EITHER
    placement = next(kind for kind in kinds if set(served(kind)) == file.placements)
    return _record(part, executable, placement, file.topology, f"shipped {file.name}") | {
        "recipe": None,
        "notes": ["its range has no upper limit"] if part.max_bytes == ANY_SIZE else [],
        "carried_from": file.name,
    }


def _record(
    file: Entry | CarriedFile,
    executable: Executable,
    placement: str,
    topology: Topology,
    algorithm: str,
) -> dict[str, Any]:
    signature, resources = executable.signature, executable.resources
    chunk_bytes = -(-file.max_bytes // signature.chunks)
    record = {
        "path": file.path,
        "collective": signature.collective,
        "ranks": signature.ranks,
        "placement": placement,
        "min_bytes": file.min_bytes,
        "max_bytes": file.max_bytes,
        "machine": topology.name,
        "algorithm": algorithm,
        "protocol": resources.protocol,
        "chunks": signature.chunks,
        "channels": resources.channels,
        "threadblocks": resources.threadblocks,
        "scratch_bytes": chunk_bytes * resources.scratch_chunks,
    }
    if launch := executable.launch():
        record |= {"name": launch.name, "multiple_bytes": launch.size_multiple}
        record["min_bytes"] = max(file.min_bytes, launch.min_bytes)
        record["scratch_bytes"] = launch.scratch_bytes
    return record
