"""Writes threadblocks as the executor's JSON, with an operation on each line.

Operations hold only numbers and the format's own words, so they are formatted without `json`.
"""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from msl.backends.mscclpp.compiler.graph import RangeStart
from msl.backends.mscclpp.compiler.lowering import EVERY_RANK, DataOperation
from msl.backends.mscclpp.compiler.threadblocks import Channel, Control, Partner, PlacedBlock
from msl.ir.collectives import SCRATCH

_BUFFER_LETTERS = "i", "o", "s"
_CHANNEL_TYPES = "memory", "port"
_MAX_NAME_LENGTH = 64
_Json = dict[str, Any]


class Header(NamedTuple):
    """What a plan says of itself, apart from its operations."""

    name: str
    collective: str
    inplace: bool
    uses_packets: bool
    reuses_resources: bool
    min_bytes: int
    max_bytes: int
    ranks: int
    chunks: tuple[int, int, int]
    """Of the input, the output and scratch."""
    pipeline_bytes: int | None
    """The bytes of each chunk in one pass, if the operations run in a pipeline."""


def write_plan(header: Header, blocks: list[PlacedBlock]) -> tuple[str, dict[int, int]]:
    """The text, and the script's statement for each line that has a data operation.

    The executor caches a plan's connections by its name, so the name ends in a hash of the rest.
    """
    of_rank: dict[int, list[PlacedBlock]] = defaultdict(list)
    for block in blocks:
        of_rank[block.rank].append(block)
    numbers = {block: number for own in of_rank.values() for number, block in enumerate(own)}
    packet_peers: dict[int, set[int]] = defaultdict(set)
    for block in blocks:
        for end in block.channels:
            if end.block is None:  # both ranks must list a channel, though only one may use it
                packet_peers[block.rank].add(end.peer)
                packet_peers[end.peer].add(block.rank)
    settings = {
        "collective": header.collective,
        "protocol": "LL" if header.uses_packets else "Simple",
        "inplace": header.inplace,
        "reuse_resources": header.reuses_resources,
        "use_double_scratch_buffer": header.uses_packets,
        "buffer_alignment": 16,
        "num_threads_per_block": 1024,
        "min_message_size": header.min_bytes,
        "max_message_size": header.max_bytes,
    }
    lines = _Lines()
    lines.add("{", "", *(f'  "{key}": {json.dumps(value)},' for key, value in settings.items()))
    lines.add('  "gpus": [')
    for rank in range(header.ranks):
        own = of_rank[rank] or [PlacedBlock(rank, [], 1)]
        _GpuWriter(header, own, numbers, packet_peers[rank]).write(lines)
    lines.close("  ]")
    lines.add("}", "")
    digest = hashlib.sha256("\n".join(lines.text).encode()).hexdigest()[:16]
    name = re.sub(r"[^\w.-]", "_", header.name, flags=re.ASCII)[:_MAX_NAME_LENGTH]
    lines.text[1] = f'  "name": "{name}-{digest}",'
    return "\n".join(lines.text), lines.statements


class _Lines:
    """Lines of JSON, in which every item of a list is first written with a comma after it."""

    def __init__(self) -> None:
        self.text: list[str] = []
        self.statements: dict[int, int] = {}

    def add(self, *lines: str) -> None:
        self.text += lines

    def close(self, bracket: str) -> None:
        self.text[-1] = self.text[-1].removesuffix(",")
        self.text.append(bracket)


class _GpuWriter:
    """Numbers one rank's channels, remote buffers and semaphores, and writes its threadblocks."""

    def __init__(
        self,
        header: Header,
        blocks: list[PlacedBlock],
        numbers: dict[PlacedBlock, int],
        packet_peers: set[int],
    ) -> None:
        self._header, self._blocks, self._numbers = header, blocks, numbers
        self._rank = blocks[0].rank
        widths = {
            self._channel_key(block, end): block.instances if end.block else 1
            for block in blocks
            for end in block.channels
        }
        widths |= {(True, peer): 1 for peer in packet_peers}
        # Both ranks sort their channels alike, and the k-th of one meets the k-th of the other.
        self._peers: tuple[list[int], list[int]] = [], []
        self._first_channel: dict[tuple[int, ...], int] = {}
        for key, width in sorted(widths.items()):
            peers = self._peers[key[0]]
            self._first_channel[key] = len(peers)
            peers += [key[1]] * width
        self._buffers = _numbered(sorted({b for block in blocks for b in block.remote_buffers}))
        self._switches = _numbered(sorted({b for block in blocks for b in block.switched_buffers}))
        self._semaphore_count = 0
        self._first_semaphore: dict[tuple[PlacedBlock, Partner], int] = {}
        """By who releases it to whom. The releaser's other instances have the next numbers."""
        for block in blocks:
            releases = (e for e in block.code if isinstance(e, Control) and e.name == "sem_release")
            for partner in dict.fromkeys(each for line in releases for each in line.partners):
                self._first_semaphore[block, partner] = self._semaphore_count
                self._semaphore_count += block.instances

    def write(self, lines: _Lines) -> None:
        header = self._header
        channels: list[_Json] = [
            {"channel_type": kind, "connected_to": peers}
            for kind, peers in zip(_CHANNEL_TYPES, self._peers, strict=True)
            if peers
        ]
        for buffer in self._switches:
            group = {"size": header.chunks[buffer], "ranks": list(range(header.ranks))}
            kind = {"channel_type": "switch", "buffer_type": _BUFFER_LETTERS[buffer]}
            channels.append(kind | {"rank_groups": [group]})
        remote_buffers = [
            {
                "rank": rank,
                "type": _BUFFER_LETTERS[buffer],
                "access_channel_types": [_CHANNEL_TYPES[uses_port]],
            }
            for uses_port, rank, buffer in self._buffers
        ]
        counts = zip(("input", "output", "scratch"), header.chunks, strict=True)
        lines.add(
            "    {",
            f'      "id": {self._rank}, ' + " ".join(f'"{k}_chunks": {n},' for k, n in counts),
            f'      "channels": {json.dumps(channels)},',
            f'      "remote_buffers": {json.dumps(remote_buffers)},',
            f'      "semaphores": {json.dumps([{"init_value": 0}] * self._semaphore_count)},',
            '      "threadblocks": [',
        )
        first = 0
        for block in self._blocks:
            self._write_instances(lines, block, first)
            first += block.instances
        lines.close("      ]")
        lines.add("    },")

    def _write_instances(self, lines: _Lines, block: PlacedBlock, first_id: int) -> None:
        """Instances differ only in their slices, semaphores and channels."""
        tables, code = _Tables(block), block.code or [Control("nop")]
        buffers = ", ".join(
            f'{{"access_channel_type": "{kind}", '
            f'"remote_buffer_ids": {[self._buffers[buffer] for buffer in reached]}}}'
            for kind, reached in zip(_CHANNEL_TYPES, tables.buffers, strict=True)
            if reached
        )
        shared = [
            (line, f'          {{"name": "{line.name}"{_shared_members(line, block, tables)}')
            for line in code
        ]
        text, statements = lines.text, lines.statements
        for instance, channels in enumerate(self._channels_of_instances(block, tables)):
            text.append(
                f'        {{"id": {first_id + instance}, "channels": [{channels}], '
                f'"remote_buffer_refs": [{buffers}], "ops": ['
            )
            if unit := self._header.pipeline_bytes:
                context = f'{{"unit_size": {unit}, "num_chunks": 1}}'
                text.append(f'         {{"name": "pipeline", "iter_context": {context}, "ops": [')
            share = f', "tbg_info": {{"tb_id": {instance}, "tbg_size": {block.instances}}}'
            end_of_data = share + "}," if block.instances > 1 else "},"
            for line, start in shared:
                if isinstance(line, DataOperation):
                    text.append(start + end_of_data)
                    statements[len(text)] = line.statement
                elif line.partners:
                    semaphores = self._semaphores(line, block, instance)
                    text.append(f'{start}, "semaphore_ids": {semaphores}}},')
                else:
                    text.append(start + "},")
            lines.close("         ]}]}," if unit else "        ]},")

    def _channels_of_instances(self, block: PlacedBlock, tables: "_Tables") -> Iterator[str]:
        """The entries of each instance's list of channels."""
        firsts = [
            [(self._first_channel[self._channel_key(block, end)], end.block) for end in ends]
            for ends in tables.channels
        ]
        switches = [self._switches[buffer] for buffer in tables.switches]
        for instance in range(block.instances):
            numbers = (
                [first + instance if is_own else first for first, is_own in own] for own in firsts
            )
            yield ", ".join(
                f'{{"channel_type": "{kind}", "channel_ids": {ids}}}'
                for kind, ids in zip((*_CHANNEL_TYPES, "switch"), (*numbers, switches), strict=True)
                if ids
            )

    def _semaphores(self, line: Control, block: PlacedBlock, instance: int) -> list[int]:
        first = self._first_semaphore
        if line.name == "sem_release":
            return [first[block, partner] + instance for partner in line.partners]
        return [
            first[releaser, Partner(block, None)] + instance
            if its_instance is None
            else first[releaser, Partner(block, instance)] + its_instance
            for releaser, its_instance in line.partners
        ]

    def _channel_key(self, block: PlacedBlock, end: Channel) -> tuple[int, ...]:
        """The same at both ends but for the peer. Every threadblock shares a port for packets."""
        if end.block is None:
            return end.uses_port, end.peer
        own, other = self._numbers[block], self._numbers[end.block]
        pair = (own, other) if self._rank < end.peer else (other, own)
        return end.uses_port, end.peer, *pair


class _Tables:
    """A threadblock's private numbering of its channels and of the buffers that it reaches."""

    def __init__(self, block: PlacedBlock) -> None:
        self._rank = block.rank
        self.channels: tuple[dict[Channel, int], ...] = {}, {}
        for channel in block.channels:
            self.channels[channel.uses_port][channel] = len(self.channels[channel.uses_port])
        self.buffers: tuple[dict[tuple[bool, int, int], int], ...] = {}, {}
        for buffer in block.remote_buffers:
            self.buffers[buffer[0]][buffer] = len(self.buffers[buffer[0]])
        self.switches = _numbered(block.switched_buffers)

    def spans(self, addresses: list[RangeStart], width: int, uses_port: bool) -> str:
        spans = []
        for rank, buffer, offset in addresses:
            if rank == self._rank:
                where = f'"type": "{_BUFFER_LETTERS[buffer]}"'
            elif rank == EVERY_RANK:
                where = f'"switch_channel_id": {self.switches[buffer]}'
            else:
                where = f'"buffer_id": {self.buffers[uses_port][uses_port, rank, buffer]}'
            spans.append(f'{{{where}, "index": {offset}, "size": {width}}}')
        return ", ".join(spans)


def _shared_members(line: DataOperation | Control, block: PlacedBlock, tables: _Tables) -> str:
    """Those after the name that are the same in every instance, each with a comma before it."""
    if isinstance(line, DataOperation):
        return _data_members(line, block, tables)
    if not line.channels:
        return ""
    uses_port = line.channels[0].uses_port
    numbers = [tables.channels[uses_port][end] for end in line.channels]
    members = f', "channel_type": "{_CHANNEL_TYPES[uses_port]}", "channel_ids": {numbers}'
    if line.name == "flush":  # it counts its destinations, not its channels
        dummies = [RangeStart(end.peer, SCRATCH, 0) for end in line.channels]
        members += f', "dst_buff": [{tables.spans(dummies, 1, uses_port=True)}]'
    return members


def _data_members(line: DataOperation, block: PlacedBlock, tables: _Tables) -> str:
    members = ""
    if EVERY_RANK in (peers := line.remote_ranks()):
        members = ', "channel_type": "switch"'
    elif peers:
        members = f', "channel_type": "{_CHANNEL_TYPES[line.uses_port]}"'
    if line.uses_port:
        numbers = [tables.channels[True][end] for end in block.put_channels[line]]
        members += f', "channel_ids": {numbers}'
    sources = tables.spans(line.sources, line.width, line.uses_port)
    destinations = tables.spans(line.destinations, line.width, line.uses_port)
    return f'{members}, "src_buff": [{sources}], "dst_buff": [{destinations}]'


def _numbered(items: list[Any]) -> dict[Any, int]:
    return {item: number for number, item in enumerate(dict.fromkeys(items))}
