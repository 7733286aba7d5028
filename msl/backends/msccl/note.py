"""The note on a compiled file: which calls select it, and how to run it."""

import os
from collections.abc import Iterator

from msl.backends.msccl.hazards import runtime_hazards
from msl.backends.msccl.targets import (
    NCCL_ALGO,
    TARGETS,
    MscclTarget,
    claimed_placements,
    placements,
)
from msl.diagnostics import Diagnostic, plural, warning
from msl.ir.collectives import COUNTED_FOR_ALL_RANKS, INPUT, OUTPUT
from msl.ir.schedule import Schedule
from msl.ir.trace import Trace
from msl.support.units import format_size


def selection_note(
    schedule: Schedule, target: MscclTarget, accepted_by: tuple[str, ...], path: str | None
) -> str:
    """The note on a file that is saved at `path`.

    It spells out every condition, because a call that misses one silently uses NCCL.
    """
    placement = " or ".join(
        words
        for words, admitted in (
            ("in place", schedule.inplace),
            ("out of place", schedule.outofplace),
        )
        if admitted
    )
    name = target.collective_named(schedule.coll) or schedule.coll
    count = f"count x {schedule.ranks}" if name in COUNTED_FOR_ALL_RANKS else "count"
    if name in target.counted_in_bytes:
        count = "the size in bytes"
    divisible = ""
    if schedule.chunks_per_loop > 1:
        divisible = f", {count} divisible by {schedule.chunks_per_loop}"
    if schedule.chunks_per_loop.bit_count() > 1 and schedule.ranks.bit_count() == 1:
        divisible += " (which no power of two is)"
    largest = format_size(target.largest_size(schedule.max_bytes) or 0)
    call = "ncclCustomCollective" if name == "custom" else schedule.coll
    otherwise = "is an error" if name == "custom" else "silently uses NCCL"
    calls = (
        f"{plural(schedule.ranks, 'rank')}, {placement}, "
        f"{format_size(schedule.min_bytes)} to {largest}"
    )
    selection = f"selected for {call} on {calls}{divisible}; any other call {otherwise}"
    if name == "alltoallv":
        selection = (
            f"no alltoallv call selects it; pass it to mscclLoadAlgo and mscclRunAlgo on {calls}\n"
            f"  every rank's count must be the elements of "
            f"{plural(schedule.chunks_per_loop, 'chunk')}; the arrays of counts must exist, but "
            "the blocks' sizes and places are the file's"
        )
    runtimes = ", ".join(_with_placement(schedule, name) for name in accepted_by)
    lines = [
        f"wrote {schedule.name!r} for {target.name}, verified: {schedule.protocol}, "
        f"{plural(len(schedule.steps), 'step')}, {plural(schedule.channels, 'channel')}, "
        f"up to {plural(schedule.peak_threadblocks(), 'threadblock')} a rank",
        selection,
        f"run with {_environment(schedule, target, path)}",
        *_conditions(schedule, target, name),
        f"accepted by: {runtimes or 'no runtime at every size'}",
    ]
    return "\n  ".join(lines)


def _conditions(schedule: Schedule, target: MscclTarget, collective: str) -> Iterator[str]:
    stock = "stock NCCL ignores the file"
    if target.needs_nccl_algo:
        stock += ", and from 2.24 fails to start with that NCCL_ALGO"
    if target.ships_files:
        stock = "the folder replaces the files that it ships"
    yield f"needs the library of {target.library}; {stock}"
    if schedule.channels > 1:
        yield f"needs NCCL_MAX_NCHANNELS unset, or at least {schedule.channels}"
    if schedule.protocol == target.alignment_bound_protocol:
        yield (
            f"right only if every call that selects it is a multiple of "
            f"{16 * schedule.chunks_per_loop:,} bytes (16 a chunk), in buffers aligned to 16 bytes"
        )
    if reason := target.why_frameworks_skip(collective):
        yield reason
    for hazard in runtime_hazards(target, None):
        if hazard.code == "never-selected" and collective == "alltoallv":
            continue
        if hazard.code != "clamped-half" or "reduce" in collective:
            yield hazard.message


def _with_placement(schedule: Schedule, name: str) -> str:
    """A runtime's name, and which calls it uses the file for, if not all those that it claims."""
    admitted = placements(schedule, TARGETS[name])
    if admitted == claimed_placements(schedule):
        return name
    return f"{name} ({'in' if admitted[0] else 'out of'} place only)"


def _environment(schedule: Schedule, target: MscclTarget, path: str | None) -> str:
    place = "FOLDER" if target.reads_folder else "FILE"
    if path:
        import shlex

        file = os.path.abspath(path)
        place = shlex.quote(os.path.dirname(file) if target.reads_folder else file)
    variables = {target.path_variable: place, **target.other_variables}
    settings = [f"{name}={value}" for name, value in variables.items()]
    if target.needs_nccl_algo:
        settings.append(f"NCCL_ALGO={NCCL_ALGO}")
    if target.gates_protocols and schedule.protocol == "LL128" and schedule.coll != "alltoall":
        settings.append("(and NCCL_PROTO=Simple,LL,LL128 where LL128 is off by default)")
    if target.reads_folder:
        settings.append("(the folder must hold nothing but schedules)")
    return " ".join(settings)


def custom_call_warnings(
    trace: Trace, schedule: Schedule, target: MscclTarget
) -> Iterator[Diagnostic]:
    """Says how to call a standard collective that the target can only run as a custom one."""
    name = trace.collective.name
    if schedule.coll == "custom" and name != "custom":
        what = f"an in-place {name}" if name in target.spellings else name
        message = f"{target.name} has no call for {what}, so this is written as a custom collective"
        yield warning("written-as-custom", message, trace.site, _custom_buffers(trace, schedule))


def _custom_buffers(trace: Trace, schedule: Schedule) -> str:
    collective = trace.collective
    rule = f"pass ncclCustomCollective buffers of {plural(schedule.chunks_per_loop, 'chunk')}"
    if collective.name == "alltoallv":
        return f"{rule}; a rank's blocks come first"
    if collective.size(0, INPUT) == collective.size(0, OUTPUT):
        return rule
    where = "rank r's own block is block r" if collective.inplace else "a lone block comes first"
    return f"{rule}; {where}"
