"""Compiles candidates, and keeps of each only what prices it, so that none is built twice."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache, lru_cache
from time import monotonic

from msl.backends.executable import Executable, Launch
from msl.backends.findings import Hazard
from msl.backends.registry import backend_of
from msl.backends.target import DEFAULT_MAX_BYTES
from msl.diagnostics import Diagnostic, MslError
from msl.simulator.model import TimingModel
from msl.simulator.predict import timing_model
from msl.topology.topology import resident_threadblocks
from msl.tuner.calls import PLAN_ALIGNMENT, Calls, served
from msl.tuner.plans import max_characters, proxy_share
from msl.tuner.recipes import Recipe

_MAX_PROXY_SHARE = 0.25
"""For one plan, so that the host proxy has room for the others of its bundle."""
_TYPICAL_BYTES = 1 << 20


class Build:
    """A recipe's file for the sizes up to `max_bytes`. Raises MslError if there is none.

    Without `max_bytes` it is a plan with one instance, for its smallest size. That shows how far
    its form reaches, and has the times of any range in one pass.

    Verifying is left to the few files that are written.
    """

    def __init__(self, recipe: Recipe, max_bytes: int | None) -> None:
        start = monotonic()
        trace, options = recipe.traced(0, max_bytes or DEFAULT_MAX_BYTES)
        self.instances = trace.instances
        """Those that the program asks for."""
        if max_bytes is None:
            options = options._replace(max_bytes=PLAN_ALIGNMENT * trace.collective.largest_buffer)
            trace = replace(trace, instances=1)
        self.file = backend_of(recipe.target_name).compile(trace, options)
        self.was_repaired = any(w.code == "placement-repaired" for w in self.file.warnings)
        """Whether the compiler changed its threadblocks to avoid a hang."""
        self.seconds = monotonic() - start


class PricedFile:
    """The facts of a Build and its timing on the machine of `calls`, without the file itself.

    Raises MslError if the file is not fit for those calls.
    """

    def __init__(self, recipe: Recipe, max_bytes: int | None, calls: Calls) -> None:
        build = _latest_build(recipe, max_bytes)
        file = build.file
        self.instances, self.was_repaired = build.instances, build.was_repaired
        self.signature, self.resources, self.launch = file.signature, file.resources, file.launch()
        self.largest_safe_size = file.largest_safe_size()
        self.characters = len(file.text()) if self.launch else 0
        """Of a plan's text; 0 for XML."""
        _check_fit(file, calls)
        if self.launch:
            _check_plan(file, self.launch, self.characters, recipe.instances if max_bytes else 1)
        start = monotonic()
        model = timing_model(file, calls.topology)
        # An estimate. XML is also read back, and verified twice, which goes over it as this did.
        rereading = 0.0 if self.launch else 10 * (monotonic() - start)
        self.seconds_to_write = 2 * build.seconds + rereading
        self.calibration = model.calibration
        self.copies = cache(model.copies())
        self.wire_us_per_byte = _wire_us_per_byte(model, max_bytes) if self.launch else 0.0
        """For a plan, the time that its busiest wire takes, whatever the instances."""


def priced_file(recipe: Recipe, max_bytes: int | None, calls: Calls) -> PricedFile:
    """The same object for all calls that differ only in their sizes."""
    kind = calls.collective, calls.topology, calls.target, calls.placement
    unsized = Calls(*kind, sizes=(), root=calls.root, other_parts=calls.other_parts)
    if isinstance(found := _priced_or_refused(recipe, max_bytes, unsized), tuple):
        raise MslError(*found)
    return found


def forget_builds() -> None:
    _priced_or_refused.cache_clear()
    _latest_build.cache_clear()


@lru_cache(maxsize=256)
def _priced_or_refused(
    recipe: Recipe, max_bytes: int | None, calls: Calls
) -> PricedFile | tuple[Diagnostic, ...]:
    try:
        return PricedFile(recipe, max_bytes, calls)
    except MslError as error:
        return error.diagnostics


_latest_build = lru_cache(maxsize=1)(Build)
"""The planner prices one file on several machines in turn."""


def why_unsafe(file: Executable, calls: Calls) -> str | None:
    """Why the file could hang or corrupt data on this machine; None if it is fit for it."""
    for topology in calls.topology, *calls.other_parts:
        if hazard := first_unsafe(file.hazards(topology)):
            return hazard
        for src, dst in file.rank_pairs():
            if not topology.link(src, dst):
                return f"{topology.name} has no link from rank {src} to rank {dst}"
    return None


def first_unsafe(hazards: Iterable[Hazard]) -> str | None:
    return next((hazard.diagnostic.message for hazard in hazards if hazard.is_unsafe), None)


def _check_fit(file: Executable, calls: Calls) -> None:
    """Raises MslError unless the file serves `calls`, and is safe on their machine."""
    signature = file.signature
    if (signature.collective, signature.ranks) != (calls.collective, calls.topology.ranks):
        problem: str | None = f"it is {signature.collective} on {signature.ranks} ranks"
    elif not set(served(calls.placement)) <= set(signature.inplace):
        problem = "it serves calls of another placement"
    elif signature.root != calls.root:
        problem = f"its root is rank {signature.root}"
    else:
        problem = why_unsafe(file, calls)
    if problem:
        is_crowded = file.resources.threadblocks > resident_threadblocks(calls.topology)
        raise MslError(Diagnostic("limit" if is_crowded else "unfit", problem))


def _check_plan(plan: Executable, launch: Launch, characters: int, instances: int | None) -> None:
    """Raises MslError if the plan lacks the tuner's `instances`, or is too large for a bundle."""
    for warning in plan.warnings:
        if warning.code == "instances-joined" and instances:
            raise MslError(Diagnostic("limit", warning.message))
    if characters > max_characters(plan.signature.ranks) and instances != 1:
        raise MslError(Diagnostic("limit", "the plan is too long"))
    if proxy_share([launch]) > (1 if instances == 1 else _MAX_PROXY_SHARE):
        raise MslError(Diagnostic("limit", "the plan takes too much of the host proxy"))


def _wire_us_per_byte(model: TimingModel, max_bytes: int | None) -> float:
    size = max_bytes or _TYPICAL_BYTES
    busiest = max((load.busy for load in model.link_loads(size)), default=0.0)
    return busiest * model.time(size) / size
