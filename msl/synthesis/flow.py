"""Alltoall as a multi-commodity flow, with one commodity for each leader of the symmetry."""

from collections import Counter, defaultdict
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import dijkstra

from msl.diagnostics import Diagnostic, MslError
from msl.ir.columns import Floats
from msl.support.deadline import Clock, OutOfTime
from msl.synthesis.network import path_to
from msl.synthesis.symmetry import Symmetry

Path = tuple[int, ...]
Shares = dict[tuple[int, int], dict[Path, float]]
"""For each leader and destination, the part of their block that takes each path of ranks."""

_NOTHING = 1e-6
_MOST_VARIABLES_FOR_SIMPLEX = 4000
_PRICE_OF_A_HOP = 1e-4
_STEEPNESS = 12.0


def best_flow(symmetry: Symmetry, clock: Clock) -> tuple[float, Floats]:
    """The most GB/s that all pairs can have at once, and each leader's blocks on each pair."""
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
    rounds = minimum(is_time, fits, arrives, np.inf, clock)[-1]
    # Of the flows that fast, the least has no cycles and no needless detours.
    flow = minimum(~is_time, fits, arrives, rounds * (1 + 1e-9), clock)
    return network.unit / float(rounds), flow[:-1].reshape(len(leaders), pairs)


def minimum(costly: Any, fits: Any, arrives: Any, most_time: float, clock: Clock) -> Floats:
    """The x of least `costly @ x` with `fits @ x <= 0`, `arrives @ x == 1` and a capped end."""
    from scipy.optimize import linprog  # slow to import, and most runs solve no linear program

    clock.check()
    bounds = np.full((len(costly), 2), [0, np.inf])
    bounds[-1, 1] = most_time
    method = "highs-ds" if len(costly) <= _MOST_VARIABLES_FOR_SIMPLEX else "highs-ipm"
    nothing, one_block = np.zeros(fits.shape[0]), np.ones(arrives.shape[0])
    options = {"time_limit": clock.left}
    answer = linprog(costly * 1.0, fits, nothing, arrives, one_block, bounds, method, None, options)
    if answer.status == 1 and clock.deadline is not None:
        clock.cut_short = True
        raise OutOfTime
    if not answer.success:
        message = f"the linear program was not solved: {answer.message}"
        raise MslError(Diagnostic("solver", message, None, ("use the greedy method",)))
    solution: Floats = answer.x
    return solution


def peeled(symmetry: Symmetry, flow: Floats, clock: Clock) -> Shares:
    """A flow as weighted paths, shortest first."""
    network, shares = symmetry.network, defaultdict[tuple[int, int], dict[Path, float]](dict)
    for leader, on_pairs in zip(symmetry.leaders, flow, strict=True):
        clock.check()
        left: list[dict[int, float]] = [{} for _ in range(network.ranks)]
        for pair in np.flatnonzero(on_pairs > _NOTHING).tolist():
            left[network.src[pair]][int(network.dst[pair])] = float(on_pairs[pair])
        needs = {rank: 1.0 for rank in range(network.ranks) if rank != leader}
        while paths := _shortest_paths(leader, left, needs):
            for path in paths:
                share = min(needs[path[-1]], *(left[a][b] for a, b in pairwise(path)))
                if share > _NOTHING:
                    shares[leader, path[-1]][path] = share
                    needs[path[-1]] -= share
                    for a, b in pairwise(path):
                        left[a][b] -= share
    return dict(shares)


def _shortest_paths(
    start: int, left: list[dict[int, float]], needs: dict[int, float]
) -> list[Path]:
    found = {start}
    paths: list[Path] = [(start,)]
    for path in paths:
        for rank, flow in left[path[-1]].items():
            if flow > _NOTHING and rank not in found:
                found.add(rank)
                paths.append((*path, rank))
    return [path for path in paths[1:] if needs[path[-1]] > _NOTHING]


def balanced_paths(symmetry: Symmetry, passes: int, clock: Clock) -> Shares:
    """Near a best flow without a solver: each pass takes the paths that avoid the load so far.

    The first pass takes the fewest hops. When time is up, the passes made so far count.
    """
    network, leaders = symmetry.network, symmetry.leaders
    weights, typical = symmetry.wires
    width, load = network.width[typical], np.zeros(len(typical))
    taken: dict[tuple[int, int], Counter[Path]] = defaultdict(Counter)
    for number in range(passes):
        if number and clock.is_up():
            break
        for leader in leaders:
            if not number:
                clock.check()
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
