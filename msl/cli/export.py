"""`mslc export`: one call of a schedule or a plan, in another tool's format."""

import argparse
import json
import os

from msl.cli.arguments import EPILOG, FILE_HELP, parse_with_algorithm
from msl.cli.options import add_target, command_parser, output_path, positive_size
from msl.cli.output import note, prints_to_stderr, warn
from msl.diagnostics import plural
from msl.export.files import FORMATS, Exported, export
from msl.support.outputs import names_folder
from msl.support.units import format_size

_SYSTEM_KEYS = {
    "allreduce": "all-reduce",
    "allgather": "all-gather",
    "reduce_scatter": "reduce-scatter",
    "alltoall": "all-to-all",
}
"""How ASTRA-sim's system file names the collectives that it can replace."""


def main(arguments: list[str]) -> int:
    parser = _parser()
    options, algorithm_arguments = parse_with_algorithm(parser, arguments)
    if options.output == "-" or names_folder(options.output):
        parser.error("-o takes the start of the files' names, such as out/ring for out/ring.0.et")
    # Resolved now, as a script may change directory.
    prefix = os.path.abspath(options.output)
    with prints_to_stderr():
        exported = export(
            options.file,
            options.size,
            prefix,
            format=options.format,
            target=options.target,
            arguments=algorithm_arguments,
            reduce_bandwidth=options.reduce_bandwidth,
        )
    warn(exported.warnings, options.quiet)
    note(_summary(exported, options.output), options.quiet)
    return 0


def _summary(exported: Exported, prefix: str) -> str:
    words = (
        f"wrote {plural(len(exported.files), 'file')}, {prefix}.RANK.et: "
        f"{plural(exported.messages, 'message')}, "
        f"{format_size(exported.sent_bytes, rounded=True)} in all"
    )
    if key := _SYSTEM_KEYS.get(exported.collective):
        setting = f'"{key}-implementation-custom": {json.dumps([prefix])}'
        return f"{words}\n      in ASTRA-sim's system file, set {setting}"
    return f"{words}\n      ASTRA-sim has no setting for the collective {exported.collective}"


def _parser() -> argparse.ArgumentParser:
    usage = "mslc export FILE [ITS ARGS] --format chakra --size SIZE -o PREFIX [options]"
    parser = command_parser("export", usage=usage)
    parser.epilog = EPILOG
    add = parser.add_argument
    add("file", metavar="FILE", help=FILE_HELP)
    words = "chakra is an execution trace for each rank, for ASTRA-sim (default: chakra)"
    add("--format", choices=FORMATS, type=str.lower, default=FORMATS[0], help=words)
    words = "the call to export, as nccl-tests prints its size"
    add("--size", type=positive_size, required=True, help=words)
    words = "rank R is written to PREFIX.R.et"
    add("-o", "--output", type=output_path, metavar="PREFIX", required=True, help=words)
    add_target(parser)
    words = "the GB/s at which a rank adds (default: sums take no time)"
    add("--reduce-bandwidth", type=float, metavar="GB/S", help=words)
    return parser
