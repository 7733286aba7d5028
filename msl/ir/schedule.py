"""The Schedule: who does what when. It holds what an MSCCL XML file holds."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from msl.diagnostics import Site
from msl.ir.collectives import Collective
from msl.ir.columns import Flags, Ints, Table, offsets
from msl.ir.trace import Sites, range_name

NOBODY = -1

STEP_TYPES = "nop", "s", "r", "rcs", "rrs", "rrc", "rrcs", "cpy", "re"
NOP, SEND, RECV, RECV_SEND, RECV_ADD_SEND, RECV_ADD, RECV_ADD_KEEP_SEND, COPY, ADD = range(9)


def _types(*names: str) -> Flags:
    return np.array([name in names for name in STEP_TYPES])


# Each of these is indexed by a step's type.
SENDS = _types("s", "rcs", "rrs", "rrcs")
RECEIVES = _types("r", "rcs", "rrs", "rrc", "rrcs")
READS_SRC = _types("s", "rrs", "rrc", "rrcs", "cpy", "re")
WRITES_DST = _types("r", "rcs", "rrc", "rrcs", "cpy", "re")
NEEDS_FUSED_KERNEL = _types("rcs", "rrs", "rrc", "rrcs")


class Gpus(Table):
    """A table of the ranks, with the number of chunks that each declares for its buffers."""

    input_chunks: Ints
    output_chunks: Ints
    scratch_chunks: Ints


class Blocks(Table):
    """A table of threadblocks, sorted by rank and then by id. Each owns the next `length` steps."""

    rank: Ints
    id: Ints
    send_peer: Ints
    recv_peer: Ints
    channel: Ints
    length: Ints


class Steps(Table):
    """A table of steps, by threadblock and then in execution order.

    `wait_id` and `wait_step` are the XML's `depid` and `deps`.
    """

    type: Ints
    src_buffer: Ints
    src_offset: Ints
    dst_buffer: Ints
    dst_offset: Ints
    count: Ints
    wait_id: Ints
    wait_step: Ints
    publishes: Flags
    """The XML's `hasdep`: whether the step announces its end to those that wait for it."""
    statement: Ints
    """What the step came from, as an index into the schedule's `sites`."""
    forwarding_statement: Ints
    """For a fused step, what its send came from; otherwise -1."""


@dataclass(eq=False, repr=False)
class Schedule:
    """The content of an MSCCL XML file: its attributes, ranks, threadblocks and steps.

    `collective` is the full specification, where it is known, in the file's own chunks.
    """

    name: str
    protocol: str
    channels: int
    chunks_per_loop: int
    coll: str
    inplace: bool
    outofplace: bool
    min_bytes: int
    max_bytes: int | None
    gpus: Gpus
    blocks: Blocks
    steps: Steps
    sites: Sites
    collective: Collective | None = None
    threads: int = 0
    """The `nthreads` attribute; 0 if there is none."""
    site: Site | None = None
    gpu_lines: Ints | None = None
    block_lines: Ints | None = None
    """The lines of the `gpu` and `tb` elements, for a schedule that was read from a file."""

    @property
    def ranks(self) -> int:
        return len(self.gpus)

    def first_steps(self) -> Ints:
        """The row of each threadblock's first step, followed by the number of steps."""
        return offsets(self.blocks.length)

    def block_of_steps(self) -> Ints:
        return np.repeat(np.arange(len(self.blocks)), self.blocks.length)

    def first_blocks(self) -> Ints:
        """The row of each rank's first threadblock, followed by the number of threadblocks."""
        return np.searchsorted(self.blocks.rank, np.arange(self.ranks + 1))

    def peak_threadblocks(self) -> int:
        """The maximum number of threadblocks on one rank."""
        return int(np.diff(self.first_blocks()).max())

    def block_name(self, block: int) -> str:
        return f"rank {self.blocks.rank[block]}, threadblock {self.blocks.id[block]}"

    def step_name(self, step: int) -> str:
        firsts = self.first_steps()
        block = int(np.searchsorted(firsts, step, side="right")) - 1
        return f"{self.block_name(block)}, step {step - firsts[block]}"

    def site_of(self, step: int) -> Site | None:
        return self.sites[self.steps.statement[step]] or self.site

    def site_of_block(self, block: int) -> Site | None:
        return self._site_at(self.block_lines, block)

    def site_of_rank(self, rank: int) -> Site | None:
        return self._site_at(self.gpu_lines, rank)

    def _site_at(self, lines: Ints | None, row: int) -> Site | None:
        if lines is None or self.site is None:
            return self.site
        return Site(self.site.file, int(lines[row]))

    def lines(self) -> Iterator[str]:
        """The schedule as text, a step to a line."""
        yield f"schedule {self.name!r}: {self.coll}, {self.protocol}, {self.chunks_per_loop} chunks"
        firsts = self.first_steps().tolist()
        for block in range(len(self.blocks)):
            send, recv = self.blocks.send_peer[block], self.blocks.recv_peer[block]
            peers = "".join(
                f", {way} {peer}" for way, peer in (("from", recv), ("to", send)) if peer != NOBODY
            )
            yield f"{self.block_name(block)}: channel {self.blocks.channel[block]}{peers}"
            for position, step in enumerate(range(firsts[block], firsts[block + 1])):
                yield f"{position:5} {self._step_text(step)}"

    def _step_text(self, step: int) -> str:
        steps = self.steps
        kind, count = steps.type[step], steps.count[step]
        words = [f"{STEP_TYPES[kind]:4}"]
        if READS_SRC[kind]:
            words.append(range_name(steps.src_buffer[step], steps.src_offset[step], count))
        if WRITES_DST[kind]:
            words.append("-> " + range_name(steps.dst_buffer[step], steps.dst_offset[step], count))
        if steps.wait_id[step] != NOBODY:
            words.append(f"after {steps.wait_id[step]}.{steps.wait_step[step]}")
        sites = [self.sites[s[step]] for s in (steps.statement, steps.forwarding_statement)]
        if kind != NOP and sites[0]:
            words.append(" # " + ", ".join(str(site) for site in dict.fromkeys(sites) if site))
        return " ".join(words)
