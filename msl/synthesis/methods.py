"""Chooses a method, and builds each collective from the transfers that the methods find."""

from collections.abc import Callable
from contextlib import suppress

from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order

from msl.bounds.graph import capacity_graph
from msl.bounds.lower_bound import lower_bound
from msl.diagnostics import Diagnostic, MslError, bad_call, plural, spans
from msl.support.deadline import OutOfTime
from msl.synthesis.arguments import Counts
from msl.synthesis.exact import ExactSolver, Impossible, pareto_frontier
from msl.synthesis.greedy import greedy_transfers
from msl.synthesis.problem import NEAR_ENOUGH, Problem
from msl.synthesis.result import Frontier, Synthesized
from msl.synthesis.transfers import MIN_ADDENDS_VIA_SCRATCH, Phases, Transfers
from msl.synthesis.trees.pack import pack_trees

_MAX_DISTINCT_ROOTS_FOR_TREES = 100
_MAX_RANKS_FOR_TREES = 256
_MAX_CHUNKS_FOR_SUMS = 8
_GAP_WORTH_A_GREEDY_RUN = 0.1
"""Trees that are best for each half of an allreduce may load the same links in both."""


class Synthesis:
    """The search for one collective on one topology.

    `sums` is the problem that gives its reductions and `copies` the one that gives its copies. An
    allreduce has both, and they are the same problem if all links are two-way.
    """

    def __init__(self, collective: str, problem: Problem) -> None:
        self.collective = collective
        self.problem = problem
        self.bound = lower_bound(
            collective, problem.topology, root=problem.root, pcie=problem.pcie, multicast=False
        )
        self.sums = problem.reversed_problem() if "reduce" in collective else None
        self.copies = problem if collective == "allreduce" or not self.sums else None
        self.problems = list(dict.fromkeys(filter(None, (self.copies, self.sums))))
        self._check_links()

    def run(self, method: str | None, counts: Counts) -> Synthesized:
        """Runs `method`, or if that is None, the one that suits the topology."""
        if method == "exact":
            return self._exact(counts)
        if self.collective == "alltoall":
            from msl.synthesis.flow import alltoall_transfers

            transfers, method = alltoall_transfers(self.problem, method, counts.chunks)
            return self._result(method, [transfers])
        if method == "greedy" or (method is None and not self._suits_trees()):
            return self._by("greedy", greedy_transfers, counts.chunks)
        fallbacks = []
        if self.problem.deadline.is_limited:
            with suppress(OutOfTime):
                fallbacks = [self._by("greedy", _hurried_greedy_transfers, counts.chunks)]
        best = self._by("trees", _tree_transfers, counts.chunks)
        if best.timed_out:
            best = max([best, *fallbacks], key=lambda result: result.algbw)
        elif (
            method is None and self.collective == "allreduce" and best.gap > _GAP_WORTH_A_GREEDY_RUN
        ):
            with suppress(OutOfTime):
                rival = self._by("greedy", greedy_transfers, counts.chunks)
                best = rival if rival.algbw * NEAR_ENOUGH > best.algbw else best
        best.timed_out = self.problem.deadline.cut_short
        return best

    def frontier(self, max_chunks: int, max_steps: int | None) -> Frontier:
        first, *others = self.problems
        min_steps = max(ExactSolver(problem).min_steps for problem in self.problems)
        if max_steps is not None and max_steps < min_steps:
            reason = f"the farthest ranks need {plural(min_steps * first.repeats, 'step')}"
            raise self._impossible(Counts(None, max_steps, None), reason)
        solutions, proved = pareto_frontier(first, max_chunks, max_steps)
        points = []
        for transfers in solutions:
            steps = max(transfers.steps, min_steps)
            other_halves = [
                ExactSolver(problem).best(transfers.chunks, steps) for problem in others
            ]
            points.append(self._result("exact", [transfers, *other_halves]))
        return Frontier(tuple(points), proved and not others, first.deadline.cut_short)

    def _exact(self, counts: Counts) -> Synthesized:
        chunks, steps, rounds = counts.chunks or 1, counts.steps, counts.rounds
        solutions = []
        try:
            for exact in map(ExactSolver, self.problems):
                if rounds is None:
                    solutions.append(exact.best(chunks, steps or exact.min_steps))
                elif steps is None:
                    solutions.append(exact.fewest_steps(chunks, rounds))
                else:
                    solutions.append(exact.solve(chunks, steps, rounds))
        except Impossible as proof:
            raise self._impossible(Counts(chunks, steps, rounds), proof.reason) from None
        return self._result("exact", solutions)

    def _impossible(self, counts: Counts, reason: str) -> MslError:
        """An error that says what the proof covers: an allreduce's halves, and the links in use."""
        topology = self.problem.topology
        what, units = self.collective, (1, 1, 1)
        details = [reason]
        if what == "allreduce":
            what, units = "allreduce of two equal halves", (topology.ranks, 2, 2)
            if len(self.problems) > 1 and counts.rounds:
                details.append("links differ by direction: without --rounds, the halves may differ")
        used = capacity_graph(topology, pcie=self.problem.pcie)
        if used is not capacity_graph(topology, pcie=True):
            details.append("this leaves out the PCIe paths, which --pcie allows")
        named = zip(counts, units, ("chunk", "step", "round"), strict=True)
        asked = ", ".join(plural(count * unit, noun) for count, unit, noun in named if count)
        message = f"no {what} on {topology.name} has {asked}"
        return MslError(Diagnostic("impossible", message, None, tuple(details)))

    def _by(
        self, method: str, find: Callable[[Problem, int | None], Transfers], chunks: int | None
    ) -> Synthesized:
        """Solves each problem with `find`, using the same number of chunks for all."""
        first = find(self.problems[0], chunks)
        solutions = [first, *(find(problem, first.chunks) for problem in self.problems[1:])]
        if self.sums and not chunks:
            parts = _parts_for_wide_sums(self.sums, solutions[-1])
            solutions = [transfers.refined(parts) for transfers in solutions]
        return self._result(method, solutions)

    def _result(self, method: str, solutions: list[Transfers]) -> Synthesized:
        transfers_for = dict(zip(self.problems, solutions, strict=True))
        halves = self.sums, self.copies
        phases = Phases(*(transfers_for[problem] if problem else None for problem in halves))
        rounds = None
        if method == "exact":
            rounds = sum(
                ExactSolver(half).rounds_of(transfers_for[half]) for half in halves if half
            )
        topology, root = self.problem.topology, self.problem.root
        timed_out = self.problem.deadline.cut_short
        return Synthesized(
            self.collective,
            topology,
            root,
            method,
            phases,
            rounds,
            self.bound,
            timed_out,
            self.problem.target,
        )

    def _suits_trees(self) -> bool:
        """Whether packing is quick: it grows trees for each root that no symmetry accounts for."""
        problem = self.problem
        distinct_roots = capacity_graph(problem.topology, pcie=problem.pcie).block
        is_small = (
            distinct_roots <= _MAX_DISTINCT_ROOTS_FOR_TREES
            and problem.ranks <= _MAX_RANKS_FOR_TREES
        )
        return is_small or problem.kind == "broadcast"

    def _check_links(self) -> None:
        """Raises MslError unless routes between pairs of ranks connect all the ranks.

        The lower bound does not settle this, as it may use wires in ways that no route does.
        """
        problem = self.problems[0]
        directions = [problem.linked]
        if problem.kind != "broadcast":
            directions.append(problem.linked.T)
        for linked in directions:
            reached = breadth_first_order(csr_array(linked), problem.root)[0].tolist()
            if missed := set(range(problem.ranks)).difference(reached):
                message = f"{self.collective} is impossible on {self.problem.topology.name}"
                cause = f"links do not join rank {problem.root} with: {spans(missed)}"
                raise bad_call("no-link", f"{message}: {cause}")


def _parts_for_wide_sums(problem: Problem, transfers: Transfers) -> int:
    """The number of parts to cut each chunk into, so that sums keep up with their addends.

    One threadblock sums a chunk, so many addends need about as many chunks.
    """
    addends = min(int(transfers.fan_out().max()), _MAX_CHUNKS_FOR_SUMS)
    parts = 1
    while addends >= MIN_ADDENDS_VIA_SCRATCH and transfers.chunks * parts < addends:
        if not problem.surely_fits(transfers.refined(2 * parts)):
            break
        parts *= 2
    return parts


def _hurried_greedy_transfers(problem: Problem, chunks: int | None) -> Transfers:
    return greedy_transfers(problem, chunks, hurried=True)


def _tree_transfers(problem: Problem, chunks: int | None) -> Transfers:
    return pack_trees(
        problem.topology,
        problem.origins,
        problem.target,
        trees=chunks,
        pcie=problem.pcie,
        deadline=problem.deadline,
        advance=problem.advance,
    )
