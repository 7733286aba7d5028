"""Finds the standard collective that a file's steps compute, whatever its header says."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from msl.backends.msccl.targets import TARGETS, MscclTarget
from msl.backends.msccl.verifier.claims import outputs_with_all_inputs
from msl.backends.msccl.verifier.deadlock import Execution
from msl.backends.msccl.verifier.results import MemoryAnalysis, analysis_as_meant
from msl.diagnostics import MslError
from msl.ir import values
from msl.ir.collectives import (
    INPUT,
    OUTPUT,
    SCRATCH,
    AllGather,
    AllReduce,
    AllToAll,
    Broadcast,
    Collective,
    Gather,
    Reduce,
    ReduceScatter,
    Scatter,
)
from msl.ir.schedule import Schedule
from msl.ir.values import Contents


class Recognized(NamedTuple):
    """A collective that the steps compute, at least once `mslc compile` has repaired them."""

    collective: Collective
    schedule: Schedule
    """The schedule with the header of that collective."""
    analysis: MemoryAnalysis
    lacks_own_blocks: bool


class OwnBlock(NamedTuple):
    """The chunks that a collective takes from a rank's input to the same rank's output."""

    rank: int
    input_offset: int
    output_offset: int
    chunks: int


def recognize(execution: Execution, inplace: bool) -> Recognized | None:
    """What a call of this kind computes; None if that is no standard collective."""
    for shape in _shapes(execution.schedule, inplace):
        for addressed in _addressings(execution, shape):
            if (outputs := outputs_with_all_inputs(addressed, shape)) is None:
                continue
            for collective in _candidates(shape, outputs):
                if recognized := _confirmed(addressed, collective, outputs):
                    return recognized
    return None


def uncopied_blocks(collective: Collective, outputs: list[Contents]) -> list[OwnBlock]:
    """Each rank's own block, if none is ever written and `outputs` are otherwise right."""
    if collective.inplace:
        return []
    blocks = []
    for rank, found in enumerate(outputs):
        expected = collective.ends_with(rank)
        origins = ((index, values.origin(value)) for index, value in enumerate(expected))
        own = {index: origin[1] for index, origin in origins if origin and origin[0] == rank}
        wrong = {index: got for index, _, got in values.mismatches(expected, found)}
        if wrong != dict.fromkeys(own):
            return []
        if own:
            blocks.append(OwnBlock(rank, own[min(own)], min(own), len(own)))
    return blocks


def advice(
    recognized: Recognized, claimed: Schedule, inplace: bool, target: MscclTarget
) -> str | None:
    """What to change in a file that is faulty for calls of the kind `inplace`."""
    collective = recognized.collective
    changes = {}
    if (coll := target.spellings.get(collective.name, recognized.schedule.coll)) != claimed.coll:
        changes["coll"] = coll
    if collective.chunks_per_loop != claimed.chunks_per_loop:
        changes["nchunksperloop"] = str(collective.chunks_per_loop)
    if collective.inplace != inplace:
        changes["inplace"] = str(int(collective.inplace))
        changes["outofplace"] = str(int(not collective.inplace))
    computes = f"the file computes {described(collective)}"
    if claimed.coll == "custom" and "coll" in changes and "inplace" not in changes:
        if "custom" in target.colls:
            return None
        return f"{computes}, and `mslc compile` labels it so for this target"
    if changes:
        wrong = "`coll`" if list(changes) == ["coll"] else "the header"
        attributes = " ".join(f'{name}="{value}"' for name, value in changes.items())
        return f"{computes}; if that is meant, only {wrong} is wrong: write {attributes}"
    if recognized.lacks_own_blocks:
        return "no rank copies its own block to its output; `mslc compile` adds those copies"
    if len(recognized.analysis.ignored_steps):
        return "a `cpy` has one address as source and destination; `mslc compile` leaves it out"
    return None


def described(collective: Collective) -> str:
    """Such as `a broadcast with root 0, in place`."""
    article = "an" if collective.name.startswith("a") else "a"
    root = "" if collective.root is None else f" with root {collective.root}"
    return f"{article} {collective.name}{root}, {'in' if collective.inplace else 'out of'} place"


def spelling_of(collective: str) -> str:
    """A value of `coll` that stands for `collective` on some runtime."""
    return next(t.spellings[collective] for t in TARGETS.values() if collective in t.spellings)


def _shapes(schedule: Schedule, inplace: bool) -> Iterator[Collective]:
    """A collective for each way in which the standard ones lay out their buffers."""
    ranks, gpus = schedule.ranks, schedule.gpus
    declared = int(max(gpus.input_chunks.max(), gpus.output_chunks.max()))
    for chunks in dict.fromkeys([schedule.chunks_per_loop, declared]):
        with suppress(MslError):  # no collective has that many chunks
            yield AllReduce(ranks, chunks, inplace)
            if chunks % ranks == 0:
                yield AllGather(ranks, chunks // ranks, inplace)
                yield ReduceScatter(ranks, chunks // ranks, inplace)


def _addressings(execution: Execution, shape: Collective) -> Iterator[Execution]:
    """In place, a custom call's two buffers start at one address, while a standard one's differ."""
    schedule, steps = execution.schedule, execution.schedule.steps
    has_window = shape.size(0, INPUT) != shape.size(0, OUTPUT)
    if schedule.coll == "custom" and shape.inplace and has_window:
        in_storage = steps.replace(
            src_buffer=np.where(steps.src_buffer == SCRATCH, SCRATCH, shape.storage),
            dst_buffer=np.where(steps.dst_buffer == SCRATCH, SCRATCH, shape.storage),
        )
        yield execution.replace(schedule=replace(schedule, steps=in_storage))
    yield execution


def _candidates(shape: Collective, outputs: list[Contents]) -> Iterator[Collective]:
    """The collectives with the buffers of `shape`, each with the only root that it can have."""
    ranks, chunks, inplace = shape.ranks, shape.chunk_factor, shape.inplace
    origins = (values.origin(output[0]) for output in outputs)
    source = next((origin[0] for origin in origins if origin), 0)
    result = shape.ends_with(0)
    sink = next((rank for rank in range(ranks) if _holds(rank, outputs[rank], result)), 0)
    yield shape
    if isinstance(shape, AllGather):
        yield Gather(ranks, chunks, inplace, sink)
    elif isinstance(shape, ReduceScatter):
        yield Scatter(ranks, chunks, inplace, source)
    else:
        if chunks % ranks == 0:
            yield AllToAll(ranks, chunks // ranks, inplace)
        yield Broadcast(ranks, chunks, inplace, source)
        yield Reduce(ranks, chunks, inplace, sink)


def _holds(rank: int, found: Contents, expected: Contents) -> bool:
    """Whether a rank's output is as expected, but for chunks of its own that it never copied."""
    return all(
        got is None and (origin := values.origin(want)) is not None and origin[0] == rank
        for _, want, got in values.mismatches(expected, found)
    )


def _confirmed(
    execution: Execution, collective: Collective, outputs: list[Contents]
) -> Recognized | None:
    """Checks a candidate: first the outputs, which is cheap, and then every access."""
    if not all(_holds(r, found, collective.ends_with(r)) for r, found in enumerate(outputs)):
        return None
    analysis = analysis_as_meant(execution, collective)
    codes = {finding.code for finding in analysis.wrong}
    if analysis.undefined or "load" in codes:
        return None
    lacks_own_blocks = "wrong-result" in codes
    # Without the root's own copy, a rooted collective on two ranks is just a send.
    may_be_send = collective.ranks == 2 and collective.root is not None
    if lacks_own_blocks and (may_be_send or not uncopied_blocks(collective, analysis.outputs)):
        return None
    labelled = replace(
        execution.schedule,
        coll=spelling_of(collective.name),
        chunks_per_loop=collective.chunks_per_loop,
        inplace=collective.inplace,
        outofplace=not collective.inplace,
    )
    return Recognized(collective, labelled, analysis, lacks_own_blocks)
