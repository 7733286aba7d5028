"""Times the lower bounds and tree packing, in CPU seconds, and scores the trees by link load."""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from msl.ir.collectives import COLLECTIVES
from msl.ir.targets import MSCCL
from msl.simulator import lower_bound
from msl.synthesis.network import busiest_wire_time
from msl.synthesis.tree_packing import optimal_trees, pack_trees
from msl.topology import load_topology
from tools.bench_compile import cells, count_steps, fastest
from tools.peer import MSLC, measure

T = TypeVar("T")

BOUNDED = [("dgx1", 1), ("mi300x", 64), ("dgx_a100", 128), ("torus(32, 32)", 1)]
PACKED = [
    *((name, 1) for name in ("dgx1", "mi300x", "mi250")),
    *(("dgx_a100", nodes) for nodes in (1, 2, 4, 32)),
    *(("dgx_h100", nodes) for nodes in (2, 4)),
]
COMPILED = [("dgx_a100", 2, "msccl"), ("dgx_a100", 32, "msccl"), ("mi300x", 32, "rccl")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="report the fastest of this many")
    runs = parser.parse_args().runs
    bounds()
    packing()
    whole_processes(runs)


def bounds() -> None:
    print("| Machine | Ranks | All eight bounds, CPU s | The slowest |\n|---|---:|---:|---|")
    for name, nodes in BOUNDED:
        topology = load_topology(name, nodes)
        taken = {each: timed(partial(lower_bound, each, topology))[1] for each in COLLECTIVES}
        slowest = max(taken, key=taken.__getitem__)
        figures = f"{sum(taken.values()):.3f} | {slowest}, {taken[slowest]:.3f}"
        print(f"| {topology.name} | {topology.ranks:,} | {figures} |", flush=True)


def packing() -> None:
    print("\n| Allgather on | Count | Trees a root | GB/s | Of the bound | Depth | CPU s |")
    print("|---|---|---:|---:|---:|---:|---:|")
    for name, nodes in PACKED:
        for is_default in (True, False):
            topology = load_topology(name, nodes)
            roots = range(topology.ranks)
            trees = None if is_default else optimal_trees(topology, roots)
            plan, seconds = timed(partial(pack_trees, topology, roots, MSCCL, trees=trees))
            algbw = len(roots) * plan.chunks / busiest_wire_time(topology, plan.src, plan.dst)
            share = algbw / lower_bound("allgather", topology).algbw
            figures = f"{plan.chunks} | {algbw:.2f} | {share:.1%} | {plan.steps} | {seconds:.2f}"
            count = "default" if is_default else "exact"
            print(f"| {topology.name} | {count} | {figures} |", flush=True)


def whole_processes(runs: int) -> None:
    print("\n| `mslc synth allgather --method trees` | Steps | CPU s | MB |\n|---|---:|---:|---:|")
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "out.xml"
        for name, nodes, target in COMPILED:
            options = f"--topology {name} --nodes {nodes} --target {target}"
            command = [MSLC, "synth", "allgather", "--method", "trees", *options.split()]
            [taken] = fastest([partial(measure, command)], output, runs)
            print(f"| {options} | {count_steps(output):,} | {cells(taken)} |", flush=True)


def timed(work: Callable[[], T]) -> tuple[T, float]:
    start = time.process_time()
    return work(), time.process_time() - start


if __name__ == "__main__":
    main()
