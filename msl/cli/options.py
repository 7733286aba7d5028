"""Options that mean the same in every command."""

import argparse

from msl.cli.main import COMMANDS
from msl.quantities import parse_size


def command_parser(
    name: str, *, add_help: bool = True, usage: str | None = None
) -> argparse.ArgumentParser:
    summary = COMMANDS[name]
    parser = argparse.ArgumentParser(
        prog=f"mslc {name}",
        usage=usage,
        description=f"{summary[0].upper()}{summary[1:]}.",
        allow_abbrev=False,
        add_help=add_help,
    )
    parser.add_argument("-q", "--quiet", action="store_true", help="leave out notes")
    parser.add_argument("--debug", action="store_true", help="show tracebacks")
    return parser


def size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def positive_size(text: str) -> int:
    if (value := size(text)) < 1:
        raise argparse.ArgumentTypeError("the size must be at least 1 byte")
    return value
