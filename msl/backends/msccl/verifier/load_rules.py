"""The loader's rules, and the limits that it does not check but the kernel depends on."""

from collections.abc import Callable, Iterator

import numpy as np

from msl.backends.findings import Finding
from msl.backends.msccl.execution import Connections
from msl.backends.msccl.targets import MAX_COUNT, MAX_ELEMENTS, MAX_PEERS_PER_CHANNEL, MscclTarget
from msl.backends.msccl.verifier.claims import claim_fault
from msl.backends.msccl.verifier.findings import (
    fault,
    faulty_blocks,
    faulty_steps,
    first_of,
    rank_fault,
)
from msl.diagnostics import plural
from msl.ir.collectives import BUFFER_NAMES
from msl.ir.columns import Flags, Ints, grouped, totals
from msl.ir.operations import Operations
from msl.ir.schedule import (
    ADD,
    NEEDS_FUSED_KERNEL,
    NOBODY,
    NOP,
    READS_SRC,
    RECEIVES,
    RECV_ADD,
    SENDS,
    STEP_TYPES,
    WRITES_DST,
    Schedule,
)
from msl.ir.trace import PROTOCOLS
from msl.support.units import MAX_BUFFER_CHUNKS


class LoadingRules:
    """The rules of one target's loader, applied to one schedule.

    After any of these faults, the analysis can go on as the file's author meant it.
    """

    def __init__(self, schedule: Schedule, target: MscclTarget) -> None:
        self._schedule, self._target = schedule, target

    def collective(self) -> Iterator[Finding]:
        """The faults of the collective that the `algo` element names."""
        schedule, target = self._schedule, self._target
        if schedule.coll not in target.colls:
            yield self._algo(f'coll="{schedule.coll}" is none of {", ".join(target.colls)}')
        if impossible := claim_fault(schedule):
            yield self._algo(impossible)

    def header(self, largest: int | None) -> Iterator[Finding]:
        """The other faults of `algo`. `largest` is the largest size that the file admits."""
        schedule, target = self._schedule, self._target
        if schedule.coll == "alltoall" and schedule.name == target.reserved_alltoall_name:
            yield self._algo(f'an alltoall named "{schedule.name}" runs built-in code instead')
        if largest is not None and largest < max(1, schedule.min_bytes):
            sizes = f"{schedule.min_bytes} to {largest} bytes"
            if schedule.max_bytes == 0 > largest:
                sizes = "below maxBytes=0"
            yield self._algo(f"the file is never selected: it admits only sizes {sizes}")
        if target.both_placements and not (schedule.inplace or schedule.outofplace):
            yield self._algo("inplace and outofplace are both 0, so the file is never selected")
        if target.checks_declarations and schedule.min_bytes < 0:
            yield self._algo(f"minBytes={schedule.min_bytes} is negative")
        threads = schedule.threads if target.checks_declarations else 0
        if threads % 32 or (schedule.protocol == "Simple" and threads & threads - 1):
            rule = "a multiple of 32, and with Simple a power of two"
            yield self._algo(f"nthreads={threads} must be {rule}")
        if not target.checks_declarations and schedule.channels > target.max_channels:
            yield self._algo(f"nchannels={schedule.channels} is over {target.max_channels}")

    def ranks(self) -> Iterator[Finding]:
        schedule, target, gpus = self._schedule, self._target, self._schedule.gpus
        blocks = np.diff(schedule.first_blocks())
        yield from self._ranks(blocks == 0, lambda r: "has no threadblock, so its launch fails")
        yield from self._ranks(
            blocks > target.max_threadblocks,
            lambda r: f"has {blocks[r]} threadblocks, over the limit of {target.max_threadblocks}",
        )
        elements = (
            1
            + schedule.ranks
            + blocks
            + totals(schedule.blocks.rank, schedule.ranks, schedule.blocks.length)
        )
        yield from self._ranks(
            elements > MAX_ELEMENTS,
            lambda r: f"reads {elements[r]:,} XML elements, over the limit of {MAX_ELEMENTS:,}",
        )
        yield from self._ranks(gpus.scratch_chunks < 0, lambda r: "has a negative s_chunks")
        if target.checks_declarations:
            yield from self._declared("i_chunks", gpus.input_chunks, "allgather")
            yield from self._declared("o_chunks", gpus.output_chunks, "reduce_scatter")

    def _declared(self, name: str, chunks: Ints, holds_one_block: str) -> Iterator[Finding]:
        schedule = self._schedule
        share = schedule.ranks if schedule.coll == holds_one_block else 1
        yield from self._ranks(
            (chunks > 0) & (chunks * share != schedule.chunks_per_loop),
            lambda r: (
                f"has {name}={chunks[r]}, which must be 0 or {schedule.chunks_per_loop / share:g}"
            ),
        )

    def threadblocks(self) -> Iterator[Finding]:
        blocks, target = self._schedule.blocks, self._target
        channels = min(self._schedule.channels, target.max_channels)
        yield from self._blocks(
            (blocks.channel < 0) | (blocks.channel >= channels),
            lambda b: f"has chan={blocks.channel[b]}, outside the {plural(channels, 'channel')}",
        )
        yield from self._blocks(
            blocks.length > target.max_steps,
            lambda b: f"has {blocks.length[b]} steps, over the limit of {target.max_steps}",
        )
        group, first = grouped(blocks.rank, blocks.channel)
        maximum = np.maximum(
            totals(group, len(first), blocks.send_peer != NOBODY),
            totals(group, len(first), blocks.recv_peer != NOBODY),
        )[group]
        yield from self._blocks(
            (maximum > MAX_PEERS_PER_CHANNEL) & (first[group] == np.arange(len(blocks))),
            lambda b: (
                f"is one of {maximum[b]} with a send, or a receive, peer on channel "
                f"{blocks.channel[b]}, over the limit of {MAX_PEERS_PER_CHANNEL}"
            ),
        )

    def steps(self) -> Iterator[Finding]:
        steps, target = self._schedule.steps, self._target
        if not target.runs_fused_steps:
            yield from self._steps(
                NEEDS_FUSED_KERNEL[steps.type],
                lambda s: (
                    f"is `{STEP_TYPES[steps.type[s]]}`, for which {target.name} has no kernel"
                ),
            )
        yield from self._steps(
            steps.wait_id >= target.awaitable_threadblocks,
            lambda s: f"has depid={steps.wait_id[s]}, over {target.awaitable_threadblocks - 1}",
        )
        yield from self._steps(
            (steps.type != NOP) & (steps.count > MAX_COUNT),
            lambda s: f"has cnt={steps.count[s]}, outside 0 to {MAX_COUNT}",
        )
        yield from self._offsets("srcoff", READS_SRC, steps.src_buffer, steps.src_offset)
        yield from self._offsets("dstoff", WRITES_DST, steps.dst_buffer, steps.dst_offset)

    def _offsets(self, name: str, uses: Flags, buffer: Ints, offset: Ints) -> Iterator[Finding]:
        kind, blocks = self._schedule.steps.type, self._schedule.blocks
        rank = np.repeat(blocks.rank, blocks.length)
        sizes = np.stack(list(vars(self._schedule.gpus).values()))
        declared = sizes.take(buffer * self._schedule.ranks + rank)
        yield from self._steps(
            uses[kind] & (kind != RECV_ADD) & ((offset >= declared) | (offset < -1)),
            lambda s: (
                f"has {name}={offset[s]}, but its rank declares "
                f"{plural(int(declared[s]), 'chunk')} of {BUFFER_NAMES[buffer[s]]}"
            ),
        )
        yield from self._steps(
            uses[kind] & (offset >= MAX_BUFFER_CHUNKS),
            lambda s: f"has {name}={offset[s]}, over the limit of {MAX_BUFFER_CHUNKS - 1}",
        )

    def operations(self, operations: Operations) -> Iterator[Finding]:
        """The traps in how the loader folds `nop` and `re` steps."""
        schedule, steps = self._schedule, self._schedule.steps

        def marked(rows: Ints) -> Flags:
            return totals(rows, len(steps)) > 0

        starts = operations.first_step
        waiting = starts[operations.wait_owner]
        yield from self._steps(
            marked(waiting[steps.wait_id[waiting] < 0]),
            lambda s: "follows a `nop` that waits, and so must have a wait of its own",
        )
        if self._target.checks_declarations and schedule.threads > 0:
            waits = totals(waiting, len(steps))
            yield from self._steps(
                waits > schedule.threads,
                lambda s: (
                    f"has {waits[s]} waits, but only nthreads={schedule.threads} to poll them"
                ),
            )
        if not (operations.type == ADD).any():
            return
        maximum = self._target.longest_reduce_run[schedule.protocol]
        yield from self._steps(
            marked(starts[operations.fused_steps > maximum]),
            lambda s: (
                f"starts a run of {operations.fused_steps[operations.of_step[s]]} `re` steps that "
                f"the loader fuses; more than {maximum} give wrong sums"
            ),
        )
        fused_count = operations.count[operations.of_step]
        yield from faulty_steps(
            schedule,
            (steps.type == ADD) & (steps.count != fused_count),
            lambda s: (
                f"has cnt={steps.count[s]}, but the loader fuses it with later `re` steps "
                f"and uses their cnt={fused_count[s]}"
            ),
            "fused-count",
        )

    def _algo(self, message: str) -> Finding:
        return fault("load", message, self._schedule.site)

    def _ranks(self, broken: Flags, says: Callable[[int], str]) -> list[Finding]:
        return first_of(broken, "rank", lambda r: rank_fault(self._schedule, "load", r, says(r)))

    def _blocks(self, broken: Flags, says: Callable[[int], str]) -> list[Finding]:
        return faulty_blocks(self._schedule, broken, says)

    def _steps(self, broken: Flags, says: Callable[[int], str]) -> list[Finding]:
        return faulty_steps(self._schedule, broken, says)


def faulty_structure(schedule: Schedule) -> Iterator[Finding]:
    """The faults after which the steps have no meaning on any target."""
    blocks, steps = schedule.blocks, schedule.steps
    if schedule.protocol not in PROTOCOLS:
        message = f'proto="{schedule.protocol}" is none of {", ".join(PROTOCOLS)}'
        yield fault("load", message, schedule.site)
    if schedule.chunks_per_loop < 1:
        message = f"nchunksperloop is {schedule.chunks_per_loop}, but must be above 0"
        yield fault("load", message, schedule.site)
    first_blocks, block = schedule.first_blocks(), schedule.block_of_steps()
    position = np.arange(len(blocks)) - first_blocks[blocks.rank]
    yield from faulty_blocks(
        schedule, blocks.id != position, lambda b: f"should have id {position[b]}: ids count from 0"
    )
    yield from _peers(schedule, block, "send", blocks.send_peer, SENDS)
    yield from _peers(schedule, block, "recv", blocks.recv_peer, RECEIVES)
    yield from faulty_steps(
        schedule,
        (steps.type != NOP) & (steps.count < 0),
        lambda s: f"has cnt={steps.count[s]}, outside 0 to {MAX_COUNT}",
    )
    yield from faulty_steps(
        schedule,
        steps.wait_id >= np.diff(first_blocks)[blocks.rank][block],
        lambda s: f"waits for threadblock {steps.wait_id[s]}, which does not exist",
    )


def faulty_connections(schedule: Schedule, connections: Connections) -> Iterator[Finding]:
    """The faults of connections that lack an end, or have two threadblocks at one."""
    yield from _ends(schedule, "sends to", schedule.blocks.send_peer, connections.downstream)
    yield from _ends(schedule, "receives from", schedule.blocks.recv_peer, connections.upstream)


def _peers(schedule: Schedule, block: Ints, way: str, peer: Ints, uses: Flags) -> Iterator[Finding]:
    kind = schedule.steps.type
    yield from faulty_blocks(
        schedule,
        (peer < NOBODY) | (peer >= schedule.ranks) | (peer == schedule.blocks.rank),
        lambda b: f"has {way}={peer[b]}, which is not another of the {schedule.ranks} ranks",
    )
    yield from faulty_steps(
        schedule,
        uses[kind] & (peer == NOBODY)[block],
        lambda s: f"is `{STEP_TYPES[kind[s]]}`, but its threadblock has no {way} peer",
    )


def _ends(schedule: Schedule, does: str, peer: Ints, other_end: Ints) -> Iterator[Finding]:
    blocks, declared = schedule.blocks, peer != NOBODY
    group, first = grouped(blocks.rank, peer, blocks.channel)
    yield from faulty_blocks(
        schedule,
        declared & (first[group] != np.arange(len(blocks))),
        lambda b: (
            f"{does} rank {peer[b]} on channel {blocks.channel[b]}, as threadblock "
            f"{blocks.id[first[group[b]]]} does: two threadblocks corrupt one connection"
        ),
    )
    yield from faulty_blocks(
        schedule,
        declared & (other_end == NOBODY),
        lambda b: (
            f"{does} rank {peer[b]} on channel {blocks.channel[b]}, "
            "but no threadblock there declares the other end of that connection"
        ),
    )
