"""`mslc synth`: from a collective and a machine to a verified XML file or plan."""

import argparse
import errno
import os
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from msl.backends.registry import backend_of
from msl.cli import options as shared
from msl.cli.output import note, output_warnings, show, show_json, warn, write_result
from msl.cli.synth_speed import TimedFile, faster_files, speed_lines, timed_file
from msl.diagnostics import Diagnostic, MslError, warning
from msl.ir.collectives import COLLECTIVES
from msl.ir.trace import PROTOCOLS
from msl.lang import Program
from msl.lang.program import trace_of
from msl.loader.flags import count
from msl.pipeline import Compiled, compile_trace, executable_of
from msl.support.console import table_text
from msl.synthesis import Frontier, Synthesized, frontier, synthesize
from msl.synthesis.arguments import (
    COPIES_OF,
    METHODS,
    checked_counts,
    checked_method,
    checked_root,
)
from msl.topology import Topology
from msl.topology.physical import MachineTopology

_OUT_OF_TIME = warning("time-limit", "the time limit ended the search, so this is the best so far")
_NOT_PROVED = "the solver left some questions open, so better points may exist"


class _File(NamedTuple):
    """The file to write. `timed` is its prediction, and `best` that with the best instances."""

    compiled: Compiled
    instances: int
    timed: TimedFile | None = None
    best: TimedFile | None = None


def main(arguments: list[str]) -> int:
    parser = _parser()
    options = _parse(parser, arguments)
    topology = shared.machine(options)
    _check_before_search(parser, options, topology)
    common: dict[str, Any] = {
        "chunks": options.chunks,
        "steps": options.steps,
        "root": options.root,
        "time_limit": options.time_limit,
        "pcie": options.pcie,
        "progress": not options.quiet,
    }
    if options.frontier:
        _deliver_frontier(frontier(options.collective, topology, **common), options)
        return 0
    common |= {"method": options.method, "rounds": options.rounds, "seed": options.seed}
    _deliver(synthesize(options.collective, topology, target=options.target, **common), options)
    return 0


def _check_before_search(
    parser: argparse.ArgumentParser, options: argparse.Namespace, topology: Topology
) -> None:
    """Reports now the errors that would otherwise come after a long search."""
    name = options.collective
    try:
        checked_method(name, options.method, bool(options.steps or options.rounds))
        checked_counts(name, topology.ranks, options.chunks, options.steps, options.rounds)
        checked_root(name, options.root)
    except MslError as error:
        if error.code != "bad-argument":
            raise
        parser.error("; ".join([error.diagnostics[0].message, *error.diagnostics[0].details]))
    collective = COLLECTIVES[name](topology.ranks)
    empty = Program(name, topology, collective, options.instances or 1, options.protocol or "LL")
    trace = trace_of(empty, check_result=False)
    backend_of(options.target).check_early(trace, shared.runtime_options(options))
    if options.output:
        _check_output(options.output, is_folder=options.frontier)


def _check_output(path: str, is_folder: bool) -> None:
    if os.path.exists(path) and os.path.isdir(path) != is_folder:
        number = errno.ENOTDIR if is_folder else errno.EISDIR
        raise OSError(number, os.strerror(number), path)
    if not is_folder and not os.path.isdir(os.path.dirname(path) or os.curdir):
        raise OSError(errno.ENOENT, os.strerror(errno.ENOENT), path)


def _odd_chunks(result: Synthesized) -> Iterator[Diagnostic]:
    """Warns that the runtime silently skips the file for counts that are powers of two."""
    if result.chunks.bit_count() > 1:
        remedy = "--chunks with a power of two serves those, at some cost in bandwidth"
        if result.collective == "allreduce" and result.topology.ranks.bit_count() > 1:
            remedy = f"pad the buffer to a multiple of {result.chunks} elements"
        message = f"with {result.chunks} chunks, a file serves no count that is a power of two"
        yield warning("odd-chunks", message, None, remedy)


def _compile(result: Synthesized, options: argparse.Namespace, instances: int) -> Compiled:
    program = result.program(
        protocol=options.protocol, instances=instances, inplace=options.inplace
    )
    wanted = shared.runtime_options(options)._replace(
        min_bytes=options.min_bytes or 0,
        max_bytes=options.max_bytes,
        one_placement=options.one_placement,
    )
    return compile_trace(trace_of(program), wanted)


def _file(result: Synthesized, options: argparse.Namespace) -> _File:
    """Compiles the result. Instances multiply the chunks, so any count given leaves them alone."""
    instances = options.instances or 1
    compiled = _compile(result, options, instances)
    counts = options.instances, options.chunks, options.steps, options.rounds
    is_machine = isinstance(result.topology, MachineTopology)
    chooses = is_machine and not any(counts) and not options.frontier
    is_reported = options.json or not options.quiet
    timed = timed_file(result, compiled, instances) if chooses or is_reported else None
    if timed is None or result.timed_out:
        return _File(compiled, instances, timed, timed)
    files = [timed, *faster_files(result, timed, partial(_compile, result, options))]
    if chooses:  # a plan's instances can cost it its largest sizes
        timed = [file for file in files if file.max_bytes == timed.max_bytes][-1]
    return _File(timed.compiled, timed.instances, timed, files[-1])


def _deliver(result: Synthesized, options: argparse.Namespace) -> None:
    file = _file(result, options)
    compiled = file.compiled
    if result.timed_out:
        warn([_OUT_OF_TIME])
    warn(compiled.warnings)
    if options.chunks is None:
        warn(_odd_chunks(result))
    if options.output or not options.json:
        warn(output_warnings(options.output, options.target))
        write_result(executable_of(compiled).text_parts(), options.output)
    if options.json:
        show_json(_report(result, file, options.output))
    note("\n  ".join([str(result), *speed_lines(result, file.timed, file.best)]), options.quiet)
    if options.output or not options.json:
        note(executable_of(compiled).note(options.output), options.quiet)


def _deliver_frontier(found: Frontier, options: argparse.Namespace) -> None:
    files = [_file(point, options) for point in found.points]
    if found.timed_out or not found.proved:
        warn([_OUT_OF_TIME if found.timed_out else warning("not-proved", _NOT_PROVED)])
    if options.output:
        warn(dict.fromkeys(problem for each in files for problem in each.compiled.warnings))
        warn(problem for point in found.points for problem in _odd_chunks(point))
        os.makedirs(options.output, exist_ok=True)
    reports = []
    for point, each in zip(found.points, files, strict=True):
        name = f"{point.collective}_c{point.chunks}_s{point.steps}_r{point.rounds}"
        name += backend_of(options.target).suffix
        path = os.path.join(options.output, name) if options.output else None
        if path:
            write_result(each.compiled.text, path)
        reports.append(_report(point, each, path))
    if options.json:
        show_json(found._asdict() | {"points": reports})
        return
    file_title = "file" if options.output else ""
    rows = [["chunks", "steps", "rounds", "GB/s by link load", "gap", file_title]]
    for point, report in zip(found.points, reports, strict=True):
        counts = map(str, (point.chunks, point.steps, point.rounds))
        rows.append([*counts, f"{point.algbw:.5g}", f"{point.gap:.1%}", report["file"] or ""])
    show(table_text(rows, ">>>>><"))
    bound = str(found.points[0].bound).splitlines()[0]
    note(bound, options.quiet)
    speed = speed_lines(found.points[-1], files[-1].timed, files[-1].best)
    note("\n  ".join(["of the last point:", *speed]), options.quiet)


def _report(result: Synthesized, file: _File, path: str | None) -> dict[str, Any]:
    facts = {
        "target": file.compiled.target,
        "protocol": executable_of(file.compiled).resources.protocol,
        "file": path,
        "instances": file.instances,
        "predicted": file.timed.as_json() if file.timed else None,
    }
    return result.as_json() | facts


def _parser() -> argparse.ArgumentParser:
    parser = shared.command_parser("synth")
    parser.epilog = shared.SIZES_HELP
    add = parser.add_argument
    add("collective", type=shared.collective, metavar="COLLECTIVE", help=", ".join(COPIES_OF))
    shared.add_machine(parser)
    shared.add_target(parser, "msccl", remark=shared.FORMAT_REMARK)
    words = "write here instead of to standard output; with --frontier, a folder"
    add("-o", "--output", type=shared.output_path, metavar="FILE", help=words)
    shared.add_json(parser)

    add = parser.add_argument_group("the search").add_argument
    add(
        "--method", choices=METHODS, help="default: exact with --steps or --rounds, else by machine"
    )
    add("--chunks", type=count, metavar="C", help="for each source; of an allreduce, in all")
    add("--steps", type=count, metavar="S", help="the maximum number of steps")
    add("--rounds", type=count, metavar="R", help="the maximum number of rounds, over all steps")
    add("--frontier", action="store_true", help="list every best trade of steps for bandwidth")
    add("--root", type=int, default=0, metavar="RANK", help="of broadcast and reduce (default: 0)")
    add("--pcie", action="store_true", help="also use PCIe in nodes that have faster links")
    add("--time-limit", type=shared.seconds, metavar="SECONDS", help="then take the best so far")
    add(
        "--seed",
        type=shared.seed,
        default=0,
        metavar="N",
        help="for the greedy method (default: 0)",
    )

    add = parser.add_argument_group("the file").add_argument
    words = "default: Simple, or LL128 where that could hang"
    add("--protocol", choices=PROTOCOLS, type=shared.protocol, help=words)
    words = "parallel copies (default: by predicted time; 1 with --chunks, --steps or --rounds)"
    add("--instances", type=count, metavar="N", help=words)
    add(
        "--inplace", action=argparse.BooleanOptionalAction, help="default: yes, except for alltoall"
    )
    add("--one-placement", action="store_true", help="do not also serve in-place calls")
    shared.add_size_range(add, "128MiB")
    shared.add_runtime_conditions(add)
    shared.add_plan_options(add)
    return parser


def _parse(parser: argparse.ArgumentParser, arguments: list[str]) -> argparse.Namespace:
    options = parser.parse_args(arguments)
    if options.collective not in COPIES_OF:
        parser.error(f"{options.collective} is not synthesized; use {', '.join(COPIES_OF)}")
    shared.check_size_range(parser, options)
    if options.output and not options.frontier:
        try:
            shared.output_name(options.output)
        except argparse.ArgumentTypeError as error:
            parser.error(str(error))
    shared.protect_inputs(parser, options.output, [options.topology])
    if options.frontier and (options.rounds or options.method not in (None, "exact")):
        parser.error("--frontier uses the exact method, and finds the rounds itself")
    if options.output == "-":
        if options.json or options.frontier:
            parser.error("standard output holds the report, so -o must name a file or a folder")
        options.output = None
    return options
