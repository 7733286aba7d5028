"""Writes a Schedule in the strict subset of XML that the runtimes' scanner reads."""

from collections.abc import Callable, Iterator
from itertools import chain, pairwise, starmap

import numpy as np

from msl.ir.columns import Ints, consecutive, distinct, each_row, grouped, ints, offsets
from msl.ir.schedule import STEP_TYPES, Schedule

BUFFER_LETTERS = "ios"
_STEPS_PER_PART = 4096


def to_xml(schedule: Schedule) -> str:
    """Returns the XML text. The name must need no escaping, and every rank needs a threadblock."""
    return "".join(xml_parts(schedule))


def xml_parts(schedule: Schedule) -> Iterator[str]:
    """The text of `to_xml`, some threadblocks at a time, so that it need not all be in memory."""
    yield (
        f'<algo name="{schedule.name}" proto="{schedule.protocol}" nchannels="{schedule.channels}" '
        f'nchunksperloop="{schedule.chunks_per_loop}" ngpus="{schedule.ranks}" '
        f'coll="{schedule.coll}" inplace="{schedule.inplace:d}" '
        f'outofplace="{schedule.outofplace:d}" minBytes="{schedule.min_bytes}" '
        f'maxBytes="{schedule.max_bytes}">\n'
    )
    fragments, first_steps = _step_fragments(schedule), schedule.first_steps()
    openings = _block_openings(schedule)
    # All texts are in one table, so that only integers are moved about until they are joined.
    table = np.array([*openings, *chain.from_iterable(texts for texts, _ in fragments)], object)
    starts = len(openings) + offsets(ints([len(texts) for texts, _ in fragments]))
    first_blocks = distinct(first_steps[:-1] // _STEPS_PER_PART).tolist()
    for low, high in pairwise([*first_blocks, len(openings)]):
        steps = slice(first_steps[low], first_steps[high])
        rows = np.column_stack([choice[steps] for _, choice in fragments]) + starts[:-1]
        # What stands between two threadblocks' steps is put in front of the later one's first step.
        places = (first_steps[low:high] - steps.start) * len(fragments)
        yield "".join(table.take(np.insert(rows.ravel(), places, np.arange(low, high))).tolist())
    yield "    </tb>\n  </gpu>\n</algo>\n"


def _block_openings(schedule: Schedule) -> list[str]:
    """For each threadblock, the tags that close the one before it and open it."""
    blocks, gpus = schedule.blocks, schedule.gpus
    columns = blocks.id, blocks.send_peer, blocks.recv_peer, blocks.channel
    openings = [
        f'    </tb>\n    <tb id="{number}" send="{send}" recv="{recv}" chan="{channel}">\n'
        for number, send, recv, channel in each_row(*columns)
    ]
    ranks = each_row(schedule.first_blocks()[:-1], *vars(gpus).values())
    for rank, (first, inputs, outputs, scratch) in enumerate(ranks):
        closing, _, opening = openings[first].partition("\n")
        openings[first] = (f"{closing}\n  </gpu>\n" if rank else "") + (
            f'  <gpu id="{rank}" i_chunks="{inputs}" '
            f'o_chunks="{outputs}" s_chunks="{scratch}">\n'
            f"{opening}"
        )
    return openings


def _step_fragments(schedule: Schedule) -> list[tuple[list[str], Ints]]:
    """The four fragments of a step's line. Few differ, so each distinct one is formatted once."""
    steps = schedule.steps
    return [
        _formatted(
            lambda position, kind: f'      <step s="{position}" type="{STEP_TYPES[kind]}"',
            consecutive(0, schedule.blocks.length),
            steps.type,
        ),
        _formatted(
            lambda buffer, offset: f' srcbuf="{BUFFER_LETTERS[buffer]}" srcoff="{offset}"',
            steps.src_buffer,
            steps.src_offset,
        ),
        _formatted(
            lambda buffer, offset: f' dstbuf="{BUFFER_LETTERS[buffer]}" dstoff="{offset}"',
            steps.dst_buffer,
            steps.dst_offset,
        ),
        _formatted(
            lambda n, block, step, flag: (
                f' cnt="{n}" depid="{block}" deps="{step}" hasdep="{flag}"/>\n'
            ),
            steps.count,
            steps.wait_id,
            steps.wait_step,
            steps.publishes.astype(np.int64),
        ),
    ]


def _formatted(format_row: Callable[..., str], *columns: Ints) -> tuple[list[str], Ints]:
    """The distinct texts, and which of them each row has."""
    group, first = grouped(*columns)
    rows = zip(*(column[first].tolist() for column in columns), strict=True)
    return list(starmap(format_row, rows)), group
