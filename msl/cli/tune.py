"""`mslc tune`: writes a bundle with the best file for each size range on a machine."""

import argparse
import os
import shlex
from typing import Any

from msl.activation import LIBRARY_VARIABLE
from msl.backends.registry import target_named
from msl.cli import options as shared
from msl.cli.output import note, prints_to_stderr, show, show_json, warn
from msl.diagnostics import plural, warning
from msl.ir.collectives import COLLECTIVES
from msl.ir.trace import PROTOCOLS
from msl.loader.flags import count
from msl.support.console import table_text
from msl.support.shared_libraries import RUNTIMES
from msl.tuner.calls import ELEMENT_BYTES
from msl.tuner.page import SIZE_COLUMNS, basis, size_rows
from msl.tuner.storage import CONFIRM, ENVIRONMENT, PAGE
from msl.tuner.tuning import tune

_PASSED_ON = (
    *("target", "min_bytes", "max_bytes", "sizes", "placement", "element_bytes", "root"),
    *("scripts", "protocols", "against", "max_files", "max_channels"),
    *("quick", "time_limit", "workers"),
)


def main(arguments: list[str]) -> int:
    parser = _parser()
    options = parser.parse_intermixed_args(arguments)
    shared.check_size_range(parser, options)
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
    if options.json:
        show_json(manifest)
    else:
        show(_report(manifest))
    usage = _usage(manifest, options.output, options.against is not None)
    for text in *manifest["notes"], usage:
        note(text, options.quiet)
    return 0


def _report(manifest: dict[str, Any]) -> str:
    tables = (
        f"{calls['title']}, for {manifest['target']}\n"
        f"{table_text([SIZE_COLUMNS, *size_rows(calls, manifest['files'])], '><>>>')}\n"
        f"{basis(calls)}"
        for calls in manifest["predictions"]
    )
    return "\n\n".join([*tables, manifest["baseline"]])


def _usage(manifest: dict[str, Any], folder: str, is_against: bool) -> str:
    """The closing note, which says how to deploy and measure the bundle."""
    environment, confirm, page = (
        shlex.quote(os.path.join(folder, name)) for name in (ENVIRONMENT, CONFIRM, PAGE)
    )
    files = manifest["files"]
    target = manifest["target"]
    carried = sum("carried_from" in file for file in files)
    written = plural(len(files), "verified file") + (f" ({carried} carried)" if carried else "")
    ranks = " or ".join(map(str, sorted({file["ranks"] for file in files})))
    lines = [
        f"wrote {written} for {target}; {page} charts it",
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
    help_text = ", ".join(COLLECTIVES)
    add("collectives", nargs="+", type=shared.collective, metavar="COLLECTIVE", help=help_text)
    shared.add_machine(parser)
    shared.add_target(
        parser, otherwise="the first that runs on the machine's GPUs", remark="; not mscclpp"
    )
    help_text = "the bundle's folder"
    add("-o", "--output", type=shared.output_folder, metavar="DIR", required=True, help=help_text)
    shared.add_json(parser)

    add = parser.add_argument_group("the calls").add_argument
    shared.add_size_range(add, "1GiB")
    add("--sizes", type=shared.sizes, metavar="S,S,...", help="tune for these, not powers of two")
    shared.add_placement(add, "both")
    help_text = "decides which sizes divide into a file's chunks (default: 4)"
    add("--element-bytes", type=count, choices=ELEMENT_BYTES, default=4, help=help_text)
    add("--root", type=int, metavar="RANK", help="the root that every rooted call will have")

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
