"""`mslc simulate`: predicted times by size."""

import argparse
import os
from contextlib import chdir
from functools import partial

from msl.cli.arguments import (
    EPILOG,
    FILE_HELP,
    add_ranks,
    load_on_machine,
    machines_in,
    parse_with_algorithm,
)
from msl.cli.options import (
    add_json,
    add_machine,
    add_target,
    command_parser,
    output_name,
    protect_inputs,
    sizes,
)
from msl.cli.output import show, show_json, warn, write_result
from msl.diagnostics import Diagnostic
from msl.loader.flags import count
from msl.simulator.predict import (
    ELEMENT_BYTES,
    Simulator,
    checked_size,
    default_sizes,
    load_all,
    perfetto_trace,
)
from msl.simulator.report import report_text
from msl.support.csv_text import csv_text

_TRACED_SIZE = 1 << 20


def main(arguments: list[str]) -> int:
    parser = _parser()
    options, algorithm_arguments = parse_with_algorithm(parser, arguments, ["--csv"])
    inputs = [*options.files, options.topology, *machines_in(algorithm_arguments)]
    if options.trace == "-":
        parser.error("--trace needs a file, as the table goes to standard output")
    folder = os.getcwd()  # a script may change it
    trace_path = _checked_output(parser, options.trace, inputs)
    files, topology = load_on_machine(
        options, partial(load_all, options.files, options.target, algorithm_arguments), _add_csv
    )
    with chdir(folder):  # only now is it known whether --csv is the algorithm's
        csv_path = _checked_output(parser, options.csv, inputs)
    if csv_path == "-" and options.json:
        parser.error("--csv - and --json would both write to standard output")
    if csv_path and csv_path == trace_path:
        parser.error("--csv and --trace name the same file")
    assert topology
    simulators = [Simulator(executable, topology) for executable in files]
    for simulator in simulators:
        warn(_warnings(simulator), options.quiet)
    asked = options.sizes or default_sizes(simulators, options.element_bytes)
    chosen = [checked_size(size) for size in asked]
    predictions = [[s.predict(size, options.element_bytes) for size in chosen] for s in simulators]
    if trace_path:
        size = chosen[-1] if options.sizes else _TRACED_SIZE
        write_result(perfetto_trace(simulators, size), trace_path)
    cuts = [str(s.bound) if options.bound and s.bound else None for s in simulators]
    records = [
        each._asdict() | ({"bound": cut} if options.bound else {})
        for of_file, cut in zip(predictions, cuts, strict=True)
        for each in of_file
    ]
    if csv_path:
        write_result(csv_text(records), csv_path)
    if options.json:
        show_json(records)
    elif csv_path != "-":
        distinct_cuts = dict.fromkeys(cut for cut in cuts if cut)
        show("\n\n".join([report_text(simulators, predictions), *distinct_cuts]))
    return 0


def _checked_output(
    parser: argparse.ArgumentParser, path: str | None, inputs: list[str]
) -> str | None:
    protect_inputs(parser, path, inputs)
    return os.path.abspath(path) if path and path != "-" else path


def _parser() -> argparse.ArgumentParser:
    usage = "mslc simulate FILE... [THEIR ARGS] --topology MACHINE [options]"
    parser = command_parser("simulate", usage=usage)
    parser.epilog = f"{EPILOG} A call's size is a rank's larger buffer, as in nccl-tests."
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help=FILE_HELP)
    add_machine(parser)
    add_ranks(parser)
    add_target(parser)
    add("--sizes", type=sizes, metavar="S,S,...", help="default: doubling from 1KiB to 1GiB")
    words = "decides which sizes divide into a file's chunks (default: 4)"
    add("--element-bytes", type=count, default=ELEMENT_BYTES, metavar="N", help=words)
    words = "write a timeline for Perfetto, of the last of --sizes or else of 1MiB"
    add("--trace", type=output_name, metavar="FILE", help=words)
    add("--bound", action="store_true", help="also print the cut that gives the lower bound")
    add_json(parser)
    _add_csv(parser)
    return parser


def _add_csv(parser: argparse.ArgumentParser) -> None:
    words = "also write the predictions as CSV; with -, print that instead of the tables"
    parser.add_argument("--csv", type=output_name, metavar="FILE", help=words)


def _warnings(simulator: Simulator) -> list[Diagnostic]:
    """The file's warnings. A faulty file still gets a time, so its first fault is one of them."""
    executable = simulator.executable
    found = executable.diagnostics(simulator.topology)
    warnings = [diagnostic for diagnostic in found if diagnostic.severity == "warning"]
    if not executable.faults:
        return warnings
    fault = executable.faults[0].diagnostic
    as_warning = fault._replace(
        message=f"the file is faulty on {executable.target.name}: {fault.message}",
        details=("`mslc verify` lists its faults",),
        notes=(),
        severity="warning",
    )
    return [as_warning, *warnings]
