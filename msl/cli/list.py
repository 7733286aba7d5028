"""`mslc list`: the library's algorithms and machines."""

import inspect
import json

from msl.cli.options import command_parser
from msl.library.names import library_algorithm, library_names
from msl.topology.machines import built_in_machine, machine_names


def main(arguments: list[str]) -> int:
    parser = command_parser("list")
    parser.add_argument("--json", action="store_true", help="print JSON")
    options = parser.parse_args(arguments)
    sections = {
        "algorithms": {
            name: (inspect.getdoc(library_algorithm(name)) or "").partition("\n")[0]
            for name in library_names()
        },
        "machines": {name: built_in_machine(name).summary for name in machine_names()},
    }
    if options.json:
        listed = {
            title: [{"name": name, "summary": summary} for name, summary in summaries.items()]
            for title, summaries in sections.items()
        }
        print(json.dumps(listed, indent=2))
    else:
        print(_columns(sections["algorithms"]))
        print(f"\nMachines, for --topology and `mslc topo`:\n{_columns(sections['machines'])}")
    return 0


def _columns(summaries: dict[str, str]) -> str:
    width = max(map(len, summaries), default=0)
    return "\n".join(f"{name:{width}}  {summary}" for name, summary in summaries.items())
