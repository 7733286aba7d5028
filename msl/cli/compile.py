"""`mslc compile`: a script or a library name to verified XML."""

import argparse
import os
import sys
from contextlib import nullcontext

from msl.cli.options import command_parser, positive_size, size
from msl.cli.output import prints_to_stderr, write_result
from msl.ir.targets import TARGETS
from msl.loader import load_program
from msl.pipeline import compile_trace, make_request

_HELP = "-h", "--help"


def main(arguments: list[str]) -> int:
    options, source, theirs = _parse(arguments)
    request = make_request(options.target, options.min_bytes, options.max_bytes, options.recv_side)
    output = options.output and (
        options.output if options.output == "-" else os.path.abspath(options.output)
    )
    wants_help = any(word in _HELP for word in theirs)
    with nullcontext() if wants_help else prints_to_stderr():
        program = load_program(source, theirs, options.program)
        if wants_help:
            _parser().print_help()
            return 0
        trace = program._trace(not options.skip_result_check)
    del program
    if options.emit == "trace":
        warnings, text = trace.warnings, "\n".join(trace.lines()) + "\n"
    else:
        compiled = compile_trace(trace, request)
        warnings = compiled.warnings
        text = (
            compiled.xml if options.emit == "xml" else "\n".join(compiled._schedule.lines()) + "\n"
        )
    for warning in warnings:
        print(warning, file=sys.stderr)
    write_result(text, output)
    if options.emit == "xml" and not options.quiet:
        print(f"mslc: note: {compiled._note(None if output == '-' else output)}", file=sys.stderr)
    return 0


def _parser() -> argparse.ArgumentParser:
    usage = "mslc compile ALGO [ITS ARGS] [options] [-- ITS ARGS]"
    parser = command_parser("compile", add_help=False, usage=usage)
    parser.epilog = (
        "ALGO is a Python script or a name from `mslc list`. Arguments that are not listed here, "
        "and all after --, go to it; `mslc compile ALGO --help` shows them. "
        "Sizes are bytes, or such as 64KiB, 1M or '2 GB' (all powers of 1024)."
    )
    add = parser.add_argument
    add("-o", "--output", metavar="FILE", help="write here instead of to standard output")
    add("--target", choices=list(TARGETS), default="msccl", help="the runtime (default: msccl)")
    add("--min-bytes", type=size, default=0, metavar="SIZE", help="smallest call (default: 0)")
    add("--max-bytes", type=positive_size, metavar="SIZE", help="largest call (default: 128MiB)")
    add("--program", metavar="NAME_OR_NUMBER", help="which of a script's programs, from 1")
    add("--emit", choices=["xml", "trace", "schedule"], default="xml", help="the stage to print")
    add("--skip-result-check", action="store_true", help="let a partial program through")
    add("--recv-side", action="store_true", help="for send/recv: write the receiver's file")
    return parser


def _parse(arguments: list[str]) -> tuple[argparse.Namespace, str, list[str]]:
    """mslc's options, the algorithm, and the algorithm's arguments.

    The words are sorted here because argparse would take a script's `-ordered` for `-o rdered`.
    """
    parser = _parser()
    takes_value = {flag: a.nargs != 0 for a in parser._actions for flag in a.option_strings}
    own: list[str] = []
    rest: list[str] = []
    words = iter(arguments)
    for word in words:
        if word == "--":
            rest += words
        elif word.partition("=")[0] in takes_value:
            own.append(word)
            if takes_value.get(word) and (value := next(words, None)) is not None:
                own.append(value)
        else:
            rest.append(word)
    options = parser.parse_args(own)
    if rest and rest[0] in _HELP:
        parser.print_help()
        parser.exit()
    if not rest or (rest[0].startswith("-") and rest[0] != "-"):
        parser.error(f"unknown option {rest[0]}, before ALGO" if rest else "ALGO is required")
    if options.max_bytes is not None and options.min_bytes > options.max_bytes:
        parser.error("--min-bytes is above --max-bytes")
    if options.output and os.path.realpath(options.output) == os.path.realpath(rest[0]):
        parser.error("the output would replace the input; name another file")
    return options, rest[0], rest[1:]
