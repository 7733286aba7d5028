"""`mslc calibrate`: fits a machine file to benchmark logs, and compares a bundle with them."""

import argparse
import shlex

from msl.calibration import Calibrated, calibrate
from msl.calibration.failures import DROPPED
from msl.calibration.results import LOST
from msl.cli import options as shared
from msl.cli.output import diagnostic_record, note, show, show_json, warn, write_result
from msl.loader.flags import count
from msl.topology import load_topology


def main(arguments: list[str]) -> int:
    parser = _parser()
    options = parser.parse_intermixed_args(arguments)
    if not (options.logs or options.stock or options.bundle):
        parser.error("name at least one LOG")
    if options.json and options.output == "-":
        parser.error("--json and -o - both need standard output")
    result = calibrate(
        options.logs,
        load_topology(options.topology),
        None if options.output == "-" else options.output,
        progress=not options.quiet,
        **{
            key: getattr(options, key)
            for key in ("nodes", "ranks", "collective", "bundle", "stock")
        },
    )
    warn([*result.topology.warnings, *result.diagnostics], options.quiet)
    if options.json:
        diagnostics = [diagnostic_record(each) for each in result.diagnostics]
        show_json(result.as_data() | {"diagnostics": diagnostics})
    elif options.output == "-":
        write_result(result.text, None)
        note(f"\n{result.report()}", options.quiet)
    else:
        show(result.report())
    if options.output != "-":
        note(_next_step(result, options), options.quiet)
    return 0


def _next_step(result: Calibrated, options: argparse.Namespace) -> str:
    if not options.output:
        return "nothing was written; -o FILE keeps the fitted machine"
    flags = ["--topology", options.output]
    for name in "nodes", "ranks":
        if value := getattr(options, name):
            flags += f"--{name}", str(value)
    has_lost = any(outcome.verdict == LOST for outcome in result.outcomes)
    if has_lost or any(each.code == DROPPED for each in result.diagnostics):
        what = "lost" if has_lost else "failed"
        return f"wrote {options.output}; to drop what {what}, tune again with {shlex.join(flags)}"
    return f"wrote {options.output}; use it with {shlex.join(flags)}"


def _parser() -> argparse.ArgumentParser:
    parser = shared.command_parser("calibrate")
    parser.epilog = "To add to an earlier calibration, give its file as the machine."
    add = parser.add_argument
    help_text = "output of nccl-tests, rccl-tests or MSCCL++'s executor test; - is standard input"
    add("logs", nargs="*", metavar="LOG", help=help_text)
    shared.add_machine(parser)
    help_text = "write the fitted machine file; - is standard output"
    add("-o", "--output", type=shared.output_name, metavar="FILE", help=help_text)
    add("--ranks", type=count, metavar="N", help="the logs are of N GPUs, such as part of a node")
    add("--collective", metavar="NAME", help="the collective of runs that do not name theirs")
    help_text = (
        "the bundle, or the one file, that the logs timed: compare it with its predictions, and "
        "fit the simulator (default logs: those that its confirm.sh kept)"
    )
    add("--bundle", type=shared.output_path, metavar="DIR", help=help_text)
    help_text = "a log of the stock library, where that is not plain; may be repeated"
    add("--stock", action="append", default=[], metavar="LOG", help=help_text)
    shared.add_json(parser)
    return parser
