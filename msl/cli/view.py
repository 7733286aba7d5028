"""`mslc view`: schedules on one HTML page."""

import argparse
import os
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
    add_machine,
    add_target,
    command_parser,
    output_name,
    positive_size,
    protect_inputs,
    sizes,
)
from msl.cli.output import note, warn, write_result
from msl.diagnostics import plural, spans
from msl.simulator.predict import load_all
from msl.viewer.excerpt import Excerpt
from msl.viewer.page import excerpts_of, page_of
from msl.viewer.ranks import parse_ranks


def main(arguments: list[str]) -> int:
    options, algorithm_arguments = _parse(arguments)
    # Resolved now, as a script may change directory.
    output = None if options.output == "-" else os.path.abspath(options.output)
    files, topology = load_on_machine(
        options, partial(load_all, options.files, options.target, algorithm_arguments)
    )
    excerpts = excerpts_of(files, options.show, topology)
    write_result(page_of(excerpts, topology, options.size, options.sizes).html, output)
    for excerpt in excerpts:
        warn([*excerpt.executable.diagnostics(topology), *excerpt.warnings], options.quiet)
        note(_summary(excerpt), options.quiet)
    return 0


def _summary(excerpt: Excerpt) -> str:
    executable, count = excerpt.executable, excerpt.executable.signature.ranks
    shown = plural(count, "rank")
    if len(excerpt.ranks) < count:
        shown = f"ranks {spans(excerpt.ranks)} of {count} (--show picks others)"
    words = f"drew {executable.name}: {shown}"
    if not (faults := executable.faults):
        return words
    codes = ", ".join(dict.fromkeys(fault.code for fault in faults))
    return f"{words}, with {plural(len(faults), 'fault')} on {executable.target.name}: {codes}"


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
    add_ranks(parser)
    add("--size", type=positive_size, help="the call to draw in time (default: about 1MiB)")
    add("--sizes", type=sizes, metavar="S,S,...", help="the sizes in the chart")
    return parser


def _parse(arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = _parser()
    options, algorithm_arguments = parse_with_algorithm(parser, arguments)
    if options.nodes and not options.topology:
        algorithm_arguments += ["--nodes", str(options.nodes)]
    if (options.size or options.sizes) and not options.topology:
        parser.error("--size and --sizes are for predictions, which need --topology")
    protect_inputs(
        parser,
        options.output,
        [*options.files, options.topology, *machines_in(algorithm_arguments)],
    )
    return options, algorithm_arguments
