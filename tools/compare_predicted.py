"""Predicts the time of msccl-tools' file and of mslc's for each of its sound examples, on A100s.

The exit status is 1 if a file of mslc's is predicted over 2% slower at any size.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from msl.loader.sources import load_executable
from msl.simulator.predict import Simulator
from msl.support.units import format_size
from msl.topology import load_topology
from msl.topology.subsets import Parts
from tools.compare_examples import evaluate, example_lists, mslc_options
from tools.peer import Peer, add_peer_options

SIZES = 32 << 10, 1 << 20, 32 << 20
MAX_RATIO = 1.02
_GPUS = 8


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_peer_options(parser, required=True)
    options = parser.parse_args()
    peer = Peer(options.peer, options.peer_python)
    print(f"| Predicted us, peer / mslc | {' | '.join(map(format_size, SIZES))} |")
    print("|---" * (len(SIZES) + 1) + "|")
    ratios: dict[tuple[str, int], float] = {}
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "out.xml"
        for example in example_lists():
            name = example.split()[0]
            if evaluate(peer.compile(example, output).status, output, name)[1] != "ok":
                continue
            theirs = predicted(output)
            peer.compile_with_mslc(example, output, *mslc_options(name))
            pairs = list(zip(theirs, predicted(output), strict=True))
            print(f"| {example} | {' | '.join(f'{a:,.1f} / {b:,.1f}' for a, b in pairs)} |")
            ratios |= {(example, size): b / a for size, (a, b) in zip(SIZES, pairs, strict=True)}
    mean = statistics.geometric_mean(ratios.values())
    minimum = min(ratios.values())
    print(
        f"\nmslc over peer: {len(ratios)} ratios, geometric mean {mean:.3f}, minimum {minimum:.2f}"
    )
    slower = {case: ratio for case, ratio in ratios.items() if ratio > MAX_RATIO}
    for (example, size), ratio in slower.items():
        print(f"slower: {example} at {format_size(size)}, {ratio:.3f}")
    return int(bool(slower))


def predicted(output: Path) -> list[float]:
    """The times of the first program in `output`, on the first GPUs of enough nodes."""
    output.write_text(output.read_text().partition("</algo>")[0] + "</algo>\n")
    executable = load_executable(output, "msccl")
    ranks = executable.signature.ranks
    [part] = Parts(load_topology("dgx_a100", -(-ranks // _GPUS))).of([tuple(range(ranks))])
    simulator = Simulator(executable, part.topology)
    return [simulator.time(size) for size in SIZES]


if __name__ == "__main__":
    sys.exit(main())
