"""Finds the files at which runs of confirm.sh died, so that the tuner leaves them out."""

import re
from collections.abc import Iterator, Sequence

from msl.calibration.bundles import Bundle
from msl.calibration.collectives import stock_collective
from msl.calibration.placing import PlacedRun
from msl.calibration.programs import measured_file
from msl.calibration.results import Outcome
from msl.calibration.runs import Run
from msl.diagnostics import Diagnostic
from msl.support.units import format_size
from msl.topology.timings import Timings
from msl.tuner.calls import IN_PLACE

DROPPED = "file-dropped"

_SUITE_COMMAND = re.compile(r"-np (\d{1,9}) .*?(\w+_perf) -b (\d{1,18}) -e (\d{1,18})")


def with_failures(
    timings: Timings,
    bundle: Bundle,
    failed: Sequence[Run],
    of_stock: Sequence[PlacedRun],
    outcomes: Sequence[Outcome],
    found: list[Diagnostic],
) -> Timings:
    """`timings` with an entry that has no times for each file that is to blame for a failed run.

    A call at which the stock library failed too, as for lack of memory, is not held against a file.
    """
    parts = {
        (collective, topology.ranks, row.size): topology
        for run, collective, topology in of_stock
        for row in run.rows
    }
    files = {file.path: file for file in bundle.files}
    entries = list(timings.measured)
    for run in failed:
        for call in _first_untimed(run, outcomes):
            if call.file and (part := parts.get((call.collective, call.ranks, call.bytes))):
                inplace = call.placement == IN_PLACE
                entries.append(measured_file(bundle, files[call.file], part, inplace, ()))
                message = (
                    f"{call.file} has no time at {format_size(call.bytes)}, so the tuner will not "
                    f"choose {call.algorithm} again"
                )
                found.append(Diagnostic(DROPPED, message, run.site, severity="note"))
    return timings._replace(measured=tuple(dict.fromkeys(entries)))


def _first_untimed(run: Run, outcomes: Sequence[Outcome]) -> Iterator[Outcome]:
    """The smallest calls that the run was to time and did not. It never came to larger ones."""
    if not run.confirmation or run.confirmation.is_stock:
        return
    command = run.commands[0]
    untimed = [call for call in outcomes if not call.measured_us and _is_timed_by(command, call)]
    smallest = min((call.bytes for call in untimed), default=0)
    yield from (call for call in untimed if call.bytes == smallest)


def _is_timed_by(command: str, call: Outcome) -> bool:
    if not (suite := _SUITE_COMMAND.search(command)):
        return f"{call.file} --size {call.bytes} " in command
    is_same_kind = (stock_collective(suite[2]), int(suite[1])) == (call.collective, call.ranks)
    return is_same_kind and int(suite[3]) <= call.bytes <= int(suite[4])
