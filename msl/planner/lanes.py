"""Calls that a runtime can tell apart by size alone, and what each candidate does for them."""

from collections.abc import Iterator, Sequence
from math import inf
from typing import NamedTuple

from msl.ir.targets import Target
from msl.planner.job import PRECISIONS
from msl.planner.pricing import Pricer, Traffic
from msl.planner.traffic import SEND, Call
from msl.simulator.baseline import baseline
from msl.topology import Topology
from msl.tuner.calls import IN_PLACE, OUT_OF_PLACE, Calls
from msl.tuner.catalogue import Effort
from msl.tuner.judging import Verdict, judge, score
from msl.tuner.recipes import Recipe
from msl.tuner.search import search

_EFFORT = Effort(recipes=20, messages=100_000)
_KEPT_FOR_EACH_SIZE = 2

_Where = tuple[Topology, int]
"""A part of the machine, and the bytes of an element."""


class Demand(NamedTuple):
    call: Call
    per_step: int
    topologies: tuple[Topology, ...]
    """Each way in which its groups lie on the machine."""
    stock_us: float

    @property
    def element_bytes(self) -> int:
        return PRECISIONS[self.call.precision]


class Lane:
    """The planned calls of one collective, rank count and placement, whatever their group."""

    def __init__(self, demands: Sequence[Demand], target: Target) -> None:
        self.demands = demands
        self.sizes = sorted({demand.call.size for demand in demands})
        first, sizes = demands[0].call, dict[_Where, set[int]]()
        for demand in demands:
            for topology in demand.topologies:
                sizes.setdefault((topology, demand.element_bytes), set()).add(demand.call.size)
        placement = IN_PLACE if first.inplace else OUT_OF_PLACE
        self.calls = {
            (on, element): Calls(first.collective, on, target, placement, (*sorted(own),), element)
            for (on, element), own in sizes.items()
        }
        self._verdicts: dict[tuple[Recipe, _Where], Verdict] = {}

    def candidates(self) -> list[Recipe]:
        """The best few for each group's own part of the machine."""
        recipes: list[Recipe] = []
        for where, calls in self.calls.items():
            scores = search(calls, effort=_EFFORT)
            self._verdicts |= {(recipe, where): each for recipe, each in scores.verdicts.items()}
            for size in calls.sizes:
                recipes += (each.recipe for each in scores.ranked(size)[:_KEPT_FOR_EACH_SIZE])
        return list(dict.fromkeys(recipes))

    def time(self, recipe: Recipe, demand: Demand) -> float | None:
        """On the group that lies worst: infinite if unfit for one, and None if not selected."""
        size, times = demand.call.size, []
        for topology in demand.topologies:
            where = topology, demand.element_bytes
            verdict = self._verdict(recipe, where, size)
            if not verdict.refusal and not self.calls[where].divides(size, verdict.chunks):
                return None
            times.append(verdict.times.get(size, inf))
        return max(times)

    def saving(self, recipe: Recipe, size: int) -> float:
        """Microseconds in a step, if the recipe's file covers `size`."""
        there = (demand for demand in self.demands if demand.call.size == size)
        timed = ((demand, self.time(recipe, demand)) for demand in there)
        return sum(d.per_step * (d.stock_us - time) for d, time in timed if time is not None)

    def wins_at(self, recipe: Recipe, demand: Demand, size: int) -> bool:
        """Whether the recipe would beat the stock library if the call had another size."""
        for topology in demand.topologies:
            calls = self.calls[topology, demand.element_bytes]._replace(sizes=(size,))
            stock = baseline(calls.collective, topology, size, calls.target)
            if score(recipe, calls)[0] >= stock.time_us:
                return False
        return True

    def _verdict(self, recipe: Recipe, where: _Where, size: int) -> Verdict:
        calls, known = self.calls[where], self._verdicts.get((recipe, where))
        if known is None or (
            size <= known.largest and size not in known.times and calls.divides(size, known.chunks)
        ):
            further = judge(recipe, calls, {size: inf})
            known = further._replace(times=(known.times if known else {}) | further.times)
            self._verdicts[recipe, where] = known
        return known


def lanes_of(traffic: Sequence[Traffic], pricer: Pricer, target: Target) -> Iterator[Lane]:
    """Sends are left out: a send or receive file would capture the calls to every peer."""
    demands: dict[tuple[str, int, bool], list[Demand]] = {}
    for group in traffic:
        topologies = tuple(part.topology for part in group.parts)
        for call, counts in group.counts.items():
            if call.collective != SEND:
                stock = max(pricer.price(topology, call).time_us for topology in topologies)
                demand = Demand(call, max(counts), topologies, stock)
                demands.setdefault((call.collective, group.ranks, call.inplace), []).append(demand)
    return (Lane(each, target) for each in demands.values())
