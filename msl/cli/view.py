"""`mslc view`: schedules on one HTML page."""

import argparse
import os

from msl.cli.options import (
    EPILOG,
    FILE_HELP,
    add_machine,
    add_target,
    command_parser,
    machine,
    machines_in,
    output_name,
    parse_with_algorithm,
    positive_size,
    protect_inputs,
    sizes,
)
from msl.cli.output import note, prints_to_stderr, warn, write_result
from msl.diagnostics import plural, spans
from msl.loader.sources import Loaded
from msl.simulator.predict import load_all
from msl.viewer.excerpt import absent_ranks, parse_ranks, shown_ranks
from msl.viewer.page import page_of


def main(arguments: list[str]) -> int:
    options, theirs = _parse(arguments)
    # Resolved now, as a script may change directory.
    output = None if options.output == "-" else os.path.abspath(options.output)
    topology = machine(options) if options.topology else None
    with prints_to_stderr():
        files = load_all(options.files, options.target, theirs, topology)
    page = page_of(files, options.show, topology, options.size, options.sizes)
    write_result(page.html, output)
    for loaded in files:
        warn([*loaded.diagnostics(topology), *absent_ranks(loaded, options.show)], options.quiet)
        note(_note(loaded, options.show), options.quiet)
    return 0


def _note(loaded: Loaded, wanted: list[int] | None) -> str:
    ranks, count = shown_ranks(loaded, wanted), loaded.schedule.ranks
    part = f"ranks {spans(ranks)} of {count} (--show picks others)"
    words = f"drew {loaded.name}: {plural(count, 'rank') if len(ranks) == count else part}"
    codes = ", ".join(dict.fromkeys(fault.code for fault in loaded.faults))
    faults = f", with {plural(len(loaded.faults), 'fault')} on {loaded.target.name}: {codes}"
    return words + faults if codes else words


def _ranks(text: str) -> list[int]:
    try:
        return parse_ranks(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _parser() -> argparse.ArgumentParser:
    parser = command_parser("view", usage="mslc view FILE... [THEIR ARGS] [options] -o PAGE")
    parser.epilog = f"{EPILOG} Faults are drawn, and the exit status is 0 all the same."
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help=FILE_HELP)
    words = "the HTML file; - is standard output"
    add("-o", "--output", type=output_name, metavar="PAGE", required=True, help=words)
    add_target(parser)
    add("--show", type=_ranks, metavar="RANKS", help="such as 0-3,8 (default: all, or a few)")
    add_machine(parser, required=False)
    add("--size", type=positive_size, help="the call to draw in time (default: about 1MiB)")
    add("--sizes", type=sizes, metavar="S,S,...", help="the sizes in the chart")
    return parser


def _parse(arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = _parser()
    options, theirs = parse_with_algorithm(parser, arguments)
    if options.nodes and not options.topology:
        theirs += ["--nodes", str(options.nodes)]
    if (options.size or options.sizes) and not options.topology:
        parser.error("--size and --sizes are for predictions, which need --topology")
    protect_inputs(parser, options.output, [*options.files, options.topology, *machines_in(theirs)])
    return options, theirs
