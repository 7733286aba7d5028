"""Command lines that mix a command's options with the arguments of the algorithm that it loads."""

import argparse
from collections.abc import Callable, Collection
from contextvars import copy_context
from itertools import pairwise, takewhile
from typing import NamedTuple, TypeVar

from msl.cli.options import SIZES_HELP, add_json, add_placement, add_target, command_parser, seed
from msl.cli.output import prints_to_stderr, warn
from msl.diagnostics import Diagnostic, MslError, Site, warning
from msl.loader.flags import (
    TAPER_FLAGS,
    YieldingFlags,
    add_taper_flags,
    count,
    offered_taper,
    yielding_flags,
)
from msl.support.inputs import is_schedule
from msl.topology import Topology

_Loaded = TypeVar("_Loaded")
_RANKS = "--ranks"

FILE_HELP = (
    "MSCCL XML, an MSCCL++ plan (JSON), a schedule of SCCL, TACCL or TE-CCL, a Python script or "
    "a name from `mslc list`; - is a file other than a script on standard input"
)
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
    """The words after `--`."""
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
    wanted: int | str | None = None  # the `nargs` that the last option of the command still awaits
    for position, word in enumerate(words[:end]):
        flag = word.partition("=")[0]
        action = parser._option_string_actions.get(flag)
        if wanted == 1 or (wanted == "+" and not _is_flag(word)):
            own.append(word)
            wanted = None if wanted == 1 else wanted
        elif action and not (rest and flag in yielding):
            own.append(word)
            nargs = 1 if action.nargs is None else action.nargs
            wanted = None if "=" in word else nargs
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
    parser: argparse.ArgumentParser, arguments: list[str], yielding: Collection[str] = ()
) -> tuple[argparse.Namespace, list[str]]:
    """The command's options and FILEs, and the arguments of the FILEs that are programs.

    After a program, the flags of a taper and those in `yielding` are left among its arguments,
    for `load_on_machine`. `--ranks` is then the program's alone, as it is needed before loading.
    """
    takes_several = any(a.nargs == "+" and not a.option_strings for a in parser._actions)

    def files_in(words: list[str]) -> list[str]:
        return list(takewhile(lambda w: not _is_flag(w), words if takes_several else words[:1]))

    own, rest, after, offered = sort_arguments(
        parser, arguments, [*TAPER_FLAGS.values(), _RANKS, *yielding]
    )
    if all(map(is_schedule, files_in(rest))):  # a file has no parameters to yield to
        own, rest, after, offered = sort_arguments(parser, arguments)
    files = files_in(rest)
    if rest and not files and not {"-h", "--help"} & {*own}:
        parser.error(f"unknown option {rest[0]}, before FILE")
    options, theirs = parser.parse_args([*files, *own]), rest[len(files) :] + after
    if theirs and all(map(is_schedule, files)):
        parser.error(f"a compiled file takes no arguments, but got {' '.join(theirs)}")
    options.offered = [words for words in offered if words[0].partition("=")[0] != _RANKS]
    return options, theirs


def add_ranks(parser: argparse.ArgumentParser) -> None:
    """For a command that calls `load_on_machine`."""
    words = "use the machine's first N ranks, as in `mslc tune`; before FILE if that is a program"
    parser.add_argument(_RANKS, type=count, metavar="N", help=words)


def load_on_machine(
    options: argparse.Namespace,
    load: Callable[[Topology | None], _Loaded],
    add_yielding: Callable[[argparse.ArgumentParser], None] | None = None,
) -> tuple[_Loaded, Topology | None]:
    """What `load` makes of the FILEs of `parse_with_algorithm`, and the command's machine.

    The taper is known only then, as its flags are an algorithm's if that has them. So are
    the flags that `add_yielding` adds to a parser, whose values are then set in `options`.
    """
    from msl.topology import load_topology  # late, as `compile` needs neither
    from msl.topology.groups import first_part

    flags = YieldingFlags(options.offered)
    parser = argparse.ArgumentParser(prog="mslc", usage=argparse.SUPPRESS, add_help=False)
    add_taper_flags(parser)
    if add_yielding:
        add_yielding(parser)

    def taper() -> tuple[int | None, float | None]:
        parser.parse_args([word for words in flags.declined for word in words], options)
        return options.nodes_per_leaf, options.oversubscription

    def with_taper(topology: Topology) -> Topology:
        return topology.tapered(*taper())

    topology = None
    if options.topology:
        topology = load_topology(options.topology, options.nodes)
        warn(topology.warnings)
    elif options.ranks:
        parser.error("--ranks is for a machine; give --topology")
    context = copy_context()
    context.run(yielding_flags.set, flags)
    context.run(offered_taper.set, with_taper)
    with prints_to_stderr():
        loaded = context.run(load, topology and first_part(topology, options.ranks))
    script = next((file for file in options.files if not is_schedule(file)), "")
    warn(taken_by_script(words[0], script) for words in flags.undecided)
    if any(taper()) and topology is None:
        parser.error("a taper is for a machine; give --topology")
    return loaded, topology and first_part(with_taper(topology), options.ranks)


def taken_by_script(flag: str, source: str) -> Diagnostic:
    message = f"the script reads its own arguments, so {flag} went to it and not to mslc"
    return warning(
        "shared-flag", message, Site(source), f"to give it to mslc, put it before {source}"
    )


def machines_in(arguments: list[str]) -> list[str]:
    """The values of `--topology` among an algorithm's arguments."""
    words: list[str] = []
    for word in arguments:
        words += word.split("=", 1) if word.startswith("--") else [word]
    return [value for flag, value in pairwise(words) if flag == "--topology"]


def _is_flag(word: str) -> bool:
    return word.startswith("-") and word != "-"


def call_parser(
    name: str, default_type: str, default_placement: str, remarks: str
) -> argparse.ArgumentParser:
    """A parser with the options that `emulate` and `run` share."""
    from msl.emulator.numerics import OPERATORS, TYPES  # late, as `compile` needs no emulator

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


def parse_call(parser: argparse.ArgumentParser, arguments: list[str]) -> argparse.Namespace:
    """Parses for a `call_parser`, and sets `call` to the keywords common to `emulate` and `run`."""
    options, theirs = parse_with_algorithm(parser, arguments)
    options.call = {name: getattr(options, name) for name in ("target", "op", "seed")}
    inplace = None if options.placement is None else options.placement == "in-place"
    options.call |= {"arguments": theirs, "inplace": inplace}
    return options


def _type(text: str) -> str:
    from msl.emulator.numerics import TYPES, element_type

    try:
        return element_type(text).name
    except MslError:
        raise argparse.ArgumentTypeError(f"{text!r} is none of {', '.join(TYPES)}") from None
