"""Prints a hash of each of many outputs of mslc, to show that a refactor changes none of them.

Save the lines before the change, and give that file to --check after it. XML, arrays, numbers,
exit statuses and diagnostic codes count; the wording of messages does not. Numbers can differ
between versions of NumPy and SciPy, so compare runs from one environment.
"""

import argparse
import difflib
import hashlib
import io
import json
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from msl.cli import main as mslc_main  # noqa: E402

TARGETS = "msccl", "azure", "rccl"

# Each variation's arguments for algorithms that take --ranks, and for those that take --nodes.
VARIATIONS = (
    ("", ""),
    ("--ranks 6 --protocol LL", "--nodes 3 --gpus-per-node 2 --protocol LL"),
    (
        "--ranks 4 --instances 3 --protocol Simple --no-inplace",
        "--nodes 2 --gpus-per-node 2 --instances 3 --protocol Simple --no-inplace",
    ),
    (
        "--ranks 4 --instances 2 --protocol LL128 --inplace",
        "--nodes 2 --gpus-per-node 2 --instances 2 --protocol LL128 --inplace",
    ),
    ("--topology dgx1", "--topology dgx_a100 --nodes 2"),
)
COMPILER_FLAGS = (
    "allreduce_ring --ranks 32 --instances 4 --max-bytes 4G",
    "allreduce_ring --topology dgx1 --max-channels 2",
    "allreduce_ring --ranks 4 --keep-protocol --min-bytes 1K --max-bytes 1M",
    "allreduce_allpairs --ranks 16 --instances 8",
    "allgather_ring --ranks 4 --no-inplace --one-placement",
    "alltoall_direct --ranks 40",
    "broadcast_chain --ranks 5 --root 3 --chunks 4",
)
REPAIRED = (
    "allreduce_ring --ranks 4 --instances 2",
    "allreduce_allpairs --ranks 4",
    "allgather_bruck --ranks 5",
    "alltoall_two_step --nodes 2 --gpus-per-node 2",
)
# Each damages the XML of an all-pairs allreduce, by a pattern and its replacement.
DAMAGE = {
    "intact": ("<algo", "<algo"),
    "no waits": (r'depid="\d+" deps="\d+"', 'depid="-1" deps="-1"'),
    "no signals": ('hasdep="1"', 'hasdep="0"'),
    "sends from one place": (r'(type="s" srcbuf="\w" srcoff=)"\d+"', r'\1"0"'),
    "copies for sums": ('type="re"', 'type="cpy"'),
    "sends from scratch": (r'type="s" srcbuf="\w"', 'type="s" srcbuf="s"'),
    "sends become receives": ('type="s"', 'type="r"'),
    "unknown protocol": (r'proto="\w+"', 'proto="Fast"'),
    "cut short": (r"(?s)</gpu>.*", ""),
}
SYNTHESIZED = (
    "allgather --topology dgx1 --method trees",
    "allreduce --topology amd4 --method trees --target rccl",
    "allgather --topology ring(4) --method exact --chunks 1 --steps 2",
    "reduce_scatter --topology dgx1 --method greedy",
    "broadcast --topology hypercube(3) --root 2 --method greedy --target azure",
    "alltoall --topology ring(5) --method flow",
)
SIMULATED = (
    "allreduce_ring --topology dgx1",
    "allreduce_allpairs --topology dgx_a100 --instances 4",
    "allgather_hierarchical --topology dgx_h100 --nodes 2",
    "alltoall_direct --topology mi300x --target rccl",
    "reduce_scatter_ring --topology pcie8 --target azure",
)
EMULATED = (
    "allreduce_ring --ranks 4 --type float32",
    "allreduce_allpairs --ranks 4 --type bfloat16 --target rccl",
    "allreduce_halving_doubling --ranks 8 --type float16 --target azure",
    "reduce_scatter_ring --ranks 4 --type int32 --op prod",
    "alltoall_bruck --ranks 4 --type uint8",
)
TUNED = (
    "allreduce --topology amd4 --target rccl --sizes 64K,4M",
    "allgather --topology dgx_a100 --target msccl --sizes 1M",
)
PLANNED = "small-8b.toml", "mixtral.toml --no-tune", "small-8b.toml --search --no-tune"


class CommandResult(NamedTuple):
    """What one run of mslc returned and printed."""

    status: int
    out: str
    err: str

    def line(self, item: str, *contents: str | bytes) -> str:
        """The item's line: the exit status, a hash of each of `contents`, and the codes."""
        codes = sorted(set(re.findall(r"(?:error|warning)\[([a-z-]+)\]", self.err)))
        return " ".join([f"{item}: exit {self.status}", *map(digest, contents), *codes])

    def numbers(self) -> str:
        """The numbers and truth values of the JSON that was printed, with their keys."""
        return json.dumps(without_text(json.loads(self.out or "null")), sort_keys=True)


def mslc(command: str, *more: str) -> CommandResult:
    # Real files, since mslc redirects a script's prints by file descriptor.
    with tempfile.TemporaryFile("w+", encoding="utf-8") as out:
        with redirect_stdout(out), redirect_stderr(io.StringIO()) as err:
            status = mslc_main([*command.split(), *more, "-q"])
        out.seek(0)
        return CommandResult(status, out.read(), err.getvalue())


def digest(content: str | bytes) -> str:
    data = content.encode() if isinstance(content, str) else content
    return hashlib.sha256(data).hexdigest()[:16]


def without_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_text(item) for item in value if not isinstance(item, str)]
    return "text" if isinstance(value, str) else value


def xml_line(command: str) -> str:
    outcome = mslc(command)
    return outcome.line(command, outcome.out)


def compiled() -> Iterator[str]:
    for algorithm in json.loads(mslc("list --json").out)["algorithms"]:
        name = algorithm["name"]
        takes_ranks = "--ranks" in mslc(f"compile {name} --help").out
        for by_ranks, by_nodes in VARIATIONS:
            arguments = by_ranks if takes_ranks else by_nodes
            for target in TARGETS:
                yield xml_line(f"compile {name} --target {target} {arguments}".strip())
    for arguments in COMPILER_FLAGS:
        for target in TARGETS:
            yield xml_line(f"compile {arguments} --target {target}")


def repaired() -> Iterator[str]:
    for arguments in REPAIRED:
        for source in ("msccl", "rccl"):
            file = f"{arguments.split()[0]}-{source}.xml"
            mslc(f"compile {arguments} --target {source} -o {file}")
            for target in TARGETS:
                yield xml_line(f"compile {file} --target {target}")


def verified() -> Iterator[str]:
    intact = mslc("compile allreduce_allpairs --ranks 4").out
    for name, (pattern, replacement) in DAMAGE.items():
        damaged, changes = re.subn(pattern, replacement, intact)
        if not changes:
            raise SystemExit(f"the pattern of {name!r} no longer matches the XML")
        Path("damaged.xml").write_text(damaged, encoding="utf-8")
        outcome = mslc("verify damaged.xml --json")
        (report,) = json.loads(outcome.out)
        findings = sorted(f"{item['target']}:{item['code']}" for item in report["findings"])
        yield " ".join([outcome.line(f"verify {name}"), *findings])
        repair = mslc("compile damaged.xml")
        yield repair.line(f"repair {name}", repair.out)


def synthesized() -> Iterator[str]:
    for arguments in SYNTHESIZED:
        yield xml_line(f"synth {arguments}")


def simulated() -> Iterator[str]:
    for arguments in SIMULATED:
        outcome = mslc(f"simulate {arguments} --sizes 24K,3M,96M --bound --json")
        yield outcome.line(f"simulate {arguments}", outcome.numbers())


def emulated() -> Iterator[str]:
    for number, arguments in enumerate(EMULATED):
        folder = Path(f"arrays-{number}")
        outcome = mslc(f"emulate {arguments} --size 64K --json --save {folder}")
        arrays = b"".join(file.read_bytes() for file in sorted(folder.glob("*.npy")))
        yield outcome.line(f"emulate {arguments}", outcome.numbers(), arrays)


def tuned() -> Iterator[str]:
    for number, arguments in enumerate(TUNED):
        folder = Path(f"bundle-{number}")
        outcome = mslc(f"tune {arguments} --quick --workers 1 --json -o {folder}")
        yield outcome.line(f"tune {arguments}", outcome.numbers())
        for file in sorted(folder.rglob("*.xml")):
            yield f"tune {arguments}: {file.name} {digest(file.read_bytes())}"


def planned() -> Iterator[str]:
    for arguments in PLANNED:
        job, _, flags = arguments.partition(" ")
        outcome = mslc(f"plan {flags} --json", str(ROOT / "docs" / "jobs" / job))
        yield outcome.line(f"plan {arguments}", outcome.numbers())


def all_lines() -> list[str]:
    parts = compiled, repaired, verified, synthesized, simulated, emulated, tuned, planned
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        return [line for part in parts for line in part()]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", type=Path, metavar="FILE", help="compare with an earlier run")
    stored = parser.parse_args().check
    if stored is None:
        print(*all_lines(), sep="\n")
        return 0
    before = stored.read_text(encoding="utf-8").splitlines()
    changes = list(difflib.unified_diff(before, all_lines(), str(stored), "now", n=0, lineterm=""))
    print("\n".join(changes) or f"all {len(before)} outputs are unchanged")
    return 1 if changes else 0


if __name__ == "__main__":
    sys.exit(main())
