"""Finds the fastest candidates at each size."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from math import inf
from typing import NamedTuple

from msl.ir.trace import PROTOCOLS
from msl.simulator.baseline import baseline
from msl.support.deadline import Deadline
from msl.topology.topology import resident_threadblocks
from msl.tuner.calls import IN_PLACE, OUT_OF_PLACE, PLAN_ALIGNMENT, Calls
from msl.tuner.candidates import QUICK, CandidateRecipe, Effort, library_candidates
from msl.tuner.evaluate import Evaluation, EvaluationTask, Evaluator
from msl.tuner.floors import implied_floor
from msl.tuner.instances import next_instances
from msl.tuner.measured import measured_files
from msl.tuner.recipes import Recipe
from msl.tuner.shipped import Incumbents
from msl.tuner.stand_ins import stand_in_placement
from msl.tuner.workers import evaluator_pool

_FIRST_WAVE = 1
_LARGEST_WAVE = 16
_SECONDS_PER_TRANSFER = 2e-4
"""For each instance of a plan, and once more for its stand-in."""


class Score(NamedTuple):
    """A recipe's predicted time at one size."""

    recipe: Recipe
    time_us: float


class Scores:
    """The state of the search for one kind of call: its candidates and their evaluations.

    `samples` are the sizes that were asked for. `calls.sizes` also holds the checkpoints of the
    shipped files. At a checkpoint a file must not lose, but a gain there does not justify a file.

    A time at or above a size's ceiling is of no use; by default the ceilings are the stock times.
    If all are above, the nearest is still found, unless it takes `max_loss` times its ceiling.
    `has_twin` says that the same calls are also searched in the other placement.
    """

    def __init__(
        self,
        calls: Calls,
        candidates: Sequence[CandidateRecipe],
        protocols: Sequence[str] = PROTOCOLS,
        incumbents: Incumbents | None = None,
        ceilings: Mapping[int, float] | None = None,
        max_loss: float = inf,
        has_twin: bool = False,
    ) -> None:
        self._ceilings, self._max_loss, self._has_twin = ceilings, max_loss, has_twin
        self.incumbents = incumbents or Incumbents(calls)
        checkpoints = self.incumbents.checkpoints
        self.samples = calls.sizes
        self.calls = calls._replace(sizes=tuple(sorted({*calls.sizes, *checkpoints})))
        self.sizes = self.calls.sizes
        """The sizes of `calls`, and those that `add_sizes` has put between them."""
        self.candidates: list[CandidateRecipe] = []
        self.add_candidates(candidates)
        self._protocols = protocols
        self.evaluations: dict[Recipe, Evaluation] = {}
        self.assumed: dict[Recipe, tuple[Recipe, Calls]] = {}
        """The recipes whose evaluations are those of the other placement, with their twins."""
        self.timed_out = False

    @cached_property
    def stock(self) -> dict[int, float]:
        """The time to beat at each size: the library's, or a shipped file's if that is less."""
        return {size: self._stock_time(size) for size in self.sizes}

    def _stock_time(self, size: int) -> float:
        calls = self.calls
        library = baseline(calls.collective, calls.topology, calls.printed(size), calls.target)
        return min(library.time_us, self.incumbents.time(size))

    def add_candidates(self, candidates: Iterable[CandidateRecipe]) -> None:
        checkpoints = self.incumbents.checkpoints
        self.candidates += (
            each._replace(sizes=tuple(sorted({*each.sizes, *checkpoints}))) for each in candidates
        )

    @property
    def untried(self) -> list[CandidateRecipe]:
        """The candidates that `waves` has still to evaluate."""
        waiting = (each for each in self.candidates if each.recipe not in self.evaluations)
        return [] if self.timed_out else list(waiting)

    def is_bounded_by(self, twin: "Scores") -> bool:
        """Whether no plan of the library is faster on these calls than on those of `twin`.

        The plans of an allreduce differ only in that, in place, a sum must wait for the sends of
        the input that it overwrites. Across nodes that is rarely any later.
        """
        calls = self.calls
        return (
            calls.for_plans
            and (calls.collective, calls.placement) == ("allreduce", IN_PLACE)
            and twin.calls == calls._replace(placement=OUT_OF_PLACE)
            and (calls.topology.node_count or 1) > 1
            and not (measured_files(calls) or measured_files(twin.calls))
        )

    def assume_times_of(self, twin: "Scores") -> None:
        """Spares the search of the library. Each chosen plan must be confirmed once it is built."""
        for recipe, known in twin.evaluations.items():
            if recipe.kind == "library":
                own = recipe.placed(self.calls.placement)
                copied = known._replace(times=dict(known.times), floors=dict(known.floors))
                self.evaluations[own], self.assumed[own] = copied, (recipe, twin.calls)

    def stop_assuming(self, recipe: Recipe) -> None:
        """Keeps its twin's times only as floors."""
        del self.assumed[recipe]
        known = self.evaluations[recipe]
        floors = known.floors | known.times
        self.evaluations[recipe] = known._replace(times={}, floors=floors, is_built=False)

    def further_task(self, recipe: Recipe, to_beat: dict[int, float]) -> EvaluationTask:
        return EvaluationTask(*self.assumed.get(recipe, (recipe, self.calls)), to_beat)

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
        the number of workers. Past `deadline`, it stops as soon as it has any result. With one,
        it also passes over the plans that would take longer than the time that is left.
        """
        best = {s: min([inf, *(each.time_us for each in self.ranked(s))]) for s in self.sizes}
        queue = self.untried
        if len(queue) > 1 and queue[0].hope:
            queue.insert(1, queue.pop(0))
        length = _FIRST_WAVE
        listed = {each.recipe for each in queue}
        queued = {*listed, *self.evaluations}
        relatives = Counter(recipe.with_instances(1) for recipe in listed)
        is_complete = True
        while wave := queue[:length]:
            del queue[:length]
            if deadline.is_limited and min(best.values()) < inf:
                # Those that may not end in time wait for a wave that knows how much is left.
                ends = list(accumulate(self._seconds_to_try(each.recipe) for each in wave))
                count = bisect_right(ends, deadline.seconds_left)
                wave, queue[:0] = wave[:count], wave[count or 1 :]
                is_complete &= count > 0
            to_beat = self._to_beat(best)
            untraced = {each: self._ruled_out(each, to_beat) for each in wave}
            tasks = [
                self._task(each, to_beat, relatives[each.recipe.with_instances(1)] > 1)
                for each in wave
                if not untraced[each]
            ]
            results = evaluator(tasks)
            for candidate in wave:
                recipe, sizes = candidate.recipe, candidate.sizes
                evaluation = untraced[candidate] or next(results)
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
            if not queue and self.calls.for_plans:
                queue = self._neighbours(queued)
                queued.update(each.recipe for each in queue)
            length = min(2 * length, _LARGEST_WAVE)
            yield True
        if not is_complete:
            self.stop()

    def _seconds_to_try(self, recipe: Recipe) -> float:
        """A rough time to build, price and write a plan of the library; 0 for any other file."""
        first = recipe.with_instances(1)
        own = (each.transfers for each in self.candidates if each.recipe.with_instances(1) == first)
        return next(own, 0) * (1 + (recipe.instances or 1)) * _SECONDS_PER_TRANSFER

    def _ruled_out(
        self, candidate: CandidateRecipe, to_beat: Mapping[int, float]
    ) -> Evaluation | None:
        """Its evaluation, if what is known of its family shows that it wins nowhere.

        Until some file is at hand, a costly candidate is built whatever its hopes.
        """
        calls, chunks = self.calls, candidate.chunks
        if candidate.floor is None or measured_files(calls):
            return None
        floors = {size: candidate.floor(calls.printed(size)) for size in candidate.sizes}
        ceilings = self._ceilings or self.stock
        has_file = self._max_loss < inf or any(each.times for each in self.evaluations.values())
        if (hope := candidate.hope) and has_file:
            hoped = {size: hope(calls.printed(size)) for size in floors}
            if all(time >= ceilings[size] for size, time in hoped.items()):
                floors = {size: max(floors[size], hoped[size], to_beat[size]) for size in floors}
        if any(floor < to_beat[size] for size, floor in floors.items()):
            return None
        floors = {size: floor for size, floor in floors.items() if calls.divides(size, chunks)}
        largest = max(*calls.sizes, calls.reach)
        return Evaluation({}, floors, "", chunks, largest, is_built=False)

    def _task(
        self, candidate: CandidateRecipe, to_beat: Mapping[int, float], has_relatives: bool
    ) -> EvaluationTask:
        """A stand-in is worth its build only if it serves several candidates."""
        recipe, placement = candidate.recipe, None
        if has_relatives or self._has_twin or self.calls.for_plans:
            placement = stand_in_placement(recipe, self.calls, self._has_twin)
        own = {size: to_beat[size] for size in candidate.sizes}
        return EvaluationTask(recipe, self.calls, own, explore=True, stand_in_for=placement)

    def _to_beat(self, best: Mapping[int, float]) -> dict[int, float]:
        """At each size, the time from which a candidate is of no use, given the `best` so far."""
        ceilings = self._ceilings or self.stock
        ratios = (best[size] / ceilings[size] for size in self.samples if 0 < ceilings[size] < inf)
        nearest = max(1.0, min([self._max_loss, *ratios]))
        if nearest == inf:
            return dict(best)
        return {size: min(time, nearest * ceilings[size]) for size, time in best.items()}

    def _neighbours(self, known: set[Recipe]) -> list[CandidateRecipe]:
        """The plans with other instance counts that may yet be the fastest at some size.

        A user's script is measured against its own best, as that is reported even if it loses.
        """
        tried = {r: each for r, each in self.evaluations.items() if not each.rejection}
        resident = resident_threadblocks(self.calls.topology)
        found = next_instances(tried, known, resident, self.stock)
        for source in dict.fromkeys((r.source, r.arguments) for r in tried if r.kind == "script"):
            own = {r: each for r, each in tried.items() if (r.source, r.arguments) == source}
            found += next_instances(own, known, resident, {})
        return [CandidateRecipe(recipe, self.calls.sizes) for recipe in dict.fromkeys(found)]

    def stop(self) -> None:
        """Gives up on the sizes at which a candidate has only a bound."""
        self.timed_out = True
        for evaluation in self.evaluations.values():
            evaluation.floors.clear()

    def obstacles(self) -> tuple[str, ...]:
        """The commonest reasons why candidates were of no use."""
        rejections = Counter(v.rejection for v in self.evaluations.values() if v.rejection)
        unselected = "files whose chunks divide none of the sizes were not tried"
        if multiple := self.calls.multiple_bytes:
            unselected = f"a file must take every multiple of {multiple:,} bytes (--multiple-of)"
        if self.calls.for_plans:
            unselected += f"; each chunk of a plan is a multiple of {PLAN_ALIGNMENT} bytes"
        return *(reason for reason, _ in rejections.most_common(2)), unselected

    def record(self, recipe: Recipe, further: Evaluation) -> None:
        """Replaces some of a recipe's bounds by times."""
        known = self.evaluations[recipe]
        if not known.is_built:
            usable = {
                size: floor
                for size, floor in known.floors.items()
                if further.smallest <= size <= further.largest
                and self.calls.divides(size, further.chunks)
            }
            known = further._replace(floors=usable)
        known.times.update(further.times)
        modelled = {} if measured_files(self.calls) else known.times
        floors = {
            size: max(floor, implied_floor(modelled, size))
            for size, floor in known.floors.items()
            if size not in known.times and not further.rejection
        }
        self.evaluations[recipe] = known._replace(floors=floors)


def _variant(recipe: Recipe, evaluation: Evaluation) -> Recipe | None:
    """Another recipe to try: for the sizes that need no repair, or with half the instances."""
    if evaluation.intact_up_to:
        return recipe._replace(limit=evaluation.intact_up_to)
    return recipe.halved() if evaluation.too_large and not recipe.limit else None


def search(
    calls: Calls,
    *,
    effort: Effort = QUICK,
    workers: int = 1,
    ceilings: Mapping[int, float] | None = None,
    max_loss: float = inf,
) -> Scores:
    """Searches the library for `calls`."""
    scores = Scores(calls, library_candidates(calls, effort), ceilings=ceilings, max_loss=max_loss)
    with evaluator_pool([calls], workers) as evaluator:
        for _ in scores.waves(evaluator, lambda units: None, Deadline()):
            pass
    return scores
