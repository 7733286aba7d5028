"""`mslc run`: a schedule on real processes, checked against the backend and the emulator."""

from dataclasses import asdict

from msl.cli.arguments import call_parser, parse_call
from msl.cli.options import seconds, sizes
from msl.cli.output import diagnostic_record, prints_to_stderr, show, show_json, warn
from msl.distributed import RunReport, run
from msl.distributed.settings import DEFAULT_TIMEOUT, launcher_number, under_launcher


def main(arguments: list[str]) -> int:
    remarks = (
        "Starts the ranks on this machine, or under torchrun joins its job. "
        "This checks results; it does not time the GPU runtime."
    )
    parser = call_parser("run", "float32", "each that the file serves", remarks)
    add = parser.add_argument
    add(
        "--sizes", type=sizes, metavar="S,S,...", help="bytes (default: a few that the file admits)"
    )
    add("--backend", type=str.lower, help="gloo, or nccl (default: nccl for cuda, otherwise gloo)")
    add("--device", help="where the buffers are: cpu, or cuda (default: cuda for nccl)")
    words = f"how long a rank may keep others waiting (default: {DEFAULT_TIMEOUT:g})"
    add("--timeout", type=seconds, default=DEFAULT_TIMEOUT, metavar="SECONDS", help=words)
    options = parse_call(parser, arguments)
    with prints_to_stderr():
        report = run(
            options.file,
            **options.call,
            sizes=options.sizes,
            dtype=options.type or "float32",
            backend=options.backend,
            device=options.device,
            timeout=options.timeout,
        )
    if not under_launcher() or launcher_number("RANK") == 0:
        warn(report.diagnostics, options.quiet)
        if options.json:
            show_json(_record(report))
        else:
            show(str(report))
    return 0 if report.ok else 1


def _record(report: RunReport) -> dict[str, object]:
    rows = [asdict(row) for row in report.rows]
    return {
        "file": report.name,
        "ok": report.ok,
        **{name: getattr(report, name) for name in ("target", "collective", "ranks")},
        "backend": report.backend,
        "device": report.device,
        "type": report.dtype,
        "op": report.op,
        "rows": [{"bytes": row.pop("size"), **row} for row in rows],
        "diagnostics": list(map(diagnostic_record, report.diagnostics)),
    }
