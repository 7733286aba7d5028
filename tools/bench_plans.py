"""Times whole `mslc` processes on MSCCL++ plans: CPU seconds and peak memory.

It compiles library algorithms, verification included, in series whose plans are about ten times
apart in operations. With --corpus it instead verifies the large published plans, and compares the
errors with those that the corpus's README lists.
"""

import argparse
import compileall
import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import msl
from tools.bench_compile import cells
from tools.peer import MSLC, Measurement, errors_of, measure
from tools.plan_corpus import LARGE_FILE_BYTES, published_plans

START_UP = "allreduce_one_shot --protocol LL --ranks 2"
"""A plan so small that its time and memory are those of starting Python and importing msl."""

_HIERARCHICAL = "allreduce_hierarchical --protocol LL --within allpairs --across one_shot"
TIMED = [f"{_HIERARCHICAL} --gpus-per-node 8 --nodes {nodes}" for nodes in (4, 8)]
SERIES = [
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
    measured: dict[str, list[Measurement]] = {arguments: [] for arguments in commands}
    for _ in range(runs):  # the commands take turns, so that a busy spell slows them alike
        for arguments, plan in plans.items():
            run = measure([MSLC, "compile", *arguments.split(), "--target", "mscclpp"], plan)
            if run.status:
                sys.exit(errors_of(plan).read_text())
            measured[arguments].append(run)
    best = {arguments: fastest(measured[arguments]) for arguments in commands}
    operations = {arguments: count_operations(plan) for arguments, plan in plans.items()}

    print("| Algorithm | Operations | CPU s | MB |")
    print("|---|---:|---:|---:|")
    for arguments in commands:
        label = f"{arguments} (start-up)" if arguments == START_UP else arguments
        print(f"| {label} | {operations[arguments]:,} | {cells(best[arguments])} |")
    print("\n| Growth | Operations | Time | Memory | Time less start-up | Memory less start-up |")
    print("|---|---:|---:|---:|---:|---:|")
    for small, large in SERIES:
        times = [best[arguments].cpu_seconds for arguments in (START_UP, small, large)]
        memory = [best[arguments].peak_megabytes for arguments in (START_UP, small, large)]
        ratios = (
            operations[large] / operations[small],
            times[2] / times[1],
            memory[2] / memory[1],
            (times[2] - times[0]) / (times[1] - times[0]),
            (memory[2] - memory[0]) / (memory[1] - memory[0]),
        )
        growth = " | ".join(f"{ratio:.1f}x" for ratio in ratios)
        print(f"| {small} to {large.split()[-1]} | {growth} |")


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
