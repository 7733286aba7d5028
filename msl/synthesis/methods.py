"""Chooses a method, and makes each collective out of the plans that the methods find."""

from collections.abc import Callable
from contextlib import suppress

from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order

from msl.bounds.graph import capacity_graph
from msl.bounds.lower_bound import lower_bound
from msl.diagnostics import Diagnostic, MslError, bad_call, plural, spans
from msl.support.deadline import OutOfTime
from msl.synthesis.arguments import Figures
from msl.synthesis.exact import Exact, Impossible, pareto_plans
from msl.synthesis.greedy import greedy_plan
from msl.synthesis.problem import NEAR_ENOUGH, Problem
from msl.synthesis.result import Frontier, Synthesized
from msl.synthesis.transfers import LEAST_TO_LAND_APART, Phases, Plan
from msl.synthesis.trees.pack import pack_trees

_MAX_UNLIKE_RANKS_FOR_TREES = 100
_MAX_RANKS_FOR_TREES = 256
_MAX_CHUNKS_FOR_SUMS = 8
_WORTH_A_RIVAL = 0.1
"""Trees that are best for each half of an allreduce may load the same links in both."""


class Synthesis:
    """One collective on one topology: a problem for its sums, or its copies, or one for each."""

    def __init__(self, collective: str, problem: Problem) -> None:
        self.collective, self.problem = collective, problem
        topology, root = problem.topology, problem.root
        self.bound = lower_bound(collective, topology, root=root, pcie=problem.pcie)
        self.sums = problem.turned() if "reduce" in collective else None
        self.copies = problem if collective == "allreduce" or not self.sums else None
        self.problems = list(dict.fromkeys(filter(None, (self.copies, self.sums))))
        self._check_links()

    def run(self, method: str | None, figures: Figures) -> Synthesized:
        if method == "exact":
            return self._exact(figures)
        if self.collective == "alltoall":
            from msl.synthesis.flow import alltoall_plan

            plan, method = alltoall_plan(self.problem, method, figures.chunks)
            return self._result(method, [plan])
        if method == "greedy" or (method is None and not self._suits_trees()):
            return self._by("greedy", greedy_plan, figures.chunks)
        in_hand = []
        if self.problem.clock.deadline is not None:
            with suppress(OutOfTime):
                in_hand = [self._by("greedy", _hurried_greedy_plan, figures.chunks)]
        best = self._by("trees", _tree_plan, figures.chunks)
        if best.timed_out:
            best = max([best, *in_hand], key=lambda result: result.algbw)
        elif method is None and self.collective == "allreduce" and best.gap > _WORTH_A_RIVAL:
            with suppress(OutOfTime):
                rival = self._by("greedy", greedy_plan, figures.chunks)
                best = rival if rival.algbw * NEAR_ENOUGH > best.algbw else best
        best.timed_out = self.problem.clock.cut_short
        return best

    def frontier(self, most_chunks: int, most_steps: int | None) -> Frontier:
        first, *others = self.problems
        least = max(Exact(problem).least_steps for problem in self.problems)
        if most_steps is not None and most_steps < least:
            reason = f"the farthest ranks need {plural(least * first.repeats, 'step')}"
            raise self._impossible(Figures(None, most_steps, None), reason)
        plans, proved = pareto_plans(first, most_chunks, most_steps)
        points = []
        for plan in plans:
            steps = max(plan.steps, least)
            turned = [Exact(problem).best(plan.chunks, steps) for problem in others]
            points.append(self._result("exact", [plan, *turned]))
        return Frontier(tuple(points), proved and not others, first.clock.cut_short)

    def _exact(self, figures: Figures) -> Synthesized:
        chunks, steps, rounds = figures.chunks or 1, figures.steps, figures.rounds
        plans = []
        try:
            for exact in map(Exact, self.problems):
                if rounds is None:
                    plans.append(exact.best(chunks, steps or exact.least_steps))
                elif steps is None:
                    plans.append(exact.fewest_steps(chunks, rounds))
                else:
                    plans.append(exact.solve(chunks, steps, rounds))
        except Impossible as proof:
            raise self._impossible(Figures(chunks, steps, rounds), proof.reason) from None
        return self._result("exact", plans)

    def _impossible(self, figures: Figures, reason: str) -> MslError:
        """Says what the proof covers: the halves of an allreduce, and the links in use."""
        what, units, topology = self.collective, (1, 1, 1), self.problem.topology
        details = [reason]
        if what == "allreduce":
            what, units = "allreduce of two equal halves", (topology.ranks, 2, 2)
            if len(self.problems) > 1 and figures.rounds:
                details.append("links differ by direction: without --rounds, the halves may differ")
        used = capacity_graph(topology, pcie=self.problem.pcie)
        if used is not capacity_graph(topology, pcie=True):
            details.append("this leaves out the PCIe paths, which --pcie allows")
        named = zip(figures, units, ("chunk", "step", "round"), strict=True)
        asked = ", ".join(plural(figure * unit, noun) for figure, unit, noun in named if figure)
        message = f"no {what} on {topology.name} has {asked}"
        return MslError(Diagnostic("impossible", message, None, tuple(details)))

    def _by(
        self, method: str, find: Callable[[Problem, int | None], Plan], chunks: int | None
    ) -> Synthesized:
        first = find(self.problems[0], chunks)
        plans = [first, *(find(problem, first.chunks) for problem in self.problems[1:])]
        if self.sums and not chunks:
            parts = _parts_for_wide_sums(self.sums, plans[-1])
            plans = [plan.refined(parts) for plan in plans]
        return self._result(method, plans)

    def _result(self, method: str, plans: list[Plan]) -> Synthesized:
        plan_for = dict(zip(self.problems, plans, strict=True))
        halves = self.sums, self.copies
        phases = Phases(*(plan_for[problem] if problem else None for problem in halves))
        rounds = None
        if method == "exact":
            rounds = sum(Exact(half).rounds_of(plan_for[half]) for half in halves if half)
        topology, root = self.problem.topology, self.problem.root
        late = self.problem.clock.cut_short
        return Synthesized(
            self.collective, topology, root, method, phases, rounds, self.bound, late
        )

    def _suits_trees(self) -> bool:
        """Packing takes long where many roots have no twin in another node."""
        problem = self.problem
        unlike = capacity_graph(problem.topology, pcie=problem.pcie).block
        is_small = unlike <= _MAX_UNLIKE_RANKS_FOR_TREES and problem.ranks <= _MAX_RANKS_FOR_TREES
        return is_small or problem.kind == "broadcast"

    def _check_links(self) -> None:
        """The bound has found a way over the wires, but a transfer needs a pair's own route."""
        problem = self.problems[0]
        ways = [problem.linked] + [problem.linked.T] * (problem.kind != "broadcast")
        for linked in ways:
            reached = breadth_first_order(csr_array(linked), problem.root)[0].tolist()
            if missed := set(range(problem.ranks)).difference(reached):
                message = f"{self.collective} is impossible on {self.problem.topology.name}"
                cause = f"links do not join rank {problem.root} with: {spans(missed)}"
                raise bad_call("no-link", f"{message}: {cause}")


def _parts_for_wide_sums(problem: Problem, plan: Plan) -> int:
    """One threadblock sums a chunk, so many addends need as many chunks to keep up with them."""
    addends, parts = min(int(plan.fan_out().max()), _MAX_CHUNKS_FOR_SUMS), 1
    while addends >= LEAST_TO_LAND_APART and plan.chunks * parts < addends:
        if not problem.surely_fits(plan.refined(2 * parts)):
            break
        parts *= 2
    return parts


def _hurried_greedy_plan(problem: Problem, chunks: int | None) -> Plan:
    return greedy_plan(problem, chunks, hurried=True)


def _tree_plan(problem: Problem, chunks: int | None) -> Plan:
    plan = pack_trees(
        problem.topology,
        problem.origins,
        problem.target,
        trees=chunks,
        pcie=problem.pcie,
        deadline=problem.clock.deadline,
        advance=problem.advance,
    )
    problem.clock.is_up()
    return plan
