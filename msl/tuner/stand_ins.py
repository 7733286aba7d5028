"""Prices a candidate without building it, as plain copies of its algorithm's first instance.

One build then stands in for every number of instances, and across nodes for both placements.
"""

from collections.abc import Mapping
from math import inf
from typing import NamedTuple

from msl.diagnostics import MslError
from msl.tuner.builds import PricedFile, priced_file
from msl.tuner.calls import IN_PLACE, OUT_OF_PLACE, Calls
from msl.tuner.floors import implied_floor, needed_times
from msl.tuner.measured import measured_files
from msl.tuner.recipes import Recipe

_TRUST, _TRUST_FOR_PLANS = 0.96, 0.9
"""The share of a stand-in's time that is taken as a bound. Where the compiler cannot make plain
copies the file is nearly always slower, but now and then a little faster."""


class StandIn(NamedTuple):
    """A file with one instance, and its recipe."""

    recipe: Recipe
    file: PricedFile

    def chunks_of(self, recipe: Recipe) -> int:
        """The instances of a plan share its chunks, unless it is a pipeline."""
        shares_chunks = recipe.form is not None and not recipe.form.is_pipelined
        return self.file.signature.chunks * (1 if shares_chunks else recipe.instances or 1)

    def floors(
        self, recipe: Recipe, calls: Calls, to_beat: Mapping[int, float]
    ) -> dict[int, float]:
        """Bounds on the recipe's times, which are sharpened until one is below `to_beat`.

        For a plan all are sharpened, as they guide the search for its instances.
        """
        trust = 1.0 if recipe == self.recipe else _TRUST_FOR_PLANS if calls.for_plans else _TRUST
        copies = self.file.copies(recipe.instances or 1)

        def time_of(size: int) -> float:
            return trust * copies.time(calls.printed(size))

        if calls.for_plans:
            return {size: time_of(size) for size in to_beat}
        empty = self.file.copies(1).time(1)
        floors = {size: trust * max(empty, copies.floor(calls.printed(size))) for size in to_beat}
        times = {}
        for size, time in needed_times(time_of, floors, to_beat):
            times[size] = time
            if time < to_beat[size]:
                break
        return {size: max(floor, implied_floor(times, size)) for size, floor in floors.items()}


def stand_in_placement(recipe: Recipe, calls: Calls, has_twin: bool) -> str | None:
    """The placement of the file that can stand in for the recipe; None if none can.

    With `has_twin`, the other placement is tuned too, and the one that is no slower is taken. On
    one node the two differ too much for that, and so do a plan's instances from plain copies.
    """
    crosses_nodes = (calls.topology.node_count or 1) > 1
    if not (recipe.is_own and recipe.instances) or recipe.limit or measured_files(calls):
        return None
    if not crosses_nodes:
        return None if calls.for_plans else recipe.placement
    if not has_twin or calls.collective not in ("allreduce", "allgather", "reduce_scatter"):
        return recipe.placement
    is_written_in_place = recipe.kind == "library" and not calls.for_plans
    return IN_PLACE if is_written_in_place or calls.collective == "allgather" else OUT_OF_PLACE


def stand_in(recipe: Recipe, max_bytes: int | None, calls: Calls) -> StandIn | None:
    """The stand-in that a recipe with one instance gives, if it gives one; see `Build`."""
    try:
        file = priced_file(recipe, max_bytes, calls)
    except MslError:
        return None
    if file.was_repaired or measured_files(calls) or file.copies(1).time(1) == inf:
        return None
    return StandIn(recipe, file)
