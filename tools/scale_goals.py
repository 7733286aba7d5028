"""The large commands that bench_scale.py times, and the goal of each."""

import shlex
import shutil
import statistics
from collections.abc import Sequence
from functools import cache, partial
from math import inf
from pathlib import Path
from typing import NamedTuple

from tools.bench_compile import EXAMPLES, cells, fastest
from tools.peer import Caps, Checkout, Measurement, Peer, errors_of, failure_of

JOB = """\
version = 1

[model]
layers = 32
width = 4096
ffn_width = 14336
heads = 32
kv_heads = 8
vocabulary = 128256

[training]
sequence = 4096
batch = 1024

[machine]
topology = "dgx_h100"
memory = "80 GiB"
"""
"""A model of 8 billion parameters, data parallel on all the GPUs of the machine."""
_JOBS = {
    "job": "nodes = 1",
    "job_256": "nodes = 32",
    "job_1024": "nodes = 128",
    "job_tp8": "nodes = 128\n[parallel]\ntp = 8",
}
"""The end of each job file that a command can name. The earlier `plan` has no --nodes."""
_REFUSAL_SECONDS = 5

PLANS = " --target mscclpp"


class Row(NamedTuple):
    """A command of mslc and its goal. In it, {out} is a new folder and {job...} a job file."""

    command: str
    speedup: float = 0
    """How many times less CPU time it must take than in the earlier checkout."""
    cpu_seconds: float = inf
    wall_seconds: float = inf
    megabytes: float = inf
    or_refusal_naming: str | None = None
    """With this, a quick refusal that has these words also meets the goal."""

    def goal(self) -> str:
        parts = {
            f"{self.speedup:g} times faster": self.speedup,
            f"under {self.cpu_seconds:g} s": self.cpu_seconds < inf,
            f"ends within {self.wall_seconds:g} s": self.wall_seconds < inf,
            f"under {self.megabytes:,g} MB": self.megabytes < inf,
        }
        goal = ", ".join(words for words, applies in parts.items() if applies)
        refusal = f", or refused in under {_REFUSAL_SECONDS} s" if self.or_refusal_naming else ""
        return (goal or "ends") + refusal


_TUNE = "tune allreduce --topology dgx_h100 -o {out} --nodes"
_ALLTOALL = "compile alltoall_two_step --nodes 128"
_XML_ROWS = {
    "tune-4": Row(f"{_TUNE} 4", speedup=5),
    "tune-16": Row(f"{_TUNE} 16", cpu_seconds=60, megabytes=1000),
    "tune-time-limit": Row(f"{_TUNE} 16 --time-limit 10", wall_seconds=15),
    "plan-256": Row("plan {job_256}", speedup=5),
    "plan-1024": Row("plan {job_1024} -o {out}", cpu_seconds=30, megabytes=1000),
    "synth": Row("synth allgather --topology 'torus(8,8,8)' --method greedy --chunks 1", speedup=3),
    "hierarchical": Row("compile allreduce_hierarchical --nodes 128", speedup=2),
    "alltoall": Row(_ALLTOALL, or_refusal_naming="alltoall_three_step"),
    "alltoall-rccl": Row(f"{_ALLTOALL} --target rccl", or_refusal_naming="alltoall_three_step"),
    "simulate": Row(
        "simulate alltoall_two_step --topology dgx_a100 --nodes 64 --sizes 1M", speedup=2
    ),
}
_PLAN_ROWS = {
    name: row._replace(speedup=0)
    for name, row in _XML_ROWS.items()
    if name not in ("simulate", "alltoall-rccl")
} | {
    # The data-parallel job's buckets divide into no plan, so one with tensor parallelism follows.
    "plan-1024": _XML_ROWS["plan-1024"]._replace(or_refusal_naming="pad the calls"),
    "plan-1024-tp8": _XML_ROWS["plan-1024"]._replace(command="plan {job_tp8} -o {out}"),
    # At the sizes above, these plans would be larger than msl verifies.
    "synth": Row("synth allgather --topology 'torus(4,4,4)' --method greedy --chunks 1"),
    "hierarchical": Row("compile allreduce_hierarchical --nodes 12"),
}
"""The earlier checkout has no plans, so only the goals that are not ratios apply to them."""
ROWS = {f"scale/xml/{name}": row for name, row in _XML_ROWS.items()} | {
    f"scale/plans/{name}": row._replace(command=row.command + PLANS)
    for name, row in _PLAN_ROWS.items()
}
PEER_ROWS = "peer/alltoall-512", "peer/mean"
_LARGEST_SPEEDUP, _LARGEST_MEMORY_SHARE, _MEAN_SPEEDUP = 25, 0.1, 20


class Outcome(NamedTuple):
    """The fastest run of a command, why it failed if it did, and its standard error."""

    taken: Measurement
    failure: str | None
    errors: str

    def __str__(self) -> str:
        return cells(self.taken).replace(" |", f" ({self.failure}) |" if self.failure else " |")

    @property
    def was_stopped(self) -> bool:
        return self.failure in ("out of time", "out of memory")


@cache
def outcome(checkout: Checkout, command: str, folder: Path, caps: Caps, runs: int) -> Outcome:
    out, output = folder / "out", folder / "stdout"
    jobs = {name: folder / f"{name}.toml" for name in _JOBS}
    for name, job in jobs.items():
        job.write_text(f"{JOB}{_JOBS[name]}\n")
    arguments = [word.format(out=out, **jobs) for word in shlex.split(command)]
    outcomes: list[Outcome] = []
    while len(outcomes) < runs and not any(each.was_stopped for each in outcomes):
        shutil.rmtree(out, ignore_errors=True)
        taken = checkout.run(arguments, output, caps)
        failure = failure_of(taken, output)
        outcomes.append(Outcome(taken, failure, errors_of(output).read_text()))
    return min(outcomes, key=lambda each: each.taken.cpu_seconds)


def check_rows(
    names: Sequence[str],
    ours: Checkout,
    released: Checkout | None,
    folder: Path,
    caps: Caps,
    runs: int,
) -> bool:
    """Prints a table of the named rows. Returns whether none misses its goal."""
    names = [name for name in names if name in ROWS]
    if names:
        print("| Row | Released, CPU s | MB | Now, CPU s | MB | Faster by | Goal | Result |")
        print("|---|---:|---:|---:|---:|---:|---|---|")
    results = []
    for name in names:
        row, before = ROWS[name], None
        if released and not row.command.endswith(PLANS):
            before = outcome(released, row.command, folder, caps, runs)
        now = outcome(ours, row.command, folder, caps, runs)
        speedup, faster = None, "-"
        if before:
            speedup = before.taken.cpu_seconds / now.taken.cpu_seconds
            faster = f"{'over ' if before.was_stopped else ''}{speedup:.1f}x"
        results.append(_result(row, now, speedup))
        wall = f", after {now.taken.wall_seconds:.1f} s" if row.wall_seconds < inf else ""
        times = f"{before or '- | -'} | {now} | {faster}"
        print(f"| {name} | {times} | {row.goal()} | {results[-1]}{wall} |", flush=True)
    return "MISSED" not in results


def _result(row: Row, now: Outcome, speedup: float | None) -> str:
    taken = now.taken
    is_within = (
        taken.cpu_seconds < row.cpu_seconds
        and taken.wall_seconds < row.wall_seconds
        and taken.peak_megabytes < row.megabytes
    )
    if row.or_refusal_naming and now.failure:
        is_met = taken.cpu_seconds < _REFUSAL_SECONDS and row.or_refusal_naming in now.errors
    elif row.speedup and speedup is None and not now.failure:
        return "needs --released"
    else:
        is_met = not now.failure and is_within and (speedup or 0) >= row.speedup
    return "met" if is_met else "MISSED"


def check_peer_rows(
    names: Sequence[str], ours: Checkout, peer: Peer | None, folder: Path, runs: int
) -> bool:
    """Prints the named comparisons with msccl-tools. Returns whether none misses its goal."""
    largest, mean = (name in names for name in PEER_ROWS)
    if not (largest or mean):
        return True
    if not peer:
        print("\nThe peer/ rows need --peer.")
        return True
    print("\n| Script and arguments | msccl-tools, CPU s | MB | mslc, CPU s | MB | Faster by |")
    print("|---|---:|---:|---:|---:|---:|")
    speedups = []
    for example in EXAMPLES if mean else EXAMPLES[-1:]:
        name, *arguments = example.split()
        with_mslc = partial(ours.run, ["compile", peer.script(name), "--", *arguments])
        theirs, now = fastest([partial(peer.compile, example), with_mslc], folder / "out.xml", runs)
        speedups.append(theirs.cpu_seconds / now.cpu_seconds)
        print(f"| {example} | {cells(theirs)} | {cells(now)} | {speedups[-1]:.1f}x |", flush=True)
    share = now.peak_megabytes / theirs.peak_megabytes
    results = {
        f"{PEER_ROWS[0]}: {speedups[-1]:.1f} times faster (goal: {_LARGEST_SPEEDUP}), in "
        f"{share:.1%} of the memory (goal: under {_LARGEST_MEMORY_SHARE:.0%})": (
            speedups[-1] >= _LARGEST_SPEEDUP and share < _LARGEST_MEMORY_SHARE
        )
    }
    if mean:
        speedup = statistics.geometric_mean(speedups)
        words = f"{PEER_ROWS[1]}: {speedup:.1f} times faster (goal: {_MEAN_SPEEDUP})"
        results[words] = speedup >= _MEAN_SPEEDUP
    print()
    for words, is_met in results.items():
        print(f"{words}: {'met' if is_met else 'MISSED'}")
    return all(results.values())
