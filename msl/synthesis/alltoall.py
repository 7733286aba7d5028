"""Alltoall: routes from the linear program or from greedy balancing, rounded to whole chunks."""

from msl.ir.targets import RESIDENT_THREADBLOCKS
from msl.synthesis.clock import Clock, OutOfTime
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
    clock = problem.clock
    symmetry = find_symmetry(_network(problem), clock)
    goal = float(problem.bound.algbw)
    direct = Rounder(symmetry, balanced_paths(symmetry, 1, clock), clock).plan(1)
    problem.advance(1)
    if problem.algbw(direct) >= goal * (1 - TOLERANCE):  # this flow needs no solver to be the best
        return direct.refined(chunks or 1), method or "flow"
    passes = _PATHS_FOR_ALL_PASSES // (len(symmetry.leaders) * problem.ranks)
    shares = balanced_paths(symmetry, max(2, min(passes, _MOST_PASSES)), clock)
    problem.advance(1)
    if method is None:
        variables = len(symmetry.leaders) * len(symmetry.network.src)
        method = "flow" if variables <= _MOST_VARIABLES_UNASKED else "greedy"
    if method == "flow":
        try:
            shares, goal = _by_flow(symmetry, shares, clock)
        except OutOfTime:
            method = "greedy"
    rounder = Rounder(symmetry, shares, clock)

    def rounded(count: int) -> Plan:
        problem.advance(1)
        return max(direct.refined(count), rounder.plan(count), key=problem.algbw)

    return fewest_chunks(problem, map(rounded, [chunks] if chunks else _CHUNK_COUNTS), goal), method


def _by_flow(symmetry: Symmetry, spare: Shares, clock: Clock) -> tuple[Shares, float]:
    """The best flow's shares and algbw. The `spare` paths give rounding more to choose from."""
    rate, flow = best_flow(symmetry, clock)
    best = peeled(symmetry, flow, clock)
    shares = {ends: dict.fromkeys(paths, 0.0) | best[ends] for ends, paths in spare.items()}
    return shares, rate * symmetry.network.ranks


def _network(problem: Problem) -> Network:
    """Each peer takes a threadblock, and all threadblocks must be resident."""
    topology, linked = problem.topology, problem.linked
    most = min(problem.target.max_threadblocks, topology.multiprocessors or RESIDENT_THREADBLOCKS)
    if linked.sum(axis=1).max() <= most:
        return problem.network
    return Network.of(topology, with_few_peers(topology, on_rails(topology, linked), most // 2))
