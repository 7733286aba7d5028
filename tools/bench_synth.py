"""Times whole `mslc synth` processes, compiling and verifying included, and the bounds alone.

It fails if a point of DGX-1 does not get its known answer, or if enough trees miss the bound.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from msl.ir.collectives import COLLECTIVES
from msl.simulator import lower_bound
from msl.topology import load_topology
from tools.peer import MSLC, errors_of, measure

Point = tuple[int, int, int]
"""Chunks, steps and rounds."""

SATISFIABLE: dict[str, list[Point]] = {
    "allgather": [
        *[(1, 2, 2), (2, 2, 3), (2, 3, 3), (3, 3, 4), (4, 3, 5), (5, 3, 6), (6, 3, 7)],
        *[(3, 4, 4), (4, 5, 5), (5, 6, 6), (6, 7, 7)],
    ],
    "alltoall": [(1, 2, 3), (1, 3, 3), (3, 2, 8)],
    "broadcast": [(2, 2, 2), (6, 3, 3), (12, 4, 4)],
    "allreduce": [(8, 4, 4), (16, 4, 6), (48, 6, 14)],
}
UNSATISFIABLE: dict[str, list[Point]] = {
    "allgather": [(2, 2, 2), (3, 2, 4), (4, 2, 5), (5, 2, 7)],
    "alltoall": [(1, 2, 2)],
    "broadcast": [(1, 1, 8)],
}
BOUNDED = [("dgx1", 1), ("mi300x", 64), ("dgx_a100", 128), ("torus(32, 32)", 1)]
SEARCHES = {
    "frontier": [f"{name} --topology dgx1 --frontier" for name in SATISFIABLE],
    "trees": [
        *(f"allgather --topology {machine}" for machine in ("dgx1", "mi300x", "mi250")),
        *(f"allgather --topology dgx_a100 --nodes {nodes}" for nodes in (2, 4, 32)),
        "allgather --topology mi300x --nodes 32 --target rccl",
        "broadcast --topology dgx_a100 --nodes 128",
    ],
    "optimal": [
        f"allgather --topology {machine} --chunks {trees}"
        for machine, trees in [
            *[("dgx1", 6), ("dgx2", 1), ("mi250", 3), ("dgx_a100 --nodes 2", 13)],
            *[("dgx_h100 --nodes 2", 2), ("dgx_h100 --nodes 4", 10)],
        ]
    ],
    "greedy": [
        *(
            f"allgather --topology {grid} --method greedy --chunks {chunks}"
            for grid, chunks in [
                *[("mesh_2d(5,5)", 1), ("mesh_2d(10,10)", 2), ("mesh_2d(7,12)", 3)],
                *[("torus(3,3,3)", 1), ("torus(3,4,5)", 2), ("torus(8,8,8)", 1)],
            ]
        ),
        "allgather --topology dgx_a100 --nodes 64",
    ],
    "flow": [
        *(f"alltoall --topology {machine}" for machine in ("dgx1", "mi250", "mesh_2d(8,8)")),
        "alltoall --topology mi250 --nodes 2",
        "alltoall --topology dgx_a100 --nodes 32",
    ],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    groups = ["exact", *SEARCHES, "bounds"]
    parser.add_argument(
        "--only", choices=groups, nargs="+", default=groups, help="run these groups"
    )
    only = parser.parse_args().only
    if only != ["bounds"]:
        processes(only)
    if "bounds" in only:
        bounds()


def processes(only: list[str]) -> None:
    runs = [
        (f"{name} --topology dgx1 --chunks {c} --steps {s} --rounds {r}", possible)
        for possible, table in ((True, SATISFIABLE), (False, UNSATISFIABLE))
        for name, points in table.items()
        for c, s, r in points
        if "exact" in only
    ]
    runs += [(line, True) for group in SEARCHES if group in only for line in SEARCHES[group]]
    print("| `mslc synth` | Answer: chunks, steps, rounds; gap by link load | CPU s | MB |")
    print("|---|---|---:|---:|")
    wrong = []
    with tempfile.TemporaryDirectory() as folder:
        report, xml = Path(folder) / "report.json", Path(folder) / "out"
        for number, (line, possible) in enumerate(runs):
            run = measure([MSLC, "synth", *line.split(), "--json", "-o", f"{xml}{number}"], report)
            errors = errors_of(report).read_text()
            failure = "impossible" if "error[impossible]" in errors else errors.partition("\n")[0]
            answer = failure if run.status else described(report)
            print(f"| `{line}` | {answer} | {run.cpu_seconds:.2f} | {run.peak_megabytes:.0f} |")
            sys.stdout.flush()
            falls_short = line in SEARCHES["optimal"] and not answer.endswith("; 0.0%")
            is_right = not (run.status or falls_short) if possible else answer == "impossible"
            if not is_right:
                wrong.append(line)
    if wrong:
        sys.exit("\n".join(["These got the wrong answer:", *wrong]))


def bounds() -> None:
    print("\n| Machine | Ranks | All bounds, CPU s |\n|---|---:|---:|")
    for name, nodes in BOUNDED:
        topology = load_topology(name, nodes)
        start = time.process_time()
        for collective in COLLECTIVES:
            lower_bound(collective, topology)
        print(f"| {topology.name} | {topology.ranks:,} | {time.process_time() - start:.2f} |")


def described(report: Path) -> str:
    found = json.loads(report.read_text())
    return " and ".join(
        ", ".join(str(point[key]) for key in ("chunks", "steps", "rounds") if point[key])
        + f"; {point['gap']:.1%}"
        for point in found.get("points", [found])
    )


if __name__ == "__main__":
    main()
