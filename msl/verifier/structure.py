"""Loading faults that hold on every runtime, and that leave a file without a meaning."""

from collections.abc import Iterator

import numpy as np

from msl.ir.columns import Flags, Ints, grouped
from msl.ir.execution import Connections
from msl.ir.schedule import NOBODY, NOP, RECEIVES, SENDS, STEP_TYPES, Schedule
from msl.ir.targets import MAX_COUNT, PROTOCOLS
from msl.verifier.findings import Finding, fault, faulty_blocks, faulty_steps


def faulty_structure(schedule: Schedule) -> Iterator[Finding]:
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
