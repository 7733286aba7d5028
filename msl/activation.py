"""Opens a bundle and points the runtime at it. Training jobs import this, so it stays light."""

import ctypes
import hashlib
import json
import logging
import os
import re
import sys
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from msl.diagnostics import MslError, bad_call, file_error
from msl.support import shared_libraries
from msl.support.arguments import public_call
from msl.support.inputs import MAX_FILE_BYTES
from msl.support.shared_libraries import RUNTIMES, RuntimeLibrary

FORMAT = "msl-bundle"
VERSION = 1
MANIFEST = "manifest.json"
SCHEDULES = "xml"
LIBRARY_VARIABLE = "MSL_LIBRARY"

PLAN_TARGET = "mscclpp"
PLANS = "plans"
PLANS_VARIABLE = "MSL_PLANS"
"""Names the plans of a `PlanCommunicator` that is given none."""

NO_FILES = "this bundle has no files, as none beat the stock library where they were measured"
ALGO_LEFT_OUT = "NCCL_ALGO is left out, since naming MSCCL there stops NCCL 2.24 and later"
MSCCLPP_NOTE = (
    "on MI300X this RCCL may give graph-captured allreduces and allgathers up to 1 MiB to MSCCL++ "
    "before the bundle; RCCL_MSCCLPP_ENABLE=0 turns that off, and 1 keeps it"
)

_MAX_MANIFEST_BYTES = 16 << 20
_VARIABLE = r"(MSCCL|NCCL|RCCL)_[A-Z_]+"
_PART = r"\w[\w.-]*(/\w[\w.-]*)?"


@public_call
def activate(
    bundle: str | os.PathLike[str], library: str | os.PathLike[str] | None = None
) -> dict[str, str]:
    """Sets the environment that makes the runtime load `bundle`, and returns what it set.

    Call it in every process, before torch is imported. `library`, by default $MSL_LIBRARY, is the
    runtime's shared library, which is checked and loaded; without it, this warns if the library in
    use is another. If the bundle is not as it was written, or `library` is not the runtime that it
    needs, this raises MslError and sets nothing.

    A bundle of MSCCL++ plans needs no library. It becomes the default of `PlanCommunicator`.
    """
    if not isinstance(bundle, str | os.PathLike):
        raise bad_call("bad-argument", f"a bundle is named by its folder, not by {bundle!r}")
    if not isinstance(library, str | os.PathLike | None):
        raise bad_call("bad-argument", f"a library is named by its path, not by {library!r}")
    folder = Path(bundle).resolve()
    manifest = read_manifest(folder)
    if not manifest["files"]:
        _note(f"{NO_FILES}; nothing is set")
        return {}
    if field := _malformed_setting(manifest):
        raise _damaged(folder, field)
    check_files(folder, manifest)
    if holds_plans(manifest):
        return _activate_plans(folder, manifest, library)
    settings = _settings(folder, manifest)
    unset = list(manifest["environment"]["unset"])
    runtime = RUNTIMES[manifest["target"]]

    messages = []
    preloading = {}
    if named := library or os.environ.get(LIBRARY_VARIABLE):
        path = Path(named).parent.resolve() / Path(named).name
        _load(path, runtime)
        messages += _torch_conflicts(path)
        preloading = _preloading(path)
    elif mismatch := _check_library_in_use(runtime):
        if algorithms := settings.pop("NCCL_ALGO", None):
            mismatch += f". {ALGO_LEFT_OUT}"
            if os.environ.get("NCCL_ALGO") == algorithms:
                unset.append("NCCL_ALGO")
        messages.append(mismatch)
    messages += _clashes(settings, unset) + _too_few_channels(manifest) + manifest["hazards"]
    for message in messages:
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    os.environ.update(settings | preloading)
    for name in unset:
        os.environ.pop(name, None)
    return settings | preloading


def _activate_plans(folder: Path, manifest: dict[str, Any], library: object) -> dict[str, str]:
    if library is not None:
        problem = "a bundle of plans takes no library, as stock NCCL or RCCL stays in place"
        raise bad_call("bad-argument", problem)
    settings = {PLANS_VARIABLE: str(folder / MANIFEST)}
    messages = _replacements(settings, []) + manifest["hazards"]
    if "mscclpp" not in sys.modules and not find_spec("mscclpp"):
        _note("the bundle needs MSCCL++ 0.9 or later, and its Python package was not found")
    _note("these plans serve the calls of msl.distributed.PlanCommunicator(), not torch's own")
    for message in messages:
        warnings.warn(message, RuntimeWarning, stacklevel=4)
    os.environ.update(settings)
    return settings


def holds_plans(manifest: dict[str, Any]) -> bool:
    """Whether the bundle's files are MSCCL++ plans, rather than MSCCL XML."""
    return bool(manifest["target"] == PLAN_TARGET)


def channels_needed(manifest: dict[str, Any]) -> int:
    return max(int(file["channels"]) for file in manifest["files"])


def read_manifest(folder: Path) -> dict[str, Any]:
    """The manifest, whose `target`, `checksums` and `files` are known to be well formed."""
    path = folder / MANIFEST
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_MANIFEST_BYTES + 1)
    except OSError as error:
        remedy = "name the folder that `mslc tune -o` or `mslc plan -o` wrote"
        raise bad_bundle(folder, f"{MANIFEST} cannot be read: {error.strerror}", remedy) from None
    if len(data) > _MAX_MANIFEST_BYTES:
        raise bad_bundle(path, f"a manifest has at most {_MAX_MANIFEST_BYTES >> 20} MiB")
    try:
        manifest = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise bad_bundle(path, f"this is not JSON: {error}") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise bad_bundle(path, "this is not the manifest of an msl bundle")
    if (version := manifest.get("version")) != VERSION:
        problem = f"the bundle has version {version!r}, but this release reads version {VERSION}"
        raise bad_bundle(path, problem, "install a newer mslc, or tune again into a new folder")
    if field := _malformed_field(manifest):
        raise _damaged(folder, field)
    return manifest


def checksum(data: bytes) -> str:
    """The SHA-256 of a file with plain line ends, as version control may change those."""
    return hashlib.sha256(data.replace(b"\r\n", b"\n")).hexdigest()


def file_checksum(path: Path) -> str | None:
    """The checksum of a bundle's file; None for what msl cannot have written, which is not read.

    That is anything but a regular file of at most MAX_FILE_BYTES. Raises OSError if it is missing.
    """
    size = path.stat().st_size
    if size > MAX_FILE_BYTES or not path.is_file():
        return None
    with path.open("rb") as file:
        return checksum(file.read(size))


def bad_bundle(path: Path, problem: str, *details: str) -> MslError:
    return file_error("bad-bundle", problem, str(path), 0, *details)


def _damaged(folder: Path, field: str) -> MslError:
    return bad_bundle(folder / MANIFEST, f"the field {field!r} is missing or damaged")


def _are_strings(value: Any, kind: type, pattern: str = r"[^\0]*") -> bool:
    return isinstance(value, kind) and all(
        isinstance(text, str) and re.fullmatch(pattern, text)
        for text in value  # type: ignore[attr-defined]
    )


def _malformed_field(manifest: dict[str, Any]) -> str | None:
    """The first field that every reader needs and cannot use; None if there is none."""
    checksums, target, files = map(manifest.get, ("checksums", "target", "files"))
    if not (checksums and _are_strings(checksums, dict, _PART)):
        return "checksums"
    if not (isinstance(target, str) and target in (*RUNTIMES, PLAN_TARGET)):
        return "target"
    if not (isinstance(files, list) and all(isinstance(file, dict) for file in files)):
        return "files"
    if not files and any(part.startswith((f"{SCHEDULES}/", f"{PLANS}/")) for part in checksums):
        return "files"
    paths = [file.get("path") for file in files]
    if holds_plans(manifest) and not (_are_strings(paths, list) and {*paths} <= {*checksums}):
        return "files"
    return None


def _malformed_setting(manifest: dict[str, Any]) -> str | None:
    """As `_malformed_field`, for the fields that only `activate` needs."""
    if not _are_strings(manifest.get("hazards"), list):
        return "hazards"
    if holds_plans(manifest):
        return None
    if not isinstance(environment := manifest.get("environment"), dict):
        return "environment"
    for key, kind in ("paths", dict), ("values", dict), ("unset", list):
        if not _are_strings(environment.get(key), kind, _VARIABLE):
            return f"environment.{key}"
    if not _are_strings(list(environment["values"].values()), list):
        return "environment.values"
    paths, known = list(environment["paths"].values()), {SCHEDULES, *manifest["checksums"]}
    if not (paths and all(_are_strings(each, list) and known.issuperset(each) for each in paths)):
        return "environment.paths"
    if not all(isinstance(file.get("channels"), int) for file in manifest["files"]):
        return "files"
    return None


def check_files(folder: Path, manifest: dict[str, Any]) -> None:
    """Raises MslError unless the runtime would load exactly the files that were verified."""
    remedy = "copy the whole bundle again, or tune again into a new folder"
    if holds_plans(manifest):
        listed = [file["path"] for file in manifest["files"]]
    else:
        listed = [part for part in manifest["checksums"] if part.startswith(f"{SCHEDULES}/")]
    for part in listed:
        try:
            found = file_checksum(folder / part)
        except OSError as error:
            problem = f"this file of the bundle cannot be read: {error.strerror}"
            raise bad_bundle(folder / part, problem, remedy) from None
        if found != manifest["checksums"][part]:
            raise bad_bundle(folder / part, "this file has changed since it was verified", remedy)
    if not holds_plans(manifest) and [SCHEDULES] in manifest["environment"]["paths"].values():
        for path in sorted((folder / SCHEDULES).glob("*")):
            is_read = path.is_symlink() or not path.is_dir()
            if is_read and f"{SCHEDULES}/{path.name}" not in listed:
                problem = "this is no part of the bundle, but the runtime would load it"
                raise bad_bundle(path, problem, f"move it out of {SCHEDULES}/")


def _settings(folder: Path, manifest: dict[str, Any]) -> dict[str, str]:
    settings: dict[str, str] = dict(manifest["environment"]["values"])
    for name, parts in manifest["environment"]["paths"].items():
        if ":" in str(folder) and parts != [SCHEDULES]:
            problem = f"{name} is a list that colons divide, and this path has one"
            raise bad_bundle(folder, problem, "move the bundle")
        settings[name] = ":".join(str(folder / part) for part in parts)
    return settings


def _load(library: Path, runtime: RuntimeLibrary) -> None:
    """Checks the library, and loads it so that whatever needs NCCL later gets this one."""

    def error(problem: str, *details: str) -> MslError:
        return file_error("bad-library", problem, str(library), 0, *details)

    if not (os.path.isfile(library) and os.access(library, os.R_OK)):
        remedy = f"name the file {runtime.soname} of {runtime.description}"
        raise error("this is not a file that can be read", remedy)
    if not shared_libraries.holds(library, *runtime.marks):
        found = shared_libraries.describe(library)
        raise error(f"the bundle needs {runtime.description}, but this is {found}")
    if re.search(r"[\s:]", str(library)):
        raise error("LD_PRELOAD cannot hold a path with a space or a colon", "move the library")
    loaded = shared_libraries.loaded_library(library)
    if loaded and not loaded.samefile(library):
        problem = f"this process has already loaded {loaded}, which would be used instead"
        remedy = "call msl.activate before importing torch, and keep that library out of LD_PRELOAD"
        raise error(problem, remedy)
    try:
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    except OSError as cause:
        raise error(f"this library cannot be loaded: {cause}") from None
    _note_mscclpp(library)


def _preloading(library: Path) -> dict[str, str]:
    """The variables that give child processes the library, as they inherit the bundle too."""
    others = [entry for entry in shared_libraries.preloads() if entry != str(library)]
    return {LIBRARY_VARIABLE: str(library), "LD_PRELOAD": ":".join([str(library), *others])}


def _torch_conflicts(library: Path) -> list[str]:
    if not (torch := shared_libraries.torch_binary()):
        return []
    if shared_libraries.has_own_copy(torch):
        return [f"{torch} has NCCL linked in statically, so {library} may not replace it"]
    if missing := ", ".join(shared_libraries.missing_functions(torch, library)):
        return [
            f"{library} lacks {missing}, so the installed PyTorch cannot be imported with it; "
            "use a PyTorch that was built for this version of NCCL"
        ]
    return []


def _check_library_in_use(runtime: RuntimeLibrary) -> str | None:
    """Why the library in use is the wrong one, if it can be seen to be."""
    needs = f"the bundle needs {runtime.description}"
    remedy = f"set {LIBRARY_VARIABLE}, or msl.activate's `library`, to the right {runtime.soname}"
    if not (seen := shared_libraries.library_in_use(runtime)):
        _note(f"{needs}, and no library was found to check; {remedy}")
        return None
    if shared_libraries.holds(seen.path, *runtime.marks):
        _note_mscclpp(seen.path)
        return None
    found = shared_libraries.describe(seen.path)
    return f"{needs}, but {seen.origin} {seen.path}, which is {found}; {remedy}"


def _note_mscclpp(library: Path) -> None:
    is_decided = os.environ.get("RCCL_MSCCLPP_ENABLE")
    if not is_decided and shared_libraries.holds(library, shared_libraries.MSCCLPP_MARK):
        _note(MSCCLPP_NOTE)


def _note(text: str) -> None:
    """Logs a note. It is no Python warning, which a job may have turned into an error."""
    logging.getLogger("msl").warning("msl.activate: note: %s", text)


def _too_few_channels(manifest: dict[str, Any]) -> list[str]:
    name = "NCCL_MAX_NCHANNELS" if os.environ.get("NCCL_MAX_NCHANNELS") else "NCCL_MAX_NRINGS"
    limit = os.environ.get(name, "")
    needed = channels_needed(manifest)
    if not (limit.isdecimal() and max(1, int(limit)) < needed):
        return []
    return [
        f"{name}={limit} is below the {needed} channels that the bundle needs, so the runtime "
        "will skip files or fail to start; raise it, or tune again with --max-channels"
    ]


def _replacements(settings: dict[str, str], unset: list[str]) -> list[str]:
    """Warnings about earlier settings that are replaced."""
    return [
        f"the bundle {'removes' if name in unset else 'replaces'} {name}={os.environ[name]}"
        for name in (*settings, *unset)
        if name in os.environ and (name in unset or os.environ[name] != settings[name])
    ]


def _clashes(settings: dict[str, str], unset: list[str]) -> list[str]:
    """`_replacements`, and a warning about an NCCL that has read the earlier settings."""
    messages = _replacements(settings, unset)
    if (messages or not os.environ.keys() >= settings.keys()) and _nccl_has_started():
        messages.append(
            "torch.distributed already has an NCCL process group, which may never load this "
            "bundle; call msl.activate before init_process_group"
        )
    return messages


def _nccl_has_started() -> bool:
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not (distributed.is_available() and distributed.is_initialized()):
        return False
    return "nccl" in str(distributed.get_backend_config()).lower()
