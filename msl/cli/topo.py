"""`mslc topo`: shows a topology, or converts it to a machine file."""

import io
import json
import os
import sys

from msl.cli.options import command_parser
from msl.cli.output import write_result
from msl.flags import node_count
from msl.topology import load_topology
from msl.topology.summary import summary_data, summary_text
from msl.topology.writing import machine_file_text


def main(arguments: list[str]) -> int:
    parser = command_parser("topo")
    parser.epilog = (
        "MACHINE is a name from `mslc list`, a generator call such as 'torus(4, 4)', a machine "
        "file, the text of `nvidia-smi topo -m`, NCCL or RCCL topology XML, or - to read one in."
    )
    add = parser.add_argument
    add("machine", metavar="MACHINE")
    add("--nodes", type=node_count, metavar="N", help="join N copies over a network")
    add("-o", "--output", metavar="FILE", help="write a machine file; - for standard output")
    add("--json", action="store_true", help="print JSON")
    options = parser.parse_args(arguments)
    if options.json and options.output == "-":
        parser.error("--json and -o - both need standard output")
    paths = options.machine, options.output
    if options.output and all(map(os.path.isfile, paths)) and os.path.samefile(*paths):
        parser.error("the output would replace the input; name another file")

    topology = load_topology(options.machine, options.nodes)
    for warning in topology.warnings:
        print(warning, file=sys.stderr)
    if isinstance(sys.stdout, io.TextIOWrapper):  # names can be any text, and TOML is UTF-8
        sys.stdout.reconfigure(encoding="utf-8" if options.output else None, errors="replace")
    if options.output:
        write_result(machine_file_text(topology), options.output)
    if options.json:
        print(json.dumps(summary_data(topology)))
    elif not options.output:
        print(summary_text(topology), end="")
    return 0
