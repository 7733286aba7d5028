"""The options that several commands share, and the parsers of their values."""

import argparse
import os
from collections.abc import Callable, Iterable
from contextlib import suppress

from msl.backends.registry import TARGETS
from msl.backends.target import CompileOptions
from msl.cli.commands import COMMANDS
from msl.cli.output import warn
from msl.ir.collectives import COLLECTIVES, collective_called
from msl.ir.trace import PROTOCOLS
from msl.loader.flags import MACHINE_HELP, NODES_HELP, TAPER_FLAGS, add_taper_flags, count
from msl.support.outputs import check_output, names_folder, note_existing_output
from msl.support.units import parse_size
from msl.topology import Topology

SIZES_HELP = "Sizes are bytes, or such as 64KiB, 1M or '2 GB' (all powers of 1024)."
FORMAT_REMARK = "; mscclpp gets an MSCCL++ plan (JSON), and the others get MSCCL XML"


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
    remark: str = "",
) -> None:
    """`otherwise` says what the command does if there is no `default`. `remark` adds help."""
    words = f"the runtime{remark} (default: {default or otherwise})"
    parser.add_argument("--target", choices=TARGETS, type=str.lower, default=default, help=words)


def add_size_range(add_argument: Callable[..., object], largest: str) -> None:
    add_argument("--min-bytes", type=size, metavar="SIZE", help="smallest call (default: 0)")
    words = f"largest call (default: {largest})"
    add_argument("--max-bytes", type=positive_size, metavar="SIZE", help=words)


def check_size_range(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    if options.max_bytes is not None and (options.min_bytes or 0) > options.max_bytes:
        parser.error("--min-bytes is above --max-bytes")


def add_runtime_conditions(add_argument: Callable[..., object]) -> None:
    words = "use at most N channels, for a job that sets NCCL_MAX_NCHANNELS"
    add_argument("--max-channels", type=count, metavar="N", help=words)
    words = "keep LL128 on rccl, which gets it wrong unless chunks are a multiple of 16 bytes"
    add_argument("--keep-protocol", action="store_true", help=words)


def add_plan_options(add_argument: Callable[..., object]) -> None:
    words = "for mscclpp: reach peers' buffers directly, rather than through scratch"
    add_argument("--zero-copy", action="store_true", help=words)
    words = "for mscclpp: reduce and multicast in NVSwitch"
    add_argument("--switch", action="store_true", help=words)
    words = "for mscclpp: the ranks in each node, if the topology does not say"
    add_argument("--gpus-per-node", type=count, metavar="N", help=words)


def runtime_options(options: argparse.Namespace) -> CompileOptions:
    """The values of --target, `add_runtime_conditions` and `add_plan_options`."""
    return CompileOptions(
        target=options.target,
        max_channels=options.max_channels,
        keep_protocol=options.keep_protocol,
        zero_copy=options.zero_copy,
        switch=options.switch,
        gpus_per_node=options.gpus_per_node,
    )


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
    add_taper_flags(parser)


def machine(options: argparse.Namespace) -> Topology:
    """The topology of `add_machine`'s options. Its warnings are printed."""
    from msl.topology import load_topology  # late, for start-up

    taper = {name: getattr(options, name) for name in TAPER_FLAGS}
    topology = load_topology(options.topology, options.nodes, **taper)
    warn(topology.warnings)
    return topology


def protect_inputs(
    parser: argparse.ArgumentParser, output: str | None, inputs: Iterable[str | None]
) -> None:
    """Fails at once if `output` is one of `inputs` or a read-only file.

    Files that the command reads later are checked when the output is written.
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
