"""`mslc list`: the library's algorithms and machines."""

import inspect

from msl.cli.options import add_json, command_parser
from msl.cli.output import show_json
from msl.library.names import library_algorithm, library_names
from msl.topology.builtin import built_in_machine, machine_names


def main(arguments: list[str]) -> int:
    parser = command_parser("list")
    add_json(parser)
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
        show_json(listed)
    else:
        print(_columns(sections["algorithms"]))
        print(f"\nMachines, for --topology and `mslc topo`:\n{_columns(sections['machines'])}")
    return 0


def _columns(summaries: dict[str, str]) -> str:
    width = max(map(len, summaries), default=0)
    return "\n".join(f"{name:{width}}  {summary}" for name, summary in summaries.items())
