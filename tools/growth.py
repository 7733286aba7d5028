"""Checks that ten times the ranks or steps cost at most twelve times the time and memory.

A series runs one command at three sizes. The first is so small that it measures start-up, and the
third has about ten times the work of the second.
"""

import shlex
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import cache, reduce
from math import log2
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tools.bench_compile import count_steps
from tools.bench_plans import count_operations
from tools.benchmark_logs import log_text
from tools.peer import Caps, Checkout, Measurement
from tools.scale_goals import PLANS, Outcome, outcome

MAX_COST_PER_WORK = 1.2
_GPUS = 8
_LEAST_SECONDS, _LEAST_MEGABYTES = 0.2, 10
"""A smaller cost above start-up is mostly noise, so no ratio is taken of it."""


class Series(NamedTuple):
    """A command of mslc, in which {n} is each of `sizes` in turn."""

    command: str
    sizes: tuple[int, int, int]
    file: str | None = None
    """The command that prints {file}, whose steps are the work. Without it, {n} is."""
    write_inputs: Callable[[Path, int], None] | None = None
    """Fills the folder {inputs} for one of `sizes`."""


def _write_log(folder: Path, nodes: int) -> None:
    times = {1 << power: 20 * log2(2 * nodes) + (1 << power) / 2e5 for power in range(10, 31)}
    (folder / "stock.log").write_text(log_text("allreduce", times, _GPUS * nodes, nodes, "H100"))


def _write_sum(folder: Path, ranks: int) -> None:
    inputs = np.random.default_rng(0).standard_normal((ranks, 1 << 17)).astype(np.float16)
    np.save(folder / "inputs.npy", inputs)
    np.save(folder / "sum.npy", reduce(np.add, inputs))


def _on_files(
    name: str, algorithm: str, sizes: tuple[int, int, int], target: str, machine: str | None
) -> Iterator[tuple[str, Series]]:
    """Compiling an algorithm, verifying its file, and with `machine` all else that reads one."""
    file = f"compile {algorithm} --target {target}"
    yield f"compile/{name}", Series(file, sizes, file)
    commands = {"verify": "verify {file}"}
    if machine:
        commands |= {
            "simulate": f"simulate {{file}} --topology {machine} --nodes {{n}} --sizes 1M",
            "emulate": "emulate {file} --count {ranks}",
            "view": "view {file} -o {out}.html",
            "export": "export {file} --format chakra --size {ranks}K -o {out}-et",
        }
        if target != "mscclpp":
            commands["repair"] = "compile {file}"
    for command, words in commands.items():
        yield f"{command}/{name}", Series(f"{words} --target {target}", sizes, file)


def _all_series() -> Iterator[tuple[str, Series]]:
    ring = "allreduce_ring --ranks {ranks} --protocol"
    two_levels = "allreduce_hierarchical --nodes {n} --protocol"
    alltoall = "alltoall_two_step --nodes {n} --protocol"
    for protocol in "Simple", "LL", "LL128":
        for target, machine in ("msccl", "dgx_a100"), ("azure", None), ("rccl", "mi300x"):
            chosen, kind = f"{protocol} --keep-protocol", f"{target}/{protocol}"
            yield from _on_files(f"ring/{kind}", f"{ring} {chosen}", (1, 10, 32), target, machine)
            for name, algorithm, sizes in (
                ("hierarchical", two_levels, (2, 16, 60)),
                ("alltoall", alltoall, (2, 10, 31)),
            ):
                yield from _on_files(f"{name}/{kind}", f"{algorithm} {chosen}", sizes, target, None)
    for protocol in "Simple", "LL":
        kind = f"mscclpp/{protocol}"
        in_nodes = f"{ring} {protocol} --gpus-per-node {_GPUS}"
        yield from _on_files(f"ring/{kind}", in_nodes, (1, 3, 9), "mscclpp", "dgx_h100")
        yield from _on_files(
            f"alltoall/{kind}", f"{alltoall} {protocol}", (2, 3, 9), "mscclpp", None
        )
    three_hops = f"{two_levels} LL --within allpairs --across one_shot"
    yield from _on_files("hierarchical/mscclpp/LL", three_hops, (1, 4, 32), "mscclpp", None)

    instances = "compile allreduce_ring --ranks 4 --instances {n}"
    yield "run/ring", Series("run {file} --sizes 120K", (1, 3, 30), instances)
    yield "topo", Series("topo dgx_h100 --nodes {n}", (1, 12, 120))
    calibrate = "calibrate {inputs}/stock.log --topology dgx_h100 --nodes {n} -o {out}.toml"
    yield "calibrate", Series(calibrate, (2, 12, 120), write_inputs=_write_log)
    diagnose = "diagnose --inputs {inputs}/inputs.npy --observed {inputs}/sum.npy"
    yield "diagnose", Series(diagnose, (2, 24, 240), write_inputs=_write_sum)
    for name, flag in ("xml", ""), ("plans", PLANS):
        greedy = f"synth allgather --topology 'torus({{n}},{{n}})' --method greedy --chunks 1{flag}"
        trees = "synth allgather --topology dgx_a100 --nodes {n} --method trees"
        trees += f" --instances 1{flag}"
        tune = f"tune allreduce --topology dgx_h100 --nodes {{n}} -o {{out}}{flag}"
        small, large = ((5, 9), (3, 9)) if flag else ((10, 18), (10, 32))
        yield f"synth/greedy/{name}", Series(greedy, (3, *small), greedy)
        yield f"synth/trees/{name}", Series(trees, (1, *large), trees)
        # On other numbers of nodes few files divide the default sizes, so there is less to try.
        yield f"tune/{name}", Series(tune, (0, 2, 16))
        job = "{job_tp8}" if flag else "{job}"
        yield f"plan/{name}", Series(f"plan {job} --nodes {{n}} -o {{out}}{flag}", (0, 8, 64))


SERIES = {f"growth/{name}": series for name, series in _all_series()}


def check(names: Sequence[str], ours: Checkout, folder: Path, caps: Caps, runs: int) -> bool:
    """Prints a table of the named series. Returns whether none grows too fast."""
    names = [name for name in names if name in SERIES]
    if names:
        print("\n| Series | Work | CPU s | MB | Growth: work, time, memory | Less start-up | |")
        print("|---|---|---|---|---|---|---|")
    met = [_check(name, _Runner(ours, folder, caps, runs)) for name in names]
    return all(met)


class _Runner(NamedTuple):
    """Where and how often the commands of a series run."""

    ours: Checkout
    folder: Path
    caps: Caps
    runs: int

    def run(self, series: Series, size: int) -> tuple[int, Outcome]:
        """The work and the cost of a series at one size. Size 0 only starts the command."""
        if not size:
            return 0, self.outcome(f"{series.command.split()[0]} --help")
        command = _at_size(series.command, size)
        if series.write_inputs:
            inputs = Path(tempfile.mkdtemp(dir=self.folder))
            series.write_inputs(inputs, size)
            command = command.replace("{inputs}", shlex.quote(str(inputs)))
        if not series.file:
            return size, self.outcome(command)
        file, written = _written(self, _at_size(series.file, size))
        if written.failure:
            return 0, written
        work = count_operations(file) if PLANS in series.file else count_steps(file)
        return work, self.outcome(command.replace("{file}", shlex.quote(str(file))))

    def outcome(self, command: str) -> Outcome:
        return outcome(self.ours, command, self.folder, self.caps, self.runs)


@cache
def _written(runner: _Runner, command: str) -> tuple[Path, Outcome]:
    """Runs `command`, and keeps the file that it prints."""
    file = runner.folder / f"file-{_written.cache_info().misses}"
    written = runner.outcome(command)
    shutil.move(runner.folder / "stdout", file)
    return file, written


def _at_size(command: str, size: int) -> str:
    return command.replace("{n}", str(size)).replace("{ranks}", str(_GPUS * size))


def _check(name: str, runner: _Runner) -> bool:
    works, outcomes = zip(*(runner.run(SERIES[name], n) for n in SERIES[name].sizes), strict=True)
    if failure := next((each.failure for each in outcomes if each.failure), None):
        print(f"| {name} | | | | | | MISSED ({failure}) |", flush=True)
        return False
    start_up, small, large = (each.taken for each in outcomes)
    work = works[2] / works[1]
    whole = large.cpu_seconds / small.cpu_seconds, large.peak_megabytes / small.peak_megabytes
    net_work = (works[2] - works[0]) / (works[1] - works[0])
    net = _growth_above(start_up, small, large)
    is_met: bool = max(whole) <= MAX_COST_PER_WORK * work
    result = "met" if is_met else "MISSED"
    if is_met and max(ratio or 0 for ratio in net) > MAX_COST_PER_WORK * net_work:
        result = "met, but only with start-up"
    cells = (
        f"{works[1]:,} to {works[2]:,}",
        f"{small.cpu_seconds:.2f} to {large.cpu_seconds:.2f}",
        f"{small.peak_megabytes:,.0f} to {large.peak_megabytes:,.0f}",
        _ratios(work, *whole),
        _ratios(net_work, *net),
    )
    print(f"| {name} | {' | '.join(cells)} | {result} |", flush=True)
    return is_met


def _growth_above(
    start_up: Measurement, small: Measurement, large: Measurement
) -> tuple[float | None, float | None]:
    """The growth of the time and of the memory that are not start-up."""

    def ratio(idle: float, before: float, after: float, least: float) -> float | None:
        return (after - idle) / (before - idle) if before - idle >= least else None

    runs = start_up, small, large
    idle, before, after = (run.cpu_seconds for run in runs)
    time = ratio(idle, before, after, _LEAST_SECONDS)
    idle, before, after = (run.peak_megabytes for run in runs)
    return time, ratio(idle, before, after, _LEAST_MEGABYTES)


def _ratios(*ratios: float | None) -> str:
    return ", ".join("-" if ratio is None else f"{ratio:.1f}x" for ratio in ratios)
