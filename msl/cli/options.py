"""The options that commands share, and how they are told from an algorithm's own arguments."""

import argparse
import os
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from itertools import pairwise, takewhile
from typing import NamedTuple

from msl.backends.registry import TARGETS
from msl.cli.main import COMMANDS
from msl.cli.output import warn
from msl.diagnostics import MslError
from msl.emulator.numerics import OPERATORS, TYPES, element_type
from msl.ir.collectives import COLLECTIVES, collective_called
from msl.ir.trace import PROTOCOLS
from msl.loader.flags import MACHINE_HELP, NODES_HELP, count
from msl.support.inputs import is_schedule
from msl.support.outputs import check_output, names_folder, note_existing_output
from msl.support.units import parse_size
from msl.topology import Topology, load_topology

SIZES_HELP = "Sizes are bytes, or such as 64KiB, 1M or '2 GB' (all powers of 1024)."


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
    parser.add_argument(
        "-q", "--quiet", action="store_true", help="leave out notes and progress bars"
    )
    parser.add_argument("--debug", action="store_true", help="show tracebacks")
    return parser


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_target(
    parser: argparse.ArgumentParser,
    default: str | None = None,
    otherwise: str = "the first that accepts the file",
) -> None:
    """`otherwise` says what the command does if there is no `default`."""
    words = f"the runtime (default: {default or otherwise})"
    parser.add_argument("--target", choices=TARGETS, type=str.lower, default=default, help=words)


def add_size_range(add_argument: Callable[..., object], largest: str) -> None:
    add_argument("--min-bytes", type=size, metavar="SIZE", help="smallest call (default: 0)")
    words = f"largest call (default: {largest})"
    add_argument("--max-bytes", type=positive_size, metavar="SIZE", help=words)


def check_size_range(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    if options.max_bytes is not None and (options.min_bytes or 0) > options.max_bytes:
        parser.error("--min-bytes is above --max-bytes")


def add_placement(add_argument: Callable[..., object], default: str) -> None:
    names = {"in": "in-place", "out": "out-of-place"}
    add_argument(
        "--placement",
        choices=list(names.values()),
        type=lambda text: names.get(text, text),
        help=f"the kind of call, or just in or out (default: {default})",
    )


def add_machine(parser: argparse.ArgumentParser, *, required: bool = True) -> None:
    parser.add_argument("--topology", metavar="MACHINE", required=required, help=MACHINE_HELP)
    add_nodes(parser)


def add_nodes(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--nodes", type=count, metavar="N", help=NODES_HELP)


def machine(options: argparse.Namespace) -> Topology:
    """The topology of `add_machine`'s options. What it leaves open is printed."""
    topology = load_topology(options.topology, options.nodes)
    warn(topology.warnings)
    return topology


def protect_inputs(
    parser: argparse.ArgumentParser, output: str | None, inputs: Iterable[str | None]
) -> None:
    """Refuses at once to replace one of `inputs` or a read-only file.

    What the command turns out to read later is refused when the output is written.
    """
    if output and output != "-" and os.path.isfile(output):
        for path in inputs:
            if path and os.path.isfile(path) and os.path.samefile(path, output):
                parser.error(f"the output would replace {path}; name another file")
        check_output(output)
        note_existing_output()


def output_path(text: str) -> str:
    if not text:  # as from a shell variable that is not set
        raise argparse.ArgumentTypeError("the name is empty")
    return text


def output_name(text: str) -> str:
    # Callers make the path absolute, which drops the slash; a folder that exists stays one.
    if names_folder(text) and not os.path.isdir(text):
        raise argparse.ArgumentTypeError(f"{text!r} names a folder, but the output is a file")
    return output_path(text)


def output_folder(text: str) -> str:
    if text == "-":
        raise argparse.ArgumentTypeError("a folder cannot go to standard output")
    return output_path(text)


def protocol(text: str) -> str:
    for name in PROTOCOLS:
        if name.lower() == text.strip().lower():
            return name
    raise argparse.ArgumentTypeError(f"{text!r} is none of {', '.join(PROTOCOLS)}")


def seed(text: str) -> int:
    return count(text, minimum=0)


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


FILE_HELP = "XML, a Python script or a name from `mslc list`; - is XML on standard input"
EPILOG = (
    "Flags that are not listed here, and all arguments after --, go to the algorithm. " + SIZES_HELP
)


class SortedArguments(NamedTuple):
    """A command line, sorted by whom each word is for."""

    own: list[str]
    """The command's options, with their values."""
    rest: list[str]
    """The other words before `--`."""
    after: list[str]
    offered: list[list[str]]
    """The words of each option in `rest` that is the command's unless the algorithm has it."""


def sort_arguments(
    parser: argparse.ArgumentParser, words: list[str], yielding: Collection[str] = ()
) -> SortedArguments:
    """Sorts `words` here, because argparse would take a script's `-ordered` for `-o rdered`.

    The options in `yielding` are the command's only before the first word that is not.
    """
    end = words.index("--") if "--" in words else len(words)
    own: list[str] = []
    rest: list[str] = []
    offered = []
    wanted: int | str | None = None
    for position, word in enumerate(words[:end]):
        flag = word.partition("=")[0]
        action = parser._option_string_actions.get(flag)
        if wanted == 1 or (wanted == "+" and not _is_flag(word)):
            own.append(word)
            wanted = None if wanted == 1 else wanted
        elif action and not (rest and flag in yielding):
            own.append(word)
            wanted = None if "=" in word else 1 if action.nargs is None else action.nargs
        else:
            rest.append(word)
            wanted = None
            if action:
                following = words[position + 1 : end][:1]
                has_value = action.nargs is None and "=" not in word
                values = [value for value in following if has_value and not _is_flag(value)]
                offered.append([word, *values])
    return SortedArguments(own, rest, words[end + 1 :], offered)


def parse_with_algorithm(
    parser: argparse.ArgumentParser, arguments: list[str]
) -> tuple[argparse.Namespace, list[str]]:
    """The command's options and FILEs, and the arguments of the FILEs that are programs."""
    own, rest, after, _ = sort_arguments(parser, arguments)
    takes_several = any(a.nargs == "+" and not a.option_strings for a in parser._actions)
    files = list(takewhile(lambda word: not _is_flag(word), rest if takes_several else rest[:1]))
    if rest and not files and not {"-h", "--help"} & {*own}:
        parser.error(f"unknown option {rest[0]}, before FILE")
    options, theirs = parser.parse_args([*files, *own]), rest[len(files) :] + after
    if theirs and all(map(is_schedule, files)):
        parser.error(f"XML takes no arguments, but got {' '.join(theirs)}")
    return options, theirs


def machines_in(arguments: list[str]) -> list[str]:
    """The values of `--topology` among an algorithm's arguments."""
    words = [part for word in arguments for part in word.split("=", word.startswith("--"))]
    return [value for flag, value in pairwise(words) if flag == "--topology"]


def _is_flag(word: str) -> bool:
    return word.startswith("-") and word != "-"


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
