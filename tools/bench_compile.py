"""Times whole `mslc compile` processes, verification included: CPU seconds and peak memory.

With --peer it runs msccl-tools' example scripts through both compilers. Without, it times msl's
own library, in pairs that are about ten times apart in steps.
"""

import argparse
import compileall
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import msl
from tools.peer import MSLC, Measurement, Peer, add_peer_options, errors_of, measure

EXAMPLES = [
    "allreduce_a100_ring 64 1 1",
    "allgather_ring 128 1 1",
    "allreduce_recursive_doubling_halving 64 1",
    "allreduce_a100_allpairs 16 1",
    "hierarchical_allreduce 8 8 1 --schedule manual",
    "alltoall_a100_three_step 9 8 1",
    "alltoall_a100_two_step 16 8",
    "alltoall_a100_two_step 64 8",
]
SMALL_EXAMPLE = "allreduce_a100_ring 8 1 1"
LIBRARY = [
    ["allreduce_halving_doubling --ranks 8"],
    ["allreduce_allpairs --ranks 16"],
    ["allreduce_ring --ranks 40", "allreduce_ring --ranks 126", "allreduce_ring --ranks 400"],
    [f"alltoall_two_step --nodes {nodes}" for nodes in (6, 20, 64)],
]
_SECONDS_PER_COMMAND = 30
"""A slow command stops repeating after this long."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_peer_options(parser, required=False)
    parser.add_argument("--runs", type=int, default=9, help="report the fastest of this many")
    options = parser.parse_args()
    # Neither compiler should be timed compiling its own source.
    for folder in (*msl.__path__, *([options.peer / "msccl"] if options.peer else [])):
        compileall.compile_dir(folder, quiet=2)
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "out.xml"
        if options.peer:
            beside_peer(Peer(options.peer, options.peer_python), output, options.runs)
        else:
            library(output, options.runs)


def beside_peer(peer: Peer, output: Path, runs: int) -> None:
    print(
        "| Script and arguments | Steps | msccl-tools, CPU s | MB | mslc, CPU s | MB | Faster by |"
    )
    print("|---|---:|---:|---:|---:|---:|---:|")
    ratios = []
    for example in [*EXAMPLES, SMALL_EXAMPLE]:
        both = peer.compile, peer.compile_with_mslc
        theirs, ours = fastest([partial(compiler, example) for compiler in both], output, runs)
        ratios.append(theirs.cpu_seconds / ours.cpu_seconds)
        row = f"{count_steps(output):,} | {cells(theirs)} | {cells(ours)} | {ratios[-1]:.1f}x"
        print(f"| {example} | {row} |", flush=True)
        if example == EXAMPLES[-1]:
            [check] = fastest(
                [partial(measure, [MSLC, "verify", str(output)])], output.with_name("report"), runs
            )
            share = check.cpu_seconds / theirs.cpu_seconds
    mean = statistics.geometric_mean(ratios[: len(EXAMPLES)])
    print(f"\nGeometric mean of the first {len(EXAMPLES)} rows: {mean:.1f}x")
    print(
        f"`mslc verify` on the largest file, for all targets: {check.cpu_seconds:.1f} s and "
        f"{check.peak_megabytes:,.0f} MB, {share:.0%} of msccl-tools' time to write it"
    )


def library(output: Path, runs: int) -> None:
    print("| Algorithm | Steps | CPU s | MB | Against the row above: steps, time, memory |")
    print("|---|---:|---:|---:|---|")
    for series in LIBRARY:
        before: tuple[float, ...] = ()
        for arguments in series:
            [taken] = fastest(
                [partial(measure, [MSLC, "compile", *arguments.split()])], output, runs
            )
            now = count_steps(output), taken.cpu_seconds, taken.peak_megabytes
            growth = ", ".join(f"{new / old:.1f}x" for new, old in zip(now, before, strict=False))
            print(f"| {arguments} | {now[0]:,} | {cells(taken)} | {growth} |", flush=True)
            before = now


def fastest(
    commands: list[Callable[[Path], Measurement]], output: Path, runs: int
) -> list[Measurement]:
    """Each command's fastest run. They take turns, so that a busy spell slows them alike."""
    taken: list[list[Measurement]] = [[] for _ in commands]
    for _ in range(runs):
        for command, so_far in zip(commands, taken, strict=True):
            if sum(run.wall_seconds for run in so_far) < _SECONDS_PER_COMMAND:
                so_far.append(command(output))
                if so_far[-1].status:
                    sys.exit(errors_of(output).read_text())
                if command is commands[-1]:
                    output.replace(output.with_suffix(".last"))
    output.with_suffix(".last").replace(output)
    return [min(so_far, key=lambda run: run.cpu_seconds) for so_far in taken]


def cells(taken: Measurement) -> str:
    return f"{taken.cpu_seconds:.2f} | {taken.peak_megabytes:,.0f}"


def count_steps(xml: Path) -> int:
    with xml.open("rb") as lines:
        return sum(b"<step " in line for line in lines)


if __name__ == "__main__":
    main()
