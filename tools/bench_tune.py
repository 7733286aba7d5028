"""Tunes one node of two machines, and compares each bundle with the vendors' files for it.

With --against, it also tunes MI300X against the files that RCCL ships, for the README's result.
The vendors' files are never candidates. Every time but the tuner's own is predicted.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from msl import load_topology
from msl.activation import MANIFEST
from msl.backends.executable import Executable
from msl.loader.sources import load_executable
from msl.simulator.baseline import baseline
from msl.simulator.predict import Simulator
from msl.support.units import format_size
from msl.tuner.calls import MAX_BYTES, served
from msl.tuner.ranges import MIN_GAIN
from tools.peer import MSLC, errors_of, measure

MACHINES = {"rccl": "mi300x", "azure": "dgx_a100"}
COLLECTIVES = "allreduce", "allgather", "reduce_scatter", "alltoall"
_RANKS, _ELEMENT_BYTES = 8, 4

Manifest = dict[str, Any]


class VendorComparison(NamedTuple):
    """A vendor's file against a bundle, at one size."""

    ratio: float
    """The vendor's time over the bundle's."""
    size: int
    is_stock: bool


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    words = "a folder of the vendors' XML, whose names begin with `azure-` and `rccl-`"
    parser.add_argument("--vendor", type=Path, help=words)
    words = "RCCL's msccl-algorithms folder"
    parser.add_argument("--against", type=Path, help=words)
    parser.add_argument("--targets", nargs="+", choices=list(MACHINES), default=list(MACHINES))
    parser.add_argument("--collectives", nargs="+", choices=COLLECTIVES, default=COLLECTIVES)
    options = parser.parse_args()
    print("| Machine | Target | Collective | Files | Seconds | CPU s | Best predicted speedup |")
    print("|---|---|---|---:|---:|---:|---:|")
    bundles = {(t, c): over_library(t, c) for t in options.targets for c in options.collectives}
    passed = True
    if options.against:
        passed &= over_shipped(options.against, options.collectives)
    if options.vendor:
        passed &= beside_vendors(options.vendor, options.targets, bundles)
    return int(not passed)


def over_shipped(folder: Path, collectives: Sequence[str]) -> bool:
    """Prints the speedups over RCCL as it ships, and says whether none is below 1."""
    manifest, _ = tuned("rccl", [*collectives, "--against", str(folder)])
    print("\n| Calls | Sizes that select a shipped file | Speedup there | At the other sizes |")
    print("|---|---:|---:|---:|")
    every = []
    for calls in manifest["predictions"]:
        shipped = [row["speedup"] for row in calls["sizes"] if row["baseline_file"]]
        others = [row["speedup"] for row in calls["sizes"] if not row["baseline_file"]]
        print(f"| {calls['title']} | {len(shipped)} | {extent(shipped)} | {extent(others)} |")
        every += shipped + others
    carried = sum("carried_from" in file for file in manifest["files"])
    print(f"\nThe bundle has {len(manifest['files'])} files, of which {carried} are carried.")
    return all(speedup >= 1 for speedup in every if speedup)


def extent(speedups: Sequence[float | None]) -> str:
    shown = [speedup for speedup in speedups if speedup]
    if len(shown) < len(speedups):
        return "not shown"
    return f"{min(shown):.2f} to {max(shown):.2f}" if shown else "-"


def beside_vendors(
    folder: Path, targets: Sequence[str], bundles: Mapping[tuple[str, str], Manifest]
) -> bool:
    """Prints each vendor's file beside its bundle, and says whether none is clearly faster."""
    print("\n| Vendor's file | Sizes | Left to stock | Its time over ours: least | At | Most |")
    print("|---|---:|---:|---:|---:|---:|")
    every: list[VendorComparison] = []
    for target in targets:
        for path in sorted(folder.glob(f"{target}-*")):
            file = load_executable(path, target)
            bundle = bundles.get((target, file.signature.collective))
            if bundle and file.signature.ranks == _RANKS:
                rows = sorted(compared(file, bundle))
                counts = f"{len(rows)} | {sum(row.is_stock for row in rows)}"
                span = "- | - | -"
                if rows:
                    lowest, highest = rows[0], rows[-1]
                    span = f"{lowest.ratio:.3f} | {format_size(lowest.size)} | {highest.ratio:.3f}"
                print(f"| {path.name} | {counts} | {span} |", flush=True)
                every += rows
    lost = sum(row.ratio * MIN_GAIN <= 1 for row in every)
    stock = sum(row.is_stock for row in every)
    print(f"\nA vendor's file is predicted 3% faster or more at {lost} of {len(every)} sizes.")
    print(f"At {stock} of them the bundle has no file, and its time is the baseline's.")
    return bool(every) and not lost


def tuned(target: str, arguments: Sequence[str]) -> tuple[Manifest, str]:
    """The manifest, and the seconds that it took as two cells of a table."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report")
        flags = ["--topology", MACHINES[target], "--target", target, "-o", folder]
        taken = measure([MSLC, "tune", *arguments, *flags], report)
        if taken.status:
            sys.exit(errors_of(report).read_text())
        manifest: Manifest = json.loads(Path(folder, MANIFEST).read_text())
    return manifest, f"{taken.wall_seconds:.1f} | {taken.cpu_seconds:.1f}"


def over_library(target: str, collective: str) -> Manifest:
    manifest, seconds = tuned(target, [collective])
    rows = [row for calls in manifest["predictions"] for row in calls["sizes"]]
    speedups = [row["speedup"] for row in rows if row["speedup"]]
    best = f"{max(speedups):.2f}x" if len(speedups) == len(rows) else "not shown"
    cost = f"{len(manifest['files'])} | {seconds}"
    print(f"| {MACHINES[target]} | {target} | {collective} | {cost} | {best} |", flush=True)
    return manifest


def compared(file: Executable, bundle: Manifest) -> Iterator[VendorComparison]:
    """A comparison at each power of two that selects the file.

    At a size that was not tuned for, the bundle takes the stock library's time.
    """
    target = file.target
    topology = load_topology(MACHINES[target.name])
    simulator = Simulator(file, topology)
    for inplace in file.signature.inplace:
        rows = {
            row["bytes"]: row
            for calls in bundle["predictions"]
            if inplace in served(calls["placement"])
            for row in calls["sizes"]
        }
        for size in (1 << power for power in range(MAX_BYTES.bit_length())):
            if not file.why_not_selected(size, _ELEMENT_BYTES):
                stock = baseline(file.signature.collective, topology, size, target).time_us
                row = rows.get(size, {"file": None, "time_us": round(stock, 3)})
                ratio = round(simulator.time(size), 3) / row["time_us"]
                yield VendorComparison(ratio, size, not row["file"])


if __name__ == "__main__":
    sys.exit(main())
