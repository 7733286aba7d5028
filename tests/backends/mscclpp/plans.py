"""Writes small plans. Operations name peers directly, and `plan` builds the file's tables.

A span is text: `i0`, `s2+3` (three chunks), `o1@2` (on rank 2) or `s0@*` (through the switch).
"""

import json
import re

from msl.backends.mscclpp.reader import read_plan
from msl.backends.mscclpp.verifier.verify import PlanVerifier

NOP = {"name": "nop"}


def move(name, sources, destinations, part=None, via="memory", lane=0):
    """A data operation; `part` is (slice, slices), and `lane` picks among channels to one peer."""
    operation = {"name": name, "sources": sources.split(), "destinations": destinations.split()}
    if part:
        operation["tbg_info"] = {"tb_id": part[0], "tbg_size": part[1]}
    return operation | {"channel_type": via, "lane": lane}


def sync(name, *peers, via="memory", lane=0):
    return {"name": name, "peers": list(peers), "channel_type": via, "lane": lane}


def meet(*peers, prefix="", lane=0):
    signal, wait = (sync(prefix + name, *peers, lane=lane) for name in ("signal", "wait"))
    return [NOP, signal, wait, NOP]


def release(*semaphores):
    return {"name": "sem_release", "semaphore_ids": list(semaphores)}


def acquire(*semaphores):
    return {"name": "sem_acquire", "semaphore_ids": list(semaphores)}


def barrier(threadblocks, number=0):
    return {"name": "barrier", "barrier_id": number, "num_threadblocks": threadblocks}


def pipeline(unit, *body, chunks=1):
    context = {"unit_size": unit, "num_chunks": chunks}
    return {"name": "pipeline", "iter_context": context, "ops": list(body)}


def others(rank, ranks):
    return [peer for peer in range(ranks) if peer != rank]


def plan(collective, ranks, chunks, blocks_of, semaphores=(), **header):
    """The document of a plan in which rank r runs the lists of operations in `blocks_of(r)`."""
    gpus = [_Gpu(ranks).write(rank, chunks, blocks_of(rank), semaphores) for rank in range(ranks)]
    required = {"name": "plan", "collective": collective, "protocol": "Simple", "inplace": False}
    return required | {"max_message_size": 1 << 20} | header | {"gpus": gpus}


def verifier(document, collective=None):
    return PlanVerifier(read_plan(json.dumps(document, indent=1).encode(), "plan.json"), collective)


def errors(document, collective=None):
    return {f.code for f in verifier(document, collective).findings() if f.is_fault}


def conditions(document):
    findings = verifier(document).findings()
    assert [str(f.diagnostic) for f in findings if f.is_fault] == []
    return {finding.code for finding in findings}


def _position(table, entry):
    if entry not in table:
        table.append(entry)
    return table.index(entry)


class _Gpu:
    """Collects one rank's tables while its operations are written."""

    def __init__(self, ranks):
        self.ranks = ranks
        self.channels = {"memory": [], "port": [], "switch": []}
        self.remote_buffers = []

    def write(self, rank, chunks, blocks, semaphores):
        threadblocks = [self._block(number, block) for number, block in enumerate(blocks)]
        channels = [
            {"channel_type": kind, "connected_to": [peer for peer, _ in self.channels[kind]]}
            for kind in ("memory", "port")
        ]
        group = {"size": 1, "ranks": list(range(self.ranks))}
        for buffer in self.channels["switch"]:
            channels.append(
                {"channel_type": "switch", "buffer_type": buffer, "rank_groups": [group]}
            )
        return {
            "id": rank,
            **dict(zip(("input_chunks", "output_chunks", "scratch_chunks"), chunks, strict=True)),
            "channels": channels,
            "remote_buffers": [
                {"rank": peer, "type": buffer, "access_channel_types": [kind]}
                for peer, buffer, kind in self.remote_buffers
            ],
            "semaphores": [{"init_value": value} for value in semaphores],
            "threadblocks": threadblocks,
        }

    def _block(self, number, operations):
        self.block_channels = {"memory": [], "port": [], "switch": []}
        self.block_buffers = {"memory": [], "port": []}
        return {
            "id": number,
            "ops": [self._operation(operation) for operation in operations],
            "channels": [
                {"channel_type": kind, "channel_ids": ids}
                for kind, ids in self.block_channels.items()
            ],
            "remote_buffer_refs": [
                {"access_channel_type": kind, "remote_buffer_ids": ids}
                for kind, ids in self.block_buffers.items()
            ],
        }

    def _operation(self, operation):
        written = dict(operation)
        kind, lane = written.get("channel_type"), written.pop("lane", 0)
        if "ops" in written:
            written["ops"] = [self._operation(inner) for inner in written["ops"]]
        if "sources" in written:
            written["src_buff"] = [self._span(text, kind) for text in written.pop("sources")]
            destinations = written.pop("destinations")
            written["dst_buff"] = [self._span(text, kind) for text in destinations]
            if kind == "port":
                written["peers"] = [
                    int(text.partition("@")[2]) for text in destinations if "@" in text
                ]
        if "peers" in written:
            written["channel_ids"] = [self._channel(kind, p, lane) for p in written.pop("peers")]
        return written

    def _channel(self, kind, peer, lane):
        numbers = [_position(self.channels[kind], (peer, lower)) for lower in range(lane + 1)]
        return _position(self.block_channels[kind], numbers[-1])

    def _span(self, text, kind):
        buffer, index, size, peer = re.fullmatch(r"(.)(\d+)(?:\+(\d+))?(?:@(.+))?", text).groups()
        span = {"index": int(index), "size": int(size or 1)}
        if peer is None:
            return span | {"type": buffer}
        if peer == "*":
            number = _position(self.channels["switch"], buffer)
            return span | {"switch_channel_id": _position(self.block_channels["switch"], number)}
        number = _position(self.remote_buffers, (int(peer), buffer, kind))
        return span | {"buffer_id": _position(self.block_buffers[kind], number)}


PACKET_HEADER = {"protocol": "LL", "use_double_scratch_buffer": True, "reuse_resources": True}


def two_shot_packets(ranks, width=1, **header):
    """An in-place allreduce whose three phases run in different threadblocks."""

    def blocks(rank):
        peers = others(rank, ranks)
        for part in ((number, width) for number in range(width)):
            yield [move("ppkt", f"i{peer}", f"s{rank}@{peer}", part) for peer in peers]
            landed = " ".join(f"s{peer}" for peer in peers)
            onward = " ".join(f"s{ranks + rank}@{peer}" for peer in peers)
            yield [move("respkt", f"i{rank} {landed}", f"i{rank} {onward}", part)]
            yield [move("upkt", f"s{ranks + peer}", f"i{peer}", part) for peer in peers]

    header = PACKET_HEADER | {"inplace": True} | header
    return plan("allreduce", ranks, (ranks, ranks, 2 * ranks), blocks, **header)


def hierarchical_packets(nodes, per_node=8, width=1):
    """An allreduce that sums within each node, crosses by ports, and gathers within the node."""
    own, across, gathered = per_node, per_node + 1, per_node + 1 + nodes

    def blocks(rank):
        node, local = divmod(rank, per_node)
        mates = [(peer, node * per_node + peer) for peer in others(local, per_node)]
        remote = [(peer, peer * per_node + local) for peer in others(node, nodes)]
        for number in range(width):
            part = number, width
            for index, peer in mates:
                yield [
                    move("ppkt", f"i{index}", f"s{local}@{peer}", part),
                    move("upkt", f"s{gathered + index}", f"i{index}", part),
                ]
            landed = " ".join(f"s{index}" for index, _ in mates)
            sent = " ".join(f"s{across + node}@{peer}" for _, peer in remote)
            arrived = " ".join(f"s{across + index}" for index, _ in remote)
            onward = " ".join(f"s{gathered + local}@{peer}" for _, peer in mates)
            yield [
                move("recpkt", f"i{local} {landed}", f"i{local} s{own}", part),
                move("respkt", f"i{local} {arrived}", f"i{local} {onward}", part),
            ]
            yield [move("rppkt", f"s{own}", sent, part, via="port", lane=number)]

    chunks = per_node, per_node, gathered + per_node
    return plan("allreduce", nodes * per_node, chunks, blocks, inplace=True, **PACKET_HEADER)


def staged_pull(ranks, unit=1 << 16, **header):
    """An allreduce through scratch, in a pipeline that wraps round."""

    def blocks(rank):
        peers = others(rank, ranks)
        theirs = " ".join(f"s{rank}@{peer}" for peer in peers)
        body = [
            *(move("copy", f"i{peer}", f"s{peer}") for peer in peers),
            *meet(*peers),
            move("rres", f"i{rank} {theirs}", f"o{rank} {theirs}"),
            *meet(*peers),
            *(move("copy", f"s{peer}", f"o{peer}") for peer in peers),
        ]
        return [[pipeline(unit, *body)]]

    header = {"reuse_resources": True, "max_message_size": 1 << 31} | header
    return plan("allreduce", ranks, (ranks, ranks, 8), blocks, **header)


def zero_copy_allgather(ranks=2, **header):
    def blocks(rank):
        peers = others(rank, ranks)
        sources = " ".join(f"o{rank}" for _ in peers)
        put = move("put", sources, " ".join(f"o{rank}@{peer}" for peer in peers))
        return [[*meet(*peers, prefix="rlx")[1:], put, *meet(*peers)[:-1]]]

    return plan("allgather", ranks, (1, ranks, 0), blocks, inplace=True, **header)
