"""From a job's traffic to the files of its bundle, and the file that each call selects."""

import os
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from msl.backends.registry import target_named
from msl.diagnostics import Diagnostic
from msl.planner.call_classes import CallClass, call_classes_of, why_ineligible
from msl.planner.communicators import choose_plans
from msl.planner.job import Job
from msl.planner.job_hazards import job_hazards
from msl.planner.results import File
from msl.planner.selection import BundleChoice, choose_files
from msl.planner.shipping import (
    Selection,
    fills_nodes,
    read_for_job,
    selected,
    shipped_prices,
    without_unsafe_sizes,
)
from msl.planner.traffic import GroupCall, GroupTraffic, Pricer
from msl.simulator.curves import stock_curves
from msl.simulator.results import Baseline
from msl.topology.physical import MachineTopology
from msl.tuner.bundle import CarriedFile, write_bundle
from msl.tuner.calls import loads_plans
from msl.tuner.carrying import carried_parts, unordered_overlaps
from msl.tuner.search import Scores
from msl.tuner.shipped import ShippedFolder

Folder = str | os.PathLike[str]


class PlanOptions(NamedTuple):
    """The options of `plan_job` that a job file does not hold."""

    output: Folder | None = None
    against: Folder | None = None
    max_channels: int | None = None
    tune: bool = True
    show_progress: bool = False


class JobTuner:
    """Holds a job's baseline and, once `tune` has run, the files of its bundle."""

    def __init__(
        self, job: Job, pricer: Pricer, traffic: Sequence[GroupTraffic], options: PlanOptions
    ) -> None:
        self._job = job
        self._pricer = pricer
        self._traffic = traffic
        self._options = options
        self._target = target_named(job.target) if job.target else None
        self._shipped: ShippedFolder | None = None
        self.shipped_prices: dict[GroupCall, Baseline] = {}
        if self._target and options.against is not None:
            self._shipped = read_for_job(
                options.against, job, self._target, traffic, options.max_channels
            )
            self.shipped_prices = shipped_prices(job, traffic, self._shipped)
        self._call_classes: list[CallClass] = []
        self._choice = BundleChoice([], {}, {}, [])
        self._carried: list[CarriedFile] = []
        self.selections: dict[GroupCall, Selection] = {}

    def tune(self, groups: Sequence[GroupTraffic]) -> None:
        if self._target is None:
            return
        job, options, target = self._job, self._options, self._target
        shipped = self._shipped.files if self._shipped else ()
        needs_file = options.output is not None and not (shipped or self._was_measured)
        known_searches: dict[Hashable, Scores] = {}

        def classes_of(own: Sequence[GroupTraffic], allows_packets: bool) -> list[CallClass]:
            limits = options.max_channels, allows_packets, known_searches
            prices = self.shipped_prices
            return call_classes_of(job, own, self._pricer, target, shipped, prices, *limits)

        manner = options.show_progress, needs_file
        if loads_plans(target):
            choice, self._call_classes = choose_plans(job, target, groups, classes_of, *manner)
        else:
            self._call_classes = classes_of(groups, True)
            choice = choose_files(job, target, self._call_classes, *manner)
        searches = [scores for each in self._call_classes for scores in each.searches.values()]
        parts = carried_parts(shipped, choice.entries, searches)
        self._choice = choice
        self._carried = without_unsafe_sizes(job, self._traffic, parts, choice.only_stream)
        for group in groups:
            for call in group.counts:
                if own := choice.served.get(call):
                    self.selections[call] = Selection(own.time_us, own.entry.path, own.calibration)
                elif not why_ineligible(job, call) and (
                    kept := selected(self._carried, group, call)
                ):
                    self.selections[call] = kept

    @property
    def _was_measured(self) -> bool:
        """Whether files were timed on the machine, so that none need be written for a trial."""
        machine = self._pricer.machine
        files = machine.machine.timings.measured if isinstance(machine, MachineTopology) else ()
        return any(file.target == self._job.target for file in files)

    def has_bundle(self) -> bool:
        """Whether there are files to write, or files that lost and that an empty bundle drops."""
        may_be_empty = self._was_measured and not (self._shipped and self._shipped.files)
        return bool(self.files() or (may_be_empty and self._call_classes))

    def why_stock(self, call: GroupCall) -> str:
        """Why a call of a tuned group selects no file."""
        return why_ineligible(self._job, call) or self._choice.why_stock[call]

    def files(self) -> tuple[File, ...]:
        tuned = (
            File(e.path, str(e.recipe), e.min_bytes, e.max_bytes) for e in self._choice.entries
        )
        carried = (
            File(part.path, f"shipped {part.file.name}", part.min_bytes, part.max_bytes)
            for part in self._carried
        )
        return (*tuned, *carried)

    def notes(self) -> list[str]:
        return list(self._choice.notes)

    def baseline(self) -> str:
        """What the stock times stand for."""
        name = self._job.target
        if self._shipped and self._shipped.files:
            return f"{name} as it ships, with the files given by --against"
        if self._target and self._target.ships_files:
            advice = "" if self._shipped else "; --against DIR compares with them"
            if any(curve.is_local for curve in stock_curves(self._pricer.machine)):
                advice = f", except where it was measured on this cluster{advice}"
            return f"the library with the files that {name} ships turned off{advice}"
        return "the library with no file loaded"

    def warnings(self) -> list[Diagnostic]:
        ranks = {entry.recipe.topology.ranks for entry in self._choice.entries}
        ranks |= {part.file.ranks for part in self._carried}
        return [
            *job_hazards(self._job, self._traffic, self.selections, ranks),
            *(self._shipped.warnings if self._shipped else ()),
            *unordered_overlaps(self._carried),
        ]

    def write(self, folder: Folder, notes: Sequence[str]) -> None:
        # A manifest's predictions take any shipped file that matches to be the baseline.
        calls = [
            each
            for call_class in self._call_classes
            for each in call_class.calls.values()
            if not call_class.rivals or fills_nodes(self._job, each.topology)
        ]
        write_bundle(
            folder,
            self._choice.entries,
            calls,
            notes=notes,
            warnings=self.warnings(),
            shipped=self._shipped,
            carried=self._carried,
        )
