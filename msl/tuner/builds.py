"""Compiles candidates and makes their simulators, and keeps the latest for further sizes."""

from dataclasses import replace
from functools import lru_cache
from time import monotonic

from msl.backends.registry import backend_of
from msl.backends.target import DEFAULT_MAX_BYTES
from msl.tuner.calls import PLAN_ALIGNMENT, Calls
from msl.tuner.measured import CorrectedSimulator
from msl.tuner.recipes import Recipe


class Build:
    """A recipe's file for the sizes up to `max_bytes`. Raises MslError if there is none.

    Without `max_bytes` it is a plan with one instance, for its smallest size. That shows how far
    its form reaches, and has the times of any range in one pass.

    Verifying is left to the few files that are written.
    """

    def __init__(self, recipe: Recipe, max_bytes: int | None) -> None:
        self._recipe, start = recipe, monotonic()
        trace, options = recipe.traced(0, max_bytes or DEFAULT_MAX_BYTES)
        self.instances = trace.instances
        """Those that the program asks for."""
        if max_bytes is None:
            options = options._replace(max_bytes=PLAN_ALIGNMENT * trace.collective.largest_buffer)
            trace = replace(trace, instances=1)
        self.file = backend_of(recipe.target_name).compile(trace, options)
        self.was_repaired = any(w.code == "placement-repaired" for w in self.file.warnings)
        """Whether the compiler changed its threadblocks to avoid a hang."""
        self._compiling, self._modelling = monotonic() - start, 0.0
        self._simulators: dict[object, CorrectedSimulator] = {}

    def simulator(self, calls: Calls) -> CorrectedSimulator:
        if (key := (calls.topology, calls.placement)) not in self._simulators:
            start = monotonic()
            self._simulators[key] = CorrectedSimulator(self.file, calls, str(self._recipe))
            self._modelling = monotonic() - start
        return self._simulators[key]

    @property
    def seconds_to_write(self) -> float:
        """An estimate. Verifying a file goes over what making its simulator does, many times."""
        return 2 * self._compiling + 10 * self._modelling

    def wire_us_per_byte(self, calls: Calls, size: int) -> float:
        """The time that the busiest wire takes for each byte of a call of about `size`."""
        model = self.simulator(calls).model
        busiest = max((load.busy for load in model.link_loads(size)), default=0.0)
        return busiest * model.time(size) / size


build_of = lru_cache(maxsize=3)(Build)
