"""`mslc diagnose`: whether the result of a real run is off by rounding or by a bug."""

import argparse
import math
from dataclasses import asdict

from msl.cli import options as shared
from msl.cli.output import show, show_json, warn
from msl.diagnostics import plural
from msl.emulator.array_files import order_warnings, read_array, read_inputs
from msl.emulator.contract import per_rank
from msl.emulator.diagnosis.verdict import Verdict, diagnose
from msl.emulator.numerics import OPERATORS, TYPES, element_type


def main(arguments: list[str]) -> int:
    options = _parser().parse_args(arguments)
    warn([*order_warnings(options.inputs), *order_warnings(options.observed)])
    dtype = element_type(options.type) if options.type else None
    inputs = per_rank(read_inputs(options.inputs, options.type), "input", dtype)
    observed = [read_array(path, options.type) for path in options.observed]
    verdict = diagnose(
        inputs,
        observed if len(observed) > 1 else observed[0],
        op=options.op,
        collective=options.collective,
        root=options.root,
        tolerance=options.tolerance,
    )
    if options.json:
        show_json(verdict_record(verdict))
    else:
        first = next(array for array in inputs if array is not None)
        call = f"{plural(len(inputs), 'rank')} of {first.dtype.name} in shape {first.shape}"
        show(f"{verdict}\ntaken as: {options.collective} with {options.op}, on {call}")
    return 1 if verdict.kind == "error" else 0


def _parser() -> argparse.ArgumentParser:
    parser = shared.command_parser("diagnose")
    parser.epilog = "Files are .pt or .npy. The exit status is 1 if the result is an error."
    add = parser.add_argument
    words = "a file for each rank, or one whose first axis is the rank"
    add("--inputs", nargs="+", required=True, metavar="FILE", help=words)
    words = "the result: a file for each rank, or one file"
    add("--observed", nargs="+", required=True, metavar="FILE", help=words)
    words = "default: allreduce"
    add("--collective", type=shared.collective, default="allreduce", metavar="NAME", help=words)
    add("--op", choices=(*OPERATORS, "avg"), type=str.lower, default="sum", help="default: sum")
    add("--root", type=int, default=0, metavar="RANK", help="of a rooted collective (default: 0)")
    add("--type", choices=TYPES, metavar="TYPE", help="of the call (default: the inputs')")
    add("--tolerance", type=float, metavar="X", help="a further absolute error to allow")
    shared.add_json(parser)
    return parser


def verdict_record(verdict: Verdict) -> dict[str, object]:
    return asdict(verdict) | {
        "max_ulps": json_number(verdict.max_ulps),
        "first_wrong": [
            {"rank": rank, "position": at, "found": json_number(found), "exact": json_number(exact)}
            for rank, at, found, exact in verdict.first_wrong
        ],
    }


def json_number(value: float) -> float | str:
    """JSON has no infinity or NaN, so they become text."""
    return value if math.isfinite(value) else str(value)
