"""The flow method for alltoall: a multi-commodity flow, rounded to an integer number of chunks."""

from collections import Counter, defaultdict
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import dijkstra

from msl.diagnostics import Diagnostic, MslError
from msl.ir.columns import Floats
from msl.support.deadline import Deadline, OutOfTime
from msl.synthesis.network import TOLERANCE, Network, on_rails, path_to, with_few_peers
from msl.synthesis.problem import Problem, fewest_chunks
from msl.synthesis.symmetry import Symmetry, find_symmetry
from msl.synthesis.transfers import Send, Transfers
from msl.topology.topology import resident_threadblocks

Path = tuple[int, ...]
Shares = dict[tuple[int, int], dict[Path, float]]
"""For each leader and destination, the part of their block that takes each path of ranks."""

_NEGLIGIBLE = 1e-6
_MAX_VARIABLES_FOR_SIMPLEX = 4000
_PRICE_OF_A_HOP = 1e-4
_STEEPNESS = 12.0

_POWERS = 4, 12, 32
"""The sum of the wires' times to a rising power stands for the longest of them."""
_MAX_ROUNDING_PASSES = 6
_MAX_VARIABLES_UNASKED = 20_000
_CHUNK_COUNTS = 1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32
_MAX_PASSES = 32
_PATHS_FOR_ALL_PASSES = 100_000

Usage = list[tuple[int, float]]


def alltoall_transfers(
    problem: Problem, method: str | None, chunks: int | None
) -> tuple[Transfers, str]:
    """The transfers of an alltoall, and the name of the method that routed them."""
    network, deadline = _network(problem), problem.deadline.for_first_answer()
    symmetry = find_symmetry(network, deadline)
    shortest = _Rounder(symmetry, _balanced_paths(symmetry, 1, deadline), deadline).transfers(1)
    problem.advance(1)
    if problem.algbw(shortest, network) >= float(problem.bound.algbw) * (1 - TOLERANCE):
        return shortest.refined(chunks or 1), method or "flow"  # a best flow, with no solver
    if method is None:
        variables = len(symmetry.leaders) * len(network.src)
        method = "flow" if variables <= _MAX_VARIABLES_UNASKED else "greedy"
    best, found_by = shortest.refined(chunks or 1), "greedy"
    with suppress(OutOfTime):
        passes = _PATHS_FOR_ALL_PASSES // (len(symmetry.leaders) * problem.ranks)
        shares = _balanced_paths(symmetry, max(2, min(passes, _MAX_PASSES)), problem.deadline)
        goal = float(problem.bound.algbw)
        if method == "flow":
            if problem.deadline.is_limited:
                best = _rounded(problem, symmetry, shares, shortest, chunks or 1, goal)
            shares, goal = _by_flow(symmetry, shares, problem.deadline)
        best, found_by = _rounded(problem, symmetry, shares, shortest, chunks, goal), method
    return best, found_by


def _rounded(
    problem: Problem,
    symmetry: Symmetry,
    shares: Shares,
    shortest: Transfers,
    chunks: int | None,
    goal: float,
) -> Transfers:
    """Rounds `shares` to `chunks`, or to the fewest chunks that come near the algbw `goal`."""
    network, rounder = symmetry.network, _Rounder(symmetry, shares, problem.deadline)

    def with_chunks(count: int) -> Transfers:
        problem.advance(1)
        candidates = shortest.refined(count), rounder.transfers(count)
        return max(candidates, key=lambda transfers: problem.algbw(transfers, network))

    return fewest_chunks(problem, network, [chunks] if chunks else _CHUNK_COUNTS, with_chunks, goal)


def _by_flow(symmetry: Symmetry, spare: Shares, deadline: Deadline) -> tuple[Shares, float]:
    """The best flow's shares and algbw. The `spare` paths give rounding more to choose from."""
    rate, flow = best_flow(symmetry, deadline)
    best = decompose_flow(symmetry, flow, deadline)
    shares = {ends: dict.fromkeys(paths, 0.0) | best[ends] for ends, paths in spare.items()}
    return shares, rate * symmetry.network.ranks


def _network(problem: Problem) -> Network:
    """The problem's network, with fewer pairs if a rank has too many peers.

    Each peer takes a threadblock, and all threadblocks must be resident.
    """
    topology, linked = problem.topology, problem.linked
    max_peers = min(problem.target.max_threadblocks, resident_threadblocks(topology))
    if linked.sum(axis=1).max() <= max_peers:
        return problem.network
    if len(nodes := topology.node_ranks or ()) > 1:
        for_relaying = len(nodes[0]) + 2 * topology.ranks // problem.target.max_steps
        max_peers = max(max_peers - for_relaying, max_peers // 4)
    thinned = with_few_peers(topology, on_rails(topology, linked), max_peers)
    return Network.of(topology, thinned, problem.deadline.for_first_answer())


def best_flow(symmetry: Symmetry, deadline: Deadline) -> tuple[float, Floats]:
    """The maximum concurrent flow: the GB/s of every pair, and each leader's flow on each pair."""
    network, leaders = symmetry.network, symmetry.leaders
    pairs, (weights, typical) = len(network.src), symmetry.wires
    enters, leaves = network.incidence
    inflow = enters - leaves
    kept = sparse.block_diag([inflow[np.arange(network.ranks) != s] for s in leaders])
    width = network.width[typical]
    # The last variable is the rounds that the busiest wire takes for blocks of one chunk.
    arrives = sparse.hstack([kept, sparse.csr_array((kept.shape[0], 1))])
    fits = sparse.hstack([*[weights.T] * len(leaders), sparse.csr_array(-width[:, None])])
    is_time = np.arange(len(leaders) * pairs + 1) == len(leaders) * pairs
    rounds = solve_lp(is_time, fits, arrives, np.inf, deadline)[-1]
    # Of the flows that fast, the least has no cycles and no needless detours.
    flow = solve_lp(~is_time, fits, arrives, rounds * (1 + 1e-9), deadline)
    return network.unit / float(rounds), flow[:-1].reshape(len(leaders), pairs)


def solve_lp(cost: Any, fits: Any, arrives: Any, max_time: float, deadline: Deadline) -> Floats:
    """Minimizes `cost @ x`, with `fits @ x <= 0`, `arrives @ x == 1` and `x[-1] <= max_time`."""
    from scipy.optimize import linprog  # slow to import, and most runs solve no linear program

    deadline.check()
    bounds = np.full((len(cost), 2), [0, np.inf])
    bounds[-1, 1] = max_time
    method = "highs-ds" if len(cost) <= _MAX_VARIABLES_FOR_SIMPLEX else "highs-ipm"
    nothing, one_block = np.zeros(fits.shape[0]), np.ones(arrives.shape[0])
    options = {"time_limit": deadline.seconds_left}
    answer = linprog(cost * 1.0, fits, nothing, arrives, one_block, bounds, method, None, options)
    if answer.status == 1 and deadline.is_limited:
        deadline.cut_short = True
        raise OutOfTime
    if not answer.success:
        message = f"the linear program was not solved: {answer.message}"
        raise MslError(Diagnostic("solver", message, None, ("use the greedy method",)))
    solution: Floats = answer.x
    return solution


def decompose_flow(symmetry: Symmetry, flow: Floats, deadline: Deadline) -> Shares:
    """Decomposes a flow into weighted paths, shortest first."""
    network, shares = symmetry.network, defaultdict[tuple[int, int], dict[Path, float]](dict)
    for leader, on_pairs in zip(symmetry.leaders, flow, strict=True):
        deadline.check()
        left: list[dict[int, float]] = [{} for _ in range(network.ranks)]
        for pair in np.flatnonzero(on_pairs > _NEGLIGIBLE).tolist():
            left[network.src[pair]][int(network.dst[pair])] = float(on_pairs[pair])
        needs = {rank: 1.0 for rank in range(network.ranks) if rank != leader}
        while paths := _shortest_paths(leader, left, needs):
            for path in paths:
                share = min(needs[path[-1]], *(left[a][b] for a, b in pairwise(path)))
                if share > _NEGLIGIBLE:
                    shares[leader, path[-1]][path] = share
                    needs[path[-1]] -= share
                    for a, b in pairwise(path):
                        left[a][b] -= share
    return dict(shares)


def _shortest_paths(
    start: int, left: list[dict[int, float]], needs: dict[int, float]
) -> list[Path]:
    """Breadth-first paths over the flow that is `left`, to the ranks that still need some."""
    found = {start}
    paths: list[Path] = [(start,)]
    for path in paths:
        for rank, flow in left[path[-1]].items():
            if flow > _NEGLIGIBLE and rank not in found:
                found.add(rank)
                paths.append((*path, rank))
    return [path for path in paths[1:] if needs[path[-1]] > _NEGLIGIBLE]


def _balanced_paths(symmetry: Symmetry, passes: int, deadline: Deadline) -> Shares:
    """Approximates the best flow without a solver, by multiplicative weights.

    The first pass takes the fewest hops, and each later one avoids the wires that are busiest so
    far. When time is up, the passes already made are used.
    """
    network, leaders = symmetry.network, symmetry.leaders
    weights, typical = symmetry.wires
    width, load = network.width[typical], np.zeros(len(typical))
    taken: dict[tuple[int, int], Counter[Path]] = defaultdict(Counter)
    for number in range(passes):
        if number and deadline.has_passed():
            break
        for leader in leaders:
            if not number:
                deadline.check()
            busy = load / width
            price = weights @ (np.exp(_STEEPNESS * (busy / (busy.max() or 1) - 1)) / width)
            price += _PRICE_OF_A_HOP * price.mean()
            if not number:
                price += price.max() * network.ranks
            graph = sparse.csr_matrix((price, (network.src, network.dst)), (network.ranks,) * 2)
            tree = dijkstra(graph, indices=leader, return_predecessors=True)[1].tolist()
            paths = [tuple(path_to(rank, tree)) for rank in range(network.ranks) if rank != leader]
            for path in paths:
                taken[leader, path[-1]][path] += 1
            hops = np.array([hop for path in paths for hop in pairwise(path)]).T
            load += np.bincount(network.pair[tuple(hops)], minlength=len(price)) @ weights
    return {ends: {p: n / c.total() for p, n in c.items()} for ends, c in taken.items()}


class _Rounder:
    """Rounds fractional shares of paths to chunks, and improves the result by local search."""

    def __init__(self, symmetry: Symmetry, shares: Shares, deadline: Deadline) -> None:
        self.symmetry = symmetry
        self.shares = shares
        self.deadline = deadline
        weights, typical = symmetry.wires
        network = symmetry.network
        kinds, ends = weights.indices.tolist(), weights.indptr.tolist()
        times = (weights.data / network.width[typical][weights.indices]).tolist()
        self.usage: dict[Path, Usage] = {}
        """The time that a chunk on each path, with its images, takes on each kind of wire."""
        for path in (path for paths in shares.values() for path in paths):
            deadline.check()
            used: dict[int, float] = {}
            for pair in (network.pair[hop] for hop in pairwise(path)):
                for entry in range(ends[pair], ends[pair + 1]):
                    used[kinds[entry]] = used.get(kinds[entry], 0) + times[entry]
            self.usage[path] = list(used.items())
        self.busy = [0.0] * len(typical)

    def transfers(self, chunks: int) -> Transfers:
        chosen = {ends: _largest_remainders(paths, chunks) for ends, paths in self.shares.items()}
        self.busy = [0.0] * len(self.busy)
        for path in (path for paths in chosen.values() for path in paths):
            self._add(path, 1)
        best, best_time = dict(chosen), max(self.busy)
        for power in _POWERS:
            for _ in range(_MAX_ROUNDING_PASSES):
                if not self._improve(chosen, power):
                    break
                if max(self.busy) < best_time * (1 - 1e-9):
                    best, best_time = dict(chosen), max(self.busy)
        sends: list[Send] = [
            (origin, goal * chunks + index, src, dst, step)
            for (origin, goal), paths in best.items()
            for index, path in enumerate(sorted(paths))
            for step, (src, dst) in enumerate(pairwise(path))
        ]
        return Transfers.of(chunks, sends).with_images(self.symmetry.images, is_alltoall=True)

    def _improve(self, chosen: dict[tuple[int, int], list[Path]], power: int) -> bool:
        """Moves single chunks to other paths of their pair. Returns whether any moved."""
        busy, scale = self.busy, max(self.busy)
        moved = False

        def cost(path: Path) -> float:
            return sum(
                ((busy[kind] + time) / scale) ** power - (busy[kind] / scale) ** power
                for kind, time in self.usage[path]
            )

        for ends, choices in self.shares.items():
            if len(choices) == 1:
                continue
            if self.deadline.has_passed():
                break
            for path in Counter(chosen[ends]):
                self._add(path, -1)
                better = min(choices, key=cost)
                if cost(better) < cost(path) * (1 - 1e-6):
                    chosen[ends] = [*chosen[ends], better]
                    chosen[ends].remove(path)
                    path, moved = better, True
                self._add(path, 1)
        return moved

    def _add(self, path: Path, chunks: int) -> None:
        for kind, time in self.usage[path]:
            self.busy[kind] += chunks * time


def _largest_remainders(shares: dict[Path, float], chunks: int) -> list[Path]:
    """A path for each chunk, apportioned by the largest remainder method."""
    chosen = [path for path, share in shares.items() for _ in range(int(share * chunks))]
    by_remainder = sorted(shares, key=lambda path: -(shares[path] * chunks % 1))
    return (chosen + by_remainder * chunks)[:chunks]
