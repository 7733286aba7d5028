"""Predicts the time of msccl-tools' file and of mslc's for each of its sound examples, on A100s.

Each example is tried with every protocol, even if its script has no flag for that. The exit status
is 1 if a file of mslc's is predicted over 2% slower at any size.
"""

import argparse
import re
import statistics
import sys
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from msl import compile_program, load_program
from msl.backends.executable import Executable
from msl.ir.trace import PROTOCOLS
from msl.loader.sources import load_executable
from msl.pipeline import executable_of
from msl.simulator.predict import Simulator
from msl.support.units import format_size
from msl.topology import load_topology
from msl.topology.subsets import Parts
from tools.compare_examples import PARTIAL, evaluate, example_lists
from tools.peer import Peer, add_peer_options

SIZES = 32 << 10, 1 << 20, 32 << 20
MAX_RATIO = 1.02
_GPUS = 8


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_peer_options(parser, required=True)
    parser.add_argument(
        "examples", nargs="*", metavar="EXAMPLE", help="'SCRIPT ARGS' to try instead"
    )
    options = parser.parse_args()
    peer = Peer(options.peer, options.peer_python)
    print(f"| Predicted us, peer / mslc | {' | '.join(map(format_size, SIZES))} |")
    print("|---" * (len(SIZES) + 1) + "|")
    ratios: dict[tuple[str, int], float] = {}
    with tempfile.TemporaryDirectory() as folder:
        for example in options.examples or example_lists():
            for protocol, theirs, ours in compare(peer, example, Path(folder) / "out.xml"):
                case, pairs = f"{example}, {protocol}", list(zip(theirs, ours, strict=True))
                print(f"| {case} | {' | '.join(f'{a:,.1f} / {b:,.1f}' for a, b in pairs)} |")
                ratios |= {(case, size): b / a for size, (a, b) in zip(SIZES, pairs, strict=True)}
    mean = statistics.geometric_mean(ratios.values())
    minimum = min(ratios.values())
    print(
        f"\nmslc over peer: {len(ratios)} ratios, geometric mean {mean:.3f}, minimum {minimum:.2f}"
    )
    slower = {case: ratio for case, ratio in ratios.items() if ratio > MAX_RATIO}
    for (example, size), ratio in slower.items():
        print(f"slower: {example} at {format_size(size)}, {ratio:.3f}")
    return int(bool(slower))


def compare(
    peer: Peer, example: str, output: Path
) -> Iterator[tuple[str, list[float], list[float]]]:
    """Both compilers' times, for each protocol with which the peer's file is sound."""
    name, *arguments = example.split()
    if evaluate(peer.compile(example, output).status, output, name)[1] != "ok":
        return
    xml = output.read_text().partition("</algo>")[0] + "</algo>\n"
    with redirect_stdout(StringIO()):
        program = load_program(peer.script(name), arguments, program=1)
    for protocol in PROTOCOLS:
        # The protocol changes nothing else in the peer's file.
        output.write_text(re.sub(r'proto="\w+"', f'proto="{protocol}"', xml, count=1))
        theirs = load_executable(output, "msccl")
        if all(name in PARTIAL and fault.code == "wrong-result" for fault in theirs.faults):
            program.protocol = protocol
            ours = executable_of(compile_program(program, check_result=name not in PARTIAL))
            yield protocol, predicted(theirs), predicted(ours)


def predicted(executable: Executable) -> list[float]:
    """The times of a file on the first GPUs of enough nodes."""
    ranks = executable.signature.ranks
    [part] = Parts(load_topology("dgx_a100", -(-ranks // _GPUS))).of([tuple(range(ranks))])
    simulator = Simulator(executable, part.topology)
    return [simulator.time(size) for size in SIZES]


if __name__ == "__main__":
    sys.exit(main())
