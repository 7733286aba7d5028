"""`mslc view`: schedules on one HTML page."""

import argparse
import os
import sys
from itertools import takewhile

from msl.cli.options import (
    add_machine,
    add_target,
    command_parser,
    machine,
    positive_size,
    protect_inputs,
    sizes,
)
from msl.cli.output import prints_to_stderr, warn, write_result
from msl.diagnostics import plural, spans
from msl.sources import Loaded
from msl.viewer.page import load_all, page_of
from msl.viewer.ranks import parse_ranks, shown_ranks
from msl.xml.source import is_schedule


def main(arguments: list[str]) -> int:
    options, sources, theirs = _parse(arguments)
    # Resolved now, as a script may change directory.
    output = None if options.output == "-" else os.path.abspath(options.output)
    topology = machine(options) if options.topology else None
    with prints_to_stderr():
        files = load_all(sources, options.target, theirs, topology)
    page = page_of(files, options.show, topology, options.size, options.sizes)
    write_result(page.html, output)
    for loaded in files:
        warn(loaded.warnings, options.quiet)
        if not options.quiet:
            print(f"mslc: note: {_note(loaded, options.show)}", file=sys.stderr)
    return 0


def _note(loaded: Loaded, wanted: list[int] | None) -> str:
    ranks, count = shown_ranks(loaded, wanted), loaded.schedule.ranks
    part = f"ranks {spans(ranks)} of {count} (--show picks others)"
    words = f"drew {loaded.name}: {plural(count, 'rank') if len(ranks) == count else part}"
    codes = ", ".join(dict.fromkeys(fault.code for fault in loaded.faults))
    faults = f", with {plural(len(loaded.faults), 'fault')} on {loaded.target.name}: {codes}"
    return words + faults * bool(codes)


def _ranks(text: str) -> list[int]:
    try:
        return parse_ranks(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _parser() -> argparse.ArgumentParser:
    usage = "mslc view FILE... [THEIR ARGS] [options] -o PAGE [-- THEIR ARGS]"
    parser = command_parser("view", usage=usage)
    parser.epilog = (
        "FILE is XML, a Python script or a name from `mslc list`. Arguments that are not listed "
        "here, and all after --, go to each script and library algorithm. One that takes a "
        "topology gets --topology. Faults are drawn, and the exit status is 0 all the same."
    )
    add = parser.add_argument
    add("-o", "--output", metavar="PAGE", required=True, help="the HTML file; - is standard output")
    add_target(parser, writes=False)
    add("--show", type=_ranks, metavar="RANKS", help="such as 0-3,8 (default: all, or a few)")
    add_machine(parser, required=False)
    add("--size", type=positive_size, help="the call to draw in time (default: about 1MiB)")
    add("--sizes", type=sizes, metavar="S,S,...", help="the sizes in the chart")
    return parser


def _parse(arguments: list[str]) -> tuple[argparse.Namespace, list[str], list[str]]:
    """mslc's options, the files, and the arguments of those that are programs."""
    parser = _parser()
    before = list(takewhile(lambda word: word != "--", arguments))
    own, rest = _own_and_rest(parser, before)
    options = parser.parse_args(own)
    sources = list(takewhile(lambda word: word == "-" or not word.startswith("-"), rest))
    theirs = rest[len(sources) :] + arguments[len(before) + 1 :]
    if not sources:
        parser.error(f"unknown option {rest[0]}, before FILE" if rest else "FILE is required")
    if options.nodes and not options.topology:
        theirs += ["--nodes", str(options.nodes)]
    if theirs and all(map(is_schedule, sources)):
        parser.error(f"XML takes no arguments, but got {' '.join(theirs)}")
    if (options.size or options.sizes) and not options.topology:
        parser.error("--size and --sizes are for predictions, which need --topology")
    protect_inputs(parser, options.output, [*sources, options.topology])
    return options, sources, theirs


def _own_and_rest(parser: argparse.ArgumentParser, words: list[str]) -> tuple[list[str], list[str]]:
    """Sorted here because argparse would take a script's `-ordered` for `-o rdered`."""
    valued = [
        flag for action in parser._actions if action.nargs != 0 for flag in action.option_strings
    ]
    is_own = [word.partition("=")[0] in parser._option_string_actions for word in words]
    for place, word in enumerate(words[:-1]):
        is_own[place + 1] |= word in valued
    pairs = list(zip(words, is_own, strict=True))
    return [word for word, own in pairs if own], [word for word, own in pairs if not own]
