"""Exact answers in the model of chunks, steps and rounds: a plan, or a proof that there is none."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import count, pairwise
from math import ceil

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order

from msl.diagnostics import Diagnostic, MslError, plural
from msl.support.deadline import OutOfTime
from msl.synthesis.encoding import Formula, formula_size
from msl.synthesis.network import TOLERANCE, Network, path_to
from msl.synthesis.plan import Plan, Send
from msl.synthesis.problem import Problem
from msl.synthesis.relaxation import least_rounds_a_chunk
from msl.synthesis.symmetry import Symmetry, find_symmetry, no_symmetry

EFFORT = 64
"""The slices of search after which a question that the user did not ask is left open."""

_MOST_CLAUSES = 20_000_000
_CLAUSES_TIMES_CONFLICTS_IN_A_SLICE = 1 << 27
_CONFLICTS_IN_A_SLICE = 50, 2000
_SLICES_BEFORE_RELAXING = 4
_SLICES_FOR_SYMMETRY_ALONE = 24


class Impossible(MslError):
    """It is proved that no schedule has these chunks, steps and rounds."""

    def __init__(self, reason: str) -> None:
        super().__init__(Diagnostic("impossible", reason))
        self.reason = reason


class Undecided(MslError):
    """The search was too large to make, or gave up."""

    def __init__(self, message: str) -> None:
        remedy = "ask for fewer chunks or steps, or use another method"
        super().__init__(Diagnostic("limit", message, None, (remedy,)))


class Exact:
    """`proved` stays true while every question that it asked itself got an answer."""

    def __init__(self, problem: Problem, network: Network | None = None) -> None:
        self.problem = problem
        self.network = network or problem.network
        self.least_steps = int(self.network.hops[problem.origins].max())
        self.proved = True
        self._relaxed: dict[int, float] = {}
        self._refuted: set[tuple[int, int, int]] = set()

    @cached_property
    def symmetries(self) -> list[Symmetry]:
        """A root stays where it is, so no symmetry that moves every rank serves a broadcast."""
        if self.problem.kind != "broadcast":
            found = find_symmetry(self.network, self.problem.clock)
            if found.order > 1:
                return [found, no_symmetry(self.network)]
        return [no_symmetry(self.network)]

    @cached_property
    def _steps_can_be_cut(self) -> bool:
        """Whether a step of several rounds can always be made steps of one.

        A link of width 1.5 carries three chunks in a step of two rounds, but two in two steps.
        """
        network = self.network
        return network.has_whole_widths and network.routes.nnz == len(network.src)

    def least_rounds(self, chunks: int) -> int:
        size = len(self.problem.origins) * chunks
        return ceil(size * self.network.unit / float(self.problem.bound.algbw) - TOLERANCE)

    def rounds_of(self, plan: Plan) -> int:
        return sum(max(1, ceil(time - TOLERANCE)) for time in self._step_times(plan))

    def _step_times(self, plan: Plan) -> Iterator[float]:
        for rows in (plan.step == step for step in range(plan.steps)):
            yield self.network.time(plan.src[rows], plan.dst[rows]) * self.network.unit

    def solve(self, chunks: int, steps: int, rounds: int, effort: int | None = None) -> Plan:
        """A plan with at most these figures; or raises Impossible, Undecided or OutOfTime."""
        self._check_steps(steps)
        repeats = self.problem.repeats
        if rounds < (least := self.least_rounds(chunks)):
            raise Impossible(f"the bandwidth bound needs {plural(least * repeats, 'round')}")
        plain = self.shortest_plan(chunks)
        plain_rounds = self.rounds_of(plain)
        if plain_rounds <= rounds and plain.steps == steps:
            return plain
        try:
            plan = self._at_most(chunks, steps, min(rounds, plain_rounds + steps), effort)
        except (Undecided, OutOfTime):
            if plain_rounds > rounds:
                raise
            return plain
        return plan if self.problem.kind == "alltoall" else plan.tidied()

    def best(self, chunks: int, steps: int) -> Plan:
        """The plan with the fewest rounds that can be found."""
        self._check_steps(steps)
        plain = self.shortest_plan(chunks)
        return self.within(chunks, steps, self.rounds_of(plain) - 1) or plain

    def within(
        self, chunks: int, steps: int, most_rounds: int, effort: int = EFFORT
    ) -> Plan | None:
        """The same, if it has no more than `most_rounds`."""
        best, low, high = None, max(self.least_steps, self.least_rounds(chunks)), most_rounds
        for attempt in count():
            if low > high:
                break
            # The likeliest answers are that nothing is to be gained, and that the bound is met.
            rounds = high if best is None else low if attempt < 2 else (low + high) // 2
            try:
                best = self.solve(chunks, min(steps, rounds), rounds, effort)
                high = min(rounds, self.rounds_of(best)) - 1
            except (Impossible, Undecided, OutOfTime) as failure:
                self.proved &= isinstance(failure, Impossible)
                low = (high if isinstance(failure, OutOfTime) else rounds) + 1
        return best

    def fewest_steps(self, chunks: int, rounds: int) -> Plan:
        for steps in range(self.least_steps, rounds):
            try:
                return self.solve(chunks, steps, rounds, EFFORT)
            except (Impossible, Undecided) as failure:
                self.proved &= isinstance(failure, Impossible)
        return self.solve(chunks, rounds, rounds)

    def shortest_plan(self, chunks: int) -> Plan:
        """Every chunk on a shortest path: the fewest steps, whatever the rounds."""
        graph, personal = csr_array(self.network.pair >= 0), self.problem.kind == "alltoall"
        sends: list[Send] = []
        for origin in self.problem.origins:
            reached, tree = (found.tolist() for found in breadth_first_order(graph, origin))
            for rank in reached[1:]:
                hops = list(enumerate(pairwise(path_to(rank, tree))))
                for step, pair in hops if personal else hops[-1:]:
                    sends.append((origin, rank * personal, *pair, step))
        return Plan.of(1, sends).refined(chunks)

    def _check_steps(self, steps: int) -> None:
        if steps < self.least_steps:
            least = plural(self.least_steps * self.problem.repeats, "step")
            raise Impossible(f"the farthest ranks need {least}")

    def _check_relaxation(self, chunks: int, steps: int, rounds: int) -> None:
        if steps not in self._relaxed:
            symmetry = next(model for model in self.symmetries if model.keeps_wires)
            self._relaxed[steps] = least_rounds_a_chunk(self.problem, symmetry, steps)
        if rounds < (least := ceil(chunks * self._relaxed[steps])):
            needed = plural(least * self.problem.repeats, "round")
            raise Impossible(f"even with chunks cut at will, so few steps need {needed}")

    def _at_most(self, chunks: int, steps: int, rounds: int, effort: int | None) -> Plan:
        """A formula gives each of its steps a round, so fewer steps may succeed where it fails."""
        for fewer in [steps] if self._steps_can_be_cut else range(steps, self.least_steps - 1, -1):
            if (point := (chunks, fewer, rounds)) not in self._refuted:
                if (plan := self._search(*point, effort)) is not None:
                    return plan
                self._refuted.add(point)
        raise Impossible("the solver refuted every way to share out the rounds")

    def _search(self, chunks: int, steps: int, rounds: int, effort: int | None) -> Plan | None:
        """Takes turns between the models, in slices of conflicts, so that runs are repeatable."""
        problem, point = self.problem, (chunks, steps, rounds)
        sizes = {model: formula_size(problem, model, *point) for model in self.symmetries}
        models = [model for model, size in sizes.items() if size <= _MOST_CLAUSES]
        formulas: dict[Symmetry, Formula] = {}
        uneven: set[Symmetry] = set()
        with _interruptible(), ExitStack() as solvers:
            for turn in count() if effort is None else range(effort):
                if not models:
                    size = f"about {max(sizes.values()):,} clauses"
                    raise Undecided(f"the exact model has {size}, over msl's {_MOST_CLAUSES:,}")
                problem.clock.check()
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
                    return formula.plan()
                if answer is False and assumed:
                    uneven.add(model)
                elif answer is False and model.order > 1:  # which proves nothing of the full model
                    models.remove(model)
                elif answer is False:
                    return None
        raise Undecided("the solver gave up")


@contextmanager
def _interruptible() -> Iterator[None]:
    """PySAT's C modules turn Ctrl-C into errors of their own."""
    try:
        yield
    except Exception as error:
        if "keyboard interrupt" in str(error) and not isinstance(error, MslError):
            raise KeyboardInterrupt from None
        raise
