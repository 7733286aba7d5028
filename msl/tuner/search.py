"""Finds the fastest candidates at each size."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from math import inf
from typing import NamedTuple

from msl.ir.trace import PROTOCOLS
from msl.simulator.baseline import baseline
from msl.support.deadline import Deadline
from msl.tuner.calls import Calls
from msl.tuner.candidates import QUICK, CandidateRecipe, Effort, library_candidates
from msl.tuner.evaluate import Evaluation, EvaluationTask, Evaluator, evaluator_pool, implied_floor
from msl.tuner.recipes import Recipe
from msl.tuner.shipped import Incumbents

_FIRST_WAVE = 4
_LARGEST_WAVE = 32
_NEAR_THE_BEST = 1.1
"""The factor within which a plan is also tried with half the instances."""
_WORTH_WIDENING = 1.005
"""The gain that more instances must promise."""


class Score(NamedTuple):
    """A recipe's predicted time at one size."""

    recipe: Recipe
    time_us: float


class Scores:
    """The state of the search for one kind of call: its candidates and their evaluations.

    `samples` are the sizes that were asked for. `calls.sizes` also holds the checkpoints of the
    shipped files. At a checkpoint a file must not lose, but a gain there does not justify a file.
    """

    def __init__(
        self,
        calls: Calls,
        candidates: Sequence[CandidateRecipe],
        protocols: Sequence[str] = PROTOCOLS,
        incumbents: Incumbents | None = None,
    ) -> None:
        self.incumbents = incumbents or Incumbents(calls)
        checkpoints = self.incumbents.checkpoints
        self.samples = calls.sizes
        self.calls = calls._replace(sizes=tuple(sorted({*calls.sizes, *checkpoints})))
        self.sizes = self.calls.sizes
        """The sizes of `calls`, and those that `add_sizes` has put between them."""
        self.candidates = [
            CandidateRecipe(recipe, tuple(sorted({*sizes, *checkpoints})))
            for recipe, sizes in candidates
        ]
        self._protocols = protocols
        self.evaluations: dict[Recipe, Evaluation] = {}
        self.timed_out = False

    @cached_property
    def stock(self) -> dict[int, float]:
        """The time to beat at each size: the library's, or a shipped file's if that is less."""
        return {size: self._stock_time(size) for size in self.sizes}

    def _stock_time(self, size: int) -> float:
        calls = self.calls
        library = baseline(calls.collective, calls.topology, calls.printed(size), calls.target)
        return min(library.time_us, self.incumbents.time(size))

    def add_sizes(self, sizes: Sequence[int]) -> None:
        """Adds sizes at which only a few finalists will be compared."""
        self.stock.update({size: self._stock_time(size) for size in sizes})
        self.sizes = tuple(sorted({*self.sizes, *sizes}))

    def ranked(self, size: int) -> list[Score]:
        """The recipes that were simulated at `size`, fastest first; of equals, the first tried."""
        scored = (
            Score(r, evaluation.times.get(size, inf)) for r, evaluation in self.evaluations.items()
        )
        return sorted((each for each in scored if each.time_us < inf), key=lambda s: s.time_us)

    def waves(
        self, evaluator: Evaluator, advance: Callable[[int], object], deadline: Deadline
    ) -> Iterator[bool]:
        """Evaluates the candidates in batches (waves) that double in length, and yields after each.

        A wave is pruned by the best times of earlier waves alone, so the result does not depend on
        the number of workers. Past `deadline`, it stops as soon as it has any result.
        """
        best = dict.fromkeys(self.calls.sizes, inf)
        queue = list(self.candidates)
        length = _FIRST_WAVE
        listed = {recipe for recipe, _ in queue}
        queued = set(listed)
        while wave := queue[:length]:
            del queue[:length]
            # A plan is quick to simulate once it is built, and its times guide the search.
            to_beat = dict.fromkeys(best, inf) if self.calls.for_plans else best
            tasks = [
                EvaluationTask(
                    recipe, self.calls, {size: to_beat[size] for size in sizes}, explore=True
                )
                for recipe, sizes in wave
            ]
            for (recipe, sizes), evaluation in zip(wave, evaluator(tasks), strict=True):
                if evaluation.protocol not in ("", *self._protocols):
                    evaluation = Evaluation(
                        {}, {}, rejection=f"its protocol is {evaluation.protocol}"
                    )
                self.evaluations[recipe] = evaluation
                best.update(
                    {size: min(best[size], time) for size, time in evaluation.times.items()}
                )
                if (variant := _variant(recipe, evaluation)) and variant not in queued:
                    queue.insert(0, CandidateRecipe(variant, sizes))
                    queued.add(variant)
                if recipe in listed:
                    advance(1)
                if deadline.has_passed() and min(best.values()) < inf:
                    self.stop()
                    return
            if not queue:
                queue = self._neighbours(queued)
                queued.update(recipe for recipe, _ in queue)
            length = min(2 * length, _LARGEST_WAVE)
            yield True

    def _neighbours(self, known: set[Recipe]) -> list[CandidateRecipe]:
        """The plans with other instance counts that may yet be the fastest at some size.

        A user's script is measured against its own best, as that is reported even if it loses.
        """
        ladders: dict[Recipe, dict[int, Evaluation]] = {}
        for recipe, evaluation in self.evaluations.items():
            if recipe.form and recipe.instances and not evaluation.rejection:
                ladders.setdefault(recipe.with_instances(1), {})[recipe.instances] = evaluation
        found: list[Recipe] = []
        for first, ladder in ladders.items():
            best: dict[int, float] = {}
            for rival, evaluation in self.evaluations.items():
                if first.kind != "script" or rival.source == first.source:
                    for size, time in evaluation.times.items():
                        best[size] = min(time, best.get(size, inf))
            found += map(first.with_instances, _promising_instances(ladder, best))
        fresh = (recipe for recipe in dict.fromkeys(found) if recipe not in known)
        return [CandidateRecipe(recipe, self.calls.sizes) for recipe in fresh]

    def stop(self) -> None:
        """Gives up on the sizes at which a candidate has only a bound."""
        self.timed_out = True
        for evaluation in self.evaluations.values():
            evaluation.floors.clear()

    def obstacles(self) -> tuple[str, ...]:
        """The commonest reasons why candidates were of no use."""
        rejections = Counter(v.rejection for v in self.evaluations.values() if v.rejection)
        unselected = "files whose chunks divide none of the sizes were not tried"
        return *(reason for reason, _ in rejections.most_common(2)), unselected

    def record(self, recipe: Recipe, further: Evaluation) -> None:
        """Replaces some of a recipe's bounds by times."""
        known = self.evaluations[recipe]
        known.times.update(further.times)
        floors = {
            size: max(floor, implied_floor(known.times, size))
            for size, floor in known.floors.items()
            if size not in known.times and not further.rejection
        }
        self.evaluations[recipe] = known._replace(floors=floors)


def _promising_instances(
    ladder: Mapping[int, Evaluation], best: Mapping[int, float]
) -> Iterator[int]:
    """Further instance counts to try for one form of a plan, given those in `ladder`.

    The time is taken to be a + b / instances. The two widest give a, which no count improves on.
    """
    for instances, evaluation in ladder.items():
        times = evaluation.times.items()
        if instances > 1 and any(time <= _NEAR_THE_BEST * best[size] for size, time in times):
            yield instances // 2
    *narrower, widest = sorted(ladder)
    if not ladder[widest].can_widen:
        return
    if not narrower:
        yield 2 * widest
        return
    fewer = narrower[-1]
    for size, time in ladder[widest].times.items():
        saved = ladder[fewer].times.get(size, time) - time
        asymptote = time - saved * fewer / (widest - fewer)
        if _WORTH_WIDENING * asymptote < best[size]:
            yield 2 * widest
            return


def _variant(recipe: Recipe, evaluation: Evaluation) -> Recipe | None:
    """Another recipe to try: for the sizes that need no repair, or with half the instances."""
    if evaluation.intact_up_to:
        return recipe._replace(limit=evaluation.intact_up_to)
    return recipe.halved() if evaluation.too_large and not recipe.limit else None


def search(calls: Calls, *, effort: Effort = QUICK, workers: int = 1) -> Scores:
    """Searches the library for `calls`."""
    scores = Scores(calls, library_candidates(calls, effort))
    with evaluator_pool([calls], workers) as evaluator:
        for _ in scores.waves(evaluator, lambda units: None, Deadline()):
            pass
    return scores
