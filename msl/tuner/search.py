"""Finds the fastest candidates at each size."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from math import inf
from time import monotonic
from typing import NamedTuple

from msl.ir.trace import PROTOCOLS
from msl.simulator.baseline import baseline
from msl.tuner.calls import Calls
from msl.tuner.candidates import QUICK, Candidate, Effort, library_candidates
from msl.tuner.evaluate import Evaluation, Judge, implied_floor, judges
from msl.tuner.recipes import Recipe
from msl.tuner.shipped import Incumbents

_FIRST_WAVE, _LARGEST_WAVE = 4, 32


class Scored(NamedTuple):
    recipe: Recipe
    time_us: float


class Scores:
    """What is known so far of the candidates for some calls.

    `samples` are the sizes asked for. `calls` also has the incumbents' checkpoints, at which a
    file must not lose, but cannot earn its place.
    """

    def __init__(
        self,
        calls: Calls,
        candidates: Sequence[Candidate],
        protocols: Sequence[str] = PROTOCOLS,
        incumbents: Incumbents | None = None,
    ) -> None:
        self.incumbents = incumbents or Incumbents(calls)
        checkpoints = self.incumbents.checkpoints
        self.samples = calls.sizes
        self.calls = calls._replace(sizes=tuple(sorted({*calls.sizes, *checkpoints})))
        self.candidates = [
            Candidate(recipe, tuple(sorted({*sizes, *checkpoints}))) for recipe, sizes in candidates
        ]
        self._protocols = protocols
        self.evaluations: dict[Recipe, Evaluation] = {}
        self.timed_out = False

    @cached_property
    def stock(self) -> dict[int, float]:
        """The time to beat at each size: the library's, or a shipped file's if that is less."""
        name, topology, target, *_ = calls = self.calls
        return {
            size: min(
                baseline(name, topology, calls.printed(size), target).time_us,
                self.incumbents.time(size),
            )
            for size in calls.sizes
        }

    def ranked(self, size: int) -> list[Scored]:
        """The recipes that were simulated at `size`, fastest first; of equals, the first tried."""
        scored = (
            Scored(r, evaluation.times.get(size, inf)) for r, evaluation in self.evaluations.items()
        )
        return sorted((each for each in scored if each.time_us < inf), key=lambda s: s.time_us)

    def waves(
        self, judge: Judge, advance: Callable[[int], object], deadline: float = inf
    ) -> Iterator[bool]:
        """Judges the candidates, pausing after each wave. Past `deadline`, any result will do.

        A wave is pruned by the best times of earlier waves alone, so the result does not depend on
        the number of workers.
        """
        best = dict.fromkeys(self.calls.sizes, inf)
        queue, length = list(self.candidates), _FIRST_WAVE
        listed = {recipe: True for recipe, _ in queue}
        while wave := queue[:length]:
            del queue[:length]
            tasks = [(r, self.calls, {s: best[s] for s in sizes}, True) for r, sizes in wave]
            for (recipe, sizes), evaluation in zip(wave, judge(tasks), strict=True):
                if evaluation.protocol not in ("", *self._protocols):
                    evaluation = Evaluation(
                        {}, {}, rejection=f"its protocol is {evaluation.protocol}"
                    )
                self.evaluations[recipe] = evaluation
                best.update(
                    {size: min(best[size], time) for size, time in evaluation.times.items()}
                )
                if (variant := _variant(recipe, evaluation)) and variant not in listed:
                    queue.insert(0, Candidate(variant, sizes))
                    listed.setdefault(variant, False)
                advance(listed[recipe])
                if monotonic() > deadline and min(best.values()) < inf:
                    self.stop()
                    return
            length = min(2 * length, _LARGEST_WAVE)
            yield True

    def stop(self) -> None:
        """Gives up on the sizes at which a candidate has only a bound."""
        self.timed_out = True
        for evaluation in self.evaluations.values():
            evaluation.floors.clear()

    def obstacles(self) -> tuple[str, ...]:
        """The commonest reasons why candidates were of no use."""
        refusals = Counter(v.rejection for v in self.evaluations.values() if v.rejection)
        unselected = "files whose chunks divide none of the sizes were not tried"
        return *(reason for reason, _ in refusals.most_common(2)), unselected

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


def _variant(recipe: Recipe, evaluation: Evaluation) -> Recipe | None:
    """What else the evaluation suggests trying."""
    if evaluation.intact_up_to:
        return recipe._replace(limit=evaluation.intact_up_to)
    return recipe.halved() if evaluation.too_large and not recipe.limit else None


def search(calls: Calls, *, effort: Effort = QUICK, workers: int = 1) -> Scores:
    """Searches the library for `calls`."""
    scores = Scores(calls, library_candidates(calls, effort))
    with judges([calls], workers) as judge:
        for _ in scores.waves(judge, lambda units: None):
            pass
    return scores
