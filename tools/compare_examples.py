"""Compiles msccl-tools' examples with both compilers, and compares the files.

Both files are run in the tests' interpreter, which shares no code with msl. The exit status is
1 if a file of mslc's is faulty, has more steps than a sound file of the peer's, or if a total over
those sound files is worse.
"""

import argparse
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tools.oracle.metrics import measure
from tools.oracle.xml_interpreter import faults
from tools.peer import Peer, add_peer_options, errors_of

METRICS = "steps", "threadblocks", "channels", "waits", "chain_steps", "chain_hops"
PARTIAL = "pipeline_a100_allpairs", "pipeline_a100_ring"
EXAMPLES = {
    "allgather_a100_pcie": ["4 1", "4 2"],
    "allgather_allpairs": ["8 1", "8 2"],
    "allgather_recursive_doubling": ["8 1", "8 2", "16 1 --protocol LL"],
    "allgather_ring": ["8 1 1", "8 4 2", "16 8 1 --protocol Simple"],
    "allreduce_1step": ["8 1", "4 2"],
    "allreduce_a100_allpairs": ["8 1", "8 2"],
    "allreduce_a100_allpairs_v2": ["8 1", "4 2"],
    "allreduce_a100_multinode_allpairs": ["8 1", "4 2"],
    "allreduce_a100_ncv4": ["4 1", "4 2"],
    "allreduce_a100_ncv4_v2": ["4 1", "4 2"],
    "allreduce_a100_pcie_hierarchical": ["8 1"],
    "allreduce_a100_recursive_doubling_halving": ["1 1"],
    "allreduce_a100_ring": ["8 1 1", "8 8 2", "8 2 4"],
    "allreduce_binomial_tree": ["8 2 1"],
    "allreduce_dgx1": ["2 1"],
    "allreduce_ndv2": ["1"],
    "allreduce_recursive_doubling_halving": ["8 1", "8 1 --protocol Simple", "16 2"],
    "alltoall_a100_three_step": ["2 8 1", "3 4 2", "4 8 1"],
    "alltoall_a100_two_step": ["2 8", "4 8", "3 4"],
    "alltoall_allpairs": ["8 1", "8 2"],
    "alltonext_backward": ["3 1", "2 2"],
    "alltonext_forward": ["3 1"],
    "hierarchical_allreduce": [
        *["8 2 1", "4 2 1", "4 4 1", "8 3 1", "2 4 1", "2 2 2"],
        *["8 2 1 --schedule manual", "4 2 2 --schedule manual", "8 4 1 --schedule manual"],
    ],
    "pipeline_a100_allpairs": ["8 1"],
    "pipeline_a100_ring": ["8 2 1"],
    "reducegather": ["4 2"],
    "simple/allgather_ring": [""],
    "simple/allreduce_ring": ["8 1", "4 2"],
    "simple/custom_collective": [""],
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_peer_options(parser, required=True)
    options = parser.parse_args()
    peer = Peer(options.peer, options.peer_python)
    totals: tuple[Counter[str], Counter[str]] = Counter(), Counter()
    print(f"| Example | {' | '.join(METRICS)} | Results, peer / mslc |")
    print("|---" * (len(METRICS) + 2) + "|")
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "out.xml"
        good = [compare(peer, example, output, totals) for example in example_lists()]
    cells = " | ".join(f"{totals[0][metric]} / {totals[1][metric]}" for metric in METRICS)
    print(f"| Total of the {totals[0]['files']} that the peer gets right | {cells} | |")
    return 0 if all(good) and all(totals[1][f] <= totals[0][f] for f in METRICS) else 1


def example_lists() -> list[str]:
    return [f"{name} {args}".strip() for name, lists in EXAMPLES.items() for args in lists]


def mslc_options(name: str) -> list[str]:
    if name in PARTIAL:
        return ["--skip-result-check"]
    return ["--program", "1"] if name == "simple/custom_collective" else []


def compare(peer: Peer, example: str, output: Path, totals: tuple[Counter[str], ...]) -> bool:
    name = example.split()[0]
    status = peer.compile(example, output).status
    theirs, their_result = evaluate(status, output, name)
    status = peer.compile_with_mslc(example, output, *mslc_options(name)).status
    ours, our_result = evaluate(status, output, name)
    cells = " | ".join(f"{theirs.get(metric, '-')} / {ours.get(metric, '-')}" for metric in METRICS)
    print(f"| {example} | {cells} | {their_result} / {our_result} |", flush=True)
    if their_result != "ok":
        return our_result == "ok" or not ours
    totals[0].update(theirs, files=1)
    totals[1].update(ours)
    return our_result == "ok" and ours["steps"] <= theirs["steps"]


def evaluate(status: int, output: Path, name: str) -> tuple[dict[str, int], str]:
    """The metrics of a compiler's output, and "ok" or else its faults or its error."""
    if status:
        code = re.search(r"error\[[\w-]+\]", errors_of(output).read_text())
        return {}, code[0] if code else "crash"
    xml, end, rest = output.read_text().partition("</algo>\n")
    if not rest.lstrip().startswith("<algo"):  # a second program is left out, other text is not
        end += rest
    found = faults(xml + end, check_result=name not in PARTIAL, runs=1)
    metrics = measure(xml + "</algo>\n")
    result = ", ".join(sorted(found)) or "ok"
    return {metric: getattr(metrics, metric) for metric in METRICS}, result


if __name__ == "__main__":
    sys.exit(main())
