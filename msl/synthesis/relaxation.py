"""The fewest rounds for each chunk if chunks could be cut at will: a linear program over steps.

A SAT solver is slow to see that too many chunks must share too few links; this sees it at once.
"""

import numpy as np
from scipy import sparse

from msl.synthesis.flow import minimum
from msl.synthesis.problem import Problem
from msl.synthesis.symmetry import Symmetry

_MOST_VARIABLES = 30_000
_MARGIN = 1e-5
"""Well above the solver's own tolerance, so that rounding never refutes a schedule."""


def least_rounds_a_chunk(problem: Problem, symmetry: Symmetry, steps: int) -> float:
    """A lower bound, which is 0 if the program would be too large."""
    network = symmetry.network
    ranks, pairs = network.ranks, len(network.src)
    origins = [rank for rank in symmetry.leaders if rank in problem.origins]
    ends = [(origin, goal) for origin in origins for goal in range(ranks) if goal != origin]
    if len(ends) * pairs * steps > _MOST_VARIABLES:
        return 0
    # The variables: for each of `ends`, the part of the data on each pair in each step; the same
    # for each origin, where one copy can serve many goals; and each step's rounds.
    enters, leaves = network.incidence
    so_far, slots = np.tri(steps), pairs * steps
    overdrawn = sparse.kron(so_far, leaves) - sparse.kron(so_far - np.eye(steps), enters)
    gain = sparse.kron(np.ones((1, steps)), enters - leaves).tocsr()
    rank_of_row = np.tile(np.arange(ranks), steps)
    held = sparse.block_diag([overdrawn.tocsr()[rank_of_row != origin] for origin, _ in ends])
    arrives = sparse.block_diag([gain[[goal]] for _, goal in ends])
    of_origin = sparse.kron(sparse.eye(len(origins)), np.ones((ranks - 1, 1)))
    copies = sparse.kron(of_origin, sparse.eye(slots))
    if problem.kind == "alltoall":
        served = [copies.T, -sparse.eye(copies.shape[1]), None]
    else:
        served = [sparse.eye(copies.shape[0]), -copies, None]
    weights, typical = symmetry.wires
    load = sparse.hstack([sparse.kron(sparse.eye(steps), weights.T)] * len(origins))
    room = sparse.kron(sparse.eye(steps), network.width[typical, None])
    fits = sparse.bmat([[held, None, None], served, [None, load, -room]])
    arrives.resize(len(ends), fits.shape[1])
    is_time = np.arange(fits.shape[1]) >= fits.shape[1] - steps
    rounds = minimum(is_time, fits, arrives, np.inf, problem.clock)[is_time].sum()
    return float(rounds) * (1 - _MARGIN)
