"""`mslc simulate`: predicted times by size."""

import json

from msl.cli.options import (
    add_json,
    add_machine,
    add_target,
    command_parser,
    machine,
    parse_with_algorithm,
    positive_size,
    protect_inputs,
    sizes,
)
from msl.cli.output import prints_to_stderr, show, warn, write_result
from msl.diagnostics import Diagnostic
from msl.simulator.model import ELEMENT_BYTES, Simulator
from msl.simulator.predictions import checked_size, simulator_for, traced
from msl.simulator.report import report_text

_TRACED_SIZE = 1 << 20


def main(arguments: list[str]) -> int:
    parser = command_parser("simulate")
    parser.epilog = (
        "Sizes are as nccl-tests prints them: the whole output of an allgather, and otherwise one "
        "rank's buffer. Arguments after -- go to each script or library algorithm."
    )
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help="XML, a script or a name from `mslc list`")
    add_machine(parser)
    add_target(parser, writes=False)
    add("--sizes", type=sizes, metavar="SIZE,...", help="default: doubling from 1KiB to 1GiB")
    words = "decides which sizes divide into a file's chunks (default: 4)"
    add("--element-bytes", type=positive_size, default=ELEMENT_BYTES, metavar="N", help=words)
    words = "write a timeline for Perfetto, of the last of --sizes or else of 1MiB"
    add("--trace", metavar="FILE", help=words)
    add("--bound", action="store_true", help="also print the cut that gives the lower bound")
    add_json(parser)
    options, theirs = parse_with_algorithm(parser, arguments)
    if options.trace == "-":
        parser.error("--trace needs a file, as the table goes to standard output")
    protect_inputs(parser, options.trace, [*options.files, options.topology])

    topology = machine(options)
    with prints_to_stderr():
        simulators = [
            simulator_for(file, topology, options.target, theirs) for file in options.files
        ]
    for simulator in simulators:
        warn(_doubts(simulator))
    defaults = {tuple(simulator.default_sizes()) for simulator in simulators}
    usual = list(*defaults) if len(defaults) == 1 else [1 << power for power in range(10, 31)]
    chosen = [checked_size(size) for size in options.sizes or usual]
    columns = [[s.predict(size, options.element_bytes) for size in chosen] for s in simulators]
    if options.trace:
        write_result(
            traced(simulators, chosen[-1] if options.sizes else _TRACED_SIZE), options.trace
        )
    if options.json:
        print(json.dumps([each._asdict() for column in columns for each in column], indent=2))
        return 0
    bounds = dict.fromkeys(str(s.bound) for s in simulators if options.bound and s.bound)
    show("\n\n".join([report_text(simulators, columns), *bounds]))
    return 0


def _doubts(simulator: Simulator) -> list[Diagnostic]:
    """A faulty file still gets a time, but not in silence."""
    loaded = simulator.loaded
    if not loaded.faults:
        return list(loaded.warnings)
    message = f"the file is faulty on {loaded.target.name}: {loaded.faults[0].diagnostic.message}"
    advice = ("`mslc verify` lists its faults",)
    return [
        loaded.faults[0].diagnostic._replace(
            message=message, details=advice, notes=(), severity="warning"
        )
    ]
