"""Options that mean the same in every command."""

import argparse
import os
from collections.abc import Callable, Iterable
from contextlib import suppress

from msl.cli.main import COMMANDS
from msl.cli.output import warn
from msl.flags import node_count
from msl.ir.collectives import COLLECTIVES, collective_called
from msl.ir.targets import TARGETS
from msl.quantities import parse_size
from msl.topology import Topology, load_topology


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


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_target(parser: argparse.ArgumentParser, *, writes: bool) -> None:
    """Commands that write XML default to msccl, and those that read it let the file decide."""
    default = "msccl" if writes else None
    words = f"the runtime (default: {default or 'the first that accepts the file'})"
    parser.add_argument("--target", choices=list(TARGETS), default=default, help=words)


def add_placement(add_argument: Callable[..., object], default: str) -> None:
    names = {"in": "in-place", "out": "out-of-place"}
    add_argument(
        "--placement",
        choices=list(names.values()),
        type=lambda text: names.get(text, text),
        help=f"the kind of call, or just in or out (default: {default})",
    )


def add_machine(parser: argparse.ArgumentParser, *, required: bool = True) -> None:
    words = "a name from `mslc list`, a call such as 'ring(8)', or a file"
    parser.add_argument("--topology", metavar="MACHINE", required=required, help=words)
    parser.add_argument("--nodes", type=node_count, metavar="N", help="join N copies of it")


def machine(options: argparse.Namespace) -> Topology:
    """The topology of `add_machine`'s options. What it leaves open is printed."""
    topology = load_topology(options.topology, options.nodes)
    warn(topology.warnings)
    return topology


def protect_inputs(
    parser: argparse.ArgumentParser, output: str | None, inputs: Iterable[str | None]
) -> None:
    if output and os.path.isfile(output):
        for path in inputs:
            if path and os.path.isfile(path) and os.path.samefile(path, output):
                parser.error(f"the output would replace {path}; name another file")


def collective(text: str) -> str:
    if not (kind := collective_called(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is none of {', '.join(COLLECTIVES)}")
    return kind.name


def seconds(text: str) -> float:
    with suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")


def sizes(text: str) -> list[int]:
    return [positive_size(word) for word in text.split(",")]


def size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def positive_size(text: str) -> int:
    if (value := size(text)) < 1:
        raise argparse.ArgumentTypeError("the size must be at least 1 byte")
    return value
