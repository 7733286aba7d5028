"""The schedules that a runtime has loaded, and which of them it gives a call to."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from msl.activation import MANIFEST, SCHEDULES, read_manifest
from msl.backends.msccl.targets import target_named, why_not_selected
from msl.diagnostics import MslError, bad_call, plural
from msl.loader.sources import Loaded, Source, load_schedule
from msl.nccl.communicator import Communicator
from msl.nccl.settings import whole_setting
from msl.nccl.tuning import protocol_is_enabled

Schedules = Source | Iterable[Source]

_LL128_BY_DEFAULT = 70, 80
"""The compute capabilities on which a runtime that gates protocols trusts LL128."""


class Request(NamedTuple):
    """A call as the runtime's selector sees it; `size` is in bytes, as nccl-tests prints it."""

    collective: str
    size: int
    element_bytes: int
    inplace: bool
    op: str = "sum"


class Runtime:
    """Giving it `schedules` stands for setting the variables that load and enable them."""

    def __init__(self, schedules: Schedules, target: str | None) -> None:
        sources: list[Source] = []
        self.env: dict[str, str] = {}
        """What a bundle sets besides its paths."""
        for source in _listed(schedules):
            if not (isinstance(source, str | os.PathLike) and os.path.isdir(source)):
                sources.append(source)
            elif (Path(source) / MANIFEST).exists():
                manifest = read_manifest(Path(source))
                target, environment = target or manifest.get("target"), manifest["environment"]
                self.env |= environment["values"]
                for part in next(iter(environment["paths"].values())):
                    sources += (
                        _files_in(Path(source)) if part == SCHEDULES else [Path(source, part)]
                    )
            else:
                sources += _files_in(Path(source))
        self.files: list[Loaded] = []
        for source in sources:
            self.files.append(load_schedule(source, target))
            target = self.files[0].target.name
        self.target = target_named(target or "msccl")
        self._drop_bad_files()
        are_paths = all(isinstance(source, str | os.PathLike) for source in sources)
        if are_paths and self.target.reads_folder:
            self.files.sort(key=lambda file: os.fsencode(os.path.basename(file.name)))

    def loaded_by(self, ranks: int) -> list[Loaded]:
        """The files of a communicator of `ranks` ranks, first choice first."""
        fitting = [file for file in self.files if file.schedule.ranks == ranks]
        most = self.target.most_files
        if ignored := ", ".join(file.name for file in fitting[most:]):
            problem = f"{self.target.name} loads {plural(most, 'file')} at most, so not {ignored}"
            warnings.warn(problem, stacklevel=2)
        return fitting[:most]

    def select(
        self, files: list[Loaded], request: Request, communicator: Communicator
    ) -> tuple[Loaded | None, list[str]]:
        """The file that runs the call, if any, and why each earlier one of its kind does not."""
        matches, reasons = [], []
        for file in files:
            if self.target.collective_named(file.schedule.coll) != request.collective:
                continue
            if not (reason := self._objection(file, request, communicator)):
                matches.append(file)
            elif not matches:
                reasons.append(f"{file.name}: {reason}")
        if len(matches) > 1 and not self.target.has_file_order:
            problem = f"both {matches[0].name} and {matches[1].name} match this call"
            reason = f"{self.target.name} takes them in the disk's own order; keep ranges disjoint"
            raise bad_call("ambiguous-schedules", problem, reason)
        return (matches[0] if matches else None), reasons

    def _objection(self, file: Loaded, request: Request, communicator: Communicator) -> str | None:
        collective, size, element_bytes, inplace, op = request
        target, settings, machine = self.target, communicator.settings, communicator.machine
        if target.switch and not whole_setting(communicator.env, target.switch, 1):
            return f"{target.switch} is 0"
        is_listed = settings.algorithms is None or "MSCCL" in settings.algorithms
        if target.needs_nccl_algo and collective == "allreduce" and not is_listed:
            return "NCCL_ALGO does not list MSCCL"
        if target.gates_protocols and collective != "alltoall":
            protocol = file.schedule.protocol
            is_enabled = protocol_is_enabled(machine, settings, collective, "Ring", protocol)
            if protocol == "LL128" and settings.protocols is None:
                is_enabled = is_enabled and machine.cc in _LL128_BY_DEFAULT
            if not is_enabled:
                return f"{protocol} is not enabled; list it in NCCL_PROTO"
        if op == "avg":
            return "a file never runs an average"
        return why_not_selected(file.schedule, target, size, element_bytes, inplace)

    def _drop_bad_files(self) -> None:
        """A runtime that is given a list goes on without a bad file, and the others stop."""
        kept = []
        for file in self.files:
            faults = [fault.diagnostic for fault in file.faults if fault.code == "load"]
            if not faults:
                kept.append(file)
            elif not self.target.reads_folder:
                problem = f"{self.target.name} goes on without {file.name}: {faults[0].message}"
                warnings.warn(problem, stacklevel=2)
            else:
                raise MslError(*faults)
        self.files = kept


def _listed(schedules: Schedules) -> list[Source]:
    if isinstance(schedules, str) or not isinstance(schedules, Iterable):
        return [schedules]
    return list(schedules)


def _files_in(folder: Path) -> list[Path]:
    folder = folder / SCHEDULES if (folder / SCHEDULES).is_dir() else folder
    if not (files := sorted(path for path in folder.iterdir() if path.is_file())):
        raise bad_call("no-input", f"there are no schedules in {folder}")
    return files
