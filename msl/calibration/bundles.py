"""Opens the bundle that was measured, and finds the file that served each call of a run."""

import os
from collections.abc import Iterator
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from msl.activation import MANIFEST, NO_FILES, PLAN_TARGET, bad_bundle, file_checksum, read_manifest
from msl.backends.executable import Executable
from msl.calibration.placing import PlacedRun
from msl.calibration.runs import Row, Run
from msl.diagnostics import MslError, file_error_at, plural
from msl.ir.collectives import blocks_in_size
from msl.loader.sources import load_executable
from msl.simulator.predict import load_all
from msl.support.inputs import is_schedule
from msl.support.units import format_size
from msl.topology import Topology
from msl.topology.physical import MachineTopology
from msl.topology.timings_file import MAX_BYTES
from msl.tuner.calls import IN_PLACE, OUT_OF_PLACE, served
from msl.tuner.confirm import bundle_id

_USUAL_ELEMENT_BYTES = 4


class BundleFile:
    """A file as a manifest lists it. It is read only if a call selects it."""

    def __init__(self, record: dict[str, Any], folder: Path, target: str) -> None:
        self.path: str = record["path"]
        self.algorithm: str = record["algorithm"]
        self.collective: str = record["collective"]
        self.ranks: int = record["ranks"]
        self._blocks = blocks_in_size(self.collective, self.ranks)
        self.min_bytes, self.max_bytes = (
            max(0, min(record[key] * self._blocks, MAX_BYTES)) for key in ("min_bytes", "max_bytes")
        )
        """Its range, in sizes as nccl-tests prints them."""
        self._folder, self._target = folder, target

    @cached_property
    def executable(self) -> Executable:
        return load_executable(self._folder / self.path, self._target)

    def serves(self, size: int, element_bytes: int, inplace: bool) -> bool:
        if not self.min_bytes <= size <= self.max_bytes:
            return False
        return not self.executable.why_not_selected(size // self._blocks, element_bytes, inplace)


class TimedCall(NamedTuple):
    """One kind of call at one size, and the file that it selects, if any."""

    collective: str
    topology: MachineTopology
    inplace: bool
    size: int
    file: BundleFile | None

    @property
    def placement(self) -> str:
        return placement_name(self.inplace)

    @property
    def key(self) -> "CallKey":
        return self.collective, self.topology.ranks, self.inplace, self.size


class Prediction(NamedTuple):
    """What the tuner predicted for a call with the bundle, and without it."""

    file: BundleFile | None
    time_us: float
    stock_us: float


CallKey = tuple[str, int, bool, int]
"""A call as a manifest knows it: collective, ranks, whether it is in place, and size."""


class Bundle:
    """A bundle, or a single compiled file, which counts as a bundle with no predictions."""

    def __init__(self, path: str | os.PathLike[str], machine: Topology) -> None:
        if os.path.basename(path) == MANIFEST:
            path = Path(path).parent
        self.name = os.fspath(path)
        self.id: str | None = None
        self.predictions: dict[CallKey, Prediction] = {}
        if os.path.isfile(path) and is_schedule(self.name):
            self._read_file(machine)
        else:
            self._read_folder(Path(path))
        self.holds_plans = self.target == PLAN_TARGET

    def _read_file(self, machine: Topology) -> None:
        [executable] = load_all([self.name], None, (), machine)
        signature = executable.signature
        self.target = executable.target.name
        name = os.path.basename(self.name)
        record = signature._asdict() | {"path": name, "algorithm": name}
        record["max_bytes"] = signature.max_bytes or MAX_BYTES
        self.files = [BundleFile(record, Path(self.name).parent, self.target)]
        self.files[0].executable = executable

    def _read_folder(self, folder: Path) -> None:
        manifest = read_manifest(folder)
        if not manifest["files"]:
            raise bad_bundle(folder, NO_FILES, "so there is nothing to compare")
        self.target = manifest["target"]
        try:
            records = sorted(manifest["files"], key=lambda record: record["path"])
            self.files = [BundleFile(record, folder, self.target) for record in records]
            self.id = bundle_id(manifest)
            for file in self.files:
                if manifest["checksums"][file.path] != file_checksum(folder / file.path):
                    raise bad_bundle(folder / file.path, "this file has changed since it was tuned")
            for calls in manifest.get("predictions", ()):
                self.predictions.update(self._predictions_in(calls))
        except MslError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise bad_bundle(folder / MANIFEST, f"the manifest is damaged: {error!r}") from None

    def _predictions_in(self, calls: dict[str, Any]) -> Iterator[tuple[CallKey, Prediction]]:
        collective, ranks = str(calls["collective"]), int(calls["ranks"])
        files = {file.path: file for file in self.files}
        for inplace, row in product(served(calls["placement"]), calls["sizes"]):
            if row["time_us"] and row["baseline_us"]:
                size = int(row["bytes"]) * blocks_in_size(collective, ranks)
                times = float(row["time_us"]), float(row["baseline_us"])
                yield (collective, ranks, inplace, size), Prediction(files.get(row["file"]), *times)

    def plans_named(self, run: Run) -> list[BundleFile]:
        """The plans that a run of the executor test may have timed."""
        if not self.holds_plans:
            raise run.error(f"this run timed an MSCCL++ plan, but {self.name} is for {self.target}")
        commands = " ".join(run.commands[-1:])
        named = [file for file in self.files if os.path.basename(file.path) in commands]
        return named or self.files

    def plan_collective(self, run: Run, given: str | None) -> str:
        """The collective of a run of the executor test, which does not print it."""
        names = sorted({file.collective for file in self.plans_named(run)})
        if given and given in names:
            return given
        if len(names) == 1:
            return names[0]
        problem = f"the log does not say whether this is {' or '.join(names)}"
        raise run.error(problem, "name it with --collective")

    def calls_of(self, placed: PlacedRun) -> Iterator[tuple[TimedCall, Row, float]]:
        """Each call that the run timed, with its row and its time."""
        run, collective, topology = placed
        candidates = self.plans_named(run) if run.is_executor_test else self.files
        files = [f for f in candidates if (f.collective, f.ranks) == (collective, topology.ranks)]
        if not files and not run.confirmation:
            problem = f"{self.name} has no file for {collective} on {topology.ranks} ranks"
            raise run.error(problem, "if this run is of the stock library, give it with --stock")
        for row in run.rows:
            is_share = run.prints_output_size and collective == "reduce_scatter"
            size = row.size * topology.ranks if is_share else row.size
            element_bytes = row.element_bytes or _USUAL_ELEMENT_BYTES
            selected = {
                inplace: next((f for f in files if f.serves(size, element_bytes, inplace)), None)
                for inplace, timing in row.timings.items()
                if row.is_usable(timing)
            }
            if run.is_executor_test and selected:
                selected = self._only_plan(run, size, selected)
            for inplace, file in selected.items():
                timing = row.timings[inplace]
                if file and run.is_wrong(timing):
                    raise _wrong_result(run, row, file)
                if file or not (inplace and collective == "alltoall"):
                    yield TimedCall(collective, topology, inplace, size, file), row, timing.time_us

    def _only_plan(
        self, run: Run, size: int, selected: dict[bool, BundleFile | None]
    ) -> dict[bool, BundleFile | None]:
        plans = {inplace: file for inplace, file in selected.items() if file}
        if not plans:
            raise run.error(f"no plan of {self.name} admits this run's {format_size(size)}")
        if len(plans) > 1:
            problem = f"the log does not say which of {plural(len(plans), 'plan')} this run timed"
            raise run.error(problem, "give that plan's own path with --bundle")
        return dict(plans)


def placement_name(inplace: bool) -> str:
    return IN_PLACE if inplace else OUT_OF_PLACE


def _wrong_result(run: Run, row: Row, file: BundleFile) -> MslError:
    problem = f"{file.path} gave wrong results at {format_size(row.size)}"
    advice = "do not deploy it; if it verifies, look at the runtime, the links and the root"
    return file_error_at("wrong-result", problem, run.site._replace(line=row.line), advice)
