"""`mslc compile`: a script, a library name, a schedule or old XML to verified XML or a plan."""

import argparse
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import takewhile

from msl.backends.registry import backend_of
from msl.backends.synthesizers.formats import is_synthesized
from msl.backends.target import CompileOptions
from msl.cli.arguments import machines_in, sort_arguments, taken_by_script
from msl.cli.options import (
    FORMAT_REMARK,
    SIZES_HELP,
    add_plan_options,
    add_runtime_conditions,
    add_size_range,
    add_target,
    check_size_range,
    command_parser,
    output_name,
    protect_inputs,
    protocol,
    runtime_options,
)
from msl.cli.output import note, output_warnings, prints_to_stderr, warn, write_result
from msl.diagnostics import Diagnostic
from msl.lang.program import trace_of
from msl.library.names import library_names
from msl.loader.flags import YieldingFlags
from msl.loader.scripts import load_for_compile, load_program
from msl.pipeline import compile_trace, executable_of, lift_content, on_machine
from msl.support.inputs import display_name, is_schedule, read_bytes
from msl.support.outputs import release_input
from msl.topology import Topology

_HELP = "-h", "--help"
_PLAN_TARGET = "mscclpp"
_YIELDING = (
    *("--max-channels", "--keep-protocol"),
    *("--zero-copy", "--switch", "--gpus-per-node", "--topology"),
)
"""After ALGO, these are the algorithm's if it has them. Every new flag must be listed here."""


def main(arguments: list[str]) -> int:
    options, source, theirs, offered = _parse(arguments)

    def known_options() -> CompileOptions:
        """The command's options, including the yielding flags that the algorithm has declined."""
        declined = [word for words in offered.declined for word in words]
        return _compile_options(_parser().parse_args(declined, options) if declined else options)

    wanted = known_options()
    # Resolved now, as the script may change directory.
    output = None if options.output in (None, "-") else os.path.abspath(options.output)
    is_repair = False
    if is_schedule(source):
        data = read_bytes(source)
        is_repair = not is_synthesized(data)
        if (theirs and is_repair) or options.program:
            given = "--program" if options.program else " ".join(theirs)
            _parser().error(f"a compiled file takes no arguments, but got {given}")
        settings = _settings_parser().parse_args(theirs)
        trace, wanted = lift_content(
            data, display_name(source), wanted, settings.protocol, settings.instances
        )
        del data  # it can be larger than all that is made from it
        if options.topology:  # it says better than the file where the ranks are
            wanted = wanted._replace(gpus_per_node=options.gpus_per_node)
    elif any(word in _HELP for word in takewhile(lambda word: word != "--", arguments)):
        load_program(source, theirs, options.program)  # exits, if the script has any help to give
        _parser().print_help()
        return 0
    else:
        is_checked = source in library_names() and not os.path.isfile(source)
        with (
            prints_to_stderr(),
            _checking_early(is_checked and options.emit != "trace", known_options),
        ):
            program = load_for_compile(
                source, theirs, known_options, program=options.program, flags=offered
            )
            trace = trace_of(program, wanted.check_result)
        del program  # its symbolic buffers are as large as the verifier's
        warn(taken_by_script(words[0], source) for words in offered.undecided)
        wanted = known_options()
        if wanted.target == _PLAN_TARGET and not (trace.topology and trace.topology.node_ranks):
            wanted = wanted._replace(gpus_per_node=wanted.gpus_per_node or _shared_layout(offered))
    if options.topology:
        trace = on_machine(trace, _machine(options))

    if options.emit == "trace":
        _deliver(trace.warnings, "\n".join(trace.lines()) + "\n", output)
        return 0
    compiled = compile_trace(trace, wanted)
    executable = executable_of(compiled)
    if options.emit == "schedule":
        _deliver(compiled.warnings, "\n".join(executable.listing()) + "\n", output)
        return 0
    warn([*compiled.warnings, *output_warnings(output, wanted.target)])
    # XML may be repaired in place. This follows the warnings, which read the file to quote it.
    if is_repair:
        release_input(source)
    write_result(executable.text_parts(), output)
    note(executable.note(output), options.quiet)
    return 0


@contextmanager
def _checking_early(applies: bool, options: Callable[[], CompileOptions]) -> Iterator[None]:
    """Lets the target refuse a library algorithm before it has been traced to its end.

    A script cannot be stopped so, as it may build other programs than the one to compile.
    """
    if not applies:
        yield
        return
    from msl.library.machines import early_check

    token = early_check.set(
        lambda trace: backend_of(options().target).check_early(trace, options())
    )
    try:
        yield
    finally:
        early_check.reset(token)


def _compile_options(options: argparse.Namespace) -> CompileOptions:
    return runtime_options(options)._replace(
        min_bytes=options.min_bytes,
        max_bytes=options.max_bytes,
        check_result=not options.skip_result_check,
        one_placement=options.one_placement,
        recv_side=options.recv_side,
    )


def _shared_layout(flags: YieldingFlags) -> int | None:
    """An algorithm's own --gpus-per-node says where the ranks are, which a plan must know too."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--gpus-per-node", nargs="?", default="")
    given, _ = parser.parse_known_args([word for words in flags.offered for word in words])
    return int(given.gpus_per_node) if (given.gpus_per_node or "").isdecimal() else None


def _machine(options: argparse.Namespace) -> Topology:
    from msl.topology import load_topology  # late, for start-up

    if options.target != _PLAN_TARGET:
        _parser().error(f"--topology is mslc's own only with --target {_PLAN_TARGET}")
    topology = load_topology(options.topology)
    warn(topology.warnings)
    return topology


def _deliver(warnings: tuple[Diagnostic, ...], text: str, output: str | None) -> None:
    warn(warnings)
    write_result(text, output)


def _parser() -> argparse.ArgumentParser:
    usage = "mslc compile ALGO [ITS ARGS] [options] [-- ITS ARGS]"
    parser = command_parser("compile", add_help=False, usage=usage)
    parser.epilog = (
        "ALGO is a Python script, a name from `mslc list`, XML to repair, which keeps its own size "
        "range by default, or a schedule of SCCL, TACCL or TE-CCL, which takes --protocol and "
        "--instances. Arguments that are not listed here, and all after --, go to it; "
        "`mslc compile ALGO --help` shows them. " + SIZES_HELP
    )
    add = parser.add_argument
    add(
        "-o",
        "--output",
        type=output_name,
        metavar="FILE",
        help="write here instead of to standard output",
    )
    add_target(parser, "msccl", remark=FORMAT_REMARK)
    add_size_range(add, "128MiB")
    add("--program", metavar="NAME_OR_NUMBER", help="which of a script's programs, from 1")
    words = "the stage to print (default: xml, which is the finished file, even if that is a plan)"
    add("--emit", choices=["xml", "trace", "schedule"], default="xml", help=words)
    add("--skip-result-check", action="store_true", help="let a partial program through")
    add("--one-placement", action="store_true", help="do not also serve in-place calls")
    add("--recv-side", action="store_true", help="for send/recv: write the receiver's file")
    add_runtime_conditions(add)
    add_plan_options(add)
    words = "for mscclpp: the machine, for XML and for a script that takes no topology"
    add("--topology", metavar="MACHINE", help=words)
    return parser


def _settings_parser() -> argparse.ArgumentParser:
    """The arguments of a synthesizer's schedule, which are those of a library algorithm too."""
    usage = "mslc compile SCHEDULE [--protocol PROTOCOL] [--instances N] [options]"
    parser = command_parser("compile", add_help=False, usage=usage)
    parser.add_argument("--protocol", type=protocol)
    parser.add_argument("--instances", type=int)
    return parser


def _parse(arguments: list[str]) -> tuple[argparse.Namespace, str, list[str], YieldingFlags]:
    """mslc's options, the algorithm, its arguments, and those of them that may be mslc's."""
    parser = _parser()
    own, rest, after, offered = sort_arguments(parser, arguments, _YIELDING)
    if rest and is_schedule(rest[0]):  # a file has no parameters to yield to
        own, rest, after, offered = sort_arguments(parser, arguments)
    rest += after
    options = parser.parse_args(own)
    if options.target != _PLAN_TARGET:
        offered = [words for words in offered if words[0].partition("=")[0] != "--topology"]
    if rest and rest[0] in _HELP:
        parser.print_help()
        parser.exit()
    if not rest or (rest[0].startswith("-") and rest[0] != "-"):
        parser.error(f"unknown option {rest[0]}, before ALGO" if rest else "ALGO is required")
    check_size_range(parser, options)
    script = None if is_schedule(rest[0]) else rest[0]  # XML may be repaired in place
    protect_inputs(parser, options.output, [script, *machines_in(arguments)])
    return options, rest[0], rest[1:], YieldingFlags(offered)
