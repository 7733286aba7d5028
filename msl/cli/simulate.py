"""`mslc simulate`: predicted times by size."""

import os

from msl.cli.options import (
    EPILOG,
    FILE_HELP,
    add_json,
    add_machine,
    add_target,
    command_parser,
    machine,
    machines_in,
    output_name,
    parse_with_algorithm,
    protect_inputs,
    sizes,
)
from msl.cli.output import prints_to_stderr, show, show_json, warn, write_result
from msl.diagnostics import Diagnostic
from msl.loader.flags import count
from msl.simulator.predict import (
    ELEMENT_BYTES,
    Simulator,
    checked_size,
    default_sizes,
    load_all,
    traced,
)
from msl.simulator.report import report_text

_TRACED_SIZE = 1 << 20


def main(arguments: list[str]) -> int:
    usage = "mslc simulate FILE... [THEIR ARGS] --topology MACHINE [options]"
    parser = command_parser("simulate", usage=usage)
    parser.epilog = f"{EPILOG} A call's size is a rank's larger buffer, as in nccl-tests."
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help=FILE_HELP)
    add_machine(parser)
    add_target(parser)
    add("--sizes", type=sizes, metavar="S,S,...", help="default: doubling from 1KiB to 1GiB")
    words = "decides which sizes divide into a file's chunks (default: 4)"
    add("--element-bytes", type=count, default=ELEMENT_BYTES, metavar="N", help=words)
    words = "write a timeline for Perfetto, of the last of --sizes or else of 1MiB"
    add("--trace", type=output_name, metavar="FILE", help=words)
    add("--bound", action="store_true", help="also print the cut that gives the lower bound")
    add_json(parser)
    options, theirs = parse_with_algorithm(parser, arguments)
    if options.trace == "-":
        parser.error("--trace needs a file, as the table goes to standard output")
    protect_inputs(parser, options.trace, [*options.files, options.topology, *machines_in(theirs)])

    topology = machine(options)
    # Resolved now, as a script may change directory.
    trace = options.trace and os.path.abspath(options.trace)
    with prints_to_stderr():
        files = load_all(options.files, options.target, theirs, topology)
    simulators = [Simulator(loaded, topology) for loaded in files]
    for simulator in simulators:
        warn(_doubts(simulator), options.quiet)
    chosen = list(
        map(checked_size, options.sizes or default_sizes(simulators, options.element_bytes))
    )
    columns = [[s.predict(size, options.element_bytes) for size in chosen] for s in simulators]
    if trace:
        write_result(traced(simulators, chosen[-1] if options.sizes else _TRACED_SIZE), trace)
    cuts = [str(s.bound) if options.bound and s.bound else None for s in simulators]
    if options.json:
        records = [
            each._asdict() | ({"bound": cut} if options.bound else {})
            for column, cut in zip(columns, cuts, strict=True)
            for each in column
        ]
        show_json(records)
    else:
        show("\n\n".join([report_text(simulators, columns), *dict.fromkeys(filter(None, cuts))]))
    return 0


def _doubts(simulator: Simulator) -> list[Diagnostic]:
    """A faulty file still gets a time, but not in silence."""
    loaded = simulator.loaded
    found = loaded.diagnostics(simulator.topology)
    warnings = [diagnostic for diagnostic in found if diagnostic.severity == "warning"]
    if not loaded.faults:
        return warnings
    message = f"the file is faulty on {loaded.target.name}: {loaded.faults[0].diagnostic.message}"
    advice = ("`mslc verify` lists its faults",)
    return [
        loaded.faults[0].diagnostic._replace(
            message=message, details=advice, notes=(), severity="warning"
        ),
        *warnings,
    ]
