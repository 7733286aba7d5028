"""Writes a Schedule in the strict subset of XML that the runtimes' scanner reads."""

from collections.abc import Callable

import numpy as np

from msl.ir.columns import Column, Ints, expand, grouped
from msl.ir.schedule import STEP_TYPES, Schedule

BUFFER_LETTERS = "ios"


def to_xml(schedule: Schedule) -> str:
    """Returns the XML text. The name must need no escaping, and every rank needs a threadblock."""
    head = (
        f'<algo name="{schedule.name}" proto="{schedule.protocol}" nchannels="{schedule.channels}" '
        f'nchunksperloop="{schedule.chunks_per_loop}" ngpus="{schedule.ranks}" '
        f'coll="{schedule.coll}" inplace="{schedule.inplace:d}" '
        f'outofplace="{schedule.outofplace:d}" minBytes="{schedule.min_bytes}" '
        f'maxBytes="{schedule.max_bytes}">\n'
    )
    fragments = _step_fragments(schedule).ravel()
    # What stands between two threadblocks' steps is put in front of the later one's first step.
    tags = np.array([*_block_openings(schedule), "    </tb>\n  </gpu>\n</algo>\n"], dtype=object)
    tags[0] = head + tags[0]
    return "".join(np.insert(fragments, schedule.first_steps() * 4, tags).tolist())


def _block_openings(schedule: Schedule) -> list[str]:
    """For each threadblock, the tags that close the one before it and open it."""
    blocks, gpus = schedule.blocks, schedule.gpus
    columns = blocks.id, blocks.send_peer, blocks.recv_peer, blocks.channel
    openings = [
        f'    </tb>\n    <tb id="{number}" send="{send}" recv="{recv}" chan="{channel}">\n'
        for number, send, recv, channel in zip(*(c.tolist() for c in columns), strict=True)
    ]
    for rank, first in enumerate(schedule.first_blocks()[:-1].tolist()):
        closing, _, opening = openings[first].partition("\n")
        openings[first] = (f"{closing}\n  </gpu>\n" if rank else "") + (
            f'  <gpu id="{rank}" i_chunks="{gpus.input_chunks[rank]}" '
            f'o_chunks="{gpus.output_chunks[rank]}" s_chunks="{gpus.scratch_chunks[rank]}">\n'
            f"{opening}"
        )
    return openings


def _step_fragments(schedule: Schedule) -> Column:
    """Returns four strings for each step. Few differ, so each distinct one is formatted once."""
    steps = schedule.steps
    fragments = np.empty((len(steps), 4), dtype=object)
    fragments[:, 0] = _formatted(
        lambda position, kind: f'      <step s="{position}" type="{STEP_TYPES[kind]}"',
        expand(schedule.blocks.length)[1],
        steps.type,
    )
    fragments[:, 1] = _formatted(
        lambda buffer, offset: f' srcbuf="{BUFFER_LETTERS[buffer]}" srcoff="{offset}"',
        steps.src_buffer,
        steps.src_offset,
    )
    fragments[:, 2] = _formatted(
        lambda buffer, offset: f' dstbuf="{BUFFER_LETTERS[buffer]}" dstoff="{offset}"',
        steps.dst_buffer,
        steps.dst_offset,
    )
    fragments[:, 3] = _formatted(
        lambda n, block, step, flag: (
            f' cnt="{n}" depid="{block}" deps="{step}" hasdep="{flag}"/>\n'
        ),
        steps.count,
        steps.wait_id,
        steps.wait_step,
        steps.publishes.astype(np.int64),
    )
    return fragments


def _formatted(format_row: Callable[..., str], *columns: Ints) -> Column:
    group, first = grouped(*columns)
    rows = zip(*(column[first].tolist() for column in columns), strict=True)
    return np.array([format_row(*row) for row in rows], dtype=object)[group]
