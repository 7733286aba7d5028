"""The Trace: what moves where, in program order."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from msl.diagnostics import Diagnostic, Site
from msl.ir.collectives import BUFFER_NAMES, SCRATCH, Collective
from msl.ir.columns import Flags, Ints, Table, filled

UNSET = -1


@dataclass(eq=False, repr=False)
class Moves(Table):
    """Copies (dst = src) and reduces (dst = base + src) of `count` chunks.

    `base` is on the destination's rank; for a copy, and for most reduces, it is dst itself. Two
    ranges of one move are identical or disjoint. Labels are threadblock numbers from 0, or UNSET;
    a local move has its label in both columns. `statement` is the script's call that it came from.
    """

    reduces: Flags
    src_rank: Ints
    src_buffer: Ints
    src_offset: Ints
    dst_rank: Ints
    dst_buffer: Ints
    dst_offset: Ints
    base_buffer: Ints
    base_offset: Ints
    count: Ints
    send_label: Ints
    recv_label: Ints
    channel: Ints
    statement: Ints

    @property
    def remote(self) -> Flags:
        return np.not_equal(self.src_rank, self.dst_rank)

    def scratch_sizes(self, ranks: int) -> Ints:
        """The scratch chunks of each rank, up to the last that is written."""
        sizes = filled(ranks, 0)
        rows = self.dst_buffer == SCRATCH
        np.maximum.at(sizes, self.dst_rank[rows], (self.dst_offset + self.count)[rows])
        return sizes


@dataclass(eq=False, repr=False)
class Sites:
    """The script line of each statement."""

    lines: list[Site | None]
    line_of_statement: Ints

    def __getitem__(self, statement: int | np.integer) -> Site | None:
        return self.lines[self.line_of_statement[statement]] if statement >= 0 else None


@dataclass(eq=False, repr=False)
class Trace:
    """A checked program. Its meaning is that of executing `moves` one after another.

    In place, moves address only the collective's storage buffer. `after` lists pairs of
    statements, earlier first, that are ordered on each rank they share. Labels place steps only
    when `pinned`; otherwise they merely keep differently labelled steps from fusing.
    """

    name: str
    collective: Collective
    moves: Moves
    sites: Sites
    protocol: str = "Simple"
    instances: int = 1
    after: tuple[tuple[int, int], ...] = ()
    pinned: bool = True
    label_names: tuple[int, ...] = ()
    fuse: bool = True
    chain_reduces: bool = True
    node_count: int | None = None
    site: Site | None = None
    warnings: tuple[Diagnostic, ...] = ()

    def site_of(self, move: int | np.integer) -> Site | None:
        return self.sites[self.moves.statement[move]] or self.site

    def lines(self) -> Iterator[str]:
        """The trace as text, a move to a line."""
        yield f"trace {self.name!r}: {self.collective!r}, {self.protocol}, x{self.instances}"
        columns = (column.tolist() for column in vars(self.moves).values())
        for row in zip(*columns, strict=True):
            reduces, src_rank, *src, dst_rank = row[:5]
            dst, base, (count, send_label, recv_label, channel, statement) = (
                row[5:7],
                row[7:9],
                row[9:],
            )
            text = f"{dst_rank}:{range_name(*dst, count)} "
            if reduces and base != dst:
                text += f"= {dst_rank}:{range_name(*base, count)} + "
            else:
                text += "+= " if reduces else "= "
            text += f"{src_rank}:{range_name(*src, count)}"
            for name, label in ("sendtb", send_label), ("recvtb", recv_label):
                text += f" {name}={self.label_names[label]}" if label != UNSET else ""
            text += f" ch={channel}" if channel != UNSET else ""
            site = self.sites[statement]
            yield f"{text}  # {site}" if site else text


def range_name(buffer: int, offset: int, count: int = 1) -> str:
    return BUFFER_NAMES[buffer] + index_name(offset, count)


def index_name(offset: int, count: int) -> str:
    return f"[{offset}]" if count == 1 else f"[{offset}:{offset + count}]"
