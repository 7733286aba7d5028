"""Evaluates a candidate: rules it out unbuilt, or compiles it and predicts its times."""

import io
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from math import inf, isclose
from typing import NamedTuple

from msl.backends.executable import Executable, Launch, Resources
from msl.backends.registry import backend_of, protocol_hazards
from msl.backends.target import MAX_SHARED_PACKET_BYTES
from msl.diagnostics import Diagnostic, MslError
from msl.simulator.predict import timing_model
from msl.topology.timings import UNCALIBRATED
from msl.topology.topology import resident_threadblocks
from msl.tuner.builds import Build, first_unsafe, priced_file
from msl.tuner.calls import Calls
from msl.tuner.floors import implied_floor, needed_times
from msl.tuner.measured import corrected, measured_files
from msl.tuner.plans import max_characters, proxy_share
from msl.tuner.recipes import Recipe
from msl.tuner.stand_ins import stand_in


class Evaluation(NamedTuple):
    """What is known of one candidate on one kind of call.

    A size that is in neither `times` nor `floors` was not tried, or would not select its file.
    """

    times: dict[int, float]
    """The predicted time at each size that was simulated."""
    floors: dict[int, float]
    """A lower bound on the time at each size that was not simulated."""
    protocol: str = ""
    chunks: int = 1
    largest: int = 0
    """The largest size that its range may reach."""
    rejection: str | None = None
    """Why the candidate cannot be used, if it cannot."""
    too_large: bool = False
    """Whether it was rejected for a limit of the target or the GPU."""
    intact_up_to: int | None = None
    """If the compiler repaired its threadblocks to avoid a hang, the largest size without that."""
    smallest: int = 0
    """The smallest size that its range may reach."""
    lowest_end: int = 0
    """The size that its range must reach, or the compiler would give the plan another form."""
    can_widen: bool = False
    """Whether it is a plan that has room for twice the instances."""
    launch: Launch | None = None
    wire_us_per_byte: float = 0.0
    """For a plan, the time that its busiest wire takes, whatever the instances."""
    calibration: str = UNCALIBRATED
    """How far to trust the model that gave `times`."""
    is_built: bool = True
    """If not, it has only `floors`, and may yet be rejected or have a shorter range."""
    resources: Resources | None = None
    seconds_to_write: float = 0.0


class EvaluationTask(NamedTuple):
    """The arguments of one call of `evaluate`."""

    recipe: Recipe
    calls: Calls
    to_beat: dict[int, float]
    explore: bool = False
    stand_in_for: str | None = None


Evaluator = Callable[[Sequence[EvaluationTask]], Iterator[Evaluation]]
"""A function that evaluates some tasks, and yields the results in their order."""


def safe_protocols(calls: Calls, wanted: Sequence[str]) -> list[str]:
    """Those of `wanted` that some file for these calls may use."""
    tuned = backend_of(calls.target.name).tuned_protocols
    return [p for p in tuned if p in wanted and not why_protocol_unsafe(p, calls)]


def why_protocol_unsafe(protocol: str, calls: Calls) -> str | None:
    return first_unsafe(protocol_hazards(protocol, calls.collective, calls.target, calls.topology))


def score(recipe: Recipe, calls: Calls) -> list[float]:
    """The time of the recipe's file at each size of `calls`, whose topology may be another."""
    times = evaluate(recipe, calls, dict.fromkeys(calls.sizes, inf)).times
    return [times.get(size, inf) for size in calls.sizes]


def evaluate(
    recipe: Recipe,
    calls: Calls,
    to_beat: Mapping[int, float],
    explore: bool = False,
    stand_in_for: str | None = None,
) -> Evaluation:
    """Simulates each size of `to_beat`, unless a bound shows that it cannot beat that time.

    `explore` asks for `intact_up_to`, which takes a few more builds. With `stand_in_for`, the
    recipe is built only if copies of its first instance, in that placement, may beat one of those
    times. A plan that is built is simulated at every size, as its times guide the search.
    """
    max_bytes = max(*calls.sizes, calls.reach)
    max_bytes = min(max_bytes, recipe.limit or max_bytes)
    known: Mapping[int, float] = {}
    try:
        if stand_in_for and (unbuilt := _unbuilt(recipe, calls, stand_in_for, max_bytes, to_beat)):
            if all(floor >= to_beat[size] for size, floor in unbuilt.floors.items()):
                return unbuilt
            known = unbuilt.floors
        lowest_end, max_bytes = _range_of_form(recipe, calls, max_bytes)
        file = priced_file(recipe, _bound_to_build(recipe, max_bytes), calls)
    except MslError as error:
        reason = error.diagnostics[0].message
        return Evaluation({}, {}, rejection=reason, too_large=error.code == "limit")
    chunks, launch, largest = file.signature.chunks, file.launch, file.largest_safe_size
    smallest = 0
    if launch:
        smallest = max(launch.min_bytes, _smallest_of_form(recipe, lowest_end))
        largest = min(largest, max_bytes // launch.size_multiple * launch.size_multiple)
        # A time that only a longer range could have must not rule out other candidates.
        to_beat = {size: inf for size in to_beat if size + 1 >= lowest_end or not explore}
    elif (own_bound := file.signature.max_bytes or 0) < max_bytes or recipe.limit:
        largest = min(largest, own_bound)
    sizes = [s for s in to_beat if smallest <= s <= largest and calls.divides(s, chunks)]
    intact = _largest_intact(recipe, sorted(sizes)) if file.was_repaired and explore else None
    sizes = [size for size in sizes if size > (intact or 0)]  # the others are another file's
    timing = corrected(file.copies(1), calls, str(recipe))
    floors = {s: max(timing.floor(calls.printed(s)), known.get(s, 0.0)) for s in sizes}
    if measured_files(calls):  # what was measured at one size says nothing of another
        times = {s: timing.time(calls.printed(s)) for s in sizes if floors[s] < to_beat[s]}
        floors = {s: floors[s] for s in sizes if s not in times}
    else:
        times = dict(needed_times(lambda s: timing.time(calls.printed(s)), floors, to_beat))
        floors = {s: max(floors[s], implied_floor(times, s)) for s in sizes if s not in times}
    return Evaluation(
        times,
        floors,
        file.resources.protocol,
        chunks,
        largest,
        intact_up_to=intact,
        smallest=smallest,
        lowest_end=lowest_end,
        can_widen=_can_widen(recipe, calls, chunks, file.characters),
        launch=launch,
        resources=file.resources,
        seconds_to_write=file.seconds_to_write,
        calibration=file.calibration,
        wire_us_per_byte=file.wire_us_per_byte,
    )


def has_evaluation(plan: Executable, calls: Calls, known: Evaluation) -> bool:
    """Whether a plan has the times in `known`, and takes as much of a GPU and of the proxy."""
    own, assumed = (proxy_share(filter(None, [each])) for each in (plan.launch(), known.launch))
    if plan.resources != known.resources or own != assumed:
        return False
    model = timing_model(plan, calls.topology)
    return all(isclose(model.time(calls.printed(s)), time) for s, time in known.times.items())


def _bound_to_build(recipe: Recipe, max_bytes: int) -> int | None:
    """None for a plan that is the same as the one that showed how far its form reaches."""
    is_one_pass = recipe.form is not None and not recipe.form.is_pipelined
    return None if is_one_pass and recipe.is_own and recipe.instances == 1 else max_bytes


def _unbuilt(
    recipe: Recipe, calls: Calls, placement: str, max_bytes: int, to_beat: Mapping[int, float]
) -> Evaluation | None:
    """What the recipe's stand-in in that placement says of it; None if it has none."""
    twin, its_calls = recipe.placed(placement), calls._replace(placement=placement)
    lowest_end, max_bytes = _range_of_form(twin, its_calls, max_bytes)
    first = twin.with_instances(1)
    first = first._replace(form=first.form and first.form._replace(is_shared=False))
    if (one := stand_in(first, _bound_to_build(first, max_bytes), its_calls)) is None:
        return None
    instances, chunks = recipe.instances or 1, one.chunks_of(recipe)
    # Pairing halves the threadblocks. Beyond that, fitting them is slow, and so is the file.
    if (
        recipe.kind == "synthesized"
        and instances > 1
        and instances * one.file.resources.threadblocks > 2 * resident_threadblocks(calls.topology)
    ):
        return Evaluation({}, {}, rejection="its instances do not fit", too_large=True)
    smallest = _smallest_of_form(recipe, lowest_end)
    usable = {
        size: time
        for size, time in to_beat.items()
        if max(smallest, lowest_end - 1) <= size <= max_bytes and calls.divides(size, chunks)
    }
    return Evaluation(
        {},
        one.floors(recipe, calls, usable),
        one.file.resources.protocol,
        chunks,
        smallest=smallest,
        lowest_end=lowest_end,
        largest=max_bytes,
        can_widen=_can_widen(recipe, calls, chunks, instances * one.file.characters),
        wire_us_per_byte=one.file.wire_us_per_byte,
        is_built=False,
    )


def _range_of_form(recipe: Recipe, calls: Calls, max_bytes: int) -> tuple[int, int]:
    """The sizes up to `max_bytes` at which a range can end, for the file to have its form.

    The compiler makes a staged plan a pipeline exactly if its range ends above what scratch holds,
    and lets instances share their requests for packets exactly if it ends low enough.
    """
    if recipe.form is None:
        return 0, max_bytes
    plain = recipe.form._replace(is_pipelined=False, is_shared=False)
    one = priced_file(recipe.with_instances(1)._replace(form=plain), None, calls)
    in_one_pass, has_ports = one.largest_safe_size, one.launch and one.launch.proxy_channels
    can_share = recipe.form.packets and has_ports and (recipe.instances or one.instances) > 1
    shared = one.signature.chunks * MAX_SHARED_PACKET_BYTES if can_share else 0
    if recipe.form.is_shared:
        if not shared:
            raise MslError(Diagnostic("unfit", "it has no requests to share"))
        return 0, min(max_bytes, in_one_pass, shared)
    if not recipe.form.is_pipelined:
        if shared and min(max_bytes, in_one_pass) <= shared:
            raise MslError(Diagnostic("unfit", "at these sizes its packets are shared"))
        return shared + 1 if shared else 0, min(max_bytes, in_one_pass)
    if max_bytes <= in_one_pass:
        raise MslError(Diagnostic("unfit", "these sizes need no pipeline"))
    return in_one_pass + 1, max_bytes


def _smallest_of_form(recipe: Recipe, lowest_end: int) -> int:
    """A pipeline is left to the sizes that need one, but unshared packets can suit any."""
    return lowest_end if recipe.form and recipe.form.is_pipelined else 0


def _can_widen(recipe: Recipe, calls: Calls, chunks: int, characters: int) -> bool:
    """Whether a plan with so many chunks and so long a text has room for twice the instances."""
    blocks = chunks if recipe.form and recipe.form.is_pipelined else recipe.instances or 1
    is_short = 2 * characters <= max_characters(calls.topology.ranks)
    return calls.for_plans and is_short and 2 * blocks <= resident_threadblocks(calls.topology)


def _is_intact(recipe: Recipe, max_bytes: int) -> bool:
    try:
        return not Build(recipe, max_bytes).was_repaired
    except MslError:
        return False


def _largest_intact(recipe: Recipe, sizes: list[int]) -> int | None:
    """The largest of the rising `sizes` up to which the file needs no repair, by bisection."""
    count = bisect_left(sizes, True, key=lambda size: not _is_intact(recipe, size))
    return sizes[count - 1] if count else None


@contextmanager
def silenced() -> Iterator[None]:
    """Hides what a script prints, which it would repeat for each variant."""
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        yield
