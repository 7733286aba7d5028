"""`mslc plan`: checks a training job's layout, predicts its traffic, and tunes for it."""

import argparse
import json
from collections.abc import Sequence

from msl.cli.options import add_json, command_parser
from msl.cli.output import show, warn
from msl.diagnostics import Diagnostic, plural
from msl.ir.targets import TARGETS
from msl.planner import plan_job, search_layouts
from msl.planner.planning import FailedChecks
from msl.planner.report import LAYOUTS_SHOWN, ranking_text
from msl.planner.results import FORMAT_VERSION, Plan, Ranking, plain


def main(arguments: list[str]) -> int:
    parser = command_parser("plan")
    parser.epilog = "The exit status is 1 if a check fails. docs/planning.md lists a job's keys."
    add = parser.add_argument
    add("job", metavar="JOB.toml", help="the job file; - is standard input")
    add("--search", action="store_true", help="rank the layouts that the job leaves open")
    add("--top", type=_count, metavar="N", help=f"show N layouts (default: {LAYOUTS_SHOWN})")
    add("-o", "--output", metavar="DIR", help="write the bundle; with --search, the best layout's")
    add("--target", choices=list(TARGETS), help="the runtime (default: the job's, or msccl)")
    add("--no-tune", action="store_true", help="predict the stock library's times only")
    add_json(parser)
    options = parser.parse_args(arguments)
    if options.output is not None and options.no_tune:
        parser.error("-o writes tuned files, so it cannot go with --no-tune")
    if options.output in ("", "-"):
        parser.error("-o needs a folder")
    if options.top and not options.search:
        parser.error("--top needs --search")
    common = {"output": options.output, "target": options.target, "progress": not options.quiet}
    try:
        if options.search:
            _print_ranking(search_layouts(options.job, **common), options)
        else:
            _print_plan(plan_job(options.job, tune=not options.no_tune, **common), options)
    except FailedChecks as failure:
        if options.json:
            verdict = {"version": FORMAT_VERSION, "passed": False, "checks": plain(failure.checks)}
            print(json.dumps(verdict))
        raise
    return 0


def _print_plan(plan: Plan, options: argparse.Namespace) -> None:
    show(json.dumps(plan.as_dict()) if options.json else str(plan))
    _print_notes(plan.warnings, plan.notes, plan, options)


def _print_ranking(ranking: Ranking, options: argparse.Namespace) -> None:
    best = ranking.plan
    if options.json:
        show(json.dumps(ranking._replace(layouts=ranking.layouts[: options.top]).as_dict()))
    else:
        show(ranking_text(ranking, options.top or LAYOUTS_SHOWN))
    _print_notes(ranking.warnings, best.notes if best else (), best, options)


def _print_notes(
    warnings: Sequence[Diagnostic],
    notes: Sequence[str],
    plan: Plan | None,
    options: argparse.Namespace,
) -> None:
    if plan and options.output:
        written = f"wrote {plural(len(plan.files), 'file')} for {plan.target} in {options.output}"
        notes = [*notes, f"{written}; its env.sh loads them"]
    warn([*warnings, *(Diagnostic("plan", note, severity="note") for note in notes)], options.quiet)


def _count(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 10 and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)
