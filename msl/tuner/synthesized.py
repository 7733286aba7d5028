"""Candidates that are synthesized for the machine."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import inf
from time import monotonic

from msl.backends.msccl.targets import COUNTED_FOR_ALL_RANKS
from msl.diagnostics import MslError
from msl.synthesis import Synthesized
from msl.synthesis.arguments import COPIES_OF
from msl.tuner.calls import Calls
from msl.tuner.catalogue import INSTANCES, THOROUGH, Candidate, call_options
from msl.tuner.deployment import safe_protocols
from msl.tuner.recipes import Options, Recipe

_SHARE_OF_THE_TIME = 0.2
_MOST_MESSAGES = THOROUGH.messages // 10


def synthesized_candidates(
    calls: Calls, protocols: Sequence[str], deadline: float, notes: list[str]
) -> Iterator[Candidate]:
    """What cannot be synthesized is explained in `notes`."""
    if calls.collective not in COPIES_OF:
        return
    ranks = calls.topology.ranks
    messages_for_each_chunk = ranks * (2 if calls.collective == "allreduce" else 1)
    if calls.root is None and ranks * messages_for_each_chunk > _MOST_MESSAGES:
        notes.append(f"nothing was synthesized, as such files are too long on {ranks} ranks")
        return
    for method in "flow" if calls.collective == "alltoall" else "trees", "greedy":
        for recipe, found in _plans(calls, method, deadline, notes):
            chunks = found.chunks * (ranks if calls.collective in COUNTED_FOR_ALL_RANKS else 1)
            for protocol, instances in product(safe_protocols(calls, protocols), INSTANCES):
                sizes = tuple(s for s in calls.sizes if calls.divides(s, chunks * instances))
                if sizes and chunks * instances * messages_for_each_chunk <= _MOST_MESSAGES:
                    tuned: Options = ("protocol", protocol), ("instances", instances)
                    yield Candidate(recipe._replace(options=recipe.options + tuned), sizes)


def _plans(
    calls: Calls, method: str, deadline: float, notes: list[str]
) -> Iterator[tuple[Recipe, Synthesized]]:
    """The method's own choice, its fewest chunks, and the powers of two beside an odd choice."""
    unit = calls.topology.ranks if calls.collective == "allreduce" else 1
    wanted: list[int | None] = [None]
    for chunks in wanted:
        given: Options = () if chunks is None else (("chunks", chunks * unit),)
        recipe = Recipe.for_calls(calls, "synthesized", method, call_options(calls) + given)
        seconds = None if deadline == inf else max(0, deadline - monotonic()) * _SHARE_OF_THE_TIME
        try:
            found = recipe.synthesized(seconds) if seconds != 0 else None
        except MslError as error:
            if error.code == "missing-extra":
                problem = error.diagnostics[0]
                notes.append(
                    "; ".join([f"nothing was synthesized: {problem.message}", *problem.details])
                )
            if error.code != "out-of-time":
                continue  # the other candidates may do without what this method lacks
            found = None
        if found is None or found.timed_out:  # no command would find the same again
            notes.append(f"the time limit ended synthesis by {method}")
            return
        if chunks is None:
            own = found.chunks // unit
            below = 1 << own.bit_length() - 1
            wanted += sorted({1, *((below, 2 * below) if below < own else ())} - {own})
        yield recipe, found
