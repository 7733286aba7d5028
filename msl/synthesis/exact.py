"""The exact method: optimal schedules from a SAT solver, and their Pareto frontier.

A SAT solver is slow to see that too many chunks must share too few links, so a linear relaxation
refutes such questions first.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from itertools import count, pairwise
from math import ceil, gcd
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order

from msl.diagnostics import Diagnostic, MslError, plural
from msl.support.deadline import OutOfTime
from msl.synthesis.flow import solve_lp
from msl.synthesis.network import TOLERANCE, Network, path_to
from msl.synthesis.problem import Problem
from msl.synthesis.sat import Formula, formula_size
from msl.synthesis.symmetry import Symmetry, find_symmetry, no_symmetry
from msl.synthesis.transfers import Send, Transfers

_MAX_VARIABLES = 30_000
_MARGIN = 1e-5
"""Well above the solver's own tolerance, so that rounding never refutes a schedule."""

_EFFORT = 64
"""The slices of search after which a question that the user did not ask is left open."""
_MAX_CLAUSES = 20_000_000
_CLAUSES_TIMES_CONFLICTS_IN_A_SLICE = 1 << 27
_CONFLICTS_IN_A_SLICE = 50, 2000
_SLICES_BEFORE_RELAXING = 4
_SLICES_FOR_SYMMETRY_ALONE = 24
_FIRST_PASS_EFFORT = 6


class Impossible(MslError):
    """A proof that no schedule has the chunks, steps and rounds that were asked for."""

    def __init__(self, reason: str) -> None:
        super().__init__(Diagnostic("impossible", reason))
        self.reason = reason


class Undecided(MslError):
    """A question left open, because its formula was too large or the solver gave up."""

    def __init__(self, message: str) -> None:
        remedy = "ask for fewer chunks or steps, or use another method"
        super().__init__(Diagnostic("limit", message, None, (remedy,)))


class ExactSolver:
    """Answers questions about the chunks, steps and rounds of one problem.

    `proved` stays true for as long as no question of its own searches is left open.
    """

    def __init__(self, problem: Problem, network: Network | None = None) -> None:
        self.problem = problem
        self.network = network or problem.network
        self.min_steps = int(self.network.hops[problem.origins].max())
        self.proved = True
        self._relaxed: dict[int, float] = {}
        self._refuted: set[tuple[int, int, int]] = set()

    @cached_property
    def symmetries(self) -> list[Symmetry]:
        """The symmetries to model the problem under, of which the last is the trivial one.

        A root stays where it is, so no symmetry that moves every rank serves a broadcast.
        """
        if self.problem.kind != "broadcast":
            found = find_symmetry(self.network, self.problem.deadline)
            if found.order > 1:
                return [found, no_symmetry(self.network)]
        return [no_symmetry(self.network)]

    @cached_property
    def _steps_can_be_cut(self) -> bool:
        """Whether a step of several rounds can always be made steps of one.

        A link of width 1.5 carries three chunks in a step of two rounds, but two in two steps.
        """
        network = self.network
        return network.has_integer_widths and network.routes.nnz == len(network.src)

    def min_rounds(self, chunks: int) -> int:
        """The rounds that the bandwidth bound requires."""
        size = len(self.problem.origins) * chunks
        return ceil(size * self.network.unit / float(self.problem.bound.algbw) - TOLERANCE)

    def rounds_of(self, transfers: Transfers) -> int:
        return sum(max(1, ceil(time - TOLERANCE)) for time in self._step_times(transfers))

    def _step_times(self, transfers: Transfers) -> Iterator[float]:
        for rows in (transfers.step == step for step in range(transfers.steps)):
            yield self.network.time(transfers.src[rows], transfers.dst[rows]) * self.network.unit

    def solve(self, chunks: int, steps: int, rounds: int, effort: int | None = None) -> Transfers:
        """Transfers with at most these counts. Raises Impossible, Undecided or OutOfTime."""
        self._check_steps(steps)
        repeats = self.problem.repeats
        if rounds < (needed_rounds := self.min_rounds(chunks)):
            raise Impossible(
                f"the bandwidth bound needs {plural(needed_rounds * repeats, 'round')}"
            )
        shortest = self.shortest_path_transfers(chunks)
        shortest_rounds = self.rounds_of(shortest)
        if shortest_rounds <= rounds and shortest.steps == steps:
            return shortest
        try:
            transfers = self._at_most(chunks, steps, min(rounds, shortest_rounds + steps), effort)
        except (Undecided, OutOfTime):
            if shortest_rounds > rounds:
                raise
            return shortest
        return transfers if self.problem.kind == "alltoall" else transfers.tidied()

    def best(self, chunks: int, steps: int) -> Transfers:
        """The transfers with the fewest rounds that can be found."""
        self._check_steps(steps)
        shortest = self.shortest_path_transfers(chunks)
        return self.within(chunks, steps, self.rounds_of(shortest) - 1) or shortest

    def within(
        self, chunks: int, steps: int, max_rounds: int, effort: int = _EFFORT
    ) -> Transfers | None:
        """As `best`, by bisection, but None if none were found within `max_rounds`."""
        best = None
        low, high = max(self.min_steps, self.min_rounds(chunks)), max_rounds
        for attempt in count():
            if low > high:
                break
            # The likeliest answers are that nothing is to be gained, and that the bound is met.
            if best is None:
                rounds = high
            elif attempt < 2:
                rounds = low
            else:
                rounds = (low + high) // 2
            try:
                best = self.solve(chunks, min(steps, rounds), rounds, effort)
                high = min(rounds, self.rounds_of(best)) - 1
            except (Impossible, Undecided, OutOfTime) as failure:
                self.proved &= isinstance(failure, Impossible)
                low = (high if isinstance(failure, OutOfTime) else rounds) + 1
        return best

    def fewest_steps(self, chunks: int, rounds: int) -> Transfers:
        for steps in range(self.min_steps, rounds):
            try:
                return self.solve(chunks, steps, rounds, _EFFORT)
            except (Impossible, Undecided) as failure:
                self.proved &= isinstance(failure, Impossible)
        return self.solve(chunks, rounds, rounds)

    def shortest_path_transfers(self, chunks: int) -> Transfers:
        """Every chunk on a shortest path: the fewest steps, whatever the rounds."""
        graph = csr_array(self.network.pair >= 0)
        is_alltoall = self.problem.kind == "alltoall"
        sends: list[Send] = []
        for origin in self.problem.origins:
            reached, tree = (found.tolist() for found in breadth_first_order(graph, origin))
            for rank in reached[1:]:
                hops = list(enumerate(pairwise(path_to(rank, tree))))
                for step, pair in hops if is_alltoall else hops[-1:]:
                    sends.append((origin, rank if is_alltoall else 0, *pair, step))
        return Transfers.of(1, sends).refined(chunks)

    def _check_steps(self, steps: int) -> None:
        if steps < self.min_steps:
            needed = plural(self.min_steps * self.problem.repeats, "step")
            raise Impossible(f"the farthest ranks need {needed}")

    def _check_relaxation(self, chunks: int, steps: int, rounds: int) -> None:
        if steps not in self._relaxed:
            symmetry = next(model for model in self.symmetries if model.keeps_wires)
            self._relaxed[steps] = min_rounds_per_chunk(self.problem, symmetry, steps)
        if rounds < (needed_rounds := ceil(chunks * self._relaxed[steps])):
            needed = plural(needed_rounds * self.problem.repeats, "round")
            raise Impossible(f"even with chunks cut at will, so few steps need {needed}")

    def _at_most(self, chunks: int, steps: int, rounds: int, effort: int | None) -> Transfers:
        """Searches with `steps`, and then with fewer.

        A formula gives each of its steps a round, so fewer steps may succeed where more fail.
        """
        for fewer in [steps] if self._steps_can_be_cut else range(steps, self.min_steps - 1, -1):
            if (point := (chunks, fewer, rounds)) not in self._refuted:
                if (transfers := self._search(*point, effort)) is not None:
                    return transfers
                self._refuted.add(point)
        raise Impossible("the solver refuted every way to share out the rounds")

    def _search(self, chunks: int, steps: int, rounds: int, effort: int | None) -> Transfers | None:
        """Solves for exactly these counts; None if they are refuted.

        The models take turns, for a number of conflicts and not of seconds, so that runs repeat.
        """
        problem, point = self.problem, (chunks, steps, rounds)
        sizes = {model: formula_size(problem, model, *point) for model in self.symmetries}
        models = [model for model, size in sizes.items() if size <= _MAX_CLAUSES]
        formulas: dict[Symmetry, Formula] = {}
        uneven: set[Symmetry] = set()
        with _interruptible(), ExitStack() as solvers:
            for turn in count() if effort is None else range(effort):
                if not models:
                    size = f"about {max(sizes.values()):,} clauses"
                    raise Undecided(f"the exact model has {size}, over msl's {_MAX_CLAUSES:,}")
                problem.deadline.check()
                if turn == _SLICES_BEFORE_RELAXING or steps in self._relaxed:
                    self._check_relaxation(*point)
                model = models[0 if turn < _SLICES_FOR_SYMMETRY_ALONE else turn // 2 % len(models)]
                if model not in formulas:
                    formulas[model] = Formula(problem, model, *point)
                    solvers.enter_context(formulas[model].solver)
                formula = formulas[model]
                assumed = formula.even_split() if turn % 2 == 0 and model not in uneven else []
                conflicts = _CLAUSES_TIMES_CONFLICTS_IN_A_SLICE // sizes[model]
                formula.solver.conf_budget(int(np.clip(conflicts, *_CONFLICTS_IN_A_SLICE)))
                answer = formula.solver.solve_limited(assumed)
                problem.advance(1)
                if answer:
                    return formula.transfers()
                if answer is False and assumed:
                    uneven.add(model)
                elif answer is False and model.order > 1:  # which proves nothing of the full model
                    models.remove(model)
                elif answer is False:
                    return None
        raise Undecided("the solver gave up")


def min_rounds_per_chunk(problem: Problem, symmetry: Symmetry, steps: int) -> float:
    """A lower bound on the rounds for each chunk, from the linear relaxation over `steps`.

    The relaxation lets chunks be cut at will. The bound is 0 if it would be too large to solve.
    """
    network = symmetry.network
    ranks, pairs = network.ranks, len(network.src)
    origins = [rank for rank in symmetry.leaders if rank in problem.origins]
    ends = [(origin, goal) for origin in origins for goal in range(ranks) if goal != origin]
    if len(ends) * pairs * steps > _MAX_VARIABLES:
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
    rounds = solve_lp(is_time, fits, arrives, np.inf, problem.deadline)[is_time].sum()
    return float(rounds) * (1 - _MARGIN)


@contextmanager
def _interruptible() -> Iterator[None]:
    """Restores Ctrl-C, which PySAT's C modules turn into errors of their own."""
    try:
        yield
    except Exception as error:
        if "keyboard interrupt" in str(error) and not isinstance(error, MslError):
            raise KeyboardInterrupt from None
        raise


class _SearchPoint(NamedTuple):
    """A candidate for the Pareto frontier."""

    steps: int
    cost: Fraction
    """Rounds for each chunk."""
    transfers: Transfers


def pareto_frontier(
    problem: Problem, max_chunks: int, max_steps: int | None
) -> tuple[list[Transfers], bool]:
    """Answers with ever more steps and more bandwidth, and whether they are proved optimal.

    Each chunk count is asked only whether it beats the best so far. A pass with little effort comes
    first, so that one hard question does not use up the time for all the rest.
    """
    exact = ExactSolver(problem, _in_widest_unit(problem.network))
    first = exact.best(1, exact.min_steps)
    found = [_SearchPoint(first.steps, Fraction(exact.rounds_of(first)), first)]
    for effort in _FIRST_PASS_EFFORT, _EFFORT:
        exact.proved = True
        for chunks, steps, max_rounds in _questions(exact, found, max_chunks, max_steps):
            if problem.deadline.has_passed():
                return _unbeaten(found), False
            if (transfers := exact.within(chunks, steps, max_rounds, effort)) is not None:
                found.append(
                    _SearchPoint(
                        transfers.steps, Fraction(exact.rounds_of(transfers), chunks), transfers
                    )
                )
        if exact.proved:
            break
    return _unbeaten(found), exact.proved


def _questions(
    exact: ExactSolver, found: list[_SearchPoint], max_chunks: int, max_steps: int | None
) -> Iterator[tuple[int, int, int]]:
    """The chunks, steps and rounds that would beat `found`, which grows meanwhile."""
    counts = range(1, max_chunks + 1)
    for steps in count(exact.min_steps):
        if max_steps is not None and steps > max_steps:
            return
        hopeful = False
        for chunks in counts:
            cost = min(point.cost for point in found if point.steps <= steps)
            if (max_rounds := ceil(cost * chunks) - 1) >= max(steps, exact.min_rounds(chunks)):
                hopeful = True
                yield chunks, steps, max_rounds
        if not hopeful:
            return


def _unbeaten(found: list[_SearchPoint]) -> list[Transfers]:
    """The points that no other dominates, by rising steps."""
    kept: list[_SearchPoint] = []
    for point in sorted(found, key=lambda point: (point.steps, point.cost, point.transfers.chunks)):
        if not kept or point.cost < kept[-1].cost:
            kept.append(point)
    return [point.transfers for point in kept]


def _in_widest_unit(network: Network) -> Network:
    """The network with the greatest common divisor of its widths as the unit.

    Where all links are bundles of cables, shorter rounds then need no more chunks to fill them.
    """
    if not network.has_integer_widths:
        return network
    return replace(network, unit=network.unit * gcd(*map(round, network.width.tolist())))
