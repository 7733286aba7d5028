"""Sets bundles of plans beside MSCCL++'s own plans, on 1 and 2 nodes of dgx_h100.

Each plan meets a bundle that was tuned under its conditions on the caller: with packets, the switch
or zero copy only if the plan has them. It is never a candidate. Every time is predicted.

A plan that ends with relaxed signals has a condition that no bundle has: the hardware must complete
stores before a later relaxed one, which neither MSCCL++ nor a memory model promises. Such a plan is
not like for like, so it is counted apart. It is also compared with ordinary signals at its end.
"""

import argparse
import gc
import json
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from itertools import chain, takewhile
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from msl import load_topology
from msl.backends.executable import Executable
from msl.backends.registry import backend_of
from msl.simulator.baseline import baseline
from msl.simulator.predict import Simulator
from msl.support.inputs import read_bytes
from msl.support.units import format_size
from msl.tuner import tune
from msl.tuner.calls import IN_PLACE, OUT_OF_PLACE

_MACHINE, _TARGET = "dgx_h100", "mscclpp"
_COLLECTIVES = "allreduce", "allgather", "reduce_scatter", "alltoall"
_SIZES = sorted(factor << power for factor in (2, 3) for power in range(3, 31))
"""Powers of two, which are tuned for, and the sizes midway, which are not. The last is 3 GiB."""
_TIE = 0.9995
"""Ratios are printed to three decimals."""


class Shape(NamedTuple):
    """A kind of call, and what its caller allows."""

    nodes: int
    collective: str
    placement: str
    packets: bool
    switch: bool
    zero_copy: bool

    def __str__(self) -> str:
        allowed = [name for name in ("packets", "switch", "zero_copy") if getattr(self, name)]
        return f"{self.nodes} x 8, {self.collective}, {', '.join([self.placement, *allowed])}"


class Ratio(NamedTuple):
    """A plan's time over its bundle's, at one size."""

    value: float
    size: int


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plans", type=Path, nargs="+", help="plans, or folders to search in depth")
    parser.add_argument("--nodes", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--workers", type=int)
    parser.add_argument("--losses", action="store_true", help="list each size that a bundle loses")
    options = parser.parse_args()
    gc.set_threshold(2_000_000)  # as mslc does
    rivals: dict[Shape, list[Simulator]] = {}
    for shape, plan in sound_plans(options.plans, options.nodes):
        if shape.collective in _COLLECTIVES:
            rivals.setdefault(shape, []).append(plan)
    print("| Calls and conditions | Plan | Sizes | Lost | Its time over ours: least | At | Most |")
    print("|---|---|---:|---:|---:|---:|---:|")
    alike: list[Ratio] = []
    relaxed: list[Ratio] = []
    for shape, plans in sorted(rivals.items(), key=lambda item: item[0]):
        bundle = tuned(shape, plans, options.workers)
        for plan in plans:
            ratios = sorted(compared(plan, bundle))
            lost = [ratio for ratio in ratios if ratio.value < _TIE]
            least, most = ratios[0], ratios[-1]
            extent = f"{least.value:.3f} | {format_size(least.size)} | {most.value:.3f}"
            is_relaxed = has_relaxed_exit(plan.executable)
            name = Path(plan.executable.name).name + (", relaxed exit" if is_relaxed else "")
            print(f"| {shape} | {name} | {len(ratios)} | {len(lost)} | {extent} |", flush=True)
            if options.losses and lost:
                losses = (f"{format_size(ratio.size)}: {ratio.value:.3f}" for ratio in lost)
                print(", ".join(losses), file=sys.stderr)
            (relaxed if is_relaxed else alike).extend(ratios)
    print(f"\nUnder the same conditions, a plan is predicted faster at {leads(alike)}.")
    if relaxed:
        print(
            "Plans with a relaxed exit also need the hardware to complete their stores before a "
            f"relaxed signal, which nothing promises. They lead at {leads(relaxed)}."
        )
    return int(not alike or min(alike).value < _TIE)


def leads(ratios: Sequence[Ratio]) -> str:
    return f"{sum(ratio.value < _TIE for ratio in ratios)} of {len(ratios)} sizes"


def sound_plans(
    paths: Sequence[Path], node_counts: Sequence[int]
) -> Iterator[tuple[Shape, Simulator]]:
    """Each plan that is sound, and fits one of the machines."""
    machines = {each.ranks: each for each in (load_topology(_MACHINE, n) for n in node_counts)}
    found = (sorted(path.rglob("*.json*")) if path.is_dir() else [path] for path in paths)
    for path in chain.from_iterable(found):
        ranks = len(json.loads(read_bytes(str(path)))["gpus"])
        if not (machine := machines.get(ranks)):
            continue
        plan = read_plan(path)
        if plan.faults or any(hazard.is_unsafe for hazard in plan.hazards(machine)):
            continue
        launch, signature = plan.launch(), plan.signature
        assert launch is not None
        reaches_buffers = {"equal-offsets", "zero-offset"} & {f.code for f in plan.findings}
        shape = Shape(
            machine.node_count or 1,
            signature.collective,
            IN_PLACE if signature.inplace[0] else OUT_OF_PLACE,
            launch.uses_packets,
            launch.uses_switch,
            bool(reaches_buffers),
        )
        yield shape, Simulator(plan, machine)
        if has_relaxed_exit(plan):
            yield shape, Simulator(with_fenced_exit(plan), machine)


def has_relaxed_exit(plan: Executable) -> bool:
    return any(finding.code == "relaxed-exit" for finding in plan.findings)


def with_fenced_exit(plan: Executable) -> Executable:
    """The plan with ordinary signals after its stores, as msl's own plans always have."""
    document = json.loads(plan.text())
    for block in (block for gpu in document["gpus"] for block in gpu["threadblocks"]):
        for operation in takewhile(lambda each: "dst_buff" not in each, reversed(block["ops"])):
            operation["name"] = operation["name"].removeprefix("rlx")
    data, name = json.dumps(document).encode(), f"{plan.name}, fenced"
    [fenced] = backend_of(_TARGET).read(data, name, [_TARGET])
    assert not fenced.faults and not has_relaxed_exit(fenced)
    return fenced


def read_plan(path: Path) -> Executable:
    """It is verified only if its faults are asked for, which is slow."""
    [plan] = backend_of(_TARGET).read(read_bytes(str(path)), str(path), [_TARGET])
    return plan


def admitted(plan: Executable) -> list[int]:
    return [size for size in _SIZES if not plan.why_not_selected(size, element_bytes=4)]


def tuned(shape: Shape, plans: Sequence[Simulator], workers: int | None) -> list[Simulator]:
    """The files of a bundle for all the sizes that `plans` admit."""
    machine = plans[0].topology
    sizes = [size for plan in plans for size in admitted(plan.executable)]
    started = time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        manifest = tune(
            shape.collective,
            machine,
            folder,
            target=_TARGET,
            min_bytes=min(sizes),
            max_bytes=max(sizes),
            placement=shape.placement,
            protocols=["LL", "Simple"] if shape.packets else ["Simple"],
            switch=shape.switch,
            zero_copy=shape.zero_copy,
            workers=workers,
        )
        seconds = time.process_time() - started
        files = manifest["files"]
        ranges = (f"{file['algorithm']} to {format_size(file['max_bytes'])}" for file in files)
        print(
            f"{shape}, in {seconds:.0f} CPU s of this process: {'; '.join(ranges)}", file=sys.stderr
        )
        return [Simulator(read_plan(Path(folder, file["path"])), machine) for file in files]


def compared(plan: Simulator, bundle: Sequence[Simulator]) -> Iterator[Ratio]:
    """A size that selects no file of the bundle takes the stock library's time."""
    collective = plan.executable.signature.collective
    for size in admitted(plan.executable):
        selected = [f for f in bundle if not f.executable.why_not_selected(size, element_bytes=4)]
        stock = baseline(collective, plan.topology, size, _TARGET)
        yield Ratio(plan.time(size) / (selected[0].time(size) if selected else stock.time_us), size)


if __name__ == "__main__":
    sys.exit(main())
