"""Writes threadblocks as the executor's JSON, with an operation on each line.

Operations hold only numbers and the format's own words, so they are formatted without `json`.
"""

import hashlib
import json
import re
from collections import defaultdict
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
        keys = {
            self._channel_key(block, channel, instance)
            for block in blocks
            for channel in block.channels
            for instance in range(block.instances)
        }
        keys.update((True, peer) for peer in packet_peers)
        # Both ranks sort their channels alike, and the k-th of one meets the k-th of the other.
        self._channels = [
            _numbered(sorted(key for key in keys if key[0] == uses_port))
            for uses_port in (False, True)
        ]
        self._buffers = _numbered(sorted({b for block in blocks for b in block.remote_buffers}))
        self._switches = _numbered(sorted({b for block in blocks for b in block.switched_buffers}))
        self._semaphores = _numbered(
            [
                _semaphore_key(line, block, instance, partner)
                for block in blocks
                for line in block.code
                if line.name == "sem_release" and isinstance(line, Control)
                for partner in line.partners
                for instance in range(block.instances)
            ]
        )

    def write(self, lines: _Lines) -> None:
        header = self._header
        channels: list[_Json] = [
            {"channel_type": kind, "connected_to": [key[1] for key in keys]}
            for kind, keys in zip(_CHANNEL_TYPES, self._channels, strict=True)
            if keys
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
            f'      "semaphores": {json.dumps([{"init_value": 0}] * len(self._semaphores))},',
            '      "threadblocks": [',
        )
        every = ((block, instance) for block in self._blocks for instance in range(block.instances))
        for number, (block, instance) in enumerate(every):
            self._write_block(lines, block, instance, number)
        lines.close("      ]")
        lines.add("    },")

    def _write_block(self, lines: _Lines, block: PlacedBlock, instance: int, number: int) -> None:
        tables = _Tables(block)
        channels = [
            {
                "channel_type": kind,
                "channel_ids": [numbers[self._channel_key(block, end, instance)] for end in ends],
            }
            for kind, numbers, ends in zip(
                _CHANNEL_TYPES, self._channels, tables.channels, strict=True
            )
            if ends
        ]
        if tables.switches:
            switches = [self._switches[buffer] for buffer in tables.switches]
            channels.append({"channel_type": "switch", "channel_ids": switches})
        buffers = [
            {"access_channel_type": kind, "remote_buffer_ids": [self._buffers[b] for b in reached]}
            for kind, reached in zip(_CHANNEL_TYPES, tables.buffers, strict=True)
            if reached
        ]
        lines.add(
            f'        {{"id": {number}, "channels": {json.dumps(channels)}, '
            f'"remote_buffer_refs": {json.dumps(buffers)}, "ops": ['
        )
        if unit := self._header.pipeline_bytes:
            context = f'{{"unit_size": {unit}, "num_chunks": 1}}'
            lines.add(f'         {{"name": "pipeline", "iter_context": {context}, "ops": [')
        for line in block.code or [Control("nop")]:
            if isinstance(line, DataOperation):
                fields = self._data(line, block, instance, tables)
                lines.statements[len(lines.text) + 1] = line.statement
            else:
                fields = "" if line.name == "nop" else self._control(line, block, instance, tables)
            lines.text.append(f'          {{"name": "{line.name}"{fields}}},')
        lines.close("         ]}]}," if unit else "        ]},")

    def _control(self, line: Control, block: PlacedBlock, instance: int, tables: "_Tables") -> str:
        """Its members after the name, each with a comma before it."""
        if line.partners:
            keys = (_semaphore_key(line, block, instance, partner) for partner in line.partners)
            return f', "semaphore_ids": {[self._semaphores[key] for key in keys]}'
        uses_port = line.channels[0].uses_port
        numbers = [tables.channels[uses_port][end] for end in line.channels]
        fields = f', "channel_type": "{_CHANNEL_TYPES[uses_port]}", "channel_ids": {numbers}'
        if line.name == "flush":  # it counts its destinations, not its channels
            dummies = [RangeStart(end.peer, SCRATCH, 0) for end in line.channels]
            fields += f', "dst_buff": [{tables.spans(dummies, 1, uses_port=True)}]'
        return fields

    def _data(
        self, line: DataOperation, block: PlacedBlock, instance: int, tables: "_Tables"
    ) -> str:
        """Its members after the name, each with a comma before it."""
        fields = ""
        if EVERY_RANK in (peers := line.remote_ranks()):
            fields = ', "channel_type": "switch"'
        elif peers:
            fields = f', "channel_type": "{_CHANNEL_TYPES[line.uses_port]}"'
        if line.uses_port:
            numbers = [tables.channels[True][end] for end in block.put_channels[line]]
            fields += f', "channel_ids": {numbers}'
        sources = tables.spans(line.sources, line.width, line.uses_port)
        destinations = tables.spans(line.destinations, line.width, line.uses_port)
        fields += f', "src_buff": [{sources}], "dst_buff": [{destinations}]'
        if block.instances > 1:
            fields += f', "tbg_info": {{"tb_id": {instance}, "tbg_size": {block.instances}}}'
        return fields

    def _channel_key(self, block: PlacedBlock, end: Channel, instance: int) -> tuple[int, ...]:
        """The same at both ends but for the peer. Every threadblock shares a port for packets."""
        if end.block is None:
            return end.uses_port, end.peer
        own, other = self._numbers[block], self._numbers[end.block]
        pair = (own, other) if self._rank < end.peer else (other, own)
        return end.uses_port, end.peer, *pair, instance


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


def _semaphore_key(
    line: Control, block: PlacedBlock, instance: int, partner: Partner
) -> tuple[Partner, Partner]:
    """The threadblock that releases it, and the one that acquires it."""
    own = Partner(block, instance)
    other = partner._replace(instance=instance) if partner.instance is None else partner
    return (own, other) if line.name == "sem_release" else (other, own)


def _numbered(items: list[Any]) -> dict[Any, int]:
    return {item: number for number, item in enumerate(dict.fromkeys(items))}
