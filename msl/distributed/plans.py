"""The MSCCL++ plans of a job: reading them, admitting only the safe ones, and choosing for a call.

Nothing here imports torch or mscclpp.
"""

import os
import tempfile
import weakref
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from msl import activation
from msl.backends.executable import Executable
from msl.diagnostics import Diagnostic, MslError, bad_call, file_error
from msl.lang import Program
from msl.loader.sources import load_executable
from msl.pipeline import Compiled, Source
from msl.support.arguments import as_list, as_path
from msl.support.inputs import is_schedule
from msl.support.units import format_size

PlanSources = Source | Iterable[Source] | None

COLLECTIVES = "allreduce", "allgather", "reducescatter", "alltoall"
"""By MSCCL++'s names."""

SUMS = "allreduce", "reducescatter"

ELEMENT_TYPES = "float16", "bfloat16", "float32", "int32", "uint32"
"""Those that every operation of the executor handles. torch and MSCCL++ name them alike."""

ALIGNMENT = 16
"""Of the addresses that the executor is given, in bytes."""

_CONDITIONS_MET = {
    "cuda-graph",  # such a plan is captured only in a graph that is padded for it
    "first-context",  # every admitted plan has `reuse_resources`
    "launch-count",  # `Launches` counts them
    "proxy-capacity",  # `check_shared_proxy` adds the plans up
    "size-limited",  # the signature's bound is the safe one
    "release",  # this and the next two are checked against the machine
    "resident-threadblocks",
    "switch-hardware",
}
"""Any other condition of the verifier rejects a plan, so a new one is never ignored."""

_PLAN_SUFFIXES = ".json", ".json.gz", ".json.xz"
_COMPILE_AGAIN = "compile the algorithm with `--target mscclpp`"
_TUNE_AGAIN = "tune with `--target mscclpp`"


class Scratch(NamedTuple):
    """How a plan uses scratch. Only plans that agree in this may share an Executor."""

    holds_packets: bool
    is_double: bool

    @property
    def depends_on_flag(self) -> bool:
        """The flag counts a process's launches. It marks packets, and its parity picks the half."""
        return self.holds_packets or self.is_double


class AdmittedPlan:
    """A verified plan that is safe on any tensors. Raises MslError for any other file."""

    def __init__(self, executable: Executable) -> None:
        self.executable, self.source = executable, executable.name
        if executable.target.name != "mscclpp":
            problem = f"this is XML for {executable.target.name}, which MSCCL++ does not load"
            raise file_error("not-plan", problem, self.source, 0, _COMPILE_AGAIN)
        if executable.faults:
            raise MslError(*(fault.diagnostic for fault in executable.faults))
        launch, signature = executable.launch(), executable.signature
        assert launch is not None
        assert signature.max_bytes is not None
        self.launch, self.name = launch, launch.name
        self.collective, self.ranks = signature.runtime_call, signature.ranks
        self.inplace, self.max_bytes = signature.inplace[0], signature.max_bytes
        self.scratch = Scratch(launch.uses_packets, launch.double_scratch)
        self.checksum = activation.checksum(executable.text().encode())
        if self.collective not in COLLECTIVES:
            known = ", ".join(COLLECTIVES)
            problem = f"this plan is for {self.collective[:40]!r}, which is none of {known}"
            raise self.error("unsupported", problem)
        if unmet := list(self._unmet_conditions()):
            raise MslError(*unmet)

    def _unmet_conditions(self) -> Iterator[Diagnostic]:
        remedy = "compile or tune without `--zero-copy`, or call mscclpp.Executor yourself"
        for finding in self.executable.findings:
            if finding.code not in _CONDITIONS_MET:
                problem = (
                    f"this plan is not safe on arbitrary tensors, as it has the condition "
                    f"`{finding.code}`: {finding.diagnostic.message}"
                )
                yield from self.error("unsafe-plan", problem, remedy).diagnostics
        if self.launch.min_bytes > self.max_bytes:
            problem = "every size of this plan leaves a `tbg_info` slice empty"
            yield from self.error("unsafe-plan", problem, "raise `max_message_size`").diagnostics

    def error(self, code: str, problem: str, *details: str) -> MslError:
        return file_error(code, problem, self.source, 0, *details)

    @cached_property
    def path(self) -> str:
        """A private copy of the verified text, which lasts as long as this object.

        The executor parses the file again for each new size and address. The copy has no name in
        any folder, so neither a new compilation nor a cleaner of /tmp can take it away.
        """
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, copy.close)
        copy.write(self.executable.text().encode())
        copy.flush()
        return f"/proc/self/fd/{copy.fileno()}"

    def why_not(self, size: int, repeats_flag: bool) -> str | None:
        """Why the plan cannot run a call whose larger buffer has `size` bytes; None if it can.

        `repeats_flag` says that the call is being captured in a graph that will not be padded.
        """
        if size < self.launch.min_bytes:
            return f"below the plan's smallest size, {format_size(self.launch.min_bytes)}"
        if reason := self.executable.why_not_selected(size, element_bytes=1):
            return reason
        if repeats_flag and self.scratch.depends_on_flag:
            return "a CUDA graph would replay its packet flag"
        return None

    def pair_across(self, nodes: Sequence[Hashable]) -> tuple[int, int] | None:
        """Two ranks that need to be in one node but are not, given the node of each rank."""
        apart = (pair for pair in self.launch.local_pairs if nodes[pair[0]] != nodes[pair[1]])
        return min(apart, default=None)


def load_plans(
    sources: PlanSources, ranks: int | None = None, by_size_alone: bool = False
) -> list[AdmittedPlan]:
    """The plans, in the order in which a call tries them, whatever the order of `sources`.

    None stands for the bundle that was activated. Of a bundle, only the plans for `ranks` are
    taken. A caller that chooses `by_size_alone` gets only one placement of each collective, since
    the other's plans would take calls from it, and copy their tensors.
    """
    if sources is None and not (sources := os.environ.get(activation.PLANS_VARIABLE)):
        problem = f"no plans were given, and {activation.PLANS_VARIABLE} is not set"
        remedy = "name a bundle here, or first pass it to msl.activate or source its env.sh"
        raise bad_call("bad-argument", problem, remedy)
    by_name: dict[str, AdmittedPlan] = {}
    for source in as_list(sources):
        for plan in map(AdmittedPlan, _executables(source, ranks, by_size_alone)):
            first = by_name.setdefault(plan.name, plan)
            if first.checksum != plan.checksum:
                problem = f"this plan differs from {first.source}, but both are named {plan.name!r}"
                remedy = "rename one: the executor would run it on the other's connections"
                raise plan.error("bad-argument", problem, remedy)
    if not by_name:
        raise bad_call("bad-argument", "at least one plan is needed")
    return sorted(by_name.values(), key=_preference)


def _preference(plan: AdmittedPlan) -> tuple[int, bool, str]:
    """The plan for the smallest calls comes first, and then one that usually needs no copy."""
    is_usually_inplace = plan.collective == "allreduce"
    return plan.max_bytes, plan.inplace != is_usually_inplace, plan.name


def _executables(source: object, ranks: int | None, by_size_alone: bool) -> Iterator[Executable]:
    if isinstance(source, Compiled | Program):
        yield load_executable(source, "mscclpp" if isinstance(source, Program) else None)
        return
    path = Path(
        as_path(source, "a plan", "a file, a folder, a bundle, a Program or a compiled plan")
    )
    if path.name == activation.MANIFEST and not path.is_dir():
        files = _bundle_files(path.parent, ranks, by_size_alone)
    elif (path / activation.MANIFEST).exists():
        files = _bundle_files(path, ranks, by_size_alone)
    elif path.is_dir():
        files = sorted(file for file in path.glob("[!.]*") if file.name.endswith(_PLAN_SUFFIXES))
        if not files:
            raise file_error("no-input", "this folder holds no .json file", str(path))
    else:
        files = [path]
    for file in map(str, files):
        if not is_schedule(file):  # the loader would take it for a script, and run it
            if not os.path.exists(file):
                raise file_error("no-input", "there is no such file or folder", file)
            raise file_error("not-plan", "this file is not a plan", file, 0, _COMPILE_AGAIN)
        yield load_executable(file)


def _bundle_files(folder: Path, ranks: int | None, by_size_alone: bool) -> list[Path]:
    manifest = activation.read_manifest(folder)
    if not activation.holds_plans(manifest):
        problem = f"this bundle holds XML for {manifest['target']}, which MSCCL++ does not load"
        raise activation.bad_bundle(folder, problem, f"use msl.activate, or {_TUNE_AGAIN}")
    if not manifest["files"]:
        raise activation.bad_bundle(folder, activation.NO_FILES, "call torch.distributed itself")
    activation.check_files(folder, manifest)
    # If none is for the group, all are kept, so that the error can name their ranks.
    files = [file for file in manifest["files"] if file.get("ranks") == ranks] or manifest["files"]
    if by_size_alone:
        usual = [file for file in files if _has_usual_placement(file)]
        served = [file.get("collective") for file in usual]
        files = usual + [file for file in files if file.get("collective") not in served]
    return [folder / file["path"] for file in files]


def _has_usual_placement(file: dict[str, object]) -> bool:
    """Whether an entry of a manifest's `files` needs no copy for torch's usual call."""
    return (file.get("placement") == "in-place") == (file.get("collective") == "allreduce")


def check_shared_proxy(plans: Sequence[AdmittedPlan]) -> None:
    """Raises MslError if `plans` are together too much for the host proxy of one Executor."""
    launches = [plan.launch for plan in plans]
    channels = sum(launch.proxy_channels for launch in launches)
    regions = sum(launch.proxy_regions for launch in launches)
    for what, needed, limit in (
        ("port channels", channels, launches[0].max_proxy_channels),
        ("memory regions", regions, launches[0].max_proxy_regions),
    ):
        if needed > limit:
            problem = f"these plans need {needed:,} {what}, but an Executor has {limit:,}"
            raise bad_call("limit", problem, "pass fewer plans, or plans with fewer instances")
