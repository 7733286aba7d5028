"""What `mslc emulate` and `mslc run` share on the command line."""

import argparse

from msl.cli.algorithms import EPILOG, FILE_HELP, parse_with_algorithm
from msl.cli.options import add_json, add_placement, add_target, command_parser, seed
from msl.diagnostics import MslError
from msl.emulator.arithmetic import OPERATORS, TYPES, element_type


def schedule_parser(
    name: str, default_type: str, default_placement: str, remarks: str
) -> argparse.ArgumentParser:
    parser = command_parser(name, usage=f"mslc {name} FILE [ITS ARGS] [options]")
    parser.epilog = f"{EPILOG} {remarks}"
    add = parser.add_argument
    add("file", metavar="FILE", help=FILE_HELP)
    add_target(parser)
    add("--type", type=_type, metavar="TYPE", help=f"{', '.join(TYPES)} (default: {default_type})")
    add(
        "--op", choices=OPERATORS, type=str.lower, default="sum", help="the operator (default: sum)"
    )
    add_placement(add, default_placement)
    add("--seed", type=seed, default=0, metavar="N", help="for the data (default: 0)")
    add_json(parser)
    return parser


def parse(parser: argparse.ArgumentParser, arguments: list[str]) -> argparse.Namespace:
    """Also sets `call` to the keywords that `emulate` and `run` have in common."""
    options, theirs = parse_with_algorithm(parser, arguments)
    options.call = {name: getattr(options, name) for name in ("target", "op", "seed")}
    inplace = None if options.placement is None else options.placement == "in-place"
    options.call |= {"arguments": theirs, "inplace": inplace}
    return options


def _type(text: str) -> str:
    try:
        return element_type(text).name
    except MslError:
        raise argparse.ArgumentTypeError(f"{text!r} is none of {', '.join(TYPES)}") from None
