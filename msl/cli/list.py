"""`mslc list`: the library's algorithms."""

import inspect
import json

from msl.cli.options import command_parser
from msl.loader import library_algorithm, library_names


def main(arguments: list[str]) -> int:
    parser = command_parser("list")
    parser.add_argument("--json", action="store_true", help="print JSON")
    options = parser.parse_args(arguments)
    summaries = {
        name: (inspect.getdoc(library_algorithm(name)) or "").partition("\n")[0]
        for name in library_names()
    }
    if options.json:
        algorithms = [{"name": name, "summary": summary} for name, summary in summaries.items()]
        print(json.dumps({"algorithms": algorithms}, indent=2))
        return 0
    width = max(map(len, summaries), default=0)
    for name, summary in summaries.items():
        print(f"{name:{width}}  {summary}")
    return 0
