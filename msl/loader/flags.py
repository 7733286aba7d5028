"""Turns the parameters of an @algorithm function into command-line flags."""

import argparse
import inspect
import os
import sys
import typing
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from enum import Enum
from functools import partial
from types import NoneType, SimpleNamespace, UnionType
from typing import Any, Literal

from msl.lang.algorithm import Algorithm
from msl.support.units import MAX_RANKS
from msl.topology import Topology

NODES_HELP = "join N copies of the machine over a network"
MACHINE_HELP = "a machine from `mslc list`, a call such as 'ring(8)', or a file"
TAPER_FLAGS = {"nodes_per_leaf": "--nodes-per-leaf", "oversubscription": "--oversubscription"}
_SEQUENCES = {list: list, tuple: tuple, Sequence: list, Iterable: list}


offered_topology: ContextVar[Topology | None] = ContextVar("offered_topology", default=None)
"""The machine of the running command, for an algorithm that takes one and is not given any."""

offered_taper: ContextVar[Callable[[Topology], Topology] | None] = ContextVar(
    "offered_taper", default=None
)
"""Applies to that machine the command's TAPER_FLAGS, as far as the algorithm has declined them."""


class UsageError(SystemExit):
    """The exit of a parser that has printed its help or an error; `code` is the status."""


class YieldingFlags:
    """The flags of mslc on a command line that go to the algorithm instead, if it has them too.

    A release of mslc may add a flag whose name some algorithm already uses. `offered` holds the
    words of each such flag that was given. `declined` gains those that the algorithm lacks, which
    are therefore mslc's.
    """

    def __init__(self, offered: Sequence[Sequence[str]] = ()) -> None:
        self.offered = [list(words) for words in offered]
        self._accepted: list[list[str]] = []
        self._declined: list[list[str]] = []

    @property
    def declined(self) -> list[list[str]]:
        return [words for words in self._declined if words not in self._accepted]

    @property
    def undecided(self) -> list[list[str]]:
        """The flags that no parser has been asked about."""
        return [words for words in self.offered if words not in self._accepted + self._declined]

    def offer(self, arguments: Sequence[str], knows: Callable[[str], bool]) -> list[str]:
        """Returns `arguments` without the offered flags that a parser lacks.

        `knows` says whether the parser has a flag. Each answer is recorded.
        """
        kept = list(arguments)
        for words in self.offered:
            if (start := _position(words, kept)) is None:
                continue
            if knows(words[0].partition("=")[0]):
                self._accepted.append(words)
            else:
                self._declined.append(words)
                del kept[start : start + len(words)]
        return kept

    def without_offered(self, arguments: Sequence[str]) -> list[str]:
        return YieldingFlags(self.offered).offer(arguments, lambda flag: False)

    @contextmanager
    def offered_to_argparse(self) -> Iterator[None]:
        """Makes every parser that a script builds pass over the offered flags that it lacks.

        `parse_known_args` returns such flags instead, as the script may yet want them.
        """

        def offering(name: str) -> Callable[..., Any]:
            parse = getattr(argparse.ArgumentParser, name)

            def parse_own(
                parser: argparse.ArgumentParser, args: Any = None, namespace: Any = None
            ) -> Any:
                words = list(sys.argv[1:] if args is None else args)
                if name == "parse_known_args":
                    self._accept(words, partial(_has_flag, parser))
                else:
                    words = self.offer(words, partial(_has_flag, parser))
                return parse(parser, words, namespace)

            return parse_own

        names = ("parse_args", "parse_intermixed_args", "parse_known_args") if self.offered else ()
        with ExitStack() as restoring:
            for name in names:
                original = getattr(argparse.ArgumentParser, name)
                restoring.callback(setattr, argparse.ArgumentParser, name, original)
                setattr(argparse.ArgumentParser, name, offering(name))
            yield

    def _accept(self, arguments: list[str], knows: Callable[[str], bool]) -> None:
        """Records the flags in `arguments` that a parser has, and leaves the others undecided."""
        for words in self.offered:
            if _position(words, arguments) is not None and knows(words[0].partition("=")[0]):
                self._accepted.append(words)


yielding_flags: ContextVar[YieldingFlags | None] = ContextVar("yielding_flags", default=None)
"""The yielding flags of the running command."""


def _position(words: list[str], arguments: list[str]) -> int | None:
    """The index at which `words` first stand together in `arguments`, if they do."""
    starts = range(len(arguments))
    return next((i for i in starts if arguments[i : i + len(words)] == words), None)


def _has_flag(parser: argparse.ArgumentParser, flag: str) -> bool:
    """Whether `parser`, or one of its subcommands, would accept `flag`."""
    for action in parser._actions:
        commands = action.choices.values() if isinstance(action, argparse._SubParsersAction) else ()
        if any(_has_flag(command, flag) for command in commands):
            return True
        if any(
            name == flag or (parser.allow_abbrev and name.startswith(flag))
            for name in action.option_strings
        ):
            return True
    return False


def flags_as_arguments(
    function: Algorithm, command: str, flags: list[str]
) -> tuple[list[Any], dict[str, Any]]:
    """The positional and named arguments that `flags` give `function`."""
    parameters = _parameters(function)
    parser = _parser(function, command)
    try:
        given = vars(parser.parse_args(flags))
        _load_topologies(function, given, parser)
    except SystemExit as stop:
        raise UsageError(stop.code) from None
    positional = [given.pop(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_ONLY]
    return positional, given


def takes_flags(function: Algorithm, flags: list[str]) -> bool:
    """Whether `flags` begins with one of the function's own."""
    known = ["-h", "--help"]
    if _gets_nodes_flag(function):
        known.append("--nodes")
    known += (TAPER_FLAGS[name] for name in _added_taper_flags(function))
    for parameter in _parameters(function):
        known += [*_spellings(parameter.name), "--no-" + parameter.name.replace("_", "-")]
    flags = (yielding_flags.get() or YieldingFlags()).without_offered(flags) or flags
    return flags[0].partition("=")[0] in known


def _parameters(function: Algorithm) -> list[inspect.Parameter]:
    every = inspect.signature(function).parameters.values()
    return [p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def _topology_parameters(function: Algorithm) -> list[inspect.Parameter]:
    return [
        p
        for p in _parameters(function)
        if _parameter_type(function, p) in (Topology, Topology | None)
    ]


def _gets_nodes_flag(function: Algorithm) -> bool:
    has_its_own = any(parameter.name == "nodes" for parameter in _parameters(function))
    return not has_its_own and bool(_topology_parameters(function))


def _added_taper_flags(function: Algorithm) -> list[str]:
    """The names in TAPER_FLAGS that the function gets as flags, if the command has no machine."""
    if offered_topology.get() or not _topology_parameters(function):
        return []
    own = {parameter.name for parameter in _parameters(function)}
    return [name for name in TAPER_FLAGS if name not in own]


def add_taper_flags(parser: argparse.ArgumentParser, names: Collection[str] = TAPER_FLAGS) -> None:
    if "nodes_per_leaf" in names:
        words = "taper the network: put each N nodes under one leaf switch"
        parser.add_argument(TAPER_FLAGS["nodes_per_leaf"], type=count, metavar="N", help=words)
    if "oversubscription" in names:
        words = "a leaf's bandwidth to its nodes over that to the spine, such as 2 or 3:2"
        parser.add_argument(TAPER_FLAGS["oversubscription"], type=_ratio, metavar="R", help=words)


def _ratio(text: str) -> float:
    above, colon, below = text.partition(":")
    with suppress(ValueError, ZeroDivisionError):
        if (ratio := float(above) / float(below if colon else 1)) >= 1:
            return ratio
    raise argparse.ArgumentTypeError(f"{text!r} is not a ratio from 1 up, such as 2 or 3:2")


def _load_topologies(
    function: Algorithm, given: dict[str, Any], parser: argparse.ArgumentParser
) -> None:
    """Replaces each machine's name in `given` by its topology, and prints what that assumes."""
    nodes = given.pop("nodes", None) if _gets_nodes_flag(function) else None
    taper = {name: given.pop(name) for name in _added_taper_flags(function)}
    parameters = _topology_parameters(function)
    chosen = [p for p in parameters if p.name in given or isinstance(p.default, Topology)]
    if nodes is not None and not chosen:
        parser.error(f"--nodes joins copies of a machine; give {_spellings(parameters[0].name)[0]}")
    if any(taper.values()) and not chosen:
        parser.error(f"a taper is for a machine; give {_spellings(parameters[0].name)[0]}")
    for parameter in chosen:
        from msl.topology import load_topology  # late, for start-up

        topology = (
            load_topology(given[parameter.name]) if parameter.name in given else parameter.default
        )
        given[parameter.name] = topology = topology.joined(nodes or 1).tapered(**taper)
        # A function with its own `nodes` joins the copies itself, and so relies on the network too.
        may_join = given.get("nodes", 1) != 1 and 2 * topology.ranks <= MAX_RANKS
        for warning in (topology.joined(2) if may_join else topology).warnings:
            print(warning, file=sys.stderr)
    if not chosen and (offered := offered_topology.get()):
        if with_taper := offered_taper.get():
            offered = with_taper(offered)
        given.update((p.name, offered) for p in parameters if p.default is None)


def count(text: str, minimum: int = 1) -> int:
    """Reads the integer of a flag such as `--nodes`, for argparse."""
    if not (text.isdecimal() and len(text) < 20 and int(text) >= minimum):
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer from {minimum} up")
    return int(text)


def _spellings(name: str) -> list[str]:
    return list(dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"]))


def _parser(function: Algorithm, command: str) -> argparse.ArgumentParser:
    description = inspect.getdoc(function) or ""
    parser = argparse.ArgumentParser(
        prog=command,
        # argparse expands % in a description only if that holds this.
        description=description.replace("%", "%%") if "%(prog)" in description else description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
        conflict_handler="resolve",
    )
    for parameter in _parameters(function):
        required = parameter.default is parameter.empty
        parser.add_argument(
            *_spellings(parameter.name),
            dest=parameter.name,
            required=required,
            default=argparse.SUPPRESS,  # argparse would convert a default that is text
            help=_help(function, parameter).replace("%", "%%"),
            **_argparse_options(_parameter_type(function, parameter)),
        )
    if _gets_nodes_flag(function):
        parser.add_argument("--nodes", type=count, metavar="N", help=NODES_HELP)
    add_taper_flags(parser, _added_taper_flags(function))
    return parser


def _help(function: Algorithm, parameter: inspect.Parameter) -> str:
    if parameter.default is parameter.empty:
        words = "required"
    elif parameter.default is None:
        words = "optional"
    else:
        words = f"default: {parameter.default}"
    kind = _parameter_type(function, parameter)
    if Topology in (kind, *typing.get_args(kind)):
        return f"{MACHINE_HELP}; {words}"
    return words


def _parameter_type(function: Algorithm, parameter: inspect.Parameter) -> Any:
    """The parameter's type, or else that of its default."""
    if isinstance(parameter.default, Topology):
        return Topology
    required = parameter.default is parameter.empty
    return _annotation(function, parameter) or (None if required else type(parameter.default))


def _annotation(function: Algorithm, parameter: inspect.Parameter) -> Any:
    """The parameter's type; None if it has none, or one that only a type checker can resolve."""
    if parameter.annotation is parameter.empty:
        return None
    alone = SimpleNamespace(__annotations__={"kind": parameter.annotation})
    try:
        return typing.get_type_hints(alone, inspect.unwrap(function).__globals__)["kind"]
    except Exception:  # an annotation can be any expression, or prose
        return None


def _argparse_options(kind: Any) -> dict[str, Any]:
    """How argparse should read a value of type `kind`."""
    origin, members = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin in (typing.Union, UnionType):
        members = tuple(member for member in members if member is not NoneType)
        return _argparse_options(members[0] if len(members) == 1 else None)
    if origin is Literal:
        return _one_of({str(member): member for member in members})
    if not isinstance(origin, type):
        return {"type": _literal_or_text}
    if kind is Topology:
        return {"metavar": "MACHINE"}
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if issubclass(origin, Enum):
        return _one_of(dict(origin.__members__))
    if kind in (int, float, str) or (issubclass(origin, os.PathLike) and kind is not os.PathLike):
        return {"type": kind}
    if origin in _SEQUENCES:
        kinds = [member for member in members if member is not ...]
        alike = bool(kinds) and all(member is kinds[0] for member in kinds)
        return {"type": _sequence_of(_SEQUENCES[origin], kinds[0] if alike else None)}
    return {"type": _literal_or_text}


def _one_of(choices: dict[str, Any]) -> dict[str, Any]:
    def choice(text: str) -> Any:
        if text not in choices:
            raise argparse.ArgumentTypeError(f"choose from {', '.join(choices)}")
        return choices[text]

    return {"type": choice, "metavar": "{" + ",".join(choices) + "}"}


def _sequence_of(container: type, kind: Any) -> Callable[[str], Any]:
    """Reads `0,2,1` or `[0, 2, 1]`; a single value is a sequence of one."""
    read = _argparse_options(kind).get("type", _literal_or_text)

    def sequence(text: str) -> Any:
        literal = _literal_or_text(text)
        if not isinstance(literal, list | tuple):
            return container(map(read, text.split(",") if text else ()))
        return container(literal if read is _literal_or_text else map(read, map(str, literal)))

    return sequence


def _literal_or_text(text: str) -> object:
    """A Python literal such as `4` or `0,2,1,3`; anything else stays text."""
    import ast

    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text
