"""The files that a runtime ships, as a job's baseline and as part of its bundle."""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msl.backends.target import Target
from msl.diagnostics import Diagnostic, warning
from msl.planner.call_classes import why_ineligible, why_never_selects
from msl.planner.job import PRECISIONS, Job
from msl.planner.traffic import GroupCall, GroupTraffic, stream_of
from msl.simulator.predict import Simulator
from msl.simulator.results import Baseline
from msl.topology import Topology
from msl.topology.timings import STATUSES, UNCALIBRATED
from msl.tuner.builds import why_unsafe
from msl.tuner.bundle import CarriedFile
from msl.tuner.calls import EITHER, Calls
from msl.tuner.shipped import ShippedFile, ShippedFolder, read_shipped


class Selection(NamedTuple):
    """The file that a call selects, with the call's time and how far to trust that."""

    time_us: float
    path: str
    calibration: str


def read_for_job(
    folder: str | os.PathLike[str],
    job: Job,
    target: Target,
    traffic: Sequence[GroupTraffic],
    max_channels: int | None,
) -> ShippedFolder:
    """The shipped files that the job's bundle may carry, and a diagnostic for each of the rest.

    A file must be safe on every group that could select it. If the job has such groups, one of
    them must fill its nodes, or the bundle would turn on a file that the runtime leaves off.
    """
    node = Calls("allreduce", job.topology, target, EITHER, (), max_channels=max_channels)
    shipped = read_shipped(folder, node)
    files, warnings = [], list(shipped.warnings)
    for file in shipped.files:
        ways = [part.topology for g in traffic if g.ranks == file.ranks for part in g.parts]
        filling = [way for way in ways if fills_nodes(job, way)]
        left_out = f"{file.name} is left out of the baseline and the bundle"
        calls = (node._replace(collective=file.collective, topology=way) for way in ways)
        problems = (why_unsafe(file.executable, each) for each in calls)
        if not ways:
            files.append(file)
        elif not filling:
            message = (
                f"{left_out}: {target.name} uses it only for groups that fill their nodes, "
                f"and no group of {file.ranks} ranks in this job does"
            )
            warnings.append(Diagnostic("not-carried", message, severity="note"))
        elif problem := next(filter(None, problems), None):
            warnings.append(warning("not-carried", f"{left_out}: {problem}"))
        else:
            files.append(ShippedFile(file.name, file.data, file.executable, filling[0]))
    return ShippedFolder(tuple(files), tuple(warnings))


def fills_nodes(job: Job, way: Topology) -> bool:
    """Whether a group has every GPU of its nodes, as the runtime requires for its own files."""
    machine = job.topology
    has_nodes = job.nodes > 1 or machine.node_count is not None
    if has_nodes and way.node_count is None:  # the group is spread unevenly
        return False
    return way.ranks == (way.node_count or 1) * machine.ranks // (machine.node_count or 1)


def shipped_prices(
    job: Job, traffic: Sequence[GroupTraffic], shipped: ShippedFolder
) -> dict[GroupCall, Baseline]:
    """The time of each call that selects a shipped file when no bundle is loaded."""
    uncut = [CarriedFile(file, 0, file.min_bytes, file.max_bytes) for file in shipped.files]
    prices = {}
    for group in traffic:
        for call in group.counts:
            if _runs_as_shipped(job, group, call) and (own := selected(uncut, group, call)):
                name = f"the files that {job.target} ships"
                prices[call] = Baseline(own.time_us, name, own.calibration != UNCALIBRATED)
    return prices


def selected(
    parts: Sequence[CarriedFile], group: GroupTraffic, call: GroupCall
) -> Selection | None:
    """The carried file that the call selects, if it selects one.

    The time is that of the slowest group. If the runtime's order of files is not known, the fastest
    file that matches is taken.
    """
    matches = [part for part in parts if _matches(part, group, call)]
    if matches and matches[0].file.executable.target.has_file_order:
        del matches[1:]
    return min((_selection(part, group, call) for part in matches), default=None)


def without_unsafe_sizes(
    job: Job, traffic: Sequence[GroupTraffic], parts: Sequence[CarriedFile], only_stream: str | None
) -> list[CarriedFile]:
    """Cuts out of the files' ranges the sizes of planned calls that must not select them.

    A bundle turns files on for every group, even those for which the runtime leaves them off. If
    `only_stream` is given, no other stream may run a file.
    """
    for group in traffic:
        for call in group.counts:
            may_run = only_stream in (None, stream_of(job, call))
            may_run = may_run and _runs_as_shipped(job, group, call)
            if not may_run and not why_never_selects(job, call):
                parts = [piece for part in parts for piece in _around(part, group, call)]
    return list(parts)


def _runs_as_shipped(job: Job, group: GroupTraffic, call: GroupCall) -> bool:
    has_whole_nodes = all(fills_nodes(job, part.topology) for part in group.parts)
    return has_whole_nodes and not why_ineligible(job, call)


def _matches(part: CarriedFile, group: GroupTraffic, call: GroupCall) -> bool:
    file = part.file
    if (file.collective, file.ranks) != (call.collective, group.ranks):
        return False
    sizes = file.selected_span(PRECISIONS[call.precision], part.min_bytes, part.max_bytes)
    return call.inplace in file.placements and call.size in sizes


def _selection(part: CarriedFile, group: GroupTraffic, call: GroupCall) -> Selection:
    simulators = [Simulator(part.file.executable, way.topology) for way in group.parts]
    weakest = max((each.model.calibration for each in simulators), key=STATUSES.index)
    return Selection(max(each.time(call.size) for each in simulators), part.path, weakest)


def _around(part: CarriedFile, group: GroupTraffic, call: GroupCall) -> Iterator[CarriedFile]:
    """The part, or if the call could select it, the pieces of its range on each side."""
    possible = call.sizes
    overlaps = possible[0] <= part.max_bytes and part.min_bytes <= possible[-1]
    is_alike = (part.file.collective, part.file.ranks) == (call.collective, group.ranks)
    could_select = overlaps and is_alike and call.inplace in part.file.placements
    if not (could_select if len(possible) > 1 else _matches(part, group, call)):
        yield part
        return
    below = part._replace(max_bytes=possible[0] - 1)
    for piece in below, part._replace(min_bytes=possible[-1] + 1):
        if part.file.selected_span(1, piece.min_bytes, piece.max_bytes):
            yield piece
