"""The Trace: what moves where, in program order."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from msl.diagnostics import Diagnostic, Site
from msl.ir.collectives import BUFFER_NAMES, SCRATCH, Collective
from msl.ir.columns import Flags, Ints, Table, filled
from msl.support.protocols import PROTOCOLS as PROTOCOLS
from msl.topology import Topology

UNSET = -1


class DefaultProtocol(str):
    """A protocol that msl chose and the user did not, so it may be replaced with no warning."""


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


class Sites:
    """The script line of each statement."""

    def __init__(self, lines: list[Site | None], line_of_statement: Ints) -> None:
        self.lines, self.line_of_statement = lines, line_of_statement

    def __getitem__(self, statement: int | np.integer) -> Site | None:
        return self.lines[self.line_of_statement[statement]] if statement >= 0 else None


class FileSites(Sites):
    """The sites of a schedule that was read from XML, where each step is a statement."""

    def __init__(self, file: str, line_of_statement: Ints) -> None:
        super().__init__([], line_of_statement)
        self._file = file

    def __getitem__(self, statement: int | np.integer) -> Site | None:
        return Site(self._file, int(self.line_of_statement[statement])) if statement >= 0 else None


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
    spread: bool = False
    """Whether to spend spare channels and threadblocks on steps that would otherwise take turns."""
    also_inplace: bool = False
    """Whether this out-of-place trace is also right in place, and is to be scheduled for both."""
    protocol_is_default: bool = False
    """Whether msl chose the protocol, rather than the user."""
    topology: Topology | None = None
    """None for a trace that was lifted from a file."""
    site: Site | None = None
    warnings: tuple[Diagnostic, ...] = ()

    def site_of(self, move: int | np.integer) -> Site | None:
        return self.sites[self.moves.statement[move]] or self.site

    def lines(self) -> Iterator[str]:
        """The trace as text, a move to a line."""
        yield f"trace {self.name!r}: {self.collective!r}, {self.protocol}, x{self.instances}"
        for row in zip(*(column.tolist() for column in vars(self.moves).values()), strict=True):
            yield self._line(Moves(*row))

    def _line(self, move: Any) -> str:
        src = f"{move.src_rank}:{range_name(move.src_buffer, move.src_offset, move.count)}"
        dst = f"{move.dst_rank}:{range_name(move.dst_buffer, move.dst_offset, move.count)}"
        base = f"{move.dst_rank}:{range_name(move.base_buffer, move.base_offset, move.count)}"
        if not move.reduces:
            words = [f"{dst} = {src}"]
        elif base == dst:
            words = [f"{dst} += {src}"]
        else:
            words = [f"{dst} = {base} + {src}"]
        labels = ("sendtb", move.send_label), ("recvtb", move.recv_label)
        words += [f"{name}={self.label_names[label]}" for name, label in labels if label != UNSET]
        if move.channel != UNSET:
            words.append(f"ch={move.channel}")
        if site := self.sites[move.statement]:
            words.append(f" # {site}")
        return " ".join(words)


def range_name(buffer: int, offset: int, count: int = 1) -> str:
    return BUFFER_NAMES[buffer] + index_name(offset, count)


def index_name(offset: int, count: int) -> str:
    return f"[{offset}]" if count == 1 else f"[{offset}:{offset + count}]"
