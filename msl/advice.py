"""What a user must know about a compiled file: its hazards, and when the runtime selects it."""

import os
import shlex
from collections.abc import Iterator

from msl.diagnostics import Diagnostic, MslError, plural, warning
from msl.ir.collectives import INPUT, OUTPUT
from msl.ir.columns import totals
from msl.ir.execution import startup_scratch
from msl.ir.schedule import Schedule
from msl.ir.selection import COUNTED_FOR_ALL_RANKS, placements
from msl.ir.targets import RESIDENT_THREADBLOCKS, TARGETS, Target, is_simple_chain
from msl.ir.trace import Trace
from msl.quantities import format_size


def network_hazard(trace: Trace) -> Iterator[Diagnostic]:
    name, nodes = trace.collective.name, trace.node_count
    if not is_simple_chain(trace.protocol, name) or nodes == 1:
        return
    hazard, remedy = f"a {name} with protocol Simple hangs across nodes", "use LL or LL128"
    if nodes:
        message = f"{hazard}, and the topology has {nodes}"
        raise MslError(Diagnostic("hangs-across-nodes", message, trace.site, (remedy,)))
    message = f"{hazard}, and the topology does not say how many it has"
    yield warning("hangs-across-nodes", message, trace.site, f"keep it to one node, or {remedy}")


def hazards(trace: Trace, schedule: Schedule, target: Target) -> Iterator[Diagnostic]:
    site, name = trace.site, trace.collective.name
    if calls := _calls_it_is_good_for(trace, schedule):
        yield warning(
            "fixed-root" if name != "sendrecv" else "fixed-peers", calls[0], site, *calls[1:]
        )
    if schedule.coll == "custom" and name != "custom":
        what = f"an in-place {name}" if name in target.spellings else name
        message = f"{target.name} has no call for {what}, so this is written as a custom collective"
        yield warning("written-as-custom", message, site, _custom_buffers(trace, schedule))
    if schedule.coll in target.uncalled:
        message = f"{target.name} has no {schedule.coll} call that would select this file"
        yield warning("never-selected", message, site, "run it with mscclLoadAlgo and mscclRunAlgo")
    blocks = totals(schedule.blocks.rank, schedule.ranks)
    gpu = "this machine's" if trace.multiprocessors else "an A100"
    if blocks.max() > (resident := trace.multiprocessors or RESIDENT_THREADBLOCKS):
        message = (
            f"rank {blocks.argmax()} has {blocks.max()} threadblocks, which must all be resident; "
            f"a GPU with fewer multiprocessors can hang ({gpu} has {resident})"
        )
        yield warning("resident-threadblocks", message, site)
    if allocation := startup_scratch(schedule, target):
        yield warning("large-scratch", allocation, site, "lower --max-bytes to allocate less")


def selection_note(
    schedule: Schedule, target: Target, accepted_by: tuple[str, ...], path: str | None
) -> str:
    """Every condition is spelled out, as without a match the runtime silently uses NCCL."""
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
    divisible = f", {count} divisible by {schedule.chunks_per_loop}" * (
        schedule.chunks_per_loop > 1
    )
    if schedule.chunks_per_loop.bit_count() > 1 and schedule.ranks.bit_count() == 1:
        divisible += " (which no power of two is)"
    largest = format_size(target.largest_size(schedule.max_bytes) or 0)
    call = "ncclCustomCollective" if name == "custom" else schedule.coll
    otherwise = "is an error" if name == "custom" else "silently uses NCCL"
    return (
        f"wrote {schedule.name!r} for {target.name}, verified: {schedule.protocol}, "
        f"{plural(len(schedule.steps), 'step')}, {plural(schedule.channels, 'channel')}, "
        f"up to {plural(schedule.most_blocks(), 'threadblock')} a rank\n"
        f"  selected for {call} on {plural(schedule.ranks, 'rank')}, {placement}, "
        f"{format_size(schedule.min_bytes)} to {largest}{divisible}; any other call {otherwise}\n"
        f"  run with {_environment(schedule, target, path)}\n"
        f"  accepted by: {', '.join(_with_placement(schedule, name) for name in accepted_by)}"
    )


def _with_placement(schedule: Schedule, name: str) -> str:
    """A runtime's name, and which calls it uses the file for, if not all those that it claims."""
    admitted = placements(schedule, TARGETS[name])
    if admitted == [False] * schedule.outofplace + [True] * schedule.inplace:
        return name
    return f"{name} ({'in' if admitted[0] else 'out of'} place only)"


def _environment(schedule: Schedule, target: Target, path: str | None) -> str:
    file, folder = "FILE", "FOLDER"
    if path:
        file = shlex.quote(os.path.abspath(path))
        folder = shlex.quote(os.path.dirname(os.path.abspath(path)))
    settings = [target.environment.format(file=file, folder=folder)]
    if target.needs_nccl_algo:
        settings.append("NCCL_ALGO=MSCCL,RING,TREE")
    if target.gates_protocols and schedule.protocol == "LL128" and schedule.coll != "alltoall":
        settings.append("(and NCCL_PROTO=Simple,LL,LL128 where LL128 is off by default)")
    if target.reads_folder:
        settings.append("(the folder must hold nothing but schedules)")
    return " ".join(settings)


def _calls_it_is_good_for(trace: Trace, schedule: Schedule) -> list[str]:
    collective = trace.collective
    placement = "in place" if collective.inplace else "out of place"
    agree = "ranks that disagree on placement hang: some run the file and some do not"
    if schedule.inplace and schedule.outofplace:
        placement, agree = "in or out of place", ""
    if collective.root is not None:
        message = (
            f"the runtime ignores the root: this file is good only for {collective.name} calls "
            f"with root {collective.root} that are {placement} on every rank"
        )
        return [message, "a call with another root also selects it, and gets wrong data", agree][
            : 3 if agree else 2
        ]
    if collective.name != "sendrecv":
        return []
    senders = [rank for rank in range(collective.ranks) if collective.provides(rank, INPUT)]
    pairs = [f"{rank} to {collective.destination(rank, 0)[0]}" for rank in senders[:4]]
    message = (
        "the runtime ignores peers: this file is good only for sending from rank "
        f"{', '.join(pairs + ['...'] * (len(senders) > 4))}, {placement}"
    )
    if schedule.coll == "custom":
        return [message]
    other = "without" if schedule.coll == "recv" else "with"
    return [
        message,
        f"every {schedule.coll} call in its size range selects it, whatever its peer",
        f"the other rank's call needs its own file: compile again {other} --recv-side",
    ]


def _custom_buffers(trace: Trace, schedule: Schedule) -> str:
    collective = trace.collective
    rule = f"pass ncclCustomCollective buffers of {plural(schedule.chunks_per_loop, 'chunk')}"
    if collective.size(0, INPUT) == collective.size(0, OUTPUT):
        return rule
    where = "rank r's own block is block r" if collective.inplace else "a lone block comes first"
    return f"{rule}; {where}"
