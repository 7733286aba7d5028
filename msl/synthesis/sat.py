"""Chunks, steps and rounds as a formula for CaDiCaL.

A variable says that a chunk crosses a pair in a step. Only the chunks of the symmetry's leaders
have variables, which stand for all their images too. The rounds of each step are variables as
well, so that one solver tries or refutes every way to share them out.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations, pairwise

import numpy as np
from pysat.card import CardEnc, EncType, ITotalizer
from pysat.solvers import Solver

from msl.ir.columns import Ints
from msl.synthesis.network import TOLERANCE, row_of
from msl.synthesis.problem import Problem
from msl.synthesis.symmetry import Symmetry
from msl.synthesis.transfers import Send, Transfers

_MAX_FOR_PAIRWISE = 8
_TRUE = 1


def formula_size(problem: Problem, symmetry: Symmetry, chunks: int, steps: int, rounds: int) -> int:
    """About how many clauses a formula has: most are those of the wires' counters."""
    origins = len(set(symmetry.leaders).intersection(problem.origins))
    items = origins * chunks * (problem.ranks - 1 if problem.kind == "alltoall" else 1)
    weights, typical = symmetry.wires
    counted = items * weights.sum(axis=0)
    room = symmetry.network.width[typical] * (rounds - steps + 1)
    counters = (counted * np.minimum(counted, room + 1)).sum()
    return steps * int(counters + 8 * items * len(symmetry.network.src) + (rounds - steps) ** 2)


class Formula:
    """A SAT solver loaded with the clauses for one choice of chunks, steps and rounds.

    `items` are the chunks that have variables, each as its origin and index. `crosses[item, pair,
    step]` is a variable, or 0 where the transfer is impossible.
    """

    def __init__(
        self, problem: Problem, symmetry: Symmetry, chunks: int, steps: int, rounds: int
    ) -> None:
        self.problem = problem
        self.symmetry = symmetry
        self.network = symmetry.network
        self.chunks = chunks
        self.steps = steps
        self.spare = rounds - steps
        """The rounds beyond the one that each step has."""
        self.solver = Solver(name="cadical195", bootstrap_with=[[_TRUE]])
        self.variables = _TRUE
        self.is_alltoall = problem.kind == "alltoall"
        origins = [rank for rank in symmetry.leaders if rank in problem.origins]
        blocks = range(problem.ranks) if self.is_alltoall else [0]
        self.items = [
            (origin, block * chunks + index)
            for origin in origins
            for block in blocks
            if not (self.is_alltoall and block == origin)
            for index in range(chunks)
        ]
        self.crosses = np.zeros((len(self.items), len(self.network.src), steps), dtype=np.int64)
        for item in range(len(self.items)):
            problem.deadline.check()
            self._route(item)
        self._order_chunks()
        self.longer = [self._fresh(self.spare) for _ in range(steps)]
        """`longer[t][j]`: step t has more than j spare rounds."""
        self._share_rounds()
        self._limit_wires()

    def even_split(self) -> list[int]:
        """Assumptions that share the rounds out evenly, the later steps getting the odd ones."""
        each, odd = divmod(self.spare, self.steps)
        return [
            literal if extra < each + (step >= self.steps - odd) else -literal
            for step, literals in enumerate(self.longer)
            for extra, literal in enumerate(literals)
        ]

    def _order_chunks(self) -> None:
        """Breaks the symmetry among an origin's chunks, by ordering their routes lexically."""
        for item, (one, other) in enumerate(pairwise(self.crosses)):
            if self.items[item + 1][1] % self.chunks:
                self.problem.deadline.check()
                equal, possible = _TRUE, one.T > 0
                for a, b in zip(one.T[possible].tolist(), other.T[possible].tolist(), strict=True):
                    [still] = self._fresh(1)
                    self._add([[-equal, a, -b], [-equal, a, still], [-equal, -b, still]])
                    equal = still

    def transfers(self) -> Transfers:
        """The transfers of the satisfying assignment that the solver has found."""
        true = np.array([-1, *self.solver.get_model()]) > 0
        src, dst = self.network.src.tolist(), self.network.dst.tolist()
        sends: list[Send] = [
            (*self.items[item], src[pair], dst[pair], step)
            for item, pair, step in np.argwhere(true[self.crosses]).tolist()
        ]
        own = Transfers.of(self.chunks, sends)
        return own.with_images(self.symmetry.images, is_alltoall=self.is_alltoall)

    def _route(self, item: int) -> None:
        """Adds the clauses that take one chunk from its origin to each rank that needs it."""
        network, (origin, index) = self.network, self.items[item]
        goal, step = index // self.chunks, np.arange(self.steps)
        possible = network.hops[origin, network.src, None] <= step
        possible[network.dst == origin] = False
        if self.is_alltoall:
            possible &= network.hops[network.dst, goal, None] < self.steps - step
            possible[network.src == goal] = False
        self.crosses[item][possible] = self._fresh(int(possible.sum()))
        arriving, leaving = defaultdict(list), defaultdict(list)
        for pair, when in np.argwhere(possible).tolist():
            literal = int(self.crosses[item, pair, when])
            arriving[int(network.dst[pair]), when].append(literal)
            leaving[int(network.src[pair]), when].append(literal)
        for rank in range(network.ranks):
            holds = _TRUE if rank == origin else -_TRUE
            for when in range(self.steps):
                self._add([[-literal, holds] for literal in leaving[rank, when]])
                if ways := arriving[rank, when]:
                    holds = self._receive(holds, ways)
            if not self.is_alltoall or rank == goal:
                self._add([[holds]])
            else:  # a relay sends on, once
                onward = [literal for when in range(self.steps) for literal in leaving[rank, when]]
                self._add([[-holds, *onward]])
                self._at_most(1, onward)

    def _receive(self, held: int, ways: list[int]) -> int:
        """Whether a rank holds the chunk after a step in which one of `ways` may bring it."""
        [holds] = self._fresh(1)
        self._add([[-held, holds], [-holds, held, *ways]])
        self._add([clause for way in ways for clause in ([-way, holds], [-way, -held])])
        self._at_most(1, ways)
        return holds

    def _share_rounds(self) -> None:
        self._add([[a, -b] for literals in self.longer for a, b in pairwise(literals)])
        self._at_most(self.spare, [literal for literals in self.longer for literal in literals])

    def _limit_wires(self) -> None:
        """Adds the clauses that limit a wire's chunks in a step to its width times the rounds."""
        weights, typical = self.symmetry.wires
        users = weights.T.tocsr()
        for kind, width in enumerate(self.network.width[typical].tolist()):
            times = users.data[users.indptr[kind] : users.indptr[kind + 1]].astype(np.int64)
            pairs: Ints = np.repeat(row_of(users, kind), times)
            room = [int(width * (1 + extra) + TOLERANCE) for extra in range(self.spare + 1)]
            for step in range(self.steps):
                self.problem.deadline.check()
                literals = self.crosses[:, pairs, step].T
                if (literals > 0).sum() > room[0]:
                    more_than = self._count(literals[literals > 0].tolist(), room[-1])
                    needs = zip(room, [*self.longer[step], -_TRUE], strict=True)
                    self._add([[-more_than[n], need] for n, need in needs if n < len(more_than)])

    def _count(self, literals: list[int], limit: int) -> list[int]:
        """A totalizer, whose entry n is forced true if more than n of the literals are."""
        with ITotalizer(literals, ubound=limit, top_id=self.variables) as counter:
            self._add(counter.cnf.clauses)
            self.variables = max(self.variables, counter.top_id)
            return list(counter.rhs)

    def _at_most(self, limit: int, literals: list[int]) -> None:
        if limit == 1 and len(literals) <= _MAX_FOR_PAIRWISE:
            self._add([[-a, -b] for a, b in combinations(literals, 2)])
        elif len(literals) > limit:
            formula = CardEnc.atmost(literals, limit, self.variables, encoding=EncType.seqcounter)
            self._add(formula.clauses)
            self.variables = max(self.variables, formula.nv)

    def _fresh(self, count: int) -> list[int]:
        self.variables += count
        return list(range(self.variables - count + 1, self.variables + 1))

    def _add(self, clauses: Sequence[Sequence[int]]) -> None:
        self.solver.append_formula(clauses)
