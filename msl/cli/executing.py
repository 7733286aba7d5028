"""What `mslc emulate` and `mslc run` share on the command line."""

import argparse
import math
from collections.abc import Iterable
from typing import Any

from msl.cli.algorithms import EPILOG, parse_with_algorithm
from msl.cli.options import add_json, add_placement, add_target, command_parser
from msl.diagnostics import Diagnostic, MslError
from msl.emulator.arithmetic import OPERATORS, TYPES, element_type


def schedule_parser(
    name: str, default_type: str, default_placement: str
) -> argparse.ArgumentParser:
    parser = command_parser(name, usage=f"mslc {name} FILE [ITS ARGS] [options]")
    parser.epilog = EPILOG
    add = parser.add_argument
    add(
        "file", metavar="FILE", help="XML, a script or a name from `mslc list`; - is standard input"
    )
    add_target(parser, writes=False)
    add("--type", type=_type, metavar="TYPE", help=f"{', '.join(TYPES)} (default: {default_type})")
    add(
        "--op", choices=OPERATORS, type=str.lower, default="sum", help="the operator (default: sum)"
    )
    add_placement(add, default_placement)
    add("--seed", type=_seed, default=0, metavar="N", help="for the data (default: 0)")
    add_json(parser)
    return parser


def parse(parser: argparse.ArgumentParser, arguments: list[str]) -> argparse.Namespace:
    """Also sets `call` to the keywords that `emulate` and `run` have in common."""
    options, theirs = parse_with_algorithm(parser, arguments)
    options.call = {name: getattr(options, name) for name in ("target", "op", "seed")}
    inplace = None if options.placement is None else options.placement == "in-place"
    options.call |= {"arguments": theirs, "inplace": inplace}
    return options


def diagnostic_records(diagnostics: Iterable[Diagnostic]) -> list[dict[str, str]]:
    return [{"code": d.code, "severity": d.severity, "message": d.message} for d in diagnostics]


def json_number(value: float) -> Any:
    """JSON has no infinity or NaN, so they become text."""
    return value if math.isfinite(value) else str(value)


def _type(text: str) -> str:
    try:
        return element_type(text).name
    except MslError:
        raise argparse.ArgumentTypeError(f"{text!r} is none of {', '.join(TYPES)}") from None


def _seed(text: str) -> int:
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)
