"""Reads a faulty XML file as its author meant it.

A slip of form has only one correction, which is simply made. Anything that is inferred, such as
the collective of a file that names none, comes with a warning.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from msl.backends.msccl.execution import connect
from msl.backends.msccl.targets import TARGETS, claimed_placements, collective_name
from msl.backends.msccl.verifier.recognition import Recognized, described, spelling_of
from msl.backends.msccl.verifier.results import analysis_as_meant
from msl.backends.msccl.verifier.verify import Verifier
from msl.backends.msccl.xml.builder import Document
from msl.diagnostics import Diagnostic, MslError, plural, warning
from msl.ir.collectives import INPUT, SCRATCH, collective_called
from msl.ir.columns import Flags, Ints, changes, filled, totals
from msl.ir.operations import fold
from msl.ir.schedule import COPY, NOBODY, NOP, RECEIVES, SENDS, WRITES_DST, Schedule
from msl.ir.trace import PROTOCOLS
from msl.support.units import MAX_BUFFER_CHUNKS

_CALLED_AS_CUSTOM = "allreduce", "alltoall", "broadcast"
"""The collectives whose call passes the same buffers as a custom one, and defines all of them."""


class Reading(NamedTuple):
    """One interpretation of a file."""

    verifier: Verifier
    warnings: tuple[Diagnostic, ...] = ()
    """What was inferred."""
    placements: list[bool] | None = None
    """The kind of call that the steps are right for, if the file states none."""
    lacks_collective: bool = False
    """Whether the file names no collective, and none was recognized."""


def as_meant(document: Document) -> Reading:
    """The file with a complete header, and with waits that are as close as can be to a runtime's.

    Raises MslError if it has a meaning, but neither its header nor its steps show a collective.
    """
    schedule, warnings = _with_known_spellings(document.schedule)
    for correct in _dense_ids, _only_used_peers, _enough_scratch:
        schedule = correct(schedule)
    reading = _with_header(_awaited_steps_publish(schedule), document.algo_attributes)
    if not all(_progress(reading)):
        literal = _with_literal_waits(schedule, document.step_numbers)
        other = _with_header(literal, document.algo_attributes)
        if _progress(other) > _progress(reading):
            message = "each wait is taken to be for the step that it names, even past a `nop`"
            cause = "the runtimes count steps in another way, which leaves this file undefined"
            warnings.append(warning("repaired", message, schedule.site, cause))
            reading = other
    reading = _with_fitting_chunks(reading)
    if reading.lacks_collective and all(_progress(reading)[:2]):
        message = "<algo> lacks the attribute 'coll', and the steps compute no standard collective"
        remedy = 'name the collective to see what is wrong with it, or write coll="custom"'
        if recognized := reading.verifier.recognized(not reading.verifier.schedule.inplace):
            remedy = f"with another `inplace` they compute {described(recognized.collective)}"
        raise MslError(Diagnostic("load", message, schedule.site, (remedy,)))
    return reading._replace(warnings=(*_counted(document), *warnings, *reading.warnings))


def with_standard_label(reading: Reading, inplace: bool, target: str) -> Reading:
    """A custom file as the standard collective that it computes, unless its callers would notice.

    They would where the runtime selects files by `coll`, or if they had to pass other buffers.
    """
    if not (recognized := reading.verifier.recognized(inplace)):
        return reading
    name, site = recognized.collective.name, recognized.schedule.site
    computes = f"the file is labelled custom, but computes {described(recognized.collective)}"
    as_custom = reading.verifier.data(inplace)
    if not as_custom or as_custom.undefined:  # then it has no callers to notice
        is_relabelled = True
    elif target in TARGETS:
        is_relabelled = "custom" not in TARGETS[target].spellings
    else:
        is_relabelled = name in _CALLED_AS_CUSTOM and not recognized.lacks_own_blocks
    if is_relabelled:
        said = warning("inferred", f"{computes}, and is written as that", site)
        verifier = Verifier(recognized.schedule, analysis_as_meant)
        return reading._replace(verifier=verifier, warnings=(*reading.warnings, said))
    if target in TARGETS and name not in TARGETS[target].spellings:
        return reading
    remedy = f'it stays custom; with coll="{recognized.schedule.coll}", it would serve that call'
    said = warning("standard-collective", computes, site, remedy)
    return reading._replace(warnings=(*reading.warnings, said))


def _progress(reading: Reading) -> tuple[bool, bool, bool]:
    """Whether the file runs to its end, has a defined result, and has a collective."""
    verifier = reading.verifier
    schedule = verifier.schedule
    analyses = map(verifier.data, claimed_placements(schedule) or [schedule.inplace])
    is_defined = any(data and not data.undefined for data in analyses)
    return verifier.execution is not None, is_defined, not reading.lacks_collective


def _counted(document: Document) -> Iterator[Diagnostic]:
    """Warnings of the attributes that the reader has supplied."""
    schedule = document.schedule
    supplied = {
        "ngpus": f"{schedule.ranks}, for its {plural(schedule.ranks, '<gpu> element')}",
        "nchunksperloop": f"{schedule.chunks_per_loop}, from the sizes of the buffers",
        "proto": schedule.protocol,
    }
    for name, value in supplied.items():
        if name not in document.algo_attributes:
            message = f"<algo> lacks {name}, which is taken to be {value}"
            yield warning("inferred", message, schedule.site)


def _with_known_spellings(schedule: Schedule) -> tuple[Schedule, list[Diagnostic]]:
    """Corrects a protocol or a collective that is only misspelled, as `ll` and `AllGather` are."""
    protocol = {name.lower(): name for name in PROTOCOLS}.get(schedule.protocol.strip().lower())
    kind = None if _is_known(schedule.coll) else collective_called(schedule.coll.strip())
    corrected = replace(
        schedule,
        protocol=protocol or schedule.protocol,
        coll=spelling_of(kind.name) if kind else schedule.coll,
    )
    pairs = (
        ("proto", schedule.protocol, corrected.protocol),
        ("coll", schedule.coll, corrected.coll),
    )
    return corrected, [
        warning("inferred", f'{name}="{given}" is taken to mean {meant}', schedule.site)
        for name, given, meant in pairs
        if given != meant
    ]


def _is_known(coll: str) -> bool:
    return any(coll in target.colls for target in TARGETS.values())


def _with_header(schedule: Schedule, given: frozenset[str]) -> Reading:
    """Infers from the steps the collective and the placement, if the header leaves them open."""
    verifier = Verifier(schedule, analysis_as_meant)
    has_collective = "coll" in given and _is_known(schedule.coll)
    stated = claimed_placements(schedule) if given & {"inplace", "outofplace"} else []
    if (has_collective and stated) or verifier.execution is None:
        return Reading(verifier)
    found = [each for inplace in stated or (False, True) if (each := verifier.recognized(inplace))]
    if has_collective and schedule.coll != "custom":
        found = [each for each in found if each.collective.name == collective_name(schedule.coll)]
    best = min(found, key=_repairs_needed, default=None)

    warnings = []
    if not has_collective:
        lack = f'coll="{schedule.coll}" is unknown' if "coll" in given else "<algo> lacks coll"
        result = described(best.collective) if best else "no standard collective, so it is custom"
        warnings.append(warning("inferred", f"{lack}; the file computes {result}", schedule.site))
        labelled = best.schedule if best else replace(schedule, coll="custom")
        schedule = replace(labelled, inplace=schedule.inplace, outofplace=schedule.outofplace)
    inferred = None
    if not stated:
        writes_input = WRITES_DST[schedule.steps.type] & (schedule.steps.dst_buffer == INPUT)
        inplace = best.collective.inplace if best else bool(writes_input.any())
        schedule, inferred = replace(schedule, inplace=inplace, outofplace=not inplace), [inplace]
        call = "in-place" if inplace else "out-of-place"
        message = f"<algo> states no placement; its steps are those of an {call} call"
        warnings.append(warning("inferred", message, schedule.site))
    lacks_collective = "coll" not in given and best is None
    return Reading(
        Verifier(schedule, analysis_as_meant), tuple(warnings), inferred, lacks_collective
    )


def _with_fitting_chunks(reading: Reading) -> Reading:
    """Corrects `nchunksperloop`, if with another the steps compute the collective that is named."""
    verifier = reading.verifier
    schedule = verifier.schedule
    inplace = (claimed_placements(schedule) or [schedule.inplace])[0]
    data = verifier.data(inplace)
    if schedule.coll == "custom" or (data and not (data.undefined or data.wrong)):
        return reading
    found = verifier.recognized(inplace)
    if not found or found.collective.name != collective_name(schedule.coll):
        return reading
    if (chunks := found.collective.chunks_per_loop) == schedule.chunks_per_loop:
        return reading
    message = f"nchunksperloop is {schedule.chunks_per_loop}, but the buffers have {chunks} chunks"
    said = warning("inferred", f"{message}, so that is taken", schedule.site)
    verifier = Verifier(replace(schedule, chunks_per_loop=chunks), analysis_as_meant)
    return reading._replace(verifier=verifier, warnings=(*reading.warnings, said))


def _repairs_needed(recognized: Recognized) -> tuple[bool, int]:
    return recognized.lacks_own_blocks, len(recognized.analysis.wrong)


def _with_literal_waits(schedule: Schedule, step_numbers: Ints) -> Schedule:
    """Makes each wait one for the step whose `s` it names, or else for the step at that position.

    A `nop` becomes a copy of no chunks, which the runtimes do count, and which can publish.
    """
    steps, block = schedule.steps, schedule.block_of_steps()
    first_steps, first_blocks = schedule.first_steps(), schedule.first_blocks()
    step_named = {
        key: n for n, key in enumerate(zip(block.tolist(), step_numbers.tolist(), strict=True))
    }
    has_distinct_numbers = len(step_named) == len(steps)
    wait_step, publishes = steps.wait_step.copy(), steps.publishes.copy()
    for step in np.flatnonzero(steps.wait_id >= 0).tolist():
        rank = schedule.blocks.rank[block[step]]
        awaited = int(first_blocks[rank] + steps.wait_id[step])
        if awaited >= first_blocks[rank + 1]:
            continue
        if has_distinct_numbers and (awaited, wait_step[step]) in step_named:
            wait_step[step] = step_named[awaited, wait_step[step]] - first_steps[awaited]
        if 0 <= wait_step[step] < schedule.blocks.length[awaited]:
            publishes[first_steps[awaited] + wait_step[step]] = True
    is_nop = steps.type == NOP
    literal = steps.replace(
        type=np.where(is_nop, COPY, steps.type),
        count=np.where(is_nop, 0, steps.count),
        wait_step=wait_step,
        publishes=publishes,
    )
    return replace(schedule, steps=literal)


def _dense_ids(schedule: Schedule) -> Schedule:
    """Renumbers each rank's threadblocks from 0, and the waits for them, unless ids repeat."""
    blocks, steps = schedule.blocks, schedule.steps
    position = np.arange(len(blocks)) - schedule.first_blocks()[blocks.rank]
    if (blocks.id == position).all() or not changes(blocks.rank, blocks.id).all():
        return schedule
    known = (blocks.rank << 33) + blocks.id
    wanted = (blocks.rank[schedule.block_of_steps()] << 33) + steps.wait_id
    found = np.searchsorted(known, wanted).clip(max=len(blocks) - 1)
    wait_id = np.where(known[found] == wanted, position[found], len(blocks))
    wait_id = np.where(steps.wait_id < 0, steps.wait_id, wait_id)
    return replace(
        schedule, blocks=blocks.replace(id=position), steps=steps.replace(wait_id=wait_id)
    )


def _only_used_peers(schedule: Schedule) -> Schedule:
    """Drops each peer that a threadblock never uses, unless a message is waiting on that end."""
    blocks, block = schedule.blocks, schedule.block_of_steps()
    sends, receives = (
        totals(block, len(blocks), does[schedule.steps.type]) > 0 for does in (SENDS, RECEIVES)
    )

    def with_ends(sending: Flags, receiving: Flags) -> Schedule:
        send_peer = np.where(sending, blocks.send_peer, NOBODY)
        recv_peer = np.where(receiving, blocks.recv_peer, NOBODY)
        return replace(schedule, blocks=blocks.replace(send_peer=send_peer, recv_peer=recv_peer))

    declared, used = connect(schedule), connect(with_ends(sends, receives))
    every = np.arange(len(blocks))
    return with_ends(
        sends | np.isin(every, declared.upstream[receives & (used.upstream == NOBODY)]),
        receives | np.isin(every, declared.downstream[sends & (used.downstream == NOBODY)]),
    )


def _enough_scratch(schedule: Schedule) -> Schedule:
    """Declares as much scratch as the steps write."""
    steps, rank = schedule.steps, schedule.blocks.rank[schedule.block_of_steps()]
    stores = WRITES_DST[steps.type] & (steps.dst_buffer == SCRATCH)
    used = filled(schedule.ranks, 0)
    np.maximum.at(used, rank[stores], (steps.dst_offset + steps.count)[stores])
    scratch = np.maximum(schedule.gpus.scratch_chunks, used.clip(max=MAX_BUFFER_CHUNKS))
    return replace(schedule, gpus=schedule.gpus.replace(scratch_chunks=scratch))


def _awaited_steps_publish(schedule: Schedule) -> Schedule:
    """Makes a step publish if a wait names it and is otherwise never released."""
    operations, steps, blocks = fold(schedule), schedule.steps, schedule.blocks
    waits = operations.wait_carrier[operations.wait_target == NOBODY]
    rank, first_blocks = blocks.rank[schedule.block_of_steps()[waits]], schedule.first_blocks()
    block, position = first_blocks[rank] + steps.wait_id[waits], steps.wait_step[waits]
    exists = block < first_blocks[rank + 1]
    block, position = block[exists], position[exists]
    awaited = (schedule.first_steps()[block] + position)[
        (position >= 0) & (position < blocks.length[block])
    ]
    publishes = steps.publishes | ((totals(awaited, len(steps)) > 0) & (steps.type != NOP))
    return replace(schedule, steps=steps.replace(publishes=publishes))
