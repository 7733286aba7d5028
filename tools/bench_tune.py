"""Tunes one node of two machines, and holds each bundle against the vendors' files for it.

The vendors' files are never candidates. Every time but the tuner's own is predicted.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from msl import load_topology
from msl.activation import MANIFEST
from msl.ir.selection import collective_name, placements, why_not_selected
from msl.quantities import format_size
from msl.simulator.baseline import baseline
from msl.simulator.model import Simulator
from msl.sources import Loaded, load_schedule
from msl.tuner.calls import served
from msl.tuner.request import MAX_BYTES
from tools.peer import MSLC, errors_of, measure

MACHINES = {"rccl": "mi300x", "azure": "dgx_a100"}
COLLECTIVES = "allreduce", "allgather", "reduce_scatter", "alltoall"
_RANKS, _ELEMENT_BYTES = 8, 4

Manifest = dict[str, Any]


class Comparison(NamedTuple):
    ratio: float
    """The vendor's time over the bundle's."""
    size: int
    is_stock: bool


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    words = "a folder of the vendors' XML, whose names begin with `azure-` and `rccl-`"
    parser.add_argument("--vendor", type=Path, help=words)
    parser.add_argument("--targets", nargs="+", choices=list(MACHINES), default=list(MACHINES))
    parser.add_argument("--collectives", nargs="+", choices=COLLECTIVES, default=COLLECTIVES)
    options = parser.parse_args()
    print("| Machine | Target | Collective | Files | Seconds | CPU s | Best predicted speedup |")
    print("|---|---|---|---:|---:|---:|---:|")
    bundles = {(t, c): tuned(t, c) for t in options.targets for c in options.collectives}
    if not options.vendor:
        return 0
    print("\n| Vendor's file | Sizes | Left to stock | Its time over ours: least | At | Most |")
    print("|---|---:|---:|---:|---:|---:|")
    every: list[Comparison] = []
    for target in options.targets:
        for path in sorted(options.vendor.glob(f"{target}-*")):
            file = load_schedule(path, target)
            bundle = bundles.get((target, collective_name(file.schedule.coll)))
            if bundle and file.schedule.ranks == _RANKS:
                rows = sorted(compared(file, bundle))
                counts, span = f"{len(rows)} | {sum(row.is_stock for row in rows)}", "- | - | -"
                if rows:
                    least, most = rows[0], rows[-1]
                    span = f"{least.ratio:.3f} | {format_size(least.size)} | {most.ratio:.3f}"
                print(f"| {path.name} | {counts} | {span} |", flush=True)
                every += rows
    lost, stock = sum(row.ratio < 1 for row in every), sum(row.is_stock for row in every)
    print(f"\nA vendor's file is predicted faster at {lost} of {len(every)} sizes.")
    print(f"At {stock} of them the bundle has no file, and its time is the baseline's.")
    return int(lost > 0 or not every)


def tuned(target: str, collective: str) -> Manifest:
    machine = MACHINES[target]
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report")
        flags = ["--topology", machine, "--target", target, "-o", folder]
        taken = measure([MSLC, "tune", collective, *flags], report)
        if taken.status:
            sys.exit(errors_of(report).read_text())
        manifest: Manifest = json.loads(Path(folder, MANIFEST).read_text())
    rows = [row for calls in manifest["predictions"] for row in calls["sizes"]]
    speedup = max(row["baseline_us"] / row["time_us"] for row in rows)
    cost = f"{len(manifest['files'])} | {taken.wall_seconds:.1f} | {taken.cpu_seconds:.1f}"
    print(f"| {machine} | {target} | {collective} | {cost} | {speedup:.2f}x |", flush=True)
    return manifest


def compared(file: Loaded, bundle: Manifest) -> Iterator[Comparison]:
    """At each power of two that selects the file. One that was not tuned for is left to stock."""
    schedule, target = file.schedule, file.target
    topology = load_topology(MACHINES[target.name])
    simulator = Simulator(file, topology)
    for inplace in placements(schedule, target):
        rows = {
            row["bytes"]: row
            for calls in bundle["predictions"]
            if inplace in served(calls["placement"])
            for row in calls["sizes"]
        }
        for size in (1 << power for power in range(MAX_BYTES.bit_length())):
            if not why_not_selected(schedule, target, size, _ELEMENT_BYTES):
                stock = baseline(collective_name(schedule.coll), topology, size, target).time_us
                row = rows.get(size, {"file": None, "time_us": round(stock, 3)})
                ratio = round(simulator.time(size), 3) / row["time_us"]
                yield Comparison(ratio, size, not row["file"])


if __name__ == "__main__":
    sys.exit(main())
