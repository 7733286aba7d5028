"""Holds the timing model of plans to its promises, on the library and on a folder of plans.

No time may be below its floor or its bound, symmetry may not change a time, and more instances must
help wherever the limit says so. It also reports how tight the floor is, and what timing costs.
"""

import argparse
import sys
import time
from collections.abc import Iterator
from itertools import pairwise, product
from math import inf, isclose
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np

from msl.backends.target import CompileOptions
from msl.diagnostics import MslError
from msl.pipeline import read_executables
from msl.simulator.one_sided import OneSidedModel
from msl.simulator.predict import Simulator, default_sizes, perfetto_trace
from msl.simulator.task_timing import CallTiming, SimulatedLanes
from msl.simulator.tasks import unlumped
from msl.topology import Topology, load_topology
from msl.topology.load import as_topology
from tools.plan_corpus import read_plan_file
from tools.timed_plans import compiled

ALGORITHMS = (
    *("allreduce_allpairs", "allreduce_ring", "allreduce_hierarchical", "allreduce_one_shot"),
    *("allreduce_double_binary_tree", "allgather_allpairs", "allgather_hierarchical"),
    *("reduce_scatter_recursive_halving", "alltoall_direct", "broadcast_chain", "gather_direct"),
)
FORMS = {
    "packets": ("LL", CompileOptions("mscclpp")),
    "staged": ("Simple", CompileOptions("mscclpp", max_bytes=4 << 20)),
    "pipeline": ("Simple", CompileOptions("mscclpp", max_bytes=1 << 30)),
    "zero-copy": ("Simple", CompileOptions("mscclpp", zero_copy=True)),
    "switch": ("Simple", CompileOptions("mscclpp", switch=True, max_bytes=1 << 30)),
}
_CHECKED_CHUNK_BYTES = 1 << 16
_LONG_PASSES = 48
_MAX_FILE_BYTES = 3 << 20
"""Larger plans take long to verify."""


class Sweep:
    """Collects broken promises and figures."""

    def __init__(self) -> None:
        self.problems: list[str] = []
        self.floor_shares: list[float] = []
        self.extrapolation_errors: list[float] = []
        self.gains: list[float] = []
        """The share of the time that twice the instances saved, wherever they were advised."""

    def check(self, name: str, simulator: Simulator) -> None:
        model, sizes = simulator.model, default_sizes([simulator])
        assert isinstance(model, OneSidedModel)
        began = time.process_time()
        floors = list(map(model.floor, sizes))
        halfway = time.process_time()
        times = list(map(model.time, sizes))
        print(
            f"{name:60} {len(model.graph.lane):7,} tasks in {len(model.lumped.tasks):5,} classes; "
            f"{len(sizes)} floors in {halfway - began:.3f} s, "
            f"times in {time.process_time() - halfway:.3f} s",
            flush=True,
        )
        if inf in times:
            if not simulator.executable.faults:
                self.problems.append(f"{name}: a sound plan hangs")
            return
        for size, floor, predicted in zip(sizes, floors, times, strict=True):
            self.floor_shares.append(floor / predicted)
            if predicted < max(floor, simulator.bound.time_us(size) if simulator.bound else 0):
                self.problems.append(f"{name}: below its floor or its bound at {size:,} bytes")
        whole = CallTiming(unlumped(model.graph), model.prices, model.timing.can_hang)
        exact, lumped = (
            SimulatedLanes(each, _CHECKED_CHUNK_BYTES).time for each in (whole, model.timing)
        )
        if not isclose(exact, lumped, rel_tol=1e-6):
            self.problems.append(f"{name}: symmetry turns {exact} us into {lumped}")
        if any(work.pipeline for work in model.graph.works):
            long = _LONG_PASSES * model.timing.chunk_bytes_per_pass
            simulated = SimulatedLanes(model.timing, long).time
            self.extrapolation_errors.append(abs(model.timing.time(long) / simulated - 1))

    def check_advice(self, name: str, simulator: Simulator, doubled: Simulator) -> None:
        for size in default_sizes([simulator, doubled]):
            before = simulator.predict(size)
            if "more instances would help" in before.limit and not before.not_selected:
                after = doubled.predict(size)
                self.gains.append(gain := 1 - doubled.time(size) / simulator.time(size))
                if gain <= 0 or after.not_selected:
                    outcome = after.not_selected or f"they save {gain:.0%}"
                    self.problems.append(f"{name}: more instances at {size:,} bytes: {outcome}")


def library(
    topology: Topology, names: list[str], max_instances: int
) -> Iterator[list[tuple[str, Simulator]]]:
    """Each algorithm in each form, with its instances doubling from one."""
    for name, (form, (protocol, options)) in product(names, FORMS.items()):
        variants = []
        for instances in (1 << power for power in range(max_instances.bit_length())):
            try:
                file = compiled(name, protocol, instances, options, topology)
            except MslError:
                break
            variants.append((f"{name}, {form}, x{instances}", Simulator(file, topology)))
        yield variants


def published(folder: Path) -> Iterator[tuple[str, Simulator]]:
    """Each plan on nodes of H100s, or on one switch if it has at most 8 ranks."""
    for path in sorted(folder.rglob("*.json*")):
        if len(data := read_plan_file(path)) > _MAX_FILE_BYTES:
            continue
        executable = next(iter(read_executables(data, path.name, ["mscclpp"])))
        ranks = executable.signature.ranks
        try:
            if ranks > 8:
                simulator = Simulator(executable, load_topology("dgx_h100", ranks // 8))
            else:
                simulator = Simulator(executable, as_topology(f"hub_and_spoke({ranks})"))
        except MslError as error:
            print(f"{path.name}: no time: {error.diagnostics[0].message}")
            continue
        yield path.name, simulator


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithms", nargs="*", default=list(ALGORITHMS))
    parser.add_argument("--topology", default="dgx_h100")
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--max-instances", type=int, default=16)
    parser.add_argument("--folder", type=Path, help="take its plans in place of the library's")
    options = parser.parse_args()
    sweep = Sweep()
    if options.folder:
        for name, simulator in published(options.folder):
            sweep.check(name, simulator)
            if simulator.time(1 << 20) < inf and simulator.topology.ranks <= 16:
                perfetto_trace([simulator], 1 << 20)
    else:
        topology = load_topology(options.topology, options.nodes)
        for variants in library(topology, options.algorithms, options.max_instances):
            if variants:
                sweep.check(*variants[0])
            for (name, simulator), (_, doubled) in pairwise(variants):
                sweep.check_advice(name, simulator, doubled)
    median, low, lowest = np.percentile(sweep.floor_shares, [50, 10, 0])
    print(f"floor over time: median {median:.0%}, 10th percentile {low:.0%}, lowest {lowest:.0%}")
    print(f"largest error of extrapolation: {max(sweep.extrapolation_errors, default=0):.1%}")
    if sweep.gains:
        median, least = np.percentile(sweep.gains, [50, 0])
        advised = f"more instances were advised {len(sweep.gains):,} times"
        print(f"{advised}, and saved {median:.0%} in the median and {least:.0%} at least")
    for problem in sweep.problems:
        print(problem)
    return 1 if sweep.problems else 0


if __name__ == "__main__":
    sys.exit(main())
