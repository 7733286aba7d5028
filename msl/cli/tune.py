"""`mslc tune`: writes a bundle with the best file for each size range on a machine."""

import argparse
import os
import shlex
from pathlib import Path
from typing import Any

from msl.activation import LIBRARY_VARIABLE, NO_FILES, holds_plans
from msl.backends.registry import target_named
from msl.cli import options as shared
from msl.cli.output import note, prints_to_stderr, show, show_json, warn, write_result
from msl.diagnostics import plural, warning
from msl.ir.collectives import COLLECTIVES
from msl.ir.trace import PROTOCOLS
from msl.loader.flags import count
from msl.support.console import table_text
from msl.support.csv_text import csv_text
from msl.support.outputs import check_output
from msl.support.shared_libraries import RUNTIMES
from msl.tuner.calls import ELEMENT_BYTES
from msl.tuner.page import TEXT_COLUMNS, basis, coverage, csv_rows, size_columns, size_rows
from msl.tuner.plans import needs_own_buffers
from msl.tuner.storage import CONFIRM, ENTRIES, ENVIRONMENT, PAGE
from msl.tuner.tuning import tune

_PASSED_ON = (
    *("target", "min_bytes", "max_bytes", "sizes", "placement", "element_bytes", "root"),
    *("scripts", "protocols", "against", "max_files", "max_channels"),
    *("quick", "time_limit", "workers", "multiple_of", "calls", "ranks", "zero_copy", "switch"),
)


def main(arguments: list[str]) -> int:
    parser = _parser()
    options = parser.parse_intermixed_args(arguments)
    shared.check_size_range(parser, options)
    if not options.collectives and not options.calls:
        parser.error("name at least one COLLECTIVE, or give a job's --calls")
    if options.csv == "-" and options.json:
        parser.error("--csv - and --json would both write to standard output")
    if options.csv and options.csv != "-":
        options.csv = os.path.abspath(options.csv)  # a script may change directory
        _check_csv(parser, options)
    topology = shared.machine(options)
    # A name goes into the recipes; a file may be a pipe, which cannot be read again.
    is_file = getattr(topology, "file", None) or topology.taper  # a name lacks the taper too
    with prints_to_stderr():
        manifest = tune(
            options.collectives,
            topology if is_file else options.topology,
            options.output,
            nodes=None if is_file else options.nodes,
            progress=not options.quiet,
            **{name: getattr(options, name) for name in _PASSED_ON},
        )
    warn(map(warning, manifest["hazard_codes"], manifest["hazards"]))
    if options.csv:
        write_result(csv_text(csv_rows(manifest)), options.csv)
    if options.json:
        show_json(manifest)
    elif options.csv != "-":
        show(_report(manifest))
    usage = _usage(manifest, options.output, options.against is not None)
    # With CSV in place of the report, its closing lines must still be seen.
    closing = _closing_lines(manifest) if options.csv == "-" else []
    for text in *closing, *manifest["notes"], usage:
        note(text, options.quiet)
    return 0


def _check_csv(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    """Fails before the search if the file could not be written after it, or only at a loss."""
    shared.protect_inputs(
        parser, options.csv, [options.topology, *options.scripts, *(options.calls or ())]
    )
    path, bundle = Path(options.csv).resolve(), Path(options.output).resolve()
    if path == bundle or any(path.is_relative_to(bundle / name) for name in ENTRIES):
        parser.error(f"--csv {options.csv} would be a part of the bundle; name another file")
    if path.parent != bundle:  # that folder may not exist yet
        check_output(options.csv)
        if not path.parent.is_dir():
            parser.error(f"--csv {options.csv} lies in a folder that does not exist")


def _report(manifest: dict[str, Any]) -> str:
    parts = []
    for calls in manifest["predictions"]:
        columns = size_columns(calls)
        alignment = "".join("<" if name in TEXT_COLUMNS else ">" for name in columns)
        table = table_text([columns, *size_rows(calls, manifest["files"])], alignment)
        parts.append(
            "\n".join([f"{calls['title']}, for {manifest['target']}", table, *basis(calls)])
        )
    return "\n\n".join([*parts, "\n".join(_closing_lines(manifest))])


def _closing_lines(manifest: dict[str, Any]) -> list[str]:
    lines = [manifest["baseline"]]
    if "calls" in manifest:
        lines += coverage(manifest["calls"])
    if manifest.get("conditions"):
        conditions = (condition["text"] for condition in manifest["conditions"])
        lines.append("\n  - ".join(["Conditions on the caller:", *conditions]))
    return lines


def _usage(manifest: dict[str, Any], folder: str, is_against: bool) -> str:
    """The closing note, which says how to deploy and measure the bundle."""
    environment, confirm, page = (
        shlex.quote(os.path.join(folder, name)) for name in (ENVIRONMENT, CONFIRM, PAGE)
    )
    files = manifest["files"]
    if not files:
        return f"{NO_FILES}; {page} has the times"
    target = manifest["target"]
    carried = sum("carried_from" in file for file in files)
    written = plural(len(files), "verified file") + (f" ({carried} carried)" if carried else "")
    ranks = " or ".join(map(str, sorted({file["ranks"] for file in files})))
    lines = [f"wrote {written} for {target}; {page} charts it"]
    if holds_plans(manifest):
        use = f"use it from PyTorch with msl.distributed.PlanCommunicator({folder!r})"
        if needs_own_buffers(manifest["conditions"]):
            use = "hand its plans to mscclpp.Executor yourself, as it has zero-copy ones"
        lines += "it needs MSCCL++ 0.9 or later, beside stock NCCL or RCCL", use
        return "\n  ".join([*lines, f"the times are predicted; {confirm} measures them"])
    lines += [
        f"it needs {RUNTIMES[target].description}; set {LIBRARY_VARIABLE} to its path",
        f"use it with `source {environment}`, or msl.activate({folder!r}) before importing torch",
        f"every group of {ranks} ranks will select these files, wherever it lies",
    ]
    if target_named(target).reads_folder and not is_against:
        lines.append(
            "while it is in use, the runtime loads none of the files that came with it; "
            "--against keeps their gains"
        )
    lines.append(f"the times are predicted; {confirm} measures them with nccl-tests or rccl-tests")
    return "\n  ".join(lines)


def _protocols(text: str) -> list[str]:
    return [shared.protocol(word) for word in text.split(",")]


def _parser() -> argparse.ArgumentParser:
    parser = shared.command_parser("tune")
    parser.epilog = shared.SIZES_HELP
    add = parser.add_argument
    help_text = f"{', '.join(COLLECTIVES)}; with --calls, by default all that the log has"
    add("collectives", nargs="*", type=shared.collective, metavar="COLLECTIVE", help=help_text)
    shared.add_machine(parser)
    help_text = "tune for groups of N consecutive ranks, such as a part of a node"
    add("--ranks", type=count, metavar="N", help=help_text)
    shared.add_target(parser, otherwise="the first for XML that runs on the machine's GPUs")
    help_text = "the bundle's folder"
    add("-o", "--output", type=shared.output_folder, metavar="DIR", required=True, help=help_text)
    shared.add_json(parser)
    help_text = "also write the predictions as CSV; with -, print that instead of the tables"
    add("--csv", type=shared.output_path, metavar="FILE", help=help_text)

    add = parser.add_argument_group("the calls").add_argument
    shared.add_size_range(add, "1GiB")
    add("--sizes", type=shared.sizes, metavar="S,S,...", help="tune for these, not powers of two")
    help_text = "every call has a multiple of N elements, and the files must serve all such calls"
    add("--multiple-of", type=count, metavar="N", help=help_text)
    help_text = "tune for the calls in a job's NCCL_DEBUG_SUBSYS=COLL output, by their counts"
    add("--calls", nargs="+", action="extend", metavar="LOG", help=help_text)
    shared.add_placement(add, "both")
    help_text = "decides which sizes divide into a file's chunks (default: 4)"
    add("--element-bytes", type=count, choices=ELEMENT_BYTES, default=4, help=help_text)
    add("--root", type=int, metavar="RANK", help="the root that every rooted call will have")

    add = parser.add_argument_group("the caller of plans, for --target mscclpp").add_argument
    help_text = "also try plans that reach peers' buffers, which you must then allocate yourself"
    add("--zero-copy", action="store_true", help=help_text)
    help_text = "try plans that reduce and multicast in NVSwitch (default: if the machine can)"
    add("--switch", action=argparse.BooleanOptionalAction, help=help_text)

    add = parser.add_argument_group("the search").add_argument
    help_text = "also try a script, with any arguments in the same quotes, or XML; may be repeated"
    add("--script", dest="scripts", action="append", default=[], metavar="FILE", help=help_text)
    add("--protocols", type=_protocols, default=PROTOCOLS, metavar="P,P", help="only these")
    help_text = (
        "the runtime's own folder of XML: beat its files, and carry those that are not beaten"
    )
    add("--against", metavar="DIR", help=help_text)
    add("--max-files", type=count, metavar="N", help="tune at most N files")
    help_text = "use at most N channels, as under NCCL_MAX_NCHANNELS=N"
    add("--max-channels", type=count, metavar="N", help=help_text)
    add("--quick", action="store_true", help="try only the likeliest few, and synthesize nothing")
    add("--time-limit", type=shared.seconds, metavar="SECONDS", help="then take the best so far")
    add("--workers", type=count, metavar="N", help="processes (default: one for each core)")
    return parser
