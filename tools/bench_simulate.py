"""Times whole `mslc simulate` processes, reading and verifying the file included."""

import argparse
import compileall
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import msl
from tools.peer import MSLC, errors_of, measure

SWEEP = ",".join(str(1 << power) for power in range(11, 31))
CASES = [
    ("compile allreduce_allpairs --instances 4 --protocol LL", "mi300x", [SWEEP, "1M", "1G"]),
    ("compile allreduce_ring --instances 32", "dgx_a100", [SWEEP]),
    ("compile alltoall_direct --instances 4", "dgx_a100", [SWEEP]),
    ("synth allreduce --topology dgx1 --instances 2 --protocol LL", "dgx1", [SWEEP]),
    ("compile alltoall_two_step --nodes 64", "dgx_a100 --nodes 64", ["1M", "4G"]),
]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    compileall.compile_dir(msl.__path__[0], quiet=2)
    print("| Schedule | Machine | Sizes | CPU s | MB |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        file, table = Path(folder) / "algo.xml", Path(folder) / "table.txt"
        for recipe, machine, size_lists in CASES:
            if measure([MSLC, *recipe.split()], file).status:
                sys.exit(errors_of(file).read_text())
            for sizes in size_lists:
                command = f"simulate {file} --topology {machine} --sizes {sizes}"
                status, _, seconds, megabytes = measure([MSLC, *command.split()], table)
                if status:
                    sys.exit(errors_of(table).read_text())
                shown = "20, 2K to 1G" if sizes == SWEEP else sizes
                print(
                    f"| `{recipe}` | {machine} | {shown} | {seconds:.2f} | {megabytes:.0f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
