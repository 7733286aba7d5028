"""Opens a bundle and points the runtime at it. Training jobs import this, so it stays light."""

import hashlib
import json
import os
import re
import sys
import warnings
from pathlib import Path
from typing import Any

from msl.diagnostics import Diagnostic, MslError, Site, bad_call

FORMAT = "msl-bundle"
VERSION = 1
MANIFEST = "manifest.json"
SCHEDULES = "xml"

_MAX_MANIFEST_BYTES = 16 << 20
_VARIABLE = r"(MSCCL|NCCL|RCCL)_[A-Z_]+"
_PART = r"\w[\w.-]*(/\w[\w.-]*)?"


def activate(bundle: str | os.PathLike[str]) -> dict[str, str]:
    """Sets the environment that makes the runtime load `bundle`, and returns what it set.

    Call it in every process before NCCL starts. If the bundle is not as it was written, this
    raises MslError and sets nothing.
    """
    if not isinstance(bundle, str | os.PathLike):
        raise bad_call("bad-argument", f"a bundle is named by its folder, not by {bundle!r}")
    folder = Path(bundle).resolve()
    manifest = read_manifest(folder)
    _check_schedules(folder, manifest)
    environment = manifest["environment"]
    settings: dict[str, str] = dict(environment["values"])
    for name, parts in environment["paths"].items():
        if ":" in str(folder) and parts != [SCHEDULES]:
            problem = f"{name} is a list that colons divide, and this path has one"
            raise bad_bundle(folder, problem, "move the bundle")
        settings[name] = ":".join(str(folder / part) for part in parts)
    for message in *_clashes(settings, environment["unset"]), *manifest["hazards"]:
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    os.environ.update(settings)
    for name in environment["unset"]:
        os.environ.pop(name, None)
    return settings


def read_manifest(folder: Path) -> dict[str, Any]:
    """The manifest, in which all that `activate` relies on is known to be well formed."""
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
        raise bad_bundle(path, f"the field {field!r} is missing or damaged")
    return manifest


def checksum(data: bytes) -> str:
    """Line ends are left out of it: version control may change them, and no runtime minds."""
    return hashlib.sha256(data.replace(b"\r\n", b"\n")).hexdigest()


def bad_bundle(path: Path, problem: str, *details: str) -> MslError:
    return MslError(Diagnostic("bad-bundle", problem, Site(str(path)), details))


def _malformed_field(manifest: dict[str, Any]) -> str | None:
    def texts(value: Any, kind: type, pattern: str = r"[^\0]*") -> bool:
        return isinstance(value, kind) and all(
            isinstance(text, str) and re.fullmatch(pattern, text)
            for text in value  # type: ignore[attr-defined]
        )

    checksums, environment = manifest.get("checksums"), manifest.get("environment")
    if not (checksums and texts(checksums, dict, _PART)):
        return "checksums"
    if not texts(manifest.get("hazards"), list):
        return "hazards"
    if not isinstance(environment, dict):
        return "environment"
    for key, kind in ("paths", dict), ("values", dict), ("unset", list):
        if not texts(environment.get(key), kind, _VARIABLE):
            return f"environment.{key}"
    if not texts(list(environment["values"].values()), list):
        return "environment.values"
    paths, known = list(environment["paths"].values()), {SCHEDULES, *checksums}
    if not (paths and all(texts(parts, list) and known.issuperset(parts) for parts in paths)):
        return "environment.paths"
    return None


def _check_schedules(folder: Path, manifest: dict[str, Any]) -> None:
    remedy = "copy the whole bundle again, or tune again into a new folder"
    listed = [part for part in manifest["checksums"] if part.startswith(f"{SCHEDULES}/")]
    for part in listed:
        try:
            found = checksum((folder / part).read_bytes())
        except OSError as error:
            problem = f"this file of the bundle cannot be read: {error.strerror}"
            raise bad_bundle(folder / part, problem, remedy) from None
        if found != manifest["checksums"][part]:
            raise bad_bundle(folder / part, "this file has changed since it was verified", remedy)
    if [SCHEDULES] in manifest["environment"]["paths"].values():
        for path in sorted((folder / SCHEDULES).glob("*")):
            is_read = path.is_symlink() or not path.is_dir()
            if is_read and f"{SCHEDULES}/{path.name}" not in listed:
                problem = "this is no part of the bundle, but the runtime would load it"
                raise bad_bundle(path, problem, f"move it out of {SCHEDULES}/")


def _clashes(settings: dict[str, str], unset: list[str]) -> list[str]:
    """What stands against the new settings: earlier ones, or an NCCL that has read those."""
    wanted: dict[str, str | None] = {**settings, **dict.fromkeys(unset)}
    changed = [name for name, value in wanted.items() if os.environ.get(name) != value]
    messages = [
        f"the bundle {'removes' if name in unset else 'replaces'} {name}={os.environ[name]}"
        for name in changed
        if name in os.environ
    ]
    if changed and _nccl_has_started():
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
