"""Times an emulated NCCL allreduce beside a bare NumPy fold that writes the same outputs.

Time is CPU seconds, and memory is the peak of what NumPy holds, the ranks' data included.
"""

import argparse
import sys
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from msl.emulator import ProcessGroup
from msl.emulator.numerics import Array, element_type
from msl.support.units import parse_size

FORCED = [(a, p) for a in ("Ring", "Tree") for p in ("Simple", "LL128", "LL")]


def bare_fold(tensors: list[Array]) -> None:
    total = tensors[0]
    for tensor in tensors[1:]:
        np.add(total, tensor, out=total)
    for tensor in tensors[1:]:
        tensor[...] = total


def measure(run: Callable[[list[Array]], None], data: Array, runs: int) -> tuple[float, float]:
    """The fastest run, and the peak memory as a multiple of the data."""
    tensors = [row.copy() for row in data]
    seconds = []
    for _ in range(runs):
        start = time.process_time()
        run(tensors)
        seconds.append(time.process_time() - start)
        for tensor, row in zip(tensors, data, strict=True):
            tensor[...] = row
    tracemalloc.start()
    run(tensors)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return min(seconds), 1 + peak / data.nbytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--size", type=parse_size, default="32MiB", help="bytes on each rank")
    parser.add_argument("--dtype", type=element_type, default="float32")
    parser.add_argument("--runs", type=int, default=5, help="report the fastest of this many")
    options = parser.parse_args()
    shape = options.ranks, options.size // options.dtype.itemsize
    data = np.random.default_rng(0).random(shape, np.float32).astype(options.dtype, copy=False)
    fold, _ = measure(bare_fold, data, options.runs)
    print("| Allreduce | CPU s | Against the fold | Memory over data |")
    print("|---|---:|---:|---:|")
    print(f"| Bare NumPy fold, in place | {fold:.3f} | | |")
    for env in [{}, *({"NCCL_ALGO": a, "NCCL_PROTO": p} for a, p in FORCED)]:
        group = ProcessGroup(range(options.ranks), env=env)
        seconds, memory = measure(group.all_reduce, data, options.runs)
        call = group.last_call
        assert call is not None
        name = f"{call.algorithm} {call.protocol}"
        if not env:
            name += ", NCCL's choice"
        print(f"| {name} | {seconds:.3f} | {seconds / fold:.2f}x | {memory:.3f}x |", flush=True)


if __name__ == "__main__":
    main()
