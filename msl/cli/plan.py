"""`mslc plan`: checks a training job's layout, predicts its traffic, and tunes for it."""

import argparse
from collections.abc import Sequence

from msl.activation import NO_FILES, PLAN_TARGET
from msl.cli.options import add_json, add_target, command_parser, output_folder
from msl.cli.output import note, show, show_json, warn
from msl.diagnostics import Diagnostic, plural
from msl.loader.flags import MACHINE_HELP, count
from msl.planner import plan_job, search_layouts
from msl.planner.planning import FailedChecks
from msl.planner.results import FORMAT_VERSION, LAYOUTS_SHOWN, Plan, Ranking, as_json, ranking_text


def main(arguments: list[str]) -> int:
    parser = command_parser("plan")
    parser.epilog = "The exit status is 1 if a check fails. docs/planning.md lists a job's keys."
    add = parser.add_argument
    add("job", metavar="JOB.toml", help="the job file; - is standard input")
    add("--search", action="store_true", help="rank the layouts that the job leaves open")
    add("--top", type=count, metavar="N", help=f"show N layouts (default: {LAYOUTS_SHOWN})")
    words = "write the bundle; with --search, the best layout's"
    add("-o", "--output", type=output_folder, metavar="DIR", help=words)
    add_target(parser, otherwise="the job's, or one that runs on its GPUs")
    add("--topology", metavar="MACHINE", help=f"{MACHINE_HELP} (default: the job's)")
    add("--nodes", type=count, metavar="N", help="copies of the machine (default: the job's)")
    words = "the folder of the files that the runtime ships: the baseline, and kept where they win"
    add("--against", metavar="DIR", help=words)
    words = "use at most N channels, as under NCCL_MAX_NCHANNELS=N"
    add("--max-channels", type=count, metavar="N", help=words)
    add("--no-tune", action="store_true", help="predict the stock library's times only")
    add_json(parser)
    options = parser.parse_args(arguments)
    if options.output is not None and options.no_tune:
        parser.error("-o writes tuned files, so it cannot go with --no-tune")
    if options.top and not options.search:
        parser.error("--top needs --search")
    is_for_files = options.against is not None or options.max_channels
    if options.search and options.output is None and is_for_files:
        parser.error("with --search, --against and --max-channels need -o")
    keys = "output", "target", "against", "max_channels", "topology", "nodes"
    common = {key: getattr(options, key) for key in keys}
    common["progress"] = not options.quiet
    try:
        if options.search:
            _print_ranking(search_layouts(options.job, **common), options)
        else:
            _print_plan(plan_job(options.job, tune=not options.no_tune, **common), options)
    except FailedChecks as failure:
        if options.json:
            show_json(
                {"version": FORMAT_VERSION, "passed": False, "checks": as_json(failure.checks)}
            )
        raise
    return 0


def _print_plan(plan: Plan, options: argparse.Namespace) -> None:
    if options.json:
        show_json(plan.as_dict())
    else:
        show(str(plan))
    _print_notes(plan.warnings, plan.notes, plan, options)


def _print_ranking(ranking: Ranking, options: argparse.Namespace) -> None:
    best = ranking.plan
    if options.json:
        show_json(ranking._replace(layouts=ranking.layouts[: options.top]).as_dict())
    else:
        show(ranking_text(ranking, options.top or LAYOUTS_SHOWN))
    if best:
        _print_notes(best.warnings, best.notes, best, options)
    else:
        _print_notes(ranking.warnings, (), None, options)


def _print_notes(
    warnings: Sequence[Diagnostic],
    notes: Sequence[str],
    plan: Plan | None,
    options: argparse.Namespace,
) -> None:
    if plan and options.output:
        written = f"wrote {plural(len(plan.files), 'file')} for {plan.target} in {options.output}"
        is_loaded = plan.target != PLAN_TARGET
        use = "loads them" if is_loaded else "names them to PlanCommunicator"
        notes = [*notes, f"{written}; its env.sh {use}" if plan.files else NO_FILES]
    warn(warnings, options.quiet)
    for text in notes:
        note(text, options.quiet)
