"""Puts a job's groups on the machine, and prices their calls under the stock library."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from math import inf
from operator import mul
from typing import NamedTuple

from msl.backends.msccl.targets import MSCCL
from msl.diagnostics import Diagnostic, MslError, spans
from msl.planner.job import Job
from msl.planner.layout import Axes, group_axes
from msl.planner.stages import stages_of
from msl.planner.traffic import SEND, Call, stage_calls
from msl.simulator.baseline import baseline, point_to_point, quick_baseline
from msl.simulator.results import Baseline
from msl.topology import Topology
from msl.topology.subsets import Part, Parts


class Traffic(NamedTuple):
    """One kind of group, and what it does in a step."""

    name: str
    parts: list[Part]
    counts: dict[Call, list[int]]
    """For a rank of each pipeline stage."""

    @property
    def ranks(self) -> int:
        return self.parts[0].topology.ranks

    def total(self, each: Mapping[Call, float]) -> float:
        """The sum of a figure over the calls of the stage for which that is greatest."""
        stages = set(zip(*self.counts.values(), strict=True))
        figures = [each[call] for call in self.counts]
        return max(sum(map(mul, row, figures), 0.0) for row in stages)


class Pricer:
    """Keeps what it finds, as the layouts of a search have many groups and calls in common."""

    def __init__(self, job: Job, quick: bool = False) -> None:
        self.whole = job.topology.joined(job.nodes)
        self._target = job.target or MSCCL.name  # any gives the piece sizes of a plain algorithm
        self._baseline = quick_baseline if quick else baseline
        self._cutter = Parts(self.whole, evened=quick)
        self._parts: dict[Axes, list[Part]] = {}
        self._hops: dict[tuple[Topology, bool], list[tuple[int, int]]] = {}
        self._prices: dict[tuple[Topology, str, int, bool], Baseline] = {}

    def traffic(self, job: Job) -> list[Traffic]:
        stages, axes = stages_of(job), group_axes(job)
        calls_of = {stage: stage_calls(job, stage) for stage in dict.fromkeys(stages)}
        counts: dict[str, dict[Call, list[int]]] = {name: {} for name in axes}
        made = dict.fromkeys(call for calls in calls_of.values() for call in calls)
        purposes = [call.purpose for call in made]
        for call in sorted(made, key=lambda call: purposes.index(call.purpose)):
            counts[call.group][call] = [calls_of[stage].get(call, 0) for stage in stages]
        return [Traffic(name, self._cut(axes[name]), counts[name]) for name in axes if counts[name]]

    def slowest(self, job: Job, call: Call, parts: Sequence[Part]) -> Baseline:
        """Groups of one kind keep in step, so the one that lies worst sets the pace."""
        is_ring = call.collective == SEND and (call.group == "cp" or job.interleave > 1)
        price, part = max(
            ((self.price(part.topology, call, is_ring), part) for part in parts),
            key=lambda priced: priced[0].time_us,
        )
        if price.time_us == inf:
            group = f"the {call.group} group of ranks {spans(part.groups[0])}"
            problem = f"{group} lacks the links for {call.collective} in {self.whole.name}"
            raise MslError(Diagnostic("no-link", problem, None, ("try other degrees or order",)))
        return price

    def price(self, topology: Topology, call: Call, is_ring: bool = False) -> Baseline:
        key = topology, call.collective, call.size, is_ring
        if key not in self._prices:
            if call.collective == SEND:
                hops = self._different_hops(topology, is_ring)
                time = max(point_to_point(topology, *hop, call.size) for hop in hops)
                self._prices[key] = Baseline(time, "one transfer on its route")
            else:
                self._prices[key] = self._baseline(
                    call.collective, topology, call.size, self._target
                )
        return self._prices[key]

    def _cut(self, axes: Axes) -> list[Part]:
        if axes not in self._parts:
            self._parts[axes] = self._cutter.of(axes.groups())
        return self._parts[axes]

    def _different_hops(self, topology: Topology, is_ring: bool) -> list[tuple[int, int]]:
        if (topology, is_ring) not in self._hops:
            onward = list(pairwise([*range(topology.ranks), *[0] * is_ring]))
            hops = [*onward, *((dst, src) for src, dst in onward)]
            by_route = {tuple(wire[2:] for wire in topology._wires(*hop)): hop for hop in hops}
            self._hops[topology, is_ring] = list(by_route.values())
        return self._hops[topology, is_ring]
