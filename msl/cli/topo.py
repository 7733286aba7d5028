"""`mslc topo`: shows a topology, or converts it to a machine file."""

import io
import sys

from msl.cli.options import (
    add_json,
    add_nodes,
    command_parser,
    machine,
    output_name,
    protect_inputs,
)
from msl.cli.output import show_json, write_result
from msl.loader.flags import MACHINE_HELP
from msl.topology.summary import summary_data, summary_text
from msl.topology.writing import machine_file_text


def main(arguments: list[str]) -> int:
    parser = command_parser("topo")
    parser.epilog = (
        "A file is a machine file, the text of `nvidia-smi topo -m` or `rocm-smi --showtopo`, or "
        "NCCL or RCCL topology XML; - is standard input. In 'routed(MACHINE)', GPUs forward data "
        "for pairs that have no link of their own; there MACHINE is a name or a call."
    )
    parser.add_argument("topology", metavar="MACHINE", help=MACHINE_HELP)
    add_nodes(parser)
    words = "write a machine file; - is standard output"
    parser.add_argument("-o", "--output", type=output_name, metavar="FILE", help=words)
    add_json(parser)
    options = parser.parse_args(arguments)
    if options.json and options.output == "-":
        parser.error("--json and -o - both need standard output")
    protect_inputs(parser, options.output, [options.topology])

    topology = machine(options)
    if isinstance(sys.stdout, io.TextIOWrapper):  # names can be any text, and TOML is UTF-8
        sys.stdout.reconfigure(encoding="utf-8" if options.output else None, errors="replace")
    if options.output:
        write_result(machine_file_text(topology), options.output)
    if options.json:
        show_json(summary_data(topology))
    elif not options.output:
        print(summary_text(topology), end="")
    return 0
