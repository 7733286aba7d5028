"""`calibrate`: reads logs, sorts their runs, fits the machine to them, and writes its file."""

import os
from collections.abc import Iterator, Sequence
from math import ceil

from msl.calibration.bundles import Bundle
from msl.calibration.collectives import name_collectives, stock_collective
from msl.calibration.failures import with_failures
from msl.calibration.logs import read_log
from msl.calibration.placing import PlacedRun, Placer, with_timings
from msl.calibration.programs import fit_bundle
from msl.calibration.results import Calibrated, Outcome, size_list
from msl.calibration.runs import Run
from msl.calibration.stock import fit_stock
from msl.diagnostics import Diagnostic, bad_call, plural, spans, warning
from msl.support.arguments import as_path, public_call
from msl.support.inputs import read_text
from msl.support.outputs import check_output, release_input, write_whole
from msl.support.units import checked_integer, format_size
from msl.topology.load import MachineLike, as_topology
from msl.topology.machine import ERROR_CODE
from msl.topology.machine_file import read_machine_file
from msl.topology.physical import MachineTopology
from msl.topology.timings_file import STOCK_COLLECTIVES
from msl.topology.writing import machine_file_text
from msl.tuner.confirm import LOGS, SIDES

PathLike = str | os.PathLike[str]


@public_call
def calibrate(
    logs: PathLike | Sequence[PathLike],
    topology: MachineLike,
    output: PathLike | None = None,
    *,
    nodes: int | None = None,
    ranks: int | None = None,
    collective: str | None = None,
    bundle: PathLike | None = None,
    stock: PathLike | Sequence[PathLike] = (),
    progress: bool = False,
) -> Calibrated:
    """Fits a machine to benchmark logs, and writes its file to `output` if that is given.

    The options are those of `mslc calibrate`. If this raises, nothing is written.
    """
    node = _as_machine(topology)
    whole = node if nodes is None else node.joined(nodes)
    assert isinstance(whole, MachineTopology)
    if output is not None:
        _check_destination(as_path(output, "output"), node)
    given = None if collective is None else _collective(collective)
    opened = None if bundle is None else Bundle(_paths(bundle, "bundle")[0], whole)
    stock_paths = _paths(stock, "stock")
    paths = _paths(logs, "logs") or _logs_of(opened)
    if not (paths or stock_paths):
        raise bad_call("bad-argument", "name at least one log")

    found: list[Diagnostic] = []
    declared = _read_all(stock_paths, found)
    others = _read_all([path for path in paths if path not in stock_paths], found)
    failed = [run for run in others if run.has_failed]
    declared, others = ([run for run in each if run.rows] for each in (declared, others))
    runs = declared + others
    is_stock = [_is_stock(run, True, opened) for run in declared]
    is_stock += (_is_stock(run, False, opened) for run in others)
    placed = _placed(runs, whole, _expected_ranks(whole, ranks, opened), given, opened, found)
    sides = {id(run): side for run, side in zip(runs, is_stock, strict=True)}
    of_stock = [each for each in placed if sides[id(each.run)]]
    of_bundle = [each for each in placed if not sides[id(each.run)]]
    if not of_stock:
        _check_unmixed(of_bundle)
    for each in of_stock:
        found += _wrong_results(each.run)
        found += _doubts_of_library(each.run)

    timings, fits = fit_stock(whole, of_stock, found)
    outcomes: list[Outcome] = []
    if opened and of_bundle:
        timings, more, outcomes = fit_bundle(whole, timings, opened, of_bundle, found, progress)
        fits += more
        timings = with_failures(timings, opened, failed, of_stock, outcomes, found)
    elif opened:
        found.append(warning("run-left-out", f"no log is of {opened.name}, so it is not compared"))
    text = machine_file_text(with_timings(node, timings))
    if output is not None:
        write_whole(os.fspath(output), text)
    fitted = with_timings(whole, timings)
    said = tuple(each._replace(quotes_source=False) for each in dict.fromkeys(found))
    return Calibrated(fitted, text, tuple(fits), tuple(outcomes), said, tuple(runs))


def _as_machine(given: MachineLike) -> MachineTopology:
    topology = as_topology(given)
    if isinstance(topology, MachineTopology):
        return topology
    text = machine_file_text(topology)
    return MachineTopology(read_machine_file(text, topology.name, topology.name))


def _check_destination(path: str, machine: MachineTopology) -> None:
    """The machine's own file may be replaced if it is as msl writes it, since nothing is lost."""
    files = [each for each in (path, machine.file) if each and os.path.isfile(each)]
    if len(files) == 2 and os.path.samefile(*files):
        if read_text(path, "a machine file", ERROR_CODE) != machine_file_text(machine):
            problem = f"the output would replace {path}, and lose its comments and its layout"
            raise bad_call("in-the-way", problem, "name another file")
        release_input(path)
    check_output(path)


def _collective(name: object) -> str:
    if not (isinstance(name, str) and (collective := stock_collective(name))):
        raise bad_call("bad-argument", f"{name!r} is none of {', '.join(STOCK_COLLECTIVES)}")
    return collective


def _paths(given: object, what: str) -> list[str]:
    paths = [given] if isinstance(given, str | os.PathLike) else given
    if not isinstance(paths, Sequence) or not all(isinstance(p, str | os.PathLike) for p in paths):
        raise bad_call("bad-argument", f"{what} must be given by path, not as {given!r}")
    return list(dict.fromkeys(map(os.fspath, paths)))


def _logs_of(bundle: Bundle | None) -> list[str]:
    """The logs that a bundle's confirm.sh has left in its folder."""
    paths = [os.path.join(bundle.name, LOGS, f"{side}.log") for side in SIDES] if bundle else []
    existing = [path for path in paths if os.path.exists(path)]
    if bundle and not existing:
        problem = f"{bundle.name} has no logs of its own"
        raise bad_call("no-input", problem, "run its confirm.sh, or name the logs")
    return existing


def _read_all(paths: Sequence[str], found: list[Diagnostic]) -> list[Run]:
    runs = [run for path in paths for run in read_log(path)]
    for run in runs:
        if run.is_host_time:
            problem = "this run gives the host's time to launch a call, not the time of the call"
            raise run.error(problem, "measure without -C")
        found += _remarks(run)
    return runs


def _remarks(run: Run) -> Iterator[Diagnostic]:
    if run.broken_lines:
        lines = spans(run.broken_lines)
        message = f"a part of a row is left out, as the rest is missing (line {lines})"
        yield warning("broken-row", message, run.site._replace(line=run.broken_lines[0]))
    odd = [r.size for r in run.rows if r.size and not all(map(r.is_usable, r.timings.values()))]
    if odd:
        message = f"at {size_list(odd)} a size or a time is out of range, and is left out"
        yield warning("broken-row", message, run.site)
    if run.has_failed:
        last = f" after {format_size(run.rows[-1].size)}" if run.rows else ""
        yield warning("run-failed", f"this run failed{last}; its output may say why", run.site)
    elif not run.rows:
        yield warning("run-left-out", "this run has no times, so it may have failed", run.site)
    if run.aggregated_calls > 1:
        message = f"this run grouped {run.aggregated_calls} calls, so a lone call takes longer"
        yield warning("doubtful-log", message, run.site, "measure without -m")
    if run.is_blocking:
        message = "this run waited for each call, so small sizes take longer than in a job"
        yield warning("doubtful-log", message, run.site, "measure without -z")
    if run.gpus_per_thread > 1:
        message = f"one thread drove {run.gpus_per_thread} GPUs, so small sizes show the host"
        remedy = "measure with a process for each GPU, as frameworks run"
        yield warning("doubtful-log", message, run.site, remedy)


def _wrong_results(run: Run) -> Iterator[Diagnostic]:
    rows = [row for row in run.rows if any(map(run.is_wrong, row.timings.values()))]
    if rows:
        sizes = size_list([row.size for row in rows])
        message = f"#wrong is not zero at {sizes}: the library gave wrong results"
        site = run.site._replace(line=rows[0].line)
        yield warning("wrong-result", message, site, "those times are left out")
    elif run.has_failed_check:
        yield warning("wrong-result", "this run reports values out of bounds", run.site)


def _doubts_of_library(run: Run) -> Iterator[Diagnostic]:
    if run.confirmation and "MSCCL" in (run.library or ""):
        message = "the stock side ran on a build of MSCCL, which may be slower than your jobs' NCCL"
        remedy = "name that build only in MSL_LIBRARY, and not in LD_LIBRARY_PATH"
        yield warning("doubtful-log", message, run.site, remedy)


def _is_stock(run: Run, is_declared: bool, bundle: Bundle | None) -> bool:
    """Whether the run timed the stock library. `is_declared` says that the user has said so."""
    mark = run.confirmation
    if run.is_executor_test or (mark and not mark.is_stock):
        if is_declared or not bundle:
            problem = "this run timed a file, and not the stock library"
            raise run.error(problem, "name its bundle with --bundle, and the log without --stock")
        if mark and bundle.id not in (None, mark.bundle_id):
            problem = f"this run timed another bundle than the one that is in {bundle.name} now"
            raise run.error(problem, "run its confirm.sh again")
        return False
    if is_declared or mark:
        return True
    if run.may_run_files and not bundle:
        problem = "this run used MSCCL, so it may have timed a file and not the stock library"
        raise run.error(problem, "name the files with --bundle, or if none was loaded, use --stock")
    return not bundle or bundle.holds_plans


def _expected_ranks(whole: MachineTopology, ranks: int | None, bundle: Bundle | None) -> list[int]:
    if ranks is not None:
        if checked_integer(ranks, "ranks", minimum=2) > whole.ranks:
            raise bad_call("bad-argument", f"{whole.name} has {whole.ranks} ranks, not {ranks}")
        return [ranks]
    counts = {file.ranks for file in bundle.files} if bundle else {whole.ranks}
    if bundle and min(counts) > whole.ranks:
        problem = f"{bundle.name} is for {min(counts)} ranks, but {whole.name} has {whole.ranks}"
        needed = plural(ceil(min(counts) / whole.machine.gpus), "node")
        raise bad_call("wrong-machine", problem, f"it needs {needed}; give them with --nodes")
    return sorted(counts)


def _placed(
    runs: Sequence[Run],
    whole: MachineTopology,
    expected: list[int],
    given: str | None,
    bundle: Bundle | None,
    found: list[Diagnostic],
) -> list[PlacedRun]:
    of_suite = [run for run in runs if not run.is_executor_test]
    named = list(name_collectives(of_suite, given, found))
    if bundle:
        named += ((run, bundle.plan_collective(run, given)) for run in runs if run.is_executor_test)
    if not named:
        raise runs[0].error("this log has no collective that msl times")
    placer = Placer(whole, expected, found)
    placed = [placer.place(run, collective) for run, collective in named]
    placer.check_expected()
    return placed


def _check_unmixed(runs: Sequence[PlacedRun]) -> None:
    """Of two logs of the same calls, with no stock log named, one is likely to be that."""
    seen: dict[tuple[str, int, int], str] = {}
    for run, collective, topology in runs:
        for row in () if run.confirmation or run.is_executor_test else run.rows:
            other = seen.setdefault((collective, topology.ranks, row.size), run.site.file)
            if other != run.site.file:
                problem = f"this log and {other} time the same calls, and neither says with what"
                remedy = "give the stock library's with --stock, or join repeated runs in one file"
                raise run.error(problem, remedy)
