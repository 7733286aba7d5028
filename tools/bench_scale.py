"""Times whole `mslc` processes at cluster scale, and checks them against their goals.

The `scale/` rows are large commands, run beside an earlier checkout. The `peer/` rows run beside
msccl-tools. The `growth/` rows check that ten times the work costs at most twelve times the time
and memory. The exit status is 1 if a goal is missed.
"""

import argparse
import compileall
import shutil
import sys
import tempfile
from fnmatch import fnmatch
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tools import growth, scale_goals
from tools.peer import Caps, Checkout, Peer, add_peer_options

_SOURCE = "msl", "algorithms", "topologies"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", default=["*"], metavar="ROW", help="names, or patterns like 'scale/*'")
    add("--list", action="store_true", help="print the names of the rows, and run nothing")
    add("--released", type=Path, metavar="CHECKOUT", help="msl at 8626c86")
    add_peer_options(parser, required=False)
    add("--runs", type=int, default=1, help="report the fastest of this many (default: 1)")
    add("--max-seconds", type=int, default=150, help="CPU time of one process (default: 150)")
    add("--max-mb", type=int, default=6000, help="memory of one process (default: 6000)")
    options = parser.parse_args()

    names = [*scale_goals.ROWS, *scale_goals.PEER_ROWS, *growth.SERIES]
    for pattern in options.rows:
        if not any(fnmatch(name, pattern) for name in names):
            parser.error(f"no row matches {pattern}; --list shows them")
    names = [name for name in names if any(fnmatch(name, pattern) for pattern in options.rows)]
    if options.list:
        print("\n".join(names))
        return 0

    caps = Caps(options.max_seconds, options.max_mb)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        ours = snapshot(Path(__file__).resolve().parents[1], folder / "ours")
        released = options.released and snapshot(options.released, folder / "released")
        peer = options.peer and Peer(options.peer, options.peer_python)
        met = [
            scale_goals.check_rows(names, ours, released, folder, caps, options.runs),
            scale_goals.check_peer_rows(names, ours, peer, folder, options.runs),
            growth.check(names, ours, folder, caps, options.runs),
        ]
    return 0 if all(met) else 1


def snapshot(source: Path, copy: Path) -> Checkout:
    """A copy with its bytecode, so that no process is timed compiling msl's own source."""
    for package in _SOURCE:
        shutil.copytree(source / package, copy / package)
    compileall.compile_dir(copy, quiet=2)
    return Checkout(copy)


if __name__ == "__main__":
    sys.exit(main())
