"""Tunes one node of two machines, and holds each bundle against the vendors' files for it.

The vendors' files are never candidates. Every time but the tuner's own is predicted.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from msl import load_topology
from msl.activation import MANIFEST
from msl.ir.selection import collective_name, placements, why_not_selected
from msl.quantities import format_size
from msl.simulator.model import Simulator
from msl.sources import Loaded, load_schedule
from msl.tuner.calls import served
from tools.peer import MSLC, errors_of, measure

MACHINES = {"rccl": "mi300x", "azure": "dgx_a100"}
COLLECTIVES = "allreduce", "allgather", "reduce_scatter", "alltoall"
_RANKS, _ELEMENT_BYTES = 8, 4

Manifest = dict[str, Any]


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
    print("\n| Vendor's file | Sizes | Its time over the bundle's: least | At | Most |")
    print("|---|---:|---:|---:|---:|")
    lost = 0
    for target in options.targets:
        for path in sorted(options.vendor.glob(f"{target}-*")):
            file = load_schedule(path, target)
            bundle = bundles.get((target, collective_name(file.schedule.coll)))
            if bundle and file.schedule.ranks == _RANKS:
                ratios = sorted(compared(file, bundle)) or [(1.0, 0)]
                (least, size), (most, _) = ratios[0], ratios[-1]
                cells = f"{len(ratios)} | {least:.3f} | {format_size(size)} | {most:.3f}"
                print(f"| {path.name} | {cells if size else 'none | | |'} |", flush=True)
                lost += sum(ratio < 1 for ratio, _ in ratios)
    print(f"\nSizes at which a vendor's file is predicted faster: {lost}")
    return int(lost > 0)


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


def compared(file: Loaded, bundle: Manifest) -> Iterator[tuple[float, int]]:
    """The file's time over the bundle's, at each power of two for which the runtime selects it."""
    simulator = Simulator(file, load_topology(MACHINES[file.target.name]))
    for calls in bundle["predictions"]:
        if served(calls["placement"])[0] in placements(file.schedule, file.target):
            for row in calls["sizes"]:
                if not why_not_selected(file.schedule, file.target, row["bytes"], _ELEMENT_BYTES):
                    yield round(simulator.time(row["bytes"]), 3) / row["time_us"], row["bytes"]


if __name__ == "__main__":
    sys.exit(main())
