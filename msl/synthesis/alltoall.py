"""Alltoall: routes from the linear program or from greedy balancing, rounded to whole chunks."""

from contextlib import suppress

from msl.backends.msccl.targets import resident_threadblocks
from msl.support.deadline import Clock, OutOfTime
from msl.synthesis.flow import Shares, balanced_paths, best_flow, peeled
from msl.synthesis.network import TOLERANCE, Network
from msl.synthesis.plan import Plan
from msl.synthesis.problem import Problem, fewest_chunks
from msl.synthesis.rounding import Rounder
from msl.synthesis.symmetry import Symmetry, find_symmetry
from msl.synthesis.thinning import on_rails, with_few_peers

_MOST_VARIABLES_UNASKED = 20_000
_CHUNK_COUNTS = 1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32
_MOST_PASSES = 32
_PATHS_FOR_ALL_PASSES = 100_000


def alltoall_plan(problem: Problem, method: str | None, chunks: int | None) -> tuple[Plan, str]:
    """The plan, and the method that routed it."""
    network, clock = _network(problem), problem.clock.for_first_answer()
    symmetry = find_symmetry(network, clock)
    shortest = Rounder(symmetry, balanced_paths(symmetry, 1, clock), clock).plan(1)
    problem.advance(1)
    if problem.algbw(shortest, network) >= float(problem.bound.algbw) * (1 - TOLERANCE):
        return shortest.refined(chunks or 1), method or "flow"  # a best flow, with no solver
    if method is None:
        variables = len(symmetry.leaders) * len(network.src)
        method = "flow" if variables <= _MOST_VARIABLES_UNASKED else "greedy"
    best, found_by = shortest.refined(chunks or 1), "greedy"
    with suppress(OutOfTime):
        passes = _PATHS_FOR_ALL_PASSES // (len(symmetry.leaders) * problem.ranks)
        shares = balanced_paths(symmetry, max(2, min(passes, _MOST_PASSES)), problem.clock)
        goal = float(problem.bound.algbw)
        if method == "flow":
            if problem.clock.deadline is not None:
                best = _rounded(problem, symmetry, shares, shortest, chunks or 1, goal)
            shares, goal = _by_flow(symmetry, shares, problem.clock)
        best, found_by = _rounded(problem, symmetry, shares, shortest, chunks, goal), method
    return best, found_by


def _rounded(
    problem: Problem,
    symmetry: Symmetry,
    shares: Shares,
    shortest: Plan,
    chunks: int | None,
    goal: float,
) -> Plan:
    network, rounder = symmetry.network, Rounder(symmetry, shares, problem.clock)

    def with_chunks(count: int) -> Plan:
        problem.advance(1)
        plans = shortest.refined(count), rounder.plan(count)
        return max(plans, key=lambda plan: problem.algbw(plan, network))

    return fewest_chunks(problem, network, [chunks] if chunks else _CHUNK_COUNTS, with_chunks, goal)


def _by_flow(symmetry: Symmetry, spare: Shares, clock: Clock) -> tuple[Shares, float]:
    """The best flow's shares and algbw. The `spare` paths give rounding more to choose from."""
    rate, flow = best_flow(symmetry, clock)
    best = peeled(symmetry, flow, clock)
    shares = {ends: dict.fromkeys(paths, 0.0) | best[ends] for ends, paths in spare.items()}
    return shares, rate * symmetry.network.ranks


def _network(problem: Problem) -> Network:
    """Each peer takes a threadblock, and all threadblocks must be resident."""
    topology, linked = problem.topology, problem.linked
    most = min(problem.target.max_threadblocks, resident_threadblocks(topology))
    if linked.sum(axis=1).max() <= most:
        return problem.network
    if len(nodes := topology.node_ranks or ()) > 1:
        for_relaying = len(nodes[0]) + 2 * topology.ranks // problem.target.max_steps
        most = max(most - for_relaying, most // 4)
    thinned = with_few_peers(topology, on_rails(topology, linked), most)
    return Network.of(topology, thinned, problem.clock.for_first_answer())
