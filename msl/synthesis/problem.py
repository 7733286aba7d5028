"""What a method is asked for, and the search for a chunk count that the methods share."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Self

import numpy as np

from msl.backends.target import Target
from msl.bounds.graph import capacity_graph
from msl.bounds.lower_bound import Bound, lower_bound
from msl.ir.columns import Flags, totals
from msl.support.deadline import Deadline, OutOfTime
from msl.support.units import MAX_BUFFER_CHUNKS
from msl.synthesis.network import Network
from msl.synthesis.transfers import Transfers
from msl.topology import Topology, reverse_topology
from msl.topology.topology import cached

NEAR_ENOUGH = Fraction(98, 100)
"""More chunks are not worth their steps once this fraction of the bandwidth is reached."""
WORTH_A_POWER_OF_TWO = Fraction(95, 100)
"""A runtime selects a file only for counts that its chunks divide, so this fraction will do."""

_STEPS_FOR_EACH_END = 2
"""A send or a receive may need a `nop` or a local reduce beside it."""


@dataclass(frozen=True, eq=False)
class Problem:
    """An allgather, a broadcast or an alltoall to be found on one topology.

    A file will hold the answer `repeats` times: twice for an allreduce. `advance` reports progress.
    """

    kind: str
    topology: Topology
    target: Target
    root: int
    pcie: bool
    seed: int
    deadline: Deadline
    advance: Callable[[int], object]
    repeats: int = 1

    @property
    def ranks(self) -> int:
        return self.topology.ranks

    @property
    def origins(self) -> list[int]:
        return [self.root] if self.kind == "broadcast" else list(range(self.ranks))

    @property
    def bound(self) -> Bound:
        return lower_bound(
            self.kind, self.topology, root=self.root, pcie=self.pcie, multicast=False
        )

    @property
    def linked(self) -> Flags:
        """The pairs that may be used, as a matrix."""
        key = "linked", self.pcie
        return cached(self.topology, key, lambda: _linked(self.topology, self.pcie))

    @cached_property
    def network(self) -> Network:
        return Network.of(self.topology, self.linked, self.deadline.for_first_answer())

    @cached_property
    def is_two_way(self) -> bool:
        graph = capacity_graph(self.topology, pcie=self.pcie)
        return graph.is_two_way and np.array_equal(self.linked, self.linked.T)

    def reversed_problem(self) -> Self:
        """The problem on the reversed topology, whose transfers are sums when played backwards."""
        if self.is_two_way:
            return self
        topology = self.topology
        reverse = cached(topology, "reversed", lambda: reverse_topology(topology))
        return replace(self, topology=reverse)

    def algbw(self, transfers: Transfers, network: Network) -> float:
        return len(self.origins) * transfers.chunks / network.time(transfers.src, transfers.dst)

    def surely_fits(self, transfers: Transfers) -> bool:
        """Whether the target has room for the transfers even if no steps merge or fuse."""
        ends = totals(transfers.src, self.ranks) + totals(transfers.dst, self.ranks)
        target = self.target
        blocks = min(target.awaitable_threadblocks // 2, target.max_elements // 4)
        room = min(target.max_elements - self.ranks - 2 * blocks, blocks * target.max_steps)
        steps = int(ends.max()) * _STEPS_FOR_EACH_END * self.repeats
        return steps <= room and len(self.origins) * transfers.chunks <= MAX_BUFFER_CHUNKS


def fewest_chunks(
    problem: Problem,
    network: Network,
    counts: Iterable[int],
    transfers_with: Callable[[int], Transfers],
    goal: float,
) -> Transfers:
    """Tries rising chunk `counts`, and returns the first answer near the algbw `goal`.

    If none comes near, it returns the first that is near the best. A power of two is preferred. The
    search ends where answers stop fitting the target, and when time is up.
    """
    found: list[tuple[float, Transfers]] = []
    is_near = False
    try:
        for count in counts:
            if is_near and count.bit_count() > 1:
                continue
            transfers = transfers_with(count)
            if found and not problem.surely_fits(transfers):
                break
            found.append((problem.algbw(transfers, network), transfers))
            is_near |= found[-1][0] >= goal * NEAR_ENOUGH
            if (
                is_near and _preferred(found).chunks.bit_count() == 1
            ) or problem.deadline.has_passed():
                break
    except OutOfTime:
        if not found:
            raise
    return _preferred(found)


def _preferred(found: list[tuple[float, Transfers]]) -> Transfers:
    """The first of (algbw, transfers) that is near the best, with a bias to powers of two."""
    best = max(algbw for algbw, _ in found)
    powers = [(algbw, transfers) for algbw, transfers in found if transfers.chunks.bit_count() == 1]
    choices = (powers, NEAR_ENOUGH), (powers, WORTH_A_POWER_OF_TWO), (found, NEAR_ENOUGH)
    return next(
        transfers
        for candidates, fraction in choices
        for algbw, transfers in candidates
        if algbw >= best * fraction
    )


def _linked(topology: Topology, pcie: bool) -> Flags:
    ranks = range(topology.ranks)
    linked = np.array([[topology.link(src, dst) > 0 for dst in ranks] for src in ranks])
    np.fill_diagonal(linked, False)
    graph = capacity_graph(topology, pcie=pcie)
    if graph is not capacity_graph(topology, pcie=True):
        for src, dst in np.argwhere(linked).tolist():
            if src // graph.block == dst // graph.block:
                linked[src, dst] = graph.route(src, dst) is not None
    return linked
