"""`mslc verify`: reports the faults of MSCCL XML files and MSCCL++ plans."""

import sys
from collections.abc import Iterator
from typing import Any

from msl.backends.findings import Finding
from msl.cli.options import SIZES_HELP, add_json, add_target, command_parser, positive_size
from msl.cli.output import diagnostic_record, show, show_json
from msl.diagnostics import MslError
from msl.pipeline import Report, verify_file


def main(arguments: list[str]) -> int:
    parser = command_parser("verify")
    parser.epilog = f"{SIZES_HELP} The exit status is 0 if every file is sound on some target."
    add = parser.add_argument
    words = (
        "MSCCL XML, an MSCCL++ plan (JSON) or a schedule of SCCL, TACCL or TE-CCL, "
        "plain or as .gz or .xz; - is standard input"
    )
    add("files", nargs="+", metavar="FILE", help=words)
    add_target(parser, otherwise="each one that loads the file's format")
    add("--max-bytes", type=positive_size, metavar="SIZE", help="replaces the file's own bound")
    add_json(parser)
    options = parser.parse_intermixed_args(arguments)
    records = []
    for path in options.files:
        try:
            report = verify_file(path, target=options.target, max_bytes=options.max_bytes)
        except MslError as error:
            print(error, file=sys.stderr)
            cause = diagnostic_record(error.diagnostics[0])
            records.append(_record(Report(path, {})) | {"error": cause})
            continue
        records.append(_record(report))
        if not options.json:
            show("\n".join(_lines(report, options.quiet)))
    if options.json:
        show_json(records)
    return 0 if all(record["sound"] for record in records) else 1


def _lines(report: Report, quiet: bool) -> Iterator[str]:
    """Each finding once, with the targets that it holds on; then a summary."""
    targets_of: dict[Finding, list[str]] = {}
    for target, findings in report.findings.items():
        for finding in findings:
            if finding.diagnostic.severity != "note" or not quiet:
                targets_of.setdefault(finding, []).append(target)
    for finding, targets in sorted(targets_of.items(), key=lambda item: not item[0].is_fault):
        where = f" (on {', '.join(targets)})" if len(report.findings) > 1 else ""
        yield str(finding.diagnostic._replace(message=finding.diagnostic.message + where))
    faulty = [target for target in report.findings if target not in report.sound_on]
    results = {"ok": report.sound_on, "faulty": faulty}
    summary = (f"{result} on {', '.join(names)}" for result, names in results.items() if names)
    yield f"{report.file}: {'; '.join(summary)}"


def _record(report: Report) -> dict[str, Any]:
    findings = [
        {
            "target": target,
            **diagnostic_record(finding.diagnostic),
            "safe_bytes": finding.safe_bytes,
        }
        for target, found in report.findings.items()
        for finding in found
    ]
    return {
        "file": report.file,
        "sound": bool(report.sound_on),
        "targets": {target: target in report.sound_on for target in report.findings},
        "findings": [fields for fields in findings if fields["severity"] == "error"],
        "notes": [fields for fields in findings if fields["severity"] != "error"],
    }
