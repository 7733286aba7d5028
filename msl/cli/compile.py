"""`mslc compile`: a script, a library name or old XML to verified XML."""

import argparse
import os
from collections.abc import Callable
from contextvars import copy_context
from itertools import takewhile

from msl.backends.msccl.compiler.header import Request
from msl.cli.options import (
    SIZES_HELP,
    add_size_range,
    add_target,
    check_size_range,
    command_parser,
    machines_in,
    output_name,
    protect_inputs,
    sort_arguments,
)
from msl.cli.output import note, prints_to_stderr, warn, write_result
from msl.diagnostics import Diagnostic, Site, warning
from msl.lang.program import trace_of
from msl.loader.flags import YieldingFlags, count, yielding_flags
from msl.loader.scripts import load_program
from msl.pipeline import command_options, compile_trace, lift_file, make_request
from msl.support.inputs import is_schedule
from msl.support.outputs import is_compressed_name, release_input

_HELP = "-h", "--help"
_YIELDING = "--max-channels", "--keep-protocol"
"""After ALGO, these are the algorithm's if it has them. Every new flag must be listed here."""


def main(arguments: list[str]) -> int:
    options, source, theirs, offered = _parse(arguments)
    request = _request(options)
    # Resolved now, as the script may change directory.
    output = None if options.output in (None, "-") else os.path.abspath(options.output)
    check_result = not options.skip_result_check
    if is_schedule(source):
        if theirs or options.program:
            _parser().error(f"XML takes no arguments, but got {' '.join(theirs) or '--program'}")
        trace, request = lift_file(source, request, options.min_bytes, check_result)
    elif any(word in _HELP for word in takewhile(lambda word: word != "--", arguments)):
        load_program(source, theirs, options.program)  # exits, if the script has any help to give
        _parser().print_help()
        return 0
    else:
        with prints_to_stderr():
            script_context = copy_context()
            script_context.run(command_options.set, (request, check_result))
            script_context.run(yielding_flags.set, offered)
            with offered.offered_to_argparse():
                program = script_context.run(load_program, source, theirs, options.program)
            trace = trace_of(program, check_result)
        del program  # its symbolic buffers are as large as the verifier's
        warn(_taken_by_script(words[0], source) for words in offered.undecided)
        declined = [word for words in offered.declined for word in words]
        request = _request(_parser().parse_args(declined, options))

    if options.emit == "trace":
        _deliver(trace.warnings, "\n".join(trace.lines()) + "\n", output)
        return 0
    compiled = compile_trace(trace, request)
    if options.emit == "schedule":
        _deliver(compiled.warnings, "\n".join(compiled._schedule.lines()) + "\n", output)
        return 0
    if is_schedule(source):  # XML may be repaired in place
        release_input(source)
    _deliver((*compiled.warnings, *compression_warnings(output)), compiled.xml, output)
    note(compiled._note(output), options.quiet)
    return 0


def add_runtime_conditions(add_argument: Callable[..., object]) -> None:
    words = "use at most N channels, for a job that sets NCCL_MAX_NCHANNELS"
    add_argument("--max-channels", type=count, metavar="N", help=words)
    words = "keep LL128 on rccl, which gets it wrong unless chunks are a multiple of 16 bytes"
    add_argument("--keep-protocol", action="store_true", help=words)


def compression_warnings(output: str | None) -> list[Diagnostic]:
    if not (output and is_compressed_name(output)):
        return []
    message = "the output is compressed, as its name says, and no runtime loads a compressed file"
    return [warning("compressed", message, None, "decompress it before you deploy it")]


def _request(options: argparse.Namespace) -> Request:
    return make_request(
        options.target,
        options.min_bytes or 0,
        options.max_bytes,
        options.one_placement,
        options.recv_side,
        options.max_channels,
        options.keep_protocol,
    )


def _taken_by_script(flag: str, source: str) -> Diagnostic:
    message = f"the script reads its own arguments, so {flag} went to it and not to mslc"
    return warning(
        "shared-flag", message, Site(source), f"to give it to mslc, put it before {source}"
    )


def _deliver(warnings: tuple[Diagnostic, ...], text: str, output: str | None) -> None:
    warn(warnings)
    write_result(text, output)


def _parser() -> argparse.ArgumentParser:
    usage = "mslc compile ALGO [ITS ARGS] [options] [-- ITS ARGS]"
    parser = command_parser("compile", add_help=False, usage=usage)
    parser.epilog = (
        "ALGO is a Python script, a name from `mslc list`, or XML to repair, which keeps its own "
        "size range by default. Arguments that are not listed here, "
        "and all after --, go to it; `mslc compile ALGO --help` shows them. " + SIZES_HELP
    )
    add = parser.add_argument
    add(
        "-o",
        "--output",
        type=output_name,
        metavar="FILE",
        help="write here instead of to standard output",
    )
    add_target(parser, "msccl")
    add_size_range(add, "128MiB")
    add("--program", metavar="NAME_OR_NUMBER", help="which of a script's programs, from 1")
    add("--emit", choices=["xml", "trace", "schedule"], default="xml", help="the stage to print")
    add("--skip-result-check", action="store_true", help="let a partial program through")
    add("--one-placement", action="store_true", help="do not also serve in-place calls")
    add("--recv-side", action="store_true", help="for send/recv: write the receiver's file")
    add_runtime_conditions(add)
    return parser


def _parse(arguments: list[str]) -> tuple[argparse.Namespace, str, list[str], YieldingFlags]:
    """mslc's options, the algorithm, its arguments, and those of them that may be mslc's."""
    parser = _parser()
    own, rest, after, offered = sort_arguments(parser, arguments, _YIELDING)
    if rest and is_schedule(rest[0]):  # XML has no parameters to yield to
        own, rest, after, offered = sort_arguments(parser, arguments)
    rest += after
    options = parser.parse_args(own)
    if rest and rest[0] in _HELP:
        parser.print_help()
        parser.exit()
    if not rest or (rest[0].startswith("-") and rest[0] != "-"):
        parser.error(f"unknown option {rest[0]}, before ALGO" if rest else "ALGO is required")
    check_size_range(parser, options)
    script = None if is_schedule(rest[0]) else rest[0]  # XML may be repaired in place
    protect_inputs(parser, options.output, [script, *machines_in(rest)])
    return options, rest[0], rest[1:], YieldingFlags(offered)
