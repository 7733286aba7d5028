"""Times whole `mslc` processes on MSCCL++ plans: CPU seconds and peak memory.

It compiles library algorithms, verification included, in series whose plans are about ten times
apart in operations. With --corpus it instead verifies the large published plans, and compares the
errors with those that the corpus's README lists.
"""

import argparse
import compileall
import gc
import json
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from multiprocessing import get_context
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import msl
from tools.bench_compile import cells
from tools.peer import MSLC, Measurement, errors_of, measure
from tools.plan_corpus import LARGE_FILE_BYTES, published_plans

START_UP = "allreduce_one_shot --protocol LL --ranks 2"
"""A plan so small that its time and memory are those of starting Python and importing msl."""

_HIERARCHICAL = (
    "allreduce_hierarchical --protocol LL --within allpairs --across one_shot --gpus-per-node 8"
)
TIMED = [f"{_HIERARCHICAL} --nodes {nodes}" for nodes in (4, 8)]
SERIES = [
    [f"{_HIERARCHICAL} --nodes {nodes}" for nodes in (2, 16)],
    [f"allreduce_ring --protocol LL --ranks {ranks}" for ranks in (20, 62)],
    [f"allreduce_allpairs --protocol Simple --ranks {ranks}" for ranks in (10, 31)],
    [f"alltoall_direct --protocol LL --ranks {ranks}" for ranks in (20, 63)],
    [f"alltoall_direct --protocol Simple --ranks {ranks}" for ranks in (10, 31)],
]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, metavar="FOLDER", help="plans, with their README.md")
    parser.add_argument("--runs", type=int, default=5, help="report the fastest of this many")
    options = parser.parse_args()
    for package in msl.__path__:  # or each process would be timed compiling msl's own source
        compileall.compile_dir(package, quiet=2)
    with tempfile.TemporaryDirectory() as folder:
        if options.corpus:
            return verify_corpus(options.corpus, Path(folder), options.runs)
        compile_library(Path(folder), options.runs)
    return 0


def compile_library(folder: Path, runs: int) -> None:
    commands = [START_UP, *TIMED, *(arguments for series in SERIES for arguments in series)]
    plans = {arguments: folder / f"{number}.json" for number, arguments in enumerate(commands)}
    whole: dict[str, list[Measurement]] = {arguments: [] for arguments in commands}
    after_start_up: dict[str, list[float]] = {arguments: [] for arguments in commands}
    for _ in range(runs):  # the commands take turns, so that a busy spell slows them alike
        for arguments, plan in plans.items():
            whole[arguments].append(measure([MSLC, *compile_command(arguments)], plan))
            if whole[arguments][-1].status:
                sys.exit(errors_of(plan).read_text())
            with get_context("spawn").Pool(1) as pool:
                after_start_up[arguments].append(pool.apply(seconds_after_start_up, [arguments]))
    best = {arguments: fastest(whole[arguments]) for arguments in commands}
    seconds = {arguments: min(after_start_up[arguments]) for arguments in commands}
    operations = {arguments: count_operations(plan) for arguments, plan in plans.items()}

    print("| Algorithm | Operations | CPU s | MB | CPU s after start-up |")
    print("|---|---:|---:|---:|---:|")
    for arguments in commands:
        label = f"{arguments} (start-up)" if arguments == START_UP else arguments
        values = f"{operations[arguments]:,} | {cells(best[arguments])} | {seconds[arguments]:.2f}"
        print(f"| {label} | {values} |")
    print("\n| Growth | Operations | Time | Memory | Time after start-up | Memory above start-up |")
    print("|---|---:|---:|---:|---:|---:|")
    idle = best[START_UP].peak_megabytes
    for small, large in SERIES:
        ratios = (
            operations[large] / operations[small],
            best[large].cpu_seconds / best[small].cpu_seconds,
            best[large].peak_megabytes / best[small].peak_megabytes,
            seconds[large] / seconds[small],
            (best[large].peak_megabytes - idle) / (best[small].peak_megabytes - idle),
        )
        growth = " | ".join(f"{ratio:.1f}x" for ratio in ratios)
        print(f"| {small} to {large.split()[-1]} | {growth} |")


def compile_command(arguments: str) -> list[str]:
    return ["compile", *arguments.split(), "--target", "mscclpp"]


def seconds_after_start_up(arguments: str) -> float:
    """The CPU time of one compile, in a new process that has imported all that it needs.

    The process first compiles the same algorithm for 2 ranks or nodes. For a small plan, the
    difference between two whole processes would be mostly noise.
    """
    from msl.cli.main import main as mslc

    gc.set_threshold(2_000_000)  # as the installed command does
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        mslc(compile_command(f"{arguments.rpartition(' ')[0]} 2"))
        start = time.thread_time()  # the threads that numpy starts spin for a while
        status = mslc(compile_command(arguments))
        seconds = time.thread_time() - start
    if status:
        raise RuntimeError(f"mslc exited with status {status} on {arguments}")
    return seconds


def verify_corpus(corpus: Path, folder: Path, runs: int) -> int:
    """Returns 1 if the errors of any plan are not the listed ones."""
    print("| Plan | Operations | CPU s | MB | Errors | As listed |")
    print("|---|---:|---:|---:|---|---|")
    plan, report = folder / "plan.json", folder / "report.json"
    status = 0
    for published in published_plans(corpus):
        if plan.write_bytes(published.read()) <= LARGE_FILE_BYTES:
            continue
        best = fastest(
            [measure([MSLC, "verify", "--json", str(plan)], report) for _ in range(runs)]
        )
        errors = error_codes(report)
        is_as_listed = errors == published.errors and bool(best.status) == bool(errors)
        if not is_as_listed:
            status = 1
        found = f"{', '.join(sorted(errors)) or 'none'} | {'yes' if is_as_listed else 'NO'}"
        print(f"| {published.path.name} | {count_operations(plan):,} | {cells(best)} | {found} |")
    return status


def fastest(runs: Sequence[Measurement]) -> Measurement:
    return min(runs, key=lambda run: run.cpu_seconds)


def error_codes(report: Path) -> set[str]:
    [result] = json.loads(report.read_text())
    return {finding["code"] for finding in result["findings"]}


def count_operations(plan: Path) -> int:
    """The operations of all ranks as the file lists them, with each pipeline's body once."""
    with plan.open("rb") as lines:
        return sum(line.count(b'"name":') for line in lines) - 1  # the plan has a name too


if __name__ == "__main__":
    sys.exit(main())
